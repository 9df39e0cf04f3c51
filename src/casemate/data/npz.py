"""NumPy archives, read without unpickling anything."""

import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from lzma import LZMAError
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np

from casemate.data.arrays import as_targets, from_stored_array, from_unlabelled_array, to_strings
from casemate.data.class_names import ClassNames, encode_class_names
from casemate.data.examples import Examples
from casemate.data.image.geometry import SizePolicy
from casemate.data.splitting import ExamplesBySplit, parse_split_name
from casemate.data.spool import IN_MEMORY_BYTES, require_disk_space
from casemate.errors import CasemateError, summarise_error

ROLES = {
    **dict.fromkeys(["x", "images", "image", "imgs", "inputs", "data", "features", "arr0"], "x"),
    **dict.fromkeys(["y", "labels", "label", "targets", "target", "arr1"], "y"),
    **dict.fromkeys(["classes", "classnames", "labelnames"], "classes"),
}
# What zipfile and NumPy raise for a damaged, encrypted or oversized archive.
ARCHIVE_ERRORS = (
    *(BadZipFile, zlib.error, LZMAError, TokenError),
    *(ValueError, EOFError, RuntimeError, MemoryError, OverflowError, SyntaxError),
)

ArchiveMembers = dict[tuple[str, str], ZipInfo]
"""The archive member for each split ("" if there are none) and role."""


def read_npz(path: Path, policy: SizePolicy, classes: ClassNames | None) -> ExamplesBySplit:
    """Read the labelled splits of the archive at `path`."""
    with _open_archive(path) as (archive, members):
        splits = [split for split, role in members if role == "x"]
        if "" in splits and "train" in splits:
            raise CasemateError(f"{path} holds both x and x_train; keep only one of them.")
        if not splits or any((split, "y") not in members for split in splits):
            expected = "x and y, or x_train, y_train, x_test and y_test"
            raise _build_missing_array_error(path, archive, expected)
        labels = {split: _load_array(archive, members[split, "y"]) for split in splits}
        names = None
        if ("", "classes") in members:
            names = tuple(to_strings(_load_array(archive, members["", "classes"])))
        elif all(y.dtype.kind in "US" for y in labels.values()):
            names = encode_class_names([n for y in labels.values() for n in to_strings(y)], None)[1]
        parts = {}
        for split, y in labels.items():
            x = _load_array(archive, members[split, "x"])
            targets = as_targets(y, len(x), classes, names)
            parts[split or "train"] = from_stored_array(x, *targets, policy)
        return parts


def read_npz_inputs(path: Path, policy: SizePolicy) -> Examples:
    """Read only the inputs of the archive at `path`: the held-out ones if it has splits."""
    with _open_archive(path) as (archive, members):
        for split in ("test", "validation", "", "train"):
            if (split, "x") in members:
                return from_unlabelled_array(_load_array(archive, members[split, "x"]), policy)
        raise _build_missing_array_error(path, archive, "x")


def load_training_inputs(path: Path, *, skip_labelled: bool) -> np.ndarray | None:
    """Load the training inputs at `path`; None if they have labels and `skip_labelled` is set."""
    with _open_archive(path) as (archive, members):
        splits = [split for split in ("train", "") if (split, "x") in members]
        if not splits:
            raise _build_missing_array_error(path, archive, "x or x_train")
        if skip_labelled and (splits[0], "y") in members:
            return None
        return _load_array(archive, members[splits[0], "x"])


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[ZipFile, ArchiveMembers]]:
    try:
        with ZipFile(path) as archive:
            yield archive, _map_members(path, archive)
    except ARCHIVE_ERRORS as error:
        reason, remedy = summarise_error(error), "save numeric or string arrays with numpy.savez"
        raise CasemateError(f"{path} cannot be read ({reason}); {remedy}.") from error


def _map_members(path: Path, archive: ZipFile) -> ArchiveMembers:
    members: ArchiveMembers = {}
    for member in archive.infolist():
        words = re.split(r"[_\- ]", member.filename.removesuffix(".npy").lower())
        split = next(filter(None, map(parse_split_name, words)), "")
        role = ROLES.get("".join(word for word in words if not parse_split_name(word)))
        if role and (other := members.setdefault((split, role), member)) is not member:
            problem = f"In {path}, both {other.filename} and {member.filename} could be {role}"
            raise CasemateError(f"{problem}; keep one.")
    return members


def _load_array(archive: ZipFile, member: ZipInfo) -> np.ndarray:
    if member.file_size <= IN_MEMORY_BYTES:
        with archive.open(member) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
    else:
        require_disk_space(member.file_size, archive.filename)
        # The memory map stays valid after the file is unlinked.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            array = np.lib.format.open_memmap(archive.extract(member, directory), mode="r")
    # A header can declare any number of zero-byte rows.
    if array.ndim and len(array) and not array.nbytes:
        raise ValueError(f"{member.filename} has shape {array.shape} and holds nothing")
    return array if array.ndim else array.reshape(1)


def _build_missing_array_error(path: Path, archive: ZipFile, expected: str) -> CasemateError:
    names = [name.removesuffix(".npy") for name in archive.namelist()[:10]]
    return CasemateError(f"{path} holds the arrays {names}; save it with {expected}.")
