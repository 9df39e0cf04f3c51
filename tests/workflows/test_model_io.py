"""A hardened or loaded model gives the same results as its run, whatever it is passed to."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support.audio import write_clip
from support.models import WrappedNet, build_linear_task
from torch import nn

import casemate as cm
from casemate.models.model_io import get_model_io, set_model_io
from casemate.workflows.inputs.resolution import resolve_model, resolve_surrogates
from casemate.workflows.predict import predict

pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")

MEAN, STD = 0.5, 0.1
STANDARDISATION = {"mean": MEAN, "std": STD}
THREAT = cm.Linf(0.01)
TRAINING = {"method": "standard", "epochs": 1, "bf16": False, "device": "cpu"}
AUDIT = {"attack": "fgsm", "gradient": "own", "bf16": False}


def standardise(x):
    return (x - MEAN) / STD


def build_network():
    """A linear model that expects standardised inputs."""
    model, x, y = build_linear_task(count=100)
    with torch.no_grad():
        model[1].bias += MEAN * model[1].weight.sum(1)
        model[1].weight *= STD
    return model, (x, y)


def measure_accuracy(model, *arguments, **options):
    report = cm.audit(model, *arguments, **AUDIT | options)
    return report.clean_accuracy, report.robust_accuracy


@pytest.fixture(scope="module")
def data():
    return build_network()[1]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    options = TRAINING | STANDARDISATION | {"learning_rate": 1e-4}
    return cm.harden(build_network()[0], data, THREAT, out=directory, **options)


@pytest.fixture(scope="module")
def plain_copy(run):
    """The run's weights in a module with no `ModelIO` attached."""
    model = build_network()[0]
    model.load_state_dict(run.model.state_dict())
    return model


@pytest.fixture(scope="module")
def expected(plain_copy, data):
    accuracy = measure_accuracy(plain_copy, data, THREAT, **STANDARDISATION)
    assert accuracy[0] > 0.9 and accuracy != measure_accuracy(plain_copy, data, THREAT)
    return accuracy


def test_hardened_model_takes_standardised_inputs_when_called_directly(run, plain_copy, data):
    assert type(run.model) is nn.Sequential
    assert torch.equal(run.model(data[0]), plain_copy(data[0]))
    assert run.model.state_dict().keys() == plain_copy.state_dict().keys()


MODEL_FORMS = {
    "run": lambda run: run,
    "model": lambda run: run.model,
    "loaded": lambda run: cm.load(run.folder, build_network()[0]),
    "copied": lambda run: copy.deepcopy(run.model).to(torch.float64),
    "pipeline": lambda run: cm.Pipeline(run.model),
    "bare": lambda run: cm.Pipeline(run.model).bare,
    "data-parallel": lambda run: nn.DataParallel(run.model),
    "sequential": lambda run: nn.Sequential(nn.Flatten(), run.model, nn.LogSoftmax(1)),
    "lambda": lambda run: lambda x: run.model(x),
    "standardising-module": lambda run: WrappedNet(run.model, before=standardise),
    "standardising-lambda": lambda run: lambda x: run.model(standardise(x)),
    "wrapped-pipeline": lambda run: nn.Sequential(cm.Pipeline(run.model), nn.Identity()),
}


@pytest.mark.parametrize("form", MODEL_FORMS)
def test_audit_standardises_every_form_of_a_hardened_model_once(form, run, data, expected):
    model = MODEL_FORMS[form](run)
    assert measure_accuracy(model, data, THREAT) == expected
    assert measure_accuracy(model, data, THREAT, mean=torch.tensor([MEAN]), std=STD) == expected
    with pytest.raises(cm.CasemateError, match=r"mean=\[0.4\].*mean=\[0.5\]"):
        cm.audit(model, data, THREAT, mean=0.4, std=STD)


def test_audit_unstandardises_data_with_the_attached_values(run, data, expected):
    assert measure_accuracy(run.model, (standardise(data[0]), data[1]), THREAT) == expected


