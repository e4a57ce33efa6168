"""Find the files that lists and annotations name, on whichever system they were written."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import Visits, is_image_name
from foveal.data.split_names import is_conventional
from foveal.text import normalise

MAX_PATH_PARTS = 16  # Counted from its end.


def folded(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return normalise(name).lower()


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name


def parts_of(name: str) -> list[str]:
    """The parts of a path that was written on any system."""
    return [part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".")]


def is_absolute(name: str) -> bool:
    """On any system."""
    return re.match(r"(?:[A-Za-z]:)?[\\/]", name) is not None


class Contents(NamedTuple):
    folders: dict[str, Path]  # By folded name.
    images: dict[str, list[str]]  # Names, by folded stem.
    others: list[str]


class Tree:
    """Lists each folder once, however many names are looked up in it."""

    def __init__(self) -> None:
        self._contents: dict[Path, Contents] = {}
        self.visits = Visits()

    def __getitem__(self, folder: Path) -> Contents:
        if folder not in self._contents:
            self._contents[folder] = _list(folder, self.visits)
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
            above = folder / ".." if folder.name in ("", "..") else folder.parent
            if not (below := above if part == ".." else self[folder].folders.get(folded(part))):
                return None
            folder = below
        return folder

    def images_at(self, folders: Sequence[Path], parts: Sequence[str]) -> list[Path]:
        """The image at this path in the first of `folders` that has one, or else those with its stem."""
        *parents, last = parts or [""]
        stem = folded(stem_of(last))
        for folder in folders:
            if (place := self.descend(folder, parents)) and (names := self[place].images.get(stem)):
                exact = [n for n in names if n == last] or [n for n in names if folded(n) == folded(last)]
                return [place / n for n in exact or names]
        return []

    def find_images(self, folders: Sequence[Path], name: str) -> list[Path]:
        """As `images_at`. The path may be that of another machine, so leading folders are dropped until one fits."""
        if os.path.isabs(name) and os.path.isfile(name):
            return [Path(name)]
        parts = parts_of(name)[-MAX_PATH_PARTS:]
        return next(filter(None, (self.images_at(folders, parts[start:]) for start in range(len(parts)))), [])


def _list(folder: Path, visits: Visits) -> Contents:
    contents = Contents({}, defaultdict(list), [])
    try:
        entries = visits.enter(folder)
    except PermissionError:
        if is_conventional(folder.name):  # Any other may be a mere neighbour of the data.
            raise
        return contents
    for name in entries.folders:
        key = folded(name)
        contents.folders[key if key not in contents.folders else f"{name}/"] = folder / name
    for name in entries.files:
        (contents.images[folded(stem_of(name))] if is_image_name(name) else contents.others).append(name)
    return contents
