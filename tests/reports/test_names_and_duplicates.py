import numpy as np
import pytest
import torch
from support.models import build_linear_task

import casemate as cm
from casemate.reports.display_names import format_title, strip_common_directory
from casemate.reports.proportion import Proportion
from casemate.reports.rendering.terminal import format_table


@pytest.fixture
def home(tmp_path, monkeypatch):
    directory = tmp_path / "home" / "alice"
    (directory / "models" / "mine").mkdir(parents=True)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(directory))
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize(
    ("model", "data", "title"),
    [
        ("hf:facebook/base", "photos/", "hf:facebook/base on photos"),
        ("hf:{home}/models/mine", "{home}/photos", "hf:mine on photos"),
        ("hf:models/mine", "~", "hf:mine on ~"),
        ("timm:local-dir:~/gone", ".", "timm:local-dir:gone on ~"),
        ("{home}/net.py:Net", "../alice", "net.py:Net on ~"),
        ("cnn", "~draft", "cnn on ~draft"),
    ],
)
def test_format_title_omits_directories(home, model, data, title):
    assert format_title(model.format(home=home), data.format(home=home)) == title


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        (["../alice/d/cat/1.png", "{home}/d/dog/2.png"], ["cat/1.png", "dog/2.png"]),
        (["{home}/d/1.png", "{home}/../../disk/2.png"], ["~/d/1.png", "disk/2.png"]),
        (["line 2 of {home}/t.csv", "line 3 of t.csv"], ["line 2 of t.csv", "line 3 of t.csv"]),
    ],
)
def test_strip_common_directory_hides_local_paths(home, names, shown):
    assert strip_common_directory([name.format(home=home) for name in names]) == shown


def test_format_table_handles_long_and_right_to_left_names():
    lines = format_table([["a" * 999 + "b", "1%", "2%", ""], ["שלום", "3%", "4%", ""]]).splitlines()
    assert len(lines[0]) < 80 and "ab  1%" in lines[0]
    assert lines[1].startswith("שלום\u200e ") and len(lines[1]) == len(lines[0]) + 1


def test_intervals_count_only_distinct_examples(tmp_path):
    model, x, y = build_linear_task(count=10)
    distinct, repeated = (x, y), (x.repeat_interleave(20, 0), y.repeat_interleave(20))
    report = cm.audit(model, repeated, cm.Linf(0.01), attack="fgsm", out=tmp_path)
    expected = Proportion(10 * report.robust_accuracy, 10).interval
    assert cm.Report.load(tmp_path).interval == pytest.approx(expected)
    for result in (report, cm.certify(model, repeated, sigma=0.1, draws=30, selection=5)):
        assert "those of 10 independent ones" in " ".join(result.summary().split())
    models = {"right": model, "contrary": lambda inputs: -model(inputs)}
    few, many = (
        cm.compare(models, data, "linf:0.01", attack="fgsm") for data in (distinct, repeated)
    )
    assert many.differences[0].interval == pytest.approx(few.differences[0].interval)


def test_comparison_with_numpy_values_round_trips(tmp_path):
    row = cm.Row.of(7, torch.ones(2), {"t": np.ones(2)}, note=40, training_seconds=np.float32(2))
    cm.Comparison.of([row], facts={"Steps": 40}, threats={"t": None}).save(tmp_path)
    assert cm.Comparison.load(tmp_path).rows == [row]
