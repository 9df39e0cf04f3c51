"""Building the list of surrogates of a model, each checked against the model itself."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.stages import list_gradient_indices, list_stages
from casemate.models.surrogate.dequantisation import build_dequantised, is_quantised
from casemate.models.surrogate.fast_copy import open_fast_copy, take_probe_batch
from casemate.models.surrogate.heads import InnerLogits, list_member_heads, pad_binary_logits
from casemate.models.surrogate.input_filter import fit_input_filter
from casemate.models.surrogate.probing import SurrogateProbe, is_duplicate, is_stochastic, run_probe
from casemate.models.surrogate.secant import INPUT_MARKER
from casemate.models.surrogate.selection import build_soft_selection
from casemate.models.surrogate.trace import ROUND_TRIP
from casemate.runtime.device import copy_to_host

# Activations whose derivative vanishes on one side at most, so that they cannot mask a gradient.
STANDARD_ACTIVATIONS = frozenset(
    {"relu", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish", "hardswish", "softplus"}
)
MIN_UNSATURATED_COSINE = 0.9
MIN_SCALED_COSINE = 0.9999
MIN_IDENTITY_COSINE = 0.95
MAX_ZERO_FRACTION = 0.1
LOGIT_TOLERANCE = 1e-2
# Inner logits are a head if they give the model's decision on this fraction of the sample.
MIN_DECISION_AGREEMENT = 0.5


@dataclass(frozen=True)
class SurrogateSet:
    """The surrogates of one model, and what its structure suggests about them.

    Attributes:
        surrogates: The first has the model's own gradient, or its stages' first approximations.
        masking_causes: Descriptions of the steps that are known to mask or distort the gradient.
        is_standard: Whether the model is an ordinary network, whose own gradient needs no trial.
        feature_source: The surrogate to distil a head on, if the model needs one.
        unexplained_preprocessing: `InputFilter.residual_fraction` of a step outside torch.
    """

    surrogates: tuple[Classifier, ...]
    masking_causes: tuple[str, ...] = ()
    is_standard: bool = True
    feature_source: Classifier | None = None
    unexplained_preprocessing: float = 0.0

    def replace_eot_samples(self, eot_samples: int) -> "SurrogateSet":
        surrogates = tuple(model.replace_eot_samples(eot_samples) for model in self.surrogates)
        return replace(self, surrogates=surrogates)


def build_surrogates(
    classifier: Classifier, sample: Batch, stack: ExitStack | None = None
) -> SurrogateSet:
    """Build each distinct surrogate of `classifier` that runs on `sample` and keeps its logits.

    `stack` keeps the copy of an inner, undefended classifier open. Without it, none is built.
    """
    if not isinstance(sample.inputs, Tensor) or not sample.x.is_floating_point():
        return SurrogateSet((classifier,))
    if not list_stages(classifier.module):
        builder = _SurrogateBuilder(classifier, take_probe_batch(sample))
        if builder.is_standard:
            return SurrogateSet(tuple(probe.classifier for probe in builder.probes))
    builder = _SurrogateBuilder(classifier, sample)
    builder.add_candidates()
    surrogates = [probe.classifier for probe in builder.probes]
    if stack is not None and builder.may_have_defense:
        surrogates += _build_undefended_surrogates(classifier, sample, stack, builder.probes)
    causes, unexplained = tuple(sorted(builder.masking_causes)), builder.unexplained_preprocessing
    return SurrogateSet(tuple(surrogates), causes, False, builder.feature_source, unexplained)


def build_autograd_surrogate(classifier: Classifier, sample: Batch) -> Classifier:
    """Return `classifier` with the deployed model's own gradient, if `sample` shows it has one."""
    autograd = classifier.replace_surrogate(backward="own", gradient_index=None)
    if not isinstance(sample.inputs, Tensor) or run_probe(autograd, take_probe_batch(sample)):
        return autograd
    return autograd.replace_surrogate(backward="none")


def _build_undefended_surrogates(
    classifier: Classifier, sample: Batch, stack: ExitStack, existing: list[SurrogateProbe]
) -> list[Classifier]:
    """Build the surrogates of the inner classifier that duplicate none of `existing`."""
    for layer in _list_classifier_candidates(classifier.deployed):
        with suppress(Exception), ExitStack() as inner_stack:  # Most layers are not classifiers.
            inner = Classifier(layer, take_probe_batch(sample), prepare=classifier.prepare)
            if inner.class_count != classifier.class_count or is_stochastic(inner, sample):
                continue
            inner = inner_stack.enter_context(open_fast_copy(inner, sample, bf16=False))
            surrogates = build_surrogates(inner, sample).surrogates
            probes = [run_probe(model, sample) for model in surrogates]
            usable = [probe for probe in probes if probe and probe.gradient.any()]
            if not usable:
                continue
            stack.push(inner_stack.pop_all())
            names = "deployed", "adapter", "needs_two_rows", "passes"
            shared = {name: getattr(classifier, name) for name in names}
            return [
                probe.classifier.replace(**shared).replace_surrogate(is_undefended=True)
                for probe in usable
                if not any(is_duplicate(probe, other) for other in existing)
            ]
    return []