def test_audit_requires_the_standardisation_of_a_wrapper_that_changes_inputs(run, data, expected):
    model = WrappedNet(run.model, before=lambda x: x + 1e-6)
    with pytest.raises(cm.CasemateError, match="wraps a loaded model"):
        cm.audit(model, data, THREAT)
    assert measure_accuracy(model, data, THREAT, **STANDARDISATION) == expected


def test_audit_does_not_guess_the_standardisation_of_two_networks(run, data):
    other = build_linear_task()[0]
    with pytest.raises(cm.CasemateError, match="wraps a loaded model"):
        cm.audit(lambda x: run.model(x) + other(x), data, THREAT)


def test_audit_requires_a_pipeline_around_a_wrapper_to_standardise_once(run, data, expected):
    passing, standardising = WrappedNet(run.model), WrappedNet(run.model, before=standardise)
    for wrong in (cm.Pipeline(passing), cm.Pipeline(standardising, **STANDARDISATION)):
        with pytest.raises(cm.CasemateError, match="loaded model inside"):
            cm.audit(wrong, data, THREAT)
    assert measure_accuracy(cm.Pipeline(passing, **STANDARDISATION), data, THREAT) == expected


def test_pipeline_uses_the_attached_standardisation_and_rejects_another(run, plain_copy, data):
    scores = plain_copy(standardise(data[0]))
    assert torch.equal(cm.Pipeline(run.model)(data[0]), scores)
    assert torch.equal(cm.Pipeline(run.model, **STANDARDISATION)(data[0]), scores)
    with pytest.raises(cm.CasemateError, match="omit mean and std"):
        cm.Pipeline(run.model, mean=0.0, std=1.0)


def test_audit_defaults_to_the_data_and_threat_of_a_run(run):
    test = run.read_splits().test
    assert measure_accuracy(run) == measure_accuracy(run.model, test, THREAT)
    with pytest.raises(cm.CasemateError, match="threat is missing"):
        cm.audit(run.model, test)


def test_attack_certify_and_adversarial_loss_use_the_attached_standardisation(
    run, plain_copy, data
):
    x, y = data[0][:8], data[1][:8]
    options = {"attack": "pgd", "gradient": "own", "bf16": False}
    adversarial = cm.attack(plain_copy, x, y, THREAT, **options, **STANDARDISATION)
    assert torch.equal(cm.attack(run.model, x, y, THREAT, **options), adversarial)

    def certify(model, **options):
        certificate = cm.certify(model, (x, y), 0.02, draws=100, **options)
        return certificate.certified_accuracy(0.01)

    assert certify(run.model) == certify(plain_copy, **STANDARDISATION) != certify(plain_copy)

    def compute_loss(model, **options):
        return cm.AdversarialLoss("pgd-at", THREAT, seed=0, **options)(model, x, y).item()

    assert compute_loss(run.model) == compute_loss(plain_copy, **STANDARDISATION)


def test_compare_and_export_use_the_attached_standardisation(run, plain_copy, data, tmp_path):
    models = {"loaded": run.model, "reference": WrappedNet(plain_copy, before=standardise)}
    loaded, reference = cm.compare(models, data, [THREAT], attack="fgsm", bf16=False).rows
    assert (loaded.clean, loaded.robust) == (reference.clean, reference.robust)
    exported = cm.export(run.model, tmp_path, data, formats=["pt2"], limit=4)
    output = torch.export.load(exported.files["pt2"]).module()(data[0])
    torch.testing.assert_close(output["scores"], plain_copy(standardise(data[0])))


def test_transfer_surrogate_keeps_its_own_standardisation(run, plain_copy, data):
    target = WrappedNet(plain_copy, before=standardise)
    options = {"attack": "transfer", "knowledge": "transfer", "gradient": "auto"}
    accuracy = measure_accuracy(target, data, THREAT, surrogates=[target], **options)
    assert measure_accuracy(target, data, THREAT, surrogates=[run], **options) == accuracy


