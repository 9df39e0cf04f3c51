"""Trains a `Learner` stage with the training engine."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.data.sampling import sample_stratified
from casemate.defenses.learner import Learner, Lesson
from casemate.defenses.pipeline.base import PipelineBase
from casemate.engine import Method, Session, Trainer
from casemate.engine.defaults import resolve_recipe
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.models.execution.fast_path import (
    apply_fast_path,
    reset_memory_format,
    select_fast_path,
)
from casemate.models.execution.state import freeze_module
from casemate.models.stages import Stage, use_stage_gradient
from casemate.registry import get_registered_id
from casemate.threats import Linf, Threat


class StageTrainingMethod(Method):
    """The method that trains `learner` and freezes the rest of `pipeline`."""

    def __init__(self, learner: Learner, pipeline: PipelineBase) -> None:
        self.learner, self.pipeline, self.preset = learner, pipeline, learner.preset
        self._downstream_model = pipeline.get_downstream_model(learner)
        self.judged_by = learner.judged_by  # type: ignore[misc]

    @property
    def name(self) -> str:
        return get_registered_id(self.learner)

    @contextmanager
    def freeze_all_but_learner(self) -> Iterator[None]:
        with freeze_module(self.pipeline):
            try:
                for module in self.learner.list_trainable_modules():
                    module.requires_grad_()
                yield
            finally:
                self.learner.requires_grad_(False)

    def configure_fast_path(
        self, classifier: Classifier, sample: Batch, *, bf16: bool = True
    ) -> Classifier:
        """Select the fast path by the classifier alone, as the untrained stage is arbitrary."""
        tuned = select_fast_path(Classifier(self._downstream_model, sample), sample, bf16=bf16)
        return apply_fast_path(classifier, tuned.fast_path)

    def prepare(self, session: Session) -> None:
        classifier = Classifier(self._downstream_model, session.train.spread(2).to(session.device))
        model = session.model
        classifier = classifier.replace(fast_path=model.fast_path, passes=model.passes)
        self._lesson = Lesson(session, classifier, self.pipeline.observe)
        self.learner.prepare(self._lesson)

    def step(self, session: Session, batch: Batch) -> None:
        self._downstream_model.eval()
        x = self._lesson.classifier.fast_path.apply_memory_format(batch.x)
        self.learner.step(self._lesson, batch.with_inputs(x))

    def validate(self, session: Session) -> dict[str, float]:
        return self.learner.validate(self._lesson)


def require_threat(stage: Stage, threat: Threat | None) -> Threat:
    """Return `threat`, or raise because `stage` cannot be fitted without one."""
    if threat is None:
        raise CasemateError(f"{get_registered_id(stage)} learns from attacks; give `fit` a threat.")
    return threat


def train_stage(
    learner: Learner,
    pipeline: PipelineBase,
    train: Examples,
    validation: Examples,
    threat: Threat | None,
    sample: Batch,
    seed: int,
) -> None:
    """Train `learner` on `train`. `pipeline` must be a copy, as its memory format changes."""
    if learner.epochs == 0 or not learner.list_trainable_modules():
        return
    if learner.needs_threat:
        require_threat(learner, threat)
    method = StageTrainingMethod(learner, pipeline)
    with method.freeze_all_but_learner(), use_stage_gradient(pipeline, 0):
        classifier = method.configure_fast_path(Classifier(pipeline, sample), sample)
        recipe = resolve_recipe(
            method, learner, train, classifier.class_count, epochs=learner.epochs, seed=seed
        )
        subset = validation.subset(sample_stratified(validation, recipe.validation_size, seed))
        history = Trainer(Session(classifier, train, subset, threat or Linf(0), recipe)).run()
    reset_memory_format(learner)
    messages = [event.message for event in history.events]
    for message in messages + learner.list_warnings(history.epochs[history.best_epoch - 1].metrics):
        warnings.warn(f"{method.name}: {message}", RuntimeWarning, stacklevel=2)
