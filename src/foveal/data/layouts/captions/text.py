"""Captions as text: their one spelling, and the pairs that every layout is read into."""

import os
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_image_name
from foveal.data.io.text import read_lines
from foveal.data.layouts.places import Place
from foveal.errors import DatasetError
from foveal.text import normalise, printable

MAX_CAPTION_CHARACTERS = 10_000


class Pair(NamedTuple):
    """An image and a caption as a file gives them."""

    place: Place
    name: str
    caption: str
    split: str | None = None


def clean(text: str) -> str:
    """The text in NFC, with one space for each run of white space and none at the ends."""
    return normalise(" ".join(text.split()))


def checked(text: str, place: Place) -> str:
    """The cleaned text, unless it is too long to be a caption."""
    if len(text := text.strip()) > MAX_CAPTION_CHARACTERS:
        raise place.error(
            f"the text has {len(text):,} characters, over the limit of {MAX_CAPTION_CHARACTERS:,}. Shorten it."
        )
    return clean(text)


def read_texts(path: str | os.PathLike[str]) -> list[str]:
    """The texts of a file that has one on each line: cleaned, in order, and each once."""
    file = Path(os.path.expanduser(path))
    if is_image_name(file.name):
        raise DatasetError(f"{printable(file)} is an image. Give a text file with one text on each line.")
    texts = (checked(line, Place(file, number)) for number, line in read_lines(file))
    if not (distinct := list(dict.fromkeys(texts))):
        raise DatasetError(f"{printable(file)} has no texts. Write one on each line.")
    return distinct
