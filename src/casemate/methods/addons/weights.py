"""Add-ons that substitute other weights: adversarially perturbed (AWP) or averaged (EMA)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from casemate.engine import Addon, Objective, Session
from casemate.engine.networks import MODEL_NAME
from casemate.models.execution.state import restore_buffers_on_exit
from casemate.registry import Modality, register
from casemate.runtime.constraints import NonNegativeFloat, UnitFloat

EMA_STATISTICS = "ema.statistics"


@register(
    "addon",
    "awp",
    paper="Wu et al. 2020",
    modalities=get_args(Modality),
    cost="the method's loss once more",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class Awp(Addon):
    """Compute each update at adversarially perturbed weights, to reduce robust overfitting.

    Args:
        gamma: Norm of each layer's perturbation, relative to the norm of its weights.
        start: Fraction of the run after which the perturbation is enabled.
    """

    gamma: NonNegativeFloat = 0.01
    start: UnitFloat = 0.0

    def around_update(
        self, session: Session, objective: Objective, descend: Callable[[], None]
    ) -> None:
        if session.progress < self.start:
            descend()
            return
        module = session.model.module
        with restore_buffers_on_exit(module):
            session.differentiate(objective)
        snapshots = []
        with torch.no_grad():
            for weight in module.parameters():
                if weight.ndim > 1 and weight.grad is not None:
                    original = weight.clone()
                    scale = self.gamma * weight.norm() / weight.grad.norm().clamp_min(1e-20)
                    weight.addcmul_(weight.grad, scale)
                    snapshots.append((weight, original, weight.clone()))
        try:
            descend()
        finally:
            for weight, original, perturbed in snapshots:
                # Subtracting the perturbation itself would leave a rounding error.
                weight.detach().sub_(perturbed).add_(original)


@register(
    "addon",
    "ema",
    paper="Gowal et al. 2020",
    modalities=get_args(Modality),
    cost="a copy of the weights",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class Ema(Addon):
    """Validate and keep a moving average of the weights, while training attacks the live ones.

    Batch norm's running statistics are averaged too.

    Args:
        decay: Decay of the average per update. Early updates use a lower value.
    """

    decay: UnitFloat = 0.995

    def prepare(self, session: Session) -> None:
        session.networks.add("ema", session.model.module, trained_by=None)

    def after_update(self, session: Session) -> None:
        decay = min(self.decay, (1 + session.updates) / (10 + session.updates))
        if pairs := _list_parameter_pairs(session):
            live, average = zip(*pairs, strict=True)
            with torch.no_grad():
                torch._foreach_lerp_(average, live, 1 - decay)
        if buffers := _list_statistics(session):
            # They differ between processes, so they belong to each process's own state.
            statistics = parameters_to_vector(buffers)
            session.state.setdefault(EMA_STATISTICS, statistics).lerp_(statistics, 1 - decay)

    @contextmanager
    def evaluating(self, session: Session) -> Iterator[None]:
        pairs = _list_parameter_pairs(session)
        if EMA_STATISTICS in session.state:
            buffers, statistics = _list_statistics(session), session.state[EMA_STATISTICS].clone()
            session.ranks.average([statistics])
            parts = statistics.split([buffer.numel() for buffer in buffers])
            pairs += [(b, part.view_as(b)) for b, part in zip(buffers, parts, strict=True)]
        _swap_parameters(pairs)
        try:
            yield
        finally:
            _swap_parameters(pairs)


def _list_statistics(session: Session) -> list[Tensor]:
    return session.networks.list_running_statistics([MODEL_NAME])


def _list_parameter_pairs(session: Session) -> list[tuple[Tensor, Tensor]]:
    model, ema = session.model.module, session.networks["ema"]
    pairs = zip(model.parameters(), ema.parameters(), strict=True)
    return [(live, average) for live, average in pairs if live.requires_grad]


@torch.no_grad()
def _swap_parameters(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for live, average in pairs:
        backup = live.clone()
        live.copy_(average)
        average.copy_(backup)
