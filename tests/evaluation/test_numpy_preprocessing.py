"""Steps in NumPy whose gradient is not the identity, in too many dimensions for queries alone."""

import numpy as np
import pytest
import torch
from support.models import WrappedNet, build_linear_task, get_finding_ids
from torch import nn
from torch.nn import functional

import casemate as cm
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.surrogate.input_filter import fit_input_filter

SHAPE = (3, 24, 24)
THREAT = cm.Linf(0.0015)
STEPS = {
    "shift": lambda x: x.roll(1, 3),
    "channel order": lambda x: x.flip(1),
    "blur": lambda x: functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
}


def hide_in_numpy(step):
    return lambda x: torch.from_numpy(step(torch.from_numpy(x.detach().numpy())).numpy())


def fit_hidden_step(step, shape=SHAPE):
    model, x, y = build_linear_task(shape, count=8)
    batch = Batch.of(x, y)
    return fit_input_filter(Classifier(WrappedNet(model, before=hide_in_numpy(step)), batch), batch)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_audit_and_attack_follow_a_linear_step(step):
    model, x, _ = build_linear_task(SHAPE, count=24)
    plain, hidden = (WrappedNet(model, before=each) for each in (step, hide_in_numpy(step)))
    y = plain(x).argmax(1)
    expected, report = (cm.audit(each, (x, y), THREAT, effort="quick") for each in (plain, hidden))
    assert report.robust.sum() <= expected.robust.sum() < 18
    assert report.reliable
    attacked = cm.attack(hidden, x, y, THREAT)
    assert (plain(attacked).argmax(1) == y).sum() <= expected.robust.sum() + 2


def test_fit_input_filter_recovers_the_kernel_of_a_signal():
    kernel, unexplained = fit_hidden_step(lambda x: 2 * x.roll(3, 1), shape=(2000,))
    expected = torch.zeros(33).index_fill(0, torch.tensor(16 - 3), 2.0)
    torch.testing.assert_close(kernel.flatten(), expected, atol=0.02, rtol=0)
    assert unexplained < 0.01


@pytest.mark.parametrize(
    ("step", "is_explained"), [(lambda x: (x * 7).round() / 7, True), (lambda x: x.flip(3), False)]
)
def test_fit_input_filter_explains_rounding_but_not_a_mirror(step, is_explained):
    assert (fit_hidden_step(step).residual_fraction < 0.5) == is_explained


@pytest.mark.parametrize("kind", ["mirror", "features"])
def test_audit_is_unreliable_where_a_slope_is_missing(kind):
    model, x, _ = build_linear_task(SHAPE, count=8)
    head = nn.Linear(24, 5, bias=False).requires_grad_(False)

    def add_features(v):
        row_means = torch.from_numpy(np.mean(v.detach().numpy() - 0.5, (1, 3)))
        return model(v) + 5000 * head(row_means)

    def add_mirror_image(v):
        return model(v) + model(hide_in_numpy(lambda u: u.flip(3))(v))

    hidden = add_features if kind == "features" else add_mirror_image
    y, threat = hidden(x).argmax(1), cm.Linf(0.0002)
    report = cm.audit(hidden, (x, y), threat, effort="quick")
    assert "partial-gradient" in get_finding_ids(report)
    assert not report.reliable
    with pytest.warns(RuntimeWarning, match="no surrogate has one"):
        cm.attack(hidden, x[:4], y[:4], threat, steps=1)
