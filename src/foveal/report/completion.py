"""The report of an image completion run, and the pictures of one completion."""

from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np
from PIL import Image

from foveal.report.colours import BLUE
from foveal.report.curves import likelihood_panels
from foveal.report.page import Header, render

_WHITE_STD = 96  # On the pixels' scale of 0 to 255.
_PANEL = 256  # The longer side of each part of an overview.


def context_picture(image: Image.Image, known: np.ndarray) -> Image.Image:
    """Blue where a pixel is not given."""
    return Image.composite(image.convert("RGB"), Image.new("RGB", image.size, BLUE), Image.fromarray(known))


def std_picture(std: np.ndarray) -> Image.Image:
    """The standard deviation on one scale for all pictures: black is 0, and an undefined value is white."""
    return Image.fromarray((255 * np.nan_to_num(std / _WHITE_STD, nan=1).clip(0, 1)).round().astype(np.uint8))


def overview_picture(image: Image.Image, known: np.ndarray, std: np.ndarray) -> Image.Image:
    """The pixels given, the completion and its standard deviation, side by side."""
    small = known.shape[1], known.shape[0]
    width, height = (side * max(1, _PANEL // max(small)) for side in small)
    given = context_picture(image.resize(small, Image.Resampling.BILINEAR), known)
    sheet = Image.new("RGB", (3 * width + 16, height), "white")
    for index, part in enumerate((given, image, std_picture(std))):
        method = Image.Resampling.NEAREST if part.width <= width else Image.Resampling.BILINEAR
        sheet.paste(part.resize((width, height), method), (index * (width + 8), 0))
    return sheet


def completion_report(*, galleries: Mapping[str, Mapping[str, Sequence[Image.Image]]], **header: Unpack[Header]) -> str:
    """Each gallery maps row names to pictures."""
    return render(
        "completion.html", header, likelihood_panels(header["history"]), galleries=galleries, white=_WHITE_STD
    )
