"""Choose the reader for a file of many texts."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.tables.formats import TABLE_SUFFIXES, stored_grid
from foveal.data.io.text import read_start
from foveal.data.layouts.texts.columns import Wanted
from foveal.data.layouts.texts.delimited import delimited_sheet
from foveal.data.layouts.texts.lra import lra_sheet
from foveal.data.layouts.texts.records import JSON_SUFFIXES, json_sheet
from foveal.data.layouts.texts.sheet import PROBE_BYTES, Sheet, under_header
from foveal.errors import DatasetError
from foveal.text import printable


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    open: Callable[[Path, bytes, Wanted, bool], Sheet | None]
    """From a path, its first bytes, the columns, and whether the first rows will do. None for another format's file."""


# Tried in this order, after the formats of tables. What none of them opens is delimited text.
FORMATS = (Format((".tsv",), lra_sheet), Format(JSON_SUFFIXES, json_sheet))

SUFFIXES = (*TABLE_SUFFIXES, *(suffix for each in FORMATS for suffix in each.suffixes))


def open_sheet(path: Path, wanted: Wanted, *, probe: bool = False) -> Sheet:
    """With `probe`, only the first rows are read."""
    # The bare cells, since a table of measurements would take some texts for comments, units or footnotes.
    if grid := stored_grid(path, wanted.likely, top=probe):
        table = under_header(grid.name, "table", zip(grid.lines, grid.rows, strict=True), wanted)
        table.notes[:0], table.uncalculated, table.unit = grid.notes, grid.uncalculated, grid.unit
        return table
    if not os.path.isfile(path):
        raise DatasetError(f"There is no file or folder at {printable(path)}. Check the path.")
    start = read_start(path, PROBE_BYTES)
    sheets = (each.open(path, start, wanted, probe) for each in FORMATS)
    return next(filter(None, sheets), None) or delimited_sheet(path, start, wanted, probe)
