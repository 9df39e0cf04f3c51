"""Runs whose method builds a network around the user's model."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from support.models import WrappedNet, build_image_task
from support.training import THREAT, build_small_net, generate_blobs, has_same_weights
from support.training_jobs import InjectedInterruptError, InterruptAddon
from torch import nn

import casemate as cm
from casemate.cli import main
from casemate.data.examples import InMemory
from casemate.defenses.composite import EnsembleModel, EnsembleSpec
from casemate.methods import Adp, DualHead, Dverge, Gal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Too short to learn.

SHAPE = (1, 6, 6)
METHODS = [Adp(members=2), Gal(members=2), Dverge(members=2, steps=1), DualHead(steps=1)]
parametrize_methods = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)


class PaddedSequenceNet(nn.Module):
    """Takes lengths, and returns a dict in which one value is a probability."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(12, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))

    def forward(self, x, lengths):
        real = torch.arange(12) < lengths[:, None]
        return {"real": real.float(), "chance": self.layers(x * real).sigmoid().squeeze(1)}


def harden_briefly(model, method, data=None, threat=THREAT, **options):
    options = {"epochs": 2, "batch_size": 16, "bf16": False} | options
    return cm.harden(model, data or generate_blobs(40), threat, method=method, **options)


@pytest.mark.parametrize("assembly", [METHODS[0].assembly, METHODS[-1].assembly], ids=str)
@pytest.mark.parametrize(
    ("after", "select"),
    [
        (lambda z: z.softmax(1), None),
        (lambda z: z.log_softmax(1), None),
        (lambda z: 2 ** (z / np.log(2)) / (2 ** (z / np.log(2))).sum(1, keepdim=True), None),
        (lambda z: (-z, z), 1),
        (lambda z: {"logits": -z, "true": z}, "true"),
    ],
)
def test_assembly_builds_the_same_network_for_every_output_format(assembly, after, select):
    def compute_outputs(model, select):
        torch.manual_seed(0)
        spec = type(assembly)(**vars(assembly) | {"select": select})
        return spec.around(model.eval(), SHAPE, trained=False)(generate_blobs(4)[0])

    expected = compute_outputs(build_small_net(), None)
    torch.testing.assert_close(
        compute_outputs(WrappedNet(build_small_net(), after=after), select), expected
    )


def test_assembly_stores_the_output_format_with_the_weights():
    def build_ensemble(gain):
        layer = nn.Linear(36, 1)
        nn.init.constant_(layer.weight, gain), nn.init.constant_(layer.bias, 0.5)
        return EnsembleSpec().around(nn.Sequential(nn.Flatten(), layer), SHAPE, trained=False)

    trained, blank, x = build_ensemble(1), build_ensemble(0), generate_blobs(4)[0]
    blank.load_state_dict(trained.state_dict())
    assert torch.equal(blank(x), trained(x))


@pytest.mark.parametrize("method", METHODS[1:], ids=lambda method: method.name)
def test_harden_supports_lengths_and_a_selected_probability(method, tmp_path):
    (x, y), lengths = generate_blobs(40, (12,), classes=2), 6 + torch.arange(40) % 7
    data = InMemory(x, y, lengths=lengths)
    run = harden_briefly(PaddedSequenceNet(), method, data, select="chance", out=tmp_path)
    loaded = cm.load(tmp_path, model=PaddedSequenceNet())
    assert torch.equal(loaded(x, lengths), run.model(x, lengths))
    assert loaded(x, lengths).shape == (40, 2)
    assert not torch.equal(loaded(x, lengths), loaded(x, lengths - 3))


