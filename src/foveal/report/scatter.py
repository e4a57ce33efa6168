"""Scatter plots of a table's rows, and the figure of one query's path down a tree."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Side
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from foveal.report.colours import BLUE, ORANGE, UNLABELLED, css
from foveal.report.fonts import in_own_font, shortened
from foveal.report.page import number
from foveal.report.plots import as_png, date_ticks, own_style, tick_text

_MAX_DOTS, _MAX_STEPS = 20_000, 7
_MAX_ASPECT = 4  # A map that is longer than this for its width is stretched, or it would be a line.


class Coordinate(NamedTuple):
    column: int  # Its index among the coordinates.
    name: str
    dates: bool
    scale: float  # Axes of one scale share a unit, and are drawn undistorted.


class PredictionGrid(NamedTuple):
    """A model's predictions on a grid of one or two coordinates. Each array of rows starts with those coordinates."""

    target: str
    axes: Sequence[Coordinate]
    ticks: Sequence[np.ndarray]  # The grid's coordinates along each axis.
    grid: np.ndarray  # The mean, the standard deviation and the interval's ends; each (rows, columns), or (columns,).
    context: np.ndarray  # The coordinates, then the value.
    held_out: np.ndarray  # The coordinates, then the value, the mean, the standard deviation and the z-score.
    lines: np.ndarray  # The held-out rows' line numbers in their file.
    hidden: Sequence[tuple[Coordinate, float]]  # The other coordinates, and where the grid has them.
    featured: bool


class TreePath(NamedTuple):
    target: str
    axes: Sequence[Coordinate]
    context: np.ndarray  # The drawn coordinates, then the value.
    query: np.ndarray  # The drawn coordinates, the mean and the standard deviation.
    depths: np.ndarray  # For each row of the context, for how many steps it stayed in the query's subtree.
    weights: np.ndarray
    method: str  # In words.
    hidden: Sequence[Coordinate]


def thinned(rows: np.ndarray) -> np.ndarray:
    if len(rows) <= _MAX_DOTS:
        return rows
    return rows[np.random.default_rng(0).choice(len(rows), _MAX_DOTS, replace=False)]


def dot_size(count: int) -> float:
    return float(np.clip(4000 / max(1, count), 2, 28))


def dots(plot: Axes, rows: np.ndarray, lw: float = 0, **style: Any) -> Any:
    return plot.scatter(rows[:, 0], rows[:, 1], lw=lw, **style)


def drawable(name: str, otherwise: str) -> str:
    """A user's name on one line, if matplotlib's font has its letters."""
    name = shortened(" ".join(name.split()), 9, 190)  # In points: the side of the smallest plot.
    return name if name and in_own_font(name) else otherwise


def label(plot: Axes, axes: Sequence[Coordinate], upright: str | None = None) -> None:
    """Name and number both sides. `upright` names the vertical one, if that is no coordinate."""
    if upright is not None:
        plot.set_ylabel(drawable(upright, "value"))
    wide, high = np.ptp(plot.get_xlim()), np.ptp(plot.get_ylim())
    inches = plot.get_position().width * plot.figure.bbox.width / plot.figure.dpi
    if len(axes) == 2 and axes[0].scale == axes[1].scale:
        if plot.get_adjustable() == "datalim":
            plot.set_aspect("equal")
        elif max(wide, high) <= _MAX_ASPECT * min(wide, high):
            plot.set_aspect("equal")
            inches *= min(1, wide / high)
    for side, axis in zip((plot.xaxis, plot.yaxis), [*axes, None, None], strict=False):
        low, top = side.get_view_interval()
        if axis:
            side.set_label_text(drawable(axis.name, f"coordinate {axis.column + 1}"))
        if axis and axis.dates:
            ticks = date_ticks(low, top, 4 if inches > 3 else 3)
            side.set_ticks(list(ticks), list(ticks.values()))
            continue
        locator = MaxNLocator(5, steps=[1, 2, 5, 10])
        if side is plot.xaxis:  # As many as fit side by side.
            letters = max(len(tick_text(value, wide)) for value in locator.tick_values(low, top))
            room = int(np.clip(inches / (0.08 * letters + 0.1), 1, 6))
            locator.set_params(nbins=room, min_n_ticks=min(2, room))
        side.set_major_locator(locator)
        _number(side)
    plot.tick_params(length=2)


def _number(side: Side) -> None:
    side.set_major_formatter(lambda value, _: tick_text(value, float(np.ptp(side.get_view_interval()))))


def colour_bar(plot: Axes, drawn: Any) -> None:
    bar = plot.figure.colorbar(drawn, cax=plot.inset_axes((1.03, 0, 0.04, 1)))
    _number(bar.ax.yaxis)
    bar.ax.tick_params(length=0)
    bar.ax.spines[:].set_visible(False)


@own_style()
def draw_tree_path(path: TreePath) -> Image.Image:
    """A panel for each step, each a close-up of the one before, and then one of the final weights."""
    last = int(path.depths.max())
    steps = sorted(set(np.linspace(1, last, min(last, _MAX_STEPS)).round().astype(int).tolist()))
    columns = min(len(steps) + 1, 3 if len(steps) in (4, 5) else 4)
    rows = -(-(len(steps) + 1) // columns)
    figure = Figure(figsize=(max(7.5, 3.7 * columns), 3.4 * rows + 0.8), layout="constrained")
    plots = [figure.add_subplot(rows, columns, index + 1) for index in range(len(steps) + 1)]
    for plot, before, step in zip(plots, [0, *steps], steps, strict=False):
        left, kept = path.context[(path.depths >= before) & (path.depths < step)], path.context[path.depths >= step]
        for part, colour in ((left, css(UNLABELLED)), (kept, BLUE)):
            dots(plot, thinned(part), s=dot_size(len(left) + len(kept)), color=colour)
        title = f"Step {step}" if step == before + 1 else f"Steps {before + 1} to {step}"
        plot.set_title(f"{title}: {len(kept):,} of {len(kept) + len(left):,} rows")

    weights = np.nan_to_num(path.weights, posinf=0, neginf=0)
    order = weights.argsort()[::-1]
    heaviest = order[: max(8, int(np.searchsorted(weights[order].cumsum(), 0.9)) + 1)][:_MAX_DOTS]
    near, sizes = path.context[heaviest], 4 + 240 * weights[heaviest] / (weights.max() or 1)
    colour_bar(plots[-1], dots(plots[-1], near, s=sizes, c=near[:, -1], alpha=0.85))
    plots[-1].set_title(f"{weights[heaviest].sum():.0%} of the weight (area), and the values")
    for plot in plots:
        dots(plot, path.query[None], marker="*", s=170, color=ORANGE, edgecolor="white", lw=0.7, zorder=3)
        plot.margins(0.08)
        plot.set_adjustable("datalim")
        label(plot, path.axes, path.target if len(path.axes) == 1 else None)
    mean, std = path.query[-2:]
    figure.suptitle(
        f"{drawable(path.target, 'The value')} at the star: {number(mean, within=std)} ± {number(std)}. {path.method}"
        + "".join(
            f" {drawable(axis.name, 'A coordinate')} is not drawn, so rows hide each other." for axis in path.hidden[:1]
        ),
    )
    return Image.open(io.BytesIO(as_png(figure))).convert("RGB")
