"""Decoding of one image file: upright, on white, in grey or RGB, at its own bit depth.

Pillow decodes 8-bit files. It truncates deeper colour to 8 bits, so imagecodecs and tifffile
decode those; they are imported on use, because most datasets need neither.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from casemate.data.image.geometry import MAX_PIXELS, ImageGeometry, ImageShape, PixelType
from casemate.data.image.resizing import Pixels
from casemate.errors import CasemateError, summarise_error

# Pillow can open more, but some of its other readers run outside programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
UINT16_MAX = 65_535
HEADER_BYTES = 2**16

# An edge vanishes on white if it has less than this fraction of its contrast on black.
MIN_CONTRAST_RATIO = 1 / 8
# The maximum ratio of vanishing edges to remaining edges.
MAX_LOST_EDGE_RATIO = 1 / 4
# A larger image is subsampled for that check, to bound its memory.
MAX_CHECKED_SIDE = 1024


class ImageHeader(NamedTuple):
    """The `shape` (channels, height, width) and `pixel_type` of an image file."""

    shape: ImageShape
    pixel_type: PixelType


class _ImageSource(NamedTuple):
    header: ImageHeader
    decode: Callable[[], Pixels]


def read_header(path: Path, version: int) -> ImageHeader:
    """Read the header of the image at `path`. `version` is `ImageGeometry.version`."""
    with _open_source(path, version) as source:
        return source.header


def decode_image(path: Path, geometry: ImageGeometry) -> Pixels:
    """Decode the image at `path`, at a reduced size if `geometry` allows it."""
    draft_side = None
    if geometry.resize == "box":
        # A large JPEG decodes several times faster at a fraction of its size. The other modes
        # reproduce a library, which decodes every pixel.
        draft_side = round(2 * max(geometry.height, geometry.width) / geometry.crop)
    with _open_source(path, geometry.version, draft_side) as source:
        return source.decode()


def get_pixel_type(image: Image.Image, version: int) -> PixelType:
    """Return the pixel type that `image` has under the decoding `version`."""
    if version == 1 or not image.mode.startswith(("I", "F")):
        return "uint8"
    if image.mode == "F":
        return "float32"
    # Pillow opens a 16-bit PGM file in its 32-bit mode.
    return "int32" if image.mode == "I" and image.format != "PPM" else "uint16"


def convert_image(image: Image.Image, name: str, version: int) -> Pixels:
    """Convert `image` to upright grey or RGB on white. `name` is for error messages."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else UINT16_MAX
        if version > 1:
            return values[..., None] / white
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"values run from {values.min()} to {values.max()}, not 0 to {white}")
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    mode = "L" if _count_channels(image) == 1 else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if version > 1 and image.getchannel("A").getextrema() != (255, 255):
            _check_visible_on_white(np.asarray(image), 255, name)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def _open_source(path: Path, version: int, draft_side: int | None = None) -> Iterator[_ImageSource]:
    with _translate_errors(path), path.open("rb") as file:
        if version > 1 and file.read(4).startswith(tuple(TiffImagePlugin.PREFIXES)):
            import tifffile

            file.seek(0)
            with tifffile.TiffFile(file) as tiff:
                if source := _open_deep_tiff(tiff, path):
                    yield source
                    return
        Image.init()
        # TGA has no signature, so other files could pass for it.
        formats = (*FORMATS, "TGA") if path.suffix.lower() == ".tga" else FORMATS
        with Image.open(file, formats=[name for name in formats if name in Image.OPEN]) as image:
            # The base method reads the header alone; PNG's own decodes the whole image.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            # Pillow reports a TIFF's size with the orientation already applied.
            orientation = 1 if image.format == "TIFF" else orientation
            size = _get_upright_size(image.height, image.width, orientation)
            if version > 1 and (bit_depth := _read_truncated_bit_depth(image, path)):
                channels = 1 if image.tile and image.tile[0].args == "LA;16B" else 3
                header = ImageHeader((min(channels, _count_channels(image)), *size), "uint16")
                yield _ImageSource(header, partial(_decode_deep_colour, path, image, bit_depth))
                return
            if draft_side:
                image.draft(None, (draft_side, draft_side))
            header = ImageHeader((_count_channels(image), *size), get_pixel_type(image, version))
            yield _ImageSource(header, partial(_load_image, image, path, version))


def _load_image(image: Image.Image, path: Path, version: int) -> Pixels:
    image.load()
    return convert_image(image, str(path), version)


def _count_channels(image: Image.Image) -> int:
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def _get_upright_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    if height * width > MAX_PIXELS:
        raise Image.DecompressionBombError
    return (width, height) if orientation in TRANSPOSED_ORIENTATIONS else (height, width)


