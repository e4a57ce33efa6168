"""The report of an image completion run, and the pictures of one completion."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from foveal.report.curves import COLOURS, History, Panel, draw_curves
from foveal.report.images import thumbnail
from foveal.report.page import render

_WHITE_STD = 96  # Of 255.


def given_picture(image: Image.Image, known: np.ndarray) -> Image.Image:
    """Blue where a pixel is not given."""
    return Image.composite(image.convert("RGB"), Image.new("RGB", image.size, COLOURS[0]), Image.fromarray(known))


def deviation_picture(std: np.ndarray) -> Image.Image:
    """On one scale for all pictures, from black for none."""
    return Image.fromarray((255 * (std / _WHITE_STD).clip(0, 1)).round().astype(np.uint8))


def completion_report(
    *,
    history: History,
    best_step: int,
    scores: Mapping[str, Mapping[str, Any]],
    sheets: Mapping[str, Mapping[str, Sequence[Image.Image]]],
    **header: object,
) -> str:
    """`header` has the title, the facts, the notes and any caution. A sheet is named rows of pictures."""
    own = "train_task" if "train_task" in history[0] else "train_loss"  # A tree has further terms.
    panels = (
        Panel("Negative log-likelihood", {own: "training", "val_loss": "validation"}),
        Panel("Validation RMSE", {"val_rmse": "RMSE"}),
        Panel("Learning rate", {"lr": "learning rate"}),
    )
    return render(
        "completion.html",
        charts=draw_curves(history, panels, best_step=best_step),
        best_step=best_step,
        split="test" if "test" in scores else "validation",
        scores=scores.get("test", scores["val"]),
        sheets=sheets,
        thumbnail=thumbnail,
        white=_WHITE_STD,
        **header,
    )
