"""Decoding of one audio file, and quantisation of samples to 16 bits."""

import io
import re
import wave
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from casemate.errors import CasemateError, import_extra, summarise_error
from casemate.runtime.rows import spread

DEFAULT_SAMPLE_RATE = 16_000
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 384_000
MAX_SECONDS = 60
# A 16-bit sample is an integer from -FULL_SCALE to FULL_SCALE - 1.
FULL_SCALE = 2**15
# Lossy codecs overshoot full scale a little. Beyond this, the file is in some other unit.
MAX_PEAK = 2.0
BLOCK_VALUES = 2**20
# A program that streams a WAV file writes a size of about 2 or 4 GB, to mean that it is unknown.
UNKNOWN_SIZE = 0x7FFF0000
MP3_SEARCHED_BYTES = 2**24
# An encoder pads the end by up to two frames, which need not be read.
MP3_PADDING_SECONDS, MAX_MP3_PADDING_BYTES = 0.15, 2 * 1441
MP3_LENGTH_HEADER = re.compile(rb"\0{7}(Xing|Info)\0\0\0")
TRAILING_TAGS = (b"TAG", b"APETAGEX", b"LYRICS")
# Declared and actual sizes in libsndfile's log, for WAV, AIFF, AU and Wave64.
LOGGED_SIZES = re.compile(r"(?:data|SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)")
RF64_LOGGED_FRAMES = re.compile(r"from 'ds64' chunk of (\d+)")
SPHERE_FRAMES, SPHERE_HEADER_BYTES = re.compile(rb"sample_count -i (\d+)"), 1024
OGG_HEADER_BYTES, OGG_BOS_FLAG = 27, 2


def decode_audio(path: Path, rate: int = DEFAULT_SAMPLE_RATE) -> np.ndarray:
    """Return the mono samples of `path`, resampled to `rate`."""
    return read_waveform(path, rate)[0]


def read_waveform(path: Path, rate: int | None) -> tuple[np.ndarray, int]:
    """Return the mono float32 samples of `path` in −1 to 1, at `rate` if given, and their rate."""
    soundfile = import_extra("soundfile", "audio")
    if not path.is_file():
        raise CasemateError(f"There is no file {path}; check the path.")
    try:
        with path.open("rb", 0) as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            # soundfile would seek after each block, which garbles MP3 and fails on streamed FLAC.
            file.seekable = lambda: False
            clip, file_rate = _read_mono(path, file), file.samplerate
            _require_complete(path, raw, file, len(clip))
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "error_string", None) or summarise_error(error)
        problem = f"{path} cannot be read as audio ({reason.rstrip('.')})"
        raise CasemateError(f"{problem}; save it as WAV, FLAC or MP3, or remove it.") from error
    if rate and file_rate != rate:
        from scipy.signal import resample_poly  # It takes half a second to import.

        clip = resample_poly(clip, rate, file_rate)
    # Scaling an overshoot down preserves the waveform's shape, and clipping would not.
    return (clip / max(1.0, np.abs(clip).max())).astype(np.float32), rate or file_rate


def mask_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Return `x` with zeros after each clip's length in `lengths`."""
    if lengths is None:
        return x
    return x * (torch.arange(x.shape[-1], device=x.device) < spread(lengths, x))


def to_16_bits(x: Tensor) -> Tensor:
    """Round `x` to the nearest values that a 16-bit file can store."""
    return (x * FULL_SCALE).round_().clamp_(-FULL_SCALE, FULL_SCALE - 1).div_(FULL_SCALE)


