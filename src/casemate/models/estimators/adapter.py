"""A fitted classifier with scikit-learn's interface as a module, for attacks without gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.data.class_names import encode_class_names, parse_integer
from casemate.data.examples import Examples
from casemate.data.tabular.raw_table import format_cell, format_names
from casemate.data.tabular.schemas import TableRequest
from casemate.errors import CasemateError
from casemate.models.estimators.caller import EstimatorCaller, get_feature_names
from casemate.models.estimators.categories import iterate_categories

SCORE_METHODS = ("decision_function", "predict_proba")
# Keeps the log of a zero probability finite, so that score differences are not NaN.
MIN_PROBABILITY = 1e-12
# The margin that the predicted class gets where the scores tie, or favour another class.
MIN_MARGIN = 1e-4
MIN_LOGIT = -1e6
BOOLEAN_NAMES = ["false", "true"]


def is_estimator(model: object) -> bool:
    """Return whether `model` has a `predict` that returns classes, as in scikit-learn."""
    if isinstance(model, nn.Module | type) or not callable(getattr(model, "predict", None)):
        return False
    return not callable(model) or hasattr(model, "get_params")


def build_table_request(model: object) -> TableRequest:
    """Describe how to read a table for a trained `model` that has no schema."""
    if not is_estimator(model):
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        return TableRequest(is_float64=any(weight.dtype == torch.float64 for weight in weights))
    # These two libraries reject strings, and match a category column's values by name.
    is_booster = type(_get_last_step(model)).__module__.startswith(("xgboost", "lightgbm"))
    return TableRequest(
        is_estimator=True,
        feature_names=get_feature_names(model),
        known_categories=tuple(iterate_categories(model, set())),
        needs_category_dtype=is_booster and len(getattr(model, "steps", ())) <= 1,
    )


def get_estimator_classes(model: Any) -> tuple[str, ...] | None:
    """Return the class names of `model`; None if its labels are class indices, or unknown."""
    labels = _get_labels(model)
    if labels is None:
        return None
    numbers = [parse_integer(name) for name in labels]
    if None in numbers:
        return None if [name.lower() for name in labels] == BOOLEAN_NAMES else labels
    return None if min(filter(None, numbers), default=0) >= 0 else tuple(map(str, numbers))


def _get_labels(model: Any) -> tuple[str, ...] | None:
    """Return `classes_` as strings. Only estimators of other libraries may lack it."""
    classes = getattr(model, "classes_", None)
    is_known_library = type(model).__module__.startswith(("sklearn", "xgboost", "lightgbm"))
    if classes is None and not is_known_library:
        return None
    if classes is None or np.ndim(classes[0]) or len(classes) < 2:
        raise CasemateError(
            f"The {type(model).__name__} is not a fitted classifier with one label a row; "
            "call its fit, on at least two classes."
        )
    return tuple(map(format_cell, np.asarray(classes).tolist()))


class EstimatorModule(nn.Module):
    """An estimator as a module whose top score always agrees with the estimator's `predict`.

    Args:
        model: A fitted classifier, or a Pipeline or a search that ends in one.
        examples: The data to evaluate on, which supplies the class and column names.
    """

    def __init__(self, model: Any, examples: Examples | None = None) -> None:
        super().__init__()
        self.labels = _get_labels(model) or _list_data_labels(examples)
        class_names = (examples.classes if examples else None) or get_estimator_classes(model)
        self.class_indices, self.class_count = _encode_labels(self.labels, class_names)
        self.score_method = next((name for name in SCORE_METHODS if hasattr(model, name)), None)
        self.model = model
        self.caller = EstimatorCaller(model, examples)

    def __deepcopy__(self, memo: dict[int, Any]) -> "EstimatorModule":
        # Nothing here is ever changed, and a forest is slow to copy.
        return self

    def forward(self, x: Tensor | list[str], batch: Batch | None = None) -> Tensor:
        """Score `x`. `batch` identifies the rows of the user's table that `x` was derived from."""
        logits = np.full((len(x), self.class_count), MIN_LOGIT, np.float32)
        if len(x):
            features = self.caller.build_features(x, batch)
            is_predicted = self._match_labels(self.caller.call_method("predict", features))
            scores = self._compute_scores(features, is_predicted)
            runner_up = np.where(is_predicted, -np.inf, scores).max(1, keepdims=True)
            raised = np.maximum(scores, runner_up + MIN_MARGIN * np.maximum(1, np.abs(runner_up)))
            scores = np.where(is_predicted, raised, scores)
            # With the winner at zero, the scores cannot be mistaken for probabilities.
            scores -= scores.max(1, keepdims=True)
            logits[:, self.class_indices] = scores.clip(MIN_LOGIT)
        return torch.from_numpy(logits).to(x.device if isinstance(x, Tensor) else "cpu")

    def _match_labels(self, predictions: np.ndarray) -> np.ndarray:
        """Return a one-hot row over `labels` for each of `predictions`."""
        if predictions.size != len(predictions):
            raise CasemateError(
                f"The estimator's predict gave an array of shape {predictions.shape}; it must give "
                "one class for each row."
            )
        codes, values = pd.factorize(predictions.reshape(-1), use_na_sentinel=False)
        indices = np.array([self._find_label(value) for value in values.tolist()])
        return indices[codes, None] == np.arange(len(self.labels))

    def _find_label(self, value: Any) -> int:
        name = format_cell(value)
        aliases = [name, " ".join(name.split())]
        if value in (0, 1):
            aliases += [str(int(value)), str(bool(value))]
        for alias in aliases:
            if alias in self.labels:
                return self.labels.index(alias)
        raise CasemateError(
            f"The estimator's predict gave {value!r}, which is not among the classes "
            f"{format_names(self.labels)}; it must give classes, which `classes_` may list."
        )

    def _compute_scores(self, features: Any, is_predicted: np.ndarray) -> np.ndarray:
        # One-vs-one scores cannot be used as class scores.
        is_pairwise = getattr(_get_last_step(self.model), "decision_function_shape", None) == "ovo"
        if self.score_method is None or (is_pairwise and len(self.labels) > 2):
            return is_predicted.astype(float)
        scores = self.caller.call_method(self.score_method, features).astype(float)
        is_probability = self.score_method == "predict_proba"
        if scores.size == len(is_predicted):
            positive = scores.reshape(-1)
            scores = np.stack([1 - positive if is_probability else 0 * positive, positive], 1)
        if scores.shape != is_predicted.shape:
            return is_predicted.astype(float)
        scores = np.log(scores.clip(0) + MIN_PROBABILITY) if is_probability else scores
        return np.nan_to_num(scores, posinf=-MIN_LOGIT, neginf=MIN_LOGIT)


