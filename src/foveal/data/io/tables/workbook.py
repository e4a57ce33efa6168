"""Tables in workbooks: .xlsx, .xlsm, .xls and .ods."""

import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveal.data.io.delimited import Row
from foveal.data.io.tables.grid import (
    PREVIEW_ROWS,
    UNCALCULATED,
    Grid,
    check_size,
    column_key,
    find_header,
    stored_rows,
)
from foveal.data.io.text import read_bytes
from foveal.errors import DatasetError
from foveal.text import format_names, printable

MAX_UNPACKED_BYTES = 256 * 2**20

_ROW, _COLUMN = rb"""\sr\s*=\s*["'][A-Za-z]*(\d{1,18})""", rb"""\sr\s*=\s*["']([A-Za-z]{1,9})\d"""
_ODS_TAG = re.compile(rb"<table:(?:covered-)?table(-row|-cell)?(?![\w-])([^<>]*+)")
_ODS_REPEATED = re.compile(rb"""-repeated\s*=\s*["'](\d{1,18})""")
_CELL = rb"""<(?:\w+:)?c\s(?:[^<>]*?\s)?r=["']([A-Za-z]{1,9})(\d{1,18})["'][^<>]*+(?<!/)>"""
_FORMULA = rb"\s*<(?:\w+:)?f\b[^<>]*+(?:(?<=/)>|>[^<]*+</[\w:]+>)\s*(?:<(?:\w+:)?v\b[^<>]*+>([^<]*+))?"


def read_workbook(path: Path, wanted: Sequence[str], top: bool) -> Grid:
    """The cells of the sheet that has most of the columns `wanted`."""
    name, raw = printable(path), read_bytes(path, limit=MAX_UNPACKED_BYTES, what="a workbook")
    try:
        return _read_sheet(name, raw, wanted, top)
    except (DatasetError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in calamine is no Exception.
        raise DatasetError(
            f"{name} is damaged, has a password or is not a workbook: {str(error)[:200]}. Save it again, or as .csv."
        ) from error


def _read_sheet(name: str, raw: bytes, wanted: Sequence[str], top: bool) -> Grid:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    members = _unpacked(name, raw) if raw.startswith(b"PK") else {}
    with CalamineWorkbook.from_filelike(io.BytesIO(raw)) as book:
        titles = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        scores, best = {}, None
        for title in titles:
            sheet = book.get_sheet_by_name(title.name, load_merged_cells=False)
            first = [cells for _, cells in _rows(name, sheet, top=True)] if len(titles) > 1 else []
            is_shown = title.visible == SheetVisibleEnum.Visible  # A hidden sheet loses a tie.
            scores[title.name] = find_header(first, wanted)[1] if first else -1, len(first) > 1, is_shown
            if best is None or scores[title.name] > scores[best.name]:
                best = sheet
    if best is None:
        raise ValueError("it has no worksheet")
    rivals = [title for title, score in scores.items() if score == scores[best.name]]
    if len(rivals) > 1 and scores[best.name][0] == len(set(map(column_key, wanted))):
        raise DatasetError(
            f"{name} has these columns on more than one sheet: {format_names(map(repr, rivals))}. "
            "Hide the others, or save the one to use as a file of its own."
        )
    rows = _rows(name, best, top=top)
    if not top and "xl/workbook.xml" in members:
        by_line = dict(rows)
        for line, column in _uncalculated(members, best.name):
            if cells := by_line.get(line):
                cells += [""] * (column + 1 - len(cells))
                cells[column] = UNCALCULATED
    if len(titles) == 1:
        return Grid(name, rows)
    note = f"Read the sheet {best.name!r} of {name}, and none of the others."
    return Grid(f"{name} (sheet {best.name!r})", rows, notes=[note])


def _unpacked(name: str, raw: bytes) -> dict[str, bytes]:
    """The archive's sheets and their index, within the limits. calamine fills the whole rectangle around the cells."""
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        # zipfile never unpacks more than the size that a member declares.
        _check_bytes(name, sum(member.file_size for member in archive.infolist()))
        if "content.xml" in archive.namelist():
            _check_ods(name, archive.read("content.xml"))
        members = {x: archive.read(x) for x in archive.namelist() if "worksheets/" in x or "workbook.xml" in x}
    for xml in members.values():
        check_size(name, cells=xml.count(b"<c"))
        rows = max(map(int, set(re.findall(_ROW, xml))), default=0)
        check_size(name, rows=rows - 1, columns=max(map(_column, set(re.findall(_COLUMN, xml))), default=0))
    return members


def _check_ods(name: str, xml: bytes) -> None:
    """One tag may stand for a million rows or cells. Those that are empty and at the end take no memory."""
    cells = rows = columns = height = width = 0
    for found in _ODS_TAG.finditer(xml):
        count = int(repeated[1]) if (repeated := _ODS_REPEATED.search(found[2])) else 1
        if not found[1]:
            cells, rows, height, width = cells + height * width, 0, 0, 0
        elif found[1] == b"-row":
            rows, columns = rows + count, 0
        else:
            columns += count
            if b"value" in found[2] or b"formula" in found[2]:
                height, width = rows, max(width, columns)
    check_size(name, cells=cells + height * width)


def _check_bytes(name: str, count: int) -> None:
    if count > MAX_UNPACKED_BYTES:
        raise DatasetError(
            f"{name} unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**20} MiB. Save the table as .csv."
        )


def _column(letters: bytes) -> int:
    """Counted from 1."""
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters.upper())))


def _rows(name: str, sheet: Any, *, top: bool) -> list[Row]:
    last_row, last_column = sheet.end or (0, 0)
    check_size(name, rows=last_row, columns=last_column + 1)
    stored = sheet.to_python(skip_empty_area=False, nrows=PREVIEW_ROWS if top else None, preserve_errors=True)
    # An error, such as #DIV/0!, has its text as its value.
    rows = list(stored_rows([getattr(cell, "value", cell) for cell in cells] for cells in stored))
    _check_bytes(name, sum(len(cell) for _, cells in rows for cell in cells))  # A text is stored once for many cells.
    return rows


def _uncalculated(members: dict[str, bytes], title: str) -> set[tuple[int, int]]:
    """The line and column of formulas with no result, which calamine gives as empty cells.

    Programs that cannot calculate store no result, or else 0 and a request that Excel calculate on opening.
    """
    from defusedxml.ElementTree import fromstring

    book, links = members["xl/workbook.xml"], fromstring(members["xl/_rels/workbook.xml.rels"])
    sheet = next(sheet for sheet in fromstring(book).iterfind(".//{*}sheet") if sheet.get("name") == title)
    link = next(value for key, value in sheet.attrib.items() if key.endswith("}id"))
    target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
    xml = next((xml for member, xml in members.items() if f"/{member}".endswith(target)), b"")
    if not re.search(rb"[<:]f[\s>/]", xml):
        return set()
    absent = (None, b"", b"0") if re.search(rb'fullCalcOnLoad="(1|true)"', book) else (None, b"")
    formulas = (found for found in re.finditer(_CELL + _FORMULA, xml) if b't="str"' not in found[0])
    return {(int(found[2]), _column(found[1]) - 1) for found in formulas if found[3] in absent}
