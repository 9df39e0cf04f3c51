"""A wrapper that keeps a model's decisions must not move its robust accuracy."""

import io
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support.models import (
    WrappedNet,
    build_image_task,
    build_linear_task,
    build_problem,
    get_finding_ids,
)
from torch import nn

import casemate as cm
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.surrogate.fast_copy import open_fast_copy
from casemate.models.surrogate.folding import can_fold

THREAT = cm.Linf(8 / 255)


@pytest.fixture(scope="module")
def expected():
    model, x, y = build_image_task()
    report = cm.audit(model, (x, y), THREAT)
    assert 0.15 < report.robust_accuracy < report.clean_accuracy - 0.15
    return report.robust


def compute_softmax(logits):
    powers = (logits - logits.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True)


OUTPUTS = {
    "probabilities": lambda z: z.softmax(1),
    "saturated probabilities": lambda z: (1000 * z).softmax(1),
    "saturated by hand": lambda z: compute_softmax(1000 * z),
    "log-probabilities": lambda z: z.log_softmax(1),
    "log of saturated probabilities": lambda z: (1000 * z).softmax(1).log(),
    "large logits": lambda z: 1000 * z,
    "small logits": lambda z: z / 1000,
    "dict": lambda z: {"logits": z, "features": z[:, :3]},
    "attribute": lambda z: SimpleNamespace(logits=z),
    "named tuple": lambda z: namedtuple("Output", "aux logits")(-z, z),
    "tuple": lambda z: (z, None, z[:, :, None].expand(-1, -1, 2)),
    "convolutional head": lambda z: z[:, :, None, None],
    "squeezed": lambda z: z.squeeze(),
}


@pytest.mark.parametrize("form", OUTPUTS)
def test_audit_is_invariant_to_the_output_form(expected, form):
    model, x, y = build_image_task()
    report = cm.audit(WrappedNet(model, after=OUTPUTS[form]), (x, y), THREAT)
    assert torch.equal(report.robust, expected)
    is_saturated = "saturated" in form or form == "large logits"
    assert get_finding_ids(report) == ({"saturated-output"} if is_saturated else set())


def test_audit_requires_select_for_an_ambiguous_output(expected):
    model, x, y = build_image_task()
    model = WrappedNet(model, after=lambda z: (-z, z))
    with pytest.raises(cm.CasemateError, match="select"):
        cm.audit(model, (x, y), THREAT)
    assert torch.equal(cm.audit(model, (x, y), THREAT, select=1).robust, expected)


@pytest.mark.parametrize(
    "form",
    [
        lambda z: z,
        lambda z: z[:, None],
        lambda z: z / 100 + 0 * z,
        torch.sigmoid,
        lambda z: (1000 * z[:, None]).sigmoid(),
        lambda z: (1 + (z / 2).tanh()) / 2,
    ],
)
@pytest.mark.slow
def test_audit_treats_one_logit_as_two_classes(form):
    model, x, y = build_linear_task(classes=2)
    single = WrappedNet(model, after=lambda z: form(z[:, 1] - z[:, 0]))
    two, one = (cm.audit(m, (x, y), cm.Linf(0.01)) for m in (model, single))
    assert 0 < two.robust_accuracy < 1
    assert torch.equal(one.robust, two.robust)


def round_trip_png(x):
    images = []
    for image in x.detach().cpu():
        file = io.BytesIO()
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(file, "PNG")
        images.append(torch.tensor(np.array(Image.open(file)))[None] / 255)
    return torch.stack(images)


def wrap_in_context(context, model):
    class ContextWrappedNet(WrappedNet):
        def forward(self, x):
            with context():
                return super().forward(x)

    return ContextWrappedNet(model)


CUTS = {
    "no_grad": partial(wrap_in_context, torch.no_grad),
    "inference_mode": partial(wrap_in_context, torch.inference_mode),
    "detached input": partial(WrappedNet, before=torch.Tensor.detach),
    "detached output": partial(WrappedNet, after=torch.Tensor.detach),
    "rounding": partial(WrappedNet, before=lambda x: (x * 255).round() / 255),
    "rounding in place": partial(WrappedNet, before=lambda x: x.mul_(255).round_().div_(255)),
    "integers": partial(WrappedNet, before=lambda x: (x * 255 + 0.5).byte().float() / 255),
    "numpy": partial(WrappedNet, before=lambda x: torch.from_numpy(x.numpy().copy())),
    "numpy output": partial(WrappedNet, after=lambda z: torch.from_numpy(z.detach().numpy())),
    "codec": partial(WrappedNet, before=round_trip_png),
    "decoy": partial(WrappedNet, before=lambda x: 2 * x.detach() - x),
}


