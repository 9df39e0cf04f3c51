"""`timm:NAME`, where NAME is an architecture with an optional tag: `resnet18.a1_in1k`."""

import re
from typing import Any

from casemate.errors import import_extra
from casemate.models.hubs.base import Hub, NetworkSpec, build_unknown_model_error
from casemate.models.interface.preprocessing import Preprocessed, Preprocessing


class TimmHub(Hub):
    """A classifier of the timm library."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.timm = import_extra("timm", "timm")
        architecture, _, tag = name.partition(".")
        # timm reads files and fetches for names such as `local-dir:...` and `hf-hub:...`.
        is_plain = re.fullmatch(r"[\w.-]+", name) and self.timm.is_model(architecture)
        tagged = self.timm.list_models(include_tags=True)
        if not is_plain or (tag and name not in tagged):
            raise build_unknown_model_error("timm", name, tagged)
        self._config = self.timm.get_pretrained_cfg(name) or self.timm.models.PretrainedCfg()

    def get_preprocessing(self) -> Preprocessing:
        config = self._config
        return Preprocessing(
            height=config.input_size[1],
            width=config.input_size[2],
            mean=config.mean,
            std=config.std,
            crop=config.crop_pct,
            interpolation=config.interpolation,
            stretch=config.crop_mode == "squash",
            letterbox=config.crop_mode == "border",
            version=2,
        )

    def count_classes(self) -> int:
        return int(self._config.num_classes)

    def get_class_names(self) -> tuple[str, ...] | None:
        subset = self.timm.data.infer_imagenet_subset(self._config.to_dict())
        return tuple(self.timm.data.ImageNetInfo(subset).label_descriptions()) if subset else None

    def build_untrained(self, spec: NetworkSpec) -> Preprocessed:
        return self._create_model(spec, pretrained=False)

    def load_pretrained(self, spec: NetworkSpec) -> Preprocessed:
        return self._create_model(spec, pretrained=True)

    def _create_model(self, spec: NetworkSpec, *, pretrained: bool) -> Preprocessed:
        options: dict[str, Any] = {"num_classes": spec.class_count}
        if self._config.fixed_input_size:
            options["img_size"] = spec.preprocessing.height, spec.preprocessing.width
        backbone = self.timm.create_model(self.name, pretrained, **options)
        return Preprocessed(backbone, spec.preprocessing)
