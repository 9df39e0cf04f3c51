"""Training on adversarial examples from source models, which resists only transfer attacks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.black_box.transfer import build_transfer_classifier
from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import Problem
from casemate.attacks.verification import generate_adversarial_inputs
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.engine.default_attacks import ONE_STEP_ATTACK, build_multi_step_attack
from casemate.engine.defaults import compute_majority_accuracy
from casemate.engine.presets import Preset
from casemate.engine.validation import VALIDATION_ATTACK_STEPS
from casemate.errors import CasemateError, require_count
from casemate.methods.baselines import FgsmAt
from casemate.methods.registration import register_other_adversary_method
from casemate.methods.shared.phases import Phase, forbid_early_stop, teach
from casemate.methods.shared.session_utils import (
    allocate_offsets,
    get_cpu_state,
    measure_accuracy,
    predict_classes,
    take_sample_batch,
)
from casemate.models.classifier import Classifier
from casemate.models.execution.modules import Model, as_module
from casemate.runtime.constraints import PositiveInt, UnitFloat
from casemate.runtime.rows import compute_lp_norms, normalise_examples, spread

SOURCE_TRAINING_FRACTION = 0.25


@dataclass(frozen=True)
class SourceModels:
    """The source `classifiers` to attack, and the phase of the run that follows their training."""

    classifiers: list[Classifier]
    hardening_phase: Phase


@dataclass(frozen=True)
class SourcePgd(Attack):
    """PGD on `source`, regardless of the model under evaluation."""

    source: Classifier

    def run(self, problem: Problem) -> Tensor:
        with self.source.freeze_module():
            attack = build_multi_step_attack(VALIDATION_ATTACK_STEPS)
            return attack.run(replace(problem, model=self.source))


@dataclass(frozen=True, kw_only=True)
class TransferMethod(Method):
    """Trains against source models, and selects checkpoints by accuracy under one's attacks.

    That metric, `from_source`, is optimistic: attacks from an unseen model transfer better.

    Args:
        sources: Number of model copies to train alternately as sources in the first quarter of the
            run; an already accurate model is its own single source instead. Or a list of trained
            models with the same inputs and classes.
    """

    judged_by: ClassVar[str] = "from_source"
    accumulates: ClassVar[bool] = True
    preset: ClassVar[Preset] = Preset(epochs=16, ramp=0)

    sources: int | Sequence[Model] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.sources, int):
            require_count("sources", self.sources)
        elif not isinstance(self.sources, list | tuple) or not [*map(as_module, self.sources)]:
            raise CasemateError(
                "sources must be a count or a list of at least one model, got "
                f"{self.sources!r:.60}."
            )

    def prepare(self, session: Session) -> None:
        if isinstance(self.sources, Sequence):
            sample, modules = take_sample_batch(session), map(as_module, self.sources)
            models = [build_transfer_classifier(m, session.model, sample) for m in modules]
            sources = SourceModels(models, Phase())
        elif _is_accurate(session):
            sources = SourceModels([_add_source(session, 0, is_trainable=False)], Phase())
        else:
            forbid_early_stop(session)
            models = [_add_source(session, i, is_trainable=True) for i in range(self.sources)]
            sources = SourceModels(models, Phase(start=SOURCE_TRAINING_FRACTION))
        session.step_cache["sources"] = sources

    def step(self, session: Session, batch: Batch) -> None:
        sources = get_sources(session)
        if sources.hardening_phase.is_active(session):
            sources.hardening_phase.set_learning_rate(session)
            super().step(session, batch)
        else:
            # The copies train on alternate batches, so they diverge.
            name = _format_source_name(session.step % len(sources.classifiers))
            Phase(end=SOURCE_TRAINING_FRACTION).set_learning_rate(session, name)
            teach(session, name, batch)

    def validate(self, session: Session) -> dict[str, float]:
        sources, accuracy = get_sources(session), 0.0
        # Checkpoints from before the hardening phase are never selected.
        if sources.hardening_phase.is_active(session):
            attack = SourcePgd(sources.classifiers[0])
            accuracy = measure_accuracy(session, attack)
        return super().validate(session) | {"from_source": accuracy}


def get_sources(session: Session) -> SourceModels:
    """Return the source models that `TransferMethod.prepare` stored in `session`."""
    return session.step_cache["sources"]


def _is_accurate(session: Session) -> bool:
    """Return whether the model is a usable source. A pretrained body with a new head is not."""
    baseline = compute_majority_accuracy(session.validation, session.recipe.validation_weights)
    return measure_accuracy(session) > (1 + baseline) / 2


def _add_source(session: Session, index: int, *, is_trainable: bool) -> Classifier:
    name = _format_source_name(index)
    session.networks.add(name, session.model.module, trained_by=name if is_trainable else None)
    return session.view_of(session.networks[name])


def _format_source_name(index: int) -> str:
    return f"source {index + 1}"


@register_other_adversary_method(
    "ensemble-at",
    paper="Tramèr et al. 2018",
    cost="1 pass for the sources, then 3 and 1 forward",
    standing="baseline",
    departs="The models alternate, where the paper samples one at random. Unless sources are "
    "provided they have the model's architecture; the paper's do not.",
)
@dataclass(frozen=True, kw_only=True)
class EnsembleAt(TransferMethod):
    """Train on FGSM against frozen models and the current one in turn; resists transfer only.

    The attack uses the attacked model's prediction as the label, to avoid label leaking.

    Args:
        clean_weight: Loss weight of the clean inputs.
    """

    sources: int | Sequence[Model] = 2
    clean_weight: UnitFloat = 0.5

    def perturb(self, session: Session, batch: Batch) -> Batch:
        victims = [*get_sources(session).classifiers, session.model]
        victim = victims[session.step % len(victims)]
        goal = Misclassify(predict_classes(victim, batch))
        return session.attack(batch, ONE_STEP_ATTACK, goal, victim=victim)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        return FgsmAt(clean_weight=self.clean_weight).loss(session, batch, adversarial)


@register_other_adversary_method(
    "static",
    paper="after Zhao et al. 2022",
    cost="1 pass, and steps passes once for each example",
    standing="baseline",
    departs="The survey proposes it and gives no algorithm. Here the attack is PGD, and each visit "
    "to an example draws either its clean or its stored version.",
)
@dataclass(frozen=True, kw_only=True)
class Static(TransferMethod):
    """Attack a standard model once, store the result and train on it; resists transfer only.

    The attack uses the full threat regardless of the ramp, and its output is augmented like any
    input. Storage is two bytes per training value, up to 4 GiB.

    Args:
        steps: Number of attack steps.
        share: Probability that the stored version of an example replaces the clean one.
    """

    steps: PositiveInt = 10
    share: UnitFloat = 0.5

    def prepare(self, session: Session) -> None:
        # Each offset is divided by its largest value, so that half precision suits any threat.
        session.keep_by_example("static.offsets", allocate_offsets(session, "ensemble-at"))
        sizes = take_sample_batch(session).x.new_zeros(len(session.train))
        session.keep_by_example("static.sizes", sizes)
        super().prepare(session)
        session.state["static.stored"] = torch.tensor(False)

    def feed(self, session: Session, batch: Batch) -> Batch:
        if get_sources(session).hardening_phase.is_active(session):
            if not get_cpu_state(session, "static.stored"):
                self._store_offsets(session)
            sizes = session.state["static.sizes"][batch.index]
            sizes = sizes * (session.random.uniform(sizes) < self.share)
            offsets = session.state["static.offsets"][batch.index]
            batch = batch.with_inputs(batch.x + spread(sizes, offsets) * offsets)
        return super().feed(session, batch)

    def _store_offsets(self, session: Session) -> None:
        models, attack = get_sources(session).classifiers, build_multi_step_attack(self.steps)
        indices = session.ranks.share(torch.arange(len(session.train)))
        chunks = indices.split(session.recipe.batch_size)
        batches = session.train.stream_batches(chunks, session.recipe.workers)
        for index, loaded in enumerate(batches):
            batch, source = loaded.to(session.device), models[index % len(models)]
            goal, threat = self.goal(session, batch), session.full_threat
            with source.freeze_module():
                inputs = generate_adversarial_inputs(
                    attack, source, batch, threat, goal, session.random
                )
            offsets = batch.with_inputs(inputs).x - batch.x
            normalised = normalise_examples(offsets, torch.inf).half()
            session.state["static.offsets"][batch.index] = normalised
            session.state["static.sizes"][batch.index] = compute_lp_norms(offsets, torch.inf)
        session.publish(indices)
        session.state["static.stored"].fill_(True)
