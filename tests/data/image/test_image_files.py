import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from casemate.data import examples as examples_module
from casemate.data.image.geometry import ImageGeometry
from casemate.data.reading import read_examples, read_splits, read_unlabelled
from casemate.errors import CasemateError

CPU = torch.device("cpu")
RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def load_all_inputs(examples):
    return examples.load_inputs(torch.arange(len(examples)))


def to_tensor(pixels):
    return torch.tensor(np.atleast_3d(pixels)).permute(2, 0, 1) / 255


def to_palette_image(pixels):
    image = Image.frombytes("P", pixels.shape[1::-1], bytes(range(pixels.size // 3)))
    image.putpalette(pixels.tobytes())
    return image


def write_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_directories(root, directories, count=1, size=(6, 8)):
    for directory in directories:
        for number in range(count):
            random = np.random.default_rng([number, *directory.encode()])
            write_image(
                root / directory / f"{number}.png", random.integers(0, 256, (*size, 3), np.uint8)
            )
    return root


def test_read_splits_keeps_split_directories_and_the_training_classes(tmp_path):
    write_directories(
        tmp_path, ["Training/ant", "Training/bee", "Training/cat", "valid/bee", "test/cat"], 2
    )
    splits = read_splits(tmp_path)
    assert splits.train.classes == splits.test.classes == ("ant", "bee", "cat")
    assert [part.targets.tolist() for part in vars(splits).values()] == [
        [0, 0, 1, 1, 2, 2],
        [1, 1],
        [2, 2],
    ]
    assert read_examples(tmp_path).targets.tolist() == [2, 2]
    assert read_examples(tmp_path / "test").targets.tolist() == [2, 2]


def test_read_splits_uses_val_as_the_test_split_if_there_is_none(tmp_path):
    splits = read_splits(write_directories(tmp_path, ["train/a", "train/b", "val/a", "val/b"], 4))
    assert {splits.test.describe_example(index).split("/")[-3] for index in range(8)} == {"val"}
    assert len(splits.train) + len(splits.validation) == 8


def test_read_splits_rejects_data_with_only_a_test_split(tmp_path):
    with pytest.raises(CasemateError, match="add a train split"):
        read_splits(write_directories(tmp_path, ["test/a", "test/b"], 4))


def test_read_image_directories_allows_a_class_called_train(tmp_path):
    assert read_examples(write_directories(tmp_path, ["car", "train"])).classes == ("car", "train")


@pytest.mark.parametrize(
    ("directories", "classes", "targets"),
    [
        (["10", "2"], None, [10, 2]),
        (["10", "2", "other"], None, [1, 0, 2]),
        (["1", "2"], ["tench", "goldfish", "shark"], [1, 2]),
        (
            ["Great_White", "tench"],
            ["tench, Tinca tinca", "goldfish", "shark, great white"],
            [2, 0],
        ),
        (["cafe\u0301"], ["bar", "caf\u00e9"], [1]),
    ],
)
def test_read_image_directories_maps_directory_names_to_class_indices(
    tmp_path, directories, classes, targets
):
    assert (
        read_examples(write_directories(tmp_path, directories), classes=classes).targets.tolist()
        == targets
    )


@pytest.mark.parametrize(
    ("directory", "message"), [("cats", "'cats'.*'cat'"), ("crane", r"\[1, 2\]"), ("3", "0 to 2")]
)
def test_read_image_directories_rejects_unknown_and_ambiguous_classes(tmp_path, directory, message):
    with pytest.raises(CasemateError, match=message):
        read_examples(write_directories(tmp_path, [directory]), classes=["cat", "crane", "crane"])


def test_read_image_directories_ignores_archive_wrappers_and_system_files(tmp_path):
    write_directories(
        tmp_path, ["photos/a", "photos/b/nested", "photos/.ipynb_checkpoints", "__MACOSX/photos"]
    )
    write_image(tmp_path / "photos/a/LOUD.PNG", RGB)
    for name in ("._0.png", ".DS_Store", "Thumbs.db"):
        (tmp_path / "photos/a" / name).write_text("junk")
    examples = read_examples(tmp_path)
    assert (examples.classes, examples.targets.tolist()) == (("a", "b"), [0, 0, 1])


def test_read_image_directories_rejects_an_image_outside_class_directories(tmp_path):
    write_image(write_directories(tmp_path, ["a", "b"]) / "stray.png", RGB)
    with pytest.raises(CasemateError, match=r"stray\.png"):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), GREY),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), GREY),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("deep.tif", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("float.tif", Image.fromarray(GREY / np.float32(255)), GREY),
        ("palette.png", to_palette_image(RGB), RGB),
        ("opaque.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("clear.png", Image.new("RGBA", (8, 6)), np.full_like(RGB, 255)),
        ("print.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
    ],
)
def test_decode_image_converts_every_mode_to_grey_or_rgb(tmp_path, name, image, expected):
    examples = read_unlabelled([write_image(tmp_path / name, image)])
    assert torch.equal(load_all_inputs(examples)[0], to_tensor(expected))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_decode_image_applies_the_exif_orientation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write_image(tmp_path / f"a.{suffix}", np.rot90(RGB), exif=exif, lossless=True)
    assert torch.equal(load_all_inputs(read_unlabelled(path))[0], to_tensor(RGB))


def test_select_geometry_uses_the_forced_then_shared_then_preferred_size(tmp_path):
    small, large = ImageGeometry(1, 4, 4), ImageGeometry(3, 12, 12)
    write_directories(tmp_path, ["a", "b"])
    assert read_examples(tmp_path, prefer=large).geometry == ImageGeometry(3, 6, 8)
    assert load_all_inputs(read_examples(tmp_path, geometry=small)).shape == (2, 1, 4, 4)
    write_image(tmp_path / "a/other.png", np.zeros((300, 90), np.uint8))
    assert load_all_inputs(read_examples(tmp_path, prefer=large)).shape == (3, 3, 12, 12)
    assert load_all_inputs(read_examples(tmp_path)).shape == (3, 3, 64, 64)


def test_resize_image_crops_the_centre(tmp_path):
    pixels = np.zeros((16, 32), np.uint8)
    pixels[4:12, 12:20] = 255
    geometry = ImageGeometry(1, 8, 8, crop=0.5, interpolation="nearest")
    assert load_all_inputs(
        read_unlabelled(write_image(tmp_path / "a.png", pixels), geometry=geometry)
    ).all()


@pytest.mark.parametrize("byte_count", [0, 20, 120])
def test_read_examples_names_a_truncated_image(tmp_path, byte_count):
    broken = write_image(write_directories(tmp_path, ["a", "b"]) / "b/broken.png", RGB)
    broken.write_bytes(broken.read_bytes()[:byte_count])
    with pytest.raises(CasemateError, match=r"broken\.png cannot be read"):
        load_all_inputs(read_examples(tmp_path))


@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_read_header_rejects_too_many_pixels(tmp_path, side):
    path = write_image(tmp_path / "vast.png", RGB)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(CasemateError, match=r"vast\.png.*80,000,000"):
        read_unlabelled(path)


def test_cache_on_device_no_longer_needs_the_files(tmp_path):
    train = read_splits(write_directories(tmp_path, ["a", "b"], 5, size=(70, 70))).train
    expected, cached = load_all_inputs(train), train.cache_on_device(CPU)
    for path in tmp_path.rglob("*.png"):
        path.unlink()
    assert (cached.stored.dtype, len(cached.stored)) == (torch.uint8, len(train))
    assert torch.equal(load_all_inputs(cached), expected)
    assert (cached.describe_example(1), cached.geometry) == (
        train.describe_example(1),
        train.geometry,
    )


def test_cache_on_device_returns_self_if_the_data_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(examples_module, "MAX_CACHE_BYTES", 100)
    examples = read_examples(write_directories(tmp_path, ["a", "b"]))
    assert examples.cache_on_device(CPU) is examples


def test_read_splits_keeps_duplicate_files_in_one_split(tmp_path):
    for path in list(write_directories(tmp_path, ["a", "b"], 10).rglob("*.png")):
        path.with_stem(f"copy of {path.stem}").write_bytes(path.read_bytes())
    with pytest.warns(UserWarning, match="only 20 different"):
        splits = read_splits(tmp_path)
    fingerprints = [set(part.compute_fingerprints().tolist()) for part in vars(splits).values()]
    assert sum(map(len, fingerprints)) == 20


def test_read_unlabelled_preserves_the_order_of_files_directories_and_archives(tmp_path):
    single = write_image(tmp_path / "lone.png", RGB)
    np.savez(tmp_path / "more.npz", x=np.stack([RGB // 2, RGB // 3]))
    examples = read_unlabelled(
        [single, tmp_path / "more.npz", write_directories(tmp_path / "new", ["a"])]
    )
    names = [examples.describe_example(index).removeprefix(f"{tmp_path}/") for index in range(4)]
    assert names == ["lone.png", "more.npz[0]", "more.npz[1]", "new/a/0.png"]
    assert examples.targets.tolist() == [-1] * 4
    assert torch.equal(load_all_inputs(examples)[2], to_tensor(RGB // 3))
    with pytest.raises(CasemateError, match=r"gone\.png"):
        read_unlabelled([tmp_path / "gone.png"])


@pytest.mark.parametrize(
    "text",
    [
        "path,label\ni/0.png,dog\nj/0.png,cat\n",
        "\ufeffFile Name;Class\r\ni\\0.png; dog \r\n;\r\nj\\0.png;cat\r\n",
        'sep=,\nOur pets\n\nid,label,photo\n1,"dog",i/0.png\n2,cat,j/0.png',
        "i/0.png\tdog\nj/0.png\tcat\n",
        "Datei,Tier\ni/0.png,dog\nj/0.png,cat\n",
        "path,label\ni/0.png,1.0\nj/0.png,0.0\n",
        "path,label\ni/0.png,+1.000000000000000000e+00\nj/0.png,0E+00\n",
    ],
)
def test_read_manifest_accepts_every_dialect(tmp_path, text):
    (write_directories(tmp_path, ["i", "j"]) / "list.CSV").write_bytes(text.encode())
    examples = read_examples(tmp_path / "list.CSV")
    assert examples.targets.tolist() == [1, 0]
    assert examples.describe_example(1) == str(tmp_path / "j/0.png")


def test_read_manifest_reads_a_split_column(tmp_path):
    text = "path,label,split\ni/0.png,a,train\ni/1.png,b,Train\ni/2.png,a,val\ni/3.png,b,test"
    (write_directories(tmp_path, ["i"], 4) / "list.csv").write_text(text)
    splits = read_splits(tmp_path / "list.csv")
    assert [part.targets.tolist() for part in vars(splits).values()] == [[0, 1], [0], [1]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gone.png,cat,train", r"Line 3 .*gone\.png"),
        ("i/0.png,,train", "Line 3 .*no label"),
        ("i/0.png,cat,later", "Line 3 .*'later'"),
        ("i/0.png,cat,train,dog", "Line 3 .*more than 3"),
        ("i/0.png,Cat,train", "'cat' and 'Cat'"),
        ("i/0.png,dog,test", "'dog'"),
        ("i/0.png,cat\a,train", "Line 3 .*control character"),
        ("i/0.png,0,train\ni/0.png,1,train", "Line 2 .*'cat' and all other"),
    ],
)
def test_read_manifest_names_an_invalid_line(tmp_path, line, message):
    (write_directories(tmp_path, ["i"]) / "list.csv").write_text(
        f"path,label,split\ni/0.png,cat,train\n{line}"
    )
    with pytest.raises(CasemateError, match=message):
        read_examples(tmp_path / "list.csv")


def test_read_manifest_does_not_use_a_split_column_as_labels(tmp_path):
    (write_directories(tmp_path, ["i"], 2) / "list.csv").write_text(
        "path,split\ni/0.png,train\ni/1.png,test"
    )
    with pytest.raises(CasemateError, match="'path' and 'label'"):
        read_examples(tmp_path / "list.csv")
