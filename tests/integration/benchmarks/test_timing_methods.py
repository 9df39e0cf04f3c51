import json

from benchmarks.timing import methods
from benchmarks.timing import peer_trainers as trainers
from benchmarks.timing.__main__ import main
from casemate.cli.commands.list_command import load_catalogue


def test_method_tables_list_registered_ids_once():
    known_ids = {entry.id for kind in ("method", "addon") for entry in load_catalogue(kind)}
    for table in (methods.EXAMPLES, methods.REASONS):
        ids = " ".join(table).split()
        assert len(ids) == len(set(ids)) and set(ids) <= known_ids
    assert {
        *methods.EPOCHS,
        *methods.MIN_BATCHES,
        *methods.OPTIONS,
        *trainers.SUPPORTED_IDS,
    } <= known_ids


def test_timing_measures_methods_without_peers(tmp_path, monkeypatch):
    monkeypatch.setattr(trainers, "find_spec", lambda name: None)
    flags = ["--only", "fgsm-at", "ema", "malware", "--sizes", "small", "--scale", "0.01"]
    main(["--kinds", "method", "addon", *flags, "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "rows.json").read_text())
    cells = [row["small"] for kind in rows.values() for row in kind.values()]
    assert len(cells) == 3
    for cell in cells:
        assert cell["peers"] == {} and cell["command"] > 0 and 0 < cell["outside"] < 1
