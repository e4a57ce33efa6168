"""The report of a detection run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.report.boxes import PALETTE, Drawn, with_boxes
from foveal.report.curves import History, Panel, draw_curves
from foveal.report.images import THUMBNAIL_SIDE, Embedded, embed
from foveal.report.page import render

PANELS = (
    Panel("Training loss", {"train_loss": "all terms", "train_score": "scores alone"}),
    Panel("Validation AP50", {"val_ap50": "seen classes"}, percent=True),
    Panel("Learning rate", {"lr": "learning rate"}),
)
# An image, its true boxes, the boxes that were found, their scores, and which of them are right.
Result = tuple[Image.Image, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class Search(NamedTuple):
    label: str
    seen: bool
    pictures: list[tuple[Embedded, str]]  # The example, and then each image that was searched, with its caption.

    @classmethod
    def of(
        cls, label: str, seen: bool, example: Image.Image, box: Sequence[float], results: Iterable[Result]
    ) -> "Search":
        pictures = [(with_boxes(example, [Drawn(box, PALETTE[2])], THUMBNAIL_SIDE), "The example")]
        for image, true, found, scores, right in results:
            boxes = [
                Drawn(x, PALETTE[0 if ok else 1], f"{p:.2f}") for x, p, ok in zip(found, scores, right, strict=True)
            ]
            words = f"{right.sum()} of {len(true)} found" if len(true) else "Not there"
            drawn = with_boxes(image, [*(Drawn(x, "#22272e") for x in true), *boxes[::-1]], THUMBNAIL_SIDE)
            pictures.append((drawn, f"{words}, {(~right).sum()} wrong"))
        return cls(label, seen, [(embed(picture), words) for picture, words in pictures])


def finding_report(*, history: History, best_step: int, scores: Mapping[str, Mapping[str, Any]], **rest: object) -> str:
    """The page is about the test split if there is one. `rest` is what the template shows as it is."""
    own = scores.get("test", scores["val"])
    return render(
        "finding.html",
        charts=draw_curves(history, PANELS, best_step=best_step),
        best_step=best_step,
        split="test" if "test" in scores else "validation",
        scores=own,
        untrained={row["label"]: row["ap50"] for row in own.get("untrained", {}).get("classes", ())},
        **rest,
    )
