"""The specification of a composite network that a method builds around a classifier."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from torch import nn

from casemate.errors import CasemateError, require_choice
from casemate.models.interface.outputs import Selector
from casemate.runtime.constraints import Validated


@dataclass(frozen=True, kw_only=True)
class Assembly(Validated, ABC):
    """Serialisable options from which a composite network, such as an ensemble, is rebuilt.

    Args:
        select: The key or index of the scores in the classifier's output.

    Attributes:
        id: The name stored in the run record.
    """

    id: ClassVar[str]

    select: Selector | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (callable(self.select) or isinstance(self.select, int | str | None)):
            raise CasemateError(f"select must be a key or an index, got {self.select!r:.60}.")

    @property
    def copy_count(self) -> int:
        """The minimum number of copies of the classifier's weights in the network's state."""
        return 1

    @abstractmethod
    def around(self, module: nn.Module, shape: tuple[int, ...], *, trained: bool) -> nn.Module:
        """Return a network that contains `module` and outputs logits.

        Args:
            module: The classifier, whose device and dtype the network keeps.
            shape: The shape of one input; empty for text.
            trained: Whether to preserve the weights of `module`. It affects no tensor shapes.
        """

    def to_json(self) -> dict[str, Any]:
        """Return the id and the options as a JSON object."""
        if callable(self.select):
            raise CasemateError("A function cannot be saved; give `select` as a key or position.")
        return {"id": self.id} | asdict(self)


def parse_assembly(id: str, **options: Any) -> Assembly:
    """Build the `Assembly` named `id` from `options`. A stored id never triggers an import."""
    subclasses: list[Any] = Assembly.__subclasses__()
    for subclass in subclasses:
        subclasses.extend(subclass.__subclasses__())
    by_id = {subclass.id: subclass for subclass in subclasses if "id" in vars(subclass)}
    require_choice("The assembly", id, tuple(by_id))
    return by_id[id](**options)
