"""Classification of the files in a data directory as images, audio or metadata."""

import re
from pathlib import Path
from typing import Literal

MediaType = Literal["images", "recordings"]

# Each set ends with undecodable formats, so that the error names the right media type.
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".avif", ".jp2", ".j2k", ".tga"),
    *(".heic", ".heif", ".dcm", ".dicom", ".jxl", ".exr", ".dng", ".svg"),
}
AUDIO_SUFFIXES = {
    *(".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc"),
    *(".au", ".caf", ".sph", ".w64"),
    *(".m4a", ".aac", ".wma", ".amr", ".webm", ".weba", ".mp4", ".3gp", ".mka"),
}
IMAGE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL
)
AUDIO_SIGNATURE = re.compile(
    rb"(RIFF|RF64)....WAVE|FORM....AIF|fLaC|OggS|ID3|\xff[\xf2\xf3\xfa\xfb]|NIST_1A|\.snd|caff",
    re.DOTALL,
)
SIGNATURE_BYTES = 12

SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "icon\r"}
# Annotations, documentation and checksums, which datasets keep beside their examples.
METADATA_SUFFIXES = {
    *(".txt", ".md", ".rst", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml"),
    *(".html", ".ini", ".log", ".py", ".sh", ".ipynb", ".md5", ".sha256", ".xmp", ".aae"),
    *(".lab", ".textgrid", ".phn", ".wrd", ".identifier"),
}
METADATA_NAMES = {"readme", "license", "licence", "copying", "md5sums", "sha256sums"}
COVER_ART = re.compile(r"(cover|folder|albumart.*)\.(jpe?g|png)", re.IGNORECASE)


def is_image(name: str) -> bool:
    """Return whether the file `name` has an image suffix."""
    return _get_suffix(name) in IMAGE_SUFFIXES


def is_audio(name: str) -> bool:
    """Return whether the file `name` has an audio suffix."""
    return _get_suffix(name) in AUDIO_SUFFIXES


def is_system_file(name: str) -> bool:
    """Return whether the file `name` is hidden or created by an operating system."""
    return name.startswith(".") or name.lower() in SYSTEM_FILES


def is_metadata(name: str, media_type: MediaType) -> bool:
    """Return whether the file `name` is known not to be an example of `media_type`."""
    if media_type == "recordings" and COVER_ART.fullmatch(name):
        return True
    return _get_suffix(name) in METADATA_SUFFIXES or name.lower() in METADATA_NAMES


def detect_media_type(path: Path) -> MediaType | None:
    """Return the media type of `path` from its suffix, or else from its signature."""
    if is_image(path.name):
        return "images"
    if is_audio(path.name):
        return "recordings"
    if not path.is_file():
        return None
    with path.open("rb") as file:
        signature = file.read(SIGNATURE_BYTES)
    if IMAGE_SIGNATURE.match(signature):
        return "images"
    return "recordings" if AUDIO_SIGNATURE.match(signature) else None


def _get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()
