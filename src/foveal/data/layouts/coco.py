"""What COCO's files of boxes and of captions share: a list of images, and annotations that refer to them by id."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foveal.data.io.syntax.jsons import Pairs, parse_json
from foveal.data.io.text import read_text
from foveal.data.layouts.places import MAX_JSON_BYTES, Place
from foveal.data.layouts.tree import parts_of
from foveal.data.layouts.values import shown
from foveal.errors import DatasetError
from foveal.text import printable

MAX_OBJECTS = 30_000_000  # With lists. An annotation has about four, and COCO has under a million annotations.
OTHER_KINDS = ("person_keypoints_", "stuff_", "panoptic_", "image_info_")  # Files that can take gigabytes.

Entry = dict[Any, Any]

_IMAGE = '{"id": 1, "file_name": "1.jpg"}'
_REPEATED = object()  # The key under which an object holds a key that it had twice.


class CocoFile:
    """`examples` has an entry of each list but "images", for messages."""

    def __init__(self, file: Path, examples: dict[str, str]) -> None:
        self.file, self._examples = file, {"images": _IMAGE, **examples}
        example = "{" + ", ".join(f'"{section}": [{entry}]' for section, entry in self._examples.items()) + "}"
        text = read_text(file, limit=MAX_JSON_BYTES)
        if text.count("{") + text.count("[") > MAX_OBJECTS:
            raise DatasetError(f"{printable(file)} is over the limit of {MAX_OBJECTS:,} objects and lists. Split it.")
        self.data = parse_json(printable(file), text, example, objects=_slim, numbers=True, max_values=len(text))
        if not (isinstance(self.data, dict) and isinstance(self.data.get("images"), list)):
            raise Place(file, 1).error(f'there is no list of "images". The file should read like {example}')
        if _REPEATED in self.data:
            raise Place(file, 1).error(
                f"the object that starts here has {shown(self.data[_REPEATED])} twice. Keep one."
            )

    def entries(self, section: str) -> Iterator[tuple[Place, Entry]]:
        example = self._examples[section]
        if not isinstance(entries := self.data.get(section) or [], list):
            raise DatasetError(f'{printable(self.file)}: "{section}" is not a list. Write it like [{example}].')
        for number, entry in enumerate(entries, 1):
            place = Place(self.file, number, section)
            if not isinstance(entry, dict):
                raise place.error(f"this is not an object. Write it like {example}.")
            if _REPEATED in entry:
                raise place.error(f"{shown(entry[_REPEATED])} is there twice. Keep one.")
            yield place, entry

    def images(self) -> Iterator[tuple[Place, Entry, str, str]]:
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
                both = f"{shown(names[key])} and {shown(name)}"
                raise place.error(f"{both} have the same id, {shown(key)}. Give each its own.")
            yield place, entry, key, name

    def text(self, entry: Entry, key: str, place: Place) -> str:
        value = entry.get(key)
        if type(value) not in (str, int, float) or not (text := str(value).strip()):
            found = "missing or empty" if value is None or isinstance(value, str) else "not one text or number"
            raise place.error(f'"{key}" is {found}. Write the entry like {self._examples[place.section or ""]}.')
        return text

    def id(self, entry: Entry, key: str, place: Place) -> str:
        """7, 7.0 and "7" are one id."""
        if type(value := entry.get(key)) is int:  # Nearly all are.
            return str(value)
        text = self.text(entry, key, place)
        return text.removesuffix(".0") if isinstance(value, float) else text

    def image_of(self, entry: Entry, place: Place, images: dict[str, Any]) -> Any:
        """What `images` holds for the annotation's image."""
        if (key := self.id(entry, "image_id", place)) not in images:
            raise place.error(f"no image has the id {shown(key)}. Add the image, or remove the annotation.")
        return images[key]


def _slim(pairs: Pairs) -> Entry:
    entry: Entry = dict(pairs)
    if len(entry) < len(pairs):
        entry.update((_REPEATED, key) for key, value in pairs if entry[key] is not value)
    if entry.get("bbox"):
        entry.pop("segmentation", None)  # Most of a file, and gigabytes as Python lists.
    return entry
