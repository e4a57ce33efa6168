"""Which folders of a data set may hold annotations, and where the images that they name lie."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from foveal.data.io.files import is_image_name, subfolders
from foveal.data.layouts.common import add_note, as_whole
from foveal.data.layouts.splits import NameIndex, complete_splits, one_file_per_split
from foveal.data.layouts.tree import Tree, folded, is_absolute, parts_of
from foveal.data.split_names import IMAGE_WORDS, LABEL_WORDS, is_conventional, split_in, split_named, words_in
from foveal.errors import DatasetError
from foveal.text import format_names

MAX_DEPTH = 5
MAX_CANDIDATES = 32  # Of files to inspect in a folder, and of subfolders whose names say nothing.

T = TypeVar("T")


def split_below(root: Path, folder: Path) -> str | None:
    """The split that the folders on the way down from `root` stand for."""
    return next(filter(None, map(split_in, reversed(folder.relative_to(root).parts))), None)


def split_of_file(root: Path, file: Path, files: list[Path]) -> str | None:
    """Among several files, a name such as birds_val.json is enough. `root` may be the file itself."""
    return (None if file == root else split_below(root, file.parent)) or split_in(file.stem, loosely=len(files) > 1)


def files_by_split(root: Path, files: list[Path], kind: str, notes: list[str]) -> dict[str | None, Path]:
    return one_file_per_split(root, ((split_of_file(root, file, files), file) for file in files), kind, notes)


def split_by_lists(
    lists: Mapping[str, Path], paths: Mapping[T, Sequence[str]], noun: str, notes: list[str]
) -> dict[str, list[T]]:
    """The items of each split, from lists of their names. `paths` has the parts of each one's, with no extension."""
    index, listed = NameIndex(paths), {}
    for split, file in lists.items():
        if split == "trainval" and {"train", "val"} <= lists.keys():
            continue
        found, absent = index.read_list(file)
        if found:
            listed[split] = found
        elif absent and split != "test" and not (split == "val" and len(lists) > 1):  # Those may be unpublished.
            raise DatasetError(
                f"No line of {file} names an {noun}: {format_names(absent, 3)}. "
                f"Write one name on each line, such as {next(iter(paths.values()))[-1]}, or remove the list."
            )
        add_note(notes, "Left out", absent, "name", f"in {file.name} with no {noun}")
    return complete_splits(listed, {item: parts[-1] for item, parts in paths.items()}, "image", notes)


def is_for_images(folder: Path) -> bool:
    return not IMAGE_WORDS.isdisjoint(words_in(folder.name)) and is_conventional(folder.name)


def is_for_labels(folder: Path) -> bool:
    return not LABEL_WORDS.isdisjoint(words_in(folder.name)) and is_conventional(folder.name)


