"""Audio files, read as mono clips of one sample rate and padded to one length."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from casemate.data.audio import waveforms
from casemate.data.audio.waveforms import DEFAULT_SAMPLE_RATE, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from casemate.data.class_directories import list_class_files, list_example_files, walk_files
from casemate.data.class_names import ClassNames
from casemate.data.examples import Examples, RawExamples, hash_byte_strings
from casemate.data.file_types import detect_media_type, is_metadata
from casemate.data.labels import build_null_targets
from casemate.data.schema import Schema
from casemate.data.splitting import ExamplesBySplit, partition_by_split
from casemate.data.spool import Spool
from casemate.errors import CasemateError
from casemate.registry import Modality
from casemate.runtime.constraints import NonNegativeInt, Validated
from casemate.runtime.progress import show_progress

MEDIA_PROBE_FILE_COUNT = 100
# A clip this many times as long as the median makes every batch mostly padding.
MAX_LENGTH_RATIO = 10


@dataclass(frozen=True)
class AudioSchema(Schema, Validated):
    """Mono clips with values from −1 to 1.

    Attributes:
        rate: The sample rate in Hz.
        samples: The length that clips are padded to with zeros, unless one of them is longer.
    """

    modality: ClassVar[Modality] = "audio"
    model: ClassVar[str] = "keyword"
    threat: ClassVar[str | None] = "snr:30"
    method: ClassVar[str] = "escalating"

    rate: Annotated[int, Interval(ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)] = DEFAULT_SAMPLE_RATE
    samples: NonNegativeInt = 0


class AudioFiles(RawExamples):
    """Audio files, decoded and validated on construction, and stored without padding.

    They are resampled to the rate of `schema`. Without one, they keep the rate that they share.
    """

    schema: AudioSchema
    lengths: Tensor

    def __init__(
        self,
        paths: Sequence[Path],
        targets: Tensor,
        classes: ClassNames | None,
        schema: AudioSchema | None,
    ) -> None:
        self.paths, self.targets, self.classes = paths, targets, classes
        target_rate, spool, lengths = schema.rate if schema else None, Spool(), []
        with spool.file, show_progress("Reading recordings", len(paths)) as advance:
            for path in paths:
                clip, rate = waveforms.read_waveform(path, target_rate)
                schema = schema or AudioSchema(rate)
                if rate != schema.rate:
                    raise CasemateError(
                        f"{paths[0]} has a sample rate of {schema.rate} Hz and {path} of {rate} "
                        "Hz; give the model's rate as sample_rate (--sample-rate), and all files "
                        "are resampled to it."
                    )
                spool.append(clip.tobytes())
                lengths.append(len(clip))
                advance(1)
            self._clips = np.split(spool.to_array().view(np.float32), np.cumsum(lengths)[:-1])
        assert schema is not None
        self.lengths = torch.tensor(lengths)
        self.schema = replace(schema, samples=max(schema.samples, *lengths))
        self._warn_about_long_clip(schema.samples)

    def read_raw(self, indices: Tensor) -> Tensor:
        batch = np.zeros((len(indices), self.schema.samples), np.float32)
        for padded, index in zip(batch, indices.tolist(), strict=True):
            padded[: len(self._clips[index])] = self._clips[index]
        return torch.from_numpy(batch)

    def describe_example(self, index: int) -> str:
        return str(self.paths[index])

    def compute_duplicate_keys(self) -> Tensor:
        """Hash the samples, so that a WAV and a FLAC file of one recording are duplicates."""
        return hash_byte_strings(np.trim_zeros(clip).tobytes() for clip in self._clips)

    def _warn_about_long_clip(self, expected_length: int) -> None:
        rate, lengths = self.schema.rate, self.lengths
        longest, median = int(lengths.max()), int(lengths.median())
        if 0 < expected_length < longest:
            problem = f"the model was trained on at most {expected_length / rate:.3g} s"
            remedy = "It is not cropped; split or remove it if the model needs clips of one length"
        elif not expected_length and longest > MAX_LENGTH_RATIO * median:
            problem = f"the median clip {median / rate:.3g} s"
            remedy = "All are padded to the longest; split or remove it to save time and memory"
        else:
            return
        name, seconds = self.describe_example(int(self.lengths.argmax())), longest / rate
        warnings.warn(f"{name} lasts {seconds:.3g} s, and {problem}. {remedy}.", stacklevel=2)


def is_audio_directory(directory: Path) -> bool:
    """Return whether audio files outnumber images in `directory`. The reader rejects the rest."""
    files = (path for path in walk_files(directory) if not is_metadata(path.name, "recordings"))
    media_types = list(islice(filter(None, map(detect_media_type, files)), MEDIA_PROBE_FILE_COUNT))
    return 2 * media_types.count("recordings") > len(media_types)


def read_audio_directories(
    path: Path, schema: AudioSchema | None = None, classes: ClassNames | None = None
) -> ExamplesBySplit:
    """Read the recordings in the class directories under `path`."""
    paths, targets, classes, splits = list_class_files(path, "recordings", classes)
    return partition_by_split(AudioFiles(paths, targets, classes, schema), splits)


def read_clips(paths: Iterable[str | PathLike[str]], schema: AudioSchema | None = None) -> Examples:
    """Read the audio files and directories at `paths` in order. Every target is −1."""
    files: list[Path] = []
    for path in map(Path, paths):
        clips = list_example_files(path, "recordings") if path.is_dir() else [path]
        if not clips:
            raise CasemateError(f"{path} has no recordings; give WAV, FLAC or MP3 files.")
        files += clips
    if not files:
        raise CasemateError("There are no inputs; give WAV, FLAC or MP3 files, or directories.")
    return AudioFiles(files, build_null_targets(len(files)), None, schema)
