"""The contract of every registered image detector."""

import copy
import dataclasses
from functools import cache
from pathlib import Path
from typing import get_args

import pytest
import torch
from scipy.stats import betabinom
from support.models import WrappedNet, build_image_task
from support.training import generate_blobs, has_same_weights

import casemate as cm
from casemate.data.reading import DEFAULT_DATA, read_splits
from casemate.defenses import Detector, Learner
from casemate.models.architectures.small import Cnn, Mlp
from casemate.registry import LiteratureStatus, build_component, list_entries

THREAT = cm.Linf(0.1)
ENTRIES = [entry for entry in list_entries("detector") if "image" in entry.modalities]
IDS = [entry.id for entry in ENTRIES if issubclass(entry.factory, Detector)]
TABLE_IDS = [entry.id for entry in ENTRIES if entry.id in IDS and "table" in entry.modalities]
CALIBRATION_COUNT, TEST_COUNT = 400, 800
parametrize_ids = pytest.mark.parametrize("id", IDS)


@cache
def load_splits():
    """Return training, calibration and test examples that the classifier was not trained on."""
    indices = 3000 + torch.randperm(
        500 + CALIBRATION_COUNT + TEST_COUNT, generator=torch.Generator()
    )
    batch = read_splits(DEFAULT_DATA).train.take(indices)
    x, sizes = torch.nn.functional.avg_pool2d(batch.x, 2), [500, CALIBRATION_COUNT, TEST_COUNT]
    return list(zip(x.split(sizes), batch.targets.split(sizes), strict=True))


def build_quick_detector(id):
    is_learner = isinstance(build_component("detector", id), Learner)
    return build_component("detector", id, **({"epochs": 1} if is_learner else {}))


@cache
def fit_pipeline(id):
    train, calibration, _ = load_splits()
    return cm.Pipeline(build_image_task()[0], detect=build_quick_detector(id)).fit(
        train, THREAT, calibration=calibration
    )


def compute_scores(pipeline, x, seed=0):
    torch.manual_seed(seed)
    return pipeline.detectors[0].compute_score_matrix(pipeline.observe(x))


def compute_gradient(pipeline, x, column):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(compute_scores(pipeline, leaf)[:, column].sum(), leaf)[0]


def get_test_inputs(count=8):
    return load_splits()[2][0][:count]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.id)
def test_detector_has_metadata_and_documented_validated_options(entry):
    assert entry.factory.__name__ in cm.defenses.__all__
    assert (
        entry.summary
        and entry.paper
        and entry.cost
        and entry.standing in get_args(LiteratureStatus)
    )
    page = Path(__file__).parents[3] / "docs" / "detectors.md"
    assert f"`{entry.id}`" in page.read_text("utf-8")
    for field in dataclasses.fields(entry.factory):
        assert any(f"{field.name}:" in (kind.__doc__ or "") for kind in entry.factory.__mro__)
        if field.name not in ("shape", "classes", "reads"):
            with pytest.raises(cm.CasemateError, match=field.name):
                entry.factory(**{field.name: -1})


@parametrize_ids
def test_detector_fit_leaves_the_classifier_unchanged(id):
    model = fit_pipeline(id).bare.model
    assert has_same_weights(model, build_image_task()[0])
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert not any(m.training or m._forward_pre_hooks for m in model.modules())


@parametrize_ids
def test_detector_score_is_independent_of_the_other_inputs(id):
    pipeline, x = fit_pipeline(id), get_test_inputs()
    tolerance = 1e-3 * float(pipeline.detectors[0].spread.max())
    among_others = compute_scores(pipeline, torch.cat([x[:1], torch.rand_like(x[1:])]))
    assert torch.allclose(among_others[0], compute_scores(pipeline, x)[0], atol=tolerance)
    alone = compute_scores(pipeline, x[:1])
    assert alone.shape == among_others[:1].shape
    assert pipeline.detectors[0].stochastic or torch.allclose(alone, among_others[:1], 0, tolerance)


@parametrize_ids
def test_detector_declares_its_randomness(id):
    pipeline, x = fit_pipeline(id), get_test_inputs(100)

    def screen_with_seed(seed):
        torch.manual_seed(seed)
        return torch.cat(pipeline.screen(x), 1)

    assert torch.equal(screen_with_seed(0), screen_with_seed(0))
    assert torch.equal(screen_with_seed(0), screen_with_seed(1)) != pipeline.detectors[0].stochastic


