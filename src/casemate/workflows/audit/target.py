"""Loads the model, data and threat to audit or attack, from a run directory or from names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import nn

from casemate.data.examples import Examples
from casemate.data.reading import get_reader_options, read_splits
from casemate.data.standardisation import Standardisation
from casemate.data.text_files import read_text
from casemate.defenses.pipeline.core import Pipeline
from casemate.defenses.pipeline.factory import DetectorSpec, StageSpec
from casemate.errors import CasemateError, summarise_error
from casemate.registry import get_registered_id
from casemate.reports.audit.result import Report
from casemate.runs.run import CheckpointName, Run, open_run
from casemate.runtime.device import select_device
from casemate.threats import Threat
from casemate.workflows.attack import SavedExamples, save_examples
from casemate.workflows.audit.api import audit
from casemate.workflows.inputs.data_reading import SizeOption
from casemate.workflows.inputs.job_identity import get_job_directory
from casemate.workflows.inputs.resolution import ModelSource, resolve_model


@dataclass(frozen=True)
class AuditTarget:
    """A model with its examples and threat.

    Attributes:
        run: The run that the model came from, if it came from one.
        title: The report's title.
    """

    model: nn.Module
    examples: Examples
    threat: Threat
    run: Run | None = None
    title: str = ""

    @classmethod
    def from_source(
        cls,
        model: ModelSource,
        data: Any = None,
        threat: Threat | str | None = None,
        **options: Any,
    ) -> Self:
        """Resolve `model`, `data` and `threat`; `options` are those of `resolve_model`."""
        resolved = resolve_model(model, data, threat, **options)
        threat = resolved.require_threat()
        return cls(resolved.model, resolved.examples, threat, resolved.run, resolved.title)

    def add_defenses(
        self,
        purify: Sequence[StageSpec],
        detect: Sequence[DetectorSpec],
        fit_data: Any,
        **options: Any,
    ) -> Self:
        """Wrap the model in `purify` and `detect`, fitted to `fit_data` or to the run's data."""
        pipeline = Pipeline(self.model, purify, detect, **options)
        fit_defenses(pipeline, fit_data, self.run, get_reader_options(self.examples), self.threat)
        names = ", ".join(map(get_registered_id, [*pipeline.detectors, *pipeline.purifiers]))
        return replace(self, model=pipeline, title=f"{self.title}, behind {names}")

    def run_audit(self, **options: Any) -> Report:
        options["title"] = options.get("title") or self.title
        return audit(self.model, self.examples, self.threat, **options)

    def save_examples(self, out: str | PathLike[str], **options: Any) -> SavedExamples:
        options["device"] = str(select_device(options.get("device")))
        return save_examples(self.model, self.examples, self.threat, out, **options)

    def get_audit_directory(self, parent: Path, label: str, options: Mapping[str, Any]) -> Path:
        """Return the directory under `parent` that is unique to this target and `options`."""
        return get_job_directory(parent, label, self.examples, self.model, self.threat, options)


def fit_defenses(
    pipeline: Pipeline,
    data: Any,
    run: Run | None,
    read_options: Mapping[str, Any],
    threat: Threat | None,
) -> None:
    """Fit `pipeline` for `threat` to `data`, read with `read_options`, or to the `run`'s data."""
    if data is not None:
        pipeline.fit(read_splits(data, **read_options), threat)
    elif not pipeline.is_ready and run:
        pipeline.fit(run.read_splits(), threat)
    elif not pipeline.is_ready:
        name = pipeline.unfitted_names[0]
        raise CasemateError(f"{name} learns from training data; give --fit-data.")


def load_audit_target(
    run: str | PathLike[str] | None = None,
    *,
    model: str | None = None,
    model_options: Mapping[str, Any] | None = None,
    weights: str | PathLike[str] | None = None,
    data: str | PathLike[str] | None = None,
    threat: Threat | str | None = None,
    label: str | None = None,
    text: str | None = None,
    classes: Sequence[str] = (),
    size: SizeOption | None = None,
    crop: float = 1.0,
    sample_rate: int | None = None,
    checkpoint: CheckpointName = "best",
    select: int | str | None = None,
    standardisation: Standardisation | None = None,
) -> AuditTarget:
    """Open a run, or build a named model for some data.

    Args:
        run: A run directory. Its test split and threat are used unless others are given.
        model: A name such as timm:resnet18 or net.py:Net. With a run, only your own class.
        model_options: The options of that model.
        weights: A state_dict, a checkpoint or safetensors. net.pt:ema picks one set of several.
        data: A directory of class directories, a file or a name. Of several splits, the test split.
        threat: The threat model, such as linf:8/255.
        label: The column of labels, in a file of texts or a table.
        text: The column of texts, where that is ambiguous; none to read a table.
        classes: The model's class names in order, where the data lacks some or sorts otherwise.
            A file with a name on each line also works.
        size: The model's input size for image files: one side, or height and width.
        crop: The fraction of an image that is kept: 0.875 for Resize(256) and CenterCrop(224).
        sample_rate: The model's sample rate in Hz.
        checkpoint: A run's weights: best, which is the last epoch unless an earlier one validated
            significantly better; or last.
        select: The key or index of the scores, if the model has several outputs.
        standardisation: The mean and std that the weights were trained with.
    """
    if run is not None:
        if weights or classes or model_options or size is not None or crop != 1:
            raise CasemateError(
                "A run has its own weights, classes, size and model options; leave those out, or "
                "the run."
            )
        opened = open_run(run, model, checkpoint=checkpoint)
        return AuditTarget.from_source(
            opened, data, threat, label=label, text=text, sample_rate=sample_rate
        )
    if model is None or data is None or threat is None:
        flags = {"--model": model, "--data": data, "--threat": threat}
        missing = ", ".join(name for name, value in flags.items() if value is None)
        raise CasemateError(f"Arguments are missing; give a run directory, or {missing}.")
    return AuditTarget.from_source(
        model,
        data,
        threat,
        mean=standardisation and standardisation.mean,
        std=standardisation and standardisation.std,
        select=select,
        classes=_read_class_names(classes),
        size=size,
        crop=crop,
        sample_rate=sample_rate,
        label=label,
        text=text,
        weights=weights,
        model_options=model_options,
    )


def _read_class_names(classes: Sequence[str]) -> Sequence[str]:
    if len(classes) != 1:
        return classes
    try:
        lines = read_text(Path(classes[0]).expanduser()).splitlines()
    except (OSError, CasemateError) as error:
        raise CasemateError(
            f"Cannot read class names from {classes[0]} ({summarise_error(error)}); give two or "
            "more names, or a file with one on each line."
        ) from error
    return [line.strip() for line in lines if line.strip()]
