"""Runners for the documentation's code blocks, by language."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

from docs.pages import ROOT, is_benchmark, parse_commands
from docs.workspace import create_referenced_files
from torch.distributed.run import parse_args as parse_torchrun

from casemate import cli
from casemate.data.reading import read_examples
from docs import synthetic_data

# Flags that shorten a slow example script.
EXAMPLE_FLAGS = {"spheres.py": "--dimensions 8 16 --examples 200 --walks 4"}


def run_block(block, variables):
    assert block.language in LANGUAGE_RUNNERS, (
        f"A fence's language must be one of {', '.join(LANGUAGE_RUNNERS)}"
    )
    LANGUAGE_RUNNERS[block.language](block, variables)


def run_python(block, variables):
    create_referenced_files(block.code)
    # The blank lines give a traceback the page's own line numbers.
    exec(compile("\n" * block.line + block.code, block.page, "exec"), variables)


def run_shell(block, _):
    # The benchmarks have tests of their own.
    for argv in parse_commands(block.code):
        if not is_benchmark(argv):
            run_command(argv)


def run_command(argv):
    program, *arguments = argv
    assert program in PROGRAM_RUNNERS, (
        f"The tests cannot run {program}; move the command out of the block"
    )
    create_referenced_files(shlex.join(argv))
    PROGRAM_RUNNERS[program](arguments)


def run_casemate(arguments):
    # A model trained for one or two steps may be below the --fail-under threshold.
    allowed_statuses = (0, 1) if "--fail-under" in arguments else (0,)
    assert cli.main(arguments) in allowed_statuses, shlex.join(["casemate", *arguments])


def run_torchrun(arguments):
    """Parse torchrun's options, and run the job in this process."""
    parsed = parse_torchrun(arguments)
    assert (parsed.module, parsed.training_script) == (True, "casemate")
    run_casemate(parsed.training_script_args)


def run_make(arguments):
    dry_run = subprocess.run(["make", "-n", "-C", ROOT, *arguments], capture_output=True, text=True)
    assert dry_run.returncode == 0, dry_run.stderr
    for command in re.findall(r"(?m)^\S*/bin/(casemate .*)$", dry_run.stdout):
        run_command(shlex.split(command))


def run_script(arguments):
    script = ROOT / arguments[0]
    extra_flags = EXAMPLE_FLAGS.get(script.name, "").split()
    with mock.patch.object(sys, "argv", [*arguments, *extra_flags]):
        runpy.run_path(str(script), run_name="__main__")


def run_config(block, _):
    create_referenced_files(block.code)
    Path("block.yaml").write_text(block.code)
    run_casemate(["harden", "--config", "block.yaml", "--out", "runs/block"])


def read_image_manifest(block, _):
    Path("block.csv").write_text(block.code)
    for name in re.findall(r"[\w/]+\.(?:jpg|png)", block.code):
        synthetic_data.write_image(Path(name))
    assert len(read_examples("block.csv"))


def check_json_keys(block, _):
    """Assert that a JSON file written to the workspace has every key of `block`."""
    create_referenced_files("runs/a")
    documents = [file.read_text("utf-8") for file in Path().rglob("*.json")]
    documents += [file.read_text("utf-8").splitlines()[0] for file in Path().rglob("*.jsonl")]
    key_paths = _collect_key_paths(json.loads(block.code))
    assert any(key_paths <= _collect_key_paths(json.loads(text)) for text in documents), (
        "No file has these keys"
    )


def _collect_key_paths(value, prefix=()):
    items = value.items() if isinstance(value, dict) else ()
    return {prefix}.union(*(_collect_key_paths(child, (*prefix, key)) for key, child in items))


PROGRAM_RUNNERS = {
    "casemate": run_casemate,
    "torchrun": run_torchrun,
    "make": run_make,
    "python": run_script,
}
LANGUAGE_RUNNERS = {
    "python": run_python,
    "sh": run_shell,
    "yaml": run_config,
    "csv": read_image_manifest,
    "json": check_json_keys,
    "text": lambda block, _: None,
}
