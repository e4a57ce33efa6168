"""Lay out a confusion matrix from the sparse counts in a split's scores."""

from collections import Counter
from typing import NamedTuple

from foveal.types import ClassificationScores

MAX_WHOLE = 100  # Beyond this many classes the cells are too small to read, and too many to send.
EXCERPT = 24


class Row(NamedTuple):
    """Where the images of one true class went."""

    number: int  # The class's place in the model's order, from 1. It tells apart names that are cut short.
    label: str
    total: int
    cells: list[int]
    elsewhere: int  # Predictions of classes that have no column.


def confusion_rows(scores: ClassificationScores) -> list[Row]:
    """Return a square matrix in the model's order: of every class, or of the most confused if there are many."""
    counts = Counter({(entry["label"], entry["label"]): entry["count"] for entry in scores["classes"]})
    for confusion in scores["confusions"]:
        counts[confusion["label"], confusion["predicted"]] += confusion["count"]
        counts[confusion["label"], confusion["label"]] -= confusion["count"]

    labels = [entry["label"] for entry in scores["classes"]]
    if len(labels) > MAX_WHOLE:
        chosen = _most_confused(scores)
        labels = [label for label in labels if label in chosen]

    rows = []
    for number, entry in enumerate(scores["classes"], 1):
        if entry["label"] in labels:
            cells = [counts[entry["label"], predicted] for predicted in labels]
            rows.append(Row(number, entry["label"], entry["count"], cells, entry["count"] - sum(cells)))
    return rows


def _most_confused(scores: ClassificationScores) -> set[str]:
    # Classes join in pairs: a class without the one it is taken for would show an empty row.
    chosen: set[str] = set()
    for confusion in scores["confusions"]:
        grown = chosen | {confusion["label"], confusion["predicted"]}
        if len(grown) > EXCERPT:
            break
        chosen = grown
    return chosen
