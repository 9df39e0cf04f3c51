"""The base class of non-differentiable classifiers that end a pipeline."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from casemate.defenses.batching import collect_labelled_features
from casemate.defenses.checks import require_fitted_shape
from casemate.defenses.purifiers.in_model.interception import LINEAR, LayerCall, intercept_layers
from casemate.errors import CasemateError
from casemate.models.stages import Fitting, Stage, Transform
from casemate.registry import get_registered_id
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import flatten_examples

# The logit margin of a unanimous vote, at which a softmax neither saturates nor flattens.
UNANIMOUS_MARGIN = 5.0
TIE_BREAK_MARGIN = 1e-3


@dataclass(eq=False, kw_only=True)
class ClassifierStage(Stage, ABC):
    """A classifier of the inputs, or of the features that enter the model's last linear layer.

    `purify` and its surrogates map one row of features per example to scores. The scores sum to
    zero, so that they are not mistaken for probabilities, and the top score is never tied.
    """

    gradient: ClassVar[Literal["none"]] = "none"
    acts_on_inputs: ClassVar[bool] = False
    is_classifier: ClassVar[bool] = True
    needs_fitting: ClassVar[bool] = True

    on: Literal["inputs", "features"] = "features"
    examples: PositiveInt = 10_000

    @property
    @abstractmethod
    def feature_count(self) -> int:
        """The number of features per example in `fit`."""

    @abstractmethod
    def fit_features(self, values: Tensor, labels: Tensor, classes: int) -> None:
        """Fit to the feature rows `values`, whose `labels` are below `classes`."""

    @abstractmethod
    def predict_vote_fractions(self, values: Tensor) -> Tensor:
        """Return each class's fraction of the vote for the feature rows `values`."""

    def fit(self, fitting: Fitting) -> None:
        if fitting.classes < 2:
            raise CasemateError(f"{get_registered_id(self)} needs labels of at least two classes.")
        batches, extract = fitting.batches(self.examples), self._extract_features
        values, labels = collect_labelled_features(
            self, batches, lambda b: extract(b.x, fitting.rest)
        )
        self.fit_features(values, labels, fitting.classes)

    def around(self, x: Tensor, rest: Transform) -> Tensor:
        values = self._extract_features(x, rest)
        require_fitted_shape(self, values, (self.feature_count,))
        return self(values)

    def purify(self, x: Tensor) -> Tensor:
        votes = self.predict_vote_fractions(x.detach()).to(x.dtype)
        top = votes.amax(1, keepdim=True) + TIE_BREAK_MARGIN
        votes = votes.scatter(1, votes.argmax(1, keepdim=True), top)
        return UNANIMOUS_MARGIN * (votes - votes.mean(1, keepdim=True))

    def _extract_features(self, x: Tensor, rest: Transform) -> Tensor:
        values = x if self.on == "inputs" else self._capture_head_input(x, rest)
        return flatten_examples(values).to(torch.promote_types(values.dtype, torch.float32))

    def _capture_head_input(self, x: Tensor, rest: Transform) -> Tensor:
        features = x

        def record_input(call: LayerCall) -> None:
            nonlocal features
            features = call.input

        intercept_layers(self, LINEAR, record_input, rest, x)
        if len(features) != len(x):
            raise CasemateError(
                f"{get_registered_id(self)} got {len(features)} rows of features for {len(x)} "
                "inputs; put it after the other purifiers, and end the model with a linear layer."
            )
        return features
