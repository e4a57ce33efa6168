"""A contact sheet of what each latent, prompt or causal layer attends to."""

import math
from collections.abc import Mapping

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from foveal.report.lettering import INK, MUTED, font, length, shortened, write

__all__ = ["attention_sheet", "focus_sheet", "prompt_sheet"]

# Colour runs from zero to a map's peak, but to no less than this multiple of uniform attention.
# Stretching every map to its own range would make a ripple look like a sharp focus.
MIN_FULL_SCALE = 4.0
OPACITY = 0.55

WIDTH, MARGIN, GAP, LABEL, HEADER, LEGEND = 1240, 24, 16, 22, 40, 76

_FOCUS_NOTES = (
    "Attention: a row for each patch and a column for each patch that it draws on, both in the order of reading. Each "
    "row is scaled to its peak.",
    "Receptive field: the patches that the last token draws on in this layer. Gradient, of a classifier: those on "
    "which the loss of the predicted class depends.",
    f"Colour runs from zero to a map's peak, or to {MIN_FULL_SCALE:g}× an even spread. Over-focus is 0 for an even "
    "spread and 1 for a single patch; bright columns are its mark.",
)

Tile = tuple[Image.Image, str, str]  # A picture, and the words above its left and right corners.


def attention_sheet(image: Image.Image, maps: np.ndarray, *, caption: str) -> Image.Image:
    """Show `image`, the mean of `maps` over it, and then each map, numbered from 0.

    `maps` is (latents, rows, columns). Each sums to 1 and covers the whole image. A single map is shown once.
    """
    if maps.ndim != 3 or not maps.size:
        raise ValueError(f"maps must have the shape (latents, rows, columns), got {maps.shape}.")
    count = len(maps)
    overview = {"attention" if count == 1 else f"mean of {count} latents": maps.mean(0)}
    return _sheet(image, overview, maps if count > 1 else maps[:0], caption)


def prompt_sheet(image: Image.Image, maps: np.ndarray, *, caption: str, first: str, discarded: bool) -> Image.Image:
    """The same for a ViT: the map of `first`, which is its class token, the prompts' mean, and each prompt's.

    A map sums to the share of attention that goes to the patches, and is drawn as if that were all of it.
    """
    shares = maps.sum((1, 2), keepdims=True)
    maps = maps / np.maximum(shares, np.finfo(np.float32).tiny)
    overview = {f"{first}, {shares[0].item():.0%} on patches": maps[0]}
    if len(maps) > 1:
        overview[f"mean of {len(maps) - 1} prompts, {shares[1:].mean():.0%} on patches"] = maps[1:].mean(0)
    caption += "; what VPT-deep's prompts gather is discarded" if discarded and len(maps) > 1 else ""
    return _sheet(image, overview, maps[1:], caption)


def focus_sheet(
    image: Image.Image, maps: Mapping[str, np.ndarray], scores: Mapping[str, float], *, caption: str
) -> Image.Image:
    """A De-focus layer: its attention matrix, and its receptive field and any gradient map over the image."""
    side = (WIDTH + GAP) // 4 - GAP
    shown = _fit(image.convert("RGB"), side, side)
    tiles = [(shown, "image", "")]
    for name, values in maps.items():
        if name == "attention":
            picture = Image.fromarray(_colours(np.nan_to_num(values), side, side))
        else:
            picture = overlay(_backdrop(shown), values / max(values.mean(), np.finfo(np.float32).tiny))
        score = "" if math.isnan(scores[name]) else f"over-focus {scores[name]:.2f}"
        tiles.append((picture, name.replace("_", " "), score))
    notes = Image.new("RGB", (WIDTH, 20 * len(_FOCUS_NOTES)), "white")
    ImageDraw.Draw(notes).multiline_text((0, 0), "\n".join(_FOCUS_NOTES), MUTED, font(13), spacing=7)
    return stacked([grid(tiles, columns=4, min_width=side), notes], caption)


