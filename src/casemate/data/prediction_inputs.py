"""Unlabelled inputs for prediction, from files, directories and archives."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from casemate.data.batch import Inputs
from casemate.data.class_directories import list_example_files
from casemate.data.examples import Examples
from casemate.data.image import manifests
from casemate.data.image.geometry import SizePolicy
from casemate.data.image.lazy_images import ImageFiles
from casemate.data.labels import build_null_targets
from casemate.data.npz import read_npz_inputs
from casemate.errors import CasemateError


def read_prediction_inputs(paths: Sequence[Path], policy: SizePolicy) -> Examples:
    """Read the images, image directories and .npz archives at `paths`, in order."""
    parts: list[tuple[Path | None, Examples]] = []
    for are_archives, run in groupby(paths, lambda path: path.suffix.lower() == ".npz"):
        if are_archives:
            parts += [(path, read_npz_inputs(path, policy)) for path in run]
        else:
            files = [file for path in run for file in _list_image_files(path)]
            images = ImageFiles(files, build_null_targets(len(files)), None, policy)
            parts.append((None, images))
    if not any(len(part) for _, part in parts):
        raise CasemateError("There are no inputs; give image files, directories or .npz files.")
    return parts[0][1] if len(parts) == 1 and parts[0][0] is None else ConcatenatedExamples(parts)


def _list_image_files(path: Path) -> list[Path]:
    files = list_example_files(path, "images") if path.is_dir() else [path]
    if not files or (path.is_file() and path.suffix.lower() in (".npy", *manifests.SUFFIXES)):
        expected = "image files, directories or .npz files"
        raise CasemateError(f"{path} has no images that can be read; give {expected}.")
    return files


class ConcatenatedExamples(Examples):
    """A concatenation of `parts`, each paired with its archive path, if any."""

    def __init__(self, parts: list[tuple[Path | None, Examples]]) -> None:
        self.archives, self.parts = zip(*(part for part in parts if len(part[1])), strict=True)
        self.targets = torch.cat([part.targets for part in self.parts])
        sizes = torch.tensor([len(part) for part in self.parts])
        self.part_indices = torch.repeat_interleave(sizes)
        self.local_indices = torch.cat([torch.arange(size) for size in sizes.tolist()])
        self.geometry, self.is_uint8 = self.parts[0].geometry, self.parts[0].is_uint8
        self.pixel_type = self.parts[0].pixel_type
        kinds = [_describe_inputs(part) for part in self.parts]
        for index, kind in enumerate(kinds):
            if kind != kinds[0]:
                first, other = map(self.describe_example, (0, int(sizes[:index].sum())))
                remedy = "give one kind"
                raise CasemateError(f"{other} is {kind} but {first} is {kinds[0]}; {remedy}.")

    def load_inputs(self, indices: Tensor) -> Inputs:
        if not len(indices):
            return self.parts[0].load_inputs(indices)
        parts, counts = self.part_indices[indices].unique_consecutive(return_counts=True)
        runs = zip(parts.tolist(), self.local_indices[indices].split(counts.tolist()), strict=True)
        pieces = [self.parts[part].load_inputs(run) for part, run in runs]
        if isinstance(pieces[0], Tensor):
            return torch.cat(pieces)
        return [text for piece in pieces for text in piece]

    def describe_example(self, index: int) -> str:
        part, index = int(self.part_indices[index]), int(self.local_indices[index])
        archive = self.archives[part]
        return f"{archive}[{index}]" if archive else self.parts[part].describe_example(index)


def _describe_inputs(examples: Examples) -> str:
    first = examples.load_inputs(torch.arange(1))
    if not isinstance(first, Tensor):
        return "text"
    dtype = "bytes" if examples.is_uint8 else examples.pixel_type or first.dtype
    return f"{dtype} of shape {tuple(first.shape[1:])}"
