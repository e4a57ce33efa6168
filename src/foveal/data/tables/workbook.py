"""Tables in Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import IO, Any

from foveal.data.tables.body import drop_repeats, fit_rows, take_header, trim_ends
from foveal.data.tables.grid import Grid, as_text, check_size
from foveal.data.tables.header import PROBE_ROWS, find_header, key
from foveal.data.text import printable, some
from foveal.errors import DatasetError

MAX_UNPACKED_BYTES = 256 * 2**20


def read_workbook(path: Path, wanted: Sequence[str]) -> Grid:
    name = printable(path)
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which do not matter.
            grid = sheet_grid(name, file, wanted)
    except DatasetError:
        raise
    except Exception as error:  # openpyxl passes on whatever the zip and XML parsers raise.
        raise DatasetError(
            f"{name} is damaged, or is not an Excel workbook. Save it again as .xlsx or .csv."
        ) from error
    drop_repeats(grid, wanted, take_header(grid, wanted))
    trim_ends(grid, wanted)
    fit_rows(grid)
    return grid


def sheet_grid(name: str, file: IO[bytes], wanted: Sequence[str]) -> Grid:
    from openpyxl import load_workbook

    with zipfile.ZipFile(file) as archive:
        # zipfile never unpacks more than the size that a member declares.
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise DatasetError(
                f"{name} unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**20} MiB. Save the table as .csv."
            )
        sheets = (member for member in archive.namelist() if "worksheets/" in member)
        has_formulas = any(re.search(rb"[<:]f[ >]", archive.read(member)) for member in sheets)
        # Programs that cannot calculate store no result, or else 0 and a request that Excel calculate on opening.
        stale = has_formulas and re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))

    with closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
        sheet = choose_sheet(name, book.worksheets, wanted)
        grid = Grid(name if len(book.worksheets) == 1 else f"{name} (sheet {sheet.title!r})", [], [])
        if len(book.worksheets) > 1:
            grid.notes.append(f"Read the sheet {sheet.title!r} of {name}, and none of the others.")
        doubtful = set()
        for line, cells in sheet_rows(name, sheet):
            row = [as_text(cell.value) for cell in cells]
            if has_formulas:
                doubtful |= {(line, column) for column, cell in enumerate(cells) if _lacks_result(cell, bool(stale))}
            if any(row):
                grid.rows.append(row)
                grid.lines.append(line)
    if doubtful:
        with closing(load_workbook(file, read_only=True, keep_links=False)) as book:
            for line, cells in sheet_rows(name, book[sheet.title]):
                formulas = {(line, column) for column, cell in enumerate(cells) if cell.data_type == "f"}
                grid.uncalculated |= formulas & doubtful
    # A sheet has no delimiters to miscount, so a cell past the end of the header is in a column with no name.
    width = max(map(len, grid.rows), default=0)
    check_size(name, rows=len(grid.rows) - 1, columns=width)
    for row in grid.rows:
        row += [""] * (width - len(row))
    return grid


def sheet_rows(name: str, sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs state the wrong size.
    count = 0
    for line, cells in enumerate(sheet.iter_rows(), 1):
        count += len(cells)
        check_size(name, rows=line - 1, cells=count)
        yield line, cells


def _lacks_result(cell: Any, stale: bool) -> bool:
    return cell.data_type == "n" and (cell.value is None or (stale and cell.value == 0))


def choose_sheet(name: str, sheets: list[Any], wanted: Sequence[str]) -> Any:
    """The sheet with most of the wanted columns. A hidden one loses a tie."""
    if len(sheets) == 1:
        return sheets[0]
    scores = []
    for sheet in sheets:
        top = ([as_text(cell.value) for cell in cells] for _, cells in islice(sheet_rows(name, sheet), PROBE_ROWS))
        rows = list(filter(any, top))
        scores.append((find_header(rows, wanted)[1] if rows else -1, len(rows) > 1, sheet.sheet_state == "visible"))
    top_score = max(scores)
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == top_score]
    if len(best) > 1 and top_score[0] == len(set(map(key, wanted))):
        raise DatasetError(
            f"{name} has these columns on more than one sheet: {some(repr(sheet.title) for sheet in best)}. "
            "Hide the others, or save the one to use as a file of its own."
        )
    return best[0]
