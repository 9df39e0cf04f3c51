"""Preparing a private copy of the user's model for training, and restoring it afterwards."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.data.labels import are_labels
from casemate.data.standardisation import Standardisation
from casemate.defenses.pipeline.core import Pipeline
from casemate.engine.networks import set_training_mode
from casemate.engine.optimisers import list_trainable_parameters
from casemate.errors import CasemateError, summarise_error
from casemate.models.architectures.tabular import TableMlp
from casemate.models.classifier import Classifier
from casemate.models.execution.activation_checkpointing import disable_reentrant_checkpoints
from casemate.models.execution.copying import copy_module
from casemate.models.execution.fast_path import (
    apply_fast_path,
    reset_memory_format,
    select_fast_path,
)
from casemate.models.execution.modules import (
    get_weight_device,
    get_weight_dtype,
    has_half_weights,
    takes_lengths,
)
from casemate.models.execution.state import restore_buffers_on_exit
from casemate.models.interface.outputs import Selector
from casemate.models.interface.training_outputs import build_output_hook, remove_output_hooks
from casemate.models.loading.factory import build_model
from casemate.models.loading.record import ModelRecord
from casemate.models.loading.user_file import is_file_spec
from casemate.models.loading.weights import load_weights
from casemate.models.stages import Stage, infer_output_shape
from casemate.runtime.device import CPU, FastPath
from casemate.runtime.randomness import fork_global_rng
from casemate.workflows.harden.initial_model import InitialModel

# A float model may hold `FloatFunctional`, from `functional_modules`, to be quantised later.
QUANTISED_LAYERS = re.compile(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!.*functional_modules)")


def build_trainable_model(
    model: InitialModel, train: Examples, class_count: int, stages: Sequence[Stage]
) -> tuple[nn.Module, ModelRecord | None]:
    """Build or copy `model` in at least float32, for `train` as the output of `stages`."""
    if are_labels(train.targets) and len(train.targets.unique()) == 1:
        # A constant model would be reported as perfectly robust.
        raise CasemateError("Every training example has the same class; give at least two classes.")
    file = None if model.weights is None else Path(model.weights)
    shape = infer_output_shape(stages, train.input_shape)
    # Training adapts the weights to the inputs, so a stored normalisation need not be repeated.
    if isinstance(model.source, str):
        module, record = build_model(
            model.source,
            input_shape=shape,
            classes=class_count,
            weights=file,
            options=model.options,
            is_normalised=True,
        )
        if isinstance(module, TableMlp) and not record.trained:
            module.fit_scaler(train)
    else:
        module, record = _copy_user_model(model.source), None
        if model.options:
            raise CasemateError("model_options are for a model given by name; omit them.")
        if file:
            load_weights(module, file, is_normalised=True)
    _require_float_weights(module)
    run = partial(_run_on_sample, module, train.spread(2), shape)
    _promote_half_weights(module, run)
    if any(map(nn.parameter.is_lazy, module.parameters())):
        # Lazy parameters cannot be frozen or saved until a forward pass sets their shapes.
        with torch.no_grad():
            run(False)
    _align_training_output(module, run)
    return module, record


def _promote_half_weights(module: nn.Module, run: Callable[[bool], Any]) -> None:
    """Cast `module` to float32 in place, as 16-bit weights would round away small updates."""

    def find_failure() -> Exception | None:
        try:
            with torch.no_grad(), fork_global_rng(0, get_weight_device(module) or CPU):
                run(False)
        except Exception as error:  # User code may raise any exception.
            return error
        return None

    dtype = get_weight_dtype(module)
    runs_in_half = has_half_weights(module) and find_failure() is None
    if dtype != torch.float64:
        module.float()
    if runs_in_half and (failure := find_failure()):
        raise CasemateError(
            f"Training needs float32 weights, and the model runs only with {dtype} ones "
            f"({summarise_error(failure)}); in its forward method, cast to the dtype of the "
            "weights, as in x.to(self.layer.weight.dtype)."
        ) from failure


def _require_float_weights(module: nn.Module) -> None:
    tensors = [*module.parameters(), *module.buffers()]
    has_int8 = any(t.is_quantized or (t.dtype == torch.int8 and t.ndim > 1) for t in tensors)
    has_quantised_layers = any(QUANTISED_LAYERS.match(type(m).__module__) for m in module.modules())
    if has_quantised_layers or (has_int8 and not list_trainable_parameters([module])):
        raise CasemateError(
            "The model is quantised to int8, and its weights have no gradient; harden the float "
            "model, quantise the result, and audit that."
        )


def _run_on_sample(module: nn.Module, sample: Batch, shape: tuple[int, ...], training: bool) -> Any:
    """Run `module` on inputs of `shape`, which a purifier may have changed from `sample`'s."""
    sample = sample.to(get_weight_device(module) or sample.device)
    inputs = sample.inputs
    if shape:
        values = torch.linspace(0, 1, len(sample) * math.prod(shape), device=sample.device)
        inputs = values.view(len(sample), *shape).to(get_weight_dtype(module) or values.dtype)
    has_lengths = sample.lengths is not None and takes_lengths(module)
    set_training_mode(module, training)
    with disable_reentrant_checkpoints():
        return module(inputs, *[sample.lengths] * has_lengths)


