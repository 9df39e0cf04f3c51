import json
import runpy
from pathlib import Path

import pytest

import casemate as cm

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run_main(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, *arguments: runpy.run_path(str(EXAMPLES / name))["main"](list(arguments))


@pytest.mark.slow
def test_harden_table_perturbs_only_the_allowed_columns(run_main):
    report = run_main("harden_table.py", "--rows", "200", "--epochs", "4")
    test = cm.open_run("runs/loans").read_splits().test
    change = (report.adversarial - test.spread(len(test)).x).abs().amax(0)
    assert change[0] == 0 and 0 < change[1] <= 3000.01
    assert 0.5 < report.robust_accuracy < report.clean_accuracy
    assert Path("runs/loans/report.html").is_file()


@pytest.mark.slow
def test_harden_text_is_more_robust_to_synonyms_than_standard_training(run_main):
    report = run_main("harden_text.py", "--rows", "600")
    (ordinary,) = json.loads(Path("runs/reviews/report.json").read_text())["baselines"]
    assert report.robust_accuracy > 0.95
    assert ordinary["robust"]["count"] < 0.7 * ordinary["robust"]["total"]
