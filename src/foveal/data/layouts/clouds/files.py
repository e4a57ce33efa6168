"""Find clouds among their labels, lists and notes, and the class and split of each."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.clouds import CLOUD_FORMATS, CLOUD_SUFFIXES
from foveal.data.io.clouds.columns import Rows, are_normals, find_rows, npy_header, row_values
from foveal.data.io.clouds.shape import field_roles, is_whole
from foveal.data.io.files import is_hidden, is_image_name, list_folder, sample_folders
from foveal.data.io.structured import parse_json
from foveal.data.io.text import decode_start, read_lines, read_start, read_text
from foveal.data.layouts.common import add_note, detector
from foveal.data.layouts.folders import Folder, Names, Placed, arrange
from foveal.data.layouts.splits import NameIndex
from foveal.errors import DatasetError
from foveal.text import format_names, normalise, printable, quoted

_LABEL_FOLDER = re.compile(r"labels|(points|train|val|test)_labels?", re.IGNORECASE)
_LABEL_SUFFIXES = (".seg", ".labels")
_SHARED_SUFFIXES = (".txt", ".csv", ".npy", ".pts")  # Other data has these too: .pts also holds the landmarks of faces.
_METADATA = re.compile(
    r"(readme|licen[cs]e|notes?|parts|classes|labels|metadata|filelist|synsetoffset2category|.*shape_names"
    r"|(.*[_-])?(train|val|test)([_-](files|list))?)\.(txt|csv)",
    re.IGNORECASE,
)
_OTHER_CLOUDS = (".e57", ".h5", ".hdf5", ".npz", ".glb", ".gltf", ".fbx", ".bin", ".ptx", ".vtk")
_PREVIEWS = "seg_img"  # ShapeNetPart's.
_HEAD = 8192
_SAMPLED_FILES = 24
_POINT_FOLDERS = {"points", "clouds", "pointclouds", "point_clouds", "meshes", "data"}
_SPLIT_FOLDER = re.compile(r"(train|val|test)_(?:data|points|labels?)", re.IGNORECASE)
_CATEGORY = re.compile(r'"?(.*[^\s,;"])[\s,;"]++(\w+)[\s,;"]*')
_LIST = re.compile(r"(|.*[_-])(train|val|test)(?:[_-](?:files|list|file_list))?\.(?:txt|json)", re.IGNORECASE)


class CloudFiles(NamedTuple):
    clouds: list[Path]
    sidecars: list[Path]  # Files of labels, one for each point.
    others: list[Path]


def is_label_folder(name: str) -> bool:
    return bool(_LABEL_FOLDER.fullmatch(name))


def find_clouds(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or every cloud and mesh under the folder, in the same order on every system."""
    source = Path(os.path.expanduser(path))
    return [source] if os.path.isfile(source) else find_cloud_files(source).clouds


def find_cloud_files(root: Path) -> CloudFiles:
    if not os.path.isdir(root):
        fault = "is neither a file nor a folder" if os.path.exists(root) else "does not exist"
        raise DatasetError(f"{root} {fault}. Give a cloud or a mesh, or a folder of them.")
    files = [path for path in list_folder(root).ignored if not is_hidden(path.name)]
    sidecars = {path for path in files if _is_sidecar(path.relative_to(root))}
    named = [path for path in files if path.suffix.lower() in CLOUD_SUFFIXES and path not in sidecars]
    certain = {path for path in named if path.suffix.lower() not in (".txt", ".csv") or _first_rows(path)}
    # A damaged text cloud must be reported, not passed over as a note. It lies where most of the valid ones do.
    usual = Counter((path.suffix.lower(), len(path.parts)) for path in named if path in certain).most_common(1)
    uncertain = {path for path in named if path not in certain and not _METADATA.fullmatch(path.name)}
    taken = certain | {path for path in uncertain if not usual or (path.suffix.lower(), len(path.parts)) == usual[0][0]}
    others = [path for path in files if path not in taken and path not in sidecars]
    if not taken:
        foreign = sorted({path.suffix.lower() for path in others}.intersection(_OTHER_CLOUDS))
        cure = f"Convert its {format_names(foreign)} files to" if foreign else "Give a folder with files of"
        raise DatasetError(f"{root} has no clouds or meshes that can be read. {cure} {CLOUD_FORMATS}.")
    return CloudFiles([path for path in named if path in taken], [path for path in files if path in sidecars], others)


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
    except ValueError:
        return None


