"""`hf:NAME`, where NAME is a Hugging Face classifier: a repository or a local directory."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from casemate.models.hubs.base import Hub, NetworkSpec
from casemate.models.hubs.hf_audio import FEATURE_EXTRACTOR_KEY, HuggingFaceAudio
from casemate.models.hubs.hf_base import TransformersHub
from casemate.models.hubs.hf_image_processors import measure_preprocessing
from casemate.models.hubs.hf_text import TOKENIZER_KEY, HuggingFaceText
from casemate.models.interface.preprocessing import Preprocessed, Preprocessing


class HuggingFaceHub(TransformersHub):
    """A Hugging Face image classifier, which resolves to the text or audio hub where needed."""

    task = "Image"
    head_names = ("ForImageClassification",)

    def resolve_published(self) -> Hub:
        text, audio = HuggingFaceText(self.name), HuggingFaceAudio(self.name)
        text._published_config = audio._published_config = self._published_config
        model_type = self._published_config.model_type
        if audio._has_classifier(model_type):
            return audio
        # A few architectures take images or text, and then the published head decides.
        return self if self._has_classifier(model_type) and not text.count_classes() else text

    def resolve_recorded(self, config: Mapping[str, Any]) -> Hub:
        if FEATURE_EXTRACTOR_KEY in config:
            return HuggingFaceAudio(self.name)
        return HuggingFaceText(self.name) if TOKENIZER_KEY in config else self

    def get_preprocessing(self) -> Preprocessing:
        return measure_preprocessing(self._load_published("AutoImageProcessor"), f"hf:{self.name}")

    def _wrap_backbone(self, backbone: nn.Module, spec: NetworkSpec) -> Preprocessed:
        if "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters:
            return Preprocessed(backbone, spec.preprocessing, interpolate_pos_encoding=True)
        return Preprocessed(backbone, spec.preprocessing)
