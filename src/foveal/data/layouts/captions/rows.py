"""The rows of a list of captions. Each cell is also kept as it was written, since people type quotes and commas."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_image_name
from foveal.data.io.syntax.rows import cut_as_written, unquoted
from foveal.data.layouts.labels.rows import Row
from foveal.text import printable

MAX_CELLS = 1_000


class Record(NamedTuple):
    row: Row
    """Unquoted and trimmed, with no empty cells at the end."""
    written: list[str]
    """Every cell as it stands in the file."""


def cut_records(file: Path, text: str, delimiter: str) -> Iterator[Record]:
    """The rows that hold anything."""
    for line, written in cut_as_written(printable(file), text, delimiter, max_columns=MAX_CELLS):
        cells = list(map(unquoted, written))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Record(Row(line, cells), written)


def has_open_quote(record: Record, delimiter: str) -> bool:
    """Whether a quote is never closed, or is closed only after it has swallowed the row of another image."""
    for index, cell in enumerate(record.written):
        if not cell.lstrip(" ").startswith('"'):
            continue
        if "\n" in cell:
            rows = (line.split(delimiter) for line in cell.split("\n") if delimiter in line)
            if any(is_image_name(part.strip(' "')) for row in rows for part in row):
                return True
        elif cell.count('"') == 1 and not any('"' in later for later in record.written[index + 1 :]):
            return True
    return False
