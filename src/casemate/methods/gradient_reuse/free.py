"""Methods that replay each batch and take input gradients from the weights' backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from casemate.attacks.base import Attack
from casemate.data.batch import Batch
from casemate.engine import Method, Objective, Session
from casemate.engine.default_attacks import FALLBACK_ATTACK
from casemate.engine.networks import MODEL_NAME
from casemate.engine.optimisers import list_trainable_parameters
from casemate.methods.registration import register_gradient_reuse_method
from casemate.methods.shared.session_utils import (
    build_step_problem,
    get_cpu_state,
    update_and_get_gradient,
)
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, UnitFloat
from casemate.threats.base import ContinuousRegion

RATES = "lhfat.rates"


@register_gradient_reuse_method(
    "free", paper="Shafahi et al. 2019", cost="replays passes", standing="holds up"
)
@dataclass(frozen=True, kw_only=True)
class Free(Method):
    """Replay each batch, and update both weights and perturbation from one backward pass.

    The perturbation carries over to the next batch. Batches cycle through a union's members.

    Args:
        replays: Updates per batch. The default number of epochs is divided by it.
        step_size: Step size, as a fraction of epsilon.
    """

    rescue: ClassVar[Attack] = FALLBACK_ATTACK

    replays: PositiveInt = 8
    step_size: NonNegativeFloat = 1.0

    @property
    def updates_per_batch(self) -> int:
        return self.replays

    def step(self, session: Session, batch: Batch) -> None:
        key = f"free.offsets.{session.step % len(session.threat.members)}"
        region = build_step_problem(session, batch).region_as(ContinuousRegion)
        offsets = torch.zeros_like(region.origin)
        previous = session.state.get(key, offsets)[: len(batch)]
        if previous.shape[1:] == offsets.shape[1:]:
            offsets[: len(previous)] = previous
        point = self._replay_batch(session, region, region.project(region.origin + offsets))
        session.state[key] = point - region.origin

    def _replay_batch(self, session: Session, region: ContinuousRegion, point: Tensor) -> Tensor:
        for _ in range(self.replays):
            gradient = update_and_get_gradient(session, region, point)
            point = region.ascend(point, gradient, self.step_size)
        return point


@register_gradient_reuse_method(
    "lhfat",
    paper="Zhang et al. 2021",
    cost="replays passes",
    standing="holds up",
    departs="A layer is a weight matrix with the biases and gains that follow it, not a residual "
    "block. The run's own schedule replaces the authors' cosine in each epoch.",
)
@dataclass(frozen=True, kw_only=True)
class Lhfat(Free):
    """Replay each batch from a random start, and slow the layers whose gradients cancel out.

    Even epochs record each layer's gradients at the base learning rate, and odd epochs use rates
    derived from them. The updates are rescaled, so any optimiser works.

    Args:
        replays: Updates per batch. The default number of epochs is divided by it.
        step_size: Step size, as a fraction of epsilon.
        slowed: Fraction of the layers that are slowed.
        brake: Relative learning-rate reduction of a slowed layer.
        boost: Relative increase for the layer with the most coherent gradients. Other layers get a
            proportional one.
    """

    step_size: NonNegativeFloat = 0.25
    slowed: UnitFloat = 5 / 18
    brake: UnitFloat = 0.2
    boost: NonNegativeFloat = 0.1

    def before_epoch(self, session: Session) -> None:
        layers = _group_parameters(session)
        if session.epoch % 2:
            session.state[RATES] = self._compute_rates(_compute_coherence(session, len(layers)))
            return
        for index, (weight, *_) in enumerate(layers):
            session.state[f"lhfat.sum.{index}"] = torch.zeros_like(weight, dtype=torch.float32)
        session.state["lhfat.lengths"] = torch.zeros(len(layers), device=session.device)

    def step(self, session: Session, batch: Batch) -> None:
        region = build_step_problem(session, batch).region_as(ContinuousRegion)
        self._replay_batch(session, region, region.sample(session.random))

    def around_update(
        self, session: Session, objective: Objective, descend: Callable[[], None]
    ) -> None:
        (_apply_scaled_update if session.epoch % 2 else _update_and_record)(session, descend)

    def _compute_rates(self, coherence: Tensor) -> Tensor:
        minimum, maximum = coherence.aminmax()
        rates = 1 + self.boost * ((coherence - minimum) / (maximum - minimum)).nan_to_num(0.0)
        rates[coherence.argsort(stable=True)[: round(self.slowed * len(rates))]] = 1 - self.brake
        return rates


def _group_parameters(session: Session) -> list[list[nn.Parameter]]:
    layers: list[list[nn.Parameter]] = []
    for parameter in list_trainable_parameters([session.model.module]):
        if parameter.ndim > 1 or not layers:
            layers.append([])
        layers[-1].append(parameter)
    return layers


def _compute_coherence(session: Session, layer_count: int) -> Tensor:
    """Compute, per layer, the norm of the summed gradients over the sum of their norms."""
    norms = torch.stack([session.state[f"lhfat.sum.{n}"].abs().sum() for n in range(layer_count)])
    return (norms / session.state["lhfat.lengths"]).nan_to_num(0.0)


def _update_and_record(session: Session, apply_update: Callable[[], None]) -> None:
    """Record the gradients just before the optimiser step, because Muon overwrites them."""
    pending = list(enumerate(_group_parameters(session)))

    def record_gradients(*_: object) -> None:
        # An optimiser that calls its parent's step triggers this hook twice.
        while pending:
            index, (weight, *_rest) = pending.pop()
            if weight.grad is not None:
                session.state[f"lhfat.sum.{index}"] += weight.grad
                session.state["lhfat.lengths"][index] += weight.grad.abs().sum()

    with session.networks.optimisers[MODEL_NAME].register_step_pre_hook(record_gradients):
        apply_update()


def _apply_scaled_update(session: Session, apply_update: Callable[[], None]) -> None:
    """Scale each layer's update, which is equivalent to scaling its learning rate."""
    rates = get_cpu_state(session, RATES).tolist()
    starts = [
        (parameter, parameter.detach().clone(), rate)
        for layer, rate in zip(_group_parameters(session), rates, strict=True)
        for parameter in layer
    ]
    apply_update()
    for parameter, start, rate in starts:
        parameter.detach().lerp_(start, 1 - rate)
