"""Every registered entry on a CUDA device, or on a fake one if there is none."""

import dataclasses
from contextlib import contextmanager

import pytest
import torch
from PIL import Image
from support.models import build_linear_task
from support.stage_options import QUICK_STAGE_OPTIONS
from support.training import THREAT, build_small_net, generate_blobs
from torch import nn

import casemate as cm
from casemate import methods
from casemate.attacks.problem import UnsupportedProblemError
from casemate.data.examples import InMemory, Splits
from casemate.defenses.detectors.base import Detector
from casemate.defenses.purifiers.audio.codecs import AudioCodec
from casemate.engine import Recipe, Session
from casemate.models.classifier import Classifier
from casemate.registry import build_component, list_entries

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("minimal_effort"),
]

SMALL_OPTIONS = {"steps": 2, "rounds": 2, "restarts": 1, "queries": 8, "samples": 8, "starts": 4}
SMALL_OPTIONS |= {"population": 8, "generations": 2, "epochs": 1, "inner_steps": 1}
SMALL_OPTIONS |= {"draws": 2, "votes": 4}
THREATS = [THREAT, cm.L2(0.5), cm.L1(2), cm.L0(2), cm.Flow(0.1), cm.Patch(2), cm.Perceptual(0.3)]
ONE_CUDA_EPOCH = {"epochs": 1, "device": "cuda"}


def parametrize_entries(kind, modality="image", predicate=lambda entry: True):
    entries = [
        entry
        for entry in list_entries(kind)
        if modality in entry.modalities
        and entry.factory.__module__.startswith("casemate.")
        and predicate(entry)
    ]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.id)


def build_small_entry(entry, **overrides):
    options = QUICK_STAGE_OPTIONS.get(entry.id, {}) | SMALL_OPTIONS | overrides
    fields = [field.name for field in dataclasses.fields(entry.factory)]
    return entry.factory(**{name: options[name] for name in fields if name in options})


def build_splits(x, y):
    return Splits(*map(InMemory, x.chunk(3), y.chunk(3)))


def build_image_splits(count=36, shape=(1, 6, 6)):
    return build_splits(*generate_blobs(count, shape))


def is_finite(model):
    return all(weight.isfinite().all() for weight in model.parameters())


@contextmanager
def assert_no_sync(fake_gpu):
    if fake_gpu:
        initial_count = fake_gpu.sync_count
        yield
        assert fake_gpu.sync_count == initial_count
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_cuda_tensors_do_not_mix_with_cpu_tensors():
    cuda_tensor = torch.ones(2, device="cuda") * 2
    assert cuda_tensor.is_cuda and cuda_tensor.cpu().device.type == "cpu"
    with pytest.raises(RuntimeError, match="device"):
        cuda_tensor + torch.ones(2)
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2)[cuda_tensor.bool()]
    with pytest.raises(TypeError):
        cuda_tensor.numpy()


@parametrize_entries("method", predicate=lambda entry: issubclass(entry.factory, methods.Method))
def test_method_trains_on_cuda(entry):
    pool = generate_blobs(12, seed=1)[0] if entry.factory.pool_use == "needed" else None
    options = {
        "method": build_small_entry(entry),
        "unlabeled": pool,
        "batch_size": 4,
        "false_alarms": 0.4,
    }
    run = cm.harden(build_small_net(), build_image_splits(), THREAT, **options, **ONE_CUDA_EPOCH)
    assert is_finite(run.model) and not next(run.model.parameters()).is_cuda


@parametrize_entries("addon")
@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
def test_addon_trains_with_a_fused_optimiser(entry, optimiser):
    options = {"method": "fast", "addons": entry.id, "optimiser": optimiser, "augment": "crop-flip"}
    pool = generate_blobs(12, seed=1)[0] if entry.factory.pool_use == "needed" else None
    assert is_finite(
        cm.harden(
            build_small_net(),
            build_image_splits(),
            THREAT,
            unlabeled=pool,
            **options,
            **ONE_CUDA_EPOCH,
        ).model
    )


@pytest.mark.parametrize(
    "method_id", ["escalating", "fast", "n-fgsm", "pgd-at", "trades", "mart", "free"]
)
def test_training_step_does_not_synchronise_with_the_host(fake_gpu, method_id):
    examples = InMemory(*generate_blobs(16)).cache_on_device(torch.device("cuda", 0))
    batch = examples.take(torch.arange(16)).to(torch.device("cuda", 0))
    recipe = Recipe(method=build_component("method", method_id), epochs=1)
    session = Session(
        Classifier(build_small_net().cuda(), batch), examples, examples, THREAT, recipe
    )
    session.method.step(session, batch)
    with assert_no_sync(fake_gpu):
        session.method.step(session, batch)
    assert session.updates >= 2


