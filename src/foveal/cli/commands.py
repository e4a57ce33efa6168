"""Each command is a call of the library, and the printing of its result. The library loads only when called."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import foveal
from foveal.cli import process
from foveal.cli.comparing import compare
from foveal.cli.destinations import check_folder, require_replaceable, write_receipt
from foveal.cli.finding import find
from foveal.cli.inference import check_model, evaluate, explain, predict, print_scores
from foveal.cli.output import print_json, print_table, to_stderr, to_stdout
from foveal.errors import ConfigError
from foveal.registry import TASKS

if TYPE_CHECKING:
    from foveal.engine.run import Run


def train(**arguments: Any) -> None:
    run = foveal.train(**arguments)
    if not process.number():
        _print_run(run)


def demo(**arguments: Any) -> None:
    from foveal.engine.demo import demo

    _print_run(demo(**arguments))


def _print_run(run: Run) -> None:
    from statistics import fmean, stdev

    from foveal.storage.folder import read_config
    from foveal.tasks.base import headline_split

    task, split = TASKS[read_config(run.folder)["task"]], headline_split(run.scores)
    if run.caution:
        to_stderr(f"Note: {run.caution}")
    if split == "val":
        to_stderr("Note: There is no test split. The validation data also chose the model, so expect less on new data.")
    print_scores(task, split, run.scores[split])
    if baseline := task.format_baseline(run, split):
        to_stdout(baseline)
    metric = task.metric_of(run.scores[split])
    if found := [fold[metric.key] for fold in run.folds or () if fold.get(metric.key) is not None]:
        mean, spread = (metric.show(x) for x in (fmean(found), stdev(found) if found[1:] else 0.0))
        to_stdout(f"Validation {metric.name} over {len(found)} folds: {mean} ± {spread}")
    to_stdout(f"Model:  {run.folder}\nReport: {run.report}")


def import_checkpoint(checkpoint: str, name: str, **arguments: Any) -> None:
    if os.path.isfile(name) and not os.path.exists(checkpoint):
        raise ConfigError(f"The file comes first: foveal import {name} {checkpoint} ...")
    from foveal.engine.importing import import_as_folder

    to_stdout(f"Model: {import_as_folder(checkpoint, name, **arguments)}")


def export(model: str, device: str = "cpu", **arguments: Any) -> None:
    if device not in ("auto", "cpu"):
        raise ConfigError("Export runs on the CPU, and its file on any device. Leave out --device.")
    check_model(model)
    if "out" in arguments:
        check_folder(Path(arguments["out"]).parent)
    from foveal.exporters.export import RowsError

    as_folder = arguments.get("format") == "folder"
    if not as_folder:
        to_stderr("Tracing the model, and checking the result. A deep model takes a few minutes.")
    try:
        written = foveal.export(model, **arguments)
    except RowsError as error:
        if not (sys.stdin and sys.stdin.isatty()):
            raise
        to_stderr(f"{error.reason} Include them? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ConfigError("Nothing was written, since a table's model cannot answer without its rows.") from None
        written = foveal.export(model, **arguments, include_rows=True)
    for path, description, difference in written:
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1e6
        rest = "" if as_folder else f" and {description.name}. Relative error: {difference:.1e}"
        to_stdout(f"Wrote {path} ({size:,.1f} MB){rest}")


def listops(out: str, **arguments: Any) -> None:
    from foveal.data.layouts.texts import write_listops

    paths = [Path(out, f"basic_{split}.tsv") for split in ("train", "val", "test")]  # The published files' names too.
    for path in paths:
        require_replaceable(path, "folder")
    to_stderr("Writing ListOps. The full set takes 700 MB.")
    folder = write_listops(out, **arguments)
    for path in filter(Path.exists, paths):
        write_receipt(path)
    to_stdout(f"Data: {folder}")


def models(as_json: bool = False) -> None:
    from foveal.bench.costs import describe_models, purpose

    rows = [row | {"for": purpose(row["name"])} for row in describe_models()]
    if as_json:
        return print_json(rows)
    cells = [(x["name"], x["for"], f"{x['parameters']:,}", f"{x['tokens']:,}" if x["tokens"] else "any") for x in rows]
    print_table(("name", "for", "trained", "tokens"), cells, text_columns=2)
    to_stderr(
        "\ntrained: parameters that learn, with 1,000 classes (21k: 21,841) and the default backbone.\n"
        "tokens: of an image of 224 pixels a side. A small model's stride follows the data."
    )


def info(as_json: bool = False) -> None:
    facts = foveal.info()
    if as_json:
        return print_json(facts)
    warning = facts.pop("warning")
    for name, value in facts.items():
        to_stdout(f"{name.replace('_', ' '):17}{(', '.join(value) if isinstance(value, list) else value) or 'none'}")
    if warning:
        to_stdout(f"\n{warning}")


def bench(as_json: bool = False, no_runtimes: bool = False, **arguments: Any) -> None:
    from foveal.bench.bench import bench

    rows = bench(runtimes=not no_runtimes, **arguments)
    if as_json:
        return print_json(rows)
    cells = [(r["case"], r["peer"], f"{r['peer_ms']:.2f}", f"{r['ms']:.2f}", f"{r['ratio']:.2f}×") for r in rows]
    print_table(("case", "faster peer", "peer ms", "foveal ms", "speed-up"), cells, text_columns=2)


RUN: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "find": find,
    "explain": explain,
    "compare": compare,
    "import": import_checkpoint,
    "export": export,
    "demo": demo,
    "listops": listops,
    "models": models,
    "info": info,
    "bench": bench,
}
