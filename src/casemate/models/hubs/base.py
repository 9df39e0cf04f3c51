"""The interface to a library of pretrained networks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, NamedTuple

from torch import nn

from casemate.errors import CasemateError
from casemate.models.interface.preprocessing import Preprocessing


@dataclass(frozen=True)
class HubOptions:
    """The options of a timm, torchvision or Hugging Face model.

    Args:
        size: Run the network at this many pixels a side, in place of its native size.
        pretrained: Start from the published weights.
        truncate: Cut a text at the model's token limit. By default a longer text is an error.
    """

    size: int | None = None
    pretrained: bool = True
    truncate: bool = False


class NetworkSpec(NamedTuple):
    """The network that a `Hub` is to build. `preprocessing` is None unless it takes images."""

    class_count: int
    preprocessing: Any
    config: Mapping[str, Any]


class Hub(ABC):
    """The network `name` of one library.

    The name and the config may come from an untrusted run directory, so the constructor and
    `build_untrained` must not fetch, read or import anything that they name.
    """

    input_kind: ClassVar[Literal["images", "text", "audio"]] = "images"

    def __init__(self, name: str) -> None:
        self.name = name

    def resolve_published(self) -> "Hub":
        """Return the hub for the network's input kind, which may fetch its published config."""
        return self

    def resolve_recorded(self, config: Mapping[str, Any]) -> "Hub":
        """Return the hub for the network's input kind, from a run's `config` alone."""
        return self

    def get_preprocessing(self) -> Preprocessing | None:
        """Return the preprocessing that the published weights expect, if they take images."""
        return None

    @abstractmethod
    def count_classes(self) -> int:
        """Return the class count of the published head; 0 if there is none."""

    @abstractmethod
    def get_class_names(self) -> tuple[str, ...] | None:
        """Return the class names of the published head, if they are known."""

    def get_sample_rate(self) -> int | None:
        """Return the sample rate of the published weights, if they take audio."""
        return None

    def get_config(self) -> dict[str, Any]:
        """Return the description of the architecture that `build_untrained` needs."""
        return {}

    @abstractmethod
    def build_untrained(self, spec: NetworkSpec) -> nn.Module:
        """Build the network of `spec` with random weights."""

    @abstractmethod
    def load_pretrained(self, spec: NetworkSpec) -> nn.Module:
        """Load the published weights, with a new head if `spec` has another class count."""

    def copy_backbone_weights(self, source: nn.Module, target: nn.Module, class_count: int) -> None:
        """Copy `source` into `target`, except for the latter's head of `class_count` classes."""
        published = source.state_dict()
        for key, tensor in target.state_dict().items():
            if key in published and tensor.shape == published[key].shape:
                tensor.copy_(published[key])
            elif len(tensor) != class_count:
                raise CasemateError(
                    f"The weights of {self.name} fit only its native size; leave out `size`."
                )


def build_unknown_model_error(library: str, name: str, model_names: Iterable[str]) -> CasemateError:
    """Build the error for a `name` that `library` lacks, suggesting one of `model_names`."""
    closest = get_close_matches(name.rpartition("/")[2], list(model_names), n=1)
    hint = f"give one such as {library}:resnet18."
    hint = f"did you mean {library}:{closest[0]}?" if closest else hint
    return CasemateError(f"{library} has no classifier {name!r}; {hint}")
