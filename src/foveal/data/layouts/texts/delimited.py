"""Tables of texts in text files.

The reader of measurements will not do: it would take a text that starts with "#" for a comment, and "NA" for a gap.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from foveal.data.io.syntax.rows import (
    ONE_COLUMN,
    Row,
    check_quotes,
    cut_as_written,
    first_rows,
    is_quoted,
    stated_delimiter,
    unquoted,
)
from foveal.data.io.tables.grid import check_size, read_rows_text
from foveal.data.io.text import decode_start
from foveal.data.layouts.texts.columns import Wanted
from foveal.data.layouts.texts.sheet import PROBE_ROWS, Sheet, header_index, under_header
from foveal.text import printable


def delimited_sheet(path: Path, start: bytes, wanted: Wanted, probe: bool) -> Sheet:
    name = printable(path)
    text, stated = stated_delimiter(decode_start(start) if probe else read_rows_text(path, quotes=True))
    fits = {delimiter: _fit(text, delimiter, wanted) for delimiter in stated or "\t,;|"}
    delimiter = max(fits, key=lambda delimiter: fits[delimiter])
    if (width := fits[delimiter][-1]) == 1:
        delimiter = ONE_COLUMN
    # Delimiters inside the texts are no cells.
    check_size(name, cells=min(text.count(delimiter), width * text.count("\n")))

    def cut(*, quotes: bool) -> Iterator[Row]:
        return islice(cut_as_written(name, text, delimiter, quotes=quotes), PROBE_ROWS if probe else None)

    def cleaned(line: int, cells: list[str]) -> Row:
        if not (probe or literal):
            check_quotes(name, line, cells)
        return line, list(map(str.strip if literal else unquoted, cells))

    # In a TSV such as GLUE's, quotes are part of the texts. Read as markup, one that opens a text swallows rows.
    literal = (
        delimiter == "\t"
        and '"' in text
        and any(_has_stray_quote(cell) for _, cells in cut(quotes=True) for cell in cells)
        and _uneven(cut(quotes=False), width) <= _uneven(cut(quotes=True), width)
    )
    sheet = under_header(name, "table", (cleaned(*row) for row in cut(quotes=not literal)), wanted)
    sheet.delimiter = delimiter
    if literal:
        sheet.notes.append(f"The quotes in {name} are taken as part of its texts, and each line as a row.")
    return sheet


def _fit(text: str, delimiter: str, wanted: Wanted) -> tuple[int, bool, float, int]:
    """How well a delimiter sets names apart and keeps rows even, and then the width of the header."""
    if not (rows := first_rows(text, delimiter, PROBE_ROWS)):
        return 0, False, 0, 1
    index, matches = header_index(rows, wanted)
    width = len(rows[index][1])
    return matches, width > 1, sum(len(cells) == width for _, cells in rows) / len(rows), width


def _has_stray_quote(cell: str) -> bool:
    return '"' in cell and (not is_quoted(cell) or ("\n" in cell and '""' not in cell.strip()[1:-1]))


def _uneven(rows: Iterable[Row], width: int) -> int:
    return sum(len(cells) != width and any(map(str.strip, cells)) for _, cells in rows)
