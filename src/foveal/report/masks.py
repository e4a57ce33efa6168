"""Classes painted over an image, and the legend of their colours."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from foveal.report.colours import INK, as_rgb, check_labels, css
from foveal.report.fonts import draw_text, shortened, text_width

OPACITY = 0.6
_NARROWEST = 240  # A legend's minimum width. A smaller picture is centred above it.


def overlay(image: Image.Image, indices: np.ndarray, colours: Sequence[int]) -> Image.Image:
    """Tint each pixel with the colour of its class in `indices` (height, width). Those of -1 stay as they are."""
    check_labels(indices, (image.height, image.width), colours)
    table = np.zeros((len(colours) + 1, 4), np.uint8)  # The last row, which -1 reads, is transparent.
    table[:-1, :3], table[:-1, 3] = as_rgb(colours), round(255 * OPACITY)
    # One 32-bit word for each pixel is several times quicker to look up than four bytes.
    words = table.view(np.uint32).ravel().take(indices)
    paint = Image.fromarray(words.view(np.uint8).reshape(*indices.shape, 4))
    picture = image.convert("RGB")
    picture.paste(paint, mask=paint)
    return picture


def with_legend(picture: Image.Image, names: Sequence[str], colours: Sequence[int]) -> Image.Image:
    """The picture above a strip of names, each beside its colour. The letters grow with the picture."""
    if len(names) != len(colours):
        raise ValueError(f"Each name needs one colour, got {len(names)} names and {len(colours)} colours.")
    if not names:
        return picture.convert("RGB")
    width = max(picture.width, _NARROWEST)
    size = max(12, width // 90)
    margin, swatch, pitch = size * 2 // 3, size * 3 // 2, size * 3 // 2
    placed, left, row = [], margin, 0
    for name in names:
        name = shortened(name, size, min(24 * size, width - 2 * margin - swatch))
        wide = swatch + math.ceil(text_width(name, size))
        if left > margin and left + wide > width - margin:
            left, row = margin, row + 1
        placed.append((name, left, picture.height + margin + row * pitch))
        left += wide + size

    canvas = Image.new("RGB", (width, picture.height + (row + 1) * pitch + 3 * margin // 2), "white")
    canvas.paste(picture.convert("RGB"), ((width - picture.width) // 2, 0))
    draw = ImageDraw.Draw(canvas)
    for (name, left, top), colour in zip(placed, colours, strict=True):
        draw.rectangle((left, top + 1, left + size, top + 1 + size), css(colour))
        draw_text(draw, (left + swatch, top), name, INK, size)
    return canvas
