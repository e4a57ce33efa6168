"""Read lists of image paths and labels: CSV, TSV, plain text or JSON."""

import os
import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.files import is_image_name, naming_os_errors, subfolders
from foveal.data.io.structured import parse_json
from foveal.data.io.text import read_text
from foveal.data.layouts.common import MAX_LABEL_CHARACTERS, as_whole
from foveal.data.layouts.image_lists import (
    LABEL_COLUMNS,
    LIST_SUFFIXES,
    ROBOFLOW_LIST,
    Finder,
    ImageList,
    ListRow,
    is_json,
    list_role,
    list_split,
    read_image_list,
    refuse_spreadsheet,
)
from foveal.data.layouts.splits import one_file_per_split
from foveal.data.split_names import split_named, splits_in
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise, printable

_IF_MEASUREMENTS = (
    "\nIf it is a table of measurements, name its columns: --target zinc --coords x,y. "
    "For series give --series.id (none for a single one), for texts --text.columns, and for clouds --input.kind clouds."
)
_HEADER_CURE = "Give the list a header that names its columns: path, label and, if there is one, split."
_MARKS = {**dict.fromkeys(("1", "true", "yes", "x"), 1), **dict.fromkeys(("0", "false", "no", ""), 0)}
_DUMMY_PREFIX = re.compile(r"(?i)^(?:label|class|category|target)_(?=\D)")  # As pandas' get_dummies names columns.
_JSON_EXAMPLE = '{"cats/1.jpg": 0, "dogs/7.jpg": 1}'


@naming_os_errors()
def read_list(path: Path) -> Dataset:
    """Read one list. With no split column, a list named for a split is that split, and any other is "train"."""
    refuse_spreadsheet(path)
    if not (table := _read_table(path)):
        lines = "Each line should hold a path and a label, as in: cats/1.jpg,cat"
        cure = f"It should read like {_JSON_EXAMPLE}" if is_json(path) else lines
        raise DatasetError(f"{path} names no image files. {cure}{_IF_MEASUREMENTS}")
    if not (data := _combine(path, [table])):
        raise table.place(table.rows[0]).error("there is no label. Add a label to each line.")
    return data


@naming_os_errors()
def read_lists_in(folder: Path) -> Dataset | None:
    """Read a folder's labels.csv, or its train.csv, val.csv and test.csv. None if it has no such list of images."""
    paths = sorted(folder / name for name in os.listdir(folder) if name.lower().endswith(LIST_SUFFIXES))
    paths += [split / ROBOFLOW_LIST for split in subfolders(folder) if split_named(split.name)]
    # A labels.txt often holds only the class names. It gives no table, and is ignored like any other file.
    tables = {path: table for path in paths if list_role(path) and path.is_file() and (table := _read_table(path))}
    one_file_per_split(folder, ((list_role(path), path) for path in tables), "lists", [])
    return _combine(folder, list(tables.values()))


def _combine(source: Path, tables: list[ImageList]) -> Dataset | None:
    splits: dict[str, list[Record]] = defaultdict(list)
    notes: list[str] = []
    for table in tables:
        for split, samples in _read_samples(table, notes).items():
            splits[split] += samples
    if not any(splits.values()):
        return None
    layout = f"a list of paths and labels ({format_names(table.file.name for table in tables)})"
    return Dataset(source, layout, in_split_order(splits), notes)


def _read_table(file: Path) -> ImageList | None:
    if is_json(file):
        entries = _json_rows(file)
        return ImageList(file, ListRow(0, ["path", "label"]), entries, 0) if entries else None
    return read_image_list(file)


def _choose_columns(table: ImageList, notes: list[str]) -> tuple[int | None, int | None]:
    """The columns of labels and of splits: by name if there are names, or else by what they hold."""
    header, rows = table.header or ListRow(0, []), table.rows
    label = header.column_named(LABEL_COLUMNS)
    others = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell} - {table.image, label})
    # A lone column that says "train" throughout may be the vehicle.
    lone = label is None and len(others) == 1 and len({split_named(row.cell(others[0])) for row in rows}) == 1
    split = table.split_column([] if lone else others)
    others = [column for column in others if column != split]
    if label is not None:
        named = {column for column, name in enumerate(header.keys) if name in LABEL_COLUMNS}
        if rivals := [header.cell(column) for column in others if column in named]:
            notes.append(
                f"Took labels from column {header.cell(label)} of {table.file.name}, not {format_names(rivals)}."
            )
        return label, split
    if table.header:  # pandas writes its row numbers under an empty name.
        others = [c for c in others if header.cell(c) or not _counts_rows(rows, c)]
    if len(others) > 1:  # Row numbers are not labels.
        others = [c for c in others if not _counts_rows(rows, c)] or others
    if len(others) > 1:
        choices = format_names(header.cell(column)[:60] or f"column {column + 1}" for column in others)
        raise table.place(table.header or rows[0]).error(f"the label could be any of {choices}. {_HEADER_CURE}")
    if others and table.header:  # A guess, since the header has no familiar name for it.
        name = header.cell(others[0]) or others[0] + 1
        notes.append(f"Took line {header.line} of {table.file.name} as the header, and labels from column {name}.")
    return (others[0] if others else None), split


