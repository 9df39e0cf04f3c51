"""Whether each method prevents catastrophic overfitting, with the engine's fallback disabled."""

from torch import nn

import casemate as cm
from benchmarks.effects import ControlModel, Effect
from casemate import methods
from casemate.data.examples import Splits

# At the leaderboard's budget, plain one-step training hardly overfits.
THREAT, EXAMPLES = "linf:0.18", 500


def measure_robust_accuracy(model: nn.Module, splits: Splits) -> float:
    return cm.audit(model, splits.test, THREAT, limit=EXAMPLES).robust_accuracy


def build_no_fallback_control(name: str, method_class: type, **options: float) -> ControlModel:
    return ControlModel(
        name, type(method_class.__name__, (method_class,), {"rescue": None})(**options), THREAT
    )


FGSM_CONTROL = build_no_fallback_control("one step alone", methods.FgsmAt, clean_weight=0)
METHODS = {
    "epoch-fgsm": methods.EpochFgsm,
    "fgsmr": methods.Fgsmr,
    "pap": methods.Pap,
    "sads": methods.Sads,
}
EFFECTS = {
    id: Effect(
        f"Audited accuracy when trained at `{THREAT}` with no repair of a collapse",
        measure_robust_accuracy,
        FGSM_CONTROL,
        build_no_fallback_control(id, method_class),
    )
    for id, method_class in METHODS.items()
}