@parametrize_ids
def test_detector_keeps_scores_and_thresholds_when_saved_or_copied(id, tmp_path):
    pipeline, x = fit_pipeline(id), get_test_inputs()
    pipeline.save(tmp_path)
    for other in (cm.load(tmp_path, model=build_image_task()[0]), copy.deepcopy(pipeline)):
        assert torch.equal(compute_scores(other, x), compute_scores(pipeline, x))
        assert torch.equal(other.detectors[0].threshold, pipeline.detectors[0].threshold)


@parametrize_ids
def test_detector_gradient_lowers_the_scores_of_adversarial_inputs(id):
    pipeline = fit_pipeline(id)
    x, y = (tensor[:16] for tensor in load_splits()[2])
    start = cm.attack(pipeline.bare, x, y, THREAT, steps=5)
    leaf = start.clone().requires_grad_()
    assert torch.allclose(
        compute_scores(pipeline, leaf), compute_scores(pipeline, start), atol=1e-4
    )
    for column, spread in enumerate(pipeline.detectors[0].spread):
        point = start
        for _ in range(8):
            point = (point - 0.004 * compute_gradient(pipeline, point, column).sign()).clamp(0, 1)
        decrease = compute_scores(pipeline, start, 1) - compute_scores(pipeline, point, 1)
        assert decrease[:, column].mean() > 0.1 * spread


@parametrize_ids
def test_detector_gradient_survives_a_saturated_softmax(id):
    pipeline = copy.deepcopy(fit_pipeline(id))
    pipeline.bare.model = WrappedNet(pipeline.bare.model, after=lambda logits: 1e4 * logits)
    # Blends of two images, so that some lie near a boundary.
    x = torch.lerp(*get_test_inputs(2), torch.linspace(0, 1, 100).view(-1, 1, 1, 1))
    for column, scores in enumerate(compute_scores(pipeline, x).T):
        gradients = compute_gradient(pipeline, x, column).flatten(1)
        # Only the minimum possible score may have a zero gradient.
        assert gradients.isfinite().all() and gradients.any()
        assert (gradients.any(1) | (scores == scores.min())).all()


@parametrize_ids
def test_detector_meets_the_false_positive_rate_on_test_data(id):
    pipeline = fit_pipeline(id)
    with torch.no_grad():
        is_alarm = (
            compute_scores(pipeline, get_test_inputs(TEST_COUNT)) > pipeline.detectors[0].threshold
        ).any(1)
        calibration_scores = compute_scores(pipeline, load_splits()[1][0])
    detector = pipeline.detectors[0]
    assert detector.stochastic or torch.allclose(
        calibration_scores, detector.clean_scores, atol=1e-3
    )
    # The exact distribution of the count, at a level corrected for testing every detector.
    rank = CALIBRATION_COUNT // 20
    minimum, maximum = betabinom.interval(0.999, TEST_COUNT, rank, CALIBRATION_COUNT + 1 - rank)
    assert minimum <= is_alarm.sum() <= maximum


@parametrize_ids
def test_detector_fits_a_float64_binary_model_of_colour_images(id):
    x, y = generate_blobs(160, (3, 7, 9), classes=2)
    pipeline = cm.Pipeline(
        Cnn((3, 7, 9), 2, width=4, hidden=8).double(), detect=build_quick_detector(id)
    )
    pipeline.fit((x[:80], y[:80]), THREAT, calibration=(x[80:], y[80:]))
    scores = compute_scores(pipeline, x[:3].double())
    assert scores.dtype == torch.float64 and scores.isfinite().all()
    assert len(pipeline.predict(x[:1]).rejected) == 1


@parametrize_ids
def test_detector_scores_flat_rows_or_raises_with_its_id(id):
    x, y = generate_blobs(160, (12,))
    pipeline = cm.Pipeline(Mlp((12,), 3, width=8), detect=build_quick_detector(id))
    data = {"data": (x[:80], y[:80]), "threat": THREAT, "calibration": (x[80:], y[80:])}
    if id in TABLE_IDS:
        assert compute_scores(pipeline.fit(**data), x[:3]).isfinite().all()
    else:
        with pytest.raises(cm.CasemateError, match=id):
            pipeline.fit(**data)


@pytest.mark.parametrize("id", ["pca", "binary-detector", "magnet"])
def test_detector_rejects_inputs_of_another_shape(id):
    with pytest.raises(cm.CasemateError, match="fitted to values of shape"):
        compute_scores(fit_pipeline(id), torch.rand(2, 1, 13, 13))
