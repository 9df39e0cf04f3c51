"""Data with a directory for each class, optionally inside a directory for each split."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from casemate.data.class_names import ClassNames, encode_class_names
from casemate.data.file_types import MediaType, detect_media_type, is_metadata, is_system_file
from casemate.data.image.geometry import SizePolicy
from casemate.data.image.lazy_images import ImageFiles
from casemate.data.splitting import ExamplesBySplit, parse_split_name, partition_by_split
from casemate.errors import CasemateError


def read_image_directories(
    root: Path, policy: SizePolicy, classes: ClassNames | None
) -> ExamplesBySplit:
    """Read the images in the class directories under `root`."""
    paths, targets, classes, splits = list_class_files(root, "images", classes)
    return partition_by_split(ImageFiles(paths, targets, classes, policy), splits)


def list_class_files(
    root: Path, media_type: MediaType, classes: ClassNames | None
) -> tuple[list[Path], Tensor, ClassNames, list[str]]:
    """Return the `media_type` files under `root`, their labels, the classes and their splits."""
    root = _skip_wrapper_directory(root, media_type, classes or ())
    directories = _find_split_directories(root, media_type)
    paths, names, splits = [], [], []
    for split, directory in directories.items():
        for name, files in _group_files_by_class(directory, media_type).items():
            paths += files
            names += [name] * len(files)
            splits += [split] * len(files)
    return paths, *encode_class_names(names, classes or _list_training_classes(directories)), splits


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden and operating-system files."""
    entries = (p for p in directory.iterdir() if not is_system_file(p.name))
    return sorted(entries, key=lambda path: path.name)


def list_example_files(directory: Path, media_type: MediaType) -> list[Path]:
    """Return every file under `directory` that is not known metadata for `media_type`."""
    return [path for path in walk_files(directory) if not is_metadata(path.name, media_type)]


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the visible files under `directory` in order. `ancestors` detects symlink cycles."""
    real_path = directory.resolve()
    if real_path in ancestors:
        return
    for path in list_visible_entries(directory):
        if path.is_dir():
            yield from walk_files(path, ancestors | {real_path})
        else:
            yield path


def _is_media_file(path: Path, media_type: MediaType) -> bool:
    is_example = not path.is_dir() and not is_metadata(path.name, media_type)
    return is_example and detect_media_type(path) == media_type


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_visible_entries(directory) if path.is_dir()]


def _skip_wrapper_directory(root: Path, media_type: MediaType, classes: ClassNames) -> Path:
    """Descend through the extra directory level that unpacking an archive often adds."""
    children = _list_subdirectories(root)
    if len(children) != 1 or parse_split_name(children[0].name) or children[0].name in classes:
        return root
    entries = list_visible_entries(root) + list_visible_entries(children[0])
    has_files = any(_is_media_file(path, media_type) for path in entries)
    return children[0] if _list_subdirectories(children[0]) and not has_files else root


def _list_training_classes(directories: dict[str, Path]) -> ClassNames:
    """Return the training directory's classes, even if only a sibling test directory is read."""
    sources = [directories["train"]] if "train" in directories else list(directories.values())
    first = sources[0].absolute()
    if parse_split_name(first.name) in ("test", "validation"):
        siblings = _list_subdirectories(first.parent)
        sources += [path for path in siblings if parse_split_name(path.name) == "train"]
    # An empty class directory keeps its index, so that later classes are not renumbered.
    names = [path.name for source in sources for path in _list_subdirectories(source)]
    return encode_class_names(names, None)[1]


def _find_split_directories(root: Path, media_type: MediaType) -> dict[str, Path]:
    directories = _list_subdirectories(root)
    named = [(split, path) for path in directories if (split := parse_split_name(path.name))]
    others = [directory for directory in directories if not parse_split_name(directory.name)]
    # "train" is also a vehicle class, so a split directory must have subdirectories.
    if not named or (others and not any(_list_subdirectories(directory) for _, directory in named)):
        return {"train": root}
    ambiguous = [f for f in others if len(named) == 1 and list_example_files(f, media_type)]
    if ambiguous:
        problem = f"{named[0][1]} looks like a split and {ambiguous[0]} does not"
        raise CasemateError(f"{problem}; name splits train, val and test, or give just one.")
    splits: dict[str, Path] = {}
    for split, directory in named:
        if splits.setdefault(split, directory) != directory:
            problem = f"Both {splits[split]} and {directory} could be the {split} split"
            raise CasemateError(f"{problem}; rename one.")
    return splits


def _group_files_by_class(directory: Path, media_type: MediaType) -> dict[str, list[Path]]:
    subdirectories = _list_subdirectories(directory)
    files = {path.name: list_example_files(path, media_type) for path in subdirectories}
    if not any(files.values()):
        raise CasemateError(
            f"{directory} has no class directories with {media_type} in them; put each class's "
            f"{media_type} in a directory of its name, or give a CSV, .npz or IDX file."
        )
    for path in list_visible_entries(directory):
        if _is_media_file(path, media_type):
            raise CasemateError(f"{path} is in no class directory; move it into one, or remove it.")
    for name, paths in files.items():
        if not paths and (skipped := next(walk_files(directory / name), None)):
            problem = f"The class {name!r} has no {media_type}, only files such as {skipped}"
            raise CasemateError(f"{problem}; add some, or move the directory away.")
    return {name: paths for name, paths in files.items() if paths}
