"""Runs every documented benchmark command on a few synthetic examples.

The measured values are not checked.
"""

import multiprocessing
import os
import re
import shlex
import sys
from importlib import import_module
from unittest import mock

import pytest
import torch
from docs.pages import PAGES, ROOT, extract_benchmark_commands
from docs.workspace import create_referenced_files

pytestmark = pytest.mark.filterwarnings("ignore")

DOCUMENTED_COMMANDS = sorted(
    {shlex.join(words[2:]) for page in PAGES for words in extract_benchmark_commands(page)}
)
# The docs mention these as variants of a documented command.
VARIANTS = [
    "benchmarks.audit --folder DATA --models mnist_fgsm --extras --json audit.json",
    "benchmarks.training epoch cifar10_train.npz cifar10_test.npz",
    "benchmarks.training overhead cifar10_train.npz cifar10_test.npz",
]
PEERS = {"adv_lib", "art", "foolbox", "matplotlib", "pyautoattack", "textattack", "torchattacks"}
PEERS |= {"nltk"}  # TextAttack brings it.

# Options appended to each command that matches the pattern. They override the documented ones.
SMALL_OPTIONS = {
    "attacks": "--only fgsm --scale 0.01",
    "audio_defences": "--examples 2 --only none band-pass noise-flood",
    "audit": "--examples 8",
    "audit$": "--models fashion_gelu fashion_pgd_l2",
    "certify": "--examples 2 --draws 400",
    "defences": "--examples 4 --only distill bit-depth",
    "detectors": "--examples 4 --only kde",
    "calls": "--models fashion_gelu --examples 8",
    "gpu": "--no-tests --no-compile --device cpu --examples 4",
    "leaderboard": "--only fast rst --jobs 1",
    "memory": "--images 40",
    "processes": "--trained 16 --batches 16 --audited 8",
    "published_defenses": "--only importance_masking",
    "purifiers": "--examples 2 --only none dae",
    "rewrites": "--count 3 --examples 4",
    "scale": "--digits 4 --photos 2",
    "speech": "--steps 2",
    "table6": "--attack 2 1 1",
    "table6 cifar-full": "--rows 7",
    "table_reading": "--rows 200",
    "text": "--sentences 2",
    "timing": "--only fgsm fast jpeg kde --sizes small --scale 0.25 --no-peers --out timing",
    "training": "--seeds 0 --limit 40",
    "unlabelled": "--seeds 0",
}
# Sizes that are part of a benchmark's protocol, and so have no flag.
CONSTANTS = {
    "audio_defences": {"audio_defences.STEPS": 2},
    # Run the reference attack regardless of the model's accuracy.
    "defences": {"defences.BROKEN_ACCURACY": -1},
    "detectors": {
        "detectors.ATTACKED_EXAMPLES": 10,
        "detectors.MMD_BATCH": 5,
        "detectors.MMD_TRIALS": 2,
        "detector_attacks.STEPS": 2,
    },
    "leaderboard": {"leaderboard.evaluation.TRAINING_EXAMPLES": 40},
    "memory": {"memory.SIDE": 8},
    "published_defenses": {"published_defenses.case.EXAMPLE_COUNT": 4},
    "purifiers": {"purifiers.STEPS": 2},
    "unlabelled": {"unlabelled.LABEL_COUNT": 20},
}
# Models that a benchmark downloads, and its command does not name.
IMPLICIT_MODELS = {
    "speech": "facebook/wav2vec2-base-960h",
    "text": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


@pytest.fixture
def fresh_benchmarks(workspace):
    """Isolate the benchmark modules, which build attacks and caches under the test's limits."""

    def unload_modules():
        names = [name for name in sys.modules if name.partition(".")[0] == "benchmarks"]
        return {name: sys.modules.pop(name) for name in names}

    original_modules = unload_modules()
    with mock.patch.dict(os.environ):
        yield
    unload_modules()
    sys.modules.update(original_modules)


@pytest.fixture
def forked(monkeypatch):
    """Use fork, which inherits the limits and imports. The parent must be single-threaded."""
    if sys.platform != "linux" or torch.accelerator.is_available():
        pytest.skip("This benchmark starts processes, which are kept small only by forking")
    threads, fork = torch.get_num_threads(), multiprocessing.get_context("fork")
    torch.set_num_threads(1)
    monkeypatch.setattr(multiprocessing, "get_context", lambda method=None: fork)
    yield
    torch.set_num_threads(threads)


def shorten_autoattack(patch):
    def set_short_version(peer, *arguments, **options):
        set_version(peer, *arguments, **options)
        peer.apgd.n_iter = peer.apgd_targeted.n_iter = peer.fab.n_iter = peer.square.n_queries = 3

    if library := sys.modules.get("pyautoattack"):
        set_version = library.AutoAttack._set_version
        patch.setattr(library.AutoAttack, "_set_version", set_short_version)


@pytest.mark.usefixtures("fresh_benchmarks")
@pytest.mark.parametrize("command", [*DOCUMENTED_COMMANDS, *VARIANTS])
@pytest.mark.slow
def test_benchmark_command_prints_measurements(command, request, monkeypatch, capsys):
    module, *arguments = shlex.split(command)
    short_command = command.removeprefix("benchmarks.")
    name = short_command.split()[0]
    if name in ("leaderboard", "memory", "processes", "scale", "table_reading"):
        request.getfixturevalue("forked")
    for pattern, options in SMALL_OPTIONS.items():
        arguments += options.split() if re.match(rf"{pattern}\b", short_command) else []
    create_referenced_files(f"{command} {IMPLICIT_MODELS.get(name, '')}")
    is_package = (ROOT / "benchmarks" / name).is_dir()
    try:
        main = import_module(f"{module}.__main__" if is_package else module).main
        for constant, value in CONSTANTS.get(name, {}).items():
            monkeypatch.setattr(f"benchmarks.{constant}", value)
        shorten_autoattack(monkeypatch)
        main(arguments)
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] not in PEERS:
            raise
        pytest.skip(f"The peer {error.name} is not installed")
    assert re.search(r"\d\.\d|\d%", capsys.readouterr().out)


def test_docs_include_a_command_for_every_benchmark():
    programs = [
        file.parent if file.stem == "__main__" else file
        for file in (ROOT / "benchmarks").rglob("*.py")
        if '__name__ == "__main__"' in file.read_text("utf-8")
    ]
    documented = {command.split()[0] for command in DOCUMENTED_COMMANDS}
    assert {f"benchmarks.{program.stem}" for program in programs} == documented
