"""The threat that replaces a few words of a text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from casemate.data.batch import Batch, Inputs
from casemate.data.examples import Examples
from casemate.errors import CasemateError, require_choice
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeInt
from casemate.runtime.randomness import Randomness
from casemate.threats.base import DiscreteRegion, Threat
from casemate.threats.sparse import round_budget_down
from casemate.threats.text.substitutes import (
    WORD_PATTERN,
    Substitutes,
    SubstituteTable,
    build_substitutes,
    serialise_substitutes,
)
from casemate.threats.text.wordnet import find_wordnet

CHECKED_TEXT_COUNT = 1000
MAX_UNATTACKABLE_FRACTION = 0.5


class SwapIndex:
    """Every single swap in some texts, in reading order. Number 0 means no swap.

    Attributes:
        edits: The start and end of each swap's word, and its replacement.
        word_ids: An id for each swap, shared by all swaps of the same word.
        substitute_counts: For each text, how many substitutes each of its replaceable words has.
    """

    def __init__(self, texts: list[str], substitutes: Substitutes, device: torch.device) -> None:
        self.edits = [(0, 0, "")]
        self.substitute_counts: list[list[int]] = []
        for text in texts:
            self.substitute_counts.append([])
            for match in WORD_PATTERN.finditer(text):
                if others := substitutes.get_substitutes(match[0]):
                    start, end = match.span()
                    self.edits += [(start, end, other) for other in others]
                    self.substitute_counts[-1].append(len(others))
        sizes = [1, *(size for sizes in self.substitute_counts for size in sizes)]
        self.word_ids = torch.repeat_interleave(torch.tensor(sizes)).to(device)


@dataclass(frozen=True, eq=False)
class WordRegion(DiscreteRegion):
    """A point lists the swaps that are made, each by its number within the text, from 1.

    Zeros fill the rest of the row. A negative number puts `unknown` in place of that swap's word:
    attacks may query such a text, but it is not allowed.

    Attributes:
        text_index: The index of each example among the texts of `swaps`.
        swap_offset, swap_count: How many of `swaps` belong to earlier texts, and to this one.
        budget: The maximum number of words that may change.
    """

    swaps: SwapIndex
    text_index: Tensor
    swap_offset: Tensor
    swap_count: Tensor
    budget: int
    unknown: str = "[UNK]"

    @property
    def origin(self) -> Tensor:
        return self.swap_count.new_zeros(len(self.batch), max(1, self.budget))

    def render(self, point: Tensor) -> Batch:
        # From the end of the text backwards, so that no swap shifts the position of the next.
        numbers, order = self._to_swap_indices(point).sort(descending=True)
        signed = numbers * point.gather(1, order).sign()
        edits, texts = self.swaps.edits, []
        for text, row in zip(_require_texts(self.batch.inputs), signed.tolist(), strict=True):
            for number in filter(None, row):
                start, end, other = edits[abs(number)]
                text = f"{text[:start]}{other if number > 0 else self.unknown}{text[end:]}"
            texts.append(text)
        return self.batch.with_inputs(texts)

    def contains(self, point: Tensor) -> Tensor:
        is_listed = (point >= 0) & (point <= self.swap_count[:, None]) & (point == point.long())
        words = self.get_word_ids(point.long().where(is_listed, 0)).sort().values
        is_repeated = (words[:, 1:] == words[:, :-1]) & (words[:, 1:] > 0)
        return is_listed.all(1) & ~is_repeated.any(1) & ((point != 0).sum(1) <= self.budget)

    def sample(self, random: Randomness) -> Tensor:
        count = self.swap_count[:, None]
        sampled = random.integers(2**62, self.origin.shape) % count.clamp_min(1) + 1
        point = sampled * (count > 0) * (self.budget > 0)
        words, order = self.get_word_ids(point).sort(stable=True)
        point = point.gather(1, order)
        point[:, 1:] *= words[:, 1:] != words[:, :-1]
        return point

    def moves(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points that swap one more word. Equal texts of an example get equal points."""
        example_indices, swaps = self.list_single_swaps()
        word = self.swaps.word_ids[self.swap_offset[example_indices] + swaps]
        has_budget = (point != 0).sum(1) < self.budget
        is_new = (self.get_word_ids(point)[example_indices] != word[:, None]).all(1)
        is_allowed = has_budget[example_indices] & is_new
        examples = example_indices[is_allowed]
        return examples, self.add_swap(point[examples], swaps[is_allowed])

    def list_single_swaps(self) -> tuple[Tensor, Tensor]:
        """Return the example index and the number of every swap, in order."""
        example_indices = torch.repeat_interleave(self.swap_count)
        earlier = (self.swap_count.cumsum(0) - self.swap_count)[example_indices]
        numbers = torch.arange(1, len(example_indices) + 1, device=example_indices.device)
        return example_indices, numbers - earlier

    @staticmethod
    def add_swap(point: Tensor, swap: Tensor) -> Tensor:
        """Add `swap` to each row of `point`, which must have an unused entry."""
        return torch.cat([point.sort().values[:, 1:], swap[:, None]], 1).sort().values

    def get_word_ids(self, point: Tensor) -> Tensor:
        """Return the id of the word that each entry of `point` changes; 0 for none."""
        return self.swaps.word_ids[self._to_swap_indices(point)]

    def count_allowed_texts(self) -> list[int]:
        """Count each example's allowed texts, excluding the clean one."""
        sizes = []
        for text in self.text_index.tolist():
            by_changes = [1] + [0] * self.budget
            for choices in self.swaps.substitute_counts[text]:
                for changes in range(self.budget, 0, -1):
                    by_changes[changes] += by_changes[changes - 1] * choices
            sizes.append(sum(by_changes[1:]))
        return sizes

    def _to_swap_indices(self, point: Tensor) -> Tensor:
        return (self.swap_offset[:, None] + point.abs().long()).where(point != 0, 0)


