"""The behaviour of each built-in detector."""

import itertools

import numpy as np
import pytest
import torch
from scipy import spatial, stats
from support.models import build_image_task, build_linear_task, build_problem
from support.training import THREAT, build_linear_net, generate_blobs
from torch import nn

import casemate as cm
from casemate import defenses
from casemate.data.examples import InMemory, Splits
from casemate.defenses.detectors.conv_stats import compute_quartiles
from casemate.defenses.detectors.discriminators import DynamicDetectorAttack
from casemate.defenses.detectors.feature_squeezing import apply_non_local_means
from casemate.defenses.detectors.features import add_clipped_noise
from casemate.defenses.detectors.fitting import RIDGE, apply_hyperplane, fit_hyperplane
from casemate.defenses.detectors.lid import estimate_local_dimension


def fit_pipeline(detector, model, x, y, threat=THREAT, **options):
    examples = InMemory(x, y)
    pipeline = cm.Pipeline(model.eval(), detect=detector, **options)
    return pipeline.fit(Splits(examples, examples, examples), threat)


@torch.no_grad()
def compute_scores(pipeline, x):
    return pipeline.detectors[0].compute_score_matrix(pipeline.observe(x)).squeeze(1)


def compute_auc(pipeline, clean, attacked):
    """Return the area under the ROC curve."""
    return (
        (compute_scores(pipeline, attacked)[:, None] > compute_scores(pipeline, clean))
        .float()
        .mean()
    )


def build_blob_task(count=300):
    """Return a nearest-centroid network with a hidden feature map, and its blob data."""
    x, y = generate_blobs(count)
    centres = torch.stack([x[y == k].mean(0).flatten() for k in range(3)])
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(36, 3))
    with torch.no_grad():
        for convolution in model[:2]:
            convolution.weight.fill_(1), convolution.bias.zero_()
        model[3].weight.copy_(10 * centres), model[3].bias.copy_(-5 * centres.square().sum(1))
    return model, x, y


def test_kde_scores_the_density_of_the_predicted_class():
    model, x, y = build_linear_task()
    pipeline, points = (
        fit_pipeline(defenses.Kde(bandwidth=0.7), model, x, y),
        torch.rand(5, 1, 6, 6),
    )
    for point, top, score in zip(
        points, model(points).argmax(1), compute_scores(pipeline, points), strict=True
    ):
        kernels = (-(x[y == top] - point).square().sum((1, 2, 3)) / 0.7**2).exp()
        assert torch.isclose(score, -kernels.mean().log(), rtol=1e-4)


def test_kde_selects_a_near_optimal_bandwidth_despite_duplicates():
    x = (0.5 + 0.05 * torch.randn(400, 2)).repeat(2, 1)
    y = torch.zeros(800, dtype=torch.long)
    best = 2**0.5 * 0.05 * 400 ** (-1 / 6)
    assert 0.6 < fit_pipeline("kde", nn.Linear(2, 2), x, y).detectors[0].sigma / best < 1.6


def test_rce_adds_non_maximal_entropy_and_confidence_scores():
    model, x, y = build_linear_task()
    other_classes = model(x).detach().sort(1).values[:, :-1].softmax(1)
    entropy_gap = np.log(4) - stats.entropy(other_classes, axis=1)
    actual = compute_scores(fit_pipeline("rce", model, x, y), x)
    assert np.allclose(actual[:, 1].exp(), entropy_gap, atol=1e-5)
    assert torch.equal(actual[:, 0], compute_scores(fit_pipeline("kde", model, x, y), x))
    assert torch.equal(actual[:, 2], compute_scores(fit_pipeline("confidence", model, x, y), x))
    assert torch.equal(
        actual[:, 1],
        compute_scores(fit_pipeline(defenses.RceTest(measure="entropy"), model, x, y), x),
    )


@pytest.mark.parametrize("dimensions", [2, 5])
def test_estimate_local_dimension_recovers_the_dimension_and_ignores_duplicates(dimensions):
    points = torch.randn(3000, dimensions)
    distances = torch.cdist(points[:200], points)
    estimates = estimate_local_dimension(distances, 20)
    assert float(estimates.median()) == pytest.approx(dimensions, rel=0.15)
    assert torch.isclose(estimate_local_dimension(distances[0, 1:], 20), estimates[0], rtol=1e-4)


def test_lid_requires_more_examples_than_neighbours():
    with pytest.raises(cm.CasemateError, match="at least 42"):
        fit_pipeline("lid", *build_blob_task(41))


