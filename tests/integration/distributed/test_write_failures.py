"""A full disk, simulated at each file write in turn."""

import errno
import itertools
import os
import stat
from pathlib import Path
from unittest import mock

import pytest
from support.models import build_linear_task
from support.training import THREAT, build_small_net, generate_blobs

import casemate as cm
from casemate.engine.state_serialisation import hash_state
from casemate.evaluation import result_store
from casemate.runs.directory import read_checkpoint
from casemate.runtime.files import write_text

pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")
DISK_FULL_ERROR = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run_harden(directory):
    options = {"epochs": 1, "batch_size": 12, "checkpoint_every": 0, "validation_size": 4}
    run = cm.harden(
        build_small_net(), generate_blobs(45), THREAT, method="fast", out=directory, **options
    )
    return hash_state(run.model.state_dict())


def run_audit(directory):
    model, x, y = build_linear_task(count=64)
    return cm.audit(model, (x, y), "linf:0.01", effort="quick", out=directory).robust.tolist()


def run_until_disk_full(job, directory, failing_write_index):
    """Fail each write from `failing_write_index` on, and return the error message or None."""
    write_indices, real_fsync = itertools.count(), os.fsync

    def sync_or_fail(descriptor):
        if (
            stat.S_ISREG(os.fstat(descriptor).st_mode)
            and next(write_indices) >= failing_write_index
        ):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            raise DISK_FULL_ERROR
        real_fsync(descriptor)

    with mock.patch.object(os, "fsync", sync_or_fail):
        try:
            job(directory)
        except cm.CasemateError as error:
            return str(error)
    return None


@pytest.mark.parametrize(("job", "min_write_count"), [(run_harden, 9), (run_audit, 4)])
@pytest.mark.parametrize("process_count", [1, 2])
def test_job_reports_a_failed_write_and_resumes_exactly(
    job, min_write_count, process_count, request, tmp_path
):
    run = (
        request.getfixturevalue("process_pair").run if process_count == 2 else lambda f, *a: [f(*a)]
    )
    expected, steps = run(job, tmp_path / "uninterrupted"), []
    for write_index in itertools.count():
        directory = tmp_path / str(write_index)
        errors = run(run_until_disk_full, job, directory, write_index)
        if not any(errors):
            break
        assert all(
            str(e).startswith("Cannot write") and DISK_FULL_ERROR.strerror in e for e in errors
        )
        assert not list(directory.rglob("*.partial"))
        checkpoint = read_checkpoint(directory)
        steps.append(checkpoint["session"]["counters"]["step"] if checkpoint else 0)
        assert run(job, directory) == expected
    assert write_index >= min_write_count
    assert steps == sorted(steps) and (steps[-1] > 1 or job is run_audit)


def test_write_text_syncs_the_file_before_renaming_it(tmp_path):
    events, path = [], tmp_path / "file"

    def record_sync(descriptor):
        events.append(
            ("directory" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file", path.exists())
        )

    with mock.patch.multiple(os, fsync=record_sync, fdatasync=record_sync, create=True):
        write_text(path, "text")
    assert events == [("file", False), ("directory", True)]


def test_audit_reports_no_disk_space_for_adversarial_inputs(monkeypatch, tmp_path):
    monkeypatch.setattr(result_store, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(
        os, "posix_fallocate", mock.Mock(side_effect=DISK_FULL_ERROR), raising=False
    )
    with pytest.raises(cm.CasemateError, match="free space"):
        run_audit(tmp_path)


def test_harden_rejects_a_checkpoint_that_only_another_node_has(process_pair):
    assert all(process_pair.run(run_until_disk_full, run_harden, Path("moved"), 4))
    (process_pair.working_directories[0] / "moved").rename(
        process_pair.working_directories[1] / "moved"
    )
    assert all(
        "--node-rank 0" in str(error) for error in process_pair.collect_errors(run_harden, "moved")
    )
