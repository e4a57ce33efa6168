"""Tell clouds from the labels, lists and notes that lie among them, and from other kinds of data."""

import os
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.files import is_hidden, is_image_name, is_output, list_folder
from foveal.data.io.text import decode_start, read_start
from foveal.data.layouts.clouds.arrays import are_normals, npy_header
from foveal.data.layouts.clouds.columns import Rows, find_rows
from foveal.data.layouts.clouds.load import CLOUD_SUFFIXES, FORMATS
from foveal.data.layouts.clouds.rows import numbers
from foveal.data.layouts.clouds.shape import is_whole, roles
from foveal.errors import DatasetError
from foveal.text import format_names, printable

_LABEL_FOLDER = re.compile(r"labels|(points|train|val|test)_labels?", re.IGNORECASE)
_LABEL_SUFFIXES = (".seg", ".labels")
_SHARED_SUFFIXES = (".txt", ".csv", ".npy", ".pts")  # Other data has these too: .pts also holds the landmarks of faces.
_ABOUT = re.compile(
    r"(readme|licen[cs]e|notes?|parts|classes|labels|metadata|filelist|synsetoffset2category|.*shape_names"
    r"|(.*[_-])?(train|val|test)([_-](files|list))?)\.(txt|csv)",
    re.IGNORECASE,
)
_OTHER_CLOUDS = (".las", ".laz", ".e57", ".h5", ".hdf5", ".npz", ".glb", ".gltf", ".fbx", ".bin", ".ptx", ".vtk")
_PREVIEWS = "seg_img"  # ShapeNetPart's.
_HEAD = 8192
_GLANCE_FOLDERS, _GLANCE_ENTRIES, _GLANCE_FILES = 200, 500, 24


class Found(NamedTuple):
    clouds: list[Path]
    sidecars: list[Path]  # Files of labels, one for each point.
    others: list[Path]


def is_label_folder(name: str) -> bool:
    return bool(_LABEL_FOLDER.fullmatch(name))


def find_clouds(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or every cloud and mesh under the folder, in the same order on every system."""
    source = Path(os.path.expanduser(path))
    return [source] if os.path.isfile(source) else find_files(source).clouds


def find_files(root: Path) -> Found:
    if not os.path.isdir(root):
        fault = "is neither a file nor a folder" if os.path.exists(root) else "does not exist"
        raise DatasetError(f"{printable(root)} {fault}. Give a cloud or a mesh, or a folder of them.")
    files = [path for path in list_folder(root).ignored if not is_hidden(path.name)]
    sidecars = {path for path in files if _is_sidecar(path.relative_to(root))}
    named = [path for path in files if path.suffix.lower() in CLOUD_SUFFIXES and path not in sidecars]
    sure = {path for path in named if path.suffix.lower() not in (".txt", ".csv") or _first_rows(path)}
    # A damaged text cloud must be reported, not passed over as a note. It lies where most of the sound ones do.
    usual = Counter((path.suffix.lower(), len(path.parts)) for path in named if path in sure).most_common(1)
    doubtful = {path for path in named if path not in sure and not _ABOUT.fullmatch(path.name)}
    taken = sure | {path for path in doubtful if not usual or (path.suffix.lower(), len(path.parts)) == usual[0][0]}
    others = [path for path in files if path not in taken and path not in sidecars]
    if not taken:
        foreign = sorted({path.suffix.lower() for path in others}.intersection(_OTHER_CLOUDS))
        cure = f"Convert its {format_names(foreign)} files to" if foreign else "Give a folder with files of"
        raise DatasetError(f"{printable(root)} has no clouds or meshes that can be read. {cure} {FORMATS}.")
    return Found([path for path in named if path in taken], [path for path in files if path in sidecars], others)


def _is_sidecar(relative: Path) -> bool:
    suffix = relative.suffix.lower()
    return suffix in _LABEL_SUFFIXES or (
        suffix in (".txt", ".csv", ".npy") and any(map(is_label_folder, relative.parts[:-1]))
    )


def _first_rows(path: Path) -> Rows | None:
    """From the start of a text file, if it is laid out as a cloud."""
    text = decode_start(head := read_start(path, _HEAD))
    try:
        return find_rows(text.rpartition("\n")[0] if len(head) == _HEAD else text, "")
    except DatasetError:
        return None


def has_clouds(path: str | os.PathLike[str]) -> bool:
    """Whether this is a cloud or a mesh, or a folder of them, from a glance at a few thousand names and a few files."""
    try:
        source = Path(os.path.expanduser(path))
        files = [source] if source.is_file() else _glance(source)
        images = sum(is_image_name(path.name) for path in files)
        named = [path for path in files if path.suffix.lower() in CLOUD_SUFFIXES]
        shared = [path for path in named if path.suffix.lower() in _SHARED_SUFFIXES]
        # A mesh may come with several textures, but a stray mesh does not make photos into clouds.
        if 8 * (len(named) - len(shared)) > max(images, len(shared)):
            return True
        shared = [path for path in shared if not _ABOUT.fullmatch(path.name)]
        if images >= len(shared):  # None, or one for each image: boxes, captions or masks.
            return False
        sample = shared[:: 1 + len(shared) // _GLANCE_FILES]
        return 2 * sum(map(_is_surely_cloud, sample)) > len(sample)
    except (OSError, ValueError):
        return False


def _glance(root: Path) -> list[Path]:
    """Depth first, so that files are reached however many folders there are."""
    files, pending = [], [root]
    for _ in range(_GLANCE_FOLDERS):
        if not pending:
            break
        try:
            with os.scandir(pending.pop()) as scan:
                entries = [entry for entry in islice(scan, _GLANCE_ENTRIES) if not is_hidden(entry.name)]
        except OSError:
            continue
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not os.path.isdir(entry):
                files.append(Path(entry.path))
            elif not (is_label_folder(entry.name) or entry.name == _PREVIEWS or is_output(entry)):
                pending.append(Path(entry.path))
    return files


def _is_surely_cloud(path: Path) -> bool:
    """Stricter than reading, since tables and series are rows of numbers too."""
    try:
        if path.suffix.lower() == ".npy":
            if not path.is_file():
                return False
            shape, dtype, _ = npy_header(path)
            if dtype.names:
                return roles(dtype.names).keys() >= {"x", "y", "z"}
            return dtype.kind == "f" and len(shape) == 2 and shape[1] in (3, 4, 6, 7, 9, 10) and shape[0] > shape[1]
        if (rows := _first_rows(path)) is None:
            return False
        if rows.header:
            names = {name.lower() for name in rows.header}
            if "nx" in roles(names) or names >= {"r", "g", "b"} or names >= {"red", "green", "blue"}:
                return True
            # An accelerometer's table has x, y and z as well.
            return path.suffix.lower() != ".csv" and len(roles(names)) == len(names)
        if path.suffix.lower() == ".pts":
            return True
        values = numbers(rows.lines, "", width=rows.width, delimiter=rows.delimiter)
    except DatasetError:
        return False
    if len(values) < 4 or not 3 <= rows.width <= 10:
        return False
    if rows.width >= 6 and are_normals(values[:, 3:6]):
        return True
    steps = np.diff(values[:, 0])
    timed = (steps > 0).all() and np.ptp(steps) < 0.1 * steps.mean()
    classed = is_whole(values[:, 0]) and not is_whole(values[:, 1:3].ravel())  # As in YOLO's and UCR's rows.
    coloured = rows.width in (6, 7) and bool(((values[:, 4:6] >= 0) & (values[:, 4:6] <= 255)).all())
    return path.suffix.lower() == ".txt" and not timed and not classed and (rows.width <= 4 or coloured)
