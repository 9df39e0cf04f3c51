"""A smooth head for a model that decides by its nearest stored items, such as a k-NN classifier.

A selection passes no gradient to the items that it omits, and so none to most classes. Forcing it
to return one item reveals the class of that item. The logit of each class is then the mean score
of its own best items, which every class has.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.surrogate.calls import TorchCall, map_tensors
from casemate.models.surrogate.heads import SurrogateHead
from casemate.models.surrogate.trace import ForwardTrace, parse_selection

MAX_LABELLED_ITEMS = 4096


@dataclass(frozen=True, eq=False)
class SoftSelection(SurrogateHead):
    """`items` holds a row of item indices per class; `is_valid` is False for the padding."""

    item_count: int
    items: Tensor
    is_valid: Tensor

    def compute_logits(self, trace: ForwardTrace) -> Tensor | None:
        logits = []
        for scores, count in trace.selections:
            if scores.shape[1] == self.item_count:
                lowest = scores.detach().amin(1)[:, None, None]
                by_class = scores[:, self.items].where(self.is_valid, lowest)
                majority = min(count // 2 + 1, by_class.shape[2])
                logits.append(by_class.topk(majority).values.mean(2))
        return torch.stack(logits).mean(0) if logits else None

    def __str__(self) -> str:
        return "soft selection"


class _ForcedSelection(TorchFunctionMode):
    """Makes each selection among `item_count` items return only `items`, one for each example."""

    def __init__(self, item_count: int, items: Tensor) -> None:
        super().__init__()
        self._item_count, self._items = item_count, items

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = TorchCall(func, args, kwargs or {})
        result = call.run()
        if parse_selection(call) and args[0].shape == (len(self._items), self._item_count):
            return map_tensors(self._replace_indices, result)
        return result

    def _replace_indices(self, result: Tensor) -> Tensor:
        if result.is_floating_point():
            return result
        return self._items.view(-1, *[1] * (result.ndim - 1)).expand_as(result).clone()


@torch.no_grad()
def build_soft_selection(classifier: Classifier, sample: Batch, item_count: int) -> SoftSelection:
    """Label up to `MAX_LABELLED_ITEMS` evenly spaced items of `item_count`, at one pass each."""
    items = torch.arange(0, item_count, -(-item_count // MAX_LABELLED_ITEMS), device=sample.device)

    def predict_item_labels(indices: slice) -> list[Tensor]:
        batch = sample.select(torch.zeros_like(items[indices]))
        with _ForcedSelection(item_count, items[indices]):
            return [classifier.logits(batch, exact=True).argmax(1)]

    (labels,) = classifier.map_chunks(len(items), predict_item_labels)
    by_class = [items[labels == label] for label in range(classifier.class_count)]
    padded = torch.nn.utils.rnn.pad_sequence(by_class, batch_first=True, padding_value=-1)
    return SoftSelection(item_count, padded.clamp_min(0), padded >= 0)
