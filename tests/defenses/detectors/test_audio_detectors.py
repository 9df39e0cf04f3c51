"""Audio detectors, on models with closed-form scores."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import pad, softplus

import casemate as cm
from casemate.defenses import Mp3, NoiseFlood, NoiseFloodTrees, ThresholdVote
from casemate.defenses.detectors.audio.noise_flooding import sample_band_noise
from casemate.defenses.purifiers.audio.ffmpeg import find_ffmpeg
from casemate.models.stages import Fitting
from casemate.threats.snr import Snr

STEP = 256 / 32768


def build_constant_clips(levels, count=4000):
    return torch.tensor(levels)[:, None].repeat(1, count)


def observe_clips(model, x, lengths=None):
    return cm.Pipeline(model).observe(x, lengths)


def build_threshold_model(level):
    """Return a model that predicts class 0 if the middle sample is above `level`."""
    return lambda x: torch.stack([x[:, 2000] - level, level - x[:, 2000]], 1) * 50


def compare_mean_with_std(x, lengths=None):
    """Predict class 0 unless the clip's standard deviation exceeds its mean."""
    clips = x if lengths is None else [clip[:n] for clip, n in zip(x, lengths, strict=True)]
    return torch.stack([torch.stack([clip.mean(), clip.std()]) for clip in clips]) * 10


def test_threshold_vote_counts_votes_and_breaks_ties():
    # Quantising takes 10.4 steps to 10, and panning multiplies by 0.951.
    detector = ThresholdVote(voters=["audio-quantize", "pan-lengthen", "audio-smooth"])
    x = build_constant_clips([10.4, 10.6, 12.0, 14.0]) * STEP
    scores = detector.score(observe_clips(build_threshold_model(10.2 * STEP), x))
    assert scores.floor().tolist() == [2, 1, 0, 0]
    assert scores[2] > scores[3]
    assert detector.score(
        observe_clips(build_threshold_model(10.2 * STEP), pad(x[1:2], (0, 99)))
    ) == pytest.approx(float(scores[1]))


def test_threshold_vote_gradient_is_that_of_all_voter_margins():
    x = build_constant_clips([10.4 * STEP]).requires_grad_()
    score = ThresholdVote(voters=["audio-quantize"]).score(
        observe_clips(build_threshold_model(10.2 * STEP), x)
    )
    level = torch.tensor(0.0, requires_grad=True)
    margins = 100 * (torch.tensor([0.2, -0.2]) * STEP + level)
    (expected,) = torch.autograd.grad(softplus(-margins).sum(), level)
    assert torch.autograd.grad(score, x)[0].sum() == pytest.approx(float(expected), rel=1e-4)


def test_threshold_vote_passes_a_gradient_through_a_codec():
    try:
        find_ffmpeg(Mp3.encoder)
    except cm.CasemateError as error:
        pytest.skip(str(error))
    x = build_constant_clips([0.1]).requires_grad_()
    gradients = [
        torch.autograd.grad(
            ThresholdVote(voters=ids).score(observe_clips(build_threshold_model(0.09), x)), x
        )[0].sum()
        for ids in (["mp3"], ["mp3", "mp3"])
    ]
    assert gradients[1] < gradients[0] < 0


def test_noise_flood_finds_the_amplitude_that_changes_the_class():
    # Uniform noise of amplitude a has the deviation a / √3.
    levels, lengths = [0.0004, 0.003, 0.03, 0.2], torch.tensor([20_000, 8000, 12_000, 20_000])
    x = build_constant_clips(levels, 20_000) * (torch.arange(20_000) < lengths[:, None])
    amplitudes = [0, *np.geomspace(50, 20_000, 12) / 32768]
    expected = np.interp(math.sqrt(3) * np.array(levels), amplitudes, range(13))
    scores = NoiseFlood().score(observe_clips(compare_mean_with_std, x, lengths))
    assert np.allclose(-scores, expected, atol=0.08)


def test_noise_flood_ranks_unchanged_classes_by_margin():
    scores = NoiseFlood(loudest=100, levels=2).score(
        observe_clips(compare_mean_with_std, build_constant_clips([0.1, 0.2]))
    )
    assert -3 < scores[1] < scores[0] < -2


def test_noise_flood_gradient_is_that_of_the_noisy_margin():
    x = build_constant_clips([0.03]).requires_grad_()
    (gradient,) = torch.autograd.grad(
        NoiseFlood().score(observe_clips(compare_mean_with_std, x)), x
    )
    assert gradient.sum() == pytest.approx(-10, rel=1e-3)
    # The gradient of the standard deviation has this norm for any noise sample.
    assert (gradient - gradient.mean()).norm() == pytest.approx(10 / math.sqrt(3999), rel=1e-3)


def test_noise_flood_keeps_noise_in_bounds_and_out_of_the_padding():
    model_inputs = []

    def model(x):
        model_inputs.append(x)
        return build_threshold_model(0)(x)

    NoiseFlood().score(observe_clips(model, pad(build_constant_clips([0.9]), (0, 50))))
    assert torch.cat(model_inputs).max() == 1
    assert not torch.cat(model_inputs)[:, 4000:].any()


@pytest.mark.parametrize("band", [1, 2, 3, 4])
def test_sample_band_noise_fills_only_its_quarter_of_the_spectrum(band):
    noise = sample_band_noise(torch.empty(8, 4000), band)
    power = torch.fft.rfft(noise).abs().square()[:, :2000].view(8, 4, 500).sum((0, 2))
    assert power[band - 1] > 0.99 * power.sum()
    assert noise.var() == pytest.approx(1 / 12, rel=0.05)


def test_noise_flood_trees_flags_high_scores_with_a_gradient_towards_clean_clips():
    pytest.importorskip("sklearn")

    def classify_by_sign(x):
        return torch.stack([x.mean(1), -x.mean(1), x.std(1)], 1) * 10

    pipeline, detector = cm.Pipeline(classify_by_sign), NoiseFloodTrees(trees=10)
    clean = cm.data.batch.Batch.of(
        build_constant_clips(np.linspace(0.004, 0.008, 20).tolist()), torch.zeros(20)
    )

    def invert_batch(batch):
        return batch.with_inputs(-10 * batch.x)

    detector.fit(
        Fitting(lambda _: [clean], classify_by_sign, 3, pipeline.observe, invert_batch, None)
    )
    x = build_constant_clips([0.006, 0.06]).requires_grad_()
    scores = detector.score(pipeline.observe(x))
    assert scores.round().tolist() == [0, 1]
    assert torch.autograd.grad(scores[1], x)[0].sum() > 0


def test_audio_detectors_reject_invalid_options_and_data():
    data = (
        build_constant_clips(np.linspace(0.2, 0.3, 60).tolist()),
        torch.zeros(60, dtype=torch.long),
    )

    def fit_detector(*threat):
        detector = NoiseFloodTrees(levels=2, examples=6)
        return cm.Pipeline(build_threshold_model(0), detect=[detector], false_alarms=0.25).fit(
            data, *threat
        )

    invalid_calls = {
        "must be audio purifiers.*got jpeg": lambda: ThresholdVote(voters=["jpeg"]),
        "list of purifier ids": lambda: ThresholdVote(voters="mp3"),
        "band must be .* got 5": lambda: NoiseFlood(band=5),
        "quietest must be": lambda: NoiseFlood(quietest=500, loudest=100),
        "give `fit` a threat": fit_detector,
        "successful attacks, got 0": lambda: fit_detector(Snr(80)),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(cm.CasemateError, match=message):
            call()
