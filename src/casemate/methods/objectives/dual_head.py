"""Dual-head adversarial training: a second head on a robust network, and a merger of both."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import nn

from casemate.data.batch import Batch
from casemate.defenses.composite import TwoHeadModel, TwoHeadSpec
from casemate.engine import Losses, Objective, Session
from casemate.engine.presets import Preset
from casemate.methods.objectives.trades import Trades
from casemate.methods.registration import register_objective_method
from casemate.methods.shared.phases import Phase, forbid_early_stop
from casemate.models.execution.state import freeze_module
from casemate.runtime.constraints import NonNegativeFloat, UnitFloat

MAIN_PHASE, SECOND_PHASE, MERGE_PHASE = Phase(0, 0.6), Phase(0.6, 0.85), Phase(0.85, 1)
# The branch that trains in each phase; None is the merger.
PHASE_BRANCHES = {MAIN_PHASE: 0, SECOND_PHASE: 1, MERGE_PHASE: None}


@register_objective_method(
    "dual-head",
    paper="after Jiang et al. 2021",
    cost="as trades, and twice that while merging",
    standing="holds up",
    departs="The merger is one convolution across the heads and two linear layers, added to their "
    "mean. The merger, the phase lengths and the second head's beta and initialisation are our "
    "choices.",
)
@dataclass(frozen=True, kw_only=True)
class DualHead(Trades):
    """Train by TRADES a network, then a second head on its frozen trunk, then a merger of both.

    The phases take 60%, 25% and 15% of the run, and a named schedule runs once in each. The second
    head starts as a copy of the first. The model needs at least two convolutional or linear layers,
    and inference costs two of its passes.

    Args:
        beta: Weight of the divergence for the main network and the merger.
        second_beta: Weight of the divergence for the second head.
        trunk: Fraction of the model's convolutional and linear layers that both heads use.
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    judged_by: ClassVar[str] = "merged"
    preset: ClassVar[Preset] = Preset(epochs=12, ramp=0.09)

    second_beta: NonNegativeFloat = 3.0
    trunk: UnitFloat = TwoHeadSpec.trunk

    @property
    def assembly(self) -> TwoHeadSpec:
        return TwoHeadSpec(trunk=self.trunk)

    def prepare(self, session: Session) -> None:
        forbid_early_stop(session)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        with _use_active_head(session):
            return super().perturb(session, batch)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        method = replace(self, beta=self.second_beta) if SECOND_PHASE.is_active(session) else self
        with _use_active_head(session):
            return Trades.loss(method, session, batch, adversarial)

    def around_update(
        self, session: Session, objective: Objective, descend: Callable[[], None]
    ) -> None:
        network = _get_network(session)
        (main, second), merger = network.branches, network.merger
        frozen: dict[Phase, list[nn.Module]]
        frozen = {MAIN_PHASE: [merger], SECOND_PHASE: [main, merger], MERGE_PHASE: [main, second]}
        _get_phase(session).set_learning_rate(session)
        # Otherwise the optimiser would update frozen weights with their stale gradients.
        network.zero_grad()
        with ExitStack() as stack:
            for module in frozen[_get_phase(session)]:
                stack.enter_context(freeze_module(module))
            descend()

    def after_update(self, session: Session) -> None:
        """Copy the main head to the second until that trains, so that every checkpoint works."""
        if MAIN_PHASE.is_active(session):
            main, second = (b.get_submodule("model") for b in _get_network(session).branches)
            second.load_state_dict(main.state_dict())

    def validate(self, session: Session) -> dict[str, float]:
        metrics = super().validate(session)
        return metrics | {"merged": metrics["robust"] if MERGE_PHASE.is_active(session) else 0.0}


def _get_phase(session: Session) -> Phase:
    return next(phase for phase in PHASE_BRANCHES if phase.is_active(session))


def _use_active_head(session: Session) -> AbstractContextManager[None]:
    return _get_network(session).use_branch(PHASE_BRANCHES[_get_phase(session)])


def _get_network(session: Session) -> TwoHeadModel:
    return TwoHeadModel.find_in(session.model.module)
