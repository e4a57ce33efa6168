"""The forms in which a task hands its scores and predictions to the command line. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from foveal.text import figure, tabbed

Result = Mapping[str, Any]


def result_line(result: Result) -> str:
    cells = _cells(result).items()
    return tabbed(*(x if not isinstance(x, float) else f"{x:.3f}" if "score" in key else figure(x) for key, x in cells))


def results_csv(results: Sequence[Result]) -> bytes:
    rows = [_cells(result) for result in results]
    header = {key: None for row in rows for key in row}
    return csv_file([header, *(map(row.get, header) for row in rows)])


def _cells(result: Result) -> dict[str, Any]:
    """The runners-up in "top" become label_2, score_2 and so on."""
    others = {f"{key}_{rank}": x for rank, other in enumerate(result.get("top", [])[1:], 2) for key, x in other.items()}
    return {key: x for key, x in result.items() if key != "top"} | others


class Predictions(NamedTuple):
    """What `foveal predict` prints or writes."""

    results: Iterable[Result]  # JSON data. Nothing is computed until it is read.
    line: Callable[[Result], str] = result_line
    csv: Callable[[Sequence[Result]], bytes] = results_csv
    noun: str = "prediction"
    folder: str | None = None  # The default for --out, if each result has two `File`s: the prediction and a preview.
    coco: Callable[[Sequence[Result]], Result] | None = None  # For an --out that ends in coco.json.
    # By the ending of --out: each fills a file without keeping the results, and says how many it wrote.
    writers: Mapping[str, Callable[[Path], int]] = {}
    only_written: bool = False  # Whether nothing but those can deliver them.


class File(NamedTuple):
    """A value of a result, which is written beside the others and replaced by its path."""

    ending: str  # After the input's stem. A preview's is one of `storage.provenance.PREVIEWS`.
    content: bytes | Path  # Or a temporary file that holds it, until the next result is drawn.


class ClassTable(NamedTuple):
    """What `foveal eval` prints above the scores."""

    header: Sequence[str]
    rows: Iterable[Sequence[str]]
    text_columns: int = 1  # The others align right.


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
