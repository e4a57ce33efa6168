"""`foveal eval`, `predict` and `explain`. The model's task and modality say which flags apply, and how results read."""

import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import foveal
from foveal.cli.destinations import (
    LISTINGS,
    Mirror,
    check_file,
    check_folder,
    fill_listing,
    is_among,
    require_new,
    write_listing,
    write_picture,
    write_with_preview,
)
from foveal.cli.output import json_file, json_line, print_json, print_table, to_stderr, to_stdout, write_stdout
from foveal.config.task_flags import TASK_FLAGS
from foveal.errors import ConfigError, DatasetError
from foveal.storage import provenance
from foveal.tasks.output import File, Predictions, Result, picture_file
from foveal.text import counted, format_names, one_line, plural

_SPLITS = {"test": "Test", "val": "Validation", "train": "Training"}
_FILE_FLAGS = [flag[2:].replace("-", "_") for _, flag, placeholder, _ in TASK_FLAGS if placeholder == "FILE"]
_LOADING = "device", "backbone", "image_size", "text_encoder", "encoding", "precision"
_ONE_INPUT = "Give MODEL and one INPUT, or for a model of texts one --text or pair. See `foveal explain --help`."
_MEANT_AS_A_FILE = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".ply", ".las", ".laz", ".npy", ".txt", ".tsv", ".xlsx"


class _Model:
    """The model that a command names, and the words that follow it."""

    def __init__(self, name: str, words: Sequence[str], flags: dict[str, Any]) -> None:
        """Takes the flags of loading out of `flags`."""
        check_model(name, words)  # Before torch loads.
        from foveal.engine.predictor import task_of

        loading = {key: flags.pop(key) for key in _LOADING if key in flags}
        self.name, self.words, self.predictor = name, words, foveal.load(name, **loading)
        self.task = task_of(self.predictor)
        self.modality = self.task.modality
        self.subject = self.task.subject or self.modality.subject or plural(self.modality.noun)
        self.input_flags = _keywords(self.modality.parse_inputs)  # Those that give inputs, beside the words.

    def parse(self, words: Sequence[str], flags: Mapping[str, Any], *methods: Any) -> tuple[list[Any], dict[str, Any]]:
        """The inputs, and the keyword arguments for `methods`. Refuses a flag that would have no effect."""
        from foveal.data.io.encodings import following
        from foveal.tasks.contents import require_present

        keywords = {key for method in methods for key in _keywords(method)}
        if not self.modality.file_per_input:
            keywords.discard("skip_unreadable")
        settings, of_inputs, options = {}, {}, {}
        for key, value in flags.items():
            if key in self.modality.reader_settings:
                settings[key] = value
            elif key in self.input_flags:
                of_inputs[key] = value
            elif (keyword := key.rpartition(".")[2]) in keywords:
                options[keyword] = value
            else:
                flag = key.replace("_", "-")
                raise ConfigError(
                    f"{self.name} is a model of {self.subject}, so --{flag} does not apply. Leave it out."
                )
        if settings:
            self.modality.config = self.modality.reading(settings)
        with following(self.task.conventions):
            inputs = self.modality.parse_inputs(words, **of_inputs)
        if words and inputs == list(words) and not any(map(os.path.lexists, words)):
            require_present(Path(words[0]))
        return inputs, options

    @contextmanager
    def reading(self, *, labelled: bool = False) -> Iterator[None]:
        """A reader knows only its own format. This adds what it cannot see: that the data is of another sort."""
        from foveal.data.io.encodings import following
        from foveal.tasks.contents import foreign

        try:
            with self.task.running(), following(self.task.conventions):
                yield
        except DatasetError as error:
            if len(self.words) != 1 or not os.path.exists(word := self.words[0]):
                raise
            if not (what := foreign(Path(word), self.modality.name, self.task.name, labelled=labelled)):
                raise
            raise DatasetError(
                f"{word} seems to hold {what}, but {self.name} is a model of {self.subject}. Give it data "
                "like its own.\n"
                f"If this is such data: {error}"
            ) from error


def _keywords(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]  # After the inputs.


