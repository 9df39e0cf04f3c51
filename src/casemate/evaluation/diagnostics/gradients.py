"""Checks on small samples of whether the best surrogate's gradient is reliable."""

from dataclasses import replace

import torch
from torch import Tensor

from casemate.attacks.gradient.annealed_pgd import AnnealedPgd
from casemate.attacks.gradient.pgd import Fgsm
from casemate.attacks.problem import Problem
from casemate.attacks.verification import verify_candidates
from casemate.data.batch import Batch
from casemate.evaluation.attack_state import AttackState, create_state
from casemate.evaluation.diagnostics.rules import RULES, Diagnostics
from casemate.evaluation.effort import EFFORTS
from casemate.evaluation.search.budgeted import BudgetedSearch
from casemate.evaluation.search.plan import SearchPlan
from casemate.models.surrogate.heads import pad_binary_logits
from casemate.models.surrogate.smoothing import CONSTANT_SMOOTHING_FRACTION
from casemate.runtime.device import copy_to_host
from casemate.runtime.rows import compute_lp_norms, find_true_indices, flatten_examples, spread
from casemate.threats.balls import Ball, LinfBall

SAMPLE_SIZE = 8
LABEL_LEAKING_SAMPLE_SIZE = 64
NEIGHBOUR_COUNT = 4
NEIGHBOURHOOD_FRACTION = 0.01
MAX_STABLE_CHANGE = 0.1
CURVE_STEPS = 3
CURVE_FACTORS = (0.5, 8.0)

# Below this fraction of the inputs' norm, the effect of a perturbation is lost in rounding.
MIN_RELATIVE_RADIUS = 1e-4

BLEND_COUNT = 96
ATTACKED_COUNT = 32


def check_gradients_exist(problem: Problem, plan: SearchPlan, diagnostics: Diagnostics) -> None:
    """Count the examples of `problem` for which `plan` has no gradient, or a partial one."""
    sample = problem.select(slice(0, SAMPLE_SIZE))
    missing_count = len(sample) * (not plan.has_agreeing_gradient)
    # For a suspect model, the surrogate trials are the better test.
    if not plan.is_suspect:
        gradient = sample.slope(sample.region.sample(sample.random)).gradient
        missing_count = int((~flatten_examples(gradient).any(1)).sum())
    diagnostics.record_count("unavailable-gradients", missing_count, len(sample))
    partial_count = len(sample) * plan.is_gradient_partial
    diagnostics.record_count("partial-gradient", partial_count, len(sample))


def check_proxy_fidelity(state: AttackState, plan: SearchPlan, diagnostics: Diagnostics) -> None:
    """If only a proxy output has a gradient, count survivors in `state` that fool the proxy."""
    if plan.has_agreeing_output or not plan.best.surrogate.is_proxy:
        return
    indices = find_true_indices(state.is_robust)
    proxy = plan.best.replace_surrogate(is_aligned=False)
    problem = state.problem.select(indices).replace_model(proxy)
    is_fooled = problem.goal.reached(problem.value(state.best_point[indices]).outputs)
    diagnostics.record_count("surrogate-mismatch", int(is_fooled.sum()), len(indices))


def check_label_leaking(state: AttackState, diagnostics: Diagnostics) -> None:
    """Count the clean errors among the first examples of `state` that one FGSM step corrects."""
    is_error = ~state.is_included[:LABEL_LEAKING_SAMPLE_SIZE]

    def count_gain(is_selected: Tensor) -> int:
        sample = state.problem.select(find_true_indices(is_selected))
        points = torch.cat([sample.region.origin, Fgsm().run(sample)])
        clean, attacked = verify_candidates(sample.repeat(2), points).is_successful.chunk(2)
        return int(clean.sum() - attacked.sum())

    # The other examples can only lower the count, so they are attacked only if it is high.
    min_count = RULES["label-leaking"].min_count
    gain = count_gain(is_error) if is_error.sum() >= min_count else 0
    if gain >= min_count and not is_error.all():
        gain += count_gain(~is_error)
    diagnostics.record_count("label-leaking", max(0, gain), len(is_error))


