"""What lists of images have in common, whether they give labels or captions: rows, paths and splits."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from foveal.data.dataset import SPLITS
from foveal.data.io.delimited import DELIMITERS, alphanumeric, find_column, first_rows, parse_rows, strip_sep_line
from foveal.data.io.files import is_image_name, subfolders
from foveal.data.io.text import Place, read_text
from foveal.data.layouts.common import as_whole
from foveal.data.layouts.splits import SPLIT_COLUMNS
from foveal.data.layouts.tree import Tree, folded, is_absolute, parts_of
from foveal.data.split_names import split_named
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted

# Column names, without case or punctuation, the most specific first.
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imagefile"),
    *("fname", "photo", "paths", "filepaths", "filenames", "files", "images", "imageid", "imgid", "id", "name"),
)
LABEL_COLUMNS = (
    *("label", "labels", "labelname", "classname", "class", "classes", "category", "target"),
    *("classid", "labelid", "categoryid"),
)
FLAG_COLUMNS = ("isvalid",)  # fastai's way to give the split.

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
ROBOFLOW_LIST = "_classes.csv"  # In the folder of each split.
_VTAB_SPLITS = {"train800": "train", "val200": "val"}
MAX_LIST_ROWS = 5_000_000

_FLAGS = {**dict.fromkeys(("true", "yes", "1"), "val"), **dict.fromkeys(("false", "no", "0"), "train")}
_PREVIEW_ROWS = 200


class ListRow(NamedTuple):
    line: int
    cells: list[str]  # Unquoted and trimmed, with no empty ones at the end.
    written: Sequence[str] = ()  # As they stand in the file. Kept for captions, where people type quotes and commas.

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def keys(self) -> list[str]:
        return list(map(alphanumeric, self.cells))

    @property
    def image_column(self) -> int | None:
        return next((column for column, cell in enumerate(self.cells) if is_image_name(cell)), None)

    def column_named(self, names: Iterable[str]) -> int | None:
        return find_column(self.cells, names)


class ImageList(NamedTuple):
    file: Path
    header: ListRow | None
    rows: list[ListRow]
    image: int  # The column of paths.

    def place(self, row: ListRow) -> Place:
        return Place(self.file, row.line, "entry" if is_json(self.file) else "line")

    def split_column(self, others: Iterable[int]) -> int | None:
        """By its name, or else the first of `others` that holds only the names of splits."""
        if self.header and (named := self.header.column_named((*SPLIT_COLUMNS, *FLAG_COLUMNS))) is not None:
            return named
        return next((column for column in others if all(split_named(row.cell(column)) for row in self.rows)), None)

    def entries(self, split_column: int | None, cure: str = "") -> Iterator[tuple[ListRow, str, str | None]]:
        """Each row with the path of its image, and its split if a column gives it."""
        with_suffixes = any(is_image_name(row.cell(self.image)) for row in self.rows)
        flags = _FLAGS if self.header and split_column == self.header.column_named(FLAG_COLUMNS) else {}
        for row in self.rows:
            name, split = row.cell(self.image), None
            if not name or (with_suffixes and not is_image_name(name) and not os.path.isfile(self.file.parent / name)):
                found = format_names(cell[:60] for cell in row.cells if cell)
                raise self.place(row).error(f'"{found}" has no path of an image. Correct the line, or remove it.{cure}')
            if split_column is not None:
                cell = row.cell(split_column)
                if not (split := split_named(cell) or flags.get(as_whole(cell).lower())):
                    raise self.place(row).error(f"{quoted(cell)} is not a split. Use one of {', '.join(SPLITS)}.")
            yield row, name, split


def is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def list_split(file: Path) -> str | None:
    if file.name.lower() == ROBOFLOW_LIST:
        return split_named(file.parent.name)
    return split_named(_VTAB_SPLITS.get(file.stem.lower(), file.stem))


def list_role(file: Path) -> str | None:
    """The split that a list with this name is, in a folder."""
    return list_split(file) or ("train" if file.stem.lower() in ("labels", "_classes") else None)


def refuse_spreadsheet(path: Path) -> None:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DatasetError(f"{path} is a spreadsheet. Save it as CSV.")


def check_rows(path: Path, text: str) -> None:
    if text.count("\n") > MAX_LIST_ROWS:
        raise DatasetError(
            f"{path} is over the limit of {MAX_LIST_ROWS:,} lines. Give a part of it, or WebDataset shards."
        )


def read_image_list(file: Path) -> ImageList | None:
    """Find the header and the column of paths. None if no column names images."""
    rows = read_list_rows(file)
    first = next((index for index, row in enumerate(rows) if row.image_column is not None), None)
    column = None if first is None else rows[first].image_column
    known = (*PATH_COLUMNS, *LABEL_COLUMNS, *SPLIT_COLUMNS)
    if first is None or column is None:
        # Names without extensions count only under a header, and only if they lead to images.
        for index, row in enumerate(rows[:20]):
            if (column := row.column_named(PATH_COLUMNS)) is not None:
                finder, below = Finder(file, list_split(file) or "train"), rows[index + 1 :]
                if any(finder.find(other.cell(column)) for other in below[:20]):
                    return ImageList(file, row, below, column)
        return None

    # Any rows above the header are titles. A header in another language is known by its place and width.
    above = range(first - 1, -1, -1)
    at = max(above, key=lambda index: sum(name in known for name in rows[index].keys), default=None)
    if at is None or (rows[at].column_named(known) is None and len(rows[at].cells) < len(rows[first].cells)):
        return ImageList(file, None, rows[first:], column)
    header = rows[at]
    named = header.column_named(PATH_COLUMNS)
    if named is not None and is_image_name(rows[first].cell(named)):
        column = named
    return ImageList(file, header, [row for row in rows[at + 1 :] if row.cells != header.cells], column)


def read_list_rows(path: Path) -> list[ListRow]:
    """The rows that hold anything, with their line numbers. Titles and the header are among them.

    There are none if the first rows have neither an image nor a header, so that a large table is not read in vain.
    """
    text, delimiter = strip_sep_line(read_text(path))
    delimiter = delimiter or max(DELIMITERS, key=lambda delimiter: _fit(text, delimiter))
    first = _kept(first_rows(text, delimiter, _PREVIEW_ROWS), delimiter)
    if not any(row.image_column is not None or row.column_named(PATH_COLUMNS) is not None for row in first):
        return []
    check_rows(path, text)
    rows = list(_kept(parse_rows(printable(path), text, delimiter), delimiter))
    if delimiter == " ":
        return _join_words(path, rows)
    for row in rows:
        if any("\n" in cell and any(map(is_image_name, re.split(r"[\n\t;,|]", cell))) for cell in row.cells):
            raise DatasetError(f"{path}, line {row.line}: a quote is left open. Close it, or remove it.")
    return rows


def _kept(rows: Iterable[tuple[int, list[str]]], delimiter: str) -> Iterator[ListRow]:
    for line, cells in rows:
        while not cells[-1]:
            cells.pop()
        if not (_is_comment(row := ListRow(line, cells), delimiter)):
            yield row


def _is_comment(row: ListRow, delimiter: str) -> bool:
    """Whether "#" starts a comment. It can also start a file name, or head a column of row numbers."""
    if not (first := row.cells[0]).startswith("#"):
        return False
    if row.image_column is not None:
        return first == "#" or first.startswith("# ")
    return delimiter == " " or row.column_named(PATH_COLUMNS) is None


def _fit(text: str, delimiter: str) -> tuple[bool, int]:
    """How well a delimiter sets file names apart. Spaces also occur inside cells, so they are the last resort."""
    rows = list(_kept(first_rows(text[: 2**16], delimiter, _PREVIEW_ROWS), delimiter))
    divided = [row for row in rows if len(row.cells) > 1]
    with_images = sum(row.image_column is not None for row in divided)
    headed = any(row.column_named(PATH_COLUMNS) is not None for row in divided)
    return delimiter != " " and (2 * with_images > len(rows) or headed), with_images


def _join_words(path: Path, rows: list[ListRow]) -> list[ListRow]:
    """Put back together the paths and labels that hold spaces, in a list separated by spaces."""
    data = [(row, end) for row in rows if (end := row.image_column) is not None]
    if not data:
        return rows
    above = [row for row in rows if row.line < data[0][0].line]
    header = next((row for row in reversed(above) if row.column_named(LABEL_COLUMNS) is not None), None)
    named = header.column_named(PATH_COLUMNS) if header else None
    label = (header.column_named(LABEL_COLUMNS) or 0) if header else 0
    if named is not None:
        start = named
    elif all(end == len(row.cells) - 1 for row, end in data):
        # Either the label comes first, or there is none and the path holds spaces.
        whole = any(end == 0 or _is_path(path.parent, " ".join(row.cells)) for row, end in data[:_PREVIEW_ROWS])
        start = 0 if whole else 1
    else:
        start = int(all(end > 0 and split_named(row.cells[0]) for row, end in data))
    ends_in_split = all(len(row.cells) > end + 2 and split_named(row.cells[-1]) for row, end in data)
    for row, end in data:
        before, name, after = row.cells[:start], row.cells[start : end + 1], row.cells[end + 1 :]
        if header and named is not None:
            words = len(after) - (len(header.cells) - start - 1) + 1
            at = label - start - 1
        else:
            words, at = len(after) - ends_in_split, 0
        if words > 1 and at >= 0:
            after[at : at + words] = [" ".join(after[at : at + words])]
        row.cells[:] = [*before, " ".join(name), *after]
    return rows


def _is_path(folder: Path, name: str) -> bool:
    here = (base / name.replace("\\", "/") for base in (folder, folder / "images"))
    return is_absolute(name) or any(map(os.path.isfile, here))


class Finder:
    """Looks for a split's files beside the list, then in images/, then in the split's own folder, then in `also`."""

    def __init__(self, file: Path, split: str, also: Iterable[Path] = ()) -> None:
        self._last = file.parent  # Where the last file was found.
        beside = subfolders(file.parent)
        self.folders = [
            file.parent,
            *(path for path in beside if path.name.lower() == "images"),
            *(path for path in beside if split_named(path.name.lower().removesuffix("_images")) == split),
            *also,
        ]
        self._tree = Tree()

    def resolve(self, names: Iterable[str]) -> dict[str, Path]:
        """A missing file gets a path too, so that it is reported with the other unreadable ones."""
        found = {name: self.find(name.replace("\\", "/")) for name in dict.fromkeys(names)}
        return {name: path or self._last / name.replace("\\", "/") for name, path in found.items()}

    def find(self, name: str) -> Path | None:
        """As it is written, or else in any case of letters. An absolute path may be that of another machine."""
        for folder in self.folders:
            if os.path.isfile(path := folder / name):
                self._last = folder
                return path
        tree, folders = self._tree, self.folders
        found = tree.find_images(folders, name) if is_absolute(name) else tree.images_at(folders, parts_of(name))
        if is_image_name(name):
            return next((path for path in found if folded(path.name) == folded(parts_of(name)[-1])), None)
        if len(found := found or self._numbered.get(as_whole(name), [])) > 1:
            raise DatasetError(f"{name} could be any of {format_names(found)}. Write the whole name in the list.")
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
