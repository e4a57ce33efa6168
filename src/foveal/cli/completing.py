"""What the commands print and write for a model that completes images."""

import csv
import io
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foveal.cli.output import inert, json_line, results_json, to_stderr, to_stdout
from foveal.cli.segments import RESULT_SUFFIXES, _encoded, _Names
from foveal.data.text import counted
from foveal.errors import ConfigError

_PANEL = 256  # The longer side of each part of an overview.


def likelihood_lines(split: str, scores: Mapping[str, Any]) -> str:
    name = {"test": "Test log", "val": "Validation log", "train": "Training log"}.get(split, "Log")
    lines = (
        f"{name}-likelihood: {scores['log_likelihood']:.3f} a pixel (n = {scores['count']:,}); "
        f"RMSE {scores['rmse']:.3f}; 90% intervals hold {scores['coverage_90']:.1%}\n"
        f"  the given pixels' mean and deviation: {scores['baseline_log_likelihood']:.3f}"
    )
    if scores["unseen_count"]:
        lines += f"\n  on unseen classes: {scores['unseen_log_likelihood']:.3f} (n = {scores['unseen_count']:,})"
    return lines


def predict(
    predictor: Any, inputs: Sequence[str], out: str | None, as_json: bool, overwrite: bool, **options: Any
) -> None:
    """The images go into the folder `out`, or into one named after the file `out`."""
    from foveal.runs.console import Console
    from foveal.runs.files import write_bytes

    listing = out if out is not None and Path(out).suffix.lower() in RESULT_SUFFIXES else None
    folder = Path(listing).with_suffix("") if listing else Path(out or "completed")
    if folder.exists() and not overwrite and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(
            f"{folder} is not an empty folder. Choose another --out, or pass --overwrite to write into it."
        )
    names, done = _Names(folder, inputs), []
    try:
        for result in predictor._predictions(inputs, options.get("share"), "skip_unreadable" in options, Console()):
            image, overview = names(result["input"], ".png", "-overview.png")
            write_bytes(image, _encoded(result["image"], "PNG"))
            write_bytes(overview, _encoded(_overview(result), "PNG"))
            files = {"input": result["input"], "image": str(image), "overview": str(overview)}
            done.append(files | {"given": int(result["given"].sum()), "rmse": result["rmse"]})
            if not listing:
                sys.stdout.write(json_line(done[-1])) if as_json else to_stdout(_summary(done[-1]))
    finally:  # An unreadable file, or Ctrl-C, does not cost the results so far.
        if done and listing:
            table = listing.lower().endswith(".csv")
            write_bytes(Path(listing), _csv(done) if table else results_json(done, listing, as_json))
        if done:
            to_stderr(f"Wrote {counted(len(done), 'image')} to {folder}{f', listed in {listing}' * bool(listing)}.")


def _overview(result: Mapping[str, Any]) -> Any:
    """The pixels given, the completion and its deviation, side by side."""
    from PIL import Image

    from foveal.report.completion import deviation_picture, given_picture

    small = result["given"].shape[::-1]
    width, height = (side * max(1, _PANEL // max(small)) for side in small)
    given = given_picture(result["image"].resize(small, Image.Resampling.BILINEAR), result["given"])
    sheet = Image.new("RGB", (3 * width + 16, height), "white")
    for index, part in enumerate((given, result["image"], deviation_picture(result["std"]))):
        method = Image.Resampling.NEAREST if part.width <= width else Image.Resampling.BILINEAR
        sheet.paste(part.resize((width, height), method), (index * (width + 8), 0))
    return sheet


def _summary(row: Mapping[str, Any]) -> str:
    error = "" if row["rmse"] is None else f", RMSE {row['rmse']:.3f}"
    return f"{row['input']}\t{row['image']}\tfrom {counted(row['given'], 'pixel')}{error}"


def _csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    text = io.StringIO()
    cells = ([inert(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows)
    csv.writer(text).writerows([rows[0], *cells])
    return text.getvalue().encode("utf-8-sig")
