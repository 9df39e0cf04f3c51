"""DVERGE: an ensemble whose members learn to ignore one another's non-robust features."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor, nn

from casemate.attacks.gradient.fgsm_variants import MiFgsm
from casemate.data.batch import Batch
from casemate.defenses.composite import EnsembleModel
from casemate.defenses.composite.branches import WEIGHTED_LAYERS, trace_completion_order
from casemate.engine import Losses, Session
from casemate.engine.presets import Preset
from casemate.errors import CasemateError
from casemate.methods.ensembles.diversity import EnsembleMethod, compute_member_logits
from casemate.methods.registration import register_ensemble_method
from casemate.methods.shared.activations import compute_layer_output
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.heads import LossOnlyGoal
from casemate.methods.shared.phases import Phase, forbid_early_stop
from casemate.methods.shared.session_utils import compute_frozen_logits, take_sample_batch
from casemate.models.classifier import Classifier
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt

DISTILLED, LAYERS = "dverge.distilled", "dverge.layers"
MAX_PRETRAIN_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class MatchLayerOutput(LossOnlyGoal):
    """Minimise the squared distance between the output of `layer` and `features`."""

    layer: str
    features: Tensor

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return compute_flat_output(model, self.layer, batch, exact=exact)

    def loss(self, outputs: Tensor) -> Tensor:
        return -(outputs - self.features).square().sum(1)


@register_ensemble_method(
    "dverge",
    paper="after Yang et al. 2020",
    cost="members × (steps + members) passes",
    standing="holds up",
    departs="The layer is drawn for each batch and not each epoch, and the other example comes "
    "from the same batch. It takes 5 steps within the threat; the paper, 10 within 0.07.",
)
@dataclass(frozen=True, kw_only=True)
class Dverge(EnsembleMethod):
    """An ensemble in which each member trains on the inputs that mislead the others' features.

    An input is perturbed within the threat until one member's hidden features match another
    example's; the other members train on it with the true label. This reduces transfer between
    members, but is far weaker than pgd-at against white-box attacks. The model needs convolutional
    or linear layers.

    Args:
        members: Number of model copies, whose probabilities are averaged.
        steps: Steps with momentum towards the other example's features.
        step_size: Step size, as a fraction of epsilon; by default 1 / steps.
        pretrain: Fraction of the run in which the members first learn from clean inputs.
    """

    judged_by: ClassVar[str] = "diversified"
    preset: ClassVar[Preset] = Preset(epochs=6)

    steps: PositiveInt = 5
    step_size: NonNegativeFloat | None = None
    pretrain: Annotated[float, Interval(ge=0, le=MAX_PRETRAIN_FRACTION)] = 0.3

    def prepare(self, session: Session) -> None:
        forbid_early_stop(session)
        module = session.model.module
        layers = _list_batched_layers(session, EnsembleModel.find_in(module).branches[0])
        if not layers:
            raise CasemateError(
                "dverge reads hidden layers; use a model with convolutional or linear ones."
            )
        names = {submodule: name for name, submodule in module.named_modules()}
        paths = [names[member] for member in EnsembleModel.find_in(module).branches]
        session.step_cache[LAYERS] = [[f"{path}.{layer}" for path in paths] for layer in layers]

    def perturb(self, session: Session, batch: Batch) -> Batch:
        """Cache each member's inputs for `loss`, and return one member's in turn for add-ons."""
        if not self._is_diversifying(session):
            return batch
        choices, model = session.step_cache[LAYERS], session.model
        layers = choices[session.derive_step_seed("layer") % len(choices)]
        step = 1 / self.steps if self.step_size is None else self.step_size
        attack = MiFgsm(steps=self.steps, step_size=step, stop_early=False)
        distilled = session.step_cache[DISTILLED] = []
        for index, layer in enumerate(layers):
            with EnsembleModel.find_in(model.module).use_branch(index):
                with model.freeze_module(), torch.no_grad():
                    # Batches are shuffled, so a neighbour is a random other example.
                    others = compute_flat_output(model, layer, batch).roll(1, 0)
                distilled.append(session.attack(batch, attack, MatchLayerOutput(layer, others)))
        return distilled[session.step % self.members]

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if not self._is_diversifying(session):
            return super().loss(session, batch, adversarial)
        distilled, terms = session.step_cache[DISTILLED], []
        for index in range(self.members):
            others = concatenate_batches(*distilled[:index] + distilled[index + 1 :])
            logits = compute_member_logits(session, index, others)
            terms.append(session.cross_entropy(logits, others))
        return {"distilled": (self.members - 1) * torch.stack(terms).sum()}

    def validate(self, session: Session) -> dict[str, float]:
        """Score 0 during pretraining, so that its more accurate checkpoints are never selected."""
        metrics = super().validate(session)
        score = (metrics["clean"] + metrics["robust"]) / 2
        return metrics | {"diversified": score if self._is_diversifying(session) else 0.0}

    def _is_diversifying(self, session: Session) -> bool:
        return Phase(start=self.pretrain).is_active(session)


def _list_batched_layers(session: Session, member: nn.Module) -> list[str]:
    """List the convolutional and linear layers of `member` whose output scales with batch size."""
    example = take_sample_batch(session).select(slice(0, 1))
    batches = (concatenate_batches(*[example] * count) for count in (2, 3))
    calls = (partial(compute_frozen_logits, session.model, batch) for batch in batches)
    rows_2, rows_3 = (trace_completion_order(member, call) for call in calls)
    weighted = [name for name in rows_2 if isinstance(member.get_submodule(name), WEIGHTED_LAYERS)]
    return [name for name in weighted if 3 * rows_2[name] == 2 * rows_3.get(name, 0)]


def compute_flat_output(
    model: Classifier, layer: str, batch: Batch, *, exact: bool = False
) -> Tensor:
    """Compute the output of `model`'s `layer`, flattened to one row per example of `batch`."""
    # A preceding stage may first probe the classifier with a single example.
    output = compute_layer_output(model, layer, batch, exact=exact, min_rows=len(batch))
    return output.to(batch.x.dtype).reshape(len(batch), -1)
