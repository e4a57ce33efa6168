"""The forms of a file of series other than a table, and how to tell them by the start of the file."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.text import decode_start, read_start
from foveal.data.items import Items
from foveal.data.layouts.series.activity import is_activity, read_activity
from foveal.data.layouts.series.roles import Request
from foveal.data.layouts.series.ts import is_ts, read_ts
from foveal.data.layouts.series.ucr import ARCHIVE_NAME, is_ucr, read_ucr

_START_BYTES = 2**18


class Form(NamedTuple):
    suffixes: tuple[str, ...]
    claims: Callable[[Path, str, bool], bool]
    """From a path, the start of its text, and whether it is said to hold series. If not, only a clear case counts."""
    read: Callable[[Path, Request], Items]
    """All of the file is the split "train"."""


FORMS = (  # The first to claim a file reads it. Of one split in several forms, the earliest is read.
    Form((".ts",), is_ts, read_ts),
    Form((".tsv", ".txt"), is_ucr, read_ucr),
    Form((".txt",), is_activity, read_activity),
)

SUFFIXES = tuple(dict.fromkeys(suffix for form in FORMS for suffix in form.suffixes))


def form_of(path: Path, *, said: bool = True) -> Form | None:
    """None for a table."""
    start = decode_start(read_start(path, _START_BYTES))
    return next((form for form in FORMS if form.claims(path, start, said)), None)


def is_series_file(path: Path) -> bool:
    """Whether a file of unknown purpose holds series, other than as a table."""
    suffix = path.suffix.lower()
    named = suffix in SUFFIXES or (suffix in ("", ".csv") and ARCHIVE_NAME.fullmatch(path.stem))
    return bool(named and form_of(path, said=False))
