"""Reading the samples of a Dataset or DataLoader in a deterministic order."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, default_collate

from casemate.data.examples import WeightedSampler, compute_spaced_indices, hash_bytes
from casemate.errors import CasemateError
from casemate.runtime.device import CPU
from casemate.runtime.randomness import fork_global_rng

INPUT_KEYS = ("x", "input", "inputs", "pixel_values", "image", "images", "img", "text", "data")
LABEL_KEYS = ("y", "label", "labels", "target", "targets", "class", "fine_label")

# Samples that are fetched twice to detect a random transform.
TRANSFORM_PROBE_COUNT = 256
# The weights of a custom sampler are estimated from this many epochs, or fewer if they are long.
SAMPLER_PROBE_EPOCHS, SAMPLER_PROBE_DRAWS = 64, 2**24

Sample = tuple[Any, Any]


@contextmanager
def fork_all_rngs(seed: int) -> Iterator[None]:
    """Set `seed` on the Python, NumPy and torch generators for a block, then restore them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with fork_global_rng(seed, CPU):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class SampleReader:
    """The (input, label) pairs of a Dataset, a DataLoader or any iterable.

    Attributes:
        keys: The dataset's index of each sample, where it has random access.
        sampler: The weight of each key, where a loader does not draw each once in an epoch.
        worker_count: The loader's `num_workers`, or else 0, because a dataset that shares an
            open file between processes returns wrong samples.
        can_refetch: Whether `fetch_sample` supports random access.
    """

    def __init__(self, data: Any) -> None:
        self.loader = data if isinstance(data, DataLoader) else None
        self.dataset: Any = data if self.loader is None else data.dataset
        self.has_custom_collate = self.loader is not None and data.collate_fn is not default_collate
        self.worker_count = 0 if self.loader is None else self.loader.num_workers
        self.keys: Any = None
        self.sampler: WeightedSampler | None = None
        is_indexed = isinstance(self.dataset, Sized) and hasattr(self.dataset, "__getitem__")
        if self.loader is None:
            if is_indexed and not isinstance(data, IterableDataset):
                self.keys = range(len(data))
        elif not isinstance(self.dataset, IterableDataset):
            self.keys, self.sampler = _read_sampler(self.loader)
        self.can_refetch = self.keys is not None and not self.has_custom_collate

    def fetch_sample(self, index: int) -> Sample:
        with fork_all_rngs(index):
            return _unpack_sample(self.dataset[self.keys[index]])

    def draw_samples(self, indices: Sequence[int], seed: int) -> list[Sample]:
        """Return the samples at `indices` of `keys`, with random transforms drawn from `seed`."""
        with fork_all_rngs(seed):
            return [self._collate_sample(self.dataset[self.keys[index]]) for index in indices]

    @cached_property
    def has_random_transform(self) -> bool:
        """Whether two passes over some of the samples give different inputs."""
        indices = compute_spaced_indices(len(self.keys), TRANSFORM_PROBE_COUNT).unique().tolist()
        keys = [self.keys[index] for index in indices]

        def hash_inputs(seed: int) -> list[int]:
            with fork_all_rngs(seed):
                return [_hash_input(x) for x, _ in self._iterate_samples(keys)]

        return hash_inputs(1) != hash_inputs(2)

    def _collate_sample(self, sample: Any) -> Sample:
        """Collate `sample` alone: a `collate_fn` may transform samples, but also reorder them."""
        if self.loader is None or not self.has_custom_collate:
            return _unpack_sample(sample)
        is_batched = self.loader.batch_sampler is not None
        return next(_unbatch_samples(self.loader.collate_fn([sample] if is_batched else sample)))

    def __iter__(self) -> Iterator[Sample]:
        return self._iterate_samples(self.keys)

    def _iterate_samples(self, keys: Any) -> Iterator[Sample]:
        if self.loader is not None:
            for batch in self._build_ordered_loader(self.loader, keys):
                is_collated = self.has_custom_collate
                yield from _unbatch_samples(batch) if is_collated else map(_unpack_sample, batch)
        elif keys is not None:
            yield from (_unpack_sample(self.dataset[key]) for key in keys)
        else:
            yield from map(_unpack_sample, self.dataset)

    def _build_ordered_loader(self, loader: DataLoader, keys: Any) -> DataLoader:
        """Copy `loader` to read `keys` in order, without dropping the last batch."""
        return DataLoader(
            self.dataset,
            batch_size=None if loader.batch_sampler is None else loader.batch_size or 64,
            sampler=keys,
            collate_fn=loader.collate_fn if self.has_custom_collate else list,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )


