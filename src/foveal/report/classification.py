"""The report of a classification run, and its confusion matrix."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

from PIL import Image

from foveal.registry import ADAPTERS
from foveal.report.curves import LOSS, Panel
from foveal.report.page import Header, render, shown_split
from foveal.types import Adaptation, ClassificationScores

PANELS = LOSS, Panel("Validation scores", {"val_accuracy": "accuracy", "val_mean_recall": "mean recall"}, percent=True)
_STRIP_PIXELS = 2**20
MAX_WHOLE = 100  # Beyond this many classes the cells are too small to read, and too many to send.
EXCERPT = 24


class Sample(NamedTuple):
    """A picture of an input, or an excerpt of a text, and its caption."""

    image: Image.Image | str
    name: str  # The file's path, relative to the data.
    label: str
    predicted: str | None = None
    score: float | None = None  # The model's probability for `predicted`.


def classification_report(
    *,
    train_counts: Mapping[str, int],
    mistakes: Sequence[Sample],
    inputs: Sequence[Sample],
    augmented: Sequence[Sample],
    adaptation: Adaptation | None = None,
    tiles: Mapping[str, Any] | None = None,
    noun: str = "image",
    **header: Unpack[Header],
) -> str:
    """`mistakes` come worst first. `inputs` and `augmented` are at the model's resolution.

    `noun` is what an input is: "image", "shape", "series" or "text".
    """
    scores = header["scores"][shown_split(header)]
    adapter = ADAPTERS[adaptation["method"]] if adaptation else None
    return render(
        "classification.html",
        header,
        PANELS,
        wrong=sum(confusion["count"] for confusion in scores["confusions"]),
        matrix=confusion_rows(scores),
        train_counts=train_counts,
        adaptation=adaptation,
        adapter=adapter,
        probe=adaptation["probe"] if adaptation and adapter and not adapter.frozen else None,
        tiles=tiles,
        noun=noun,
        mistakes=mistakes,
        inputs=_few(inputs),
        augmented=_few(augmented),
    )


def _few(pictures: Sequence[Sample]) -> Sequence[Sample]:
    """Show fewer pictures if they are large. Shrinking them would hide what the model sees."""
    if not pictures or isinstance(first := pictures[0].image, str):
        return pictures
    return pictures[: max(1, _STRIP_PIXELS // (first.width * first.height))]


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
