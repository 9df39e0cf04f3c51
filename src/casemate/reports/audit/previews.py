"""Previews of a few examples, clean and attacked, for the examples page."""

import math
from itertools import takewhile
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from casemate.data.audio.reading import AudioSchema
from casemate.data.batch import Inputs
from casemate.data.examples import Examples
from casemate.data.sampling import list_varied_indices
from casemate.data.tabular import TableSchema
from casemate.evaluation.result import AuditResult
from casemate.reports.audit import record
from casemate.reports.audit.record import ExamplePreview, ImagePreview, InputRecord, ValueChange
from casemate.reports.display_names import strip_common_directory
from casemate.reports.rendering.audio_previews import build_audio_preview
from casemate.reports.rendering.pages import encode_png

MAX_PREVIEWS = 6
MIN_ROBUST_PREVIEWS = 2
MAX_CHANGES = 4
MAX_CELLS = 12
MAX_PREVIEW_SIDE = 256
MAX_TEXT_LENGTH = 600
IMAGE_CHANNELS = (1, 3)
# Below this side, or beyond this aspect, rows and columns are more likely a table or a recording.
MIN_IMAGE_SIDE = 8
MAX_IMAGE_ASPECT = 4


class PreviewInputs:
    """Copies of the inputs to preview, taken at once as the caller may change or free its data."""

    def __init__(self, result: AuditResult, examples: Examples) -> None:
        self.examples, self.bounds = examples, result.threat.input_bounds
        self.indices = _select_preview_indices(result)
        clean = examples.load_inputs(torch.tensor(self.indices))
        self.clean = _copy_inputs(clean, list(range(len(self.indices))))
        self.attacked = _copy_inputs(result.adversarial, self.indices)

    def list_names(self) -> list[str] | None:
        """Return each example's name, or None if the examples are only numbered."""
        examples, indices = self.examples, range(len(self.examples))
        names = [examples.describe_example(index) for index in indices]
        is_numbered = all(names[i] == Examples.describe_example(examples, i) for i in indices)
        return None if is_numbered else strip_common_directory(names)

    def build_previews(self) -> list[ExamplePreview]:
        return list(map(self._build_preview, self.indices, self.clean, self.attacked))

    def _build_preview(self, index: int, clean: Any, attacked: Any) -> ExamplePreview:
        if isinstance(clean, str) or isinstance(attacked, str):
            return ExamplePreview(index, texts=_build_text_preview(str(clean), str(attacked)))
        schema = self.examples.schema
        if isinstance(schema, TableSchema):
            cells = [record.CellChange(*c) for c in schema.describe_changes(clean, attacked)]
            return ExamplePreview(index, cells=cells[:MAX_CELLS], more_cells=len(cells[MAX_CELLS:]))
        if isinstance(schema, AudioSchema):
            return ExamplePreview(index, clips=build_audio_preview(clean, attacked, schema.rate))
        if _as_image(clean) is None:
            return ExamplePreview(index, changes=_find_largest_changes(clean, attacked))
        return ExamplePreview(index, pictures=_build_image_preview(clean, attacked, self.bounds))


def describe_inputs(inputs: Inputs) -> InputRecord:
    """Return the kind (text, image or array) and the shape of one of `inputs`."""
    if not isinstance(inputs, Tensor):
        return InputRecord("text", [])
    if (image := _as_image(inputs[0])) is None:
        return InputRecord("array", list(inputs.shape[1:]))
    return InputRecord("image", list(image.shape))


def _select_preview_indices(result: AuditResult) -> list[int]:
    """Select mostly broken examples, then robust ones; clean errors if there are no others."""
    broken = list_varied_indices(result.correct & ~result.robust, result.labels)
    is_robust = result.robust if result.untested is None else result.robust & ~result.untested
    robust = list_varied_indices(is_robust, result.labels)
    broken = broken[: MAX_PREVIEWS - min(MIN_ROBUST_PREVIEWS, len(robust))]
    return (broken + robust or list_varied_indices(~is_robust, result.labels))[:MAX_PREVIEWS]


def _copy_inputs(inputs: Inputs, indices: list[int]) -> Inputs:
    if isinstance(inputs, Tensor):
        return inputs[indices].detach().cpu()
    return [inputs[index] for index in indices]


def _as_image(x: Tensor) -> Tensor | None:
    """Return `x` as (channels, height, width) if its shape suggests an image, or else None."""
    if x.dim() == 2:
        short, long = sorted(x.shape)
        return x[None] if short >= max(MIN_IMAGE_SIDE, long / MAX_IMAGE_ASPECT) else None
    if x.dim() == 3:
        for image in (x, x.permute(2, 0, 1)):
            if len(image) in IMAGE_CHANNELS and min(image.shape[1:]) > 1:
                return image
    return None


def _build_image_preview(
    clean: Tensor, attacked: Tensor, bounds: tuple[Tensor | float, Tensor | float]
) -> ImagePreview:
    low, high = (torch.as_tensor(bound, dtype=clean.dtype, device="cpu") for bound in bounds)
    low, high = low.where(low.isfinite(), clean.min()), high.where(high.isfinite(), clean.max())
    span = (high - low).where(high > low, 1)
    change = ((attacked - clean) / span).nan_to_num(0, 0, 0)
    largest = float(change.abs().max())
    gain = 0.5 / largest if largest else 1.0
    images = (clean - low) / span, (attacked - low) / span, 0.5 + change.double() * gain
    before, after, difference = map(_encode_image, images)
    return ImagePreview(before, after, difference, gain)


def _encode_image(values: Tensor) -> str:
    image = _as_image(values)
    assert image is not None
    levels = image.nan_to_num().clamp(0, 1).mul(255).round().byte()
    thumbnail = Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())
    # Smoothing would average a perturbation away.
    thumbnail.thumbnail((MAX_PREVIEW_SIDE, MAX_PREVIEW_SIDE), Image.Resampling.NEAREST)
    return encode_png(thumbnail)


def _find_largest_changes(clean: Tensor, attacked: Tensor) -> list[ValueChange]:
    sizes = (attacked - clean).abs().flatten()
    changes = []
    for flat_index in sizes.topk(min(MAX_CHANGES, int(sizes.count_nonzero()))).indices:
        position = [int(index) for index in torch.unravel_index(flat_index, clean.shape)]
        values = (float(x.flatten()[flat_index]) for x in (clean, attacked))
        before, after = (value if math.isfinite(value) else None for value in values)
        changes.append(ValueChange(position, before, after))
    return changes


def _build_text_preview(clean: str, attacked: str) -> record.TextPreview:
    """Cut long texts to the span where they first differ."""
    start = 0
    if clean != attacked and max(len(clean), len(attacked)) > MAX_TEXT_LENGTH:
        shared = sum(takewhile(bool, map(str.__eq__, clean, attacked)))
        start = max(0, shared - MAX_TEXT_LENGTH // 3)
    end = start + MAX_TEXT_LENGTH
    before, after = (
        "…" * (start > 0) + text[start:end] + "…" * (len(text) > end) for text in (clean, attacked)
    )
    return record.TextPreview(before, after)
