"""The FGVC benchmark's lists: one JSON object from each image's path to its class."""

from pathlib import Path

from foveal.data.io.files import is_image_name
from foveal.data.io.syntax.jsons import parse_json
from foveal.data.io.text import read_text
from foveal.data.layouts.labels.rows import Row
from foveal.errors import DatasetError
from foveal.text import printable

EXAMPLE = '{"cats/1.jpg": 0, "dogs/7.jpg": 1}'


def read_entries(path: Path) -> list[Row]:
    """A row of path and label for each entry, numbered from 1. No rows if the file is some other JSON."""
    data = parse_json(printable(path), read_text(path), EXAMPLE, objects=tuple)  # A path may be given twice.
    if not isinstance(data, tuple) or not any(is_image_name(name.strip()) for name, _ in data):
        return []
    for number, (name, label) in enumerate(data, 1):
        if not isinstance(label, str | None):
            raise DatasetError(
                f"{printable(path)}, entry {number}: the label of {printable(name[:200])} is not one number or name. "
                f"Write it like {EXAMPLE}"
            )
    return [Row(number, [name.strip(), (label or "").strip()]) for number, (name, label) in enumerate(data, 1)]
