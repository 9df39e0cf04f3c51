"""Encoding adversarial inputs as files that remain adversarial when they are read back."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from casemate.attacks.audio.waveform import project_to_16_bits
from casemate.attacks.goals import Goal
from casemate.data.audio.reading import AudioSchema
from casemate.data.audio.waveforms import encode_wav, to_16_bits
from casemate.data.batch import Batch, Inputs
from casemate.data.examples import Examples
from casemate.data.schema import Schema
from casemate.data.tabular import TableSchema
from casemate.models.classifier import Classifier
from casemate.runtime.rows import find_true_indices, flatten_examples, select_per_example
from casemate.threats.balls import Ball
from casemate.threats.base import Threat

MAX_PIXEL_VALUE = 255


def encode_examples(
    model: Classifier,
    examples: Examples,
    batch: Batch,
    adversarial: Inputs,
    threat: Threat,
    goal: Goal,
) -> tuple[dict[int, dict[str, Any]], dict[str, bytes]]:
    """Encode each of `adversarial` that reaches `goal`: entries by index, and files by name."""
    schema, suffix = examples.schema, ".wav" if isinstance(examples.schema, AudioSchema) else ".png"
    is_quantised = torch.zeros(len(batch), dtype=torch.bool, device=model.device)
    if isinstance(adversarial, Tensor):
        adversarial = adversarial.to(model.device)
        for member in threat.members if suffix == ".wav" or _is_image(batch, threat) else ():
            ball = member.around(batch)
            if not isinstance(ball, Ball):
                continue
            for rounded in _list_roundings(ball, adversarial, suffix):
                is_valid = ball.contains(rounded) & goal.reached(model.scores(ball.render(rounded)))
                adversarial = select_per_example(is_valid & ~is_quantised, rounded, adversarial)
                is_quantised = is_quantised | is_valid
    scores = model.scores(batch.with_inputs(adversarial))
    names, entries, files = examples.classes, {}, {}
    for row in find_true_indices(goal.reached(scores)).tolist():
        index, label = int(batch.index[row]), int(batch.targets[row])
        prediction, x = int(scores[row].argmax()), adversarial[row]
        entry: dict[str, Any] = {
            "index": index,
            "source": examples.describe_example(index),
            "label": names[label] if names else label,
            "prediction": names[prediction] if names and prediction < len(names) else prediction,
        }
        if isinstance(x, str):
            entry |= {"clean": batch.inputs[row], "attacked": x}
        elif isinstance(schema, TableSchema):
            entry |= _describe_row(schema, batch.select(slice(row, row + 1)), x.to(batch.device))
        else:
            name = entry["file"] = f"{index:06d}{suffix if is_quantised[row] else '.npy'}"
            x = batch.select(slice(row, row + 1)).restore_missing_values(x[None])[0]
            unpadded = x if batch.lengths is None else x[..., : int(batch.lengths[row])]
            files[name] = _encode_file(name, unpadded.cpu(), schema)
        entries[index] = entry
    return entries, files


def convert_adversarial_rows(batch: Batch, adversarial: Tensor) -> Any:
    """Return `adversarial` in the container of `batch`'s data. Numeric arrays become tensors.

    A file's rows come in the form that the model takes: a DataFrame only for an estimator.
    """
    table, rows = batch.table, batch.source_index
    if table is None or rows is None:
        return adversarial
    if table.is_from_file and not table.is_for_estimator:
        return table.restore_missing_values(rows, adversarial)
    if table.array is None:
        return table.export_rows(rows, adversarial)
    array = table.apply_changes_to_array(rows, adversarial)
    return torch.from_numpy(array) if array.dtype.kind in "biuf" else array


def build_adversarial_frame(
    examples: Examples, entries: Sequence[Mapping[str, Any]]
) -> pd.DataFrame | None:
    """Rebuild the `entries` of `encode_examples` with the dtypes of `examples`, if tabular."""
    if examples.table is None or not isinstance(examples.schema, TableSchema):
        return None
    batch = examples.take(torch.tensor([entry["index"] for entry in entries], dtype=torch.int64))
    x = batch.x.clone()
    for row, entry in enumerate(entries):
        for index, value in entry["encoded_changes"]:
            x[row, index] = value
    return examples.table.export_rows(examples.locate_source(batch.index)[1], x)


def _describe_row(schema: TableSchema, clean: Batch, x: Tensor) -> dict[str, Any]:
    """Return the attacked row `x` as plain values, with the encoded changes that rebuild it."""
    changes = [[index, float(x[index])] for index in find_true_indices(x != clean.x[0]).tolist()]
    before, after = schema.decode_row(clean.x[0]), schema.decode_row(x)
    if clean.table is not None and clean.source_index is not None:
        frames = (clean.table.apply_changes(clean.source_index, row) for row in (clean.x, x[None]))
        before, after = (_convert_to_json(frame, clean.table.features) for frame in frames)
    changed = [name for name in after if after[name] != before[name]]
    return {"changed": changed, "attacked": after, "encoded_changes": changes}


def _convert_to_json(frame: pd.DataFrame, columns: Sequence[int]) -> dict[str, Any]:
    """Convert the one row of `frame`. Missing cells become None, and non-JSON types strings."""
    row = {}
    for column in columns:
        (cell,) = frame.iloc[:, column].tolist()
        cell = cell.item() if isinstance(cell, np.number | np.bool) else cell
        is_plain = isinstance(cell, str | int) or (isinstance(cell, float) and math.isfinite(cell))
        cell = cell if is_plain else None if pd.isna(cell) is True else str(cell)
        row[str(frame.columns[column])] = cell
    return row


def _list_roundings(ball: Ball, adversarial: Tensor, suffix: str) -> list[Tensor]:
    if suffix == ".wav":
        return [to_16_bits(project_to_16_bits(ball, adversarial))]
    return [_round_to_pixels(adversarial), _round_within_ball(ball, adversarial)]


def _is_image(batch: Batch, threat: Threat) -> bool:
    low, high = map(torch.as_tensor, threat.input_bounds)
    has_image_shape = batch.x.ndim == 4 and batch.x.shape[1] in (1, 3)
    return has_image_shape and bool((low == 0).all() and (high == 1).all())


def _round_to_pixels(x: Tensor) -> Tensor:
    return (x * MAX_PIXEL_VALUE).round() / MAX_PIXEL_VALUE


def _round_within_ball(ball: Ball, point: Tensor) -> Tensor:
    """Round towards the clean input, then round up the largest remainders that fit the ball."""
    base = (ball.origin * MAX_PIXEL_VALUE).round()
    offset = point * MAX_PIXEL_VALUE - base
    steps = (flatten_examples(offset).abs() + 1e-3).floor()
    if ball.p in (1, 2):
        residual, order = (flatten_examples(offset).abs() - steps).sort(1, descending=True)
        costs = ((steps + 1) ** ball.p - steps**ball.p).gather(1, order)
        slack = (ball.radius * MAX_PIXEL_VALUE) ** ball.p - (steps**ball.p).sum(1)
        is_raised = (costs.cumsum(1) <= slack[:, None]) & (residual > 1e-3)
        steps = steps.scatter_add(1, order, is_raised.to(steps))
    pixels = base + steps.view_as(offset) * offset.sign()
    return pixels.clamp(0, MAX_PIXEL_VALUE) / MAX_PIXEL_VALUE


def _encode_file(name: str, x: Tensor, schema: Schema | None) -> bytes:
    file = io.BytesIO()
    if name.endswith(".npy"):
        np.save(file, x.numpy())
    elif isinstance(schema, AudioSchema):
        file.write(encode_wav(x, schema.rate))
    else:
        pixels = (x * MAX_PIXEL_VALUE).round().byte().permute(1, 2, 0).squeeze(2)
        Image.fromarray(pixels.numpy()).save(file, "PNG")
    return file.getvalue()
