"""Read lists of image paths and labels: CSV, TSV, plain text or JSON."""

import os
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from foveal.data.dataset import NO_LABELS, Dataset, Record, in_split_order, joined
from foveal.data.io.files import is_image_name, naming_os_errors, subfolders
from foveal.data.io.structured import parse_json
from foveal.data.io.text import read_text
from foveal.data.label_sets import are_sets, is_repeated
from foveal.data.layouts.common import MAX_LABEL_CHARACTERS, as_whole
from foveal.data.layouts.image_lists import (
    LABEL_COLUMNS,
    LIST_SUFFIXES,
    ROBOFLOW_LIST,
    ImageList,
    is_json,
    list_role,
    list_split,
    read_image_list,
)
from foveal.data.layouts.one_hot import class_names, exclusive_columns, to_marks
from foveal.data.layouts.search import Finder
from foveal.data.layouts.splits import one_file_per_split
from foveal.data.split_names import split_named
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise, printable

_IF_MEASUREMENTS = (
    "\nIf it is a table of measurements, name its columns: --target zinc --coords x,y. "
    "For series give --series.id (none for a single one), for texts --text.columns, and for clouds --input.kind clouds."
)
_JSON_EXAMPLE = '{"cats/1.jpg": 0, "dogs/7.jpg": 1}'


@naming_os_errors()
def read_list(path: Path, several: bool | None = None) -> Dataset:
    """Read one list. With no split column, a list named for a split is that split, and any other is "train"."""
    if not (table := _read_table(path)):
        example = _JSON_EXAMPLE if is_json(path) else "cats/1.jpg,cat with a path and a label on each line."
        raise DatasetError(f"{path} names no image files. It should read like {example}{_IF_MEASUREMENTS}")
    if not (data := _combine(path, [table], several)):
        raise DatasetError(f"{path} has no labels. Add a label to each line.")
    return data


@naming_os_errors()
def read_lists_in(folder: Path, several: bool | None = None) -> Dataset | None:
    """Read a folder's labels.csv, or its train.csv, val.csv and test.csv. None if it has no such list of images."""
    paths = sorted(folder / name for name in os.listdir(folder) if name.lower().endswith(LIST_SUFFIXES))
    paths += [split / ROBOFLOW_LIST for split in subfolders(folder) if split_named(split.name)]
    # A labels.txt often holds only the class names. It gives no table, and is ignored like any other file.
    tables = {path: table for path in paths if list_role(path) and path.is_file() and (table := _read_table(path))}
    one_file_per_split(folder, ((list_role(path), path) for path in tables), "lists", [])
    return _combine(folder, list(tables.values()), several)


def _read_table(file: Path) -> ImageList | None:
    if not is_json(file):
        return read_image_list(file)
    # The FGVC benchmark's lists are one object from each path to its class. A path may be given twice.
    pairs = parse_json(printable(file), read_text(file), _JSON_EXAMPLE, objects=tuple)
    if not isinstance(pairs, tuple) or not any(is_image_name(name.strip()) for name, _ in pairs):
        return None
    pairs = [
        (name, joined(x) if isinstance(x, list) and all(isinstance(y, str) for y in x) else x) for name, x in pairs
    ]
    if odd := [name for name, label in pairs if not isinstance(label, str | None)]:
        raise DatasetError(f"{file}: the label of {odd[0][:200]} is no number, name or list, as in {_JSON_EXAMPLE}")
    return ImageList(file, ["path", "label"], [[name.strip(), (label or "").strip()] for name, label in pairs], 0)


def _combine(source: Path, tables: list[ImageList], several: bool | None) -> Dataset | None:
    """`several` is --multi-label. Where an image may have several labels, it may also have none."""
    splits: dict[str, list[Record]] = defaultdict(list)
    notes: list[str] = []
    read = [(table, *_labels(table, notes, several)) for table in tables]
    if several is None:
        rows = [(x, y) for table, labels, _ in read for x, y in zip(table.cells(table.image), labels, strict=True) if y]
        several = are_sets({label for _, label in rows}) or is_repeated(rows)
    for table, labels, split_column in read:
        members = defaultdict(list)
        for name, label, split in zip(table.names(), labels, table.splits(split_column), strict=True):
            members[split].append((name, label))
        for named, pairs in members.items():
            split = named or list_split(table.file) or "train"
            splits[split] += _records(table.file, split, pairs, notes, several)
    layout = f"a list of paths and labels ({format_names(table.file.name for table in tables)})"
    return Dataset(source, layout, in_split_order(splits), notes) if any(splits.values()) else None


