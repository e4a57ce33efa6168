"""Boxes drawn on a picture."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from foveal.report.lettering import font

# Okabe and Ito's colours, which stay apart under colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


class Drawn(NamedTuple):
    corners: Sequence[float]
    colour: str
    caption: str = ""


def with_boxes(image: Image.Image, boxes: Iterable[Drawn], side: int | None = None) -> Image.Image:
    """A copy with its long side at `side`, or its own. Later boxes lie on top."""
    scale = (side or max(image.size)) / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    picture = image.convert("RGB").resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    draw, line = ImageDraw.Draw(picture), max(2, round(max(size) / 700))
    letters = font(max(12, round(max(size) / 130)))
    scaled = [([float(value) * scale for value in box.corners], *box[1:]) for box in boxes]
    for (x1, y1, x2, y2), colour, _ in scaled:
        draw.rectangle(
            (x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline="white", width=line + 2
        )  # So that it shows on any ground.
        draw.rectangle((x1, y1, x2, y2), outline=colour, width=line)
    for (x1, y1, _, _), colour, caption in scaled:
        if text := " ".join(caption.split())[:40]:
            wide, high = letters.getlength(text) + 6, letters.size + 5
            left, top = max(0, min(x1, size[0] - wide)), y1 - high if y1 >= high else y1
            draw.rectangle((left, top, left + wide, top + high), colour)
            draw.text((left + 3, top + 1), text, "white", letters)
    return picture
