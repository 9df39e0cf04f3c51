"""Checks that an exported file reproduces the outputs of the original model."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.examples import compute_spaced_indices
from casemate.errors import CasemateError
from casemate.exporting.formats import FileRunner
from casemate.exporting.inference import InferenceModule, NamedOutputs, join_outputs, to_arguments
from casemate.models.stages import list_stages
from casemate.runtime.randomness import Randomness

CHUNK_SIZE = 32
# Scores this close, relative to the largest, are a tie that rounding may break either way.
TIE_TOLERANCE = 1e-5
# Suspicion is scaled by the spread of clean scores, and is often the log of a small number.
SUSPICION_TOLERANCE_FACTOR = 10
SAMPLE_COUNT, SAMPLED_EXAMPLE_COUNT = 32, 16
PERMUTATION_COUNT = 1000
# A statistic is significant beyond this multiple of the most extreme permutation's deviation.
SIGNIFICANCE_FACTOR = 1.5


@dataclass(frozen=True)
class ExportCheck:
    """The result of verifying one exported file.

    Attributes:
        examples: The number of real inputs.
        draws: Passes per input. Above 1, distributions were compared and the next two are None.
        same_labels: The number of inputs that got the original's label. Any others were ties.
        largest_difference: The largest score difference, relative to the largest score.
    """

    examples: int
    draws: int = 1
    same_labels: int | None = None
    largest_difference: float | None = None


def is_stochastic(module: InferenceModule, batch: Batch) -> bool:
    """Return whether `module` is random on `batch`. Only torch's global RNG can be exported."""
    batch = batch.select(slice(SAMPLED_EXAMPLE_COUNT))
    first = module.run_seeded(batch, 0)
    if not torch.equal(first, module.run_seeded(batch, 0)):
        raise CasemateError(
            "it changes from call to call by other means than torch's global generator, and a "
            "file would repeat one draw"
        )
    with torch.random.fork_rng([]):
        before = torch.get_rng_state()
        module(*to_arguments(batch))
        uses_rng = not torch.equal(before, torch.get_rng_state())
    return uses_rng or any(stage.stochastic for stage in list_stages(module))


def build_verifier(
    module: InferenceModule, batch: Batch, takes_lengths: bool, is_random: bool, tolerance: float
) -> Callable[[FileRunner], ExportCheck]:
    """Return a function that raises an error if a file differs from `module` on `batch`."""
    if is_random:
        count = min(len(batch), SAMPLED_EXAMPLE_COUNT)
        batch = batch.select(compute_spaced_indices(len(batch), count))
    pass_count = SAMPLE_COUNT if is_random else 1
    expected = [_run_in_chunks(module.compute_reference, batch) for _ in range(pass_count)]

    def verify_file(run: FileRunner) -> ExportCheck:
        def run_chunk(chunk: Batch) -> NamedOutputs:
            return run(*to_arguments(chunk)[: 1 + takes_lengths])

        actual = [_run_in_chunks(run_chunk, batch) for _ in expected]
        if (shapes := _get_shapes(actual[0])) != _get_shapes(expected[0]):
            raise CasemateError(f"the file gives {shapes}, not {_get_shapes(expected[0])}")
        if not is_random:
            return _compare_outputs(expected[0], actual[0], tolerance)
        _require_same_distribution(expected, actual, tolerance)
        return ExportCheck(len(batch), SAMPLE_COUNT)

    return verify_file


def _run_in_chunks(run: Callable[[Batch], NamedOutputs], batch: Batch) -> NamedOutputs:
    """Apply `run` to `batch` in chunks. The first has size 1, on which graphs often fail."""
    edges = [0, *range(1, len(batch), CHUNK_SIZE), len(batch)]
    chunks = [run(batch.select(slice(*ends))) for ends in pairwise(edges)]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _get_shapes(outputs: NamedOutputs) -> dict[str, tuple[int, ...]]:
    return {name: tuple(values.shape) for name, values in outputs.items()}


def _compare_outputs(expected: NamedOutputs, actual: NamedOutputs, tolerance: float) -> ExportCheck:
    scores, scale = expected["scores"], _compute_scale(expected["scores"])
    labels = actual["scores"].argmax(1)
    shortfall = scores.amax(1) - scores.gather(1, labels[:, None])[:, 0]
    if count := int((shortfall > TIE_TOLERANCE * scale).sum()):
        raise CasemateError(f"the file gives another label for {count} of {len(scores)} inputs")
    gaps = (actual["scores"] - scores).abs().where(actual["scores"] != scores, 0)
    if not (difference := float(gaps.max()) / scale) <= tolerance:
        message = f"the file's scores differ by {difference:.2g} of the largest"
        raise CasemateError(f"{message}, and tolerance is {tolerance:g}")
    if "rejected" in expected:
        is_different = expected["rejected"] != actual["rejected"]
        if "suspicion" in expected:
            outputs = expected, actual
            # Far from the threshold, only the sign matters.
            reference, other = (o["suspicion"].nan_to_num(1).clamp(-1, 1) for o in outputs)
            slack = SUSPICION_TOLERANCE_FACTOR * tolerance
            is_different &= reference.amax(1).abs() > slack
            is_different |= (reference - other).abs().amax(1) > slack
        if count := int(is_different.sum()):
            raise CasemateError(f"the file screens {count} of {len(scores)} inputs differently")
    return ExportCheck(len(scores), 1, int((labels == scores.argmax(1)).sum()), difference)


def _require_same_distribution(
    expected: list[NamedOutputs], actual: list[NamedOutputs], tolerance: float
) -> None:
    """Run a permutation test on the mean and the spread of every output's ranks."""
    random = Randomness(0)
    values = torch.stack([join_outputs(draw) for draw in (*expected, *actual)])
    scale = _compute_scale(expected[0]["scores"])
    scales = {"scores": scale, "rejected": 1, "suspicion": SUSPICION_TOLERANCE_FACTOR}
    jitters = {k: torch.full(v.shape, tolerance * scales[k]) for k, v in expected[0].items()}
    jitter = join_outputs(jitters)
    # Without jitter, rounding differences alone would separate the ranks.
    values = (values + jitter * random.normal(values)).flatten(1)
    ranks = values.argsort(0).argsort(0) - (len(values) - 1) / 2
    spread = ranks.abs() - ranks.abs().mean()
    is_original = torch.arange(len(values)) < len(expected)
    shuffled = [is_original[random.permutation(len(is_original))] for _ in range(PERMUTATION_COUNT)]
    groups = torch.stack([is_original, *shuffled]).to(ranks.dtype)
    shifts, widenings = groups @ ranks, groups @ spread
    for statistic in (shifts.square().mean(1), widenings.square().mean(1), widenings.mean(1).abs()):
        observed, permuted = statistic[0], statistic[1:]
        if observed - permuted.mean() > SIGNIFICANCE_FACTOR * (permuted.max() - permuted.mean()):
            if all(torch.equal(join_outputs(draw), join_outputs(actual[0])) for draw in actual):
                raise CasemateError("the file repeats one draw of what should be random")
            raise CasemateError("the file's random outputs are not distributed as the original's")


def _compute_scale(scores: Tensor) -> float:
    return float(scores.nan_to_num(0, 0, 0).abs().max()) or 1.0
