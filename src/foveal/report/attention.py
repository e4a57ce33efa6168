"""Figures of what each latent, prompt or causal layer attends to."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from foveal.report.colours import MUTED
from foveal.report.fonts import font
from foveal.report.heatmap import MIN_FULL_SCALE, heat, legend, levels, peak_text, relative_attention
from foveal.report.layout import GAP, WIDTH, grid, stacked

OPACITY = 0.55

_FOCUS_NOTES = (
    "Attention: a row for each patch and a column for each patch that it attends to, both in reading order. Each "
    "row is scaled to its peak.",
    "Receptive field: the patches that the last token depends on in this layer. Gradient, of a classifier: those on "
    "which the loss of the predicted class depends.",
    f"Colour runs from zero to a map's peak, or to {MIN_FULL_SCALE:g}× uniform. Over-focus is 0 for a uniform "
    "map and 1 for a single patch; it shows as bright columns.",
)


def attention_figure(image: Image.Image, maps: np.ndarray, *, caption: str) -> Image.Image:
    """Show `image`, the mean of `maps` over it, and then each map, numbered from 0.

    `maps` is (latents, rows, columns). Each sums to 1 and covers the whole image. A single map is shown once.
    """
    if maps.ndim != 3 or not maps.size:
        raise ValueError(f"maps must have the shape (latents, rows, columns), got {maps.shape}.")
    count = len(maps)
    overview = {"attention" if count == 1 else f"mean of {count} latents": maps.mean(0)}
    return _figure(image, overview, maps if count > 1 else maps[:0], caption)


def prompt_figure(image: Image.Image, maps: np.ndarray, *, caption: str, first: str, discarded: bool) -> Image.Image:
    """`attention_figure` for a ViT: the map of `first`, which is its class token, the prompts' mean, and each prompt's.

    A map sums to the fraction of attention that goes to the patches, and is drawn as if that were all of it.
    """
    maps = np.nan_to_num(maps, posinf=0, neginf=0)
    totals = maps.sum((1, 2), keepdims=True)
    maps = maps / np.maximum(totals, np.finfo(np.float32).tiny)
    overview = {f"{first}, {totals[0].item():.0%} on patches": maps[0]}
    if len(maps) > 1:
        overview[f"mean of {len(maps) - 1} prompts, {totals[1:].mean():.0%} on patches"] = maps[1:].mean(0)
    caption += "; what VPT-deep's prompts gather is discarded" if discarded and len(maps) > 1 else ""
    return _figure(image, overview, maps[1:], caption)


def focus_figure(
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
            picture = overlay(_backdrop(shown), _relative(values))
        score = "" if math.isnan(scores[name]) else f"over-focus {scores[name]:.2f}"
        tiles.append((picture, name.replace("_", " "), score))
    notes = Image.new("RGB", (WIDTH, 20 * len(_FOCUS_NOTES)), "white")
    ImageDraw.Draw(notes).multiline_text((0, 0), "\n".join(_FOCUS_NOTES), MUTED, font(13), spacing=7)
    return stacked([grid(tiles, columns=4, min_width=side), notes], caption)


def _figure(image: Image.Image, overview: dict[str, np.ndarray], maps: np.ndarray, caption: str) -> Image.Image:
    across = len(overview) + 1
    large = _fit(image.convert("RGB"), (WIDTH + GAP) // across - GAP, 420)
    tiles = [
        (overlay(_backdrop(large), _relative(x)), name, f"peak {peak_text(_relative(x))}")
        for name, x in overview.items()
    ]
    blocks = [grid([(large, "image", ""), *tiles], columns=across, min_width=250 if across == 2 else 380)]
    if len(maps):
        columns = 5 if len(maps) == 10 else 4 if len(maps) <= 16 else 8
        side = (WIDTH + GAP) // columns - GAP
        if image.width > 2 * image.height:  # A strip needs the width more than the figure needs to be short.
            columns //= 2
        backdrop = _backdrop(_fit(image, (WIDTH + GAP) // columns - GAP, side * 4 // 3))
        tiles = [
            (overlay(backdrop, relative), f"#{index}", peak_text(relative))
            for index, relative in enumerate(map(_relative, maps))
        ]
        blocks.append(grid(tiles, columns=(WIDTH + GAP) // (max(backdrop.width, 100) + GAP), min_width=100))
    blocks.insert(1, legend(OPACITY))
    return stacked(blocks, caption)


def _relative(weights: np.ndarray) -> np.ndarray:
    return relative_attention(weights.reshape(1, -1), weights.size).reshape(weights.shape)


def overlay(backdrop: Image.Image, relative: np.ndarray) -> Image.Image:
    """Colour an RGB picture by a map in multiples of uniform attention. Tokens stay blocks, as the model has them."""
    colours = _colours(levels(relative.ravel()).reshape(relative.shape), backdrop.height, backdrop.width)
    return Image.blend(backdrop, Image.fromarray(colours), OPACITY)


def _colours(level: np.ndarray, height: int, width: int) -> np.ndarray:
    for axis, pixels in enumerate((height, width)):
        # Repeats tokens that span several pixels. Where tokens share a pixel it keeps the largest, so no peak is lost.
        level = np.maximum.reduceat(level, np.arange(pixels) * level.shape[axis] // pixels, axis)
    return heat(level)


def _fit(image: Image.Image, width: int, height: int) -> Image.Image:
    scale = min(width / image.width, height / image.height)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale >= 3 else Image.Resampling.LANCZOS, reducing_gap=3)


def _backdrop(image: Image.Image) -> Image.Image:
    # Grey, so that all colour is attention; stretched, so that faint texture survives under it.
    return ImageOps.autocontrast(image.convert("L")).convert("RGB")