def test_fit_hyperplane_matches_balanced_logistic_regression():
    linear_model = pytest.importorskip("sklearn.linear_model")
    low, high = torch.randn(300, 3), torch.randn(100, 3) + 1
    rows = torch.cat([low, high])
    standard = (rows - rows.mean(0)) / rows.std(0, correction=0)
    regression = linear_model.LogisticRegression(
        alpha=400 * RIDGE, class_weight="balanced", tol=1e-8
    )
    expected = regression.fit(standard, torch.arange(400) >= 300).decision_function(standard)
    assert np.allclose(apply_hyperplane(fit_hyperplane(low, high), rows), expected, atol=5e-3)


def test_odds_scores_are_means_of_standard_normals_for_a_linear_model():
    model, x, y = build_linear_task(shape=(36,), classes=2, count=1000)
    actual = compute_scores(fit_pipeline(defenses.Odds(sigma=0.1, draws=16), model, x, y), x)
    assert abs(actual.mean()) < 0.05 and actual.std() == pytest.approx(16**-0.5, rel=0.1)


def test_add_clipped_noise_clips_only_images_in_the_unit_range():
    x = torch.tensor([0.9, 200.0]).view(2, 1, 1, 1)
    assert add_clipped_noise(x, torch.tensor(0.5)).flatten().tolist() == [1, 200.5]
    assert (add_clipped_noise(x.flatten(1), torch.tensor(0.5)) > 1).all()


def test_odds_flags_a_narrow_adversarial_region():
    def model(x):
        margin = 1 - 3 * (-(x[:, 0] - 0.9).square() / 1e-4).exp() + 0.1 * x[:, 1]
        return torch.stack([margin, -margin], 1)

    x, y = 0.3 * torch.rand(100, 2), torch.zeros(100, dtype=torch.long)
    examples = InMemory(x, y)
    pipeline = cm.Pipeline(model, detect=defenses.Odds(sigma=0.05)).fit(Splits(*[examples] * 3))
    prediction = pipeline.predict(torch.tensor([[0.9, 0.1]]))
    assert prediction.labels == 1 and prediction.rejected


@pytest.mark.parametrize("components", [3, 36])
def test_pca_detects_only_changes_outside_the_leading_components(components):
    plane = torch.linalg.qr(torch.randn(36, 3))[0].T
    x = (0.5 + 0.1 * torch.randn(300, 2) @ plane[:2] + 1e-3 * torch.randn(300, 36)).view(
        -1, 1, 6, 6
    )
    detector = defenses.Pca(variance=0.9985, components=components)
    pipeline = fit_pipeline(detector, build_linear_net(), x, torch.arange(300) % 3)
    assert pipeline.predict(x + 0.05 * plane[0].view(1, 6, 6)).rejected.float().mean() < 0.1
    assert pipeline.predict(x + 0.05 * plane[2].view(1, 6, 6)).rejected.all()


def test_compute_quartiles_is_exact_and_spreads_its_gradient():
    values = torch.rand(2, 3, 50, requires_grad=True)
    actual = compute_quartiles(values)
    assert np.allclose(
        actual.detach(),
        np.moveaxis(np.quantile(values.detach(), np.linspace(0, 1, 5), -1), 0, -1),
        atol=1e-6,
    )
    (gradient,) = torch.autograd.grad(actual[0, 0, 2], values)
    assert gradient.count_nonzero() > 8 and gradient.sum() == pytest.approx(1)


def test_conv_stats_accepts_an_input_if_any_cascade_stage_does():
    model, x, y = build_blob_task()
    pipeline = fit_pipeline("conv-stats", model, x, y)
    detector = pipeline.detectors[0]
    assert [rows.shape for rows in detector.compute_statistics(pipeline.observe(x))] == [
        (300, 6)
    ] * 2
    detector.planes[0, -1] += 1e3
    assert not pipeline.predict(x).rejected.all()
    detector.planes[1, -1] -= 1e3
    assert not pipeline.predict(torch.rand_like(x)).rejected.any()


