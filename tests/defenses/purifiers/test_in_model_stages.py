"""Stages that encode the model's input or act on its internal layers."""

import copy
import math
import threading

import pytest
import torch
from support.training import CPU, build_linear_net, build_small_net, generate_blobs
from torch import nn
from torch.nn import functional

import casemate as cm
from casemate.defenses import FeatureDenoise, NoiseLayer, Pipeline, Sap, Stage, Thermometer
from casemate.defenses.purifiers.in_model.feature_denoising import DenoisingBlock
from casemate.defenses.purifiers.in_model.interception import ACTIVATIONS, intercept_layers
from casemate.models.loading.factory import build_model
from casemate.models.stages import use_stage_gradient
from casemate.models.surrogate.smoothing import ReluSmoothing, SmoothingSites
from casemate.runtime.randomness import fork_global_rng

FORMS = ["gaussian", "dot-product", "mean", "median"]


@pytest.fixture(autouse=True)
def seed_global_rng():
    with fork_global_rng(0, CPU):
        yield


def compute_gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def test_thermometer_sets_the_bits_of_each_channel():
    code = Thermometer(levels=4)(torch.tensor([[0.0, 0.25, 0.74, 1.0]])).view(4, 4)
    assert code.tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]


def test_thermometer_ramps_cover_both_adjacent_bits_or_only_the_upper():
    stage, x = Thermometer(levels=4), torch.tensor([[0.0], [0.3], [0.9], [1.0]])
    slopes = []
    for gradient_index in (0, 1):
        with use_stage_gradient(stage, gradient_index):
            assert torch.equal(stage(x.clone().requires_grad_()), stage.purify(x))
            by_bit = [compute_gradient(lambda x, k=k: stage(x)[:, k], x) for k in range(4)]
        slopes.append(torch.cat(by_bit, 1).tolist())
    assert slopes[0] == [[0, 2, 0, 0], [0, 2, 2, 0], [0, 0, 0, 2], [0, 0, 0, 2]]
    assert slopes[1] == [[0, 4, 0, 0], [0, 0, 4, 0], [0, 0, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cnn", {}),
        ("mlp", {}),
        ("preact-resnet", {"depth": 10, "width": 4}),
        ("wide-resnet", {"depth": 10, "width": 1}),
    ],
)
def test_thermometer_output_fits_every_built_in_model(name, options):
    shape = Thermometer().shape_after((3, 8, 8))
    model, _ = build_model(name, input_shape=shape, classes=5, options=options)
    assert shape == (48, 8, 8)
    assert Pipeline(model, "thermometer")(torch.rand(2, 3, 8, 8)).shape == (2, 5)


def apply_relu_in_place(x):
    x.relu_()
    return x


def apply_relu_in_place_by_keyword(x):
    functional.relu(x, inplace=True)
    return x


RELUS = [
    nn.ReLU(),
    nn.ReLU(inplace=True),
    nn.ReLU6(inplace=True),
    functional.relu,
    lambda x: torch.relu(input=x),
    apply_relu_in_place,
    apply_relu_in_place_by_keyword,
]


@pytest.mark.parametrize("relu", RELUS)
def test_intercept_layers_handles_every_relu_form_with_the_correct_gradient(relu):
    x = torch.tensor([[-1.0, 2.0]])

    def square_activations(x):
        return intercept_layers(Sap(), ACTIVATIONS, lambda c: c.output**2, lambda x: relu(x + 0), x)

    assert (
        square_activations(x).tolist()
        == compute_gradient(square_activations, x).tolist()
        == [[0, 4]]
    )


@pytest.mark.parametrize("in_place", [False, True])
def test_intercept_layers_composes_with_relu_smoothing(in_place):
    x = torch.tensor([[-1.0, 2.0]])

    def triple_activations(x):
        with ReluSmoothing(SmoothingSites({x.shape[1:]: [torch.tensor(1.0)]}, smoothing=1)):
            relu = nn.ReLU(in_place)
            return intercept_layers(
                Sap(), ACTIVATIONS, lambda c: 3 * c.output, lambda x: relu(x + 0), x
            )

    assert triple_activations(x).tolist() == [[0, 6]]
    torch.testing.assert_close(compute_gradient(triple_activations, x), 3 * x.sigmoid())


class ReluStage(Stage):
    def purify(self, x):
        return x.relu()


