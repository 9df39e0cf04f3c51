"""Threats under odd budgets and types, and as garbled text and damaged files."""

import json
import math
import os
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import build_linear_task

import casemate as cm
from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.registry import list_entries
from casemate.runtime.randomness import Randomness
from casemate.threats import L0, L1, L2, Flow, Linf, Patch, Snr, WordSwap, as_threat
from casemate.threats.text.substitutes import MAX_FILE_BYTES

SHAPES = st.sampled_from([(1,), (7,), (2, 9), (3, 4, 5), (2, 2, 3, 3)])
TYPES = st.sampled_from([torch.float32, torch.float64])
NAMES = [entry.id for entry in list_entries("threat")]
PIECES = [
    *":,|/@=+x%.-~ \0\n",
    *("..", "1", "0", "255", "1e400", "nan", "inf", "9" * 400, "any", "fixed", "most", "factor"),
    *("table", "benign", "~nobody", "é", "٣", "__import__('os')", *NAMES),
]


def sample_inputs(seed, shape, dtype, low=0.0):
    random = Randomness(seed)
    x = random.uniform(torch.empty(6, *shape, dtype=dtype), low - 0.2, 1.2).clamp(low, 1)
    return x, random


def compute_numpy_norms(change, p):
    change = change.double().numpy()
    if p == 0 and change.ndim == 4:
        change = np.abs(change).sum(1)
    return np.linalg.norm(change.reshape(len(change), -1), p, axis=1)


@pytest.mark.parametrize(("threat_class", "p"), [(Linf, math.inf), (L2, 2), (L1, 1), (L0, 0)])
@given(seed=st.integers(0, 999), shape=SHAPES, dtype=TYPES)
def test_ball_contains_agrees_with_numpy(threat_class, p, seed, shape, dtype):
    x, random = sample_inputs(seed, shape, dtype)
    change = random.uniform(x, -0.3, 0.3) * (random.uniform(x) < 0.5)
    point = torch.cat([(x + change)[:2], (x + change)[2:].clamp(0, 1)])
    sizes = compute_numpy_norms(point - x, p)
    eps = int(np.median(sizes)) if p == 0 else float(np.median(sizes))
    is_valid = ((point >= 0) & (point <= 1)).flatten(1).all(1).numpy()
    actual = threat_class(eps).around(Batch.of(x, torch.zeros(6))).contains(point).numpy()
    is_clear = (p == 0) | (np.abs(sizes - eps) > 1e-4)
    assert (actual == (is_valid & (sizes <= eps)))[is_clear].all()


@given(seed=st.integers(0, 999), db=st.floats(0.1, 300), dtype=TYPES)
def test_snr_bounds_the_noise_relative_to_the_unpadded_clip(seed, db, dtype):
    x, random = sample_inputs(seed, (40,), dtype, low=-1.0)
    x[0], lengths = 0, 1 + random.integers(40, (6,))
    region, gradient = Snr(db).around(Batch.of(x, torch.zeros(6), lengths)), random.normal(x)
    for point in (
        region.sample(random),
        region.extreme(gradient),
        region.project(x + 9 * gradient),
    ):
        assert region.contains(point).all()
        torch.testing.assert_close(region.project(point), point)
        for clean, noisy, length in zip(x.double(), point.double(), lengths, strict=True):
            assert torch.equal(noisy[length:], clean[length:])
            assert (noisy - clean).norm() <= clean[:length].norm() * 10 ** (-db / 20) + 1e-5


@pytest.mark.parametrize("eps", ["1e6", "1e30", "1e300"])
@pytest.mark.parametrize("name", ["l2", "l1", "l0", "patch", "perceptual"])
def test_attack_with_a_huge_budget_breaks_every_example(name, eps):
    model, x, y = build_linear_task(count=6)
    threat = as_threat(f"{name}:{eps}")
    if name == "perceptual":
        threat = cm.Perceptual(threat.eps, network=torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3)))
    actual = cm.attack(model, x, y, threat, steps=3)
    assert 0 <= actual.min() <= actual.max() <= 1
    assert (model(actual).argmax(1) != y).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("threat", "p"), [(Linf(1e-3), math.inf), (L2(0.01), 2), (L1(0.1), 1)])
def test_fgsm_spends_exactly_the_budget_for_any_input_dtype(threat, p, dtype):
    model, x, y = build_linear_task(count=6)
    actual = cm.attack(model, x.to(dtype), y, threat, attack="fgsm")
    assert compute_numpy_norms(actual.double() - x.to(dtype), p) == pytest.approx(
        threat.eps, rel=1e-3
    )


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("threat", [Linf(0.1), L2(1, bounds=(-math.inf, math.inf)), Flow(0.1)])
def test_attack_rejects_non_finite_inputs(threat, value):
    model, x, y = build_linear_task(count=20)
    x[17, 0, 0, 0] = value
    with pytest.raises(CasemateError):
        cm.attack(model, x, y, threat)


@pytest.mark.parametrize("mask", ["all", {"a": 1}, [[True], [True, False]], [None]])
def test_threat_rejects_a_mask_that_is_not_an_array(mask):
    with pytest.raises(CasemateError, match="mask"):
        Patch(1, mask=mask).around(Batch.of(torch.zeros(2, 1, 2, 2), torch.zeros(2)))


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=80)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=7), start=st.sampled_from(["", "1:", "@"]))
def test_as_threat_round_trips_or_raises_a_one_line_error(name, start, pieces):
    try:
        threat = as_threat(f"{name}:{start}{''.join(pieces)}")
    except CasemateError as error:
        message = str(error)
    else:
        message = str(threat)
        assert threat.describe()
        assert str(as_threat(message)) == message
    assert message
    assert "\n" not in message


BILLION_LAUGHS = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)
)
DAMAGED = {
    "binary": b"\xff\xfe\x00\xd8\x00",
    "deep": b"[" * 10**4,
    "cut": b'{"eps": ["fine", ',
    "date": b"eps: 2020-13-45",
    "laughs": f"eps: {{{BILLION_LAUGHS.replace(chr(10), ', ')}}}".encode(),
    "digits": b'{"eps": ' + b"9" * 5000 + b"}",
    "empty": b"",
}


@pytest.mark.parametrize("content", DAMAGED)
@pytest.mark.parametrize("form", ["l2:@{}", "word-swap:1:table={}"])
def test_as_threat_rejects_a_damaged_file(tmp_path, form, content):
    (path := tmp_path / "given.json").write_bytes(DAMAGED[content])
    with pytest.raises(CasemateError) as raised:
        as_threat(form.format(path))
    assert "\n" not in str(raised.value)


def test_as_threat_runs_no_code_from_a_file(tmp_path):
    path, marker = tmp_path / "threat.yaml", tmp_path / "mark"
    path.write_text(f"eps: !!python/object/apply:os.mkdir [{json.dumps(str(marker))}]")
    with suppress(CasemateError):
        as_threat(f"l2:@{path}")
    assert not marker.exists()


def test_word_swap_rejects_an_oversized_table(tmp_path):
    (path := tmp_path / "swaps.tsv").write_text("good\tfine\n")
    assert WordSwap(1, path).substitutes == ("good\tfine",)
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(CasemateError, match="larger than"):
        WordSwap(1, path)
