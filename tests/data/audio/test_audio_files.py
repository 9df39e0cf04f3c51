"""Reading audio files in common formats."""

import shutil
import struct

import numpy as np
import pytest
import torch
from support.audio import write_clip

from casemate.data.audio import waveforms
from casemate.data.audio.reading import (
    AudioSchema,
    is_audio_directory,
    read_audio_directories,
    read_clips,
)
from casemate.data.splitting import create_missing_splits
from casemate.errors import CasemateError

soundfile = pytest.importorskip("soundfile")


def generate_tone(rate=16000, seconds=0.25, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def write_audio(path, x, rate=16000, subtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, x, rate, subtype)
    return path


def read_single_clip(path):
    return read_clips([path], AudioSchema(16000)).load_inputs(torch.arange(1))[0].numpy()


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "tolerance"),
    [
        ("a.wav", 16000, 1, "PCM_16", 1e-4),
        ("a.WAV", 8000, 1, "PCM_U8", 0.02),
        ("a.wav", 8000, 1, "ULAW", 0.03),
        ("a.wav", 44100, 2, "PCM_24", 2e-3),
        ("a.wav", 96000, 6, "FLOAT", 2e-3),
        ("é 音.flac", 22050, 2, "PCM_16", 2e-3),
        ("a.mp3", 48000, 2, None, 0.05),
    ],
)
def test_read_clips_gives_the_same_samples_for_every_format(
    tmp_path, name, rate, channels, subtype, tolerance
):
    x = read_single_clip(
        write_audio(tmp_path / name, np.tile(generate_tone(rate)[:, None], channels), rate, subtype)
    )
    assert abs(len(x) - 4000) <= 1
    assert np.abs(x[200:3800] - generate_tone()[200:3800]).max() < tolerance


def test_read_clips_resamples_without_aliasing(tmp_path):
    mixture = (generate_tone(48000) + generate_tone(48000, pitch=15000)) / 2
    x = read_single_clip(write_audio(tmp_path / "a.wav", mixture, 48000))
    assert np.abs(x - generate_tone() / 2)[200:-200].max() < 2e-3


def test_read_clips_scales_an_overshoot_instead_of_clipping(tmp_path):
    x = read_single_clip(write_audio(tmp_path / "a.wav", 2.4 * generate_tone(), subtype="FLOAT"))
    assert np.allclose(x, 2 * generate_tone(), atol=1e-4)


def test_write_clip_round_trips_exactly(tmp_path):
    x = torch.cat([torch.tensor([-1.0, 1.0]), torch.rand(99) - 0.5])
    write_clip(tmp_path / "a.wav", x)
    assert soundfile.info(tmp_path / "a.wav").subtype == "PCM_16"
    assert np.array_equal(read_single_clip(tmp_path / "a.wav"), waveforms.to_16_bits(x))
    assert (waveforms.to_16_bits(x) - x).abs().max() <= 2**-15


def test_read_audio_directories_pads_to_the_longest_clip(tmp_path):
    for split, seconds in (("train", 0.1), ("test", 0.2)):
        for name in ("yes", "no"):
            write_audio(tmp_path / "all" / split / name / "a.wav", generate_tone(seconds=seconds))
    (tmp_path / "all" / "train" / "no" / "cover.png").touch()
    (tmp_path / "all" / "train" / "no" / "._a.wav").touch()
    assert is_audio_directory(tmp_path)
    train = read_audio_directories(tmp_path)["train"]
    assert (train.classes, train.schema) == (("no", "yes"), AudioSchema(16000, 3200))
    batch = train.take(torch.arange(2))
    assert batch.lengths.tolist() == [1600, 1600]
    assert batch.x.shape == (2, 3200) and not batch.x[:, 1600:].any()


def test_is_audio_directory_ignores_a_minority_of_recordings(tmp_path):
    for name in ("a.png", "b.png", "c.wav"):
        (tmp_path / name).touch()
    assert not is_audio_directory(tmp_path)


def test_read_clips_keeps_a_long_clip_and_warns(tmp_path):
    short = [write_audio(tmp_path / f"{n}.wav", generate_tone(seconds=0.01)) for n in range(2)]
    long = write_audio(tmp_path / "long.wav", generate_tone())
    assert read_clips(short, AudioSchema(samples=1000)).input_shape == (1000,)
    with pytest.warns(UserWarning, match=r"long.wav lasts 0.25 s, and the model"):
        clips = read_clips([long, *short], AudioSchema(samples=1000))
    assert (clips.lengths.tolist(), clips.describe_example(0)) == ([4000, 160, 160], str(long))
    with pytest.warns(UserWarning, match=r"long.wav lasts 0.25 s, and the median"):
        read_clips([tmp_path])