def check_model(model: str, others: Sequence[str] = ()) -> None:
    """Refuses a path that is plainly meant for a model nearby. Anything else is for `foveal.load` to judge."""
    path = Path(model)
    if os.path.exists(path / "config.json"):
        return
    if swapped := next(filter(is_model, others), None):
        raise ConfigError(f"{swapped} is the model, and {model} is not one. Put the model first.")
    if os.path.isfile(path) and is_model(path.parent):
        raise ConfigError(f"{model} is one file of a model. Give its folder, {path.parent}.")
    if os.path.isdir(path) and (inside := sorted(filter(is_model, path.iterdir()))):
        raise ConfigError(f"{model} is a folder of models. Give one of them: {format_names(inside)}.")
    if not os.path.exists(path) and os.path.isdir(path.parent):
        from foveal.tasks.contents import likely_path

        if (near := likely_path(path)) and is_model(near):
            raise ConfigError(f"{model} does not exist. Did you mean {near}?")


def is_model(path: str | Path) -> bool:
    return all(os.path.isfile(os.path.join(path, name)) for name in ("config.json", "model.safetensors"))


def print_scores(task: Any, split: str, scores: Mapping[str, Any]) -> None:
    line = task.format_scores(scores)
    if split in _SPLITS:
        line = f"{_SPLITS[split]} {line}"
    elif line.split()[0].islower():  # Not a name such as mIoU.
        line = line[0].upper() + line[1:]
    to_stdout(line)


def evaluate(model: str, data: str, as_json: bool = False, **flags: Any) -> None:
    opened = _Model(model, [data], flags)
    _, options = opened.parse([], flags, opened.predictor.evaluate, opened.task.evaluate)
    with opened.reading(labelled=True):
        scores = opened.predictor.evaluate(data, **options)
    if as_json:
        return print_json(scores)
    if table := opened.task.class_table(scores):
        print_table(table.header, table.rows, text_columns=table.text_columns)
        to_stdout("")
    print_scores(opened.task, scores["split"], scores)


def predict(
    model: str,
    inputs: Sequence[str] = (),
    out: str | None = None,
    as_json: bool = False,
    overwrite: bool = False,
    **flags: Any,
) -> None:
    opened = _Model(model, inputs, flags)
    sources, options = opened.parse(inputs, flags, opened.task.predict, opened.task.predictions)
    if str(out).lower().endswith((".tif", ".tiff")) and "grid" in {*_keywords(opened.task.predictions)} - {*options}:
        raise ConfigError(f"For a map in {out}, add --grid STEP: a cell's side, in the units of the coordinates.")
    if not sources and "grid" not in options:
        others = "".join(f", or --{key}" for key in opened.input_flags)
        raise ConfigError(
            f"After the model, give the files or folders to predict on{others}. See `foveal predict --help`."
        )
    with opened.reading():
        found = opened.task.predictions(sources, **options)
        folder, out = _folder_and_listing(out or found.folder) if found.folder else (None, out)
        writers = {} if as_json else found.writers
        if found.only_written and (as_json or out is None):
            raise ConfigError(f"These results go to a file. Give --out NAME{next(iter(found.writers))}, and no --json.")
        if out is not None:
            endings = [*writers] if found.only_written else [*dict.fromkeys([*LISTINGS[as_json:], *writers])]
            check_file(out, endings, [*inputs, *(flags[key] for key in _FILE_FLAGS if key in flags)])
        if folder is not None:
            names = Mirror(folder, inputs, overwrite=overwrite, is_truth=_truth_of(opened.task.origin))
            found = found._replace(results=(_write_files(result, names) for result in found.results))
        if out is not None:
            require_new(out, overwrite=overwrite)
        if out is not None and (fill := writers.get(Path(out).suffix.lower())):
            return to_stderr(f"Wrote {counted(fill_listing(Path(out), fill), found.noun)} to {out}.")
        _deliver(found, out, folder, as_json)


def _truth_of(model: Path) -> Callable[[Path], bool]:
    from foveal.storage.record import read_record

    @cache
    def marks() -> set[str]:
        with warnings.catch_warnings(action="ignore"):  # A missing record matters only to scores.
            return set(read_record(model)["adopted"])

    return lambda path: bool(marks()) and path.is_file() and provenance.mark_of(path) in marks()


