"""An image under one heat map of the evidence. A large one is above its decisive regions at full resolution."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from foveal.report.boxes import DrawnBox, with_boxes
from foveal.report.colours import MUTED
from foveal.report.fonts import draw_text, shortened, text_width
from foveal.report.layout import GAP, WIDTH, grid, stacked

CROP_SIDE, CROPS = 296, 4

_HOT, _UNREAD, _BOX = (255, 70, 0), (70, 110, 190), "#0072b2"
_MOST_OPAQUE, _UNREAD_OPACITY = 0.75, 0.3
_SIDE, _LEAST_FALL = 520, 0.2


def heated(picture: Image.Image, heat: np.ndarray, boxes: Sequence[Sequence[float]]) -> Image.Image:
    """`heat` is from 0 to 1, or NaN where nothing was read. `boxes` are in the picture's pixels, and get numbers."""
    picture = picture.convert("RGB")
    for colour, opacity, method in (
        (_UNREAD, np.isnan(heat) * _UNREAD_OPACITY, Image.Resampling.NEAREST),
        (_HOT, _MOST_OPAQUE * np.nan_to_num(heat), Image.Resampling.BILINEAR),
    ):
        picture.paste(colour, mask=Image.fromarray((255 * opacity).astype(np.uint8)).resize(picture.size, method))
    # A little outside, so that the line hides nothing of a small region.
    wider = ([x + (5 if side > 1 else -5) for side, x in enumerate(box)] for box in boxes)
    return with_boxes(picture, [DrawnBox(box, _BOX, str(number)) for number, box in enumerate(wider, 1)][::-1])


def evidence_map(picture: Image.Image, falls: np.ndarray, label: str, caption: str) -> Image.Image:
    """`falls` are those of the log-odds. Colour runs up to the greatest, or to a fall that matters if that is less."""
    scale = _SIDE / max(picture.size)
    picture = picture.convert("RGB").resize([max(1, round(x * scale)) for x in picture.size], Image.Resampling.BICUBIC)
    level = falls.clip(0) / max(float(falls.max()), _LEAST_FALL)
    tiles = [(picture, "as the model sees it", ""), (heated(picture.convert("L"), level**1.5, []), "evidence", "")]
    factor = math.exp(min(float(falls.max()), 20))
    words = (
        f"The reddest place makes the odds of {shortened(label, 14, 400)} {factor:,.{int(factor < 10)}f} times as high."
    )
    if falls.max() < _LEAST_FALL:
        words = f"No one place decides: the evidence for {shortened(label, 14, 400)} is spread over the image."
    key = Image.new("RGB", (820, 24), "white")
    draw_text(ImageDraw.Draw(key), (0, 2), words, MUTED, 14)
    return stacked([grid(tiles, columns=2, min_width=150), key], caption)


def evidence_figure(
    overview: Image.Image, crops: Sequence[tuple[Image.Image, float, float]], label: str, caption: str, *, unread: bool
) -> Image.Image:
    """Each crop comes with its score, and the fraction of the original's resolution that it has."""
    text = f"1   The probability of {shortened(label, 14, 400)}, going by this place alone."
    text += " Blue tiles were blank, or not read." * unread
    key = Image.new("RGB", (236 + math.ceil(text_width(text, 14)), 40 + GAP), "white")
    ramp = Image.fromarray((255 * np.linspace(0, _MOST_OPAQUE, 200)).astype(np.uint8)[None].repeat(14, 0))
    key.paste("grey", (24, 14, 224, 28))
    key.paste(_HOT, (24, 14, 224, 28), ramp)
    for left, words in ((6, "0"), (232, text)):
        draw_text(ImageDraw.Draw(key), (left, 12), words, MUTED, 14)
    tiles = [
        (crop.convert("RGB"), f"{number}: {'full resolution' if scale >= 1 else f'scale {scale:.2g}'}", f"{score:.2f}")
        for number, (crop, score, scale) in enumerate(crops, 1)
    ]
    if overview.width + 2 * (CROP_SIDE + GAP) > WIDTH:
        return stacked([overview, key, grid(tiles, columns=CROPS, min_width=CROP_SIDE)], caption)
    beside = grid(tiles, columns=2, min_width=CROP_SIDE)
    both = Image.new("RGB", (overview.width + GAP + beside.width, max(overview.height, beside.height)), "white")
    both.paste(overview)
    both.paste(beside, (overview.width + GAP, 0))
    return stacked([both, key], caption)
