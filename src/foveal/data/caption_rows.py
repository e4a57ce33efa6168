"""Cut a list of captions into cells, keeping the punctuation that the csv module would lose.

That module drops the quotes of `"Stop" sign`, and cannot say whether a cell was quoted. People type both, and commas.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from foveal.data.caption_text import error_at
from foveal.data.files import is_image_name
from foveal.data.list_rows import Row

MAX_CELLS = 1_000

_QUOTED = r' *+"((?:[^"]++|"")*+)" *+'


class Record(NamedTuple):
    row: Row
    """Unquoted and trimmed, with no empty cells at the end."""
    written: list[str]
    """Every cell as it stands in the file."""


def is_quoted(cell: str) -> bool:
    return re.fullmatch(_QUOTED, cell) is not None


def unquote(cell: str) -> str:
    """Quotes are markup only if they enclose the whole cell."""
    quoted = re.fullmatch(_QUOTED, cell) if '"' in cell else None
    return (quoted[1].replace('""', '"') if quoted else cell).strip()


def cut_records(file: Path, text: str, delimiter: str) -> Iterator[Record]:
    """The rows that hold anything."""
    separator = re.escape(delimiter)
    cell = re.compile(rf"{_QUOTED}(?=[{separator}\n]|\Z)|[^{separator}\n]*+")
    line, start = 1, 0
    while start < len(text):
        written: list[str] = []
        end = start - 1
        while not written or text.startswith(delimiter, end):
            found = cell.match(text, end + 1)
            assert found  # The pattern also matches nothing.
            written.append(found[0])
            end = found.end()
            if len(written) > MAX_CELLS:
                raise error_at(
                    file, f"line {line}", f"there are over {MAX_CELLS:,} cells. Put each image on its own line."
                )
        cells = list(map(unquote, written))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Record(Row(line, cells), written)
        line += text.count("\n", start, end) + 1
        start = end + 1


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
