"""The classifier adapter: the only code that calls a user's model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.errors import CasemateError, summarise_error
from casemate.models.estimators.adapter import EstimatorModule
from casemate.models.execution.activation_checkpointing import disable_reentrant_checkpoints
from casemate.models.execution.chunking import Chunker
from casemate.models.execution.compilation import CompiledSteps
from casemate.models.execution.modules import Model, as_module, get_weight_dtype, takes_lengths
from casemate.models.execution.state import freeze_module, hook_layers
from casemate.models.interface.outputs import OutputAdapter, Selector
from casemate.models.surrogate.bpda import BpdaMode, resolve_gradient
from casemate.models.surrogate.heads import align_with_decision
from casemate.models.surrogate.smoothing import SiteRecorder, SmoothingSites, compute_widths
from casemate.models.surrogate.spec import Surrogate
from casemate.runtime.device import FastPath, is_out_of_memory
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.rows import ExampleSelector

EXTREME_SCALES = (100.0, -100.0)
TIE_MARGIN = 1e-6
RESET_REMEDY = "pass a function that resets the state and then calls the model."


@dataclass
class PassCounter:
    """The number of single examples that passed through the model, in each direction."""

    forward: int = 0
    backward: int = 0

    @property
    def total(self) -> int:
        return self.forward + self.backward


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Classifier:
    """Any model as an immutable function from a batch to logits. `replace` returns variants.

    Args:
        model: A module, a function that returns scores, or a fitted scikit-learn estimator.
        sample: Real inputs, on which the output format and the class count are detected.
        prepare: Maps inputs from the threat's units to the model's.
        select: The position or key of the scores in the output, or a function that finds them.

    Attributes:
        deployed: The model as its owner runs it. Every verdict comes from this module.
        module: The module that attacks and training run: `deployed`, or a faster copy.
        adapter, module_adapter: Convert the outputs of `deployed` and of `module` to logits.
        passes, chunker: The pass counts and the chunk size, shared between variants.
        fast_path: The optimisations that `logits` applies.
        compiled: If set, `logits` and `run_compiled` use these compiled forms of `module`.
        surrogate: How `logits` is differentiated.
        needs_two_rows: Whether the model fails on a batch of one, as after a bare `squeeze()`.
        breaks_ties: Whether the first of equal scores wins, since int8 scores often tie.
        output_scale: A factor for scores that are too small or too large to compute with.
        eot_samples: The number of EOT samples over which attacks average a stochastic model.
        detector_score_count: The number of detector scores that `run_detectors` returns.
        logit_scale: A typical logit difference, to which detector scores are scaled.
    """

    deployed: nn.Module
    module: nn.Module
    adapter: OutputAdapter
    module_adapter: OutputAdapter
    prepare: Callable[[Tensor], Tensor] | None
    device: torch.device
    class_count: int
    passes: PassCounter
    chunker: Chunker
    _signatures: dict[nn.Module, tuple[torch.dtype | None, bool]]
    fast_path: FastPath = field(default=FastPath())
    compiled: CompiledSteps | None = None
    surrogate: Surrogate = field(default=Surrogate())
    needs_two_rows: bool = False
    breaks_ties: bool = False
    output_scale: float = 1.0
    eot_samples: int = 1
    detector_score_count: int = 0
    logit_scale: float = 1.0

    def __init__(
        self,
        model: Model,
        sample: Batch,
        *,
        prepare: Callable[[Tensor], Tensor] | None = None,
        select: Selector | None = None,
    ) -> None:
        module = as_module(model)
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise CasemateError(
                "The model contains TorchScript, which hides its operations from attacks; pass "
                "the Python module, or one from torch.export."
            )
        initialise = vars(self).update
        initialise(deployed=module, module=module, prepare=prepare, device=sample.device)
        initialise(passes=PassCounter(), chunker=Chunker(), _signatures={})
        with self.freeze_module(), torch.no_grad():
            get_output = cache(partial(self._call_module, module, sample, FastPath()))
            adapter = self._detect_adapter(get_output, sample, select)
            scores = adapter.to_scores(get_output(), len(sample))
        if len(scores) != len(sample):
            raise CasemateError(
                "The model must return one row for each input, got scores of shape "
                f"{tuple(scores.shape)} for {len(sample)} inputs."
            )
        require_no_nan_scores(scores, sample)
        initialise(adapter=adapter, module_adapter=adapter, class_count=scores.shape[-1])

    @classmethod
    def derive(cls, source: "Classifier", **changes: Any) -> Self:
        """Return an instance of this class with the fields of `source`, updated by `changes`."""
        names = cls.__dataclass_fields__.keys()
        if unknown := changes.keys() - names:
            raise TypeError(f"{cls.__name__} has no fields {sorted(unknown)}.")
        derived = object.__new__(cls)
        vars(derived).update({k: v for k, v in vars(source).items() if k in names}, **changes)
        return derived

    def replace(self, **changes: Any) -> Self:
        """Return a variant with the fields in `changes` replaced."""
        return self.derive(self, **changes)

    def replace_eot_samples(self, eot_samples: int) -> Self:
        """Return a variant that attacks average over `eot_samples` samples."""
        return self.replace(eot_samples=eot_samples)

    def replace_chunk_size(self, size: int | None) -> Self:
        """Return a variant with its own `chunk_size` of `size`."""
        return self.replace(chunker=replace(self.chunker, size=size))

    def replace_surrogate(self, **changes: Any) -> Self:
        """Return a variant whose `Surrogate` has the fields in `changes` replaced."""
        return self.replace(surrogate=replace(self.surrogate, **changes))

    def replace_smoothing(self, smoothing: float | Tensor) -> Self:
        """Return a variant with this `smoothing`, or with one for each row of a `Problem`."""
        if isinstance(smoothing, Tensor):
            return self.replace_surrogate(smoothing=1.0, row_smoothing=smoothing)
        return self.replace_surrogate(smoothing=smoothing)

    def calibrate_smoothing(self, clean: Batch, attacked: Batch) -> Self:
        """Return a variant smoothed by how far each unit moves from `clean` to `attacked`."""
        recorders = SiteRecorder(), SiteRecorder()
        for batch, recorder in zip((clean, attacked), recorders, strict=True):
            # The same seed, so that a stochastic model's noise is not measured as movement.
            is_unrolled = self.surrogate.backward == "unrolled"
            with torch.set_grad_enabled(is_unrolled), fork_global_rng(0, self.device):
                self.run_surrogate(batch, exact=True, sites=recorder)
        return self.replace_surrogate(widths=compute_widths(*recorders))

    @property
    def chunk_size(self) -> int | None:
        """The maximum number of examples per call in `map_chunks`; None for no limit."""
        return self.chunker.size

    @property
    def is_stochastic(self) -> bool:
        return self.eot_samples > 1

    def logits(self, batch: Batch, *, exact: bool = False) -> Tensor:
        """Compute differentiable logits in at least float32.

        Args:
            batch: The inputs, in the threat's units.
            exact: Disable reduced precision and compilation.
        """
        if self.compiled and torch.compiler.is_compiling():
            return self._trace_logits(batch)
        if self.compiled and not (exact or torch.is_grad_enabled()):
            logits = self.run_compiled(Classifier._trace_logits, self, batch, row_count=len(batch))
            if logits is not None:
                return logits
        return self.run_surrogate(batch, exact=exact)[0]

    def run_compiled(
        self,
        step: Callable[..., Any],
        *arguments: Any,
        row_count: int,
        state: Iterable[Tensor] = (),
    ) -> Any:
        """Run `step`, which calls `logits` on `row_count` rows, as in `CompiledSteps.run_whole`."""
        if not self.compiled or row_count <= 1:
            return None
        if self.surrogate != Surrogate() or self.surrogate.smoothing:
            return None
        result = self.compiled.run_whole(self.module, step, *arguments, state=state)
        self.passes.forward += row_count * (result is not None)
        return result

    def _trace_logits(self, batch: Batch) -> Tensor:
        """Compute `logits` without the counters and function modes, which would break a graph."""
        dtype, has_lengths_parameter = self._signatures[self.module]
        inputs = [self._prepare_inputs(batch, dtype, self.fast_path).clone()]
        inputs += [batch.lengths] if batch.lengths is not None and has_lengths_parameter else []
        with self.fast_path.use_autocast(self.device):
            scores = self.module_adapter.capture_scores(partial(self.module, *inputs), len(batch))
        return _cast_to_input_dtype(
            batch, self._adjust_scores(self.module_adapter.to_logits(scores))
        )

    def run_surrogate(
        self, batch: Batch, *, exact: bool = False, sites: SmoothingSites | None = None
    ) -> tuple[Tensor, BpdaMode | None]:
        """Return `logits` and the pass's `BpdaMode`, if any. `sites` overrides the smoothing."""
        if self.needs_two_rows and len(batch) == 1:
            logits, bpda = self.run_surrogate(_repeat_row(batch), exact=exact, sites=sites)
            return logits[:1], bpda
        surrogate, inner_batch = self.surrogate, batch
        exact = exact or surrogate.uses_bpda
        fast_path = replace(self.fast_path, bf16=False) if exact else self.fast_path
        with fast_path.use_autocast(self.device), ExitStack() as stack:
            bpda = surrogate.enter_modes(stack, self.module, batch, self.class_count, sites)
            if bpda or surrogate.backward == "none":
                inner_batch = batch.with_inputs(bpda.inputs if bpda else batch.x.detach())
            compiled_call = self.compiled.call_module if self.compiled and not exact else None
            call = partial(self._call_module, self.module, inner_batch, fast_path, compiled_call)
            scores = self.module_adapter.capture_scores(call, len(batch))
        outputs = self.module_adapter.to_logits(bpda.resolve_tensor(scores) if bpda else scores)
        logits = outputs = self._adjust_scores(outputs)
        if bpda and surrogate.head:
            inner_logits = surrogate.head.compute_logits(bpda.trace)
            logits = outputs if inner_logits is None else inner_logits
        if surrogate.is_proxy and surrogate.is_aligned:
            decision = self.scores(batch) if surrogate.is_undefended else outputs
            logits = align_with_decision(logits, decision)
        return _cast_to_input_dtype(batch, logits), bpda

    def run_traced(self, batch: Batch) -> tuple[Tensor, BpdaMode]:
        """Return the logits of `batch` and a `BpdaMode` with the trace, even under `no_grad`."""
        surrogate = Surrogate("straight-through", self.surrogate.gradient_index)
        traced = self.replace(surrogate=surrogate)
        logits, bpda = traced.run_surrogate(batch, sites=SmoothingSites(None, 0.0))
        assert bpda is not None
        return logits, bpda

    def run_detectors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return differentiable logits, and a score per detector that is positive to reject."""
        logits = self.logits(batch, exact=True)
        return logits, logits[:, :0]

    def run_deployed_detectors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return what `run_detectors` does, computed by the deployed model."""
        scores = self.scores(batch)
        return scores, scores[:, :0]

    @torch.no_grad()
    def scores(self, batch: Batch) -> Tensor:
        """Compute the deployed model's scores for `batch`, in its own precision."""
        return self.map_rows(batch, lambda rows: [self._score_batch(batch.select(rows))])[0]

    def score_with_gradient(self, batch: Batch) -> Tensor:
        """Compute `scores` with the deployed model's autograd graph, if it has one."""
        if self.surrogate.backward != "none":
            try:
                return self._score_batch(batch)
            except Exception as error:  # User code may reject an input that requires a gradient.
                if is_out_of_memory(error):
                    raise
        return self.scores(batch.with_inputs(batch.x.detach()))

    def features(self, batch: Batch, *, exact: bool = False) -> tuple[Tensor, Tensor]:
        """Return `logits(batch, exact=exact)` and the input of the last linear layer that ran."""
        inputs: list[Tensor] = []
        linear = [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)]
        with hook_layers(linear, lambda _, x: inputs.append(resolve_gradient(x[0])), before=True):
            logits = self.logits(batch, exact=exact)
        if not inputs:
            raise CasemateError("Features are needed here; give a model that ends in nn.Linear.")
        is_repeated = self.needs_two_rows and len(batch) == 1
        return logits, (inputs[-1][:1] if is_repeated else inputs[-1]).to(logits.dtype)

    @contextmanager
    def tapped(self, layer: str, visit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        """Hook the output of a submodule for the duration of the block.

        Args:
            layer: A name from the model's `named_modules()`.
            visit: Receives the output, and returns a replacement or None.
        """
        layers = dict(self.module.named_modules())
        if layer not in layers:
            raise CasemateError(f"The model has no layer {layer!r}; see its named_modules().")

        def call_hook(_: nn.Module, __: Any, output: Any) -> Tensor | None:
            return visit(resolve_gradient(output) if isinstance(output, Tensor) else output)

        with layers[layer].register_forward_hook(call_hook):
            yield

    def freeze_module(self, *, batch_statistics: bool = False) -> AbstractContextManager[None]:
        return freeze_module(self.module, batch_statistics=batch_statistics)

    def map_chunks(
        self, row_count: int, function: Callable[[slice], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Concatenate the results of `function` on slices of `row_count` rows that fit memory."""
        return self.chunker.map_slices(row_count, function)

    def map_rows(
        self, batch: Batch, function: Callable[[ExampleSelector], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Run `map_chunks` on the rows of `batch`, with static shapes if `chunker` has them."""
        if not isinstance(batch.inputs, Tensor):
            return self.map_chunks(len(batch), function)
        return self.chunker.map_padded(len(batch), function, self.device)

    def _score_batch(self, batch: Batch) -> Tensor:
        if self.needs_two_rows and len(batch) == 1:
            return self._score_batch(_repeat_row(batch))[:1]
        output = self._call_module(self.deployed, batch, FastPath())
        return self._adjust_scores(self.adapter.to_scores(output, len(batch)).to(self.device))

    def _adjust_scores(self, scores: Tensor) -> Tensor:
        if self.breaks_ties:
            top, indices = scores.max(-1, keepdim=True)
            scores = scores.scatter(-1, indices, top + TIE_MARGIN * (1 + top.abs()))
        return scores if self.output_scale == 1 else scores * self.output_scale

    def _call_module(
        self,
        module: nn.Module,
        batch: Batch,
        fast_path: FastPath,
        compiled_call: Callable[..., Any] | None = None,
    ) -> Any:
        self.passes.forward += len(batch)
        if isinstance(module, EstimatorModule):
            return module(batch.inputs, batch)
        inputs = batch.inputs
        if module not in self._signatures:
            self._signatures[module] = get_weight_dtype(module), takes_lengths(module)
        dtype, has_lengths_parameter = self._signatures[module]
        if isinstance(inputs, Tensor):
            x = self._prepare_inputs(batch, dtype, fast_path)
            # A model that works in place must not write to the caller's tensor.
            inputs = x.clone() if x.data_ptr() == inputs.data_ptr() else x
        use_lengths = batch.lengths is not None and has_lengths_parameter
        run = partial(compiled_call, module) if compiled_call else module
        with disable_reentrant_checkpoints():
            return run(inputs, batch.lengths) if use_lengths else run(inputs)

    def _prepare_inputs(
        self, batch: Batch, dtype: torch.dtype | None, fast_path: FastPath
    ) -> Tensor:
        x = batch.restore_missing_values(batch.x)
        x = self.prepare(x) if self.prepare else x
        return fast_path.apply_memory_format(x.to(dtype or x.dtype))

    def _detect_adapter(
        self, get_output: Callable[[], Any], sample: Batch, select: Selector | None
    ) -> OutputAdapter:
        def run_scaled_inputs(scale: float) -> Any:
            extreme = sample.with_inputs((sample.x - 0.5) * scale)
            return self._call_module(self.deployed, extreme, FastPath())

        scales = EXTREME_SCALES if isinstance(sample.inputs, Tensor) else ()
        extremes = [partial(run_scaled_inputs, scale) for scale in scales]
        try:
            return OutputAdapter.from_calls([get_output, *extremes], len(sample), select)
        except CasemateError:
            raise
        except Exception as error:
            shape = f"shape {tuple(sample.x.shape[1:])}" if scales else "text"
            attributes = (v for part in self.deployed.modules() for v in vars(part).values())
            has_state = any(isinstance(value, Tensor) for value in attributes)
            hint = f" If it keeps state between calls, {RESET_REMEDY}" if has_state else ""
            raise CasemateError(
                f"The model fails on inputs of {shape} ({summarise_error(error)}); "
                f"check that the data has the size and channels that the model expects.{hint}"
            ) from error


def require_no_nan_scores(scores: Tensor, batch: Batch) -> None:
    """Raise if the `scores` of a clean `batch` have NaN. Under attack, NaN counts as broken."""
    if nan_count := int(scores.isnan().flatten(1).any(1).sum()):
        remedy = "check its weights, its precision and the range of the data"
        if batch.find_missing_values() is not None:
            remedy = "missing cells reach it as NaN, so fill them as you do in production"
        raise CasemateError(
            f"The model's scores are NaN for {nan_count} of {len(scores)} clean inputs; {remedy}."
        )


def _repeat_row(batch: Batch) -> Batch:
    return batch.select(torch.zeros(2, dtype=torch.long, device=batch.device))


def _cast_to_input_dtype(batch: Batch, logits: Tensor) -> Tensor:
    """Cast `logits` so that attacks can mix losses with inputs, whatever the weights' dtype."""
    x = batch.inputs
    is_full_precision = isinstance(x, Tensor) and x.is_floating_point() and x.itemsize >= 4
    return logits.to(batch.x.dtype) if is_full_precision else logits
