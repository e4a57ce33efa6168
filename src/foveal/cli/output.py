"""Tables, JSON and CSV. Users' text stays text in each."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from foveal.data.text import counted, for_terminal


def to_stdout(text: object) -> None:
    print(for_terminal(text))


def to_stderr(text: object) -> None:
    sys.stderr.write(f"{for_terminal(text)}\n")  # In one piece, since other processes may share the terminal.


def process_number() -> int | None:
    """Among those that a launcher started."""
    several, rank = os.environ.get("WORLD_SIZE", "1") != "1", os.environ.get("RANK", "")
    return int(rank) if several and rank.isdecimal() else None


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """Never cut or wrapped, so that a name can be copied from it. Columns after the text ones align right."""
    cells = [[for_terminal(cell).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(row[i] + gap if i < text_columns else gap + row[i] for i, gap in enumerate(gaps)).rstrip())


def percent(share: float | None, spread: float | None = None) -> str:
    return "-" if share is None else f"{share:.1%}" + ("" if spread is None else f" ± {spread * 100:.1f}")


def accuracy_line(split: str, scores: Mapping[str, Any]) -> str:
    name = {"test": "Test accuracy", "val": "Validation accuracy", "train": "Training accuracy"}.get(split, "Accuracy")
    low, high = scores["accuracy_interval"]
    return (
        f"{name}: {scores['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}, n = {scores['count']:,}); "
        f"mean recall {scores['mean_recall']:.1%}"
    )


def recall_lines(split: str, scores: Mapping[str, Any]) -> str:
    name = {"test": "Test recall", "val": "Validation recall", "train": "Training recall"}.get(split, "Recall")
    texts = counted(scores["texts"], "caption")
    lines = [f"{name} at 1, 5 and 10, among {counted(scores['count'], 'image')} and {texts}:"]
    for way in ("image_to_text", "text_to_image"):
        keys = [f"{way}_recall_at_{k}" for k in (1, 5, 10)]
        own, chance = (", ".join(f"{part[key]:.1%}" for key in keys) for part in (scores, scores["chance"]))
        lines.append(f"  {way.replace('_', ' ')}: {own} (by chance {chance})")
    return "\n".join(lines)


def json_line(data: Any) -> str:
    return json.dumps(data) + "\n"


def results_json(results: Sequence[Mapping[str, Any]], out: str, as_json: bool) -> bytes:
    """A list for .json, and otherwise lines. With --json, a file holds what would have been printed."""
    return "".join(map(json_line, [results] if out.lower().endswith(".json") and not as_json else results)).encode()


def predictions_csv(results: Iterable[Mapping[str, Any]]) -> bytes:
    """With a byte-order mark, without which Excel garbles other scripts."""
    text = io.StringIO()
    writer = csv.writer(text)
    for number, result in enumerate(results):
        others = result.get("top", [])[1:]
        placed = ["rank"] if "rank" in result else []
        if not number:
            more = (f"{key}_{rank}" for rank in range(2, len(others) + 2) for key in ("label", "score"))
            writer.writerow(["input", "label", "score", *more, *placed])
        guesses = [cell for guess in (result, *others) for cell in (inert(guess["label"]), guess["score"])]
        writer.writerow([inert(result["input"]), *guesses, *(result[key] for key in placed)])
    return text.getvalue().encode("utf-8-sig")


def inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe makes it text; a number needs none."""
    risky = cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky and not re.fullmatch(r"[+-][.,]?\d[\d.,' ]*([eE][+-]?\d+)?", cell) else cell
