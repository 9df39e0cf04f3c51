import json
from dataclasses import replace

import pytest
import torch
from support.models import WrappedNet, build_image_task, build_linear_task
from torch import nn
from torch.nn.functional import cross_entropy

import casemate as cm
from casemate.evaluation.measurements import landscape as landscape_module
from casemate.reports.audit.landscape_charts import build_ascent_chart, build_plane_maps

EPS = 0.02


def run_audit(model, x, y, threat=f"linf:{EPS}", **options):
    return cm.audit(model, (x, y), threat, **{"effort": "quick", "bf16": False} | options)


def measure_landscape(*arguments, **options):
    return run_audit(*arguments, **options)._record.landscape


@pytest.mark.parametrize("squash", [None, nn.Softmax(1)])
def test_landscape_starts_from_the_clean_loss(squash):
    model, x, y = build_image_task()
    clean = cross_entropy(model(x), y, reduction="none").tolist()
    report = run_audit(WrappedNet(model, after=squash), x, y, "linf:0.05", bf16=True)
    landscape = report._record.landscape
    assert [bool(report.robust[plane.row]) for plane in landscape.planes] == [False, True, False]
    assert {p.row for p in landscape.planes} <= {e.row for e in report._get_full_record().exhibits}
    for plane in landscape.planes:
        assert plane.clean_loss == pytest.approx(clean[plane.row], rel=2e-3, abs=1e-6)
    for ascent in landscape.ascents:
        assert ascent.loss[0] == pytest.approx(clean[ascent.row], rel=2e-3, abs=1e-6)


@pytest.mark.parametrize(("threat", "dual"), [(cm.Linf(EPS), 1), (cm.L2(0.1), 2)])
def test_landscape_of_a_linear_model_has_its_closed_form(threat, dual):
    model, x, y = build_linear_task(classes=2)
    margins = (model(x)[:, 0] - model(x)[:, 1]).abs().detach()
    gain = threat.eps * model[1].weight.detach().diff(dim=0).norm(dual)
    landscape = measure_landscape(model, x, y, threat)
    assert len(landscape.planes) == 3 and len(landscape.ascents) == 12
    for plane in landscape.planes:
        along = torch.linspace(-2, 2, 17)
        odds = along * gain - margins[plane.row]
        assert plane.loss[8] == pytest.approx(odds.exp().log1p().tolist(), rel=2e-3)
        assert plane.answer[8] == (y[plane.row] ^ (odds > 0)).tolist()
        assert (
            plane.allowed[8] == [line[8] for line in plane.allowed] == (along.abs() <= 1).tolist()
        )
        assert plane.loss[0] != plane.loss[8]
    for ascent in landscape.ascents:
        worst = float((gain - margins[ascent.row]).exp().log1p())
        assert ascent.loss[1:] == sorted(ascent.loss[1:])
        assert ascent.loss[-1] == pytest.approx(worst, rel=0.1 if dual == 2 else 2e-3)