def test_harden_keeps_the_standardisation_of_a_hardened_model(run, plain_copy, data):
    reference = cm.harden(plain_copy, data, THREAT, **TRAINING, **STANDARDISATION)
    for again in (cm.harden(run.model, data, THREAT, **TRAINING), cm.harden(run, **TRAINING)):
        assert (again.mean, again.std) == ((MEAN,), (STD,))
        torch.testing.assert_close(again.model.state_dict(), reference.model.state_dict())
    with pytest.raises(cm.CasemateError, match="omit mean and std"):
        cm.harden(run.model, data, THREAT, mean=0.4, std=STD)


def test_load_ignores_the_model_io_of_the_given_architecture(run, data, tmp_path):
    cm.Pipeline(build_network()[0]).save(tmp_path)
    assert get_model_io(cm.load(tmp_path, model=run.model)).standardisation is None


def test_load_attaches_the_standardisation_of_a_format_1_run():
    model = cm.load(Path(__file__).parents[1] / "runs" / "stored_runs" / "format-1" / "finished")
    assert get_model_io(model).standardisation.std == (0.25,)
    assert get_model_io(model.bare.model).external_standardisation.std == (0.25,)


def test_load_keeps_the_column_order_ranges_and_classes_of_a_table(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.uniform(-1, 1, 200), "b": random.uniform(0, 50, 200)})
    frame["label"] = np.where(frame.a > 0, "high", "low")
    frame.to_csv(tmp_path / "train.csv", index=False)
    test = frame[frame.a.abs() < 0.3][["b", "a", "label"]]
    test.to_csv(tmp_path / "test.csv", index=False)
    directory, options = tmp_path / "run", TRAINING | {"epochs": 5}
    run = cm.harden("table-mlp", tmp_path / "train.csv", "columns:5%", out=directory, **options)
    model = cm.load(directory)
    cm.Pipeline(model).save(tmp_path / "pipeline")

    def measure(model, data):
        return measure_accuracy(model, data, "columns:5%", attack="pgd")

    expected = measure(directory, tmp_path / "test.csv")
    # 5% of the training range is 0.1, which is a third of the test range of |a|.
    assert expected[0] > 0.8 and expected[1] < 0.75
    assert measure(model, tmp_path / "test.csv") == expected
    assert measure(WrappedNet(model), (test[["b", "a"]], test.label)) == expected
    assert measure(lambda x: run.model(x), tmp_path / "test.csv") == expected
    assert measure(cm.load(tmp_path / "pipeline", model), tmp_path / "test.csv") == expected
    other = copy.deepcopy(model)
    set_model_io(other, replace(run.model_io, schema=replace(run.schema, high=(2.0, 99.0))))
    assert (
        resolve_model(lambda x: model(x) + other(x), tmp_path / "test.csv").examples.schema
        == run.schema
    )
    low_rows = test[test.label == "low"]
    assert set(
        resolve_model(model, (low_rows[["a", "b"]], low_rows.label)).examples.targets.tolist()
    ) == {1}


def test_load_keeps_the_column_ranges_of_arrays(tmp_path):
    x = torch.linspace(-1, 1, 200).view(100, 2)
    y = (x[:, 0] > 0).long()
    run = cm.harden("mlp", (x, y), "columns:5%", out=tmp_path, **TRAINING)
    resolved = resolve_model(cm.load(tmp_path), (x[45:55], y[45:55]), "columns:5%")
    assert resolved.threat.resolve_for_data(resolved.examples).rules == run.threat.rules


def test_audit_rejects_another_pixel_range_than_in_training(tmp_path):
    images, threat = write_images(tmp_path, 8), cm.Linf(2, bounds=(0, 255))
    run = cm.harden("cnn", images, threat, **TRAINING)
    assert measure_accuracy(run.model, images, threat) == measure_accuracy(run, images)
    with pytest.raises(cm.CasemateError, match=r"give bounds=\(0.0, 255.0\)"):
        cm.audit(run.model, images, "linf:2/255")


def write_images(directory, side, classes=("cat", "dog"), count=10):
    random = np.random.default_rng(0)
    for index, name in enumerate(classes):
        (directory / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 100, (side, side, 3), np.uint8) + 150 * index
            Image.fromarray(pixels).save(directory / name / f"{number}.png")
    return directory


