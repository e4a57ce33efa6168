"""The report of a classification run, and its confusion matrix."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple, Unpack

from PIL import Image

from foveal.registry import ADAPTERS
from foveal.report.curves import LOSS, Panel
from foveal.report.page import Header, render, shown_split
from foveal.report.plots import Chart
from foveal.report.verdict import Verdict
from foveal.types import Adaptation, ClassificationScores

_PRECISION = Panel("Validation scores", {"val_ap": "average precision", "val_accuracy": "all right"}, percent=True)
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
    verdict: Verdict,
    wrong: int,
    mistakes: Sequence[Sample],
    thresholds: Sequence[tuple[str, str]] = (),
    curves: Sequence[Chart] = (),
    calibration: Chart | None = None,
    folds: Sequence[ClassificationScores] | None = None,
    doubted: int = 0,
    doubts: Sequence[Sample] = (),
    inputs: Sequence[Sample],
    augmented: Sequence[Sample],
    adaptation: Adaptation | None = None,
    tiles: Mapping[str, Any] | None = None,
    noun: str = "image",
    **header: Unpack[Header],
) -> str:
    """`mistakes` come worst first. `inputs` and `augmented` are at the model's resolution.

    `thresholds` each say where and how one does. `doubts` are the first of `doubted` labels.
    `noun` is what an input is: "image", "shape", "series" or "text".
    """
    scores = header["scores"][shown_split(header)]
    several = "f1" in scores
    adapter = ADAPTERS[adaptation["method"]] if adaptation else None
    return render(
        "classification.html",
        header,
        (LOSS, _PRECISION) if several else PANELS,
        several=several,
        verdict=verdict,
        wrong=wrong,
        thresholds=thresholds,
        curves=curves,
        calibration=calibration,
        folds=folds
        and {key: _spread([x[key] for x in folds]) for key in ("accuracy", "mean_recall", "auc", "ap", "ece")},
        fold_count=len(folds or ()),
        doubted=doubted,
        doubts=doubts,
        matrix=[] if several else confusion_rows(scores),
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


def _spread(values: Sequence[Any]) -> tuple[float, ...]:
    """The mean, the standard deviation, the least and the greatest."""
    known = [x for x in values if x is not None]
    return (fmean(known), stdev(known), min(known), max(known)) if len(known) > 1 else ()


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