def test_landscape_is_seeded_and_changes_no_other_result(monkeypatch):
    task, rng_state = build_image_task(), torch.get_rng_state()
    first, again, other = (run_audit(*task, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(rng_state, torch.get_rng_state())
    assert first._record.landscape == again._record.landscape != other._record.landscape
    monkeypatch.setattr(landscape_module, "SIZES", ())
    without = run_audit(*task)
    assert without._record.landscape is None
    assert torch.equal(first.adversarial, without.adversarial)
    assert first._record.examples == without._record.examples
    assert replace(first._record.search, seconds=0) == replace(without._record.search, seconds=0)


def test_landscape_costs_at_most_two_percent_of_the_audit(monkeypatch):
    monkeypatch.setattr(landscape_module, "NEGLIGIBLE_WORK", 0)
    model, x, y = build_linear_task()
    pass_counts, sides = [], []
    model.register_forward_hook(
        lambda _, __, out: pass_counts.append(len(out) * (1 + out.requires_grad))
    )
    for steps in (5, 150, 400, 700):
        attack = cm.attacks.Pgd(steps=steps)
        pass_counts.clear()
        report = run_audit(model, x, y, "linf:1e-5", attack=attack)
        spent, landscape = sum(pass_counts), report._record.landscape
        with monkeypatch.context() as patch:
            patch.setattr(landscape_module, "SIZES", ())
            pass_counts.clear()
            run_audit(model, x, y, "linf:1e-5", attack=attack)
        assert spent <= 1.02 * sum(pass_counts)
        sides.append(landscape and len(landscape.planes[0].loss))
    assert sides == [None, 9, 13, 17]


def run_in_numpy(model):
    weight, bias = (item.detach().numpy() for item in model.parameters())
    return lambda x: x.detach().flatten(1).numpy() @ weight.T + bias


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda model: WrappedNet(model, lambda x: x + 0.01 * torch.randn_like(x)), {}),
        (run_in_numpy, {}),
        (lambda model: WrappedNet(model, after=torch.neg), {}),
        (lambda model: model, {"knowledge": "scores"}),
        (lambda model: model, {"budget": 0}),
    ],
    ids=["random", "no gradient", "never right", "black box", "cut short"],
)
@pytest.mark.slow
def test_landscape_is_omitted_where_it_would_mislead(change, options):
    model, x, y = build_linear_task(count=8)
    assert measure_landscape(change(model), x, y, attack="random-noise", **options) is None


def test_landscape_is_omitted_for_a_discrete_threat():
    model, x, _ = build_linear_task((6,), classes=2, count=20)
    x = (x > 0.5).float()
    assert measure_landscape(model, x, model(x).argmax(1), cm.AddOnly(2)) is None


@pytest.mark.parametrize("threat", ["flow:0.3", "patch:2", "l0:2", "linf:0"])
def test_landscape_has_no_planes_for_other_threats(threat, tmp_path):
    report = run_audit(*build_linear_task(count=8), threat, attack="pgd")
    report.save(tmp_path)
    landscape = cm.Report.load(tmp_path)._record.landscape
    assert landscape.ascents and not landscape.planes
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Mean loss by attack step" in page and 'class="planes"' not in page


def test_landscape_of_a_union_uses_its_first_member():
    assert measure_landscape(*build_linear_task(count=8), "l1:0.5,linf:0.01").threat == "l1:0.5"


def test_landscape_points_out_an_error_that_the_attack_missed():
    task = build_linear_task(classes=2)
    weak = run_audit(*task, "linf:0.06", attack=cm.attacks.RandomNoise(samples=1))
    assert "attack missed" in weak._render_page()
    assert "attack missed" not in run_audit(*task)._render_page()


def test_plane_maps_position_each_cell(make_full_report):
    record = make_full_report()._record
    broken, robust = (build_plane_maps(record, plane) for plane in record.landscape.planes)
    assert (broken.has_adversarial, robust.has_adversarial) == (True, False)
    # The last row of a grid is the top of its map.
    assert broken.shades[-1] == "M2 0h1v1h-1z" and broken.shades[2] == "M2 1h1v1h-1z"
    assert [(area.name, area.path.count("M")) for area in broken.areas] == [
        ("owl (true)", 4),
        ("cat", 2),
        ("dog", 2),
        ("other classes", 1),
    ]
    assert broken.limit.count("M") == 12
    lines = build_ascent_chart(record, record.landscape).lines
    assert [(line.name, line.points[-1]) for line in lines] == [
        ("1 that the audit broke", (2, 3)),
        ("1 that held", (2, 1)),
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["planes"][0].update(row=20), "a plot has no example"),
        (lambda saved: saved["planes"][0]["answer"][1].pop(), "a plane is incomplete"),
        (lambda saved: saved["planes"][0].update(reach=0), "a plane is incomplete"),
        (lambda saved: saved["ascents"][0]["loss"].pop(), "by step are incomplete"),
        (lambda saved: saved["ascents"].clear(), "by step are incomplete"),
    ],
)
def test_report_load_rejects_a_damaged_landscape(make_full_report, tmp_path, damage, message):
    make_full_report().save(tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())
    damage(saved["landscape"])
    (tmp_path / "report.json").write_text(json.dumps(saved))
    with pytest.raises(cm.CasemateError, match=message):
        cm.Report.load(tmp_path)
