"""ART's equivalents of the timed training methods, each for one epoch."""

import copy
import io
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from benchmarks.timing.peer_defenses import UNIT_RANGE, wrap_art_classifier
from benchmarks.timing.workloads import Workload
from casemate import methods

EPS = 0.03
STEPS = methods.PgdAt.steps
STEP_SIZE = EPS * 2.5 / STEPS
SUPPORTED_IDS = {"awp", "fast", "fgsm-at", "gaussian", "pgd-at", "standard", "trades"}


def build_peer_trainers(
    id: str, workload: Workload, example_count: int, batch_size: int
) -> dict[str, Callable[[], Any]]:
    if id not in SUPPORTED_IDS or not find_spec("art"):
        return {}
    import art.defences.trainer  # noqa: F401  So that the import is not timed.

    return {"ART": partial(train_with_art, id, workload, example_count, batch_size)}


def train_with_art(id: str, workload: Workload, example_count: int, batch_size: int) -> None:
    from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
    from art.defences import trainer as trainers
    from art.defences.preprocessor import GaussianAugmentation

    inputs, labels = workload.get_data(example_count)
    x, y = inputs.numpy(), nn.functional.one_hot(labels, workload.size.class_count).float().numpy()

    def build_art_model(**options: Any) -> Any:
        model = copy.deepcopy(workload.model)
        optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        options |= UNIT_RANGE | {"optimizer": optimiser}
        return wrap_art_classifier(model, x.shape[1:], workload.size.class_count, **options)

    noise = GaussianAugmentation(methods.Gaussian.sigma, augmentation=False, apply_fit=True)
    model = build_art_model(preprocessing_defences=noise if id == "gaussian" else None)
    attack_options = {"eps": EPS, "batch_size": batch_size}
    pgd_options = {"eps_step": STEP_SIZE, "max_iter": STEPS, "num_random_init": 1, "verbose": False}
    pgd = ProjectedGradientDescent(model, **attack_options, **pgd_options)
    trainer = {
        "awp": lambda: trainers.AdversarialTrainerAWPPyTorch(
            model, build_art_model(), pgd, "PGD", methods.Awp.gamma, beta=0, warmup=0
        ),
        "fast": lambda: trainers.AdversarialTrainerFBFPyTorch(model, EPS),
        "fgsm-at": lambda: trainers.AdversarialTrainer(
            model, FastGradientMethod(model, **attack_options), 1
        ),
        # Equivalent to ART's Madry trainer.
        "pgd-at": lambda: trainers.AdversarialTrainer(model, pgd, ratio=1),
        "trades": lambda: trainers.AdversarialTrainerTRADESPyTorch(model, pgd, methods.Trades.beta),
    }.get(id, lambda: model)()
    with redirect_stderr(io.StringIO()):
        trainer.fit(x, y, batch_size=batch_size, nb_epochs=1)
