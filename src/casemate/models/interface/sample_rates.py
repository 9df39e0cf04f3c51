"""The sample rate that a module or stage declares in its attribute `required_sample_rate`."""

from collections.abc import Iterator

from torch import nn

from casemate.data.audio.reading import AudioSchema
from casemate.data.examples import Examples
from casemate.errors import CasemateError
from casemate.models.hubs.hf_image import HuggingFaceHub
from casemate.models.stages import Stage
from casemate.registry import list_entries


def get_required_sample_rate(model: object) -> int | None:
    """Return the sample rate of `model`, a module or a model name; None if it declares none."""
    if isinstance(model, nn.Module):
        rates = (rate for layer, rate in _list_sample_rates(model) if not isinstance(layer, Stage))
        return next(rates, None)
    if not isinstance(model, str):
        return None
    if model.startswith("hf:"):
        try:
            return HuggingFaceHub(model.removeprefix("hf:")).resolve_published().get_sample_rate()
        except CasemateError:
            raise
        except (OSError, ValueError):  # Building the model reports this, with a remedy.
            return None
    factory = next((entry.factory for entry in list_entries("model") if entry.id == model), None)
    return getattr(factory, "required_sample_rate", None)


def check_sample_rate(module: nn.Module, examples: Examples) -> None:
    """Raise if `module` or one of its defences requires another sample rate than `examples`."""
    if not isinstance(examples.schema, AudioSchema):
        return
    for layer, rate in _list_sample_rates(module):
        if rate != examples.schema.rate:
            remedy = f"give sample_rate={rate} (--sample-rate) to resample the files"
            if isinstance(layer, Stage):
                remedy = f"give it rate={examples.schema.rate}, or {remedy}"
            raise CasemateError(
                f"{type(layer).__name__} works at a sample rate of {rate} Hz, and the audio has "
                f"{examples.schema.rate} Hz; {remedy}."
            )


def _list_sample_rates(module: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    for layer in module.modules():
        if rate := getattr(layer, "required_sample_rate", None):
            yield layer, rate
