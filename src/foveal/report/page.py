"""Renders a report. Every task's template extends `templates/base.html`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NotRequired, TypedDict

from jinja2 import Environment, PackageLoader, StrictUndefined

from foveal.report.curves import LEARNING_RATE, History, Panel, draw_curves
from foveal.report.images import embed, thumbnail
from foveal.text import counted, figure, for_terminal

MAX_CLASSES = 1000  # Classes listed in a table or a legend, so that a page's size is bounded.


class Header(TypedDict):
    """What the report of every task takes."""

    title: str
    facts: Mapping[str, str]
    notes: Sequence[str]
    history: History
    best_step: int
    scores: Mapping[str, Any]  # By split: "val", and perhaps "test".
    caution: NotRequired[str | None]
    baseline_saved: NotRequired[bool]  # Whether the baseline was saved in place of the trained model.
    trained_on_val: NotRequired[bool]


def shown_split(header: Header) -> str:
    """A page is about the test split if there is one. Its examples should come from the same split."""
    return "test" if "test" in header["scores"] else "val"


def render(template: str, header: Header, panels: Sequence[Panel], **context: object) -> str:
    """Return one self-contained HTML page, which can always be written as UTF-8."""
    split, history, panels = shown_split(header), header["history"], [*panels, LEARNING_RATE]
    context |= {
        "split": "test" if split == "test" else "validation",
        "scores": header["scores"][split],
        "validation": header["scores"].get("val") if split == "test" else None,
        "panels": panels,
        "charts": draw_curves(history, panels, best_step=header["best_step"]) if len(history) > 1 else [],
    }
    unset = {"caution": None, "baseline_saved": False, "trained_on_val": False}
    page = _environment().get_template(template).render({**unset, **header, **context})
    # A browser drops control characters, and a file name that is not valid UTF-8 has lone surrogates. Spell out both.
    return for_terminal(page.replace("\r\n", "\n"))


def plain_report(header: Header, key: str, name: str, headline: Callable[[Any], str]) -> str:
    """For a task with no page of its own: its headline score, its curves and the facts."""
    panels = Panel("Training loss", {"train_loss": "training"}), Panel(f"Validation {name}", {f"val_{key}": name})
    return render("plain.html", header, panels, name=name, value=headline(header["scores"][shown_split(header)]))


def percent(ratio: float | None) -> str:
    """Format a ratio, keeping 0% and 100% for the values that are exactly so."""
    if ratio is None or not math.isfinite(ratio):
        return "–"
    if 0 < ratio < 0.001:
        return "<0.1%"
    if 0.999 < ratio < 1:
        return ">99.9%"
    return f"{ratio:.1%}"


def number(value: float | None, decimals: int | None = None, *, within: float | None = None) -> str:
    """Format with `decimals` decimals, or else with the digits that the terminal shows."""
    if value is None or not math.isfinite(value):
        return "–"
    return figure(value, within) if decimals is None else f"{value:,.{decimals}f}"


def _cut(text: str, most: int = 300) -> str:
    return text if len(text) <= most else text[:most] + "…"


def _weakest_first(classes: Iterable[Mapping[str, Any]], key: str) -> list[Mapping[str, Any]]:
    """Lowest score first, since those are the classes to act on. Classes with no score come last."""
    return sorted(classes, key=lambda entry: math.inf if entry[key] is None or math.isnan(entry[key]) else entry[key])


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("foveal.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(most_classes=MAX_CLASSES)
    environment.filters.update(
        percent=percent,
        number=number,
        thousands="{:,}".format,
        counted=counted,
        plural=lambda noun: counted(2, noun).removeprefix("2 "),
        cut=_cut,
        weakest_first=_weakest_first,
        embed=embed,
        thumbnail=thumbnail,
    )
    return environment
