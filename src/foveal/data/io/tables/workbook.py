"""Tables in Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from foveal.data.io.tables.grid import PREVIEW_ROWS, Grid, as_text, check_size, column_key, find_header, is_typed
from foveal.errors import DatasetError
from foveal.text import format_names, printable

MAX_UNPACKED_BYTES = 256 * 2**20
_MAX_STYLE_BYTES = 32 * 2**20  # Each style takes openpyxl a hundred times its size in memory.
_TOP_CELLS = 2**18


def read_workbook(path: Path, wanted: Sequence[str], top: bool) -> Grid:
    """The cells of the sheet that has most of the columns `wanted`."""
    name = printable(path)
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which do not matter.
            grid = _read_sheet(name, file, wanted, top)
    except (DatasetError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever the zip and XML parsers raise.
        raise DatasetError(
            f"{name} is damaged, or is not an Excel workbook. Save it again as .xlsx or .csv."
        ) from error
    # A sheet has no delimiters to miscount, so a cell past the end of the header is in a column with no name.
    width = max(map(len, grid.rows), default=0)
    check_size(name, rows=len(grid.rows) - 1, columns=width)
    for row in grid.rows:
        row += [""] * (width - len(row))
    return grid


def _read_sheet(name: str, file: IO[bytes], wanted: Sequence[str], top: bool) -> Grid:
    from openpyxl import load_workbook

    has_formulas, stale = _inspect(name, file)
    with closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
        sheet = _choose_sheet(name, book.worksheets, wanted)
        grid = Grid(name if len(book.worksheets) == 1 else f"{name} (sheet {sheet.title!r})", [], [])
        if len(book.worksheets) > 1:
            grid.notes.append(f"Read the sheet {sheet.title!r} of {name}, and none of the others.")
        ambiguous = set()
        for line, cells in _rows(name, sheet, top=top):
            if has_formulas and not top:
                ambiguous |= {(line, column) for column, cell in cells if _lacks_result(cell, stale)}
            if row := _texts(cells):
                grid.rows.append(row)
                grid.lines.append(line)
                grid.typed.update(column for column, cell in cells if is_typed(cell.value))
    if ambiguous:
        with closing(load_workbook(file, read_only=True, keep_links=False)) as book:
            for line, cells in _rows(name, book[sheet.title]):
                grid.uncalculated |= {(line, column) for column, cell in cells if cell.data_type == "f"} & ambiguous
    return grid


def _inspect(name: str, file: IO[bytes]) -> tuple[bool, bool]:
    """Check the limits in the bare XML, which is quick. Say if it has formulas, and if a 0 may be no result."""
    with zipfile.ZipFile(file) as archive:
        # zipfile never unpacks more than the size that a member declares.
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        if sum(sizes.values()) > MAX_UNPACKED_BYTES:
            raise _too_large(name)
        if sizes.get("xl/styles.xml", 0) > _MAX_STYLE_BYTES:
            raise DatasetError(f"{name} is over the limit of 32 MiB of styles. Save the table as .csv.")
        has_formulas = False
        for xml in (archive.read(member) for member in sizes if "worksheets/" in member):
            last = re.match(rb'<row r="(\d{1,18})"', xml[(at := xml.rfind(b"<row ")) : at + 30])
            check_size(name, rows=max(xml.count(b"<row"), int(last[1]) if last else 0) - 2, cells=xml.count(b"<c"))
            has_formulas = has_formulas or any(tag in xml for tag in (b"<f>", b"<f ", b":f>", b":f "))
        # Programs that cannot calculate store no result, or else 0 and a request that Excel calculate on opening.
        stale = has_formulas and re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
    return has_formulas, bool(stale)


def _too_large(name: str) -> DatasetError:
    return DatasetError(
        f"{name} unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**20} MiB. Save the table as .csv."
    )


def _rows(name: str, sheet: Any, *, top: bool = False) -> Iterator[tuple[int, list[tuple[int, Any]]]]:
    """The number of each row, and the column and cell of those that it stores."""
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # Some programs state the wrong size.
    count = characters = 0
    for line, row in enumerate(sheet.iter_rows(), 1):
        if top and (line > PREVIEW_ROWS or count > _TOP_CELLS):
            return
        if row:
            count += len(row)
            cells = [(column, cell) for column, cell in enumerate(row) if cell is not EMPTY_CELL]
            # A text is stored once, however many cells hold it.
            characters += sum(len(cell.value) for _, cell in cells if isinstance(cell.value, str))
            if characters > MAX_UNPACKED_BYTES:
                raise _too_large(name)
            yield line, cells
        if row or line % 1024 == 0:
            check_size(name, rows=line - 1, cells=count)


def _texts(cells: list[tuple[int, Any]]) -> list[str]:
    """Up to the last cell that holds anything. openpyxl leaves in Excel's escape for a carriage return."""
    texts = {column: text for column, cell in cells if (text := as_text(cell.value).replace("_x000D_", "\r").strip())}
    row = [""] * (max(texts, default=-1) + 1)
    for column, text in texts.items():
        row[column] = text
    return row


def _lacks_result(cell: Any, stale: bool) -> bool:
    return cell.data_type == "n" and (cell.value is None or (stale and cell.value == 0))


def _choose_sheet(name: str, sheets: list[Any], wanted: Sequence[str]) -> Any:
    """The sheet with most of the wanted columns. A hidden one loses a tie."""
    if len(sheets) == 1:
        return sheets[0]
    scores = []
    for sheet in sheets:
        rows = [row for _, cells in _rows(name, sheet, top=True) if (row := _texts(cells))]
        scores.append((find_header(rows, wanted)[1] if rows else -1, len(rows) > 1, sheet.sheet_state == "visible"))
    top_score = max(scores)
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == top_score]
    if len(best) > 1 and top_score[0] == len(set(map(column_key, wanted))):
        raise DatasetError(
            f"{name} has these columns on more than one sheet: {format_names(repr(sheet.title) for sheet in best)}. "
            "Hide the others, or save the one to use as a file of its own."
        )
    return best[0]
