"""The JSON files of results: their header, their headline figures and their validation.

A record is a dataclass of plain values, and is the layout of its file. Every later release must
open that file, so a new field needs a default, and any other change needs a new format version.
"""

import hashlib
import json
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from casemate.errors import CasemateError
from casemate.reports.rendering.formatting import escape_unprintable, truncate_middle
from casemate.runtime.serialisation import decode_record, decode_value, is_number
from casemate.version import __version__

MAX_FILE_BYTES = 2**30

MAX_CAUSE_LENGTH = 200


@dataclass(frozen=True)
class InputSplit[R]:
    """How the user's inputs are kept out of the main JSON file, which gets shared.

    Attributes:
        inputs_type: The dataclass that is the layout of the examples file.
        split: Returns the record without any inputs, and those inputs or None.
        merge: The inverse of `split`. It raises ValueError if the two do not fit.
    """

    inputs_type: type
    split: Callable[[R], tuple[R, Any]]
    merge: Callable[[R, Any], R]


@dataclass(frozen=True)
class RecordFormat[R]:
    """How one kind of record is stored.

    Attributes:
        kind: The stem of its file names.
        validate_record: Raises ValueError for what types alone cannot rule out.
        compute_headline: Figures derived from a record, written first and verified on reading.
        compute_extras: More derived values, for other programs. They are not read back.
        inputs: For a record that holds inputs of the user's.
    """

    kind: str
    record_type: type[R]
    validate_record: Callable[[R], None]
    compute_headline: Callable[[R], dict[str, Any]]
    compute_extras: Callable[[R], dict[str, Any]] = lambda record: {}
    version: int = 1
    inputs: InputSplit[R] | None = None

    @property
    def json_file(self) -> str:
        return f"{self.kind}.json"

    @property
    def html_file(self) -> str:
        return f"{self.kind}.html"

    @property
    def examples_json_file(self) -> str:
        return f"{self.kind}-examples.json"

    @property
    def examples_html_file(self) -> str:
        return f"{self.kind}-examples.html"

    @property
    def file_names(self) -> tuple[str, ...]:
        """Every file that a result of this kind can save."""
        examples = (self.examples_json_file, self.examples_html_file) if self.inputs else ()
        return (self.json_file, self.html_file, *examples)

    def to_json(self, record: Any) -> str:
        """Serialise the main file of `record`, which holds none of the user's inputs."""
        record = self.inputs.split(record)[0] if self.inputs else record
        content = {"format": f"casemate-{self.kind}", "format_version": self.version}
        figures = self.compute_headline(record) | self.compute_extras(record)
        return _dump_lines(content | figures | asdict(record))

    def render_example_files(self, record: R, render_page: Callable[[R], str]) -> dict[str, str]:
        """Return the files that hold the inputs of `record`, by name; none if it has no inputs."""
        if (inputs := self.inputs and self.inputs.split(record)[1]) is None:
            return {}
        header = {
            "format": f"casemate-{self.kind}-examples",
            "format_version": self.version,
            "report_sha256": _hash_content(json.loads(self.to_json(record))),
        }
        content = _dump_lines(header | asdict(inputs))
        return {self.examples_json_file: content, self.examples_html_file: render_page(record)}

    def read_record(self, path: Path) -> R:
        """Read the main file `path`, and the examples file beside it if its hash matches."""
        with self._translate_errors(path):
            content = self._read_content(path, self.kind)
            record = self._decode_record(content)
        examples_path = path.with_name(self.examples_json_file)
        if self.inputs is None or not examples_path.exists():
            return record
        with self._translate_errors(examples_path):
            examples = self._read_content(examples_path, f"{self.kind}-examples")
            if examples.get("report_sha256") == _hash_content(content):
                inputs: Any = decode_record(self.inputs.inputs_type, examples, "examples")
                record = self.inputs.merge(record, inputs)
                self.validate_record(record)
        return record

    def _read_content(self, path: Path, kind: str) -> dict[str, Any]:
        # Reading a pipe or a device might never finish.
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise CasemateError(f"{path} is not a file of at most 1 GiB; {self._remedy}.")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("format") != f"casemate-{kind}":
            raise CasemateError(f"{path} is not a Casemate {kind} file; {self._remedy}.")
        version = decode_value(int, content.get("format_version"), "format_version")
        if version > self.version:
            raise CasemateError(
                f"{path} has the newer format version {version}, and this Casemate reads up "
                f"to {self.version}; upgrade Casemate."
            )
        return content

    @property
    def _remedy(self) -> str:
        return f"give a {self.json_file} that Casemate saved, or its directory"

    @contextmanager
    def _translate_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"Cannot read {path} ({error.strerror}); {self._remedy}."
            raise CasemateError(message) from error
        except (ValueError, RecursionError) as error:
            cause = truncate_middle(escape_unprintable(str(error)), MAX_CAUSE_LENGTH)
            message = f"{path} is damaged ({cause}); restore it, or measure again."
            raise CasemateError(message) from error

    def _decode_record(self, content: dict[str, Any]) -> R:
        try:
            record = decode_record(self.record_type, content, self.kind)
        except CasemateError as error:  # Keep its cause; its remedy is for a caller, not a file.
            raise ValueError(str(error).rsplit(";", 1)[0].rstrip(".")) from error
        self.validate_record(record)
        for name, value in self.compute_headline(record).items():
            is_consistent = _matches_value(content.get(name), value)
            require_valid(is_consistent, f"{name} disagrees with the rest of the file")
        return record


def require_valid(condition: bool, message: str) -> None:
    """Raise ValueError with `message`, which is reported as file damage, unless `condition`."""
    if not condition:
        raise ValueError(message)


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def get_versions() -> dict[str, str]:
    """Return the versions of Casemate, torch and Python."""
    torch_version, python_version = str(torch.__version__), platform.python_version()
    return {"casemate": __version__, "torch": torch_version, "python": python_version}


def _dump_lines(content: dict[str, Any]) -> str:
    """Write one line per top-level key, so that the headline is readable above the columns."""
    lines = (json.dumps(dict([item]), allow_nan=False)[1:-1] for item in content.items())
    return "{\n  " + ",\n  ".join(lines) + "\n}\n"


def _hash_content(content: dict[str, Any]) -> str:
    """Hash parsed JSON, so that indentation, encoding and line endings do not matter."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _matches_value(stated: Any, value: Any) -> bool:
    if isinstance(value, dict):
        same_keys = isinstance(stated, dict) and stated.keys() == value.keys()
        return same_keys and all(_matches_value(stated[key], value[key]) for key in value)
    if isinstance(value, float):
        return is_number(float, stated) and math.isclose(stated, value)
    return stated is value