def _from_one_hot(table: ImageList, notes: list[str]) -> ImageList:
    """If the list has a column of 0 and 1 for each class, the same list with one column of labels instead."""
    if not (header := table.header):
        return table
    split, label = table.split_column([]), header.column_named(LABEL_COLUMNS)
    marks: dict[int, list[Any]] = {}
    for column in sorted(set(range(len(header.cells))) - {table.image, split}):
        if (
            header.cell(column)
            and all(_mark(row.cell(column)) is not None for row in table.rows)
            and any(row.cell(column) for row in table.rows)
        ):
            marks[column] = [_mark(row.cell(column)) for row in table.rows]
    if len(marks) < 2 or (label is not None and (label not in marks or len(marks) == 2)):
        return table
    # Other columns may be of 0 and 1 too. The classes are the most neighbours that mark each row once.
    columns, totals = list(marks), np.cumsum([[0] * len(table.rows), *marks.values()], 0)
    runs = ((start, start + count) for count in range(len(marks), 1, -1) for start in range(len(marks) - count + 1))
    start, end = next(((a, b) for a, b in runs if (totals[b] - totals[a] == 1).all()), (0, 0))
    if end - start <= len(marks) / 2:
        if label is not None:
            return table
        start, end = 0, len(marks)
    names = {column: _DUMMY_PREFIX.sub("", header.cell(column)) for column in columns[start:end]}
    if all(map(splits_in, names.values())):  # Such as is_train and is_test.
        return table
    kept, rows = [column for column in range(len(header.cells)) if column not in names], []
    for index, row in enumerate(table.rows):
        if len(marked := [name for column, name in names.items() if marks[column][index]]) > 1:
            raise table.place(row).error(
                f"{row.cell(table.image)[:200]} is marked as {format_names(marked)}, and an image can have only one "
                "class. Mark one, or name the column to learn label."
            )
        rows.append(ListRow(row.line, ["".join(marked), *map(row.cell, kept)]))
    notes.append(f"Took the classes from the one-hot columns of {table.file.name}: {format_names(names.values())}.")
    return ImageList(
        table.file, ListRow(header.line, ["label", *map(header.cell, kept)]), rows, 1 + kept.index(table.image)
    )


@lru_cache(64)
def _mark(cell: str) -> int | None:
    return _MARKS.get(as_whole(cell).lower())


def _counts_rows(rows: list[ListRow], column: int) -> bool:
    return all(row.cell(column).isdecimal() for row in rows) and len({row.cell(column) for row in rows}) == len(rows)


def _read_samples(table: ImageList, notes: list[str]) -> dict[str, list[Record]]:
    label_column, split_column = _choose_columns(table := _from_one_hot(table, notes), notes)
    file, header, own = table.file, table.header, list_split(table.file) or "train"
    rows = defaultdict(list)
    for row, _, split in table.entries(split_column):
        if header and len(row.cells) > len(header.cells) and len(header.cells) - 1 == label_column:
            raise table.place(row).error("there are more cells than in the header. Quote any that holds the separator.")
        if label_column is not None and len(row.cell(label_column)) > MAX_LABEL_CHARACTERS:
            raise table.place(row).error(f"the label is over the limit of {MAX_LABEL_CHARACTERS:,} characters. Cut it.")
        rows[split or own].append(row)

    splits = {}
    for split, members in rows.items():
        names = [row.cell(table.image) for row in members]
        if label_column is not None:
            labels = _tidy([row.cell(label_column) for row in members])
        elif len(set(labels := [PurePosixPath(name.replace("\\", "/")).parent.name for name in names])) > 1:
            notes.append(f"{file.name} has no labels, so each {split} image takes the name of its folder.")
        else:
            labels = [""] * len(names)
        if split == "test" and not any(labels):
            notes.append(f"Left out {counted(len(names), 'test image')} in {file.name} with no labels.")
            continue
        if "" in labels:
            at = labels.index("")
            raise table.place(members[at]).error(f"{names[at][:200]} has no label. Add one, or remove the line.")
        paths = Finder(file, split).resolve(names)
        splits[split] = [Record(paths[name], normalise(label)) for name, label in zip(names, labels, strict=True)]
    return splits


def _tidy(labels: list[str]) -> list[str]:
    """Undo what would make two classes of one: odd spaces, and whole numbers that pandas wrote as 3.0."""
    tidied = {label: as_whole(label) for label in set(labels)}
    if not all(re.fullmatch(r"-?\d+", label) for label in tidied.values()):
        tidied = {label: " ".join(label.split()) for label in tidied}
    return [tidied[label] for label in labels]


def _json_rows(path: Path) -> list[ListRow]:
    """The FGVC benchmark's lists: one object from each path to its class. No rows if the file is some other JSON."""
    data = parse_json(printable(path), read_text(path), _JSON_EXAMPLE, objects=tuple)  # A path may be given twice.
    if not isinstance(data, tuple) or not any(is_image_name(name.strip()) for name, _ in data):
        return []
    for number, (name, label) in enumerate(data, 1):
        if not isinstance(label, str | None):
            raise DatasetError(
                f"{path}, entry {number}: the label of {name[:200]} is not one number or name. "
                f"Write it like {_JSON_EXAMPLE}"
            )
    return [ListRow(number, [name.strip(), (label or "").strip()]) for number, (name, label) in enumerate(data, 1)]
