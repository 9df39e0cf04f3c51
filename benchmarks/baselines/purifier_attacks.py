"""Three attacks on a purifier, with equal step and sample counts."""

from dataclasses import dataclass, replace

import torch

from casemate.attacks.goals import Misclassify
from casemate.attacks.gradient.spatial import FlowSearch
from casemate.attacks.problem import Problem
from casemate.attacks.schedules import anneal_cosine
from casemate.data.batch import Batch
from casemate.defenses import Stage
from casemate.models.classifier import Classifier
from casemate.models.surrogate.fast_copy import open_fast_copy
from casemate.runtime.randomness import Randomness, fork_global_rng
from casemate.runtime.rows import normalise_examples
from casemate.threats import as_threat
from casemate.threats.flow import FlowRegion

MOMENTUM = 0.75
ATTACK_KINDS = ("bare", "bpda", "full")


@dataclass(frozen=True, eq=False)
class NonTerminatingMisclassify(Misclassify):
    """Never stops early, because a marginal success fails on half of the random samples."""

    def reached(self, outputs):
        return torch.zeros(len(outputs), dtype=torch.bool, device=outputs.device)


class IdentityBpdaStage(Stage):
    """BPDA: the forward pass of `stage`, with the identity as its backward pass."""

    gradient = "none"
    supports_bf16 = True

    def __init__(self, stage):
        self.stage = stage

    def purify(self, x):
        return self.stage(x)


def run_momentum_pgd(model, batch, threat, steps, eot_samples, seed):
    sample = batch.select(slice(0, 8))
    classifier = Classifier(model, sample)
    with fork_global_rng(seed, classifier.device), open_fast_copy(classifier, sample) as classifier:
        classifier, region = classifier.replace_eot_samples(eot_samples), threat.around(batch)
        problem = Problem(
            classifier,
            region,
            NonTerminatingMisclassify(batch.targets),
            Randomness(seed, classifier.device),
        )
        if isinstance(region, FlowRegion):
            return region.render(FlowSearch(steps=steps, restarts=1).run(problem)).x
        point = region.sample(problem.random)
        momentum = torch.zeros_like(point)
        for step in range(steps):
            momentum = MOMENTUM * momentum + normalise_examples(problem.slope(point).gradient, 2)
            point = region.ascend(point, momentum, anneal_cosine(step / steps))
        return region.render(point).x


def estimate_correct_rates(pipeline, batch, sample_count, seed):
    """Return each example's accuracy over `sample_count` random samples of `pipeline`."""
    classifier, goal = Classifier(pipeline, batch.select(slice(0, 2))), Misclassify(batch.targets)
    classifier = classifier.replace_chunk_size(128)
    with fork_global_rng(seed, classifier.device):
        return (
            torch.stack([~goal.reached(classifier.scores(batch)) for _ in range(sample_count)])
            .float()
            .mean(0)
        )


def evaluate_attacks(pipeline, x, y, threat, *, steps, draws, kinds=ATTACK_KINDS, seed=0):
    """Return the correct rates by attack. `worst` selects per example, on independent samples."""
    is_stochastic = any(stage.stochastic for stage in pipeline.purifiers)
    draws, scoring_samples = (draws, 2 * draws) if is_stochastic else (1, 1)
    batch = Batch.of(x, y)
    victims = {
        "bare": (pipeline.bare, 1),
        "bpda": (
            pipeline.replace_purifiers([IdentityBpdaStage(stage) for stage in pipeline.purifiers]),
            draws,
        ),
        "full": (pipeline, draws),
    }
    rates, selection_rates = {}, []
    for kind in kinds:
        model, eot_samples = victims[kind]
        inputs = run_momentum_pgd(model, batch, as_threat(threat), steps, eot_samples, seed)
        attacked = replace(batch, inputs=inputs.detach())
        rates[kind] = estimate_correct_rates(pipeline, attacked, scoring_samples, seed + 1)
        selection_rates.append(estimate_correct_rates(pipeline, attacked, draws, seed + 2))
    # Ties go to the attack that does best overall.
    selection_rates = torch.stack(selection_rates)
    strongest = (selection_rates + 1e-3 * selection_rates.mean(1, keepdim=True)).argmin(0)
    worst = torch.stack(list(rates.values())).gather(0, strongest[None])[0]
    return rates | {"worst": min([worst, *rates.values()], key=torch.mean)}


def measure_attack_accuracies(pipeline, x, y, threat, *, steps, draws):
    rates = evaluate_attacks(pipeline, x, y, threat, steps=steps, draws=draws)
    return {kind: float(rate.mean()) for kind, rate in rates.items()}
