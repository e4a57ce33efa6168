"""The report of a classification run."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from foveal.data.text import for_terminal
from foveal.report.confusion import confusion_rows
from foveal.report.curves import Panel, draw_curves
from foveal.report.images import Embedded, embed, thumbnail
from foveal.report.page import render
from foveal.types import Adaptation, ClassificationScores

__all__ = ["Picture", "classification_report"]

EXCERPT = 400  # The most characters of a text that are shown.
PANELS = (
    Panel("Loss", {"train_loss": "training", "val_loss": "validation"}),
    Panel("Validation scores", {"val_accuracy": "accuracy", "val_mean_recall": "mean recall"}, percent=True),
    Panel("Learning rate", {"lr": "learning rate"}),
)


class Picture(NamedTuple):
    """A picture of an input, or an excerpt of a text, and its caption."""

    image: Image.Image | str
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
    noun: str = "image",
) -> str:
    """Return one self-contained HTML page, to be written as UTF-8.

    `scores` holds "val" and perhaps "test". The page is about the test split if there is one, and `mistakes`
    should come from the same split, worst first. `inputs` and `augmented` are at the model's resolution.
    `noun` is what an input is: "image", "shape", "series" or "text".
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
        noun=noun,
        mistakes=[(picture, _shown(picture, thumbnail)) for picture in mistakes],
        inputs=[(picture, _shown(picture, embed)) for picture in inputs],
        augmented=[(picture, _shown(picture, embed)) for picture in augmented],
    )


def _shown(picture: Picture, embedder: Callable[[Image.Image], Embedded]) -> Embedded | str:
    if not isinstance(picture.image, str):
        return embedder(picture.image)
    # A browser would drop control characters, or draw boxes for them.
    return for_terminal(picture.image[:EXCERPT].replace("\r\n", "\n")) + "…" * (len(picture.image) > EXCERPT)
