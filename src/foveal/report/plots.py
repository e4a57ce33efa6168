"""What every matplotlib plot shares: its style, its ticks, and how it is embedded in a page."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from foveal.report.colours import MUTED, RULE
from foveal.report.images import data_uri

_STYLE = {
    "text.parse_math": False,  # A column may be called "$x^{$".
    "svg.hashsalt": "foveal",  # Or the ids in a picture are random.
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.labelsize": 9,
    "axes.titlesize": 10,
    "figure.titlesize": 10,
    **{f"{side}tick.color": RULE for side in "xy"},
    **{f"{side}tick.labelcolor": MUTED for side in "xy"},
    **{f"{side}tick.labelsize": 9 for side in "xy"},
}
_CALENDAR = {  # Round steps, in NumPy's units of time.
    "s": (1, 2, 5, 10, 15, 30),
    "m": (1, 2, 5, 10, 15, 30),
    "h": (1, 2, 3, 6, 12),
    "D": (1, 2, 4, 7, 14),
    "M": (1, 2, 3, 6),
    "Y": tuple(step * 10**power for power in range(4) for step in (1, 2, 5)),
}


class Chart(NamedTuple):
    title: str
    uri: str


@contextmanager
def own_style() -> Iterator[None]:
    """Draw and save within this.

    The user's settings, which may ask for LaTeX or a dark background, return afterwards.
    """
    defaults: Any = {key: matplotlib.rcParamsDefault[key] for key in matplotlib.rcParamsDefault if key != "backend"}
    defaults.update(_STYLE)
    with matplotlib.rc_context(defaults):
        yield


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    return buffer.getvalue()


def png_chart(title: str, figure: Figure) -> Chart:
    return Chart(title, data_uri(as_png(figure), "image/png"))


def svg_chart(title: str, figure: Figure) -> Chart:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return Chart(title, data_uri(buffer.getvalue(), "image/svg+xml"))


def tick_text(value: float, span: float) -> str:
    """With enough digits for a Unix time, and without the rounding error of a zero on an axis of this `span`."""
    return "0" if abs(value) < 1e-9 * abs(span) else f"{value:,.13g}"


def date_ticks(low: float, high: float, most: int) -> dict[float, str]:
    """Round dates between two times, in seconds since 1970.

    matplotlib's own would follow the user's epoch, and fix it for the rest of the process.
    """
    ends = np.array([low, high]).astype("datetime64[s]")
    for unit, steps in _CALENDAR.items():
        first, last = ends.astype(f"datetime64[{unit}]").astype(np.int64).tolist()
        origin = 1970 * (unit == "Y")
        for step in steps:
            if len(counts := range(first + step - (first + origin) % step, last + 1, step)) <= most:
                moments = np.array(counts, f"datetime64[{unit}]")
                words = moments.astype("datetime64[m]") if unit == "h" else moments
                seconds = moments.astype("datetime64[s]").astype(np.int64).tolist()
                return {second: str(word).replace("T", "\n") for second, word in zip(seconds, words, strict=True)}
    return {}
