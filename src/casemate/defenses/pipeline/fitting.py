"""Fits a pipeline's stages in order, and then calibrates its detectors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from casemate.attacks.base import Attack
from casemate.attacks.goals import Misclassify
from casemate.attacks.surrogate.ranking import select_surrogate
from casemate.attacks.verification import generate_adversarial_inputs
from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.data.sampling import sample_stratified
from casemate.data.standardisation import Bounds, ConvertedExamples
from casemate.defenses.batching import BATCH_VALUES, INFERENCE_VALUES, compute_max_rows
from casemate.defenses.detectors.base import (
    MAX_CALIBRATION_EXAMPLES,
    Detector,
    calibrate_thresholds,
)
from casemate.defenses.detectors.fitting import NON_ADAPTIVE_ATTACK
from casemate.defenses.learner import Learner
from casemate.defenses.pipeline.base import PipelineBase
from casemate.defenses.pipeline.stage_training import require_threat, train_stage
from casemate.models.classifier import Classifier
from casemate.models.execution.modules import has_half_weights
from casemate.models.stages import Fitting, Stage
from casemate.models.surrogate.fast_copy import can_upcast, open_fast_copy
from casemate.runtime.randomness import Randomness, derive_seed
from casemate.threats import Threat


@dataclass(frozen=True)
class PipelineFitter:
    """Fits `pipeline`. `train` and `held_out` are disjoint, and in the threat's input units."""

    pipeline: PipelineBase
    train: Examples
    held_out: Examples
    threat: Threat | None
    device: torch.device
    seed: int

    def fit_stage(self, stage: Stage) -> None:
        pipeline, train, held_out = self.pipeline, self.train, self.held_out
        classes = train.class_count
        is_detector = isinstance(stage, Detector)
        # A detector receives unpurified inputs.
        position = 0 if is_detector else pipeline.purifiers.index(stage)
        if earlier := [s for s in pipeline.purifiers[:position] if s.acts_on_inputs]:
            purify = partial(_apply_purifiers, earlier, self.device)
            train, held_out = ConvertedExamples(train, purify), ConvertedExamples(held_out, purify)
        if isinstance(stage, Learner):
            sample = train.spread().to(self.device)
            stage.build_from_sample(pipeline.observe(sample.x, sample.lengths), classes)
            upcast = has_half_weights(pipeline.bare) and can_upcast(
                Classifier(pipeline.get_downstream_model(stage), sample), sample
            )
            training_copy = pipeline.copy_for_training(stage, upcast=upcast)
            train_stage(stage, training_copy, train, held_out, self.threat, sample, self.seed)
        rest = partial(pipeline.run_from_stage, 0 if is_detector else position + 1, None)
        batches = partial(self._iterate_batches, train)
        with self._open_attacker(stage) as attacked:
            stage.fit(Fitting(batches, rest, classes, pipeline.observe, attacked, self.threat))

    def calibrate_detectors(self, false_positive_rate: float, bounds: Bounds) -> None:
        detectors, scores = self.pipeline.detectors, []
        batches = self._iterate_batches(self.held_out, MAX_CALIBRATION_EXAMPLES, INFERENCE_VALUES)
        with torch.no_grad():
            for batch in batches:
                observation = self.pipeline.observe(batch.x, batch.lengths)
                scores.append([d.compute_score_matrix(observation) for d in detectors])
        clean = [torch.cat(chunks) for chunks in zip(*scores, strict=True)]
        calibrate_thresholds(detectors, clean, false_positive_rate, bounds)

    def _iterate_batches(
        self, examples: Examples, max_examples: int, max_values: int = BATCH_VALUES
    ) -> Iterator[Batch]:
        indices = sample_stratified(examples, min(max_examples, len(examples)), self.seed)
        for chunk in indices.split(compute_max_rows(examples.take(indices[:1]).x, max_values)):
            yield examples.take(chunk).to(self.device)

    @contextmanager
    def _open_attacker(self, stage: Stage) -> Iterator[Callable[..., Batch]]:
        """Yield a function that attacks a batch, ignoring `stage`. Calls share one surrogate."""
        model: Classifier | None = None

        def attack_batch(batch: Batch, attack: Attack = NON_ADAPTIVE_ATTACK) -> Batch:
            nonlocal model
            threat = require_threat(stage, self.threat)
            random = Randomness(derive_seed(self.seed, "fitting", int(batch.index[0])), self.device)
            with torch.enable_grad():
                if model is None:
                    sample = batch.select(slice(0, min(8, compute_max_rows(batch.x[0]))))
                    model = Classifier(self.pipeline.get_downstream_model(stage), sample)
                    model = stack.enter_context(open_fast_copy(model, sample))
                    model = select_surrogate(model, threat.members[0].around(sample))
                goal = Misclassify(batch.targets)
                x = generate_adversarial_inputs(attack, model, batch, threat, goal, random)
                return batch.with_inputs(x)

        with ExitStack() as stack:
            yield attack_batch


@torch.no_grad()
def _apply_purifiers(stages: Sequence[Stage], device: torch.device, x: Tensor) -> Tensor:
    return nn.Sequential(*stages)(x.to(device))
