import copy
import json

import pytest
import torch
from support.models import (
    WrappedNet,
    build_image_task,
    build_linear_task,
    compute_linear_distances,
    get_finding_ids,
)
from support.training import generate_blobs, has_same_weights
from torch import nn

import casemate as cm
from casemate.data import examples
from casemate.defenses import Smooth, Stage
from casemate.methods import Gaussian
from casemate.verification.smoothing import vote_checkpoint

SIGMA = 0.1
MARKUP = "</title><script>alert(1)</script>{{7*7}}\x1b[2J"


@pytest.fixture
def task():
    return build_linear_task((6,), classes=2, count=30)


def run_certify(model, x, y, **options):
    return cm.certify(model, (x, y), **{"sigma": SIGMA, "draws": 1000} | options)


def test_certify_radius_approaches_a_linear_models_distance_from_below(task):
    truth, gaps = compute_linear_distances(*task, 2), []
    for draws in (100, 2000, 40_000):
        radii = run_certify(*task, draws=draws).radii
        assert (radii <= truth).all()
        gaps.append(float((truth - radii).mean()))
    assert gaps[0] > 3 * gaps[1] > 9 * gaps[2]
    assert gaps[2] < 0.05 * truth.mean()


@pytest.mark.parametrize(
    ("options", "p"),
    [
        ({"bound": "pixel-dp"}, 2),
        ({"bound": "renyi-bound"}, 2),
        ({"bound": "pixel-dp", "noise": "laplace"}, 1),
        ({"radius": 0.03}, 2),
    ],
)
def test_certify_bounds_are_positive_and_below_the_distance(task, options, p):
    certificate, truth = run_certify(*task, **options), compute_linear_distances(*task, p)
    assert (certificate.radii <= truth).all()
    assert certificate.radii[truth.argmax()] > 0.03
    assert f"L{p} radius" in certificate.summary()


def test_single_pass_accuracy_bounds_the_worst_attack(task):
    truth = torch.special.ndtr((compute_linear_distances(*task, 2) - 0.02) / SIGMA).mean()
    assert 0.1 < run_certify(*task, bound="renyi-bound").single_pass_accuracy(0.02) < truth


@pytest.mark.parametrize("radius", [None, 0.1])
def test_certify_gives_false_certificates_less_often_than_alpha(radius):
    x, y = torch.full((2000, 1), 0.6), torch.ones(2000, dtype=torch.long)
    options = {"radius": radius, "alpha": 0.1, "draws": 300, "selection": 5}
    assert 0.01 < run_certify(lambda x: x - 0.5, x, y, **options).certified_accuracy(0.1) < 0.1


def test_certify_excludes_selection_draws_from_the_bound():
    # On the boundary, a class bounded by the draws that picked it would pass twice as often.
    x, y = torch.full((2000, 1), 0.5), torch.ones(2000, dtype=torch.long)
    result = run_certify(lambda x: x - 0.5, x, y, alpha=0.2, draws=100, selection=100)
    assert 0.15 < (result.predicted >= 0).float().mean() < 0.22


def test_certify_with_a_radius_saves_draws_and_loses_few_certificates(task):
    fixed, quick = (run_certify(*task, draws=10_000, radius=radius) for radius in (None, 0.05))
    assert (fixed.draws == 10_000).all()
    assert quick.draws.sum() < fixed.draws.sum() / 4
    assert quick.certified_accuracy() == pytest.approx(fixed.certified_accuracy(0.05), abs=0.04)


@pytest.mark.slow
def test_audit_breaks_no_certified_example_but_breaks_others():
    model, x, y = build_image_task()
    x, y = x[:16], y[:16]
    pipeline = cm.Pipeline(model, Smooth(sigma=0.25, draws=16))
    certified = cm.certify(pipeline, (x, y), draws=1000).radii > 0.25
    report = cm.audit(pipeline, (x, y), cm.L2(0.25), effort="quick")
    assert certified.sum() >= 4
    assert report.robust[certified].all()
    assert report.robust_accuracy < report.clean_accuracy - 0.1


def test_certify_gives_a_wrong_class_no_radius(task):
    model, x, y = task
    right, wrong = run_certify(model, x, y), run_certify(model, x, 1 - y)
    assert torch.equal(right.predicted, wrong.predicted)
    assert torch.equal(right.predicted, y.where(right.radii > 0, -1))
    assert wrong.certified_accuracy(0) == wrong.mean_radius == 0


