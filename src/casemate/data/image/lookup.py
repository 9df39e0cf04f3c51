"""Resolution of manifest entries that are partial paths, names without a suffix, or URLs."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from casemate.data.file_types import is_image, is_system_file
from casemate.data.splitting import parse_split_name

MAX_DEPTH = 4
MAX_DIRECTORY_COUNT = 50_000
URL = re.compile(r"(?:https?|ftp|s3|gs)://([^?#]*)", re.IGNORECASE)
IMAGE_DIRECTORY = re.compile(r".*(image|img|photo|picture)s?(\d*|[_ -].*)", re.IGNORECASE)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")

ImageIndex = dict[str, list[Path]]
"""Image files by their name, and by their name without its suffix."""


class ImageLocator:
    """Finds images under the directory of `list_file` or, if it has none, under its siblings."""

    def __init__(self, list_file: Path) -> None:
        self.directory = list_file.parent
        self._list_splits = _find_split_names(list_file.stem)

    def find_exact_path(self, reference: str) -> Path | None:
        """Return the file at `reference`, absolute or relative to the manifest, or None."""
        path = self.directory / reference.replace("\\", "/")
        # pathlib's is_file raises for a name that is too long.
        return path if os.path.isfile(path) else None  # noqa: PTH113

    def search_paths(self, reference: str, split: str = "", label: str = "") -> list[Path]:
        """Return the files whose paths end in `reference`. `split` and `label` break ties."""
        if url := URL.match(reference):
            reference = unquote(url[1].rpartition("/")[2])
        relative = PurePosixPath(reference.replace("\\", "/"))
        matches = [
            path
            for path in self._index.get(relative.name, ())
            if f"/{path.parent.as_posix()}".endswith(f"/{relative.parent}".removesuffix("/."))
        ]
        if not matches and len(relative.parts) > 1:
            # A list in annotations/ often starts its paths from the root of the dataset.
            return list(filter(None, [self.find_exact_path(f"../{relative}")]))
        splits = {split} if split else self._list_splits
        preferences: list[Callable[[Path], object]] = [
            lambda path: path.parent == self.directory / relative.parent,
            lambda path: splits & _find_split_names(os.path.relpath(path.parent, self.directory)),
            lambda path: path.parent.name == label,
        ]
        for is_preferred in preferences:
            if len(matches) > 1:
                matches = list(filter(is_preferred, matches)) or matches
        return matches

    @cached_property
    def _index(self) -> ImageIndex:
        index = _build_image_index([self.directory])
        return index or _build_image_index(list_image_directories(self.directory.resolve().parent))


def list_image_directories(parent: Path) -> list[Path]:
    """Return the subdirectories of `parent` whose names suggest images, such as `test`."""
    names = sorted(next(os.walk(parent), ("", [], []))[1])
    return [parent / n for n in names if IMAGE_DIRECTORY.fullmatch(n) or parse_split_name(n)]


def _find_split_names(text: str) -> set[str]:
    return set(filter(None, map(parse_split_name, WORD.findall(text))))


def _build_image_index(roots: Iterable[Path]) -> ImageIndex:
    index: ImageIndex = defaultdict(list)
    visited: set[Path] = set()
    for root in roots:
        walk = os.walk(root, followlinks=True)
        for name, subdirectories, files in islice(walk, MAX_DIRECTORY_COUNT):
            directory = Path(name)
            is_repeat = (real_path := directory.resolve()) in visited
            visited.add(real_path)
            is_last = is_repeat or len(directory.relative_to(root).parts) == MAX_DEPTH
            subdirectories[:] = [] if is_last else _sort_visible(subdirectories)
            for file in () if is_repeat else filter(is_image, _sort_visible(files)):
                path = directory / file
                index[path.name].append(path)
                index[path.stem].append(path)
    return index


def _sort_visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not is_system_file(name))
