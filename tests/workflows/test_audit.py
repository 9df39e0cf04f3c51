import subprocess
import sys

import numpy as np
import pytest
import torch
from support.models import WrappedNet, build_image_task, build_linear_task, get_finding_ids
from torch.utils.data import DataLoader, TensorDataset

import casemate as cm
from casemate.data.examples import InMemory
from casemate.evaluation import audit as audit_module
from casemate.evaluation import group as group
from casemate.evaluation import result_store

THREAT = cm.Linf(8 / 255)


@pytest.fixture(scope="module")
def baseline():
    model, x, y = build_image_task()
    return cm.audit(model, (x, y), THREAT)


def test_audit_robust_accuracy_is_the_fraction_of_survivors(baseline):
    model, x, y = build_image_task()
    assert baseline.clean_accuracy == pytest.approx(float((model(x).argmax(1) == y).float().mean()))
    assert torch.equal(model(baseline.adversarial).argmax(1) == y, baseline.robust)
    assert baseline.robust_accuracy == pytest.approx(float(baseline.robust.float().mean()))
    assert (baseline.adversarial - x).abs().max() <= THREAT.eps + 1e-6
    assert 0 <= baseline.adversarial.min() <= baseline.adversarial.max() <= 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: ((x * 255).round().byte(), y.int()),
        lambda x, y: (x.numpy(), y.numpy()[:, None]),
        lambda x, y: (x.double(), y.tolist()),
        lambda x, y: (x.mT.contiguous().mT, torch.eye(10)[y]),
        lambda x, y: (x.where(x > 0, -1e-8).requires_grad_(), y),
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=7),
    ],
)
def test_audit_is_invariant_to_the_data_format(baseline, convert):
    model, x, y = build_image_task()
    assert torch.equal(cm.audit(model, convert(x, y), THREAT).robust, baseline.robust)


def test_audit_accepts_standardised_inputs_with_mean_and_std(baseline):
    model, x, y = build_image_task()
    expects_standardised = WrappedNet(model, before=lambda v: v * 0.35 + 0.3)
    standardised = (x - 0.3) / 0.35
    with pytest.raises(cm.CasemateError, match=r"from -0.857.*mean and std"):
        cm.audit(expects_standardised, (standardised, y), THREAT)
    for inputs in (x, standardised):
        report = cm.audit(expects_standardised, (inputs, y), THREAT, mean=0.3, std=0.35)
        assert torch.equal(report.robust, baseline.robust)
    assert torch.equal(expects_standardised(report.adversarial).argmax(1) == y, report.robust)


def test_audit_accepts_floats_up_to_255_with_bounds(baseline):
    model, x, y = build_image_task()
    model = WrappedNet(model, before=lambda v: v / 255)
    with pytest.raises(cm.CasemateError, match="255"):
        cm.audit(model, (x * 255, y), THREAT)
    report = cm.audit(model, (x * 255, y), cm.Linf(8, bounds=(0, 255)))
    assert torch.equal(report.robust, baseline.robust)


def test_audit_reports_double_normalisation():
    model, x, y = build_image_task()
    assert "near-chance" in get_finding_ids(cm.audit(model, (x, y), THREAT, mean=2, std=0.2))


def test_audit_at_zero_epsilon_equals_clean_accuracy():
    model, x, y = build_image_task()
    for threat in (cm.Linf(0), cm.L2(0), cm.L1(0), cm.Linf(1e-9)):
        report = cm.audit(model, (x, y), threat)
        assert report.robust_accuracy == report.clean_accuracy
        assert report.findings == []


def test_audit_handles_all_errors_and_a_single_example():
    model, x, y = build_linear_task()
    assert cm.audit(model, (x, (y + 1) % 5), THREAT).robust_accuracy == 0
    assert cm.audit(model, (x[:1], y[:1]), cm.Linf(1e-4)).robust_accuracy == 1


def test_audit_counts_a_tie_as_an_error():
    x = torch.rand(4, 3)
    assert cm.audit(lambda v: torch.zeros(len(v), 2), (x, [0] * 4), THREAT).clean_accuracy == 0


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x, y: (x, y - 1), "-1"),
        (lambda x, y: (x, y + 1), "10"),
        (lambda x, y: (x, y[1:]), "60 inputs and 59 labels"),
        (lambda x, y: (x.index_fill(0, torch.tensor(7), torch.nan), y), "example 7"),
        (lambda x, y: (x[:0], y[:0]), "no examples"),
        (lambda x, y: (x[:, :, :9], y), r"shape \(1, 9, 14\)"),
    ],
)
def test_audit_rejects_invalid_data(corrupt, message):
    model, x, y = build_image_task()
    with pytest.raises(cm.CasemateError, match=message):
        cm.audit(model, corrupt(x, y), THREAT)


@pytest.mark.parametrize(
    "options",
    [
        {"effort": "huge"},
        {"knowledge": "all"},
        {"limit": 0},
        {"budget": -1},
        {"attack": "pdg"},
        {"batch_size": 0},
        {"device": "tpu9"},
        {"knowledge": "transfer"},
    ],
)
def test_audit_rejects_invalid_options(options):
    model, x, y = build_linear_task()
    with pytest.raises(cm.CasemateError):
        cm.audit(model, (x, y), THREAT, **options)