def test_load_keeps_the_image_size_and_class_names(tmp_path):
    images, dogs = write_images(tmp_path / "all", 20), write_images(tmp_path / "dogs", 30, ["dog"])
    run = cm.harden("cnn", images, THREAT, size=8, out=tmp_path / "run", **TRAINING)
    weights = {"weights": tmp_path / "run" / "model.safetensors"}
    for model, options in ((cm.load(run.folder), {}), (str(run.folder), {}), ("cnn", weights)):
        examples = resolve_model(model, dogs, **options).examples
        assert examples.input_shape == (3, 8, 8) and set(examples.targets.tolist()) == {1}
    with pytest.raises(cm.CasemateError, match="trained with the order"):
        resolve_model(run.model, images, classes=["dog", "cat"])
    assert predict(run, dogs / "dog") == predict(run.folder, dogs / "dog")
    target = resolve_model(
        nn.Sequential(nn.Flatten(), nn.Linear(1200, 2)), images, classes=["dog", "cat"]
    )
    with pytest.raises(cm.CasemateError, match="class order"):
        resolve_surrogates([run.folder], target)
    again = cm.harden(run.folder, images, out=tmp_path / "again", **TRAINING)
    assert again.geometry == run.geometry
    assert get_model_io(cm.load(again.folder)).classes == ("cat", "dog")


def test_resolve_model_keeps_the_trained_sample_rate(tmp_path):
    for name, frequency in (("high", 0.9), ("low", 0.1)):
        (tmp_path / name).mkdir()
        for number in range(10):
            waveform = 0.5 * torch.sin(frequency * torch.arange(400) + number)
            write_clip(tmp_path / name / f"{number}.wav", waveform, 16_000)
    network = nn.Sequential(nn.Flatten(), nn.Linear(200, 2))
    run = cm.harden(network, tmp_path, "snr:30", sample_rate=8000, **TRAINING)
    assert resolve_model(run.model, tmp_path).examples.schema.rate == 8000
    assert resolve_model(network, tmp_path, sample_rate=8000).examples.input_shape[-1] == 200
    with pytest.raises(cm.CasemateError, match=r"sample_rate is 16000.*8000 Hz"):
        resolve_model(run.model, tmp_path, sample_rate=16_000)


def test_resolve_model_uses_or_requires_the_trained_size_of_hub_weights(tmp_path):
    pytest.importorskip("timm")
    name, images = "timm:test_resnet", write_images(tmp_path / "images", 32)
    options = TRAINING | {"model_options": {"size": 32, "pretrained": False}}
    run = cm.harden(name, images, THREAT, out=tmp_path / "run", mean=0.5, std=0.5, **options)
    assert run.mean is None  # They repeat the library's own.
    x = torch.rand(2, 3, 32, 32)
    torch.save(run.model.state_dict(), tmp_path / "copy.pt")

    def build(weights, data=images, **options):
        return resolve_model(name, data, weights=tmp_path / weights, **options)

    assert torch.equal(build("run/model.safetensors").model(x), run.model(x))
    assert torch.equal(build("copy.pt", size=32).model(x), run.model(x))
    with pytest.raises(cm.CasemateError, match=r"--model\.size 32"):
        build("copy.pt")
    with pytest.raises(cm.CasemateError, match="size that the model was trained at"):
        build("copy.pt", write_images(tmp_path / "large", 300, count=1))
    resolved = build("copy.pt", size=32, mean=0.25, std=2.0)
    assert resolved.model_io.prepare is None
    torch.testing.assert_close(resolved.model(x), run.model.backbone((x - 0.25) / 2))


def test_resolve_model_maps_wordnet_directories_to_imagenet_indices(tmp_path):
    pytest.importorskip("timm")
    images = write_images(tmp_path, 8, ["n01440764", "n02102040"], count=1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 1000))
    assert resolve_model(model, images).examples.targets.tolist() == [0, 217]


def test_resolve_model_rejects_data_that_lacks_a_class(tmp_path):
    images = write_images(tmp_path, 8, count=1)
    with pytest.raises(cm.CasemateError, match="names 2 classes but the model has 3"):
        resolve_model(nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3)), images)
