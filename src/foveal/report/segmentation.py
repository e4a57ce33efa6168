"""The report of a segmentation run, on images, point clouds or series."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Unpack

from PIL import Image

from foveal.report.colours import css
from foveal.report.curves import LOSS, Panel
from foveal.report.page import Header, render, shown_split

PANELS = LOSS, Panel("Validation scores", {"val_miou": "mean IoU", "val_accuracy": "accuracy"}, percent=True)


class Comparison(NamedTuple):
    """One input, with its labels and with the model's."""

    name: str
    input: Image.Image | None  # None where the other two show it well enough.
    truth: Image.Image
    predicted: Image.Image
    accuracy: float


def segmentation_report(
    *,
    colours: Sequence[int],
    train_counts: Mapping[str, int],
    worst: Sequence[Comparison],
    typical: Sequence[Comparison],
    augmented: Sequence[Image.Image],
    noun: str,
    unit: str,
    **header: Unpack[Header],
) -> str:
    """`colours` are in the order of the classes.

    `noun` is an input, such as "image", and `unit` is what has a label, such as "pixel"; `train_counts` counts those
    by class.
    """
    classes = header["scores"][shown_split(header)]["classes"]
    return render(
        "segmentation.html",
        header,
        PANELS,
        colours={entry["label"]: css(colour) for entry, colour in zip(classes, colours, strict=True)},
        train_counts=train_counts,
        worst=worst,
        typical=typical,
        augmented=augmented,
        noun=noun,
        unit=unit,
    )
