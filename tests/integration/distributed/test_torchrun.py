"""Real torchrun agents on the loopback interface, each in its own working directory."""

import json
import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file
from support.cluster import TIMEOUT_SECONDS, configure_node, get_forkserver_context
from support.models import build_linear_task
from torch.distributed import run as torchrun

import casemate as cm
from casemate.runs.directory import read_checkpoint

pytestmark = pytest.mark.usefixtures("require_forkserver")
# Forked workers have torch imported already.
SCRIPT_ARGUMENTS = (
    "--start-method",
    "fork",
    "--run-path",
    str(Path(__file__).with_name("node_script.py")),
)


def run_agent(directory, arguments):
    directory.mkdir(parents=True, exist_ok=True)
    configure_node(directory)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    torchrun.main([str(argument) for argument in arguments])


def launch_nodes(directory, *command):
    """Run `command` under torchrun on two nodes, and return their exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common_flags = "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port
    agents = [
        get_forkserver_context().Process(
            target=run_agent,
            args=(
                directory / str(node),
                (*common_flags, "--local-addr", "127.0.0.1", "--node-rank", node, *command),
            ),
        )
        for node in range(2)
    ]
    try:
        for process in agents:
            process.start()
        for process in agents:
            process.join(TIMEOUT_SECONDS)
        return [process.exitcode for process in agents]
    finally:
        for process in agents:
            process.terminate()


def read_results(directory):
    return [json.loads((directory / str(node) / "result.json").read_text()) for node in range(2)]


def test_harden_resumes_exactly_after_a_node_is_killed_mid_epoch(tmp_path):
    uninterrupted, interrupted = tmp_path / "uninterrupted", tmp_path / "interrupted"
    assert launch_nodes(uninterrupted, *SCRIPT_ARGUMENTS) == [0, 0]
    assert launch_nodes(interrupted, *SCRIPT_ARGUMENTS, 6) == [1, -signal.SIGKILL]
    assert (
        (interrupted / "0" / "error.txt")
        .read_text()
        .startswith("Lost the connection to another process")
    )
    counters = read_checkpoint(interrupted / "0" / "run")["session"]["counters"]
    assert counters["step"] == 6 and counters["epoch"] == 1 and counters["position"] > 0

    assert launch_nodes(interrupted, *SCRIPT_ARGUMENTS) == [0, 0]
    for resumed, expected in zip(
        read_results(interrupted), read_results(uninterrupted), strict=True
    ):
        assert resumed == expected | {"steps": expected["steps"][6:]}
    for name in ("model.safetensors", "last.safetensors"):
        assert (interrupted / "0" / "run" / name).read_bytes() == (
            uninterrupted / "0" / "run" / name
        ).read_bytes()
    assert not (interrupted / "1" / "run").exists()


def test_audit_command_prints_the_summary_once_before_failing(tmp_path):
    model, x, y = build_linear_task(count=64)
    np.savez(tmp_path / "test.npz", x_test=x, y_test=y, x_train=x, y_train=y)
    save_file(model.state_dict(), tmp_path / "net.safetensors")
    source = "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(36, 5))"
    (tmp_path / "net.py").write_text(source)
    command = "-m", "casemate", "audit", "--model", "../net.py:net", "--data", "../test.npz"
    command += "--weights", "../net.safetensors", "--threat", "linf:0.01", "--out", "audit"
    assert launch_nodes(tmp_path, *command, "--fail-under", 0.99) == [1, 1]
    report = cm.Report.load(tmp_path / "0" / "audit")
    assert report.robust.tolist() == cm.audit(model, (x, y), "linf:0.01").robust.tolist()
    assert (tmp_path / "0" / "stdout").read_text().count(report.summary()) == 1
    assert "is below 0.99" in (tmp_path / "0" / "stderr").read_text()
    assert not (tmp_path / "1" / "stdout").read_text() and not (tmp_path / "1" / "audit").exists()