@parametrize_methods
@pytest.mark.slow
def test_harden_resumes_and_loads_a_composite_model_behind_stages(method, tmp_path, monkeypatch):
    options = {
        "addons": [InterruptAddon, "ema"],
        "epochs": 4,
        "checkpoint_every": 0,
        "accumulate": 2,
    }
    options |= {"mean": 0.5, "std": 0.2, "purify": ["mean"], "detect": ["kde"], "false_alarms": 0.4}
    uninterrupted = harden_briefly(build_small_net(), method, **options)
    monkeypatch.setattr(InterruptAddon, "interrupt_step", 6)
    with pytest.raises(InjectedInterruptError):
        harden_briefly(build_small_net(), method, out=tmp_path, **options)
    InterruptAddon.interrupt_step = 0  # A run that restarted would be interrupted here.
    harden_briefly(build_small_net(), method, out=tmp_path, **options)
    loaded, x = cm.load(tmp_path, model=build_small_net(seed=1)), generate_blobs(6)[0]
    assert has_same_weights(loaded, uninterrupted.model)
    torch.testing.assert_close(loaded.screen(x), uninterrupted.model.screen(x))


@parametrize_methods
@pytest.mark.parametrize("stage", ["feature-denoise", cm.defenses.Smooth(draws=2)], ids=str)
@pytest.mark.slow
def test_harden_trains_a_composite_model_behind_a_stage_that_calls_it(method, stage):
    start = build_small_net()
    model = harden_briefly(start, method, purify=[stage], epochs=1).model
    assert model(generate_blobs(3)[0]).isfinite().all()
    assert not has_same_weights(model.bare.model.branches[0].model[-1], start[-1])


def test_harden_initialises_ensemble_members_from_a_trained_model():
    model, x, y = build_image_task()
    run = harden_briefly(model, Adp(), (x, y), epochs=1)
    for member in run.model.branches:
        assert (member(x).argmax(1) == model(x).argmax(1)).float().mean() > 0.8


@pytest.mark.slow
def test_audit_is_as_strong_as_long_attacks_on_every_member():
    model, x, y = build_image_task()
    ensemble = harden_briefly(model, Adp(), (x, y), epochs=3, learning_rate=0.01).model
    summed = copy.deepcopy(ensemble)
    summed.combine = lambda logits: logits.mean(1)
    robust = cm.audit(ensemble, (x, y), THREAT).robust
    assert robust.any()
    for victim in (ensemble, summed, *ensemble.branches):
        adversarial = cm.attack(victim, x[robust], y[robust], THREAT, attack="pgd", steps=50)
        assert torch.equal(ensemble(adversarial).argmax(1), y[robust])


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory, (x, y) = tmp_path_factory.mktemp("assembled"), generate_blobs(90)
    np.savez(directory / "data.npz", x=x.numpy(), y=y.numpy())
    arguments = [
        "--data",
        str(directory / "data.npz"),
        "--out",
        str(directory / "run"),
        "--epochs",
        "6",
    ]
    options = "--method adp --method.members 2 --audit.effort quick --audit.curve false"
    assert main(["harden", *arguments, *options.split()]) == 0
    return directory / "run"


@pytest.mark.usefixtures("minimal_effort")
def test_commands_accept_an_ensemble_run(run_directory):
    loaded = cm.load(run_directory)
    assert isinstance(loaded, EnsembleModel) and len(loaded.branches) == 2
    assert json.loads((run_directory / "report.json").read_text())["clean_accuracy"] == 1
    assert main(["audit", str(run_directory), "--effort", "quick", "--no-curve"]) == 0
    assert main(["predict", str(run_directory), str(run_directory.parent / "data.npz")]) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"assembly": {"id": "ensemble", "members": 10**6}}, "from 2 to 16"),
        ({"assembly": {"id": "ensemble", "members": 16}}, "too few for 16"),
        ({"assembly": {"id": "ensemble", "select": [0]}}, "select must be"),
        ({"assembly": {"id": "os.getcwd"}}, "one of ensemble"),
        ({"assembly": {"id": "second-head"}}, "do not fit"),
        ({"assembly": "ensemble"}, "damaged"),
        ({"input_shape": [1, 10**6, 10**6]}, "Inputs have shape"),
    ],
)
def test_load_rejects_a_corrupt_assembly_before_building_it(
    run_directory, tmp_path, change, message
):
    record = shutil.copytree(run_directory, tmp_path / "run") / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(cm.CasemateError, match=message):
        cm.load(record.parent)
