"""`Comparison`, the public result of `compare`, and the format of comparison.json."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

from casemate.errors import CasemateError, require_choice
from casemate.reports.base import BaseResult
from casemate.reports.comparison import statistics, text
from casemate.reports.comparison.page import render_comparison
from casemate.reports.comparison.record import ComparisonRecord, Row
from casemate.reports.comparison.statistics import Difference
from casemate.reports.rendering import formatting
from casemate.reports.serialisation import RecordFormat, get_timestamp, get_versions
from casemate.runtime.output_directory import OutputConflictError


def _compute_accuracy_table(record: ComparisonRecord) -> dict[str, dict[str, float]]:
    """Return the accuracies in `record` by row name, and then by measured column."""
    table = {}
    for row in record.rows:
        accuracies = {column: record.compute_accuracy(row, column) for column in record.columns}
        table[row.name] = {column: a.value for column, a in accuracies.items() if a}
    return table


def _compute_headline(record: ComparisonRecord) -> dict[str, Any]:
    reliable = {row.name: row.is_reliable() for row in record.rows}
    return {"accuracy": _compute_accuracy_table(record), "reliable": reliable}


def _compute_extras(record: ComparisonRecord) -> dict[str, Any]:
    differences = statistics.compute_differences(record)
    return {"differences": [asdict(d) | {"real": d.real} for d in differences]}


# The record validates itself, as users also build rows.
FORMAT = RecordFormat(
    "comparison", ComparisonRecord, lambda _: None, _compute_headline, _compute_extras
)


class Comparison(BaseResult[ComparisonRecord]):
    """Several models under several threats. A column is `clean`, a threat's name or `union`."""

    _format = FORMAT

    @classmethod
    def of(
        cls,
        rows: Iterable[Row],
        *,
        title: str = "",
        threats: Mapping[str, str] | None = None,
        facts: Mapping[str, str] | None = None,
    ) -> Self:
        """Compare rows that were measured in any way, on the same examples in the same order.

        Args:
            rows: From `Row.of`, or the `rows` of other comparisons.
            title: What is compared.
            threats: A description for each threat's name, in the order of the columns.
            facts: How the rows were measured, as a sentence for each label.
        """
        rows = list(rows)
        threats = threats or {name: "" for row in rows for name in row.robust}
        threats, facts = ({str(k): str(v) for k, v in (d or {}).items()} for d in (threats, facts))
        stamp = get_timestamp(), get_versions()
        return cls(ComparisonRecord(str(title), *stamp, threats, facts, rows))

    @property
    def rows(self) -> list[Row]:
        return list(self._record.rows)

    @property
    def accuracy(self) -> dict[str, dict[str, float]]:
        """The accuracies by model name, and then by column."""
        return _compute_accuracy_table(self._record)

    @property
    def reliable(self) -> bool:
        """False where a critical finding undermines any figure."""
        return all(row.is_reliable() for row in self._record.rows)

    @property
    def differences(self) -> list[Difference]:
        """The difference of every pair in every column, with simultaneous 95% intervals."""
        return statistics.compute_differences(self._record)

    def difference(
        self, first: str, second: str, column: str | None = None, *, alone: bool = False
    ) -> Difference:
        """Return the accuracy of one model minus that of another, with its interval.

        Args:
            first, second: The names of the models.
            column: The column to compare; by default the last.
            alone: Omit the Bonferroni correction, as is valid for one comparison chosen in advance.
        """
        record, rows = self._record, {row.name: row for row in self._record.rows}
        column = record.columns[-1] if column is None else str(column)
        require_choice("The column", column, record.columns)
        for name in (first, second):
            require_choice("The model", name, rows)
            if record.get_probabilities(rows[name], column) is None:
                raise CasemateError(f"{name!r} has no figure for {column}; choose another column.")
        test_count = 1 if alone else max(1, statistics.count_comparisons(record))
        return statistics.compute_difference(record, rows[first], rows[second], column, test_count)

    def build_table(self) -> list[list[str]]:
        """Return the summary's table as strings: the headings, and then a row for each model."""
        return text.build_table(self._record, self.differences)

    def summary(self) -> str:
        return text.format_summary(self._record)

    def __repr__(self) -> str:
        record = self._record
        sizes = len(record.rows), len(record.threats), record.example_count
        counts = ", ".join(map(formatting.format_count, sizes, ("model", "threat", "example")))
        return f"<Comparison{'' if self.reliable else ' (UNRELIABLE)'}: {counts}>"

    def _contains_result(self, stored: ComparisonRecord) -> bool:
        """Return whether this has every figure of `stored`, perhaps with more rows or threats."""
        rows = {row.name: row for row in self._record.rows}
        return all(
            (row := rows.get(old.name)) is not None
            and row.clean == old.clean
            and all(row.robust.get(threat) == outcomes for threat, outcomes in old.robust.items())
            for old in stored.rows
        )

    def _merge_additions(self, stored: ComparisonRecord) -> dict[str, Any]:
        record, rows = self._record, {row.name: row for row in self._record.rows}
        added_rows = [old for old in stored.rows if old.name not in rows]
        has_added_figures = added_rows or stored.threats.keys() - record.threats.keys()
        for old in stored.rows:
            if (row := rows.get(old.name)) is None:
                continue
            if has_added_figures and row.clean != old.clean:
                raise OutputConflictError(
                    f"{FORMAT.json_file} has added rows or threats, and the clean results of "
                    f"{old.name!r} in it differ from this call's; choose another output directory."
                )
            robust, findings = old.robust | row.robust, old.findings | row.findings
            rows[old.name] = replace(row, note=old.note, robust=robust, findings=findings)
        threats = record.threats | stored.threats | record.threats  # This call's order and texts.
        facts = stored.facts | record.facts
        return {"rows": [*rows.values(), *added_rows], "threats": threats, "facts": facts}

    def _render_page(self) -> str:
        return render_comparison(self._record)
