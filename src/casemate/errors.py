"""The user-facing exception, and argument checks that raise it."""

import math
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType


class CasemateError(Exception):
    """Invalid input. The message is one line that names the cause and the remedy."""


def require_count(name: str, value: object, minimum: float = 1, maximum: float = math.inf) -> None:
    """Raise `CasemateError` unless `value` is an integer (not a bool) within the bounds.

    Args:
        name: The parameter that the message names.
        value: The value to check.
        minimum, maximum: Inclusive bounds.
    """
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and minimum <= value <= maximum):  # type: ignore[operator]
        expected = describe_bounds(minimum, maximum)
        raise CasemateError(f"{name} must be an integer {expected}, got {value!r:.60}.")


def require_seed(seed: object) -> None:
    """Raise `CasemateError` unless `seed` is an integer that torch accepts as a seed."""
    require_count("seed", seed, 0, 2**63 - 1)


def require_number(name: str, value: object, minimum: float = 0, most: float = math.inf) -> None:
    """Raise `CasemateError` unless `value` is a finite number within the bounds.

    Args:
        name: The parameter that the message names.
        value: The value to check.
        minimum, most: Inclusive bounds.
    """
    number = math.nan
    with suppress(OverflowError):  # An integer may be too large to become a float.
        number = float(value) if isinstance(value, Real) else number
    if not (math.isfinite(number) and minimum <= number <= most):
        expected = describe_bounds(minimum, most)
        raise CasemateError(f"{name} must be a finite number {expected}, got {value!r:.60}.")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `CasemateError`, naming the parameter `name`, unless `value` is one of `choices`."""
    if value not in choices:
        expected = ", ".join(map(str, choices))
        raise CasemateError(f"{name} must be one of {expected}, got {value!r:.60}.")


def describe_bounds(minimum: float, maximum: float) -> str:
    """Format inclusive bounds, as in `>= 1` or `from 0 to 1`."""
    low, high = (f"{x:g}" if isinstance(x, float) else x for x in (minimum, maximum))
    return f">= {low}" if maximum == math.inf else f"from {low} to {high}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `CasemateError` naming the `extra` that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CasemateError(
            f"{module} is needed here but cannot be imported ({error}); "
            f"install Casemate with its '{extra}' extra, or run: pip install {module}"
        ) from error


def summarise_error(error: BaseException) -> str:
    """Return the type and first message line of `error`, to quote in another message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
