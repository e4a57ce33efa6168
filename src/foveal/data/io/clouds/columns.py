"""A point to a row: NumPy arrays, and XYZ, PTS, TXT and CSV files."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from foveal.data.io.clouds.shape import (
    MAX_CLOUD_BYTES,
    MAX_POINTS,
    Shape,
    field_roles,
    from_fields,
    is_whole,
    wrong_length,
)
from foveal.data.io.delimited import Row, first_rows, parse_rows, strip_sep_line, unquoted
from foveal.data.io.tables.body import SUMMARY, data_rows
from foveal.data.io.tables.grid import Grid, filled, naming
from foveal.data.io.tables.numbers import ambiguity, as_label, decimal_mark, is_fraction, looks_numeric, parse_numbers
from foveal.data.io.tables.read import numeric_delimiter
from foveal.data.io.text import check_line_length, check_lines, read_text
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted

MAX_UNNAMED_COLUMNS = 32
_MAX_PREAMBLE, _MAX_LINE, _BATCH_ROWS = 50, 4 * 2**20, 2**14
_COMMENTS = ("#", "//", "%")
_COMMENTED = re.compile(r"^(# |//|%)", re.MULTILINE)
_GAP = re.compile(r"#(N/A|NAME\?|[A-Z/0]{3,6}!)|-?\b([iI]nf|NA)\b")  # A point with such a coordinate is left out.


def npy_header(path: Path) -> tuple[tuple[int, ...], np.dtype, int]:
    """The shape, the type, and how many bytes follow."""
    try:
        with open(path, "rb") as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
            return shape, dtype, path.stat().st_size - file.tell()
    except OSError as error:
        raise DatasetError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # NumPy lets through whatever Python's parser raises on a damaged header.
        raise DatasetError(f"{path} is not a NumPy array. Write it with numpy.save.") from error


def read_array(path: Path) -> np.ndarray:
    name = printable(path)
    shape, dtype, found = npy_header(path)
    if dtype.hasobject:
        raise DatasetError(f"{name} holds pickled objects, which are never loaded. Save a plain array of numbers.")
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_CLOUD_BYTES or max(map(abs, shape), default=0) > MAX_POINTS:
        raise DatasetError(
            f"{name} declares the shape {shape!s:.60}, over the limit of 1 GiB or {MAX_POINTS:,} points. "
            "Thin it out, or save it again."
        )
    if size > found or min(shape, default=0) < 0:
        raise wrong_length(size, found, "bytes")
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, OverflowError) as error:
        raise DatasetError(f"{name} is a damaged array. Write it again with numpy.save.") from error


def read_npy(path: Path) -> Shape:
    return from_array(read_array(path), printable(path))


def from_array(array: np.ndarray, name: str) -> Shape:
    """Columns with no names: x y z first, normals where three are of unit length, and perhaps labels last."""
    if array.dtype.names and array.ndim == 1:
        plain = [f for f in array.dtype.names if array[f].dtype.kind in "fiu" and array[f].ndim == 1]
        return from_fields({field: array[field] for field in plain}, name)
    if array.dtype.kind not in "fiu":
        raise DatasetError(f"{name} holds {array.dtype} values. Give real numbers, of shape (points, 3).")
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 3:
        raise DatasetError(
            f"{name} has the shape {array.shape}, like a stack of clouds. Give each by itself, of shape (points, 3)."
        )
    if array.ndim == 2 and _is_transposed(*array.shape):
        raise DatasetError(
            f"{name} has the shape {array.shape}, like a cloud with a point in each column. Transpose it."
        )
    if array.ndim != 2 or not 3 <= array.shape[1] <= MAX_UNNAMED_COLUMNS:
        raise DatasetError(
            f"{name} has the shape {array.shape}. Give each point a row of 3 to {MAX_UNNAMED_COLUMNS} "
            "columns, x y z first."
        )
    width = array.shape[1]
    at = next((at for at in (3, 6, width - 3) if 3 <= at <= width - 3 and are_normals(array[:, at : at + 3])), None)
    normals = None if at is None else array[:, at : at + 3]
    # Columns that come in threes are colours or normals.
    if width % 3 and at != width - 3 and is_whole(array[:, -1]):
        return Shape(array[:, :3], normals, array[:, -1], guessed=True)
    return Shape(array[:, :3], normals)


def _is_transposed(height: int, width: int) -> bool:
    return 3 <= height <= 10 and (width > MAX_UNNAMED_COLUMNS or (height == 3 and width > 7))


def are_normals(columns: np.ndarray) -> bool:
    """Some may be zero or missing, where a program could not estimate them."""
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(columns.astype(np.float64), axis=1)
    lengths = lengths[lengths > 0]
    return len(lengths) > 0 and bool(np.mean(np.abs(lengths - 1) < 0.02) >= 0.95)


class Rows(NamedTuple):
    """A text, and how its points are laid out."""

    name: str
    text: str
    start: int  # The line on which they begin, from 1.
    delimiter: str
    header: list[str] | None
    columns: list[int]  # Those to read.
    stated: list[int]  # The count above the rows, as in PTS.


def read_columns(path: Path) -> Shape:
    name, text = printable(path), read_text(path)
    check_lines(name, text)
    check_line_length(name, text, _MAX_LINE)
    values = row_values(rows := find_rows(text, name))
    if rows.header:
        return from_fields({rows.header[column]: own for column, own in zip(rows.columns, values.T, strict=True)}, name)
    if len(values) >= 16 and values.shape[1] > 3 and values[0, 0] in (0, 1) and (np.diff(values[:, 0]) == 1).all():
        raise DatasetError(
            f"The first column of {name} counts the rows, but with no header it would be x. Remove it, or add a first "
            "line that names the columns, such as: id x y z"
        )
    shape = from_array(values, name)
    # What follows x y z in a scanner's PTS file is an intensity and a colour.
    scanned = rows.stated and path.suffix.lower() == ".pts" and shape.normals is None
    return shape._replace(labels=None, guessed=False) if scanned else shape


def find_rows(text: str, name: str) -> Rows:
    """Tell the rows of points from the titles, header and count above them."""
    text, delimiter = strip_sep_line(text.replace("\xa0", " "))
    if any(mark in text for mark in ("#", "nf", "NA")):
        text = _GAP.sub("nan", text)  # Or a row that starts with #N/A would pass for a comment.
    delimiter = delimiter or numeric_delimiter(text)
    top = first_rows(text[: 2**16], delimiter, _MAX_PREAMBLE + 2)
    start = next((at for at, (_, cells) in enumerate(top) if _is_row(cells)), len(top))
    above, body = top[:start], [cells for _, cells in top[start:] if _is_row(cells)]
    if delimiter == "\t" and body and all("" in cells[: len(filled(cells))] for cells in body):
        delimiter, body = " ", list(map(filled, body))  # Tabs that align the columns.
    width = max((column + 1 for cells in body for column, cell in enumerate(cells) if cell), default=0)
    for line, cells in reversed(above):
        written = delimiter.join(cells)
        is_comment, bare = written.startswith(_COMMENTS), written.lstrip("#/% ")
        for header in (bare.split(delimiter), re.split(r"[,;|\s]+", bare)):
            if (roles := field_roles(header)).keys() >= {"x", "y", "z"} and (len(header) == width or not is_comment):
                return Rows(name, text, line + 1, delimiter, header, list(map(header.index, roles.values())), [])
    if not body:
        raise DatasetError(f"{name} has no rows of three or more numbers. Write a point on each line, as x y z.")
    stated = []
    for line, cells in (row for row in above if not row[1][0].startswith(_COMMENTS)):
        if len(words := filled(cells)) == 1 and words[0].isdecimal():
            stated.append(int(words[0]))
        elif 2 * sum(map(looks_numeric, words)) > len(words):
            raise ValueError(f"{quoted(' '.join(words))} is not a row of three or more numbers")
        elif line == above[-1][0] and len(words) == width and delimiter != " ":
            raise DatasetError(f"{name} has the columns {format_names(cells, 8)}. Name the coordinates x, y and z.")
    if width > MAX_UNNAMED_COLUMNS and text.count("\n") > 12:  # With fewer, `from_array` says to transpose it.
        raise DatasetError(f"{name} is over the limit of {MAX_UNNAMED_COLUMNS} columns with no header. Add one.")
    # pandas numbers the columns that have no names, and leaves a gap above its index.
    index = int(not body[0][0])
    has_fractions = any(map(is_fraction, body[1] if body[1:] else []))
    numbers = [as_label(normalize("NFKC", cell)) for cell in body[0][index:width]] if index else body[0][:width]
    if (index or has_fractions) and numbers == list(map(str, range(width - index))):
        return Rows(name, text, top[start][0] + 1, delimiter, None, list(range(index, width)), stated)
    return Rows(name, text, top[start][0], delimiter, None, list(range(width)), stated)


def _is_row(cells: list[str]) -> bool:
    numeric = [looks_numeric(cell) or cell.lower() in ("nan", "na", "n/a") for cell in cells[:50]]
    # A name may come first, but a title has more words.
    return sum(numeric) >= 3 and any(numeric[:2]) and not cells[0].startswith(_COMMENTS)


def row_values(rows: Rows) -> np.ndarray:
    """As float64 (points, columns). NumPy reads plain numbers quickly, and the reader of tables takes all else."""
    width, stated = len(rows.header or ()) or rows.columns[-1] + 1, list(rows.stated)
    with suppress(ValueError):
        values = _plain_values(rows, width)
        if not stated or sum(stated) == len(values):
            return values

    def points() -> Iterator[Row]:
        for line, cells in parse_rows(rows.name, rows.text, rows.delimiter):
            if line < rows.start or cells[0].startswith(_COMMENTS):
                continue
            if cells[0].isdecimal() and not any(cells[1:]) and (stated or (not batches and line <= rows.start + 1)):
                stated.append(int(cells[0]))  # A PTS file may hold several scans, each under its own count.
            elif len(cells) <= max(rows.columns) and looks_numeric(cells[0]):
                raise ValueError(f"line {line} has only {len(cells)} of {width} values")
            else:
                yield line, cells

    batches: list[np.ndarray] = []
    grid = Grid(rows.name, points(), rows.delimiter, list(rows.header or map("column {}".format, range(width))))
    data, mark = data_rows(grid, rows.columns, limited=False), None
    shift = len(grid.header) - width  # For R's row names.
    with naming(rows.name):
        while cells := [row[column + shift] for _, row in islice(data, _BATCH_ROWS) for column in rows.columns]:
            mark = mark or _decimal_mark(cells)
            batches.append(parse_numbers(cells, mark or ".").reshape(-1, len(rows.columns)))
    values = np.concatenate(batches or [np.zeros((0, len(rows.columns)))])
    if stated and sum(stated) != len(values):
        raise wrong_length(sum(stated), len(values), "points")
    return values


def _plain_values(rows: Rows, width: int) -> np.ndarray:
    body, delimiter = rows.text.split("\n", rows.start - 1)[-1], rows.delimiter.strip(" ") or None
    lines = (body if delimiter == "," or "." in body else body.replace(",", ".")).split("\n")
    columns = rows.columns if len(rows.columns) < width else None  # With these, NumPy lets uneven rows pass.
    if body.isspace() or not body or (columns and any(len(line.split(delimiter)) != width for line in lines if line)):
        raise ValueError("the rows are uneven")
    # In a column that is not read, NumPy would not stumble over these.
    last = body.rstrip().rpartition("\n")[2].split(delimiter)
    if columns and (any(SUMMARY.fullmatch(unquoted(cell)) for cell in last) or _COMMENTED.search(body)):
        raise ValueError("some rows are no points")
    values = np.loadtxt(lines, delimiter=delimiter, comments=None, usecols=columns, ndmin=2)
    if values.shape[1] != len(rows.columns):
        raise ValueError("the rows do not fit the header")
    return values if columns else values[:, rows.columns]


def _decimal_mark(cells: list[str]) -> str | None:
    """Coordinates are rarely grouped in thousands, so a mark that stands alone is a decimal one."""
    examples = {mark: cell for mark in ".," for cell in islice((cell for cell in cells if mark in cell), 1)}
    if len(examples) < 2:
        return next(iter(examples), None)
    if mark := decimal_mark(cells):
        return mark
    raise ambiguity(examples[","])
