"""The identity of the function that a model computes, which decides whether to reuse a result.

Weights and clean predictions do not show a removed binarising step or another dropout rate. The
identity therefore also has the code and values that the model can read, the operators that it
runs, and its outputs on perturbed inputs. Each covers what the others miss: a branch that the
probe does not take, a setting in the environment, and a model that runs outside Python.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier, PassCounter
from casemate.models.execution.state import freeze_module, restore_buffers_on_exit
from casemate.models.stages import list_stages
from casemate.runtime.hashing import hash_reachable, hash_value
from casemate.runtime.output_directory import FUNCTION_PREFIX, Identity, are_close
from casemate.runtime.randomness import Randomness, fork_global_rng
from casemate.version import __version__

RECORDED_CLASS_COUNT = 4
# Inspecting a tensor or moving it changes no value.
_IGNORED_OPERATORS = frozenset({"__get__", "__repr__", "__format__", "to", "cpu", "cuda"})


def identify_model(classifier: Classifier, sample: Batch) -> Identity:
    """Identify the deployed model of `classifier` in evaluation mode, on the inputs `sample`."""
    weights = list(classifier.deployed.state_dict().values())
    identity: Identity = {"model": hash_value([weights, repr(list_stages(classifier.deployed))])}
    return identity | identify_function(classifier, sample)


def identify_function(classifier: Classifier, sample: Batch, *, training: bool = False) -> Identity:
    """Identify `classifier` on `sample` without its `state_dict`, leaving it unchanged.

    `training` records the operators of training mode instead of the outputs, which would depend on
    stages that an accelerator may not fit to the same weights twice.
    """
    module, probe_batch = classifier.deployed, _perturb_batch(sample)
    classifier = classifier.replace_chunk_size(None).replace(passes=PassCounter())

    def hash_state() -> dict[str, str]:
        weights = [v for v in module.state_dict(keep_vars=True).values() if isinstance(v, Tensor)]
        roots = module, classifier.prepare, classifier.adapter.to_scores
        return hash_reachable(roots, ignored=weights)

    # Kernels and their rounding depend on the platform, so each has keys of its own.
    torch_version = ".".join(torch.__version__.split(".")[:2])
    platform = f"Casemate {__version__}, torch {torch_version}, {sample.device.type}"
    if list_stages(module):  # Stages size their chunks by the number of threads.
        platform += f", {torch.get_num_threads()} threads"
    identity: Identity = {}
    with freeze_module(module), _restore_attributes_on_exit(module):
        initial_state = hash_state()
        # The first call may fill caches. Its batch size differs, to expose those keyed by shape.
        _run_probe(classifier, sample.select(slice(len(sample) // 2 + 1)))
        operators, scores = _run_repeatable_probe(classifier, probe_batch)
        # A value that a call changes is a counter or a cache, not part of the function.
        identity |= {k: v for k, v in hash_state().items() if initial_state.get(k, v) == v}
        if operators:
            identity[f"operators on {platform}"] = operators
        if scores and not training:
            identity[f"outputs on {platform}, {torch.backends.cpu.get_cpu_capability()}"] = scores
        if training:
            for submodule in module.modules():
                submodule.training = True
            if operators := _run_repeatable_probe(classifier, probe_batch).operators:
                identity[f"operators in training mode on {platform}"] = operators
    return {f"{FUNCTION_PREFIX}{key}": value for key, value in identity.items()}


class _ProbeResult(NamedTuple):
    """The hash of a pass's operators and its scores. Each is empty if it is not repeatable."""

    operators: str
    scores: list[float]


class _OperatorRecorder(TorchFunctionMode):
    """Records each distinct call of a torch function, with its scalar arguments."""

    def __init__(self) -> None:
        super().__init__()
        # Distinct calls only, since rounding may change how often a solver iterates.
        self.calls: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name not in _IGNORED_OPERATORS:
            self.calls[f"{name}{_format_scalars([args, sorted(kwargs.items())])}"] = None
        return func(*args, **kwargs)


def _format_scalars(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({','.join(map(_format_scalars, value))})"
    if isinstance(value, float):
        return f"{value:.4g}"  # It may have been computed from a tensor.
    return repr(value) if isinstance(value, int | str | torch.dtype) else ""


def _run_repeatable_probe(classifier: Classifier, batch: Batch) -> _ProbeResult:
    first, second = _run_probe(classifier, batch), _run_probe(classifier, batch)
    return _ProbeResult(
        first.operators if first.operators == second.operators else "",
        first.scores if are_close(first.scores, second.scores) else [],
    )


def _run_probe(classifier: Classifier, batch: Batch) -> _ProbeResult:
    recorder = _OperatorRecorder()
    try:
        with _seed_all_generators(batch.device), recorder:
            scores = classifier.scores(batch)
    except Exception:  # A model may reject perturbed inputs, or return more in training mode.
        return _ProbeResult(hash_value(list(recorder.calls)), [])
    scores = scores.cpu().float().nan_to_num().flatten(1)
    summary = torch.cat([scores[:, :RECORDED_CLASS_COUNT], scores.amax(1, keepdim=True)], 1)
    return _ProbeResult(hash_value(list(recorder.calls)), summary.flatten().tolist())


def _perturb_batch(sample: Batch) -> Batch:
    """Add weak to strong noise within the range of `sample`, identically on every device."""
    if not isinstance(sample.inputs, Tensor) or not sample.x.is_floating_point():
        return sample
    x = sample.x.cpu()
    finite = x.nan_to_num(0.0, 0.0, 0.0)
    # The columns of a table each have a range of their own.
    low, high = finite.aminmax(dim=0) if x.ndim == 2 else finite.aminmax()
    noise = low + (high - low) * Randomness(0).uniform(x)
    strength = torch.linspace(0.02, 0.7, len(x), dtype=x.dtype).view(-1, *[1] * (x.ndim - 1))
    return sample.with_inputs(torch.lerp(x, noise, strength).to(sample.x.device))


@contextmanager
def _seed_all_generators(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(fork_global_rng(0, device))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        yield


@contextmanager
def _restore_attributes_on_exit(module: nn.Module) -> Iterator[None]:
    """Undo what the probes assign, so that a job gives the same result with and without them."""
    saved = [(vars(submodule), dict(vars(submodule))) for submodule in module.modules()]
    with ExitStack() as stack:
        stack.enter_context(restore_buffers_on_exit(module))
        if "torch._dynamo" in sys.modules:  # A compiled model would compile for each probe.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            yield
        finally:
            for attributes, values in saved:
                attributes.clear()
                attributes.update(values)