def check_survivors(state: AttackState, diagnostics: Diagnostics, max_count: int) -> None:
    """Check `max_count` survivors in `state` for masking, with other radii and nearby points."""
    indices = find_true_indices(state.is_robust)
    order = state.problem.random.permute_on_host(len(indices))
    sample = state.problem.select(indices[order[:max_count]])
    ball = sample.region_as(Ball)
    span = compute_lp_norms(ball.high - ball.low, torch.inf)
    is_bounded, is_above_rounding = copy_to_host(
        span.isfinite().all() & (ball.high > ball.low).all(),
        (ball.radius > MIN_RELATIVE_RADIUS * compute_lp_norms(ball.origin, ball.p)).all(),
    )
    if is_bounded:
        box = LinfBall(ball.batch, span, ball.low, ball.high)
        _check_unbounded(sample.replace_region(box), diagnostics)
    if is_above_rounding and not sample.model.is_stochastic:
        masks = copy_to_host(_mark_flat_curves(sample, ball), _mark_unstable(sample, ball))
        for rule_id, mask in zip(("flat-curve", "unstable-loss"), masks, strict=True):
            diagnostics.record_count(rule_id, int(mask.sum()), len(sample))


def _check_unbounded(sample: Problem, diagnostics: Diagnostics) -> None:
    """Count failures of the search on `sample`, whose region allows every valid input."""
    state = create_state(sample)
    # Usually a few plain steps suffice, and the search has nothing left to do.
    pgd = AnnealedPgd(CURVE_STEPS, 0.0, first_step=0.5)
    state.submit_candidates(
        "unbounded", state.active_indices, pgd.run(sample, sample.region.origin)[0].point
    )
    BudgetedSearch(state, replace(EFFORTS["standard"], extension_count=0, hop_count=0)).run()
    diagnostics.record_count("unbounded-fails", state.robust_count, len(sample))


def _mark_flat_curves(sample: Problem, ball: Ball) -> Tensor:
    # A larger radius moves each unit further than it did in calibration.
    smoothing = sample.model.surrogate.smoothing / CONSTANT_SMOOTHING_FRACTION
    runs = [AnnealedPgd(CURVE_STEPS, smoothing * f, 1.0, exact=True) for f in CURVE_FACTORS]
    scaled = sample.repeat(len(runs))
    radius = torch.cat([ball.radius * factor for factor in CURVE_FACTORS])
    scaled = scaled.replace_region(scaled.region_as(Ball).replace_radius(radius))
    best, _ = AnnealedPgd.stack(runs, [len(sample)] * len(runs)).run(scaled, scaled.region.origin)
    small, large = best.margin.chunk(2)
    return (large <= small) & (large < 0)


def _mark_unstable(sample: Problem, ball: Ball) -> Tensor:
    nearby = ball.replace_radius(ball.radius * NEIGHBOURHOOD_FRACTION)
    points = [ball.origin, *(nearby.sample(sample.random) for _ in range(NEIGHBOUR_COUNT))]
    margins = torch.stack([sample.goal.margin(x) for x in sample.evaluate_stacked(points).outputs])
    change = (margins[1:] - margins[0]).abs().mean(0)
    return change > MAX_STABLE_CHANGE * margins[0].abs().mean()


@torch.no_grad()
def check_opaque_decision(state: AttackState, plan: SearchPlan, diagnostics: Diagnostics) -> None:
    """Count decisions near the boundary that no differentiable logits of `plan` explain."""
    if not (plan.has_external_ops and state.is_robust.any()):
        return
    problem, random = state.problem, state.problem.random
    clean = problem.region.batch
    first, second = random.integers(len(clean), (2, BLEND_COUNT))
    weights = random.uniform(clean.x.new_empty(BLEND_COUNT), 0.4, 0.6)
    blends = clean.select(first)
    blends = blends.with_inputs(blends.x.lerp(clean.x[second], spread(weights, blends.x)))
    attacked = problem.region.render(state.best_point).select(state.find_nearest(ATTACKED_COUNT))
    for batch in (blends, attacked):
        unexplained_count = _count_unexplained_decisions(plan, batch)
        diagnostics.record_count("opaque-decision", unexplained_count, len(batch))


def _count_unexplained_decisions(plan: SearchPlan, batch: Batch) -> int:
    model = plan.query_model
    heads = {candidate.surrogate.head for candidate in plan.surrogates}

    def find_unexplained(chunk: Batch) -> Tensor:
        logits, bridge = model.run_traced(chunk)
        trace = bridge.trace
        if not (trace.open_export_sizes and trace.inner_logits):
            return torch.zeros_like(chunk.targets, dtype=torch.bool)
        candidates = [*trace.inner_logits, *(head.compute_logits(trace) for head in heads if head)]
        decisions = [pad_binary_logits(x).argmax(1) for x in candidates if x is not None]
        return (torch.stack(decisions) != logits.argmax(1)).all(0)

    try:
        (is_unexplained,) = model.map_chunks(
            len(batch), lambda indices: [find_unexplained(batch.select(indices))]
        )
    except Exception:  # The model may raise on a blend, which is outside the threat.
        return 0
    return int(is_unexplained.sum())
