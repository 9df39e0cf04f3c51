"""Robust self-training on extra examples that a standard model has pseudo-labelled."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.functional import cross_entropy

from casemate.attacks.goals import compute_kl_divergence
from casemate.data.batch import Batch
from casemate.data.labels import UNLABELLED
from casemate.engine import Losses, Session, Trainer
from casemate.engine.presets import Preset
from casemate.errors import CasemateError
from casemate.methods.baselines import PgdAt, Standard
from casemate.methods.objectives.trades import Trades
from casemate.methods.registration import register_semi_supervised_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.session_utils import get_cpu_state, measure_accuracy
from casemate.methods.shared.unlabelled import SemiSupervised
from casemate.models.execution.copying import copy_module
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt

LABELS, ACCURACY = "teacher.labels", "teacher.accuracy"
# A standard step costs about 1/12 of a robust one, so the teacher gets about as many steps.
TEACHER_TIME_FRACTION = 0.07
# Labelling builds no graph, so larger batches fit in memory.
LABELLING_BATCH_FACTOR = 4


class TeacherMethod(Standard):
    """Standard training that validates without attacks."""

    def validate(self, session: Session) -> dict[str, float]:
        return {"clean": measure_accuracy(session)}


@dataclass(frozen=True, kw_only=True)
class SelfTraining(SemiSupervised):
    """A method that first trains a standard copy of the model to pseudo-label the pool.

    Args:
        teacher_epochs: Training epochs of the teacher model; by default those of the run.
    """

    # Half of each batch is labelled, so the labels are then seen as often as in other methods.
    preset: ClassVar[Preset] = Preset(epochs=20)

    teacher_epochs: PositiveInt | None = None

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        assert session.pool is not None
        session.state[LABELS] = session.pool.targets.to(session.device, copy=True)

    def before_epoch(self, session: Session) -> None:
        if session.epoch == 0 and (session.state[LABELS] == UNLABELLED).any():
            self._train_teacher(session)

    def get_pseudo_labels(self, session: Session, unlabelled: Batch) -> Tensor:
        return session.state[LABELS][unlabelled.index - len(session.train)]

    def validate(self, session: Session) -> dict[str, float]:
        metrics = super().validate(session)
        if ACCURACY in session.state:
            metrics["teacher"] = float(get_cpu_state(session, ACCURACY))
        return metrics

    def _train_teacher(self, session: Session) -> None:
        recipe, model = session.recipe, session.view_of(copy_module(session.model.module))
        epochs = self.teacher_epochs or recipe.epochs
        budget = recipe.budget * TEACHER_TIME_FRACTION if recipe.budget and not epochs else None
        recipe = replace(recipe, method=TeacherMethod(), addons=(), epochs=epochs, budget=budget)
        data = session.train, session.validation
        teacher = Session(model, *data, session.full_threat, recipe, session.ranks)
        history = Trainer(teacher).run()
        if not history.best_epoch:
            raise CasemateError("The pseudo-labelling teacher diverged; lower learning_rate.")
        accuracy = history.epochs[history.best_epoch - 1].metrics["clean"]
        session.state[ACCURACY] = torch.tensor(accuracy)
        _assign_pseudo_labels(session, teacher)


def _assign_pseudo_labels(session: Session, teacher_session: Session) -> None:
    """Fill in missing pool labels with the teacher's predictions. Each process labels its shard."""
    assert session.pool is not None
    labels, ranks = session.state[LABELS].cpu(), session.ranks
    shard = ranks.share((labels == UNLABELLED).nonzero().squeeze(1))
    chunks = shard.split(LABELLING_BATCH_FACTOR * session.recipe.batch_size) if len(shard) else ()
    batches = (session.pool.take(indices).to(session.device) for indices in chunks)
    predictions = [teacher_session.model.scores(batch).argmax(1).cpu() for batch in batches]
    for indices, classes in ranks.gather((shard, torch.cat([labels[:0], *predictions]))):
        labels[indices] = classes
    session.state[LABELS] = labels.to(session.device)


