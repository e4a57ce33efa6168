"""What lists of images have in common, whether they give labels, captions or boxes: rows, paths and splits."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from foveal.data.io.bulk import without_collection
from foveal.data.io.delimited import ONE_COLUMN, alphanumeric, find_column
from foveal.data.io.files import is_image_name
from foveal.data.io.tables.grid import Grid
from foveal.data.io.tables.read import open_table
from foveal.data.io.text import MAX_TEXT_BYTES, read_head
from foveal.data.layouts.common import as_whole
from foveal.data.layouts.search import Finder
from foveal.data.layouts.splits import SPLIT_COLUMNS
from foveal.data.layouts.tree import is_absolute
from foveal.data.split_names import not_a_split, split_in, split_named
from foveal.errors import DatasetError
from foveal.text import quoted

# Column names, without case or punctuation, the most specific first.
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imagefile"),
    *("fname", "photo", "paths", "filepaths", "filenames", "files", "images", "imageid", "imgid", "id", "name"),
)
ID_COLUMNS = ("categoryid", "classid", "labelid")
LABEL_COLUMNS = (
    *("label", "labels", "labelname", "classname", "class", "classes", "category", "target"),
    *("classid", "labelid", "categoryid"),
)
# All but the first two may as well head a column of classes or remarks.
CAPTION_WORDS = ("caption", "sentence", "text", "description", "comment", "alt", "prompt", "title")
CAPTION_COLUMN = re.compile(rf"(?:image|img)?({'|'.join(CAPTION_WORDS)})s?(?:text)?\d*")

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
ROBOFLOW_LIST = "_classes.csv"  # In the folder of each split.
MAX_LIST_ROWS = 5_000_000

_KNOWN_COLUMNS = (*PATH_COLUMNS, *LABEL_COLUMNS, *SPLIT_COLUMNS, *CAPTION_WORDS[:-1])
_VTAB_SPLITS = {"train800": "train", "val200": "val"}
_IS_VALID = {**dict.fromkeys(("true", "yes", "1"), "val"), **dict.fromkeys(("false", "no", "0"), "train")}  # fastai's.
_PREVIEW_ROWS = 200


@dataclass
class ImageList:
    file: Path
    header: list[str]  # Empty if there is none.
    rows: list[list[str]]  # Each as long as it was written.
    image: int  # The column of paths.
    delimiter: str | None = None
    lines: list[int] = field(default_factory=list)

    @cached_property
    def keys(self) -> list[str]:
        return list(map(alphanumeric, self.header))

    def column(self, *names: str) -> int | None:
        return find_column(self.header, names)

    def title(self, column: int) -> str:
        return _cell(self.header, column)

    def cells(self, column: int) -> list[str]:
        return [row[column] if column < len(row) else "" for row in self.rows]

    def names(self) -> list[str]:
        """The path of each row's image."""
        names = self.cells(self.image)
        with_suffixes = any(map(is_image_name, names))
        for name, row in zip(names, self.rows, strict=True):
            if not name or (with_suffixes and not is_image_name(name) and not os.path.isfile(self.file.parent / name)):
                raise self.error(
                    row, "has no path of an image. Correct it, or put quotes around a cell with line breaks."
                )
        return names

    def split_column(self, others: Iterable[int]) -> int | None:
        """By its name, or else the first of `others` that holds only the names of splits."""
        if (named := self.column(*SPLIT_COLUMNS, "isvalid")) is not None:
            return named
        return next((column for column in others if all(map(split_named, self.cells(column)))), None)

    def splits(self, column: int | None) -> list[str | None]:
        if column is None:
            return [None] * len(self.rows)
        cells, flags = self.cells(column), _IS_VALID if column == self.column("isvalid") else {}
        splits = {cell: split_named(cell) or flags.get(as_whole(cell).lower()) for cell in dict.fromkeys(cells)}
        if unknown := [cell for cell, split in splits.items() if not split]:
            raise not_a_split(str(self.file), unknown[0])
        return [splits[cell] for cell in cells]

    def error(self, row: list[str], problem: str) -> DatasetError:
        return DatasetError(f"{self.file}: the row {quoted(', '.join(filter(None, row)))} {problem}")

    def too_long(self, row: list[str]) -> DatasetError:
        return self.error(row, "has more cells than the header. Quote any that holds the separator.")


def is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def list_split(file: Path) -> str | None:
    if file.name.lower() == ROBOFLOW_LIST:
        return split_named(file.parent.name)
    return split_named(_VTAB_SPLITS.get(file.stem.lower(), file.stem))


def list_role(file: Path) -> str | None:
    """The split that a list with this name is, in a folder."""
    return list_split(file) or ("train" if file.stem.lower() in ("labels", "_classes") else None)


@without_collection()
def read_image_list(file: Path, *, top: bool = False) -> ImageList | None:
    """None if no column names images, and then the rest of the file is not parsed. `top` reads only the first rows."""
    if not (head := read_head(file, 4096)).strip() and file.is_file():
        return None
    # With no header, the delimiter is the one that sets a file's name apart.
    lines = (re.split(r"[\t;,|]", line) for line in head.replace('"', "").split("\n"))
    cells = [*(cell.strip() for line in lines if len(line) > 1 for cell in line), *head.split()]
    grid = open_table(file, wanted := (*_KNOWN_COLUMNS, *islice(filter(is_image_name, cells), 1)), top=top)
    if grid.delimiter != " ":
        return _to_list(file, grid)
    # The words of a header such as "File Name" speak for spaces, which are the last resort.
    other = open_table(file, wanted, top=top, literal=True)
    return (other.delimiter != ONE_COLUMN and _to_list(file, other)) or _to_list(file, grid)