def test_dropout_uncertainty_matches_the_exact_variance_with_or_without_modules():
    model, x, y = build_linear_task(shape=(4,), classes=3, count=40)
    model[1].weight.data /= 4
    masks = 2 * torch.tensor([*itertools.product([0.0, 1.0], repeat=4)])
    exact = model[1](x[:, None] * masks).softmax(2).var(1, correction=0).sum(1)
    with_head = fit_pipeline(defenses.DropoutUncertainty(draws=3000), model, x, y)
    with_modules = fit_pipeline(
        defenses.DropoutUncertainty(draws=3000), nn.Sequential(nn.Dropout(), model), x, y
    )
    assert len(with_head.detectors[0].head) and not len(with_modules.detectors[0].head)
    assert torch.allclose(compute_scores(with_head, x).exp(), exact, rtol=0.15)
    assert torch.allclose(compute_scores(with_modules, x).exp(), exact, rtol=0.15)
    with_head.detectors[0].head = torch.empty(0)
    assert torch.allclose(compute_scores(with_head, x).exp(), exact, rtol=0.15)


def test_confidence_scores_the_log_odds_against_the_prediction():
    model, x, y = build_linear_task()
    uncertainty = compute_scores(fit_pipeline("confidence", model, x, y), x)
    assert torch.allclose((-uncertainty).sigmoid(), model(x).softmax(1).amax(1), atol=1e-6)


def test_feature_squeeze_scores_the_largest_change_of_the_probabilities():
    model, x, y = build_image_task()
    squeezed = defenses.BitDepth(bits=1)(x), defenses.Median(size=2)(x)
    moves = [(model(x).softmax(1) - model(v).softmax(1)).abs().sum(1) for v in squeezed]
    actual = compute_scores(fit_pipeline("feature-squeeze", model, x, y), x)
    assert torch.allclose(2 * actual.sigmoid(), torch.maximum(*moves), atol=1e-5)
    assert len(defenses.FeatureSqueeze().apply_squeezers(x.expand(-1, 3, -1, -1))) == 3


def test_apply_non_local_means_weights_pixels_by_patch_similarity():
    x = torch.rand(1, 3, 17, 18)
    offsets = [(i, j) for i in range(2, 15) for j in range(3, 16)]
    patches = torch.stack([x[0, :, i - 1 : i + 2, j - 1 : j + 2] for i, j in offsets])
    weights = (-(patches - x[0, :, 7:10, 8:11]).square().mean((1, 2, 3)) / 0.2**2).softmax(0)
    assert torch.allclose(
        apply_non_local_means(x, 0.2)[0, :, 8, 9], weights @ patches[..., 1, 1], atol=1e-5
    )


@pytest.mark.parametrize(
    "detector",
    [
        defenses.Lid(),
        defenses.ConvStats(),
        defenses.BinaryDetector(),
        defenses.LayerDetector(),
        defenses.LayerDetector(dynamic=True, epochs=2),
        defenses.OutlierClass(),
        defenses.Dcn(),
    ],
    ids=lambda detector: type(detector).__name__,
)
@pytest.mark.slow
def test_trained_detector_separates_held_out_adversarial_inputs(detector):
    (model, x, y), threat = build_blob_task(360), cm.Linf(0.25)
    pipeline = fit_pipeline(detector, model, x[:300], y[:300], threat)
    attacked = cm.attack(model, x[300:], y[300:], threat, attack=detector.attack)
    assert compute_auc(pipeline, x[300:], attacked) > 0.9


def test_discriminator_detectors_read_the_input_or_the_selected_layer():
    model, x, y = build_image_task()
    choices = [defenses.BinaryDetector(epochs=0), defenses.LayerDetector(epochs=0, layer=1)]
    assert [fit_pipeline(c, model, x, y).detectors[0].reads for c in choices] == [
        (1, 14, 14),
        (32,),
    ]
    with pytest.raises(cm.CasemateError, match="layer must be below 2"):
        fit_pipeline(defenses.LayerDetector(layer=2), model, x, y)


def test_dynamic_detector_attack_weights_its_objectives_per_example():
    model, x, y = build_linear_task(classes=2, count=200)
    # Evading this detector lowers every value, while attacking the classifier raises some.
    actual = DynamicDetectorAttack(lambda batch: batch.x.sum((1, 2, 3))).run(
        build_problem(model, x, y, THREAT)
    )
    is_raised = cm.attack(model, x, y, THREAT, attack="fgsm") > x
    moves = (actual - x) / THREAT.eps
    assert torch.allclose(moves[~is_raised], torch.tensor(-1.0), atol=1e-4)
    mean_step = (moves * is_raised).sum((1, 2, 3)) / is_raised.sum((1, 2, 3))
    assert mean_step.min() < -0.99 and mean_step.max() > 0.99 and abs(mean_step.mean()) < 0.2


