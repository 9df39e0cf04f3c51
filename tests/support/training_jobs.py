"""Training jobs that the crash and multi-process tests run in worker processes."""

import itertools
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

import casemate as cm
from casemate.data.examples import InMemory, Splits
from support.cluster import join_process_group
from support.training import build_linear_net, build_small_net, generate_blobs


def train_model(directory, **options):
    torch.set_num_threads(1)
    recipe = {"method": cm.methods.Free(replays=2), "addons": ["awp", "ema"], "augment": "flip"}
    options = recipe | {"epochs": 2, "batch_size": 40, "checkpoint_every": 0} | options
    return cm.harden(build_small_net(), generate_blobs(100), "linf:0.03", out=directory, **options)


def train_until_write(directory, fatal_write_index):
    """Train, and kill this process halfway through the file write `fatal_write_index`."""
    write_indices, fsync = itertools.count(), os.fsync

    def sync_or_kill(descriptor):
        if next(write_indices) == fatal_write_index:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = sync_or_kill
    train_model(directory)


def train_linear_model():
    """Train a model whose result is independent of how batches are sharded."""
    options = {"method": "fgsm-at", "addons": ["awp"], "optimiser": "sgd", "bf16": False}
    splits = Splits(*[InMemory(*generate_blobs(60))] * 3)
    return cm.harden(build_linear_net(), splits, "linf:0.03", epochs=4, batch_size=60, **options)


class InjectedInterruptError(Exception):
    pass


class InterruptAddon(cm.methods.Addon):
    interrupt_step = None

    def feed(self, session, batch):
        if session.step == InterruptAddon.interrupt_step:
            raise InjectedInterruptError
        return batch


def train_as_rank(directory: Path, rank):
    join_process_group(directory, rank)
    linear, uninterrupted = train_linear_model(), train_model(None, addons=[InterruptAddon])
    InterruptAddon.interrupt_step = 3
    try:
        train_model(directory / "run", addons=[InterruptAddon])
    except InjectedInterruptError:
        # A run that restarts instead of resuming is interrupted at step 0.
        InterruptAddon.interrupt_step = 0
    resumed = train_model(directory / "run", addons=[InterruptAddon])
    timed = train_model(None, epochs=None, budget=0.3)
    runs = {"linear": linear, "uninterrupted": uninterrupted, "resumed": resumed, "timed": timed}
    results = {name: run.model.state_dict() for name, run in runs.items()}
    torch.save(results | {"metrics": linear.history.epochs[0].metrics}, directory / f"{rank}.pt")
    dist.destroy_process_group()
