"""Training curves. Only our own words go through matplotlib, whose fonts lack most scripts."""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from foveal.report.images import data_uri

History = Sequence[Mapping[str, float]]

COLOURS = ("#2563a8", "#d9822b")  # Blue and orange stay apart under colour blindness.
MUTED = "#5c6672"
RULE = "#dfe3e8"


class Panel(NamedTuple):
    """What one chart shows."""

    title: str
    series: Mapping[str, str]  # From a key of the history's rows to its name in the legend.
    percent: bool = False


class Chart(NamedTuple):
    title: str
    uri: str


def draw_curves(history: History, panels: Sequence[Panel], *, best_step: int) -> list[Chart]:
    """Draw each panel that has data as a picture of its own, so that a narrow page can stack them."""
    figures = ((panel.title, plot(history, panel, best_step=best_step)) for panel in panels)
    return [Chart(title, _svg(figure)) for title, figure in figures if figure is not None]


def plot(history: History, panel: Panel, *, best_step: int) -> Figure | None:
    """Plot a panel against the epoch, or return None if it has no finite value."""
    epochs, steps = _column(history, "epoch"), _column(history, "step")
    figure = Figure(figsize=(3.9, 2.8), facecolor="white")
    axes = figure.add_axes((0.16, 0.16, 0.81, 0.72), facecolor="white")
    for index, (key, name) in enumerate(panel.series.items()):
        values = _column(history, key)
        known = np.isfinite(epochs) & np.isfinite(values)
        if known.any():
            # A lone point has no line, and would be invisible without its marker.
            marker = "o" if known.sum() <= 30 else ""
            colour = COLOURS[index % len(COLOURS)]
            axes.plot(epochs[known], values[known], label=name, color=colour, lw=1.4, marker=marker, ms=3)
    if not axes.lines:
        return None

    placed = np.isfinite(epochs) & np.isfinite(steps)
    if placed.any() and steps[placed].min() <= best_step <= steps[placed].max():
        kept = float(np.interp(best_step, steps[placed], epochs[placed]))
        axes.axvline(kept, label="kept model", color=MUTED, lw=1, ls=(0, (3, 3)))

    axes.set_xlim(0, 1.03 * np.nanmax(epochs) or 1)
    if panel.percent:
        low, high = axes.get_ylim()
        # At least ten points, or noise in a flat curve would fill the chart.
        low, high = min(low, high - 0.1), max(high, 0.1)
        axes.set_ylim(max(low, -0.01), min(high, 1 + 0.02 * (1 - low)))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        axes.set_ylim(min(0, axes.dataLim.ymin), 1.06 * max(0, axes.dataLim.ymax) or 1)
        axes.yaxis.set_major_formatter("{x:g}")
    _style(axes)
    return figure


def _column(history: History, key: str) -> np.ndarray:
    return np.array([row.get(key) for row in history], dtype=float)  # None becomes NaN.


def _style(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.set_xlabel("epoch", color=MUTED, fontsize=9)
    axes.tick_params(length=0, labelsize=9, labelcolor=MUTED, pad=4)
    axes.grid(axis="y", color=RULE, lw=0.7)
    axes.spines[:].set_visible(False)
    axes.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1.02),
        ncols=3,
        frameon=False,
        fontsize=8.5,
        labelcolor=MUTED,
        handlelength=1.4,
        handletextpad=0.5,
        columnspacing=1,
        borderaxespad=0,
    )


def _svg(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return data_uri(buffer.getvalue(), "image/svg+xml")
