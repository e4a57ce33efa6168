"""Delimited text, cut into rows of cells.

The csv module will not do. It has one limit on a cell's size for the whole process, drops the quotes of `"Stop" sign`,
cannot say whether a cell was quoted, and lets a quote that is left open swallow the rest of the file.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from foveal.data.io.text import check_lines
from foveal.errors import DatasetError

DELIMITERS = "\t;,| "  # A space stands for any run of blanks.
ONE_COLUMN = "\0"  # A delimiter that no text holds once it has been read.
MAX_COLUMNS = 16_384
_PREVIEW_CHARACTERS = 2**21

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.

_QUOTED = r'"(?:[^"]++|"")*+"'


def strip_sep_line(text: str) -> tuple[str, str | None]:
    """The text with Excel's `sep=` line emptied, and the delimiter that this line states."""
    if stated := re.match(r'"?sep=([^"\n])"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        return text[stated.end() :], stated[1]
    return text, None


def parse_rows(name: str, text: str, delimiter: str, *, max_columns: int = MAX_COLUMNS) -> Iterator[Row]:
    """The rows that hold anything, with their cells unquoted and trimmed."""
    quotes = '"' in text
    for line, written in raw_rows(name, text, delimiter, max_columns=max_columns):
        if quotes:
            check_quotes(name, line, written)
        if any(cells := list(map(unquoted if quotes else str.strip, written))):
            yield line, cells


def first_rows(text: str, delimiter: str, count: int) -> list[Row]:
    """As `parse_rows`, for trying a delimiter: the text may stop anywhere, and nothing in it is an error."""
    rows: list[Row] = []
    with contextlib.suppress(DatasetError):
        for line, written in islice(raw_rows("", text[:_PREVIEW_CHARACTERS], delimiter), 10 * count):
            if any(cells := list(map(unquoted, written))):
                rows.append((line, cells))
            if len(rows) == count:
                break
    return rows


def raw_rows(
    name: str, text: str, delimiter: str, *, quotes: bool = True, max_columns: int = MAX_COLUMNS
) -> Iterator[Row]:
    """Every row, with the quotes and blanks of its cells. Quotes are markup only if they enclose a whole cell."""
    check_lines(name, text)
    if delimiter == " ":
        pattern = re.compile(rf"[ \t]*+({_QUOTED}(?![^ \t\n])|[^ \t\n]*+)([ \t]++(?=[^\n]))?[ \t]*+")
    else:
        mark = re.escape(delimiter)
        pattern = re.compile(rf"( *+{_QUOTED} *+(?![^{mark}\n])|[^{mark}\n]*+)({mark})?")
    line, start = 1, 0
    while start < len(text):
        if (end := text.find("\n", start)) < 0:
            end = len(text)
        if not quotes or text.find('"', start, end) < 0:
            cells, lines = _split(text[start:end], delimiter, max_columns), 1
        else:
            cells = []
            for found in islice(pattern.finditer(text, start), max_columns + 1):
                cells.append(found[1])
                if found[2] is None:
                    break
            end = found.end()
            lines = text.count("\n", start, end) + 1
        if len(cells) > max_columns:
            raise DatasetError(f"{name}, line {line} is over the limit of {max_columns:,} columns. Give fewer.")
        yield line, cells
        line, start = line + lines, end + 1


def _split(line: str, delimiter: str, most: int) -> list[str]:
    if delimiter == " " and not line.isascii():  # A no-break space may group a number's digits.
        return re.split(r"[ \t]+", line.strip(" \t"), maxsplit=most)
    return line.split(None if delimiter == " " else delimiter, most)


def is_quoted(cell: str) -> bool:
    cell = cell.strip()
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def unquoted(cell: str) -> str:
    return cell.strip()[1:-1].replace('""', '"').strip() if '"' in cell and is_quoted(cell) else cell.strip()


def check_quotes(name: str, line: int, written: list[str]) -> None:
    for cell in written:
        if cell.count('"') % 2 and cell.lstrip(" ").startswith('"'):
            raise DatasetError(
                f"{name}, line {line}: a quote is left open. Put quotes around the cell, and double those inside it."
            )


def alphanumeric(name: str) -> str:
    """The same key, filename, for "File Name" and "file_name"."""
    return re.sub(r"[\W_]", "", name.lower())


def find_column(header: Sequence[str], names: Iterable[str]) -> int | None:
    """The column with the earliest of `names`, ignoring case and punctuation."""
    keys = list(map(alphanumeric, header))
    return next((keys.index(name) for name in names if name in keys), None)
