"""`open_attack_context`: a user's model and data, prepared for attacks and then restored."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.data.labels import check_labels
from casemate.data.standardisation import convert_to_input_units
from casemate.errors import require_count, require_seed
from casemate.evaluation.rejecting_classifier import (
    get_rejecting_pipeline,
    open_rejecting_classifier,
    strip_detectors,
)
from casemate.models.classifier import Classifier
from casemate.models.estimators.adapter import EstimatorModule, is_estimator
from casemate.models.execution.copying import copy_module
from casemate.models.execution.modules import CallableModule, Model, as_module, get_weight_device
from casemate.models.execution.state import (
    freeze_module,
    reset_autograd_modes,
    restore_buffers_on_exit,
)
from casemate.models.hubs.problem_types import check_problem_type
from casemate.models.interface.outputs import Selector
from casemate.models.interface.sample_rates import check_sample_rate
from casemate.models.model_io import ModelIO
from casemate.models.surrogate.fast_copy import open_fast_copy
from casemate.runtime.device import CPU, select_device
from casemate.runtime.randomness import fork_global_rng
from casemate.threats.base import Threat
from casemate.workflows.inputs.data_reading import check_pixel_range, infer_model_io

SAMPLE_SIZE = 8
MIN_PADDED_BATCH_SIZE = 1024
# Limits on the clean inputs that an attack on detectors imitates.
MAX_REFERENCE_EXAMPLES = 256
MAX_REFERENCE_VALUES = 2**23


@dataclass(frozen=True)
class AttackContext:
    """A model and examples that are ready for attacks.

    Attributes:
        model, threat: The `Classifier` to attack, and the threat resolved for the examples.
        examples, sample: The examples in the threat's units, and a few on the model's device.
        to_given_units: Standardises inputs again, if the caller's were standardised.
        module, model_io: The caller's model on that device, and how to call it.
    """

    model: Classifier
    threat: Threat
    examples: Examples
    sample: Batch
    to_given_units: Callable[[Tensor], Tensor] | None
    module: nn.Module
    model_io: ModelIO


@contextmanager
def open_attack_context(
    model: Model,
    examples: Examples,
    threat: Threat,
    *,
    seed: int,
    model_io: ModelIO | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    bf16: bool = True,
    has_explicit_attack: bool = False,
    use_rejection: bool = False,
    allow_move: bool = False,
    allow_padding: bool = False,
) -> Iterator[AttackContext]:
    """Prepare a model for custom attacks. On exit, restore it and the global random state.

    Args:
        model: An nn.Module, a function of a batch of inputs, or a fitted estimator.
        examples: The labelled inputs, such as a split from `casemate.data.reading.read_splits`.
        threat: What the attacker may do, such as `cm.L2(1.0)`.
        seed: The seed of the global random state within the block.
        model_io: How to call the model; by default the `ModelIO` attached to it.
        device: Where to run; by default the model's device. The model is copied, not moved.
        batch_size: The maximum number of inputs per model call; by default automatic.
        bf16: Let attacks search in bf16 where that is fast.
        has_explicit_attack: Use bf16 only if it preserves the signs of the input gradient.
        use_rejection: Count an input that a pipeline's detectors reject as a failed attack.
        allow_move: Without `device`, copy a model from the CPU to the fastest device.
        allow_padding: Pad model calls to a few sizes, on a GPU or for a large `batch_size`.
    """
    require_seed(seed)
    if batch_size is not None:
        require_count("batch_size", batch_size)
    module = EstimatorModule(model, examples) if is_estimator(model) else as_module(model)
    check_problem_type(module)
    check_sample_rate(module, examples)
    threat = threat.resolve_for_data(examples)
    original = get_weight_device(module) or _get_data_device(examples)
    can_move = allow_move and device is None and original == CPU
    device = original if device is None else select_device(device)
    model_io = infer_model_io(model, examples) if model_io is None else model_io
    check_pixel_range(model_io, threat, examples)
    standardisation, bounds, select = model_io.standardisation, threat.input_bounds, model_io.select
    with reset_autograd_modes(device):
        examples, is_standardised = convert_to_input_units(examples, bounds, standardisation)
        if can_move:
            module, device = _move_to_fastest_device(module, examples.spread(2), select)
        elif device != original:
            module = copy_module(module).to(device)
    with reset_autograd_modes(device), fork_global_rng(seed, device), ExitStack() as stack:
        stack.enter_context(restore_buffers_on_exit(module))
        sample = examples.spread(min(SAMPLE_SIZE, len(examples))).to(device)
        if pipeline := get_rejecting_pipeline(module) if use_rejection else None:
            stack.enter_context(freeze_module(pipeline))
        network = strip_detectors(pipeline) if pipeline else module
        classifier = Classifier(network, sample, prepare=model_io.prepare, select=select)
        is_wide = device != CPU or (batch_size or 0) >= MIN_PADDED_BATCH_SIZE
        classifier.chunker.has_static_shapes = allow_padding and is_wide
        check_labels(examples, classifier.class_count)
        fast_copy = open_fast_copy(classifier, sample, bf16=bf16, keep_signs=has_explicit_attack)
        classifier = stack.enter_context(fast_copy)
        classifier = classifier.replace_chunk_size(batch_size or classifier.chunk_size)
        if pipeline:
            limit = max(SAMPLE_SIZE, MAX_REFERENCE_VALUES // sample.x[0].numel())
            clean = examples.spread(min(MAX_REFERENCE_EXAMPLES, limit, len(examples))).to(device)
            rejecting = open_rejecting_classifier(pipeline, classifier, sample, clean, batch_size)
            classifier = stack.enter_context(rejecting)
        restore = standardisation.apply if standardisation and is_standardised else None
        yield AttackContext(classifier, threat, examples, sample, restore, module, model_io)


def _move_to_fastest_device(
    module: nn.Module, sample: Batch, select: Selector | None
) -> tuple[nn.Module, torch.device]:
    """Copy `module` to the fastest device if it runs there. A function's weights cannot move."""
    fastest = select_device()
    has_function = any(isinstance(m, CallableModule) for m in module.modules())
    if fastest != CPU and get_weight_device(module) and not has_function:
        with suppress(Exception), fork_global_rng(0, fastest):
            moved = copy_module(module).to(fastest)
            Classifier(moved, sample.to(fastest), select=select)
            return moved, fastest
    return module, CPU


def _get_data_device(examples: Examples) -> torch.device:
    """Return the device of `examples`, on which a model without weights runs."""
    inputs = examples.load_inputs(torch.arange(1))
    return inputs.device if isinstance(inputs, Tensor) else CPU