def _list_classifier_candidates(model: nn.Module) -> Iterator[nn.Module]:
    """Yield an int8 model's float copy, then submodules with most weights, outermost first."""
    stage_layers = {layer for stage in list_stages(model) for layer in stage.modules()}

    def count_weights(module: nn.Module) -> int:
        layers = (layer for layer in module.modules() if layer not in stage_layers)
        return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))

    if is_quantised(model):
        with suppress(Exception):  # The model may hold something that cannot be copied.
            yield build_dequantised(model)
    minimum_count = count_weights(model) / 2
    layers = deque(model.children())
    while layers:
        layer = layers.popleft()
        if count_weights(layer) > minimum_count:
            if not list_stages(layer):
                yield layer
            layers.extend(layer.children())


class _SurrogateBuilder:
    """Traces the model, and adds a surrogate for each possible cause of gradient masking."""

    def __init__(self, classifier: Classifier, sample: Batch) -> None:
        self.classifier, self.sample = classifier, sample
        self.feature_source: Classifier | None = None
        self.unexplained_preprocessing = 0.0
        baseline = run_probe(classifier, sample) or run_probe(
            classifier.replace_surrogate(backward="none"), sample, reraise=True
        )
        assert baseline is not None
        self.baseline, self.probes = baseline, [baseline]
        self.straight_through = straight = self._try_surrogate(backward="straight-through")
        secant = self._try_surrogate(backward="secant", smoothing=1.0)
        traced = secant or straight
        self.trace = traced.trace if traced else None
        self.traced_logits = (traced or baseline).logits
        if secant and self.trace and (self._list_nonlinearities() - {("relu",)}):
            self.probes.append(secant)
        self.best_bpda = self.probes[-1] if len(self.probes) > 1 else straight or secant
        self.is_graph_cut = not (straight and is_duplicate(straight, baseline))
        if self.is_graph_cut and self.trace and baseline.gradient.any() and self._is_unseeded():
            self.is_graph_cut = bool(self.trace.graph_cuts)

    @property
    def is_standard(self) -> bool:
        trace = self.trace
        if trace is None or self.masking_causes or trace.has_preprocessing or trace.graph_cuts:
            return False
        unusual = self._list_nonlinearities() - {(name,) for name in STANDARD_ACTIVATIONS}
        # Gates and bounded activations are standard too, as long as they do not saturate.
        is_unsaturated = is_duplicate(self.probes[-1], self.baseline, MIN_UNSATURATED_COSINE)
        if any(not is_unsaturated or INPUT_MARKER in names for names in unusual):
            return False
        return not self._needs_head()

    @property
    def masking_causes(self) -> set[str]:
        trace, baseline = self.trace, self.baseline
        causes = set(trace.discontinuities) if trace else set()
        if len(self._agreeing_logits) > 1:
            causes.add("a combination of several sets of logits")
        if trace and trace.has_inner_optimisation:
            causes.add("optimisation at test time")
        if self.is_graph_cut:
            causes |= (trace and trace.graph_cuts) or causes or {"an unidentified step"}
        if not (causes or baseline.gradient.any()) and baseline.logits.diff(dim=0).any():
            causes.add("an operation without a gradient")
        return causes

    @property
    def may_have_defense(self) -> bool:
        if list_stages(self.classifier.module) or self.masking_causes:
            return True
        return not self.trace or self.trace.has_preprocessing

    def add_candidates(self) -> None:
        module = self.classifier.module
        for index in list_gradient_indices(module)[1:]:
            self._add_probe(self._try_surrogate(backward="own", gradient_index=index))
        has_graph_cuts = bool(self.trace and self.trace.graph_cuts)
        self._add_probe(self.straight_through, allow_duplicate=has_graph_cuts)
        bpda = self.best_bpda.classifier if self.best_bpda else None
        bases = [bpda] if bpda else []
        if self.may_have_defense:
            backward = bpda.surrogate.backward if bpda else "straight-through"
            smoothing = float(backward == "secant")
            skipping = self._try_surrogate(
                backward=backward, smoothing=smoothing, skips_preprocessing=True
            )
            bases += [skipping.classifier] if skipping and self._add_probe(skipping) else []
            bases += self._add_filtered(skipping) if skipping else []
        if self.trace and self.trace.has_inner_optimisation:
            self._add_probe(self._try_surrogate(backward="unrolled", smoothing=1.0))
        if any(stage.gradient != "exact" for stage in list_stages(module)):
            # A stage's declared approximation may be wrong too.
            undeclared = self._try_surrogate(backward="secant", smoothing=1.0, gradient_index=None)
            self._add_probe(undeclared)
        if bpda and self._needs_head():
            if self.straight_through and self.straight_through is not self.best_bpda:
                bases.append(self.straight_through.classifier)
            self._add_heads(bases)

    def _add_filtered(self, identity_probe: SurrogateProbe) -> list[Classifier]:
        is_opaque = self.trace is not None and ROUND_TRIP in self.trace.discontinuities
        fitted = fit_input_filter(self.classifier, self.sample) if is_opaque else None
        if fitted is None:
            return []
        self.unexplained_preprocessing = fitted.residual_fraction
        filtered = identity_probe.classifier.replace_surrogate(input_filter=fitted.kernel)
        probe = run_probe(filtered, self.sample)
        if probe is None or is_duplicate(probe, identity_probe, MIN_IDENTITY_COSINE):
            return []
        return [probe.classifier] if self._add_probe(probe) else []

    @cached_property
    def _inner_logits(self) -> list[Tensor]:
        logits = [x.detach() for x in self.trace.inner_logits] if self.trace else []
        return copy_to_host(*logits) if logits else []

    @cached_property
    def _agreeing_logits(self) -> tuple[int, ...]:
        """The indices of the inner logits that mostly agree with the model's decision."""
        decisions = self.traced_logits.argmax(-1)
        if self.trace is None or decisions.ndim != 1:
            return ()
        return tuple(
            index
            for index, logits in enumerate(self._inner_logits)
            if _is_dense(logits) and _compute_agreement(logits, decisions) >= MIN_DECISION_AGREEMENT
        )

    def _add_heads(self, bases: list[Classifier]) -> None:
        assert self.trace is not None
        indices = self._agreeing_logits
        if not indices:
            self.feature_source = None if self.trace.features is None else bases[0]
            self._add_soft_selection(bases)
            return
        candidates = [base.replace_surrogate(head=InnerLogits(indices)) for base in bases]
        candidates += [bases[0].replace_surrogate(head=head) for head in list_member_heads(indices)]
        self.probes += filter(None, (run_probe(model, self.sample) for model in candidates))

    def _add_soft_selection(self, bases: list[Classifier]) -> None:
        assert self.trace is not None
        if not self.trace.selections:
            return
        item_count = max(scores.shape[1] for scores, _ in self.trace.selections)
        with suppress(Exception):  # The model may not expect the same item several times.
            head = build_soft_selection(self.baseline.classifier, self.sample, item_count)
            candidates = (base.replace_surrogate(head=head) for base in bases)
            self.probes += filter(None, (run_probe(model, self.sample) for model in candidates))

    def _needs_head(self) -> bool:
        """Return whether the output is anything but a scaled copy of one layer's logits."""
        trace = self.trace
        if trace is None or not trace.inner_logits:
            return trace is not None and bool(trace.discontinuities)
        last = self._inner_logits[-1]
        inner, output = (
            z - z.mean(1, keepdim=True) for z in (pad_binary_logits(last), self.traced_logits)
        )
        if inner.shape != output.shape:
            return False
        cosine = torch.cosine_similarity(inner.flatten(), output.flatten(), 0, eps=1e-30)
        is_tally = bool(trace.discontinuities) and not _is_dense(last)
        is_vote = len(self._agreeing_logits) > 1
        return trace.has_postprocessing or is_vote or is_tally or not cosine > MIN_SCALED_COSINE

    def _list_nonlinearities(self) -> set[tuple[str, ...]]:
        return self.trace.nonlinearities - {(), (INPUT_MARKER,)} if self.trace else set()

    def _try_surrogate(self, **changes: Any) -> SurrogateProbe | None:
        """Probe the surrogate with `changes`; None unless it runs and gives the model's logits."""
        probe = run_probe(self.classifier.replace_surrogate(**changes), self.sample)
        expected = self.baseline.logits
        if probe is None or probe.logits.shape != expected.shape:
            return None
        error = (probe.logits - expected).nan_to_num(0.0).abs().amax(1)
        is_same = (error <= LOGIT_TOLERANCE * expected.nan_to_num().std(1)).float().mean() > 0.5
        return probe if is_same or self._is_unseeded() else None

    def _is_unseeded(self) -> bool:
        """Return whether the model samples from a generator other than torch's."""
        repeat = run_probe(self.baseline.classifier, self.sample)
        return repeat is not None and not torch.allclose(repeat.logits, self.baseline.logits)

    def _add_probe(self, probe: SurrogateProbe | None, allow_duplicate: bool = False) -> bool:
        if probe is None or not probe.gradient.any():
            return False
        if not allow_duplicate and any(is_duplicate(probe, other) for other in self.probes):
            return False
        self.probes.append(probe)
        return True


def _compute_agreement(logits: Tensor, decisions: Tensor) -> Tensor:
    return (pad_binary_logits(logits).argmax(1) == decisions).float().mean()


def _is_dense(logits: Tensor) -> bool:
    """Return False if exact zeros mark `logits` as a tally, with no gradient for most classes."""
    # One class that is always zero is only a reference for the others.
    is_zero = logits == 0
    return bool(is_zero.float().mean() < MAX_ZERO_FRACTION or is_zero.any(0).sum() == 1)
