"""Writing and verifying exported files, and finding the stages that cause a failure."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from casemate.data.batch import Batch
from casemate.defenses.pipeline.core import Pipeline
from casemate.errors import CasemateError, summarise_error
from casemate.exporting.formats import FORMATS
from casemate.exporting.inference import InferenceModule, to_arguments
from casemate.exporting.metadata import describe_signature
from casemate.exporting.tracing import suppress_output, trace_module
from casemate.exporting.verification import ExportCheck, build_verifier, is_stochastic
from casemate.models.stages import Stage, list_stages
from casemate.registry import get_registered_id
from casemate.runtime.files import find_disk_full_error

MAX_REASON_LENGTH = 160


class ExportError(Exception):
    """A failed export. `format` is the format that failed, or None if tracing did."""

    def __init__(self, format: str | None, reason: str) -> None:
        super().__init__(reason)
        self.format, self.reason = format, reason


@dataclass(frozen=True)
class ExportJob:
    """An export into the temporary `directory`, with `metadata` that the graph does not hold."""

    directory: Path
    formats: Sequence[str]
    tolerance: float
    metadata: dict[str, Any]

    def write_and_verify(
        self, module: InferenceModule, batch: Batch
    ) -> tuple[dict[str, Any], dict[str, ExportCheck]]:
        """Write `module` and verify it on `batch`. Return the embedded metadata and the checks."""
        sample = batch.select(slice(8))
        with _translate_errors(None):
            takes_lengths, is_random = module.needs_lengths(sample), is_stochastic(module, batch)
            inputs = to_arguments(sample)[: 1 + takes_lengths]
            description = describe_signature(inputs, module(*inputs), is_random) | self.metadata
            program = trace_module(module, inputs)
            check = build_verifier(module, batch, takes_lengths, is_random, self.tolerance)
        checks = {}
        for name in self.formats:
            with _translate_errors(name):
                path = self.directory / FORMATS[name].file
                FORMATS[name].write(program, description, path)
                checks[name] = check(FORMATS[name].open(path))
        return description, checks

    def build_error(self, failure: ExportError, model: nn.Module, batch: Batch) -> CasemateError:
        """Explain `failure`, naming the parts of `model` that fail to export on `batch`."""
        if isinstance(model, Pipeline):
            failures = list(self._find_failing_parts(model, batch))
            failures = failures or [("the pipeline as a whole", failure)]
        else:
            stages = ", ".join(dict.fromkeys(map(get_registered_id, list_stages(model))))
            name = f"the model, with its stages {stages}," if stages else "the model"
            failures = [(name, failure)]
        parts = []
        for name, error in failures:
            destination = f" to {FORMATS[error.format].title}" if error.format else ""
            parts.append(f"{name} cannot be exported{destination} ({error.reason})")
        failed = {error.format for _, error in failures}
        remedy = "serve it with cm.load, or export without it"
        if None not in failed and (rest := [name for name in FORMATS if name not in failed]):
            remedy = f"try formats={rest} (--formats {' '.join(rest)}), or serve it with cm.load"
        return CasemateError(f"Nothing was written, as {', and '.join(parts)}; {remedy}.")

    def _find_failing_parts(
        self, pipeline: Pipeline, batch: Batch
    ) -> Iterator[tuple[str, ExportError]]:
        """Add stages to the classifier one at a time, and yield each that fails to export."""
        batches = [batch]
        for stage in pipeline.purifiers:
            x = batches[-1].x
            batches.append(replace(batch, inputs=stage(x.clone()) if stage.acts_on_inputs else x))

        def try_export(
            purifiers: list[Stage], guards: list[Stage], inputs: Batch
        ) -> ExportError | None:
            candidate = pipeline.replace_purifiers(purifiers)
            candidate.guards = nn.ModuleList(guards)
            try:
                self.write_and_verify(InferenceModule(candidate, inputs), inputs)
            except ExportError as error:
                return error
            return None

        if failure := try_export([], [], batches[-1]):
            yield "the classifier", failure
            return
        exportable: list[Stage] = []
        for index, stage in reversed(list(enumerate(pipeline.purifiers))):
            if not (failure := try_export([stage, *exportable], [], batches[index])):
                exportable.insert(0, stage)
                continue
            yield f"the stage {get_registered_id(stage)}", failure
            if batches[index].x.shape != batches[index + 1].x.shape:
                return
        for detector in pipeline.detectors:
            if failure := try_export(exportable, [detector], batch):
                yield f"the detector {get_registered_id(detector)}", failure


@contextmanager
def _translate_errors(format: str | None) -> Iterator[None]:
    try:
        with suppress_output():
            yield
    except OSError:
        raise
    except Exception as error:  # Models, exporters and runtimes raise arbitrary types.
        if disk_error := find_disk_full_error(error):
            raise disk_error from None
        raise ExportError(format, _describe_error(error)) from error


def _describe_error(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, CasemateError):
        error = error.__cause__
    text = str(error) if isinstance(error, CasemateError) else summarise_error(error)
    if "DataDependent" in type(error).__name__ or "data-dependent" in text:
        return "what it runs depends on the values of its inputs"
    if ".numpy()" in text:
        return "it computes outside PyTorch"
    if "Constraints violated" in text:
        return "what it runs depends on the size of the batch"
    return text[:MAX_REASON_LENGTH].rstrip(". ")
