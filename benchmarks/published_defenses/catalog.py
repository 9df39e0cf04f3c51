"""Each case's name, source paper and builder."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.published_defenses import feedforward, optimising, stochastic
from benchmarks.published_defenses.case import DefenseCase, seed_generators

CASES: dict[str, tuple[str, Callable[[Path], DefenseCase]]] = {
    "anti_adversary": ("Alfarra et al. 2022", optimising.build_anti_adversary),
    "soap": ("Shi et al. 2021", optimising.build_soap),
    "closed_loop_control": ("Chen et al. 2021", optimising.build_closed_loop_control),
    "mixup_inference": ("Pang et al. 2020", stochastic.build_mixup_inference),
    "crossmax": ("Fort and Lakshminarayanan 2024", stochastic.build_crossmax),
    "mixed_nuts": ("Bai et al. 2024", feedforward.build_mixed_nuts),
    "importance_masking": ("Kulkarni and Weng 2024", feedforward.build_importance_masking),
    "spiking_network": ("Sharmin et al. 2020", feedforward.build_spiking_network),
}


def build_case(name: str, data_directory: Path) -> DefenseCase:
    """Build `CASES[name]` with seed 0, so that its weights do not depend on `--seed`."""
    seed_generators(0)
    _, builder = CASES[name]
    return builder(data_directory)
