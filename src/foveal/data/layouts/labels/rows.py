"""Cut a list of images into rows and cells, whatever separates them."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_image_name
from foveal.data.io.syntax.rows import DELIMITERS, cut, first_rows, stated_delimiter
from foveal.data.io.text import read_text
from foveal.data.labelled import split_named
from foveal.data.layouts.tree import is_absolute
from foveal.data.layouts.values import as_whole
from foveal.errors import DatasetError
from foveal.text import printable

# Column names, without case or punctuation, the most telling first.
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imagefile"),
    *("fname", "photo", "paths", "filepaths", "filenames", "files", "images", "imageid", "imgid", "id", "name"),
)
LABEL_COLUMNS = (
    *("label", "labels", "labelname", "classname", "class", "classes", "category", "target"),
    *("classid", "labelid", "categoryid"),
)
SPLIT_COLUMNS = ("split", "subset", "set", "partition")
FLAG_COLUMNS = ("isvalid",)  # fastai's way to give the split.

MAX_ROWS = 5_000_000

_FLAGS = {**dict.fromkeys(("true", "yes", "1"), "val"), **dict.fromkeys(("false", "no", "0"), "train")}
_PROBE_ROWS = 200


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def names(self) -> list[str]:
        """The cells as column names: "File Name" and "file_name" are both "filename"."""
        return [re.sub(r"[\W_]", "", cell.lower()) for cell in self.cells]

    @property
    def image_column(self) -> int | None:
        return next((column for column, cell in enumerate(self.cells) if is_image_name(cell)), None)

    def column_named(self, names: Iterable[str]) -> int | None:
        own = self.names
        return next((own.index(name) for name in names if name in own), None)


def split_stated(cell: str, *, flagged: bool) -> str | None:
    """The split that a cell names. `flagged` is for one of `FLAG_COLUMNS`."""
    return split_named(cell) or (_FLAGS.get(as_whole(cell).lower()) if flagged else None)


def check_rows(path: Path, text: str) -> None:
    if text.count("\n") > MAX_ROWS:
        raise DatasetError(
            f"{printable(path)} is over the limit of {MAX_ROWS:,} lines. Give a part of it, or WebDataset shards."
        )


def read_rows(path: Path) -> list[Row]:
    """The rows that hold anything, with their line numbers. Titles and the header are among them.

    There are none if the first rows have neither an image nor a header, so that a large table is not read in vain.
    """
    text, delimiter = stated_delimiter(read_text(path))
    delimiter = delimiter or max(DELIMITERS, key=lambda delimiter: _fit(text, delimiter))
    first = _kept(first_rows(text, delimiter, _PROBE_ROWS), delimiter)
    if not any(row.image_column is not None or row.column_named(PATH_COLUMNS) is not None for row in first):
        return []
    check_rows(path, text)
    rows = list(_kept(cut(printable(path), text, delimiter), delimiter))
    if delimiter == " ":
        return _join_words(path, rows)
    for row in rows:
        if any("\n" in cell and any(map(is_image_name, re.split(r"[\n\t;,|]", cell))) for cell in row.cells):
            raise DatasetError(f"{printable(path)}, line {row.line}: a quote is left open. Close it, or remove it.")
    return rows


def _kept(rows: Iterable[tuple[int, list[str]]], delimiter: str) -> Iterator[Row]:
    for line, cells in rows:
        while not cells[-1]:
            cells.pop()
        if not (_is_comment(row := Row(line, cells), delimiter)):
            yield row


def _is_comment(row: Row, delimiter: str) -> bool:
    """Whether "#" starts a comment. It can also start a file name, or head a column of row numbers."""
    if not (first := row.cells[0]).startswith("#"):
        return False
    if row.image_column is not None:
        return first == "#" or first.startswith("# ")
    return delimiter == " " or row.column_named(PATH_COLUMNS) is None


def _fit(text: str, delimiter: str) -> tuple[bool, int]:
    """How well a delimiter sets file names apart. Spaces also occur inside cells, so they are the last resort."""
    rows = list(_kept(first_rows(text[: 2**16], delimiter, _PROBE_ROWS), delimiter))
    divided = [row for row in rows if len(row.cells) > 1]
    with_images = sum(row.image_column is not None for row in divided)
    headed = any(row.column_named(PATH_COLUMNS) is not None for row in divided)
    return delimiter != " " and (2 * with_images > len(rows) or headed), with_images


def _join_words(path: Path, rows: list[Row]) -> list[Row]:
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
        whole = any(end == 0 or _is_path(path.parent, " ".join(row.cells)) for row, end in data[:_PROBE_ROWS])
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
