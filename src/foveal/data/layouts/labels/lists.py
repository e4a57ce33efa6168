"""Read lists of image paths and labels: CSV, TSV, plain text or JSON."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from foveal.data.io.files import is_image_name, naming_os_errors, subfolders
from foveal.data.labelled import SPLITS, LabelledImages, Sample, in_split_order, split_named
from foveal.data.layouts.labels.json_lists import EXAMPLE, read_entries
from foveal.data.layouts.labels.rows import (
    FLAG_COLUMNS,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    SPLIT_COLUMNS,
    Row,
    read_rows,
    split_stated,
)
from foveal.data.layouts.tree import Tree, folded, is_absolute, parts_of
from foveal.data.layouts.values import MAX_LABEL_CHARACTERS, as_whole
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise, printable, quoted

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
_VTAB_SPLITS = {"train800": "train", "val200": "val"}
_IF_MEASUREMENTS = (
    "\nIf it is a table of measurements, name its columns: --target zinc --coords x,y. "
    "For series give --series.id (none for a single one), for texts --text.columns, and for clouds --input.kind clouds."
)
_HEADER_CURE = "Give the list a header that names its columns: path, label and, if there is one, split."


class _Table(NamedTuple):
    file: Path
    header: Row | None
    rows: list[Row]
    path_column: int

    def error(self, row: Row, message: str) -> DatasetError:
        place = "entry" if is_json(self.file) else "line"
        return DatasetError(f"{printable(self.file)}, {place} {row.line}: {message}")


def is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def split_of(file: Path) -> str | None:
    return split_named(_VTAB_SPLITS.get(file.stem.lower(), file.stem))


def role_of(file: Path) -> str | None:
    """The split that a list with this name is, in a folder."""
    return "train" if file.stem.lower() == "labels" else split_of(file)


def refuse_spreadsheet(path: Path) -> None:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DatasetError(f"{printable(path)} is a spreadsheet. Save it as CSV.")


@naming_os_errors()
def read_list(path: Path) -> LabelledImages:
    """Read one list. With no split column, a list named for a split is that split, and any other is "train"."""
    refuse_spreadsheet(path)
    if not (table := _read_table(path)):
        lines = "Each line should hold a path and a label, as in: cats/1.jpg,cat"
        cure = f"It should read like {EXAMPLE}" if is_json(path) else lines
        raise DatasetError(f"{printable(path)} names no image files. {cure}{_IF_MEASUREMENTS}")
    if not (data := _combine(path, [table])):
        raise table.error(table.rows[0], "there is no label. Add a label to each line.")
    return data


@naming_os_errors()
def read_lists_in(folder: Path) -> LabelledImages | None:
    """Read a folder's labels.csv, or its train.csv, val.csv and test.csv. None if it has no such list of images."""
    tables: dict[str, _Table] = {}
    for path in sorted(folder / name for name in os.listdir(folder) if name.lower().endswith(LIST_SUFFIXES)):
        if not (split := role_of(path)) or not path.is_file():
            continue
        # A labels.txt often holds only the class names. It gives no table, and is a stray file like any other.
        if (table := _read_table(path)) and tables.setdefault(split, table) is not table:
            raise DatasetError(
                f"{printable(folder)} has two lists for the same images: {tables[split].file.name} and {path.name}. "
                "Give the path of the one to use, or move the other away."
            )
    return _combine(folder, list(tables.values()))


def _combine(source: Path, tables: list[_Table]) -> LabelledImages | None:
    splits: dict[str, list[Sample]] = defaultdict(list)
    notes: list[str] = []
    for table in tables:
        for split, samples in _read_samples(table, notes).items():
            splits[split] += samples
    if not any(splits.values()):
        return None
    layout = f"a list of paths and labels ({format_names(table.file.name for table in tables)})"
    return LabelledImages(source, printable(layout), in_split_order(splits), [printable(note) for note in notes])


def _read_table(file: Path) -> _Table | None:
    """Find the header and the column of paths. None if no column names images."""
    if is_json(file):
        entries = read_entries(file)
        return _Table(file, Row(0, ["path", "label"]), entries, 0) if entries else None
    rows = read_rows(file)
    first = next((index for index, row in enumerate(rows) if row.image_column is not None), None)
    column = None if first is None else rows[first].image_column
    known = (*PATH_COLUMNS, *LABEL_COLUMNS, *SPLIT_COLUMNS)
    if first is None or column is None:
        # Names without extensions count only under a header, and only if they lead to images.
        for index, row in enumerate(rows[:20]):
            if (column := row.column_named(PATH_COLUMNS)) is not None:
                finder, below = Finder(file, split_of(file) or "train"), rows[index + 1 :]
                if any(finder.find(other.cell(column)) for other in below[:20]):
                    return _Table(file, row, below, column)
        return None

    # Any rows above the header are titles. A header in another language is known by its place and width.
    above = range(first - 1, -1, -1)
    at = max(above, key=lambda index: sum(name in known for name in rows[index].names), default=None)
    if at is None or (rows[at].column_named(known) is None and len(rows[at].cells) < len(rows[first].cells)):
        return _Table(file, None, rows[first:], column)
    header = rows[at]
    named = header.column_named(PATH_COLUMNS)
    if named is not None and is_image_name(rows[first].cell(named)):
        column = named
    return _Table(file, header, [row for row in rows[at + 1 :] if row.cells != header.cells], column)


