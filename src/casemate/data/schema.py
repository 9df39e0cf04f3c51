"""The base class of audio, text and table schemas."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from casemate.registry import Modality


@dataclass(frozen=True)
class Schema:
    """The information needed to read new files as the training data was read.

    A run stores it, so its fields are plain values and tuples of them.

    Attributes:
        model, threat, method: The defaults of `harden` for such data.
    """

    modality: ClassVar[Modality]
    model: ClassVar[str]
    threat: ClassVar[str | None]
    method: ClassVar[str]

    def to_json(self) -> dict[str, Any]:
        return {"modality": self.modality} | asdict(self)
