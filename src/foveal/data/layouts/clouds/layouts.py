"""The class and the split of each cloud, from its folders and from lists."""

import re
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from foveal.data.io.syntax.jsons import parse_json
from foveal.data.io.text import read_lines, read_text
from foveal.data.layouts.clouds.finding import Found, is_label_folder
from foveal.data.layouts.clouds.load import CLOUD_SUFFIXES
from foveal.data.layouts.item_layouts import class_layout, split_and_class, split_depth, split_of
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise, printable, quoted

_POINT_FOLDERS = {"points", "clouds", "pointclouds", "point_clouds", "meshes", "data"}
_SPLIT_FOLDER = re.compile(r"(train|val|test)_(?:data|points|labels?)", re.IGNORECASE)
_CATEGORY = re.compile(r'"?(.*[^\s,;"])[\s,;"]++(\w+)[\s,;"]*')
_LIST = re.compile(r"(|.*[_-])(train|val|test)(?:[_-](?:files|list|file_list))?\.(?:txt|json)", re.IGNORECASE)


class Entry(NamedTuple):
    path: Path
    split: str | None
    label: str | None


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


def named_file(found: Found, name: str) -> Path | None:
    """The one nearest to the top."""
    return min((path for path in found.others if path.name.lower() == name), key=lambda p: len(p.parts), default=None)


def arrange(root: Path, found: Found, notes: list[str]) -> tuple[str, list[Entry]]:
    """The layout in words, and the clouds that belong to it."""
    folders, wrapper = _telling_folders(root, found.clouds)
    depth = split_depth(folders.values())
    entries = [Entry(path, *split_and_class(names, depth)) for path, names in folders.items()]
    outside = [entry.path for entry in entries if depth is not None and not entry.split]
    entries = [entry for entry in entries if entry.split or depth != 0]
    if outside:
        done = "Left out" if depth == 0 else "Took for training"
        notes.append(f"{done} {counted(len(outside), 'file')} in no split folder: {format_names(outside, 3)}.")
    if depth is None and (lists := _lists(found, notes)):
        entries = _apply_lists(entries, lists, notes)
    entries = _settle_classes(entries, wrapper, notes)
    if categories := named_file(found, "synsetoffset2category.txt"):
        entries = _renamed(entries, categories, notes)
    bare = "a folder of clouds" if depth is None else "split folders"
    layout = bare if entries[0].label is None else class_layout(depth)
    return layout + (" with split lists" if depth is None and entries[0].split else ""), entries


def _telling_folders(root: Path, clouds: list[Path]) -> tuple[dict[Path, tuple[str, ...]], str | None]:
    """Each cloud's folders that can be a class or a split, and the last of those that all clouds share."""
    folders = {path: tuple(map(_plain, path.relative_to(root).parts[:-1])) for path in clouds}
    children = defaultdict(set)
    for names in set(folders.values()):
        for at, name in enumerate(names):
            children[names[:at]].add(name)
    for path, names in folders.items():  # Among other classes, "points" is a class.
        folders[path] = tuple(
            name for at, name in enumerate(names) if name.lower() not in _POINT_FOLDERS or len(children[names[:at]]) > 1
        )
    wrapper = None
    while len(tops := {names[:1] for names in folders.values()}) == 1 and (top := tops.pop()):
        if split_of(top[0]):
            break
        wrapper, folders = top[0], {path: names[1:] for path, names in folders.items()}
    return folders, wrapper


def _renamed(entries: list[Entry], categories: Path, notes: list[str]) -> list[Entry]:
    """From lines of a name and its folder. A spreadsheet drops the zero that starts the folder's number."""
    rows = (_CATEGORY.fullmatch(line[:500]) for _, line in read_lines(categories, limit=2**20))
    words = {row[2].lstrip("0"): normalise(row[1]) for row in rows if row}
    names = {label: words.get(label.lstrip("0")) for entry in entries if (label := entry.label)}
    if unnamed := [label for label, name in names.items() if not name]:
        notes.append(f"{printable(categories)} has no line of a name and a folder for {format_names(unnamed)}.")
    return [entry._replace(label=names.get(entry.label or "") or entry.label) for entry in entries]


def _settle_classes(entries: list[Entry], wrapper: str | None, notes: list[str]) -> list[Entry]:
    """Either every cloud has a class or none has."""
    loose = [entry.path for entry in entries if entry.label is None]
    if len(loose) == len(entries):
        return [entry._replace(label=wrapper) for entry in entries]
    training = [entry for entry in entries if entry.split in (None, "train")] or entries
    if 2 * sum(entry.label is None for entry in training) > len(training):
        notes.append("Took no classes from the folders, since most clouds are outside them.")
        return [entry._replace(label=None) for entry in entries]
    if loose:
        notes.append(f"Left out {counted(len(loose), 'file')} in no class folder: {format_names(loose, 3)}.")
    return [entry for entry in entries if entry.label is not None]


def _lists(found: Found, notes: list[str]) -> dict[Path, tuple[str, list[str]]]:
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
        raise DatasetError(f'{printable(path)} is not a JSON list of names, such as ["chair/1"]. Correct or remove it.')
    return [line.strip() for line in lines if line.strip()]


def _apply_lists(entries: list[Entry], lists: dict[Path, tuple[str, list[str]]], notes: list[str]) -> list[Entry]:
    by_stem = defaultdict(list)
    for entry in entries:
        by_stem[normalise(entry.path.stem).lower()].append(entry)
    splits: dict[Path, str] = {}
    missing = []
    for source, (split, lines) in lists.items():
        for line in lines:
            listed = PurePosixPath(normalise(line).lower().replace("\\", "/"))
            matches = by_stem.get(listed.stem if listed.suffix in CLOUD_SUFFIXES else listed.name, [])
            if len(matches) > 1:
                matches = [e for e in matches if (e.label or "").lower() in listed.parts[:-1]] or matches
            if len(matches) > 1:
                raise DatasetError(
                    f"{printable(source)}: {quoted(line)} could be {format_names((e.path for e in matches), 3)}. "
                    "Write it as class/name, and keep one file of that name."
                )
            if not matches:
                missing.append(line)
            elif splits.setdefault(matches[0].path, split) != split:
                raise DatasetError(
                    f"{printable(source)}: {quoted(line)} is also listed for {splits[matches[0].path]}. "
                    "Keep it in one list."
                )
    if not splits:
        raise DatasetError(
            f"No line of {format_names(lists)} names a cloud that is there. Write one name on each line, or "
            "remove the lists."
        )
    if missing:
        notes.append(
            f"Found no file for {counted(len(missing), 'name')} in the split lists: {format_names(missing, 3)}."
        )
    if unlisted := [entry.path for entry in entries if entry.path not in splits]:
        notes.append(f"Left out {counted(len(unlisted), 'file')} in no split list: {format_names(unlisted, 3)}.")
    return [entry._replace(split=splits[entry.path]) for entry in entries if entry.path in splits]
