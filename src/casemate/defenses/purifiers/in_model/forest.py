"""A random forest, fitted by scikit-learn and then stored and evaluated as tensors."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from casemate.defenses.purifiers.in_model.classifier_stage import UNANIMOUS_MARGIN, ClassifierStage
from casemate.defenses.registration import register_purifier
from casemate.errors import import_extra
from casemate.models.stages import Transform
from casemate.runtime.constraints import PositiveInt

# The surrogates' sigmoid widths, as fractions of a feature's typical standard deviation.
SIGMOID_WIDTHS = (0.25, 0.05)
MAX_FIT_VALUES = 2**25
# An inner node stores the fractions of at least this many classes. A leaf stores all of its own.
TOP_CLASS_COUNT = 10


@register_purifier("forest", paper="Breiman 2001", cost="a walk down each tree")
@dataclass(eq=False, kw_only=True)
class Forest(ClassifierStage):
    """Classify with a random forest; it must be the last stage. Fitting needs scikit-learn.

    Args:
        on: features, which enter the model's last linear layer; or inputs, without the model.
        examples: The maximum number of training examples.
        trees: The number of trees.
        depth: The maximum depth of a tree; by default unlimited.
    """

    trees: PositiveInt = 100
    depth: PositiveInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # The nodes of all trees are numbered together. Both branches of a leaf lead to itself.
        # `shares` holds the class fractions of each node, and `named` the matching class indices.
        self._register_empty_buffers(
            "roots", "levels", "branches", "tested", "classes", "named", dtype=torch.long
        )
        self._register_empty_buffers("thresholds", "shares", "variances")

    @property
    def feature_count(self) -> int:
        return len(self.variances)

    def fit_features(self, values: Tensor, labels: Tensor, classes: int) -> None:
        import_extra("sklearn", "sklearn")
        forest = import_extra("sklearn.ensemble", "sklearn").RandomForestClassifier(
            max_depth=self.depth,
            n_jobs=torch.get_num_threads(),
            random_state=int(torch.randint(2**31, ())),
            warm_start=True,
        )
        rows, targets = values.float().cpu().numpy(), labels.cpu().numpy()
        chunk_size = max(forest.n_jobs, MAX_FIT_VALUES // (len(rows) * classes))

        def fit_trees() -> Iterator[Any]:
            """Fit trees in chunks, as each scikit-learn node stores a count for every class."""
            for start in range(0, self.trees, chunk_size):
                forest.set_params(n_estimators=min(start + chunk_size, self.trees))
                with warnings.catch_warnings(action="ignore", category=UserWarning):
                    forest.fit(rows, targets)  # It mistakes many rare classes for regression.
                yield from forest.estimators_[start:]
                forest.estimators_ = [None] * forest.n_estimators

        self.import_trees(fit_trees(), np.unique(targets), classes)
        self.variances: Tensor = values.float().var(0, correction=0)
        self.to(values.device)

    def import_trees(self, trees: Iterable[Any], labels: np.ndarray, classes: int) -> None:
        """Copy scikit-learn `trees`, whose columns are `labels` out of `classes` classes."""
        nodes = map(_extract_nodes, trees)
        depths, branches, tested, thresholds, indices, fractions = zip(*nodes, strict=True)
        roots = np.cumsum([0, *map(len, tested[:-1])])
        self.roots: Tensor = torch.tensor(roots).long()
        # Stored as lengths, so that reading the depth or class count needs no device sync.
        self.levels: Tensor = torch.arange(max(1, *depths))
        self.classes: Tensor = torch.arange(classes)
        self.branches: Tensor = _concatenate_arrays(map(np.add, branches, roots)).long()
        self.tested: Tensor = _concatenate_arrays(tested).long()
        self.thresholds: Tensor = _concatenate_arrays(thresholds)
        max_width = max(a.shape[1] for a in fractions)

        def pad_columns(array: np.ndarray) -> np.ndarray:
            return np.pad(array, [(0, 0), (0, max_width - array.shape[1])])

        self.named: Tensor = _concatenate_arrays(labels[pad_columns(a)] for a in indices).long()
        self.shares: Tensor = _concatenate_arrays(map(pad_columns, fractions))

    def predict_vote_fractions(self, values: Tensor) -> Tensor:
        *_, (_, leaves, _) = self._traverse_trees(values)
        return self._average_class_fractions(leaves, values.new_ones(leaves.shape))

    def stand_ins(self) -> Sequence[Transform]:
        return [partial(self.compute_soft_scores, width=width) for width in SIGMOID_WIDTHS]

    def compute_soft_scores(self, values: Tensor, width: float) -> Tensor:
        """Return differentiable scores of `values`, from soft splits along each example's path.

        At each split, a sigmoid of `width` sends some weight to the other child, which contributes
        its class fractions. The cost is linear in the depth, not in the node count.
        """
        steps = zip(*self._traverse_trees(values.detach()), strict=True)
        nodes, taken, others = (torch.stack(step, dim=2) for step in steps)
        features = values.gather(1, self.tested[nodes].flatten(1)).view(nodes.shape)
        scale = width * self.variances.mean().sqrt().clamp_min(1e-12)
        margin = (features - self.thresholds[nodes]) / scale
        margin = margin.where(taken == self.branches[nodes, 1], -margin)
        on_path = torch.nn.functional.logsigmoid(margin).where(taken != others, 0).cumsum(2).exp()
        reached = torch.cat([torch.ones_like(on_path[..., :1]), on_path], dim=2)
        weights = torch.cat([-reached.diff(dim=2), on_path[..., -1:]], dim=2).flatten(1)
        ends = torch.cat([others, taken[..., -1:]], dim=2).flatten(1)
        return UNANIMOUS_MARGIN * self._average_class_fractions(ends, weights)

    def _average_class_fractions(self, nodes: Tensor, weights: Tensor) -> Tensor:
        """Return the class fractions of `nodes`, weighted by `weights` and averaged over trees."""
        fractions = self.shares.to(weights)
        if len(self.classes) <= TOP_CLASS_COUNT:
            # Every node stores the same classes, so no per-node scatter is needed.
            terms = embedding_bag(nodes, fractions, mode="sum", per_sample_weights=weights)
            indices = self.named[:1].expand_as(terms)
        else:
            terms = (fractions[nodes] * weights[..., None]).flatten(1)
            indices = self.named[nodes].flatten(1)
        total = terms.new_zeros(len(nodes), len(self.classes)).scatter_add(1, indices, terms)
        return total / len(self.roots)

    def _traverse_trees(self, values: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield, for each level, the current nodes, the children taken and the other children."""
        values, nodes = values.float(), self.roots.expand(len(values), -1)
        for _ in range(len(self.levels)):
            side = (values.gather(1, self.tested[nodes]) > self.thresholds[nodes]).long()
            taken = self.branches[nodes, side]
            yield nodes, taken, self.branches[nodes, 1 - side]
            nodes = taken