def _labels(table: ImageList, notes: list[str], several: bool | None) -> tuple[list[str | None], int | None]:
    """Each row's label, or None if the list has none, and the column of splits. By name, or else by contents."""
    label, file, one_hot = table.column(*LABEL_COLUMNS), table.file, _one_hot(table)
    width = max(map(len, table.rows), default=0)
    others = [x for x in range(width) if x not in (table.image, label, *one_hot) and any(table.cells(x))]
    # A lone column that says "train" throughout may be the vehicle.
    lone = label is None and not one_hot and len(others) == 1 and len({*map(split_named, table.cells(others[0]))}) == 1
    split = table.split_column([] if lone else others)
    others = [column for column in others if column != split]
    if one_hot:
        notes.append(f"Took the classes from the one-hot columns of {file.name}: {format_names(one_hot.values())}.")
        return list(_marked(table, one_hot, several)), split
    numbered = [x for x, key in enumerate(table.keys) if re.fullmatch(r"(label|class|tag|category)\d+", key)]
    if label is None and len(numbered) > 1 and several:
        return [joined(filter(None, row)) for row in zip(*map(table.cells, numbered), strict=True)], split
    if label is None:
        # Row numbers are not labels. pandas writes them under an empty name.
        others = [x for x in others if not (table.header and not table.title(x) and _counts_rows(table.cells(x)))]
        if len(others := [x for x in others if not _counts_rows(table.cells(x))] or others) > 1:
            choices = format_names(table.title(column)[:60] or f"column {column + 1}" for column in others)
            raise DatasetError(
                f"{file}: the label could be any of {choices}. Name its column label in a header."
                + " If all are labels, add --multi-label true." * (len(numbered) > 1)
            )
        if not others:
            return [None] * len(table.rows), split
        (label,) = others
        if table.header:  # A guess, since the header has no familiar name for it.
            notes.append(f"Took labels from column {table.title(label) or label + 1} of {file.name}.")
    elif rivals := [table.title(x) for x, key in enumerate(table.keys) if x in others and key in LABEL_COLUMNS]:
        notes.append(f"Took labels from column {table.title(label)} of {file.name}, not {format_names(rivals)}.")
    if len(table.header) == label + 1 and (long := next((row for row in table.rows if any(row[label + 1 :])), None)):
        raise table.too_long(long)
    return list(table.cells(label)), split


def _counts_rows(cells: list[str]) -> bool:
    return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _one_hot(table: ImageList) -> dict[int, str]:
    """The class of each column, if the list has a column of 0 and 1 for each class."""
    label, taken = table.column(*LABEL_COLUMNS), (table.image, table.split_column([]))
    titled = (column for column, title in enumerate(table.header) if title and column not in taken)
    marks = {column: own for column in titled if (own := to_marks(table.cells(column))) is not None}
    if len(marks) < 2 or (label is not None and (label not in marks or len(marks) == 2)):
        return {}
    exclusive = exclusive_columns(marks)
    return class_names(table.header, exclusive or list(marks)) if exclusive or label is None else {}


def _marked(table: ImageList, classes: dict[int, str], several: bool | None) -> list[str]:
    marks, names = np.array([to_marks(table.cells(x)) for x in classes], bool), np.array([*classes.values()], object)
    if not len(rows := np.flatnonzero(marks.sum(0) > 1)):
        return np.where(marks.any(0), names[marks.argmax(0)], "").tolist()
    if several is False or (several is None and len(rows) < max(2, len(table.rows) / 100)):  # So few are slips.
        raise DatasetError(
            f"{table.file}: {table.names()[rows[0]][:200]} is marked as {format_names(names[marks[:, rows[0]]])}, "
            "though an image is to have only one class. Mark one, or train with --multi-label true."
        )
    return [joined(names[row]) if row.any() else "" for row in marks.T]


def _records(file: Path, split: str, pairs: list[tuple[str, Any]], notes: list[str], several: bool) -> list[Record]:
    names, labels = [name for name, _ in pairs], [label or "" for _, label in pairs]
    if pairs[0][1] is not None:
        labels = _tidy(labels)
    elif len(set(folders := [PurePosixPath(name.replace("\\", "/")).parent.name for name in names])) > 1:
        notes.append(f"{file.name} has no labels, so each {split} image takes the name of its folder.")
        labels = folders
    if split == "test" and not any(labels):
        notes.append(f"Left out {counted(len(names), 'test image')} in {file.name} with no labels.")
        return []
    if several and any(labels):
        labels = [label or NO_LABELS for label in labels]
    if "" in labels:
        raise DatasetError(f"{file}: {names[labels.index('')][:200]} has no label. Add one, or remove the line.")
    if max(map(len, labels)) > MAX_LABEL_CHARACTERS:
        raise DatasetError(f"{file}: a label is over the limit of {MAX_LABEL_CHARACTERS:,} characters. Shorten it.")
    return list(map(Record, map(Finder(file, split).resolve, names), map(normalise, labels)))


def _tidy(labels: list[str]) -> list[str]:
    """Undo what would make two classes of one: odd spaces, and whole numbers that pandas wrote as 3.0."""
    tidied = {label: as_whole(label) for label in set(labels)}
    if not all(re.fullmatch(r"-?\d+", label) for label in tidied.values()):
        tidied = {label: " ".join(label.split()) for label in tidied}
    return [tidied[label] for label in labels]
