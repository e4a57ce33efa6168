"""The report of an image-text matching run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from foveal.report.curves import History, Panel, draw_curves
from foveal.report.images import thumbnail
from foveal.report.page import render

_AT_TEN = {"val_image_to_text_recall_at_10": "to text", "val_text_to_image_recall_at_10": "to image"}
PANELS = (
    Panel("Training loss", {"train_loss": "training"}),
    Panel("Validation recall at 10", _AT_TEN, percent=True),
    Panel("Learning rate", {"lr": "learning rate"}),
)


class Example(NamedTuple):
    """A text and pictures, or a picture and texts."""

    query: Any
    top: Sequence[tuple[Any, bool]]  # The first candidates, and whether each matches.
    rank: int  # Of the best match, from 1.
    match: Any


def matching_report(
    *,
    history: History,
    best_step: int,
    scores: Mapping[str, Mapping[str, Any]],
    by_text: Sequence[Example],
    by_image: Sequence[Example],
    **header: object,
) -> str:
    """`header` has the title, the facts and the notes. The page is about the test split if there is one."""
    return render(
        "matching.html",
        charts=draw_curves(history, PANELS, best_step=best_step),
        best_step=best_step,
        split="test" if "test" in scores else "validation",
        scores=scores.get("test", scores["val"]),
        by_text=by_text,
        by_image=by_image,
        thumbnail=thumbnail,
        **header,
    )
