"""The contract of every audio defence, and the behaviour of each non-codec purifier."""

import copy
import math
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import torch
from scipy import ndimage, signal
from torch import nn
from torch.nn.functional import pad

import casemate as cm
from casemate import defenses
from casemate.data.audio.waveforms import mask_padding
from casemate.defenses.detectors.audio.base import AudioDetector
from casemate.defenses.purifiers.audio.codecs import AudioCodec
from casemate.defenses.purifiers.audio.ffmpeg import find_ffmpeg
from casemate.defenses.purifiers.audio.filters import resample_by_ratio
from casemate.models.stages import list_gradient_indices, use_stage_gradient
from casemate.registry import build_component, list_entries
from casemate.threats.snr import Snr

RATE, WIDTH = 16_000, 1600
PITCHES = torch.tensor([500.0, 1100, 2300])
THREAT = Snr(14)
PURIFIERS = [entry.id for entry in list_entries("purifier") if entry.modalities == ("audio",)]
NON_CODEC_PURIFIERS = [
    id for id in PURIFIERS if not isinstance(build_component("purifier", id), AudioCodec)
]
DETECTORS = [
    entry.id for entry in list_entries("detector") if issubclass(entry.factory, AudioDetector)
]
QUICK_OPTIONS = {
    "threshold-vote": {"voters": ["band-pass", "audio-quantize", "audio-smooth"]},
    "noise-flood": {"levels": 6, "quietest": 1000},
    "noise-flood-trees": {"levels": 4, "quietest": 1000, "trees": 10, "examples": 60},
}


def compute_phases(pitches=PITCHES, count=WIDTH):
    return 2 * math.pi * pitches[:, None] * torch.arange(count) / RATE


class LoudestTone(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(4.0))

    def forward(self, x, lengths=None):
        angles = compute_phases(count=x.shape[1]).to(x)
        x = mask_padding(x, lengths)
        return self.gain * ((x @ angles.sin().T) ** 2 + (x @ angles.cos().T) ** 2 + 1e-6).log()


