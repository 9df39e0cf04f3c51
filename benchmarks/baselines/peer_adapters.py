"""A common interface to the attacks of Casemate, ART, torchattacks, Foolbox and adv-lib."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import foolbox
import torch
import torchattacks
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

import casemate as cm
from casemate.attacks import Attack, AutoAttack
from casemate.threats import Threat

# adv-lib imports a plotting server that its attacks do not need.
sys.modules.setdefault("visdom", ModuleType("visdom"))
adv = import_module("adv_lib.attacks")


@dataclass(frozen=True)
class PeerAttackTask:
    """The input of every attack runner. `target` is None for an untargeted attack."""

    model: nn.Module
    x: Tensor
    y: Tensor
    class_count: int
    target: Tensor | None

    @property
    def labels(self) -> Tensor:
        return self.y if self.target is None else self.target


AttackRunner = Callable[[PeerAttackTask], Tensor]


def from_casemate(attack: Attack, threat: Threat) -> AttackRunner:
    """Wrap `cm.attack`, so that the time includes model analysis and verification."""
    return lambda task: torch.as_tensor(
        cm.attack(task.model, task.x, task.y, threat, attack=attack, target=task.target)
    )


class _AsFloat32(nn.Module):
    """Casts the float64 inputs that some of ART's attacks produce under NumPy 2."""

    def forward(self, x: Tensor) -> Tensor:
        return x.float()


def build_art_classifier(task: PeerAttackTask) -> PyTorchClassifier:
    return PyTorchClassifier(
        nn.Sequential(_AsFloat32(), task.model),
        nn.CrossEntropyLoss(),
        tuple(task.x.shape[1:]),
        task.class_count,
        clip_values=(0.0, 1.0),
        device_type="cpu",
    )


def from_art(attack_class: type, *, batched: bool = True, **options: Any) -> AttackRunner:
    def run_attack(task: PeerAttackTask) -> Tensor:
        # ART's default batches are small, which would slow it down.
        size = {"batch_size": len(task.x)} if batched else {}
        quiet = {"verbose": False} if "verbose" in attack_class.attack_params else {}
        attack = attack_class(build_art_classifier(task), **{**size, **quiet, **options})
        labels = nn.functional.one_hot(task.labels, task.class_count).float()
        return torch.as_tensor(attack.generate(task.x.numpy(), labels.numpy()))

    return run_attack


def build_art_patch_runner(side: int, **options: Any) -> AttackRunner:
    """Fit an unrotated square patch on the examples, and apply it at random positions."""

    def run_attack(task: PeerAttackTask) -> Tensor:
        scale = (side + 0.01) / task.x.shape[-1]
        attack = AdversarialPatchPyTorch(
            build_art_classifier(task),
            rotation_max=0.0,
            scale_min=scale,
            scale_max=scale,
            patch_shape=tuple(task.x.shape[1:]),
            patch_type="square",
            targeted=False,
            verbose=False,
            **options,
        )
        attack.generate(task.x.numpy(), task.y.numpy())
        return torch.as_tensor(attack.apply_patch(task.x.numpy(), scale))

    return run_attack


def from_torchattacks(attack_class: Callable[..., Any], **options: Any) -> AttackRunner:
    def run_attack(task: PeerAttackTask) -> Tensor:
        attack = attack_class(task.model, **options)
        if task.target is not None:
            attack.set_mode_targeted_by_label(quiet=True)
        return attack(task.x, task.labels)

    return run_attack


def build_matched_autoattack(
    model: nn.Module, reference: AutoAttack, **options: Any
) -> torchattacks.AutoAttack:
    """Build torchattacks' AutoAttack with the steps and queries of `reference`, not 10 steps."""
    attack = torchattacks.AutoAttack(model, **options)
    *gradient_stages, square = attack._autoattack.attacks
    square.n_queries = reference.queries
    for stage in gradient_stages:
        stage.steps = reference.steps
    return attack


def build_min_l2_runner(runners: Sequence[AttackRunner]) -> AttackRunner:
    """Keep each example's smallest L2 perturbation. `runners` must return failures unchanged."""

    def run_attack(task: PeerAttackTask) -> Tensor:
        candidates = torch.stack([runner(task) for runner in runners])
        distances = (candidates - task.x).flatten(2).norm(dim=2)
        return candidates[
            distances.where(distances > 0, torch.inf).argmin(0), torch.arange(len(task.x))
        ]

    return run_attack


def from_foolbox(attack: foolbox.Attack, eps: float | None = None) -> AttackRunner:
    def run_attack(task: PeerAttackTask) -> Tensor:
        model = foolbox.PyTorchModel(task.model, (0, 1), device="cpu")
        untargeted = foolbox.Misclassification
        criterion = (untargeted if task.target is None else foolbox.TargetedMisclassification)(
            task.labels
        )
        # `run` leaves out the check of success that a call would add to its time.
        return attack.run(model, task.x, criterion, **({} if eps is None else {"epsilon": eps}))

    return run_attack


def from_adv_lib(function: Callable[..., Any], **options: Any) -> AttackRunner:
    def run_attack(task: PeerAttackTask) -> Tensor:
        return function(
            task.model, task.x, task.labels, targeted=task.target is not None, **options
        )

    return run_attack
