"""The forward pass of a pipeline, which fitting, training and prediction build on."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from casemate.defenses.detectors.base import Detector
from casemate.defenses.learner import Learner
from casemate.defenses.pipeline.base_model import BaseModelWrapper
from casemate.defenses.pipeline.call_log import log_pipeline_call
from casemate.defenses.purifiers.smoothing import detect_output_form
from casemate.models.execution.modules import get_weight_dtype
from casemate.models.interface.outputs import OutputAdapter
from casemate.models.observation import Observation, repeat_lengths
from casemate.models.stages import Stage
from casemate.models.surrogate.fast_copy import try_copy_module
from casemate.registry import get_registered_id
from casemate.runtime.randomness import fork_global_rng


class ScreeningResult(NamedTuple):
    """Logits, and a `suspicion` column for each of `alarm_names`; above 0 rejects the input."""

    logits: Tensor
    suspicion: Tensor


class PipelineBase(nn.Module, ABC):
    """Runs the purifiers in `stages`, the classifier `bare` and the detectors in `guards`."""

    stages: nn.ModuleList
    guards: nn.ModuleList
    bare: BaseModelWrapper
    _adapter: OutputAdapter | None = None

    @property
    def purifiers(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage, Stage)]

    @property
    def detectors(self) -> list[Detector]:
        return [guard for guard in self.guards if isinstance(guard, Detector)]

    @property
    def alarm_names(self) -> list[str]:
        """The detector id of each column of `suspicion`."""
        return [get_registered_id(d) for d in self.detectors if d.refuses for _ in d.threshold]

    @property
    def voting_stage(self) -> Stage | None:
        """The stage whose vote gives the scores and may abstain, if there is one."""
        # A stage that does not override `around` passes the scores through unchanged.
        first = next((s for s in self.purifiers if type(s).around is not Stage.around), None)
        can_abstain = first and type(first).find_abstentions is not Stage.find_abstentions
        return first if can_abstain else None

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype of the inputs to the stages."""
        return torch.float64 if get_weight_dtype(self.bare) == torch.float64 else torch.float32

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the class scores of `x` with `lengths`. For rejections, use `predict`."""
        self._require_ready()
        if any(detector.answers for detector in self.detectors):
            return self._compute_logits(self.observe(x, lengths))
        return self.run_from_stage(0, lengths, x)

    def screen(self, x: Tensor, lengths: Tensor | None = None) -> ScreeningResult:
        """Return the logits and the detectors' suspicion, both differentiable.

        Args:
            x: A batch of inputs.
            lengths: The unpadded length of each input, for sequences.
        """
        self._require_ready()
        observation = self.observe(x, lengths)
        columns = [d.compute_suspicion(observation) for d in self.detectors if d.refuses]
        logits = self._compute_logits(observation)
        return ScreeningResult(logits, torch.cat([x.new_zeros(len(x), 0), *columns], 1))

    def observe(self, x: Tensor, lengths: Tensor | None = None) -> Observation:
        """Return the `Observation` that detectors score, for the inputs `x` with `lengths`."""
        return Observation(x, lengths, self._compute_purified_logits, self.bare.model)

    def run_from_stage(self, index: int, lengths: Tensor | None, x: Tensor) -> Tensor:
        """Return the scores of `x` with `lengths`, skipping the purifiers before `index`."""
        log_pipeline_call(self)
        if index == len(self.stages):
            return self.bare(x, repeat_lengths(lengths, len(x)))
        return self.purifiers[index].around(x, partial(self.run_from_stage, index + 1, lengths))

    def get_downstream_model(self, stage: Stage) -> nn.Module:
        """Return the model that an attacker who is unaware of `stage` would attack."""
        if not isinstance(stage, Detector) or not self.stages:
            return self.bare
        return self._build_subpipeline(self.bare, self.purifiers)

    def copy_for_training(self, stage: Stage, *, upcast: bool = True) -> Self:
        """Combine `stage` itself with a copy of its downstream model, in float32 if `upcast`."""
        bare = try_copy_module(self.bare, upcast=upcast)
        if isinstance(stage, Detector):
            return self._build_subpipeline(bare, map(try_copy_module, self.purifiers), [stage])
        return self._build_subpipeline(bare, [stage])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # A learner sets its own mode. Other detectors are never trained, even if they have weights.
        for detector in self.detectors:
            if not isinstance(detector, Learner):
                detector.eval()
        return self

    @abstractmethod
    def _build_subpipeline(self, base_model: Any, stages: Any, detectors: Any = ()) -> Any: ...

    @abstractmethod
    def _require_ready(self) -> None: ...

    def _compute_logits(self, observation: Observation) -> Tensor:
        answering = [detector for detector in self.detectors if detector.answers]
        return answering[0].answer(observation) if answering else observation.logits

    def _compute_purified_logits(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        if self._adapter is None:
            rest = partial(self.run_from_stage, 0, None if lengths is None else lengths[:1])
            # The probe must not consume the random numbers of a seeded call.
            with fork_global_rng(0, x.device), torch.autocast(x.device.type, enabled=False):
                self._adapter = detect_output_form(rest, x)
        return self._adapter.compute_logits(partial(self.run_from_stage, 0, lengths, x), len(x))
