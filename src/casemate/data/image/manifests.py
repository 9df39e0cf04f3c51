"""Image manifests: CSV, TSV or text files that list image files and their labels."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from casemate.data.class_names import ClassNames, parse_integer
from casemate.data.file_types import detect_media_type, is_image
from casemate.data.image.geometry import SizePolicy
from casemate.data.image.lazy_images import ImageFiles
from casemate.data.image.lookup import URL, ImageLocator, list_image_directories
from casemate.data.splitting import ExamplesBySplit, parse_split_name, partition_by_split
from casemate.data.tabular.raw_table import check_table_size, normalise_header
from casemate.data.tabular.targets import SPLIT_HEADERS, read_labels, read_splits_column
from casemate.data.text_files import open_text, read_text
from casemate.errors import CasemateError

SUFFIXES = (".csv", ".tsv", ".txt")
# A space stands for any run of whitespace.
DELIMITERS = ",\t;| "
SAMPLE_LINE_COUNT = 100
# In order of preference, without case or punctuation.
PATH_HEADERS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img")
IMAGE_HEADERS = (
    *PATH_HEADERS,
    *("imageid", "imagename", "imagefile", "imgid", "imgname", "fileid", "fname"),
    *("photo", "photoid", "picture"),
)
ID_HEADERS = ("id", "idcode", "uid", "uuid", "sampleid", "name")
LABEL_HEADERS = ("label", "labels", "class", "target", "classname", "classid", "category", "y")

ManifestRow = tuple[int, list[str]]
"""A line number and that line's cells."""


def is_image_list(file: Path, label: str | None = None) -> bool:
    """Return whether `file` is an image manifest, and not a table or texts."""
    if file.suffix.lower() not in SUFFIXES or not file.is_file():
        return False
    locator = ImageLocator(file)
    for layout, rows in _find_layouts(file, label):
        names = [[c for c in cells if is_image(c) and not URL.match(c)] for _, cells in rows]
        if 2 * sum(map(bool, names)) >= len(rows):
            return True
        if any(locator.find_exact_path(name) for row_names in names for name in row_names):
            return True
        # An id or a URL may as well belong to a row of a table, whose features are other columns.
        has_urls = any(URL.match(c) and is_image(c.partition("?")[0]) for c in rows[0][1])
        if has_urls and not layout.other_columns:
            return True
        for column in layout.image_columns:
            has_header = normalise_header(_get_cell(layout.header, column)) in IMAGE_HEADERS
            is_url = URL.match(_get_cell(rows[0][1], column))
            is_hinted = has_header or has_urls or list_image_directories(file.parent)
            is_candidate = not layout.other_columns or (is_hinted and not is_url)
            if is_candidate and 2 * _count_existing_images(locator, rows, column) > len(rows):
                return True
    return False


def read_manifest(
    file: Path, policy: SizePolicy, classes: ClassNames | None, label: str | None = None
) -> ExamplesBySplit:
    """Read the images that `file` lists. `label` names a label column with an unusual name."""
    layout, sample = _select_layout(file, label)
    text = read_text(file)
    check_table_size(file, text.count(layout.delimiter) + text.count("\n"))
    rows = layout.select_data_rows(_parse_rows(file, io.StringIO(text), layout.delimiter))

    def locate_row(index: int) -> str:
        return f"Line {rows[index][0]} of {file}"

    def get_column(column: int | None) -> list[str]:
        return [_get_cell(cells, column) for _, cells in rows]

    for index, (_, cells) in enumerate(rows):
        if any(cells[layout.column_count :]):
            problem = f"{locate_row(index)} has more than {layout.column_count} cells"
            raise CasemateError(f"{problem}; quote any that hold the separator.")
    locator, labels = ImageLocator(file), get_column(layout.label_column)
    usable = (c for c in layout.image_columns if _count_existing_images(locator, sample, c))
    column = next(usable, layout.image_columns[0])
    splits = [""] * len(rows)
    if layout.split_column is not None:
        splits = read_splits_column(get_column(layout.split_column), locate_row)
    references = get_column(column)
    paths = [locator.find_exact_path(reference) for reference in references]
    # If some paths are exact, the others are missing: a same-named file is another image.
    is_exact = any(paths)
    for i, reference in enumerate(references):
        if paths[i] is None:
            matches = [] if is_exact else locator.search_paths(reference, splits[i], labels[i])
            paths[i] = _get_only_match(locate_row(i), reference, matches)
    splits = [split or "train" for split in splits]
    targets, classes = read_labels(labels, splits, classes, locate_row, has_cased_letters=True)
    images = ImageFiles(list(filter(None, paths)), targets, classes, policy)
    return partition_by_split(images, splits)


