"""Presents a pipeline with detectors as a classifier that errs only on accepted inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn

from casemate.attacks.goals import gather_class_logits
from casemate.data.batch import Batch
from casemate.defenses.pipeline.core import Pipeline
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.models.surrogate.fast_copy import open_fast_copy
from casemate.runtime.rows import flatten_examples

MAX_DETECTOR_SCORE = 1e12
# A score that equals its threshold is accepted, and is shown to attacks as this far below it.
LEVEL_AT_THRESHOLD = -0.01
# The label's minimum margin on a rejected input, relative to the logits, which avoids a tie.
MIN_REJECTION_MARGIN = 1e-4
# The temperature of the soft minimum over the margins.
BLEND_TEMPERATURE = 0.25


def compress_detector_scores(scores: Tensor) -> Tensor:
    """Convert `scores` to levels: same sign and order, with compressed, comparable tails."""
    finite = scores.nan_to_num(MAX_DETECTOR_SCORE)
    return finite.clamp(-MAX_DETECTOR_SCORE, MAX_DETECTOR_SCORE).asinh()


class _LogitsAndLevels(nn.Module):
    """Concatenates logits and levels, so that detectors get surrogates like any model."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.pipeline = pipeline

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        logits, scores = self.pipeline.screen(x, lengths)
        return torch.cat([logits, compress_detector_scores(scores)], 1)


@dataclass(frozen=True)
class ReferenceOutputs:
    """The pipeline's outputs on clean inputs. `features` is None if they are unavailable."""

    logits: Tensor
    levels: Tensor
    features: Tensor | None


@dataclass(frozen=True, eq=False, init=False, repr=False)
class RejectingClassifier(Classifier):
    """Raises the label's logit above all others wherever a detector rejects the input.

    Any attack on it therefore seeks an input that is misclassified and accepted, with the smaller
    of the two margins as its loss, and verification needs no other rule.

    Attributes:
        base: The same pipeline without its rejections.
        joint: The pipeline as a model whose output is its logits and then its levels.
        thresholds: For each level, the highest that is accepted; zeros as deployed.
        lacks_gradient: For each level, whether `joint` gives it no gradient.
    """

    pipeline: Pipeline = field(kw_only=True)
    base: Classifier = field(kw_only=True)
    joint: Classifier = field(kw_only=True)
    reference: ReferenceOutputs = field(kw_only=True)
    thresholds: Tensor | float = 0.0
    lacks_gradient: tuple[bool, ...] = ()

    def replace_models(self, base: Classifier, joint: Classifier) -> Self:
        """Return a copy with the surrogates `base` for the classifier and `joint` for detectors."""
        return self.replace(base=base, joint=joint, surrogate=base.surrogate)

    def replace_smoothing(self, smoothing: float | Tensor) -> Self:
        base, joint = (model.replace_smoothing(smoothing) for model in (self.base, self.joint))
        return self.replace_models(base, joint)

    def calibrate_smoothing(self, clean: Batch, attacked: Batch) -> Self:
        base = self.base.calibrate_smoothing(clean, attacked)
        return self.replace_models(base, self.joint.calibrate_smoothing(clean, attacked))

    def run_detectors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, levels = self._split_outputs(self.joint.logits(batch))
        if self.base.surrogate != self.joint.surrogate:
            logits = self.base.logits(batch, exact=True)
        return logits, levels + LEVEL_AT_THRESHOLD * (levels == 0)

    def run_deployed_detectors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._split_outputs(self.joint.scores(batch))

    def logits(self, batch: Batch, *, exact: bool = False) -> Tensor:
        logits, levels = self.run_detectors(batch)
        candidates = _list_label_logits(logits, batch.targets, self.logit_scale * levels)
        # Steps on one margin at a time would zigzag along the ridge where the two are equal.
        temperature = BLEND_TEMPERATURE * self.logit_scale
        blend = temperature * (candidates / temperature).logsumexp(1, keepdim=True)
        raised = candidates.detach().amax(1, keepdim=True) + (blend - blend.detach())
        return logits.scatter(1, batch.targets[:, None], raised)

    def scores(self, batch: Batch) -> Tensor:
        return self._apply_rejections(*self.run_deployed_detectors(batch), batch.targets)

    def score_with_gradient(self, batch: Batch) -> Tensor:
        logits, levels = self._split_outputs(self.joint.score_with_gradient(batch))
        return self._apply_rejections(logits, levels, batch.targets)

    def _apply_rejections(self, logits: Tensor, levels: Tensor, labels: Tensor) -> Tensor:
        finite, level = logits.nan_to_num(0.0, 0.0, 0.0), levels.amax(1, keepdim=True)
        min_margin = MIN_REJECTION_MARGIN * (1 + finite.abs().amax(1, keepdim=True))
        candidates = _list_label_logits(finite, labels, self.logit_scale * level + min_margin)
        raised = finite.scatter(1, labels[:, None], candidates.amax(1, keepdim=True))
        return raised.where(level > 0, logits)

    def _split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, : self.class_count], outputs[:, self.class_count :] - self.thresholds


