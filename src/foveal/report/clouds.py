"""Point clouds, seen from above and to one side."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from foveal.report.colours import INK, WASH, as_rgb, check_labels, label_colours
from foveal.report.heatmap import heat, legend, levels, peak_text, relative_attention
from foveal.report.layout import GAP, WIDTH, grid, stacked

MAX_POINTS, MAX_LATENTS = 30_000, 16
_PLAIN = 0x4C8FD6
_AZIMUTH, _ELEVATION = np.radians(35), np.radians(25)
_SUPERSAMPLING = 2  # A picture is drawn this much larger and then shrunk, for round dots.
_OPACITY = 0.7

Up = Literal["x", "y", "z"]


class _View(NamedTuple):
    positions: np.ndarray  # (n, 2): rightwards and downwards, from 0 to 1.
    closeness: np.ndarray  # (n,): from 0 to 1.


def cloud_picture(
    points: np.ndarray, labels: np.ndarray | None = None, colours: Sequence[int] = (), *, side: int = 240, up: Up = "y"
) -> Image.Image:
    """Draw `points` (n, 3), of any scale, in the colours of their labels. A label of -1 is grey."""
    chosen = _sample_points(points)
    if labels is None:
        paint = as_rgb([_PLAIN]).repeat(len(chosen), 0)
    else:
        check_labels(labels, (len(points),), colours)
        paint = label_colours(labels[chosen], colours)
    view = _view(points[chosen], up)
    return _render(view, paint * (0.65 + 0.35 * view.closeness[:, None]), side, WASH)


def cloud_attention(
    points: np.ndarray, weights: np.ndarray, *, caption: str, up: Up = "y", rows: str = "latent"
) -> Image.Image:
    """Show the cloud, the mean of `weights` (latents, n) on it, and then each of the first 16 latents."""
    relative = relative_attention(weights, len(points))
    count, mean = len(relative), relative.mean(0)
    each = relative[: MAX_LATENTS if count > 1 else 0]
    chosen = _sample_points(points, strength=np.vstack([mean, each]).max(0))
    view = _view(points[chosen], up)
    grey = 170 + 85 * view.closeness[:, None]

    def tile(values: np.ndarray, side: int) -> Image.Image:
        level = levels(values)[chosen]
        # What is attended to shows through whatever stands in front of it.
        return _render(view, _OPACITY * heat(level) + (1 - _OPACITY) * grey, side, INK, lift=level * (level > 0.5))

    name = rows if rows == "gradient" else "attention" if count == 1 else f"mean of {count} latents"
    overview = [
        (cloud_picture(points, side=420, up=up), "points", f"{len(points):,}"),
        (tile(mean, 420), name, f"peak {peak_text(mean)}"),
    ]
    blocks = [grid(overview, columns=2, min_width=250), legend(_OPACITY)]
    if len(each):
        side = (WIDTH + GAP) // 4 - GAP
        tiles = [(tile(values, side), f"#{index}", peak_text(values)) for index, values in enumerate(each)]
        blocks.append(grid(tiles, columns=4, min_width=100))
    return stacked(blocks, caption + (f"; the first {len(each)} latents are shown" if count > MAX_LATENTS else ""))


def _sample_points(points: np.ndarray, strength: np.ndarray | None = None) -> np.ndarray:
    """The indices of the finite points; of very many, a sample that includes the strongest."""
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"points must have the shape (n, 3), got {points.shape}.")
    chosen = np.arange(len(points))
    if len(points) > MAX_POINTS:
        chosen = np.random.default_rng(0).choice(len(points), MAX_POINTS, replace=False)
        if strength is not None:
            kept = MAX_POINTS // 30
            chosen = np.union1d(chosen, np.argpartition(strength, -kept)[-kept:])
    return chosen[np.isfinite(points[chosen]).all(1)]


def _view(points: np.ndarray, up: Up) -> _View:
    if not len(points):
        return _View(np.zeros((0, 2)), np.zeros(0))
    # Rolling the axes, unlike swapping two, does not mirror the shape.
    x, y, z = np.roll(points.astype(np.float64), 1 - "xyz".index(up), axis=1).T
    right, front = x * np.cos(_AZIMUTH) - z * np.sin(_AZIMUTH), x * np.sin(_AZIMUTH) + z * np.cos(_AZIMUTH)
    seen = np.stack(
        [
            right,
            front * np.sin(_ELEVATION) - y * np.cos(_ELEVATION),
            front * np.cos(_ELEVATION) + y * np.sin(_ELEVATION),
        ],
        1,
    )
    low, extent = seen.min(0), np.ptp(seen, axis=0)
    seen -= low + extent / 2
    return _View(0.5 + seen[:, :2] / (extent[:2].max() or 1), 0.5 + seen[:, 2] / (extent[2] or 1))


def _render(view: _View, paint: np.ndarray, side: int, background: str, lift: np.ndarray | float = 0) -> Image.Image:
    """Each point is a small lit ball. Nearer ones hide farther ones, unless those have more `lift`."""
    size, count = side * _SUPERSAMPLING, len(paint)
    radius = max(1, round(size * min(0.013, 0.9 / max(count, 1) ** 0.5)))
    down, across = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    inside = down**2 + across**2 <= radius * (radius + 0.8)
    down, across = down[inside], across[inside]
    light = 1.12 - 0.22 * np.hypot(down / radius + 0.4, across / radius + 0.4) ** 2

    order = np.argsort(view.closeness + 4 * lift, kind="stable")
    margin = radius + size // 25
    x, y = (margin + view.positions[order] * (size - 1 - 2 * margin)).round().astype(np.intp).T
    pixels = ((y * size + x)[:, None] + down * size + across).ravel()
    # The parts of all balls are numbered from back to front, so the largest number on a pixel is the one seen.
    front = np.full(size * size, -1)
    np.maximum.at(front, pixels, np.arange(len(pixels)))
    covered = np.flatnonzero(front >= 0)
    ball, part = np.divmod(front[covered], len(light))
    canvas = np.array(Image.new("RGB", (size, size), background))
    canvas.reshape(-1, 3)[covered] = np.minimum(paint[order][ball] * light[part, None], 255)
    return Image.fromarray(canvas).reduce(_SUPERSAMPLING)
