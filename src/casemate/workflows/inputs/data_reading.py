"""Reading data in the format that a trained model expects: size, schema and class order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from casemate.data.audio.reading import AudioSchema
from casemate.data.examples import Examples
from casemate.data.image.geometry import ImageGeometry
from casemate.data.reading import read_examples
from casemate.data.standardisation import Standardisation
from casemate.data.tabular import TableSchema
from casemate.defenses.pipeline.core import Pipeline
from casemate.errors import CasemateError, require_count, require_number
from casemate.models.classifier import Classifier
from casemate.models.estimators.adapter import (
    build_table_request,
    get_estimator_classes,
    is_estimator,
)
from casemate.models.execution.modules import Model, as_module, get_weight_device
from casemate.models.execution.state import reset_autograd_modes, restore_buffers_on_exit
from casemate.models.interface.outputs import Selector
from casemate.models.interface.preprocessing import MAX_IMAGE_SIZE, Preprocessed
from casemate.models.interface.sample_rates import get_required_sample_rate
from casemate.models.interface.wrapped_models import find_model_io, resolve_model_io
from casemate.models.model_io import (
    ModelIO,
    compute_pixel_range,
    format_standardisation,
    is_same_standardisation,
)
from casemate.models.stages import list_stages
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import ByColumn, Threat
from casemate.threats.tabular.column_lookup import resolve_table_schema

SizeOption = int | Sequence[int]

# A sentinel for an unknown input size: the reader returns it only if the images need resizing.
UNKNOWN_GEOMETRY = ImageGeometry(3, 1, 1, crop=0.5)
_STAGE_ORDER_MESSAGE = "Purifiers run before standardisation; give mean and std to the Pipeline."


@dataclass(frozen=True)
class ReadOptions:
    """The caller's options for reading data, which `audit` documents."""

    classes: tuple[str, ...] = ()
    size: SizeOption | None = None
    crop: float = 1.0
    sample_rate: int | None = None
    label: str | None = None
    text: str | None = None

    def read_data(
        self, model: object, data: Any, model_io: ModelIO | None, prefer: ImageGeometry | None
    ) -> Examples:
        """Read `data` for `model`. Raise instead of resizing images to a guessed size."""
        arguments = self.build_reader_arguments(model, data, model_io or ModelIO())
        arguments["schema"] = arguments["schema"] or build_table_request(model)
        examples = read_examples(data, prefer=prefer, **arguments)
        if examples.geometry == UNKNOWN_GEOMETRY:
            raise CasemateError(
                "The images are large or differ in size; give the size that the model was trained "
                "at, such as --size 224."
            )
        self.require_applied(examples, arguments["geometry"])
        return examples

    def build_reader_arguments(self, model: object, data: Any, model_io: ModelIO) -> dict[str, Any]:
        """Return the reader's arguments: these options, with defaults from `model_io`."""
        self._require_compatible(model_io)
        schema = model_io.schema
        if schema is None:
            rate = get_required_sample_rate(model) if self.sample_rate is None else self.sample_rate
            schema = None if rate is None else AudioSchema(rate)
        geometry = _resolve_geometry(data, self.size, self.crop)
        if geometry and (trained := model_io.geometry):
            geometry = replace(geometry, channels=trained.channels)
            if (geometry.shape, geometry.crop) == (trained.shape, trained.crop):
                geometry = trained
        return {
            "geometry": geometry or model_io.geometry,
            "classes": self.classes or model_io.classes,
            "schema": schema,
            "label": self.label,
            "text": self.text,
        }

    def require_applied(self, examples: Examples, geometry: ImageGeometry | None) -> None:
        if self.size is not None and examples.geometry != geometry:
            raise CasemateError("size and crop are for image files; resize other inputs yourself.")
        if self.sample_rate is not None and not isinstance(examples.schema, AudioSchema):
            raise CasemateError("sample_rate is for audio files; resample other inputs yourself.")

    def require_same_format(self, model_io: ModelIO) -> None:
        """Raise if these options would change how a run's own data is read."""
        self._require_compatible(model_io)
        if self.size is not None or self.crop != 1 or self.classes not in ((), model_io.classes):
            raise CasemateError("size, crop and classes need data; give data too, or omit them.")

    def _require_compatible(self, model_io: ModelIO) -> None:
        schema, classes = model_io.schema, model_io.classes or ()
        if isinstance(schema, AudioSchema) and self.sample_rate not in (None, schema.rate):
            raise CasemateError(
                f"sample_rate is {self.sample_rate}, but the model was trained at {schema.rate} "
                "Hz; omit sample_rate."
            )
        if self.classes != classes and sorted(self.classes) == sorted(classes):
            raise CasemateError(
                f"classes is {list(self.classes)!s:.80}, but the model was trained with the order "
                f"{list(classes)!s:.80}; omit classes."
            )


