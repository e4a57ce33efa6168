"""Boxes drawn on a picture."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw

from foveal.report.colours import INK
from foveal.report.fonts import draw_text, shortened, text_width

# Okabe and Ito's colours, which stay apart under colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


class DrawnBox(NamedTuple):
    corners: Sequence[float]
    colour: str
    caption: str = ""


def with_boxes(image: Image.Image, boxes: Iterable[DrawnBox], side: int | None = None) -> Image.Image:
    """A copy with its long side at `side`, or its own. Later boxes lie on top. Any that is not finite is left out."""
    scale = (side or max(image.size)) / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    picture = image.convert("RGB").resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    draw, line = ImageDraw.Draw(picture), max(2, round(max(size) / 700))
    letters, placed = max(12, round(max(size) / 130)), []
    for corners, colour, caption in boxes:
        if all(map(math.isfinite, corners)):
            # Just outside the picture at most, since Pillow's coordinates are 32 bits wide.
            (x1, x2), (y1, y2) = (
                sorted(min(max(float(value) * scale, -2 * line), size[axis] + 2 * line) for value in corners[axis::2])
                for axis in (0, 1)
            )
            # To show on any background.
            draw.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline="white", width=line + 2)
            draw.rectangle((x1, y1, x2, y2), outline=colour, width=line)
            placed.append((x1, y1, colour, " ".join(caption.split())))
    for x1, y1, colour, text in placed:
        if text:
            text = _abridged(text, letters, min(20 * letters, size[0] - 6))
            wide, high = text_width(text, letters) + 6, letters + 5
            left, top = max(0, min(x1, size[0] - wide)), y1 - high if y1 >= high else max(0, y1)
            draw.rectangle((left, top, left + wide, top + high), colour)
            draw_text(draw, (left + 3, top + 1), text, INK if _is_pale(colour) else "white", letters)
    return picture


def _abridged(caption: str, size: int, width: float) -> str:
    """Cut before the last word, which is the score."""
    name, _, score = caption.rpartition(" ")
    if not name:
        return shortened(caption, size, max(width, 3 * size))
    return f"{shortened(name, size, max(size, width - text_width(f' {score}', size)))} {score}"


def _is_pale(colour: str) -> bool:
    return ImageColor.getcolor(colour, "L") > 140  # type: ignore[operator]
