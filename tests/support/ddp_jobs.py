"""Worker function for the test of `AdversarialLoss` under DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import casemate as cm
from support.cluster import join_process_group
from support.training import THREAT, build_small_net, generate_blobs


def flatten_gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def compute_rank_gradients(directory, rank):
    """Save each step's gradient for this rank's batch, without and with the DDP wrapper."""
    join_process_group(directory, rank)
    x, y = (tensor[rank::2] for tensor in generate_blobs(24))
    method = cm.methods.Trades(steps=2, batch_statistics=True)
    gradients = {}
    for name, model in (
        ("alone", build_small_net()),
        ("shared", DistributedDataParallel(build_small_net())),
    ):
        criterion, steps = cm.AdversarialLoss(method, THREAT, seed=0), []
        for _ in range(3):
            model.zero_grad()
            criterion(model, x, y).backward()
            steps.append(flatten_gradients(model))
            with torch.inference_mode():
                criterion(model.eval(), x, y)
            model.train()
        gradients[name] = torch.stack(steps)
    torch.save(gradients, directory / f"{rank}.pt")
    dist.destroy_process_group()
