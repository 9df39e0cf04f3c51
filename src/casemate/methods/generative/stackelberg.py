"""A Stackelberg game against a query-only adversary with a perturbation cost."""

from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.goals import gather_class_logits
from casemate.data.batch import Batch
from casemate.engine import Session
from casemate.methods.generative.vae import ConditionalVae, VaeMethod, get_vae
from casemate.methods.registration import register_generative_method
from casemate.methods.shared.session_utils import take_sample_batch
from casemate.models.classifier import Classifier
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import flatten_examples, select_per_example

SHIFTS = "stackelberg.shifts"
# Standard deviation of each entry of a proposal, in units of the prior's.
PROPOSAL_STD = 0.2


@register_generative_method(
    "stackelberg",
    paper="after Chivukula et al. 2021",
    modalities=("image",),
    cost="steps + 1 forward passes of the model and of a decoder, + 1 pass",
    standing="baseline",
    departs="The players alternate per batch instead of per dataset, each class has its own shift, "
    "and the payoff is the error probability minus a squared cost.",
)
@dataclass(frozen=True, kw_only=True)
class Stackelberg(VaeMethod):
    """Train against shifts of a VAE's codes, found by annealing; it ignores the threat.

    The adversary leads: per class it holds one shift of the latent means and one of the standard
    deviations, and proposes changes to each in turn. The model follows by training on the decoded
    images. The adversary uses no model gradient, and each process has its own.

    Args:
        warm_up: Fraction of the run in which the VAE trains and the model sees only real images.
        width: Channels of the VAE's layers.
        share: Fraction of each batch that is replaced.
        latent: Dimension of the latent code.
        steps: The adversary's proposals on each batch.
        price: Penalty weight on the squared norm of a class's shifts.
        temperature: Payoff decrease that is accepted with probability 1/e. It decays to 0 over the
            run.
    """

    steps: PositiveInt = 4
    price: NonNegativeFloat = 0.06
    temperature: NonNegativeFloat = 0.005

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        x = take_sample_batch(session).x
        session.state[SHIFTS] = x.new_zeros(session.model.class_count, 2, self.latent)

    def step(self, session: Session, batch: Batch) -> None:
        if not self.warm_up_phase.is_active(session):
            game, shifts = self._build_game(session, batch), session.state[SHIFTS]
            iterations = range(session.step * self.steps, (session.step + 1) * self.steps)
            temperature = self.temperature * (1 - session.progress)
            with session.model.freeze_module(), torch.no_grad():
                session.state[SHIFTS] = game.anneal_shifts(shifts, iterations, temperature)
        super().step(session, batch)

    def synthesise_inputs(self, session: Session, batch: Batch) -> Tensor:
        return self._build_game(session, batch).decode_images(session.state[SHIFTS])

    def _build_game(self, session: Session, batch: Batch) -> "LatentShiftGame":
        return LatentShiftGame(session.model, get_vae(session), batch, session.random, self.price)

    def score_checkpoint(self, session: Session, metrics: dict[str, float]) -> float:
        """Use clean accuracy: accuracy under the shifts reflects only the last move of the game."""
        return metrics["clean"]


class LatentShiftGame:
    """The adversary's optimisation problem on one batch. Shifts have shape (classes, 2, latent).

    The latent noise is sampled once, so that payoffs depend only on the shifts.
    """

    def __init__(
        self,
        model: Classifier,
        vae: ConditionalVae,
        batch: Batch,
        random: Randomness,
        shift_penalty: float,
    ) -> None:
        self.model, self.vae, self.batch = model, vae, batch
        self.random, self.shift_penalty = random, shift_penalty
        self.mean, self.std = (moment.detach() for moment in vae.encode(batch))
        self.noise = random.normal(self.mean)
        classes = torch.arange(model.class_count, device=batch.device)
        self.class_mask = (classes[:, None] == batch.targets).to(self.mean.dtype)

    def decode_images(self, shifts: Tensor) -> Tensor:
        mean_shift, std_shift = shifts[self.batch.targets].unbind(1)
        codes = self.mean + mean_shift + (self.std + std_shift) * self.noise
        return self.vae.decode(codes, self.batch.targets)

    def compute_payoffs(self, shifts: Tensor) -> Tensor:
        """Compute each class's mean error probability minus the penalty on its `shifts`."""
        logits = self.model.logits(self.batch.with_inputs(self.decode_images(shifts)))
        errors = self.class_mask @ (1 - gather_class_logits(logits.softmax(1), self.batch.targets))
        cost = self.shift_penalty * flatten_examples(shifts).square().sum(1)
        return errors / self.class_mask.sum(1).clamp_min(1) - cost

    def anneal_shifts(self, shifts: Tensor, iterations: range, temperature: float) -> Tensor:
        """Run Metropolis moves on the means in even `iterations`, and on the stds in odd ones."""
        payoffs, is_present = self.compute_payoffs(shifts), self.class_mask.any(1)
        for iteration in iterations:
            proposed = shifts.clone()
            proposed[:, iteration % 2] += PROPOSAL_STD * self.random.normal(shifts[:, 0])
            new_payoffs = self.compute_payoffs(proposed)
            threshold = temperature * (1 - self.random.uniform(payoffs)).log()
            is_accepted = is_present & (new_payoffs - payoffs > threshold)
            shifts = select_per_example(is_accepted, proposed, shifts)
            payoffs = select_per_example(is_accepted, new_payoffs, payoffs)
        return shifts
