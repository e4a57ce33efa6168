"""An item as people see it."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from foveal.data.layouts.texts import decoded
from foveal.data.modalities.items.coding import CloudCoding, Coded, Coding, SeriesCoding, TextCoding
from foveal.report.clouds import cloud_picture
from foveal.report.series import series_picture

_EXCERPT = 500


def picture(
    sample: Coded, coding: Coding, labels: np.ndarray | None = None, colours: Sequence[int] = ()
) -> Image.Image | str:
    """Of what the model reads. A text gives its start."""
    if isinstance(coding, CloudCoding):
        return cloud_picture(sample.values[:, :3], labels, colours)
    if isinstance(coding, SeriesCoding):
        return series_picture(measured(sample, coding), sample.times, labels, colours)
    if sample.second is None:
        return "".join(pieces(sample.values[:_EXCERPT], coding))
    return "\n\n".join(
        "".join(pieces(text[:_EXCERPT], coding))[:180] + "…" * (len(text) > 180)
        for text in (sample.values, sample.second)
    )


def measured(sample: Coded, coding: SeriesCoding) -> np.ndarray:
    """The scaled channels, with their gaps open again."""
    count = len(coding.channels)
    values = sample.values[:, :count]
    return np.where(sample.values[:, count : 2 * count] > 0.5, np.nan, values) if coding.gaps else values


def pieces(text: np.ndarray, coding: TextCoding) -> list[str]:
    return decoded(text, [f"{symbol} " for symbol in ("\ufffd", *coding.symbols)] if coding.unit == "symbols" else [])
