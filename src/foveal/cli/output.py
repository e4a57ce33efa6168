"""Lines, tables, JSON and CSV. Users' text stays text in each."""

import csv
import errno
import io
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rich.cells import cell_len

from foveal.cli.process import abandon
from foveal.errors import FovealError
from foveal.text import for_terminal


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


def one_line(text: object) -> str:
    """With tabs and line ends spelt out too, so that a name cannot pass for another cell or row."""
    return for_terminal(text).replace("\t", "\\t").replace("\n", "\\n")


def tabbed(*cells: object) -> str:
    return "\t".join(map(one_line, cells))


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


def percent(share: float | None, spread: float | None = None) -> str:
    return "-" if share is None else f"{share:.1%}" + ("" if spread is None else f" ± {spread * 100:.1f}")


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


def csv_file(rows: Iterable[Iterable[object]], delimiter: str = ",") -> bytes:
    """With a byte-order mark, without which Excel garbles other scripts."""
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe makes it text; a number needs none."""
    risky = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky and not re.fullmatch(r"[+-][.,]?\d[\d.,' ]*([eE][+-]?\d+)?", cell) else cell


def picture_file(picture: Any, kind: str = "PNG", **options: Any) -> bytes:
    picture.save(content := io.BytesIO(), kind, quality=90, **options)
    return content.getvalue()
