"""Building a trained model from its name and weights, and reading data in its format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import nn

from casemate.data.examples import Examples
from casemate.data.image.geometry import ImageGeometry
from casemate.data.image.imagenet import IMAGENET_CLASS_COUNT, expand_imagenet_classes
from casemate.data.standardisation import Standardisation
from casemate.errors import CasemateError
from casemate.models.inspection.provenance import set_training_fingerprints
from casemate.models.interface.preprocessing import Preprocessed
from casemate.models.loading.factory import (
    build_model,
    count_published_classes,
    get_native_geometry,
    get_published_class_names,
    rebuild_model,
)
from casemate.models.loading.user_file import is_file_spec
from casemate.models.loading.weights import load_weights
from casemate.models.model_io import (
    IDENTITY_STANDARDISATION,
    ModelIO,
    get_hub_standardisation,
    set_model_io,
)
from casemate.runs.record import RunRecord
from casemate.runs.run import find_weights_fingerprints, find_weights_record
from casemate.runtime.device import CPU
from casemate.runtime.randomness import fork_global_rng
from casemate.workflows.inputs.data_reading import UNKNOWN_GEOMETRY, ReadOptions


@dataclass(frozen=True)
class NamedModel:
    """A model's `name`, constructor `options` and `weights`, with the caller's mean and std."""

    name: str
    options: Mapping[str, Any]
    weights: str | PathLike[str] | None
    standardisation: Standardisation | None

    def build_with_data(self, data: Any, read_options: ReadOptions) -> tuple[nn.Module, Examples]:
        """Build the model and read `data` for it. Raise if it has no trained weights."""
        record = None if self.weights is None else find_weights_record(self.weights)
        if record is None:
            return self._build_from_options(data, read_options)
        examples = read_options.read_data(self.name, data, record.model_io, UNKNOWN_GEOMETRY)
        module = self._build_from_record(record, examples)
        if (fingerprints := find_weights_fingerprints(self.weights or "")) is not None:
            set_training_fingerprints(module, fingerprints)
        return module, examples

    def _build_from_record(self, record: RunRecord, examples: Examples) -> nn.Module:
        """Build the model for weights in a run directory, as `record` says it was trained."""
        architecture, model_io = record.architecture, record.model_io
        steps = architecture.preprocessing if architecture else None
        is_same = architecture is not None and architecture.name == self.name
        options = {**(architecture.options if architecture and is_same else {}), **self.options}
        if architecture and is_same and steps and options == architecture.options:
            with fork_global_rng(0, CPU):
                module = rebuild_model(architecture)
            load_weights(module, Path(self.weights or ""))
        else:
            trained_size = steps.height if steps else (record.input_shape or [None])[-1]
            if "size" not in options and get_native_geometry(self.name):
                options["size"] = trained_size
            class_count = architecture.classes if architecture else None
            module = replace(self, options=options)._instantiate_module(examples, class_count)
            if isinstance(module, Preprocessed) and steps is None:
                # The run trained the library's bare network, behind the run's own mean and std.
                standardisation = model_io.standardisation or IDENTITY_STANDARDISATION
                module = _replace_standardisation(module, standardisation)
                model_io = replace(model_io, includes_standardisation=True, select=None)
        set_model_io(module, model_io)
        return module

    def _build_from_options(self, data: Any, options: ReadOptions) -> tuple[nn.Module, Examples]:
        if not options.classes and self.weights is None:
            options = replace(options, classes=get_published_class_names(self.name) or ())
        native = get_native_geometry(self.name, **self.options)
        examples = options.read_data(self.name, data, None, native or UNKNOWN_GEOMETRY)
        model = self
        if native and self.weights is not None and self.options.get("size") is None:
            model = self._apply_trained_size(data, options, examples, native)
        try:
            module = model._instantiate_module(examples, None)
        except CasemateError:
            # The data may be a subset of ImageNet's classes, with weights for all 1000.
            if not expand_imagenet_classes(examples.classes, IMAGENET_CLASS_COUNT):
                raise
            module = model._instantiate_module(examples, IMAGENET_CLASS_COUNT)
        if isinstance(module, Preprocessed):
            if self.weights is not None and self.standardisation:
                module = _replace_standardisation(module, self.standardisation)
            set_model_io(module, ModelIO(get_hub_standardisation(module.preprocessing), True))
        return module, examples

    def _apply_trained_size(
        self, data: Any, options: ReadOptions, examples: Examples, native: ImageGeometry
    ) -> Self:
        """Override a hub model's `native` size, at which custom weights may not be trained."""
        sides = (examples.input_shape or ())[-2:]
        if options.size is not None and sides[0] == sides[1]:
            return replace(self, options={**self.options, "size": sides[0]})
        if len(sides) == 2 and sides != native.shape[1:]:
            raise CasemateError(
                f"The images are {sides[0]} × {sides[1]} and {self.name} would resize them to "
                f"{native.height} × {native.width}, but the weights do not state their size; give "
                f"the size that the network was trained at, such as --model.size {sides[0]} or "
                f"--model.size {native.height} (in Python, model_options={{'size': ...}})."
            )
        is_published = len(examples.classes or ()) == count_published_classes(self.name)
        if options.size is None and not is_published:
            # Raises an error that asks for the size, if the files need resizing.
            options.read_data(self.name, data, None, UNKNOWN_GEOMETRY)
        return self

    def _instantiate_module(self, examples: Examples, class_count: int | None) -> nn.Module:
        count = class_count or len(examples.classes or ())
        count = count or max(2, int(examples.targets.max()) + 1)
        keeps_head = self.weights is None and count_published_classes(self.name) > 0
        build = partial(
            build_model,
            self.name,
            input_shape=examples.input_shape or (),
            classes=None if keeps_head else count,
            weights=None if self.weights is None else Path(self.weights),
            options=self.options,
            is_normalised=self.standardisation is not None,
        )
        with fork_global_rng(0, CPU):
            module, record = build()
            # A user's factory may load weights itself; otherwise two builds differ.
            is_custom = is_file_spec(self.name)
            if record.trained or (is_custom and not _are_weights_random(module, build()[0])):
                return module
        raise CasemateError(
            f"{self.name} has no trained weights for these {count} classes; give --weights, or "
            "train it with `casemate harden`."
        )


def _replace_standardisation(
    module: Preprocessed, standardisation: Standardisation
) -> Preprocessed:
    """Replace the library's mean and std, which apply only to its published weights."""
    steps = module.preprocessing
    order, channel_count = slice(None, None, -1 if steps.bgr else 1), len(steps.mean)
    mean, std = (
        (values * channel_count if len(values) == 1 else values)[order]
        for values in (standardisation.mean, standardisation.std)
    )
    if len(mean) != channel_count or len(std) != channel_count:
        raise CasemateError(f"mean and std must have 1 or {channel_count} values for this model.")
    steps = replace(steps, mean=mean, std=std)
    return Preprocessed(module.backbone, steps, **module.arguments).eval()


def _are_weights_random(first: nn.Module, second: nn.Module) -> bool:
    pairs = zip(first.parameters(), second.parameters(), strict=False)
    is_equal = [a.equal(b) for a, b in pairs if not nn.parameter.is_lazy(a) and a.ndim > 1]
    return bool(is_equal) and not any(is_equal)
