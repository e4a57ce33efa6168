"""The class and the split of each file, from `class/`, `split/class/` or `class/split/` folders."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from foveal.data.split_names import split_named, split_of, splits_in
from foveal.errors import DatasetError
from foveal.text import format_names, normalise

Names = tuple[str, ...]  # Of the folders that lead to a file.


class Placed(NamedTuple):
    path: Path
    split: str | None = None
    label: str | None = None


class Folder:
    """Some files and the folders that they are in.

    If `strict`, `arrange` refuses what could mean two things, and dev and eval are no splits.
    """

    def __init__(self, path: Path, places: Mapping[Path, Names], *, strict: bool = False) -> None:
        self.path, self.places, self.strict = path, places, strict
        self.split = (split_named if strict else split_of)(path.name)
        self.loose = [file for file, names in places.items() if not names]
        # A preview picture beside the subfolders should not change the layout.
        self.nested = 2 * len(self.loose) < len(places)

    @classmethod
    def of(cls, root: Path, files: Iterable[Path], *, strict: bool = False) -> "Folder":
        top = len(root.parts)
        return cls(root, {file: file.parts[top:-1] for file in files}, strict=strict)

    @cached_property
    def children(self) -> list["Folder"]:
        inside: dict[str, dict[Path, Names]] = defaultdict(dict)
        for file, names in self.places.items():
            if names:
                inside[names[0]][file] = names[1:]
        return [Folder(self.path / name, places, strict=self.strict) for name, places in inside.items()]

    @property
    def splits(self) -> list["Folder"]:
        return [child for child in self.children if child.split]

    @property
    def others(self) -> list["Folder"]:
        return [child for child in self.children if not child.split]

    @property
    def only_child(self) -> "Folder | None":
        return self.children[0] if len(self.children) == 1 and self.nested else None

    @property
    def is_wrapper(self) -> bool:
        """Whether the data is one level down, as it is after unzipping. A lone class with its splits is not."""
        if not (only := self.only_child) or only.split:
            return False
        return only.nested and not all(child.split and not child.nested for child in only.children)

    @property
    def is_divided(self) -> bool:
        """Whether it has splits inside. vehicles/train/ beside vehicles/bus/ is only a subfolder."""
        splits = {child.split for child in self.children}
        return len(splits - {None}) > 1 or (self.nested and None not in splits)

    def placed(self, split: str | None, class_folder: "Folder | None") -> list[Placed]:
        label = normalise(class_folder.path.name) if class_folder else None
        return [Placed(file, split, label) for file in self.places]


def arrange(root: Folder, notes: list[str]) -> tuple[str, list[Placed]]:
    """The layout in words, and every file in its order. A file outside those folders has no split, or no class."""
    top = root
    while top.is_wrapper:
        top = top.children[0]
    if top is not root:
        notes.append(f"Read the data in {top.path}, the only folder that has any.")
    if _starts_with_splits(top):
        layout, found = "split/class folders", [x for folder in _splits_in(top) for x in _classes_of_split(folder)]
    elif any(map(_has_splits, top.children)):
        layout, found = "class/split folders", [x for folder in top.children for x in _splits_of_class(folder, folder)]
    else:
        _check_classes(top, notes)
        layout, found = "class folders", [x for folder in top.children for x in folder.placed(None, folder)]
    placed = {x.path: x for x in found}
    return layout, [placed.get(file) or Placed(file) for file in root.places]


def _starts_with_splits(top: Folder) -> bool:
    """A train may be a vehicle: one such folder is a class if it is arranged like the others."""
    named, others = top.splits, top.others
    if not named or not others:
        return bool(named)
    if any(map(_has_splits, top.children)):
        return False
    elsewhere = {folder.path.name for other in others for folder in (other, *other.children)}
    its_own = elsewhere.isdisjoint(child.path.name for child in named[0].children)
    if len(named) == 1 and (not named[0].nested or (its_own and any(other.nested for other in others))):
        return False
    if top.strict:
        raise DatasetError(
            f"{top.path} has split folders ({_names(named)}) beside other folders ({_names(others)}). Move the others "
            "away, or rename them to train, val or test. If they are all classes, rename the ones that read as splits."
        )
    return True


def _splits_in(parent: Folder) -> list[Folder]:
    folders = parent.splits
    if parent.strict and len({folder.split for folder in folders}) < len(folders):
        raise DatasetError(f"{parent.path} has two folders for one split: {_names(folders)}. Merge them, or move one.")
    return folders


def _classes_of_split(folder: Folder) -> list[Placed]:
    split, top = folder.split, folder
    if (inner := folder.only_child) and inner.split == split and (inner.nested or split == "test"):
        top = inner  # Unzipping train.zip often gives train/train/.
    classes = top.children if top.nested or len(top.children) > 1 else []
    return [*folder.placed(split, None), *(x for child in classes for x in child.placed(split, child))]


def _has_splits(folder: Folder) -> bool:
    return folder.is_divided or (not folder.strict and any(map(_has_splits, folder.children)))


def _splits_of_class(folder: Folder, class_folder: Folder) -> list[Placed]:
    if folder.strict and (outside := [*folder.loose, *(other.path for other in folder.others)]):
        raise DatasetError(
            f"The classes in {folder.path.parent} have split folders, but these are in no split: "
            f"{format_names(outside, 3)}. Move them into a split of their class, or give one dataset's folder alone."
        )
    return [
        *folder.placed(None, class_folder),
        *(x for other in folder.others for x in _splits_of_class(other, class_folder)),
        *(x for child in _splits_in(folder) for x in child.placed(child.split, class_folder)),
    ]


def _check_classes(top: Folder, notes: list[str]) -> None:
    """Classes that hold the same subfolders may be splits by another name, such as seg_train/ and seg_test/."""
    nested = [folder for folder in top.children if folder.nested]
    hinted = [folder for folder in nested if splits_in(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.path.name))]
    if top.strict and len(hinted) > 1:
        raise DatasetError(
            f"{top.path} has folders that look like splits ({_names(hinted)}), but would be read as classes. "
            "Rename them to train, val and test, or if they are classes, to names without those words."
        )
    if len(nested) == len(top.children) > 1:
        shared = set.intersection(*({child.path.name for child in folder.children} for folder in nested))
        if len(shared) > 1:
            notes.append(
                f"The classes are {_names(nested)}, though each holds the folders {format_names(sorted(shared))}. "
                "If those are the classes, rename the outer folders to train, val and test, or merge them."
            )
    if top.splits:
        notes.append(f"Read {_names(top.splits)} as a class, not a split, since it is among class folders.")


def _names(folders: Iterable[Folder]) -> str:
    return format_names(f"{folder.path.name}/" for folder in folders)