def read_model_inputs(
    model: Model, data: Any, options: ReadOptions, model_io: ModelIO | None = None
) -> Examples:
    """Read `data` with `options` and the format in `model_io`, by default that of `model`."""
    if is_estimator(model):
        classes = options.classes or get_estimator_classes(model) or ()
        return replace(options, classes=tuple(classes)).read_data(model, data, None, None)
    module = as_module(model)
    sizes = (m.preprocessing.geometry for m in module.modules() if isinstance(m, Preprocessed))
    model_io = model_io or find_model_io(module)
    return options.read_data(module, data, model_io, next(sizes, UNKNOWN_GEOMETRY))


def infer_model_io(
    model: Model,
    examples: Examples,
    standardisation: Standardisation | None = None,
    select: Selector | None = None,
) -> ModelIO:
    """Merge the `ModelIO` attached to `model` with `standardisation` and `select`."""
    if is_estimator(model):
        return ModelIO(standardisation, select=select)
    module, sample = as_module(model), examples.spread(min(2, len(examples)))
    if not isinstance(module, Pipeline):
        model_io = resolve_model_io(module, sample, standardisation, select)
        if model_io.external_standardisation and list_stages(module):
            raise CasemateError(_STAGE_ORDER_MESSAGE)
        return model_io
    if standardisation and module.model_io.standardisation is None:
        raise CasemateError(_STAGE_ORDER_MESSAGE)
    bare = module.bare
    expected = resolve_model_io(bare.model, sample, bare.standardisation).external_standardisation
    if not is_same_standardisation(expected, bare.standardisation):
        raise CasemateError(
            f"The Pipeline has {format_standardisation(bare.standardisation)}, but the loaded "
            f"model inside it needs {format_standardisation(expected)}; pass those to it."
        )
    return module.model_io.merge_options(standardisation, None if select == bare.select else select)


def _resolve_geometry(data: Any, size: SizeOption | None, crop: float) -> ImageGeometry | None:
    """Return the geometry for `size` and `crop`, with the channels of the images in `data`."""
    require_number("crop", crop, 0.25, 1)
    if size is None:
        if crop != 1:
            raise CasemateError("crop is a fraction of the resized image; give size too.")
        return None
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2):
        raise CasemateError(f"size must be a side, or a height and a width, got {size!r}.")
    for side in sides:
        require_count("size", side, 1, MAX_IMAGE_SIZE)
    if (native := read_examples(data).geometry) is None:
        raise CasemateError("size is for images, and the data is of another kind; omit size.")
    return ImageGeometry(native.channels, sides[0], sides[-1], crop, resize="center")


def resolve_column_threat(threat: Threat, examples: Examples, model_io: ModelIO) -> Threat:
    """Resolve `threat` with the columns in `model_io` if `examples` have no schema."""
    columns = model_io.schema or model_io.array_columns
    has_same_width = isinstance(columns, TableSchema) and examples.input_shape == (columns.width,)
    if examples.schema or not has_same_width:
        return threat
    described = examples.subset(torch.arange(len(examples)))
    described.schema = columns
    return threat.resolve_for_data(described)


def describe_array_columns(threat: Threat, train: Examples) -> TableSchema | None:
    """Return the column ranges of the arrays `train` that `threat` needs in later audits."""
    has_column_budgets = any(isinstance(member, ByColumn) for member in threat.members)
    return resolve_table_schema(train) if has_column_budgets and train.schema is None else None


def check_pixel_range(model_io: ModelIO, threat: Threat, examples: Examples) -> None:
    """Raise if `threat` scales the integer pixels of `examples` to another range than training."""
    if model_io.pixel_range and (examples.is_uint8 or examples.pixel_type == "uint16"):
        actual = compute_pixel_range(threat.input_bounds)
        if actual != model_io.pixel_range:
            raise CasemateError(
                f"The model was trained on pixels in the range {model_io.pixel_range}, and these "
                f"bounds scale them to {actual}; give bounds={model_io.pixel_range}."
            )


def count_outputs(module: nn.Module, examples: Examples, model_io: ModelIO) -> int:
    """Return the number of classes that `module`, called as `model_io` says, scores."""
    sample = examples.spread(min(2, len(examples)))
    device = get_weight_device(module) or sample.device
    sample = sample.to(device)
    with reset_autograd_modes(device), fork_global_rng(0, device), restore_buffers_on_exit(module):
        classifier = Classifier(module, sample, prepare=model_io.prepare, select=model_io.select)
        return classifier.class_count