def _get_last_step(model: Any) -> Any:
    if hasattr(model, "steps"):
        return _get_last_step(model.steps[-1][1])
    inner = getattr(model, "best_estimator_", None)
    return model if inner is None else _get_last_step(inner)


def _list_data_labels(examples: Examples | None) -> tuple[str, ...]:
    if examples is None:
        return "0", "1"
    return examples.classes or tuple(map(str, range(max(2, examples.class_count))))


def _encode_labels(
    labels: Sequence[str], class_names: tuple[str, ...] | None
) -> tuple[list[int], int]:
    """Return the class index of each of the estimator's `labels`, and the class count."""
    if [name.lower() for name in labels] == BOOLEAN_NAMES and class_names in (None, ("0", "1")):
        return [0, 1], 2
    if class_names == tuple(labels):
        return list(range(len(labels))), len(labels)
    names = [name if (n := parse_integer(name)) is None else str(n) for name in labels]
    if class_names is not None:
        # The data may lack some of the estimator's classes.
        present = {name.casefold() for name in class_names}
        if not present & {name.casefold() for name in (*names, *labels)}:
            if names == [str(number) for number in range(len(class_names))]:
                return list(range(len(class_names))), len(class_names)
            raise CasemateError(
                f"The estimator's classes are {format_names(labels)} and the data's "
                f"{format_names(class_names)}; label the data as the estimator's training data was."
            )
        class_names += tuple(name for name in names if name.casefold() not in present)
    numbers, classes = encode_class_names(names, class_names)
    return numbers.tolist(), len(classes)
