import json
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support.models import WrappedNet, build_linear_task, compute_linear_distances
from support.training import generate_blobs

import casemate as cm
from casemate.cli import main
from casemate.data.examples import InMemory
from casemate.evaluation import audit as audit_module
from casemate.evaluation.result import Finding
from casemate.reports.comparison import Comparison, Row
from casemate.reports.comparison.page import find_pareto_front
from casemate.reports.comparison.statistics import compute_paired_interval
from casemate.workflows.audit.target import AuditTarget
from casemate.workflows.compare import api as compare_module
from casemate.workflows.compare.api import compare, measure_inference_seconds

LINF, L2 = cm.Linf(0.01), cm.L2(0.05)
TINY = {"model": "mlp", "model_options": {"depth": 0}, "epochs": 2, "learning_rate": 0.1}
QUICK = {"attack": "fgsm", "device": "cpu"}
MARKUP = "../</title></svg><script>alert(1)</script>\x1b[2J{{7*7}}"


def build_row(name, robust, **more):
    return Row.of(name, [1] * len(robust), {"t": robust}, **more)


def test_paired_interval_is_tangos_and_agrees_with_mcnemar():
    z = stats.norm.ppf(0.975)
    assert compute_paired_interval(0, 0, 50, 0.05) == pytest.approx(
        (-(z**2) / (50 + z**2), z**2 / (50 + z**2))
    )
    assert compute_paired_interval(9, 0, 9, 0.05)[1] == 1
    for gains in range(12):
        for losses in range(12):
            low, high = compute_paired_interval(gains, losses, 30, 0.05)
            assert low < (gains - losses) / 30 < high
            rejects = (gains - losses) ** 2 > z**2 * (gains + losses)
            assert rejects == (not low <= 0 <= high)


@pytest.mark.parametrize("count", [20, 64, 500])
@pytest.mark.parametrize(("gain", "loss"), [(0.02, 0.02), (0.1, 0.01), (0.3, 0.25), (0.6, 0)])
def test_paired_interval_covers_the_true_difference(count, gain, loss):
    draws = np.random.default_rng(0).multinomial(count, [gain, loss, 1 - gain - loss], 4000)
    cases, times = np.unique(draws, axis=0, return_counts=True)
    ends = np.array(
        [compute_paired_interval(g, lost, count, 0.05) for g, lost, _ in cases.tolist()]
    )
    covered = (ends[:, 0] <= gain - loss) & (gain - loss <= ends[:, 1])
    assert times[covered].sum() / 4000 > 0.93


@pytest.mark.parametrize("draws", [1, 51])
def test_differences_control_the_family_wise_error(draws):
    random, false_positives = np.random.default_rng(1), 0
    for _ in range(150):
        probabilities = random.beta(0.5, 0.5, 100)
        rows = [build_row(str(n), random.binomial(draws, probabilities) / draws) for n in range(5)]
        false_positives += any(item.real for item in Comparison.of(rows).differences)
    assert false_positives <= 0.05 * 150


def test_difference_is_significant_where_unpaired_intervals_overlap():
    result = Comparison.of(
        [build_row("a", [1] * 520 + [0] * 480), build_row("b", [1] * 500 + [0] * 500)]
    )
    difference = result.difference("a", "b")
    assert difference.real and difference.value == pytest.approx(0.02)
    assert result.difference("b", "a").interval == pytest.approx(
        [-e for e in difference.interval[::-1]]
    )
    assert result.difference("a", "b", alone=True).interval[0] > difference.interval[0]
    assert "its lead is real" in " ".join(result.summary().split())


