"""The report of a segmentation run, on images, point clouds or series."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from foveal.report.colours import css
from foveal.report.curves import History, Panel, draw_curves
from foveal.report.images import Embedded, thumbnail
from foveal.report.page import render
from foveal.types import SegmentationScores

__all__ = ["Triple", "segmentation_report"]

PANELS = (
    Panel("Loss", {"train_loss": "training", "val_loss": "validation"}),
    Panel("Validation scores", {"val_miou": "mean IoU", "val_accuracy": "accuracy"}, percent=True),
    Panel("Learning rate", {"lr": "learning rate"}),
)


class Triple(NamedTuple):
    """One input, with its labels and with the model's."""

    name: str
    input: Image.Image | None  # None where the other two show it well enough.
    truth: Image.Image
    predicted: Image.Image
    accuracy: float


def segmentation_report(
    *,
    title: str,
    facts: Mapping[str, str],
    notes: Sequence[str],
    history: History,
    best_step: int,
    scores: Mapping[str, SegmentationScores],
    colours: Sequence[int],
    train_counts: Mapping[str, int],
    worst: Sequence[Triple],
    typical: Sequence[Triple],
    augmented: Sequence[Image.Image],
    noun: str,
    unit: str,
    trained_on_val: bool = False,
) -> str:
    """Return one self-contained HTML page, to be written as UTF-8.

    The page is about the test split if there is one, and the examples should come from the same split. `colours`
    are in the order of its classes. `noun` is an input, such as "image", and `unit` is what has a label, such as
    "pixel"; `train_counts` counts those by class.
    """
    tested = "test" in scores
    shown = scores["test" if tested else "val"]
    return render(
        "segmentation.html",
        title=title,
        facts=facts,
        notes=notes,
        charts=draw_curves(history, PANELS, best_step=best_step),
        best_step=best_step,
        split="test" if tested else "validation",
        scores=shown,
        validation=scores.get("val") if tested else None,
        # Weakest first, since those are the classes to act on. Those that the split lacks come last.
        ranked=sorted(shown["classes"], key=lambda entry: (entry["iou"] is None, entry["iou"])),
        colours={entry["label"]: css(colour) for entry, colour in zip(shown["classes"], colours, strict=True)},
        counts={entry["label"]: entry["count"] for entry in shown["classes"]},
        train_counts=train_counts,
        worst=[(triple, _pictures(triple)) for triple in worst],
        typical=[(triple, _pictures(triple)) for triple in typical],
        augmented=[thumbnail(picture) for picture in augmented],
        noun=noun,
        unit=unit,
        trained_on_val=trained_on_val,
    )


def _pictures(triple: Triple) -> list[tuple[str, Embedded]]:
    named = {"Input": triple.input, "Truth": triple.truth, "Prediction": triple.predicted}
    return [(name, thumbnail(picture)) for name, picture in named.items() if picture is not None]