def _sheet(image: Image.Image, overview: dict[str, np.ndarray], maps: np.ndarray, caption: str) -> Image.Image:
    def gain_of(weights: np.ndarray) -> np.ndarray:
        """In multiples of uniform attention."""
        return weights.astype(np.float32) * weights.size

    across = len(overview) + 1
    large = _fit(image.convert("RGB"), (WIDTH + GAP) // across - GAP, 420)
    tiles = [
        (overlay(_backdrop(large), gain_of(x)), name, f"peak {peak_text(gain_of(x))}") for name, x in overview.items()
    ]
    blocks = [grid([(large, "image", ""), *tiles], columns=across, min_width=250 if across == 2 else 380)]
    if len(maps):
        columns = 5 if len(maps) == 10 else 4 if len(maps) <= 16 else 8
        side = (WIDTH + GAP) // columns - GAP
        if image.width > 2 * image.height:  # A strip needs the width more than the sheet needs to be short.
            columns //= 2
        backdrop = _backdrop(_fit(image, (WIDTH + GAP) // columns - GAP, side * 4 // 3))
        tiles = [
            (overlay(backdrop, gain), f"#{index}", peak_text(gain)) for index, gain in enumerate(map(gain_of, maps))
        ]
        blocks.append(grid(tiles, columns=(WIDTH + GAP) // (max(backdrop.width, 100) + GAP), min_width=100))
    blocks.insert(1, legend())
    return stacked(blocks, caption)


def stacked(blocks: list[Image.Image], caption: str) -> Image.Image:
    caption = shortened(caption, 20, 3 * WIDTH)
    width = max(math.ceil(length(caption, 20)), *(block.width for block in blocks))
    height = HEADER + sum(block.height for block in blocks)
    sheet = Image.new("RGB", (width + 2 * MARGIN, height + 2 * MARGIN), "white")
    write(ImageDraw.Draw(sheet), (MARGIN, MARGIN), caption, INK, 20)
    top = MARGIN + HEADER
    for block in blocks:
        sheet.paste(block, (MARGIN, top))
        top += block.height
    return sheet


def overlay(backdrop: Image.Image, gain: np.ndarray) -> Image.Image:
    """Colour an RGB picture by a map in multiples of uniform attention. Tokens stay blocks, as the model has them."""
    level = np.nan_to_num(gain)
    colours = _colours(level / max(level.max(), MIN_FULL_SCALE), backdrop.height, backdrop.width)
    return Image.blend(backdrop, Image.fromarray(colours), OPACITY)


def _colours(level: np.ndarray, height: int, width: int) -> np.ndarray:
    for axis, pixels in enumerate((height, width)):
        # Repeats tokens that span several pixels. Where tokens share a pixel it keeps the largest, so no peak is lost.
        level = np.maximum.reduceat(level, np.arange(pixels) * level.shape[axis] // pixels, axis)
    return matplotlib.colormaps["inferno"](level, bytes=True)[..., :3]


def peak_text(gain: np.ndarray) -> str:
    peak = float(gain.max())
    return f"{peak:.1f}×" if peak < 100 else f"{peak:,.0f}×"


def _fit(image: Image.Image, width: int, height: int) -> Image.Image:
    scale = min(width / image.width, height / image.height)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale >= 3 else Image.Resampling.LANCZOS, reducing_gap=3)


def _backdrop(image: Image.Image) -> Image.Image:
    # Grey, so that all colour is attention; stretched, so that faint texture survives under it.
    return ImageOps.autocontrast(image.convert("L")).convert("RGB")


def grid(tiles: list[Tile], *, columns: int, min_width: int) -> Image.Image:
    width, height = tiles[0][0].width, max(picture.height for picture, _, _ in tiles)
    width = max(width, min_width)  # Room for the words, however narrow the picture.
    columns = min(columns, len(tiles))
    pitch = LABEL + height + GAP
    block = Image.new("RGB", (columns * (width + GAP) - GAP, math.ceil(len(tiles) / columns) * pitch), "white")
    draw, letters = ImageDraw.Draw(block), font(14)
    for index, (picture, name, peak) in enumerate(tiles):
        left, top = index % columns * (width + GAP), index // columns * pitch
        draw.text((left, top + 2), name, INK, letters)
        draw.text((left + width, top + 2), peak, MUTED, letters, anchor="ra")
        block.paste(picture, (left + (width - picture.width) // 2, top + LABEL))
    return block


def legend(opacity: float = OPACITY, where: str = "on a tile") -> Image.Image:
    block = Image.new("RGB", (820, LEGEND), "white")
    ramp = Image.fromarray(_colours(np.linspace(0, 1, 200)[None], 14, 200))
    block.paste(Image.blend(Image.new("RGB", ramp.size, "grey"), ramp, opacity), (0, 12))
    draw, letters = ImageDraw.Draw(block), font(13)
    draw.text((0, 30), "0", MUTED, letters)
    draw.text((200, 30), f"peak or {MIN_FULL_SCALE:g}×", MUTED, letters, anchor="ra")
    draw.text(
        (224, 10), f"The figure {where} is its peak, as a multiple of attention spread evenly (1×).", MUTED, letters
    )
    draw.text(
        (224, 30), f"Colour runs from zero to that peak, or to {MIN_FULL_SCALE:g}× if the peak is less.", MUTED, letters
    )
    return block
