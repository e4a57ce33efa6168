"""The folders of a dataset: what their names say, which may hold annotations, and where the images lie."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from foveal.data.files import is_hidden, is_image_name
from foveal.data.labelled import split_named
from foveal.data.text import normalise

MAX_DEPTH = 5
MAX_CANDIDATES = 32  # Of files to probe in a folder, and of subfolders whose names say nothing.

_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "photos"}
_LABEL_WORDS = {"annotation", "annotations", "ann", "anns", "label", "labels", "xml", "xmls"}
_OTHER_WORDS = {"instances", "obj", "data", "dataset", "set", "default", "coco", "voc", "vocdevkit", "yolo"}
_KNOWN_WORDS = _IMAGE_WORDS | _LABEL_WORDS | _OTHER_WORDS


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", name.lower()))


def split_in(name: str, *, loosely: bool = False) -> str | None:
    """The split of valid, train2017 or instances_val2017. `loosely` allows any other words, as in birds_val."""
    splits = {split_named(word) for word in _words(name) - _KNOWN_WORDS}
    if loosely:
        splits.discard(None)
    return splits.pop() if len(splits) == 1 else None


def split_below(root: Path, folder: Path) -> str | None:
    """The split that the folders on the way down from `root` stand for."""
    return next(filter(None, map(split_in, reversed(folder.relative_to(root).parts))), None)


def is_for_images(folder: Path) -> bool:
    return bool(_words(folder.name) & _IMAGE_WORDS) and _is_known(folder)


def is_for_labels(folder: Path) -> bool:
    return bool(_words(folder.name) & _LABEL_WORDS) and _is_known(folder)


def _is_known(folder: Path) -> bool:
    words = _words(folder.name)
    return bool(words) and all(word in _KNOWN_WORDS or split_named(word) for word in words)


def folded(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return normalise(name).lower()


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name


def parts_of(name: str) -> list[str]:
    """The parts of a path that was written on any system."""
    return [part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".")]


def sample_of(file: Path, size: int = 4096) -> bytes:
    """The start, middle and end of a file, in which ASCII can be searched for whatever the encoding."""
    try:
        if not file.is_file():
            return b""
        with open(file, "rb") as stream:
            length, pieces = os.fstat(stream.fileno()).st_size, []
            if length <= 3 * size:
                return stream.read(3 * size).replace(b"\0", b"")
            for start in (0, length // 2, length - size):
                stream.seek(start)
                pieces.append(stream.read(size))
        return b"\n".join(pieces).replace(b"\0", b"")
    except OSError:
        return b""


class Contents(NamedTuple):
    folders: dict[str, Path]  # By folded name.
    images: dict[str, list[str]]  # Names, by folded stem.
    others: list[str]


class Tree:
    """Lists each folder once, however many names are looked up in it."""

    def __init__(self) -> None:
        self._contents: dict[Path, Contents] = {}

    def __getitem__(self, folder: Path) -> Contents:
        if folder not in self._contents:
            self._contents[folder] = _list(folder)
        return self._contents[folder]

    def children(self, folder: Path) -> list[Path]:
        return list(self[folder].folders.values())

    def files(self, folder: Path, *suffixes: str) -> list[Path]:
        return [folder / name for name in self[folder].others if name.lower().endswith(suffixes)]

    def images(self, folder: Path) -> list[Path]:
        return [folder / name for names in self[folder].images.values() for name in names]

    def descend(self, folder: Path, parts: Iterable[str]) -> Path | None:
        """The folder at a relative path, in any case."""
        for part in parts:
            if not (below := folder.parent if part == ".." else self[folder].folders.get(folded(part))):
                return None
            folder = below
        return folder

    def walk(self, folder: Path, depth: int = MAX_DEPTH, in_labels: bool = False) -> Iterator[Path]:
        """The folders that may hold annotations. Class folders, and datasets that lie side by side, are passed by."""
        yield folder
        if depth == 0:
            return
        in_labels = in_labels or is_for_labels(folder)
        children = self.children(folder)
        few = len(children) <= MAX_CANDIDATES
        with_images = sum(bool(self[child].images) for child in children) if few else len(children)
        for child in children:
            if in_labels or _is_known(child) or len(children) == 1:
                yield from self.walk(child, depth - 1, in_labels)
            elif few and not self[child].folders and (with_images == 1 or not self[child].images):
                yield child

    def image_folders(self, folder: Path, split: str | None) -> list[Path]:
        """Where the images of the annotations in `folder` may be, the likeliest first."""
        bases = [folder]
        few = self.children(folder)[:MAX_CANDIDATES]
        if is_for_labels(folder) or not any(self[near].images or is_for_images(near) for near in (folder, *few)):
            bases.append(folder.parent)
            if is_for_labels(folder.parent):
                bases.append(folder.parent.parent)
        split = split or split_in(folder.name)
        beside = [child for base in bases for child in self.children(base)]
        shared = [child for child in beside if is_for_images(child) and not split_in(child.name)]
        inside = [child for parent in shared for child in self.children(parent) if _is_known(child)]
        named = [child for child in beside + inside if split_in(child.name)]
        # Splits often use the same file names, so a missing image must not be replaced from another split.
        own = [child for child in named if split_in(child.name) == split]
        own = self._with_images(own) or (self._with_images(named) if split else [])
        folders = [*([folder] if self[folder].images else []), *own, *shared, *bases]
        folders += [child for child in inside if not split_in(child.name)]
        if not any(self[place].images for place in folders):
            for base in bases:
                others = self.children(base)
                if len(others) <= MAX_CANDIDATES and len(filled := self._with_images(others)) == 1:
                    return [*filled, *folders]
        return list(dict.fromkeys(folders))

    def _with_images(self, folders: list[Path]) -> list[Path]:
        below = [child for folder in folders for child in self.children(folder) if is_for_images(child)]
        return [folder for folder in folders + below if self[folder].images]

    def find_images(self, folders: list[Path], name: str) -> list[Path]:
        """The image of this name, or else those with its stem. Leading folders are dropped until some are found."""
        *parents, last = parts_of(name) or [""]
        if os.path.isabs(name) and os.path.isfile(name):
            return [Path(name)]
        stem, parents = folded(stem_of(last)), parents[-2 * MAX_DEPTH :]
        for start in range(len(parents) + 1):
            for folder in folders:
                if (place := self.descend(folder, parents[start:])) and (names := self[place].images.get(stem)):
                    exact = [n for n in names if n == last] or [n for n in names if folded(n) == folded(last)]
                    return [place / n for n in exact or names]
        return []

    def expected(self, folders: list[Path], name: str) -> Path:
        """The path to report for an image that was not found."""
        folder = next((folder for folder in folders if self[folder].images), folders[0])
        parts = parts_of(name)
        return folder.joinpath(*(parts[1:] if parts[:1] == [folder.name] else parts))


def _list(folder: Path) -> Contents:
    contents = Contents({}, defaultdict(list), [])
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except PermissionError:
        if _is_known(folder):  # Any other may be a mere neighbour of the data.
            raise
        return contents
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            key = folded(entry.name)
            contents.folders[key if key not in contents.folders else f"{entry.name}/"] = folder / entry.name
        elif is_image_name(entry.name):
            contents.images[folded(stem_of(entry.name))].append(entry.name)
        else:
            contents.others.append(entry.name)
    return contents
