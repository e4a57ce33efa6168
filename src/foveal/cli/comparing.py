"""`foveal compare`."""

from __future__ import annotations

import math
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import foveal
from foveal.cli.output import print_json, print_table, to_stderr, to_stdout
from foveal.config.resolve import shown
from foveal.text import format_names, one_line

if TYPE_CHECKING:
    from foveal.tasks.base import Metric

_TEXT_COLUMNS = {"run", "model", "data", "seed"}


def compare(runs: list[str], as_json: bool = False) -> None:
    """In a terminal, what the runs share goes above the table, and columns that do not fit go below it."""
    from foveal.bench.compare import metrics_of

    found = foveal.compare(runs)
    if len({row["data"]["fingerprint"] for row in found}) > 1:
        to_stderr("Note: These runs were made on different data, so their scores may not be comparable.")
    if beaten := [run for row in found for run, saved in zip(row["runs"], row["baseline_saved"], strict=True) if saved]:
        to_stderr(
            f"Note: These runs saved their baseline, and have its scores: {format_names(beaten)}. To compare "
            "methods, train with --adapt.fallback false."
        )
    if as_json:
        return print_json(found)
    metrics = metrics_of(Path(found[0]["runs"][0]))  # All have one task.
    rows, width = [_cells(row, metrics) for row in found], math.inf
    header = list(rows[0])
    if sys.stdout.isatty():
        width = shutil.get_terminal_size().columns
        if shared := [key for key in ("model", "data", "seed") if len({row[key] for row in rows}) == 1]:
            to_stdout("; ".join(f"{key}: {one_line(rows[0][key])}" for key in shared) + "\n")
        if all(row["trained"] == row["parameters"] for row in rows):
            shared.append("trained")
        header = [key for key in header if key not in shared]
    cells = [[row[key] for key in header] for row in rows]
    print_table(header, cells, text_columns=len(_TEXT_COLUMNS.intersection(header)), width=width)


def _cells(row: Mapping[str, Any], metrics: Sequence[Metric]) -> dict[str, str]:
    beaten, count = sum(row["baseline_saved"]), len(row["runs"])
    marks = ["(baseline saved)" if beaten == count else f"(baseline saved in {beaten} of {count})"] * bool(beaten)
    return {
        "run": row["runs"][0] + (f" +{len(row['runs']) - 1}" if row["runs"][1:] else ""),
        "model": " ".join([row["model"], *(f"{key}={shown(value)}" for key, value in row["settings"].items()), *marks]),
        "data": f"{row['data']['name']} {row['split']}",
        "seed": ",".join(map(str, row["seeds"])),
        **{x.name: _score(x, row[x.key], row[f"{x.key}_std"]) for x in metrics},
        "parameters": f"{row['parameters']:,}",
        "trained": f"{row['trained_parameters']:,}",
        "MMACs": f"{row['macs'] / 1e6:,.1f}",
        "latency": f"{row['latency_ms']:.1f} ms",
    }


def _score(metric: Metric, mean: float | None, spread: float | None) -> str:
    if mean is None:
        return "-"
    return metric.show(mean) + ("" if spread is None else f" ± {metric.show(spread).removesuffix('%')}")
