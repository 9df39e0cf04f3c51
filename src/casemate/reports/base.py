"""The base class of results, which can be printed, saved, loaded and shown in a notebook."""

import html
import json
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from casemate.errors import CasemateError
from casemate.reports.serialisation import RecordFormat
from casemate.runtime import output_directory
from casemate.runtime.files import write_atomically, write_text
from casemate.runtime.output_directory import OutputConflictError, OutputDirectory, OutputKind
from casemate.runtime.ranks import Ranks

_DESCRIPTIONS = {
    "report": "an audit",
    "certificate": "a certificate",
    "comparison": "a comparison",
    "speech": "a speech audit",
}
# Keys that hold presentation, hardware or timing, and so do not distinguish two results.
_INCIDENTAL_KEYS = frozenset(
    {"title", "created", "versions", "baselines", "training", "exhibits", "file"}
    | {"device", "precision", "seconds", "forward_passes", "backward_passes"}
)


class BaseResult[R](ABC):
    """A result that wraps a record of type `R`, stored as the subclass's `_format` describes."""

    _format: ClassVar[RecordFormat[Any]]

    def __init__(self, record: R) -> None:
        self._record = record

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """Load a result that `save` wrote.

        Args:
            folder: The result's directory, or its JSON file.
        """
        path = Path(folder).expanduser()
        is_file = path.is_file() or (path.suffix == ".json" and not path.is_dir())
        return cls(cls._format.read_record(path if is_file else path / cls._format.json_file))

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the JSON file and the page. Old files are replaced only once all are written.

        Args:
            folder: The output directory.
            overwrite: Replace a different result too. By default only this one is replaced, as
                when it is saved again with a title or baselines.
        """
        path = Path(folder).expanduser()
        with output_directory.open_output_directory(path, self.get_output_kind()) as directory:
            is_unrelated = directory.has_progress and not self._can_replace(directory.path)
            if is_unrelated and not overwrite:
                name = (directory.list_results() or directory.checkpoints.list_paths())[0].name
                raise OutputConflictError(
                    f"{directory.path} already holds {name}, which belongs to another result; "
                    "choose another directory, or pass overwrite=True."
                )
            self.write_files(directory.path)
            if is_unrelated:  # Otherwise the replaced job could resume and overwrite this result.
                directory.delete_state()

    @classmethod
    def get_output_kind(cls) -> OutputKind:
        stored = cls._format
        return OutputKind(stored.kind, _DESCRIPTIONS[stored.kind], stored.file_names)

    def write_job_files(self, directory: Path, ranks: Ranks | None = None) -> None:
        """Write to `directory`, keeping what the user added to the job's earlier result there."""
        ranks, output = ranks or Ranks(), OutputDirectory(directory, self.get_output_kind())
        record: Any = self._record
        self._record = replace(record, **ranks.run_on_main(lambda: self._read_additions(output)))
        ranks.run_on_main(lambda: self.write_files(directory))
        ranks.run_on_main(lambda: write_text(output.title_path, json.dumps(record.title)))

    def _read_additions(self, output: OutputDirectory) -> dict[str, Any]:
        """Return the record's fields to replace. The stored title wins unless the job's changed."""
        record: Any = self._record
        try:
            stored = self._format.read_record(output.path / self._format.json_file)
        except CasemateError:  # Missing or damaged, so there is nothing to keep.
            return {}
        path = output.title_path
        is_repeated = path.is_file() and path.read_bytes() == json.dumps(record.title).encode()
        title = stored.title if is_repeated or not record.title else record.title
        return {"title": title, **self._merge_additions(stored)}

    def _merge_additions(self, stored: R) -> dict[str, Any]:
        """Return the fields, except the title, merged with what a user added to `stored`."""
        return {}

    def write_files(self, directory: Path) -> None:
        """Write the result's files to `directory`, which the caller has locked."""
        files = self._render_files()
        # The JSON file is renamed last, as it marks the result as finished.
        names = sorted(files, key=lambda name: name != self._format.json_file)
        with ExitStack() as stack:
            for name in names:
                temporary_path = stack.enter_context(write_atomically(directory / name))
                temporary_path.write_text(files[name], encoding="utf-8")
        for path in OutputDirectory(directory, self.get_output_kind()).list_results():
            if path.name not in files:  # The examples of the result that was replaced.
                path.unlink()

    def _can_replace(self, directory: Path) -> bool:
        try:
            stored = self._format.read_record(directory / self._format.json_file)
        except CasemateError:
            return False
        return self._contains_result(stored)

    def _contains_result(self, stored: R) -> bool:
        """Return whether `stored` is this result, or the same measurement under the same title."""
        records = stored, self._get_full_record()
        old, new = (json.loads(self._format.to_json(record)) for record in records)
        has_same_origin = old["created"] == new["created"] or old["title"] == new["title"]
        return has_same_origin and _extract_measurements(old) == _extract_measurements(new)

    def _render_files(self) -> dict[str, str]:
        """Return the text of each file that `save` writes, by file name."""
        content = self._format.to_json(self._get_full_record())
        return {self._format.json_file: content, self._format.html_file: self._render_page()}

    @abstractmethod
    def summary(self) -> str:
        """Return the result as plain text to print."""

    @abstractmethod
    def _render_page(self) -> str:
        """Return the result as one self-contained HTML page."""

    def _get_full_record(self) -> R:
        """Return the record with any lazily built fields filled in."""
        return self._record

    def _repr_html_(self) -> str:
        """Return the page in an iframe, which isolates its styles from the notebook's."""
        return (
            f'<iframe title="Casemate {self._format.kind}" sandbox '
            f'srcdoc="{html.escape(self._render_page())}" '
            'style="width: 100%; height: 44rem; border: 0"></iframe>'
        )


def _extract_measurements(content: Any) -> Any:
    if isinstance(content, dict):
        keys = content.keys() - _INCIDENTAL_KEYS
        return {key: _extract_measurements(content[key]) for key in keys}
    return list(map(_extract_measurements, content)) if isinstance(content, list) else content
