"""The catalogue registry. A registered entry can be built by id, and is listed and tested."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal, get_args

from casemate.errors import CasemateError

EntryKind = Literal["method", "addon", "attack", "purifier", "detector", "threat", "model"]
Modality = Literal["image", "audio", "text", "table"]
LiteratureStatus = Literal["holds up", "baseline", "overstated", "broken"]

KINDS: tuple[EntryKind, ...] = get_args(EntryKind)
NUMERIC_MODALITIES: tuple[Modality, ...] = ("image", "audio", "table")


@dataclass(frozen=True)
class RegistryEntry:
    """A catalogue entry. The fields are the arguments of `register`, and what it decorates."""

    id: str
    kind: EntryKind
    summary: str
    paper: str
    modalities: tuple[Modality, ...]
    cost: str
    standing: LiteratureStatus | None
    factory: Callable[..., Any]
    family: str = ""
    departs: str = ""


_entries: dict[tuple[EntryKind, str], RegistryEntry] = {}
_base_classes: dict[EntryKind, tuple[type, ...]] = {}


def register_base[Base: type](kind: EntryKind) -> Callable[[Base], Base]:
    """Return a decorator that allows subclasses of a class as components of `kind`."""

    def add_base(base: Base) -> Base:
        _base_classes[kind] = (*_base_classes.get(kind, ()), base)
        return base

    return add_base


def register[Factory: Callable[..., Any]](
    kind: EntryKind,
    id: str,
    *,
    paper: str = "",
    modalities: tuple[Modality, ...] = NUMERIC_MODALITIES,
    cost: str = "",
    standing: LiteratureStatus | None = None,
    family: str = "",
    departs: str = "",
) -> Callable[[Factory], Factory]:
    """Add a class or function to the catalogue. Its docstring's first line is the summary.

    Args:
        kind: The kind of component, such as "attack".
        id: The name that selects it, unique within `kind`.
        paper: The citation. It starts with "after" if not checked against the authors' code.
        modalities: The kinds of input that it supports.
        cost: Its compute cost, as the catalogue shows it.
        standing: Its status in the literature.
        family: The heading that the catalogue page lists it under.
        departs: Deviations from the paper, and details that the paper leaves unspecified.
    """

    def add_entry(factory: Factory) -> Factory:
        existing = _entries.get((kind, id))
        # Re-running a notebook cell redefines the same name, which is not a conflict.
        if existing and _get_qualified_name(existing.factory) != _get_qualified_name(factory):
            raise CasemateError(f"The {kind} id {id!r} is taken; choose another.")
        summary = (inspect.getdoc(factory) or "").partition("\n")[0]
        traits = paper, modalities, cost, standing
        _entries[kind, id] = RegistryEntry(id, kind, summary, *traits, factory, family, departs)
        return factory

    return add_entry


def list_entries(kind: EntryKind | None = None) -> list[RegistryEntry]:
    """Return the entries of `kind` (all if None), sorted by kind and id."""
    return [entry for key, entry in sorted(_entries.items()) if kind in (None, key[0])]


def get_entry(kind: EntryKind, id: str) -> RegistryEntry:
    """Return the entry of `kind` with this `id`, or raise an error that suggests a close id."""
    if (kind, id) in _entries:
        return _entries[kind, id]
    near = get_close_matches(id.lower().replace("_", "-"), [e.id for e in list_entries(kind)], n=1)
    hint = f"did you mean {near[0]!r}? " if near else ""
    raise CasemateError(f"There is no {kind} {id!r}; {hint}`casemate list {kind}` shows them all.")


def build_component[Built](
    kind: EntryKind, choice: str | type[Built] | Built, /, **options: Any
) -> Built:
    """Build a component of `kind` with `options`. `choice` is an id, a class or an instance."""
    factory: Callable[..., Built]
    if isinstance(choice, str):
        factory = get_entry(kind, choice).factory
    else:
        _require_base_class(kind, choice)
        if isinstance(choice, type):
            factory = choice
        elif options:
            remedy = f"pass {', '.join(options)} to its constructor"
            raise CasemateError(f"The {kind} is already configured; {remedy}.")
        else:
            return choice
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        raise CasemateError(f"The {kind} {choice!r} {error}; its options: {known}.") from error
    return factory(**options)


def _require_base_class(kind: EntryKind, choice: object) -> None:
    """Reject objects of other libraries (torchattacks, Foolbox, ART), whose interfaces differ."""
    cls = choice if isinstance(choice, type) else type(choice)
    if not issubclass(cls, bases := _base_classes.get(kind, (object,))):
        raise CasemateError(
            f"The {kind} is a {_get_qualified_name(cls)}, not a kind of {bases[0].__name__}; give "
            f"an id that `casemate list {kind}` shows, or subclass {_get_qualified_name(bases[0])}."
        )


def get_registered_id(component: object) -> str:
    """Return the id that the class of `component` is registered under, or else its name."""
    ids = (entry.id for entry in _entries.values() if entry.factory is type(component))
    return next(ids, type(component).__name__)


def _get_qualified_name(factory: Callable[..., Any]) -> str:
    return f"{factory.__module__}.{factory.__qualname__}"
