"""Display names for models, data and files. Results get shared, so they omit local paths."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from os import PathLike
from pathlib import Path

# As in "hf:models/mine" and "timm:local-dir:models/mine", and not a drive such as "C:".
_SOURCE_PREFIX = re.compile(r"([a-z][a-z-]+:)*")
# As in "line 3 of a.csv".
_LOCATION_PREFIX = re.compile(r"(\w+ \d+ of )?")


def format_title(model: str, data: object) -> str:
    """Return a title for `model` (such as timm:resnet18 or net.py:Net) and any path `data`."""
    source, rest = _split_prefix(_SOURCE_PREFIX, model)
    is_hub_id = source and not rest.startswith((".", "~")) and not Path(rest).anchor
    if not is_hub_id or Path(rest).is_dir():
        model = source + get_display_name(rest)
    return f"{model} on {get_display_name(data)}" if isinstance(data, str | PathLike) else model


def get_display_name(path: str | PathLike[str]) -> str:
    """Return the last component of `path`, or ~ if that would be the user's name."""
    absolute = _to_absolute_path(path)
    return "~" if absolute == _to_absolute_path("~") else absolute.name


def strip_common_directory(names: Sequence[str]) -> list[str]:
    """Make the paths in `names` relative to their common directory, or to ~ if that is nearer."""
    split = [_split_prefix(_LOCATION_PREFIX, name) for name in names]
    files = [(prefix, *os.path.split(path)) for prefix, path in split]
    directories = {d: _to_absolute_path(d).parts for d in {d for _, d, _ in files}}
    levels = zip(*directories.values(), strict=False)
    common_depth = sum(takewhile(bool, (len(set(level)) == 1 for level in levels)))
    home = _to_absolute_path("~").parts
    for directory, parts in directories.items():
        is_in_home = common_depth < len(home) and parts[: len(home)] == home
        directories[directory] = ("~", *parts[len(home) :]) if is_in_home else parts[common_depth:]
    return [prefix + "/".join([*directories[d], file]) for prefix, d, file in files]


def _split_prefix(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    end = match.end() if (match := pattern.match(text)) else 0
    return text[:end], text[end:]


def _to_absolute_path(path: str | PathLike[str]) -> Path:
    """Use os.path, which unlike pathlib follows no link and accepts a name such as "~draft"."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
