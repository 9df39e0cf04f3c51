"""Recordings with transcripts, and the edit distance between transcripts."""

import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from casemate.data.file_types import is_audio
from casemate.data.image.manifests import PATH_HEADERS, ManifestRow
from casemate.data.tabular.raw_table import normalise_header
from casemate.data.tabular.targets import MISSING_LABEL_TOKENS
from casemate.data.text_files import read_text
from casemate.errors import CasemateError

MANIFEST_NAME = "transcripts.tsv"
FILE_HEADERS = (*PATH_HEADERS, "audio", "wav", "wavfilename")
TEXT_HEADERS = ("text", "transcript", "transcription", "sentence")


@dataclass(frozen=True)
class Utterance:
    """The `path` of a recording and its normalised transcript."""

    path: Path
    text: str


def has_transcripts(data: object) -> bool:
    """Return whether `data` is the path of a transcripts.tsv or of a directory with one."""
    if not isinstance(data, str | PathLike):
        return False
    path = Path(data).expanduser()
    return (path if path.name == MANIFEST_NAME else path / MANIFEST_NAME).is_file()


def read_utterances(data: Any) -> list[Utterance]:
    """Read `data`: a transcript manifest, a directory with one, or (path, text) pairs."""
    if isinstance(data, str | PathLike):
        path = Path(data).expanduser()
        return _read_manifest(path / MANIFEST_NAME if path.is_dir() else path)
    with suppress(TypeError, ValueError):
        pairs = enumerate(data)
        if utterances := [_build_utterance(f"Pair {n}", Path(p), text) for n, (p, text) in pairs]:
            return utterances
    expected = f"a directory with {MANIFEST_NAME}, or (path, text) pairs"
    raise CasemateError(f"The data is {data!r:.60}; give {expected}.")


def normalise_transcript(text: str) -> str:
    """Lower-case `text`, collapse spaces, and drop punctuation except apostrophes in words."""
    text = unicodedata.normalize("NFKC", text).lower().replace("’", "'")
    chars = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return " ".join(filter(None, (word.strip("'") for word in "".join(chars).split())))


def compute_edit_distance(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the Levenshtein distance between `a` and `b`."""
    costs = list(range(len(b) + 1))
    for row, left in enumerate(a, 1):
        above, costs = costs, [row]
        for column, right in enumerate(b):
            costs.append(min(above[column] + (left != right), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1]


def count_word_errors(reference: str, hypothesis: str) -> int:
    """Return the word-level edit distance between `reference` and `hypothesis`."""
    return compute_edit_distance(reference.split(), hypothesis.split())


def _read_manifest(file: Path) -> list[Utterance]:
    try:
        lines = read_text(file).split("\n")
    except OSError as error:
        raise CasemateError(
            f"Cannot read {file} ({error.strerror}); give a directory of recordings with a "
            f"{MANIFEST_NAME} that has the columns 'file' and 'text'."
        ) from error
    # Not the csv module: an unmatched quote in a transcript would absorb the following lines.
    split = ([cell.strip().strip('"').strip() for cell in line.split("\t")] for line in lines)
    rows = [(number, cells) for number, cells in enumerate(split, 1) if any(cells)]
    name, text, width, rows = _find_columns(file, rows)
    utterances = []
    for number, cells in rows:
        location = f"Line {number} of {file}"
        if len(cells) <= max(name, text) or any(cells[width:]):
            remedy = "give each recording one line, with tabs only between the cells"
            raise CasemateError(f"{location} does not have {width} cells; {remedy}.")
        path = file.parent / cells[name].replace("\\", "/")
        utterances.append(_build_utterance(location, path, cells[text]))
    if not utterances:
        raise CasemateError(f"{file} lists no recordings; add a line for each.")
    return utterances


def _find_columns(file: Path, rows: list[ManifestRow]) -> tuple[int, int, int, list[ManifestRow]]:
    """Return the file column, the text column, the column count and the data rows."""
    for index, (_, cells) in enumerate(rows):
        if any(map(is_audio, cells)):
            if len(cells) > 1 and is_audio(cells[0]) and not any(cells[2:]):
                return 0, 1, 2, rows[index:]
            break
        names = list(map(normalise_header, cells))
        name, text = (
            next((names.index(header) for header in headers if header in names), None)
            for headers in (FILE_HEADERS, TEXT_HEADERS)
        )
        if name is not None and text is not None:
            if names.count(names[name]) + names.count(names[text]) > 2:
                raise CasemateError(f"{file} has two columns of one name; rename one.")
            return name, text, len(cells), [row for row in rows[index:] if row[1] != cells]
        if name is not None and any(cells[:name] + cells[name + 1 :]):
            break  # A header without a text column: the second column may be anything.
    raise CasemateError(f"{file} has no columns 'file' and 'text'; give it those, split by a tab.")


def _build_utterance(location: str, path: Path, text: str) -> Utterance:
    # macOS stores accents decomposed (NFD), and other systems composed (NFC).
    spellings = (str(path), *(unicodedata.normalize(form, str(path)) for form in ("NFC", "NFD")))
    # pathlib's is_file fails on a name that is too long.
    if (existing := next(filter(os.path.isfile, spellings), None)) is None:
        problem = f"names {str(path)!r:.300}, which is not a file; correct the path"
    elif not normalise_transcript(text) or text in MISSING_LABEL_TOKENS:
        problem = f"has no transcript ({text!r:.60}); add one, or remove the line"
    else:
        return Utterance(Path(existing), normalise_transcript(text))
    raise CasemateError(f"{location} {problem}.")