class Search(Tree):
    def __init__(self, *, outlines: bool = False) -> None:
        super().__init__()
        self.outlines = outlines  # Whether polygons are wanted even where there is a box.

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
            if in_labels or is_conventional(child.name) or len(children) == 1:
                yield from self.walk(child, depth - 1, in_labels)
            elif few and not self[child].folders and (with_images == 1 or not self[child].images):
                yield child

    def find(self, path: Path, suffixes: tuple[str, ...], fits: Callable[[Path], bool]) -> list[Path]:
        """The files of a format in a folder, or the file that was given if it is one."""
        if not path.is_dir():
            return [path] if path.suffix.lower() in suffixes and fits(path) else []
        near = (file for folder in self.walk(path) for file in self.files(folder, *suffixes)[:MAX_CANDIDATES])
        return list(filter(fits, near))

    def image_folders(self, folder: Path, split: str | None, stem: str = "", *, far: bool = True) -> list[Path]:
        """Where the images of the annotations in `folder` may be, the likeliest first. `stem` is their file's.

        `far` allows folders whose names say nothing of it: the one above, or the only one that has images.
        """
        bases = [folder]
        few = self.children(folder)[:MAX_CANDIDATES]
        if is_for_labels(folder) or (far and not any(self[x].images or is_for_images(x) for x in (folder, *few))):
            bases.append(folder.parent)
            if is_for_labels(folder.parent):
                bases.append(folder.parent.parent)
        split = split or split_in(folder.name)
        beside = [child for base in bases for child in self.children(base)]
        shared = [child for child in beside if is_for_images(child) and not split_in(child.name)]
        inside = [child for parent in shared for child in self.children(parent) if is_conventional(child.name)]
        named = [child for child in beside + inside if split_in(child.name)]
        named.sort(key=lambda child: child.name not in stem)  # train2017/ before train2014/.
        # Splits often use the same file names, so a missing image must not be replaced from another split.
        own = [child for child in named if split_in(child.name) == split]
        own = self._with_images(own) or (self._with_images(named) if split else [])
        folders = [*([folder] if self[folder].images else []), *own, *shared, *bases]
        folders += [child for child in inside if not split_in(child.name)]
        if far and not any(self[place].images for place in folders):
            for base in bases:
                others = self.children(base)
                if len(others) <= MAX_CANDIDATES and len(filled := self._with_images(others)) == 1:
                    return [*filled, *folders]
        return list(dict.fromkeys(folders))

    def _with_images(self, folders: list[Path]) -> list[Path]:
        below = [child for folder in folders for child in self.children(folder) if is_for_images(child)]
        return [folder for folder in folders + below if self[folder].images]

    def locate(self, folders: list[Path], file: Path, stated: str, own: str | None = None) -> Path:
        """The image that `file` states, or else where it should be, so that it is reported with the unreadable ones.

        `own` is the name of a file that describes one image. It goes first, since renaming leaves the other behind.
        """
        found = self.find_images(folders, own) if own else []
        if len(found) > 1:
            found = [image for image in found if [folded(image.name)] == parts_of(folded(stated))[-1:]] or found
        if len(found := found or self.find_images(folders, stated)) > 1:
            names = format_names(image.name for image in found)
            raise DatasetError(f"{file}: the image could be any of {names}. Write its whole name.")
        if found:
            return found[0]
        folder = next((folder for folder in folders if self[folder].images), folders[0])
        parts = parts_of(own + (os.path.splitext(stated)[1][:10] or ".jpg") if own else stated)
        return folder.joinpath(*(parts[1:] if parts[:1] == [folder.name] else parts))


class Finder:
    """Finds the images of a list. Unlike `Search.locate` it takes no namesake, since a folder may be the class."""

    def __init__(self, file: Path, split: str, *, far: bool = False) -> None:
        self._file, self._split, self._far, self._search = file, split, far, Search()
        self._last = file.parent  # Where the last image was found.
        self._paths: dict[str, Path] = {}

    @cached_property
    def _folders(self) -> list[Path]:
        """Beside the list, in images/, in the split's own folder, and then wherever annotations' images may be."""
        home, stem = self._file.parent, self._file.stem
        beside = subfolders(home)
        own = [x for x in beside if x.name.lower() == "images"]
        own += [x for x in beside if split_named(x.name.lower().removesuffix("_images")) == self._split]
        whole = Path(os.path.abspath(home)) if home.name in ("", "..") else home
        others = self._search.image_folders(whole, self._split, stem, far=self._far)
        others += [
            x for x in beside if not split_in(x.name) and (x.name in stem or re.search("(?i)images$|^flicke?r", x.name))
        ]
        return list(dict.fromkeys([home, *own, *others]))

    def resolve(self, name: str) -> Path:
        """A missing file gets a path too, so that it is reported with the other unreadable ones."""
        if name not in self._paths:
            self._paths[name] = self.find(written := name.replace("\\", "/")) or self._last / written
        return self._paths[name]

    def find(self, name: str) -> Path | None:
        """As it is written, or else in any case of letters. An absolute path may be that of another machine."""
        if os.path.isfile(path := self._file.parent / name):
            self._last = self._file.parent
            return path
        for folder in (folders := self._folders)[1:]:
            if os.path.isfile(path := folder / name):
                self._last = folder
                return path
        search, parts = self._search, parts_of(name)
        found = search.find_images(folders, name) if is_absolute(name) else search.images_at(folders, parts)
        if is_image_name(name):
            return next((path for path in found if folded(path.name) == folded(parts[-1])), None)
        if len(found := found or self._numbered.get(as_whole(name), [])) > 1:
            raise DatasetError(f"{name} could be any of {format_names(found)}. Write the whole name in the list.")
        return found[0] if found else None

    @cached_property
    def _numbered(self) -> dict[str, list[Path]]:
        """A spreadsheet turns the name 0042 into 42, and pandas into 42.0."""
        numbered: dict[str, list[Path]] = {}
        for folder in reversed(self._folders):
            own = defaultdict(list)
            for image in self._search.images(folder):
                if image.stem.isdecimal():
                    own[image.stem.lstrip("0") or "0"].append(image)
            numbered |= own
        return numbered
