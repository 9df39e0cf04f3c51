"""Word substitution attacks. The candidates of all examples are evaluated together."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.base import Attack, Best, Knowledge
from casemate.attacks.black_box.greedy import evaluate_candidates
from casemate.attacks.problem import Problem
from casemate.errors import CasemateError
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeInt, PositiveInt
from casemate.runtime.rows import find_group_argmax, find_true_indices
from casemate.threats.text.word_swap import WordRegion

PAPER = "Ren et al. 2019"
# Substitutes are tried for the most salient words first, since one of them often succeeds.
SALIENCY_RANK_BOUNDARIES = (0, 1, 2, 4, 7, torch.inf)
# Examples are searched in blocks whose candidates of one step hold about this many numbers.
MAX_BLOCK_ELEMENTS = 2**21


class _SwapSearchState:
    """Evaluates candidate texts, and keeps the best one of each example.

    Attributes:
        clean_loss: The loss on each unchanged text.
        is_active: Whether each example is still to be attacked.
    """

    def __init__(self, problem: Problem, *, exact: bool = True, stop_early: bool = True) -> None:
        self.problem, self.exact, self.stop_early = problem, exact, stop_early
        self.region = problem.region_as(WordRegion)
        self.best = Best(problem.goal, self.region.origin)
        self.is_active = (self.region.swap_count > 0) & (self.region.budget > 0)
        indices = torch.arange(len(problem), device=self.is_active.device)
        self.clean_loss = self.compute_losses(indices, self.region.origin)

    def compute_losses(
        self, examples: Tensor, points: Tensor, *, is_allowed: bool = True
    ) -> Tensor:
        if not len(examples):
            return torch.zeros(0, device=examples.device)
        loss, outputs = evaluate_candidates(self.problem, examples, points, exact=self.exact)
        if is_allowed:
            margin = self.problem.goal.select(examples).margin(outputs)
            top = find_group_argmax(examples, margin.nan_to_num(torch.inf))
            self._update_best(examples[top], points[top], outputs[top])
        return loss.float().nan_to_num(torch.inf)

    def _update_best(self, indices: Tensor, points: Tensor, outputs: Tensor) -> None:
        goal = self.problem.goal.select(indices)
        if self.stop_early:
            successes = find_true_indices(goal.reached(outputs))
            if len(successes) and not self.exact and self.problem.model.fast_path.bf16:
                verified = evaluate_candidates(self.problem, indices[successes], points[successes])
                outputs[successes] = verified.outputs
            self.is_active[indices] &= ~goal.reached(outputs)
        self.best.offer(points, outputs, indices)


@register(
    "attack", "pwws", paper=PAPER, modalities=("text",), cost="about one pass for each substitute"
)
@dataclass(frozen=True, kw_only=True)
class Pwws(Attack):
    """Rank words by their saliency and their best substitute, and swap them in that order.

    Args:
        reconsider: After a failure, revisit the words in the same order, and select each
            substitute again in the current text.
        tried: Number of randomly sampled substitutes to try for each word; by default all.
        unknown: The token that replaces a word while its saliency is measured.
        stop_early: Stop at the first success on an example, instead of spending the full budget.
    """

    knowledge: ClassVar[Knowledge] = "scores"
    is_exact = False

    reconsider: bool = True
    tried: PositiveInt | None = None
    unknown: str = "[UNK]"
    stop_early: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.unknown, str):
            raise CasemateError(f"unknown must be a token such as '<unk>', got {self.unknown!r}.")

    def run(self, problem: Problem) -> Tensor:
        region = replace(problem.region_as(WordRegion), unknown=self.unknown)
        problem = problem.replace_loss("ce").replace_region(region)
        state = _SwapSearchState(problem, exact=False, stop_early=self.stop_early)
        examples, swaps, word = self._list_candidates(state)
        if not len(examples):
            return state.best.point
        origin, first = region.origin, find_group_argmax(word, torch.zeros_like(word))
        masked = region.add_swap(origin[examples[first]], -swaps[first])
        saliency = state.compute_losses(examples[first], masked, is_allowed=False)

        loss = torch.full_like(swaps, -torch.inf, dtype=torch.float32)
        salience_rank = _rank_within_groups(examples[first], saliency)[word]
        for low, high in pairwise(SALIENCY_RANK_BOUNDARIES if self.stop_early else (0, torch.inf)):
            is_in_range = (salience_rank >= low) & (salience_rank < high)
            batch = find_true_indices(is_in_range & state.is_active[examples])
            points = region.add_swap(origin[examples[batch]], swaps[batch])
            loss[batch] = state.compute_losses(examples[batch], points)

        top = find_group_argmax(word, loss)
        rank = _rank_words(examples[top], state.clean_loss[examples[top]], saliency, loss[top])
        _swap_in_order(state, examples[top], swaps[top], loss[top], rank, requires_gain=False)
        if self.reconsider:
            _swap_in_order(state, examples, swaps, loss, rank[word], requires_gain=True)
        return state.best.point

    def _list_candidates(self, state: _SwapSearchState) -> tuple[Tensor, Tensor, Tensor]:
        """Return the example index, swap number and global word index of each candidate swap."""
        examples, swaps = state.region.list_single_swaps()
        is_active = state.is_active[examples]
        examples, swaps = examples[is_active], swaps[is_active]
        words = state.region.select(examples).get_word_ids(swaps[:, None])[:, 0]
        word = _mark_run_starts(torch.stack([examples, words], 1)).cumsum(0) - 1
        if self.tried is None:
            return examples, swaps, word
        is_kept = _rank_within_groups(word, state.problem.random.uniform(word.float())) < self.tried
        return examples[is_kept], swaps[is_kept], word[is_kept]


def _rank_words(examples: Tensor, clean: Tensor, masked: Tensor, swapped: Tensor) -> Tensor:
    """Rank the words of each text by softmax(saliency) × drop in probability.

    The losses are log-odds, so their sigmoid is 1 − p. The softmax's divisor is the same for all
    words of a text, and is left out.
    """
    weight = (masked.sigmoid() - clean.sigmoid()).exp()
    score = weight * (swapped.sigmoid() - clean.sigmoid())
    # A very confident model makes every score zero, and then the log-odds decide.
    order = swapped.argsort(descending=True, stable=True)
    return _rank_within_groups(examples[order], score[order])[order.argsort()]


def _swap_in_order(
    state: _SwapSearchState,
    examples: Tensor,
    swaps: Tensor,
    single_swap_loss: Tensor,
    rank: Tensor,
    *,
    requires_gain: bool,
) -> None:
    """Apply the best swap of each `rank` in turn. `single_swap_loss` is on the clean text."""
    region, point, loss = state.region, state.region.origin, state.clean_loss.clone()
    for turn in range(int(rank.max()) + 1):
        has_budget = state.is_active & ((point != 0).sum(1) < region.budget)
        batch = find_true_indices((rank == turn) & has_budget[examples])
        if not len(batch):
            break
        points = region.add_swap(point[examples[batch]], swaps[batch])
        losses = state.compute_losses(examples[batch], points) if turn else single_swap_loss[batch]
        top = find_group_argmax(examples[batch], losses)
        if requires_gain:
            top = top[losses[top] > loss[examples[batch[top]]]]
        point[examples[batch[top]]], loss[examples[batch[top]]] = points[top], losses[top]


@register("attack", "word-search", modalities=("text",), cost="beam × every substitute, each word")
@dataclass(frozen=True, kw_only=True)
class WordSearch(Attack):
    """Beam search over word swaps, which tries every allowed text where there are few.

    Args:
        beam: Beam width for each example; 1 is a greedy search.
        exhaustive: Enumerate all allowed texts of an example that has at most this many.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    beam: PositiveInt = 8
    exhaustive: NonNegativeInt = 2000

    def run(self, problem: Problem) -> Tensor:
        state = _SwapSearchState(problem.replace_loss("margin"))
        region = state.region
        sizes = region.count_allowed_texts()
        widths = [size if size <= self.exhaustive else self.beam for size in sizes]
        width = torch.tensor(widths, device=state.is_active.device)
        cost = width * region.swap_count * region.budget
        for examples in _split_by_cost(find_true_indices(state.is_active), cost):
            points = region.origin[examples]
            for _ in range(region.budget):
                parents, points = region.select(examples).moves(points)
                examples, points = _deduplicate_points(examples[parents], points)
                rank = _rank_within_groups(examples, state.compute_losses(examples, points))
                is_kept = (rank < width[examples]) & state.is_active[examples]
                examples, points = examples[is_kept], points[is_kept]
                if not len(examples):
                    break
        return state.best.point


def _split_by_cost(indices: Tensor, cost: Tensor) -> Iterator[Tensor]:
    block = cost[indices].cumsum(0) // MAX_BLOCK_ELEMENTS
    return (indices[block == number] for number in block.unique())


def _deduplicate_points(examples: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    # Several times faster than unique(dim=0) on a CPU.
    rows = torch.cat([examples[:, None], points], 1)
    for column in reversed(range(rows.shape[1])):
        rows = rows[rows[:, column].argsort(stable=True)]
    rows = rows[_mark_run_starts(rows)]
    return rows[:, 0], rows[:, 1:]


def _mark_run_starts(rows: Tensor) -> Tensor:
    """Return whether each of `rows` differs from the previous one."""
    differs = (rows != rows.roll(1, 0)).any(1)
    differs[:1] = True
    return differs


def _rank_within_groups(groups: Tensor, scores: Tensor) -> Tensor:
    """Rank `scores` within `groups`, from 0 for the highest. Ties keep their order."""
    order = scores.argsort(descending=True, stable=True)
    grouped, positions = groups[order].sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(grouped, grouped)
    return torch.empty_like(ranks).index_copy(0, order[positions], ranks)