@register("threat", "word-swap", paper="Ren et al. 2019", modalities=("text",))
@dataclass(frozen=True)
class WordSwap(Threat):
    """Replace a few words of a text, each by a substitute for the word that was there.

    Args:
        words: Maximum number of words that may change.
        substitutes: A mapping from each word to its substitutes, or the Path of a file of them.
            By default they are WordNet's synonyms, for English.
    """

    words: NonNegativeInt
    substitutes: SubstituteTable | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.substitutes is not None:
            # A run then stores the table itself, and never reopens a file to restore it.
            object.__setattr__(self, "substitutes", serialise_substitutes(self.substitutes))

    @classmethod
    def from_text(cls, budget: str, options: Sequence[str]) -> Self:
        """Parse `budget` and `options` of `word-swap:2:table=a.tsv`. A path may hold colons."""
        words: Any = int(size) if (size := float(budget)).is_integer() else size
        if not options:
            return cls(words)
        key, file = ":".join(options).split("=", 1)
        require_choice("The option of word-swap", key.strip(), ("table",))
        return cls(words, Path(file.strip()))

    def around(self, batch: Batch) -> WordRegion:
        swaps = SwapIndex(_require_texts(batch.inputs), self._load_substitutes(), batch.device)
        count = torch.tensor([*map(sum, swaps.substitute_counts)], dtype=torch.long)
        count = count.to(batch.device)
        budget = min(int(self.words), max(map(len, swaps.substitute_counts), default=0))
        text = torch.arange(len(batch), device=batch.device)
        return WordRegion(batch, swaps, text, count.cumsum(0) - count, count, budget)

    def describe(self) -> str:
        source = "a synonym from WordNet"
        if isinstance(self.substitutes, tuple):
            source = f"a substitute from a table of {len(self.substitutes):,} words"
        words = "1 word" if self.words == 1 else f"{self.words} words"
        return f"The attacker may replace up to {words} of each text with {source}."

    def scaled(self, factor: float) -> Self:
        return self._replace_unchecked(words=round_budget_down(self.words * factor))

    def resolve_for_data(self, examples: Examples) -> Self:
        """Reject `examples` if most texts cannot be attacked, since any model would seem robust."""
        texts = examples.spread(min(CHECKED_TEXT_COUNT, len(examples))).inputs
        if (skipped := sum(self.mark_unattackable(texts))) > MAX_UNATTACKABLE_FRACTION * len(texts):
            cause, remedy = "have no word in the table", "give one for their language"
            if self.substitutes is None:
                cause, remedy = "are not English or have no synonym", "give a table of substitutes"
            raise CasemateError(
                f"{skipped / len(texts):.0%} of the texts {cause}, so any model would seem robust "
                f"to {self}; {remedy}."
            )
        return self

    def mark_unattackable(self, inputs: Inputs) -> list[bool]:
        """Return which `inputs` have no word to swap or, under WordNet, are not English."""
        source = self._load_substitutes()
        return [not source.can_attack(text) for text in _require_texts(inputs)]

    def _load_substitutes(self) -> Substitutes:
        table = self.substitutes
        return build_substitutes(table if isinstance(table, tuple) else find_wordnet())

    def __str__(self) -> str:
        return f"word-swap:{self.words}"


def _require_texts(inputs: Inputs) -> list[str]:
    if isinstance(inputs, Tensor):
        raise CasemateError("word-swap needs text inputs, got a tensor; give strings.")
    return inputs
