import copy
import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support.models import WrappedNet, build_image_task, build_linear_task
from support.training import generate_blobs
from torch import nn

import casemate as cm
from benchmarks.common.cases import load_cases

THREAT = cm.Linf(8 / 255)


def test_attack_fgsm_is_the_signed_gradient_of_cross_entropy():
    model, x, y = build_linear_task()
    start = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(start), y), start)
    adversarial = cm.attack(model, x, y, THREAT, attack="fgsm", bf16=False)
    assert torch.allclose(adversarial, x + THREAT.eps * gradient.sign())


def test_attack_is_not_weakened_by_large_logits():
    model, x, y = build_image_task()
    adversarial = [
        cm.attack(m, x, y, THREAT) for m in (model, WrappedNet(model, after=lambda z: 1000 * z))
    ]
    plain, confident = (int((model(inputs).argmax(1) == y).sum()) for inputs in adversarial)
    assert confident <= plain + 1


def test_attack_depends_only_on_its_seed():
    model, x, y = build_image_task()
    pgd = cm.attacks.Pgd(steps=2, step_size=0.1)
    first = cm.attack(model, x, y, THREAT, attack=pgd, seed=1)
    other = cm.attack(model, x[:5], y[:5], cm.L2(1), attack=pgd, seed=2)
    assert (other - x[:5]).flatten(1).norm(dim=1).max() <= 1 + 1e-5
    assert torch.equal(cm.attack(model, x, y, THREAT, attack=pgd, seed=1), first)
    assert not torch.equal(cm.attack(model, x, y, THREAT, attack=pgd, seed=2), first)


def test_attack_preserves_the_graph_of_a_training_step():
    model, x, y = build_image_task()
    loss = nn.functional.cross_entropy(model.train()(x), y)
    cm.attack(model, x, y, THREAT, steps=2)
    assert all(parameter.grad is None for parameter in model.parameters())
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_attack_reaches_targets_and_rejects_an_invalid_one():
    model, x, y = build_linear_task()
    for target in (3, (y + 1) % 5):
        adversarial = cm.attack(model, x, y, cm.Linf(0.2), target=target)
        assert (model(adversarial).argmax(1) == target).all()
    with pytest.raises(cm.CasemateError, match="7"):
        cm.attack(model, x, y, THREAT, target=7)


def test_attack_accepts_an_empty_batch_and_rejects_an_unknown_option():
    model, x, y = build_linear_task()
    assert cm.attack(model, x[:0], y[:0], THREAT).shape == (0, 1, 6, 6)
    with pytest.raises(cm.CasemateError, match=r"iterations.*steps"):
        cm.attack(model, x, y, THREAT, iterations=3)


def test_attack_discards_points_outside_the_ball():
    class OutOfBoundsAttack(cm.attacks.Attack):
        def run(self, problem):
            return 1 - problem.region.origin

    model, x, y = build_linear_task()
    assert torch.equal(cm.attack(model, x, y, THREAT, attack=OutOfBoundsAttack), x)


def test_attack_differentiates_recurrent_layers():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.GRU(4, 3, num_layers=2, dropout=0.5, batch_first=True)

        def forward(self, x):
            return self.layers(x)[0][:, -1]

    model, x = Recurrent().eval(), torch.rand(9, 5, 4)
    y = model(x).argmax(1)
    adversarial = cm.attack(model, x, y, THREAT, attack="fgsm")
    loss = nn.functional.cross_entropy
    assert loss(model(adversarial), y) > loss(model(x), y)
    assert model.layers.dropout == 0.5


def read_saved_input(path):
    if path.suffix == ".npy":
        return torch.from_numpy(np.load(path))
    return torch.tensor(np.array(Image.open(path)))[None] / 255


@pytest.mark.parametrize(
    ("threat", "p"), [(cm.Linf(0.03), torch.inf), (cm.L2(0.3), 2), (cm.L1(1.5), 1)]
)
def test_save_examples_writes_valid_adversarial_images(tmp_path, threat, p):
    model, x, y = build_image_task()
    saved = cm.save_examples(model, (x, y), threat, tmp_path)
    entries = json.loads((tmp_path / "examples.json").read_text())["examples"]
    assert len(entries) == saved.images + saved.floats
    assert saved.images > 4 * saved.floats
    for entry in entries:
        row, image = int(entry["file"][:6]), read_saved_input(tmp_path / entry["file"])
        assert torch.linalg.vector_norm(image - x[row], p) <= threat.eps * (1 + 1e-5)
        assert int(model(image[None]).argmax()) == entry["prediction"] != y[row]


def test_save_examples_writes_floats_if_rounding_undoes_the_attack(tmp_path):
    model, x, y = build_linear_task()
    saved = cm.save_examples(model, ((x * 255).round() / 255, y), cm.Linf(0.9 / 255), tmp_path)
    assert saved.images == 0 < saved.floats == len(list(tmp_path.glob("*.npy")))
    with pytest.raises(cm.CasemateError, match="holds attacked examples with different data"):
        cm.save_examples(model, (x, y), THREAT, tmp_path)


