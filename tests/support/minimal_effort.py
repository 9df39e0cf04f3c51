"""The shortest form of every search, for tests that check that code runs and not what it finds."""

from dataclasses import replace

from casemate.evaluation.effort import EFFORTS, SearchRound

MINIMAL_EFFORT = {
    "rounds": (SearchRound(2, 0.2, 1),),
    "extension_count": 0,
    "hop_count": 0,
    **dict.fromkeys(("cross_check_queries", "queries"), 32),
    **dict.fromkeys(("target_count", "eot_samples", "eot_steps", "roc_sample_size"), 2),
    **dict.fromkeys(("evasion_steps", "evasion_target_count"), 1),
}
MINIMAL_CONSTANTS = {
    "attacks.gradient.annealed_pgd.PILOT_STEPS": 1,
    "attacks.gradient.annealed_pgd.PILOT_SMOOTHINGS": (1.5,),
    "attacks.surrogate.head_distillation.QUERIES_PER_EXAMPLE": 2,
    "attacks.surrogate.head_distillation.TRAINING_STEPS": 2,
    "attacks.surrogate.ranking.BRIEF_TRIAL_EOT_SAMPLES": 1,
    "attacks.surrogate.ranking.RANDOM_VERTEX_COUNT": 1,
    "attacks.surrogate.ranking.TRIAL_EOT_SAMPLES": 1,
    "evaluation.search.black_box.FIRST_ROUND_QUERIES": 8,
    "evaluation.search.portfolio.SPOT_CHECK_STEPS": 2,
}


def minimise_effort(monkeypatch):
    for name, effort in EFFORTS.items():
        monkeypatch.setitem(EFFORTS, name, replace(effort, **MINIMAL_EFFORT))
    for name, value in MINIMAL_CONSTANTS.items():
        monkeypatch.setattr(f"casemate.{name}", value)
