"""Diffusion models: networks that predict the noise in an image, with their noise schedules."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from casemate.defenses.checks import MAX_REPEATS
from casemate.defenses.purifiers.learned.unet import UNet
from casemate.errors import CasemateError, import_extra, require_count, summarise_error

TIMESTEP_COUNT = 1000
BETA_RANGE = (1e-4, 0.02)
PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")


class NoisePredictor(nn.Module):
    """A model whose `forward(noisy, levels)` predicts n from image + σ·n, for images in [−1, 1].

    Attributes:
        sigmas: σ at each level of the schedule, from 0 at level 0.
    """

    table: Tensor

    def __init__(self, betas: Tensor) -> None:
        super().__init__()
        sigmas = (-betas.double().neg().log1p().cumsum(0)).expm1().sqrt()
        self.sigmas: list[float] = [0.0, *sigmas.tolist()]
        self.register_buffer("table", torch.tensor(self.sigmas), persistent=False)

    def get_sigma(self, levels: Tensor) -> Tensor:
        return self.table[levels][:, None, None, None]


class UNetNoisePredictor(NoisePredictor):
    """The shared U-Net, on the linear schedule of Ho et al. 2020."""

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__(torch.linspace(*BETA_RANGE, TIMESTEP_COUNT, dtype=torch.float64))
        self.network = UNet(shape[0], shape[0], min(shape[1:]), width, has_time_input=True)

    def forward(self, noisy: Tensor, levels: Tensor) -> Tensor:
        scale = (1 + self.get_sigma(levels) ** 2).rsqrt()
        return self.network(noisy * scale, levels / TIMESTEP_COUNT)


class DiffusersNoisePredictor(NoisePredictor):
    """A UNet2DModel with random weights, built from `config` with no file or network access."""

    def __init__(self, config: Mapping[str, Any], shape: tuple[int, ...]) -> None:
        diffusers = import_extra("diffusers", "diffusers")
        try:
            timesteps = dict(config["scheduler"]).get("num_train_timesteps", 1)
            require_count("num_train_timesteps", timesteps, 1, MAX_REPEATS)
            # diffusers would treat anything but a dict as a name to download.
            scheduler = diffusers.DDPMScheduler.from_config(dict(config["scheduler"]))
            network = diffusers.UNet2DModel.from_config(dict(config["unet"]))
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise CasemateError(
                f"config describes no diffusion model ({summarise_error(error)}); omit it, and "
                "give pretrained."
            ) from error
        super().__init__(scheduler.betas)
        self.network, self.prediction_type = network, scheduler.config.prediction_type
        _require_compatible(network, self.prediction_type, shape)

    def forward(self, noisy: Tensor, levels: Tensor) -> Tensor:
        sigma = self.get_sigma(levels)
        scale = (1 + sigma**2).rsqrt()
        # Any further channels are a predicted variance.
        output = self.network(noisy * scale, levels - 1).sample[:, : noisy.shape[1]]
        if self.prediction_type == "v_prediction":
            return scale * (output + sigma * scale * noisy)
        is_sample = self.prediction_type == "sample"
        return (noisy - output) / sigma if is_sample else output.to(noisy.dtype)


def read_pretrained(name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read a `DiffusersNoisePredictor`'s config and weights from the directory or hub `name`."""
    diffusers = import_extra("diffusers", "diffusers")
    directory, failures = Path(name).expanduser(), []
    source = str(directory) if directory.is_dir() else name
    # The earliest published models have no subdirectories.
    for unet, schedule in (("unet", "scheduler"), (None, None)):
        try:
            scheduler = diffusers.DDPMScheduler.load_config(source, subfolder=schedule)
            layers = diffusers.UNet2DModel.load_config(source, subfolder=unet)
            if layers.get("_class_name") != "UNet2DModel" or "beta_schedule" not in scheduler:
                raise CasemateError(
                    f"{name} is not a UNet2DModel with a schedule of betas; give an unconditional "
                    "DDPM that works on pixels."
                )
            network = diffusers.UNet2DModel.from_pretrained(
                source, subfolder=unet, low_cpu_mem_usage=False
            )
        except (OSError, ValueError, RuntimeError) as error:
            failures.append(error)
        else:
            config = {"unet": _to_json_config(network.config)}
            config["scheduler"] = _to_json_config(scheduler)
            return config, {f"network.{key}": value for key, value in network.state_dict().items()}
    raise CasemateError(
        f"No diffusion model can be read from {name} ({summarise_error(failures[0])[:160]}); "
        "give the directory or hub name of a saved DDPMPipeline."
    ) from failures[0]


def _to_json_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({k: v for k, v in config.items() if not k.startswith("_")}))


def _require_compatible(network: Any, prediction: str, shape: tuple[int, ...]) -> None:
    channels, unit = network.config.in_channels, 2 ** (len(network.config.block_out_channels) - 1)
    if prediction not in PREDICTION_TYPES or network.class_embedding is not None:
        raise CasemateError(
            "The pretrained diffusion model needs labels, or predicts none of "
            f"{', '.join(PREDICTION_TYPES)}; give an unconditional DDPM."
        )
    if shape[0] != channels or shape[1] % unit or shape[2] % unit:
        raise CasemateError(
            f"The pretrained diffusion model takes {channels} channels and sides that are "
            f"multiples of {unit}, got images of shape {shape}; resize them, or choose another."
        )
