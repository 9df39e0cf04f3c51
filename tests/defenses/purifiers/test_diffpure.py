"""The diffusion chain against closed forms and diffusers, and its exact gradient."""

import shutil

import pytest
import torch
from support.models import build_image_task
from support.purifiers import (
    assert_handles_unusual_images,
    assert_resumes_exactly,
    call_with_seed,
    get_shape_options,
    train_purifier,
)

import casemate as cm
from casemate.defenses import DiffPure

DATA_STD = 0.2


def compute_gradient(stage, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(call_with_seed(stage, leaf).square().sum(), leaf)[0]


def test_diffpure_resumes_exactly_and_handles_unusual_images():
    assert_resumes_exactly("diffpure")
    assert_handles_unusual_images("diffpure")


def test_diffpure_gives_the_posterior_mean_of_gaussian_data_at_any_step_count():
    x, variances = torch.full((1, 1, 200, 200), 0.7), []
    for steps in (1, 10, 100):
        stage = DiffPure(steps=steps, width=1, **get_shape_options(x.shape[1:]))
        sigma, calls = stage.diffusion.get_sigma, []

        def predict_ideal_noise(noisy, levels, sigma=sigma, calls=calls):
            calls.append(int(levels))
            return noisy * sigma(levels) / (DATA_STD**2 + sigma(levels) ** 2)

        stage.diffusion.forward = predict_ideal_noise
        result, noise = 2 * stage(x) - 1, stage.diffusion.sigmas[100]
        shrinkage = DATA_STD**2 / (DATA_STD**2 + noise**2)
        assert (len(calls), calls[0]) == (steps, 100)
        assert noise / 2 == pytest.approx(0.17, abs=0.002)
        assert float(result.mean()) == pytest.approx(0.4 * shrinkage, abs=0.003)
        variances.append(float(result.var()) / (shrinkage**2 * noise**2 + shrinkage * noise**2))
    assert variances[0] < 0.7 < variances[1] < 0.95 < variances[2] < 1.02


def test_diffpure_checkpointed_gradient_is_exact():
    stage = DiffPure(steps=5, width=8, **get_shape_options()).double()
    x = 0.3 + 0.4 * torch.rand(2, 1, 14, 14, dtype=torch.float64)
    gradient, stage.checkpoint = compute_gradient(stage, x), False
    assert torch.equal(gradient, compute_gradient(stage, x))
    delta = 1e-7 * torch.randn_like(x)
    ahead, behind = (call_with_seed(stage, x + sign * delta).square().sum() for sign in (1, -1))
    assert float((ahead - behind) / 2) == pytest.approx(float((gradient * delta).sum()), rel=1e-4)


def test_diffpure_checkpointing_saves_one_image_per_step():
    x = torch.rand(3, 1, 14, 14, requires_grad=True)

    def measure_saved_bytes(**options):
        stage, sizes = DiffPure(width=8, **options, **get_shape_options()), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            stage(x)
        return sum(sizes)

    assert 0 < measure_saved_bytes(steps=22) - measure_saved_bytes(steps=2) <= 20 * x.nbytes
    assert (
        measure_saved_bytes(steps=3, checkpoint=False)
        - measure_saved_bytes(steps=2, checkpoint=False)
        > 10 * x.nbytes
    )


def test_diffpure_training_removes_most_of_the_noise():
    x = build_image_task()[1]
    (stage,) = train_purifier(DiffPure(width=16, steps=4, epochs=4)).purifiers
    untrained = DiffPure(width=16, steps=4, **get_shape_options())
    assert (stage(x) - x).square().mean() < 0.5 * (untrained(x) - x).square().mean()


def save_ddpm(directory, prediction="epsilon", parts=("unet", "scheduler")):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": [4, 4], "layers_per_block": 1, "norm_num_groups": 2}
    unet = diffusers.UNet2DModel(14, 1, 1, add_attention=False, **blocks, **sizes).eval()
    scheduler = diffusers.DDPMScheduler(50, clip_sample=False, prediction_type=prediction)
    unet.save_pretrained(directory / parts[0])
    scheduler.save_pretrained(directory / parts[1])
    return unet, scheduler


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_diffpure_pretrained_chain_matches_diffusers_and_is_saved_in_full(prediction, tmp_path):
    (model, x, y), source = build_image_task(), tmp_path / "ddpm"
    unet, scheduler = save_ddpm(source, prediction)
    stage = DiffPure(pretrained=str(source), time=0.2, steps=2)
    pipeline = cm.Pipeline(model, stage).fit((x, y))

    @torch.no_grad()
    def run_reference(x):
        scheduler.set_timesteps(timesteps=[9, 4])
        noisy = scheduler.add_noise(2 * x - 1, torch.randn(x.shape), scheduler.timesteps[:1])
        for level in scheduler.timesteps:
            noisy = scheduler.step(unet(noisy, level).sample, level, noisy).prev_sample
        return ((noisy + 1) / 2).clamp(0, 1)

    torch.testing.assert_close(
        call_with_seed(stage, x[:3]), call_with_seed(run_reference, x[:3]), atol=1e-4, rtol=0
    )
    assert compute_gradient(stage, x[:3]).any()
    pipeline.save(tmp_path / "saved")
    shutil.rmtree(source)
    loaded = cm.load(tmp_path / "saved", model=model)
    assert torch.equal(call_with_seed(loaded, x[:3]), call_with_seed(pipeline, x[:3]))


def test_diffpure_fine_tunes_a_pretrained_model_at_a_low_learning_rate(tmp_path):
    unet, _ = save_ddpm(tmp_path, parts=("", ""))
    stage = DiffPure(pretrained=str(tmp_path), steps=2, epochs=1)
    tuned = train_purifier(stage, count=64).purifiers[0].diffusion.network
    assert 0 < (tuned.conv_in.weight - unet.conv_in.weight).abs().max() < 1e-3


def test_diffpure_rejects_invalid_options(tmp_path):
    model, x, y = build_image_task()
    save_ddpm(tmp_path / "ddpm")
    grey = DiffPure(pretrained=str(tmp_path / "ddpm"), steps=2)
    invalid_calls = {
        "fewer steps": lambda: DiffPure(steps=101, **get_shape_options()),
        "time must be .* got 2": lambda: DiffPure(time=2),
        "No diffusion model": lambda: cm.Pipeline(model, DiffPure(pretrained=str(tmp_path))).fit(
            (x, y)
        ),
        "takes 1 channels": lambda: cm.Pipeline(model, grey).fit((x.repeat(1, 3, 1, 1), y)),
        "describes no": lambda: DiffPure(
            pretrained="a", config={"scheduler": "b"}, **get_shape_options()
        ),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(cm.CasemateError, match=message):
            call()
