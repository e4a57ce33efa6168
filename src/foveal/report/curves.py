"""Training curves."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from foveal.report.colours import BLUE, MUTED, ORANGE, RULE
from foveal.report.plots import Chart, own_style, svg_chart

History = Sequence[Mapping[str, float]]


class Panel(NamedTuple):
    """What one chart shows."""

    title: str
    series: Mapping[str, str]  # From one or two keys of the history's rows to their names in the legend.
    percent: bool = False


LOSS = Panel("Loss", {"train_loss": "training", "val_loss": "validation"})
LEARNING_RATE = Panel("Learning rate", {"lr": "learning rate"})


def likelihood_panels(history: History) -> tuple[Panel, Panel]:
    """For a model that predicts a mean and a standard deviation."""
    own = "train_task" if any("train_task" in row for row in history) else "train_loss"  # A tree has further terms.
    return (
        Panel("Negative log-likelihood", {own: "training", "val_loss": "validation"}),
        Panel("Validation RMSE", {"val_rmse": "RMSE"}),
    )


@own_style()
def draw_curves(history: History, panels: Sequence[Panel], *, best_step: int) -> list[Chart]:
    """Draw each panel that has data as a picture of its own, so that a narrow page can stack them."""
    figures = ((panel.title, plot(history, panel, best_step=best_step)) for panel in panels)
    return [svg_chart(title, figure) for title, figure in figures if figure is not None]


def plot(history: History, panel: Panel, *, best_step: int) -> Figure | None:
    """Plot a panel against the epoch, or return None if it has no finite value."""
    epochs, steps = _column(history, "epoch"), _column(history, "step")
    figure = Figure(figsize=(3.9, 2.8))
    axes = figure.add_axes((0.17, 0.16, 0.80, 0.72))
    # The first line is the wider, so that it shows where the second has the same values.
    for (key, name), colour, width in zip(panel.series.items(), (BLUE, ORANGE), (2.4, 1.2), strict=False):
        values = _column(history, key)
        known = np.isfinite(epochs) & np.isfinite(values)
        if known.any():
            # A lone point has no line, and would be invisible without its marker.
            marker = "o" if known.sum() <= 30 else ""
            axes.plot(epochs[known], values[known], label=name, color=colour, lw=width, marker=marker, ms=2 * width)
    if not axes.lines:
        return None

    placed = np.isfinite(epochs) & np.isfinite(steps)
    if placed.any() and steps[placed].min() <= best_step <= steps[placed].max():
        kept = float(np.interp(best_step, steps[placed], epochs[placed]))
        axes.axvline(kept, label="best", color=MUTED, lw=1, ls=(0, (3, 3)), zorder=1)

    last = np.nanmax(epochs)
    axes.set_xlim(0, 1.03 * last or 1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=last >= 1, steps=[1, 2, 5, 10]))
    if panel.percent:
        low, high = axes.get_ylim()
        # At least ten points, or noise in a flat curve would fill the chart.
        low, high = min(low, high - 0.1), max(high, 0.1)
        axes.set_ylim(max(low, -0.01), min(high, 1 + 0.03 * (1 - low)))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        low, high = min(0, axes.dataLim.ymin), max(0, axes.dataLim.ymax)
        spare = 0.05 * (high - low) or 1
        axes.set_ylim(low - spare * (1 if low else 0.5), high + spare)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,g}" if abs(value) > spare / 100 else "0")
    style(axes, "epoch")
    return figure


def _column(history: History, key: str) -> np.ndarray:
    return np.array([row.get(key) for row in history], dtype=float)  # None becomes NaN.


def style(axes: Axes, label: str) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.set_xlabel(label)
    axes.tick_params(length=0, pad=4)
    axes.grid(axis="y", color=RULE, lw=0.7)
    axes.set_axisbelow(True)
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