class TwoPassStage(Stage):
    def around(self, x, rest):
        return (rest(x) + rest(x)) / 2


def test_intercept_layers_skips_later_stages_and_restarts_its_count_each_pass():
    calls, rest = [], Pipeline(build_small_net().eval(), [ReluStage(), TwoPassStage()])
    intercept_layers(Sap(), ACTIVATIONS, calls.append, rest, generate_blobs(3)[0])
    assert [(call.index, call.output.shape[1]) for call in calls] == [(0, 4), (0, 4)]


def test_intercept_layers_ignores_stages_in_other_threads():
    entered, released = threading.Event(), threading.Event()

    class BlockingStage(Stage):
        def purify(self, x):
            entered.set()
            released.wait(10)
            return x

    def model(x):
        other = threading.Thread(target=BlockingStage(), args=(x,))
        other.start()
        entered.wait(10)
        scores = x.relu()
        released.set()
        other.join()
        return scores

    assert (
        intercept_layers(Sap(), ACTIVATIONS, lambda c: -c.output, model, torch.ones(1, 2)).sum()
        == -2
    )


@pytest.mark.parametrize("stage", [Sap(), NoiseLayer(inner_sigma=0.1)])
def test_intercept_layers_raises_without_matching_layers_and_removes_its_hooks(stage):
    with pytest.raises(cm.CasemateError, match="found no"):
        Pipeline(build_linear_net(), stage)(generate_blobs(3)[0])
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("sampling", ["multinomial", "independent"])
def test_sap_keeps_units_by_magnitude_and_preserves_their_means(sampling):
    units = torch.tensor([0.0, 1, -2, 5])
    keep_rates = 1 - (1 - units.abs() / 8) ** 2
    rows = torch.cat([units.expand(20_000, -1), 100 * torch.ones(1, 4)])
    pruned = Sap(ratio=0.5, sampling=sampling)(rows)[:-1]
    torch.testing.assert_close((pruned != 0).float().mean(0), keep_rates, atol=0.015, rtol=0)
    torch.testing.assert_close(pruned.abs().amax(0)[1:], (units.abs() / keep_rates)[1:])
    counts = set((pruned != 0).sum(1).tolist())
    assert counts == ({1, 2} if sampling == "multinomial" else {0, 1, 2, 3})


def test_sap_offers_the_identity_and_its_own_finite_gradient():
    stage, x = Sap(), torch.tensor([[0.0, 0, 0], [0, 3, 0], [1, 2, 3]], dtype=torch.float64)

    def prune_with_seed(x):
        with fork_global_rng(1, CPU):
            return stage(x)

    torch.testing.assert_close(prune_with_seed(x)[:2], x[:2])
    with use_stage_gradient(stage, 0):
        assert torch.equal(compute_gradient(prune_with_seed, x), torch.ones_like(x))
    with use_stage_gradient(stage, 1):
        assert compute_gradient(prune_with_seed, x).isfinite().all()
        assert torch.autograd.gradcheck(prune_with_seed, x[2:].clone().requires_grad_())


@pytest.mark.parametrize(("noise", "mean_size"), [("gaussian", 0.798), ("laplace", 0.707)])
def test_noise_layer_has_the_requested_distribution_at_inputs_and_convolutions(noise, mean_size):
    def model(x):
        for _ in range(2):
            x = functional.conv1d(x, torch.full((1, 1, 1), 2.0))
        return x.flatten(1)

    x = torch.zeros(200, 1, 200)
    at_input = Pipeline(model, NoiseLayer(sigma=0.25, noise=noise))(x)
    assert float(at_input.std(0).mean()) == pytest.approx(1, abs=0.02)
    assert float(at_input.abs().mean()) == pytest.approx(mean_size, abs=0.015)
    inside = Pipeline(model, NoiseLayer(sigma=0, inner_sigma=0.1, noise=noise))(x)
    assert float(inside.std()) == pytest.approx(0.1 * math.sqrt(4 + 1), rel=0.02)


@pytest.mark.parametrize(
    "convert_output",
    [lambda z: z, lambda z: z.softmax(1), lambda z: z[:, 1:], lambda z: z[:, 1].sigmoid()],
)
def test_noise_layer_averages_probabilities_for_every_output_kind(convert_output):
    def classify_by_sign(x):
        return convert_output(functional.pad(1000 * x, (1, 0)))

    pipeline = Pipeline(classify_by_sign, NoiseLayer(sigma=1, passes=10_000)).eval()
    x = torch.tensor([[-1.0], [0.5]])
    torch.testing.assert_close(pipeline(x).exp()[:, 1:], torch.special.ndtr(x), atol=0.02, rtol=0)


