"""The description of one catalogue entry's timing job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TimingJob:
    """One task in its API, CLI and peer forms. Building the job is not timed.

    Attributes:
        api_call: Runs the task through the public API. It may be called more than once.
        build_command: Returns the equivalent CLI arguments. None if there is no such command.
        peers: The same task in each installed library that has it.
        reason: Why the entry may take over a fifth of its time outside the networks, or be
            slower than a peer.
    """

    api_call: Callable[[], Any]
    build_command: Callable[[], list[str]] | None
    peers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    reason: str = ""


def expand_ids[T](groups: Mapping[str, T]) -> dict[str, T]:
    """Map each id to its value. Each key of `groups` is a space-separated list of ids."""
    return {id: value for ids, value in groups.items() for id in ids.split()}


class UnsupportedSizeError(Exception):
    """The entry cannot run at this workload size. The message gives the reason."""
