"""The model that a command names, and which flags apply to it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import foveal
from foveal.errors import ConfigError, DatasetError
from foveal.text import format_names

_LOADING = "device", "backbone", "image_size", "text_encoder"
_COLUMNS = {"series": ("target", "series_id", "series_time", "day_first"), "text": ("target", "text_columns")}
# What each sort of model reads, and the flags that it takes besides the loading and the columns.
_SORTS = {
    "classify": ("images", {"skip_unreadable", "layer", "top_k"}),
    "segment": ("images with masks", {"skip_unreadable", "layer"}),
    "match": ("images and texts", {"skip_unreadable", "layer", "top_k", "text", "texts", "query"}),
    "detect": ("boxes", {"skip_unreadable", "unseen", "draws", "absent", "tile"}),
    "complete": ("image completion", {"skip_unreadable", "share"}),
    "regress": ("a table", {"context", "row", "day_first"}),
    "clouds": ("point clouds", {"skip_unreadable", "layer", "top_k", "row"}),
    "series": ("series", {"layer", "top_k", "row"}),
    "text": ("texts", {"layer", "top_k", "row", "text"}),
}
_SECTIONED = {"day_first": "table.day-first", **{key: f"detect.{key}" for key in ("draws", "absent", "tile")}}
_SECTIONED |= {key: key.replace("_", ".") for key in ("series_id", "series_time", "text_columns")}


def reads_items(predictor: Any) -> bool:
    return getattr(predictor, "kind", None) in ("clouds", "series", "text")


def _sort(predictor: Any) -> str:
    return str(predictor.kind if reads_items(predictor) else predictor.task)


def open_model(model: str, inputs: Sequence[str], options: dict[str, Any]) -> Any:
    """Takes the flags of loading and of columns out of `options`, and refuses any other that would have no effect."""
    check_model(model, inputs)
    predictor = foveal.load(model, **{key: options.pop(key) for key in _LOADING if key in options})
    if predictor.task == "query":
        predictor.predict()  # It says why it cannot.
    sort = _sort(predictor)
    if columns := {key: options.pop(key) for key in _COLUMNS.get(sort, ()) if key in options}:
        modality = predictor._task.modality
        modality.config = modality.reading({_SECTIONED.get(k, k).replace("-", "_"): x for k, x in columns.items()})
    what, taken = _SORTS[sort]
    for key in options:
        if key not in taken and key != "split":
            flag = _SECTIONED.get(key, key.replace("_", "-"))
            raise ConfigError(f"{model} is a model of {what}, so --{flag} does not apply. Leave it out.")
    return predictor


@contextmanager
def reading(model: str, predictor: Any, inputs: Sequence[str], *, labelled: bool = False) -> Iterator[None]:
    """A reader knows only its own format. This adds what it cannot see: that the data is of another sort."""
    from foveal.tasks import contents

    sort = _sort(predictor)
    if inputs and not labelled and sort not in ("regress", "text") and not any(map(os.path.lexists, inputs)):
        contents.require_present(Path(inputs[0]))
    try:
        yield
    except DatasetError as error:
        if len(inputs) != 1 or not os.path.exists(path := Path(inputs[0])):
            raise
        if not (what := contents.foreign(path, predictor.kind, predictor.task, labelled=labelled)):
            raise
        raise DatasetError(
            f"{inputs[0]} seems to hold {what}, but {model} is a model of {_SORTS[sort][0]}.\n{error}"
        ) from error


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


def item_sources(predictor: Any, files: Sequence[str], texts: Sequence[str]) -> list[Any]:
    """For clouds, series and texts. A text itself comes with --text, and two in a row make a pair."""
    if predictor.kind != "text":
        return list(files)
    for name in files:
        if not os.path.exists(name):
            raise ConfigError(f"{name[:80]} is not a file. Give a file or a folder, or the text itself with --text.")
    if not predictor.model.pair:
        return [*map(Path, files), *texts]
    if len(texts) % 2:
        raise ConfigError("The model reads pairs of texts. Give --text twice for each pair.")
    return [*map(Path, files), *zip(texts[::2], texts[1::2], strict=True)]


def table_queries(inputs: Sequence[str]) -> list[str | dict[str, list[str]]]:
    """Files, and the rows that queries such as x=1.5,y=2 stand for. With spaces for its commas, it is one query."""
    pairs = [re.fullmatch(r"([^=,]+)=[^=,]*,?", x) for x in inputs if not os.path.exists(x)]
    if len({pair[1] for pair in pairs if pair}) == len(inputs):
        inputs = [",".join(x.removesuffix(",") for x in inputs)]
    return [_table_query(source) for source in inputs]


def _table_query(source: str) -> str | dict[str, list[str]]:
    if os.path.exists(source) or not re.search(r"=|^[-+\d.,]+$", source):
        return source
    parts = [part.partition("=") for part in source.split(",")]
    cells = {name.strip(): [cell] for name, equals, cell in parts if equals}
    if len(cells) < len(parts):
        raise ConfigError(f"{source} is no file. For one query, name each column once, as in x=1500.5,y=2.")
    return cells
