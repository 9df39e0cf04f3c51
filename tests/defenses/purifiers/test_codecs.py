"""Round trips through ffmpeg."""

import sys

import numpy as np
import pytest
import torch
from scipy import signal

import casemate as cm
from casemate.defenses import Aac, Amr, Mp3, Opus, Speex
from casemate.defenses.purifiers.audio import ffmpeg

CODECS = [Mp3, Aac, Opus, Speex, Amr]


def require_codec(codec):
    try:
        ffmpeg.find_ffmpeg(codec.encoder)
    except cm.CasemateError as error:
        pytest.skip(str(error))
    return codec


def generate_band_noise(count, samples, band=(400, 3200), rate=16_000):
    shape = signal.butter(8, band, "bandpass", fs=rate, output="sos")
    white = np.random.default_rng(1).standard_normal((count, samples))
    return 0.15 * torch.tensor(signal.sosfilt(shape, white), dtype=torch.float32)


def measure_lag(x, coded):
    return signal.correlate(coded.numpy(), x.numpy()).argmax() - (len(x) - 1)


def compute_similarity(x, coded):
    return torch.cosine_similarity(x, coded, dim=-1)


@pytest.mark.parametrize("codec", CODECS)
def test_codec_preserves_alignment_and_length(codec):
    x = generate_band_noise(3, 4001)
    x[2] = 0.2 * torch.tensor(signal.chirp(np.arange(4001) / 16_000, 400, 0.25, 3200))
    coded = require_codec(codec)()(x)
    assert list(map(measure_lag, x, coded)) == [0, 0, 0]
    assert ((compute_similarity(x, coded) > 0.7) & (compute_similarity(x, coded) < 0.9999)).all()
    assert (compute_similarity(x[:2, -100:], coded[:2, -100:]) > 0.5).all(), (
        "the end must not be lost"
    )
    assert torch.equal(coded, (coded * 32768).round() / 32768)


@pytest.mark.parametrize(("codec", "rate"), [(Mp3, 44_100), (Speex, 8000), (Opus, 22_050)])
def test_codec_preserves_alignment_at_other_sample_rates(codec, rate):
    x = generate_band_noise(1, rate // 4, rate=rate)
    assert measure_lag(x[0], require_codec(codec)(rate=rate)(x)[0]) == 0


def test_amr_and_its_surrogate_drop_the_upper_band():
    high = generate_band_noise(1, 4000, (5000, 6500))
    amr, mp3 = require_codec(Amr)(), require_codec(Mp3)()
    assert amr(high).norm() < 0.05 * high.norm() < 0.1 * mp3(high).norm()
    assert amr.stand_ins()[0](high).norm() < 0.05 * high.norm()
    assert torch.equal(mp3.stand_ins()[0](high), high)


def test_aac_error_grows_at_a_lower_bitrate():
    x = generate_band_noise(1, 4000)
    coarse, fine = ((require_codec(Aac)(bitrate=bits)(x) - x).norm() for bits in (12, 48))
    assert coarse > 2 * fine


def test_run_round_trips_keeps_clip_order_across_groups_and_threads(monkeypatch):
    clips = [
        (32768 * clip[: 900 + 50 * n]).short().numpy()
        for n, clip in enumerate(generate_band_noise(5, 1200))
    ]
    config = require_codec(Speex)().codec_config
    single_group = ffmpeg.run_round_trips(clips, config)
    monkeypatch.setattr(ffmpeg, "MAX_STREAMS", 3)
    assert all(
        map(np.array_equal, single_group, ffmpeg.run_round_trips(clips, config, worker_count=2))
    )


@pytest.mark.skipif(sys.platform == "win32", reason="the mock is a shell script")
@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "ffmpeg is required.*apt-get install ffmpeg"),
        ("echo ' A..... aac  AAC'", "without the encoder libspeex.*libavcodec-extra"),
        ("echo 'No space left' >&2; exit 1", r"ffmpeg failed \(No space left\)"),
    ],
)
def test_codec_errors_name_the_ffmpeg_problem(script, message, tmp_path, monkeypatch):
    if script:
        (tmp_path / "ffmpeg").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "ffmpeg").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(cm.CasemateError, match=message):
        Speex()(generate_band_noise(1, 400))
