"""Robust accuracy as a function of the threat's budget (epsilon)."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from numbers import Real
from typing import Any

from torch import Tensor

from casemate.errors import CasemateError, require_number
from casemate.evaluation.attack_state import ProgressCallback
from casemate.evaluation.group import reattack_group
from casemate.evaluation.model_analysis import ModelAnalysis
from casemate.evaluation.result import CurvePoint, ExampleResults
from casemate.runtime.rows import find_true_indices
from casemate.threats import AddOnly, ByColumn, Patch, Snr, Threat, WordSwap
from casemate.threats.tabular.constraints import ANY, FIXED, parse_budget

DEFAULT_FACTORS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0)

CurveOption = bool | tuple[float, ...]
"""Whether to measure at `DEFAULT_FACTORS`, or else the budgets to measure at."""


def parse_curve(curve: Any, threat: Threat) -> CurveOption:
    """Validate `curve` for `threat`: a bool, a budget, or a sequence or array of budgets."""
    curve = curve.tolist() if hasattr(curve, "tolist") else curve
    if curve is None or isinstance(curve, bool):
        return bool(curve)
    is_scalar = isinstance(curve, str) or not isinstance(curve, Iterable)
    budgets: list[Any] = [curve] if is_scalar else list(curve)
    for budget in budgets:
        require_number("A budget in curve", budget)
        compute_budget_factor(threat, budget)
    return tuple(sorted(set(map(float, budgets)))) or False


def compute_budget_factor(threat: Threat, budget: float) -> float:
    """Return the argument of `threat.scaled` that gives `budget`, in the threat's unit."""
    if isinstance(threat, Snr):
        return float(10 ** ((threat.db - budget) / 20))
    field_names = {WordSwap: "words", AddOnly: "count", Patch: "size"}
    base_budget = getattr(threat, field_names.get(type(threat), "eps"), None)
    if isinstance(threat, ByColumn):
        base_budget = _get_column_budget(threat)
    if not isinstance(base_budget, Real) or not base_budget or threat.scaled(1.0) is None:
        raise CasemateError(
            f"curve lists the budget {budget:g}, but the threat {threat} has no single positive "
            "budget to replace; give curve=True for multiples of the threat."
        )
    return budget / float(base_budget)


def _get_column_budget(threat: ByColumn) -> float | None:
    """Return the single number that scales: the default budget (5% as 0.05), or `most`."""
    if any(budget not in (ANY, FIXED) for _, budget in threat.budgets):
        return None
    if threat.budget in (ANY, FIXED):
        return threat.most and threat.most * threat.factor
    down, up = parse_budget(threat.budget, span=1.0)
    return up * threat.factor if up and up == down and threat.most is None else None


def measure_accuracy_curve(
    analysis: ModelAnalysis,
    curve: CurveOption,
    results: ExampleResults,
    on_progress: ProgressCallback,
    example_indices: Tensor,
) -> list[CurvePoint]:
    """Measure `curve` on `example_indices`, starting from the audit's `results`.

    Only examples whose verdict is not implied by a neighbouring budget are attacked.
    Raises `AuditTimeoutError` if `on_progress` does.
    """
    threat, config, batch = analysis.threat, analysis.config, analysis.load_batch(example_indices)
    if threat.scaled(1.0) is None:
        return []
    factors = list(DEFAULT_FACTORS)
    if isinstance(curve, tuple):
        factors = sorted(compute_budget_factor(threat, budget) for budget in curve)
        config = replace(config, distances=False)
    else:
        config = config.copy_with_quick_effort()

    def find_survivors(factor: float, undecided: Tensor) -> Tensor:
        survived, indices = undecided.clone(), find_true_indices(undecided)
        if len(indices) and (scaled := threat.scaled(factor)):
            subset = batch.select(indices.to(batch.device))
            columns = reattack_group(analysis, subset, scaled, config, on_progress)
            survived[indices] = columns["robust"]
        return survived

    correct, robust = results.correct[example_indices], results.robust[example_indices]
    robust_by_factor = {0.0: correct, 1.0: robust}
    larger_factors = [factor for factor in factors if factor > 1]
    smaller_factors = [factor for factor in reversed(factors) if 0 < factor < 1]
    for previous, factor in pairwise([1.0, *larger_factors]):
        robust_by_factor[factor] = find_survivors(factor, robust_by_factor[previous])
    for previous, factor in pairwise([1.0, *smaller_factors]):
        implied = robust_by_factor[previous]
        robust_by_factor[factor] = implied | find_survivors(factor, correct & ~implied)
    # Several factors can round to the same integer budget; keep the smallest.
    points: dict[str, CurvePoint] = {}
    for factor in factors:
        name, accuracy = str(threat.scaled(factor)), float(robust_by_factor[factor].float().mean())
        points.setdefault(name, CurvePoint(factor, name, accuracy, len(batch)))
    return list(points.values())
