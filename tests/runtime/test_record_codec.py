from dataclasses import dataclass, field
from typing import Any, Literal

import pytest

from casemate.runtime.constraints import PositiveInt
from casemate.runtime.serialisation import decode_record, decode_value, read_json


@dataclass(frozen=True)
class CodecSample:
    shape: tuple[int, ...]
    select: int | str | None
    options: dict[str, Any] = field(default_factory=dict)


def test_decode_record_converts_fields_applies_defaults_and_ignores_unknown_keys():
    stored = {"shape": [1, 2], "select": "logits", "added_later": 1}
    assert decode_record(CodecSample, stored, "sample") == CodecSample((1, 2), "logits")


def test_decode_record_requires_fields_that_the_caller_has_not_decoded():
    assert decode_record(CodecSample, {"select": 0}, "sample", shape=()) == CodecSample((), 0)
    with pytest.raises(ValueError, match=r"^sample\.shape is missing$"):
        decode_record(CodecSample, {"select": 0}, "sample")


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (int, True, "x must be a 64-bit integer, got True"),
        (int, 2**63, "x must be a 64-bit integer"),
        (float, float("nan"), "x must be a finite number"),
        (float, 1e101, "x must be a finite number"),
        (str, None, "x must be a string, got None"),
        (PositiveInt, 1.5, "x must be a 64-bit integer"),
        (int | str, None, "x must be a 64-bit integer"),
        (Literal["a", "b"], "c", "x must be one of a, b, got 'c'"),
        (dict[str, list[bool]], {"k": [0]}, r"x\['k'\]\[0\] must be true or false, got 0"),
    ],
)
def test_decode_value_names_the_location_and_the_expected_type(hint, value, message):
    with pytest.raises(ValueError, match=message):
        decode_value(hint, value, "x")


def test_read_json_rejects_a_file_over_max_bytes(tmp_path):
    (path := tmp_path / "a.json").write_text("[1]")
    assert read_json(path, 3) == [1]
    with pytest.raises(ValueError, match="over 2 bytes"):
        read_json(path, 2)
