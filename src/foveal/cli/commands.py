"""Each command is a call of the library, and the printing of its result. The library loads only when called."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import foveal
from foveal.cli.output import accuracy_line, json_line, percent, predictions_csv, print_table, to_stderr, to_stdout
from foveal.data.text import counted
from foveal.errors import ConfigError

if TYPE_CHECKING:
    from foveal.runs.results import Run


def _print_run(run: Run) -> None:
    from foveal.runs.results import headline_split

    split = headline_split(run.scores)
    if run.caution:
        to_stderr(f"Note: {run.caution}")
    if split == "val":
        to_stderr(
            "Note: There is no test split. The validation images also chose the model, so expect less on new ones."
        )
    to_stdout(accuracy_line(split, run.scores[split]))
    if run.probe:
        to_stdout(f"Linear probe:  {run.probe[split]['accuracy']:.1%} on the same images")
    to_stdout(f"Model:  {run.folder}\nReport: {run.report}")


def train(**arguments: Any) -> None:
    _print_run(foveal.train(**arguments))


def demo(**arguments: Any) -> None:
    _print_run(foveal.demo(**arguments))


def evaluate(
    model: str, device: str = "auto", backbone: str | None = None, as_json: bool = False, **arguments: Any
) -> None:
    scores = foveal.load(model, device=device, backbone=backbone).evaluate(**arguments)
    if as_json:
        sys.stdout.write(json_line(scores))
        return
    rows = [
        (row["label"], f"{row['count']:,}", *(percent(row[key]) for key in ("recall", "precision", "f1")))
        for row in scores["classes"]
        if row["count"] or row["precision"] is not None
    ]
    print_table(("class", "images", "recall", "precision", "F1"), rows)
    to_stdout(f"\n{accuracy_line(scores['split'], scores)}")


def predict(
    model: str,
    inputs: list[str],
    as_json: bool = False,
    out: str | None = None,
    top_k: int = 1,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    **place: Any,
) -> None:
    from foveal.runs.console import Console
    from foveal.runs.files import write_bytes

    suffix = Path(out or "").suffix.lower()
    if out is not None and suffix not in ((".json", ".jsonl") if as_json else (".csv", ".json", ".jsonl")):
        raise ConfigError(f"--out must end in {'' if as_json else '.csv, '}.jsonl or .json; got {out}.")
    if out is not None and Path(out).exists() and not overwrite:
        raise ConfigError(f"{out} already exists. Choose another --out, or pass --overwrite to replace it.")
    results = foveal.load(model, **place)._predictions(inputs, top_k, skip_unreadable, Console())
    if out is None:
        for result in results:
            guesses = "\t".join(f"{guess['label']}\t{guess['score']:.3f}" for guess in result.get("top", [result]))
            sys.stdout.write(json_line(result)) if as_json else to_stdout(f"{result['input']}\t{guesses}")
        return
    done: list[dict[str, Any]] = []
    try:
        done.extend(results)
    finally:  # An unreadable image, or Ctrl-C, does not cost the results so far.
        if done:
            # With --json, a file holds what would have been printed.
            lines = [done] if suffix == ".json" and not as_json else done
            write_bytes(
                Path(out), predictions_csv(done) if suffix == ".csv" else "".join(map(json_line, lines)).encode()
            )
            to_stderr(f"Wrote {counted(len(done), 'prediction')} to {out}.")


def explain(model: str, image: str, layer: int | None = None, out: str = "explain", **place: Any) -> None:
    from foveal.runs.files import write_bytes

    predictor, source = foveal.load(model, **place), Path(image).absolute()
    pictures = predictor.explain(image, layer=layer)
    for result in predictor.predict(image) if predictor.classes else ():
        to_stderr(f"Predicted {result['label']} ({result['score']:.3f}).")
    for index, picture in pictures.items():
        # With the folder's name, since cats/1.jpg and dogs/1.jpg are both common.
        path, content = Path(out, f"{source.parent.name}-{source.stem}-layer{index}.png"), io.BytesIO()
        picture.save(content, "PNG")
        if path.exists():
            to_stderr(f"Replacing {path}.")
        write_bytes(path, content.getvalue())
        to_stdout(path)


def compare(runs: list[str], as_json: bool = False) -> None:
    rows = foveal.compare(runs)
    if len({row["data"]["fingerprint"] for row in rows}) > 1:
        to_stderr("Note: These runs were made on different data, so their scores may not be comparable.")
    if as_json:
        sys.stdout.write(json_line(rows))
        return
    header = "run", "model", "data", "seed", "accuracy", "mean recall", "parameters", "trained", "MMACs", "latency"
    cells = [
        (
            row["runs"][0] + (f" +{len(row['runs']) - 1}" if row["runs"][1:] else ""),
            " ".join([row["model"], *(f"{key}={value}" for key, value in row["settings"].items())]),
            f"{row['data']['name']} {row['split']}",
            ",".join(map(str, row["seeds"])),
            *(percent(row[key], row[f"{key}_std"]) for key in ("accuracy", "mean_recall")),
            *(f"{row[key]:,}" for key in ("parameters", "trained_parameters")),
            f"{row['macs'] / 1e6:,.1f}",
            f"{row['latency_ms']:.1f} ms",
        )
        for row in rows
    ]
    print_table(header, cells, text_columns=3)


def import_checkpoint(**arguments: Any) -> None:
    from foveal.runs.importing import import_as_folder

    to_stdout(f"Model: {import_as_folder(**arguments)}")


def models(as_json: bool = False) -> None:
    from foveal.runs.costs import describe_models

    rows = describe_models()
    if as_json:
        sys.stdout.write(json_line(rows))
        return
    cells = [(row["name"], f"{row['parameters']:,}", f"{row['tokens']:,}") for row in rows]
    print_table(("name", "parameters", "tokens"), cells)
    to_stderr(
        "Counts are of trained parameters, for 1,000 classes at 224². The first six adapt a pretrained --backbone, "
        "here dinov2-small.\nThe next four are small models that `train` fits to the data."
    )


def info(as_json: bool = False) -> None:
    facts = foveal.info()
    if as_json:
        sys.stdout.write(json_line(facts))
        return
    warning = facts.pop("warning")
    for name, value in facts.items():
        to_stdout(f"{name.replace('_', ' '):17}{(', '.join(value) if isinstance(value, list) else value) or 'none'}")
    if warning:
        to_stdout(f"\n{warning}")


def bench(as_json: bool = False, **arguments: Any) -> None:
    rows = foveal.bench(**arguments)
    if as_json:
        sys.stdout.write(json_line(rows))
        return
    cells = [(r["case"], r["peer"], f"{r['peer_ms']:.1f}", f"{r['ms']:.1f}", f"{r['ratio']:.2f}×") for r in rows]
    print_table(("case", "faster peer", "peer ms", "foveal ms", "speed-up"), cells, text_columns=2)


RUN: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "explain": explain,
    "compare": compare,
    "import": import_checkpoint,
    "demo": demo,
    "models": models,
    "info": info,
    "bench": bench,
}
