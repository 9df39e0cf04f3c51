"""Building a module from a model name, or from a run's `ModelRecord`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from casemate.data.image.geometry import ImageGeometry
from casemate.errors import CasemateError, summarise_error
from casemate.models.hubs import HUBS
from casemate.models.hubs.base import Hub, HubOptions, NetworkSpec
from casemate.models.hubs.hf_text import TRUNCATE_KEY
from casemate.models.interface.preprocessing import Preprocessing
from casemate.models.loading.record import ModelRecord
from casemate.models.loading.user_file import find_factory, is_file_spec
from casemate.models.loading.weights import WeightMismatchError, load_weights
from casemate.registry import get_entry

DEFAULT_MODEL = "cnn"
CLASS_COUNT_PARAMETERS = ("classes", "num_classes")
# Parameters that are filled in from the data, where a factory has them.
DATA_PARAMETERS = ("input_shape", *CLASS_COUNT_PARAMETERS)

WeightLoader = Callable[[nn.Module], None]
BuiltModel = tuple[nn.Module, ModelRecord]


def get_native_geometry(name: str, /, **options: Any) -> ImageGeometry | None:
    """Return the size at which the hub model `name` takes images without resizing them."""
    with _translate_build_errors(name):
        hub = _resolve_hub(name)
        preprocessing = hub.get_preprocessing() if hub else None
        return preprocessing.replace_size(options.get("size")).geometry if preprocessing else None


def count_published_classes(name: str) -> int:
    """Return the size of the published head of the hub model `name`; 0 if it has none."""
    with _translate_build_errors(name):
        hub = _resolve_hub(name)
        return hub.count_classes() if hub else 0


def get_published_class_names(name: str) -> tuple[str, ...] | None:
    """Return the class names of the published head of the hub model `name`, if known."""
    with _translate_build_errors(name):
        hub = _resolve_hub(name)
        return hub.get_class_names() if hub else None


def get_options_source(name: str) -> Callable[..., Any]:
    """Return the callable whose parameters, less `DATA_PARAMETERS`, are the options of `name`."""
    if is_file_spec(name):
        return find_factory(name)
    if name.partition(":")[0] in HUBS:
        return HubOptions
    if ":" in name or "/" in name or "." in name:
        raise CasemateError(
            f"Cannot read the model {name!r}; give a built-in id, timm:NAME, torchvision:NAME, "
            "hf:NAME or file.py:Class, and any file of weights as `weights`."
        )
    return get_entry("model", name).factory


def build_model(
    name: str,
    /,
    *,
    input_shape: Sequence[int],
    classes: int | None,
    weights: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    is_normalised: bool = False,
) -> BuiltModel:
    """Build the model `name` for `input_shape` in evaluation mode, and return it with its record.

    `classes=None` keeps a pretrained head. Without `weights`, new ones come from the global
    generator. `options` go to the model's constructor, and `is_normalised` to `load_weights`.
    """
    options = dict(options or {})
    load = None
    if weights is not None:
        load = partial(load_weights, path=weights, is_normalised=is_normalised)
    record = ModelRecord(name, tuple(input_shape), classes, options, trained=weights is not None)
    with _translate_build_errors(name):
        if hub := _resolve_hub(name):
            module, record = _build_from_hub(hub, record, load)
        elif load is None:
            module = _build_from_factory(get_options_source(name), record)
        else:
            module, record = _build_with_weights(get_options_source(name), record, load)
    return module.eval(), record


def rebuild_model(record: ModelRecord) -> nn.Module:
    """Build the architecture in `record` with random weights, without downloads or user files."""
    if is_file_spec(record.name):
        raise CasemateError(
            f"The model {record.name!r} is user code, which a run never imports; give its "
            "class again, as --model file.py:Class or cm.load(folder, model=Net())."
        )
    with _translate_build_errors(record.name):
        hub = _resolve_hub(record.name, record.config)
        if hub is None:
            return _build_from_factory(get_entry("model", record.name).factory, record).eval()
        if record.classes is None or not (record.preprocessing or hub.input_kind != "images"):
            raise CasemateError("The record of the model is incomplete; restore run.json.")
        spec = NetworkSpec(record.classes, record.preprocessing, record.config)
        return hub.build_untrained(spec).eval()


def _resolve_hub(name: str, recorded_config: Mapping[str, Any] | None = None) -> Hub | None:
    """Return the hub of `name`, if any. Nothing is fetched if `recorded_config` is given."""
    library, colon, rest = name.partition(":")
    if library not in HUBS:
        return None
    if not (colon and rest):
        raise CasemateError(f"The model {name!r} names only a library; write {library}:NAME.")
    hub = HUBS[library](rest)
    if recorded_config is None:
        return hub.resolve_published()
    return hub.resolve_recorded(recorded_config)


def _build_from_hub(hub: Hub, record: ModelRecord, load: WeightLoader | None) -> BuiltModel:
    options = _call_factory(HubOptions, record.name, record.options)
    classes = record.classes or hub.count_classes()
    if not classes:
        raise CasemateError(
            f"{record.name} was published without a head; train one with `casemate harden`."
        )
    preprocessing, config = _resolve_preprocessing(hub, record, options)
    record = replace(record, classes=classes, preprocessing=preprocessing, config=config)
    spec = NetworkSpec(classes, preprocessing, config)
    if load is None and options.pretrained:
        return hub.load_pretrained(spec), replace(record, trained=classes == hub.count_classes())
    module = hub.build_untrained(spec)
    if load is None:
        return module, record
    try:
        load(module)
    except WeightMismatchError:
        if classes == hub.count_classes():
            raise
        # The file may be an offline copy of the published weights, with the published head.
        published = hub.build_untrained(spec._replace(class_count=hub.count_classes()))
        load(published)
        hub.copy_backbone_weights(published, module, classes)
        return module, replace(record, trained=False)
    return module, record


def _resolve_preprocessing(
    hub: Hub, record: ModelRecord, options: HubOptions
) -> tuple[Preprocessing | None, dict[str, Any]]:
    preprocessing, kind = hub.get_preprocessing(), hub.input_kind
    rank = len(record.input_shape)
    if not {"text": rank == 0, "audio": rank == 1, "images": rank > 0}[kind]:
        raise CasemateError(f"{record.name} takes {kind}; give such data, or another model.")
    for option, option_kind in (("truncate", "text"), ("size", "images")):
        if getattr(options, option) and kind != option_kind:
            raise CasemateError(f"{record.name} takes {kind}; leave out `{option}`.")
    if preprocessing:
        return preprocessing.replace_size(options.size), hub.get_config()
    return None, hub.get_config() | ({TRUNCATE_KEY: options.truncate} if kind == "text" else {})


def _build_with_weights(
    factory: Callable[..., Any], record: ModelRecord, load: WeightLoader
) -> BuiltModel:
    """Build and load the model, retrying with the factory's default class count on a mismatch."""
    module = _build_from_factory(factory, record)
    try:
        load(module)
    except WeightMismatchError:
        parameters = inspect.signature(factory).parameters
        defaults = (parameters[key].default for key in CLASS_COUNT_PARAMETERS if key in parameters)
        default = next(defaults, None)
        if not isinstance(default, int) or record.classes in (default, None):
            raise
        return _build_with_weights(factory, replace(record, classes=default), load)
    return module, record


