import runpy
from pathlib import Path

import pytest

import casemate as cm

pytest.importorskip("soundfile")

EXAMPLE = Path(__file__).parents[3] / "examples" / "harden_audio.py"


@pytest.mark.slow
def test_harden_audio_writes_a_report_with_playable_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reports = runpy.run_path(str(EXAMPLE))["main"](epochs=6, generated=12)
    hardened = reports["hardened"]
    assert hardened.reliable and hardened.robust_accuracy > 0.5
    out = tmp_path / "runs" / "audio-hums"
    assert "mono recordings at 16 kHz" in " ".join(cm.Report.load(out).summary().split())
    page = (out / "report.html").read_text("utf-8")
    examples_page = (out / "report-examples.html").read_text("utf-8")
    assert examples_page.count("<audio") >= 4 and "Ordinary training" in page
    assert tmp_path.name not in page + examples_page
