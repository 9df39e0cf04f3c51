from typing import NamedTuple

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from casemate.cli import main

COLOURS = {"blue": (60, 60, 200), "green": (60, 200, 60), "red": (200, 60, 60)}
QUICK_FLAGS = ["--epochs", "3", "--audit.effort", "quick", "--no-audit.curve"]


class CliResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """Run a command in this process, from an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        return CliResult(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run_command


@pytest.fixture
def run_invalid_cli(run_cli):
    """Run a command that must fail as bad input, and return its one-line error."""

    def run_command(*arguments):
        status, _, err = run_cli(*arguments)
        assert status == 2
        assert err.startswith("casemate: ")
        assert err.count("\n") == 1
        return err

    return run_command


@pytest.fixture
def get_cli_config(run_cli):
    """Return the settings that a command would run with."""

    def read_config(*arguments):
        status, out, _ = run_cli(*arguments, "--print-config")
        assert status == 0
        return yaml.safe_load(out)

    return read_config


@pytest.fixture(scope="session")
def quick_flags():
    return QUICK_FLAGS


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("data") / "photos", np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (directory / name).mkdir(parents=True)
        for number in range(30):
            pixels = random.integers(-40, 40, (8, 8, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(directory / name / f"{number}.png")
    return directory


@pytest.fixture(scope="session")
def trained_run(image_directory, tmp_path_factory):
    """A finished run on `image_directory`."""
    directory = tmp_path_factory.mktemp("runs") / "a"
    assert (
        main(["harden", "--data", str(image_directory), "--out", str(directory), *QUICK_FLAGS]) == 0
    )
    return directory


@pytest.fixture
def custom_model_flags(tmp_path):
    """Arguments naming a model that answers with the brightest channel: blue, green or red."""
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, gain=1):\n"
        "        super().__init__(3, 3, bias=False)\n"
        "        self.gain = gain\n"
        "    def forward(self, x):\n"
        "        return self.gain * super().forward(x.mean((2, 3)))\n"
    )
    torch.save({"net": {"module.weight": 10 * torch.eye(3).flip(0)}}, tmp_path / "net.pt")
    return ["--model", f"{tmp_path}/net.py:Net", "--weights", tmp_path / "net.pt"]
