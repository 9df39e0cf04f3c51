"""Options that make each purifier quick to fit and to attack on a toy task."""

_SMALL = {"epochs": 2, "width": 8}
_ONE_STEP = _SMALL | {"steps": 1}
# At one update per epoch, non-residual networks give a constant image for about 30 epochs.
_DENSE = {"epochs": 40, "width": 64}

QUICK_STAGE_OPTIONS: dict[str, dict] = {
    "crop-rescale": {"crops": 4},
    "atop": {"epochs": 30, "width": 8, "sigma": 0.1, "pretrain": 0, "against": "none"},
    "diffpure": _SMALL | {"steps": 2},
    "defense-gan": _SMALL | {"epochs": 140, "latent": 8, "steps": 3, "restarts": 2},
    "puvae": _SMALL | {"epochs": 40, "latent": 8},
    "pixel-defend": _SMALL | {"depth": 1},
    "ae": _DENSE | {"steps": 1},
    "dae": _DENSE,
    "cae": _DENSE,
    "pixel-denoiser": _ONE_STEP,
    "hgd-fgd": _ONE_STEP,
    "hgd-lgd": _ONE_STEP,
    "hgd-cgd": _ONE_STEP,
    "nrp": _ONE_STEP,
    "gcn": _ONE_STEP,
}
