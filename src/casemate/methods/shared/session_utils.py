"""Session helpers that several method families share."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.problem import Problem
from casemate.attacks.verification import run_attack
from casemate.data.batch import Batch
from casemate.engine import Session
from casemate.engine.validation import compute_weighted_means, get_validation_weights
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.threats.balls import Ball
from casemate.threats.base import ContinuousRegion

MAX_STORED_BYTES = 2**32


def take_sample_batch(session: Session) -> Batch:
    """Return up to four training examples of `session`, to inspect the model or the threat."""
    return session.train.take(torch.arange(min(4, len(session.train)))).to(session.device)


def require_norm_balls(session: Session, *, allow_union: bool) -> None:
    """Raise unless the threat is a norm ball or, with `allow_union`, a union of norm balls."""
    threat, batch = session.full_threat, take_sample_batch(session)
    regions = [member.around(batch) for member in threat.members]
    are_balls = all(isinstance(region, Ball) and region.p >= 1 for region in regions)
    if not are_balls or (len(regions) > 1 and not allow_union):
        raise CasemateError(
            f"The method {session.method.name} cannot train against {threat}; use "
            f"{'norm balls' if allow_union else 'one norm ball'} (linf, l2 or l1), or use pgd-at."
        )


def allocate_offsets(session: Session, alternative: str) -> Tensor:
    """Allocate a float16 perturbation per training example. Errors suggest `alternative`."""
    if session.train.redraw_transforms(0) is not session.train:
        raise CasemateError(
            f"The method {session.method.name} stores a perturbation for each example, and cannot "
            f"follow the dataset's random transform; set augment instead, or use {alternative}."
        )
    count, x = len(session.train), take_sample_batch(session).x
    if session.train.lengths is not None or 2 * count * x[0].numel() > MAX_STORED_BYTES:
        raise CasemateError(
            f"The method {session.method.name} stores a perturbation for each example, so it needs "
            f"inputs of one size that fit in {MAX_STORED_BYTES >> 30} GiB at two bytes a value; "
            f"use {alternative}."
        )
    return x.new_zeros(count, *x.shape[1:], dtype=torch.float16)


def build_step_problem(session: Session, batch: Batch) -> Problem:
    """Build this step's attack problem for `batch`, cycling through the members of a union."""
    members = session.threat.members
    return session.problem(batch, threat=members[session.step % len(members)])


def compute_frozen_logits(
    model: Classifier, batch: Batch, *, batch_statistics: bool = False
) -> Tensor:
    """Compute the logits of `batch` with `model` frozen and gradients disabled."""
    with model.freeze_module(batch_statistics=batch_statistics), torch.no_grad():
        return model.logits(batch)


def predict_classes(model: Classifier, batch: Batch) -> Tensor:
    """Return the classes that `model` currently predicts for `batch`."""
    return compute_frozen_logits(model, batch).argmax(1)


def get_cpu_state(session: Session, key: str) -> Tensor:
    """Return `session.state[key]`, kept on the CPU so that reading it needs no device sync."""
    session.state[key] = session.state[key].cpu()
    return session.state[key]


def compute_validation_means(
    session: Session,
    batches: Iterable[Batch],
    names: Sequence[str],
    measure: Callable[[Batch], Sequence[Tensor]],
) -> dict[str, float]:
    """Average each of `measure`'s per-example `names` over the `batches` of all processes."""
    with session.model.freeze_module():
        columns = [
            torch.stack([get_validation_weights(session, batch), *measure(batch)])
            for batch in batches
        ]
    return compute_weighted_means(session, names, columns)


def compute_robust_mask(session: Session, batch: Batch, attack: Attack | None) -> Tensor:
    """Return which examples of `batch` are correct, both clean and under any `attack`."""
    model, goal = session.model, session.method.goal(session, batch)
    is_wrong = goal.reached(model.scores(batch))
    if attack:
        verdict = run_attack(attack, model, batch, session.full_threat, goal, session.random)
        is_wrong |= verdict.is_successful
    return ~is_wrong


def measure_accuracy(
    session: Session, attack: Attack | None = None, batches: Iterable[Batch] | None = None
) -> float:
    """Measure accuracy under `attack` (clean if None) on `batches`, or on the validation set."""
    batches = session.validation_batches() if batches is None else batches
    return compute_validation_means(
        session, batches, ["accuracy"], lambda b: [compute_robust_mask(session, b, attack)]
    )["accuracy"]


def transform_first_inputs(batch: Batch, count: int, transform: Callable[[Batch], Tensor]) -> Batch:
    """Return `batch` with `transform` applied to its first `count` examples."""
    return batch.with_inputs(torch.cat([transform(batch.select(slice(count))), batch.x[count:]]))


def is_misclassified(problem: Problem, point: Tensor) -> Tensor:
    """Return which examples reach the goal of `problem` at `point`."""
    return problem.goal.reached(problem.value(point, exact=False).outputs)


def update_and_get_gradient(session: Session, region: ContinuousRegion, point: Tensor) -> Tensor:
    """Update the model on `point` in `region`; return that backward pass's input gradient."""
    if session.attack_model is not session.model:
        # The training pass yields the model's own gradient, but this model needs a surrogate's.
        problem = session.problem(region.batch, threat=session.threat.members[0])
        with session.model.freeze_module(batch_statistics=True):
            gradient = problem.replace_region(region).slope(point).gradient
        session.learn(region.batch, region.render(point.detach()))
        return gradient
    leaf = point.detach().requires_grad_()
    session.learn(region.batch, region.render(leaf), watch=[leaf])
    return torch.zeros_like(point) if leaf.grad is None else leaf.grad.contiguous()


def sample_wrong_classes(session: Session, batch: Batch) -> Tensor:
    """Sample, for each example of `batch`, a class other than its target."""
    count = session.model.class_count
    return (batch.targets + 1 + session.random.integers(count - 1, (len(batch),))) % count