def encode_wav(x: Tensor, rate: int = DEFAULT_SAMPLE_RATE) -> bytes:
    """Encode the clip `x` as a 16-bit WAV file with the sample rate `rate`."""
    if x.numel() != x.shape[-1] or not x.isfinite().all():
        problem = f"The clip has shape {tuple(x.shape)} or values that are not finite"
        raise CasemateError(f"{problem}; give one row of samples from -1 to 1.")
    steps = to_16_bits(x.detach().to("cpu", torch.float32)) * FULL_SCALE
    with io.BytesIO() as content:
        with wave.open(content, "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes(steps.short().numpy().tobytes())
        return content.getvalue()


def _read_mono(path: Path, file: Any) -> np.ndarray:
    """Read in blocks up to the limit, so that no header can make this slow or large."""
    if not MIN_SAMPLE_RATE <= file.samplerate <= MAX_SAMPLE_RATE:
        remedy = f"save it with {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}"
        raise CasemateError(f"{path} has {file.samplerate} samples a second; {remedy}.")
    blocks, count, peak = [], 0, 0.0
    size = BLOCK_VALUES // file.channels
    # If asked for more frames than it expects, libsndfile decodes and discards the rest.
    while len(block := file.read(min(size, file.frames - count), always_2d=True)):
        count += len(block)
        if count > MAX_SECONDS * file.samplerate:
            raise CasemateError(f"{path} lasts more than the limit of {MAX_SECONDS} s; split it.")
        peak = np.maximum(peak, np.abs(block).max())
        if not peak <= MAX_PEAK:
            raise CasemateError(f"{path} has a sample of size {peak:g}; scale it to -1 to 1.")
        blocks.append(block.mean(1))
    if not count:
        raise CasemateError(f"{path} holds no samples; remove it.")
    clip = np.concatenate(blocks)
    if np.abs(clip).max() < 0.5 / FULL_SCALE:
        if peak < 0.5 / FULL_SCALE:
            raise CasemateError(f"{path} is silent; remove it.")
        raise CasemateError(f"The channels of {path} cancel out; save one of them alone.")
    return clip


def _require_complete(path: Path, stream: BinaryIO, file: Any, frame_count: int) -> None:
    """Reject a truncated `file` (a SoundFile on `stream`), which libsndfile reads silently."""
    if file.format == "MP3":
        is_truncated = _is_truncated_mp3(path, stream, file, frame_count)
    elif file.format == "OGG":
        is_truncated = _is_truncated_ogg(path, stream) or frame_count < file.frames
    elif file.format == "NIST":
        stream.seek(0)
        stated = SPHERE_FRAMES.search(stream.read(SPHERE_HEADER_BYTES))
        is_truncated = bool(stated and frame_count < int(stated[1]))
    elif logged := RF64_LOGGED_FRAMES.search(file.extra_info):
        is_truncated = frame_count < int(logged[1]) < UNKNOWN_SIZE
    else:
        sizes = LOGGED_SIZES.search(file.extra_info)
        is_truncated = bool(sizes and int(sizes[2]) + 1 < int(sizes[1]) < UNKNOWN_SIZE)
    if is_truncated:
        raise CasemateError(f"{path} is truncated or damaged; copy it again, or remove it.")


def _is_truncated_mp3(path: Path, stream: BinaryIO, file: Any, frame_count: int) -> bool:
    """Check for unread data too: libsndfile stops at the declared or estimated length."""
    seconds = frame_count / file.samplerate
    padding = min(int(stream.tell() * MP3_PADDING_SECONDS / seconds), MAX_MP3_PADDING_BYTES)
    unread = stream.read(padding + 8)
    if len(unread) > padding and not any(tag in unread for tag in TRAILING_TAGS):
        raise _build_truncation_error(path, "does not state its true length")
    stream.seek(0)
    is_short = frame_count < file.frames
    return is_short and bool(MP3_LENGTH_HEADER.search(stream.read(MP3_SEARCHED_BYTES)))


def _is_truncated_ogg(path: Path, stream: BinaryIO) -> bool:
    """Check that the pages fill the file. Many recorders omit the end-of-stream flag."""
    size, end, has_begun = path.stat().st_size, 0, False
    while end < size:
        stream.seek(end)
        header = stream.read(OGG_HEADER_BYTES)
        if len(header) < OGG_HEADER_BYTES or not header.startswith(b"OggS"):
            return not header.startswith(TRAILING_TAGS)
        if header[5] & OGG_BOS_FLAG and has_begun:
            raise _build_truncation_error(path, "is several recordings joined")
        has_begun |= not header[5] & OGG_BOS_FLAG
        end += OGG_HEADER_BYTES + header[-1] + sum(stream.read(header[-1]))
    return end > size


def _build_truncation_error(path: Path, cause: str) -> CasemateError:
    remedy = "convert it to WAV or FLAC, for example with ffmpeg"
    return CasemateError(f"{path} {cause}, so its end would be lost; {remedy}.")