def test_comparison_pairs_short_rows_on_their_prefix():
    complete = Row.of("whole", [1] * 6, {"t": [1, 0, 1, 1, 1, 1], "u": [0, 1, 1, 1, 1, 1]})
    short = Row.of("short", [1] * 6, {"t": [0.5, 1, 0], "u": [1, 0.25, 1, 1]}, note="reduced")
    result = Comparison.of([complete, short, build_row("partial", [1, 1])])
    assert result.accuracy["whole"]["union"] == pytest.approx(4 / 6)
    assert result.accuracy["short"]["union"] == pytest.approx(0.25)
    assert "union" not in result.accuracy["partial"]
    difference = result.difference("whole", "short")
    assert (difference.examples, difference.value) == (3, pytest.approx(1 / 3 - 0.25))
    assert "25.0% of 3" in result.summary() and "reduced" in result.summary()
    with pytest.raises(cm.CasemateError, match="no figure for union"):
        result.difference("whole", "partial")


def test_comparison_gives_an_unreliable_figure_no_lead(tmp_path):
    findings = {"t": [Finding("cut-short", "critical", "Time ran out.", "")]}
    result = Comparison.of([build_row("a", [1] * 99, findings=findings), build_row("b", [0] * 99)])
    assert not result.reliable and not result.difference("a", "b").real
    assert result.difference("a", "b", "clean").reliable
    assert "only b has a reliable figure" in result.summary()
    result.save(tmp_path)
    for text in (result.summary(), (tmp_path / "comparison.html").read_text("utf-8")):
        assert "unreliable" in text and "Time ran out." in text


def test_pareto_front_omits_dominated_points():
    assert find_pareto_front([(0.8, 0.5), (0.9, 0), (0.7, 0.4), (0.9, 0.1)]) == [
        (0.9, 0.1),
        (0.8, 0.5),
    ]


@pytest.mark.parametrize("robust", [[], [2], [float("nan")], [[1]], "yes", [1, 1]])
def test_row_rejects_impossible_outcomes(robust):
    with pytest.raises(cm.CasemateError, match="'a'"):
        Row.of("a", [1, 0], {"t": robust})


def test_comparison_load_round_trips_and_rejects_damage(tmp_path):
    result = Comparison.of(
        [build_row("a", [1, 0.5], training_seconds=3.0), build_row("b", [0, 1], note="n")]
    )
    result.save(tmp_path)
    assert Comparison.load(tmp_path)._record == result._record
    file = tmp_path / "comparison.json"
    content = json.loads(file.read_text())
    for change, message in [
        ({"format_version": 2}, "newer"),
        ({"accuracy": {}}, "disagrees"),
        ({"rows": content["rows"] * 2}, "Two models"),
        ({"rows": 3}, "must be a list"),
        ({"rows": [content["rows"][0] | {"redundancy": 0}]}, "redundancy must be"),
    ]:
        file.write_text(json.dumps(content | change))
        with pytest.raises(cm.CasemateError, match=message):
            Comparison.load(file)


def test_compare_matches_the_closed_form_resumes_and_escapes_names(tmp_path, monkeypatch):
    model, x, y = build_linear_task(count=40)
    models = {MARKUP: model, "contrary": lambda inputs: -model(inputs)}
    options = {"effort": "quick", "device": "cpu", "out": tmp_path / "out"}
    result = compare(models, (x, y), [LINF, L2], **options)
    linf, l2 = (
        compute_linear_distances(model, x, y, torch.inf) > 0.01,
        compute_linear_distances(model, x, y, 2) > 0.05,
    )
    assert 0 < (linf & l2).sum() < 40
    assert result.rows[0].robust == {"linf:0.01": linf.tolist(), "l2:0.05": l2.tolist()}
    assert result.accuracy[MARKUP]["union"] == pytest.approx((linf & l2).float().mean())
    assert result.accuracy["contrary"]["clean"] == 0
    assert result.difference(MARKUP, "contrary", "clean").real
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    page = (tmp_path / "out" / "comparison.html").read_text("utf-8")
    assert "<script" not in page and "\x1b" not in page + result.summary()

    monkeypatch.setattr(audit_module, "audit_group", None)
    assert compare(models, (x, y), LINF | L2, **options).accuracy == result.accuracy


