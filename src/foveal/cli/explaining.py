"""`foveal explain`."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from foveal.cli.destinations import check_folder, is_among, stem_of, write_picture
from foveal.cli.opening import item_sources, open_model, reading, reads_items, table_queries
from foveal.cli.output import one_line, picture_file, to_stderr, to_stdout
from foveal.errors import ConfigError
from foveal.storage import provenance

Drawn = tuple[str, dict[str, Any]]  # The start of the files' names, and a picture for each ending.


def explain(
    model: str, inputs: Sequence[str] = (), out: str = "explain", overwrite: bool = False, **options: Any
) -> None:
    if len(inputs) + ("text" in options) != 1:
        raise ConfigError(
            "Give MODEL and one INPUT, or for a model of texts MODEL and --text. See `foveal explain --help`."
        )
    check_folder(Path(out))
    predictor = open_model(model, inputs, options)
    draw = _table if predictor.task == "regress" else _item if reads_items(predictor) else _image
    with reading(model, predictor, inputs):
        stem, pictures = draw(predictor, *inputs, **options)
    files = {ending: picture_file(picture) for ending, picture in pictures.items()}
    stem = _free(Path(out), stem, files, inputs, overwrite)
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


def _image(predictor: Any, source: str = "", *, layer: int | None = None, text: Sequence[str] = ()) -> Drawn:
    if text:
        raise ConfigError("This model's pictures are of an image, so --text does not apply. Give an image.")
    pictures = predictor.explain(source, layer=layer)
    if predictor.task == "classify" and predictor.classes:
        _say(predictor.predict(source)[0], "")
    return "-".join(stem_of(source)), _by_layer(pictures)  # With the folder's name: cats/1.jpg, dogs/1.jpg.


def _item(predictor: Any, *source: str, text: Sequence[str] = (), **options: Any) -> Drawn:
    if len(sources := item_sources(predictor, source, text)) > 1:
        raise ConfigError("explain draws one text, or one pair, at a time. Give fewer --text.")
    pictures = predictor.explain(sources, **options)
    result = next(iter(pictures.values())).info["result"]
    if "label" in result:
        _say(result, f" for {one_line(result['input'])}" if source else "")
    if not source:
        return "text", _by_layer(pictures)
    row = "" if predictor.kind == "clouds" and os.path.isfile(source[0]) else f"-row{options.get('row', 1)}"
    return "-".join(stem_of(source[0])) + row, _by_layer(pictures)


def _table(predictor: Any, source: str, **options: Any) -> Drawn:
    (query,) = table_queries([source])
    stem = f"{stem_of(source)[1]}-row{options.get('row', 1)}" if isinstance(query, str) else "query"
    return stem, {".png": predictor.explain(query, **options)}


def _by_layer(pictures: Mapping[int, Any]) -> dict[str, Any]:
    return {f"-layer{index}.png": picture for index, picture in pictures.items()}


def _say(result: Mapping[str, Any], which: str) -> None:
    to_stderr(f"Predicted {one_line(result['label'])} ({result['score']:.3f}){which}.")
