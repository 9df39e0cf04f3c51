"""Readers round-trip valid files, and reject corrupt or huge ones with a one-line error."""

import csv
import gzip
import io
import json
import random
import struct
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from casemate.data import text_files
from casemate.data.reading import read_examples, read_splits, read_unlabelled
from casemate.data.tabular import TextSchema, raw_table
from casemate.errors import CasemateError

pytestmark = pytest.mark.filterwarnings("ignore")

ROW_FORMATS = ["csv", "tsv", "csv.gz", "csv.zip", "jsonl", "json", "parquet"]
IMAGE_FORMATS = ["png", "bmp", "tif", "ppm", "jpg", "gif", "webp"]
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 5), dtype=np.uint8)
LABELS = np.arange(4) % 2
TABLE = {"size": [1.5, -2.25, 30.0, 4e-5], "job": ["a", "b", "a", "c"], "label": [0, 1, 0, 1]}


def load_all_inputs(examples):
    return examples.load_inputs(torch.arange(len(examples)))


def build_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def write_rows(directory, columns, file_format):
    path, rows = directory / f"t.{file_format}", list(zip(*columns.values(), strict=True))
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    if file_format == "parquet":
        table = pytest.importorskip("pyarrow").table(columns)
        pytest.importorskip("pyarrow.parquet").write_table(table, path)
        return path
    text = io.StringIO()
    if file_format == "json":
        json.dump(records, text)
    elif file_format == "jsonl":
        text.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    else:
        csv.writer(text, delimiter="\t" if file_format == "tsv" else ",").writerows(
            [columns, *rows]
        )
    content = text.getvalue().encode()
    packed = {"csv.gz": gzip.compress(content, mtime=0), "csv.zip": build_zip({"t.csv": content})}
    path.write_bytes(packed.get(file_format, content))
    return path


def encode_npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def encode_npy_header(dtype, shape):
    content = io.BytesIO()
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(content, header)
    return content.getvalue()


def encode_idx_header(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


def write_images(directory, pixels, file_format):
    """Return the path to read, and the file that holds the first image."""
    labels = np.arange(len(pixels), dtype=np.uint8) % 2
    if file_format == "npz":
        (directory / "a.npz").write_bytes(
            build_zip({"x.npy": encode_npy(pixels), "y.npy": encode_npy(labels)})
        )
        return directory / "a.npz", directory / "a.npz"
    if file_format == "idx":
        (directory / "labels-idx1-ubyte").write_bytes(
            encode_idx_header(len(labels)) + labels.tobytes()
        )
        (directory / "images-idx3-ubyte").write_bytes(
            encode_idx_header(*pixels.shape) + pixels.tobytes()
        )
        return directory, directory / "images-idx3-ubyte"
    (directory / "0").mkdir()
    names = [
        f"0/{row}.{'png' if file_format == 'list' else file_format}" for row in range(len(pixels))
    ]
    for name, image in zip(names, pixels, strict=True):
        Image.fromarray(image).save(directory / name)
    if file_format != "list":
        return directory, directory / names[0]
    return (write_rows(directory, {"path": names, "label": labels.tolist()}, "csv"),) * 2


@given(
    st.sampled_from(ROW_FORMATS),
    st.lists(
        st.tuples(
            st.floats(width=32, allow_nan=False, allow_infinity=False),
            st.integers(-(2**24), 2**24),
            st.integers(0, 9),
            st.sampled_from(["clerk", "a, b", 'the "boss"', "médecin"]),
        ),
        min_size=1,
        max_size=8,
    ),
)
def test_read_examples_round_trips_tables(tmp_path_factory, file_format, rows):
    names = ["size", "count", "digit", "job"]
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    columns["label"] = [row % 2 for row in range(len(rows))]
    examples = read_examples(write_rows(tmp_path_factory.mktemp("t"), columns, file_format))
    x = load_all_inputs(examples)
    assert x[:, :3].tolist() == [list(row[:3]) for row in rows]
    assert [examples.schema.decode_row(row)["job"] for row in x] == columns["job"]
    assert examples.targets.tolist() == columns["label"]


@given(
    st.sampled_from(ROW_FORMATS),
    st.lists(
        st.text("ab é語,;|\t\n\"'\\\u2028").map(str.strip).filter(bool), min_size=1, max_size=6
    ),
)
def test_read_examples_round_trips_texts(tmp_path_factory, file_format, texts):
    columns = {"text": texts, "label": [row % 2 for row in range(len(texts))]}
    path = write_rows(tmp_path_factory.mktemp("t"), columns, file_format)
    assert load_all_inputs(read_examples(path, text="text")) == texts
    assert load_all_inputs(read_unlabelled(path, schema=TextSchema())) == texts


@given(
    st.sampled_from(["npz", "idx", "list", *IMAGE_FORMATS[:4]]),
    arrays(np.uint8, st.tuples(*[st.integers(1, 5)] * 3)),
)
def test_read_examples_round_trips_images(tmp_path_factory, file_format, pixels):
    path, _ = write_images(tmp_path_factory.mktemp("i"), pixels, file_format)
    assert torch.equal(load_all_inputs(read_examples(path))[:, 0], torch.tensor(pixels) / 255)


def generate_corruptions(content, count=40):
    rng = random.Random(0)
    yield b""
    for _ in range(count):
        offset = rng.randrange(len(content))
        yield content[:offset]
        yield content[:offset] + rng.randbytes(1) + content[offset + 1 :]


@pytest.mark.parametrize("file_format", [*ROW_FORMATS, *IMAGE_FORMATS, "npz", "idx", "list"])
def test_read_examples_gives_finite_inputs_or_a_one_line_error_for_corrupt_files(
    tmp_path, file_format
):
    if file_format in ROW_FORMATS:
        path = file = write_rows(tmp_path, TABLE, file_format)
    else:
        path, file = write_images(tmp_path, PIXELS, file_format)
    errors = []
    for content in generate_corruptions(file.read_bytes()):
        file.write_bytes(content)
        try:
            assert load_all_inputs(read_examples(path)).isfinite().all()
        except CasemateError as error:
            errors.append(str(error))
    assert file.name in errors[0]
    assert not any("\n" in message for message in errors)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("<f4", (10**6, 10**6)), ("|u1", (10**12, 0)), ("<U0", (10**12,))]
)
def test_read_npz_rejects_a_header_that_declares_a_huge_array(tmp_path, dtype, shape):
    path = tmp_path / "a.npz"
    path.write_bytes(
        build_zip({"x.npy": encode_npy_header(dtype, shape), "y.npy": encode_npy(LABELS)})
    )
    for read in (read_examples, read_unlabelled):
        with pytest.raises(CasemateError, match=r"a\.npz cannot be read"):
            read(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [(2**32 - 1,) * 3, (2**32 - 1, 0, 0)])
