"""`AdversarialLoss` in a custom training loop."""

import copy
import dataclasses
import inspect
import multiprocessing
import pickle
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from support.ddp_jobs import compute_rank_gradients, flatten_gradients
from support.models import WrappedNet
from support.training import (
    THREAT,
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch import nn

import casemate as cm
from casemate.engine.method import TRAINER_ONLY_HOOKS, Method
from casemate.methods import PgdAt, Trades
from casemate.registry import list_entries

X, Y = generate_blobs(24)
SHORT_TRADES = Trades(steps=2)
METHODS = [entry for entry in list_entries("method") if "image" in entry.modalities]
PLAIN_LOSSES = {"standard", "fgsm-at", "pgd-at", "fast", "n-fgsm", "trades", "mart", "gradalign"}


def get_modes(model):
    return [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("entry", METHODS, ids=lambda entry: entry.id)
def test_adversarial_loss_matches_the_engine_or_rejects_the_method(entry):
    method, model = entry.factory(), build_small_net()
    if (getattr(method, "steps", 0) or 0) > 2:
        method = dataclasses.replace(method, steps=2)
    stream, before, results = torch.get_rng_state(), get_modes(model), []
    try:
        with warnings.catch_warnings(action="ignore"):
            criterion = cm.AdversarialLoss(method, THREAT, seed=0)
        for _ in range(3):
            model.zero_grad()
            loss = criterion(model, X, Y)
            assert all(weight.grad is None for weight in model.parameters())
            loss.backward()
            results.append([weight.grad for weight in model.parameters()])
    except cm.CasemateError as error:
        assert "needs the training engine" in str(error) or "cannot train against" in str(error)
        assert entry.id not in PLAIN_LOSSES and not results
        assert has_same_weights(
            nn.ParameterList(model.parameters()), nn.ParameterList(build_small_net().parameters())
        )
        return
    assert get_modes(model) == before and torch.equal(torch.get_rng_state(), stream)

    trained = build_small_net()
    session, batch = build_session(trained, X, Y, method, optimiser="sgd", learning_rate=0)
    # The method's gradients must not depend on `session.progress`.
    for step, progress in enumerate((0.0, 0.5, 0.99)):
        session.step, session.progress = step, progress
        session.reseed("step", step, 0)
        session.method.step(session, session.method.feed(session, batch))
        torch.testing.assert_close(results[step], [weight.grad for weight in trained.parameters()])
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


def test_trainer_only_hooks_lists_every_hook_that_adversarial_loss_does_not_call():
    hooks = {name for name, _ in inspect.getmembers(Method, inspect.isfunction) if name[0] != "_"}
    # A loss never validates, so it can ignore `validate`.
    supported = {"prepare", "feed", "goal", "perturb", "loss", "validate"}
    assert hooks - supported == set(TRAINER_ONLY_HOOKS)


def build_method_with_hook(name, hook):
    return type("CustomMethod", (PgdAt,), {name: hook})(steps=1)


def perturb_by_progress(self, session, batch):
    return batch if session.progress < 0.5 else PgdAt.perturb(self, session, batch)


def zero_weights(self, session):
    nn.init.zeros_(session.model.module[0].weight)


@pytest.mark.parametrize(
    ("name", "hook", "cause"),
    [
        ("step", lambda *_: None, "own `step`"),
        ("after_update", lambda *_: None, "own `after_update`"),
        ("rows", lambda *_: None, "own `rows`"),
        ("purifiers", ("jpeg",), "stages around"),
        ("pool_use", "needed", "unlabelled"),
        ("prepare", lambda _, s: s.state.update(count=torch.zeros(1)), r"state .*\(count\)"),
        ("prepare", lambda _, s: s.networks.add("twin", nn.ReLU(), trained_by=None), "twin"),
        ("prepare", zero_weights, "changes the model"),
        ("perturb", perturb_by_progress, "session.progress"),
        ("goal", lambda _, session, batch: session.epoch, "session.epoch"),
        ("perturb", lambda _, session, batch: session.augmented(batch), "augmented views"),
    ],
)
def test_adversarial_loss_names_the_unsupported_feature_and_preserves_the_model(name, hook, cause):
    model = build_small_net()
    with pytest.raises(cm.CasemateError, match=f"CustomMethod needs the training engine.*{cause}"):
        cm.AdversarialLoss(build_method_with_hook(name, hook), THREAT)(model, X, Y)
    assert has_same_weights(model, build_small_net()) and get_modes(model) == get_modes(
        build_small_net()
    )


def test_adversarial_loss_warns_of_features_that_only_harden_provides():
    with pytest.warns(UserWarning, match="catastrophically"):
        cm.AdversarialLoss("fast", THREAT)
    with pytest.warns(UserWarning, match="detect="):
        cm.AdversarialLoss("rce", THREAT)


def test_adversarial_loss_is_the_worst_case_of_a_linear_model():
    model, (x, y) = build_linear_net(classes=2), generate_blobs(20, classes=2)
    weight = model[1].weight.detach()
    worst = x + 0.5 * THREAT.eps * (weight[1 - y] - weight[y]).sign().view(x.shape)
    weights = torch.tensor([1.0, 3.0])
    criterion = cm.AdversarialLoss("pgd-at", THREAT, class_weights=weights)
    expected = (nn.functional.cross_entropy(model(worst), y, reduction="none") * weights[y]).mean()
    torch.testing.assert_close(criterion(model, x, y, strength=0.5), expected)
    assert criterion.terms.keys() == {"adversarial"} and criterion.step == 1


def test_adversarial_loss_has_the_side_effects_of_one_plain_pass():
    model, plain = build_small_net(), build_small_net()
    for net in (model, plain):
        net[5].eval()
        net[0].bias.requires_grad_(False)
        net[-1].bias.grad = torch.ones(3)
    cm.AdversarialLoss(PgdAt(steps=2), cm.Linf(0))(model, X, Y).backward()
    nn.functional.cross_entropy(plain(X), Y).backward()
    assert get_modes(model) == get_modes(plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([w.grad for w in net.parameters()] for net in (model, plain)))


def test_adversarial_loss_randomness_depends_on_seed_and_step_only():
    def compute_losses(seed, validating=False):
        torch.manual_seed(seed)
        model, criterion, results = build_small_net(), cm.AdversarialLoss(SHORT_TRADES, THREAT), []
        for _ in range(2):
            results.append(float(criterion(model, X, Y).detach()))
            if validating:
                with torch.no_grad():
                    criterion(model.eval(), X, Y)
                model.train()
        return results

    assert compute_losses(1) == compute_losses(1, validating=True) != compute_losses(2)
    assert len(set(compute_losses(1))) == 2


@pytest.mark.parametrize("method", [SHORT_TRADES, PgdAt(steps=2, batch_statistics=True)])
def test_adversarial_loss_attacks_in_inference_mode_without_side_effects(method):
    model, criterion = build_small_net().eval(), cm.AdversarialLoss(method, THREAT)
    with torch.inference_mode():
        loss = criterion(model, X[:1].clone(), Y[:1].clone())
        assert loss > nn.functional.cross_entropy(model(X[:1]), Y[:1])
    assert not loss.requires_grad and has_same_weights(model, build_small_net())
    criterion(model.train(), X, Y).backward()
    assert flatten_gradients(model).any()


@pytest.mark.parametrize(
    ("dtype", "attacked_in"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)]
)
def test_adversarial_loss_autocasts_the_model_but_not_the_perturbation(dtype, attacked_in):
    model, dtypes = build_linear_net(), []
    criterion = cm.AdversarialLoss(PgdAt(steps=2), THREAT)
    criterion(model, X, Y).backward()
    exact = flatten_gradients(model)
    model.zero_grad()
    model.register_forward_hook(lambda _, x, out: dtypes.append((x[0].dtype, out.dtype)))
    criterion.step = 0
    with torch.autocast("cpu", dtype):
        loss = criterion(model, X, Y)
    loss.backward()
    assert dtypes == [(torch.float32, attacked_in)] * 2 + [(torch.float32, dtype)]
    assert torch.cosine_similarity(flatten_gradients(model), exact, 0) > 0.98


def test_adversarial_loss_attacks_standardised_inputs_in_threat_units():
    def compute_loss(model, x, **options):
        return cm.AdversarialLoss(SHORT_TRADES, THREAT, **options)(model, x, Y)

    expected = compute_loss(WrappedNet(build_linear_net(), before=lambda x: (x - 0.5) / 0.2), X)
    for x in (X, (X - 0.5) / 0.2):
        torch.testing.assert_close(compute_loss(build_linear_net(), x, mean=0.5, std=0.2), expected)
    with pytest.raises(cm.CasemateError, match="declare the mean and std"):
        compute_loss(build_linear_net(), (X - 0.5) / 0.2)


def test_adversarial_loss_requires_data_for_a_data_dependent_threat():
    x, y = (torch.rand(60, 36) < 0.3).float(), torch.arange(60) % 2
    model = build_linear_net(classes=2)
    with pytest.raises(cm.CasemateError, match="as `data`"):
        cm.AdversarialLoss(PgdAt(steps=2), "add-only:2")(model, x, y)
    loss = cm.AdversarialLoss(PgdAt(steps=2), "add-only:2", data=(x, y))(model, x, y)
    assert loss > nn.functional.cross_entropy(model(x), y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": torch.eye(3)[Y]}, "class numbers"),
        ({"y": Y + 1}, "subtract 1"),
        ({"x": (255 * X).byte()}, "give floats"),
        ({"x": X * torch.ones(1, requires_grad=True)}, "would get no gradient"),
        ({"model": lambda x: x}, "nn.Module"),
        ({"strength": 2}, "strength"),
    ],
)
def test_adversarial_loss_rejects_invalid_arguments(change, message):
    with pytest.raises(cm.CasemateError, match=message):
        cm.AdversarialLoss(SHORT_TRADES, THREAT)(
            **{"model": build_small_net(), "x": X, "y": Y} | change
        )


