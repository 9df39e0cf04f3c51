"""Process groups for tests, forked from a server that has already imported torch."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch import nn

from casemate.data.examples import InMemory, Splits
from casemate.runtime.randomness import fork_global_rng
from support.training import CPU, generate_blobs

LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TIMEOUT_SECONDS = 300


def get_forkserver_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["casemate.workflows.harden.api", "torch._dynamo"])
    return context


def configure_node(directory):
    """Restrict this process to the CPU, and make `directory` its working directory."""
    os.environ.update(LOOPBACK_ENVIRONMENT, CUDA_VISIBLE_DEVICES="")
    os.chdir(directory)
    torch.set_num_threads(1)


def join_process_group(directory, rank):
    """Join a two-process gloo group on the loopback interface, with a store in `directory`."""
    os.environ.update(LOOPBACK_ENVIRONMENT)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (directory / "rendezvous").as_uri(), rank=rank, world_size=2)


def _initialise_worker(directory, rank):
    configure_node(directory / str(rank))
    join_process_group(directory, rank)


class ProcessPair:
    """Two workers of one process group, reused across jobs, in separate working directories."""

    def __init__(self, directory):
        self.working_directories = [directory / str(rank) for rank in range(2)]
        for working_directory in self.working_directories:
            working_directory.mkdir()
        self.pools = [
            ProcessPoolExecutor(1, get_forkserver_context(), _initialise_worker, (directory, rank))
            for rank in range(2)
        ]

    def run(self, job, *arguments, **options):
        return [
            future.result(TIMEOUT_SECONDS) for future in self._submit_job(job, arguments, options)
        ]

    def collect_errors(self, job, *arguments, **options):
        return [
            future.exception(TIMEOUT_SECONDS)
            for future in self._submit_job(job, arguments, options)
        ]

    def _submit_job(self, job, arguments, options):
        return [pool.submit(job, *arguments, **options) for pool in self.pools]

    def close(self):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()


def build_smooth_net():
    """Build a deterministic float64 network that processes each example independently."""
    with fork_global_rng(0, CPU):
        layers = nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(128, 8)
        return nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 3)).double()


def build_blob_splits(count=35, shape=(1, 8, 8), dtype=torch.float64):
    x, y = generate_blobs(count + 12, shape)
    split_slices = slice(count), slice(count, -6), slice(-6, None)
    return Splits(*(InMemory(x[indices].to(dtype), y[indices]) for indices in split_slices))


def flatten_weights(module):
    return torch.cat([value.detach().double().flatten() for value in module.state_dict().values()])