def _build_from_factory(factory: Callable[..., Any], record: ModelRecord) -> nn.Module:
    if isinstance(factory, nn.Module):
        raise CasemateError(f"{record.name} is a model already; name its class or a function.")
    parameters = inspect.signature(factory).parameters
    values = dict.fromkeys(CLASS_COUNT_PARAMETERS, record.classes)
    inferred = {"input_shape": record.input_shape} | values
    filled = {k: value for k, value in inferred.items() if k in parameters and value is not None}
    module = _call_factory(factory, record.name, filled | record.options)
    if not isinstance(module, nn.Module):
        raise CasemateError(f"{record.name} must return an nn.Module, got {type(module).__name__}.")
    return module


def _call_factory(factory: Callable[..., Any], name: str, arguments: Mapping[str, Any]) -> Any:
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        names = ", ".join(key for key in signature.parameters if key not in DATA_PARAMETERS)
        raise CasemateError(
            f"The model {name}: {error}; its options: {names or 'none'}."
        ) from error
    return factory(**arguments)


@contextmanager
def _translate_build_errors(name: str) -> Iterator[None]:
    """Convert any exception of a library, a download or a constructor to `CasemateError`."""
    try:
        yield
    except CasemateError:
        raise
    except Exception as error:
        raise CasemateError(
            f"Cannot build the model {name} ({summarise_error(error)}); check its name and "
            "options, and give `weights` from a file if they cannot be downloaded."
        ) from error
