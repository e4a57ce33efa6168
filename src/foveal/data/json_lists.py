"""The FGVC benchmark's lists: one JSON object from each image's path to its class."""

import json
from pathlib import Path
from typing import Any

from foveal.data.files import is_image_name
from foveal.data.list_rows import Row
from foveal.data.text import printable, read_text
from foveal.errors import DatasetError

EXAMPLE = '{"cats/1.jpg": 0, "dogs/7.jpg": 1}'


def read_entries(path: Path) -> list[Row]:
    """A row of path and label for each entry, numbered from 1. No rows if the file is some other JSON."""
    try:
        # Pairs keep a path that is given twice. Numbers stay as they were written, however long.
        data: Any = json.loads(read_text(path), object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise DatasetError(
            f"{printable(path)}, line {error.lineno}: {error.msg}. Correct the JSON, which should read like {EXAMPLE}"
        ) from error
    except RecursionError:
        raise DatasetError(f"{printable(path)} is nested too deeply. It should read like {EXAMPLE}") from None
    if not isinstance(data, tuple) or not any(is_image_name(name.strip()) for name, _ in data):
        return []
    for number, (name, label) in enumerate(data, 1):
        if not isinstance(label, str | None):
            raise DatasetError(
                f"{printable(path)}, entry {number}: the label of {printable(name)} is not one number or name. "
                f"Write it like {EXAMPLE}"
            )
    return [Row(number, [name.strip(), (label or "").strip()]) for number, (name, label) in enumerate(data, 1)]
