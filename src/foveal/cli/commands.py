"""Each command is a call of the library, and the printing of its result. The library loads only when called."""

from __future__ import annotations

import io
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import foveal
from foveal.cli import completing, exporting, finding, items, segments, tables
from foveal.cli.output import (
    accuracy_line,
    json_line,
    percent,
    predictions_csv,
    print_table,
    process_number,
    recall_lines,
    results_json,
    to_stderr,
    to_stdout,
)
from foveal.data.text import counted, figure
from foveal.errors import ConfigError

if TYPE_CHECKING:
    from foveal.runs.run import Run

_LOADING = "device", "backbone", "image_size", "text_encoder"
_OF_TABLES, _OF_TEXTS = {"context", "row", "day_first"}, {"text", "texts", "query"}
_OF_BOXES = {"unseen", "draws", "absent", "tile"}
_OF_OTHERS = {"context", "texts", "query"} | _OF_BOXES
_READING = {"series": {"target", "series_id", "series_time", "day_first"}, "text": {"target", "text_columns"}}
_FLAGS = {
    "day_first": "table.day-first",
    "series_id": "series.id",
    "series_time": "series.time",
    "text_columns": "text.columns",
}
# By a predictor's kind of input if it says, and otherwise by its task.
_FOREIGN = {
    "classify": ("images", _OF_TABLES | _OF_TEXTS | _OF_BOXES),
    "match": ("images and texts", _OF_TABLES | _OF_BOXES),
    "detect": ("boxes", _OF_TABLES | _OF_TEXTS),
    "regress": ("a table", {"top_k", "skip_unreadable", "layer"} | _OF_TEXTS | _OF_BOXES),
    "complete": ("image completion", _OF_TABLES | _OF_TEXTS | _OF_BOXES | {"top_k"}),
    "images": ("images with masks", _OF_OTHERS | {"top_k", "row", "text"}),
    "clouds": ("point clouds", _OF_OTHERS | {"text"}),
    "series": ("series", _OF_OTHERS | {"skip_unreadable", "text"}),
    "text": ("texts", _OF_OTHERS | {"skip_unreadable"}),
}
_SCORE_NAMES = {
    "miou": "mIoU",
    "accuracy": "accuracy",
    "mean_recall": "mean recall",
    "rmse": "RMSE",
    "log_likelihood": "log-likelihood",
    "unseen_log_likelihood": "on unseen classes",
    "coverage_90": "within 90%",
    "image_to_text_recall_at_10": "image→text R@10",
    "text_to_image_recall_at_10": "text→image R@10",
    "seen_ap50": "seen AP50",
    "unseen_ap50": "unseen AP50",
}


def _score_lines(split: str, scores: dict[str, Any]) -> str:
    by_key = {"baseline_log_likelihood": completing.likelihood_lines, "rmse": tables.error_line, "chance": recall_lines}
    by_key |= {"ap50": finding.ap_lines, "miou": segments.miou_line, "accuracy": accuracy_line}
    return next(lines for key, lines in by_key.items() if key in scores)(split, scores)


def _print_run(run: Run) -> None:
    from foveal.runs.run import headline_split

    split = headline_split(run.scores)
    if run.caution:
        to_stderr(f"Note: {run.caution}")
    if split == "val":
        to_stderr("Note: There is no test split. The validation data also chose the model, so expect less on new data.")
    to_stdout(_score_lines(split, run.scores[split]))
    if run.neighbours:
        to_stdout(f"Nearest neighbours: {figure(run.neighbours[split])} on the same rows")
    if run.probe:
        to_stdout(f"Linear probe:  {run.probe[split]['accuracy']:.1%} on the same images")
    to_stdout(f"Model:  {run.folder}\nReport: {run.report}")


def _open(model: str, arguments: dict[str, Any]) -> Any:
    """Takes the predictor's own flags out of `arguments`, and checks the others."""
    predictor = foveal.load(model, **{key: arguments.pop(key) for key in _LOADING if key in arguments})
    if predictor.task == "query":
        predictor.predict()  # It says why it cannot.
    reads = getattr(predictor, "kind", predictor.task)
    if own := {key: arguments.pop(key) for key in _READING.get(reads, ()) if key in arguments}:
        predictor._read_with(**own)
    kind, foreign = _FOREIGN[reads]
    others = _READING["series"] | _READING["text"] | (set() if reads == "complete" else {"share"})
    for key in arguments.keys() & (foreign | others - {"day_first"} if reads == "regress" else foreign | others):
        flag = _FLAGS.get(key, key.replace("_", "-"))
        raise ConfigError(f"{model} is a model of {kind}, so --{flag} does not apply. Leave it out.")
    return predictor


