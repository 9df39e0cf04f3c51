import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.training import has_same_weights

import casemate as cm
from casemate import registry

ROOT = Path(__file__).parents[3]


@pytest.fixture
def run_example(monkeypatch):
    """Return a function that runs a script with an isolated copy of the registry."""
    # The package's own entries must come first, and they register on import.
    assert cm.methods and cm.defenses and cm.attacks and cm.harden and cm.audit
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    return lambda name: runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def load_example(name):
    """Return the globals of script `name`, so that a test can run it at a smaller size."""
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / name)))


@pytest.mark.slow
def test_new_method_hardens_a_model(run_example):
    epoch = run_example("new_method.py")["run"].history.epochs[-1]
    assert epoch.losses.keys() == {"adversarial", "hinge"}
    assert epoch.metrics["robust"] > 0.5


def test_new_attack_breaks_examples(run_example):
    report = run_example("new_attack.py")["report"]
    assert 0.3 < report.robust_accuracy < report.clean_accuracy - 0.1


@pytest.mark.slow
def test_new_threat_is_trained_against_and_audited(run_example):
    report = run_example("new_threat.py")["report"]
    assert 0.5 < report.robust_accuracy < report.clean_accuracy


def test_new_defence_is_broken_by_the_audit(run_example):
    report = run_example("new_defence.py")["report"]
    assert report.robust_accuracy < report.naive_accuracy - 0.15


@pytest.mark.slow
def test_robust_features_yield_more_robustness_than_non_robust_features():
    reports = load_example("robust_features.py").main(
        examples=1000, steps=15, epochs=3, source_epochs=1, limit=200, effort="quick"
    )
    assert min(report.clean_accuracy for report in reports.values()) > 0.25
    assert reports["robust"].robust_accuracy > reports["non-robust"].robust_accuracy + 0.1
    assert reports["relabelled"].robust_accuracy < 0.05


@pytest.mark.slow
def test_spheres_distance_scales_as_the_inverse_square_root_of_the_dimension():
    spheres = load_example("spheres.py")
    distances, power = spheres.main(dimensions=(16, 32, 64, 100), examples=12_000, walks=100)
    assert power == pytest.approx(-0.5, abs=0.1)
    for dimension, distance in distances.items():
        assert 0.5 < distance / spheres.compute_distance_bound(dimension) < 1


def test_translation_at_equals_standard_training_at_zero_epsilon():
    example = load_example("translation_at.py")
    methods = example.Translation(), example.TranslationAt(), example.TranslationAt(both=True)
    ordinary, *others = (
        example.train_generator(method, 0, examples=100, epochs=1) for method in methods
    )
    for run in others:
        assert has_same_weights(run.model, ordinary.model)
        assert run.history.epochs[0].losses == ordinary.history.epochs[0].losses


@pytest.mark.slow
def test_translation_at_reduces_disruption():
    example = load_example("translation_at.py")
    methods = example.Translation(), example.TranslationAt(), example.TranslationAt(both=True)
    ordinary, generator_only, both = (
        example.train_generator(method, 0.15, examples=1000, epochs=2).history.epochs[-1]
        for method in methods
    )
    for hardened in (generator_only, both):
        assert hardened.metrics["disruption"] < 0.7 * ordinary.metrics["disruption"]
        assert hardened.metrics["attacked_psnr"] > ordinary.metrics["attacked_psnr"]
    assert both.losses["critic"] > generator_only.losses["critic"]