def _to_list(file: Path, grid: Grid) -> ImageList | None:
    # A list needs no header, so the row that was taken for one may be data.
    rows = chain(((0, cells) for cells in (*grid.titles, grid.header)), grid.rows)
    first = list(islice(rows, _PREVIEW_ROWS))
    if not (found := _header_and_column(file, [cells for _, cells in first], grid.delimiter)):
        return None
    (start, header, image), spaced = found, grid.delimiter == " "
    # A caption may start with "#" as well.
    is_prose = bool(header and CAPTION_COLUMN.fullmatch(alphanumeric(header[0])))
    table = ImageList(file, list(header), [], image, grid.delimiter)
    for line, cells in islice(chain(first[start:], rows), MAX_LIST_ROWS + 1):
        if cells != header and not (cells[0].startswith("#") and _is_comment(cells, is_prose)):
            table.rows.append(cells)
            table.lines.append(line)
    if len(table.rows) > MAX_LIST_ROWS:
        raise DatasetError(f"{file} is over the limit of {MAX_LIST_ROWS:,} rows. Give a part of it, or shards.")
    # Columns are read whole, and no file with even rows could have so many cells.
    if len(table.rows) * len(widest := max([header, *table.rows], key=len)) > MAX_TEXT_BYTES:
        raise table.error(widest, f"has {len(widest):,} cells, far over the others. Remove it.")
    for row in table.rows:
        if "\n" in "".join(row) and any(map(_has_swallowed, row)):
            raise table.error(row, "has a quote that is left open. Close it, or remove it.")
    while table.header and not table.header[-1]:
        table.header.pop()
    return _join_words(table) if spaced else table


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _image_column(row: list[str]) -> int | None:
    return next((column for column, cell in enumerate(row) if is_image_name(cell)), None)


def _has_swallowed(cell: str) -> bool:
    """Whether a quoted cell holds the row of another image."""
    return "\n" in cell and any(map(is_image_name, re.split(r"[\n\t;,|]", cell)))


def _is_comment(row: list[str], is_prose: bool = False) -> bool:
    """A "#" can also start a file name."""
    is_apart = row[0] == "#" or row[0].startswith("# ")
    return row[0].startswith("#") and (_image_column(row) is None or (is_apart and not is_prose))


def _header_and_column(file: Path, rows: list[list[str]], delimiter: str | None) -> tuple[int, list[str], int] | None:
    """The index of the first row of data, the header if there is one, and the column of paths."""

    def known(row: list[str]) -> int:
        return sum(key in _KNOWN_COLUMNS for key in map(alphanumeric, row))

    def is_header(row: list[str]) -> bool:
        return _image_column(row) is None and find_column(row, PATH_COLUMNS) is not None

    # A "#" may head a column of row numbers.
    kept = [at for at, row in enumerate(rows) if not _is_comment(row) or (delimiter != " " and is_header(row))]
    for first in kept:
        if (column := _image_column(rows[first])) is not None:
            # Any rows above the header are titles. A header in another language is known by its place and width.
            at = max((at for at in reversed(kept) if at < first), key=lambda at: known(rows[at]), default=None)
            if at is None or not (known(rows[at]) or sum(map(bool, rows[at])) >= sum(map(bool, rows[first]))):
                return first, [], column
            named = find_column(rows[at], PATH_COLUMNS)
            return at + 1, rows[at], named if named is not None and is_image_name(_cell(rows[first], named)) else column
    # Names without extensions count only under a header, and only if they lead to images.
    for at in kept[:20]:
        for column in [column for name in PATH_COLUMNS if (column := find_column(rows[at], [name])) is not None]:
            finder = Finder(file, list_split(file) or split_in(file.stem, loosely=True) or "train")
            if any(finder.find(_cell(row, column)) for row in rows[at + 1 : at + 21]):
                return at + 1, rows[at], column
    return None


def _join_words(table: ImageList) -> ImageList:
    """Put back together the paths and labels that hold spaces, in a list separated by spaces."""

    def is_path(name: str) -> bool:
        places = (table.file.parent / folder / name.replace("\\", "/") for folder in ("", "images"))
        return is_absolute(name) or any(map(os.path.isfile, places))

    if not (data := [(row, end) for row in table.rows if (end := _image_column(row)) is not None]):
        return table
    if (named := table.column(*PATH_COLUMNS)) is not None:
        start = named
    elif all(end == len(row) - 1 for row, end in data):
        # Either the label comes first, or there is none and the path holds spaces.
        start = int(not any(end == 0 or is_path(" ".join(row)) for row, end in data[:_PREVIEW_ROWS]))
    else:
        start = int(all(end > 0 and split_named(row[0]) for row, end in data))
    label = table.column(*LABEL_COLUMNS) if named is not None else None
    ends_in_split = all(len(row) > end + 2 and split_named(row[-1]) for row, end in data)
    for row, end in data:
        row[start : end + 1] = [" ".join(row[start : end + 1])]
        at = start + 1 if label is None else label
        words = len(row) - at - ends_in_split if label is None else len(row) - len(table.header) + 1
        if words > 1 and at > start:
            row[at : at + words] = [" ".join(row[at : at + words])]
    table.image = start
    return table