@register_semi_supervised_method(
    "rst",
    paper="Carmon et al. 2019",
    cost="steps + 2.5 passes, after a standard run",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class Rst(SelfTraining, Trades):
    """Robust self-training: TRADES on batches that are half labelled and half model-labelled.

    Args:
        beta: Weight of the divergence. Higher values trade clean accuracy for robustness.
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        batch_statistics: Use batch statistics in batch norm during the attack.
        share: Fraction of each batch that comes from the unlabelled data.
        teacher_epochs: Training epochs of the teacher model; by default those of the run.
    """


@register_semi_supervised_method(
    "generated",
    paper="Gowal et al. 2021; Wang et al. 2023",
    cost="steps + 2.5 passes",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class Generated(Rst):
    """TRADES with smoothed labels, on batches that come mostly from a generative model's samples.

    Samples keep the classes that they were generated for. Any without one is model-labelled. The
    authors combine it with the add-on ema.

    Args:
        beta: Weight of the divergence. Higher values trade clean accuracy for robustness.
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        batch_statistics: Use batch statistics in batch norm during the attack.
        share: Fraction of each batch that is generated.
        teacher_epochs: Training epochs of the teacher model; by default those of the run.
        smoothing: Fraction of each label that goes to the other classes.
    """

    keeps_pool_labels: ClassVar[bool] = True

    beta: NonNegativeFloat = 5.0
    share: Annotated[float, Interval(ge=0.01, le=0.99)] = 0.7
    smoothing: Annotated[float, Interval(ge=0, le=0.5)] = 0.1

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits, classes = session.model.logits(batch), session.model.class_count
        # torch's label_smoothing includes the true class, so rescale it.
        mass = self.smoothing * classes / (classes - 1)
        clean = cross_entropy(logits, batch.targets, reduction="none", label_smoothing=mass)
        divergence = compute_kl_divergence(logits, session.model.logits(adversarial))
        return {
            "clean": session.mean(clean, batch),
            "divergence": self.beta * session.mean(divergence, batch),
        }


@register_semi_supervised_method(
    "uat",
    paper="after Uesato et al. 2019",
    cost="steps + 1.5 passes, after a standard run",
    standing="holds up",
    departs="The authors' training code was not available to compare with. Under `both`, one "
    "attack on the labels serves both terms.",
)
@dataclass(frozen=True, kw_only=True)
class Uat(SelfTraining, PgdAt):
    """PGD training with fixed or online targets for unlabelled examples, after Uesato et al.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start the attack on a label from a random point in the threat.
        batch_statistics: Use batch statistics in batch norm during the attack.
        share: Fraction of each batch that comes from the unlabelled data.
        teacher_epochs: Training epochs of the teacher model; by default those of the run.
        targets: fixed (UAT-FT) uses a standard model's labels, and online (UAT-OT) the current
            prediction on the clean input. both (UAT++) applies both terms to the whole batch.
        weight: Weight of the divergence from the online targets.
    """

    targets: Literal["both", "fixed", "online"] = "both"
    weight: NonNegativeFloat = 5.0

    def before_epoch(self, session: Session) -> None:
        if self.targets != "online":
            super().before_epoch(session)

    def get_pseudo_labels(self, session: Session, unlabelled: Batch) -> Tensor:
        source = SemiSupervised if self.targets == "online" else SelfTraining
        return source.get_pseudo_labels(self, session, unlabelled)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        if self.targets != "online":
            return super().perturb(session, batch)
        labelled, unlabelled = map(batch.select, self.get_batch_slices(session, batch))
        trades = Trades(
            steps=self.steps, step_size=self.step_size, batch_statistics=self.batch_statistics
        )
        return concatenate_batches(
            super().perturb(session, labelled), trades.perturb(session, unlabelled)
        )

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        attacked, is_online = session.model.logits(adversarial), self.targets == "online"
        hard, soft = (
            self.get_batch_slices(session, batch) if is_online else (slice(None), slice(None))
        )
        losses = {"adversarial": session.cross_entropy(attacked[hard], batch.select(hard))}
        if self.targets != "fixed":
            with torch.no_grad():
                clean = session.model.logits(batch)
            divergence = compute_kl_divergence(clean, attacked)[soft]
            losses["divergence"] = self.weight * session.mean(divergence, batch.select(soft))
        return losses
