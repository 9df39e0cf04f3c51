"""Threats in text form: parsing, unions, scaling and validation."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.threats import L0, L1, L2, Flow, Linf, Patch, as_threat

decimals = st.integers(0, 9999).map(lambda n: n / 10_000)
threats = st.one_of(
    st.builds(Linf, decimals | st.integers(1, 254).map(lambda n: n / 255)),
    st.builds(L2, decimals),
    st.builds(L1, st.integers(0, 100)),
    st.builds(L0, st.integers(0, 100)),
    st.builds(Flow, decimals),
    st.builds(Patch, st.integers(0, 50) | st.tuples(st.integers(1, 5), st.integers(6, 9))),
)


@given(st.lists(threats, min_size=1, max_size=4))
def test_as_threat_round_trips_threats_and_unions(members):
    union = as_threat(",".join(map(str, members)))
    assert union.members == tuple(members)
    assert as_threat(str(union)) == union
    assert all(member.describe() in union.describe() for member in members)


@pytest.mark.parametrize(("eps", "percentage"), [(8 / 255, "3.1%"), (0.3, "30%"), (1e-5, "0.001%")])
def test_linf_describe_states_its_fraction_of_the_range(eps, percentage):
    assert f"({percentage} of its range)" in Linf(eps).describe()


@pytest.mark.parametrize(
    ("text", "threat"),
    [
        (" Linf : 8 / 255 ", Linf(8 / 255)),
        ("l2:5e-1", L2(0.5)),
        ("l0:10.0", L0(10)),
        ("flow:0.05", Flow(0.05)),
        ("patch:5", Patch(5)),
        ("patch:3 × 7", Patch((3, 7))),
        ("l1:12|l0:3", L1(12) | L0(3)),
    ],
)
def test_as_threat_accepts_spelling_variants(text, threat):
    assert as_threat(text) == threat


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("linf:8", "8/255"),
        ("linf", "a name and a budget"),
        ("", "a name and a budget"),
        ("l2:1/0", "a name and a budget"),
        ("l2:1,", "a name and a budget"),
        ("lnf:0.1", "did you mean 'linf'"),
        ("l2:1e999999999", "finite"),
        ("l2:3x3", "finite number"),
        ("l0:0.1", "an integer"),
        ("flow:2", "pixels / width"),
        ("patch:2.5", "an integer"),
        ("patch:1x2x3", "an integer"),
        (0.1, "cm.Linf"),
    ],
)
def test_as_threat_rejects_invalid_text_with_a_remedy(text, hint):
    with pytest.raises(CasemateError, match=hint):
        as_threat(text)


@pytest.mark.parametrize("threat_class", [Linf, L2, L1, L0, Flow, Patch])
def test_threat_rejects_invalid_budgets_bounds_and_masks(threat_class):
    for budget in (-1, math.nan, math.inf, "1", None):
        with pytest.raises(CasemateError):
            threat_class(budget)
    for bounds in ((1, 0), (0, 0), (0, math.nan), (0,), 1, ("a", "b"), ([0, 0], [1, 1, 1])):
        with pytest.raises(CasemateError, match="bounds"):
            threat_class(0, bounds=bounds)
    batch = Batch.of(torch.zeros(2, 1, 4, 4), torch.zeros(2))
    for options in ({"mask": [True] * 3}, {"bounds": ([0] * 3, [1] * 3)}):
        with pytest.raises(CasemateError, match="each feature"):
            threat_class(0, **options).scaled(1).around(batch)


@pytest.mark.parametrize("threat_class", [L0, Patch])
def test_l0_and_patch_require_finite_bounds(threat_class):
    with pytest.raises(CasemateError, match="finite"):
        threat_class(2, bounds=(0, math.inf))


@pytest.mark.parametrize("threat", [Flow(0.05), Patch(2)])
def test_image_threat_rejects_other_inputs(threat):
    with pytest.raises(CasemateError, match="needs images"):
        threat.around(Batch.of(torch.zeros(2, 16), torch.zeros(2)))


def test_union_scaled_scales_every_member_and_rounds_counts_down():
    union = as_threat("linf:0.25,l0:5,flow:0.5,patch:3x6")
    assert str(union.scaled(0.5)) == "linf:0.125,l0:2,flow:0.25,patch:1x3"
    assert str(union.scaled(8)) == "linf:2,l0:40,flow:4,patch:24x48"
    assert L0(100, bounds=(-1, 1)).scaled(0.29) == L0(29, bounds=(-1, 1))


def test_union_is_flat_and_has_no_region():
    union = (Linf(0.1) | L2(1)) | (L0(1) | Patch(2))
    assert union.members == (Linf(0.1), L2(1), L0(1), Patch(2))
    with pytest.raises(CasemateError, match="choose a member"):
        union.around(Batch.of(torch.zeros(1, 1, 2, 2), torch.zeros(1)))
