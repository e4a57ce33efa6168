"""Tables of texts in text files.

The csv module has one limit on a cell's size for the whole process, and cannot say whether a cell was quoted. The
reader of measurements would take a text that starts with "#" for a comment, and "NA" for a gap.
"""

import re
from collections.abc import Iterator
from itertools import islice

from foveal.data.tables.cutting import stated_delimiter
from foveal.data.tables.grid import MAX_COLUMNS, check_size, filled
from foveal.data.texts.columns import Wanted
from foveal.data.texts.sheet import PROBE_ROWS, Row, Sheet, header_index, under_header
from foveal.errors import DatasetError

_QUOTED = re.compile(r' *+"((?:[^"]++|"")*+)" *+')
_NONE = "\0"  # The delimiter of a single column. No text that was read holds it.


def read_delimited(name: str, text: str, wanted: Wanted, *, probe: bool = False) -> Sheet:
    """With `probe`, the text may stop anywhere, and only the first rows are cut."""
    text, stated = stated_delimiter(text)
    top = text[: 2**21]
    fits = {delimiter: _fit(name, top, delimiter, wanted) for delimiter in stated or "\t,;|"}
    delimiter = max(fits, key=lambda delimiter: fits[delimiter])
    if (width := fits[delimiter][-1]) == 1:
        delimiter = _NONE
    limit = PROBE_ROWS if probe else None
    rows = list(islice(_cut(name, text, delimiter), limit))
    plain = list(islice(_cut(name, text, "\t", quotes=False), limit)) if delimiter == "\t" and '"' in text else []
    literal = bool(plain) and _has_plain_quotes(rows, plain, width)
    rows = plain if literal else rows
    for line, cells in rows:
        if not (probe or literal) and any(cell.lstrip(" ").startswith('"') and cell.count('"') % 2 for cell in cells):
            raise DatasetError(
                f"{name}, line {line}: a quote is left open. Put quotes around the text, and double those inside it."
            )
        cells[:] = map(str.strip if literal else unquoted, cells)
    sheet = under_header(name, "table", rows, wanted)
    sheet.delimiter = delimiter
    if literal:
        sheet.notes.append(f"The quotes in {name} are taken as part of its texts, and each line as a row.")
    return sheet


def unquoted(cell: str) -> str:
    """Quotes are markup only if they enclose the whole cell."""
    quoted = _QUOTED.fullmatch(cell)
    return (quoted[1].replace('""', '"') if quoted else cell).strip()


def _cut(name: str, text: str, delimiter: str, *, quotes: bool = True) -> Iterator[Row]:
    """The cells of each row, as they are written."""
    separator = re.escape(delimiter)
    pattern = rf"[^{separator}\n]*+"
    cell = re.compile(rf"{_QUOTED.pattern}(?=[{separator}\n]|\Z)|{pattern}" if quotes else pattern)
    line, start, rows, total = 1, 0, 0, 0
    while start < len(text):
        cells: list[str] = []
        end = start - 1
        while (not cells or text.startswith(delimiter, end)) and len(cells) <= MAX_COLUMNS:
            found = cell.match(text, end + 1)
            assert found  # The pattern also matches nothing.
            cells.append(found[0])
            end = found.end()
        rows, total = rows + 1, total + len(cells)
        if rows % 1024 == 0 or len(cells) > MAX_COLUMNS:
            check_size(name, rows=rows - 1, cells=total)
            check_size(name, columns=len(cells))
        yield line, cells
        line += text.count("\n", start, end) + 1
        start = end + 1


def _fit(name: str, text: str, delimiter: str, wanted: Wanted) -> tuple[int, bool, float, int]:
    """How well a delimiter sets names apart and keeps rows even, and then the width of the header."""
    try:
        cut = ((line, list(map(unquoted, cells))) for line, cells in islice(_cut(name, text, delimiter), 1000))
        rows = list(islice((row for row in cut if filled(row[1])), PROBE_ROWS))
    except DatasetError:  # Long texts can hold more commas than a table has columns.
        rows = []
    if not rows:
        return 0, False, 0, 1
    index, matches = header_index(rows, wanted)
    width = len(rows[index][1])
    return matches, width > 1, sum(len(cells) == width for _, cells in rows) / len(rows), width


def _has_plain_quotes(rows: list[Row], plain: list[Row], width: int) -> bool:
    """Whether a TSV's quotes are part of its texts, as in GLUE. One that opens a text then swallows the next rows."""

    def uneven(rows: list[Row]) -> int:
        return sum(len(cells) != width and any(map(str.strip, cells)) for _, cells in rows)

    def stray(cell: str) -> bool:
        quoted = _QUOTED.fullmatch(cell)
        return ("\n" in cell and '""' not in quoted[1]) if quoted else '"' in cell

    return any(stray(cell) for _, cells in rows for cell in cells) and uneven(plain) <= uneven(rows)
