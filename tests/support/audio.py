"""Audio files for tests."""

from pathlib import Path

from torch import Tensor

from casemate.data.audio.waveforms import DEFAULT_SAMPLE_RATE, encode_wav


def write_clip(path: Path, x: Tensor, rate: int = DEFAULT_SAMPLE_RATE) -> None:
    """Save the unpadded clip `x` to `path` as a 16-bit WAV with the sample rate `rate`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_wav(x, rate))
