"""Checks whether a table's robust accuracy depends on columns that the threat cannot change."""

import torch

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.data.tabular.raw_table import format_names
from casemate.data.tabular.schemas import TableSchema
from casemate.evaluation.result import Finding
from casemate.models.classifier import Classifier
from casemate.runtime.randomness import Randomness
from casemate.threats.base import Threat
from casemate.threats.tabular.column_lookup import resolve_table_schema
from casemate.threats.tabular.columns import ByColumn

SAMPLE_SIZE = 512
# The fraction of predictions that must change for the model to count as using some columns.
MIN_INFLUENCE = 0.02
# The immovable columns decide the class if they change this many times as many predictions.
DOMINANCE_RATIO = 4


def check_immovable_columns(model: Classifier, examples: Examples, threat: Threat) -> list[Finding]:
    """Return a finding if `model` uses columns that `threat` budgets for but cannot change.

    Columns that the threat declares fixed are the user's decision, and are not reported.
    """
    members = [member for member in threat.members if isinstance(member, ByColumn)]
    if not members:
        return []
    schema = resolve_table_schema(examples)
    batch = examples.spread(min(SAMPLE_SIZE, len(examples))).to(model.device)
    regions = [member.around(batch) for member in members]
    is_movable = torch.stack(
        [region.layout.sum_by_column((region.high > region.low).float()) > 0 for region in regions]
    ).any(0)
    budgeted = dict.fromkeys(n for member in members for n in member.list_unfrozen_columns(schema))
    movable = {name for name, free in zip(schema.names, is_movable.any(0), strict=True) if free}
    immovable = [name for name in budgeted if name not in movable]
    if not immovable:
        return []
    influence = _measure_influence(model, batch, schema, immovable)
    if influence < MIN_INFLUENCE:
        return []
    movable_influence = _measure_influence(model, batch, schema, list(movable))
    is_decisive = influence > DOMINANCE_RATIO * movable_influence
    message = (
        f"The threat {threat} cannot change {format_names(immovable)}: integers move in steps of "
        "1, and categories and dates need a budget of their own. Shuffling those columns changes "
        f"{influence:.0%} of the predictions, and the robust accuracy says nothing about them."
    )
    remedy = "Give each a budget, as in columns:5%:count=1:job=any, or declare it with fixed=NAME."
    return [Finding("immovable-columns", "critical" if is_decisive else "warning", message, remedy)]


def _measure_influence(
    model: Classifier, batch: Batch, schema: TableSchema, names: list[str]
) -> float:
    """Return the fraction of predictions that change when the columns `names` are shuffled."""
    is_shuffled = torch.zeros(schema.width, dtype=torch.bool, device=batch.device)
    for name, span in zip(schema.names, schema.column_slices, strict=True):
        is_shuffled[span] = name in names
    other = batch.select(Randomness(0, batch.device).permutation(len(batch)))
    # Cells without an encoding come with the source row, so shuffle the source rows.
    source = other if set(names) & set(schema.unencoded) else batch
    mixed = source.with_inputs(other.x.where(is_shuffled, batch.x))
    return float((model.scores(mixed).argmax(1) != model.scores(batch).argmax(1)).float().mean())
