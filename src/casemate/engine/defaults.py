"""Default training options, computed from the method, the model and the data."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import torch
from torch import nn

from casemate.data.examples import Examples
from casemate.data.image.augmentation import get_augmentation
from casemate.data.imbalance import is_imbalanced
from casemate.data.labels import are_labels
from casemate.engine.method import Method
from casemate.engine.optimisers import OPTIMISERS, list_hidden_weights
from casemate.engine.presets import Preset
from casemate.engine.recipe import Recipe
from casemate.errors import CasemateError, require_number
from casemate.models.classifier import Classifier
from casemate.models.execution.modules import get_weight_device
from casemate.runtime.device import CPU

# A small data set gets small batches, so that an epoch has about this many steps.
STEPS_PER_EPOCH = 32
BATCH_SIZE_RANGE = (16, 128)
# From this size on, the time that larger batches save outweighs having fewer updates.
LARGE_DATASET_SIZE, LARGE_BATCH_SIZE = 50_000, 256
MAX_BATCH_VALUES = 32 * 3 * 224 * 224

# Validation then takes under a tenth of an epoch's time.
VALIDATION_RATIO = 32
ONE_STEP_VALIDATION_RATIO = 128
VALIDATION_SIZE_RANGE = (256, 1000)
# A time budget of a few seconds needs a smaller validation set.
VALIDATION_SIZE_PER_SECOND, MIN_VALIDATION_SIZE = 32, 128

# Classes are balanced by default once the largest has this many times the examples of another.
MIN_IMBALANCE_RATIO = 4
# A smaller class may be a labelling error: it triggers no resampling, and its rate is capped.
MIN_RESAMPLED_CLASS_SIZE = 5
# Weighted validation grows until it has this many examples of the rarest class.
RARE_VALIDATION_COUNT, MAX_WEIGHTED_VALIDATION_SIZE = 40, 4000

FINE_TUNING_RATE_FACTOR = 0.1
# AdamW moves each weight by about the learning rate, and pretrained weights vary tenfold.
FINE_TUNING_STEP = 0.01
FINE_TUNING_RATE_RANGE = (2e-5, 1e-2)
PROBE_SAMPLE_SIZE = 128
MIN_PRETRAINED_BATCHES = 100


def resolve_recipe(
    method: Method,
    module: nn.Module,
    train: Examples,
    class_count: int,
    *,
    fine_tune: bool = False,
    process_count: int = 1,
    stored: Mapping[str, Any] | None = None,
    **options: Any,
) -> Recipe:
    """Build the recipe to train `module` on `train`. `options` that are None get their defaults.

    `stored` is the recipe of a run to resume, whose defaults may be those of the first release.
    """
    options = {name: value for name, value in options.items() if value is not None}
    preset, budget = _get_preset(method), options.get("budget")
    optimiser = options.get("optimiser", preset.optimiser or ("adamw" if fine_tune else "muon"))
    rate = decay = None
    if optimiser == (preset.optimiser or "muon"):
        rate, decay = None if fine_tune else preset.learning_rate, preset.weight_decay
    if rate is None and isinstance(optimiser, str) and optimiser in OPTIMISERS:
        rate = _compute_learning_rate(optimiser, module, fine_tune)
    class_weights = _resolve_class_weights(options.get("class_weights"), train, class_count)
    class_sampling = None
    # The first release never resampled, and so its runs have no `class_sampling`.
    if stored is None or stored.get("class_sampling") is not None:
        class_sampling = _compute_class_sampling(train, class_count, options.get("class_weights"))
    validation_size = _compute_validation_size(train, method, budget)
    keeps_size = budget is not None or (stored and stored.get("validation_size") == validation_size)
    if (class_weights or class_sampling) and not keeps_size:
        validation_size = max(validation_size, _compute_weighted_validation_size(train))
    # A time budget on a CPU gains from more updates, but a stored run keeps its batch size.
    is_time_limited = budget is not None and get_weight_device(module) == CPU
    prefers_updates = is_time_limited and (stored or {}).get("batch_size") != LARGE_BATCH_SIZE
    defaults: dict[str, Any] = {
        "epochs": math.ceil(preset.epochs / method.updates_per_batch),
        "batch_size": preset.batch_size
        or _compute_batch_size(train, process_count, prefers_updates),
        "optimiser": optimiser,
        "learning_rate": rate,
        "weight_decay": decay,
        "scheduler": preset.scheduler,
        "ramp": preset.ramp,
        "validation_size": validation_size,
    }
    augment = options.get("augment", get_default_augmentation(train, method))
    resolved: dict[str, Any] = {
        "augment": augment if callable(augment) else get_augmentation(augment or "none"),
        "class_weights": class_weights,
        "class_sampling": class_sampling,
    }
    budgeted: dict[str, Any] = {} if budget is None else {"epochs": None}
    return Recipe(method=method, **(defaults | budgeted | options | resolved))


def _compute_batch_size(train: Examples, process_count: int, prefers_updates: bool) -> int:
    max_size = max(2, MAX_BATCH_VALUES // math.prod(train.input_shape or ()))
    size = _clamp_to_range(len(train) // STEPS_PER_EPOCH, BATCH_SIZE_RANGE)
    size = LARGE_BATCH_SIZE if len(train) >= LARGE_DATASET_SIZE and not prefers_updates else size
    return min(size, max_size * process_count)


def _compute_validation_size(train: Examples, method: Method, budget: float | None) -> int:
    ratio = ONE_STEP_VALIDATION_RATIO if method.rescue else VALIDATION_RATIO
    size = _clamp_to_range(len(train) // ratio, VALIDATION_SIZE_RANGE)
    if budget is None:
        return size
    require_number("budget", budget)
    return _clamp_to_range(int(VALIDATION_SIZE_PER_SECOND * budget), (MIN_VALIDATION_SIZE, size))


def _compute_weighted_validation_size(train: Examples) -> int:
    """Return the size of a proportional sample that can measure the rarest class's recall."""
    counts = train.targets.bincount()
    size = math.ceil(RARE_VALIDATION_COUNT * len(train) / int(counts[counts > 0].min()))
    is_skewed = is_imbalanced(counts.tolist(), MIN_IMBALANCE_RATIO)
    return min(size, MAX_WEIGHTED_VALIDATION_SIZE) if is_skewed else 0


