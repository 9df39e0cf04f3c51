"""The copy of a model that attacks run on: the same function, made as fast as it tolerates."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.execution.copying import copy_module
from casemate.models.execution.fast_path import compute_logits_and_gradient, select_fast_path
from casemate.models.execution.modules import CallableModule, has_half_weights
from casemate.models.execution.state import freeze_module, restore_buffers_on_exit
from casemate.models.inspection.consistency import adapt_to_batch_sizes
from casemate.models.stages import use_stage_gradient
from casemate.models.surrogate.cpu_kernels import use_fast_cpu_backward
from casemate.models.surrogate.dequantisation import is_quantised
from casemate.models.surrogate.folding import can_fold, fold_batch_norms
from casemate.runtime.device import has_fast_bf16
from casemate.runtime.randomness import fork_global_rng

FOLDING_TOLERANCE = 1e-4
# The mean total variation distance of class probabilities that 16-bit rounding may explain.
UPCAST_TOLERANCE = 0.1
# One example would hide a reshape that mixes examples.
PROBE_BATCH_SIZE = 2

# A CPU is fastest while a chunk's activations stay near its cache.
CPU_CHUNK_BYTES = 2**25
ACCELERATOR_CHUNK_BYTES = 2**32
MIN_CHUNK_SIZE = 8
MAX_CHUNK_SIZE = 4096


@contextmanager
def open_fast_copy(
    classifier: Classifier, sample: Batch, *, bf16: bool = True, keep_signs: bool = False
) -> Iterator[Classifier]:
    """Yield `classifier` with a fast copy as its `module`, leaving the deployed model unchanged.

    `select_fast_path` describes `sample`, `bf16` and `keep_signs`.
    """
    deployed = classifier.deployed
    with freeze_module(deployed), restore_buffers_on_exit(deployed), ExitStack() as stack:
        classifier = adapt_to_batch_sizes(classifier, sample)
        classifier = classifier.replace(breaks_ties=is_quantised(deployed))
        if not isinstance(sample.inputs, Tensor):
            yield select_fast_path(classifier, sample, bf16=bf16)
            return
        bf16 = bf16 and has_fast_bf16(classifier.device)
        probe_batch = take_probe_batch(sample)
        classifier = _copy_and_fold(classifier, probe_batch, upcast=can_upcast(classifier, sample))
        stack.enter_context(use_stage_gradient(classifier.module, 0))
        trial_batch = sample if bf16 else probe_batch
        reference, graph_bytes = _measure_graph(classifier, trial_batch)
        if reference is None:
            classifier = classifier.replace_surrogate(backward="none")
        classifier = select_fast_path(
            classifier,
            trial_batch,
            bf16=bf16 and reference is not None,
            channels_last=classifier.module is not deployed,
            keep_signs=keep_signs,
            reference=reference,
        )
        if classifier.device.type == "cpu" and classifier.fast_path.channels_last:
            stack.enter_context(use_fast_cpu_backward(classifier.module))
        graph_bytes //= 2 if classifier.fast_path.bf16 else 1
        yield classifier.replace_chunk_size(choose_chunk_size(classifier, trial_batch, graph_bytes))


def take_probe_batch(sample: Batch) -> Batch:
    """Return the first `PROBE_BATCH_SIZE` examples of `sample`."""
    return sample.select(slice(0, PROBE_BATCH_SIZE))


def try_copy_module(module: nn.Module, *, upcast: bool = True) -> nn.Module:
    """Copy `module`, or else return it. `upcast` to float32 keeps gradients from underflowing."""
    # The copy of a function would still call the original's modules.
    if not isinstance(module, CallableModule):
        with suppress(Exception):  # A class may define a __deepcopy__ that fails.
            # torch.compile would compile again for every new batch size.
            duplicate = copy_module(getattr(module, "_orig_mod", module))
            return duplicate.float() if upcast and has_half_weights(duplicate) else duplicate
    return module


def can_upcast(classifier: Classifier, sample: Batch) -> bool:
    """Return whether `classifier` has 16-bit weights, and scores `sample` alike in float32."""
    if not has_half_weights(classifier.deployed):
        return False

    def compute_probabilities(module: nn.Module) -> Tensor:
        with fork_global_rng(0, classifier.device):
            return classifier.replace(deployed=module).scores(sample).float().softmax(-1)

    expected = compute_probabilities(classifier.deployed)
    with suppress(Exception):  # The model's own code may cast its input to 16 bits.
        actual = compute_probabilities(try_copy_module(classifier.deployed))
        return bool((actual - expected).abs().sum(-1).mean() / 2 <= UPCAST_TOLERANCE)
    return False


def choose_chunk_size(classifier: Classifier, sample: Batch, graph_bytes: int) -> int:
    """Return how many examples to send at once, if the graph of `sample` takes `graph_bytes`."""
    limit = CPU_CHUNK_BYTES if classifier.device.type == "cpu" else ACCELERATOR_CHUNK_BYTES
    # A large model needs enough examples to amortise reading its weights.
    limit = max(limit, 2 * sum(weight.nbytes for weight in classifier.module.parameters()))
    size = 2 ** round(math.log2(limit * len(sample) / (graph_bytes + sample.x.nbytes)))
    return int(min(max(size, MIN_CHUNK_SIZE), MAX_CHUNK_SIZE))


def _copy_and_fold(classifier: Classifier, sample: Batch, *, upcast: bool) -> Classifier:
    duplicate = classifier.replace(module=try_copy_module(classifier.deployed, upcast=upcast))
    if duplicate.module is classifier.deployed or not can_fold(duplicate.module):
        return duplicate

    with suppress(Exception):  # The model's own code may read a batch norm's attributes.
        with fork_global_rng(0, classifier.device):
            expected = fold_batch_norms(duplicate, sample)
        with torch.no_grad(), fork_global_rng(0, classifier.device):
            error = (duplicate.logits(sample) - expected).abs().max()
        if error <= FOLDING_TOLERANCE * expected.std(-1).mean():
            return duplicate
    return classifier.replace(module=try_copy_module(classifier.deployed, upcast=upcast))


def _measure_graph(
    classifier: Classifier, sample: Batch
) -> tuple[tuple[Tensor, Tensor] | None, int]:
    """Return the logits and gradient on `sample`, and the bytes of saved activations."""
    weight_shapes = {weight.shape for weight in classifier.module.parameters()}
    graph_bytes = 0

    def count_bytes(tensor: Tensor) -> Tensor:
        nonlocal graph_bytes
        if tensor.shape not in weight_shapes and tensor.shape[::-1] not in weight_shapes:
            graph_bytes += tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count_bytes, lambda tensor: tensor):
        reference = compute_logits_and_gradient(classifier, sample)
    # torch.func raises under those hooks.
    return reference or compute_logits_and_gradient(classifier, sample), graph_bytes