@detector
def has_clouds(source: Path) -> bool:
    """Whether this is a cloud or a mesh, or a folder of them, going by a few thousand names and a few files."""
    folders = sample_folders(source, skip=lambda name: is_label_folder(name) or name == _PREVIEWS)
    files = [source] if source.is_file() else [file for _, own in folders for file in own]
    images = sum(is_image_name(path.name) for path in files)
    named = [path for path in files if path.suffix.lower() in CLOUD_SUFFIXES]
    shared = [path for path in named if path.suffix.lower() in _SHARED_SUFFIXES]
    # A mesh may come with several textures, but a stray mesh does not make photos into clouds.
    if 8 * (len(named) - len(shared)) > max(images, len(shared)):
        return True
    shared = [path for path in shared if not _METADATA.fullmatch(path.name)]
    if images >= len(shared):  # None, or one for each image: boxes, captions or masks.
        return False
    sample = shared[:: 1 + len(shared) // _SAMPLED_FILES]
    return 2 * sum(map(_is_surely_cloud, sample)) > len(sample)


def _is_surely_cloud(path: Path) -> bool:
    """Stricter than reading, since tables and series are rows of numbers too."""
    try:
        if path.suffix.lower() == ".npy":
            if not path.is_file():
                return False
            shape, dtype, _ = npy_header(path)
            if dtype.names:
                return field_roles(dtype.names).keys() >= {"x", "y", "z"}
            return dtype.kind == "f" and len(shape) == 2 and shape[1] in (3, 4, 6, 7, 9, 10) and shape[0] > shape[1]
        if (rows := _first_rows(path)) is None:
            return False
        if rows.header:
            names = {name.lower() for name in rows.header}
            if "nx" in field_roles(names) or names >= {"r", "g", "b"} or names >= {"red", "green", "blue"}:
                return True
            # An accelerometer's table has x, y and z as well.
            return path.suffix.lower() != ".csv" and len(field_roles(names)) == len(names)
        if path.suffix.lower() == ".pts":
            return True
        values = row_values(rows)
    except ValueError:
        return False
    if len(values) < 4 or not 3 <= len(rows.columns) <= 10:
        return False
    if len(rows.columns) >= 6 and are_normals(values[:, 3:6]):
        return True
    steps = np.diff(values[:, 0])
    timed = (steps > 0).all() and np.ptp(steps) < 0.1 * steps.mean()
    classed = is_whole(values[:, 0]) and not is_whole(values[:, 1:3].ravel())  # As in YOLO's and UCR's rows.
    coloured = len(rows.columns) in (6, 7) and bool(((values[:, 4:6] >= 0) & (values[:, 4:6] <= 255)).all())
    return path.suffix.lower() == ".txt" and not timed and not classed and (len(rows.columns) <= 4 or coloured)


def pair_sidecars(root: Path, clouds: list[Path], sidecars: list[Path]) -> dict[Path, list[Path]]:
    """Each cloud's files of labels: those of its class, split and stem, or else of its stem if that is unique."""
    by_place, by_stem = defaultdict(list), defaultdict(list)
    for sidecar in sidecars:
        place = _place(sidecar.relative_to(root))
        by_place[place].append(sidecar)
        by_stem[place[-1]].append(sidecar)
    places = {cloud: _place(cloud.relative_to(root)) for cloud in clouds}
    stems = Counter(place[-1] for place in places.values())
    alone = {stem: paths for stem, paths in by_stem.items() if stems[stem] == len(paths) == 1}
    return {cloud: paths for cloud, place in places.items() if (paths := by_place.get(place) or alone.get(place[-1]))}


def _place(relative: Path) -> tuple[str, ...]:
    folders = (_plain(name).lower() for name in relative.parts[:-1])
    kept = (name for name in folders if name not in _POINT_FOLDERS and not is_label_folder(name))
    return (*kept, normalise(relative.stem))


def _plain(folder: str) -> str:
    return found[1] if (found := _SPLIT_FOLDER.fullmatch(folder)) else normalise(folder)


def named_file(found: CloudFiles, name: str) -> Path | None:
    """The one nearest to the top."""
    return min((path for path in found.others if path.name.lower() == name), key=lambda p: len(p.parts), default=None)


def arrange_clouds(root: Path, found: CloudFiles, notes: list[str]) -> tuple[str, list[Placed]]:
    """The layout in words, and the clouds that belong to it."""
    folders = _informative_folders(root, found.clouds)
    layout, clouds = arrange(Folder(root, folders), notes)
    if "split" in layout:
        outside, drop = [cloud.path for cloud in clouds if not cloud.split], layout.startswith("split")
        add_note(notes, "Left out" if drop else "Took for training", outside, "file", "in no split folder")
        clouds = [cloud for cloud in clouds if cloud.split or not drop]
    elif lists := _lists(found, notes):
        layout, clouds = f"{layout} with split lists", _apply_lists(clouds, folders, lists, notes)
    clouds = _all_or_no_classes(clouds, notes)
    categories = named_file(found, "synsetoffset2category.txt")
    return layout, _renamed(clouds, categories, notes) if categories else clouds


def _informative_folders(root: Path, clouds: list[Path]) -> dict[Path, Names]:
    """Each cloud's folders that can be a class or a split. Among other classes, "points" is a class."""
    folders = {path: tuple(map(_plain, path.relative_to(root).parts[:-1])) for path in clouds}
    children = Counter(x[:-1] for x in {names[: at + 1] for names in folders.values() for at in range(len(names))})
    return {
        path: tuple(x for at, x in enumerate(names) if x.lower() not in _POINT_FOLDERS or children[names[:at]] > 1)
        for path, names in folders.items()
    }


def _renamed(entries: list[Placed], categories: Path, notes: list[str]) -> list[Placed]:
    """From lines of a name and its folder. A spreadsheet drops the zero that starts the folder's number."""
    rows = (_CATEGORY.fullmatch(line[:500]) for _, line in read_lines(categories, limit=2**20))
    words = {row[2].lstrip("0"): normalise(row[1]) for row in rows if row}
    names = {label: words.get(label.lstrip("0")) for entry in entries if (label := entry.label)}
    if unnamed := [label for label, name in names.items() if not name]:
        notes.append(f"{categories} has no line of a name and a folder for {format_names(unnamed)}.")
    return [entry._replace(label=names.get(entry.label or "") or entry.label) for entry in entries]


def _all_or_no_classes(entries: list[Placed], notes: list[str]) -> list[Placed]:
    """Either every cloud has a class or none has."""
    loose = [entry.path for entry in entries if entry.label is None]
    if len(loose) == len(entries):
        return entries
    training = [entry for entry in entries if entry.split in (None, "train")] or entries
    if 2 * sum(entry.label is None for entry in training) > len(training):
        notes.append("Took no classes from the folders, since most clouds are outside them.")
        return [entry._replace(label=None) for entry in entries]
    add_note(notes, "Left out", loose, "file", "in no class folder")
    return [entry for entry in entries if entry.label is not None]


def _lists(found: CloudFiles, notes: list[str]) -> dict[Path, tuple[str, list[str]]]:
    """Each list's split and lines. Of several sets, such as ModelNet10's and ModelNet40's, the longest."""
    sets: dict[tuple[Path, str], dict[Path, tuple[str, list[str]]]] = defaultdict(dict)
    for path in found.others:
        if named := _LIST.fullmatch(path.name):
            sets[path.parent, named[1].lower()][path] = (named[2].lower(), _list_lines(path))
    chosen = max(sets.values(), key=lambda lists: sum(len(lines) for _, lines in lists.values()), default={})
    if len(sets) > 1:
        notes.append(f"Took the splits from {format_names(path.name for path in chosen)}, the longest of the lists.")
    return chosen


def _list_lines(path: Path) -> list[str]:
    if path.suffix.lower() != ".json":
        return [line for _, line in read_lines(path) if not line.startswith("#")]
    lines = parse_json(printable(path), read_text(path), '["chair/1"]')
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise DatasetError(f'{path} is not a JSON list of names, such as ["chair/1"]. Correct or remove it.')
    return [line.strip() for line in lines if line.strip()]


def _apply_lists(
    clouds: list[Placed], folders: dict[Path, Names], lists: dict[Path, tuple[str, list[str]]], notes: list[str]
) -> list[Placed]:
    index = NameIndex({path: [*names, path.stem] for path, names in folders.items()})
    splits: dict[Path, str] = {}
    missing = []
    for source, (split, lines) in lists.items():
        for line in lines:
            match index.named(line.rpartition(".")[0] if line.lower().endswith(CLOUD_SUFFIXES) else line):
                case []:
                    missing.append(line)
                case [path, *others] if others or splits.setdefault(path, split) != split:
                    fault = f"could be {path} or {others[0]}" if others else f"is also listed for {splits[path]}"
                    raise DatasetError(f"{source}: {quoted(line)} {fault}. List each cloud once, as class/name.")
    if not splits:
        raise DatasetError(f"No line of {format_names(lists)} names a cloud that is there. Correct or remove them.")
    add_note(notes, "Found no file for", missing, "name", "in the split lists")
    add_note(notes, "Left out", [path for path in folders if path not in splits], "file", "in no split list")
    return [cloud._replace(split=splits[cloud.path]) for cloud in clouds if cloud.path in splits]
