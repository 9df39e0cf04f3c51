"""The description of a model that is stored in run.json."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from casemate.errors import CasemateError, require_count, summarise_error
from casemate.models.interface.preprocessing import Preprocessing
from casemate.runtime.serialisation import decode_record


@dataclass(frozen=True)
class ModelRecord:
    """The plain data from which a model is rebuilt offline.

    Attributes:
        name: As the user gave it, such as `cnn` or `timm:resnet18.a1_in1k`.
        classes: None only for a custom model, which sets its own class count.
        trained: Whether every weight, the head included, came from earlier training.
        config: The architecture of a Hugging Face model, and the tokenizer of one for text.
    """

    name: str
    input_shape: tuple[int, ...]
    classes: int | None
    options: dict[str, Any] = field(default_factory=dict)
    trained: bool = False
    preprocessing: Preprocessing | None = None
    config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for side in self.input_shape:
            require_count("Each dimension of input_shape", side)
        if self.classes is not None:
            require_count("The number of classes", self.classes)

    def to_json(self) -> dict[str, Any]:
        # Round trip through text, so that the result equals what is later read back from a file.
        return dict(json.loads(json.dumps(asdict(self), default=repr)))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        try:
            fields, trained = stored["preprocessing"], bool(stored["trained"])
            preprocessing = None if fields is None else Preprocessing(**fields)
            return decode_record(cls, stored, "model", preprocessing=preprocessing, trained=trained)
        except (KeyError, TypeError, ValueError, CasemateError) as error:
            raise CasemateError(
                f"The record of the model is damaged ({summarise_error(error)}); "
                "restore run.json, or train the run again."
            ) from error
