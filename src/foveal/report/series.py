"""Series, with a lane for each channel."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from foveal.report.colours import BLUE, INK, MUTED, RULE, WASH, check_labels, label_colours
from foveal.report.fonts import draw_text, font, shortened, text_width
from foveal.report.heatmap import LEFT, STRIP, Axis, first_in_columns, heat_strip, legend, relative_attention
from foveal.report.layout import WIDTH, stacked
from foveal.text import counted, figure

THUMBNAIL = 320, 200
THUMBNAIL_LANES, FIGURE_LANES = 6, 12
_BAND, _NOTE = 24, 18
_SUPERSAMPLING = 2  # Pillow's lines are jagged, so they are drawn this much larger and then shrunk.


def series_picture(
    values: np.ndarray, times: np.ndarray | None, labels: np.ndarray | None = None, colours: Sequence[int] = ()
) -> Image.Image:
    """The first channels of `values` (n, channels), each to its own scale, above a band of labels. NaN is a gap."""
    axis = _axis(values, times)
    width, height = THUMBNAIL
    picture = Image.new("RGB", THUMBNAIL, WASH)
    if labels is not None:
        check_labels(labels, (len(values),), colours)
        band = label_colours(labels[axis.order][first_in_columns(axis.positions, width)], colours)
        height -= _BAND
        picture.paste(Image.fromarray(band[None].repeat(_BAND, 0)), (0, height))
    if (hidden := values.shape[1] - THUMBNAIL_LANES) > 0:
        height -= _NOTE
        text = f"and {counted(hidden, 'more channel')}"
        ImageDraw.Draw(picture).text((width - 4, height), text, MUTED, font(13), anchor="ra")
    shown = values[axis.order, :THUMBNAIL_LANES]
    picture.paste(_lanes(shown, axis.positions, width, height // shown.shape[1]))
    return picture


def series_attention(
    values: np.ndarray,
    times: np.ndarray | None,
    channels: Sequence[str],
    weights: np.ndarray,
    *,
    caption: str,
    rows: str = "latent",
) -> Image.Image:
    """The first channels, above a heat map of `weights` (m, n) on the same axis. `rows` says what a row is."""
    axis = _axis(values, times)
    if len(channels) != values.shape[1]:
        raise ValueError(f"Each of the {values.shape[1]} channels needs a name, got {len(channels)}.")
    strip = heat_strip(relative_attention(weights, len(values))[:, axis.order], axis.positions, rows, axis.ticks())
    shown = values[axis.order, :FIGURE_LANES]
    count = shown.shape[1]
    pitch = min(160, max(44, 360 // count))
    hidden = len(channels) - count
    block = Image.new("RGB", (WIDTH, count * pitch + 10 + _NOTE * bool(hidden)), "white")
    block.paste(_lanes(shown, axis.positions, STRIP, pitch), (LEFT, 0))
    draw = ImageDraw.Draw(block)
    for index, (name, channel) in enumerate(zip(channels, shown.T, strict=False)):
        top, name = index * pitch, shortened(name, 12, LEFT - 8)
        draw_text(draw, (LEFT - 8 - text_width(name, 12), top + pitch // 2 - 7), name, INK, 12)
        if (known := channel[np.isfinite(channel)]).size:
            draw.text((LEFT + STRIP + 8, top + 3), figure(float(known.max())), MUTED, font(11))
            draw.text((LEFT + STRIP + 8, top + pitch - 3), figure(float(known.min())), MUTED, font(11), anchor="ld")
    if hidden:
        draw.text((LEFT, count * pitch + 3), f"and {counted(hidden, 'more channel')}", MUTED, font(12))
    return stacked([block, strip, legend(1, "beside a row")], caption)


def _axis(values: np.ndarray, times: np.ndarray | None) -> Axis:
    if values.ndim != 2 or not values.size:
        raise ValueError(f"values must have the shape (n, channels), got {values.shape}.")
    return Axis.of(len(values), times)


def _lanes(values: np.ndarray, positions: np.ndarray, width: int, pitch: int) -> Image.Image:
    width, pitch = width * _SUPERSAMPLING, pitch * _SUPERSAMPLING
    picture = Image.new("RGB", (width, pitch * values.shape[1]), WASH)
    draw = ImageDraw.Draw(picture)
    x = positions * width
    if len(values) > width:
        # A stroke from the least to the greatest value in each column of pixels, so that no spike is lost.
        first = np.unique(np.searchsorted(x, np.arange(0, x[-1], _SUPERSAMPLING)))
        values = np.where(np.isinf(values), np.nan, values) if np.isinf(values).any() else values
        ends = np.fmin.reduceat(values, first), np.fmax.reduceat(values, first)
        x, values = x[first].repeat(2), np.stack(ends, 1).reshape(2 * len(first), -1)
    for index, channel in enumerate(values.astype(np.float64).T):
        if index:
            draw.line((0, index * pitch, width, index * pitch), RULE, _SUPERSAMPLING)
        known = np.flatnonzero(np.isfinite(channel))
        if not known.size:
            continue
        low, high = channel[known].min(), channel[known].max()
        level = (channel[known] - low) / (high - low) if high > low else np.full(len(known), 0.5)
        line = np.stack([x[known], (index + 0.9 - 0.8 * level) * pitch], 1)
        for stretch in np.split(line, np.flatnonzero(np.diff(known) > 1) + 1):
            if (stretch == stretch[0]).all():  # A lone value has no line.
                draw.circle(stretch[0].tolist(), 1.5 * _SUPERSAMPLING, BLUE)
            else:
                draw.line(stretch.ravel().tolist(), BLUE, 3)
    return picture.reduce(_SUPERSAMPLING)
