"""Lines, tables and JSON. Users' text stays text in each."""

import errno
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rich.cells import cell_len

from foveal.cli.process import abandon
from foveal.errors import FovealError
from foveal.text import for_terminal, one_line


def write_stdout(text: str) -> None:
    """At once, so that a pipe gets each result as it comes."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        abandon(sys.stdout)
        if error.errno in (errno.EPIPE, errno.EINVAL):  # The second is Windows' word for a closed pipe.
            raise BrokenPipeError from None
        raise FovealError(
            f"Cannot write to standard output: {error.strerror}. Make room, or send it elsewhere."
        ) from error


def to_stdout(text: object) -> None:
    write_stdout(f"{for_terminal(text)}\n")


def to_stderr(text: object) -> None:
    with suppress(OSError):  # There is nowhere left to say so.
        sys.stderr.write(f"{for_terminal(text)}\n")  # In one piece, since other processes may share the terminal.


def warn(message: object, *_: Any, **__: Any) -> None:
    to_stderr(f"Warning: {message}")


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1, width: float = math.inf
) -> None:
    """Columns after the text ones align right. No cell is cut or wrapped, so that a name can be copied.

    Columns that pass `width` go on in another block below, which repeats the first.
    """
    blocks: list[list[list[str]]] = [[]]
    for index, column in enumerate(zip(header, *rows, strict=True)):
        cells = [one_line(cell) for cell in column]
        widest = max(map(cell_len, cells))
        gaps = (" " * (widest - cell_len(cell)) for cell in cells)
        cells = [cell + gap if index < text_columns else gap + cell for cell, gap in zip(cells, gaps, strict=True)]
        if len(blocks[-1]) > 1 and sum(cell_len(other[0]) + 2 for other in blocks[-1]) + widest > width:
            blocks.append([blocks[0][0]])
        blocks[-1].append(cells)
    to_stdout("\n\n".join("\n".join("  ".join(row).rstrip() for row in zip(*block, strict=True)) for block in blocks))


def json_line(data: Any) -> str:
    """JSON has no NaN or infinity, so they become null."""
    try:
        return json.dumps(data, allow_nan=False) + "\n"
    except ValueError:
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None)) + "\n"


def print_json(data: Any) -> None:
    write_stdout(json_line(data))


def json_file(results: Sequence[Mapping[str, Any]], *, lines: bool) -> bytes:
    return "".join(map(json_line, results if lines else [results])).encode()
