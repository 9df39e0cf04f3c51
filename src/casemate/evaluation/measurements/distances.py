"""The smallest perturbation that fools the model, for each example."""

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.black_box.hop_skip_jump import HopSkipJump
from casemate.attacks.minimum_norm.fmn import Fmn
from casemate.attacks.verification import verify_candidates
from casemate.evaluation.attack_state import AttackState, create_state
from casemate.evaluation.config import SEARCHABLE_REGIONS, AuditConfig
from casemate.evaluation.search.detector_evasion import run_adaptive_attacks
from casemate.evaluation.search.plan import SearchPlan
from casemate.runtime.device import copy_to_host
from casemate.runtime.rows import find_true_indices
from casemate.threats.balls import Ball, L2Ball, LinfBall

PROBE_COUNT = 8
INITIAL_REDUCTION = 0.1
GROWTH_FACTOR = 3


def measure_minimal_distances(
    state: AttackState, plan: SearchPlan, correct: Tensor, config: AuditConfig
) -> Tensor:
    """Return each distance in `state`: 0 where not `correct`, inf where none was found.

    Points found inside the threat are submitted to `state`, so that both results agree.
    """
    problem = state.problem
    ball = problem.region_as(Ball)
    distance = ball.compute_distance(state.best_point).cpu().where(state.error_rate == 1, torch.inf)
    distance = distance.where(correct, 0).float()

    def update_distances(indices: Tensor, points: Tensor) -> Tensor:
        subset = problem.select(indices)
        region = subset.region_as(Ball)
        length = region.compute_distance(points)
        result = verify_candidates(subset.replace_region(region.replace_radius(length)), points)
        length, is_successful, is_allowed = copy_to_host(
            length, result.is_successful, region.contains(points)
        )
        is_nearer = is_successful & (length < distance[indices])
        distance[indices[is_nearer]] = length[is_nearer].float()
        is_inside = is_nearer & is_allowed & state.is_active[indices]
        if is_inside.any():
            state.submit_candidates("minimal distance", indices[is_inside], points[is_inside])
        return is_nearer

    indices = find_true_indices(correct)
    if not len(indices):
        return distance
    minimiser = _select_minimum_norm_attack(ball, config)
    if minimiser:
        update_distances(indices, minimiser.run(problem.select(indices)))
    if isinstance(ball, SEARCHABLE_REGIONS) and not (minimiser and minimiser.knowledge == "labels"):
        # Minimisers stall where gradients mislead, so probe just inside each distance found.
        subset = problem.select(indices)
        ball = subset.region_as(Ball)
        reduction = torch.full_like(distance[indices], INITIAL_REDUCTION)
        for probe in range(PROBE_COUNT):
            grown = ball.radius.clamp_min(1e-3) * GROWTH_FACTOR ** (probe + 1)
            shrunk = (distance[indices] * (1 - reduction)).to(grown.device)
            radius = shrunk.where(shrunk.isfinite(), grown)
            trial = create_state(subset.replace_region(ball.replace_radius(radius)))
            run_adaptive_attacks(trial, plan, config.copy_with_quick_effort())
            is_nearer = update_distances(indices, trial.best_point)
            reduction = torch.where(is_nearer, (reduction * 2).clamp_max(0.5), reduction / 2)
            state.on_progress()
    return distance


def _select_minimum_norm_attack(ball: Ball, config: AuditConfig) -> Attack | None:
    if config.attack:
        return config.attack if config.attack.minimises_distance else None
    if config.knowledge == "white-box":
        return Fmn()
    return HopSkipJump() if isinstance(ball, LinfBall | L2Ball) else None