def train(**arguments: Any) -> None:
    run = foveal.train(**arguments)
    if process_number() in (None, 0):
        _print_run(run)


def demo(**arguments: Any) -> None:
    _print_run(foveal.demo(**arguments))


def evaluate(model: str, as_json: bool = False, **arguments: Any) -> None:
    predictor = _open(model, arguments)
    scores = predictor.evaluate(**arguments)
    if predictor.task == "detect" and not as_json:
        finding.print_classes(scores)
    if predictor.task == "segment" and not as_json:
        segments.print_classes(scores)
    if as_json or predictor.task != "classify":
        sys.stdout.write(json_line(scores) if as_json else _score_lines(scores["split"], scores) + "\n")
        return
    rows = [
        (row["label"], f"{row['count']:,}", *(percent(row[key]) for key in ("recall", "precision", "f1")))
        for row in scores["classes"]
        if row["count"] or row["precision"] is not None
    ]
    print_table(("class", "count" if hasattr(predictor, "kind") else "images", "recall", "precision", "F1"), rows)
    to_stdout(f"\n{accuracy_line(scores['split'], scores)}")


def predict(
    model: str,
    inputs: Sequence[str] = (),
    as_json: bool = False,
    out: str | None = None,
    overwrite: bool = False,
    **arguments: Any,
) -> None:
    from foveal.runs.console import Console
    from foveal.runs.files import write_bytes

    predictor, suffix = _open(model, arguments), Path(out or "").suffix.lower()
    kind = getattr(predictor, "kind", None)
    to_folder = (
        predictor.task in ("segment", "complete") and kind != "series" and suffix not in segments.RESULT_SUFFIXES
    )
    if out is not None and not (to_folder and not suffix.startswith((".png", ".jp", ".ply"))):
        if suffix not in ((".json", ".jsonl") if as_json else (".csv", ".json", ".jsonl")):
            wanted = "be a folder, or end" if to_folder else "end"
            raise ConfigError(f"--out must {wanted} in {'' if as_json else '.csv, '}.jsonl or .json; got {out}.")
        if Path(out).exists() and not overwrite:
            raise ConfigError(f"{out} already exists. Choose another --out, or pass --overwrite to replace it.")
    if not inputs and not (kind == "text" and "text" in arguments):
        raise ConfigError(
            f"Give the files or folders to predict on{', or --text' * (kind == 'text')}. See `foveal predict --help`."
        )
    if predictor.task == "complete":
        return completing.predict(predictor, inputs, out, as_json, overwrite, **arguments)
    if predictor.task == "segment":
        if "top_k" in arguments:
            raise ConfigError("--top-k is for one label of the whole input. Leave it out.")
        return segments.predict(
            predictor, inputs, out, as_json, overwrite=overwrite, skip="skip_unreadable" in arguments
        )
    if kind:
        inputs = items.sources(predictor, inputs, arguments.get("text", ()))
    if predictor.task == "regress":
        return tables.predict(predictor, inputs, out, as_json, **arguments)
    if predictor.task == "detect":
        predictor.predict()  # It names the command to use.
    matching = predictor.task == "match"
    asked = inputs, arguments.get("top_k", 10 if matching else 1), "skip_unreadable" in arguments, Console()
    results = _matches(predictor, asked, arguments) if matching else predictor._predictions(*asked)
    results = (result for _, result in results) if kind else results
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
            write_bytes(Path(out), predictions_csv(done) if suffix == ".csv" else results_json(done, out, as_json))
            to_stderr(f"Wrote {counted(len(done), 'prediction')} to {out}.")


