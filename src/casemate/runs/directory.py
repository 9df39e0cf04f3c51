"""The lock, the identity check and the tensor files of a run directory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from casemate.defenses.pipeline.storage import FINGERPRINTS_FILE
from casemate.engine.state_serialisation import StateTree, pack_state, unpack_state
from casemate.models.loading.weights import load_weights
from casemate.runs.load_limits import require_self_contained
from casemate.runs.record import RECORD_FILE, RESUME_FILE, RunRecord, translate_read_errors
from casemate.runtime import output_directory as output
from casemate.runtime.checkpoints import CheckpointStore
from casemate.runtime.files import write_atomically
from casemate.runtime.ranks import Ranks

BASELINE_DIRECTORY = "standard"
CHECKPOINT_NAME = Path(RESUME_FILE).stem
STRUCTURE_KEY = "structure"
# A run's identity is the `recipe` and `digests` of its record, and so is replaced with it.
RUN_OUTPUT = output.OutputKind("run", "a run", (RECORD_FILE,), lock_file=".lock")


@contextmanager
def lock_run_directory(directory: Path | None, ranks: Ranks) -> Iterator[RunRecord | None]:
    """Lock `directory`, if any, in the main process, and yield its record on all `ranks`."""
    with ExitStack() as stack:
        enter = stack.enter_context
        yield ranks.run_on_main(lambda: enter(_lock_run(directory))) if directory else None


@contextmanager
def _lock_run(path: Path) -> Iterator[RunRecord | None]:
    """Lock `path`, which must be empty or hold a run."""
    if path.is_dir() and find_run_record(path) is None:
        # A purifier's run trains its classifier before it writes anything of its own.
        baseline = output.OutputDirectory(path / BASELINE_DIRECTORY, RUN_OUTPUT)
        has_baseline = baseline.is_finished or baseline.lock_path.exists()
        allowed = (BASELINE_DIRECTORY,) * has_baseline
        output.OutputDirectory(path, RUN_OUTPUT).require_no_other_files(allowed)
        require_self_contained(path)
    with output.open_output_directory(path, RUN_OUTPUT):
        yield find_run_record(path)


def find_run_record(directory: Path) -> RunRecord | None:
    """Read the record in `directory`, or return None if it has none."""
    return RunRecord.read(directory) if (directory / RECORD_FILE).exists() else None


def require_same_run(directory: Path, stored: RunRecord, current: RunRecord) -> None:
    """Raise `OutputConflictError` if the run `stored` in `directory` differs from `current`."""
    keys, prefix = output.list_differences(stored.digests, current.digests), output.FUNCTION_PREFIX
    inputs = [f"different {key}" for key in keys if not key.startswith(prefix)]
    functions = (key.removeprefix(prefix) for key in keys if key.startswith(prefix))
    code = [f"different model or training code: {function}" for function in functions]
    options = [
        f"{name} {stored.recipe.get(name)!s:.70}, not {value!s:.70}"
        for name, value in current.recipe.items()
        if not _is_same_option(stored.recipe.get(name), value)
    ]
    # Other data changes the defaults, and another seed changes the splits and the weights.
    seeds = [text for text in options if text.startswith("seed")]
    if differences := seeds + inputs + options + code:
        raise output.OutputConflictError(
            f"{directory} holds another run ({differences[0]}); choose another output directory, "
            "or delete that one."
        )


def _is_same_option(stored: object, current: object) -> bool:
    """Compare options. A component may have gained fields since the run was stored."""
    if isinstance(stored, dict) and isinstance(current, dict) and "id" in stored:
        return stored.items() <= current.items()
    return stored == current


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write `tensors` atomically to the safetensors file `path`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read the safetensors file `path`, reporting any error as damage to it."""
    with translate_read_errors(path):
        return safetensors.torch.load_file(path)


def load_stored_weights(module: nn.Module, weights: Path) -> None:
    """Load the file `weights` into `module`."""
    read_tensors(weights)  # Rejects every format but safetensors, such as a pickle.
    load_weights(module, weights)


def read_fingerprints(directory: Path) -> dict[str, Tensor]:
    """Read the fingerprints of the examples that the run in `directory` used, by split."""
    path = directory / FINGERPRINTS_FILE
    splits = read_tensors(path)
    with translate_read_errors(path):
        are_hashes = all(t.ndim == 1 and t.dtype == torch.long for t in splits.values())
        if "train" not in splits or not are_hashes:
            raise ValueError("it holds no lists of hashes")
    return splits


def write_checkpoint(directory: Path, record: RunRecord, state: StateTree) -> None:
    """Write `record` and then `state`, so that a non-empty `directory` always has a record."""
    record.write(directory)
    structure, tensors = pack_state(state)
    # One file for both, so that they are replaced together.
    text = torch.frombuffer(bytearray(structure.encode()), dtype=torch.uint8)
    CheckpointStore(directory).save(CHECKPOINT_NAME, tensors | {STRUCTURE_KEY: text})


def read_checkpoint(directory: Path) -> StateTree | None:
    """Read the training state in `directory`, or return None if it has no checkpoint."""
    checkpoints = CheckpointStore(directory)
    if not checkpoints.contains(CHECKPOINT_NAME):
        return None
    with checkpoints.open(CHECKPOINT_NAME) as (tensors, _):
        return unpack_state(tensors[STRUCTURE_KEY].numpy().tobytes().decode(), tensors)
