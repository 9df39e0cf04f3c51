"""`ModelIO`: the input and output conventions that are attached to a trained model."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from casemate.data.audio.reading import AudioSchema
from casemate.data.image.geometry import ImageGeometry
from casemate.data.schema import Schema
from casemate.data.standardisation import Bounds, Standardisation
from casemate.data.tabular import TableSchema, TextSchema
from casemate.errors import CasemateError, require_number
from casemate.models.interface.outputs import Selector
from casemate.models.interface.preprocessing import Preprocessing

# A plain attribute survives copy.deepcopy and .to(), and stays out of the state_dict.
MODEL_IO_ATTRIBUTE = "_casemate_model_io"
IDENTITY_STANDARDISATION = Standardisation((0.0,), (1.0,))
DATA_FORMAT_FIELDS = ("geometry", "schema", "classes")
MAX_SAMPLE_COUNT = 2**26


@dataclass(frozen=True)
class ModelIO:
    """The preprocessing and the class names that a model was trained with.

    Attributes:
        standardisation: The mean and std with which the network's inputs are standardised.
        includes_standardisation: Whether the module applies them, as pipelines and hub models do.
        select: The key or position of the scores in the module's output.
        geometry: The size that image files are resized to.
        schema: The columns of a table, or the sample rate of audio.
        classes: The class names, in the order of the scores.
        pixel_range: The input values of a black and of a white pixel, for a model of images.
        array_columns: The training ranges of a table that was given as an array.
    """

    standardisation: Standardisation | None = None
    includes_standardisation: bool = False
    select: Selector | None = None
    geometry: ImageGeometry | None = None
    schema: Schema | None = None
    classes: tuple[str, ...] | None = None
    pixel_range: tuple[float, float] | None = None
    array_columns: TableSchema | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def external_standardisation(self) -> Standardisation | None:
        """The standardisation that the caller must apply before the module."""
        return None if self.includes_standardisation else self.standardisation

    @property
    def prepare(self) -> Callable[[Tensor], Tensor] | None:
        """The function from the threat's units to the module's inputs; None for the identity."""
        return self.external_standardisation.apply if self.external_standardisation else None

    @property
    def data_format(self) -> dict[str, Any]:
        """The fields that describe the data, which are also options of the readers."""
        return {name: getattr(self, name) for name in DATA_FORMAT_FIELDS}

    def serialise_data_format(self) -> dict[str, Any]:
        return {
            "geometry": self.geometry and asdict(self.geometry),
            "schema": self.schema and self.schema.to_json(),
            "classes": self.classes,
            "pixel_range": self.pixel_range,
            "array_columns": self.array_columns and asdict(self.array_columns),
        }

    def merge_options(
        self, standardisation: Standardisation | None, select: Selector | None
    ) -> Self:
        """Apply the caller's options. `standardisation` must be None or match the model's."""
        if standardisation and not is_same_standardisation(standardisation, self.standardisation):
            raise CasemateError(
                f"The options give {format_standardisation(standardisation)}, but the model "
                f"carries {format_standardisation(self.standardisation)}; omit mean and std. To "
                "use other values, load its state_dict into a new module."
            )
        return self if select is None else replace(self, select=select)


def get_model_io(module: object) -> ModelIO | None:
    """Return the `ModelIO` attached to `module` itself. `find_model_io` also searches inside."""
    if not isinstance(module, nn.Module):
        return None
    # Not getattr: a wrapper that forwards attributes may still change the inputs.
    return vars(unwrap_module(module)).get(MODEL_IO_ATTRIBUTE)


def set_model_io(module: nn.Module, model_io: ModelIO) -> None:
    """Attach `model_io` to `module`."""
    vars(unwrap_module(module))[MODEL_IO_ATTRIBUTE] = model_io


def clear_model_io(module: nn.Module) -> None:
    """Remove any `ModelIO` that is attached to `module`."""
    vars(unwrap_module(module)).pop(MODEL_IO_ATTRIBUTE, None)


def compute_pixel_range(bounds: Bounds) -> tuple[float, float]:
    """Return the range that integer pixels are scaled to under a threat with `bounds`."""
    low, high = (torch.as_tensor(bound, dtype=torch.float64).unique() for bound in bounds)
    is_scaled = len(low) == len(high) == 1 and bool((high - low).isfinite())
    return (float(low), float(high)) if is_scaled else (0.0, 1.0)


def get_hub_standardisation(preprocessing: Preprocessing) -> Standardisation:
    """Return the mean and std of `preprocessing`, in the channel order of the inputs."""
    order = slice(None, None, -1 if preprocessing.bgr else 1)
    return Standardisation(preprocessing.mean[order], preprocessing.std[order])


def parse_data_format(stored: Mapping[str, Any]) -> ModelIO:
    """Parse `stored`, a result of `ModelIO.serialise_data_format`."""
    geometry, schema, classes = (stored.get(name) for name in DATA_FORMAT_FIELDS)
    pixel_range, columns = stored.get("pixel_range"), stored.get("array_columns")
    return ModelIO(
        pixel_range=None if pixel_range is None else (float(pixel_range[0]), float(pixel_range[1])),
        array_columns=None if columns is None else TableSchema(**columns),
        geometry=None if geometry is None else ImageGeometry.from_json(geometry),
        schema=None if schema is None else _parse_schema(**schema),
        classes=None if classes is None else tuple(map(str, classes)),
    )


def _parse_schema(modality: str, **values: Any) -> Schema:
    types: dict[str, Any] = {cls.modality: cls for cls in (AudioSchema, TextSchema, TableSchema)}
    schema: Schema = types[modality](**values)
    # Every new recording is padded to this length, however short it is.
    if isinstance(schema, AudioSchema):
        require_number("samples", schema.samples, most=MAX_SAMPLE_COUNT)
    return schema


def unwrap_module(module: nn.Module) -> nn.Module:
    """Strip `module` of torch's own wrappers, which change neither inputs nor outputs."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    original = dict(module.named_children()).get("_orig_mod")
    return module if original is None else unwrap_module(original)


def is_same_standardisation(first: Standardisation | None, second: Standardisation | None) -> bool:
    """Compare `first` and `second` within float32 rounding. Scalars broadcast; None is (0, 1)."""
    first, second = first or IDENTITY_STANDARDISATION, second or IDENTITY_STANDARDISATION
    return all(
        (len(a) == len(b) or 1 in (len(a), len(b))) and np.allclose(a, b, rtol=1e-6, atol=0)
        for a, b in ((first.mean, second.mean), (first.std, second.std))
    )


def format_standardisation(standardisation: Standardisation | None) -> str:
    """Format `standardisation` for an error message."""
    if standardisation is None:
        return "no mean and std"
    return f"mean={list(standardisation.mean)} and std={list(standardisation.std)}"
