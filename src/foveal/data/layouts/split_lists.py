"""Splits that are given as lists of names, as in Pascal VOC's ImageSets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from foveal.data.io.text import read_lines
from foveal.data.labelled import split_named
from foveal.data.layouts.tree import MAX_PARTS, Tree, folded, parts_of, stem_of

Item = TypeVar("Item")


def find_lists(tree: Tree, home: Path, places: Iterable[Sequence[str]]) -> dict[str, Path]:
    """By split, or "trainval", the lists in the first of these places below `home` that has any."""
    for parts in places:
        files = tree.files(folder, ".txt") if (folder := tree.descend(home, parts)) else []
        named = {"trainval" if file.stem.lower() == "trainval" else split_named(file.stem): file for file in files}
        if lists := {split: file for split, file in named.items() if split and file.is_file()}:
            return lists
    return {}


class Names(Generic[Item]):
    """Finds items by the ends of their paths, which are given without an extension."""

    def __init__(self, paths: Mapping[Item, Sequence[str]]) -> None:
        self._exact: dict[str, list[Item]] = defaultdict(list)
        self._folded: dict[str, list[Item]] = defaultdict(list)
        self._whole = {"/".join(parts): [item] for item, parts in paths.items()}
        for item, parts in paths.items():
            for end in _ends(parts):
                self._exact[end].append(item)
                self._folded[folded(end)].append(item)

    def listed(self, file: Path) -> tuple[list[Item], list[str]]:
        """The items that a list names, and its lines that name none."""
        found: dict[int, list[Item]] = {}  # Each once, however many lines repeat a name that many items share.
        absent = []
        for number, line in read_lines(file):
            if fitting := self._named(line):
                found[id(fitting)] = fitting
            elif line.strip(',;"') and not line.startswith("#"):
                absent.append(f"{line[:60]} (line {number})")
        return list(dict.fromkeys(item for fitting in found.values() for item in fitting)), absent

    def _named(self, line: str) -> list[Item]:
        # A name may hold spaces, or be followed by a flag, a class or another path.
        for written in (line, re.split(r"[\t,;]", line, maxsplit=1)[0], line.split(maxsplit=1)[0]):
            *folders, name = parts_of(written.strip("\"' ")) or [""]
            for end in _ends([*folders, re.sub(r"(?i)\.xml$", "", stem_of(name))]):
                fitting = self._whole.get(end) or self._exact.get(end) or self._folded.get(folded(end), [])
                # Where the folder does not fit, the bare name must leave no doubt.
                if fitting and (len(fitting) == 1 or "/" in end or not folders):
                    return fitting
        return []


def _ends(parts: Sequence[str]) -> list[str]:
    """The longest first."""
    return ["/".join(parts[start:]) for start in range(max(0, len(parts) - MAX_PARTS), len(parts))]


def with_trainval_parted(listed: Mapping[str, list[Item]]) -> dict[str, list[Item]]:
    """What only "trainval" names goes to whichever of "train" and "val" has no list."""
    splits = {split: items for split, items in listed.items() if split != "trainval"}
    taken = {*splits.get("train", ()), *splits.get("val", ())}
    if "trainval" in listed and not ("train" in splits and "val" in splits):
        splits["val" if splits.get("train") else "train"] = [x for x in listed["trainval"] if x not in taken]
    return splits
