"""COCO's captions."""

import re
from collections.abc import Iterator
from pathlib import Path

from foveal.data.layouts.captions.text import Pair
from foveal.data.layouts.coco import CocoFile
from foveal.text import counted, format_names

_EXAMPLES = {"annotations": '{"image_id": 1, "caption": "A dog."}'}


def is_coco(text: str) -> bool:
    """Whether the text has COCO's annotations, of any kind. It is not parsed, so damage is left for the reader."""
    return re.search(r'"annotations"\s*:\s*\[', text) is not None


def has_caption_key(text: str) -> bool:
    return re.search(r'"caption"\s*:', text) is not None


def read_coco(file: Path, notes: list[str]) -> Iterator[Pair]:
    coco = CocoFile(file, _EXAMPLES)
    names = {key: name for _, _, key, name in coco.images()}
    bare = dict.fromkeys(names.values())
    for place, entry in coco.entries("annotations"):
        bare.pop(name := coco.image_of(entry, place, names), None)
        caption = entry.get("caption", False)  # Unlike a missing one, an empty one is only skipped.
        is_text = isinstance(caption, str | None)
        yield Pair(place, name, (caption or "") if is_text else coco.text(entry, "caption", place))
    if bare:
        notes.append(
            f"Left out {counted(len(bare), 'image')} in {file.name} with no captions: {format_names(bare, 3)}."
        )
