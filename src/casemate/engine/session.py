"""`Session`: the mutable state of a training run, which every hook of a method receives."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from casemate.attacks.base import Attack
from casemate.attacks.goals import Goal
from casemate.attacks.problem import Problem
from casemate.attacks.verification import select_inputs
from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.engine.attack_surrogate import AttackSurrogate
from casemate.engine.batch_slice import BatchSlice, SliceRandomness
from casemate.engine.networks import MODEL_NAME, Networks
from casemate.engine.recipe import Recipe
from casemate.engine.state_serialisation import StateTree, clone_state
from casemate.errors import CasemateError, require_count
from casemate.models.classifier import Classifier
from casemate.registry import get_registered_id, list_entries
from casemate.runtime.device import move_to_device
from casemate.runtime.randomness import Randomness, derive_seed, seed_global_rng
from casemate.runtime.ranks import Ranks
from casemate.threats.base import Threat

COUNTERS = ("epoch", "position", "step", "updates")
MIN_VALIDATION_BATCH_SIZE = 16

Losses = dict[str, Tensor]
"""Named scalar terms, already weighted. Their sum is minimised, and each is reported."""

Objective = Callable[[], Losses]
"""Computes the losses at the current weights. An add-on may call it more than once."""


@dataclass
class MicroBatch:
    """The session's state for one slice of a batch during gradient accumulation."""

    batch_slice: BatchSlice
    random: Randomness
    step_cache: dict[str, Any]
    # Objectives and their optimisers' names, deferred until every micro-batch has run.
    updates: list[tuple[Objective, str]] = field(default_factory=list)


@dataclass(frozen=True)
class AccumulatedObjective:
    """An objective that is a sum of `terms`, which can be differentiated one at a time."""

    terms: Sequence[Objective]

    def __call__(self) -> Losses:
        return _sum_losses([term() for term in self.terms])


