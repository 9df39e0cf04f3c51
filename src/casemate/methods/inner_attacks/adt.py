"""Adversarial distributional training: a distribution of perturbations, not one worst case."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.optim import Adam

from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.defenses.purifiers.learned.unet import UNet
from casemate.engine import Losses, Method, Session
from casemate.errors import CasemateError
from casemate.methods.registration import register_other_threat_method
from casemate.methods.shared.session_utils import take_sample_batch
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import compute_dot_products, flatten_examples
from casemate.threats.balls import LinfBall

GENERATOR = "adt.generator"
GENERATOR_WIDTH = 16
GENERATOR_OPTIMISER = partial(Adam, lr=0.003, betas=(0.5, 0.999))
# Keeps the logarithm finite for a saturated sample.
LOG_EPSILON = 1e-8


class PerturbationDistribution(NamedTuple):
    """An elementwise Gaussian whose tanh is the perturbation, as a fraction of epsilon."""

    mean: Tensor
    std: Tensor

    def sample_offset(self, problem: Problem) -> Tensor:
        return torch.addcmul(self.mean, self.std, problem.random.normal(self.mean)).tanh()

    def sample_batch(self, problem: Problem) -> Batch:
        ball = problem.region_as(LinfBall)
        return ball.render(ball.clip(_apply_offset(ball, self.sample_offset(problem))))


@register_other_threat_method(
    "adt",
    paper="Dong et al. 2020",
    cost="steps × draws + 1 passes; amortised, 4 and the generator's",
    standing="holds up",
    departs="Each step takes one draw, where the paper averages 5. The amortised form has a small "
    "U-Net that is fed the gradients' signs; the implicit form (IMP-AM) is not offered.",
)
@dataclass(frozen=True, kw_only=True)
class Adt(Method):
    """Fit an adversarial perturbation distribution to each example, and train on a sample.

    A sample is eps × tanh of a Gaussian, so the threat must be one L∞ ball. The distribution
    maximises the expected loss plus its entropy.

    Args:
        steps: Sign-gradient steps on each example's means and standard deviations.
        step_size: Size of each step.
        draws: Number of samples that each step averages over.
        entropy_weight: Weight of the entropy term.
        amortised: Instead of the steps, train a generator to predict the distribution from the
            image and two gradients (EXP-AM). Requires images.
    """

    accumulates: ClassVar[bool] = True

    steps: PositiveInt = 7
    step_size: NonNegativeFloat = 0.3
    draws: PositiveInt = 1
    entropy_weight: NonNegativeFloat = 0.01
    amortised: bool = False

    def prepare(self, session: Session) -> None:
        threat, batch = session.full_threat, take_sample_batch(session)
        if len(threat.members) > 1 or not isinstance(threat.around(batch), LinfBall):
            raise CasemateError(
                f"The method {self.name} cannot train against {threat}; use one linf ball, or "
                "pgd-at."
            )
        if not self.amortised:
            return
        if batch.x.ndim != 4:
            raise CasemateError("adt with amortised=True needs images; set amortised=False.")
        channels, side = batch.x.shape[1], min(batch.x.shape[2:])
        generator = UNet(3 * channels, 2 * channels, side, GENERATOR_WIDTH).to(batch.x.dtype)
        session.networks.add(
            GENERATOR, generator, trained_by=GENERATOR, optimiser=GENERATOR_OPTIMISER
        )

    def perturb(self, session: Session, batch: Batch) -> Batch:
        problem = session.problem(batch)
        with session.model.freeze_module():
            if self.amortised:
                return _predict_distribution(session, problem).sample_batch(problem)
            return self.fit_distribution(problem).sample_batch(problem)

    def step(self, session: Session, batch: Batch) -> None:
        if not self.amortised:
            super().step(session, batch)
            return
        problem = session.problem(batch)
        distribution = _predict_distribution(session, problem)

        def compute_losses() -> Losses:
            with session.model.freeze_module():
                return {"generator": -self.compute_objective(problem, distribution).mean()}

        session.update(compute_losses, optimiser=GENERATOR)
        session.learn(batch, distribution.sample_batch(problem))

    def fit_distribution(self, problem: Problem) -> PerturbationDistribution:
        """Fit a separate distribution to each example of `problem`."""
        leaves = [torch.zeros_like(problem.region.origin, requires_grad=True) for _ in range(2)]
        mean, raw_std = leaves
        for _ in range(self.steps):
            distribution = PerturbationDistribution(mean, softplus(raw_std))
            gains = [self.compute_objective(problem, distribution) for _ in range(self.draws)]
            gradients = torch.autograd.grad(torch.stack(gains).sum(), leaves)
            for leaf, gradient in zip(leaves, gradients, strict=True):
                leaf.detach().add_(gradient.sign_(), alpha=self.step_size)
        return PerturbationDistribution(mean, softplus(raw_std))

    def compute_objective(self, problem: Problem, distribution: PerturbationDistribution) -> Tensor:
        """Compute cross-entropy plus weighted entropy for one differentiable sample."""
        ball, offset = problem.region_as(LinfBall), distribution.sample_offset(problem)
        unclipped = _apply_offset(ball, offset)
        point = ball.clip(unclipped)
        odds, _, gradient = problem.slope(point)
        # Apply the chain rule manually: autograd through the clip costs as much as a small model.
        gradient.mul_(unclipped.eq_(point))
        change = compute_dot_products(offset * ball.feature_radius, gradient)
        # The goal's loss is the log-odds of a mistake, and its softplus is the cross-entropy.
        loss = softplus(odds + (change - change.detach()))
        scale = distribution.std * (1 - offset * offset) + LOG_EPSILON
        return loss + self.entropy_weight * flatten_examples(scale).log().mean(1)


def _predict_distribution(session: Session, problem: Problem) -> PerturbationDistribution:
    ball = problem.region_as(LinfBall)
    with session.model.freeze_module():
        first = problem.slope(ball.origin).gradient
        second = problem.slope(ball.extreme(first)).gradient
    inputs = torch.cat([ball.origin, first.sign(), second.sign()], 1)
    with session.model.fast_path.use_autocast(session.device):
        mean, raw_std = session.networks[GENERATOR](inputs).chunk(2, 1)
    return PerturbationDistribution(mean, softplus(raw_std))


def _apply_offset(ball: LinfBall, offset: Tensor) -> Tensor:
    return torch.addcmul(ball.origin, offset.detach(), ball.feature_radius)
