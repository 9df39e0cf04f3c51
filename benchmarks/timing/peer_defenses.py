"""ART's equivalents of the timed defences, with the same model.

ART predicts in its default batches of 128, because larger batches are slower on a CPU.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.timing.workloads import Workload
from casemate.defenses import BinaryDetector, Smooth

LabelledTensors = tuple[Tensor, Tensor]

UNIT_RANGE = {"clip_values": (0.0, 1.0)}
CHANNELS_FIRST = UNIT_RANGE | {"channels_first": True}
# Each has the options that match Casemate's defaults.
PREPROCESSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "jpeg": ("JpegCompression", CHANNELS_FIRST | {"quality": 75}),
    "bit-depth": ("FeatureSqueezing", UNIT_RANGE | {"bit_depth": 3}),
    "threshold": ("FeatureSqueezing", UNIT_RANGE | {"bit_depth": 1}),
    "median": ("SpatialSmoothing", CHANNELS_FIRST | {"window_size": 3}),
    "thermometer": ("ThermometerEncoding", CHANNELS_FIRST | {"num_space": 16}),
    "tv-min": ("TotalVarMin", UNIT_RANGE | {"prob": 0.5, "lamb": 0.03}),
    "noise-layer": (
        "GaussianAugmentation",
        {"sigma": 0.2, "augmentation": False, "apply_fit": False, "apply_predict": True},
    ),
}
# The index of the classifier's layer that `layer-detector` reads.
MIDDLE_LAYER = 3


def build_peer_defenses(
    id: str,
    workload: Workload,
    model: nn.Module,
    x: Tensor,
    train: LabelledTensors,
    held_out: LabelledTensors,
) -> dict[str, Callable[[], Any]]:
    # ART's thermometer takes seconds for a few small images, and minutes for large ones.
    if not find_spec("art") or (id == "thermometer" and workload.size.name != "small"):
        return {}
    class_count = workload.size.class_count
    if id in PREPROCESSORS:
        return {"ART": build_art_preprocessor(id, model, x, class_count)}
    if id == "smooth":
        return {"ART": build_art_smoothing(model, x, class_count)}
    if id in ("binary-detector", "layer-detector"):
        return {
            "ART": build_art_detector(
                id == "layer-detector", model, x, class_count, train, held_out
            )
        }
    return {}


def wrap_art_classifier(
    model: nn.Module, shape: tuple[int, ...], class_count: int, **options: Any
) -> Any:
    from art.estimators.classification import PyTorchClassifier

    loss = nn.CrossEntropyLoss()
    return PyTorchClassifier(model, loss, tuple(shape), class_count, device_type="cpu", **options)


def build_art_preprocessor(
    id: str, model: nn.Module, x: Tensor, class_count: int
) -> Callable[[], Any]:
    from art.defences import preprocessor

    name, options = PREPROCESSORS[id]
    defence, classifier = (
        getattr(preprocessor, name)(**options),
        wrap_art_classifier(model, x.shape[1:], class_count),
    )
    # TotalVarMin takes channels last.
    permutation, inverse = ((0, 2, 3, 1), (0, 3, 1, 2)) if id == "tv-min" else ((0, 1, 2, 3),) * 2

    def run_prediction() -> np.ndarray:
        purified = defence(x.numpy().transpose(permutation))[0].transpose(inverse)
        return classifier.predict(purified.astype(np.float32, copy=False))

    return run_prediction


def build_art_smoothing(model: nn.Module, x: Tensor, class_count: int) -> Callable[[], Any]:
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    ours = Smooth()
    smoothed = PyTorchRandomizedSmoothing(
        *(model, nn.CrossEntropyLoss(), tuple(x.shape[1:]), class_count),
        device_type="cpu",
        sample_size=ours.draws,
        scale=ours.sigma,
        alpha=ours.alpha,
    )
    return partial(smoothed.predict, x.numpy(), batch_size=ours.draws)


def build_art_detector(
    uses_hidden_layer: bool,
    model: Any,
    x: Tensor,
    class_count: int,
    train: LabelledTensors,
    held_out: LabelledTensors,
) -> Callable[[], Any]:
    """Build a job that runs PGD-10, trains the detector for an epoch, calibrates and predicts."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.detector.evasion import BinaryActivationDetector, BinaryInputDetector

    layers = nn.Sequential(*model.layers, model.head).eval()
    clean, labels = (tensor.numpy() for tensor in train)
    shape = tuple((layers[: MIDDLE_LAYER + 1](x[:1]) if uses_hidden_layer else x).shape[1:])

    def run_detection() -> Any:
        victim = wrap_art_classifier(layers, x.shape[1:], class_count, **UNIT_RANGE)
        pgd = ProjectedGradientDescent(
            victim, np.inf, 0.1, 0.025, max_iter=10, batch_size=128, verbose=False
        )
        network: Any = BinaryDetector(shape=shape, classes=2).network.requires_grad_()
        network[-1] = nn.Linear(network[-1].in_features, 2)
        detector_classifier = wrap_art_classifier(
            network, shape, 2, optimizer=torch.optim.SGD(network.parameters(), 0.1)
        )
        detector = (
            BinaryActivationDetector(victim, detector_classifier, MIDDLE_LAYER)
            if uses_hidden_layer
            else BinaryInputDetector(detector_classifier)
        )
        inputs = np.concatenate([clean, pgd.generate(clean, labels)])
        detector.fit(inputs, np.eye(2)[np.arange(len(inputs)) // len(clean)], nb_epochs=1)
        detector.detect(held_out[0].numpy())
        return victim.predict(x.numpy()), detector.detect(x.numpy())

    return run_detection
