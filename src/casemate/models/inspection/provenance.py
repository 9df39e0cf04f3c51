"""The training data fingerprints of each hardened model, with which audits detect leakage."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# Stored outside the modules, so that nothing is added to a user's class or its checkpoints.
_FINGERPRINTS: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()


def set_training_fingerprints(module: nn.Module, fingerprints: Tensor) -> None:
    """Record `fingerprints` as those of the training examples of `module`."""
    _FINGERPRINTS[module] = fingerprints


def get_training_fingerprints(module: nn.Module) -> Tensor | None:
    """Return the fingerprints of `module` and any hardened model inside it; None if none."""
    recorded = [_FINGERPRINTS[layer] for layer in module.modules() if layer in _FINGERPRINTS]
    return torch.cat(recorded) if recorded else None
