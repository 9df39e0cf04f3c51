"""`harden`: train a copy of a model to withstand a threat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from casemate.data.image.augmentation import AugmentFunction
from casemate.defenses.detectors.base import DEFAULT_FALSE_POSITIVE_RATE
from casemate.defenses.learner import Learner
from casemate.defenses.pipeline.core import Pipeline
from casemate.defenses.pipeline.factory import DetectorSpec, StageSpec
from casemate.engine.optimisers import OptimiserFactory
from casemate.engine.schedules import Interval, SchedulerFactory
from casemate.methods import Addon, Method
from casemate.models.execution.compilation import open_compiled_steps
from casemate.models.execution.state import reset_autograd_modes
from casemate.models.interface.outputs import Selector
from casemate.models.model_io import set_model_io
from casemate.runs.directory import lock_run_directory
from casemate.runs.metrics_log import log_metrics
from casemate.runs.record import RunRecord
from casemate.runs.run import Run
from casemate.runtime.randomness import derive_seed, fork_global_rng
from casemate.threats import Threat
from casemate.workflows.harden.config import HardenConfig
from casemate.workflows.harden.data import TrainingData, add_unlabelled_data, load_training_data
from casemate.workflows.harden.detectors import fit_detectors
from casemate.workflows.harden.model_setup import (
    ModelSetup,
    build_base_model,
    open_training_target,
    wrap_model,
)
from casemate.workflows.harden.trainable_model import extract_module
from casemate.workflows.harden.training import (
    build_recipe,
    build_record,
    build_trainer,
    run_trainer,
)


def harden(
    model: nn.Module | Run | str | PathLike[str],
    data: Any = None,
    threat: Threat | str | None = None,
    *,
    label: str | None = None,
    text: str | None = None,
    size: int | Sequence[int] | None = None,
    crop: float = 1.0,
    sample_rate: int | None = None,
    method: str | Method | type[Method] | Learner | None = None,
    addons: Sequence[str | Addon | type[Addon]] = (),
    purify: Sequence[StageSpec] = (),
    detect: Sequence[DetectorSpec] = (),
    false_alarms: float = DEFAULT_FALSE_POSITIVE_RATE,
    unlabeled: Any = None,
    epochs: int | None = None,
    budget: float | None = None,
    batch_size: int | None = None,
    accumulate: int = 1,
    workers: int | None = None,
    optimiser: str | OptimiserFactory | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    scheduler: str | SchedulerFactory | None = None,
    scheduler_interval: Interval | None = None,
    ramp: float | None = None,
    augment: str | AugmentFunction | Callable[[Tensor], Tensor] | None = None,
    class_weights: Sequence[float] | str | None = None,
    fine_tune: bool | None = None,
    validation_size: int | None = None,
    weights: str | PathLike[str] | None = None,
    model_options: Mapping[str, Any] | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    select: Selector | None = None,
    device: str | torch.device | None = None,
    bf16: bool = True,
    compile: bool = False,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    tensorboard: str | PathLike[str] | None = None,
) -> Run:
    """Train a copy of a model against a threat.

    Args:
        model: An nn.Module, a Run or its directory, or a name such as cnn or timm:resnet18. It is
            not modified. A model that was hardened before keeps its preprocessing.
        data: A pair (x, y), a Dataset, a DataLoader, a path or a name. Missing splits are
            created. By default the data of the run given as model.
        threat: What the attacker may do, such as linf:8/255; by default that of the run.
        label: The column of labels, in a file of texts or a table.
        text: The column of texts, if it is ambiguous; none to read a table.
        size: Resize image files to this side, or height and width. By default their common size
            if it is moderate, or else the pretrained model's input size, or 64.
        crop: With size, the fraction of each side of the resized image that is kept.
        sample_rate: Resample recordings to this rate in Hz. By default that of the model, if it
            states one, or else of the files.
        method: The training method; the default depends on the threat. A method that trains a
            purifier, such as atop, does not change the classifier.
        addons: Additions to the method, such as awp and ema.
        purify: Stages to train the classifier behind, such as jpeg. The result is a Pipeline.
        detect: Detectors to fit to the trained model, such as kde. The result is a Pipeline.
        false_alarms: The combined false-positive rate of the detectors on clean inputs.
        unlabeled: Extra inputs for a method such as rst: a directory, an .npz or IDX file, a
            tensor, a Dataset or a DataLoader.
        epochs: Passes over the training data; 10 by default.
        budget: Instead of epochs, a time limit in seconds that the whole schedule is scaled to.
        batch_size: The maximum examples per step, over all processes; 16 to 256 by default.
        accumulate: Accumulate gradients over this many micro-batches, to use less memory.
        workers: Stream image files and large data sets from disk, with this many processes.
            By default only data too large for memory is streamed, on the spare cores.
        optimiser: muon (the default), adamw (the default for fine-tuning), sgd, or a function
            from a list of parameters to a torch optimiser.
        learning_rate: The peak learning rate. The default depends on the optimiser.
        weight_decay: The weight decay. The default depends on the optimiser.
        scheduler: linear (the default) or cosine, each after a warm-up; steps; constant; or a
            function from the optimiser to any torch scheduler.
        scheduler_interval: When to step a torch scheduler; by default each step for cycles,
            and each epoch for the others.
        ramp: The fraction of the run over which the threat grows from zero; 0.15 by default.
        augment: none (the default), crop, flip, crop-flip, or a function of a batch of inputs.
        class_weights: balanced, or a weight for each class, for the loss. By default imbalanced
            classes are resampled instead; none turns that off.
        fine_tune: Whether the model is pretrained and needs a lower learning rate. By default
            this is inferred from the model.
        validation_size: The maximum number of validation examples to attack after each epoch.
        weights: A file of weights to start from.
        model_options: The options of a model given by name.
        mean: With std, the standardisation that the model expects of its inputs.
        std: See mean.
        select: The key or index of the scores, if the model returns several outputs.
        device: Where to train; by default the fastest device present.
        bf16: Train in bf16 where that is fast. The weights stay in float32.
        compile: Use torch.compile, with CUDA graphs on a GPU. The first step, which compiles,
            takes up to minutes and does not count towards `budget`.
        seed: The seed of the splits, the initial weights and all randomness in training.
        out: The run's directory. The same call resumes the run, or returns it if it is finished.
        checkpoint_every: The maximum number of seconds between checkpoints.
        tensorboard: A directory to log each epoch's losses and metrics to, for TensorBoard.
    """
    config = HardenConfig.from_arguments(locals())
    with _open_run(config) as stored:
        training_data = load_training_data(config, stored)
        base = build_base_model(config, training_data, stored)
        if config.defense.learner and base.has_random_weights:
            # A purifier cannot be trained in front of an untrained classifier.
            base = replace(base, module=_pretrain_classifier(config, training_data).model)
        return _train_model(config, training_data, base, stored)


@contextmanager
def _open_run(config: HardenConfig) -> Iterator[RunRecord | None]:
    """Seed the run and lock its directory. Yield the record stored there, if any."""
    with (
        config.ranks.propagate_errors(),
        reset_autograd_modes(config.device),
        fork_global_rng(derive_seed(config.seed, "start"), config.device),
        lock_run_directory(config.directory, config.ranks) as stored,
    ):
        yield stored


def _train_model(
    config: HardenConfig, data: TrainingData, base: ModelSetup, stored: RunRecord | None
) -> Run:
    """Add the defences to `base`, train it or resume `stored`, and fit the detectors."""
    wrapped = wrap_model(config, data, base)
    with open_training_target(config, wrapped, data) as target, ExitStack() as stack:
        recipe = build_recipe(config, data, target, stored)
        data = add_unlabelled_data(config, data, target.classifier.class_count, target.method)
        classifier = target.enable_fast_path(config, stored)
        if config.compile:
            compiled = stack.enter_context(open_compiled_steps(classifier.module))
            classifier = classifier.replace(compiled=compiled)
        trainer = build_trainer(config, data, classifier, recipe)
        record = build_record(config, data, base, wrapped, trainer)
        with log_metrics(trainer, config.directory, config.tensorboard):
            record = run_trainer(config, data, trainer, record, stored)
        module = extract_module(classifier, config.device)
        if config.defense.detectors and isinstance(module, Pipeline):
            module, record = fit_detectors(config, data, module, record, stored)
    module, directory = module.to(config.original_device), config.directory
    run = Run.from_record(
        record, model=module, folder=directory, fingerprints=data.fingerprints, splits=data.splits
    )
    if callable(base.select) and not (run.pipeline or run.assembly):
        # A record cannot store a function.
        set_model_io(run.model, replace(run.model_io, select=base.select))
    return run


def _pretrain_classifier(config: HardenConfig, data: TrainingData) -> Run:
    """Train the classifier alone with the standard method, as a run of its own."""
    config = config.derive_baseline(data.splits, data.threat)
    with _open_run(config) as stored:
        data = load_training_data(config, stored)
        return _train_model(config, data, build_base_model(config, data, stored), stored)
