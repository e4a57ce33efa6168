"""Charts of what a classifier's scores are worth: thresholds, answering only when sure, and calibration."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from foveal.report.colours import BLUE, MUTED, ORANGE
from foveal.report.curves import style
from foveal.report.plots import Chart, own_style, svg_chart

_TICKS = 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999


def _axes() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(3.9, 2.8))
    axes = figure.add_axes((0.17, 0.16, 0.78, 0.72))
    axes.set_ylim(-0.02, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure, axes


def _at_least(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)


@own_style()
def threshold_chart(label: str, scores: np.ndarray, is_case: np.ndarray, saved: float) -> Chart:
    """Along the log-odds, since the thresholds that matter are often near 0."""
    (figure, axes), end = _axes(), 0.5 * min(_TICKS[0], saved or 1, 1 - saved or 1)
    thresholds = 1 / (1 + np.geomspace(1 / end, end, 300))
    for own, name, colour in ((scores[is_case], "caught", BLUE), (scores[~is_case], "false alarms", ORANGE)):
        axes.plot(thresholds, _at_least(own, thresholds) / len(own), label=name, color=colour, lw=2)
    if saved:
        axes.axvline(saved, label="saved", color=MUTED, lw=1, ls=(0, (3, 3)))
    axes.set_xscale("logit")
    axes.set_xlim(thresholds[0], thresholds[-1])
    axes.minorticks_off()
    axes.set_xticks(_TICKS)
    style(axes, "threshold")
    return svg_chart(f"Naming {label[:60]} from a threshold", figure)


@own_style()
def coverage_chart(scores: np.ndarray, is_right: np.ndarray) -> Chart:
    (figure, axes), thresholds = _axes(), np.linspace(0, 1, 201)
    answered = _at_least(scores, thresholds)
    right = np.where(answered, _at_least(scores[is_right], thresholds) / answered.clip(1), np.nan)
    axes.plot(thresholds, right, label="right", color=BLUE, lw=2)
    axes.plot(thresholds, answered / len(scores), label="answered", color=ORANGE, lw=2)
    axes.set_xlim(0, 1)
    style(axes, "least score")
    return svg_chart("Answering only when sure", figure)


@own_style()
def calibration_chart(bins: Sequence[tuple[int, float, float]]) -> Chart:
    """Each bin has its count, its mean score, and the fraction that came true."""
    (figure, axes), (counts, stated, true) = _axes(), np.array(bins).T
    axes.plot([0, 1], [0, 1], label="ideal", color=MUTED, lw=1, ls=(0, (3, 3)))
    sizes = 12 + 220 * counts / counts.max()
    axes.scatter(stated, true, sizes, BLUE, alpha=0.8, linewidths=0, clip_on=False, zorder=3)
    axes.plot([], [], "o", color=BLUE, label="came true; a larger dot has more")
    axes.set_xlim(0, 1)
    style(axes, "score")
    return svg_chart("Scores against outcomes", figure)
