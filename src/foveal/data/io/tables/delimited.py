"""Tables in text files."""

from collections.abc import Sequence
from pathlib import Path

from foveal.data.io.syntax.rows import DELIMITERS, Row, cut, first_rows, stated_delimiter
from foveal.data.io.tables.body import drop_repeats, fit_rows, take_header, trim_ends
from foveal.data.io.tables.grid import Grid, check_cells, read_rows_text
from foveal.data.io.tables.header import PROBE_ROWS, find_header, usual_width
from foveal.data.io.tables.numbers import looks_numeric
from foveal.data.io.text import decode_start, read_start
from foveal.errors import DatasetError
from foveal.text import printable

_PROBE_CHARACTERS = 2**18


def read_delimited(path: Path, wanted: Sequence[str]) -> Grid:
    name = printable(path)
    text, stated = stated_delimiter(read_rows_text(path, quotes=True))
    top = text[:_PROBE_CHARACTERS]
    delimiter = stated or max(DELIMITERS, key=lambda mark: _fit(first_rows(top, mark, PROBE_ROWS), mark, wanted))
    check_cells(name, text, delimiter)
    grid = Grid(name, [], [], delimiter)
    for line, row in cut(name, text, delimiter):
        grid.lines.append(line)
        grid.rows.append(row)
    titles = take_header(grid, wanted)
    if '"' in text:
        _check_quotes(grid, delimiter)
    drop_repeats(grid, wanted, titles)
    if _has_row_names(grid, text):
        grid.header.insert(0, "")
        grid.notes.append(
            f"{name} has one more cell in each row than in its header. The first is taken for a row name."
        )
    trim_ends(grid, wanted)
    fit_rows(grid)
    return grid


def top_of_delimited(path: Path, wanted: Sequence[str]) -> Grid:
    """The first rows, with the header among them."""
    text, stated = stated_delimiter(decode_start(read_start(path, _PROBE_CHARACTERS)))
    readings = {mark: first_rows(text, mark, PROBE_ROWS) for mark in stated or DELIMITERS}
    # The names are only likely ones, which the words of a title may be too.
    dividing = [mark for mark, rows in readings.items() if rows and usual_width([row for _, row in rows]) > 1]
    delimiter = max(dividing or readings, key=lambda mark: _fit(readings[mark], mark, wanted))
    rows = readings[delimiter]
    return Grid(printable(path), [cells for _, cells in rows], [line for line, _ in rows], delimiter)


def _fit(top: list[Row], delimiter: str, wanted: Sequence[str]) -> tuple[int, bool, bool]:
    """How well a delimiter sets the wanted names apart. Spaces also occur inside cells, so they are the last resort."""
    if not (rows := [row for _, row in top]):
        return 0, False, False
    index, matches = find_header(rows, wanted)
    named, width = len(rows[index]), usual_width(rows)
    divides = named > 1 and width > 1
    return matches, divides and delimiter != " ", divides and abs(named - width) <= 1


def _check_quotes(grid: Grid, delimiter: str) -> None:
    """A cell may hold line breaks, but one that holds a row's worth of cells, with numbers, has swallowed that row."""
    for index, row in enumerate(grid.rows):
        if index + 1 < len(grid.rows) and grid.lines[index + 1] == grid.lines[index] + 1:
            continue
        for cell in row:
            if "\n" in cell and cell.count(delimiter) >= len(grid.header) - 1:
                later = cell.partition("\n")[2].replace("\n", delimiter).split(delimiter)
                if any(looks_numeric(part.strip()) for part in later):
                    raise DatasetError(f"{grid.place(index)}: a quote is left open. Close it, or remove it.")


def _has_row_names(grid: Grid, text: str) -> bool:
    """R's write.table starts each row with a name, quoted or counting from 1, that has no cell in the header."""
    rows = grid.rows
    if any(len(row) != len(grid.header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    names = [row[0] for row in rows]
    if text.split("\n", grid.lines[0])[grid.lines[0] - 1].startswith('"'):
        return len(set(names)) == len(names)
    # Between commas, the extra cell may as well come from a decimal comma.
    return grid.delimiter != "," and names == [str(count + 1) for count in range(len(names))]