def _list_label_logits(logits: Tensor, labels: Tensor, margins: Tensor) -> Tensor:
    """Return the label's logit, and the logits at which it would lead by each of `margins`."""
    top_wrong = logits.scatter(1, labels[:, None], -torch.inf).amax(1, keepdim=True)
    return torch.cat([gather_class_logits(logits, labels)[:, None], top_wrong + margins], 1)


def get_rejecting_pipeline(module: nn.Module) -> Pipeline | None:
    """Return `module` if it is a pipeline that can reject inputs, and otherwise None."""
    module = getattr(module, "_orig_mod", module)
    return module if isinstance(module, Pipeline) and module.alarm_names else None


def strip_detectors(pipeline: Pipeline) -> nn.Module:
    """Return the module that computes the logits of `pipeline`, without needless detectors."""
    if not pipeline.is_ready or any(detector.answers for detector in pipeline.detectors):
        return pipeline
    return pipeline.get_downstream_model(pipeline.detectors[0])


@contextmanager
def open_rejecting_classifier(
    pipeline: Pipeline,
    base: Classifier,
    sample: Batch,
    reference_batch: Batch,
    batch_size: int | None,
) -> Iterator[RejectingClassifier]:
    """Wrap `pipeline`, whose classifier is `base`. Attacks may imitate `reference_batch`."""
    joint = Classifier(_LogitsAndLevels(pipeline), sample).replace(passes=base.passes)
    # A threshold is sharp, and bf16 would blur it by more than the last steps move a score.
    with open_fast_copy(joint, sample, bf16=False) as joint:
        joint = joint.replace_chunk_size(batch_size or joint.chunk_size)
        joint.chunker.has_static_shapes = base.chunker.has_static_shapes
        logits, levels = joint.scores(reference_batch).tensor_split([base.class_count], 1)
        yield RejectingClassifier.derive(
            joint,
            pipeline=pipeline,
            base=base,
            joint=joint,
            reference=ReferenceOutputs(logits, levels, _compute_features(base, reference_batch)),
            class_count=base.class_count,
            detector_score_count=len(pipeline.alarm_names),
            logit_scale=float(logits.nan_to_num(0.0, 0.0, 0.0).std(1).mean()) or 1.0,
        )


def _compute_features(base: Classifier, reference_batch: Batch) -> Tensor | None:
    def compute_chunk(indices: slice) -> list[Tensor]:
        return [flatten_examples(base.features(reference_batch.select(indices), exact=True)[1])]

    try:
        with torch.no_grad():
            (features,) = base.map_chunks(len(reference_batch), compute_chunk)
    except CasemateError:
        return None
    return features if len(features) == len(reference_batch) else None
