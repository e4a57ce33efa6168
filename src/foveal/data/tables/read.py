"""Choose the reader for a table."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveal.data.tables.delimited import read_delimited
from foveal.data.tables.grid import Grid
from foveal.data.tables.memory import read_memory
from foveal.data.tables.table import Table
from foveal.data.tables.workbook import read_workbook
from foveal.data.text import printable
from foveal.errors import DatasetError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".xlsx", ".xlsm")

_OTHER_SUFFIXES = (".ods", ".numbers", ".xlsb", ".parquet", ".feather", ".json", ".geojson", ".shp", ".dbf", ".gpkg")
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_table(source: Any, wanted: Sequence[str]) -> Table:
    """Read a table that must have the columns `wanted`.

    Args:
        source: A path, a pandas DataFrame, or a mapping from column names to sequences.
        wanted: Besides being checked, these names single out the header row, the delimiter and the worksheet.
    """
    is_path = isinstance(source, str | os.PathLike)
    return Table(_read_file(Path(source), wanted) if is_path else read_memory(source), wanted)


def _read_file(path: Path, wanted: Sequence[str]) -> Grid:
    name, suffix = printable(path), path.suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise DatasetError(f"{name}: {suffix} files cannot be read. Save the table as .csv or .xlsx.")
    if suffix in (".zip", ".gz", ".bz2", ".xz"):
        raise DatasetError(f"{name} is compressed. Unpack it, and give the table inside.")
    # The contents decide, since many programs export text under the name .xls.
    start = b""
    if os.path.isfile(path):  # A pipe can be read only once.
        with contextlib.suppress(OSError), open(path, "rb") as file:  # Reading the text reports the error.
            start = file.read(4)
    if start == _OLD_OFFICE:
        raise DatasetError(f"{name} is an old .xls workbook, or has a password. Save it as .csv, or .xlsx with none.")
    return read_workbook(path, wanted) if start == _ZIP else read_delimited(path, wanted)
