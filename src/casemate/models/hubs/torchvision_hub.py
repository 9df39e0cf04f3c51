"""`torchvision:NAME`, where NAME may pick the weights: `resnet50.IMAGENET1K_V1`."""

from typing import Any

from casemate.errors import import_extra, require_choice
from casemate.models.hubs.base import Hub, NetworkSpec, build_unknown_model_error
from casemate.models.interface.preprocessing import Preprocessed, Preprocessing

# The options of the published Inception weights, without the auxiliary training heads.
INCEPTION_OPTIONS = {"transform_input": True, "aux_logits": False, "init_weights": False}


class TorchvisionHub(Hub):
    """A classifier of the torchvision library."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.models = import_extra("torchvision", "torchvision").models
        self.architecture, _, tag = name.partition(".")
        # Detection and segmentation models fetch a backbone even when asked for no weights.
        classifiers = self.models.list_models(self.models)
        if self.architecture not in classifiers:
            raise build_unknown_model_error("torchvision", name, classifiers)
        published = self.models.get_model_weights(self.architecture).__members__
        tag = tag.upper() or "DEFAULT"
        require_choice(f"The weights tag of {self.architecture}", tag, published)
        self.weights = published[tag]

    def get_preprocessing(self) -> Preprocessing:
        preset = self.weights.transforms()
        (side,), (resized,) = preset.crop_size, preset.resize_size
        crop, interpolation = side / resized, preset.interpolation.value
        return Preprocessing(side, side, preset.mean, preset.std, crop, interpolation, version=2)

    def count_classes(self) -> int:
        return len(self.get_class_names())

    def get_class_names(self) -> tuple[str, ...]:
        return tuple(self.weights.meta["categories"])

    def build_untrained(self, spec: NetworkSpec) -> Preprocessed:
        class_count, preprocessing, _ = spec
        arguments: dict[str, Any] = {"num_classes": class_count}
        if self.architecture in ("googlenet", "inception_v3"):
            arguments |= INCEPTION_OPTIONS
        elif self.architecture.startswith("vit_"):
            arguments["image_size"] = preprocessing.height
        return Preprocessed(self.models.get_model(self.architecture, **arguments), preprocessing)

    def load_pretrained(self, spec: NetworkSpec) -> Preprocessed:
        source = self.models.get_model(self.architecture, weights=self.weights, progress=False)
        model = self.build_untrained(spec)
        self.copy_backbone_weights(
            Preprocessed(source, spec.preprocessing), model, spec.class_count
        )
        return model