def _concatenate_arrays(arrays: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(arrays)))


def _extract_nodes(estimator: Any) -> tuple[Any, ...]:
    """Return the depth, and per-node children, features, thresholds, classes and fractions."""
    tree = estimator.tree_
    branches = np.stack([tree.children_left, tree.children_right], axis=1)
    branches = np.where(branches < 0, np.arange(tree.node_count)[:, None], branches)
    # scikit-learn compares float32 values with float64 thresholds; rounding down is equivalent.
    nearest = tree.threshold.astype(np.float32)
    below = np.nextafter(nearest, np.float32(-np.inf))
    thresholds = np.where(nearest > tree.threshold, below, nearest)
    counts = torch.from_numpy(tree.value[:, 0].astype(np.float32))
    leaf_classes = np.count_nonzero(tree.value[tree.children_left < 0], 2).max()
    max_classes = max(TOP_CLASS_COUNT, leaf_classes)
    indices = torch.arange(counts.shape[1]).expand_as(counts)
    if max_classes < counts.shape[1]:
        indices = counts.topk(int(max_classes)).indices
    fractions = counts.gather(1, indices) / counts.sum(1, keepdim=True)
    features = tree.feature.clip(0)
    return tree.max_depth, branches, features, thresholds, indices.numpy(), fractions.numpy()
