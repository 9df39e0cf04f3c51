"""The metadata of exported files: their signature and the preprocessing that they expect."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from casemate.data.audio.reading import AudioSchema
from casemate.data.examples import Examples
from casemate.data.image.resizing import describe_image_steps
from casemate.data.standardisation import Bounds, Standardisation
from casemate.data.tabular import TableSchema
from casemate.defenses.pipeline.core import Pipeline
from casemate.exporting.inference import InferenceModule, NamedOutputs
from casemate.models.interface.preprocessing import Preprocessed
from casemate.registry import get_registered_id
from casemate.runs.record import serialise_option
from casemate.version import __version__

Metadata = dict[str, Any]

FORMAT_VERSION = 1
TENSOR_DESCRIPTIONS = {
    "inputs": "A batch of examples, prepared as `before` says.",
    "lengths": "How much of the last dimension of each example is real, and not padding.",
    "scores": "A column for each class. The largest is the answer.",
    "rejected": "True where the input is refused. Its scores are then not to be relied on.",
    "suspicion": "A column for each of `alarms`. Above 0, or not a number, it refuses the input.",
}


def describe_signature(args: Sequence[Tensor], outputs: NamedOutputs, is_random: bool) -> Metadata:
    """Describe the shape, dtype and meaning of the graph's inputs `args` and its `outputs`."""
    inputs = dict(zip(("inputs", "lengths"), args, strict=False))
    return {
        "format": FORMAT_VERSION,
        "casemate": __version__,
        "inputs": {name: _describe_tensor(name, values) for name, values in inputs.items()},
        "outputs": {name: _describe_tensor(name, values) for name, values in outputs.items()},
        "random": is_random,
    }


def describe_processing(module: InferenceModule, examples: Examples, bounds: Bounds) -> Metadata:
    """Describe the steps that callers apply (`before`) and that the graph applies (`inside`)."""
    model = module.model
    return {
        "before": _describe_preprocessing(examples, bounds),
        "inside": _describe_graph_steps(model, module.standardisation, module.select),
        "alarms": model.alarm_names if isinstance(model, Pipeline) else [],
    }


def _describe_tensor(name: str, values: Tensor) -> Metadata:
    shape, dtype = ["batch", *values.shape[1:]], str(values.dtype).removeprefix("torch.")
    return {"shape": shape, "type": dtype, "meaning": TENSOR_DESCRIPTIONS[name]}


def _describe_preprocessing(examples: Examples, bounds: Bounds) -> Metadata:
    schema, geometry = examples.schema, examples.geometry
    if isinstance(schema, AudioSchema):
        samples = (examples.input_shape or ())[-1]
        steps = [
            "Decode to values from -1 to 1, and take the mean of the channels.",
            f"Resample to {schema.rate} samples a second, and divide by any peak above 1.",
            f"Pad the end with zeros to {samples} samples. Longer clips must be split.",
        ]
        return {"kind": "audio", "steps": steps, "rate": schema.rate, "samples": samples}
    if isinstance(schema, TableSchema):
        steps = [
            "Write each of `columns` from its `start`. Numbers keep their own units.",
            "A binary column is 0 or 1. Any `categories` that it has are the words for those.",
            "A date is the days since 1970-01-01 UTC.",
            "A category is one-hot in the order of `categories`"
            f"{'' if schema.is_case_sensitive else ', whatever its case'}. One that is not listed "
            "is all zeros.",
            "A missing cell becomes `fill`, which for a category is a position in `categories`.",
        ]
        traits = schema.names, schema.kinds, schema.column_slices, schema.categories, schema.fill
        columns = [
            {"name": name, "kind": kind, "start": span.start, "categories": [*names], "fill": fill}
            for name, kind, span, names, fill in zip(*traits, strict=True)
        ]
        return {"kind": "table", "steps": steps, "columns": columns}
    low, high = (torch.as_tensor(bound, dtype=torch.float64) for bound in bounds)
    limits = {"range": [b.tolist() if b.isfinite().all() else None for b in (low, high)]}
    if geometry is None:
        return {"kind": "array", "steps": ["Give values in the data's own units."]} | limits
    steps = [
        *describe_image_steps(geometry),
        "Put the channels first, and scale 0 to 255 (0 to 65,535 for 16 bits) onto `range`, or "
        "onto 0 to 1 if that is open.",
    ]
    return {"kind": "image", "steps": steps} | asdict(geometry) | limits


def _describe_graph_steps(
    model: nn.Module, standardisation: Standardisation | None, select: Any
) -> list[Metadata]:
    if isinstance(model, Pipeline):
        stages = [{"step": "detect", "id": get_registered_id(s)} for s in model.detectors]
        stages += [{"step": "purify", "id": get_registered_id(s)} for s in model.purifiers]
        bare = model.bare
        return stages + _describe_graph_steps(bare.model, bare.standardisation, bare.select)
    steps = [{"step": "standardise"} | asdict(standardisation)] if standardisation else []
    built_in = (m.preprocessing for m in model.modules() if isinstance(m, Preprocessed))
    steps += [{"step": "resize and standardise"} | asdict(p) for p in dict.fromkeys(built_in)]
    steps.append({"step": "classify"})
    if select is not None:
        steps.append({"step": "select", "part": "a function" if callable(select) else select})
    return list(serialise_option(steps))
