import json
from pathlib import Path

import pytest
import torch

from casemate.errors import CasemateError
from casemate.reports.audit.result import Report

VERSION_1 = Path(__file__).parent / "stored" / "report-1-images.json"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_load_opens_version_1(tmp_path):
    report = Report.load(VERSION_1)
    assert (report.clean_accuracy, report.robust_accuracy, report.reliable) == (0.8, 0.5, True)
    assert report.robust.tolist() == [True] * 10 + [False] * 10
    assert report.distances[[0, 2, 10, 16]].tolist() == [torch.inf, 0.0625, 0.015625, 0]
    assert [finding.id for finding in report.findings] == ["few"]
    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Before and after" in page
    examples_page = (tmp_path / "report-examples.html").read_text(encoding="utf-8")
    assert "owl/10.png" in examples_page and examples_page.count("<img") == 18


def test_load_and_save_round_trip(make_full_report, tmp_path):
    report = make_full_report("chat \udc80 猫")
    report.save(tmp_path / "a")
    loaded = Report.load(str(tmp_path / "a"))
    loaded.save(tmp_path / "b")
    assert read_files(tmp_path / "a").keys() == {
        "report.json",
        "report.html",
        "report-examples.json",
        "report-examples.html",
    }
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")
    assert loaded.summary() == report.summary()
    with pytest.raises(CasemateError, match="run the audit again"):
        len(loaded.adversarial)


def test_save_writes_strict_json(make_full_report, tmp_path):
    make_full_report().save(tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["clean_accuracy"], saved["robust_accuracy"]) == (0.8, 0.5)
    assert saved["examples"]["distance"][0] is None
    assert saved["training"]["epochs"][1]["losses"] == {"cat": None}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_accepts_other_encodings_and_unknown_keys(tmp_path, encoding):
    saved = json.loads(VERSION_1.read_text()) | {"added_later": 1}
    (tmp_path / "report.json").write_text(json.dumps(saved, indent=4), encoding=encoding)
    assert Report.load(tmp_path).summary() == Report.load(VERSION_1).summary()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "version 2.*upgrade Casemate"),
        ("casemate-report", "other", "not a Casemate report"),
        ("\n}", "", "damaged.*line"),
        ('"robust_accuracy": 0.5', '"robust_accuracy": 0.9', "robust_accuracy disagrees"),
        ('"warning"', '"critical"', "reliable disagrees"),
        ('"warning"', '"grave"', r"findings\[0\].severity must be one of"),
        ('"seconds": 1.5', '"seconds": NaN', "search.seconds must be a finite number"),
        ('"seed": 7', '"seed": true', "search.seed must be a 64-bit integer"),
        ('"seed": 7,', "", "search.seed is missing"),
        ('"robust": [true, ', '"robust": [', "examples.robust is not 20 long"),
        ('"correct": [true', '"correct": [false', "a clean error is marked robust"),
        ('"row": 10', '"row": 20', "an exhibit has no example"),
        ('"total": 20', '"total": 0', "a count is out of range"),
    ],
)
def test_load_rejects_a_bad_file_in_one_line(tmp_path, old, new, message):
    (tmp_path / "report.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(CasemateError, match=message) as caught:
        Report.load(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("content", [b"", b"[]", b"\x89PNG\xff", b"[" * 100_000], ids=len)
def test_load_rejects_other_files(tmp_path, content):
    (tmp_path / "report.json").write_bytes(content)
    with pytest.raises(CasemateError, match=r"report\.json is"):
        Report.load(tmp_path)


def test_load_names_a_missing_report(tmp_path):
    with pytest.raises(CasemateError, match=r"Cannot read .*report\.json"):
        Report.load(tmp_path)


def test_save_failure_keeps_the_old_files(make_report, tmp_path, monkeypatch):
    make_report().save(tmp_path)
    before, write_text = read_files(tmp_path), Path.write_text

    def fill_the_disk(path, text, **options):
        write_text(path, text[:10], **options)
        if "html" in path.name:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(CasemateError, match="No space left"):
        make_report(robust=3).save(tmp_path, overwrite=True)
    assert read_files(tmp_path) == before
