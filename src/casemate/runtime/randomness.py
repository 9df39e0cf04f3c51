"""Seeded random streams that do not affect the caller's global generators."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor


def derive_seed(*parts: object) -> int:
    """Return an independent seed for each distinct `parts`, such as (seed, purpose, step)."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


class Randomness:
    """A random generator that is independent of the global ones.

    Args:
        seed: The generator's seed.
        device: The device on which tensors are sampled.
    """

    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def uniform(self, like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Sample uniformly from [`low`, `high`), with the shape, dtype and device of `like`."""
        return _allocate_like(like).uniform_(low, high, generator=self.generator)

    def normal(self, like: Tensor) -> Tensor:
        """Sample standard normal values, with the shape, dtype and device of `like`."""
        return _allocate_like(like).normal_(generator=self.generator)

    def sample_signs(self, like: Tensor) -> Tensor:
        """Sample −1 or 1 uniformly, with the shape, dtype and device of `like`."""
        return self.uniform(like, 0, 2).floor_().mul_(2).sub_(1)

    def integers(self, high: int, shape: Sequence[int]) -> Tensor:
        """Sample a tensor of `shape` uniformly from the integers 0 to `high` − 1."""
        return torch.randint(high, tuple(shape), generator=self.generator, device=self.device)

    def permutation(self, count: int) -> Tensor:
        """Sample a permutation of the integers 0 to `count` − 1."""
        return torch.randperm(count, generator=self.generator, device=self.device)

    def permute_on_host(self, count: int) -> Tensor:
        """Sample a `permutation` on the CPU, without waiting for an accelerator."""
        return self._host_stream.permutation(count)

    @cached_property
    def _host_stream(self) -> "Randomness":
        return Randomness(derive_seed(self.generator.initial_seed(), "host"))


def _allocate_like(like: Tensor) -> Tensor:
    # A fixed layout, so that the values do not depend on the strides of `like`.
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


def seed_global_rng(seed: int, device: torch.device) -> None:
    """Set `seed` on the global CPU and `device` generators, which dropout and init use."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def fork_global_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Set `seed` on the global CPU and `device` generators for a block, then restore them."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        seed_global_rng(seed, device)
        yield
