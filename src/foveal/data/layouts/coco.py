"""What COCO's files of boxes and of captions share: a list of images, and annotations that refer to them by id."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from foveal.data.io.structured import JsonPairs, parse_json, unique_keys
from foveal.data.io.text import read_text, sample_bytes
from foveal.data.layouts.fields import FAULTS, checking, refusal, to_text
from foveal.data.layouts.tree import parts_of
from foveal.errors import DatasetError
from foveal.text import printable, quoted

MAX_JSON_BYTES = 2**31  # COCO's instances_train2017.json has 450 MB, and LVIS's about 1 GB.
MAX_OBJECTS = 30_000_000  # With lists. An annotation has about four, and COCO has under a million annotations.
OTHER_KINDS = ("person_keypoints_", "stuff_", "panoptic_", "image_info_")  # Files that can take gigabytes.

Entry = dict[str, Any]
T = TypeVar("T")


class CocoFile:
    """`annotation` is an example of one, for messages."""

    def __init__(self, file: Path, annotation: str, *, outlines: bool = False) -> None:
        self.file, text = file, read_text(file, limit=MAX_JSON_BYTES)
        self._examples = {
            "images": '{"id": 1, "file_name": "1.jpg"}',
            "annotations": annotation,
            "categories": '{"id": 1, "name": "dog"}',
        }
        example = f'{{"images": [{self._examples["images"]}], "annotations": [{annotation}]}}'
        if text.count("{") + text.count("[") > MAX_OBJECTS:
            raise DatasetError(f"{file} is over the limit of {MAX_OBJECTS:,} objects and lists. Split it.")
        objects = unique_keys if outlines else _without_polygons
        data = parse_json(printable(file), text, example, objects=objects, numbers=True, max_values=len(text))
        with checking(file, example):
            self.images = list(data["images"])
            self._lists = {section: list(data.get(section) or ()) for section in self._examples}

    def read(self, section: str, convert: Callable[[Entry], T]) -> Iterator[T]:
        for number, entry in enumerate(self._lists[section], 1):
            try:
                yield convert(entry)
            except FAULTS as error:  # Cheaper than `checking`, for a million entries.
                raise refusal(f'{self.file}, entry {number} of "{section}"', error, self._examples[section]) from error

    def names(self, section: str, name_of: Callable[[Entry], str]) -> dict[str, str]:
        """By id."""
        names: dict[str, str] = {}
        for key, name in self.read(section, lambda entry: (to_id(entry["id"]), name_of(entry))):
            if names.setdefault(key, name) != name:
                both = f"{quoted(names[key])} and {quoted(name)}"
                raise DatasetError(f"{self.file}: {both} have the same id, {quoted(key)}. Give each its own.")
        return names


def has_keys(file: Path, *keys: bytes, value: bytes = rb"[\[{]") -> bool:
    """Whether each pattern is a key, by default of a list or object. Nothing is parsed, so damage is no error yet."""
    sample = sample_bytes(file, 2**20)
    return all(re.search(rb'"(?:%b)"\s*:\s*%b' % (key, value), sample) for key in keys)


def image_name(entry: Entry) -> str:
    if "file_name" not in entry and "coco_url" in entry:  # LVIS has only .../train2017/000000000009.jpg.
        return "/".join(parts_of(entry["coco_url"])[-2:])
    if not parts_of(name := to_text(entry["file_name"])):
        raise ValueError('"file_name" names no file')
    return name.replace("\\", "/")


def to_id(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return to_text(value).removesuffix(".0") if isinstance(value, float) else to_text(value)


def referred(entry: Entry, noun: str, known: dict[str, T]) -> T:
    """What an annotation's image_id or category_id stands for."""
    if (key := to_id(entry[f"{noun}_id"])) not in known:
        raise ValueError(f"no {noun} has the id {quoted(key)}")
    return known[key]


def _without_polygons(pairs: JsonPairs) -> Entry:
    entry = unique_keys(pairs)
    if entry.get("bbox"):
        entry.pop("segmentation", None)  # Most of a file, and gigabytes as Python lists.
    return entry
