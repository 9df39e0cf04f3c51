"""`Report`, the public result of an audit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from casemate.data.audio.reading import AudioSchema
from casemate.data.duplicates import compute_design_effect
from casemate.data.examples import Examples
from casemate.engine.history import History
from casemate.errors import CasemateError
from casemate.evaluation.result import AuditResult, Finding
from casemate.reports.audit import analysis
from casemate.reports.audit.file_format import FORMAT
from casemate.reports.audit.page import render_examples_page, render_page
from casemate.reports.audit.previews import PreviewInputs
from casemate.reports.audit.record import AuditRecord, DetectionRecord
from casemate.reports.audit.record_builder import build_audit_record, build_training_record
from casemate.reports.audit.text import format_summary
from casemate.reports.base import BaseResult
from casemate.reports.example_files import convert_adversarial_rows
from casemate.reports.rendering import formatting
from casemate.reports.rendering.formatting import format_count, format_interval, format_percent

HTML_FILE = FORMAT.html_file


class Report(BaseResult[AuditRecord]):
    """The result of an audit. `audit` returns one, and `Report.load` loads a saved one."""

    _format = FORMAT

    def __init__(
        self, record: AuditRecord, result: AuditResult | None = None, inputs: Any = None
    ) -> None:
        super().__init__(record)
        self._result = result
        self._preview_inputs: PreviewInputs | None = inputs

    @classmethod
    def from_result(cls, result: AuditResult, examples: Examples, *, title: str = "") -> Self:
        """Build the report of `result`, whose rows are `examples`."""
        if not len(examples) == len(result.robust) > 0:
            raise CasemateError(
                f"The result has {len(result.robust)} rows and there are {len(examples)} "
                "examples; give the examples that were audited, at least one."
            )
        record = build_audit_record(result, examples.classes, title)
        redundancy = compute_design_effect(examples.compute_duplicate_keys())
        record = replace(record, redundancy=redundancy)
        if isinstance(examples.schema, AudioSchema):
            record = replace(record, inputs=replace(record.inputs, rate=examples.schema.rate))
        return cls(record, result, PreviewInputs(result, examples))

    def including(
        self,
        *,
        baselines: Mapping[str, "Report"] | None = None,
        history: History | None = None,
        title: str = "",
    ) -> Self:
        """Return a copy of the report with more to show.

        Args:
            baselines: Other models' reports by name, whose accuracies appear beside this one's.
            history: The history of the run that trained the model.
            title: A new title.
        """
        by_name = {baseline.name: baseline for baseline in self._record.baselines}
        for name, other in (baselines or {}).items():
            by_name[str(name)] = other._record.as_baseline(str(name))
        training = self._record.training if history is None else build_training_record(history)
        record = replace(self._record, baselines=list(by_name.values()), training=training)
        record = replace(record, title=str(title) or record.title)
        return type(self)(record, self._result, self._preview_inputs)

    @property
    def clean_accuracy(self) -> float:
        return self._record.clean.value

    @property
    def robust_accuracy(self) -> float:
        """The fraction that is correct and unbroken: an upper bound, unless the audit timed out."""
        return self._record.robust.value

    @property
    def balanced_clean_accuracy(self) -> float:
        """The mean clean recall of the classes that have examples."""
        return analysis.compute_balanced_accuracy(self._record)[0]

    @property
    def balanced_robust_accuracy(self) -> float:
        """The mean recall under attack of the classes that have examples."""
        return analysis.compute_balanced_accuracy(self._record)[1]

    @property
    def class_recall(self) -> dict[int, tuple[float, float]]:
        """By label, each class's recall: clean, and under attack."""
        recalls = analysis.compute_class_recalls(self._record)
        return {label: (row.clean.value, row.robust.value) for label, row in recalls.items()}

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `robust_accuracy`."""
        return self._record.robust.interval

    @property
    def robust(self) -> Tensor:
        """A mask of the examples that are correct and unbroken, in order."""
        return torch.tensor(self._record.examples.robust)

    @property
    def untested(self) -> Tensor:
        """A mask of the `robust` examples that the threat cannot change and accuracy excludes."""
        columns = self._record.examples
        return torch.tensor(columns.untested or [False] * len(columns.label))

    @property
    def naive_accuracy(self) -> float | None:
        """Accuracy under an attack that ignores the defence; None if there is no defence."""
        return self._get_alternative_accuracy("naive")

    @property
    def vote_accuracy(self) -> float | None:
        """For a random model, accuracy under attack if it answered by a vote of many draws."""
        return self._get_alternative_accuracy("vote")

    @property
    def resubmission_accuracy(self) -> float | None:
        """For a random model, the fraction that stays correct when an attack is sent ten times."""
        return self._get_alternative_accuracy("resubmitted")

    @property
    def detection(self) -> DetectionRecord | None:
        """For a pipeline with detectors: false positives, rejections by detector and ROC curves."""
        return self._record.detection

    def _get_alternative_accuracy(self, name: str) -> float | None:
        row = analysis.compute_alternative_accuracies(self._record).get(name)
        return row.robust.value if row else None

    @property
    def distances(self) -> Tensor | None:
        """The smallest adversarial perturbation found for each example, if it was requested."""
        if self._result is not None:
            return self._result.distances
        stored = self._record.examples.distance
        if stored is None:
            return None
        return torch.tensor([torch.inf if distance is None else distance for distance in stored])

    @property
    def findings(self) -> list[Finding]:
        return list(self._record.findings)

    @property
    def reliable(self) -> bool:
        """False where a critical finding undermines the figure."""
        return self._record.reliable

    @property
    def adversarial(self) -> Any:
        """The worst input found for each example, in the data's units and container type."""
        inputs, convert = self.outcome.adversarial, self.outcome.to_given_units
        if not isinstance(inputs, Tensor):
            return inputs
        inputs = convert(inputs) if convert else inputs
        examples = self._preview_inputs.examples if self._preview_inputs else None
        if examples is None or examples.table is None:
            return inputs
        return convert_adversarial_rows(examples.take(torch.arange(len(examples))), inputs.cpu())

    @property
    def outcome(self) -> AuditResult:
        if self._result is None:
            raise CasemateError("A saved report has no attacked inputs; run the audit again.")
        return self._result

    def summary(self) -> str:
        return format_summary(self._record)

    def __repr__(self) -> str:
        record = self._record
        return (
            f"<Report{'' if self.reliable else ' (UNRELIABLE)'}: "
            f"clean {format_percent(self.clean_accuracy)}, "
            f"robust {format_percent(self.robust_accuracy)} ({format_interval(record.robust)}) "
            f"under {formatting.escape_unprintable(record.threat.name)}, "
            f"{format_count(record.clean.total, 'example')}, "
            f"{format_count(len(record.findings), 'finding')}>"
        )

    def _merge_additions(self, stored: AuditRecord) -> dict[str, Any]:
        return {"baselines": stored.baselines, "training": stored.training}

    def _render_page(self) -> str:
        return render_page(self._get_full_record())

    def _render_files(self) -> dict[str, str]:
        examples = FORMAT.render_example_files(self._get_full_record(), render_examples_page)
        return super()._render_files() | examples

    def _get_full_record(self) -> AuditRecord:
        """Return the record with its names and previews, which are built on first use."""
        if self._preview_inputs is not None and not self._record.exhibits:
            columns = replace(self._record.examples, name=self._preview_inputs.list_names())
            exhibits = self._preview_inputs.build_previews()
            self._record = replace(self._record, examples=columns, exhibits=exhibits)
        return self._record