def test_attack_in_bf16_is_not_weakened_by_tiny_gradients(external_data_directory):
    (case,) = load_cases(external_data_directory, ["mnist_certified"])
    x, y = case.x[:300], case.y[:300]
    default, exact = (
        (case.model(cm.attack(case.model, x, y, "linf:0.2", bf16=bf16)).argmax(1) == y).sum()
        for bf16 in (True, False)
    )
    assert default <= exact + 1


def test_save_examples_keeps_class_and_source_names_out_of_file_names(tmp_path):
    model, x, y = build_image_task()
    names = [f"{number} ..\\<b>&\"'=,;" for number in range(int(y.max()) + 1)]
    for row, (image, label) in enumerate(zip(x[:20], y[:20], strict=True)):
        (directory := tmp_path / "data" / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).byte().numpy()).save(directory / f"a..<i>{row}.png")
    cm.save_examples(model, tmp_path / "data", cm.Linf(0.3), tmp_path / "out", attack="fgsm")
    entries = json.loads((tmp_path / "out" / "examples.json").read_text())["examples"]
    assert entries
    assert all(entry["label"] in names and "<i>" in entry["source"] for entry in entries)
    written = {path.name for path in (tmp_path / "out").glob("[!.]*")} - {"examples.json"}
    assert written == {f"{entry['index']:06}.png" for entry in entries}


def test_attack_rejects_detectors_inside_a_wrapper():
    model, x, y = build_image_task()
    pipeline = cm.Pipeline(model, detect="feature-squeeze", false_alarms=0.4).fit((x, y))
    for wrapper in (WrappedNet(pipeline), lambda x: pipeline(x)):
        with pytest.raises(cm.CasemateError, match="hides their rejections"):
            cm.attack(wrapper, x, y, THREAT)


@pytest.mark.parametrize("threat", ["linf:0.05", "linf:0.05,l2:0.3"])
@pytest.mark.parametrize("attack", ["fgsm", "bim"])
def test_attack_gives_the_same_result_in_chunks(attack, threat, monkeypatch):
    model, x, y = build_linear_task(count=21)
    options = {"attack": attack, "target": (y + 1) % 2, "batch_size": 4, "bf16": False}
    expected = cm.attack(model, x, y, threat, **options)
    monkeypatch.setattr("casemate.attacks.verification.CPU_CHUNK_ELEMENTS", 1)
    assert not torch.equal(expected, x)
    torch.testing.assert_close(cm.attack(model, x, y, threat, **options), expected)


def test_verbs_accept_a_run_in_any_form_with_its_preprocessing(tmp_path):
    x, y = generate_blobs(60)
    options = {"method": "standard", "epochs": 2, "mean": 0.5, "std": 0.1, "out": tmp_path / "run"}
    run, data, sampling = (
        cm.harden("mlp", (x, y), "linf:0.1", **options),
        (x[:6], y[:6]),
        {"draws": 20},
    )
    plain = nn.Sequential(*copy.deepcopy(run.model).children())
    expected = cm.attack(plain, *data, "linf:0.1", attack="fgsm", mean=0.5, std=0.1)
    radii = cm.certify(plain, data, mean=0.5, std=0.1, **sampling).radii
    for model in (run, run.model, run.folder, cm.load(run.folder)):
        assert torch.equal(cm.attack(model, *data, "linf:0.1", attack="fgsm"), expected)
        assert torch.equal(cm.certify(model, data, **sampling).radii, radii)
    assert torch.equal(cm.attack(run, *data, attack="fgsm"), expected)
    exported = cm.export(cm.load(run.folder), tmp_path / "export", x[:6], formats=["pt2"])
    scores = torch.export.load(exported.files["pt2"]).module()(x)["scores"]
    torch.testing.assert_close(scores, plain((x - 0.5) / 0.1))


def test_verbs_accept_a_model_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(
        "import torch\ndef build():\n    model = torch.nn.Linear(2, 2, bias=False)\n"
        "    model.weight.data = 3 * torch.eye(2)\n    return model\n"
    )
    name, x, y = f"{tmp_path / 'net.py'}:build", torch.eye(2), torch.arange(2)
    assert cm.attack(name, x, y, "linf:0.6", attack="fgsm").argmax(1).tolist() == [1, 0]
    assert cm.certify(name, (x, y), sigma=0.05, draws=50).certified_accuracy(0.01) == 1
    comparison = cm.compare({"net": name}, (x, y), "linf:0.1", attack="fgsm")
    assert comparison.accuracy["net"] == {"clean": 1, "linf:0.1": 1}
    assert cm.export(name, tmp_path / "out", (x, y), formats=["pt2"]).checks["pt2"].same_labels == 2