def _get_preset(method: Method) -> Preset:
    return getattr(method, "preset", Preset())


def get_default_augmentation(train: Examples, method: Method) -> str:
    """Return the augmentation of `method`'s preset if `train` holds images, or else "none"."""
    return _get_preset(method).augment if len(train.input_shape or ()) == 3 else "none"


def _compute_learning_rate(optimiser: str, module: nn.Module, fine_tune: bool) -> float:
    if not fine_tune:
        return OPTIMISERS[optimiser][0]
    sizes = [float(w.detach().square().mean().sqrt()) for w in list_hidden_weights([module])]
    if optimiser != "adamw" or not sizes:
        return FINE_TUNING_RATE_FACTOR * OPTIMISERS[optimiser][0]
    lowest, highest = FINE_TUNING_RATE_RANGE
    return float(f"{min(max(FINE_TUNING_STEP * median(sizes), lowest), highest):.1g}")


def is_pretrained(classifier: Classifier, train: Examples) -> bool:
    """Return whether `classifier` has updated normalisation layers, or beats chance on `train`."""
    kinds = (nn.modules.batchnorm._BatchNorm, nn.LayerNorm, nn.GroupNorm)
    gains = [p.weight for p in classifier.module.modules() if isinstance(p, kinds)]
    # Some initialisers draw gains at random, but leave batch norm's counter at zero.
    counters = [b for name, b in classifier.module.named_buffers() if "num_batches_tracked" in name]
    if not counters and any(g is not None and g.std() > 0 for g in gains):
        return True
    if any(counter >= MIN_PRETRAINED_BATCHES for counter in counters):
        return True
    if not are_labels(train.targets):
        return False
    batch = train.spread(min(PROBE_SAMPLE_SIZE, len(train))).to(classifier.device)
    with classifier.freeze_module():
        accuracy = float((classifier.scores(batch).argmax(-1) == batch.targets).float().mean())
    chance = compute_majority_accuracy(train)
    return accuracy > chance + (1 - chance) / 2


def compute_majority_accuracy(
    examples: Examples, class_weights: Sequence[float] | None = None
) -> float:
    """Return the accuracy on `examples` of the best constant prediction, under `class_weights`."""
    weights = torch.tensor(class_weights)[examples.targets] if class_weights else None
    totals = examples.targets.bincount(weights)
    return float(totals.max() / totals.sum())


def _compute_class_sampling(
    train: Examples, class_count: int, class_weights: Sequence[float] | str | None
) -> tuple[float, ...] | None:
    """Return the class sampling rates of a DataLoader's sampler, or rates that balance classes.

    Resampling learns a rare class better than weighting the loss, whose gradient is then noisy.
    """
    if not are_labels(train.targets):
        return None
    counts = train.targets.bincount(minlength=class_count).double()
    large_counts = counts[counts >= MIN_RESAMPLED_CLASS_SIZE].tolist()
    if train.sampler:
        totals = train.targets.bincount(train.sampler.weights, minlength=class_count)
        rates = totals / counts.clamp_min(1)
    elif not is_imbalanced(large_counts, MIN_IMBALANCE_RATIO):
        return None
    elif class_weights is None:
        rates = 1 / counts.clamp_min(MIN_RESAMPLED_CLASS_SIZE)
    else:
        return () if _is_disabled(class_weights) else None
    return tuple((rates * len(train) / (rates @ counts)).tolist())


def _is_disabled(class_weights: object) -> bool:
    return isinstance(class_weights, str) and class_weights == "none"


def _resolve_class_weights(
    requested: Any, train: Examples, class_count: int
) -> tuple[float, ...] | None:
    """Return a weight for each class, normalised to a mean of 1 over the training examples."""
    if requested is None or _is_disabled(requested):
        return None
    if not are_labels(train.targets):
        raise CasemateError("class_weights needs targets that are class numbers; omit it.")
    counts = train.targets.bincount(minlength=class_count).tolist()
    is_sequence = hasattr(requested, "__len__") and not isinstance(requested, str | dict)
    if isinstance(requested, str) and requested == "balanced":
        weights = [1 / max(count, 1) for count in counts]
    elif not is_sequence or len(requested) != class_count:
        raise CasemateError(
            f"class_weights must be 'balanced', 'none', or {class_count} numbers in class order, "
            f"got {requested!r:.60}."
        )
    else:
        weights = requested.tolist() if hasattr(requested, "tolist") else list(requested)
    for weight in weights:
        require_number("A class weight", weight)
    mean = sum(w * count for w, count in zip(weights, counts, strict=True)) / len(train)
    if not mean:
        raise CasemateError("class_weights must be > 0 for some class in the training data.")
    return tuple(weight / mean for weight in weights)


def _clamp_to_range(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])
