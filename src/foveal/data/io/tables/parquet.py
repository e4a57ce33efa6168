"""Tables in Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from foveal.data.io.delimited import Row
from foveal.data.io.tables.grid import PREVIEW_ROWS, Grid, as_text, check_size, stored_rows
from foveal.errors import DatasetError
from foveal.text import printable

MAX_UNPACKED_BYTES = 2**30


def read_parquet(path: Path, wanted: Sequence[str], top: bool) -> Grid:
    def stored() -> Any:
        from pyarrow.parquet import ParquetFile

        with open(path, "rb") as stream, ParquetFile(stream) as file:
            return file.read(_names(file)).replace_schema_metadata()

    rows = _rows(path, printable(path))
    return Grid(printable(path), rows, header=next(rows)[1], stored=stored)


def _names(file: Any) -> list[str]:
    """pandas stores an index with no name, which is no data."""
    return [column for column in file.schema_arrow.names if not column.startswith("__index_level_")]


def _rows(path: Path, name: str) -> Iterator[Row]:
    """The names of the columns are row 0."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with open(path, "rb") as stream, ParquetFile(stream) as file:
            header = _names(file)
            check_size(name, rows=file.metadata.num_rows, columns=len(header))
            _check_bytes(name, sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)))
            yield 0, list(map(as_text, header))
            size, line = 0, 1
            for batch in file.iter_batches(PREVIEW_ROWS, columns=header):
                _check_bytes(name, size := size + batch.nbytes)  # A text is stored once, however many cells hold it.
                yield from stored_rows(zip(*map(_values, batch.columns), strict=True), line)
                line += len(batch)
    except DatasetError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DatasetError(f"{name} is damaged, or is not Parquet: {str(error)[:200]} Write it again.") from error


def _values(column: Any) -> list[Any]:
    """A float32 as the decimal that it was made from, so that 15.3 is not 15.300000190734863."""
    return (column.cast("string").cast("float64") if column.type == "float32" else column).to_pylist()


def _check_bytes(name: str, count: int) -> None:
    if count > MAX_UNPACKED_BYTES:
        raise DatasetError(
            f"{name} unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**20:,} MiB. Give a part of it."
        )
