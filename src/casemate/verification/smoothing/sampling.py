"""Counting the deployed model's votes under noise, a few examples at a time."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from casemate.attacks.goals import gather_class_logits
from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.defenses.purifiers.smoothing import compute_one_hot_votes
from casemate.models.classifier import Classifier
from casemate.runtime.progress import show_progress
from casemate.runtime.randomness import Randomness
from casemate.verification.smoothing.procedure import SequentialTest
from casemate.verification.smoothing.vote_checkpoint import VoteCheckpoint


@dataclass(frozen=True)
class VoteResults:
    """Tensors on the CPU, with a row for each example.

    Attributes:
        selected: The class that won the selection draws; −1 if none got a vote.
        draws, hits: How many further draws were made, and how many went to that class.
        chance: A lower bound on the probability that a draw goes to it.
        radius: No smaller change moves the smoothed classifier off it; 0 to abstain.
        right_without_noise: Whether the model itself is right on the clean input.
    """

    selected: Tensor
    draws: Tensor
    hits: Tensor
    chance: Tensor
    radius: Tensor
    right_without_noise: Tensor


def sample_votes(
    model: Classifier, examples: Examples, procedure: SequentialTest, checkpoint: VoteCheckpoint
) -> VoteResults:
    """Certify `examples` for `model` by `procedure`, resuming from `checkpoint`."""
    passes = procedure.selection + procedure.draws
    title = f"Certifying (up to {passes:,} passes each)"
    with show_progress(title, passes * len(examples)) as advance:
        sampler = _VoteSampler(model, procedure, checkpoint, advance)
        for group, indices in enumerate(examples.iterate_chunks()):
            if group < len(checkpoint.finished_groups):
                advance(passes * len(indices))
            else:
                batch = examples.take(indices).to(model.device)
                checkpoint.finish_group(vars(sampler.certify_batch(batch)))
    groups = checkpoint.finished_groups
    return VoteResults(*(torch.cat([g[f.name] for g in groups]) for f in fields(VoteResults)))


def predict_by_vote(
    model: Classifier, examples: Examples, procedure: SequentialTest, random: Randomness
) -> Tensor:
    """Return the class that wins the selection draws for each of `examples`, uncertified."""
    with show_progress("Checking class recall", procedure.selection * len(examples)) as advance:
        sampler = _VoteSampler(model, procedure, VoteCheckpoint(None, random), advance)
        batches = (examples.take(indices).to(model.device) for indices in examples.iterate_chunks())
        return torch.cat([sampler.select_classes(batch) for batch in batches])


@dataclass(frozen=True)
class _VoteSampler:
    """Counts votes. The noise has its own generator, so a model that seeds torch cannot bias it."""

    model: Classifier
    procedure: SequentialTest
    checkpoint: VoteCheckpoint
    advance: Callable[[float], None]

    def select_classes(self, batch: Batch) -> Tensor:
        vote_count, selected = self._count_votes(batch, self.procedure.selection).max(1)
        return selected.where(vote_count > 0, -1)

    def certify_batch(self, batch: Batch) -> VoteResults:
        procedure = self.procedure
        selected = self.select_classes(batch)
        votes = torch.zeros(len(batch), self.model.class_count, dtype=torch.long)
        draws = torch.zeros_like(selected)
        probability, radius = np.zeros(len(batch)), np.zeros(len(batch))
        # An example without any valid vote has nothing to certify.
        indices, draw_count = torch.arange(len(batch))[selected >= 0], 0
        for test in procedure.interim_tests:
            if not len(indices):
                break
            active = batch.select(indices.to(batch.device))
            votes[indices] += self._count_votes(active, test.sample_count - draw_count)
            draws[indices] = draw_count = test.sample_count
            top = gather_class_logits(votes[indices], selected[indices]).numpy()
            runner_up = votes[indices].scatter(1, selected[indices, None], 0).amax(1).numpy()
            bounds = procedure.compute_bounds(top, runner_up, test)
            probability[indices.numpy()], radius[indices.numpy()] = bounds
            is_active = torch.from_numpy(procedure.should_continue(top, runner_up, test))
            self.advance(int((~is_active).sum()) * (procedure.draws - draw_count))
            indices = indices[is_active]
        hits = gather_class_logits(votes, selected.clamp_min(0))
        clean_votes = compute_one_hot_votes(self.model.scores(batch))
        is_correct = gather_class_logits(clean_votes, batch.targets).cpu()
        lower_bounds, radii = torch.from_numpy(probability), torch.from_numpy(radius)
        return VoteResults(selected, draws, hits, lower_bounds, radii, is_correct)

    def _count_votes(self, batch: Batch, sample_count: int) -> Tensor:
        """Count votes by class in `sample_count` draws per example. A pass may mix examples."""
        model, checkpoint, total = self.model, self.checkpoint, len(batch) * sample_count
        zeros = torch.zeros(len(batch), model.class_count, dtype=torch.long, device=batch.device)
        state = checkpoint.start_round(zeros)

        def count_chunk(chunk: slice) -> list[Tensor]:
            end = state.sample_count + chunk.stop - chunk.start
            indices = torch.arange(state.sample_count, end, device=batch.device) // sample_count
            clean = batch.select(indices)
            noise = self.procedure.noise.sample_like(clean.x, checkpoint.random.generator)
            noisy = noise.add_(clean.x)
            votes = compute_one_hot_votes(model.scores(clean.with_inputs(noisy))).long()
            state.votes.index_add_(0, indices, votes)
            state.sample_count = end
            self.advance(len(indices))
            checkpoint.save_if_due()
            return []

        self.advance(state.sample_count)
        if state.sample_count < total:
            model.map_chunks(total - state.sample_count, count_chunk)
        return state.votes.cpu()