def _choose_columns(table: _Table, notes: list[str]) -> tuple[int | None, int | None]:
    """The columns of labels and of splits: by name if there are names, or else by what they hold."""
    header, rows = table.header or Row(0, []), table.rows
    label, split = header.column_named(LABEL_COLUMNS), header.column_named(SPLIT_COLUMNS)
    if split is None:
        split = header.column_named(FLAG_COLUMNS)
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    others = sorted(filled - {table.path_column, label, split})
    if split is None:
        for column in others:
            if not all(split_named(row.cell(column)) for row in rows):
                continue
            # A lone column that says "train" throughout may be the vehicle.
            if label is not None or len(others) > 1 or len({split_named(row.cell(column)) for row in rows}) > 1:
                split = column
                others.remove(column)
                break
    if label is not None:
        named = {column for column, name in enumerate(header.names) if name in LABEL_COLUMNS}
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
        raise table.error(table.header or rows[0], f"the label could be any of {choices}. {_HEADER_CURE}")
    if others and table.header:  # A guess, since the header has no familiar name for it.
        name = header.cell(others[0]) or others[0] + 1
        notes.append(f"Took line {header.line} of {table.file.name} as the header, and labels from column {name}.")
    return (others[0] if others else None), split


def _counts_rows(rows: list[Row], column: int) -> bool:
    return all(row.cell(column).isdecimal() for row in rows) and len({row.cell(column) for row in rows}) == len(rows)


def _read_samples(table: _Table, notes: list[str]) -> dict[str, list[Sample]]:
    label_column, split_column = _choose_columns(table, notes)
    list_name = table.file.name
    rows = defaultdict(list)
    with_suffixes = any(is_image_name(row.cell(table.path_column)) for row in table.rows)
    flagged = table.header is not None and split_column == table.header.column_named(FLAG_COLUMNS)
    own = split_of(table.file) or "train"
    for row in table.rows:
        name = row.cell(table.path_column)
        if not name or (with_suffixes and not is_image_name(name) and not os.path.isfile(table.file.parent / name)):
            found = format_names(cell[:60] for cell in row.cells if cell)
            raise table.error(row, f'"{found}" has no path of an image. Correct the line, or remove it.')
        if table.header and len(row.cells) > len(table.header.cells) and len(table.header.cells) - 1 == label_column:
            raise table.error(row, "there are more cells than in the header. Quote any cell that holds the separator.")
        if label_column is not None and len(row.cell(label_column)) > MAX_LABEL_CHARACTERS:
            raise table.error(row, f"the label is over the limit of {MAX_LABEL_CHARACTERS:,} characters. Shorten it.")
        if not (split := own if split_column is None else split_stated(row.cell(split_column), flagged=flagged)):
            stated = quoted(row.cell(split_column or 0))
            raise table.error(row, f"{stated} is not a split. Use one of {', '.join(SPLITS)}.")
        rows[split].append(row)

    splits = {}
    for split, members in rows.items():
        names = [row.cell(table.path_column).replace("\\", "/") for row in members]
        if label_column is not None:
            labels = _tidy([row.cell(label_column) for row in members])
        elif len(set(labels := [PurePosixPath(name).parent.name for name in names])) > 1:
            notes.append(f"{list_name} has no labels, so each {split} image takes the name of its folder.")
        else:
            labels = [""] * len(names)
        if split == "test" and not any(labels):
            notes.append(f"Left out {counted(len(names), 'test image')} in {list_name} with no labels.")
            continue
        finder = Finder(table.file, split)
        for row, name, label in zip(members, names, labels, strict=True):
            if not label:
                raise table.error(row, f"{name[:200]} has no label. Add one, or remove the line.")
        paths = [finder.find(name) for name in names]
        # Missing files stay, so that they are all named with the other unreadable ones.
        splits[split] = [
            Sample(path or finder.usual / name, normalise(label))
            for name, label, path in zip(names, labels, paths, strict=True)
        ]
    return splits


def _tidy(labels: list[str]) -> list[str]:
    """Undo what would make two classes of one: odd spaces, and whole numbers that pandas wrote as 3.0."""
    tidied = {label: as_whole(label) for label in set(labels)}
    if not all(re.fullmatch(r"-?\d+", label) for label in tidied.values()):
        tidied = {label: " ".join(label.split()) for label in tidied}
    return [tidied[label] for label in labels]


class Finder:
    """Looks for a split's files beside the list, then in images/, then in the split's own folder, then in `also`."""

    def __init__(self, file: Path, split: str, also: Iterable[Path] = ()) -> None:
        self.usual = file.parent  # Where the last file was found.
        beside = subfolders(file.parent)
        self.folders = [
            file.parent,
            *(path for path in beside if path.name.lower() == "images"),
            *(path for path in beside if split_named(path.name.lower().removesuffix("_images")) == split),
            *also,
        ]
        self._tree = Tree()

    def find(self, name: str) -> Path | None:
        """As it is written, or else in any case of letters. An absolute path may be that of another machine."""
        for folder in self.folders:
            if os.path.isfile(path := folder / name):
                self.usual = folder
                return path
        tree, folders = self._tree, self.folders
        found = tree.find_images(folders, name) if is_absolute(name) else tree.images_at(folders, parts_of(name))
        if is_image_name(name):
            return next((path for path in found if folded(path.name) == folded(parts_of(name)[-1])), None)
        if len(found := found or self._numbered.get(as_whole(name), [])) > 1:
            raise DatasetError(
                f"{printable(name)} could be any of {format_names(found)}. Write the whole name in the list."
            )
        return found[0] if found else None

    @cached_property
    def _numbered(self) -> dict[str, list[Path]]:
        """A spreadsheet turns the name 0042 into 42, and pandas into 42.0."""
        numbered: dict[str, list[Path]] = {}
        for folder in reversed(self.folders):
            own: dict[str, list[Path]] = defaultdict(list)
            for stem, names in self._tree[folder].images.items():
                if stem.isdecimal():
                    own[stem.lstrip("0") or "0"] += [folder / name for name in names]
            numbered |= own
        return numbered
