"""The snr threat, the keyword model, the audio attacks and the clips of a report."""

import base64
import io
import math
import wave

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import casemate as cm
from casemate.attacks.audio.waveform import CwAudio, GeneticAudio, project_to_16_bits
from casemate.attacks.goals import Misclassify, Target
from casemate.attacks.problem import Problem
from casemate.attacks.verification import generate_candidates, verify_candidates
from casemate.data.audio.waveforms import mask_padding, to_16_bits
from casemate.data.batch import Batch
from casemate.data.examples import InMemory
from casemate.models.architectures.keyword import Keyword
from casemate.models.classifier import Classifier
from casemate.reports.rendering.audio_previews import build_audio_preview
from casemate.reports.rendering.pages import get_environment
from casemate.runtime.randomness import Randomness
from casemate.threats import Linf, as_threat
from casemate.threats.snr import Snr, compute_snr_db


class PaddingSensitiveLinear(nn.Linear):
    """A linear model that also reads the padding, where a step would be wasted."""

    def forward(self, x, lengths=None):
        return super().forward(x)


def build_audio_task(count=24, samples=200):
    """Return a model, clips of varied length and volume, and their SNRs at the boundary."""
    lengths = torch.randint(samples // 4, samples + 1, (count,))
    x = torch.randn(count, samples) * torch.logspace(-2, -1, count)[:, None]
    x, model = (
        mask_padding(x, lengths),
        PaddingSensitiveLinear(samples, 3, bias=False).requires_grad_(False),
    )
    logits = model(x)
    y = logits.argmax(1)
    valid_mask = mask_padding(torch.ones_like(x), lengths)[:, None]
    slopes = ((model.weight[y][:, None] - model.weight) * valid_mask).norm(dim=2)
    distances = ((logits.amax(1, True) - logits) / slopes).nan_to_num(torch.inf).amin(1)
    return model, Batch.of(x, y, lengths), 20 * (x.norm(dim=1) / distances).log10()


def run_and_verify(attack, model, batch, threat, goal=None):
    goal = goal or Misclassify(batch.targets)
    problem = Problem(Classifier(model, batch), threat.around(batch), goal, Randomness(0))
    point = generate_candidates(attack, problem)
    assert problem.region.contains(point).all()
    assert torch.equal(point, mask_padding(point, batch.lengths))
    return verify_candidates(problem, point)


def test_snr_radius_follows_each_clip_and_ignores_padding():
    batch = Batch.of(
        torch.tensor([[0.3, 0.4, 0.9], [0, 0.1, 0]]), torch.zeros(2), torch.tensor([2, 3])
    )
    ball = as_threat("snr:20").around(batch)
    assert torch.allclose(ball.radius, torch.tensor([0.05, 0.01]))
    step = ball.direction(ball.origin, torch.ones(2, 3))
    assert torch.allclose(step.norm(dim=1), ball.radius) and step[0, 2] == 0
    assert ball.contains(batch.x + torch.tensor([0, 0, 1e-3])).tolist() == [False, True]
    assert Snr(20).around(batch.with_inputs(torch.ones(2, 3))).extreme(torch.ones(2, 3)).max() == 1


def test_snr_ball_samples_and_steps_reach_the_ratio_in_a_long_clip():
    lengths = torch.tensor([4000, 960_000])
    x = mask_padding(0.1 * torch.randn(2, 960_000), lengths)
    ball = Snr(30).around(Batch.of(x, torch.zeros(2), lengths))
    for point in (ball.sample(Randomness(0)), ball.ascend(x, torch.randn_like(x), 3)):
        assert ball.contains(point).all()
        assert torch.allclose(
            compute_snr_db(x.double(), point.double()), torch.tensor(30.0).double(), atol=0.02
        )


def test_snr_scaled_multiplies_the_amplitude():
    assert Snr(30).scaled(10) == Snr(10)
    assert Snr(30).scaled(0).amplitude_ratio == 0
    assert "3.2% of its amplitude" in Snr(30).describe()


@pytest.mark.parametrize("db", [0, -30, math.nan, (3, 3)])
def test_snr_rejects_an_invalid_ratio(db):
    with pytest.raises(cm.CasemateError):
        Snr(db)


def test_snr_rejects_images():
    with pytest.raises(cm.CasemateError, match="for audio"):
        Snr(30).resolve_for_data(InMemory(torch.rand(2, 1, 4, 4), torch.zeros(2)))


def test_audit_under_snr_finds_exactly_the_robust_clips():
    model, batch, boundary_snr = build_audio_task()
    examples = InMemory(batch.x, batch.targets, lengths=batch.lengths)
    report = cm.audit(model, examples, "snr:26")
    assert 0 < report.robust_accuracy < 1
    assert report.robust.tolist() == (boundary_snr < 26).tolist()


def test_cw_audio_tightens_to_near_the_quietest_16_bit_success():
    model, batch, boundary_snr = build_audio_task()
    result = run_and_verify(CwAudio(steps=300), model, batch, Snr(10))
    is_breakable = (boundary_snr > 12) & (boundary_snr < 40)
    assert result.is_successful[is_breakable].all()
    assert torch.equal(result.inputs, to_16_bits(result.inputs))
    excess = (boundary_snr - compute_snr_db(batch.x, result.inputs))[is_breakable]
    assert excess.min() >= -1e-3 and excess.median() < 3


def test_cw_audio_spends_the_budget_where_the_gradient_is_large():
    model, batch, _ = build_audio_task()
    model.weight[:, 10:] /= 100
    batch = Batch.of(batch.x, model(batch.x).argmax(1), batch.lengths)
    is_successful = run_and_verify(
        CwAudio(steps=30, tighten=False), model, batch, Snr(26)
    ).is_successful
    reference = run_and_verify(cm.attacks.Pgd(loss="margin"), model, batch, Snr(26)).is_successful
    assert is_successful.sum() >= reference.sum() > 3


@pytest.mark.parametrize("attack", [CwAudio(steps=60, tighten=False), GeneticAudio(mutation=0.02)])
@pytest.mark.parametrize("threat", [Snr(10), Linf(0.03, bounds=(-1, 1))])
def test_audio_attack_reaches_a_target_on_16_bits(attack, threat):
    model, batch, _ = build_audio_task(count=6)
    result = run_and_verify(attack, model, batch, threat, Target((batch.targets + 1) % 3))
    assert result.is_successful.all()
    assert torch.equal(result.inputs, to_16_bits(result.inputs))


def test_project_to_16_bits_keeps_a_boundary_point_in_the_threat():
    _, batch, _ = build_audio_task(samples=4000)
    ball = Snr(30).around(batch)
    rounded = project_to_16_bits(ball, ball.extreme(torch.randn_like(batch.x)))
    assert torch.equal(rounded, to_16_bits(rounded))
    assert ((compute_snr_db(batch.x, rounded) - 30.02).abs() <= 0.021).all()


@pytest.mark.parametrize("length", [1, 300, 4096, 5000])
def test_keyword_model_ignores_padding_volume_and_other_examples(length):
    model, clip = Keyword((16000,), 10).eval(), 0.1 * torch.randn(1, length)
    padded = nn.functional.pad(clip, (0, 16000 - length))
    noisy_padding = torch.cat(
        [torch.cat([clip, torch.ones(1, 16000 - length)], 1), torch.randn(1, 16000)]
    )
    for other in (
        model(padded),
        model(clip / 50),
        model(noisy_padding, torch.tensor([length, 9000]))[:1],
    ):
        assert torch.allclose(other, model(clip), atol=1e-4)


def test_keyword_model_has_correct_gradients_that_are_finite_in_silence():
    model = Keyword((900,), 3).double()
    x = torch.randn(1, 900, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(model, x, fast_mode=True)
    silence = torch.zeros(1, 900, requires_grad=True)
    model.float()(silence).sum().backward()
    assert silence.grad.isfinite().all()
    with pytest.raises(cm.CasemateError, match="one row of samples"):
        Keyword((1, 28, 28), 10)


def test_audio_preview_omits_padding_and_shows_the_pitch():
    tone = 0.5 * torch.sin(torch.arange(1, 8001) * 2 * torch.pi * 1999 / 16000)
    clean, noisy = (nn.functional.pad(x, (0, 999)) for x in (tone, 1.01 * tone))
    preview = build_audio_preview(clean, noisy, 16000)
    assert (preview.snr, preview.seconds) == (pytest.approx(40, abs=0.01), 0.5)
    with wave.open(io.BytesIO(base64.b64decode(preview.attacked))) as file:
        samples = np.frombuffer(file.readframes(10**5), np.int16) / 2**15
    assert np.array_equal(samples, to_16_bits(1.01 * tone))
    loud, quiet = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(png))))[:, 50]
        for png in (preview.clean_picture, preview.difference_picture)
    )
    assert abs(loud.argmax() / len(loud) - 0.75) < 0.02
    assert loud.max() - quiet.max() == 40
    page = get_environment().get_template("sounds.html").module.clips(preview, "<b>")
    assert (page.count("<audio"), page.count("<img"), "<b>" in page) == (2, 3, False)


def test_audio_preview_shows_the_changed_segment_of_a_long_clip():
    clean = 0.1 * torch.randn(30_000)
    noisy = clean.clone()
    noisy[20_000:21_000] += 0.01
    preview = build_audio_preview(clean, noisy, 1000)
    assert (preview.seconds, preview.total_seconds) == (8, 30)
    assert 13 <= preview.start <= 20
    assert build_audio_preview(torch.zeros(5), torch.zeros(5), 1000).snr is None
