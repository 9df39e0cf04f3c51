"""`harden` in real processes: resuming after SIGKILL, and on two ranks."""

import itertools
import json
import signal
import time

import pytest
import support.training_jobs as jobs
import torch
from support.cluster import TIMEOUT_SECONDS, get_forkserver_context
from support.training import build_small_net

import casemate as cm

pytestmark = pytest.mark.usefixtures("require_forkserver")


@pytest.fixture(scope="module")
def start_process():
    """Yield a function that starts a job in a new process, which is killed on teardown."""
    context = get_forkserver_context()
    processes = []

    def start_process(job, *arguments):
        processes.append(context.Process(target=job, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()


def wait_for_exit(process):
    process.join(TIMEOUT_SECONDS)
    return process.exitcode


def read_weights(directory):
    return [(directory / name).read_bytes() for name in ("model.safetensors", "last.safetensors")]


def read_logged_epochs(directory):
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["epoch"] for line in lines]


@pytest.fixture(scope="module")
def uninterrupted_directory(start_process, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    assert wait_for_exit(start_process(jobs.train_model, directory)) == 0
    return directory


def test_harden_resumes_exactly_after_a_kill_during_any_write(
    start_process, uninterrupted_directory, tmp_path
):
    for write_index in itertools.count():
        directory = tmp_path / str(write_index)
        if (
            exit_code := wait_for_exit(
                start_process(jobs.train_until_write, directory, write_index)
            )
        ) == 0:
            break
        assert exit_code == -signal.SIGKILL
        assert wait_for_exit(start_process(jobs.train_model, directory)) == 0
        assert read_weights(directory) == read_weights(uninterrupted_directory)
        assert {path.name for path in directory.iterdir()} == {
            p.name for p in uninterrupted_directory.iterdir()
        }
        assert (
            read_logged_epochs(directory) == read_logged_epochs(uninterrupted_directory) == [1, 2]
        )
    assert write_index > 8


def test_harden_resumes_exactly_after_kills_during_training(
    start_process, uninterrupted_directory, tmp_path
):
    def get_checkpoint_mtimes():
        return [path.stat().st_mtime_ns for path in tmp_path.glob("resume.safetensors")]

    for delay in (0.0, 0.004):
        previous_mtimes, process = (
            get_checkpoint_mtimes(),
            start_process(jobs.train_model, tmp_path),
        )
        while process.is_alive() and get_checkpoint_mtimes() == previous_mtimes:
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
        wait_for_exit(process)
    assert wait_for_exit(start_process(jobs.train_model, tmp_path)) == 0
    assert read_weights(tmp_path) == read_weights(uninterrupted_directory)


def test_harden_on_two_ranks_resumes_exactly_and_matches_a_single_process(start_process, tmp_path):
    processes = [start_process(jobs.train_as_rank, tmp_path, rank) for rank in range(2)]
    assert [wait_for_exit(process) for process in processes] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first["resumed"], first["uninterrupted"], rtol=0, atol=0)
    assert read_logged_epochs(tmp_path / "run") == [1, 2]
    stored = cm.load(tmp_path / "run", build_small_net())
    torch.testing.assert_close(stored.state_dict(), first["resumed"], rtol=0, atol=0)
    single_process_run = jobs.train_linear_model()
    torch.testing.assert_close(first["linear"], single_process_run.model.state_dict())
    assert first["metrics"]["clean"] == pytest.approx(
        single_process_run.history.epochs[0].metrics["clean"]
    )
