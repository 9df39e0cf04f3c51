"""A user's classifier as the innermost part of a pipeline."""

from dataclasses import replace

from torch import Tensor, nn

from casemate.data.standardisation import Standardisation
from casemate.models.execution.modules import get_weight_dtype, takes_lengths
from casemate.models.interface.outputs import Selector, extract_scores
from casemate.models.interface.wrapped_models import find_model_io
from casemate.models.model_io import ModelIO, set_model_io


class BaseModelWrapper(nn.Module):
    """The undefended `model`, with input standardisation `scale` and output selector `select`."""

    def __init__(self, model: nn.Module, scale: Standardisation | None, select: Selector | None):
        super().__init__()
        self.model, self.standardisation, self.select = model, scale, select
        self._takes_lengths = takes_lengths(model)
        inner = find_model_io(model) or ModelIO()
        standardisation = inner.standardisation if inner.includes_standardisation else scale
        outer = replace(inner, standardisation=standardisation, includes_standardisation=True)
        set_model_io(self, replace(outer, select=None))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        x = self.standardisation.apply(x) if self.standardisation else x
        x = x.to(get_weight_dtype(self.model) or x.dtype)
        has_lengths = lengths is not None and self._takes_lengths
        output = self.model(x, lengths) if has_lengths else self.model(x)
        return extract_scores(output, len(x), self.select)
