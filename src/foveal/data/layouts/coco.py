"""What COCO's files of boxes and of captions share: a list of images, and annotations that refer to them by id."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foveal.data.io.structured import JsonPairs, parse_json, unique_keys
from foveal.data.io.text import Place, read_text
from foveal.data.layouts.tree import parts_of
from foveal.errors import DatasetError
from foveal.text import printable, quoted

MAX_JSON_BYTES = 2**31  # COCO's instances_train2017.json has 450 MB, and LVIS's about 1 GB.
MAX_OBJECTS = 30_000_000  # With lists. An annotation has about four, and COCO has under a million annotations.
OTHER_KINDS = ("person_keypoints_", "stuff_", "panoptic_", "image_info_")  # Files that can take gigabytes.

CocoEntry = dict[str, Any]
_UNITS = {"images": "image", "annotations": "annotation", "categories": "category"}

_IMAGE = '{"id": 1, "file_name": "1.jpg"}'


class CocoFile:
    """`examples` has an entry of each list but "images", for messages."""

    def __init__(self, file: Path, examples: dict[str, str], *, outlines: bool = False) -> None:
        examples = {"images": _IMAGE, **examples}
        self.file, self._examples = file, {_UNITS[section]: entry for section, entry in examples.items()}
        example = "{" + ", ".join(f'"{section}": [{entry}]' for section, entry in examples.items()) + "}"
        text = read_text(file, limit=MAX_JSON_BYTES)
        if text.count("{") + text.count("[") > MAX_OBJECTS:
            raise DatasetError(f"{file} is over the limit of {MAX_OBJECTS:,} objects and lists. Split it.")
        self.data = parse_json(
            printable(file),
            text,
            example,
            objects=unique_keys if outlines else _without_polygons,
            numbers=True,
            max_values=len(text),
        )
        if not (isinstance(self.data, dict) and isinstance(self.data.get("images"), list)):
            raise Place(file).error(f'there is no list of "images". The file should read like {example}')

    def entries(self, section: str) -> Iterator[tuple[Place, CocoEntry]]:
        example = self._examples[_UNITS[section]]
        if not isinstance(entries := self.data.get(section) or [], list):
            raise DatasetError(f'{self.file}: "{section}" is not a list. Write it like [{example}].')
        for number, entry in enumerate(entries, 1):
            place = Place(self.file, number, _UNITS[section])
            if not isinstance(entry, dict):
                raise place.error(f"this is not an object. Write it like {example}.")
            yield place, entry

    def images(self) -> Iterator[tuple[Place, CocoEntry, str, str]]:
        """Each entry, with its id and the path of its file."""
        names: dict[str, str] = {}
        for place, entry in self.entries("images"):
            key = self.id(entry, "id", place)
            if "file_name" not in entry and "coco_url" in entry:  # LVIS has only .../train2017/000000000009.jpg.
                name = "/".join(parts_of(self.text(entry, "coco_url", place))[-2:])
            else:
                name = self.text(entry, "file_name", place).replace("\\", "/")
            if not parts_of(name):
                raise place.error('"file_name" names no file. Give the name of the image.')
            if names.setdefault(key, name) != name:
                both = f"{quoted(names[key])} and {quoted(name)}"
                raise place.error(f"{both} have the same id, {quoted(key)}. Give each its own.")
            yield place, entry, key, name

    def text(self, entry: CocoEntry, key: str, place: Place) -> str:
        value = entry.get(key)
        if type(value) not in (str, int, float) or not (text := str(value).strip()):
            found = "missing or empty" if value is None or isinstance(value, str) else "not one text or number"
            raise place.error(f'"{key}" is {found}. Write the entry like {self._examples[place.unit]}.')
        return text

    def id(self, entry: CocoEntry, key: str, place: Place) -> str:
        """7, 7.0 and "7" are one id."""
        if type(value := entry.get(key)) is int:  # Nearly all are.
            return str(value)
        text = self.text(entry, key, place)
        return text.removesuffix(".0") if isinstance(value, float) else text

    def image_of(self, entry: CocoEntry, place: Place, images: dict[str, Any]) -> Any:
        """What `images` holds for the annotation's image."""
        if (key := self.id(entry, "image_id", place)) not in images:
            raise place.error(f"no image has the id {quoted(key)}. Add the image, or remove the annotation.")
        return images[key]


def _without_polygons(pairs: JsonPairs) -> CocoEntry:
    entry = unique_keys(pairs)
    if entry.get("bbox"):
        entry.pop("segmentation", None)  # Most of a file, and gigabytes as Python lists.
    return entry
