"""The recipe, trainer and record of a run, and its checkpoints in the run directory."""

import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from casemate.data.labels import are_labels
from casemate.data.reading import get_reader_options
from casemate.data.sampling import sample_stratified
from casemate.defenses.pipeline.storage import FINGERPRINTS_FILE
from casemate.engine import Recipe, Session, Trainer
from casemate.engine.defaults import (
    compute_majority_accuracy,
    get_default_augmentation,
    is_pretrained,
    resolve_recipe,
)
from casemate.engine.history import Event, History
from casemate.engine.state_serialisation import StateTree, get_stored_class_name
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.models.inspection.identity import identify_function
from casemate.models.loading.weights import save_weights
from casemate.runs.directory import (
    load_stored_weights,
    read_checkpoint,
    require_same_run,
    write_checkpoint,
    write_tensors,
)
from casemate.runs.record import (
    RESUME_FILE,
    WEIGHTS_FILES,
    RunRecord,
    serialise_option,
    translate_read_errors,
)
from casemate.runtime.hashing import hash_user_code
from casemate.runtime.output_directory import FUNCTION_PREFIX, Identity
from casemate.runtime.ranks import Ranks
from casemate.workflows.harden.config import HardenConfig
from casemate.workflows.harden.data import TrainingData
from casemate.workflows.harden.model_setup import ModelSetup, TrainingTarget
from casemate.workflows.inputs.data_reading import describe_array_columns

# Validation accuracy must exceed the majority-class accuracy by this fraction of its error.
MIN_GAIN_OVER_CHANCE = 0.03


def build_recipe(
    config: HardenConfig, data: TrainingData, target: TrainingTarget, stored: RunRecord | None
) -> Recipe:
    """Resolve the training options of `config` for `target`, with the defaults of `stored`."""
    options, classifier = dict(config.recipe_options), target.classifier
    learner, fine_tune = config.defense.learner, target.is_pretrained
    if learner and options.get("epochs") is None and options.get("budget") is None:
        options["epochs"] = learner.epochs
    return resolve_recipe(
        target.method,
        classifier.module,
        data.train,
        classifier.class_count,
        fine_tune=is_pretrained(classifier, data.train) if fine_tune is None else fine_tune,
        process_count=config.ranks.size,
        stored=stored.recipe if stored else None,
        addons=config.addons,
        seed=config.seed,
        **options,
    )


def build_trainer(
    config: HardenConfig, data: TrainingData, classifier: Classifier, recipe: Recipe
) -> Trainer:
    """Build the trainer of `classifier`, which validates on a stratified sample of `data`."""
    indices = sample_stratified(data.validation, recipe.validation_size, config.seed)
    validation, pool = data.validation.subset(indices), data.unlabelled
    session = Session(classifier, data.train, validation, data.threat, recipe, config.ranks, pool)
    return Trainer(session, setup_seconds=time.monotonic() - config.start_time)


def build_record(
    config: HardenConfig,
    data: TrainingData,
    base: ModelSetup,
    wrapped: ModelSetup,
    trainer: Trainer,
) -> RunRecord:
    """Describe the run that trains `wrapped`, so that it can be identified and loaded."""
    model, recipe, train = config.model, trainer.recipe, data.splits.train
    classifier, augment = trainer.session.model, config.recipe_options.get("augment")
    settings = {
        "workers": None,  # It changes no result, so a run may resume with another value.
        "threat": data.threat,
        "augment": get_default_augmentation(data.train, recipe.method)
        if augment is None
        else augment,
        "standardisation": base.standardisation,
        "select": base.select,
        "model_options": dict(model.options),
        **config.defense.serialised_options,
        "bf16": config.bf16,
        "processes": config.ranks.size,
    }
    options = serialise_option(vars(recipe) | settings)
    if config.defense.learner:
        options["method"]["id"] = get_stored_class_name(recipe.method)
    class_names = model.resolve_class_names(train, classifier.class_count)
    data_format: dict[str, Any] = get_reader_options(train) | {"classes": class_names}
    return RunRecord(
        recipe=options,
        digests=data.digests | {"model or starting weights": wrapped.digest},
        threat=data.threat,
        data=model.locate_data(config.data, config.seed),
        seed=int(config.seed),
        architecture=base.architecture or model.architecture,
        label=model.run.label if model.run and config.data is None else config.read_options.label,
        array_columns=data.model_io.array_columns or describe_array_columns(data.threat, train),
        fast_path=classifier.fast_path,
        history=trainer.history,
        input_shape=data.train.input_shape,
        mean=wrapped.standardisation.mean if wrapped.standardisation else None,
        std=wrapped.standardisation.std if wrapped.standardisation else None,
        select=None if callable(wrapped.select) else wrapped.select,
        assembly=wrapped.assembly,
        pipeline=wrapped.pipeline_config,
        **data_format,
    )