def test_compare_scores_a_random_model_by_probabilities():
    model, x, y = build_linear_task(count=12)
    noisy = WrappedNet(model, before=lambda inputs: inputs + 0.05 * torch.randn_like(inputs))
    result = compare({"noisy": noisy}, (x, y), LINF, **QUICK)
    report = cm.audit(noisy, (x, y), LINF, **QUICK)
    assert any(0 < probability < 1 for probability in result.rows[0].clean)
    assert result.accuracy["noisy"] == pytest.approx(
        {"clean": report.clean_accuracy, "linf:0.01": report.robust_accuracy}
    )


def test_compare_limits_all_models_if_one_is_expensive(monkeypatch):
    model, x, y = build_linear_task(count=12)
    models, messages = {"slow": model, "other": WrappedNet(model)}, []
    monkeypatch.setattr(compare_module, "EXPENSIVE_AUDIT_LIMIT", 5)
    monkeypatch.setattr(
        compare_module, "is_expensive_to_audit", lambda target, _: target.model is model
    )
    result = compare(models, (x, y), LINF, announce=messages.append, **QUICK)
    assert [len(item.clean) for item in result.rows] == [5, 5]
    assert (
        "5 of the 12 test examples" in result.summary() and "5 examples are audited" in messages[0]
    )
    assert len(compare(models, (x, y), LINF, limit=9, **QUICK).rows[1].clean) == 9


def test_compare_gives_recipes_one_unseen_test_split(tmp_path):
    recipes = {"plain": "standard", "other": {"method": "fast", "seed": 5, "threat": "l2:0.2"}}
    result = compare(recipes, generate_blobs(), LINF, training=TINY, out=tmp_path, **QUICK)
    assert result.reliable and result._record.example_count < 100
    assert all(item.training_seconds > 0 and item.inference_seconds > 0 for item in result.rows)
    directories = {path.parent.name[:5]: path for path in tmp_path.glob("models/*/run")}
    assert cm.open_run(directories["other"]).threat == cm.L2(0.2)

    leaky = compare({"plain": directories["plain"]}, generate_blobs(), **QUICK)
    assert not leaky.reliable and not leaky.rows[0].is_reliable("clean")
    assert "trained-on examples" in leaky.summary()


def test_compare_remaps_labels_to_each_runs_order():
    x, y = generate_blobs()
    named, backwards = InMemory(x, y, ("a", "b", "c")), InMemory(x, 2 - y, ("c", "b", "a"))
    runs = {
        name: cm.harden(data=data, threat=LINF, method="standard", **TINY)
        for name, data in (("forwards", named), ("backwards", backwards))
    }
    result = compare(runs, named, limit=30, **QUICK)
    assert all(figures["clean"] > 0.9 for figures in result.accuracy.values())
    with pytest.raises(cm.CasemateError, match="number their classes differently"):
        compare(runs, (x, y), **QUICK)

    larger = replace(runs["forwards"], geometry=replace(named.geometry, height=9))
    with pytest.raises(cm.CasemateError, match="cannot face the same attack"):
        compare(runs | {"larger": larger}, named, **QUICK)
    with pytest.raises(cm.CasemateError, match=r"'a': It was trained on images of shape"):
        compare({"a": runs["forwards"]}, generate_blobs(shape=(1, 4, 9)), **QUICK)


