"""Conversion of class names to class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from difflib import get_close_matches

import torch
from torch import Tensor

from casemate.data.image.imagenet import IMAGENET_CLASS_COUNT, WORDNET_ID, load_imagenet_synsets
from casemate.errors import CasemateError

ClassNames = tuple[str, ...]

# A larger integer is an identifier, and is treated as a name.
MAX_CLASSES = 100_000
PLACEHOLDER_NAME = re.compile(r"(LABEL_)?\d+")


def encode_class_names(
    names: Sequence[str], classes: ClassNames | None
) -> tuple[Tensor, ClassNames]:
    """Return the index of each of `names`, and `classes` (built from `names` if None)."""
    spelling = {name: unicodedata.normalize("NFC", name) for name in set(names)}
    distinct = sorted(set(spelling.values()), key=_get_sort_key)
    classes = classes or _build_class_names(distinct)
    indices = _lookup_class_indices(distinct, classes)
    return torch.tensor([indices[spelling[name]] for name in names], dtype=torch.int64), classes


def remap_labels(
    labels: Tensor, source_classes: ClassNames | None, target_classes: ClassNames | None
) -> tuple[Tensor, ClassNames | None]:
    """Convert `labels` from indices into `source_classes` to indices into `target_classes`."""
    if source_classes and len(outside := labels[(labels < 0) | (labels >= len(source_classes))]):
        problem = f"The data has the label {int(outside[0])} but {len(source_classes)} class names"
        raise CasemateError(f"{problem}; labels must run from 0 to {len(source_classes) - 1}.")
    if not source_classes or not target_classes or source_classes == target_classes:
        return labels, target_classes or source_classes
    are_placeholders = all(map(PLACEHOLDER_NAME.fullmatch, target_classes))
    if are_placeholders and set(source_classes).isdisjoint(target_classes):
        return labels, source_classes
    return encode_class_names([source_classes[label] for label in labels.tolist()], target_classes)


def parse_integer(name: str) -> int | None:
    """Return the integer that `name` represents, or None."""
    # pandas writes 3 as 3.0, a German spreadsheet as 3,0, and numpy.savetxt as 3.00e+00.
    match = re.fullmatch(r"([+-]?\d{1,18}(\.\d+)?([eE][+-]\d\d?)?)(,00?)?", name)
    number = Decimal(match[1]) if match else None
    return int(number) if number is not None and number == int(number) else None


def _get_sort_key(name: str) -> tuple[bool, int, str]:
    number = parse_integer(name)
    return number is None, number or 0, name


def _build_class_names(names: list[str]) -> ClassNames:
    numbers = [number for name in names if (number := parse_integer(name)) is not None]
    if len(numbers) < len(names) or max(numbers, default=0) >= MAX_CLASSES:
        return tuple(names)
    return tuple(map(str, range(max([0, *numbers]) + 1)))


def _normalise_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def _lookup_class_indices(names: list[str], classes: ClassNames) -> dict[str, int]:
    exact, normalised, synonyms = defaultdict(set), defaultdict(set), defaultdict(set)
    for number, name in enumerate(classes):
        exact[name].add(number)
        normalised[_normalise_name(name)].add(number)
        for synonym in (*name.split(","), *WORDNET_ID.findall(name)):
            synonyms[_normalise_name(synonym)].add(number)
    if all(map(WORDNET_ID.fullmatch, names)) and not synonyms.keys() & names:
        return _lookup_wordnet_ids(names, classes, synonyms)
    # If a class is named with a number other than its index, numbers are only names.
    allows_indices = all(parse_integer(name) in (None, i) for i, name in enumerate(classes))
    indices = {}
    for name in names:
        key, index = _normalise_name(name), parse_integer(name) if allows_indices else None
        matches = exact.get(name) or normalised.get(key) or synonyms.get(key)
        if matches and len(matches) > 1:
            remedy = "use the class index"
            raise CasemateError(f"The name {name!r} fits the classes {sorted(matches)}; {remedy}.")
        if matches:
            indices[name] = min(matches)
        elif index is not None and 0 <= index < len(classes):
            indices[name] = index
        else:
            raise _build_unknown_class_error(name, classes, is_index=index is not None)
    return indices


def _lookup_wordnet_ids(
    ids: list[str], classes: ClassNames, synonyms: Mapping[str, set[int]]
) -> dict[str, int]:
    """Map WordNet `ids` to `classes` with English names. `synonyms` maps a name to its indices."""
    if len(ids) == len(classes) == IMAGENET_CLASS_COUNT:
        # ImageNet's classes are numbered in the order of their ids.
        return {synset: number for number, synset in enumerate(ids)}
    matches = {
        synset: {i for name in names.split(",") for i in synonyms.get(_normalise_name(name), ())}
        for synset, names in load_imagenet_synsets().items()
    }
    if len(classes) == IMAGENET_CLASS_COUNT:
        # Spellings vary between lists, and two classes are "crane", so a majority suffices.
        in_order = sum(number in numbers for number, numbers in enumerate(matches.values()))
        if 2 * in_order > len(classes) or all(map(PLACEHOLDER_NAME.fullmatch, classes)):
            matches = {synset: {number} for number, synset in enumerate(matches)}
    for synset in ids:
        if len(matches.get(synset, ())) != 1:
            raise _build_unknown_class_error(synset, classes, is_index=False)
    return {synset: min(matches[synset]) for synset in ids}


def _build_unknown_class_error(name: str, classes: ClassNames, is_index: bool) -> CasemateError:
    if is_index:
        remedy = f"class numbers must run from 0 to {len(classes) - 1}"
        return CasemateError(f"The data has the label {name}; {remedy}.")
    suggestions = get_close_matches(name, classes) or classes[:5]
    return CasemateError(
        f"The data has the class {name!r}, which is not among the {len(classes)} known; "
        f"remove it, or use a known name, such as {', '.join(map(repr, suggestions))}."
    )
