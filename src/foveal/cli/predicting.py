"""`foveal predict`: where each task's answers go."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from foveal.cli import answers, drawn
from foveal.cli.destinations import LISTINGS, Mirror, check_file, require_new, write_listing
from foveal.cli.opening import open_model, reading, reads_items
from foveal.cli.output import json_file, json_line, to_stderr, write_stdout
from foveal.errors import ConfigError
from foveal.storage.provenance import mark_of
from foveal.text import counted

_MEANT_AS_A_FILE = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".ply", ".npy", ".txt", ".tsv", ".xlsx"
_FOLDERS = {"segment": "masks", "complete": "completed"}


def predict(
    model: str,
    inputs: Sequence[str] = (),
    out: str | None = None,
    as_json: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> None:
    read = [*inputs, *(options[key] for key in ("context", "texts") if key in options)]
    predictor = open_model(model, inputs, options)
    kind = predictor.kind if reads_items(predictor) else None
    if not inputs and not (kind == "text" and "text" in options):
        wanted = "the files or folders to predict on" + ", or --text" * (kind == "text")
        raise ConfigError(f"After the model, give {wanted}. See `foveal predict --help`.")
    if predictor.task == "detect":
        predictor.predict(inputs)  # It names the command to use.
    if predictor.task == "segment" and "top_k" in options:
        raise ConfigError("--top-k is for one label of the whole input. Leave it out.")

    folder = None
    if predictor.task in _FOLDERS and kind != "series":
        folder, out = _folder_and_listing(out or _FOLDERS[predictor.task])
    if out is not None:
        check_file(out, LISTINGS[as_json:], read)
    with reading(model, predictor, inputs):
        names = None if folder is None else Mirror(folder, inputs, overwrite=overwrite, is_truth=_truth_of(predictor))
        if out is not None:
            require_new(out, overwrite=overwrite)
        found = drawn.of(predictor, inputs, names, **options) if names else answers.of(predictor, inputs, **options)
        _deliver(found, out, folder, as_json)


def _truth_of(predictor: Any) -> Callable[[Path], bool]:
    from foveal.storage.record import read_record

    @cache
    def marks() -> set[str]:
        with warnings.catch_warnings(action="ignore"):  # A missing record matters only to scores.
            return set(read_record(predictor._path)["adopted"])

    return lambda path: bool(marks()) and path.is_file() and mark_of(path) in marks()


def _folder_and_listing(out: str) -> tuple[Path, str | None]:
    """Masks and images go into the folder `out`, or into one named after the file `out`, which lists them."""
    path = Path(out)
    if path.suffix.lower() in _MEANT_AS_A_FILE and not path.is_dir():
        raise ConfigError(f"--out must be a folder, or end in .csv, .jsonl or .json; got {out}.")
    return (path.with_suffix(""), out) if path.suffix.lower() in LISTINGS else (path, None)


def _deliver(found: answers.Answers, out: str | None, folder: Path | None, as_json: bool) -> None:
    done, count = [], 0
    try:
        for result in found.results:
            count += 1
            if out is None:
                write_stdout(json_line(result) if as_json else f"{found.line(result)}\n")
            else:
                done.append(result)
    finally:  # An unreadable file, or Ctrl-C, does not cost the results so far.
        if out is not None and done:
            suffix = Path(out).suffix.lower()
            # With --json, a file holds what would have been printed.
            lines = as_json or suffix == ".jsonl"
            write_listing(Path(out), found.csv(done) if suffix == ".csv" else json_file(done, lines=lines))
        if count and (places := [str(place) for place in (folder, out) if place is not None]):
            to_stderr(f"Wrote {counted(count, found.noun)} to {', listed in '.join(places)}.")
