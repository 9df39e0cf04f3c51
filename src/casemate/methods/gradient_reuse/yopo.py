"""YOPO: adversarial training whose attack mostly runs only the first layer."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.defenses.composite.branches import trace_completion_order
from casemate.engine import Losses, Method, Session
from casemate.engine.optimisers import list_trainable_parameters
from casemate.errors import CasemateError
from casemate.methods.registration import register_gradient_reuse_method
from casemate.methods.shared.activations import compute_layer_output
from casemate.methods.shared.session_utils import (
    build_step_problem,
    get_cpu_state,
    take_sample_batch,
)
from casemate.models.classifier import Classifier
from casemate.models.surrogate.spec import Surrogate
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import compute_lp_norms
from casemate.threats.base import ContinuousRegion

# Fraction of the input gradient that may appear to bypass the first layer due to rounding.
BYPASS_TOLERANCE = 0.05


@register_gradient_reuse_method(
    "yopo",
    paper="Zhang et al. 2019",
    cost="rounds passes",
    standing="holds up",
    departs="Gradients are averaged, where the authors divide the rate.",
)
@dataclass(frozen=True, kw_only=True)
class Yopo(Method):
    """Reuse each backward pass for several attack steps through the first layer alone.

    One update uses the mean weight gradient of all rounds. Batches cycle through a union's members.

    Args:
        rounds: Passes through the whole model for each batch.
        inner_steps: Attack steps between two rounds.
        step_size: Step size, as a fraction of epsilon.
        layer: Name of the first layer; by default the first executed layer with weights.
    """

    rounds: Annotated[int, Interval(ge=2)] = 5
    inner_steps: PositiveInt = 3
    step_size: NonNegativeFloat = 0.25
    layer: str | None = None

    def prepare(self, session: Session) -> None:
        """Find the first layer, and check that all of the input's gradient passes through it."""
        model, batch = session.model, take_sample_batch(session)
        with model.freeze_module():
            layer = _find_first_layer(model, batch) if self.layer is None else self.layer
            x, probes = batch.x.clone().requires_grad_(), list[Tensor]()
            with model.tapped(layer, partial(_add_gradient_probe, probes)):
                logits = model.logits(batch.with_inputs(x), exact=True)
            if len(probes) != 1:
                raise _build_layer_error(layer)
            loss = session.cross_entropy(logits, batch)
            total, layer_gradient = torch.autograd.grad(loss, [x, *probes], materialize_grads=True)
            output = compute_layer_output(model, layer, batch.with_inputs(x), exact=True)
            if not output.requires_grad:
                raise _build_layer_error(layer)
            (via_layer,) = torch.autograd.grad(output, x, layer_gradient)
        bypass = compute_lp_norms(total - via_layer, 2).sum()
        if bypass > BYPASS_TOLERANCE * compute_lp_norms(total, 2).sum():
            raise _build_layer_error(layer)
        session.state["yopo.layer"] = torch.tensor(_list_module_names(model).index(layer))

    def step(self, session: Session, batch: Batch) -> None:
        problem = build_step_problem(session, batch)
        start = problem.region_as(ContinuousRegion).sample(session.random)
        session.update(partial(self._run_rounds, session, problem, start))

    def _run_rounds(self, session: Session, problem: Problem, point: Tensor) -> Losses:
        """Accumulate the earlier rounds' weight gradients, and return the last round's losses."""
        model, batch = session.model, problem.region.batch
        layer = _list_module_names(model)[int(get_cpu_state(session, "yopo.layer"))]
        parameters = list_trainable_parameters([model.module])
        earlier = torch.zeros((), device=session.device)
        for _ in range(self.rounds - 1):
            probes: list[Tensor] = []
            with model.tapped(layer, partial(_add_gradient_probe, probes)):
                logits = model.logits(problem.region.render(point))
            loss = session.cross_entropy(logits, batch) / self.rounds
            loss.backward(inputs=[*parameters, *probes])
            earlier = earlier + loss.detach()
            point = self._run_inner_steps(problem, layer, point, probes[0].grad)
        adversarial = problem.region.render(point)
        last = session.cross_entropy(model.logits(adversarial), batch) / self.rounds
        losses = {"adversarial": earlier + last}
        for addon in session.addons:
            losses |= addon.loss(session, batch, adversarial)
        return losses

    def _run_inner_steps(
        self, problem: Problem, layer: str, point: Tensor, layer_gradient: Tensor | None
    ) -> Tensor:
        region = problem.region_as(ContinuousRegion)
        with problem.model.freeze_module(batch_statistics=True):
            if problem.model.surrogate != Surrogate():
                # `layer_gradient` is the model's own gradient, but this model needs a surrogate's.
                gradient = problem.slope(point).gradient
                return region.ascend(point, gradient, self.inner_steps * self.step_size)
            for _ in range(self.inner_steps):
                leaf = point.detach().requires_grad_()
                output = compute_layer_output(problem.model, layer, region.render(leaf))
                (gradient,) = torch.autograd.grad(output, leaf, layer_gradient)
                point = region.ascend(point, gradient.contiguous(), self.step_size)
        return point


def _add_gradient_probe(probes: list[Tensor], output: Tensor) -> Tensor | None:
    """Add a zero leaf that receives `output`'s gradient, even if the next layer is in-place."""
    if not isinstance(output, Tensor):
        return None
    probes.append(torch.zeros_like(output, requires_grad=True))
    return output + probes[-1]


def _find_first_layer(model: Classifier, batch: Batch) -> str:
    names = trace_completion_order(model.module, partial(model.logits, batch))
    layers = ((name, model.module.get_submodule(name)) for name in names)
    return next((name for name, layer in layers if list(layer.parameters(recurse=False))), "")


def _list_module_names(model: Classifier) -> list[str]:
    return [name for name, _ in model.module.named_modules()]


def _build_layer_error(layer: str) -> CasemateError:
    return CasemateError(
        "The method yopo needs a layer that the whole input passes through once, as one tensor, "
        f"and {layer!r} is not one; set layer to another name, or use free."
    )
