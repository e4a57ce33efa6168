"""How data is divided into splits: by a column, by a file for each split, or by lists of names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from foveal.data.io.tables import Table
from foveal.data.io.tables.grid import column_key
from foveal.data.io.text import read_lines
from foveal.data.layouts.common import add_note
from foveal.data.layouts.tree import MAX_PATH_PARTS, Tree, folded, parts_of, stem_of
from foveal.data.split_names import not_a_split, split_named, split_of
from foveal.errors import DatasetError
from foveal.text import format_names

SPLIT_COLUMNS = ("split", "subset", "set", "partition")

T = TypeVar("T")


def find_split_column(header: Mapping[T, str], cells: Callable[[T], Iterable[str]]) -> T | None:
    """In a table, a column named "split" always counts. One named "set" or the like counts if it names splits."""
    columns = {column_key(name): column for column, name in header.items()}
    named = (name for name in SPLIT_COLUMNS if name in columns)
    return next((columns[name] for name in named if name == "split" or any(map(split_of, cells(columns[name])))), None)


def read_split_column(table: Table, name: str, *, blank: str | None = None) -> list[str]:
    """As train, val or test. An empty cell stands for `blank`, if that is given."""
    texts = table.texts(name)
    splits = {text: split_of(text) if text else blank for text in dict.fromkeys(texts)}
    for text, split in splits.items():
        if split is None:
            raise not_a_split(table.place(texts.index(text), name), text)
    return [splits[text] or "" for text in texts]


def one_file_per_split(
    root: Path, files: Iterable[tuple[str | None, Path]], kind: str, notes: list[str]
) -> dict[str | None, Path]:
    """From files and the splits that they are named for. One with no split gives way to one named for training."""
    named = defaultdict(list)
    for split, file in files:
        named[split].append(file)
    if "train" in named and (unnamed := named.pop(None, [])):
        notes.append(
            f"Read the files that are named for splits, and not {format_names(file.name for file in unnamed)}."
        )
    for rivals in named.values():
        if len(rivals) > 1:
            raise DatasetError(
                f"{root} has several {kind} for one split: {format_names(file.relative_to(root) for file in rivals)}. "
                "Give the path of the one to use, move the others away, or name them train, val and test."
            )
    return {split: file for split, (file,) in named.items()}


def without_overlap(splits: Mapping[str, list[T]], image: Callable[[T], Path], notes: list[str]) -> dict[str, list[T]]:
    """An image that is in two splits leaves training, unless that would leave nothing to train on."""
    splits = dict(splits)
    for split in ("val", "test"):
        train, held = splits.get("train", []), set(map(image, splits.get(split, [])))
        if shared := {path: path.name for path in map(image, train) if path in held}:
            if rest := [item for item in train if image(item) not in shared]:
                splits["train"] = rest
                add_note(notes, "Left out of training", shared.values(), "image", f"also in {split}")
            else:
                splits[split] = [item for item in splits[split] if image(item) not in shared]
                add_note(notes, f"Left out of {split}", shared.values(), "image", "of the training split")
    return splits


def find_split_lists(tree: Tree, home: Path, places: Iterable[Sequence[str]]) -> dict[str, Path]:
    """By split, or "trainval", the lists in the first of these places below `home` that has any."""
    for parts in places:
        files = tree.files(folder, ".txt") if (folder := tree.descend(home, parts)) else []
        named = {"trainval" if file.stem.lower() == "trainval" else split_named(file.stem): file for file in files}
        if lists := {split: file for split, file in named.items() if split and file.is_file()}:
            return lists
    return {}


class NameIndex(Generic[T]):
    """Finds items by the ends of their paths, which are given without an extension."""

    def __init__(self, paths: Mapping[T, Sequence[str]]) -> None:
        self._exact: dict[str, list[T]] = defaultdict(list)
        self._folded: dict[str, list[T]] = defaultdict(list)
        self._whole = {"/".join(parts): [item] for item, parts in paths.items()}
        for item, parts in paths.items():
            for end in _path_ends(parts):
                self._exact[end].append(item)
                self._folded[folded(end)].append(item)

    def read_list(self, file: Path) -> tuple[list[T], list[str]]:
        """The items that a list names, and its lines that name none."""
        found: dict[int, list[T]] = {}  # Each once, however many lines repeat a name that many items share.
        absent = []
        for number, line in read_lines(file):
            if fitting := self.named(line):
                found[id(fitting)] = fitting
            elif line.strip(',;"') and not line.startswith("#"):
                absent.append(f"{line[:60]} (line {number})")
        return list(dict.fromkeys(item for fitting in found.values() for item in fitting)), absent

    def named(self, line: str) -> list[T]:
        # A name may hold spaces, or be followed by a flag, a class or another path.
        for written in (line, re.split(r"[\t,;]", line, maxsplit=1)[0], line.split(maxsplit=1)[0]):
            *folders, name = parts_of(written.strip("\"' ")) or [""]
            for end in _path_ends([*folders, re.sub(r"(?i)\.xml$", "", stem_of(name))]):
                fitting = self._whole.get(end) or self._exact.get(end) or self._folded.get(folded(end), [])
                # Where the folder does not fit, the bare name must leave no doubt.
                if fitting and (len(fitting) == 1 or "/" in end or not folders):
                    return fitting
        return []


def _path_ends(parts: Sequence[str]) -> list[str]:
    """The longest first."""
    return ["/".join(parts[start:]) for start in range(max(0, len(parts) - MAX_PATH_PARTS), len(parts))]


def complete_splits(
    listed: Mapping[str, list[T]], items: Mapping[T, str], noun: str, notes: list[str]
) -> dict[str, list[T]]:
    """Place what the lists of train, val and test leave open. `items` has the name of each.

    What only "trainval" names goes to whichever of "train" and "val" has no list. What no list names is for training
    if that has no list, and is otherwise left out.
    """
    splits = {split: members for split, members in listed.items() if split != "trainval"}
    if "trainval" in listed and not ("train" in splits and "val" in splits):
        taken = {*splits.get("train", ()), *splits.get("val", ())}
        splits["val" if splits.get("train") else "train"] = [item for item in listed["trainval"] if item not in taken]
    placed = set().union(*splits.values())
    rest = {item: name for item, name in items.items() if item not in placed}
    add_note(
        notes, "Left out" if "train" in splits else "Took for training", rest.values(), noun, "that no split list names"
    )
    return {"train": list(rest)} | splits