def _align_training_output(module: nn.Module, run: Callable[[bool], Any]) -> None:
    """Add a hook that gives training outputs their evaluation form, until `extract_module`."""
    hook, device = None, get_weight_device(module) or CPU
    # A model that fails here is reported by `build_training_classifier`, on real inputs.
    with suppress(Exception), fork_global_rng(0, device), restore_buffers_on_exit(module):
        hook = build_output_hook(run)
    with suppress(NotImplementedError):  # A module from torch.export has only one mode.
        module.eval()
    if hook:
        module.register_forward_hook(hook)


def is_trained(record: ModelRecord) -> bool:
    """Return whether `record` may have trained weights. A user's factory may load its own."""
    return record.trained or is_file_spec(record.name)


def _copy_user_model(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise CasemateError(f"model must be an nn.Module or a name such as cnn, got {model!r:.60}.")
    if isinstance(model, Pipeline) and model.detectors:
        raise CasemateError(
            "Training would leave the model's detectors out of date; give its classifier, and the "
            "detectors as `detect`."
        )
    return copy_unwrapped_model(model)


def copy_unwrapped_model(model: nn.Module) -> nn.Module:
    """Copy `model` without any DataParallel or DistributedDataParallel wrapper."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    try:
        return copy_module(model)
    except Exception as error:  # Copying the model's attributes may raise any exception.
        raise CasemateError(
            f"The model cannot be copied ({summarise_error(error)}); "
            "give a model that copy.deepcopy accepts."
        ) from error


def build_training_classifier(
    module: nn.Module,
    sample: Batch,
    standardisation: Standardisation | None,
    select: Selector | None,
) -> Classifier:
    """Wrap `module` as a `Classifier`, and check that a training pass on `sample` works."""
    module.to(sample.device).eval()
    prepare = standardisation.apply if standardisation else None
    classifier = Classifier(module, sample, prepare=prepare, select=select)
    # Batch sizes vary in training, so test a size other than the one that `Classifier` probed.
    if failure := _find_training_error(classifier, sample.select(slice(1, None))):
        raise CasemateError(
            f"The model fails in a training pass ({summarise_error(failure)}); it must take "
            "batches of any size, and give gradients in training mode."
        ) from failure
    return classifier


def select_training_fast_path(classifier: Classifier, sample: Batch, *, bf16: bool) -> Classifier:
    """Return `classifier` on the fastest path on which a training pass on `sample` works."""
    bf16 = bf16 and not _has_unit_width_strided_conv(classifier, sample)
    classifier = select_fast_path(classifier, sample, bf16=bf16)
    tuned = classifier.fast_path
    slower = replace(tuned, channels_last=False), replace(tuned, bf16=False), FastPath()
    for fast_path in dict.fromkeys((tuned, *slower)):
        classifier = apply_fast_path(classifier, fast_path)
        if fast_path == FastPath() or _find_training_error(classifier, sample) is None:
            break
    return classifier


def _has_unit_width_strided_conv(classifier: Classifier, sample: Batch) -> bool:
    """Detect a convolution whose bf16 weight gradient is wrong and nondeterministic on a CPU."""
    widths: list[int] = []
    with ExitStack() as hooks:
        for layer in classifier.module.modules():
            if isinstance(layer, _ConvNd) and min(layer.stride[-1], layer.kernel_size[-1]) > 1:
                hook = layer.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[-1]))
                hooks.enter_context(hook)
        with classifier.freeze_module(), restore_buffers_on_exit(classifier.module):
            classifier.scores(sample)
    return sample.device.type == "cpu" and 1 in widths


def _find_training_error(classifier: Classifier, sample: Batch) -> Exception | None:
    weights = list_trainable_parameters([classifier.module])
    set_training_mode(classifier.module)
    try:
        with restore_buffers_on_exit(classifier.module):
            variance = classifier.logits(sample).var()
            if classifier.fast_path.bf16 and not variance.isfinite():
                return FloatingPointError("the logits are not finite in bf16")
            if weights:
                torch.autograd.grad(variance, weights, allow_unused=True)
    except Exception as error:  # User code may raise any exception.
        return error
    finally:
        classifier.module.eval()
    return None


def extract_module(classifier: Classifier, device: torch.device) -> nn.Module:
    """Return the module of `classifier` on `device`, without training's layout and hooks."""
    reset_memory_format(classifier.module)
    remove_output_hooks(classifier.module)
    return classifier.module.to(device).eval()
