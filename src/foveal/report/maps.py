"""Pictures of values at places or times: maps of a model's answers, and the path of one query."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates, font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from PIL import Image

from foveal.data.text import figure as number
from foveal.report.curves import COLOURS, MUTED, RULE

_MOST_DOTS, _MOST_STEPS = 20_000, 7
_DAY = 86_400


class Axis(NamedTuple):
    column: int  # Among the coordinates.
    name: str
    dates: bool
    scale: float  # Axes of one scale share a unit, and are drawn undistorted.


class Survey(NamedTuple):
    """One or two coordinates are drawn. Each array of rows starts with those."""

    target: str
    axes: Sequence[Axis]
    ticks: Sequence[np.ndarray]  # Of the grid, along each axis.
    grid: np.ndarray  # The mean and the deviation; each (rows, columns), or (columns,).
    context: np.ndarray  # Then the value.
    held_out: np.ndarray  # Then the value, the mean and the deviation.
    lines: Sequence[int]  # Of the held-out rows, in their file.
    hidden: Sequence[tuple[Axis, float]]  # The other coordinates, and where the grid has them.
    featured: bool


class Walk(NamedTuple):
    target: str
    axes: Sequence[Axis]
    context: np.ndarray  # The drawn coordinates, then the value.
    query: np.ndarray  # The drawn coordinates, the mean and the deviation.
    depths: np.ndarray  # For each row of the context, how many steps it stayed below the path.
    weights: np.ndarray
    most_read: int
    trees: int
    hidden: Sequence[Axis]


def thinned(rows: np.ndarray) -> np.ndarray:
    return rows if len(rows) <= _MOST_DOTS else rows[np.random.default_rng(0).choice(len(rows), _MOST_DOTS)]


def dot_size(count: int) -> float:
    return float(np.clip(4000 / count, 2, 28))


def dots(plot: Axes, rows: np.ndarray, lw: float = 0, **style: Any) -> Any:
    return plot.scatter(rows[:, 0], rows[:, 1], lw=lw, **style)


def drawable(name: str, otherwise: str) -> str:
    """A user's name as plain text, if matplotlib's font has its letters."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return name[:40].replace("$", r"\$") if all(font.get_char_index(ord(letter)) for letter in name) else otherwise


def _tick(value: float, _: object) -> str:
    return f"{round(value, 12) + 0:,.9g}"


def label(plot: Axes, axes: Sequence[Axis], upright: str | None = None) -> None:
    """Name and number both sides. `upright` names the vertical one, if that is no coordinate."""
    if upright is not None:
        plot.set_ylabel(drawable(upright, "value"))
    for side, axis in zip((plot.xaxis, plot.yaxis), [*axes, None, None], strict=False):
        low, high = np.clip(np.divide(side.get_view_interval(), _DAY), -719_000, 2_932_000)  # Years 1 to 9999.
        if axis:
            side.set_label_text(drawable(axis.name, f"coordinate {axis.column + 1}"))
        if axis and axis.dates:
            days = dates.AutoDateLocator(minticks=2, maxticks=4).tick_values(dates.num2date(low), dates.num2date(high))
            days = [day for day in days if low <= day <= high]
            days = days[:: -(-len(days) // 3) or 1]
            pattern = "%Y-%m-%d" if high - low > 3 else "%Y-%m-%d\n%H:%M" + ":%S" * bool(high - low < 0.005)
            side.set_ticks(np.multiply(days, _DAY), [dates.num2date(day).strftime(pattern) for day in days])
        else:
            side.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            side.set_major_formatter(FuncFormatter(_tick))
        side.label.set(color=MUTED, fontsize=9)
    if len(axes) == 2 and axes[0].scale == axes[1].scale:
        plot.set_aspect("equal")
    plot.tick_params(length=2, color=RULE, labelsize=8, labelcolor=MUTED)
    plot.spines[:].set_color(RULE)


def colour_bar(plot: Axes, drawn: Any) -> None:
    bar = plot.figure.colorbar(drawn, cax=plot.inset_axes((1.03, 0, 0.04, 1)), format=FuncFormatter(_tick))
    bar.ax.tick_params(length=0, labelsize=8, labelcolor=MUTED)
    bar.ax.spines[:].set_visible(False)


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, facecolor="white", bbox_inches="tight")
    return buffer.getvalue()


def draw_walk(walk: Walk) -> Image.Image:
    """A panel for each step, each a close-up of the one before, and then one of the final weights."""
    last = int(walk.depths.max())
    steps = sorted(set(np.linspace(1, last, min(last, _MOST_STEPS)).round().astype(int).tolist()))
    columns = min(len(steps) + 1, 3 if len(steps) in (4, 5) else 4)
    rows = -(-(len(steps) + 1) // columns)
    figure = Figure(figsize=(max(7.5, 3.7 * columns), 3.4 * rows + 0.8), layout="constrained")
    plots = [figure.add_subplot(rows, columns, index + 1) for index in range(len(steps) + 1)]
    for plot, before, step in zip(plots, [0, *steps], steps, strict=False):
        left, kept = walk.context[(walk.depths >= before) & (walk.depths < step)], walk.context[walk.depths >= step]
        for part, colour in ((left, "#b4bcc6"), (kept, COLOURS[0])):
            dots(plot, thinned(part), s=dot_size(len(left) + len(kept)), color=colour)
        title = f"Step {step}" if step == before + 1 else f"Steps {before + 1} to {step}"
        plot.set_title(f"{title}: {len(kept):,} of {len(kept) + len(left):,} rows", fontsize=10)

    order = walk.weights.argsort()[::-1]
    heaviest = order[: max(8, int(np.searchsorted(walk.weights[order].cumsum(), 0.9)) + 1)][:_MOST_DOTS]
    near, sizes = walk.context[heaviest], 4 + 240 * walk.weights[heaviest] / walk.weights.max()
    colour_bar(plots[-1], dots(plots[-1], near, s=sizes, c=near[:, -1], alpha=0.85))
    plots[-1].set_title(f"{walk.weights[heaviest].sum():.0%} of the weight (area), and the values", fontsize=10)
    for plot in plots:
        dots(plot, walk.query[None], marker="*", s=170, color=COLOURS[1], edgecolor="white", lw=0.7, zorder=3)
        plot.margins(0.08)
        plot.set_adjustable("datalim")
        label(plot, walk.axes, walk.target if len(walk.axes) == 1 else None)
    figure.suptitle(
        f"{drawable(walk.target, 'The value')} at the star: {number(*walk.query[-2:])} ± {number(walk.query[-1])}. "
        f"The query reads at most {walk.most_read} nodes of this tree, the first of {walk.trees}.\n"
        "It opens the blue rows, and reads the grey ones as summaries."
        + "".join(
            f" {drawable(axis.name, 'A coordinate')} is not drawn, so rows hide each other." for axis in walk.hidden[:1]
        ),
        fontsize=10,
    )
    return Image.open(io.BytesIO(as_png(figure))).convert("RGB")