def test_inference_is_timed_per_example_after_a_warm_up(monkeypatch):
    model, x, y = build_linear_task(count=100)
    clock, full_passes = [0.0], []

    def score_slowly_at_first(inputs):
        full_passes.extend([1] * (len(inputs) == 64))
        clock[0] += 6.4 if len(full_passes) > 1 else 100
        return model(inputs)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert measure_inference_seconds(
        AuditTarget(score_slowly_at_first, InMemory(x, y), LINF)
    ) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (["standard"], {}, "must be a dict"),
        ({}, {}, "nothing to compare"),
        ({"a": "standard", " ": "fast"}, {}, "empty name"),
        ({"a": "standard", "b": "trads"}, {}, "'b': There is no run or method"),
        ({"a": "standard", "b": {"epoch": 1}}, {}, "no option 'epoch'"),
        ({"a": "standard", "b": 3}, {}, "'b': model is 3"),
        ({"a": "standard"}, {"threats": [LINF, LINF]}, "Two columns"),
        ({"a": "standard"}, {"effort": "some"}, "effort"),
        ({"a": "standard"}, {"limit": 0}, "limit"),
        ({"a": "standard"}, {"data": None}, "give the data"),
    ],
)
def test_compare_rejects_bad_input_before_training(tmp_path, models, options, message):
    with pytest.raises(cm.CasemateError, match=message):
        compare(models, **({"data": generate_blobs(), "threats": LINF, "out": tmp_path} | options))
    assert not list(tmp_path.iterdir())


def test_compare_command_takes_methods_files_and_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number, (image, label) in enumerate(zip(*generate_blobs(60), strict=True)):
        directory = tmp_path / "photos" / "abc"[label]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).byte().numpy()).save(directory / f"{number}.png")
    (tmp_path / "mine.yaml").write_text("method: {id: pgd-at, steps: 2}\nepochs: 1\naddons: [ema]")
    quick = ["--attack", "fgsm", "--threat", "linf:0.02,l2:0.1"]
    training = ["--data", "photos", "--model", "mlp", "--epochs", "3", "--out", "first"]
    assert main(["compare", "plain=standard", "mine.yaml", *quick, *training]) == 0
    assert "Union" in capsys.readouterr().out
    (directory,) = tmp_path.glob("first/models/mine-*/run")
    run = cm.open_run(directory)
    assert (run.recipe["method"]["steps"], len(run.history.epochs)) == (2, 1)
    assert (run.history.addons, run.architecture.name) == (["ema"], "mlp")

    assert main(["compare", f"mine={directory}", *quick]) == 0
    first, again = Comparison.load("first"), Comparison.load("runs/comparison")
    assert list(first.accuracy) == ["plain", "mine"]
    assert again.accuracy["mine"] == first.accuracy["mine"]
    assert main(["compare", "standard", "--threat", "linf:0.02", "l2:0.1"]) == 2
    assert "commas" in capsys.readouterr().err


def test_compare_command_picks_a_model_for_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{'ab'[n % 2]},{n % 2 + n / 500},{n / 100}" for n in range(80)]
    (tmp_path / "rows.csv").write_text("\n".join(["kind,near,far", *lines]))
    options = ["--data", "rows.csv", "--label", "kind", "--threat", "columns:0.05", "--epochs", "5"]
    assert main(["compare", "standard", *options, "--attack", "fgsm"]) == 0
    (directory,) = tmp_path.glob("runs/comparison/models/*/run")
    again = compare({"standard": directory}, **QUICK)
    assert again.accuracy == Comparison.load("runs/comparison").accuracy


def test_compare_audits_estimators_on_a_dataframe(tmp_path):
    pandas = pytest.importorskip("pandas")
    tree = pytest.importorskip("sklearn.tree")
    frame = pandas.DataFrame({"near": [n % 2 + n / 50 for n in range(12)], "far": range(12)})
    labels = ["ab"[n % 2] for n in range(12)]
    models = {"tree": tree.DecisionTreeClassifier(random_state=0).fit(frame, labels)}
    options = {"effort": "quick", "out": tmp_path}
    for _ in range(2):
        result = compare(models, (frame, labels), "columns:0.01", **options)
        assert result.accuracy["tree"]["clean"] == 1
    models["tree"].set_params(max_depth=1).fit(frame, labels)
    with pytest.raises(cm.CasemateError, match="max_depth"):
        compare(models, (frame, labels), "columns:0.01", **options)
