"""The formats that store a table's cells, as opposed to delimited text. Measurements, series and texts use them all."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.tables.grid import Grid
from foveal.data.io.tables.workbook import read_workbook
from foveal.data.io.text import read_start
from foveal.errors import DatasetError
from foveal.text import printable


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    start: bytes  # Of every such file. The contents decide, since many programs export text under the name .xls.
    read: Callable[[Path, Sequence[str], bool], Grid]
    """From a path, the likely names of columns, and whether the first rows will do. The header is one of the rows."""


FORMATS = (Format((".xlsx", ".xlsm"), b"PK\x03\x04", read_workbook),)

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", *(suffix for each in FORMATS for suffix in each.suffixes))

_ARCHIVES = (".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".zst", ".7z")
_FOREIGN = (
    *(".ods", ".numbers", ".xlsb", ".parquet", ".arrow", ".feather", ".pkl", ".pickle", ".pdf", ".docx"),
    *(".geojson", ".shp", ".dbf", ".gpkg"),
)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"


def stored_grid(path: Path, wanted: Sequence[str], *, top: bool = False) -> Grid | None:
    """The cells of a file in one of `FORMATS`, or None if it may be text."""
    name, suffix, start = printable(path), path.suffix.lower(), read_start(path, 16)
    if suffix in _ARCHIVES:
        raise DatasetError(f"{name} is compressed, or an archive. Unpack it, and give what is inside.")
    if suffix in _FOREIGN and suffix not in TABLE_SUFFIXES:
        raise not_read(path)
    if start.startswith(_OLD_OFFICE):
        raise DatasetError(f"{name} is an old .xls workbook, or has a password. Save it as .csv, or .xlsx with none.")
    return next((each.read(path, wanted, top) for each in FORMATS if start.startswith(each.start)), None)


def not_read(path: Path) -> DatasetError:
    return DatasetError(f"{printable(path)}: {path.suffix} files cannot be read. Save the table as .csv or .xlsx.")