def test_create_missing_splits_keeps_duplicates_across_audio_formats_together(tmp_path):
    for number in range(20):
        x = (generate_tone(seconds=0.01, pitch=300 + 50 * number) * 2**15).astype(np.int16)
        write_audio(tmp_path / str(number % 2) / f"{number}.wav", x)
        write_audio(tmp_path / str(number % 2) / f"{number}.flac", np.pad(x, (0, 9)))
    splits = create_missing_splits(read_audio_directories(tmp_path), seed=0)
    stems = [
        {s.describe_example(n).rpartition(".")[0] for n in range(len(s))}
        for s in vars(splits).values()
    ]
    assert sum(map(len, stems)) == 20


@pytest.mark.parametrize(
    ("x", "rate", "message"),
    [
        (np.zeros(0), 16000, "no samples"),
        (np.zeros(100), 16000, "silent"),
        (np.stack([generate_tone(), -generate_tone()], 1), 16000, "cancel"),
        (np.array([0.1, np.nan]), 16000, "size nan"),
        (generate_tone() * 2**15, 16000, "scale it"),
        (generate_tone(1000, 61, 50), 1000, "limit of 60 s"),
        (generate_tone(), 1, "samples a second"),
    ],
)
def test_read_clips_rejects_unusable_recordings(tmp_path, x, rate, message):
    with pytest.raises(CasemateError, match=message) as raised:
        read_clips([write_audio(tmp_path / "bad.wav", x, rate, "FLOAT")])
    assert "bad.wav" in str(raised.value)


FORMATS = [
    (kind, None)
    for kind in ["WAV", "RF64", "W64", "NIST", "FLAC", "AIFF", "AU", "CAF", "MP3", "OGG"]
]
for_each_format = pytest.mark.parametrize(("kind", "subtype"), [*FORMATS, ("OGG", "OPUS")])


def write_noisy_tone(path, kind, subtype):
    noise = 0.05 * np.random.default_rng(0).standard_normal(48000)
    soundfile.write(path, generate_tone(seconds=3) + noise, 16000, subtype, format=kind)
    return path.read_bytes()


@for_each_format
def test_read_clips_reads_complete_files_and_rejects_truncated_ones(tmp_path, kind, subtype):
    content = write_noisy_tone(file := tmp_path / "a.wav", kind, subtype)
    assert len(read_single_clip(file)) == 48000
    for fraction in (0, 0.01, 0.6, 0.99):
        file.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(CasemateError, match=r"a\.wav"):
            read_clips([file])


@for_each_format
def test_decode_audio_gives_valid_samples_or_a_one_line_error_for_a_corrupt_header(
    tmp_path, kind, subtype
):
    content, random = (
        write_noisy_tone(file := tmp_path / "a.wav", kind, subtype),
        np.random.default_rng(0),
    )
    for offset, byte in random.integers([64, 256], size=(12, 2)).tolist():
        file.write_bytes(content[:offset] + bytes([byte]) + content[offset + 1 :])
        try:
            assert np.abs(waveforms.decode_audio(file)).max() <= 1
        except CasemateError as error:
            assert "a.wav" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_read_clips_accepts_a_tagged_ogg_and_rejects_a_corrupt_or_chained_one(tmp_path, subtype):
    content = write_noisy_tone(file := tmp_path / "a.ogg", "OGG", subtype)
    file.write_bytes(content + b"TAG" + bytes(125))
    assert len(read_single_clip(file)) == 48000
    middle = len(content) // 2
    corrupt = content[:middle] + bytes(50) + content[middle + 50 :]
    for damaged, message in ((content * 2, "joined"), (corrupt, "damaged")):
        file.write_bytes(damaged)
        with pytest.raises(CasemateError, match=message):
            read_clips([file])


def test_read_clips_accepts_a_streamed_wav_and_a_wrong_suffix(tmp_path):
    content = bytearray(write_audio(tmp_path / "a.wav", generate_tone()).read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", 2**32 - 1)
    (tmp_path / "a.wav").write_bytes(content)
    shutil.copy(tmp_path / "a.wav", tmp_path / "b.mp3")
    assert read_clips([tmp_path]).lengths.tolist() == [4000, 4000]


def test_read_clips_accepts_a_tagged_mp3_and_rejects_unread_audio(tmp_path):
    content = write_audio(tmp_path / "a.mp3", generate_tone(seconds=2)).read_bytes()
    (tmp_path / "a.mp3").write_bytes(content + b"TAG" + bytes(125))
    assert len(read_single_clip(tmp_path / "a.mp3")) == 32000
    (tmp_path / "a.mp3").write_bytes(content * 2)
    with pytest.raises(CasemateError, match="true length"):
        read_clips([tmp_path])


def test_read_clips_is_independent_of_the_block_size(tmp_path, monkeypatch):
    expected = read_single_clip(write_audio(tmp_path / "a.mp3", generate_tone(seconds=1)))
    monkeypatch.setattr(waveforms, "BLOCK_VALUES", 1000)
    assert np.allclose(read_single_clip(tmp_path / "a.mp3"), expected, atol=1e-6)


def test_read_clips_rejects_paths_without_recordings(tmp_path):
    for paths in ([], [tmp_path], [tmp_path / "absent.wav"]):
        with pytest.raises(CasemateError):
            read_clips(paths)