def test_noise_layer_runs_one_pass_in_training():
    model, rows = build_small_net().train(), []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    Pipeline(model, NoiseLayer(passes=8))(generate_blobs(3)[0])
    assert rows == [3]


@pytest.mark.parametrize("form", FORMS)
def test_denoising_block_matches_its_formula_at_one_position(form):
    block, u = DenoisingBlock(6, form), torch.randn(2, 6, 4, 5)
    all_positions, window = u[1].flatten(1), u[1, :, 1:4, 2:5].flatten(1)
    if form == "gaussian":
        similarity = block.queries(u)[1, :, 2, 3] @ block.keys(u)[1].flatten(1)
        expected = all_positions @ (similarity / math.sqrt(3)).softmax(0)
    elif form == "dot-product":
        expected = all_positions @ (u[1, :, 2, 3] @ all_positions) / 20
    else:
        expected = window.mean(1) if form == "mean" else window.sort().values[:, 4]
    torch.testing.assert_close(block.smooth_features(u)[1, :, 2, 3], expected)


def build_resnet():
    return build_model(
        "preact-resnet", input_shape=(1, 6, 6), classes=3, options={"depth": 10, "width": 4}
    )[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_feature_denoise_fit_adds_identity_blocks_at_each_resolution(dtype):
    model, (x, y), stage = build_resnet().to(dtype), generate_blobs(12), FeatureDenoise(blocks=2)
    pipeline = Pipeline(model, stage).fit((x, y))
    assert (stage.positions, stage.channels) == ((4, 6), (8, 16))
    assert torch.equal(pipeline(x.to(dtype)), model(x.to(dtype)))
    assert {p.dtype for p in pipeline.parameters()} == {dtype}
    assert not any(module.training for module in pipeline.modules())


@pytest.mark.parametrize("form", FORMS)
def test_feature_denoise_trains_and_survives_refitting_copying_and_rebuilding(form):
    x, y = generate_blobs(12)
    pipeline = Pipeline(build_resnet(), FeatureDenoise(form=form)).fit((x, y)).train()
    start = copy.deepcopy(pipeline.stages)
    optimiser = torch.optim.Adam(pipeline.stages.parameters(), lr=0.1)
    for _ in range(2):
        functional.cross_entropy(pipeline(x), y).backward()
        optimiser.step()
    assert not any(map(torch.equal, start.parameters(), pipeline.stages.parameters()))
    trained = pipeline.eval()(x)
    assert not torch.allclose(trained, pipeline.bare(x))
    rebuilt = Pipeline.from_config(build_resnet(), pipeline.config)
    rebuilt.load_state_dict(pipeline.state_dict())
    for same in (rebuilt, copy.deepcopy(pipeline), pipeline.fit((x, y))):
        assert torch.equal(same(x), trained)
    torch.testing.assert_close(pipeline(x[:1]), trained[:1])


def test_feature_denoise_rejects_incompatible_models():
    x, y = generate_blobs(12)
    with pytest.raises(cm.CasemateError, match="no feature maps"):
        Pipeline(nn.Sequential(build_linear_net(), nn.ReLU()), "feature-denoise").fit((x, y))
    with pytest.raises(cm.CasemateError, match="positions must be among"):
        Pipeline(build_resnet(), FeatureDenoise(positions=(99,))).fit((x, y))
    stage = FeatureDenoise()
    Pipeline(build_resnet(), stage).fit((x, y))
    with pytest.raises(cm.CasemateError, match="was fitted to"):
        stage.around(x, build_small_net())


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (Thermometer, {"levels": 1}),
        (Sap, {"ratio": 0}),
        (Sap, {"sampling": "top"}),
        (NoiseLayer, {"sigma": 0}),
        (NoiseLayer, {"noise": "uniform"}),
        (FeatureDenoise, {"form": "bilateral"}),
        (FeatureDenoise, {"positions": (1, 1)}),
        (FeatureDenoise, {"channels": (4,)}),
    ],
)
def test_in_model_stage_error_names_the_invalid_option(stage, options):
    with pytest.raises(cm.CasemateError, match=next(iter(options))):
        stage(**options)
