"""What every registered attack must do."""

import dataclasses
import inspect
from pathlib import Path

import pytest
import torch
from support.models import build_linear_task, build_problem

from casemate import attacks
from casemate.attacks import Target
from casemate.attacks.problem import UnsupportedProblemError
from casemate.attacks.verification import generate_candidates, verify_candidates
from casemate.errors import CasemateError
from casemate.registry import get_entry, list_entries
from casemate.threats import L0, L1, L2, Flow, Linf, Patch, Perceptual

BUILT_IN = {e.id: e for e in list_entries("attack") if e.factory.__module__.startswith("casemate.")}
# Attacks on discrete threats are tested with those threats.
DISCRETE = {"greedy"} | {
    id for id, e in BUILT_IN.items() if e.modalities in [("text",), ("table",)]
}
IDS = sorted(set(BUILT_IN) - DISCRETE)
THREATS = (Linf(0.15), L2(0.8), L1(3.0), L0(4), Flow(0.3), Patch(3), Perceptual(0.3))
QUICK_OPTIONS = {"steps": 6, "rounds": 3, "restarts": 2, "queries": 40, "samples": 16, "starts": 8}

for_each_attack = pytest.mark.parametrize("name", IDS)


def get_options(name):
    return {field.name: field for field in dataclasses.fields(get_entry("attack", name).factory)}


def build_quick_attack(name, model):
    settings = QUICK_OPTIONS | {"surrogates": model, "population": 8, "generations": 4}
    return get_entry("attack", name).factory(
        **{k: settings[k] for k in get_options(name) if k in settings}
    )


def run_on_threats(name, model, x, y, threats=THREATS, **options):
    """Return the problem and the attack's point for each threat that it supports."""
    results = []
    for threat in threats:
        problem = build_problem(model, x, y, threat, **options)
        try:
            results.append((problem, generate_candidates(build_quick_attack(name, model), problem)))
        except UnsupportedProblemError as error:
            assert name in str(error)
    for problem, point in results:
        assert point.shape == problem.region.origin.shape
        assert point.dtype == x.dtype
        assert not point.requires_grad
        assert problem.region.contains(point).all()
    return results


@for_each_attack
def test_attack_stays_in_the_threat_and_increases_the_margin(name):
    model, x, y = build_linear_task(count=12)
    before = x.clone()
    results = run_on_threats(name, model, x, y)
    assert any(
        verify_candidates(problem, point).margin.mean()
        > verify_candidates(problem, problem.region.origin).margin.mean()
        for problem, point in results
    )
    assert torch.equal(x, before)
    assert all(parameter.grad is None for parameter in model.parameters())


@for_each_attack
@pytest.mark.parametrize("shape", [(7,), (2, 9), (2, 2, 3, 3)])
def test_attack_accepts_any_input_rank_or_is_image_only(name, shape):
    results = run_on_threats(name, *build_linear_task(shape, count=3), THREATS[:4])
    assert results or BUILT_IN[name].modalities == ("image",)


@for_each_attack
def test_attack_accepts_one_example_of_two_classes(name):
    assert run_on_threats(name, *build_linear_task((3, 4, 5), classes=2, count=1))


@for_each_attack
def test_attack_accepts_a_fully_misclassified_batch(name):
    model, x, y = build_linear_task(classes=3, count=3)
    assert run_on_threats(name, model, x, (y + 1) % 3)


@for_each_attack
def test_attack_accepts_a_model_with_zero_gradient(name):
    model, x, _ = build_linear_task(count=2)
    with torch.no_grad():
        model[1].weight.zero_()
    assert run_on_threats(name, model, x, model(x).argmax(1))


@for_each_attack
def test_attack_is_deterministic_and_leaves_the_global_rng_unchanged(name):
    task, state = build_linear_task(count=3), torch.get_rng_state()
    for (_, first), (_, second) in zip(
        run_on_threats(name, *task), run_on_threats(name, *task), strict=True
    ):
        assert torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


@for_each_attack
def test_attack_returns_the_clean_input_for_a_zero_budget(name):
    model, x, y = build_linear_task(count=3)
    results = run_on_threats(name, model, x, y, [threat.scaled(0) for threat in THREATS])
    assert results
    for problem, point in results:
        assert torch.allclose(verify_candidates(problem, point).inputs, x, rtol=0, atol=1e-6)


@for_each_attack
def test_attack_increases_the_margin_of_a_target(name):
    model, x, y = build_linear_task(classes=3, count=8)
    results = run_on_threats(name, model, x, y, goal=Target((y + 1) % 3))
    assert name in ("autoattack", "autoattack-rand", "ssp") or any(
        verify_candidates(problem, point).margin.mean()
        > verify_candidates(problem, problem.region.origin).margin.mean()
        for problem, point in results
    )


@for_each_attack
def test_attack_rejects_an_invalid_value_for_every_option(name):
    attack = build_quick_attack(name, build_linear_task()[0])
    for option in get_options(name):
        with pytest.raises(CasemateError):
            dataclasses.replace(attack, **{option: -1})


@pytest.mark.parametrize("name", BUILT_IN)
def test_attack_is_exported_and_documented(name):
    attack_class = BUILT_IN[name].factory
    assert getattr(attacks, attack_class.__name__) is attack_class
    assert all(f"{option}:" in inspect.getdoc(attack_class) for option in get_options(name))
    assert f"| `{name}` |" in (Path(__file__).parents[2] / "docs" / "attacks.md").read_text("utf-8")