def _read_truncated_bit_depth(image: Any, path: Path) -> int | None:
    """Return the bit depth of a file that Pillow would truncate to 8 bits, or else None."""
    if image.mode.startswith(("I", "F")):
        return None
    if image.format == "PNG":
        return 16 if image.tile[0].args.endswith(";16B") else None
    if image.format == "PPM" and image.tile[0].codec_name != "raw" and image.mode == "RGB":
        if image.tile[0].args[-1] > 255:
            raise ValueError("it is a colour PPM file of over 8 bits")
        return None
    if image.format not in ("AVIF", "JPEG2000"):
        return None
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if image.format == "AVIF":
        # The av1C box has the flags high_bitdepth and twelve_bit in its third byte.
        return {0x40: 10, 0x60: 12}.get(header[header.find(b"av1C") + 6] & 0x60)
    # The SIZ segment follows the start of the codestream, and gives the depth of a component.
    start = header.find(b"\xff\x4f\xff\x51")
    bit_depth = (header[start + 42] & 0x7F) + 1 if start >= 0 else 8
    return bit_depth if bit_depth > 8 else None


def _decode_deep_colour(path: Path, image: Image.Image, bit_depth: int) -> np.ndarray:
    import imagecodecs

    codec = {"PNG": "png", "AVIF": "avif", "JPEG2000": "jpeg2k"}[str(image.format)]
    values = getattr(imagecodecs, f"{codec}_decode")(path.read_bytes())
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    pixels = np.atleast_3d(values).astype(np.float32) / (2**bit_depth - 1)
    return _flatten_upright(pixels, orientation, path)


def _open_deep_tiff(tiff: Any, path: Path) -> _ImageSource | None:
    """Open a TIFF file of over 8 bits. Return None for any other."""
    import tifffile

    page = tiff.pages.first
    if any(other.shape == page.shape for other in tiff.pages[1:2]):
        problem = f"{path} is a stack of {len(tiff.pages)} pages, and an example is one image"
        raise CasemateError(f"{problem}; save each page as a file, or give the stacks as arrays.")
    if np.max(page.bitspersample) <= 8:
        return None
    colour_spaces = tifffile.PHOTOMETRIC
    channels = 3 if page.photometric == colour_spaces.RGB else 1
    has_alpha = tuple(page.extrasamples) == (tifffile.EXTRASAMPLE.UNASSALPHA,)
    is_known = page.photometric <= colour_spaces.RGB and page.dtype.kind in "uif"
    if not is_known or page.samplesperpixel != channels + has_alpha or page.imagedepth != 1:
        problem = f"{path} has shape {page.shape} in {page.dtype}, and is neither grey nor RGB"
        raise CasemateError(f"{problem}; convert it, or give such images as arrays.")
    orientation = page.tags.valueof("Orientation", 1)
    size = _get_upright_size(page.imagelength, page.imagewidth, orientation)
    pixel_type: PixelType = "uint16" if page.dtype == np.uint16 else "int32"
    if page.dtype.kind == "f":
        pixel_type = "float32"

    def decode() -> np.ndarray:
        values = page.asarray()
        values = np.moveaxis(values, 0, 2) if page.axes == "SYX" else np.atleast_3d(values)
        pixels = values.astype(np.float32) / (1 if pixel_type == "float32" else UINT16_MAX)
        if page.photometric == colour_spaces.MINISWHITE and pixel_type == "uint16":
            pixels[..., 0] = 1 - pixels[..., 0]
        return _flatten_upright(pixels, orientation, path)

    return _ImageSource(ImageHeader((channels, *size), pixel_type), decode)


def _flatten_upright(pixels: np.ndarray, orientation: int, path: Path) -> np.ndarray:
    """Apply an EXIF `orientation`, and composite any alpha channel on white."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    flipped_axes = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
    pixels = np.flip(pixels, flipped_axes.get(orientation, ()))
    if pixels.shape[2] not in (2, 4):
        return pixels
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if not 0 <= alpha.min() <= alpha.max() <= 1:
        raise ValueError("its last channel is marked as alpha, and exceeds full opacity")
    _check_visible_on_white(pixels, 1, str(path))
    return colour * alpha + (1 - alpha)


def _check_visible_on_white(pixels: np.ndarray, white: int, name: str) -> None:
    """Reject `pixels`, with alpha last, whose content a white background would hide."""
    stride = 1 + min(pixels.shape[:2]) // MAX_CHECKED_SIDE
    pixels = pixels[::stride, ::stride] / np.float32(white)
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    # In a fully transparent image, the last channel is not really alpha.
    on_black = colour * alpha if alpha.any() else colour
    on_white = colour * alpha + (1 - alpha)
    lost, visible = 0.0, 0.0
    for axis in (0, 1):
        black_edges, white_edges = (np.abs(np.diff(x, axis=axis)) for x in (on_black, on_white))
        lost += (black_edges - white_edges / MIN_CONTRAST_RATIO).clip(0).sum()
        visible += white_edges.sum()
    if lost > MAX_LOST_EDGE_RATIO * visible:
        raise CasemateError(
            f"{name} has content that only its alpha channel shows, such as white strokes on "
            "transparency, and a white background would erase it; save the images without "
            "transparency, on the background that the model expects."
        )


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CasemateError:
        raise
    except Image.DecompressionBombError as error:
        message = f"{path} has more than the limit of {MAX_PIXELS:,} pixels; scale it down."
        raise CasemateError(message) from error
    except Exception as error:  # Decoders raise many exception types for a damaged file.
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "its format is not supported" if is_unknown else summarise_error(error)
        remedy = "save it again as PNG or JPEG, or remove it"
        raise CasemateError(f"{path} cannot be read as an image ({reason}); {remedy}.") from error
