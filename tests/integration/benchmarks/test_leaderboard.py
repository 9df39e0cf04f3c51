"""Tests of the shared benchmark helpers and the leaderboard. tests/docs runs the commands."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support.training import generate_blobs

from benchmarks.common.measurement import compute_auc
from benchmarks.leaderboard.evaluation import LeaderboardEvaluation, collect_effects

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def files(tmp_path):
    x, y = generate_blobs(160, (3, 8, 8), classes=10)
    for name, indices in {"train": slice(120), "test": slice(120, None)}.items():
        np.savez(
            tmp_path / f"{name}.npz", x=(255 * x[indices]).byte().numpy(), y=y[indices].numpy()
        )
    return [str(tmp_path / f"{name}.npz") for name in ("train", "test")]


def test_compute_auc_matches_scikit_learn():
    clean, attacked = torch.randint(5, [30]).float(), torch.randint(2, 7, [20]).float()
    expected = roc_auc_score([0] * 30 + [1] * 20, torch.cat([clean, attacked]))
    assert compute_auc(clean, attacked) == pytest.approx(expected)


def test_write_page_replaces_only_the_tables(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.leaderboard import page

    def read_prose():
        return [line for line in path.read_text("utf-8").splitlines() if not line.startswith("|")]

    path = Path(shutil.copy(Path(__file__).parents[3] / "docs" / "leaderboard.md", tmp_path))
    metrics = dict.fromkeys(page.COLUMNS, 0.5) | {"reliable": True, "seconds": 3}
    results, before = {"fast": metrics | {"audited": 0.25}, "trades": metrics}, read_prose()
    effect = {"what": "A figure", "own": 1, "other": 0, "against": "`fast`"}
    page.write_page(path, results, dict.fromkeys(collect_effects(), effect), results)
    text = path.read_text("utf-8")
    assert read_prose() == before
    assert text.index("| `trades` | 50.0 | 50.0 |") < text.index("| `fast` | 50.0 | **50.0** |")
    assert "trades" in path.with_suffix(".svg").read_text("utf-8")


@pytest.mark.slow
def test_evaluate_entry_resumes_from_cached_metrics_and_runs(files, tmp_path):
    evaluation = LeaderboardEvaluation(tmp_path / "board", *files, "linf:0.05", "l2:0.3", "l1:1")
    attacked = evaluation.generate_transfer_inputs()
    first = evaluation.evaluate_entry("fast", attacked)
    assert first["audited"] <= first["pgd"] <= first["clean"]
    assert evaluation.evaluate_entry("fast", torch.empty(0)) == first
    (evaluation.output_directory / "fast.json").unlink()
    # Retraining would change `seconds`.
    assert evaluation.evaluate_entry("fast", attacked) == first


def test_train_madry_accepts_a_64_bit_torch_seed():
    """A process that never calls `manual_seed` has one, as in `benchmarks.gpu`."""
    pytest.importorskip("art")
    from benchmarks.baselines import art_trainers

    torch.manual_seed(2**63 + 1)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 10))
    initial_weight = model[1].weight.detach().clone()
    art_trainers.train_madry(
        model, *generate_blobs(8, (1, 6, 6), classes=10), eps=0.1, epochs=1, steps=1
    )
    assert not torch.equal(model[1].weight, initial_weight)
