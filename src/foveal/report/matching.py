"""The report of an image-text matching run."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from foveal.report.curves import Panel
from foveal.report.page import Header, render

_AT_TEN = {"val_image_to_text_recall_at_10": "to text", "val_text_to_image_recall_at_10": "to image"}
PANELS = (
    Panel("Training loss", {"train_loss": "training"}),
    Panel("Validation recall at 10", _AT_TEN, percent=True),
)


class Example(NamedTuple):
    """A text and pictures, or a picture and texts."""

    query: Any
    top: Sequence[tuple[Any, bool]]  # The first candidates, and whether each matches.
    rank: int  # The rank of the best match, from 1.
    match: Any


def matching_report(*, by_text: Sequence[Example], by_image: Sequence[Example], **header: Unpack[Header]) -> str:
    return render("matching.html", header, PANELS, by_text=by_text, by_image=by_image)