def _folder_and_listing(out: str) -> tuple[Path, str | None]:
    """Masks and images go into the folder `out`, or into one named after the file `out`, which lists them."""
    path = Path(out)
    if path.suffix.lower() in _MEANT_AS_A_FILE and not path.is_dir():
        raise ConfigError(f"--out must be a folder, or end in .csv, .jsonl or .json; got {out}.")
    return (path.with_suffix(""), out) if path.suffix.lower() in LISTINGS else (path, None)


def _write_files(result: Result, names: Mirror) -> Result:
    files = {key: value for key, value in result.items() if isinstance(value, File)}
    file, preview = files.values()
    assert isinstance(preview.content, bytes)
    paths = names.take(result["input"], file.ending, preview.ending)
    write_with_preview(paths[0], file.content, paths[1], preview.content)
    return {**result, **dict(zip(files, map(str, paths), strict=True))}


def _deliver(found: Predictions, out: str | None, folder: Path | None, as_json: bool) -> None:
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
            # With --json, a file holds what would have been printed.
            write_listing(Path(out), json_file(done, lines=True) if as_json else listing(found, done, out))
        if count and (places := [str(place) for place in (folder, out) if place is not None]):
            to_stderr(f"Wrote {counted(count, found.noun)} to {', listed in '.join(places)}.")


def listing(found: Predictions, results: Sequence[Result], out: str) -> bytes:
    """In the form that the file's name asks for."""
    if (name := Path(out).name.lower()).endswith("coco.json") and found.coco:
        return json_line(found.coco(results)).encode()
    return found.csv(results) if name.endswith(".csv") else json_file(results, lines=name.endswith(".jsonl"))


def explain(
    model: str, inputs: Sequence[str] = (), out: str = "explain", overwrite: bool = False, **flags: Any
) -> None:
    if len(inputs) > 1 or not (inputs or flags):
        raise ConfigError(_ONE_INPUT)
    check_folder(Path(out))
    if out.lower().endswith(_MEANT_AS_A_FILE) and not os.path.isdir(out):
        raise ConfigError(f"--out must be a folder, in which the pictures are named after the input; got {out}.")
    opened = _Model(model, inputs, flags)
    sources, options = opened.parse(inputs, flags, opened.task.explain, opened.modality.explain)
    if len(sources) != 1:
        raise ConfigError(_ONE_INPUT)
    with opened.reading():
        drawn = opened.predictor.explain(sources[0], **options)
        pictures = {".png": drawn}
        if isinstance(drawn, Mapping):
            pictures = {f"-{'layer' * isinstance(key, int)}{key}.png": x for key, x in drawn.items()}
        if opened.task.explains_label and opened.predictor.classes:
            chosen = next(iter(pictures.values())).info.get("result")  # Where a file may hold several inputs.
            result = chosen or opened.predictor.predict(sources)[0]
            which = f" for {one_line(result['input'])}" if chosen and inputs else ""
            named = zip(result.get("labels", [result["label"]]), result.get("scores", [result["score"]]), strict=True)
            to_stderr(f"Predicted {', '.join(f'{one_line(x)} ({y:.3f})' for x, y in named) or 'no label'}{which}.")
            if result.get("familiar") is False:
                to_stderr("Warning: It is unlike the training data, so do not trust the label.")
    files = {ending: picture_file(picture) for ending, picture in pictures.items()}
    stem = _free(Path(out), opened.modality.figure_name(sources[0], options.get("row", 1)), files, inputs, overwrite)
    for ending, content in files.items():
        write_picture(path := Path(out, stem + ending), content)
        to_stdout(one_line(path))
        if scores := pictures[ending].info.get("over_focus"):
            known = (f"{name.replace('_', ' ')} {x:.2f}" for name, x in scores.items() if not math.isnan(x))
            to_stderr(f"  over-focus: {', '.join(known) or 'too few patches to say'}")


def _free(folder: Path, stem: str, files: Mapping[str, bytes], inputs: Sequence[str], overwrite: bool) -> str:
    """Another input or model may have had this name. Without `overwrite`, only the same picture is written again."""

    def is_free(path: Path, content: bytes) -> bool:
        if overwrite:
            return provenance.is_replaceable(path) and not is_among(path, inputs)
        return not os.path.lexists(path) or (path.is_file() and path.read_bytes() == provenance.signed(content))

    stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(x for x in stems if all(is_free(folder / (x + end), content) for end, content in files.items()))