def run_trainer(
    config: HardenConfig,
    data: TrainingData,
    trainer: Trainer,
    record: RunRecord,
    stored: RunRecord | None,
) -> RunRecord:
    """Run `trainer`, or resume or load the run `stored`, and return the finished `record`.

    Nothing is written before the first checkpoint, so an early error leaves the directory free.
    """
    session, ranks, directory = trainer.session, trainer.session.ranks, config.directory
    if directory is None:
        _require_same_on_ranks(ranks, record)
        return _finalise_record(session, record, trainer.run())
    # Every process runs the probes, as a model's forward pass may be a collective operation.
    function = ranks.broadcast_object(0, _identify_training_function(session))
    record = replace(record, digests=record.digests | function)
    if stored:
        require_same_run(directory, stored, record)
    _require_same_on_ranks(ranks, record)
    if stored and stored.finished:
        weights = ranks.run_on_main(lambda: _load_best_weights(session, directory))
        session.networks.load_weights(weights)
        # Keep the caller's model and data names, as the stored ones are untrusted.
        return replace(record, history=stored.history, finished=True)
    with ranks.propagate_errors():
        _resume_training(trainer, directory)

    def save_checkpoint(state: StateTree) -> None:
        current = replace(record, history=trainer.history)
        ranks.run_on_main(lambda: write_checkpoint(directory, current, state))

    history = trainer.run(save_checkpoint, config.checkpoint_every)
    finished = _finalise_record(session, record, history)
    ranks.run_on_main(lambda: _write_results(trainer, finished, directory, data.fingerprints))
    return finished


def _identify_training_function(session: Session) -> Identity:
    """Hash what the weights and recipe omit: the model's computation and the user's code."""
    model = session.model
    code = hash_user_code([session.recipe, session.threat])
    identity: Identity = {f"{FUNCTION_PREFIX}{k}, in an option": v for k, v in code.items()}
    sample = session.train.spread().to(model.device)
    return identity | identify_function(model, sample, training=True)


def _require_same_on_ranks(ranks: Ranks, record: RunRecord) -> None:
    """Compare the data and options. Weights may differ, as the main process broadcasts its own."""
    data = {name: value for name, value in record.digests.items() if "data" in name}
    ranks.require_equal_values(data | record.recipe)


def _resume_training(trainer: Trainer, directory: Path) -> None:
    ranks = trainer.session.ranks
    exists = ranks.gather((directory / RESUME_FILE).exists())
    if any(exists) and not exists[0]:
        raise CasemateError(
            f"The checkpoint in {directory} is on the machine of process {exists.index(True)}, "
            "but only process 0 reads it; give that machine --node-rank 0, or move the directory."
        )
    if state := ranks.run_on_main(lambda: read_checkpoint(directory)):
        with translate_read_errors(directory / RESUME_FILE):
            trainer.load_state_dict(state)


def _load_best_weights(session: Session, directory: Path) -> StateTree:
    load_stored_weights(session.model.module, directory / WEIGHTS_FILES["best"])
    # The process may have been killed after finishing, before it deleted the checkpoint.
    (directory / RESUME_FILE).unlink(missing_ok=True)
    return session.networks.copy_weights()


def _write_results(
    trainer: Trainer, record: RunRecord, directory: Path, fingerprints: dict[str, Tensor]
) -> None:
    """Write the run's files, and mark it as finished only after all of them are written."""
    session = trainer.session
    replace(record, finished=False).write(directory)
    write_tensors(directory / FINGERPRINTS_FILE, fingerprints)
    best = session.networks.copy_weights()
    for checkpoint, weights in (("last", trainer.final_weights), ("best", best)):
        session.networks.load_weights(weights)
        save_weights(session.model.module, directory / WEIGHTS_FILES[checkpoint])
    record.write(directory)
    (directory / RESUME_FILE).unlink(missing_ok=True)


def _finalise_record(session: Session, record: RunRecord, history: History) -> RunRecord:
    if history.best_epoch and are_labels(session.validation.targets):
        _check_learning(session, history)
    for event in history.events:
        if event.id in ("diverged", "no-learning") and session.ranks.is_main:
            package = str(Path(__file__).parent)
            warnings.warn(event.message, RuntimeWarning, skip_file_prefixes=(package,))
    return replace(record, history=history, finished=True)


def _check_learning(session: Session, history: History) -> None:
    """Add an event if the model is near constant, which would look perfectly robust."""
    clean = history.epochs[history.best_epoch - 1].metrics.get("clean")
    chance = compute_majority_accuracy(session.validation, session.recipe.validation_weights)
    if clean is not None and clean < chance + MIN_GAIN_OVER_CHANCE * (1 - chance):
        message = (
            f"The model has not learned: its clean validation accuracy is {clean:.0%}, and a "
            f"constant prediction gets {chance:.0%}; try more epochs, a smaller threat, "
            "another learning rate or class weights."
        )
        history.events.append(Event("no-learning", history.best_epoch, message))