def test_certify_adds_noise_before_standardisation(task):
    model, x, y = task
    expects_standardised = WrappedNet(model, before=lambda z: z * 0.05 + 0.5)
    result = run_certify(expects_standardised, x, y, mean=0.5, std=0.05)
    torch.testing.assert_close(result.radii, run_certify(*task).radii, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_certify_uses_the_original_model_in_its_precision(task, dtype):
    model, x, y = task
    model, observed = model.to(dtype).train(), []
    before = copy.deepcopy(model)
    model.register_forward_hook(
        lambda m, _, out: observed.append((m is model, out.dtype, len(out)))
    )
    with torch.autocast("cpu"):
        run_certify(model, x, y)
    assert sum(
        rows for is_original, kind, rows in observed if is_original and kind == dtype
    ) >= 1100 * len(x)
    assert model.training and has_same_weights(model, before)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_certify_abstains_on_ties_and_nans(task, value):
    _, x, y = task

    def compute_scores(inputs):
        is_clean = torch.isin(inputs, x).all(1, keepdim=True)
        return torch.where(is_clean, torch.tensor([2.0, -1.0]), value)

    result = run_certify(compute_scores, x, 0 * y, radius=0.01)
    assert (result.clean_accuracy, result.predicted.max()) == (0, -1)


def test_certify_batches_a_random_model(task):
    model, x, y = task
    result = run_certify(WrappedNet(model, before=lambda x: x + SIGMA * torch.randn_like(x)), x, y)
    assert "coupled-batch" not in get_finding_ids(result)
    assert 0 < result.mean_radius < run_certify(*task).mean_radius


def test_certify_noise_is_independent_of_torchs_seed(task):
    model, x, y = task
    seeding = WrappedNet(model, after=lambda scores: torch.manual_seed(0) and scores)
    options = {"draws": 200, "batch_size": 100}
    assert torch.equal(
        run_certify(seeding, x, y, **options).radii, run_certify(*task, **options).radii
    )


def test_certify_counts_a_draw_shared_by_a_batch_once(task):
    def score_randomly(x):
        return (100 * torch.randn(2)).expand(len(x), 2)

    result = run_certify(score_randomly, task[1][:6], task[2][:6], draws=100)
    assert "coupled-batch" in get_finding_ids(result)
    assert (result.predicted == -1).all()


def test_certify_rejects_batch_statistics(task):
    model = nn.Sequential(task[0], nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(cm.CasemateError, match="rest of its batch"):
        run_certify(model, *task[1:])


def test_certify_shrinks_batches_to_fit_memory(task):
    def limit_memory(x):
        if len(x) > 300:
            raise torch.OutOfMemoryError
        return x

    model, x, y = task
    result = run_certify(WrappedNet(model, before=limit_memory), x, y)
    assert result.mean_radius == pytest.approx(run_certify(*task).mean_radius, rel=0.05)


def test_certify_is_seeded_and_keeps_the_global_rng_state(task):
    state = torch.get_rng_state()
    first, again, other = (run_certify(*task, seed=seed).radii for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_certify_smooths_a_pipeline_once_with_its_sigma(task):
    model, x, y = task
    result = run_certify(cm.Pipeline(model, [Smooth(sigma=SIGMA), Stage()]), x, y, sigma=None)
    assert torch.equal(result.radii, run_certify(*task).radii)
    with pytest.raises(cm.CasemateError, match="leave sigma"):
        run_certify(cm.Pipeline(model, Smooth(sigma=1)), x, y)
    with pytest.raises(cm.CasemateError, match="first stage"):
        run_certify(cm.Pipeline(model, [Stage(), Smooth(sigma=SIGMA)]), x, y)
    with pytest.raises(cm.CasemateError, match="mean and std to the Pipeline"):
        run_certify(cm.Pipeline(model, Smooth(sigma=SIGMA)), x, y, mean=0.5, std=2)


def test_certify_flags_accuracy_lost_to_noise(task):
    assert get_finding_ids(run_certify(*task, sigma=50)) == {"hurt-by-noise", "near-chance"}


@pytest.mark.parametrize("limit", [None, 10])
@pytest.mark.parametrize(("class_count", "is_missed"), [(2, True), (3, True), (3, False)])
def test_certify_is_unreliable_with_a_missed_class(class_count, is_missed, limit):
    y = torch.cat([torch.arange(380) % (class_count - 1), torch.full((20,), class_count - 1)])
    x = torch.eye(class_count)[y % (class_count - 1) if is_missed else y]
    certificate = run_certify(nn.Identity(), x, y, draws=50, selection=10, limit=limit)
    assert ("missed-class" in get_finding_ids(certificate)) == is_missed
    assert certificate.reliable != is_missed
    assert len(certificate.radii) == (limit or 400) and certificate.clean_accuracy >= 0.9


def test_certify_does_not_count_abstentions_as_a_missed_class():
    y = (torch.arange(400) % 20 == 0).long()
    x = torch.tensor([[1.0, 0.0], [0.5, 0.55]])[y]
    certificate = run_certify(nn.Identity(), x, y, draws=12)
    assert (certificate.predicted[y == 1] == -1).sum() >= 19
    assert certificate.reliable and not certificate.findings


def test_certify_takes_sigma_bounds_and_fingerprints_from_a_run():
    x, y = generate_blobs(120, (8,))
    data, threat = (10 * x, y), cm.L2(1, bounds=(0, 10))
    options = {"method": Gaussian(sigma=0.7), "epochs": 8, "model_options": {"width": 64}}
    run = cm.harden("mlp", data, threat, mean=3, std=3, **options)
    held_out, observed = cm.certify(run, draws=200), cm.certify(run, data, draws=200)
    assert held_out.sigma == 0.7 and held_out.reliable and held_out.certified_accuracy(0.5) > 0.8
    assert "trained-on" in get_finding_ids(observed) and "unreliable" in observed.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0}, "sigma"),
        ({"sigma": float("nan")}, "sigma"),
        ({"radius": -1}, "radius"),
        ({"radius": 0.3}, "no more than 0.243"),
        ({"draws": 5}, "more draws"),
        ({"selection": 0}, "selection"),
        ({"alpha": 0}, "alpha"),
        ({"bound": "cohen"}, "pixel-dp"),
        ({"noise": "laplace"}, "pixel-dp"),
        ({"bounds": (0, 0.1)}, "outside the bounds"),
        ({"bounds": (1,)}, "bounds"),
    ],
)
def test_certify_rejects_bad_options(task, options, message):
    with pytest.raises(cm.CasemateError, match=message):
        run_certify(*task, **options)


