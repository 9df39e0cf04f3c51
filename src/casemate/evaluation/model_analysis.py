"""Determines from a few examples how to attack a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from casemate.attacks.surrogate.head_distillation import distil_head
from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.defenses.pipeline.call_log import record_pipeline_calls
from casemate.defenses.pipeline.core import Pipeline
from casemate.evaluation.config import AuditConfig
from casemate.evaluation.rejecting_classifier import RejectingClassifier
from casemate.evaluation.search.plan import SearchPlan, TrialOptions, plan_evasion, plan_search
from casemate.models.classifier import Classifier
from casemate.models.inspection.consistency import normalise_output_scale
from casemate.models.surrogate.build import SurrogateSet, build_surrogates
from casemate.models.surrogate.fast_copy import take_probe_batch
from casemate.models.surrogate.probing import is_stochastic
from casemate.threats.base import Threat

# In float32, every other probability underflows once the first logit leads by this much.
SATURATING_GAP = 80
MIN_SATURATED_FRACTION = 0.25
MAX_DISTILLATION_EXAMPLES = 256
MAX_DISTILLATION_VALUES = 2**23


@dataclass(frozen=True)
class ModelAnalysis:
    """The plans for attacking `examples` under `threat` with `config`.

    Attributes:
        model: The model with its own gradient and its number of EOT samples.
        plans: One for each member of the threat.
        obstacles: `SurrogateSet.masking_causes`.
        is_saturated: Whether its softmax leaves cross-entropy little or no gradient.
        hidden_detectors: The detectors of nested pipelines, whose rejections are not observable.
    """

    model: Classifier
    examples: Examples
    threat: Threat
    config: AuditConfig
    plans: tuple[SearchPlan, ...]
    obstacles: tuple[str, ...] = ()
    is_saturated: bool = False
    hidden_detectors: tuple[str, ...] = ()

    @property
    def classifier_plans(self) -> list[SearchPlan]:
        """The plans for the model without any detectors."""
        return [plan.base or plan for plan in self.plans]

    @property
    def is_defended(self) -> bool:
        """Whether an attack that follows the model's own gradient is expected to fall short."""
        return self.model.is_stochastic or any(plan.is_suspect for plan in self.classifier_plans)

    def load_batch(self, indices: Tensor) -> Batch:
        return self.examples.take(indices).to(self.model.device)

    def replace_thresholds(self, thresholds: Tensor) -> "ModelAnalysis":
        """Return the analysis of the same pipeline with other detector `thresholds`."""

        def apply_thresholds(model: Classifier) -> Classifier:
            return model.replace(thresholds=thresholds)

        plans = tuple(plan.map_models(apply_thresholds) for plan in self.plans)
        return replace(self, model=apply_thresholds(self.model), plans=plans)


@contextmanager
def analyse_model(
    model: Classifier,
    examples: Examples,
    sample: Batch,
    threat: Threat,
    config: AuditConfig,
    *,
    is_audit: bool = True,
) -> Iterator[ModelAnalysis]:
    """Build and rank the surrogates of `model` under each member of `threat`.

    Args:
        examples: The training data of a distilled head; `sample` is a few of them.
        is_audit: If False, a standard network keeps its own gradient with no trial, so that a
            short attack is not dominated by its preparation.
    """
    rejecting = model if isinstance(model, RejectingClassifier) else None
    base = rejecting.base if rejecting else model
    if not rejecting:
        base = normalise_output_scale(base, base.scores(take_probe_batch(sample)))
    regions = [member.around(sample) for member in threat.members]
    has_gradients = any(map(config.has_gradients, regions))
    is_white_box = config.attack is None or config.attack.knowledge == "white-box"
    needs_surrogates = has_gradients and (is_audit or is_white_box)
    with ExitStack() as stack:
        candidates = SurrogateSet((base,), is_standard=False)
        if needs_surrogates:
            candidates = _build_candidates(base, examples, sample, config.seed, stack)
        if candidates.is_standard and not is_audit:
            candidates, sample = SurrogateSet((base,)), take_probe_batch(sample)
        with record_pipeline_calls() as called:
            # The trace of a standard network has shown no random operation, so few rows suffice.
            probed = take_probe_batch(sample) if candidates.is_standard else sample
            is_base_random = is_stochastic(base, probed)
        # Rejections would hide a random detector that accepts the whole sample.
        is_random = is_base_random or bool(rejecting and is_stochastic(rejecting.joint, sample))
        base_draws = config.effort.eot_samples if is_base_random else 1
        draws = config.effort.eot_samples if is_random else 1
        model = base = base.replace_eot_samples(base_draws)
        candidates = candidates.replace_eot_samples(base_draws)
        if rejecting:
            model = rejecting.replace_models(base, rejecting.joint).replace_eot_samples(draws)

        plans = [SearchPlan.from_model(model)] * len(regions)
        if needs_surrogates:
            options = TrialOptions(config.uses_own_gradient, not is_audit, config.seed)
            plans = [plan_search(candidates, region, options) for region in regions]
            if isinstance(model, RejectingClassifier):
                joints = build_surrogates(model.joint, sample).replace_eot_samples(draws)
                pairs = zip(plans, regions, strict=True)
                plans = [plan_evasion(model, p, joints, region, options) for p, region in pairs]
        nested = (module for module in base.deployed.modules() if isinstance(module, Pipeline))
        hidden = {*nested, *called} - {rejecting.pipeline if rejecting else None}
        names = tuple(sorted({name for pipeline in hidden for name in pipeline.alarm_names}))
        causes, is_saturated = candidates.masking_causes, is_audit and _is_saturated(base, sample)
        yield ModelAnalysis(
            model, examples, threat, config, tuple(plans), causes, is_saturated, names
        )


def _build_candidates(
    model: Classifier, examples: Examples, sample: Batch, seed: int, stack: ExitStack
) -> SurrogateSet:
    candidates = build_surrogates(model, sample, stack)
    if candidates.feature_source is None:
        return candidates
    count = min(MAX_DISTILLATION_EXAMPLES, MAX_DISTILLATION_VALUES // sample.x[0].numel())
    batch = examples.spread(min(max(count, len(sample)), len(examples))).to(model.device)
    distilled = distil_head(candidates.feature_source, batch, seed)
    return replace(candidates, surrogates=(*candidates.surrogates, *filter(None, [distilled])))


@torch.no_grad()
def _is_saturated(model: Classifier, sample: Batch) -> bool:
    top = model.logits(sample, exact=True).topk(2).values
    is_saturated = top[..., 0] - top[..., 1] > SATURATING_GAP
    return bool(is_saturated.float().mean() >= MIN_SATURATED_FRACTION)
