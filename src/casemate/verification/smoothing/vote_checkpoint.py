"""A checkpoint of the vote counts, from which an interrupted certification resumes."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.runtime.checkpoints import CheckpointStore
from casemate.runtime.randomness import Randomness

SAVE_INTERVAL_SECONDS = 30.0


@dataclass
class VoteRound:
    """Each example's votes by class in one round of draws, of which `sample_count` are done."""

    votes: Tensor
    sample_count: int = 0


class VoteCheckpoint:
    """The progress of a job, which is a fixed sequence of rounds. Resuming replays their counts.

    The random streams continue from their saved states, so that no draw is counted twice.

    Attributes:
        random: The stream of the noise.
        finished_groups: The columns of each group of examples that is done.
        resumed_seconds: The time spent before the interruption.
    """

    def __init__(self, store: CheckpointStore | None, random: Randomness) -> None:
        self.store, self.random = store, random
        # Generator states are not portable between device types.
        self._name = f"votes-{random.device.type}"
        self.finished_groups: list[dict[str, Tensor]] = []
        self.resumed_seconds = 0.0
        self._rounds: list[VoteRound] = []
        self._round_index = 0
        self._start_time = self._last_save_time = time.perf_counter()
        if store and store.contains(self._name):
            with store.open(self._name) as (tensors, _):
                self._restore_state(tensors)

    def start_round(self, initial_votes: Tensor) -> VoteRound:
        if self._round_index == len(self._rounds):
            self._rounds.append(VoteRound(initial_votes))
        self._round_index += 1
        return self._rounds[self._round_index - 1]

    def finish_group(self, columns: dict[str, Tensor]) -> None:
        self.finished_groups.append(columns)
        self._rounds, self._round_index = [], 0

    def save_if_due(self) -> None:
        if time.perf_counter() - self._last_save_time >= SAVE_INTERVAL_SECONDS:
            self.save()

    def save(self) -> None:
        if self.store is None:
            return
        now, device = time.perf_counter(), self.random.device
        tensors = {
            "seconds": torch.tensor(self.resumed_seconds + now - self._start_time),
            "made": torch.tensor([state.sample_count for state in self._rounds]),
            "groups": torch.tensor(len(self.finished_groups)),
            "noise": self.random.generator.get_state(),
            "cpu": torch.get_rng_state(),
        }
        if device.type != "cpu":
            tensors["device"] = torch.get_device_module(device).get_rng_state(device)
        tensors |= {f"votes {n}": state.votes.cpu() for n, state in enumerate(self._rounds)}
        for n, columns in enumerate(self.finished_groups):
            tensors |= {f"group {n}.{name}": column for name, column in columns.items()}
        self.store.save(self._name, tensors)
        self._last_save_time = time.perf_counter()

    def _restore_state(self, tensors: dict[str, Tensor]) -> None:
        device = self.random.device
        self.resumed_seconds = float(tensors["seconds"])
        for n, sample_count in enumerate(tensors["made"].tolist()):
            self._rounds.append(VoteRound(tensors[f"votes {n}"].to(device), sample_count))
        names = [key.removeprefix("group 0.") for key in tensors if key.startswith("group 0.")]
        for n in range(int(tensors["groups"])):
            self.finished_groups.append({name: tensors[f"group {n}.{name}"] for name in names})
        self.random.generator.set_state(tensors["noise"])
        torch.set_rng_state(tensors["cpu"])
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(tensors["device"], device)