@parametrize_entries("attack")
def test_attack_returns_cuda_tensors(entry):
    model, x = build_small_net().eval().cuda(), generate_blobs(4)[0].cuda()
    labels, results = model(x).argmax(1), []
    for threat in THREATS:
        try:
            results.append(
                cm.attack(
                    model, x, labels, threat, attack=build_small_entry(entry, surrogates=model)
                )
            )
        except UnsupportedProblemError:
            continue
    assert all(result.is_cuda and result.shape == x.shape for result in results)
    assert results or entry.id == "greedy"


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_audit_runs_on_cuda(threat, tmp_path):
    model, x, y = build_linear_task(count=6)
    options = {"effort": "quick", "curve": threat is THREAT, "distances": threat is THREAT}
    report = cm.audit(model, (x, y), threat, device="cuda", budget=2, out=tmp_path, **options)
    assert report.clean_accuracy == 1 and "on cuda" in report.summary()


def fit_and_attack_pipeline(model, data, threat, **stages):
    pipeline = cm.Pipeline(model.eval().cuda(), **stages).fit(data, threat)
    batch = data.test.spread(3).to(torch.device("cuda", 0))
    adversarial = cm.attack(pipeline, batch.x, batch.targets, threat, steps=1)
    assert adversarial.is_cuda and pipeline.predict(adversarial).logits.isfinite().all()


def build_image_net(channels=1):
    layers = [nn.Conv2d(channels, 4, 3, 2), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(4, 4, 3)]
    return nn.Sequential(
        *layers, nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )


@parametrize_entries("purifier")
@pytest.mark.slow
def test_purifier_is_fitted_and_attacked_on_cuda(entry):
    model = build_image_net(16 if entry.id == "thermometer" else 1)
    fit_and_attack_pipeline(
        model, build_image_splits(72, (1, 8, 8)), THREAT, purify=build_small_entry(entry)
    )


@parametrize_entries("detector", predicate=lambda entry: issubclass(entry.factory, Detector))
@pytest.mark.slow
def test_detector_is_fitted_and_attacked_on_cuda(entry):
    fit_and_attack_pipeline(
        build_image_net(),
        build_image_splits(600, (1, 8, 8)),
        THREAT,
        detect=build_small_entry(entry),
    )


@parametrize_entries(
    "purifier",
    "audio",
    lambda entry: entry.modalities == ("audio",) and not issubclass(entry.factory, AudioCodec),
)
def test_audio_purifier_is_fitted_and_attacked_on_cuda(entry):
    model = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.AdaptiveAvgPool1d(8), nn.Flatten())
    data = build_splits(torch.rand(18, 800) - 0.5, torch.arange(18) % 3)
    fit_and_attack_pipeline(model.append(nn.Linear(8, 3)), data, "snr:20", purify=entry.id)


def test_certify_runs_on_cuda():
    model, x = build_small_net().eval(), generate_blobs(4)[0]
    certificate = cm.certify(model, (x, model(x).argmax(1)), 0.01, draws=200, device="cuda")
    assert "cuda" in certificate.summary()


@pytest.mark.parametrize("kind", ["audio", "text", "add-only", "columns"])
def test_harden_and_audit_support_other_modalities_on_cuda(kind):
    y = torch.arange(48) % 2
    word_swap = cm.WordSwap(1, {"good": ["fine"], "bad": ["poor"]})
    model, x, threat = {
        "audio": ("keyword", (torch.rand(48, 1600) - 0.5) * (0.2 + y[:, None] / 2), "snr:20"),
        "text": ("gru", [f"{n} {'good' if n % 2 else 'bad'} film" for n in range(48)], word_swap),
        "add-only": ("table-mlp", (torch.rand(48, 12) < 0.3 + y[:, None] / 3).float(), kind + ":2"),
        "columns": ("table-mlp", torch.randn(48, 3) + y[:, None], "columns:1%"),
    }[kind]
    run = cm.harden(model, (x, y), threat, **ONE_CUDA_EPOCH)
    report = cm.audit(run.model, run.splits.test, threat, effort="quick", limit=4, device="cuda")
    assert report.robust_accuracy <= report.clean_accuracy


def test_harden_streams_image_files_to_cuda_and_saves_the_run(tmp_path):
    for index, (x, y) in enumerate(zip(*generate_blobs(30), strict=True)):
        (directory := tmp_path / "images" / str(int(y))).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * x[0]).byte().numpy()).save(directory / f"{index}.png")
    options = {
        "workers": 0,
        "out": tmp_path / "run",
        "checkpoint_every": 0,
        "mean": 0.5,
        "std": 0.2,
    }
    run = cm.harden("cnn", tmp_path / "images", THREAT, **options, **ONE_CUDA_EPOCH)
    torch.testing.assert_close(cm.load(tmp_path / "run").state_dict(), run.model.state_dict())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a real device")
@pytest.mark.parametrize("method_id", ["escalating", "pgd-at", "trades"])
def test_compiled_training_with_cuda_graphs_matches_eager_training(method_id):
    def train_network(is_compiled):
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(128, 3)
        options = {"epochs": 3, "batch_size": 8, "bf16": False, "compile": is_compiled}
        options |= {"optimiser": "sgd", "device": "cuda", "method": method_id}
        return cm.harden(nn.Sequential(*layers), build_image_splits(159), THREAT, **options).model

    eager, compiled = (train_network(flag).state_dict() for flag in (False, True))
    torch.testing.assert_close(compiled, eager, atol=2e-2, rtol=2e-2)
