import runpy
import sys
from pathlib import Path

import casemate as cm

EXAMPLE = Path(__file__).parents[3] / "examples" / "audit_checkpoint.py"


def test_audit_checkpoint_matches_the_cli_and_reports_missing_normalisation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    report, unnormalised = runpy.run_path(str(EXAMPLE))["main"](steps=100, images=25)
    cli_report = cm.Report.load("runs/checkpoint/audit")
    assert cli_report.robust.tolist() == report.robust.tolist()
    assert report.reliable and report.clean_accuracy > max(0.85, report.robust_accuracy)
    assert "normalisation" in [finding.id for finding in unnormalised.findings]
