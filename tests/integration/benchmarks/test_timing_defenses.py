import json

from benchmarks.timing import defenses
from benchmarks.timing.__main__ import main
from casemate.registry import list_entries


def test_job_specs_cover_every_purifier_and_detector():
    assert defenses.JOB_SPECS.keys() == {
        e.id for e in list_entries("purifier") + list_entries("detector")
    }


def test_timing_measures_fixed_fitted_and_learned_stages_by_api_and_cli(tmp_path):
    flags = ["--only", "jpeg", "kde", "nrp", "--kinds", "purifier", "detector"]
    main([*flags, "--sizes", "small", "--scale", "0.05", "--no-peers", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "rows.json").read_text())
    cells = [row["small"] for kind in rows.values() for row in kind.values()]
    assert len(cells) == 3
    assert all(0 < cell["outside"] < 1 and cell["command"] > 0 for cell in cells)
