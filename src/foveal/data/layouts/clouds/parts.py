"""The labels of points: the files beside a cloud that hold them, and their names."""

import re
from pathlib import Path

import numpy as np

from foveal.data.io.text import read_lines, read_text
from foveal.data.layouts.clouds.arrays import read_array
from foveal.data.layouts.clouds.rows import content_lines, numbers
from foveal.data.layouts.clouds.shape import Shape, is_whole
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise, printable

MAX_GUESSED_PARTS = 64  # Intensities and colours take more values than this.


def with_sidecar(shape: Shape, cloud: Path, sidecars: list[Path]) -> Shape:
    name = printable(sidecars[0])
    if len(sidecars) > 1:
        raise DatasetError(f"{printable(cloud)} has several files of labels: {format_names(sidecars)}. Keep one.")
    if not sidecars[0].is_file():
        raise DatasetError(f"{name} is not a file, or is a link to nothing. Restore it, or remove it.")
    if sidecars[0].suffix.lower() == ".npy":
        labels = read_array(sidecars[0])
        if labels.dtype.kind not in "fiub" or labels.size != max(labels.shape, default=0):
            raise DatasetError(f"{name} holds {labels.dtype} of shape {labels.shape}. Save an integer for each point.")
    else:
        lines = content_lines(name, read_text(sidecars[0]))
        lines = lines[1:] if lines and lines[0].text.strip('"').lower() in ("label", "class", "part") else lines
        labels = numbers(lines, name, width=len(lines[0].text.split()) if len(lines) == 1 else 1)
    if labels.size != len(shape.points):
        what = "points" if shape.triangles is None else "vertices"
        raise DatasetError(
            f"{name} has {counted(labels.size, 'label')}, but {printable(cloud)} has {len(shape.points):,} {what}. "
            f"Give one label for each of the {what}, in their order."
        )
    return shape._replace(labels=labels.ravel(), guessed=False)


@np.errstate(all="ignore")
def part_ids(labels: np.ndarray, values: np.ndarray, name: str) -> np.ndarray:
    """As integers, with -1 where the label is negative or missing, or the point is."""
    labels = labels.astype(np.float64)
    labels[np.isnan(labels) | np.isnan(values[:, 0]) | (labels == 2**32 - 1)] = -1  # The last is -1, stored unsigned.
    if not is_whole(labels):
        at = int(((labels != np.round(labels)) | (np.abs(labels) >= 2**53)).argmax())
        raise DatasetError(f"{name}: point {at + 1:,} has the label {labels[at]:g}. Labels must be whole numbers.")
    return np.maximum(labels, -1).astype(np.int64)


def part_names(path: Path, ids: list[int], notes: list[str]) -> dict[int, str]:
    """From a name on each line, in order, or from lines of a number and a name."""
    name = printable(path)
    lines = [normalise(line) for _, line in read_lines(path, limit=2**20) if not line.startswith("#")]
    numbered = [found for line in lines if (found := re.fullmatch(r"(-?[0-9]{1,15})[\s:,;=]+(.+)", line))]
    if len(numbered) == len(lines):
        names = {int(found[1]): found[2] for found in numbered}
        if len(names) < len(lines):
            raise DatasetError(f"{name} gives a number twice. Give each part one line.")
    else:
        first = int(ids[0] > 0 and ids[-1] == len(lines))
        names = dict(enumerate(lines, first))
        if ids[0] > 0:
            notes.append(f"Took the first line of {name} as part {first}. If it is not, start each with its number.")
    if unnamed := [number for number in ids if number not in names]:
        raise DatasetError(
            f"{name} has no name for the labels {format_names(unnamed)}. Write a line for each, such as 3 wing."
        )
    return names
