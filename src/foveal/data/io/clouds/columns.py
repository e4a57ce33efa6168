"""A point to a row: NumPy arrays, and XYZ, PTS, TXT and CSV files."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.clouds.shape import (
    MAX_CLOUD_BYTES,
    MAX_POINTS,
    Shape,
    UnevenRows,
    check_count,
    field_roles,
    from_fields,
    is_whole,
    parse_lines,
    wrong_length,
)
from foveal.data.io.tables.read import preview_table, read_table
from foveal.data.io.text import check_line_length, check_lines, read_text
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted

MAX_UNNAMED_COLUMNS = 32
_MAX_PREAMBLE, _MAX_LINE = 50, 4 * 2**20
_COMMENTS = ("#", "//", "%")
_GAP = re.compile(r"#(N/A|NAME\?|[A-Z/0]{3,6}!)|\b(NA|N/A|n/a)\b")  # As spreadsheets and R write one.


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
    lines: list[str]
    delimiter: str | None
    width: int
    header: list[str] | None
    stated: str | None  # The count, on a line of its own above the rows, as in PTS.


def read_columns(path: Path) -> Shape:
    """NumPy reads plain numbers quickly. The table reader takes what a spreadsheet adds, such as a row of units."""
    try:
        return _read_plain(path)
    except UnevenRows:
        raise
    except ValueError:
        top = preview_table(path, ["x", "y", "z"]) if path.suffix.lower() == ".csv" else []
        if not (roles := field_roles(top[0] if top else [])).keys() >= {"x", "y", "z"}:
            raise
    table = read_table(path, list(roles.values()))
    return from_fields({field: table.numbers(field) for field in roles.values()}, printable(path))


def _read_plain(path: Path) -> Shape:
    name, text = printable(path), read_text(path)
    check_lines(name, text)
    check_line_length(name, text, _MAX_LINE)
    if (values := _bare_numbers(text, name)) is not None:
        return _unnamed(values, name)
    rows = find_rows(text, name)
    if rows.stated is not None:
        rows = _without_counts(rows)
    if rows.header is None:
        _check_width(name, len(rows.lines), rows.width)
        values = parse_lines(rows.lines, width=rows.width, delimiter=rows.delimiter)
        shape = _unnamed(values, name)
        # What follows x y z in a scanner's PTS file is an intensity and a colour.
        scanned = rows.stated is not None and path.suffix.lower() == ".pts" and shape.normals is None
        return shape._replace(labels=None, guessed=False) if scanned else shape
    fields = list(field_roles(rows.header).values())
    columns = [rows.header.index(field) for field in fields]
    values = parse_lines(rows.lines, width=rows.width, columns=columns, delimiter=rows.delimiter)
    return from_fields(dict(zip(fields, values.T, strict=True)), name)


def _unnamed(values: np.ndarray, name: str) -> Shape:
    counting = len(values) >= 16 and values.shape[1] > 3 and values[0, 0] in (0, 1)
    if counting and (np.diff(values[:, 0]) == 1).all():
        raise DatasetError(
            f"The first column of {name} counts the rows, but with no header it would be x. Remove it, or add a first "
            "line that names the columns, such as: id x y z"
        )
    return from_array(values, name)


def _bare_numbers(text: str, name: str) -> np.ndarray | None:
    """Most files are nothing but numbers, and NumPy alone reads those several times quicker."""
    lines = text.split("\n")
    if not _is_row(lines[0]):
        return None
    delimiter = "," if "," in lines[0] else None
    _check_width(name, len(lines), len(_cells(lines[0], _delimiter(lines[0]))))
    try:
        values = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return None if values[0, :3].tolist() == [0, 1, 2] else values  # Perhaps a header from pandas.


def _check_width(name: str, lines: int, width: int) -> None:
    """A few long lines may be a cloud with a point in each column, which `from_array` says."""
    if width > MAX_UNNAMED_COLUMNS and lines > 12:
        raise DatasetError(
            f"{name} is over the limit of {MAX_UNNAMED_COLUMNS} columns with no header. "
            "Write a point on each line, and name the columns x, y and z."
        )


def find_rows(text: str, name: str) -> Rows:
    """Tell the rows of points from the titles, header and count above them, and rewrite them as NumPy reads them."""
    text = text.replace("\u2212", "-").replace("\xa0", " ").replace("\x1a", "")
    if any(mark in text for mark in ("#", "NA", "/")):
        text = _GAP.sub("nan", text)  # Before comments are dropped, or a row that starts with #N/A would pass for one.
    lines = [line.strip(" ") for line in text.split("\n") if line.strip(' \t,;"')]
    start = next((at for at, line in enumerate(lines[:_MAX_PREAMBLE]) if _is_row(line)), None)
    if start is None:
        raise DatasetError(f"{name} has no rows of three or more numbers. Write a point on each line, as x y z.")
    above, body = lines[:start], [line for line in lines[start:] if not line.startswith(_COMMENTS)]
    delimiter = _delimiter(body[-1] if _is_row(body[-1]) else body[0])
    body, spare = _plain(body, delimiter)
    full = len(body[0].split(delimiter))
    width = full - spare
    header, count = None, None
    for line in above:
        cells = _cells(line.lstrip("#/% "), delimiter)
        if len(cells) != width:
            cells = _cells(line.lstrip("#/% "), _delimiter(line))
        if field_roles(cells).keys() >= {"x", "y", "z"} and (len(cells) == width or not line.startswith(_COMMENTS)):
            header = cells
        elif line.startswith(_COMMENTS):
            continue
        elif len(cells) == 1 and cells[0].isdigit():
            count = cells[0]
        elif header or 2 * sum(is_number(cell.replace(",", ".")) for cell in cells) > len(cells):
            raise ValueError(f"{quoted(line)} is not a row of three or more numbers")
        elif line == above[-1] and header is None and len(cells) == width and delimiter:
            raise DatasetError(f"{name} has the columns {format_names(cells, 8)}. Name the coordinates x, y and z.")
    width = len(header) if header else width
    if full - spare <= width < full:
        body = [line.rsplit(delimiter, full - width)[0] for line in body]
    if header is None and len(body) > 1 and "." in body[1]:
        # pandas numbers the columns that have no names, and leaves a gap above its index.
        first = _cells(body[0], delimiter)
        if first == [str(column) for column in range(width)]:
            body = body[1:]
        elif first == ["nan", *map(str, range(width - 1))]:
            body, width = [line.partition(delimiter or " ")[2] for line in body[1:]], width - 1
    return Rows(body, delimiter, width, header, count)


def _delimiter(text: str) -> str | None:
    if mark := next((mark for mark in ";|" if mark in text), None):
        return mark
    words = text.split()
    decimal_commas = len(words) >= 3 and all(re.fullmatch(r"[^,]+(,[^,]+)?", word) for word in words)
    if "," in text and not decimal_commas:
        return ","
    return "\t" if text.count("\t") >= 2 and " " not in text and "\t\t" not in text.strip() else None


def _cells(text: str, delimiter: str | None) -> list[str]:
    return [cell.strip(' \t"') for cell in text.rstrip(f" \t{delimiter or ''}").split(delimiter)]


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return cell.isascii() and "_" not in cell  # Python reads these, but NumPy does not.


def _is_row(text: str) -> bool:
    if text.startswith(_COMMENTS):
        return False
    cells = _cells(text[:2000], _delimiter(text[:2000]))
    numeric = [is_number(cell.replace(",", ".")) for cell in cells]
    return sum(numeric) >= 3 and any(numeric[:2])  # A name may come first, but a title has more words.


def _plain(lines: list[str], delimiter: str | None) -> tuple[list[str], int]:
    """With decimal points, no quotes and nan in empty cells; and how many empty cells end every line."""
    text = "\n".join(lines)
    if delimiter == "," and '"' in text:
        text = re.sub(r'"(-?\d+),(\d+(?:[eE][-+]?\d+)?)"', r"\1.\2", text)
    elif delimiter != "," and "," in text:
        if "." in text:
            line = next(line for line in lines if "," in line)
            raise ValueError(
                f"{quoted(line)} has a comma in a file with decimal points, so it could be read in two ways"
            )
        text = text.replace(",", ".")
    texts, spare = text.replace('"', "").split("\n"), 0
    if delimiter:
        if delimiter == "\t" and all(text.startswith("\t") for text in texts):
            texts = [text[1:] for text in texts]
        spare = min(len(text) - len(text.rstrip(delimiter)) for text in texts)
        texts = [_filled(text, delimiter) for text in texts]
    return texts, spare


def _filled(text: str, delimiter: str) -> str:
    if 2 * delimiter not in f"{delimiter}{text}{delimiter}":
        return text
    return delimiter.join(cell or "nan" for cell in text.split(delimiter))


def _without_counts(rows: Rows) -> Rows:
    """A PTS file may hold several scans, each under its own count."""
    counts = [rows.stated or "", *(line for line in rows.lines if line.isdigit())]
    lines = [line for line in rows.lines if not line.isdigit()]
    if (stated := sum(check_count(int(count), "points") for count in counts)) != len(lines):
        raise wrong_length(stated, len(lines), "points")
    return rows._replace(lines=lines)