def _matches(predictor: Any, asked: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
    from foveal.data.captions import has_captions, read_captions, read_texts

    texts, file = arguments.get("text", []), arguments.get("texts")
    if file and has_captions(file):
        texts += [sample.label for samples in read_captions(file).splits.values() for sample in samples]
    elif file:
        texts += read_texts(file)
    if texts and "query" in arguments:
        raise ConfigError("--query ranks the images, and --text or --texts ranks texts. Give one or the other.")
    return (
        predictor._found(*asked, arguments["query"]) if "query" in arguments else predictor._predictions(*asked, texts)
    )


def explain(model: str, image: str, out: str = "explain", **arguments: Any) -> None:
    from foveal.runs.files import write_bytes

    predictor = _open(model, arguments)
    if predictor.task == "regress":
        return tables.explain(predictor, image, out, **arguments)
    source = Path(image).absolute()
    # With the folder's name, since cats/1.jpg and dogs/1.jpg are both common.
    name = f"{source.parent.name}-{source.stem}"
    if getattr(predictor, "kind", "images") == "images":
        pictures = predictor.explain(image, **arguments)
        results = predictor.predict(image) if predictor.task == "classify" and predictor.classes else []
    else:
        pictures = predictor.explain(items.sources(predictor, [image], ()), **arguments)
        results = [next(iter(pictures.values())).info["result"]]
        name += f"-row{arguments.get('row', 1)}" * (predictor.kind != "clouds" or source.is_dir())
    for result in results:
        if "label" in result:
            which = f" for {result['input']}" if hasattr(predictor, "kind") else ""
            to_stderr(f"Predicted {result['label']} ({result['score']:.3f}){which}.")
    for index, picture in pictures.items():
        path, content = Path(out, f"{name}-layer{index}.png"), io.BytesIO()
        picture.save(content, "PNG")
        if path.exists():
            to_stderr(f"Replacing {path}.")
        write_bytes(path, content.getvalue())
        to_stdout(path)
        if scores := picture.info.get("over_focus"):
            known = (f"{name.replace('_', ' ')} {x:.2f}" for name, x in scores.items() if not math.isnan(x))
            to_stderr(f"  over-focus: {', '.join(known) or 'too few patches to say'}")


def compare(runs: list[str], as_json: bool = False) -> None:
    rows = foveal.compare(runs)
    if len({row["data"]["fingerprint"] for row in rows}) > 1:
        to_stderr("Note: These runs were made on different data, so their scores may not be comparable.")
    if as_json:
        sys.stdout.write(json_line(rows))
        return
    scores = {key: name for key, name in _SCORE_NAMES.items() if key in rows[0]}
    header = "run", "model", "data", "seed", *scores.values(), "parameters", "trained", "MMACs", "latency"
    cells = [
        (
            row["runs"][0] + (f" +{len(row['runs']) - 1}" if row["runs"][1:] else ""),
            " ".join([row["model"], *(f"{key}={value}" for key, value in row["settings"].items())]),
            f"{row['data']['name']} {row['split']}",
            ",".join(map(str, row["seeds"])),
            *(_mean_score(row, key) for key in scores),
            *(f"{row[key]:,}" for key in ("parameters", "trained_parameters")),
            f"{row['macs'] / 1e6:,.1f}",
            f"{row['latency_ms']:.1f} ms",
        )
        for row in rows
    ]
    print_table(header, cells, text_columns=3)


def _mean_score(row: dict[str, Any], key: str) -> str:
    mean, spread = row[key], row[f"{key}_std"]
    if key.endswith(("miou", "log_likelihood")):
        return " ± ".join(f"{x:.3f}" for x in (mean, spread) if x is not None) or "-"
    return " ± ".join(figure(x) for x in (mean, spread) if x is not None) if key == "rmse" else percent(mean, spread)


def import_checkpoint(**arguments: Any) -> None:
    from foveal.runs.importing import import_as_folder

    to_stdout(f"Model: {import_as_folder(**arguments)}")


def listops(out: str, **arguments: Any) -> None:
    to_stderr("Writing ListOps. The full set takes 700 MB.")
    to_stdout(f"Data: {foveal.write_listops(out, **arguments)}")


def models(as_json: bool = False) -> None:
    from foveal.runs.costs import describe_models

    rows = describe_models()
    if as_json:
        sys.stdout.write(json_line(rows))
        return
    cells = [(row["name"], f"{row['parameters']:,}", f"{row['tokens']:,}" if row["tokens"] else "any") for row in rows]
    print_table(("name", "parameters", "tokens"), cells)
    to_stderr(
        "Counts are of trained parameters, for 1,000 classes unless the name says 21k, and of tokens at 224².\n"
        "The first six adapt a pretrained --backbone, "
        "here dinov2-small.\nThe next seven are small models that `train` fits to the data."
        "\nFrom bixt_causal on they are for series, texts and clouds; "
        "the last six for tables or completion and, from iadetr on, boxes."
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
    cells = [(r["case"], r["peer"], f"{r['peer_ms']:.2f}", f"{r['ms']:.2f}", f"{r['ratio']:.2f}×") for r in rows]
    print_table(("case", "faster peer", "peer ms", "foveal ms", "speed-up"), cells, text_columns=2)


RUN: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "find": finding.find,
    "explain": explain,
    "compare": compare,
    "import": import_checkpoint,
    "export": exporting.export,
    "demo": demo,
    "listops": listops,
    "models": models,
    "info": info,
    "bench": bench,
}
