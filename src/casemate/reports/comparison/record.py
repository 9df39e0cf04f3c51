"""The layout of comparison.json."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch

from casemate.errors import CasemateError, require_number
from casemate.evaluation.result import Finding
from casemate.reports.audit.record import AuditRecord
from casemate.reports.findings import has_no_critical_finding
from casemate.reports.proportion import Proportion

CLEAN, UNION = "clean", "union"
TRAINED_ON = "trained-on"


@dataclass(frozen=True)
class Row:
    """One model's probability of being correct on each example: 0 or 1, unless it is random.

    All rows follow one order of examples. A list that is shorter covers the first ones.

    Attributes:
        robust: By the name of the threat. One that is left out was not measured.
        note: Shown beside the name, to say how this row was measured.
        inference_seconds: For one example.
        findings: Those of the audits, by the name of the threat.
        recipe: A sentence on what the model is and how it was trained.
        redundancy: The design effect: the factor by which duplicate examples inflate a variance.
    """

    name: str
    clean: list[float]
    robust: dict[str, list[float]]
    note: str = ""
    training_seconds: float | None = None
    inference_seconds: float | None = None
    findings: dict[str, list[Finding]] = field(default_factory=dict)
    recipe: str = ""
    redundancy: float = 1.0

    def __post_init__(self) -> None:
        for column, outcomes in [(CLEAN, self.clean), *self.robust.items()]:
            if not outcomes or not all(0 <= outcome <= 1 for outcome in outcomes):
                raise _build_outcomes_error(self.name, column)
        require_number("redundancy", self.redundancy, 1, len(self.clean))
        # Convert to built-in types, or the saved file would not load.
        for name in ("training_seconds", "inference_seconds", "redundancy"):
            if (number := getattr(self, name)) is not None:
                require_number(name, number)
                object.__setattr__(self, name, float(number))
        for name in ("name", "note", "recipe"):
            object.__setattr__(self, name, str(getattr(self, name)))
        for threat, outcomes in self.robust.items():
            is_binary = {*self.clean, *outcomes} <= {0, 1}
            if is_binary and any(r > c for r, c in zip(outcomes, self.clean, strict=False)):
                raise CasemateError(
                    f"{self.name!r} is robust to {threat} on an example that it gets wrong when "
                    "clean; give `clean & survived`, both in the same order."
                )

    @classmethod
    def of(cls, name: str, clean: Any, robust: Mapping[Any, Any], **fields: Any) -> Self:
        """Build a row from tensors, arrays or lists of bools or probabilities.

        Args:
            name: The model's name.
            clean: The outcome on each clean example.
            robust: The outcomes under attack, by threat or by its name.
            fields: Other attributes of the row, such as `note`.
        """
        columns = {str(key): _parse_probabilities(name, key, robust[key]) for key in robust}
        return cls(name, _parse_probabilities(name, CLEAN, clean), columns, **fields)

    @classmethod
    def from_audits(cls, name: str, audits: Mapping[str, AuditRecord], **fields: Any) -> Self:
        """Build a row from the `audits` of one model on the same examples, by threat name."""
        first = next(iter(audits.values()))
        robust = {threat: audit.correct_probabilities[1] for threat, audit in audits.items()}
        findings = {threat: audit.findings for threat, audit in audits.items()}
        clean, redundancy = first.correct_probabilities[0], first.redundancy
        return cls.of(name, clean, robust, findings=findings, redundancy=redundancy, **fields)

    def list_findings(self, column: str) -> list[Finding]:
        """List the findings that apply to `column`. Only data leakage affects clean accuracy."""
        findings = [finding for group in self.findings.values() for finding in group]
        if column == CLEAN:
            return [finding for finding in findings if finding.id == TRAINED_ON]
        return findings if column == UNION else self.findings.get(column, [])

    def is_reliable(self, column: str = UNION) -> bool:
        return has_no_critical_finding(self.list_findings(column))


@dataclass(frozen=True)
class ComparisonRecord:
    """The layout of comparison.json. `threats` maps each threat's name to its description."""

    title: str
    created: str
    versions: dict[str, str]
    threats: dict[str, str]
    facts: dict[str, str]
    rows: list[Row]

    def __post_init__(self) -> None:
        validate_names([row.name for row in self.rows], list(self.threats))
        for row in self.rows:
            if unknown := row.robust.keys() - self.threats.keys():
                raise CasemateError(
                    f"{row.name!r} has figures for {min(unknown)!r}, which is not among the "
                    "threats; add it to them."
                )

    @property
    def columns(self) -> list[str]:
        """The column names. The last is the headline: the union, or the only threat."""
        return [CLEAN, *self.threats, *[UNION] * (len(self.threats) > 1)]

    @cached_property
    def example_count(self) -> int:
        return max(
            len(outcomes) for row in self.rows for outcomes in (row.clean, *row.robust.values())
        )

    def get_probabilities(self, row: Row, column: str) -> list[float] | None:
        """Return the outcomes of `row` in `column`, or None. The union is the worst per example."""
        if column == CLEAN:
            return row.clean
        if column != UNION:
            return row.robust.get(column)
        if len(row.robust) < len(self.threats):
            return None
        return [min(outcomes) for outcomes in zip(*row.robust.values(), strict=False)]

    def compute_accuracy(self, row: Row, column: str) -> Proportion | None:
        outcomes = self.get_probabilities(row, column)
        return None if outcomes is None else Proportion.from_probabilities(outcomes, row.redundancy)


def validate_names(models: Sequence[str], threats: Sequence[str]) -> None:
    """Raise `CasemateError` if `models` or `threats` is empty, or has blank or repeated names."""
    if not models or not threats:
        raise CasemateError("There is nothing to compare; give at least one model and one threat.")
    for kind, names in (("models", models), ("columns", [CLEAN, UNION, *threats])):
        if not all(name.strip() for name in names):
            raise CasemateError(f"One of the {kind} has an empty name; give it one.")
        for name in (name for name, count in Counter(names).items() if count > 1):
            raise CasemateError(f"Two {kind} are called {name!r}; give each a name of its own.")


def _parse_probabilities(name: str, column: object, values: Any) -> list[float]:
    try:
        outcomes = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise _build_outcomes_error(name, column) from error
    if outcomes.ndim != 1:
        raise _build_outcomes_error(name, column)
    return outcomes.tolist()


def _build_outcomes_error(name: str, column: object) -> CasemateError:
    return CasemateError(
        f"The {column} outcomes of {name!r} must be one bool or probability (0 to 1) per example."
    )
