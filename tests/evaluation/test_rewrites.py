"""A rewrite that preserves a model's decisions must preserve its audited robust accuracy."""

import pytest
import torch
from support.models import build_image_task

import casemate as cm
from benchmarks.rewrites import REWRITES, apply_rewrites, rewrite_model

THREAT = cm.Linf(8 / 255)
# A smaller difference between the two largest logits is a near-tie.
TIE_TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def inputs():
    """The clean images, and random perturbations of them at three radii."""
    _, x, _ = build_image_task()
    generator = torch.Generator().manual_seed(0)
    perturbed = [
        (x + radius * torch.randn(x.shape, generator=generator).sign()).clamp(0, 1)
        for radius in (THREAT.eps, 0.1, 0.5)
    ]
    return torch.cat([x, *perturbed])


@pytest.fixture(scope="module")
def bare_report():
    model, x, y = build_image_task()
    return cm.audit(model, (x, y), THREAT)


@torch.no_grad()
def assert_same_decisions(model, rewritten, names, inputs):
    argument = inputs.clone()
    expected, actual = model(inputs), rewritten(argument)
    largest, second_largest = expected.topk(2, dim=1).values.unbind(1)
    separated = largest - second_largest > TIE_TOLERANCE
    assert separated.float().mean() > 0.99
    assert actual.shape == expected.shape, names
    assert torch.equal(actual.argmax(1)[separated], expected.argmax(1)[separated]), names
    maximum_count = (actual == actual.amax(1, keepdim=True)).sum(1)
    assert (maximum_count[separated] == 1).all(), f"{names} created a tie or NaN"
    assert torch.equal(argument, inputs), f"{names} modified the input"
    assert torch.equal(rewritten(argument), actual), f"{names} is not deterministic"


@pytest.mark.parametrize(
    ("name", "position"),
    [(name, position) for name, rewrite in REWRITES.items() for position in rewrite.positions],
)
def test_single_rewrite_preserves_decisions(name, position, inputs):
    model, _, _ = build_image_task()
    # Seeds 0 and 1 select different nn.ReLU modules.
    for seed in range(2):
        rewritten, names = apply_rewrites(model, [(REWRITES[name], position)], seed)
        assert_same_decisions(model, rewritten, names, inputs)


@pytest.mark.parametrize("seed", range(50))
def test_composition_preserves_decisions(seed, inputs):
    model, _, _ = build_image_task()
    rewritten, names = rewrite_model(model, seed)
    assert 1 <= len(names) <= 4
    assert_same_decisions(model, rewritten, names, inputs)
    assert rewrite_model(model, seed)[1] == names
    assert repr(model) == repr(build_image_task()[0]), f"{names} modified the bare model"


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 12))]
)
def test_audit_of_rewrite_breaks_every_example_that_bare_audit_breaks(seed, bare_report):
    model, x, y = build_image_task()
    rewritten, names = rewrite_model(model, seed)
    report = cm.audit(rewritten, (x, y), THREAT)
    missed_indices = (report.robust & ~bare_report.robust).nonzero().flatten().tolist()
    assert missed_indices == [], names
    assert report.reliable, (names, [finding.id for finding in report.findings])
