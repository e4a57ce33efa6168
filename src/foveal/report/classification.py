"""The report of an image classification run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from foveal.report.confusion import confusion_rows
from foveal.report.curves import Panel, draw_curves
from foveal.report.images import embed, thumbnail
from foveal.report.page import render
from foveal.types import Adaptation, ClassificationScores

__all__ = ["Picture", "classification_report"]

PANELS = (
    Panel("Loss", {"train_loss": "training", "val_loss": "validation"}),
    Panel("Validation scores", {"val_accuracy": "accuracy", "val_mean_recall": "mean recall"}, percent=True),
    Panel("Learning rate", {"lr": "learning rate"}),
)


class Picture(NamedTuple):
    """An image and its caption."""

    image: Image.Image
    name: str  # The file's path, relative to the data.
    label: str
    predicted: str | None = None
    score: float | None = None  # The model's probability for `predicted`.


def classification_report(
    *,
    title: str,
    facts: Mapping[str, str],
    notes: Sequence[str],
    history: Sequence[Mapping[str, float]],
    best_step: int,
    scores: Mapping[str, ClassificationScores],
    train_counts: Mapping[str, int],
    mistakes: Sequence[Picture],
    inputs: Sequence[Picture],
    augmented: Sequence[Picture],
    adaptation: Adaptation | None = None,
    caution: str | None = None,
    trained_on_val: bool = False,
) -> str:
    """Return one self-contained HTML page, to be written as UTF-8.

    `scores` holds "val" and perhaps "test". The page is about the test split if there is one, and `mistakes`
    should come from the same split, worst first. `inputs` and `augmented` are at the model's resolution.
    """
    tested = "test" in scores
    shown = scores["test" if tested else "val"]
    # Weakest first, since those are the classes to act on. Those that the split lacks come last.
    ranked = sorted(shown["classes"], key=lambda entry: (entry["recall"] is None, entry["recall"]))
    return render(
        "classification.html",
        title=title,
        facts=facts,
        notes=notes,
        charts=draw_curves(history, PANELS, best_step=best_step),
        best_step=best_step,
        split="test" if tested else "validation",
        scores=shown,
        validation=scores.get("val") if tested else None,
        wrong=sum(confusion["count"] for confusion in shown["confusions"]),
        matrix=confusion_rows(shown),
        ranked=ranked,
        train_counts=train_counts,
        adaptation=adaptation,
        probe=adaptation["probe"] if adaptation and adaptation["method"] != "linear" else None,
        caution=caution,
        trained_on_val=trained_on_val,
        mistakes=[(picture, thumbnail(picture.image)) for picture in mistakes],
        inputs=[(picture, embed(picture.image)) for picture in inputs],
        augmented=[(picture, embed(picture.image)) for picture in augmented],
    )
