"""The IDX format of MNIST and related datasets, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from casemate.data.arrays import as_targets, from_stored_array
from casemate.data.class_directories import list_visible_entries
from casemate.data.class_names import ClassNames
from casemate.data.image.geometry import SizePolicy
from casemate.data.splitting import ExamplesBySplit, parse_split_name
from casemate.data.spool import Spool, require_disk_space
from casemate.errors import CasemateError, summarise_error

FILE_NAME = re.compile(
    r"(?P<set>.*?)(?P<role>images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE
)
DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
GZIP_MAGIC = b"\x1f\x8b"
BLOCK_BYTES = 2**24


def find_idx_files(directory: Path, role: str) -> dict[str, Path]:
    """Return the files of `role` ("images" or "labels") in `directory`, by name prefix."""
    paths = reversed(list_visible_entries(directory))
    matches = ((FILE_NAME.fullmatch(path.name), path) for path in paths)
    return {m["set"]: p for m, p in matches if m and m["role"].lower() == role and p.is_file()}


def read_idx(path: Path, policy: SizePolicy, classes: ClassNames | None) -> ExamplesBySplit:
    """Read `path`: a directory of IDX files, or an images file with its labels beside it."""
    match = FILE_NAME.fullmatch(path.name)
    if path.is_dir() or not match:
        directory, sets = path, find_idx_files(path, "images")
    elif match["role"].lower() == "images":
        directory, sets = path.parent, {match["set"]: path}
    else:
        raise CasemateError(f"{path} holds only labels; give the images file, or their directory.")
    labels, parts = find_idx_files(directory, "labels"), {}
    for prefix, images in sets.items():
        if prefix not in labels:
            raise CasemateError(f"{images} has no labels; put {prefix}labels-idx1-ubyte beside it.")
        named = filter(None, map(parse_split_name, re.split(r"[-._]", prefix)))
        split = next(named, "train") if len(sets) > 1 else "train"
        if split in parts:
            raise CasemateError(f"{directory} holds several IDX datasets; give one images file.")
        x, y = load_idx(images), load_idx(labels[prefix])
        parts[split] = from_stored_array(x, *as_targets(y, len(x), classes), policy)
    return parts


def load_idx(path: Path) -> np.ndarray:
    """Load the array in the IDX file `path`."""
    try:
        with path.open("rb") as file:
            # Browsers may decompress a download and keep its name, so check the signature.
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == GZIP_MAGIC else file
            zero, code, rank = struct.unpack(">HBB", stream.read(4))
            if zero or code not in DTYPES or not rank:
                raise ValueError("its magic number is wrong")
            shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
            if 0 in shape[1:]:
                raise ValueError(f"its stated shape {shape} leaves each example empty")
            size = math.prod(shape) * np.dtype(DTYPES[code]).itemsize
            if stream is file and size > path.stat().st_size:
                raise ValueError(f"it is too short for its stated shape {shape}")
            require_disk_space(size, path)
            spool = Spool()
            with spool.file:
                while spool.size <= size and (block := stream.read(BLOCK_BYTES)):
                    spool.append(block)
                if spool.size != size:
                    raise ValueError(f"its length does not fit its stated shape {shape}")
                return spool.to_array().view(DTYPES[code]).reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        message = f"{path} is not a valid IDX file ({summarise_error(error)}); download it again."
        raise CasemateError(message) from error
