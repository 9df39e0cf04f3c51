import pytest
import torch
from PIL import Image

from casemate.data import spool
from casemate.data.duplicates import compute_design_effect
from casemate.data.examples import InMemory, compute_spaced_indices
from casemate.data.labels import check_labels
from casemate.data.reading import read_splits
from casemate.data.sampling import sample_stratified
from casemate.errors import CasemateError


def build_indexed_examples(class_sizes):
    """Build examples sorted by class, whose inputs are their own indices."""
    y = torch.repeat_interleave(torch.tensor(class_sizes))
    return InMemory(torch.arange(len(y))[:, None].float(), y)


def list_inputs(splits):
    return [
        part.load_inputs(torch.arange(len(part))).ravel().tolist() for part in vars(splits).values()
    ]


def test_read_splits_is_stratified_disjoint_and_seeded():
    examples = build_indexed_examples([600, 300, 100])
    splits = read_splits(examples, seed=1)
    assert splits.test.targets.bincount().tolist() == [120, 60, 20]
    assert splits.validation.targets.bincount().tolist() == [48, 24, 8]
    assert sorted(value for part in list_inputs(splits) for value in part) == list(range(1000))
    assert list_inputs(splits) == list_inputs(read_splits(examples, seed=1))
    assert list_inputs(splits) != list_inputs(read_splits(examples, seed=2))
    assert read_splits(splits) == splits


def test_read_splits_caps_validation_and_keeps_rare_classes_in_training():
    splits = read_splits(build_indexed_examples([20_000, 3, 1]))
    assert len(splits.validation) == 1000
    assert splits.train.targets.bincount()[1:].tolist() == [1, 1]


def test_read_splits_keeps_duplicates_with_different_labels_together():
    x, y = (torch.arange(300) % 100)[:, None].float(), torch.arange(300) % 3
    with pytest.warns(UserWarning, match="only 100 different inputs.* 56 duplicates"):
        train, validation, test = list_inputs(read_splits((x, y)))
    assert (len(train), len(validation), len(test)) == (3 * 72, 8, 20)
    assert len({*train, *validation, *test}) == 72 + 8 + 20


@pytest.mark.filterwarnings("ignore:.*different inputs")
def test_read_splits_preserves_label_frequencies_when_deduplicating():
    x, y = (torch.arange(20_000) // 10)[:, None].float(), (torch.arange(20_000) % 10 == 0).long()
    assert read_splits((x, y)).test.targets.float().mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.filterwarnings("error")
def test_read_splits_drops_no_example_for_a_single_duplicate():
    x = torch.arange(1000.0).clamp(min=1)[:, None]
    assert sum(map(len, list_inputs(read_splits((x, torch.arange(1000) % 2))))) == 1000


def test_compute_design_effect_matches_the_variance_inflation_of_an_accuracy():
    duplicate_keys = torch.repeat_interleave(torch.tensor([20, 5, 5] + [1] * 30))
    accuracies = (torch.rand(20_000, 33) < 0.5)[:, duplicate_keys].float().mean(1)
    assert compute_design_effect(duplicate_keys) == pytest.approx(
        float(accuracies.var()) / (0.25 / 60), rel=0.03
    )
    assert compute_design_effect(torch.arange(60)) == 1


@pytest.mark.filterwarnings("ignore:.*different inputs")
@pytest.mark.parametrize(
    "build_input", [lambda n: torch.full((9,), n), lambda n: Image.new("L", (3, 3), n)]
)
def test_read_splits_finds_duplicates_in_data_above_the_memory_limit(monkeypatch, build_input):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 100)
    splits = read_splits([(build_input(n % 30), n % 2) for n in range(90)])
    assert sum(len(part.compute_fingerprints().unique()) for part in vars(splits).values()) == 30


def test_compute_spaced_indices_stays_in_range_beyond_float32_precision():
    assert compute_spaced_indices(2**24 + 4, 2).tolist() == [0, 2**24 + 3]


def test_read_splits_warns_if_all_inputs_are_duplicates():
    with pytest.warns(UserWarning, match="Very few inputs are distinct"):
        splits = read_splits((torch.zeros(20, 2), torch.arange(20) % 2))
    assert [len(part) for part in vars(splits).values()] == [14, 2, 4]


def test_read_splits_rejects_too_few_examples():
    with pytest.raises(CasemateError, match="at least 3 of each class"):
        read_splits(build_indexed_examples([2, 2]))


def test_read_splits_preserves_sequence_targets_and_lengths():
    indices = torch.arange(30)
    examples = InMemory(
        indices[:, None].float(), torch.stack([indices, -indices], 1), lengths=indices
    )
    check_labels(examples, 5)
    batch = read_splits(examples).test.take(torch.arange(6))
    assert batch.x[:, 0].tolist() == batch.targets[:, 0].tolist() == batch.lengths.tolist()


def test_sample_stratified_is_proportional_and_unbiased():
    examples = build_indexed_examples([60, 30, 9, 1])
    samples = torch.stack([sample_stratified(examples, 10, seed) for seed in range(500)])
    assert (samples.diff() > 0).all()
    assert ((examples.targets[samples] == 0).sum(1) == 6).all()
    assert (samples.ravel().bincount() / 500 - 0.1).abs().max() < 0.05
    assert sample_stratified(examples, 500, 0).tolist() == list(range(100))
