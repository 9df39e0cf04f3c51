"""The training loop: steps, validation, recovery and checkpoints."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from casemate.attacks.problem import UnsupportedProblemError
from casemate.data.batch import Batch
from casemate.data.imbalance import resample_indices
from casemate.engine.accumulation import (
    MIN_MICRO_BATCH_SIZE,
    run_partitioned_step,
    sync_example_state,
)
from casemate.engine.history import Epoch, Event, History
from casemate.engine.method import Method, build_threat_error, can_compile_whole
from casemate.engine.session import Session
from casemate.engine.state_serialisation import StateTree, hash_state
from casemate.engine.validation import (
    PASSES_PER_EXAMPLE,
    ExampleMean,
    compute_effective_size,
    detect_catastrophic_overfitting,
    get_example_terms,
    is_significantly_better,
)
from casemate.errors import CasemateError, require_number
from casemate.models.execution.compilation import CompiledSteps
from casemate.models.surrogate.cpu_kernels import use_fast_cpu_backward
from casemate.registry import get_registered_id
from casemate.runtime.device import is_out_of_memory
from casemate.runtime.progress import show_progress
from casemate.runtime.randomness import Randomness, derive_seed

# Within an epoch, check for catastrophic overfitting and divergence at this interval in steps.
VALIDATION_INTERVAL = 500
# Short epochs skip checkpoints, so that saving takes at most this fraction of the time.
MAX_CHECKPOINT_FRACTION = 0.05
# Set-up is charged at most this fraction of a time budget, so slow data leaves time to train.
MAX_SETUP_FRACTION = 0.25


@dataclass
class TrainerState:
    """Timings and flags of a run. Unlike the session, they are not rolled back."""

    seconds: float = 0.0
    setup_seconds: float = 0.0
    epoch_began: float = 0.0
    validation_seconds: float | None = None
    best_score: float = -math.inf
    healthy_metrics: dict[str, float] = field(default_factory=dict)
    rescued: bool = False
    finished: bool = False
    has_uniform_batches: bool = True


class Trainer:
    """Trains `session`. The caller enables gradients and forks the global random state.

    Attributes:
        state: Its `setup_seconds` is the part of the time budget spent before training.
        rollback_state: The session's state at the last validation that passed.
        final_weights: The last epoch's weights; `run` leaves the selected ones in the model.
        observers: Callbacks that receive the history after each validation, in every process.
    """

    def __init__(self, session: Session, setup_seconds: float = 0.0) -> None:
        self.session, self.recipe = session, session.recipe
        self.method: Method = session.method
        addons = [get_registered_id(addon) for addon in session.addons]
        precision = str(session.model.fast_path)
        self.history = History(self.method.name, addons, len(session.train), precision)
        self.state = TrainerState(setup_seconds=session.ranks.reduce_max(setup_seconds))
        self.rollback_state = session.state_dict()
        self.final_weights: StateTree = {}
        self.observers: list[Callable[[History], None]] = []
        self._start_time, self._initial_cost = 0.0, (0.0, 0)
        self._best_terms: Tensor | None = None
        self._batch_indices: tuple[Tensor, ...] = ()
        self._batch_iterator: Iterator[Batch] = iter(())
        self._has_compiled = False
        if compiled := session.model.compiled:
            is_accumulated = self.recipe.accumulate > 1
            compiled.allows_whole_steps = (
                can_compile_whole(self.method, session.addons) and not is_accumulated
            )

    def state_dict(self) -> StateTree:
        return {
            "session": self.session.state_dict(),
            "healthy": self.rollback_state,
            "best": self.session.best,
            "best_terms": self._best_terms,
            "standing": asdict(self.state),
            "history": asdict(self.history),
        }

    def load_state_dict(self, saved: StateTree) -> None:
        # The first two are loaded only to detect corruption early.
        self.session.load_state_dict(saved["healthy"])
        self.session.networks.load_weights(saved["best"])
        self.session.load_state_dict(saved["session"])
        self.rollback_state, self.session.best = saved["healthy"], saved["best"]
        self._best_terms = saved.get("best_terms")  # The first release stored none.
        if not isinstance(self._best_terms, Tensor | None):
            raise TypeError("best_terms is not a tensor")
        # The first release split each epoch evenly, and its runs resume on the same batches.
        self.state = TrainerState(**{"has_uniform_batches": False} | saved["standing"])
        require_number("seconds", self.state.seconds)
        require_number("setup_seconds", self.state.setup_seconds)
        require_number("validation_seconds", self.state.validation_seconds or 0)
        self.history = History.from_json(saved["history"])

    def run(
        self, save: Callable[[StateTree], None] | None = None, checkpoint_interval: float = 60
    ) -> History:
        """Train, passing `save` a checkpoint after epochs and every `checkpoint_interval` s."""
        session, state = self.session, self.state
        self._start_time = session.ranks.read_clock() - state.seconds
        self._initial_cost = state.seconds, self._count_passes()
        saved_at, save_seconds = state.seconds, 0.0
        bar = show_progress(f"Training {self.history.method}", 1)
        model = session.model
        is_eager_cpu = session.device.type == "cpu" and not model.compiled
        has_fast_backward = is_eager_cpu and model.fast_path.channels_last
        with (
            session.ranks.propagate_errors(),
            bar if session.ranks.is_main else nullcontext(float) as advance,
            use_fast_cpu_backward(model.module) if has_fast_backward else nullcontext(),
            self._translate_errors(),
        ):
            last_progress = 0.0
            session.networks.set_training(True)
            while not state.finished:
                self._run_step()
                advance(session.progress - last_progress)
                last_progress = session.progress
                is_last_batch = session.position == len(self._batch_indices)
                is_epoch_end = is_last_batch or self._compute_budget_fraction() >= 1
                if is_validated := is_epoch_end or session.position % VALIDATION_INTERVAL == 0:
                    self._run_validation(is_epoch_end)
                interval = checkpoint_interval
                if is_epoch_end:
                    interval = min(interval, save_seconds / MAX_CHECKPOINT_FRACTION)
                if save and not state.finished and state.seconds - saved_at >= interval:
                    start = state.seconds
                    save(self.state_dict())
                    saved_at = self._update_elapsed_time()
                    save_seconds = saved_at - start
                for observe in self.observers if is_validated else ():
                    observe(self.history)
        with self._use_evaluation_mode():
            self.final_weights = session.networks.copy_weights()
        session.networks.load_weights(session.best or self.final_weights)
        session.networks.set_training(False)
        return self.history

    def _run_step(self) -> None:
        session, ranks = self.session, self.session.ranks
        if session.position == 0:
            session.reseed("epoch", session.epoch)
            for hooks in session.hooks:
                hooks.before_epoch(session)
        if session.position == 0 or not self._batch_indices:
            self._batch_indices = self._plan_epoch()
            if not (remaining := self._batch_indices[session.position :]):
                raise CasemateError("The checkpoint is past the end of its epoch; delete it.")
            shards = [indices.tensor_split(ranks.size)[ranks.rank] for indices in remaining]
            self._batch_iterator = session.stream_batches(shards)
        self._set_progress()
        session.reseed("step", session.step, ranks.rank)
        batch = next(self._batch_iterator).to(session.device)
        batch_size = len(self._batch_indices[session.position])
        compiled = session.model.compiled
        # The last batches and validation have other shapes, which would each need a graph.
        if compiled:
            compiled.is_enabled = batch_size == len(self._batch_indices[0])
        run_partitioned_step(session, batch, batch_size, self._train_on_batch)
        if compiled:
            self._finish_compiled_step(compiled)
        for schedule in session.networks.schedules.values():
            schedule.finish_step()
        session.step, session.position = session.step + 1, session.position + 1
        self._update_elapsed_time(synchronise=False)

    def _finish_compiled_step(self, compiled: CompiledSteps) -> None:
        if compiled.is_enabled and not self._has_compiled:
            # Otherwise compilation would use up the warm-up of a time budget's schedule.
            self._start_time = self.session.ranks.read_clock() - self.state.seconds
            self._has_compiled = True
        compiled.is_enabled = False

    def _train_on_batch(self, batch: Batch) -> None:
        session, method = self.session, self.method
        for hooks in session.hooks:
            batch = hooks.feed(session, batch)
        if self.state.rescued and method.rescue:
            session.learn(batch, session.attack(batch, method.rescue))
        else:
            method.step(session, batch)

    def _plan_epoch(self) -> tuple[Tensor, ...]:
        """Return the indices of each batch. All but the last two have the same size."""
        session = self.session
        indices = session.sample_epoch_indices(self.method.rows(session))
        random = Randomness(derive_seed(self.recipe.seed, "order", session.epoch))
        if self.recipe.class_sampling and session.train.sampler is None:
            class_sampling = torch.tensor(self.recipe.class_sampling, device="cpu")
            rates = class_sampling[session.train.targets[indices]]
            indices = resample_indices(indices, rates, random)
        indices = indices[random.permutation(len(indices))]
        if session.ranks.size > 1:
            digest = hash_state({"rows": indices})
            session.ranks.require_equal_values({"choice of examples for an epoch": digest})
        if not (shard_size := len(indices) // session.ranks.size):
            raise CasemateError("A process has no examples to train on; give more data.")
        batch_size = self.recipe.batch_size
        max_count = max(1, shard_size // min(MIN_MICRO_BATCH_SIZE, batch_size))
        count = min(math.ceil(len(indices) / batch_size), max_count)
        size = math.ceil(len(indices) / count)
        regular, rest = indices.tensor_split([size * max(0, count - 2)])
        # A small last batch would be noisy or break batch norm.
        min_rest = max(size, 2 * MIN_MICRO_BATCH_SIZE * session.ranks.size)
        if count <= 2 or len(rest) < min_rest or not self.state.has_uniform_batches:
            return indices.tensor_split(count)
        return *regular.split(size), *rest.tensor_split(2)

    def _set_progress(self) -> None:
        session, recipe = self.session, self.recipe
        if recipe.epochs:
            # The middle of the step, so that neither the first nor the last has a rate of zero.
            epoch_fraction = (session.position + 0.5) / len(self._batch_indices)
            session.progress = (session.epoch + epoch_fraction) / recipe.epochs
        else:
            session.progress = min(1.0, self._compute_budget_fraction())
        for schedule in session.networks.schedules.values():
            schedule.set_progress(session.progress)
        session.threat = session.full_threat
        if session.progress < recipe.ramp:
            session.threat = session.threat.scaled(session.progress / recipe.ramp) or session.threat

    def _run_validation(self, is_epoch_end: bool) -> None:
        """Validate, then select weights, roll back or finish as the metrics require."""
        session, state = self.session, self.state
        session.ranks.average(session.networks.list_running_statistics())
        if is_epoch_end:
            sync_example_state(session, self._batch_indices[: session.position])
        losses = session.compute_mean_losses()
        if not self._is_finite(losses):
            self._handle_divergence()
            return
        start = self._update_elapsed_time()
        session.reseed("validation", session.ranks.rank)
        with self._use_evaluation_mode():
            raw_metrics = self.method.validate(session)
            metrics = {name: float(value) for name, value in raw_metrics.items()}
            state.validation_seconds = self._update_elapsed_time() - start
            is_overfitted = self._detect_overfitting(metrics)
            if is_epoch_end or is_overfitted:
                self._record_epoch(losses, metrics)
            # Overfitted weights are candidates only if no earlier validation has passed.
            weights = None
            if is_epoch_end and not (is_overfitted and state.healthy_metrics):
                weights = session.networks.copy_weights()
                self._update_best_weights(raw_metrics[self.method.judged_by], weights)
        if is_overfitted:
            self._roll_back(metrics)
        else:
            if is_epoch_end:
                for schedule in session.networks.schedules.values():
                    schedule.finish_epoch(metrics[self.method.judged_by])
                for hooks in session.hooks:
                    hooks.after_epoch(session, metrics)
                session.advance_epoch()
            if session.epoch != self.recipe.epochs:
                self.rollback_state, state.healthy_metrics = session.state_dict(), metrics
        is_timed_out = is_epoch_end and self._compute_budget_fraction() >= 1
        state.finished = is_timed_out or session.epoch >= (self.recipe.epochs or math.inf)
        if state.finished and weights and not is_overfitted:
            self._select_checkpoint(raw_metrics[self.method.judged_by], weights)

    def _record_epoch(self, losses: dict[str, float], metrics: dict[str, float]) -> None:
        state, number = self.state, len(self.history.epochs) + 1
        seconds, state.epoch_began = state.seconds - state.epoch_began, state.seconds
        self.history.epochs.append(Epoch(number, seconds, losses, metrics))

    def _update_best_weights(self, score: float, weights: StateTree) -> None:
        if score >= self.state.best_score:
            self.state.best_score, self._best_terms = float(score), get_example_terms(score)
            self.session.best, self.history.best_epoch = weights, len(self.history.epochs)

    def _select_checkpoint(self, last_score: float, last_weights: StateTree) -> None:
        """Prefer `last_weights`, which trained longest, as a maximum of noisy scores is biased."""
        best_score, epoch_count = self.state.best_score, len(self.history.epochs)
        if self._best_terms is not None:
            best_score = ExampleMean.from_terms(best_score, self._best_terms)
        size = compute_effective_size(self.session)
        if not is_significantly_better(
            best_score, last_score, comparison_count=epoch_count - 1, effective_size=size
        ):
            self.session.best, self.history.best_epoch = last_weights, epoch_count

    def _detect_overfitting(self, metrics: dict[str, float]) -> bool:
        session = self.session
        # During the ramp, low accuracy under the full threat is expected.
        is_monitored = self.method.rescue and session.progress >= self.recipe.ramp
        if not is_monitored or self.state.rescued:
            return False
        size = compute_effective_size(session)
        return detect_catastrophic_overfitting(metrics, self.state.healthy_metrics, size)

    def _roll_back(self, metrics: dict[str, float]) -> None:
        message = (
            f"Catastrophic overfitting: validation accuracy was {metrics['one_step']:.0%} against "
            f"one step but {metrics['robust']:.0%} against several. Training went back to the "
            "last healthy weights and switched to a multi-step adversary."
        )
        number = len(self.history.epochs)
        self.history.events.append(Event("catastrophic-overfitting", number, message))
        self.session.load_state_dict(self.rollback_state)
        self.state.rescued, self._batch_indices = True, ()

    def _is_finite(self, losses: dict[str, float]) -> bool:
        # A sum is finite only if every term is, and is far quicker to test.
        sums = torch.stack([p.detach().sum() for p in self.session.networks.list_parameters()])
        return all(map(math.isfinite, losses.values())) and bool(sums.isfinite().all())

    def _handle_divergence(self) -> None:
        number, best = len(self.history.epochs) + 1, self.history.best_epoch
        result = f"the weights of epoch {best}" if best else "the last weights known to be finite"
        message = (
            f"Training diverged in epoch {number} (the loss or the weights were not finite), so "
            f"it stopped and kept {result}; try a lower learning rate."
        )
        self.history.events.append(Event("diverged", number, message))
        self.session.load_state_dict(self.rollback_state)
        self.state.finished = True

    def _update_elapsed_time(self, *, synchronise: bool = True) -> float:
        """Read a clock shared by all processes, so that they make the same timed decisions."""
        now = self.session.ranks.read_clock(synchronise=synchronise)
        self.state.seconds = now - self._start_time
        return self.state.seconds

    def _compute_budget_fraction(self) -> float:
        """Return the used fraction of the time budget, reserving time for a last validation."""
        budget, state, session = self.recipe.budget, self.state, self.session
        if budget is None:
            return 0.0
        budget -= min(state.setup_seconds, MAX_SETUP_FRACTION * budget)
        reserve = state.validation_seconds
        if reserve is None:
            seconds, passes = self._initial_cost
            pass_seconds = (state.seconds - seconds) / max(1, self._count_passes() - passes)
            shard_size = len(session.validation) / session.ranks.size
            reserve = session.ranks.reduce_max(pass_seconds * shard_size * PASSES_PER_EXAMPLE)
        return state.seconds / (budget - min(reserve, budget / 2))

    def _count_passes(self) -> int:
        # Each forward pass of training is followed by a backward one.
        return 2 * self.session.model.passes.forward

    @contextmanager
    def _use_evaluation_mode(self) -> Iterator[None]:
        self.session.networks.set_training(False)
        with ExitStack() as stack:
            for hooks in self.session.hooks:
                stack.enter_context(hooks.evaluating(self.session))
            yield
        self.session.networks.set_training(True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedProblemError as reason:
            raise build_threat_error(self.method, reason) from reason
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise CasemateError(
                f"A batch of {self.recipe.batch_size} does not fit in memory; lower batch_size, "
                "or raise accumulate."
            ) from error
