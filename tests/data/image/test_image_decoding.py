"""Bit depth, transparency and file types of image files."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch.utils.data import DataLoader

import casemate as cm
from casemate.data.image.geometry import ImageGeometry
from casemate.data.reading import read_examples, read_unlabelled
from casemate.data.standardisation import convert_to_input_units
from casemate.errors import CasemateError

# 12-bit values in 16 bits, which 8 bits would reduce to 16 levels.
RGB = np.random.default_rng(0).integers(0, 4096, (6, 8, 3), dtype=np.uint16)
GREY = RGB[..., 0].copy()
OPAQUE = np.full_like(GREY, 65535)
FLOATS = RGB / np.float32(4096)


def load_all_inputs(examples):
    return examples.load_inputs(torch.arange(len(examples)))


def to_tensor(values, full_scale=1):
    return torch.tensor(np.atleast_3d(values).astype(np.float32)).permute(2, 0, 1) / full_scale


def write_image(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        is_rgb = values.ndim == 3
        tifffile.imwrite(path, values, **{"photometric": "rgb" if is_rgb else None} | options)
    elif path.suffix == ".pgm":
        Image.fromarray(values).save(path)
    else:
        imagecodecs.imwrite(path, np.ascontiguousarray(values), **options)
    return path


@pytest.mark.parametrize(
    ("name", "values", "options", "expected"),
    [
        ("grey.png", GREY, {}, to_tensor(GREY, 65535)),
        ("grey.pgm", GREY, {}, to_tensor(GREY, 65535)),
        ("grey-alpha.png", np.dstack([GREY, OPAQUE]), {}, to_tensor(GREY, 65535)),
        ("rgb.png", RGB, {}, to_tensor(RGB, 65535)),
        ("rgba.png", np.dstack([RGB, OPAQUE]), {}, to_tensor(RGB, 65535)),
        ("rgb.jp2", RGB, {"reversible": True, "bitspersample": 12}, to_tensor(RGB, 4095)),
        ("rgb.avif", RGB, {"level": 100, "bitspersample": 12}, to_tensor(RGB, 4095)),
        ("rgb.tif", RGB, {"compression": "lzw"}, to_tensor(RGB, 65535)),
        ("big-endian.tif", GREY, {"byteorder": ">"}, to_tensor(GREY, 65535)),
        ("planar.tif", RGB.transpose(2, 0, 1), {"planarconfig": 2}, to_tensor(RGB, 65535)),
        ("turned.tif", np.rot90(RGB), {"extratags": [(274, 3, 1, 6)]}, to_tensor(RGB, 65535)),
        ("int32.tif", GREY.astype(np.int32), {}, to_tensor(GREY, 65535)),
        ("uint32.tif", RGB.astype(np.uint32), {}, to_tensor(RGB, 65535)),
        ("float.tif", FLOATS[..., 0], {}, to_tensor(FLOATS[..., 0])),
        ("double.tif", FLOATS.astype(np.float64), {}, to_tensor(FLOATS)),
    ],
)
def test_read_unlabelled_preserves_the_bit_depth(tmp_path, name, values, options, expected):
    examples = read_unlabelled(write_image(tmp_path / name, values, **options))
    assert torch.equal(load_all_inputs(examples)[0], expected)
    assert torch.equal(load_all_inputs(examples.cache_on_device(torch.device("cpu")))[0], expected)


def test_read_dataset_preserves_the_bit_depth_of_pil_images():
    images = [Image.fromarray(GREY), Image.fromarray((GREY // 16).astype(np.uint8))]
    examples = read_examples(DataLoader(list(zip(images, [0, 1], strict=True))))
    expected = torch.stack([to_tensor(GREY, 65535), to_tensor(GREY // 16, 255)])
    assert torch.equal(load_all_inputs(examples), expected)


def test_resize_image_preserves_the_bit_depth(tmp_path):
    path = write_image(tmp_path / "a.png", np.full((9, 13, 3), 1001, np.uint16))
    for channels in (1, 3):
        x = load_all_inputs(
            read_unlabelled(path, geometry=ImageGeometry(channels, 4, 4, resize="center"))
        )
        assert torch.allclose(x * 65535, torch.full((1, channels, 4, 4), 1001.0), atol=0.01)


def test_audit_distinguishes_16_bit_levels(tmp_path):
    def compute_logits(x):
        score = (x.flatten(1).mean(1) * 65535 - 1050) / 10
        return torch.stack([-score, score], 1)

    for index in range(8):
        values = np.full((4, 4), 1000 + 100 * (index % 2) + index, np.uint16)
        write_image(tmp_path / str(index % 2) / f"{index}.png", values)
    report = cm.audit(compute_logits, tmp_path, cm.Linf(5 / 65535), effort="quick")
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 1)


@pytest.mark.parametrize(
    ("values", "bounds"),
    [(GREY, (0, 65535)), (GREY.astype(np.int16) - 1024, (-1024, 3072)), (GREY - 0.5, (-1, 4096))],
)
def test_convert_to_input_units_restores_file_values_for_bounds_in_file_units(
    tmp_path, values, bounds
):
    examples = read_unlabelled(write_image(tmp_path / "a.tif", values))
    assert torch.equal(
        load_all_inputs(convert_to_input_units(examples, bounds, None)[0])[0], to_tensor(values)
    )


@pytest.mark.parametrize("values", [GREY.astype(np.int16) - 1024, GREY.astype(np.float32)])
def test_convert_to_input_units_rejects_image_values_outside_the_bounds(tmp_path, values):
    examples = read_unlabelled(write_image(tmp_path / "a.tif", values))
    with pytest.raises(CasemateError, match=rf"from {values.min():g} to .*a\.tif.*bounds"):
        convert_to_input_units(examples, (0, 1), None)


def test_image_geometry_without_a_stored_version_decodes_to_8_bits(tmp_path):
    stored = {"channels": 1, "height": 6, "width": 8, "crop": 1.0, "interpolation": "bilinear"}
    path = write_image(tmp_path / "a.png", GREY)
    x = load_all_inputs(read_unlabelled(path, geometry=ImageGeometry.from_json(stored)))
    assert torch.equal(x[0], to_tensor((GREY / 257).round(), 255))


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "stack of 5 pages"), ({"planarconfig": 2}, "neither grey nor RGB")],
)
def test_read_unlabelled_rejects_tiffs_with_extra_pages_or_bands(tmp_path, options, message):
    path = write_image(tmp_path / "a.tif", np.stack([GREY] * 5), photometric=1, **options)
    with pytest.raises(CasemateError, match=rf"a\.tif .*{message}"):
        read_unlabelled(path)


def draw_strokes(levels, dtype=np.uint8):
    """Draw one opaque row for each grey level, from 0 to 1, on transparency."""
    pixels, white = np.zeros((12, 12, 4), dtype), np.iinfo(dtype).max
    for index, level in enumerate(levels):
        pixels[2 + 3 * index, 2:10] = [*[level * white] * 3, white]
    return pixels


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("levels", [[1], [0.97], [1, 0]])
def test_decode_image_rejects_strokes_that_a_white_background_erases(tmp_path, levels, dtype):
    path = write_image(tmp_path / "a.png", draw_strokes(levels, dtype))
    with pytest.raises(CasemateError, match=r"a\.png has content that only its alpha"):
        load_all_inputs(read_unlabelled(path))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_decode_image_composites_dark_strokes_on_white(tmp_path, dtype):
    pixels = draw_strokes([0], dtype)
    x = load_all_inputs(read_unlabelled(write_image(tmp_path / "a.png", pixels)))
    assert torch.equal(x[0, :1], to_tensor(pixels[..., 3] == 0))


@pytest.mark.parametrize(("name", "image_format"), [("a.tga", "TGA"), ("a", "PNG"), ("a.1", "BMP")])
def test_read_image_directories_reads_images_with_any_suffix(tmp_path, name, image_format):
    pixels = (RGB // 16).astype(np.uint8)
    write_image(tmp_path / "ant/0.png", pixels)
    (tmp_path / "bee").mkdir()
    Image.fromarray(pixels).save(tmp_path / "bee" / name, image_format)
    for metadata in ("bee/boxes.txt", "bee/README", "bee/a.xml", "archive.zip"):
        (tmp_path / metadata).write_text("metadata")
    examples = read_examples(tmp_path)
    assert examples.targets.tolist() == [0, 1]
    assert torch.equal(load_all_inputs(examples)[1], to_tensor(pixels, 255))


@pytest.mark.parametrize("name", ["a.dcm", "a.webm", "a.mp4", "a.wav", "a.npy", "a", "a.txt"])
def test_read_image_directories_rejects_a_class_without_readable_images(tmp_path, name):
    for index in range(2):
        write_image(tmp_path / f"ant/{index}.png", GREY)
    (tmp_path / "bee").mkdir()
    (tmp_path / "bee" / name).write_bytes(bytes(200))
    with pytest.raises(CasemateError, match=f"bee/{name}[ ;]"):
        read_examples(tmp_path)
