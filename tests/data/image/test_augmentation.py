import pytest
import torch
from torch.nn import functional

from casemate.data.image.augmentation import get_augmentation
from casemate.errors import CasemateError
from casemate.runtime.randomness import Randomness

IMAGE = torch.arange(1.0, 161).reshape(2, 8, 10)
PADDED = functional.pad(IMAGE, [1] * 4)
SHIFTS = [PADDED[:, top : top + 8, left : left + 10] for top in range(3) for left in range(3)]


@pytest.mark.parametrize(
    ("name", "outcomes"),
    [
        ("crop", SHIFTS),
        ("flip", [IMAGE, IMAGE.flip(2)]),
        ("crop-flip", SHIFTS + [shift.flip(2) for shift in SHIFTS]),
    ],
)
def test_augmentation_samples_each_example_independently(name, outcomes):
    batch = IMAGE.expand(300, -1, -1, -1)
    result = get_augmentation(name)(batch, Randomness(0))
    assert torch.equal(result.unique(dim=0), torch.stack(outcomes).unique(dim=0))
    assert torch.equal(result, get_augmentation(name)(batch, Randomness(0)))


def test_augmentation_reads_no_value_from_the_device():
    batch = torch.empty(4, 3, 16, 16, device="meta")
    assert get_augmentation("crop-flip")(batch, Randomness(0)).shape == batch.shape


def test_augmentation_rejects_unknown_names_and_non_images():
    assert get_augmentation("none") is None
    with pytest.raises(CasemateError, match="crop-flip"):
        get_augmentation("spin")
    with pytest.raises(CasemateError, match="need images"):
        get_augmentation("flip")(torch.zeros(4, 9), Randomness(0))