def _get_only_match(location: str, reference: str, matches: list[Path]) -> Path:
    if len(matches) == 1:
        return matches[0]
    if matches:
        problem = f"{reference!r}, which could be {matches[0]} or {matches[1]}"
        remedy = "give paths relative to the list's directory"
    elif URL.match(reference):
        problem = f"the URL {reference!r}, and nothing is downloaded"
        remedy = "save the images beside the list, under the names that their URLs end in"
    else:
        problem = f"{reference!r}, which is not a file"
        remedy = "give paths that are absolute or relative to the list's directory"
    raise CasemateError(f"{location} names {problem}; {remedy}.")


def _count_existing_images(locator: ImageLocator, rows: list[ManifestRow], column: int) -> int:
    """Count the `rows` that name an existing image in `column`."""

    def is_existing_image(reference: str) -> bool:
        if path := locator.find_exact_path(reference):
            return detect_media_type(path) == "images"
        return bool(locator.search_paths(reference))

    return sum(is_existing_image(_get_cell(cells, column)) for _, cells in rows)


@dataclass(frozen=True)
class ManifestLayout:
    """The start of a manifest's data, and the role of each column.

    Attributes:
        first_line: The number of the first line below any title and header.
        header: The row that names the columns; empty if there is none.
        image_columns: The columns that could name the image, most likely first.
        other_columns: The columns that hold no image name, URL, label or split.
    """

    delimiter: str
    first_line: int
    header: list[str]
    column_count: int
    image_columns: list[int]
    label_column: int | None
    split_column: int | None
    other_columns: list[int]

    def select_data_rows(self, rows: Iterable[ManifestRow]) -> list[ManifestRow]:
        return [row for row in rows if row[0] >= self.first_line and row[1] != self.header]


def _get_cell(cells: list[str], column: int | None) -> str:
    """Return `cells[column]`, or "" if there is no such column."""
    return cells[column] if column is not None and column < len(cells) else ""


def _select_layout(file: Path, label: str | None) -> tuple[ManifestLayout, list[ManifestRow]]:
    """Return the first layout of `file` with a `label` column, and its first data rows."""
    layouts = [pair for pair in _find_layouts(file, label) if pair[0].column_count > 1]
    for layout, sample in layouts:
        if layout.label_column is not None:
            names = list(map(normalise_header, layout.header))
            used = layout.image_columns[0], layout.label_column, layout.split_column
            for name in filter(None, (_get_cell(names, column) for column in used)):
                if names.count(name) > 1:
                    raise CasemateError(f"{file} has two columns named {name!r}; rename one.")
            return layout, sample
        if label:
            raise CasemateError(f"{file} has no column {label!r}; set --label to a column name.")
        if layout.other_columns:
            problem = f"It is not clear which column of {file} holds the labels"
            raise CasemateError(f"{problem}; name it 'label'.")
    remedy = "give it the columns 'path' and 'label'"
    raise CasemateError(f"{file} lists no image files with labels; {remedy}.")


def _find_layouts(
    file: Path, label: str | None
) -> Iterator[tuple[ManifestLayout, list[ManifestRow]]]:
    """Yield each layout that parses `file` as an image manifest, with its first data rows."""
    with open_text(file) as stream:
        lines = list(islice(stream, SAMPLE_LINE_COUNT))
    for delimiter in DELIMITERS:
        # Line by line, so that a stray quote in a file of texts cannot absorb the sample.
        rows = [
            (number, cells)
            for number, line in enumerate(lines, start=1)
            for _, cells in _parse_rows(file, [line[: csv.field_size_limit()]], delimiter)
        ]
        if (start := _find_first_data_row(rows)) is not None:
            layout = _assign_columns(rows, start, delimiter, label)
            if layout.image_columns:
                yield layout, layout.select_data_rows(rows)


