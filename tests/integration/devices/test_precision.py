"""Floating-point settings of the API, and MPS support, on a fake device if there is none."""

from contextlib import nullcontext

import pytest
import torch
from support.fake_gpu import use_fake_gpu
from support.models import WrappedNet, build_linear_task
from support.training import THREAT, build_small_net, generate_blobs

import casemate as cm

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

API_CALLS = {
    "audit": lambda model, x, y: cm.audit(model, (x, y), THREAT, effort="quick"),
    "attack": lambda model, x, y: cm.attack(model, x, y, THREAT, steps=1),
    "certify": lambda model, x, y: cm.certify(model, (x, y), 0.1, draws=100),
    "harden": lambda model, x, y: cm.harden(model, (x, y), THREAT, epochs=1),
}


@pytest.fixture
def fake_gpu():
    """Override the autouse fixture, so that these tests run without the fake CUDA device."""


@pytest.fixture
def mps():
    with nullcontext() if torch.mps.is_available() else use_fake_gpu("mps"):
        yield


def read_flags():
    cudnn = torch.backends.cudnn
    return cudnn.allow_tf32, torch.get_float32_matmul_precision(), cudnn.deterministic


@pytest.mark.parametrize("call_api", API_CALLS.values(), ids=API_CALLS)
def test_api_disables_tf32_and_restores_the_callers_flags(call_api):
    model, x, y = build_linear_task(count=30, classes=2)
    observed = []
    torch.set_float32_matmul_precision("high")
    try:
        call_api(WrappedNet(model, before=lambda v: (observed.append(read_flags()), v)[1]), x, y)
        assert read_flags() == (True, "high", False)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(observed) == {(False, "highest", True)}


def test_audit_overrides_per_operator_precision():
    model, x, y = build_linear_task(count=4)
    matmul, observed = torch.backends.cuda.matmul, set()
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        API_CALLS["audit"](
            WrappedNet(model, lambda v: (observed.add(matmul.fp32_precision), v)[1]), x, y
        )
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = previous
    assert observed == {"ieee"}


@pytest.mark.parametrize("method", [None, "gaussian", "consistency"])
def test_harden_takes_float64_arrays_on_mps(mps, method):
    x, y = generate_blobs(36)
    data = x.double().numpy(), y.numpy()
    run = cm.harden(build_small_net(), data, THREAT, method=method, epochs=1, device="mps")
    assert all(weight.isfinite().all() for weight in run.model.parameters())


def test_audit_takes_float64_arrays_on_mps(mps):
    model, x, y = build_linear_task(count=10)
    data, options = (x.double().numpy(), y.numpy()), {"effort": "quick", "curve": True}
    expected = cm.audit(model, data, cm.Linf(0.01), device="cpu", **options)
    report = cm.audit(model, data, cm.Linf(0.01), device="mps", **options)
    assert torch.equal(report.robust, expected.robust)
    assert "on mps" in report.summary()


def test_harden_resumes_self_training_on_mps(mps, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    options = {
        "method": "rst",
        "unlabeled": generate_blobs(12, seed=1)[0],
        "epochs": 2,
        "device": "mps",
    }
    options |= {"out": tmp_path, "checkpoint_every": 0}
    model = build_small_net()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        validate = cm.methods.Rst.validate
        patch.setattr(
            cm.methods.Rst,
            "validate",
            lambda self, session: raise_interrupt() if session.epoch else validate(self, session),
        )
        cm.harden(model, generate_blobs(36), THREAT, **options)
    assert len(cm.harden(model, generate_blobs(36), THREAT, **options).history.epochs) == 2
