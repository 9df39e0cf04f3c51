"""ImageNet's classes, for data that names them by WordNet id."""

import re
from collections.abc import Sequence
from functools import cache

from casemate.errors import import_extra

IMAGENET_CLASS_COUNT = 1000
WORDNET_ID = re.compile(r"n\d{8}")


@cache
def load_imagenet_synsets() -> dict[str, str]:
    """Return the comma-separated names of each WordNet id, in class index order."""
    info = import_extra("timm.data", "timm").ImageNetInfo()
    return {synset: info.label_name_to_description(synset) for synset in info.label_names()}


def expand_imagenet_classes(
    classes: Sequence[str] | None, output_count: int
) -> tuple[str, ...] | None:
    """Return all ImageNet ids if `classes` are a subset and `output_count` is 1,000."""
    if not classes or not len(classes) < output_count == IMAGENET_CLASS_COUNT:
        return None
    if not all(map(WORDNET_ID.fullmatch, classes)):
        return None
    synsets = load_imagenet_synsets()
    return tuple(synsets) if synsets.keys() >= set(classes) else None
