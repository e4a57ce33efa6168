"""What the commands print and write for a table's model."""

from __future__ import annotations

import csv
import io
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.cli.output import inert, json_line, results_json, to_stderr, to_stdout
from foveal.data.text import counted, figure
from foveal.errors import ConfigError

if TYPE_CHECKING:
    from foveal.data.tables import Table
    from foveal.runs.tables.predictor import TablePredictor

Answered = tuple["Table", list[dict[str, Any]]]


def error_line(split: str, scores: Mapping[str, Any]) -> str:
    name = {"test": "Test RMSE", "val": "Validation RMSE", "train": "Training RMSE"}.get(split, "RMSE")
    share = "" if scores["r2"] is None else f", R² {scores['r2']:.2f}"
    return (
        f"{name}: {figure(scores['rmse'])} (mean absolute error {figure(scores['mae'])}{share}, "
        f"n = {scores['count']:,}); 90% intervals hold {scores['coverage_90']:.1%}"
    )


def predict(predictor: TablePredictor, inputs: Sequence[str], out: str | None, as_json: bool, **options: Any) -> None:
    from foveal.runs.files import write_bytes

    answered = predictor._answered([_query(source) for source in inputs], **options)
    results = [result for _, own in answered for result in own]
    if out is not None:
        content = _csv(answered) if out.lower().endswith(".csv") else results_json(results, out, as_json)
        write_bytes(Path(out), content)
        to_stderr(f"Wrote {counted(len(results), 'prediction')} to {out}.")
    elif as_json:
        sys.stdout.writelines(map(json_line, results))
    else:
        for result in results:
            to_stdout("\t".join([result["input"], *_cells(result)]))


def explain(predictor: TablePredictor, source: str, out: str, **options: Any) -> None:
    from foveal.runs.files import write_bytes

    query = _query(source)
    name = f"{Path(source).stem}-row{options.get('row', 1)}" if query is source else "query"
    path, content = Path(out, f"{name}.png"), io.BytesIO()
    predictor.explain(query, **options).save(content, "PNG")
    if path.exists():
        to_stderr(f"Replacing {path}.")
    write_bytes(path, content.getvalue())
    to_stdout(path)


def _query(source: str) -> str | dict[str, list[str]]:
    """A file, or the one row that x=1.5,y=2 stands for."""
    if "=" not in source or Path(source).exists():
        return source
    parts = [part.partition("=") for part in source.split(",")]
    cells = {name: [cell] for name, equals, cell in parts if equals}
    if len(cells) < len(parts):
        raise ConfigError(f"{source} is no file. For one query, name each column once, as in x=1500.5,y=2.")
    return cells


def _cells(result: Mapping[str, Any]) -> list[str]:
    """The mean has as many places as the deviation's six digits reach."""
    if result["mean"] is None:
        return ["", ""]
    std = float(f"{result['std']:.6g}")
    return [f"{round(result['mean'], 5 - int(f'{std:e}'.partition('e')[2])):.15g}", f"{std:.15g}"]


def _csv(answered: Sequence[Answered]) -> bytes:
    """The query table as it came, in its own dialect, with two more columns."""
    first, text = answered[0][0], io.StringIO()
    names = "mean", "std"
    while any(map(first.has, names)):
        names = f"predicted_{names[0]}", f"predicted_{names[1]}"
    writer = csv.writer(text, delimiter=first.delimiter.replace(" ", "\t"))
    writer.writerow([*map(inert, first.header), *names])
    for table, results in answered:
        if (table.header, table.decimal_comma) != (first.header, first.decimal_comma):
            raise ConfigError(f"{table.name} is laid out unlike {first.name}. Give each its own --out, or use .jsonl.")
        for row, result in zip(table.rows, results, strict=True):
            own = [cell.replace(".", ",") if table.decimal_comma else cell for cell in _cells(result)]
            writer.writerow([*map(inert, row), *own])
    return text.getvalue().encode("utf-8-sig")