def test_read_idx_rejects_a_header_that_declares_a_huge_array(tmp_path, pack, shape):
    path, file = write_images(tmp_path, PIXELS, "idx")
    file.write_bytes(pack(encode_idx_header(*shape)))
    with pytest.raises(CasemateError, match=file.name):
        read_examples(path)


def test_read_splits_rejects_a_huge_label():
    with pytest.raises(CasemateError, match=r"example 2 is 1099511627776.*100,000 classes"):
        read_splits((torch.rand(3, 2), [0, 1, 2**40]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "x,label\n1,a\n" * 60 + "," * 10**5, "50,000 cells"),
        ("t.tsv", "x\tlabel\n1\ta\n" * 60 + "\t" * 10**5 + "x", "50,000 cells"),
        ("t.json", "[" + "{}," * 10**5 + "{}]", "50,000 cells"),
        ("t.csv", "path,label\na.png,a\n" + "\n" * 10**5, "50,000 cells"),
        ("t.csv", "x," * 20_000 + "label\n", "limit is 20,000"),
        ("t.json", "[" * 10**5, "not JSON"),
        ("t.csv", "text,label\n" + "a b " * 10**5 + ",a", "Line 2 .*131072"),
        ("t.tsv", "text\tlabel\n" + "a b " * 30_000 + "\ta", "limit is 100,000"),
    ],
    ids=range(8),
)
def test_read_examples_rejects_too_many_or_too_long_cells(
    tmp_path, monkeypatch, name, content, message
):
    monkeypatch.setattr(raw_table, "MAX_CELLS", 50_000)
    (tmp_path / name).write_text(content)
    with pytest.raises(CasemateError, match=message):
        read_examples(tmp_path / name)


def test_read_examples_limits_the_unpacked_size_of_parquet(tmp_path, monkeypatch):
    path = write_rows(tmp_path, {"text": ["a b " * 1000] * 1000, "label": [0, 1] * 500}, "parquet")
    assert path.stat().st_size < 2**16
    monkeypatch.setattr(text_files, "MAX_BYTES", 2**20)
    with pytest.raises(CasemateError, match="1 MiB once unpacked"):
        read_examples(path)


@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_read_examples_omits_list_columns_and_imputes_typed_numbers(tmp_path, file_format):
    columns = {"tags": [[1], [], [2, 3]], "n": [1, None, 5], "x": [0.5, 2.5, None]}
    path = write_rows(tmp_path, columns | {"label": [0, 1, 0]}, file_format)
    assert load_all_inputs(read_examples(path)).tolist() == [[1, 0.5], [1, 2.5], [5, 0.5]]
    with pytest.raises(CasemateError, match=r"'tags' .* holds lists"):
        read_examples(path, label="tags")
    with pytest.raises(CasemateError, match=r"2 of .*'inf' in the column 'x'"):
        read_examples(write_rows(tmp_path, {"x": [1.0, np.inf], "label": [0, 1]}, file_format))
