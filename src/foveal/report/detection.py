"""The report of a detection run."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Unpack

import numpy as np
from PIL import Image

from foveal.config import Detect
from foveal.report.boxes import PALETTE, DrawnBox, with_boxes
from foveal.report.colours import INK
from foveal.report.curves import Panel
from foveal.report.images import THUMBNAIL_SIDE, Embedded, embed
from foveal.report.page import Header, render, shown_split

PANELS = (
    Panel("Training loss", {"train_loss": "all terms", "train_score": "scores alone"}),
    Panel("Validation AP50", {"val_ap50": "seen classes"}, percent=True),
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
        first = embed(with_boxes(example, [DrawnBox(box, PALETTE[2])], THUMBNAIL_SIDE)), "The example"
        return cls(label, seen, [first, *(captioned(x, [f"{score:.2f}" for score in x[3]]) for x in results)])


def captioned(result: Result, texts: Sequence[str]) -> tuple[Embedded, str]:
    """`texts` are written on the boxes that were found."""
    image, true, found, _, right = result
    boxes = [DrawnBox(x, PALETTE[0 if ok else 1], text) for x, text, ok in zip(found, texts, right, strict=True)]
    drawn = with_boxes(image, [*(DrawnBox(x, INK) for x in true), *boxes[::-1]], THUMBNAIL_SIDE)
    text = f"{right.sum()} of {len(true)} found" if len(true) else "Not there"
    return embed(drawn), f"{text}, {(~right).sum()} wrong"


def detection_report(
    *,
    settings: Detect,
    searches: Sequence[Search],
    predicted: Sequence[tuple[Embedded, str]] = (),
    **header: Unpack[Header],
) -> str:
    plain = header["scores"][shown_split(header)].get("untrained", {})
    untrained = {row["label"]: row["ap50"] for row in plain.get("classes", ())}
    pictures = {"searches": searches, "predicted": predicted}
    return render("detection.html", header, PANELS, settings=settings, untrained=untrained, **pictures)