@pytest.mark.parametrize("cut", CUTS)
def test_audit_uses_bpda_for_cut_gradients(expected, cut):
    model, x, y = build_image_task()
    report = cm.audit(CUTS[cut](model), (x[:16], y[:16]), THREAT, effort="quick")
    assert torch.equal(report.robust, expected[:16])
    assert "bridged-gradients" in get_finding_ids(report)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_audit_supports_other_weight_dtypes(expected, dtype):
    model, x, y = build_image_task()
    report = cm.audit(model.to(dtype), (x, y), THREAT)
    assert report.adversarial.dtype == torch.float32
    assert (report.adversarial - x).abs().max() <= THREAT.eps + 1e-6
    assert (report.robust != expected).sum() <= (0 if dtype == torch.float64 else 1)
    assert report.reliable


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_verbs_support_a_half_precision_model_that_casts_its_input(expected, dtype):
    network, x, y = build_image_task()
    model = WrappedNet(network.to(dtype), before=lambda inputs: inputs.to(dtype))
    report = cm.audit(model, (x, y), THREAT)
    assert (report.robust != expected).sum() <= 1 and report.reliable
    is_correct = model(cm.attack(model, x, y, THREAT)).argmax(1) == y
    assert (is_correct != expected).sum() <= 2
    certificate = cm.certify(model, (x, y), 0.001, draws=20, selection=5)
    assert certificate.clean_accuracy == pytest.approx(report.clean_accuracy, abs=0.04)
    with pytest.raises(cm.CasemateError, match="Training needs float32 weights"):
        cm.harden(model, (x, y), THREAT, epochs=1)


@pytest.mark.parametrize(("sign", "expected_dtype"), [(1, torch.float32), (-1, torch.float16)])
def test_fast_copy_is_upcast_only_if_its_scores_are_equal(sign, expected_dtype):
    def scale_logits(logits):
        return 100 * logits * (sign if logits.dtype == torch.float32 else 1)

    network, x, y = build_image_task()
    batch = Batch.of(x[:8], y[:8])
    classifier = Classifier(WrappedNet(network.half(), after=scale_logits), batch)
    with open_fast_copy(classifier, batch, bf16=False) as fast_copy:
        assert next(fast_copy.module.parameters()).dtype == expected_dtype


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_audit_ignores_the_callers_grad_mode(expected, context):
    model, x, y = build_image_task()
    with context():
        report = cm.audit(model, (x.clone(), y.clone()), THREAT)
    assert torch.equal(report.robust, expected)


class ViewFlatten(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def test_audit_falls_back_to_full_precision_if_the_fast_path_fails(expected):
    model, x, y = build_image_task()
    model[3] = ViewFlatten()
    model[7].register_forward_hook(lambda _, __, z: z + 0 * float(z.detach().numpy().sum()))
    report = cm.audit(model, (x, y), THREAT)
    assert report.outcome.precision == "full precision"
    assert torch.equal(report.robust, expected)


def test_audit_handles_a_function_around_a_module_in_training_mode(expected):
    model, x, y = build_image_task()
    model.train()
    assert torch.equal(cm.audit(lambda v: model(v), (x, y), THREAT).robust, expected)
    assert model.training


class NormSkipNet(nn.Module):
    """The convolution's output also skips the batch norm, so the two cannot be folded."""

    def __init__(self, layers):
        super().__init__()
        self.convolution, self.norm, self.rest = layers[0], layers[1], layers[2:]

    def forward(self, x):
        hidden = self.convolution(x)
        return self.rest(self.norm(hidden) + hidden)


@pytest.mark.parametrize("foldable", [True, False])
def test_fast_copy_folds_batch_norm_only_if_outputs_are_equal(foldable):
    model, x, y = build_image_task()
    model = model if foldable else NormSkipNet(model).eval()
    classifier = build_problem(model, x, y, THREAT).model
    with open_fast_copy(classifier, Batch.of(x[:8], y[:8]), bf16=False) as classifier:
        assert can_fold(classifier.module) != foldable
        assert torch.allclose(classifier.logits(Batch.of(x, y)), model(x), atol=1e-4)
    assert can_fold(model)


def test_audit_rejects_select_for_plain_scores():
    x, y = torch.rand(4, 4), torch.zeros(4, dtype=torch.long)
    with pytest.raises(cm.CasemateError, match="leave out `select`"):
        cm.audit(nn.Linear(4, 4), (x, y), "linf:0.1", select=0)
