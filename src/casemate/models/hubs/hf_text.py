"""Hugging Face sequence classifiers, with the tokenizer inside the module and in the record."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from casemate.errors import CasemateError, import_extra
from casemate.models.hubs.base import NetworkSpec
from casemate.models.hubs.hf_base import TransformersHub
from casemate.models.interface.tokens import map_length_buckets, require_texts

TOKENIZER_KEY, TRUNCATE_KEY = "casemate_tokenizer", "casemate_truncate"

# On a CPU the cost is per padded token, and on an accelerator per call.
CPU_BUCKET_LIMITS = 2**11, 0.2
ACCELERATOR_BUCKET_LIMITS = 2**15, math.inf
# A token's type id is packed above its id, so that the two are padded together.
TYPE_SHIFT = 32


class Tokenised(nn.Module):
    """A `backbone` with its `tokenizer`, from a list of strings to logits."""

    def __init__(self, backbone: Any, tokenizer: Mapping[str, Any], *, truncate: bool) -> None:
        super().__init__()
        self.backbone = backbone
        # The definition is JSON that holds the whole vocabulary, and can name no file or code.
        library = import_extra("tokenizers", "hf")
        self.tokenizer = library.Tokenizer.from_str(tokenizer["definition"])
        self.max_tokens = None if tokenizer["limit"] is None else int(tokenizer["limit"])
        if position_count := _count_usable_positions(backbone):
            self.max_tokens = min(self.max_tokens or position_count, position_count)
        self.input_names = set(tokenizer["inputs"])
        self.pads_left = tokenizer["padding_side"] == "left"
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        if truncate and self.max_tokens:
            side = tokenizer["truncation_side"]
            self.tokenizer.enable_truncation(self.max_tokens, direction=side)

    def forward(self, texts: Sequence[str]) -> Tensor:
        require_texts(texts)
        rows = [*map(self._pack_tokens, texts, self.tokenizer.encode_batch(list(texts)))]
        device = self.backbone.device
        tokens, padding = CPU_BUCKET_LIMITS if device.type == "cpu" else ACCELERATOR_BUCKET_LIMITS
        if self.pads_left or "attention_mask" not in self.input_names:
            padding = 0  # Such a model would attend to the padding, or pool its output from it.
        return map_length_buckets(
            rows, self._compute_logits, device, max_tokens=tokens, max_padding=padding
        )

    def _pack_tokens(self, text: str, encoded: Any) -> list[int]:
        if self.max_tokens and len(encoded) > self.max_tokens:
            raise CasemateError(
                f"The text {text[:30]!r}… has {len(encoded)} tokens and the model takes "
                f"{self.max_tokens}; shorten the texts, or have the model ignore the rest with its "
                "option truncate (--model.truncate true)."
            )
        pairs = zip(encoded.ids, encoded.type_ids, strict=True)
        return [token | kind << TYPE_SHIFT for token, kind in pairs] or [self._pad_token_id]

    def _compute_logits(self, packed: Tensor, mask: Tensor) -> Tensor:
        optional = {"attention_mask": mask.long(), "token_type_ids": packed >> TYPE_SHIFT}
        tokens = torch.where(mask, packed & (2**TYPE_SHIFT - 1), self._pad_token_id)
        inputs = {name: value for name, value in optional.items() if name in self.input_names}
        return self.backbone(input_ids=tokens, **inputs).logits

    @property
    def _pad_token_id(self) -> int:
        return int(self.backbone.config.pad_token_id)


def _count_usable_positions(backbone: nn.Module) -> int | None:
    """Count the positions of RoBERTa-like models, which start after the padding index."""
    for name, layer in backbone.named_modules():
        padding_index = getattr(layer, "padding_idx", None)
        if name.endswith("embeddings.position_embeddings") and padding_index is not None:
            return len(layer.weight) - padding_index - 1
    return None


class HuggingFaceText(TransformersHub):
    """A Hugging Face sequence classifier."""

    task = "Sequence"
    input_kind = "text"
    head_names = ("ForSequenceClassification",)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        tokenizer = self._load_published("AutoTokenizer")
        # With no files, transformers makes up a tokenizer that reads every word as unknown.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise CasemateError(
                f"hf:{self.name} has no tokenizer that can be stored as tokenizer.json; save one "
                "beside it, or give a module of your own that takes a list of strings."
            )
        # A decoder is often published without a padding token, which batches need.
        padding = config.get("pad_token_id"), tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        position_count = getattr(self._published_config, "max_position_embeddings", 0)
        limits = tokenizer.model_max_length, position_count
        return config | {
            "pad_token_id": next(token for token in padding if token is not None),
            TOKENIZER_KEY: {
                # Without a limit, one of these is negative and the other huge.
                "limit": min((n for n in limits if n and 0 < n < 2**31), default=None),
                "inputs": list(tokenizer.model_input_names),
                "padding_side": tokenizer.padding_side,
                "truncation_side": tokenizer.truncation_side,
                "definition": tokenizer.backend_tokenizer.to_str(),
            },
        }

    def _wrap_backbone(self, backbone: nn.Module, spec: NetworkSpec) -> Tokenised:
        truncate = bool(spec.config.get(TRUNCATE_KEY))
        return Tokenised(backbone, spec.config[TOKENIZER_KEY], truncate=truncate)
