"""Tell a table's rows of data from the units, totals and notes around them. All that is left out is noted."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from foveal.data.io.delimited import Row
from foveal.data.io.tables.dates import looks_like_date
from foveal.data.io.tables.grid import PREVIEW_ROWS, Grid, check_size, column_key, filled, is_absent
from foveal.data.io.tables.numbers import looks_numeric
from foveal.errors import DatasetError
from foveal.text import format_names, quoted

SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average|summe|gesamt):?", re.IGNORECASE)
_FOOTNOTE = re.compile(r"(source|note|quelle)s? ?:", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!\S+[!?]$|N/A$|NV$)")  # But not a spreadsheet's error, such as #DIV/0!.
_CURES: dict[str | None, str] = {
    ",": "Put quotes around cells with a comma, such as a decimal comma, or save the table with semicolons.",
    " ": "Write NA in empty cells and put quotes around cells with a space, or save the table with commas.",
}


def data_rows(grid: Grid, columns: Sequence[int], *, literal: bool = False, limited: bool = True) -> Iterator[Row]:
    """The rows of data, each as long as the header. The grid's notes are complete once they have all been read.

    Args:
        columns: Those that will be read, in which a row of units or a footnote shows.
        literal: Leave out only repeated headers, since a text may well start with "#" or be "Total".
        limited: Whether the limits on a table's size hold.
    """
    if grid.is_clean:
        return iter(grid.rows)
    left_out: dict[str, list[Row]] = defaultdict(list)
    rows = _without_headings(grid, columns or range(len(grid.header)), left_out, literal)
    top = list(islice(rows, PREVIEW_ROWS))
    cells = [row for _, row in top]
    if not literal and _has_row_names(grid, cells):
        grid.header.insert(0, "")
        columns = [column + 1 for column in columns]
        grid.notes.append(f"{grid.name} has one more cell in each row than in its header. The first is a row name.")
    rows = chain(top, rows)
    measured = [] if literal else [at for at in columns if any(_is_value(_cell(row, at)) for row in cells)]
    if measured and len(grid.header) > 1:
        rows = _without_ends(grid, rows, cells, measured, left_out)
    # Where the last column can be empty, a comma too many need not push anything off the end.
    slack = grid.delimiter == "," and any(len(row) == len(grid.header) and not row[-1] for row in cells)
    return _fitted(grid, rows, left_out, slack and not literal, limited)


def _without_headings(
    grid: Grid, columns: Sequence[int], left_out: dict[str, list[Row]], literal: bool
) -> Iterator[Row]:
    """Without comments, and the titles and headers in the middle of files that were joined end to end."""
    header, titles = list(grid.header), [] if literal else grid.titles
    names = {column: column_key(header[column]) for column in columns}
    starts = set() if literal and len(header) == 1 else {*header, *(title[0] for title in titles)}
    for row in grid.rows:
        cells = row[1]
        if cells[0] in starts:
            keys = list(map(column_key, cells))
            if cells in titles or all(_cell(keys, column) == name for column, name in names.items()):
                left_out["as a repeated heading"].append(row)
                continue
            if not literal and set(names.values()) <= set(keys):
                raise DatasetError(f"{grid.place(row[0])}: a second header has the columns in another order. Use one.")
        elif cells[0][:1] == "#" and not literal and _is_comment(cells, len(header)):
            left_out["as a comment"].append(row)
            continue
        yield row


def _without_ends(
    grid: Grid, rows: Iterable[Row], top: list[list[str]], measured: list[int], left_out: dict[str, list[Row]]
) -> Iterator[Row]:
    """Without a row of units under the header, and the totals and notes under the data."""
    has_words = not all(is_absent(_cell(top[0], column)) for column in measured)
    is_units = not any(map(_is_value, top[0])) and (has_words or set(filled(top[0])) == {"-"})  # A dash: no unit.
    last: deque[Row] = deque()
    for row in rows:
        if is_units and row[1] == top[0]:
            left_out["as units"].append(row)
            continue
        last.append(row)
        if len(last) > PREVIEW_ROWS:
            yield last.popleft()
    while len(last) > 1 and (_is_note(grid, last[-1][1], measured) or _is_summary(last)):
        left_out["as totals or notes"].insert(0, last.pop())
    yield from last


def _fitted(
    grid: Grid, rows: Iterable[Row], left_out: dict[str, list[Row]], slack: bool, limited: bool
) -> Iterator[Row]:
    """Give each row the header's length, unless its cells may have slipped into the wrong columns."""
    width, short, count = len(grid.header), [], 0
    named = max((column + 1 for column, cell in enumerate(grid.header) if cell), default=width)
    for count, (line, cells) in enumerate(rows, 1):
        if limited and count % 1024 == 0:
            check_size(grid.name, rows=count, columns=width)
        if len(cells) != width:
            if grid.delimiter == " " or (len(cells) > width and (any(cells[named:]) or (slack and cells[width - 1]))):
                cure = _CURES.get(grid.delimiter, "Name every column, and put quotes around cells with the separator.")
                raise DatasetError(f"{grid.place(line)} has {len(cells)} cells, but the header has {width}. {cure}")
            if len(cells) < named and grid.delimiter:
                short.append(line)
            cells = cells[:width] + [""] * (width - len(cells))
        yield line, cells
    check_size(grid.name, rows=count * limited, columns=width)
    for reason, gone in left_out.items():
        lines, sample = format_names(line for line, _ in gone), quoted(" ".join(filled(gone[0][1])))
        grid.notes.append(f"Left out {grid.unit}{'s' * (len(gone) > 1)} {lines} of {grid.name}, {reason}: {sample}.")
    if short:
        grid.notes.append(
            f"{grid.name} has fewer cells than columns on line {format_names(short)}. The last columns count as empty."
        )


def _has_row_names(grid: Grid, rows: list[list[str]]) -> bool:
    """R's write.table starts each row with a name, quoted or counting from 1, that has no cell in the header."""
    if any(len(row) != len(grid.header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    names = [row[0] for row in rows]
    if grid.starts_quoted:
        return len(set(names)) == len(names)
    # Between commas, the extra cell may as well come from a decimal comma.
    return grid.delimiter not in (",", None) and names == [str(count + 1) for count in range(len(names))]


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or looks_like_date(cell)


def _is_comment(row: list[str], width: int) -> bool:
    """A hash can also start the name of a site, in a row that is otherwise whole."""
    return bool(_COMMENT.match(row[0])) and (row[0][1:2] in ("", " ") or len(row) < width or not any(row[1:]))


def _is_note(grid: Grid, row: list[str], measured: list[int]) -> bool:
    first, *others = filled(row)
    if is_absent(first) or _is_value(first):
        return False
    if _FOOTNOTE.match(first):  # Its unquoted words and numbers fall into any column.
        return True
    prose = not others or ":" in first or (grid.delimiter is not None and len(row) != len(grid.header))
    return prose and not any(_is_value(_cell(row, column)) for column in measured)


def _is_summary(rows: deque[Row]) -> bool:
    """Whether the last row is labelled "Total" or the like, as no row above it is."""
    column, label = next((column, cell) for column, cell in enumerate(rows[-1][1]) if cell)
    return bool(SUMMARY.fullmatch(label)) and sum(_cell(cells, column) == label for _, cells in rows) == 1
