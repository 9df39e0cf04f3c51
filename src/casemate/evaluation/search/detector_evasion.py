"""The search against detectors: first fool the classifier, then get that input accepted."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.black_box.square import Square
from casemate.attacks.goals import Misclassify
from casemate.attacks.gradient.annealed_pgd import AnnealedPgd
from casemate.attacks.gradient.detector_evasion import (
    JointAscent,
    MatchReference,
    search_line_to_origin,
)
from casemate.attacks.problem import Problem
from casemate.attacks.verification import generate_candidates
from casemate.evaluation.attack_state import AttackState, create_state
from casemate.evaluation.config import SEARCHABLE_REGIONS, AuditConfig
from casemate.evaluation.diagnostics.gradients import SAMPLE_SIZE
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.rejecting_classifier import RejectingClassifier
from casemate.evaluation.search.attack_sequence import check_chosen_attack, run_attacks
from casemate.evaluation.search.black_box import (
    TARGET_COUNT,
    build_targeted_problem,
    select_target_classes,
)
from casemate.evaluation.search.eot import MOMENTUM
from casemate.evaluation.search.plan import SearchPlan, limit_eot_samples
from casemate.registry import get_registered_id
from casemate.runtime.rows import find_true_indices

PointFinder = Callable[[Problem, Tensor], Tensor]
"""Maps a problem and the indices of its examples to one point per example."""

HINGE_WEIGHTS = (0.01, 0.1, 1.0, 10.0, 100.0)
LONG_RUN_FACTOR = 5
PROBE_COUNT = 16


def run_adaptive_attacks(
    state: AttackState,
    plan: SearchPlan,
    config: AuditConfig,
    diagnostics: Diagnostics | None = None,
) -> AttackState:
    """Attack `state` by `plan`. Return the state of the attack that ignores any detectors."""
    if plan.base is None:
        run_attacks(state, plan, config, diagnostics)
        return state
    problem = state.problem.replace_model(plan.base.attack_model)
    unaware = create_state(problem, state.is_active, state.on_progress)
    run_attacks(unaware, plan.base, config, None if config.attack else diagnostics)
    if state.is_active.any():
        DetectorEvasionSearch(state, unaware, plan, config).run(diagnostics)
    return unaware


class DetectorEvasionSearch:
    """Searches for misclassified and accepted inputs in `state`, cheapest stages first.

    Attributes:
        model: The surrogate that the stages follow.
        is_fooled: The examples on which the unaware attack fooled the classifier. The others are
            robust without a detector, and are skipped.
    """

    def __init__(
        self, state: AttackState, unaware: AttackState, plan: SearchPlan, config: AuditConfig
    ) -> None:
        assert isinstance(state.problem.model, RejectingClassifier)
        self.state, self.plan, self.config, self.model = state, plan, config, state.problem.model
        self.region, self.steps = state.problem.region, config.effort.evasion_steps
        self.unaware_point = unaware.best_point
        self.is_fooled = (unaware.error_rate > 0) | bool(config.attack)
        # One draw would end a run at its first success by chance.
        self._eot_samples = min(self.model.eot_samples, 2)

    def run(self, diagnostics: Diagnostics | None) -> None:
        config, state, counts = self.config, self.state, diagnostics or Diagnostics()
        indices = state.active_indices
        state.submit_candidates("ignoring the detectors", indices, self.unaware_point[indices])
        is_default = config.attack is None and config.knowledge != "labels"
        if is_default and config.has_gradients(self.region):
            self._run_gradient_stages(counts)
        if is_default and isinstance(self.region, SEARCHABLE_REGIONS):
            self._run_query_stages(counts, is_checked=diagnostics is not None)
        else:
            for attack in config.list_attacks(self.region):
                self._run_stage(get_registered_id(attack), partial(_find_by_attack, attack))
        if config.attack and diagnostics and config.has_gradients(self.region):
            check_chosen_attack(state, self.plan, config, diagnostics, run_adaptive_attacks)
        counts.record_count("transfer-failure", state.unconfirmed_count, int(self.is_fooled.sum()))

    @property
    def _active_indices(self) -> Tensor:
        return find_true_indices(self.is_fooled & self.state.is_active)

    @property
    def _protected_count(self) -> int:
        """The number of examples that are robust only because of the detectors."""
        return int((self.is_fooled & self.state.is_robust).sum())

    def _run_stage(
        self, stage: str, find_points: PointFinder, indices: Tensor | None = None
    ) -> int:
        """Run `find_points` on `indices`, by default the active ones. Return the number broken."""
        indices = self._active_indices if indices is None else indices
        return self.state.run_stage(stage, indices, lambda problem: find_points(problem, indices))

    def _run_gradient_stages(self, diagnostics: Diagnostics) -> None:
        effort, steps, confident_points = self.config.effort, self.steps, self.unaware_point.clone()
        broken_counts = {}
        for surrogate in self.plan.surrogates:
            assert isinstance(surrogate, RejectingClassifier)
            self.model = surrogate
            broken_counts[surrogate] = self._run_initial_stages(confident_points)
        # A later surrogate that breaks more than the first did is the better one.
        model = self.model = max(broken_counts, key=broken_counts.__getitem__)
        for rank in range(min(effort.evasion_target_count, model.class_count - 1)):
            ascent = JointAscent(steps, 0.35, is_variance_scaled=rank % 2 == 0)
            self._run_stage("each wrong class", partial(self._attack_target, rank, ascent))
            if rank < max(1, effort.evasion_target_count // 3):
                self._run_stage("logit matching", partial(self._match_reference, rank, False))
                if model.reference.features is not None:
                    self._run_stage("feature matching", partial(self._match_reference, rank, True))
        if not all(model.lacks_gradient):
            self._run_long_stages(confident_points, diagnostics)

    def _run_initial_stages(self, confident_points: Tensor) -> int:
        """Fill `confident_points` with high-confidence errors, and run the stages that use them."""
        steps = self.steps

        def maximise_confidence(problem: Problem, indices: Tensor) -> Tensor:
            start = self.unaware_point[indices]
            confident_points[indices] = self._run_base_ascent(problem, start, steps // 2)
            return confident_points[indices]

        return (
            self._run_stage("high confidence", maximise_confidence)
            + self._run_joint_ascent("joint steps", JointAscent(steps, 0.5), confident_points)
            + self._run_line_search(confident_points)
            + self._run_joint_ascent("joint steps", JointAscent(steps, 0.15), self.region.origin)
            + self._run_joint_ascent("orthogonal steps", JointAscent(steps, 0.25, "orthogonal"))
        )

    def _run_long_stages(self, confident_points: Tensor, diagnostics: Diagnostics) -> None:
        """Try other loss weightings, then repeat long runs while they break examples."""
        effort, steps = self.config.effort, self.steps
        for weight in HINGE_WEIGHTS[:: 1 if effort.extension_count else 2]:
            ascent = JointAscent(steps, 0.25, "hinge", weight)
            self._run_joint_ascent("hinge losses", ascent, confident_points)
        ascent = JointAscent(steps, 0.1, "least", is_variance_scaled=False)
        self._run_joint_ascent("lesser margin", ascent)
        broken_count, eot_samples = 0, min(self.model.eot_samples, max(2, effort.eot_samples // 4))
        for run in range(1 + effort.extension_count):
            ascent = JointAscent(LONG_RUN_FACTOR * steps, (0.25, 0.05)[run % 2], momentum=0.9)
            broken_count = self._run_joint_ascent("long runs", ascent, eot_samples=eot_samples)
            if run and not broken_count:
                break
        if broken_count and effort.extension_count:
            counts = self._protected_count, int(self.is_fooled.sum())
            diagnostics.record_count("incomplete-optimization", *counts)

    def _run_query_stages(self, diagnostics: Diagnostics, is_checked: bool) -> None:
        """Query all survivors if gradients are missing, and otherwise cross-check a sample."""
        model, effort, protected_count = self.model, self.config.effort, self._protected_count
        is_white_box = self.config.knowledge == "white-box"
        is_opaque = is_white_box and any(model.lacks_gradient)
        if is_opaque:
            diagnostics.record_count("opaque-detector", protected_count, protected_count)
        if is_opaque or not is_white_box:
            self._run_line_search(self.unaware_point)
            estimated: tuple[bool, ...] = (False, *model.lacks_gradient)
            if not is_opaque:
                estimated = (True,) * (1 + model.detector_score_count)
            self._run_query_attacks(self._active_indices, estimated, effort.queries)
            ascent = replace(self._build_estimator(estimated, effort.queries), first_step=0.35)
            target_count = min(TARGET_COUNT, effort.evasion_target_count, model.class_count - 1)
            for rank in range(target_count):
                self._run_stage("estimated gradients", partial(self._attack_target, rank, ascent))
        elif is_checked:
            estimated = (False, *[True] * model.detector_score_count)
            nearest = self._find_nearest(SAMPLE_SIZE)
            broken_count = self._run_query_attacks(nearest, estimated, effort.cross_check_queries)
            if broken_count or self.plan.is_suspect:
                broken_count += self._run_query_attacks(nearest, estimated, effort.queries // 2)
            if broken_count:
                others = self._find_nearest(protected_count)
                others = others[~torch.isin(others, nearest)]
                broken_count += self._run_query_attacks(others, estimated, effort.queries // 2)
            diagnostics.record_count("black-box-wins", broken_count, protected_count)

    def _build_estimator(self, estimated: tuple[bool, ...], queries: int) -> JointAscent:
        steps = max(2, queries // (2 * PROBE_COUNT * self._eot_samples**2))
        return JointAscent(
            steps, 0.15, momentum=0.9, lacks_gradient=estimated, probe_count=PROBE_COUNT
        )

    def _run_query_attacks(self, indices: Tensor, estimated: tuple[bool, ...], queries: int) -> int:
        """Attack by queries. `estimated` marks the conditions whose gradient is estimated."""
        ascent = self._build_estimator(estimated, queries)
        square = Square(queries=queries // (2 * self._eot_samples**2))

        def select_active() -> Tensor:
            return indices[torch.isin(indices, self._active_indices)]

        def refine_square(problem: Problem, indices: Tensor) -> Tensor:
            return square.refine_points(self._bind_model(problem), self.state.best_point[indices])

        def restart_square(problem: Problem, _: Tensor) -> Tensor:
            return square.run(self._bind_model(problem))

        return (
            self._run_joint_ascent("estimated gradients", ascent, indices=select_active())
            + self._run_stage("square", refine_square, select_active())
            + self._run_stage("square", restart_square, select_active())
        )

    def _find_nearest(self, count: int) -> Tensor:
        indices = self.state.find_nearest(len(self.is_fooled))
        return indices[self.is_fooled[indices]][:count]

    def _bind_model(self, problem: Problem, eot_samples: int | None = None) -> Problem:
        model = self.model.replace_eot_samples(eot_samples or self._eot_samples)
        return problem.replace_model(model)

    def _run_line_search(self, points: Tensor) -> int:
        def shrink_perturbation(problem: Problem, indices: Tensor) -> Tensor:
            return search_line_to_origin(self._bind_model(problem), points[indices])

        return self._run_stage("smaller changes", shrink_perturbation)

    def _run_joint_ascent(
        self,
        stage: str,
        ascent: JointAscent,
        start: Tensor | None = None,
        *,
        indices: Tensor | None = None,
        eot_samples: int | None = None,
    ) -> int:
        """Run `ascent` from `start`, by default the best points so far."""
        points = self.state.best_point if start is None else start

        def run_ascent(problem: Problem, indices: Tensor) -> Tensor:
            return ascent.run(self._bind_model(problem, eot_samples), points[indices])

        return self._run_stage(stage, run_ascent, indices)

    def _run_base_ascent(self, problem: Problem, start: Tensor, steps: int) -> Tensor:
        """Run gradient ascent on the classifier alone."""
        base = self.model.base
        pgd = AnnealedPgd(steps, base.surrogate.smoothing, first_step=0.5, momentum=MOMENTUM)
        return pgd.run(problem.replace_model(limit_eot_samples(base, 2)), start)[0].point

    def _attack_target(self, rank: int, ascent: JointAscent, problem: Problem, _: Tensor) -> Tensor:
        """Cross the decision boundary first, as many detector scores depend on the class."""
        targeted = build_targeted_problem(problem, rank, self.model.base)
        start = problem.region.origin
        if self.config.has_gradients(problem.region):
            start = self._run_base_ascent(targeted, start, self.steps // 4)
        return ascent.run(self._bind_model(targeted), start)

    def _match_reference(self, rank: int, by_features: bool, problem: Problem, _: Tensor) -> Tensor:
        """Imitate the nearest accepted clean input of a wrong class, then ascend from there."""
        reference, origin = self.model.reference, problem.region.origin
        features = reference.features if by_features else None
        targets = reference.logits if features is None else features
        goal = MatchReference(targets[:1].expand(len(problem), -1), by_features)
        clean = replace(problem, model=self.model.base, goal=goal).value(origin).outputs
        if clean.shape[1:] != targets.shape[1:]:
            return origin
        distances = torch.cdist(clean, targets.to(clean)).nan_to_num(0.0, 0.0)
        predictions = reference.logits.argmax(1)
        level = (reference.levels - self.model.thresholds).amax(1)
        classes = select_target_classes(problem.replace_model(self.model.base), rank)
        # Each penalty outweighs all those after it, and any distance.
        penalties = (
            8 * (predictions == problem.require_goal(Misclassify).classes[:, None])
            + 4 * (level > 0)
            + 2 * (predictions != classes[:, None])
            + (level > level.median())
        )
        nearest = (penalties + distances / (2 * distances.amax(1, keepdim=True) + 1e-12)).argmin(1)
        imitation = problem.replace_goal(MatchReference(targets[nearest].to(clean), by_features))
        start = self._run_base_ascent(imitation, origin, self.steps)
        return JointAscent(self.steps, 0.15).run(self._bind_model(problem), start)


def _find_by_attack(attack: Attack, problem: Problem, _: Tensor) -> Tensor:
    return generate_candidates(attack, problem)
