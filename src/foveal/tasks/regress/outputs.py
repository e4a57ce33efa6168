"""A table of queries with its estimates, as lines, CSV or Parquet."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.data.io.tables import Table
from foveal.data.modalities.tables.points import Columns
from foveal.errors import ConfigError
from foveal.tasks.output import Result, csv_file
from foveal.tasks.regress.estimates import NAMES

_CHUNK = 2**14


class Answered(NamedTuple):
    table: Table
    figures: np.ndarray  # A row for each of `NAMES`.

    def results(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self.table), _CHUNK):
            own = self.table.lines[start : start + _CHUNK], self.figures[:, start : start + _CHUNK].T.tolist()
            yield from (result(f"{self.table.name}:{line}", figures) for line, figures in zip(*own, strict=True))


def result(name: object, figures: Sequence[float]) -> dict[str, Any]:
    return {"input": name, **{key: x if x == x else None for key, x in zip(NAMES, figures, strict=True)}}


def cells(result: Result) -> list[str]:
    """Each has as many places as the standard deviation's six digits reach, but a smaller one keeps its own six."""
    if result["mean"] is None:
        return [""] * len(NAMES)
    places = 5 - int(f"{result['std']:.5e}".partition("e")[2] or 0)
    figures = [result[name] for name in NAMES]
    return [f"{round(x, places) if abs(x) > result['std'] else float(f'{x:.6g}'):.15g}" for x in figures]


def _new_names(answered: Sequence[Answered]) -> list[str]:
    first, names = answered[0].table, list(NAMES)
    for table, _ in answered:
        if (table.header, table.decimal_comma) != (first.header, first.decimal_comma):
            raise ConfigError(f"{table.name} is laid out unlike {first.name}. Give each its own --out, or use .jsonl.")
    while any(map(first.has, names[:2])):
        names[:2] = f"predicted_{names[0]}", f"predicted_{names[1]}"
    while any(map(first.has, names[2:])):
        names[2:] = f"predicted_{names[2]}", f"predicted_{names[3]}"
    return names


def write_csv(answered: Sequence[Answered], path: Path) -> None:
    """The query table as it came, in its own dialect, with more columns."""
    first = answered[0].table
    delimiter, mark = first.delimiter.replace(" ", "\t"), "," if first.decimal_comma else "."
    with open(path, "wb") as file:
        file.write(csv_file([[*first.header, *_new_names(answered)]], delimiter))
        for own in answered:
            results = own.results()
            for batch in own.table.batches():
                rows = ([*row, *(x.replace(".", mark) for x in cells(next(results)))] for row in batch)
                file.write(csv_file(rows, delimiter).removeprefix(codecs.BOM_UTF8))


def write_parquet(columns: Columns, answered: Sequence[Answered], path: Path) -> None:
    """Columns from Parquet keep their types. Of any other table, those that the model reads get theirs."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    names, writer = _new_names(answered), None
    with ExitStack() as stack:
        for table, figures in answered:
            own = table.as_arrow(columns.inputs, day_first=columns.day_first)
            for name, values in zip(names, figures, strict=True):
                own = own.append_column(name, pa.array(values, from_pandas=True))
            writer = writer or stack.enter_context(ParquetWriter(path, own.schema))
            if not own.schema.equals(writer.schema):
                raise ConfigError(
                    f"{table.name} has other types than {answered[0].table.name}. Give each its own --out."
                )
            writer.write_table(own)
