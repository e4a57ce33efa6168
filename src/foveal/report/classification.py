"""The report of a classification run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Unpack

from PIL import Image

from foveal.report.confusion import confusion_rows
from foveal.report.curves import LOSS, Panel
from foveal.report.page import Header, render, shown_split
from foveal.types import Adaptation

PANELS = LOSS, Panel("Validation scores", {"val_accuracy": "accuracy", "val_mean_recall": "mean recall"}, percent=True)
_STRIP_PIXELS = 2**20


class Picture(NamedTuple):
    """A picture of an input, or an excerpt of a text, and its caption."""

    image: Image.Image | str
    name: str  # The file's path, relative to the data.
    label: str
    predicted: str | None = None
    score: float | None = None  # The model's probability for `predicted`.


def classification_report(
    *,
    train_counts: Mapping[str, int],
    mistakes: Sequence[Picture],
    inputs: Sequence[Picture],
    augmented: Sequence[Picture],
    adaptation: Adaptation | None = None,
    noun: str = "image",
    **header: Unpack[Header],
) -> str:
    """`mistakes` come worst first. `inputs` and `augmented` are at the model's resolution.

    `noun` is what an input is: "image", "shape", "series" or "text".
    """
    scores = header["scores"][shown_split(header)]
    return render(
        "classification.html",
        header,
        PANELS,
        wrong=sum(confusion["count"] for confusion in scores["confusions"]),
        matrix=confusion_rows(scores),
        train_counts=train_counts,
        adaptation=adaptation,
        probe=adaptation["probe"] if adaptation and adaptation["method"] != "linear" else None,
        noun=noun,
        mistakes=mistakes,
        inputs=_few(inputs),
        augmented=_few(augmented),
    )


def _few(pictures: Sequence[Picture]) -> Sequence[Picture]:
    """Of large inputs, fewer are shown. Shrinking them would hide what the model sees."""
    if not pictures or isinstance(first := pictures[0].image, str):
        return pictures
    return pictures[: max(1, _STRIP_PIXELS // (first.width * first.height))]
