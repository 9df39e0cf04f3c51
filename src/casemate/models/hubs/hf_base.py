"""Building transformers' classifiers from a config that can name no code."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from casemate.errors import CasemateError, import_extra
from casemate.models.hubs.base import Hub, NetworkSpec
from casemate.models.hubs.problem_types import require_single_label

PUBLISHED_HEAD_KEY = "casemate_published_head"
# Checkpoints often omit these, and they change no prediction.
TRAINING_ONLY_WEIGHTS = ("num_batches_tracked", "masked_spec_embed")
# Some architectures do not declare these, and still find the end of a text by them.
SPECIAL_TOKEN_KEYS = ("pad_token_id", "eos_token_id", "decoder_start_token_id")


class TransformersHub(Hub):
    """A classifier of the transformers library.

    Attributes:
        task: The word before "Classification" in the name of its auto class.
        head_names: Substrings of the names of architectures with such a head.
    """

    task: ClassVar[str]
    head_names: ClassVar[tuple[str, ...]]

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.library = import_extra("transformers", "hf")

    @abstractmethod
    def _wrap_backbone(self, backbone: nn.Module, spec: NetworkSpec) -> nn.Module:
        """Wrap `backbone` in a module that prepares its inputs."""

    def count_classes(self) -> int:
        architectures = self._published_config.architectures or ()
        has_head = any(head in name for head in self.head_names for name in architectures)
        return int(self._published_config.num_labels) if has_head else 0

    def get_class_names(self) -> tuple[str, ...] | None:
        require_single_label(f"hf:{self.name}", self._get_problem_type())
        names = tuple(self._published_config.id2label[i] for i in range(self.count_classes()))
        return names if names and names[0] != "LABEL_0" else None

    def get_config(self) -> dict[str, Any]:
        stored = json.loads(self._published_config.to_json_string(use_diff=False))
        model_type = stored["model_type"]
        head = {"classes": self.count_classes(), "problem_type": self._get_problem_type()}
        fields = self._select_architecture_fields(self._get_config_class(model_type)(), stored)
        return {"model_type": model_type, PUBLISHED_HEAD_KEY: head, **fields}

    def build_untrained(self, spec: NetworkSpec) -> nn.Module:
        with self._suppress_logging():
            backbone = self._auto_model.from_config(
                self._build_config(spec), trust_remote_code=False
            )
        return self._wrap_backbone(backbone.float(), spec)

    def load_pretrained(self, spec: NetworkSpec) -> nn.Module:
        with self._suppress_logging():
            backbone, loaded = self._auto_model.from_pretrained(
                self.name,
                config=self._build_config(spec),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        # transformers leaves unloadable weights random, which is acceptable only for a new head.
        unloaded = [*loaded["missing_keys"], *(entry[0] for entry in loaded["mismatched_keys"])]
        if spec.class_count != self.count_classes():
            body = f"{backbone.base_model_prefix}."
            # A language model is published without the pooler, which is part of a new head.
            unloaded = [key for key in unloaded if key.startswith(body) and ".pooler." not in key]
        if unloaded := [key for key in unloaded if not key.endswith(TRAINING_ONLY_WEIGHTS)]:
            raise CasemateError(
                f"hf:{self.name} has no fitting weights for {min(unloaded)}; "
                f"give a model that was saved for {self.task.lower()} classification."
            )
        return self._wrap_backbone(backbone.float(), spec)

    def _get_problem_type(self) -> str | None:
        return getattr(self._published_config, "problem_type", None)

    @cached_property
    def _published_config(self) -> Any:
        return self._load_published("AutoConfig")

    def _load_published(self, class_name: str) -> Any:
        """Load the repository's files for the auto class `class_name`, running none of its code."""
        with self._suppress_logging():
            auto_class = getattr(self.library, class_name)
            return auto_class.from_pretrained(self.name, trust_remote_code=False)

    @property
    def _auto_model(self) -> Any:
        return getattr(self.library, f"AutoModelFor{self.task}Classification")

    def _has_classifier(self, model_type: object) -> bool:
        tables = self.library.models.auto.modeling_auto
        model_types = getattr(tables, f"MODEL_FOR_{self.task.upper()}_CLASSIFICATION_MAPPING_NAMES")
        # The timm wrapper passes a name and arguments from the untrusted config to timm.
        return model_type in model_types and model_type != "timm_wrapper"

    def _get_config_class(self, model_type: object) -> Any:
        if not self._has_classifier(model_type):
            raise CasemateError(
                f"hf:{self.name} is of type {model_type!r}, not one of transformers' own image, "
                "text or audio classifiers; give one such as hf:microsoft/resnet-50, or timm:NAME."
            )
        return self.library.CONFIG_MAPPING[model_type]

    def _build_config(self, spec: NetworkSpec) -> Any:
        class_count, _, config = spec
        head = config.get(PUBLISHED_HEAD_KEY, {})
        if class_count == head.get("classes"):  # A new head is trained as single-label.
            require_single_label(f"hf:{self.name}", head.get("problem_type"))
        config_class = self._get_config_class(config.get("model_type"))
        fields = self._select_architecture_fields(config_class(), config)
        return config_class(**fields, num_labels=class_count)

    def _select_architecture_fields(self, default: Any, stored: Mapping[str, Any]) -> Any:
        """Return the fields of `stored` that the architecture of `default` itself declares.

        Fields that every config takes (`auto_map`, `attn_implementation`, `quantization_config`)
        and those of a backbone can name code to fetch and run, so they are dropped.
        """
        common = self.library.PretrainedConfig().to_dict()
        fields = {k: stored[k] for k in SPECIAL_TOKEN_KEYS if isinstance(stored.get(k), int)}
        for key in sorted(default.to_dict().keys() & stored.keys() - common.keys() - fields.keys()):
            if key.startswith("_") or "backbone" in key or "implementation" in key:
                continue
            fields[key] = stored[key]
            if isinstance(nested := getattr(default, key, None), self.library.PretrainedConfig):
                fields[key] = self._select_architecture_fields(nested, stored[key])
        return fields

    @contextmanager
    def _suppress_logging(self) -> Iterator[None]:
        """Hide transformers' progress bars, and its warnings about the head that is replaced."""
        logging = self.library.utils.logging
        verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if has_bars:
                logging.enable_progress_bar()
