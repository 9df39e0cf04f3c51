import pytest
import torch
from scipy.stats import binomtest, kstest
from support.models import CPU, WrappedNet, build_linear_task, compute_linear_distances

import casemate as cm
from casemate.defenses import Smooth
from casemate.defenses.purifiers.smoothing import SmoothingNoise
from casemate.runtime.randomness import fork_global_rng


def compute_scores(model, x, **options):
    with fork_global_rng(0, CPU):
        return cm.Pipeline(model, Smooth(**{"sigma": 0.1} | options)).eval()(x)


def record_inputs(model):
    inputs = []
    return WrappedNet(model, before=lambda x: inputs.append(x) or x), inputs


@pytest.mark.parametrize(("kind", "distribution"), [("gaussian", "norm"), ("laplace", "laplace")])
def test_smoothing_noise_has_its_distribution_and_standard_deviation(kind, distribution):
    noise = SmoothingNoise(0.3, kind)
    samples = noise.sample_like(torch.empty(20_000), torch.Generator().manual_seed(0))
    scale = noise.laplace_scale if kind == "laplace" else noise.sigma
    assert kstest(samples / scale, distribution).pvalue > 0.01
    assert float(samples.std()) == pytest.approx(0.3, rel=0.03)


def test_smooth_scores_are_log_vote_fractions(monkeypatch):
    monkeypatch.setattr("casemate.defenses.purifiers.smoothing.CHUNK_VALUES", 100_000)
    model, x, y = build_linear_task((6,), classes=2)
    fractions = compute_scores(model, x, draws=4000).exp().gather(1, y[:, None])[:, 0]
    truth = torch.special.ndtr(compute_linear_distances(model, x, y, 2) / 0.1)
    torch.testing.assert_close(fractions, truth, atol=0.03, rtol=0)


def test_smooth_follows_the_vote_rather_than_the_mean_probability():
    def compute_skewed_logits(x):
        return torch.where(x > 0.45, torch.tensor([0.1, 0]), torch.tensor([0, 50.0]))

    assert (
        compute_scores(compute_skewed_logits, torch.full((20, 1), 0.5), draws=200).argmax(1) == 0
    ).all()


def test_smooth_gradient_is_that_of_the_mean_probabilities():
    model, x, _ = build_linear_task()
    recorder, inputs = record_inputs(model)
    x.requires_grad_()
    scores = compute_scores(recorder, x, draws=8)
    means = model(inputs[-1]).softmax(1).unflatten(0, (-1, 8)).mean(1).log()
    actual, expected = (
        torch.autograd.grad((s[:, 0] - s[:, 1]).sum(), x, retain_graph=True)
        for s in (scores, means)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "convert_output",
    [
        lambda z: z.softmax(1),
        lambda z: z[:, 1] - z[:, 0],
        lambda z: (z[:, 1:] - z[:, :1]).sigmoid(),
    ],
)
def test_smooth_gives_the_same_vote_for_every_output_kind(convert_output):
    model, x, _ = build_linear_task(classes=2)
    torch.testing.assert_close(
        compute_scores(WrappedNet(model, after=convert_output), x), compute_scores(model, x)
    )


@pytest.mark.parametrize("draws", [5, 100, 3000])
def test_smooth_abstains_where_the_binomial_test_is_not_significant(draws):
    model, x, _ = build_linear_task((6,), classes=3, count=40)
    recorder, inputs = record_inputs(model)
    scores = compute_scores(recorder, x, draws=draws)
    winners = model(inputs[-1]).argmax(1).view(len(x), draws)
    top_counts = torch.nn.functional.one_hot(winners, 3).sum(1).topk(2).values.tolist()
    expected = [binomtest(first, first + second).pvalue > 0.001 for first, second in top_counts]
    assert Smooth(draws=draws).find_abstentions(scores).tolist() == expected


def test_smooth_treats_a_nan_sample_as_a_lost_vote():
    def compute_partly_nan_logits(x):
        return torch.where(x > 0.65, torch.nan, torch.tensor([0, 1.0]))

    assert (
        compute_scores(compute_partly_nan_logits, torch.full((5, 1), 0.5))[:, 1].exp() > 0.99
    ).all()


def test_smooth_draws_one_sample_in_training():
    model, x, _ = build_linear_task()
    recorder, inputs = record_inputs(model)
    cm.Pipeline(recorder, "smooth").train()(x)
    assert [noisy.shape for noisy in inputs] == [x.shape]
    assert float((inputs[0] - x).std()) == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("option", ["sigma", "draws", "noise", "alpha"])
def test_smooth_rejects_invalid_options(option):
    with pytest.raises(cm.CasemateError, match=option):
        Smooth(**{option: -1})
