import inspect
import json
import os
import subprocess
import sys
import warnings

import pytest

from casemate import __version__
from casemate.cli import COMMANDS
from casemate.cli.commands import harden_command, list_command
from casemate.registry import list_entries
from casemate.workflows.audit.api import audit


@pytest.mark.parametrize(("flag", "message"), [("--help", "harden"), ("--version", __version__)])
def test_help_and_version_import_no_heavy_package(flag, message):
    command = [sys.executable, "-X", "importtime", "-m", "casemate", flag]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert message in process.stdout
    assert not any(name in process.stderr for name in ("torch", "numpy", "yaml", "rich"))


def test_main_exits_quietly_on_a_closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "casemate", "--help"]
    process = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (141, b"")


def test_main_prints_one_line_for_a_warning_and_for_ctrl_c(run_cli, monkeypatch):
    def raise_interrupt(_):
        warnings.warn("Mind the gap.", stacklevel=1)
        raise KeyboardInterrupt

    monkeypatch.setattr(list_command, "run_command", raise_interrupt)
    status, _, err = run_cli("list")
    assert status == 130
    assert [line.split()[1] for line in err.splitlines()] == ["warning:", "interrupted."]
    monkeypatch.setattr(harden_command, "run_command", raise_interrupt)
    assert "the same command resumes" in run_cli("harden").err


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_reads_back_its_config(
    run_cli, get_cli_config, command, tmp_path
):
    assert run_cli(command, "--help").out.startswith(f"usage: casemate {command}")
    (tmp_path / "c.yaml").write_text(run_cli(command, "--print_config").out)
    assert get_cli_config(command, "--config", "c.yaml") == get_cli_config(command)


def test_cli_accepts_every_registered_entry(run_cli):
    flags = {"method": "--method", "addon": "--addons", "model": "--model", "attack": "--attack"}
    for entry in json.loads(run_cli("list", "--json").out):
        if flag := flags.get(entry["kind"]):
            command = "audit" if entry["kind"] == "attack" else "harden"
            assert run_cli(command, flag, entry["id"], "--print_config").status == 0, entry


def test_audit_options_come_from_its_signature(get_cli_config):
    python_only = set(inspect.signature(audit).parameters) - set(get_cli_config("audit"))
    assert python_only == {"trained_on", "shard", "model_options"}


def test_component_options_are_parsed_by_type(get_cli_config):
    flags = "--method.beta 2 --method trades --model wide-resnet --model.depth=34 --batch_size 8"
    values = get_cli_config(
        "harden", *flags.split(), "--addons", "awp", "ema", "--ema.decay", "0.9"
    )
    expected = {"method.beta": 2.0, "model.depth": 34, "batch_size": 8, "ema.decay": 0.9}
    assert values.items() >= expected.items()


def test_flags_override_the_config_file(get_cli_config, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "method: {id: trades, beta: 3, steps: 4}\nlearning-rate: 1e-3\nout: '2024'\n",
        encoding="utf-16",
    )
    values = get_cli_config("harden", "--method.steps", "5", "--config", "c.yaml")
    expected = {"method.beta": 3.0, "method.steps": 5, "learning_rate": 0.001, "out": "2024"}
    assert values.items() >= expected.items()
    assert "method.beta" not in get_cli_config("harden", "--config", "c.yaml", "--method", "pgd-at")


@pytest.mark.parametrize(
    ("tokens", "expected"), [("10m", 600), ("1h30m", 5400), ("1.5 min", 90), ("45", 45)]
)
def test_durations_accept_units(get_cli_config, tokens, expected):
    assert get_cli_config("harden", "--budget", tokens)["budget"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hardn", "must be one of harden"),
        ("harden --epoch 3", "did you mean --epochs?"),
        ("harden --epochs three", "--epochs must be an integer, got 'three'"),
        ("harden --epochs", "--epochs has no value"),
        ("harden stray", "stray"),
        ("harden --method trade", "did you mean 'trades'"),
        ("harden --method trades --method.gamma 1", "--method.beta"),
        ("harden --method trades --method.beta -1", "beta must be a finite number >= 0, got -1"),
        ("harden --addons emma", "did you mean 'ema'"),
        ("harden --budget 1h30", "1h30m"),
        ("harden --budget 1:30", "1h30m"),
        ("harden --threat linf:8", "8/255"),
        ("harden --data nowhere", "nowhere"),
        ("harden --fail-under 40", "from 0 to 1"),
        ("harden --audit.limit 0", "limit must be an integer >= 1, got 0"),
        ("harden --config absent.yaml", "absent.yaml"),
        (f"audit {'x' * 300}", "not a run"),
        (f"harden --out {'x' * 300}", "too long"),
        ("audit ~no-such-user/run", "./~name"),
        ("audit", "--model, --data, --threat"),
        ("audit nowhere", "not a run"),
        ("audit --attack.steps 3", "choose"),
        ("attack", "--out"),
        ("predict runs/a", "files"),
        ("list things", "must be one of"),
    ],
)
def test_main_reports_bad_input_in_one_line_and_writes_nothing(
    run_invalid_cli, tmp_path, arguments, message
):
    assert message in run_invalid_cli(*arguments.split())
    assert not [path for path in tmp_path.rglob("[!.]*") if path.is_file()]


@pytest.mark.parametrize(
    ("command", "text", "expected"),
    [
        ("harden", "out: 2024-01-02\ndata: 007", {"out": "2024-01-02", "data": "007"}),
        ("harden", "addons: ema\nbf16: no", {"addons": ["ema"], "bf16": False}),
        ("harden", "addons:\nepochs:", {"addons": [], "epochs": None}),
        ("audit", "classes: [no, yes, 01]", {"classes": ["no", "yes", "01"]}),
    ],
)
def test_config_values_are_parsed_by_option_type(get_cli_config, tmp_path, command, text, expected):
    (tmp_path / "c.yaml").write_text(text)
    assert get_cli_config(command, "--config", "c.yaml").items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no options"),
        ("- 1", "holds no options"),
        ("epochs: [", "line 1"),
        ("audit:\n\tlimit: 3", "line 2"),
        ("batch_size: 3\nbatch-size: 4", "batch_size, on line 2 of c.yaml, is given twice"),
        ("method:\nmethod.beta: 6", "method, on line 1 of c.yaml, must be a name, got an empty"),
        ("epoch: 3", "--epochs"),
        ("epochs: many", "many"),
        ("method: 3", "no method '3'"),
        ("addons: [{id: ema}]", "each a name"),
        ("seed: !!python/object/apply:os.mkdir [ran]", "line 1"),
        ("optimiser: {class_path: os.mkdir, init_args: {path: ran}}", "no option"),
    ],
)
def test_config_rejects_bad_yaml_without_running_it(run_invalid_cli, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert message in run_invalid_cli("harden", "--config", "c.yaml", "--print_config")
    assert not (tmp_path / "ran").exists()


def test_config_rejects_a_run_record(run_invalid_cli, trained_run):
    assert "run's record" in run_invalid_cli("harden", "--config", trained_run / "run.json")


def test_list_shows_the_catalogue(run_cli):
    listed = json.loads(run_cli("list", "--json", "methods").out)
    assert [entry["id"] for entry in listed] == [entry.id for entry in list_entries("method")]
    assert all(entry.keys() >= {"id", "kind", "summary", "paper"} for entry in listed)
    assert len(run_cli("list").out.splitlines()) == 1 + len(list_entries())