class Session:
    """The networks, data, random streams and counters of a run. `model` is trained in place.

    Args:
        model: The classifier to train.
        train, validation: The examples, in the threat's units.
        threat: The threat to train against. `self.threat` grows to `full_threat` during the ramp.
        recipe: The method, the add-ons and the training options.
        ranks: The process group; by default a single process.
        pool: The unlabelled examples, if any.

    Attributes:
        networks: The model and any auxiliary networks, with their optimisers.
        step_cache: Values from `prepare`, or passed between hooks in a step. Not checkpointed.
        state: Tensors to checkpoint, local to each process; see `keep_by_example`.
        random: This step's random stream. It depends only on the seed, step and `batch_slice`.
        batch_slice: The current examples' range in the step's batch, if the batch is split.
        micro_batch: The current micro-batch during gradient accumulation.
        progress: The completed fraction of the run, in steps or in time.
        epoch, position, step, updates: The numbers of completed epochs, batches in this epoch,
            batches in total, and model updates.
        best: The weights with the best validation score so far, for `networks.load_weights`.
    """

    def __init__(
        self,
        model: Classifier,
        train: Examples,
        validation: Examples,
        threat: Threat,
        recipe: Recipe,
        ranks: Ranks | None = None,
        pool: Examples | None = None,
    ) -> None:
        self.model, self.device, self.recipe = model, model.device, recipe
        self.train, self.validation, self.pool = train, validation, pool
        self.threat = self.full_threat = threat
        self.ranks = copy.copy(ranks) or Ranks()
        # Copied, so that a method that sets its own attributes cannot modify the caller's object.
        self.method, self.addons = copy.copy(recipe.method), [*map(copy.copy, recipe.addons)]
        self.hooks = [self.method, *self.addons]
        validate_pool_use(self.hooks, has_pool=pool is not None)
        if recipe.accumulate > 1 and not self.method.accumulates:
            raise self.build_accumulation_error("makes its own updates within a step")
        self.networks = Networks(model.module, self.device)
        self.state: dict[str, Tensor] = {}
        self.step_cache: dict[str, Any] = {}
        self.random = Randomness(0, self.device)
        self.batch_slice: BatchSlice | None = None
        self.micro_batch: MicroBatch | None = None
        self.progress = 0.0
        self.epoch = self.position = self.step = self.updates = 0
        self.best: StateTree = {}
        self._attack_surrogate = AttackSurrogate(train, threat)
        self._per_example_keys: set[str] = set()
        self._loss_totals: dict[str, Tensor] = {}
        self._loss_counts: dict[str, int] = {}
        self._augment = _adapt_augmentation(recipe.augment) if recipe.augment else None
        weights = recipe.class_weights
        self._class_weights = None if weights is None else torch.tensor(weights).to(self.device)
        self.reseed("prepare")
        for hooks in self.hooks:
            hooks.prepare(self)
        self.networks.build_optimisers(recipe)

    def view_of(self, module: nn.Module) -> Classifier:
        """Wrap `module`, such as a copy of the model, with the model's input and output steps."""
        return self.model.replace(module=module, deployed=module)

    @property
    def attack_model(self) -> Classifier:
        """The classifier that attacks run on: `model`, or a surrogate if its gradient is weak."""
        return self._attack_surrogate.get_attack_model(self.model, self.step)

    def problem(
        self, batch: Batch, goal: Goal | None = None, threat: Threat | None = None
    ) -> Problem:
        """Build the attack problem for `batch`, by default with the method's goal and `threat`.

        For a union of threats, pass one of `self.threat.members` as `threat`.
        """
        region = (threat or self.threat).around(batch)
        model, goal = self.attack_model, goal or self.method.goal(self, batch)
        return Problem(model, region, goal, self.random)

    def attack(
        self,
        batch: Batch,
        search: Attack | Callable[[Problem], Tensor],
        goal: Goal | None = None,
        *,
        victim: Classifier | None = None,
        batch_statistics: bool = False,
    ) -> Batch:
        """Return the adversarial batch. For a union of threats, keep each example's worst case.

        Args:
            batch: The clean examples.
            search: An attack, or a function from a `Problem` to a point of its region.
            goal: The attack's goal; by default the method's.
            victim: The classifier to attack, frozen meanwhile; by default `attack_model`.
            batch_statistics: Let batch norm use the batch's statistics during the attack.
        """
        run = search.run if isinstance(search, Attack) else search
        model = self.attack_model if victim is None or victim is self.model else victim
        problems = [replace(self.problem(batch, goal, m), model=model) for m in self.threat.members]
        with model.freeze_module(batch_statistics=batch_statistics):
            points = [run(problem).detach() for problem in problems]
            batches = [p.region.render(point) for p, point in zip(problems, points, strict=True)]
            if len(batches) == 1:
                return batches[0]
            losses = [p.value(x, exact=False).loss for p, x in zip(problems, points, strict=True)]
        worst, inputs = torch.stack(losses).argmax(0), batches[0].inputs
        for member, other in enumerate(batches[1:], start=1):
            inputs = select_inputs(worst == member, other.inputs, inputs)
        return batch.with_inputs(inputs)

    def learn(self, batch: Batch, adversarial: Batch, *, watch: Sequence[Tensor] = ()) -> None:
        """Update the model on the method's and add-ons' losses for `batch` and `adversarial`."""

        def compute_losses() -> Losses:
            arguments = self.method, self, batch, adversarial
            losses = self.model.run_compiled(
                type(self.method).loss, *arguments, row_count=len(batch), state=self.state.values()
            ) or self.method.loss(self, batch, adversarial)
            for addon in self.addons:
                losses = losses | addon.loss(self, batch, adversarial)
            return losses

        self.update(compute_losses, watch=watch)

    def update(
        self, objective: Objective, *, optimiser: str = MODEL_NAME, watch: Sequence[Tensor] = ()
    ) -> None:
        """Step `optimiser` once on `objective`. Also set `.grad` of the leaves in `watch`."""
        if self.micro_batch:
            if watch:
                raise self.build_accumulation_error("attacks with the gradients of its updates")
            self.micro_batch.updates.append((objective, optimiser))
            return

        def apply_update() -> None:
            self._record_losses(self.differentiate(objective, optimiser=optimiser, watch=watch))
            self.networks.optimisers[optimiser].step()

        if optimiser != MODEL_NAME:
            apply_update()
            return
        wrapped: Callable[[], None] = apply_update
        for hooks in reversed(self.hooks):
            wrapped = partial(hooks.around_update, self, objective, wrapped)
        wrapped()
        self.updates += 1
        for hooks in self.hooks:
            hooks.after_update(self)

    def differentiate(
        self, objective: Objective, *, optimiser: str = MODEL_NAME, watch: Sequence[Tensor] = ()
    ) -> Losses:
        """Set `.grad` of `optimiser`'s parameters and of `watch` from `objective`, with no step."""
        groups = self.networks.optimisers[optimiser].param_groups
        parameters = [p for group in groups for p in group["params"] if p.requires_grad]
        leaves = [*parameters, *watch]
        for leaf in leaves:
            leaf.grad = None
        terms = objective.terms if isinstance(objective, AccumulatedObjective) else [objective]
        losses = _sum_losses([_run_backward(term(), leaves) for term in terms])
        self.ranks.average_gradients(parameters)
        return losses

    def get_example_weights(self, batch: Batch) -> Tensor:
        """Return the class weight of each example in `batch`."""
        if self._class_weights is None:
            return torch.ones(len(batch), device=self.device)
        return self._class_weights[batch.targets]

    def mean(self, values: Tensor, batch: Batch) -> Tensor:
        """Return the class-weighted mean of `values`, one for each example in `batch`."""
        if self._class_weights is None:
            return values.mean()
        return (values * self.get_example_weights(batch)).mean()

    def cross_entropy(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the class-weighted mean cross-entropy of `logits` for the labels of `batch`."""
        losses = nn.functional.cross_entropy(logits, batch.targets, reduction="none")
        return self.mean(losses, batch)

    def augmented(self, batch: Batch) -> Batch:
        """Return `batch` with the recipe's augmentation applied."""
        if self._augment is None:
            return batch
        return batch.with_inputs(self._augment(batch.inputs, self.random))

    def sample_epoch_indices(self, indices: Tensor) -> Tensor:
        """Return `indices`, or this epoch's sample of them if the DataLoader had a sampler."""
        if self.train.sampler is None:
            return indices
        random = Randomness(derive_seed(self.recipe.seed, "sampler", self.epoch))
        return indices[self.train.sampler.select(indices).draw_indices(random)]

    def stream_batches(self, batch_indices: Sequence[Tensor]) -> Iterator[Batch]:
        """Load the training batches at `batch_indices`, with this epoch's random transforms."""
        train = self.train.redraw_transforms(derive_seed(self.recipe.seed, "transform", self.epoch))
        return train.stream_batches(batch_indices, self.recipe.workers, self.device)

    def validation_batches(self) -> Iterator[Batch]:
        """Yield this process's shard of the validation examples."""
        indices = self.ranks.share(torch.arange(len(self.validation)))
        size = min(2 * self.recipe.batch_size, len(self.validation))
        for chunk in indices.split(max(MIN_VALIDATION_BATCH_SIZE, size)):
            if len(chunk):
                yield self.validation.take(chunk).to(self.device)

    def keep_by_example(self, name: str, rows: Tensor) -> None:
        """In `prepare`, add `rows` as `state[name]`, with one row per `batch.index`.

        After each epoch, each row is broadcast from the process that last trained on its example.
        """
        if rows.shape[:1] != (len(self.train),):
            raise CasemateError(
                f"The state {name!r} must have a row for each of the {len(self.train)} training "
                f"examples, got shape {tuple(rows.shape)}."
            )
        self.state[name] = rows
        self._per_example_keys.add(name)

    def publish(self, rows: Tensor) -> None:
        """Exchange per-example state between processes; this one sends the indices `rows`.

        Call it after a pass that writes such state for `ranks.share` of the examples.
        """
        if self.ranks.size == 1:
            return
        state = {name: self.state[name] for name in self._per_example_keys}
        local = rows.cpu(), {name: values[rows].cpu() for name, values in state.items()}
        for rank in range(self.ranks.size):
            indices, received = self.ranks.broadcast_object(rank, local)
            for name, values in received.items():
                state[name][indices] = values.to(state[name].device)

    def reseed(self, *purpose: object) -> None:
        """Reseed every stream from `purpose`, so that no random state needs to be checkpointed."""
        self.random.generator.manual_seed(derive_seed(self.recipe.seed, "private", *purpose))
        seed_global_rng(derive_seed(self.recipe.seed, "global", *purpose), self.device)

    def derive_step_seed(self, *purpose: object) -> int:
        """Return a seed for this step and `purpose` that is the same in every process."""
        return derive_seed(self.recipe.seed, *purpose, self.step, 0)

    def stream(self, *purpose: object, device: torch.device | str | None = None) -> Randomness:
        """Return a new stream for this step and `purpose`. Each call repeats the same numbers."""
        seed, device = self.derive_step_seed(*purpose), device or self.device
        if self.batch_slice:
            return SliceRandomness(seed, device, self.batch_slice)
        return Randomness(seed, device)

    def build_accumulation_error(self, reason: str) -> CasemateError:
        """Return the error for a method whose gradients cannot be accumulated, given `reason`."""
        return CasemateError(
            f"The method {self.method.name}{', or an add-on,' if self.addons else ''} {reason}, so "
            "its gradients cannot be accumulated; omit accumulate, and lower batch_size or use "
            "more processes."
        )

    def compute_mean_losses(self) -> dict[str, float]:
        """Return the mean of each loss term over this epoch so far and over all processes."""
        local = {name: float(v / self._loss_counts[name]) for name, v in self._loss_totals.items()}
        by_rank = self.ranks.gather(local)
        names = dict.fromkeys(name for means in by_rank for name in means)
        return {name: sum(means.get(name, 0) for means in by_rank) / len(by_rank) for name in names}

    def advance_epoch(self) -> None:
        self.epoch, self.position = self.epoch + 1, 0
        self._loss_totals, self._loss_counts = {}, {}

    def state_dict(self) -> StateTree:
        """Return a copy of the training state. Every process must call this together."""
        local = {
            "state": self.state,
            "losses": self._loss_totals,
            "loss_counts": self._loss_counts,
            "statistics": self._list_local_statistics(),
            "attack_surrogate": self._attack_surrogate.state_dict(),
        }
        shared = {
            "counters": {name: getattr(self, name) for name in COUNTERS},
            "networks": self.networks.state_dict(),
        }
        return clone_state(shared) | {"ranks": self.ranks.gather(clone_state(local))}

    def load_state_dict(self, saved: StateTree) -> None:
        saved = clone_state(saved)
        local = saved["ranks"][self.ranks.rank]
        for name in COUNTERS:
            require_count(name, saved["counters"][name], minimum=0)
            setattr(self, name, saved["counters"][name])
        self.networks.load_state_dict(saved["networks"])
        for buffer, values in zip(self._list_local_statistics(), local["statistics"], strict=True):
            buffer.copy_(values)
        self.state = {name: move_to_device(v, self.device) for name, v in local["state"].items()}
        self._loss_totals = {name: value.to(self.device) for name, value in local["losses"].items()}
        self._loss_counts = local["loss_counts"]
        if "attack_surrogate" in local:  # Format 1 of the first release has none.
            self._attack_surrogate.load_state_dict(local["attack_surrogate"])

    def _list_local_statistics(self) -> list[Tensor]:
        return self.networks.list_running_statistics() if self.ranks.size > 1 else []

    def _record_losses(self, losses: Losses) -> None:
        for name, loss in losses.items():
            weighted = loss.detach() * self.ranks.weight if self.ranks.size > 1 else loss.detach()
            if name not in self._loss_totals:
                self._loss_totals[name] = torch.zeros_like(weighted)
            self._loss_totals[name].add_(weighted)
            self._loss_counts[name] = 1 + self._loss_counts.get(name, 0)


def validate_pool_use(hooks: Sequence[Any], *, has_pool: bool) -> None:
    """Raise if `hooks` (a method, then add-ons) need a missing pool, or would ignore the pool."""
    for hook in hooks:
        if hook.pool_use == "needed" and not has_pool:
            raise CasemateError(
                f"{get_registered_id(hook)} trains on extra examples, but none were given; pass "
                "them as unlabeled (--unlabeled PATH)."
            )
    if has_pool and all(hook.pool_use == "none" for hook in hooks):
        methods, addons = (
            ", ".join(e.id for e in entries if getattr(e.factory, "pool_use", "none") != "none")
            for entries in (list_entries("method"), list_entries("addon"))
        )
        raise CasemateError(
            f"The method {get_registered_id(hooks[0])} would ignore the unlabelled data; choose a "
            f"method ({methods}) or an add-on ({addons}) that uses it."
        )


def _sum_losses(terms: Sequence[Losses]) -> Losses:
    total: Losses = {}
    for losses in terms:
        total |= {name: total[name] + v if name in total else v for name, v in losses.items()}
    return total


def _run_backward(losses: Losses, leaves: list[Tensor]) -> Losses:
    """Accumulate the gradient of the sum of `losses` into `leaves`."""
    total = sum(losses.values())
    if not isinstance(total, Tensor) or not total.requires_grad:
        raise CasemateError(
            "The loss has no gradient with respect to the weights; remove any no_grad, detach "
            "or NumPy operation from the model's forward pass."
        )
    total.backward(inputs=leaves)
    return losses


def _adapt_augmentation(augment: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Adapt a function of the inputs alone, which then uses the seeded global stream."""
    call = augment.forward if isinstance(augment, nn.Module) else augment
    parameters = inspect.signature(call).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return augment if len(required) == 2 else lambda inputs, _: augment(inputs)
