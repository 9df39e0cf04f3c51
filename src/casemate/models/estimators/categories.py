"""The categories that the encoders and boosters within an estimator were fitted to."""

from collections.abc import Iterator, Sequence
from typing import Any

from casemate.data.tabular.schemas import FittedCategories


def iterate_categories(
    component: Any, visited: set[int], names: Sequence[str] | None = None, is_direct: bool = True
) -> Iterator[FittedCategories]:
    """Yield the categories of each encoded column within `component`.

    Args:
        names: The columns that `component` receives, for a step that was fitted to an array.
        is_direct: Whether `component` receives the data's cells, not values derived from them.
    """
    if id(component) in visited:
        return
    visited.add(id(component))
    if isinstance(component, list | tuple):
        for child in component:
            if not isinstance(child, str | int | float):
                yield from iterate_categories(child, visited, None, is_direct)
    elif hasattr(component, "get_params") and not isinstance(component, type):
        names = getattr(component, "feature_names_in_", names)
        groups = _list_column_categories(component, names)
        yield from (FittedCategories(name if is_direct else None, group) for name, group in groups)
        for _, step in vars(component).get("steps", ()):
            yield from iterate_categories(step, visited, names, is_direct)
            if _is_imputer(step):
                names = None if names is None else step.get_feature_names_out(names)
            elif step not in (None, "passthrough"):
                names, is_direct = None, False
        for child in vars(component).values():
            yield from iterate_categories(child, visited, None, is_direct)


def _is_imputer(step: Any) -> bool:
    """An unfitted one is the template that a search or a ColumnTransformer cloned."""
    return type(step).__name__ == "SimpleImputer" and hasattr(step, "statistics_")


def _list_column_categories(
    component: Any, names: Sequence[str] | None
) -> list[tuple[str | None, Any]]:
    """List the name (or None) and categories of each column that `component` itself encodes."""
    booster = vars(component).get("_Booster")
    if hasattr(booster, "get_categories"):  # XGBoost
        if "c" not in (booster.feature_types or ()):
            return []
        arrays = booster.get_categories(export_to_arrow=True).to_arrow()
        return [(n, tuple(a.to_numpy(zero_copy_only=False))) for n, a in arrays if a is not None]
    groups = getattr(component, "categories_", None) or []
    if hasattr(booster, "pandas_categorical"):  # LightGBM, which omits ordered columns' indices.
        groups, features = booster.pandas_categorical or [], booster.feature_name()
        names = [features[index] for index in booster.params.get("categorical_column", ())]
    if names is None or len(names) != len(groups):
        return [(None, tuple(group)) for group in groups]
    return [(str(name), tuple(group)) for name, group in zip(names, groups, strict=True)]