def _find_first_data_row(rows: list[ManifestRow]) -> int | None:
    for index, (_, cells) in enumerate(rows):
        if any(is_image(cell) or URL.match(cell) for cell in cells):
            return index
    for index, (_, cells) in enumerate(rows[:-1]):
        names = set(map(normalise_header, cells))
        if len(cells) > 1 and names.intersection(IMAGE_HEADERS + ID_HEADERS + LABEL_HEADERS):
            return index + 1 if rows[index + 1][1] != cells else None
    return 0 if rows and all(len(cells) == 2 for _, cells in rows) else None


def _assign_columns(
    rows: list[ManifestRow], start: int, delimiter: str, label: str | None
) -> ManifestLayout:
    first_line, first = rows[start]
    label_headers = (normalise_header(label),) if label else LABEL_HEADERS
    above = [row for row in reversed(rows[:start]) if len(row[1]) > 1]
    header_rows = (
        row
        for known in (label_headers, IMAGE_HEADERS + ID_HEADERS)
        for row in above
        if set(map(normalise_header, row[1])).intersection(known)
    )
    header_line, header = next(header_rows, (first_line - 1, []))
    names = list(map(normalise_header, header))

    def find_columns(headers: Iterable[str]) -> list[int]:
        return [names.index(name) for name in headers if name in names]

    label_columns, split_columns = find_columns(label_headers), find_columns(SPLIT_HEADERS)
    url_columns = [column for column, cell in enumerate(first) if URL.match(cell)]
    named_columns = [column for column, cell in enumerate(first) if is_image(cell)]
    candidates = [*find_columns(IMAGE_HEADERS), *named_columns, *find_columns(ID_HEADERS)]
    local_columns = [c for c in candidates if c not in url_columns + label_columns[:1]]
    if not local_columns and not header and 0 not in url_columns:
        local_columns = [0]
    image_columns = list(dict.fromkeys(local_columns + url_columns))
    used = {*image_columns, *label_columns[:1], *split_columns[:1]}
    # A column with no name is a row index.
    filled = [column for column, cell in enumerate(header or first) if cell]
    others = [column for column in filled if column not in used]
    if others and not split_columns:
        cells = {_get_cell(cells, others[-1]) for _, cells in rows[start:]}
        if not header and all(map(parse_split_name, cells)):
            split_columns = [others.pop()]
    if len(others) == 1 and not label_columns and not label:
        label_columns = [others.pop()]
    column_count = len(header) or max(filled) + 1
    label_column, split_column = (next(iter(c), None) for c in (label_columns, split_columns))
    columns = image_columns, label_column, split_column, others
    return ManifestLayout(delimiter, header_line + 1, header, column_count, *columns)


def _parse_rows(file: Path, lines: Iterable[str], delimiter: str) -> Iterator[ManifestRow]:
    """Yield the non-blank rows of `lines`, split at `delimiter`. `file` is for error messages."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield number, _join_words(cells) if delimiter == " " else cells
            number = reader.line_num + 1
    except csv.Error as error:
        problem = f"Line {number} of {file} cannot be read ({error})"
        raise CasemateError(f"{problem}; check its quotes and its length.") from error


def _join_words(words: list[str]) -> list[str]:
    """Regroup space-separated `words`, as in `my photo.png golden retriever`, into cells."""
    end = next((index + 1 for index, word in enumerate(words) if is_image(word)), len(words))
    if end == len(words):
        return words
    path, rest = " ".join(words[:end]), words[end:]
    split = [rest.pop()] if len(rest) > 1 and parse_split_name(rest[-1]) else []
    is_one_label = not any(parse_integer(word) is not None or URL.match(word) for word in rest)
    return [path, *([" ".join(rest)] if is_one_label else rest), *split]