def test_adversarial_loss_follows_a_copy_of_its_parent_module():
    model = build_small_net()
    model.criterion = cm.AdversarialLoss(SHORT_TRADES, THREAT)
    model.criterion(model, X, Y)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.criterion(other, X, Y).backward()
        assert flatten_gradients(other).any() and model[0].weight.grad is None


@pytest.mark.skipif(
    "forkserver" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)
def test_adversarial_loss_averages_gradients_under_ddp(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["casemate.workflows.harden.api", "torch._dynamo"])
    job = compute_rank_gradients
    processes = [context.Process(target=job, args=(tmp_path, rank)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert not torch.allclose(first["alone"], second["alone"])
    for gradients in (first, second):
        torch.testing.assert_close(gradients["shared"], (first["alone"] + second["alone"]) / 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_adversarial_loss_trains_and_validates_under_lightning(precision):
    lightning = pytest.importorskip("lightning")

    class RobustLightningModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.criterion = build_small_net(), cm.AdversarialLoss(PgdAt(steps=2), THREAT)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self.criterion(self, *batch)

        def validation_step(self, batch):
            self.log("attacked", self.criterion(self, *batch))
            self.log("clean", nn.functional.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*generate_blobs(160)), 16)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", precision=precision, **quiet)
    module = RobustLightningModule()
    (before,) = trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader, loader)
    (after,) = trainer.validate(module, loader, verbose=False)
    assert after["clean"] < after["attacked"] < before["attacked"] / 3
    assert module.criterion.step == module.net[1].num_batches_tracked == 30


def test_adversarial_loss_example_hardens_a_model():
    script = Path(__file__).parents[2] / "examples" / "own_loop.py"
    assert runpy.run_path(str(script), run_name="__main__")["report"].robust_accuracy > 0.35