def generate_chords(count, seed=0):
    """Generate three-tone clips of varying length, labelled by the loudest tone."""
    random, y = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    loudness = 0.075 + 0.015 * torch.rand(count, 3, generator=random)
    loudness[torch.arange(count), y] = 0.1
    lengths = torch.randint(WIDTH // 2, WIDTH, (count,), generator=random)
    return mask_padding(loudness @ (compute_phases() + 1).sin(), lengths), y, lengths


def build_purifier(id):
    stage = build_component("purifier", id)
    if isinstance(stage, AudioCodec):
        try:
            find_ffmpeg(stage.encoder)
        except cm.CasemateError as error:
            pytest.skip(str(error))
    return stage


@cache
def fit_detector_pipeline(id):
    if id == "noise-flood-trees":
        pytest.importorskip("sklearn")
    pipeline = cm.Pipeline(
        LoudestTone(), detect=[build_component("detector", id, **QUICK_OPTIONS[id])]
    )
    return pipeline.fit(
        generate_chords(90)[:2], THREAT, calibration=generate_chords(400, seed=1)[:2]
    )


def compute_suspicion(pipeline, x, lengths, seed=0):
    torch.manual_seed(seed)
    return pipeline.screen(x, lengths).suspicion


@pytest.mark.parametrize("id", PURIFIERS)
def test_audio_purifier_matches_its_declared_traits(id):
    pipeline = cm.Pipeline(LoudestTone(), [build_purifier(id)])
    (stage,), (x, y, lengths) = pipeline.purifiers, generate_chords(3)
    leaf = x.clone().requires_grad_()
    scores = pipeline(leaf, lengths)
    assert stage.bounds == (-1, 1)
    assert not stage.stochastic
    assert scores[0].argmax() == y[0]
    if stage.gradient == "none":
        (true_gradient,) = torch.autograd.grad(scores.sum(), leaf, materialize_grads=True)
        assert not true_gradient.any()
    for gradient_index in list_gradient_indices(pipeline):
        with use_stage_gradient(pipeline, gradient_index):
            attacked = pipeline(leaf, lengths)
        assert torch.equal(attacked, scores), "surrogates must not change the values"
        (gradient,) = torch.autograd.grad(attacked[:, 0].sum(), leaf)
        assert gradient.isfinite().all()
        assert gradient.any(1).all()


@pytest.mark.parametrize("id", PURIFIERS)
def test_audio_purifier_is_independent_of_batch_and_padding(id):
    stage, lengths = build_purifier(id), torch.tensor([WIDTH, 777, 1, 0])
    x = mask_padding(torch.rand(4, WIDTH) * 2 - 1, lengths)
    batched = stage(pad(x, (0, 333)))
    alone = copy.deepcopy(stage).double()(x[1:2, :777].double())
    assert alone.dtype == torch.float64
    assert torch.allclose(batched[1, :777], alone[0].float(), atol=1e-5)
    assert torch.equal(batched, mask_padding(batched, lengths))
    assert batched.abs().max() <= 1
    assert stage(x[:0]).shape == (0, WIDTH)


@pytest.mark.parametrize("id", PURIFIERS)
def test_audio_purifier_round_trips_and_rejects_non_audio_inputs(id, tmp_path):
    stage = build_component("purifier", id)
    cm.Pipeline(LoudestTone(), [stage]).save(tmp_path)
    assert repr(cm.load(tmp_path, model=LoudestTone()).purifiers) == repr([stage])
    with use_stage_gradient(stage, 0), pytest.raises(cm.CasemateError, match="one row of samples"):
        stage(torch.rand(2, 2, 100, requires_grad=True))
    with pytest.raises(cm.CasemateError, match="give floats"):
        stage(torch.ones(2, 100, dtype=torch.int16))


@pytest.mark.parametrize("id", NON_CODEC_PURIFIERS)
@pytest.mark.slow
def test_audit_breaks_every_non_codec_audio_purifier(id):
    x, y, _ = generate_chords(6)
    pipeline = cm.Pipeline(LoudestTone(), [id])
    report = cm.audit(pipeline, (x, y), Snr(8), effort="quick")
    assert report.clean_accuracy > 0.3
    assert report.robust_accuracy == 0


@pytest.mark.parametrize("id", DETECTORS)
def test_audio_detector_matches_its_declared_traits(id, tmp_path):
    pipeline, (x, _, lengths) = fit_detector_pipeline(id), generate_chords(6, seed=2)
    (detector,) = pipeline.detectors
    suspicion, leaf = compute_suspicion(pipeline, x, lengths), x.clone().requires_grad_()
    assert torch.equal(compute_suspicion(pipeline, x, lengths, 1), suspicion) != detector.stochastic
    attacked = compute_suspicion(pipeline, leaf, lengths)
    assert torch.equal(attacked, suspicion)
    (gradient,) = torch.autograd.grad(attacked.sum(), leaf)
    assert gradient.isfinite().all()
    assert gradient.any(1).all()
    pipeline.save(tmp_path)
    assert torch.equal(
        compute_suspicion(cm.load(tmp_path, model=LoudestTone()), x, lengths), suspicion
    )
    double_suspicion = compute_suspicion(
        copy.deepcopy(pipeline).double(), x[:1].double(), lengths[:1]
    )
    assert double_suspicion.dtype == torch.float64
    assert double_suspicion.isfinite().all()
    with pytest.raises(cm.CasemateError, match="one row of samples"):
        detector.score(pipeline.observe(torch.rand(2, 2, 100)))


@pytest.mark.parametrize("id", DETECTORS)
def test_audio_detector_meets_the_false_positive_rate(id):
    x, _, lengths = generate_chords(600, seed=3)
    assert 0.02 < fit_detector_pipeline(id).predict(x, lengths).rejected.float().mean() < 0.09


@pytest.mark.parametrize("id", DETECTORS)
def test_audio_detector_surrogate_gradient_lowers_its_score(id):
    pipeline, (x, _, lengths) = fit_detector_pipeline(id), generate_chords(300, seed=4)
    worst = compute_suspicion(pipeline, x, lengths)[:, 0].topk(12).indices
    x, lengths = x[worst], lengths[worst]
    before = torch.cat([compute_suspicion(pipeline, x, lengths, seed) for seed in range(8)])
    for seed in range(15):
        leaf = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(
            compute_suspicion(pipeline, leaf, lengths, seed).sum(), leaf
        )
        x = x - 0.03 * nn.functional.normalize(gradient)
    after = torch.cat([compute_suspicion(pipeline, x, lengths, seed) for seed in range(20, 28)])
    assert after.mean() < before.mean()
    assert (after > 0).sum() <= (before > 0).sum() / 2


@pytest.mark.parametrize("id", ["threshold-vote", "noise-flood"])
@pytest.mark.slow
def test_audit_evades_an_audio_detector_with_a_large_budget(id):
    x, y, _ = generate_chords(4, seed=5)
    report = cm.audit(fit_detector_pipeline(id), (x, y), Snr(8), effort="quick")
    assert report.clean_accuracy > 0.5
    assert report.robust_accuracy < 0.1


def generate_noise(count=501):
    return 0.5 * torch.rand(3, count, dtype=torch.float64) - 0.25


def test_audio_quantize_rounds_to_multiples_in_16_bit_units():
    x = torch.tensor([[127, 129, -400, 32767, 700.0]]) / 32768
    assert (defenses.AudioQuantize()(x) * 32768).tolist() == [[0, 256, -512, 32768, 768]]


@pytest.mark.parametrize(
    ("by", "reference"), [("median", ndimage.median_filter), ("mean", ndimage.uniform_filter)]
)
def test_audio_smooth_matches_scipy(by, reference):
    x, stage = generate_noise(), defenses.AudioSmooth(by=by, size=5)
    assert np.allclose(stage(x), reference(x.numpy(), (1, 5), mode="constant"))
    assert (stage.gradient == "exact") == (by == "mean")


@pytest.mark.parametrize("ratio", [Fraction(1, 2), Fraction(3), Fraction(101, 100), Fraction(2, 7)])
def test_resample_by_ratio_matches_scipy(ratio):
    x = generate_noise()
    expected = signal.resample_poly(x.numpy(), *ratio.as_integer_ratio(), axis=1)
    assert np.allclose(resample_by_ratio(x, ratio, expected.shape[1]), expected)


@pytest.mark.parametrize(("rate", "down"), [(16_000, 2), (48_000, 6)])
def test_audio_downsample_matches_a_scipy_round_trip(rate, down):
    x = generate_noise()
    downsampled = signal.resample_poly(pad(x, (0, 200)).numpy(), 1, down, axis=1)
    expected = signal.resample_poly(downsampled, down, 1, axis=1)[:, : x.shape[1]]
    assert np.allclose(defenses.AudioDownsample(rate=rate)(x), expected)


def test_band_pass_keeps_the_speech_band_in_phase():
    tones = 0.5 * compute_phases(torch.tensor([150.0, 300, 450, 3200, 3400, 3600, 7000])).sin()
    gains = torch.tensor([0, 0.5, 1, 1, 0.5, 0, 0])[:, None]
    assert (defenses.BandPass()(tones) - gains * tones)[:, 300:-300].abs().max() < 0.003
    assert torch.allclose(defenses.BandPass(low=0, high=8000)(tones), tones, atol=1e-6)


def test_pan_lengthen_lowers_pitch_and_volume():
    slowed = defenses.PanLengthen(pan=1)(0.5 * compute_phases().sin())
    expected = 0.5 * math.sqrt(0.5) * compute_phases(PITCHES / 1.01).sin()
    assert (slowed - expected)[:, 20:].abs().max() < 0.002


@pytest.mark.parametrize(
    "id", [id for id in NON_CODEC_PURIFIERS if build_component("purifier", id).gradient == "exact"]
)
def test_audio_purifier_exact_gradient_matches_finite_differences(id):
    assert torch.autograd.gradcheck(
        build_component("purifier", id), generate_noise(40).requires_grad_()
    )


@pytest.mark.parametrize(
    ("id", "options"),
    [
        ("audio-quantize", {"step": 0}),
        ("audio-smooth", {"size": 4}),
        ("audio-smooth", {"by": "mode"}),
        ("audio-downsample", {"through": 16_000}),
        ("band-pass", {"low": 4000}),
        ("band-pass", {"high": 9000}),
        ("band-pass", {"rate": 16}),
        ("pan-lengthen", {"stretch": -0.1}),
        ("mp3", {"bitrate": 32_000}),
        ("amr", {"bitrate": 9}),
    ],
)
def test_audio_purifier_rejects_invalid_options(id, options):
    with pytest.raises(cm.CasemateError, match=f"^{next(iter(options))} must be"):
        build_component("purifier", id, **options)
