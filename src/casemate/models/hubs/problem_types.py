"""Rejecting transformers models that are not single-label classifiers."""

from torch import nn

from casemate.errors import CasemateError

UNSUPPORTED_PROBLEM_TYPES = {
    "multi_label_classification": "a multi-label classifier",
    "regression": "a regression model",
}


def check_problem_type(module: nn.Module) -> None:
    """Raise if `module` is or contains a multi-label or regression transformers model."""
    for layer in module.modules():
        # A backbone shares the config of the model that it was taken from, but not its head.
        if any("Classification" in base.__name__ for base in type(layer).__mro__):
            problem_type = getattr(getattr(layer, "config", None), "problem_type", None)
            require_single_label(type(layer).__name__, problem_type)


def require_single_label(model_name: str, problem_type: object) -> None:
    """Raise, naming `model_name`, if `problem_type` is multi-label or regression."""
    if description := UNSUPPORTED_PROBLEM_TYPES.get(str(problem_type)):
        raise CasemateError(
            f"{model_name} is {description} (problem_type={problem_type!r}), so its highest "
            "output is not its prediction; give a single-label classifier."
        )