def capture_state(model):
    return (
        [module.training for module in model.modules()],
        [
            (p.requires_grad, p.stride(), p.grad is None or p.grad.tolist())
            for p in model.parameters()
        ],
        {name: value.tolist() for name, value in model.state_dict().items()},
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_audit_restores_the_model_and_the_global_rng(baseline, is_interrupted):
    model, x, y = build_image_task()
    model.train()[4].eval()
    model[0].weight.requires_grad_(False)
    model[7].weight.grad = torch.ones_like(model[7].weight)
    calls = []

    def interrupt(*_):
        calls.append(1)
        if is_interrupted and len(calls) == 30:
            raise KeyboardInterrupt

    model.register_forward_hook(interrupt)
    before = capture_state(model)
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            cm.audit(model, (x, y), THREAT)
    else:
        assert torch.equal(cm.audit(model, (x, y), THREAT).adversarial, baseline.adversarial)
    assert capture_state(model) == before


def test_audit_is_invariant_to_batch_size_and_out_of_memory_retries(baseline):
    model, x, y = build_image_task()

    def raise_if_batch_is_large(v):
        if len(v) > 16:
            raise torch.OutOfMemoryError
        return v

    assert torch.equal(cm.audit(model, (x, y), THREAT, batch_size=13).robust, baseline.robust)
    assert torch.equal(
        cm.audit(WrappedNet(model, raise_if_batch_is_large), (x, y), THREAT).robust, baseline.robust
    )


def test_audit_streams_large_data_and_maps_results_to_disk(monkeypatch, tmp_path, baseline):
    monkeypatch.setattr(group, "MAX_GROUP_SIZE", 20)
    monkeypatch.setattr(result_store, "MAX_BYTES_IN_MEMORY", 0)
    model, x, y = build_image_task()
    np.save(tmp_path / "x.npy", x.numpy())
    report = cm.audit(model, (np.load(tmp_path / "x.npy", mmap_mode="r"), y), THREAT)
    assert torch.equal(report.robust, baseline.robust)
    assert torch.equal(model(report.adversarial).argmax(1) == y, report.robust)


def test_audit_counts_unattacked_examples_as_broken_on_timeout():
    model, x, y = build_image_task()
    report = cm.audit(model, (x, y), THREAT, budget=0)
    assert "cut-short" in get_finding_ids(report)
    assert not report.reliable
    assert report.robust_accuracy == 0 < report.clean_accuracy


def test_audit_reports_training_examples():
    model, x, y = build_linear_task()
    report = cm.audit(
        model, (x, y), THREAT, trained_on=InMemory(x[:9], y[:9]).compute_fingerprints()
    )
    assert "9 of the 60" in report.findings[0].message
    assert not report.reliable


KILLED_AUDIT = """
import os, sys
import casemate as cm
from casemate.evaluation import group, result_store
from support.models import build_linear_task
group.MAX_GROUP_SIZE = 20
save = result_store.ResultStore.save_group
def save_or_die(self, number, result):
    return os.kill(os.getpid(), 9) if number == 2 else save(self, number, result)
result_store.ResultStore.save_group = save_or_die
model, x, y = build_linear_task()
cm.audit(model, (x, y), cm.Linf(0.01), out=sys.argv[1])
"""


def test_audit_resumes_after_being_killed(monkeypatch, tmp_path, request):
    tests = request.config.rootpath / "tests"
    assert (
        subprocess.run([sys.executable, "-c", KILLED_AUDIT, tmp_path], cwd=tests).returncode == -9
    )
    monkeypatch.setattr(group, "MAX_GROUP_SIZE", 20)
    model, x, y = build_linear_task()
    uninterrupted = cm.audit(model, (x, y), cm.Linf(0.01))
    audited = []

    def count_groups(*args, **options):
        audited.append(1)
        return group.audit_group(*args, **options)

    monkeypatch.setattr(audit_module, "audit_group", count_groups)
    resumed = cm.audit(model, (x, y), cm.Linf(0.01), out=tmp_path)
    assert len(audited) == 1
    assert torch.equal(resumed.adversarial, uninterrupted.adversarial)
    assert resumed.outcome.backward_passes == uninterrupted.outcome.backward_passes
    assert torch.equal(cm.Report.load(tmp_path).robust, uninterrupted.robust)


def test_audit_rejects_the_directory_of_another_audit(tmp_path):
    model, x, y = build_linear_task()
    cm.audit(model, (x, y), THREAT, out=tmp_path)
    saved = (tmp_path / "report.json").read_bytes()
    others = {
        "different model": (build_linear_task(seed=1)[0], (x, y), THREAT),
        r"different model \(changed: structure": (
            WrappedNet(model, before=lambda v: v / 2),
            (x, y),
            THREAT,
        ),
        "different data": (model, (x.flip(0), y), THREAT),
        "different threat": (model, (x, y), cm.Linf(0.02)),
    }
    for message, arguments in others.items():
        with pytest.raises(cm.CasemateError, match=message):
            cm.audit(*arguments, out=tmp_path)
    assert (tmp_path / "report.json").read_bytes() == saved