def test_outlier_class_extends_the_logits_and_wins_on_attacks():
    (model, x, y), threat = build_blob_task(), cm.Linf(0.25)
    pipeline = fit_pipeline("outlier-class", model, x, y, threat)
    clean, attacked = (
        pipeline.detectors[0].compute_extended_logits(pipeline.observe(v))
        for v in (x, cm.attack(model, x, y, threat))
    )
    assert torch.equal(clean[:, :3], model(x)) and torch.equal(pipeline(x), model(x))
    assert (clean.argmax(1) == y).float().mean() > 0.9
    assert (attacked.argmax(1) == 3).float().mean() > 0.9


def test_magnet_scores_errors_and_divergences_and_classifies_the_reconstruction():
    model, x, y = build_blob_task()
    pipeline = fit_pipeline(defenses.Magnet(temperatures=(2,)), model, x, y)
    noisy = x + 0.1 * torch.randn_like(x)
    rebuilt = pipeline.detectors[0].reconstruct_images(noisy)
    assert (rebuilt - x).square().mean() < 0.6 * (noisy - x).square().mean()
    error = (rebuilt - noisy).flatten(1)
    before, after = ((model(v).detach().double() / 2).softmax(1) for v in (noisy, rebuilt))
    divergence = torch.tensor(spatial.distance.jensenshannon(before, after, axis=1) ** 2).float()
    expected = torch.stack([error.abs().mean(1), error.square().mean(1), divergence], 1)
    assert torch.allclose(compute_scores(pipeline, noisy).exp(), expected, atol=1e-6)
    assert torch.equal(pipeline(noisy), model(rebuilt))
    assert pipeline.predict(noisy).refused_by["magnet"].float().mean() > 0.9
    assert torch.equal(
        fit_pipeline(defenses.Magnet(reform=False, epochs=0), model, x, y)(x), model(x)
    )


def test_dcn_corrects_flagged_inputs_and_rejects_none():
    def model(x):
        margin = 5 - 5.5 * (-(x[:, 0] - 0.9).square() / 1e-5).exp() - 10 * x[:, 1]
        return torch.stack([margin, -margin], 1)

    x, y = 0.1 * torch.rand(300, 2), torch.zeros(300, dtype=torch.long)
    examples = InMemory(x, y)
    pipeline = cm.Pipeline(model, detect="dcn").fit(Splits(*[examples] * 3), cm.Linf(0.6))
    points = torch.tensor([[0.9, 0.0], [0.05, 0.02]])
    prediction = pipeline.predict(points)
    assert model(points).argmax(1).tolist() == [1, 0] and prediction.labels.tolist() == [0, 0]
    assert not prediction.rejected.any() and torch.equal(prediction.logits[1], model(points)[1])


def test_mmd_matches_the_exact_permutation_test():
    first, second = torch.rand(4, 3).double(), torch.rand(5, 3).double() + 0.3
    pooled = torch.cat([first, second])

    def compute_statistic(rows):
        a, b = pooled[list(rows)], pooled[[i for i in range(9) if i not in rows]]
        aa, bb, ab = ((-torch.cdist(*p).square()).exp().mean() for p in ((a, a), (b, b), (a, b)))
        return float(aa + bb - 2 * ab)

    statistics = np.array([compute_statistic(rows) for rows in itertools.combinations(range(9), 4)])
    actual = defenses.Mmd(bandwidth=1, permutations=4999).test(first, second)
    assert actual.statistic == pytest.approx(statistics[0])
    assert actual.p_value == pytest.approx((statistics >= statistics[0]).mean(), abs=0.02)


def test_mmd_meets_its_significance_level_and_rejects_shifted_batches():
    test = defenses.Mmd(permutations=39, false_alarms=0.1).test
    rate = np.mean(
        [test(torch.rand(15, 4), torch.rand(10, 4), seed=s).rejected for s in range(300)]
    )
    assert 0.05 < rate < 0.15
    assert test(torch.rand(30, 4), torch.rand(30, 4) + 0.5).p_value == 1 / 40
    assert test(torch.ones(5, 4), torch.ones(5, 4)).p_value == 1


@pytest.mark.parametrize("batch", [torch.rand(1, 4), torch.rand(5, 3), torch.rand(5, 4) / 0, "x"])
def test_mmd_rejects_invalid_batches(batch):
    with pytest.raises(cm.CasemateError):
        defenses.Mmd().test(torch.rand(5, 4), batch)
