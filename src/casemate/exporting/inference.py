"""The module that is exported, and the reference outputs that its files must reproduce."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from casemate.data.audio.waveforms import mask_padding
from casemate.data.batch import Batch
from casemate.data.standardisation import Standardisation
from casemate.defenses.detectors.base import compute_alarm_mask
from casemate.defenses.pipeline.core import Pipeline
from casemate.models.classifier import Classifier
from casemate.models.execution.modules import get_weight_dtype, takes_lengths
from casemate.models.interface.outputs import Selector
from casemate.runtime.randomness import fork_global_rng

# `scores`; `rejected` if an input can be rejected; and `suspicion` if there are detectors.
NamedOutputs = dict[str, Tensor]


class InferenceModule(nn.Module):
    """A model in evaluation mode with its preprocessing, from inputs to `NamedOutputs`."""

    def __init__(
        self,
        model: nn.Module,
        sample: Batch,
        standardisation: Standardisation | None = None,
        select: Selector | None = None,
    ) -> None:
        super().__init__()
        self.model, self.standardisation, self.select = model, standardisation, select
        self.training = False
        prepare = standardisation.apply if standardisation else None
        self.classifier = Classifier(model, sample.select(slice(2)), prepare=prepare, select=select)
        self._dtype, self._takes_lengths = get_weight_dtype(model), takes_lengths(model)

    def forward(self, inputs: Tensor, lengths: Tensor | None = None) -> NamedOutputs:
        # A model that works in place must not write to the caller's tensor.
        x = inputs.clone()
        if not isinstance(self.model, Pipeline):
            x = self.standardisation.apply(x) if self.standardisation else x
            x = x.to(self._dtype or x.dtype)
            use_lengths = lengths is not None and self._takes_lengths
            output = self.model(x, lengths) if use_lengths else self.model(x)
            return {"scores": self.classifier.adapter.to_scores(output, len(x))}
        scores, suspicion = self.model.screen(x, lengths)
        rejections = [compute_alarm_mask(suspicion).any(1)] if self.model.alarm_names else []
        if voter := self.model.voting_stage:
            rejections.append(voter.find_abstentions(scores))
        outputs = {"scores": scores}
        if rejections:
            outputs["rejected"] = rejections[0] | rejections[-1]
        return outputs | ({"suspicion": suspicion} if self.model.alarm_names else {})

    def compute_reference(self, batch: Batch) -> NamedOutputs:
        """Return the outputs of `predict` on `batch`. It avoids `forward`, which is under test."""
        if not isinstance(self.model, Pipeline):
            return {"scores": self.classifier.scores(batch)}
        prediction = self.model.predict(batch.x, batch.lengths)
        outputs = {"scores": prediction.logits}
        if self.model.alarm_names or self.model.voting_stage or prediction.rejected.any():
            outputs["rejected"] = prediction.rejected
        if self.model.alarm_names:
            outputs["suspicion"] = self.model.screen(batch.x.clone(), batch.lengths).suspicion
        return outputs

    def run_seeded(self, batch: Batch, seed: int) -> Tensor:
        """Return all outputs on `batch`, concatenated, with torch's generator set to `seed`."""
        with fork_global_rng(seed, batch.device):
            return join_outputs(self(*to_arguments(batch)))

    def needs_lengths(self, batch: Batch) -> bool:
        """Return whether `lengths` changes the outputs, on `batch` or on its clips cut in half."""
        if batch.lengths is None:
            return False
        halves = (batch.lengths + 1) // 2
        truncated = mask_padding(batch.x, halves)
        for probe in (batch, replace(batch, inputs=truncated, lengths=halves)):
            with_lengths = self.run_seeded(probe, 0)
            try:
                without_lengths = self.run_seeded(replace(probe, lengths=None), 0)
            except (TypeError, AttributeError):
                return True
            if (with_lengths - without_lengths).abs().max() > 1e-5 * with_lengths.abs().max():
                return True
        return False


def to_arguments(batch: Batch) -> tuple[Tensor, ...]:
    """Return the inputs of `batch`, and its lengths if it has any."""
    return (batch.x,) if batch.lengths is None else (batch.x, batch.lengths)


def join_outputs(outputs: NamedOutputs) -> Tensor:
    """Flatten `outputs` into one finite float64 matrix with a row for each example."""
    columns = [output.reshape(len(output), -1).double() for output in outputs.values()]
    return torch.cat(columns, 1).nan_to_num(0.0, 1e30, -1e30)