@pytest.mark.parametrize("bound", ["smooth", "renyi-bound"])
def test_certificate_round_trips_and_states_its_scope(task, tmp_path, bound):
    result = run_certify(*task, bound=bound, title=MARKUP, out=tmp_path)
    loaded = cm.Certificate.load(tmp_path)
    assert loaded.summary() == result.summary() and torch.equal(loaded.radii, result.radii)
    page, stored = ((tmp_path / f"certificate.{kind}").read_text() for kind in ("html", "json"))
    assert all(
        "smoothed classifier" in text for text in (page, stored, result.summary(), repr(result))
    )
    assert "<script" not in page and "{{7*7}}" in page and "\x1b" not in page + result.summary()
    assert page.count("<polyline") == 1 + (bound == "renyi-bound")


def test_certify_reuses_a_directory_only_for_the_same_job(task, tmp_path):
    for _ in range(2):
        run_certify(*task, out=tmp_path)
    with pytest.raises(cm.CasemateError, match="holds a certificate"):
        run_certify(*task, out=tmp_path, sigma=0.2)
    with pytest.raises(cm.CasemateError, match="holds a certificate"):
        run_certify(WrappedNet(task[0], after=torch.neg), *task[1:], out=tmp_path)
    with pytest.raises(cm.CasemateError, match="Cannot write"):
        run_certify(*task, out=tmp_path / "certificate.json")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.update(format_version=2), "newer"),
        (lambda c: c.update(format="casemate-report"), "not a Casemate certificate"),
        (lambda c: c.update(certified_accuracy=1.0), "disagrees"),
        (lambda c: c["examples"]["hits"].pop(), "length"),
        (lambda c: c["examples"].update(radius=[9.0] * 30), "impossible"),
        (lambda c: c["smoothing"].update(sigma="big"), "sigma"),
        (lambda c: c["smoothing"].update(sigma=0.2), "radii do not follow"),
        (lambda c: c.update(reliable=False), "reliable disagrees"),
    ],
)
def test_certificate_load_rejects_a_damaged_file(task, tmp_path, damage, message):
    run_certify(*task, draws=100).save(tmp_path)
    path = tmp_path / "certificate.json"
    content = json.loads(path.read_text())
    damage(content)
    path.write_text(json.dumps(content))
    with pytest.raises(cm.CasemateError, match=message):
        cm.Certificate.load(path)


@pytest.mark.parametrize("stop", [2, 9, 20])
def test_certify_resumes_to_the_same_certificate(task, tmp_path, monkeypatch, stop):
    monkeypatch.setattr(examples, "CHUNK_VALUES", 1)
    model, x, y = task
    passes, limit = [], [None]

    def score_with_noise(inputs):
        if len(inputs) == 100:
            passes.append(1)
            if len(passes) == limit[0]:
                raise KeyboardInterrupt
        return model(inputs + 0.05 * torch.randn_like(inputs))

    options = {"draws": 100, "selection": 20, "radius": 0.02, "batch_size": 100}
    expected, total = run_certify(score_with_noise, x, y, **options), len(passes)
    monkeypatch.setattr(vote_checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    passes.clear()
    limit[0] = stop
    with pytest.raises(KeyboardInterrupt):
        run_certify(score_with_noise, x, y, out=tmp_path, **options)
    (state,) = tmp_path.rglob("*.safetensors")
    content = state.read_bytes()
    state.write_bytes(content[:-9])
    with pytest.raises(cm.CasemateError, match="delete it"):
        run_certify(score_with_noise, x, y, out=tmp_path, **options)
    state.write_bytes(content)
    resumed = run_certify(score_with_noise, x, y, out=tmp_path, **options)
    assert torch.equal(resumed.radii, expected.radii) and torch.equal(resumed.draws, expected.draws)
    assert len(passes) == total + 1
