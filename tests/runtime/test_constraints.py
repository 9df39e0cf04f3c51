from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from annotated_types import Interval

from casemate.errors import CasemateError
from casemate.runtime.constraints import PositiveInt, UnitFloat, Validated


@dataclass
class BaseOptions(Validated):
    steps: PositiveInt = 1
    fraction: UnitFloat | None = None
    width: Annotated[int, Interval(ge=2, le=8)] = 4
    loss: Literal["ce", "margin"] = "ce"
    random_start: bool = True


@dataclass
class DerivedOptions(BaseOptions):
    steps: int = 5


@pytest.mark.parametrize("cls", [BaseOptions, DerivedOptions])
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("steps", 0, "an integer >= 1"),
        ("steps", True, "an integer >= 1"),
        ("steps", None, "an integer >= 1"),
        ("fraction", float("nan"), "a finite number from 0 to 1"),
        ("width", 9, "an integer from 2 to 8"),
        ("loss", "dlr", "one of ce, margin"),
        ("random_start", "no", "one of True, False"),
    ],
)
def test_validated_names_the_field_the_constraint_and_the_value(cls, name, value, expected):
    with pytest.raises(CasemateError) as error:
        cls(**{name: value})
    assert str(error.value) == f"{name} must be {expected}, got {value!r}."


def test_validated_accepts_inclusive_bounds_and_none_for_optional_fields():
    assert DerivedOptions(steps=1, fraction=1, width=8).fraction == 1
    assert DerivedOptions(fraction=None).steps == 5
