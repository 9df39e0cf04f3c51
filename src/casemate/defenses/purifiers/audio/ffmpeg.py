"""Encoding and decoding 16-bit clips with the ffmpeg program."""

import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from casemate.errors import CasemateError, summarise_error

SAMPLE_DTYPE = np.dtype("<i2")
INSTALL_HINT = "on Debian or Ubuntu, run: apt-get install ffmpeg libavcodec-extra"
# Starting ffmpeg costs as much as encoding ten short clips, but its time is quadratic in the
# number of streams, and each stream keeps a file open.
MAX_STREAMS = 64
# Silence appended to each clip, to flush codecs that buffer samples.
TAIL_SECONDS = 0.02
PROBE_SECONDS, PROBE_BAND, PROBE_LEVEL = 1, (300, 3400), 3000

_QUIET_FLAGS = ("-nostdin", "-hide_banner", "-loglevel", "error", "-filter_threads", "1")
_NO_PROBE_FLAGS = ("-probesize", "32")


@dataclass(frozen=True)
class CodecConfig:
    """Codec settings. Clips at the sample rate `rate` are resampled to `coded_rate` and back."""

    encoder: str
    decoder: str
    bits_per_second: int
    coded_rate: int
    rate: int


def run_round_trips(
    clips: Sequence[np.ndarray], config: CodecConfig, worker_count: int = 1
) -> list[np.ndarray]:
    """Encode and decode `clips` under `config` in `worker_count` threads, keeping alignment."""
    executable = find_ffmpeg(config.encoder)
    delay = _measure_delay(executable, config)
    count = -(-len(clips) // MAX_STREAMS)
    size = -(-len(clips) // max(count, 1))
    groups = [clips[index * size : (index + 1) * size] for index in range(count)]
    with ThreadPoolExecutor(worker_count) as pool:
        decoded = chain(*pool.map(partial(_encode_and_decode, executable, config), groups))
        pairs = zip(clips, decoded, strict=True)
        return [_remove_delay(output, delay, len(clip)) for clip, output in pairs]


def find_ffmpeg(encoder: str) -> str:
    """Return the path of ffmpeg, after checking that it has `encoder`."""
    path = shutil.which("ffmpeg")
    if path is None:
        raise CasemateError(f"ffmpeg is required but is not on the PATH; {INSTALL_HINT}")
    executable = str(Path(path).absolute())
    if encoder not in _list_encoders(executable):
        raise CasemateError(f"{executable} was built without the encoder {encoder}; {INSTALL_HINT}")
    return executable


@cache
def _list_encoders(executable: str) -> frozenset[str]:
    rows = (line.split() for line in _run_ffmpeg(executable, ["-encoders"]).splitlines())
    return frozenset(row[1] for row in rows if len(row) > 1)


@cache
def _measure_delay(executable: str, config: CodecConfig) -> int:
    """Measure the codec's delay in samples, which differs between ffmpeg builds."""
    from scipy import signal

    count = PROBE_SECONDS * config.rate
    band = signal.butter(8, PROBE_BAND, "bandpass", fs=config.rate, output="sos")
    noise = signal.sosfilt(band, np.random.default_rng(0).standard_normal(count))
    probe = PROBE_LEVEL * noise / noise.std()
    (output,) = _encode_and_decode(executable, config, [probe.astype(SAMPLE_DTYPE)])
    return int(signal.correlate(output.astype(float), probe).argmax()) - (count - 1)


def _encode_and_decode(
    executable: str, config: CodecConfig, clips: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Round-trip `clips` as independent streams of one file."""
    raw, indices = ("-f", "s16le", "-ar", str(config.rate)), range(len(clips))
    encode = [
        *chain.from_iterable((*raw, *_NO_PROBE_FLAGS, "-i", f"{n}.in") for n in indices),
        *chain.from_iterable(("-map", str(n)) for n in indices),
        *("-c:a", config.encoder, "-b:a", str(config.bits_per_second), "-threads", "1"),
        *("-ar", str(config.coded_rate), "-f", "nut", "coded"),
    ]
    decode = [
        *("-c:a", config.decoder, *_NO_PROBE_FLAGS, "-f", "nut", "-i", "coded"),
        *chain.from_iterable(("-map", f"0:{n}", *raw, f"{n}.out") for n in indices),
    ]
    tail = round(TAIL_SECONDS * config.rate)
    with TemporaryDirectory(prefix="casemate-") as directory:
        for index, clip in enumerate(clips):
            np.pad(clip, (0, tail)).astype(SAMPLE_DTYPE).tofile(Path(directory, f"{index}.in"))
        _run_ffmpeg(executable, encode, directory)
        _run_ffmpeg(executable, decode, directory)
        return [np.fromfile(Path(directory, f"{index}.out"), SAMPLE_DTYPE) for index in indices]


def _remove_delay(clip: np.ndarray, delay: int, length: int) -> np.ndarray:
    return np.pad(clip, (max(-delay, 0), length + max(delay, 0)))[max(delay, 0) :][:length]


def _run_ffmpeg(executable: str, arguments: Sequence[str], directory: str | None = None) -> str:
    command = [executable, *_QUIET_FLAGS, *arguments]
    try:
        process = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise CasemateError(
            f"{executable} does not start ({summarise_error(error)}); {INSTALL_HINT}"
        ) from error
    if process.returncode:
        reason = process.stderr.strip().partition("\n")[0] or f"status {process.returncode}"
        raise CasemateError(
            f"ffmpeg failed ({reason}); check the codec's bitrate and rate, and the free space in "
            "the temporary directory."
        )
    return process.stdout
