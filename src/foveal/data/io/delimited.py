"""Delimited text, cut into rows of cells by the csv module."""

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from foveal.data.io.text import check_lines
from foveal.errors import DatasetError

DELIMITERS = "\t;,| "  # A space stands for any run of blanks.
ONE_COLUMN = "\0"  # A delimiter that no text holds once it has been read.
MAX_COLUMNS = 16_384
PREVIEW_CHARACTERS = 2**21

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.

QUOTED = r'"(?:[^"]++|"")*+"'


def strip_sep_line(text: str) -> tuple[str, str | None]:
    """The text with Excel's `sep=` line or a Markdown fence emptied, and the delimiter that the former states."""
    if fence := re.match(r"\s*```\w*(?=\n)", text):
        text = text[fence.end() :].rstrip().removesuffix("```")
    if stated := re.match(r'"?sep=([^"\n])"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        return text[stated.end() :], stated[1]
    return text.removesuffix("\x1a"), None  # DOS's mark for the end of a file.


def parse_rows(
    name: str, text: str, delimiter: str, *, quotes: bool = True, max_columns: int = MAX_COLUMNS
) -> Iterator[Row]:
    """The rows that hold anything, with their cells unquoted and trimmed. In `ONE_COLUMN`, an empty cell is a row."""
    check_lines(name, text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # It holds for the process, so it is never lowered.
    at = before = 0  # Where the next line starts, and how many came before the reader's first.

    def next_line() -> str:
        nonlocal at
        start, at = at, text.find("\n", at) + 1 or len(text)
        written = text[start:at]
        if at - start > 64 * max_columns and re.sub(QUOTED, "", written).count(delimiter) > 64 * max_columns:
            raise _too_wide(name, max_columns)  # Before its cells fill the memory.
        return written.replace("\t", " ").strip() + "\n" if delimiter == " " and written else written

    cut = partial(
        csv.reader, delimiter=delimiter, quotechar='"' if quotes else None, skipinitialspace=True, strict=True
    )
    reader = cut(iter(next_line, ""))
    while at < len(text):
        line, start = before + reader.line_num + 1, at
        try:
            cells = next(reader)
        except csv.Error:
            cells, at = _loose_cells(f"{name}, line {line}", text, start, delimiter)
            reader, before = cut(iter(next_line, "")), line + text.count("\n", start, at - 1)
        if len(cells) > max_columns:
            raise _too_wide(name, max_columns)
        if any(cells := list(map(str.strip, cells))) or delimiter == ONE_COLUMN:
            yield line, cells or [""]


def _loose_cells(place: str, text: str, start: int, delimiter: str) -> tuple[list[str], int]:
    """A row like `"Stop" sign,"a" ,b`, and its end. Unless it is strict, the csv module drops the first two quotes."""
    mark, cells = re.escape(delimiter), []
    for found in re.compile(rf" *+({QUOTED} *?(?![^{mark}\n])|[^{mark}\n]*+)({mark})?").finditer(text, start):
        if found[1].startswith('"') and found[1].count('"') % 2:
            raise DatasetError(f"{place}: a quote is left open. Put quotes around the cell, and double those inside.")
        cells.append(unquoted(found[1]))
        if found[2] is None:
            break
    return cells, found.end() + 1


def _too_wide(name: str, limit: int) -> DatasetError:
    return DatasetError(f"{name} is over the limit of {limit:,} columns. Give fewer.")


def until_error(rows: Iterable[Row]) -> Iterator[Row]:
    """For a preview, whose text may stop anywhere. Reading reports a bad row better than a wrong guess would."""
    with contextlib.suppress(DatasetError):
        yield from rows


def first_rows(text: str, delimiter: str, count: int) -> list[Row]:
    """As `parse_rows`, for trying a delimiter."""
    return list(islice(until_error(parse_rows("", text[:PREVIEW_CHARACTERS], delimiter, max_columns=2**21)), count))


def is_quoted(cell: str) -> bool:
    cell = cell.strip()
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def unquoted(cell: str) -> str:
    return cell.strip()[1:-1].replace('""', '"').strip() if '"' in cell and is_quoted(cell) else cell.strip()


def alphanumeric(name: str) -> str:
    """The same key, filename, for "File Name" and "file_name"."""
    return re.sub(r"[\W_]", "", name.lower())


def find_column(header: Sequence[str], names: Iterable[str]) -> int | None:
    """The column with the earliest of `names`, ignoring case and punctuation."""
    keys = list(map(alphanumeric, header))
    return next((keys.index(name) for name in names if name in keys), None)
