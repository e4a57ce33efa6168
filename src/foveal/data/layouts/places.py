"""Where in a file something was written."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.text import read_text
from foveal.errors import DatasetError
from foveal.text import printable

MAX_JSON_BYTES = 2**31  # COCO's instances_train2017.json has 450 MB, and LVIS's about 1 GB.

_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_SKIPPING = json.JSONDecoder(object_pairs_hook=lambda pairs: None, strict=False)
_ENTRIES = {"images": "image", "annotations": "annotation", "categories": "category"}


class Place(NamedTuple):
    file: Path
    number: int
    """A line, or an entry of `section`. Both count from 1."""
    section: str | None = None
    """One of the lists in a COCO file."""

    def __str__(self) -> str:
        return f"{self.file.name}, {self.where}"

    @property
    def where(self) -> str:
        return f"{_ENTRIES.get(self.section or '', 'line')} {self.number}"

    def error(self, message: str) -> DatasetError:
        where = self.where
        if self.section:
            where = f"line {_line_of(self.file, self.section, self.number)} ({where})"
        return DatasetError(printable(f"{self.file}, {where}: {message}"))


def _line_of(file: Path, section: str, number: int) -> int:
    """Python's parser keeps no positions, so the file is read again."""
    text = read_text(file, limit=MAX_JSON_BYTES)
    members = _values(text, text.index("{"))
    with suppress(RecursionError):  # The stack is deeper here than it was for the first reading.
        for key, value in zip(members, members, strict=False):
            if _SKIPPING.raw_decode(text, key)[0] == section:
                return text.count("\n", 0, next(islice(_values(text, value), number - 1, None), value)) + 1
    return 1


def _values(text: str, opening: int) -> Iterator[int]:
    """Where each value of a list starts, or each key and value of an object."""
    at = opening + 1
    while (gap := _BETWEEN_VALUES.match(text, at)) and text[gap.end()] not in "]}":
        yield gap.end()
        at = _SKIPPING.raw_decode(text, gap.end())[1]
