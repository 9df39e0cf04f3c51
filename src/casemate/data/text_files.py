"""Text files, compressed or not, in the encodings that editors and spreadsheets write."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from casemate.errors import CasemateError, summarise_error

MAX_BYTES = 2**28
BLOCK_BYTES = 2**20
# Tried in this order where there is no byte-order mark.
ENCODINGS = ("utf-8", "windows-1252")
BYTE_ORDER_MARK = "\ufeff"
FORMAT_ERRORS = zlib.error, lzma.LZMAError, zipfile.BadZipFile


def _open_only_member(file: BinaryIO) -> Any:
    with zipfile.ZipFile(file) as archive:
        # macOS adds a directory of its own to every archive.
        files = (member.filename for member in archive.infolist() if not member.is_dir())
        names = [name for name in files if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise CasemateError(f"{file.name} holds {len(names)} files; unpack it, and give one.")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_only_member,
}


def read_text(path: Path) -> str:
    """Return the text of `path`, with line endings converted to line feeds."""
    with open_text(path) as stream:
        return stream.read()


def decode_text(content: bytes) -> str:
    """Decode `content` in its detected encoding. Raises UnicodeError if it is not text."""
    return content.decode(_detect_encoding(content)).removeprefix(BYTE_ORDER_MARK)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` as a seekable text stream, positioned after any byte-order mark."""
    check_byte_count(path, path.stat().st_size)
    with path.open("rb") as file, _decompress(path, file) as binary:
        encoding = _detect_encoding(_read_sample(path, binary))
        binary.seek(0)
        try:
            with io.TextIOWrapper(binary, encoding) as stream:
                if "\0" in (start := stream.read(BLOCK_BYTES)):
                    raise UnicodeError("it has NUL characters")
                stream.seek(0)
                stream.read(start.startswith(BYTE_ORDER_MARK))
                yield stream
        except UnicodeError as error:
            problem = f"{path} is not text in UTF-8, UTF-16 or Windows-1252"
            raise CasemateError(f"{problem} ({error}); save it as UTF-8.") from error


def _decompress(path: Path, file: BinaryIO) -> Any:
    with _translate_decompression_errors(path):
        return DECOMPRESSORS.get(path.suffix.lower(), nullcontext)(file)


def _read_sample(path: Path, binary: BinaryIO) -> bytes:
    """Check the file's size, and return its first block that is not ASCII.

    A table is parsed from a stream, because its whole text would take more memory than its values.
    """
    sample, size = b"", 0
    with _translate_decompression_errors(path):
        while block := binary.read(BLOCK_BYTES) + binary.readline(BLOCK_BYTES):
            size += len(block)
            check_byte_count(path, size)
            if not sample and not block.isascii():
                sample = block
    # A line of UTF-16LE ends one byte after the byte at which `readline` stops.
    return sample + b"\0" if len(sample) % 2 else sample


def _detect_encoding(sample: bytes) -> str:
    if sample.isascii():
        return ENCODINGS[0]
    from bs4 import UnicodeDammit  # Slow to import, and most files are ASCII.

    return UnicodeDammit(sample, user_encodings=ENCODINGS).original_encoding or ENCODINGS[0]


@contextmanager
def _translate_decompression_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, ValueError, *FORMAT_ERRORS) as error:
        raise CasemateError(
            f"{path} cannot be unpacked ({summarise_error(error)}); check that it is complete, "
            "and that its suffix matches its compression."
        ) from error


def check_byte_count(source: object, size: int) -> None:
    """Raise `CasemateError` if the unpacked `size` of `source` exceeds `MAX_BYTES`."""
    if size > MAX_BYTES:
        limit, remedy = f"{MAX_BYTES // 2**20} MiB", "give a part, or arrays"
        raise CasemateError(f"{source} holds more than {limit} once unpacked; {remedy}.")
