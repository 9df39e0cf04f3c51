import runpy
import sys
from pathlib import Path

import pytest

import casemate as cm

EXAMPLE = Path(__file__).parents[3] / "examples" / "jpeg_and_detector.py"


@pytest.mark.slow
def test_jpeg_and_detector_matches_the_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    report, prediction = runpy.run_path(str(EXAMPLE))["main"](150, 600, limit=4, effort="quick")
    assert cm.Report.load("runs/guarded/audit").robust.tolist() == report.robust.tolist()
    assert report.robust_accuracy <= report.naive_accuracy
    assert report.robust_accuracy < report.clean_accuracy
    assert 0 < prediction.rejected.float().mean() < 0.15
