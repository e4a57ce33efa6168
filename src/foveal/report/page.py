"""Fill a template. Every task's page extends `templates/base.html`."""

import math

from jinja2 import Environment, PackageLoader, StrictUndefined

from foveal.data.text import counted


def plural(noun: str) -> str:
    return counted(2, noun).removeprefix("2 ")


def percent(ratio: float | None) -> str:
    """Format a ratio, keeping 0% and 100% for the values that are exactly so."""
    if ratio is None or not math.isfinite(ratio):
        return "–"
    if 0 < ratio < 0.001:
        return "<0.1%"
    if 0.999 < ratio < 1:
        return ">99.9%"
    return f"{ratio:.1%}"


def render(template: str, **context: object) -> str:
    """Return the page as text that can always be written as UTF-8."""
    environment = Environment(
        loader=PackageLoader("foveal.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, thousands="{:,}".format, counted=counted, plural=plural)
    page = environment.get_template(template).render(context)
    # A file name that is not valid UTF-8 reaches Python with lone surrogates in it.
    return page.encode("utf-8", "replace").decode("utf-8")
