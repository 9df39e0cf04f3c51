"""The attack that ignores the defence, to show how much robustness it would have reported."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from casemate.attacks.goals import Misclassify
from casemate.attacks.gradient.pgd import Pgd
from casemate.attacks.verification import verify_candidates
from casemate.data.batch import Batch
from casemate.evaluation.attack_state import AttackState
from casemate.evaluation.model_analysis import ModelAnalysis
from casemate.models.classifier import Classifier
from casemate.models.stages import use_stage_gradient
from casemate.runtime.rows import find_true_indices

NAIVE_ATTACK = Pgd(steps=40, step_size=0.25, keep_best=False)


@dataclass(frozen=True, eq=False)
class _DeployedCrossEntropy(Misclassify):
    """Cross-entropy on the deployed model's raw outputs."""

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return model.score_with_gradient(batch)

    def loss(self, outputs: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(outputs, self.classes, reduction="none")


def needs_naive_baseline(analysis: ModelAnalysis, batch: Batch) -> bool:
    """Return whether to run naive PGD. With detectors, the unaware attack is the baseline."""
    config, threat = analysis.config, analysis.threat
    is_expected_to_fail = analysis.is_defended or analysis.is_saturated
    if config.attack or analysis.model.detector_score_count or not is_expected_to_fail:
        return False
    return all(config.has_gradients(member.around(batch)) for member in threat.members)


def run_naive_baseline(state: AttackState, model: Classifier, is_included: Tensor) -> Tensor:
    """Return which `is_included` examples survive PGD on `model`; add its breaks to `state`."""
    survived, indices = is_included.clone(), find_true_indices(is_included)
    if len(indices):
        problem = state.problem.select(indices).replace_model(model.replace_eot_samples(1))
        goal = _DeployedCrossEntropy(problem.require_goal(Misclassify).classes)
        with use_stage_gradient(model.deployed, None):
            points = NAIVE_ATTACK.run(replace(problem, goal=goal))
        is_broken = verify_candidates(problem, points).is_successful.cpu()
        survived[indices] = ~is_broken
        if len(missed := find_true_indices(is_broken & state.is_active[indices])):
            state.submit_candidates("naive PGD", indices[missed], points[missed])
    return survived
