import pytest
import torch

from casemate.data.examples import InMemory
from casemate.data.standardisation import Standardisation, convert_to_input_units
from casemate.errors import CasemateError

BYTES = (torch.arange(384) % 256).byte().reshape(8, 3, 4, 4)
X, Y = BYTES / 255, torch.zeros(8, dtype=torch.int64)
IMAGENET = Standardisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def convert_inputs(x, bounds=(0.0, 1.0), standardisation=None):
    examples, was_standardised = convert_to_input_units(
        InMemory(x, Y[: len(x)]), bounds, standardisation
    )
    cached = examples.subset(torch.arange(len(x))).cache_on_device(torch.device("cpu"))
    return cached.load_inputs(torch.arange(len(x))), was_standardised


@pytest.mark.parametrize("x", [BYTES, X])
@pytest.mark.parametrize("standardisation", [None, IMAGENET])
def test_convert_to_input_units_leaves_unit_range_pixels_unchanged(x, standardisation):
    result, was_standardised = convert_inputs(x, standardisation=standardisation)
    assert torch.equal(result, X) and not was_standardised


def test_convert_to_input_units_scales_bytes_to_the_bounds():
    assert torch.equal(
        convert_inputs(BYTES, (torch.tensor(0.0), torch.tensor(255.0)))[0], BYTES.float()
    )
    torch.testing.assert_close(convert_inputs(BYTES, (-1.0, 1.0))[0], 2 * X - 1)
    with pytest.raises(CasemateError, match="as floats"):
        convert_inputs(BYTES, (0.0, torch.tensor([1.0, 2, 3, 4])))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float16, 1e-3)])
def test_convert_to_input_units_inverts_standardisation(dtype, error):
    result, was_standardised = convert_inputs(IMAGENET.apply(X).to(dtype), standardisation=IMAGENET)
    assert was_standardised and (result - X).abs().max() < error
    assert result.min() >= 0 and result.max() <= 1


def test_convert_to_input_units_clips_rounding_error():
    assert convert_inputs(X - 1e-8)[0].min() == 0


@pytest.mark.parametrize(
    ("x", "standardisation", "message"),
    [
        (BYTES.float(), None, "from 0 to 255.*divide them by 255"),
        (IMAGENET.apply(X), None, r"from -2\.1.*mean and std"),
        (X - 0.001, None, r"from -0\.001"),
        (BYTES.float(), IMAGENET, "correct mean and std"),
        (X[:, :2] * 3, IMAGENET, "mean has 3 values|std has 3 values"),
        (X.index_fill(0, torch.tensor(5), torch.nan), None, "example 5"),
        (X.index_fill(0, torch.tensor(6), -torch.inf), IMAGENET, "example 6"),
        (X[:0], None, "no examples"),
    ],
)
def test_convert_to_input_units_rejects_invalid_inputs(x, standardisation, message):
    with pytest.raises(CasemateError, match=message):
        convert_inputs(x, standardisation=standardisation)


def test_convert_to_input_units_supports_per_feature_bounds():
    bounds = torch.tensor([0.0, -torch.inf, 5]), torch.tensor([1.0, torch.inf, 5])
    table = torch.tensor([[0.5, -1e9, 5], [1.0, 7, 5]])
    assert torch.equal(convert_inputs(table, bounds)[0], table)
    with pytest.raises(CasemateError, match="example 1"):
        convert_inputs(table + torch.tensor([0.25, 0, 0]), bounds)
    with pytest.raises(CasemateError, match="broadcast"):
        convert_inputs(table[:, :2], bounds)


@pytest.mark.parametrize(("mean", "std"), [(0.5, None), (0.5, 0), ("a", 1), (float("nan"), 1)])
def test_standardisation_rejects_invalid_mean_and_std(mean, std):
    assert Standardisation.from_optional(None, None) is None
    with pytest.raises(CasemateError):
        Standardisation.from_optional(mean, std)


def test_standardisation_is_differentiable_after_a_call_in_inference_mode():
    standardisation = Standardisation([0, 0, 0], torch.tensor([0.5, 0.25, 2]))
    with torch.inference_mode():
        standardisation.apply(X)
    x = X.clone().requires_grad_()
    standardisation.apply(x).sum().backward()
    assert x.grad[0, :, 0, 0].tolist() == [2, 4, 0.5]
