"""The sample rate at which a model gets its audio files."""

import numpy as np
import pytest
import torch
from torch import nn

import casemate as cm
from casemate.data.audio.reading import AudioSchema
from casemate.data.reading import read_examples
from casemate.errors import CasemateError

soundfile = pytest.importorskip("soundfile")


class PitchClassifier(nn.Module):
    """Tells 500 Hz from 1,000 Hz, in 0.1 s at 8 kHz."""

    def forward(self, x):
        return torch.fft.rfft(x, 800).abs()[:, [50, 100]] + torch.tensor([1.0, 0.0])


def write_tones(root, rates, suffix=".wav"):
    for label, rate in enumerate(rates):
        (root / str(label)).mkdir()
        for index in range(5):
            phase = 2 * np.pi * 500 * (label + 1) * np.arange(rate // 10) / rate + index
            path = root / str(label) / f"{index}{suffix}"
            soundfile.write(path, 0.5 * np.sin(phase), rate, format="WAV")
    return root


def measure_clean_accuracy(model, data, **options):
    return cm.audit(model, data, "snr:30", attack="fgsm", **options).clean_accuracy


@pytest.mark.parametrize("suffix", [".wav", ""])
def test_read_examples_keeps_a_common_sample_rate(tmp_path, suffix):
    write_tones(tmp_path, [8000, 8000], suffix)
    assert read_examples(tmp_path).schema == AudioSchema(8000, 800)
    assert measure_clean_accuracy(PitchClassifier(), tmp_path) == 1


def test_audit_requires_sample_rate_for_mixed_rates(tmp_path):
    write_tones(tmp_path, [8000, 16000])
    with pytest.raises(CasemateError, match=r"8000 Hz and .* 16000 Hz; .* sample_rate"):
        measure_clean_accuracy(PitchClassifier(), tmp_path)
    assert measure_clean_accuracy(PitchClassifier(), tmp_path, sample_rate=8000) == 1


def test_harden_resamples_to_16_khz_for_the_keyword_model(tmp_path):
    write_tones(tmp_path, [8000, 44100])
    run = cm.harden("keyword", tmp_path, "snr:30", method="standard", epochs=1)
    assert run.schema == AudioSchema(16000, 1600)


def test_check_sample_rate_rejects_a_purifier_for_another_rate(tmp_path):
    pipeline = cm.Pipeline(PitchClassifier(), ["band-pass"])
    with pytest.raises(CasemateError, match=r"16000 Hz, and the audio has 8000 Hz; .* rate=8000"):
        measure_clean_accuracy(pipeline, write_tones(tmp_path, [8000, 8000]))


@pytest.mark.parametrize("name", ["a.webm", "a.mp4", "a", "a.png"])
def test_read_examples_names_a_file_that_is_not_audio(tmp_path, name):
    (write_tones(tmp_path, [8000, 8000]) / "1" / name).write_bytes(b"\x1aE\xdf\xa3" + bytes(200))
    with pytest.raises(CasemateError, match=f"1/{name} cannot be read as audio"):
        read_examples(tmp_path)
