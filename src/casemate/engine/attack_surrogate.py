"""The surrogate gradient (BPDA, EOT) that training attacks use if the model masks its gradient."""

from dataclasses import asdict
from typing import Any

import torch

from casemate.attacks.surrogate.ranking import rank_surrogates
from casemate.data.examples import Examples
from casemate.data.labels import are_labels
from casemate.models.classifier import Classifier, PassCounter
from casemate.models.execution.state import restore_buffers_on_exit
from casemate.models.surrogate.build import build_surrogates
from casemate.models.surrogate.heads import InnerLogits
from casemate.models.surrogate.probing import is_stochastic
from casemate.models.surrogate.spec import Surrogate
from casemate.runtime.randomness import fork_global_rng
from casemate.threats.base import ContinuousRegion, Threat

SAMPLE_SIZE = 8
# The ranking is repeated at this step, and then whenever the step count doubles.
FIRST_REPEAT_STEP = 32
# The model's own gradient is fastest and is what papers use, so it is replaced only if it scores
# below this fraction of the best surrogate. The scores of a stochastic model are noisier.
MIN_OWN_SCORE = 0.9
MIN_OWN_SCORE_IF_STOCHASTIC = 0.5
EOT_SAMPLES = 4


class AttackSurrogate:
    """Selects a surrogate on a sample of `examples`, periodically. The choice is checkpointed."""

    def __init__(self, examples: Examples, threat: Threat) -> None:
        self._examples, self._threat = examples, threat
        self._surrogate, self._period, self._is_final = Surrogate(), -1, False

    def get_attack_model(self, model: Classifier, step: int) -> Classifier:
        """Return `model` if its own gradient is adequate at `step`, or else its best surrogate."""
        period = (step // FIRST_REPEAT_STEP).bit_length()
        if period != self._period and not self._is_final:
            self._period = period
            module, device = model.module, model.device
            with model.freeze_module(), restore_buffers_on_exit(module), fork_global_rng(0, device):
                self._select_surrogate(model.replace(passes=PassCounter(), compiled=None))
        return model if self._surrogate == Surrogate() else model.replace(surrogate=self._surrogate)

    def _select_surrogate(self, model: Classifier) -> None:
        sample = self._examples.spread(min(SAMPLE_SIZE, len(self._examples))).to(model.device)
        region = self._threat.members[0].around(sample)
        self._is_final = not (are_labels(sample.targets) and isinstance(region, ContinuousRegion))
        if self._is_final:
            return
        with torch.enable_grad():
            candidates = build_surrogates(model, sample)
        if candidates.is_standard:
            # An activation other than ReLU may saturate later, as the weights grow.
            self._surrogate, self._is_final = Surrogate(), len(candidates.surrogates) == 1
            return
        is_random = is_stochastic(model, sample)
        usable = [
            candidate.replace_eot_samples(EOT_SAMPLES if is_random else 1)
            for candidate in candidates.surrogates
            if _is_objective_preserved(candidate.surrogate)
        ]
        # Calibrated smoothing widths would be stale after a few updates.
        ranking = rank_surrogates(usable, region, calibrate=False, is_brief=True)
        minimum = MIN_OWN_SCORE_IF_STOCHASTIC if is_random else MIN_OWN_SCORE
        self._surrogate = (ranking.best if ranking.first_score < minimum else usable[0]).surrogate

    def state_dict(self) -> dict[str, Any]:
        head = self._surrogate.head
        indices = list(head.indices) if isinstance(head, InnerLogits) else None
        fields = asdict(self._surrogate) | {"head": indices}
        return {"period": self._period, "is_final": self._is_final, "fields": fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        indices = state["fields"]["head"]
        head = None if indices is None else InnerLogits(tuple(indices))
        self._surrogate = Surrogate(**state["fields"] | {"head": head})
        self._period, self._is_final = state["period"], state["is_final"]


def _is_objective_preserved(surrogate: Surrogate) -> bool:
    """Return False for a head that changes how an ensemble method combines its members."""
    head = surrogate.head
    return head is None or (isinstance(head, InnerLogits) and head.indices == (0,))
