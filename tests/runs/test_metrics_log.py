"""metrics.jsonl and TensorBoard."""

import json
import math
import sys
from dataclasses import dataclass

import pytest
from support.training import build_linear_net, generate_blobs

import casemate as cm

EPOCHS = 5


class SimulatedCrash(Exception):
    pass


class EpochCallbackAddon(cm.methods.Addon):
    """Calls `callback` before each epoch."""

    callback = None

    def before_epoch(self, session):
        if EpochCallbackAddon.callback:
            EpochCallbackAddon.callback(session.epoch)


def run_harden(out, **options):
    defaults = {
        "method": "standard",
        "addons": [EpochCallbackAddon],
        "epochs": EPOCHS,
        "checkpoint_every": 0,
    }
    return cm.harden(
        build_linear_net(), generate_blobs(60), "linf:0.03", out=out, **defaults | options
    )


def read_metrics(directory):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = (directory / "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=reject_constant) for line in text.splitlines()]


def list_expected_metrics(run):
    return [
        {"epoch": e.number, "seconds": e.seconds, "losses": e.losses, "metrics": e.metrics}
        for e in run.history.epochs
    ]


def read_scalars(directory, tag):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    scalars = events.EventAccumulator(str(directory)).Reload().Scalars(tag)
    return [scalar.step for scalar in scalars], [scalar.value for scalar in scalars]


def test_metrics_log_is_appended_during_training(tmp_path, monkeypatch):
    snapshots = {}

    def take_snapshot(epoch):
        names = {path.name for path in tmp_path.iterdir()}
        assert "run.json" in names or names == {".lock"}
        if epoch > 1:
            snapshots[epoch] = read_metrics(tmp_path), (tmp_path / "metrics.jsonl").stat().st_ino

    monkeypatch.setattr(EpochCallbackAddon, "callback", take_snapshot)
    expected = list_expected_metrics(run_harden(tmp_path))
    file = (tmp_path / "metrics.jsonl").stat().st_ino
    assert snapshots == {epoch: (expected[:epoch], file) for epoch in range(2, EPOCHS)}
    assert read_metrics(tmp_path) == expected


@pytest.mark.parametrize("board", ["board", "run/board"])
def test_metrics_log_has_each_epoch_once_after_resuming(tmp_path, monkeypatch, board):
    pytest.importorskip("tensorboard")
    directory, board, early = tmp_path / "run", tmp_path / board, []

    def callback(epoch):
        if epoch == 0:
            assert [path.name for path in directory.iterdir()] == [".lock"]
        if epoch == 2:
            early.append((directory / "resume.safetensors").read_bytes())
        if epoch == 4:
            raise SimulatedCrash

    monkeypatch.setattr(EpochCallbackAddon, "callback", callback)
    with pytest.raises(SimulatedCrash):
        run_harden(directory, tensorboard=board)
    # The logs are ahead of the checkpoint, and the last line is incomplete.
    (directory / "resume.safetensors").write_bytes(early[0])
    with (directory / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 5, "sec')
    monkeypatch.setattr(EpochCallbackAddon, "callback", None)
    run = run_harden(directory, tensorboard=board)
    assert (
        read_metrics(directory) == list_expected_metrics(run)
        and len(read_metrics(directory)) == EPOCHS
    )
    steps, values = read_scalars(board, "loss/clean")
    assert steps == list(range(1, EPOCHS + 1))
    assert values == pytest.approx([epoch.losses["clean"] for epoch in run.history.epochs])


def test_metrics_log_is_restored_for_a_finished_run(tmp_path):
    run = run_harden(tmp_path, epochs=1)
    assert read_metrics(tmp_path) == list_expected_metrics(run)
    (tmp_path / "metrics.jsonl").unlink()
    run_harden(tmp_path, epochs=1)
    assert read_metrics(tmp_path) == list_expected_metrics(run)


def test_metrics_log_writes_null_for_non_finite_values(tmp_path):
    @dataclass(frozen=True)
    class NanMetricMethod(cm.methods.Standard):
        def validate(self, session):
            return super().validate(session) | {"odd": math.nan}

    run_harden(tmp_path, method=NanMetricMethod(), epochs=2)
    assert [line["metrics"]["odd"] for line in read_metrics(tmp_path)] == [None, None]


def test_tensorboard_log_needs_no_run_directory(tmp_path):
    pytest.importorskip("tensorboard")
    run = run_harden(None, tensorboard=tmp_path, epochs=2)
    expected = [epoch.metrics["robust"] for epoch in run.history.epochs]
    assert read_scalars(tmp_path, "validation/robust") == ([1, 2], pytest.approx(expected))


def test_unwritable_log_stops_the_run_before_training(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr(EpochCallbackAddon, "callback", pytest.fail)
    (tmp_path / "file").touch()
    with pytest.raises(cm.CasemateError, match="Cannot write"):
        run_harden(None, tensorboard=tmp_path / "file")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(cm.CasemateError, match="'tensorboard' extra"):
        run_harden(tmp_path / "run", tensorboard=tmp_path / "board")
