"""Hugging Face audio classifiers that take waveforms, such as wav2vec 2.0, HuBERT and WavLM."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from casemate.errors import CasemateError
from casemate.models.hubs.base import NetworkSpec
from casemate.models.hubs.hf_base import TransformersHub

FEATURE_EXTRACTOR_KEY = "casemate_feature_extractor"
# As in Wav2Vec2FeatureExtractor.
VARIANCE_EPSILON = 1e-7


class WaveformClassifier(nn.Module):
    """A `backbone` with its feature extractor, from (clips, samples) in [-1, 1] to logits."""

    def __init__(self, backbone: nn.Module, *, sample_rate: int, normalise: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.required_sample_rate, self.normalise = int(sample_rate), bool(normalise)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            return self._compute_logits(x)
        # Padding changes the output of a backbone with group normalisation, whatever its mask,
        # so only clips of equal length share a call.
        sorted_lengths, order = lengths.sort(stable=True)
        group_lengths, counts = sorted_lengths.unique_consecutive(return_counts=True)
        groups = zip(x[order].split(counts.tolist()), group_lengths.tolist(), strict=True)
        logits = torch.cat([self._compute_logits(clips[:, :length]) for clips, length in groups])
        return logits[order.argsort()]

    def _compute_logits(self, x: Tensor) -> Tensor:
        if self.normalise:
            x = nn.functional.layer_norm(x, x.shape[1:], eps=VARIANCE_EPSILON)
        return self.backbone(x).logits


class HuggingFaceAudio(TransformersHub):
    """A Hugging Face audio classifier that takes waveforms."""

    task = "Audio"
    input_kind = "audio"
    head_names = ("ForAudioClassification", "ForSequenceClassification", "ForSpeechClassification")

    def get_sample_rate(self) -> int:
        return int(self._feature_extractor.sampling_rate)

    def get_config(self) -> dict[str, Any]:
        extractor = self._feature_extractor
        options = {"sample_rate": extractor.sampling_rate, "normalise": extractor.do_normalize}
        return super().get_config() | {FEATURE_EXTRACTOR_KEY: options}

    @cached_property
    def _feature_extractor(self) -> Any:
        extractor = self._load_published("AutoFeatureExtractor")
        if not isinstance(extractor, self.library.Wav2Vec2FeatureExtractor):
            raise CasemateError(
                f"hf:{self.name} is an audio model whose {type(extractor).__name__} computes "
                "spectrograms without gradients; give one that takes waveforms, such as wav2vec "
                "2.0, or a module of your own that computes the features in torch."
            )
        return extractor

    def _wrap_backbone(self, backbone: Any, spec: NetworkSpec) -> WaveformClassifier:
        # SpecAugment samples from NumPy's global generator, which a run's seed does not control.
        backbone.config.apply_spec_augment = False
        return WaveformClassifier(backbone, **spec.config[FEATURE_EXTRACTOR_KEY])
