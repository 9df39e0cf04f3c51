import json
import sys

from benchmarks.timing import attacks
from benchmarks.timing.__main__ import main
from casemate.cli.commands.list_command import load_catalogue


def test_job_specs_cover_every_attack_with_valid_options():
    assert set(attacks.JOB_SPECS) == {entry.id for entry in load_catalogue("attack")}
    for entry in load_catalogue("attack"):
        spec = attacks.JOB_SPECS[entry.id]
        assert spec.threat in attacks.BUDGET_RANGES
        assert set(spec.options) <= set(entry.factory.__dataclass_fields__)


def test_timing_measures_attacks_without_peers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "benchmarks.baselines.peer_attacks", None)
    flags = ["--only", "iter-ll", "pwws", "add-only", "--sizes", "small", "--scale", "0.05"]
    main(["--kinds", "attack", *flags, "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "rows.json").read_text())["attack"]
    assert len(rows) == 3
    for cell in (row["small"] for row in rows.values()):
        assert cell["peers"] == {}
        assert cell["command"] > 0
        assert 0 < cell["outside"] < 1
