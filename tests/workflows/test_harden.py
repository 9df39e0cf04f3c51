import copy

import pytest
import torch
from support.training import (
    CPU,
    build_linear_net,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch import nn

import casemate as cm
from casemate.data.examples import InMemory, Splits
from casemate.data.reading import DEFAULT_DATA, read_splits
from casemate.runtime.randomness import fork_global_rng

DATA = generate_blobs(150)


def harden(model=None, data=DATA, threat="linf:0.03", **options):
    model = build_small_net() if model is None else model
    return cm.harden(model, data, threat, **({"epochs": 2} | options))


def compute_accuracy(model, x=DATA[0], y=DATA[1]):
    return float((model(x).argmax(1) == y).float().mean())


def test_harden_defaults_make_the_built_in_model_robust():
    metrics = cm.harden("cnn", DEFAULT_DATA, "linf:0.1", epochs=1).history.epochs[0].metrics
    assert metrics["clean"] > 0.72 and metrics["robust"] > 0.55


@pytest.mark.slow
def test_harden_defaults_learn_mnist_at_a_large_epsilon(external_data_directory):
    run = cm.harden("cnn", external_data_directory / "mnist_train.npz", "linf:0.3", epochs=2)
    metrics = run.history.epochs[-1].metrics
    assert metrics["clean"] > 0.9 and metrics["robust"] > 0.55


@pytest.mark.slow
def test_harden_recovers_from_catastrophic_overfitting():
    splits = read_splits(DEFAULT_DATA)
    subset = Splits(splits.train.subset(torch.arange(3000)), splits.validation, splits.test)
    options = {"method": "fgsm-at", "epochs": 3, "batch_size": 32, "ramp": 0}
    history = cm.harden("cnn", subset, "linf:0.3", **options).history
    (event,) = history.events
    collapsed, selected = (history.epochs[n - 1].metrics for n in (event.epoch, history.best_epoch))
    assert event.id == "catastrophic-overfitting"
    assert collapsed["one_step"] > 2 * collapsed["robust"]
    assert selected["robust"] > max(collapsed["robust"] + 0.15, 0.75 * selected["one_step"])


def test_harden_preserves_the_callers_model_method_and_random_state():
    class SelfModifyingMethod(cm.methods.Method):
        def prepare(self, session):
            self.session = session

    model, method = build_small_net().train(), SelfModifyingMethod()
    before, stream = copy.deepcopy(model), torch.get_rng_state()
    run = harden(model, method=method)
    assert has_same_weights(model, before) and model.training and not vars(method)
    assert torch.equal(torch.get_rng_state(), stream)
    assert type(run.model) is nn.Sequential and not any(m.training for m in run.model.modules())
    for weight in run.model.parameters():
        assert weight.dtype == torch.float32 and weight.is_contiguous()
        assert weight.grad is None and weight.requires_grad


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_harden_depends_only_on_the_seed(mode):
    with mode(), fork_global_rng(1, CPU):
        inside = harden(build_small_net(), generate_blobs(150), epochs=1).model
    assert has_same_weights(inside, harden(epochs=1).model)
    assert not has_same_weights(inside, harden(epochs=1, seed=1).model)


def test_harden_never_reads_the_test_split():
    class UnreadableExamples(InMemory):
        def read_raw(self, indices):
            raise AssertionError("the test split was read")

    run = harden(
        data=Splits(InMemory(*DATA), InMemory(*generate_blobs(30)), UnreadableExamples(*DATA))
    )
    assert run.history.examples == 150


class InPlaceViewNet(nn.Module):
    """Modifies its input, and in training mode calls `view`, which fails in channels-last."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 3), nn.LazyLinear(3)

    def forward(self, x):
        x = self.conv(x.sub_(0.5))
        self.activations = x
        return {"logits": self.head(x.view(len(x), -1) if self.training else x.flatten(1))}


@pytest.mark.parametrize("has_run", [False, True])
def test_harden_trains_a_model_that_fails_on_the_fast_path(has_run):
    with fork_global_rng(0, CPU):
        model = InPlaceViewNet()
        if has_run:
            model(DATA[0].clone())
    run = harden(model, addons=["ema"], epochs=4)
    assert not run.fast_path.channels_last
    assert compute_accuracy(lambda x: run.model(x.clone())["logits"]) > 0.9


def test_harden_avoids_bf16_for_a_strided_convolution_of_width_one():
    runs = [harden("cnn", generate_blobs(150, shape=(1, 18, 2)), epochs=4) for _ in range(2)]
    assert not runs[0].fast_path.bf16 and not runs[0].history.events
    assert has_same_weights(runs[0].model, runs[1].model)


@pytest.mark.parametrize(("width", "is_channels_last"), [(4, False), (8, True)])
def test_harden_avoids_channels_last_for_a_thin_strided_shortcut(width, is_channels_last):
    options = {"model_options": {"width": width, "depth": 10}, "device": "cpu", "epochs": 1}
    run = harden("preact-resnet", generate_blobs(60, shape=(3, 32, 32)), **options)
    assert run.fast_path.channels_last == is_channels_last


@pytest.mark.parametrize(
    ("dtype", "expected_dtype"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)]
)
def test_harden_promotes_weights_to_at_least_float32(dtype, expected_dtype):
    run = harden(build_small_net().to(dtype), epochs=4)
    assert compute_accuracy(run.model, DATA[0].to(expected_dtype)) > 0.9


def test_harden_keeps_a_model_on_standardised_inputs():
    standardised = (DATA[0] - 0.5) / 0.1
    for x in (DATA[0], standardised):
        run = harden(build_linear_net(), (x, DATA[1]), mean=0.5, std=0.1, epochs=6)
        assert compute_accuracy(run.model, standardised) > 0.9


def test_harden_preserves_frozen_weights_and_statistics():
    model = build_small_net()
    model[:2].requires_grad_(False)
    run = harden(model, addons=["awp", "ema"])
    assert has_same_weights(run.model[:2], model[:2]) and not has_same_weights(run.model, model)


def test_harden_fine_tunes_a_pretrained_model_at_a_low_rate():
    first = harden(epochs=4)
    second = harden(first.model)
    assert (first.recipe["optimiser"], second.recipe["optimiser"]) == ("muon", "adamw")
    assert (
        second.recipe["learning_rate"]
        <= 0.015 * first.model[0].weight.square().mean().sqrt()
        < 0.01
    )
    assert harden(first.model, fine_tune=False).recipe["optimiser"] == "muon"


def test_harden_uses_a_custom_optimiser_scheduler_and_augmentation():
    built, augmented = [], []

    def build_optimiser(parameters):
        built.append(torch.optim.RMSprop(parameters, lr=0.01))
        return built[0]

    def augment(x):
        augmented.append(len(x))
        return x + 0.001 * torch.rand_like(x)

    def build_scheduler(optimiser):
        return torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5)

    run = harden(optimiser=build_optimiser, scheduler=build_scheduler, augment=augment)
    assert built[0].state and built[0].param_groups[0]["lr"] == 0.0025
    assert sum(augmented) == 2 * run.history.examples


def test_harden_follows_class_weights_on_uninformative_inputs():
    x = 0.5 + 0.001 * generate_blobs(300)[0]
    for favoured in (0, 2):
        weights = [20 if label == favoured else 1 for label in range(3)]
        with pytest.warns(RuntimeWarning, match="has not learned"):
            run = harden(build_linear_net(), (x, torch.arange(300) % 3), class_weights=weights)
        assert (run.model(x).argmax(1) == favoured).all()
        assert [event.id for event in run.history.events] == ["no-learning"]


def test_harden_warns_of_divergence_and_returns_finite_weights():
    with pytest.warns(RuntimeWarning, match="diverged") as caught:
        run = harden(optimiser="sgd", learning_rate=1e20)
    assert caught.pop(RuntimeWarning).filename == __file__
    assert all(weight.isfinite().all() for weight in run.model.state_dict().values())


class FixedBatch(nn.Linear):
    def forward(self, x):
        return super().forward(x.reshape(8, -1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 5}, "either epochs or budget"),
        ({"epochs": 0}, "epochs must be .* got 0"),
        ({"epochs": None, "budget": float("nan")}, "budget must be .* got nan"),
        ({"batch_size": 0}, "batch_size must be .* got 0"),
        ({"learning_rate": -1}, "learning_rate must be .* got -1"),
        ({"method": "tradez"}, "did you mean 'trades'"),
        ({"method": cm.methods.Ema()}, "not a kind of Method"),
        ({"optimiser": "adam"}, "one of muon, adamw, sgd"),
        ({"optimiser": torch.optim.SGD(build_small_net().parameters())}, "A copy of the model"),
        ({"optimiser": lambda _: torch.optim.SGD(build_small_net().parameters())}, "passed to it"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR}, "scheduler cannot be built"),
        ({"class_weights": [1, 2]}, "3 numbers"),
        ({"model": build_small_net(classes=2)}, "labels run from 0 to 1"),
        ({"model": build_small_net().requires_grad_(False)}, "no weights to train"),
        ({"model": nn.Linear}, "must be an nn.Module"),
        ({"model": FixedBatch(36, 3)}, "batches of any size"),
        ({"data": (DATA[0], DATA[1] * 0)}, "at least two classes"),
        ({"data": (DATA[0] * 255, DATA[1])}, "divide them by 255"),
    ],
)
def test_harden_rejects_invalid_arguments_and_writes_nothing(tmp_path, options, message):
    with pytest.raises(cm.CasemateError, match=message):
        harden(out=tmp_path, **options)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_harden_supports_probabilities_in_evaluation_mode_only():
    class SoftmaxInEvaluation(torch.nn.Sequential):
        def forward(self, x):
            logits = super().forward(x)
            return logits if self.training else logits.softmax(1)

    plain, switching = harden(build_small_net()), harden(SoftmaxInEvaluation(*build_small_net()))
    assert has_same_weights(switching.model, plain.model)
