"""`predict`: classify new files with a run's model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.reading import get_reader_options, read_unlabelled
from casemate.data.standardisation import convert_to_input_units
from casemate.defenses import Pipeline
from casemate.defenses.detectors.base import DEFAULT_FALSE_POSITIVE_RATE
from casemate.defenses.pipeline.factory import DetectorSpec, StageSpec
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.models.execution.copying import copy_module
from casemate.models.model_io import ModelIO, get_model_io
from casemate.runs.run import CheckpointName, Run, open_run
from casemate.runtime.device import select_device, use_exact_arithmetic
from casemate.runtime.progress import show_progress
from casemate.runtime.randomness import fork_global_rng
from casemate.workflows.audit.target import fit_defenses

BATCH_SIZE = 64

LogitsAndRejections = tuple[Tensor, dict[str, Tensor]]
"""Logits, and for each detector a mask of the inputs that it rejects."""


@dataclass(frozen=True)
class FilePrediction:
    """One input's class `number`, with its name (`label`) and softmax `confidence`.

    `refused_by` names the detectors that rejected the input, whose label is then unreliable.
    """

    file: str
    label: str
    number: int
    confidence: float
    refused_by: tuple[str, ...] = ()


def predict(
    run: Run | str | PathLike[str],
    files: str | PathLike[str] | Iterable[str | PathLike[str]],
    *,
    model: torch.nn.Module | str | None = None,
    checkpoint: CheckpointName = "best",
    purify: Sequence[StageSpec] = (),
    detect: Sequence[DetectorSpec] = (),
    false_alarms: float = DEFAULT_FALSE_POSITIVE_RATE,
    fit_data: Any = None,
    device: str | None = None,
) -> list[FilePrediction]:
    """Classify files, prepared as the run's training data was.

    Args:
        run: A run, or its directory.
        files: Files of the run's kind: images, .npz, recordings, texts or tables; or directories.
        model: The model class as file.py:Class, if the run was trained on a custom one.
        checkpoint: best, which is the last epoch unless an earlier one validated significantly
            better; or last.
        purify: Stages to put in front of the model, in order.
        detect: Detectors that may reject an input.
        false_alarms: The combined false-positive rate of the detectors on clean inputs.
        fit_data: The data to fit purifiers and detectors on; by default the run's training split.
        device: Where to run; by default the fastest device present.
    """
    target_device, is_open = select_device(device), isinstance(run, Run)
    run = run if isinstance(run, Run) else open_run(run, model, checkpoint=checkpoint)
    raw = read_unlabelled(files, geometry=run.geometry, schema=run.schema)
    if not run.schema and raw.input_shape != run.input_shape:
        raise CasemateError(
            f"{raw.describe_example(0)} has shape {raw.input_shape}; give inputs of shape "
            f"{run.input_shape}, like those that the run was trained on."
        )
    module = (copy_module(run.model) if is_open else run.model).to(target_device)
    model_io = get_model_io(module) or run.model_io
    bounds = run.threat.input_bounds if run.threat else (0.0, 1.0)
    examples, _ = convert_to_input_units(raw, bounds, model_io.standardisation)
    if purify or detect:
        module = Pipeline(module, purify, detect, false_alarms=false_alarms)
        fit_defenses(module, fit_data, run, get_reader_options(run), run.threat)
    names, predictions = run.classes or (), []
    with (
        fork_global_rng(run.seed, target_device),
        use_exact_arithmetic(),
        torch.no_grad(),
        show_progress("Predicting", len(examples)) as advance,
    ):
        sample = next(examples.iterate_batches(2)).to(target_device)
        predict_batch = _build_predictor(module, sample, model_io)
        for batch in examples.iterate_batches(BATCH_SIZE):
            logits, rejections = predict_batch(batch.to(target_device))
            confidences, numbers = (values.tolist() for values in logits.softmax(-1).max(-1))
            for row, number in enumerate(numbers):
                file = examples.describe_example(int(batch.index[row]))
                label = names[number] if number < len(names) else str(number)
                detectors = tuple(name for name, mask in rejections.items() if mask[row])
                predictions.append(FilePrediction(file, label, number, confidences[row], detectors))
            advance(len(batch))
    return predictions


def _build_predictor(
    module: torch.nn.Module, sample: Batch, model_io: ModelIO
) -> Callable[[Batch], LogitsAndRejections]:
    if isinstance(module, Pipeline):
        return partial(_predict_with_pipeline, module)
    classifier = Classifier(module, sample, prepare=model_io.prepare, select=model_io.select)
    return lambda batch: (classifier.logits(batch).cpu(), {})


def _predict_with_pipeline(pipeline: Pipeline, batch: Batch) -> LogitsAndRejections:
    result = pipeline.predict(batch.x, batch.lengths)
    return result.logits.cpu(), {name: mask.cpu() for name, mask in result.refused_by.items()}
