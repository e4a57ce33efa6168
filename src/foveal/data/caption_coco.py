"""COCO's captions: a JSON object with a list of images, and a list of annotations that refer to them by id."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foveal.data.caption_text import Pair, error_at
from foveal.data.text import counted, printable, some
from foveal.errors import DatasetError

_EXAMPLE = '{"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": [{"image_id": 1, "caption": "A dog."}]}'


def is_coco(text: str) -> bool:
    """Whether the text has COCO's annotations, of any kind. It is not parsed, so damage is left for the reader."""
    return re.search(r'"annotations"\s*:\s*\[', text) is not None


def has_caption_key(text: str) -> bool:
    return re.search(r'"caption"\s*:', text) is not None


def read_coco(file: Path, text: str, notes: list[str]) -> Iterator[Pair]:
    data = _parse(file, text)
    if not (isinstance(data, dict) and all(isinstance(data.get(key), list) for key in ("images", "annotations"))):
        raise DatasetError(f"{printable(file)} needs lists of images and annotations. It should read like {_EXAMPLE}")
    names: dict[str, str] = {}
    for number, image in enumerate(data["images"], 1):
        place = f"image {number}"
        key, name = _id(file, place, image, "id"), _field(file, place, image, "file_name")
        if not name:
            raise error_at(file, place, '"file_name" is empty. Give the name of the image file.')
        if names.setdefault(key, name) != name:
            raise error_at(file, place, f"{names[key]} and {name} have the same id, {key}. Give each its own.")
    bare = dict(names)
    for number, annotation in enumerate(data["annotations"], 1):
        place = f"annotation {number}"
        if (key := _id(file, place, annotation, "image_id")) not in names:
            raise error_at(file, place, f"no image has the id {key[:60]}. Add the image, or remove the annotation.")
        bare.pop(key, None)
        yield Pair(place, names[key], _field(file, place, annotation, "caption"))
    if bare:
        notes.append(
            f"Left out {counted(len(bare), 'image')} in {file.name} with no captions: {some(bare.values(), 3)}."
        )


def _parse(file: Path, text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entry: dict[str, Any] = {}
        for key, value in pairs:
            if entry.setdefault(key, value) is not value:
                raise DatasetError(f'{printable(file)} has "{printable(key)}" twice in one object. Keep one of them.')
        return entry

    try:
        # Numbers stay as they were written, so that 7 and "7" are one id, however long.
        return json.loads(text, object_pairs_hook=without_repeats, parse_int=str, parse_float=str, parse_constant=_null)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise error_at(file, place, f"{error.msg}. Correct the JSON, which should read like {_EXAMPLE}") from error
    except RecursionError:
        raise DatasetError(f"{printable(file)} is nested too deeply. It should read like {_EXAMPLE}") from None


def _null(_: str) -> None:
    """pandas writes NaN for a missing value."""


def _field(file: Path, place: str, entry: Any, key: str) -> str:
    if not isinstance(entry, dict) or key not in entry:
        raise error_at(file, place, f'there is no "{key}". The file should read like {_EXAMPLE}')
    if not isinstance(entry[key], str | None):
        raise error_at(file, place, f'"{key}" is not one text or number. The file should read like {_EXAMPLE}')
    return (entry[key] or "").strip()


def _id(file: Path, place: str, entry: Any, key: str) -> str:
    if not (value := _field(file, place, entry, key)):
        raise error_at(file, place, f'"{key}" is empty. Give a number or a name.')
    return value.removesuffix(".0")