def _hash_input(x: Any) -> int:
    array = x.detach().cpu().double() if isinstance(x, torch.Tensor) else x
    return hash_bytes(np.asarray(array).tobytes())


def _read_sampler(loader: DataLoader) -> tuple[list[Any], WeightedSampler | None]:
    """Return the keys that `loader` draws from (sorted if it shuffles), and any weights."""
    batches = loader.batch_sampler
    is_custom = batches is not None and type(batches) is not torch_data.BatchSampler
    sampler: Any = batches if is_custom else getattr(batches, "sampler", loader.sampler)
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return sorted(map(int, sampler.indices)), None
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        indices = sampler.weights.nonzero().ravel()
        draws_per_example = sampler.num_samples / max(1, len(indices))
        weights = sampler.weights[indices].cpu()
        return indices.tolist(), WeightedSampler(weights, draws_per_example, sampler.replacement)
    if isinstance(sampler, torch_data.RandomSampler):
        with fork_all_rngs(0):
            return sorted(torch.randperm(len(sampler.data_source))[: len(sampler)].tolist()), None

    def draw_keys(seed: int) -> list[Any]:
        with fork_all_rngs(seed):
            keys = [key for batch in sampler for key in batch] if is_custom else list(sampler)
        return [key.tolist() if isinstance(key, torch.Tensor) else key for key in keys]

    keys, other_keys = draw_keys(0), draw_keys(1)
    # Without automatic batching, a key may itself be a batch of indices.
    if keys == other_keys or isinstance(keys[0], list):
        return keys, None
    counts = Counter(keys)
    if len(counts) == len(keys) and counts.keys() == set(other_keys):
        return sorted(keys), None
    # One epoch of a class-balancing sampler, for example, shows only some of the examples.
    for seed in range(1, min(SAMPLER_PROBE_EPOCHS, SAMPLER_PROBE_DRAWS // len(keys))):
        counts.update(draw_keys(seed))
    distinct_keys = sorted(counts)
    weights = torch.tensor([counts[key] for key in distinct_keys], dtype=torch.float64)
    return distinct_keys, WeightedSampler(weights, len(keys) / len(counts), replacement=True)


def _unpack_sample(sample: Any) -> Sample:
    if isinstance(sample, Mapping):
        x, y = ([key for key in keys if key in sample] for keys in (INPUT_KEYS, LABEL_KEYS))
        if not x or not y:
            remedy = "name the input 'x' and the label 'y'"
            raise CasemateError(f"Samples have the keys {list(sample)}; {remedy}.")
        return sample[x[0]], sample[y[0]]
    if not isinstance(sample, tuple | list) or len(sample) < 2:
        remedy = "give (input, label) pairs, or all of the data as (x, y)"
        raise CasemateError(f"A sample is a {type(sample).__name__} with no label; {remedy}.")
    return sample[0], sample[1]


def _unbatch_samples(batch: Any) -> Iterator[Sample]:
    x, y = _unpack_sample(batch)
    if isinstance(y, str) or not isinstance(y, Sized) or getattr(y, "ndim", 1) == 0:
        return iter([(x, y)])
    if len(x) != len(y):
        remedy = "put examples on the first dimension"
        raise CasemateError(f"A batch has {len(x)} inputs and {len(y)} labels; {remedy}.")
    return zip(x, y, strict=True)  # type: ignore[call-overload]
