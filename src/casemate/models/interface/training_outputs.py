"""Models whose output in training mode has another structure than in evaluation mode.

A YOLO classifier adds probabilities in evaluation mode, and an auxiliary head adds its logits in
training mode. A forward hook rearranges the training output, so that one `select` serves both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten


@dataclass(frozen=True)
class TrainingOutputHook:
    """Gives a training output the structure of an evaluation output.

    Attributes:
        sources: For each leaf of the evaluation output, the index of its leaf in the training
            output and whether that needs a softmax; None if training does not compute it.
    """

    training_structure: TreeSpec
    evaluation_structure: TreeSpec
    sources: tuple[tuple[int, bool] | None, ...]

    def __call__(self, module: nn.Module, _: Any, output: Any) -> Any:
        leaves, structure = tree_flatten(output)
        if not module.training or structure != self.training_structure:
            return output
        arranged = [s and _convert_logits(leaves[s[0]], s[1]) for s in self.sources]
        return tree_unflatten(arranged, self.evaluation_structure)

    def __deepcopy__(self, _: dict[int, Any]) -> "TrainingOutputHook":
        return self


def build_output_hook(run: Callable[[bool], Any]) -> TrainingOutputHook | None:
    """Build the hook, if one is needed. `run(training)` calls the model with gradients."""
    evaluation_leaves, evaluation_structure = tree_flatten(run(False))
    training_leaves, training_structure = tree_flatten(run(True))
    if training_structure == evaluation_structure and len(training_leaves) == 1:
        return None
    sources = tuple(_find_source(leaf, training_leaves) for leaf in evaluation_leaves)
    is_unchanged = training_structure == evaluation_structure and all(
        source in (None, (index, False)) for index, source in enumerate(sources)
    )
    if is_unchanged or not any(sources):
        return None
    return TrainingOutputHook(training_structure, evaluation_structure, sources)


def remove_output_hooks(module: nn.Module) -> None:
    """Remove the hook from every submodule of `module`, as ensemble members hold copies of it."""
    for submodule in module.modules():
        for key, hook in list(submodule._forward_hooks.items()):
            if isinstance(hook, TrainingOutputHook):
                del submodule._forward_hooks[key]


def _find_source(target: Any, leaves: list[Any]) -> tuple[int, bool] | None:
    """Find the leaf of the same shape that depends on most of `target`'s weights and on no other.

    Dropout and batch norm change the values between the modes, so those cannot be compared.
    """
    if not isinstance(target, Tensor) or not target.is_floating_point():
        return None
    target_weights, is_probability = _collect_weight_ids(target), _is_probability(target)
    ranks = {
        index: (len(weights), _is_probability(leaf) == is_probability)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.shape == target.shape
        if (weights := _collect_weight_ids(leaf)) <= target_weights
    }
    best = [index for index, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) != 1 or (not is_probability and _is_probability(leaves[best[0]])):
        return None
    return best[0], is_probability and not _is_probability(leaves[best[0]])


def _collect_weight_ids(tensor: Tensor) -> set[int]:
    stack: list[Any] = [tensor.grad_fn]
    nodes: set[Any] = set()
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack += [successor for successor, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _is_probability(scores: Tensor) -> bool:
    if scores.ndim < 2 or scores.shape[1] == 1:
        return type(scores.grad_fn).__name__.startswith("Sigmoid")
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())


def _convert_logits(logits: Tensor, to_probabilities: bool) -> Tensor:
    if not to_probabilities:
        return logits
    return logits.sigmoid() if logits.ndim < 2 or logits.shape[1] == 1 else logits.softmax(1)
