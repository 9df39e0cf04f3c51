"""The files that are handed over hold no inputs; the examples files beside them do."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import casemate as cm

STORED = Path(__file__).parent / "stored"


def list_strings(value):
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [string for part in parts for string in list_strings(part)]
    return [value] if isinstance(value, str) else []


def read_files(directory, pattern):
    return "".join(path.read_text(encoding="utf-8") for path in directory.glob(pattern))


@pytest.mark.parametrize(
    ("clean", "marker"),
    [
        (["patient Zbigniew has a fever"] * 20, "Zbigniew"),
        (torch.full((20, 3), 0.7109375), "0.7109"),
        (torch.linspace(0, 0.9, 20 * 64).view(20, 1, 8, 8), "iVBORw0KGgo"),
    ],
    ids=["text", "array", "image"],
)
def test_save_puts_inputs_only_in_the_examples_files(make_report, tmp_path, clean, marker):
    make_report(clean).save(tmp_path)
    assert marker not in read_files(tmp_path, "report.*")
    assert 'href="report-examples.html"' in read_files(tmp_path, "report.html")
    assert marker in read_files(tmp_path, "report-examples.html")
    assert marker in read_files(tmp_path, "report-examples.json")


def test_save_separates_the_inputs_of_a_format_1_speech_report(tmp_path):
    report = cm.SpeechReport.load(STORED / "speech-1.json")
    report.save(tmp_path)
    inputs = {clip.said for clip in report.clips} | {clip.clean.text for clip in report.clips}
    inputs |= set(list_strings([asdict(clip.played) for clip in report.clips if clip.played]))
    assert [item for item in inputs if item in read_files(tmp_path, "speech.*")] == []
    assert all(item in read_files(tmp_path, "speech-examples.html") for item in inputs)
    assert cm.SpeechReport.load(tmp_path).clips == report.clips


@pytest.mark.parametrize(
    ("kind", "name"), [(cm.Report, "report-1-defended"), (cm.SpeechReport, "speech-1")]
)
def test_load_works_without_the_examples_file(tmp_path, kind, name):
    report = kind.load(STORED / f"{name}.json")
    report.save(tmp_path / "sent")
    (tmp_path / "sent" / kind._format.examples_json_file).unlink()
    received = kind.load(tmp_path / "sent")
    assert received.summary() == report.summary()
    received.save(tmp_path / "copy")
    assert len(list((tmp_path / "copy").glob("[a-z]*"))) == 2
    assert "-examples.html" not in read_files(tmp_path / "copy", "*.html")


def test_load_ignores_the_examples_file_of_another_report(make_report, tmp_path):
    make_report().save(tmp_path / "first")
    make_report(robust=3).save(tmp_path / "second")
    (tmp_path / "first/report.json").replace(tmp_path / "second/report.json")
    assert cm.Report.load(tmp_path / "second")._record.exhibits == []


def test_load_names_a_damaged_examples_file(make_report, tmp_path):
    make_report().save(tmp_path)
    path = tmp_path / "report-examples.json"
    content = json.loads(path.read_text())
    content["exhibits"][0]["row"] = 20
    path.write_text(json.dumps(content))
    with pytest.raises(cm.CasemateError, match=r"report-examples\.json is damaged"):
        cm.Report.load(tmp_path)
