"""Tell a file's rows of data from the titles, units, totals and notes around them. All that is left out is noted."""

import re
from collections.abc import Collection, Sequence

from foveal.data.io.tables.dates import looks_like_date
from foveal.data.io.tables.grid import (
    PREVIEW_ROWS,
    Columns,
    Grid,
    check_size,
    column_key,
    filled,
    find_header,
    is_absent,
)
from foveal.data.io.tables.numbers import looks_numeric
from foveal.errors import DatasetError
from foveal.text import format_names, quoted

_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average|summe|gesamt):?", re.IGNORECASE)
_FOOTNOTE = re.compile(r"(source|note|quelle)s? ?:", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!\S+[!?]$|N/A$|NV$)")  # But not a spreadsheet's error, such as #DIV/0!.


def take_header(grid: Grid, wanted: Sequence[str]) -> list[list[str]]:
    """Move the header out of the rows, and return the titles that stood above it."""
    if not grid.rows:
        raise DatasetError(f"{grid.name} is empty. Give a table with a header and rows.")
    index, _ = find_header(grid.rows, wanted)
    titles, grid.header = grid.rows[:index], grid.rows[index]
    if grid.delimiter == " " and grid.header[0] == "#" and any(grid.header[1:]):
        grid.header = grid.header[1:]
    check_size(grid.name, columns=len(grid.header))
    _wanted_columns(grid, wanted)
    _leave_out(grid, range(index), "above the header")
    del grid.rows[0], grid.lines[0]
    return titles


def drop_repeats(grid: Grid, wanted: Sequence[str], titles: list[list[str]]) -> None:
    """Leave out comments, and the titles and headers in the middle of files that were joined end to end."""
    columns = _wanted_columns(grid, wanted) or range(len(grid.header))
    names = {column: column_key(grid.header[column]) for column in columns}
    known = {tuple(title) for title in titles}
    starts = {*grid.header, *(title[0] for title in titles)}
    repeats, comments = [], []
    for index, row in enumerate(grid.rows):
        if row[0] in starts:
            keys = list(map(column_key, row))
            if tuple(row) in known or all(keys[column : column + 1] == [name] for column, name in names.items()):
                repeats.append(index)
            elif set(names.values()) <= set(keys):
                raise DatasetError(
                    f"{grid.place(index)}: a second header has the columns in another order. "
                    "Give all the rows one order, under one header."
                )
        elif row[0][:1] == "#" and _is_comment(row, len(grid.header)):
            comments.append(index)
    _leave_out(grid, repeats + comments, "as a repeated heading" if not comments else "as a comment or heading")


def trim_ends(grid: Grid, wanted: Sequence[str]) -> None:
    """Leave out a row of units under the header, and the totals and notes under the data."""
    columns = _wanted_columns(grid, wanted)
    top = grid.rows[:PREVIEW_ROWS]
    measured = [column for column in columns if any(_is_value(_cell(row, column)) for row in top)]
    if not measured or len(grid.header) == 1:
        return
    first = grid.rows[0]
    has_words = not all(is_absent(_cell(first, column)) for column in measured)
    if not any(map(_is_value, first)) and (has_words or set(filled(first)) == {"-"}):  # A dash is for no unit.
        _leave_out(grid, [index for index, row in enumerate(grid.rows) if row == first], "as units")
    end = len(grid.rows)
    floor = max(1, end - PREVIEW_ROWS)
    while end > floor and (_is_note(grid, grid.rows[end - 1], measured) or _is_summary(grid.rows, end - 1)):
        end -= 1
    _leave_out(grid, range(end, len(grid.rows)), "as totals or notes")


def fit_rows(grid: Grid) -> None:
    """Give each row the header's length, unless its cells may have slipped into the wrong columns."""
    width = len(grid.header)
    check_size(grid.name, rows=len(grid.rows), columns=width)
    named = max(column for column, cell in enumerate(grid.header) if cell) + 1
    uneven = [index for index, row in enumerate(grid.rows) if len(row) != width]
    # Where the last column can be empty, a comma too many need not push anything off the end.
    slack = uneven and grid.delimiter == "," and any(len(row) == width and not row[-1] for row in grid.rows)
    short = []
    for index in uneven:
        row = grid.rows[index]
        if grid.delimiter == " " or (len(row) > width and (any(row[named:]) or (slack and row[width - 1]))):
            raise DatasetError(f"{grid.place(index)} has {len(row)} cells, but the header has {width}. {_cure(grid)}")
        if len(row) < named:
            short.append(grid.lines[index])
        row[width:] = []
        row += [""] * (width - len(row))
    if short and grid.delimiter:
        grid.notes.append(
            f"{grid.name} has fewer cells than columns on {_numbered(grid, short)}. The last columns count as empty."
        )
    used = width
    while used > named and not any(row[used - 1] for row in grid.rows):
        used -= 1
    if used < width:
        for row in (grid.header, *grid.rows):
            del row[used:]


def _wanted_columns(grid: Grid, wanted: Sequence[str]) -> list[int]:
    return list(map(Columns(grid.name, grid.header).one, wanted))


def _cure(grid: Grid) -> str:
    if grid.delimiter == ",":
        return "Put quotes around cells with a comma, such as a decimal comma, or save the table with semicolons."
    if grid.delimiter == " ":
        return "Write NA in empty cells and put quotes around cells with a space, or save the table with commas."
    return f"Name every column, and put quotes around cells that hold {grid.delimiter!r}."


def _leave_out(grid: Grid, indices: Collection[int], reason: str) -> None:
    if not indices:
        return
    gone = set(indices)
    lines = _numbered(grid, [grid.lines[index] for index in sorted(gone)])
    sample = quoted(" ".join(filled(grid.rows[min(gone)])))
    grid.notes.append(f"Left out {lines} of {grid.name}, {reason}: {sample}.")
    grid.rows = [row for index, row in enumerate(grid.rows) if index not in gone]
    grid.lines = [line for index, line in enumerate(grid.lines) if index not in gone]


def _numbered(grid: Grid, lines: list[int]) -> str:
    return f"{grid.unit}{'s' * (len(lines) > 1)} {format_names(lines)}"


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


def _is_summary(rows: list[list[str]], index: int) -> bool:
    """Whether a row is labelled "Total" or the like, as no row above it is."""
    column, label = next((column, cell) for column, cell in enumerate(rows[index]) if cell)
    return bool(_SUMMARY.fullmatch(label)) and all(_cell(row, column) != label for row in rows[:index])
