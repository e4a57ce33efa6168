"""The report of a run on a table."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.special import ndtri

from foveal.data.text import figure as number
from foveal.report.curves import COLOURS, MUTED, Chart, History, Panel, draw_curves
from foveal.report.images import data_uri
from foveal.report.maps import Axis, Survey, as_png, colour_bar, dot_size, dots, label, thinned
from foveal.report.page import render
from foveal.types import RegressionScores

_SURPRISES = 10
_MOST_MARKED = 2000  # More dots would hide the map.
_Z90 = float(ndtri(0.95))


def regression_report(
    *,
    title: str,
    facts: Mapping[str, str],
    notes: Sequence[str],
    history: History,
    best_step: int,
    scores: Mapping[str, RegressionScores],
    neighbours: Mapping[str, float],
    caution: str | None,
    view: Survey,
) -> str:
    """One self-contained page, about the test split if there is one. `view` holds that split's rows."""
    split = "test" if "test" in scores else "val"
    trained = "train_task" if "train_task" in history[-1] else "train_loss"
    panels = (
        Panel("Negative log-likelihood", {trained: "training", "val_loss": "validation"}),
        Panel("RMSE", {"val_rmse": "validation"}),
        Panel("Learning rate", {"lr": "learning rate"}),
    )
    return render(
        "regression.html",
        title=title,
        facts=facts,
        notes=notes,
        charts=draw_curves(history, panels, best_step=best_step),
        best_step=best_step,
        split="test" if split == "test" else "validation",
        scores=scores[split],
        neighbours=neighbours[split],
        caution=caution,
        view=view,
        hidden=[(axis.name, _place(axis, x)) for axis, x in view.hidden],
        maps=_charts(_maps(view) if len(view.axes) == 2 else _series(view)),
        checks=_charts(_checks(view)),
        surprises=_surprises(view),
        number=number,
    )


def _plot(height: float = 4.2) -> Axes:
    return Figure(figsize=(5.2, height), layout="constrained").add_subplot()


def _charts(plots: Iterator[tuple[str, Axes]]) -> list[Chart]:
    return [Chart(title, data_uri(as_png(plot.figure), "image/png")) for title, plot in plots]  # type: ignore[arg-type]


def _maps(view: Survey) -> Iterator[tuple[str, Axes]]:
    context, held = thinned(view.context), thinned(view.held_out)
    low, high = np.percentile(context[:, 2], [2, 98])
    residuals = held[:, 2] - held[:, 3]
    order, reach = np.abs(residuals).argsort(), np.percentile(np.abs(residuals), 95)
    plots = {
        title: _plot() for title in ("Measured", "Predicted", "Uncertainty: one deviation", "Measured minus predicted")
    }
    measured, mean, std, errors = plots.values()
    errors.set_facecolor("#eceff2")
    drawn = (
        dots(measured, context, c=context[:, 2], s=dot_size(len(context)), vmin=low, vmax=high),
        mean.pcolormesh(*view.ticks, view.grid[0], vmin=low, vmax=high),
        std.pcolormesh(*view.ticks, view.grid[1], cmap="magma"),
        dots(
            errors,
            held[order],
            c=residuals[order],
            s=2 * dot_size(len(held)),
            lw=0,
            cmap="RdBu_r",
            vmin=-reach,
            vmax=reach,
        ),
    )
    for plot in (mean, std) if len(context) <= _MOST_MARKED else ():
        dots(plot, context, s=dot_size(len(context)) / 6, color="white", alpha=0.7)
    for (title, plot), colours in zip(plots.items(), drawn, strict=True):
        plot.set(xlim=view.ticks[0][[0, -1]], ylim=view.ticks[1][[0, -1]])
        colour_bar(plot, colours)
        label(plot, view.axes)
        yield title, plot


def _series(view: Survey) -> Iterator[tuple[str, Axes]]:
    context, held, (mean, std) = thinned(view.context), thinned(view.held_out), view.grid
    plots = {
        title: _plot(3.2)
        for title in ("Predicted, with its 90% interval", "Uncertainty: one deviation", "Measured minus predicted")
    }
    line, spread, errors = plots.values()
    line.fill_between(view.ticks[0], mean - _Z90 * std, mean + _Z90 * std, color=COLOURS[0], alpha=0.2, lw=0)
    dots(line, context, s=dot_size(len(context)) / 2, color=COLOURS[1])
    line.plot(view.ticks[0], mean, color=COLOURS[0], lw=1)
    spread.plot(view.ticks[0], std, color=COLOURS[0], lw=1)
    spread.set_ylim(0)
    errors.axhline(0, color=MUTED, lw=0.7)
    errors.scatter(held[:, 0], held[:, 1] - held[:, 2], s=dot_size(len(held)), color=COLOURS[0], lw=0)
    for title, plot in plots.items():
        plot.set_xlim(*view.ticks[0][[0, -1]])
        label(plot, view.axes, view.target)
        yield title, plot


def _checks(view: Survey) -> Iterator[tuple[str, Axes]]:
    values, mean, std = thinned(view.held_out).T[-3:]
    plot = _plot(3.4)
    plot.scatter(mean, values, s=dot_size(len(mean)), color=COLOURS[0], lw=0, alpha=0.6)
    plot.axline((mean[0], mean[0]), slope=1, color=MUTED, lw=0.8)
    plot.set_xlabel("predicted")
    label(plot, [], "measured")
    yield "Measured against predicted", plot

    plot, levels = _plot(3.4), np.linspace(0, 0.99, 100)
    plot.plot((0, 1), (0, 1), color=MUTED, lw=0.8)
    plot.plot(levels, (np.abs(values - mean) / std <= ndtri(0.5 + levels / 2)[:, None]).mean(1), color=COLOURS[0])
    plot.set_xlabel("interval")
    label(plot, [], "rows within it")
    for side in (plot.xaxis, plot.yaxis):
        side.set_major_formatter(PercentFormatter(1))
    yield "How much the intervals hold", plot


def _surprises(view: Survey) -> list[list[str]]:
    """The held-out rows that lie the most deviations from their prediction."""
    values, mean, std = view.held_out.T[-3:]
    z, rows = (values - mean) / std, []
    for index in np.abs(z).argsort()[::-1][:_SURPRISES]:
        row = view.held_out[index]
        place = [_place(axis, x) for axis, x in zip(view.axes, row, strict=False)]
        rows.append([str(view.lines[index]), *place, *(number(x, row[-1]) for x in row[-3:]), f"{z[index]:+.1f}"])
    return rows


def _place(axis: Axis, x: float) -> str:
    if not axis.dates:
        return f"{x:.9g}"
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=round(x))
    return f"{moment:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
