"""The command line: dispatches a command and turns errors into exit statuses."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from casemate.cli.usage import COMMANDS, format_usage
from casemate.errors import CasemateError, require_choice, summarise_error
from casemate.version import __version__

RESUMABLE_COMMANDS = ("harden", "audit", "attack", "certify", "compare")
# Under torchrun, all other commands run in the main process only.
DISTRIBUTED_COMMANDS = ("harden", "audit", "compare")

EXIT_BAD_INPUT = 2
# What a shell reports for a process ended by SIGINT and by SIGPIPE.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status.

    Args:
        arguments: The command's name and its arguments; by default `sys.argv[1:]`.
    """
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_error(f"warning: {message}")
            status = _dispatch_command(name, rest)
        sys.stdout.flush()
    except CasemateError as error:
        _print_error(str(error))
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        hint = "; the same command resumes from what its output directory holds"
        print(f"casemate: interrupted{hint * (name in RESUMABLE_COMMANDS)}.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would raise a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (OSError, MemoryError, RuntimeError) as error:
        if (remedy := _suggest_remedy(error)) is None:
            raise
        _print_error(f"{summarise_error(error)[:200].rstrip('.')}; {remedy}")
        return EXIT_BAD_INPUT
    return status


def _dispatch_command(name: str, arguments: list[str]) -> int:
    if name in ("-h", "--help", "--version"):
        print(f"casemate {__version__}" if name == "--version" else format_usage())
        return 0
    require_choice("The command", name, COMMANDS)
    command = _import_command(name)
    from casemate.cli.parser.arguments import EarlyExit
    from casemate.runtime.ranks import is_non_main_process

    if name not in DISTRIBUTED_COMMANDS and is_non_main_process():
        return 0
    try:
        return int(command.run_command(arguments))
    except EarlyExit:
        return 0


def _import_command(command: str) -> ModuleType:
    """Import with garbage collection paused, as torch's import creates only permanent objects."""
    name = f"casemate.cli.commands.{command}_command"
    if "torch" in sys.modules:
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _suggest_remedy(error: Exception) -> str | None:
    """Return a remedy for a path, disk or memory error; None for any other error."""
    from casemate.runtime.device import is_out_of_memory
    from casemate.runtime.files import find_disk_full_error

    if find_disk_full_error(error):
        return "a disk is full; free space for the output and for temporary files (TMPDIR)."
    if is_out_of_memory(error):
        return "use a smaller batch, model or size."
    if "home directory" in str(error):
        return "write a path that begins with ~ as ./~name."
    return "check the path and its permissions." if getattr(error, "filename", None) else None


def _print_error(message: str) -> None:
    from casemate.cli.output import print_diagnostic

    print_diagnostic(f"casemate: {message}")
