"""The report of a run on a table."""

from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.special import ndtri

from foveal.report.colours import BLUE, MUTED, ORANGE
from foveal.report.curves import likelihood_panels
from foveal.report.page import Header, number, render, shown_split
from foveal.report.plots import Chart, own_style, png_chart
from foveal.report.scatter import Coordinate, PredictionGrid, colour_bar, dot_size, dots, label, thinned

_OUTLIERS = 10
_MAX_MARKED = 2000  # More dots would hide the map.


def regression_report(
    *, neighbours: Mapping[str, float], kriging: Mapping[str, float], view: PredictionGrid, **header: Unpack[Header]
) -> str:
    """`view` holds the rows of the split that the page is about."""
    answered = np.isfinite(view.held_out).all(1) & (view.held_out[:, -2] > 0)
    view = view._replace(held_out=view.held_out[answered], lines=view.lines[answered])
    return render(
        "regression.html",
        header,
        likelihood_panels(header["history"]),
        neighbours=neighbours[shown_split(header)],
        kriging=kriging[shown_split(header)],
        view=view,
        hidden=[(axis.name, _format_coordinate(axis, x)) for axis, x in view.hidden],
        unanswered=int((~answered).sum()),
        maps=_charts(_maps(view) if len(view.axes) == 2 else _series(view)),
        checks=_charts(_checks(view, header["scores"])) if answered.any() else [],
        outliers=_outliers(view),
    )


def _plot(height: float = 3.7) -> Axes:
    return Figure(figsize=(4.4, height)).add_axes((0, 0, 1, 1))  # Saving widens it to take in the labels.


@own_style()
def _charts(plots: Iterator[tuple[str, Axes]]) -> list[Chart]:
    return [png_chart(title, plot.figure) for title, plot in plots]  # type: ignore[arg-type]


def _maps(view: PredictionGrid) -> Iterator[tuple[str, Axes]]:
    context, held = thinned(view.context), thinned(view.held_out)
    low, high = np.percentile(context[:, 2], [2, 98])
    residuals = held[:, 2] - held[:, 3]
    order, reach = np.abs(residuals).argsort(), np.percentile(np.abs(residuals), 95) if len(held) else 1
    plots = {title: _plot() for title in ("Measured", "Predicted", "Standard deviation", "Measured minus predicted")}
    measured, mean, std, errors = plots.values()
    errors.set_facecolor("#eceff2")
    drawn = (
        dots(measured, context, c=context[:, 2], s=dot_size(len(context)), vmin=low, vmax=high),
        mean.pcolormesh(*view.ticks, view.grid[0], vmin=low, vmax=high),
        std.pcolormesh(*view.ticks, view.grid[1], cmap="magma"),
        dots(errors, held[order], c=residuals[order], s=2 * dot_size(len(held)), cmap="RdBu_r", clim=(-reach, reach)),
    )
    for plot in (mean, std) if len(context) <= _MAX_MARKED else ():
        dots(plot, context, s=dot_size(len(context)) / 6, color="white", alpha=0.7)
    for (title, plot), colours in zip(plots.items(), drawn, strict=True):
        plot.set(xlim=view.ticks[0][[0, -1]], ylim=view.ticks[1][[0, -1]])
        colour_bar(plot, colours)
        label(plot, view.axes)
        yield title, plot


def _series(view: PredictionGrid) -> Iterator[tuple[str, Axes]]:
    context, held, (mean, std, lower, upper) = thinned(view.context), thinned(view.held_out), _with_gaps(view.grid)
    plots = {
        title: _plot(2.7)
        for title in ("Predicted, with its 90% interval", "Standard deviation", "Measured minus predicted")
    }
    line, std_plot, errors = plots.values()
    line.fill_between(view.ticks[0], lower, upper, color=BLUE, alpha=0.2, lw=0)
    dots(line, context, s=dot_size(len(context)) / 2, color=ORANGE)
    line.plot(view.ticks[0], mean, color=BLUE, lw=1)
    std_plot.plot(view.ticks[0], std, color=BLUE, lw=1)
    std_plot.set_ylim(0)
    errors.axhline(0, color=MUTED, lw=0.7)
    errors.scatter(held[:, 0], held[:, 1] - held[:, 2], s=dot_size(len(held)), color=BLUE, lw=0)
    for title, plot in plots.items():
        plot.set_xlim(*view.ticks[0][[0, -1]])
        label(plot, view.axes, view.target)
        yield title, plot


def _with_gaps(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _checks(view: PredictionGrid, scores: Mapping[str, Any]) -> Iterator[tuple[str, Axes]]:
    values, mean, _, z = thinned(view.held_out).T[-4:]
    plot = _plot(2.9)
    plot.scatter(mean, values, s=dot_size(len(mean)), color=BLUE, lw=0, alpha=0.6)
    ends = (*plot.get_xlim(), *plot.get_ylim())  # The same on both sides, so that the line is the diagonal.
    plot.set(xlim=(min(ends), max(ends)), ylim=(min(ends), max(ends)), xlabel="predicted")
    plot.plot((0, 1), (0, 1), color=MUTED, lw=0.8, transform=plot.transAxes)
    label(plot, [], "measured")
    yield "Measured against predicted", plot

    plot, levels = _plot(2.9), np.linspace(0, 0.99, 100)
    plot.plot((0, 1), (0, 1), color=MUTED, lw=0.8)
    plot.plot(levels, (np.abs(z) <= ndtri(0.5 + levels / 2)[:, None]).mean(1), color=BLUE)
    plot.set_xlabel("interval")
    label(plot, [], "rows within it")
    for side in (plot.xaxis, plot.yaxis):
        side.set_major_formatter(PercentFormatter(1))
    yield "Coverage of the intervals", plot

    bands = {split: own["by_distance"] for split, own in scores.items() if own["by_distance"][1:]}
    for key, title in (("rmse", "RMSE"), ("coverage_90", "Within the 90% interval")) if bands else ():
        plot = _plot(2.9)
        for (split, own), colour in zip(bands.items(), (BLUE, ORANGE), strict=False):
            middles = [(x["nearest"] + x["farthest"]) / 2 for x in own]
            plot.plot(middles, [x[key] for x in own], "o-", color=colour, ms=4, label=split)
        plot.set(xlim=(0, None), ylim=(0, None), xlabel="distance to the nearest measurement")
        label(plot, [])
        if key != "rmse":
            plot.axhline(0.9, color=MUTED, lw=0.8)
            plot.set_ylim(0.5 * (min(x[key] for own in bands.values() for x in own) > 0.5), 1.02)
            plot.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        plot.legend(frameon=False)
        yield f"{title}, by distance", plot


def _outliers(view: PredictionGrid) -> list[list[str]]:
    """The held-out rows with the largest errors, in predicted standard deviations."""
    z, rows = view.held_out[:, -1], []
    for index in np.abs(z).argsort()[::-1][:_OUTLIERS]:
        row = view.held_out[index]
        coordinates = [_format_coordinate(axis, x) for axis, x in zip(view.axes, row, strict=False)]
        rows.append(
            [str(view.lines[index]), *coordinates, *(number(x, within=row[-2]) for x in row[-4:-1]), f"{z[index]:+.1f}"]
        )
    return rows


def _format_coordinate(axis: Coordinate, x: float) -> str:
    if axis.dates:
        return str(np.datetime64(round(x), "s")).replace("T", " ").removesuffix(" 00:00:00")
    return f"{x:.13g}"
