"""Lines of numbers, as the text formats hold them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foveal.data.io.text import check_line_length, check_lines
from foveal.errors import DatasetError
from foveal.text import quoted

MAX_LINE = 4 * 2**20  # Characters. A file of labels may have them all on one line.


class Line(NamedTuple):
    number: int
    text: str


def check_text(name: str, text: str) -> None:
    check_lines(name, text)
    check_line_length(name, text, MAX_LINE)


def content_lines(name: str, text: str, first: int = 1) -> list[Line]:
    """Without comments and blank lines."""
    check_text(name, text)
    lines = (line.partition("#")[0].strip(" \t\r\x1a\xa0") for line in text.split("\n"))
    return [Line(number, line) for number, line in enumerate(lines, first) if line]


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return cell.isascii() and "_" not in cell  # Python reads these, but NumPy does not.


def numbers(
    lines: Sequence[Line],
    name: str,
    *,
    width: int | None = None,
    columns: Sequence[int] | None = None,
    delimiter: str | None = None,
) -> np.ndarray:
    """As float64 (lines, columns). Each line must have `width` cells, or with no `width` at least the `columns`."""
    wanted = range(width or 0) if columns is None else columns
    if not lines:
        return np.zeros((0, len(wanted)))
    texts = [line.text for line in lines]
    try:
        values = np.loadtxt(texts, delimiter=delimiter, usecols=columns, comments=None, ndmin=2)
    except ValueError:
        pass
    else:
        even = columns is None or width is None or all(len(text.split(delimiter)) == width for text in texts)
        if even and values.shape == (len(lines), len(wanted)):
            return values
    for line in lines:  # Slowly, to say where.
        cells = [cell.strip() for cell in line.text.split(delimiter)]
        if len(cells) <= max(wanted) or width not in (None, len(cells)):
            raise bad_line(name, line, f"should have {width or max(wanted) + 1} values, not {len(cells)}")
        if bad := [cells[column] for column in wanted if not is_number(cells[column])]:
            raise bad_line(name, line, f"has {bad[0][:30]!r} in place of a plain number such as -12.5, or nan")
    raise DatasetError(f"{name} has stray control characters among its numbers. Export it again.")


def bad_line(name: str, line: Line, fault: str) -> DatasetError:
    return DatasetError(
        f"{name}, line {line.number}: {quoted(line.text)} {fault}. Correct it, or export the file again."
    )
