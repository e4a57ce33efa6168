"""What all layouts share: paths, notes, and the tidying of names."""

import os
import re
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Any

from foveal.config import Shards
from foveal.data.job import Job
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, normalise

MAX_LABEL_CHARACTERS = 1000
MAX_CAPTION_CHARACTERS = 10_000

_WHOLE = re.compile(r"(-?[0-9]+)[.,]00?")
_EXPONENT = re.compile(r"-?[0-9](?:\.[0-9]{1,18})?[eE]\+0[0-9]")


def detector(detect: Callable[[Path], bool]) -> Callable[[Any], bool]:
    """Detection never raises: what is wrong with the data is reported when it is read."""

    @wraps(detect)
    def safely(source: Any) -> bool:
        try:
            return detect(Path(os.path.expanduser(source)))
        except (OSError, ValueError, TypeError, RuntimeError):  # DatasetError is a ValueError.
            return False

    return safely


def existing_path(source: str | os.PathLike[str], expected: str) -> Path:
    if not os.path.exists(path := Path(os.path.expanduser(source))):
        raise DatasetError(f"{path} does not exist. {expected}")
    return path


def unsharded(job: Job) -> Any:
    """The source, for a layout whose data could also have come as shards."""
    if job.config.shards != Shards():
        raise ConfigError(f"The shards settings are for WebDataset shards, and {job.source} is not. Leave them out.")
    return job.source


def add_note(notes: list[str], action: str, items: Collection[object], noun: str, reason: str = "") -> None:
    """A note such as "Left out 2 images with no mask: a.jpg, b.jpg.", unless there are no `items`."""
    if items:
        notes.append(f"{action} {counted(len(items), noun)} {reason}".rstrip() + f": {format_names(items, 3)}.")


def clean(text: str) -> str:
    """The text in NFC, with one space for each run of white space and none at the ends."""
    return normalise(" ".join(text.split()))


def as_whole(text: str) -> str:
    """3 for the 3.0, 3,00 or 3.00E+00 that pandas and spreadsheets write. Any other text stays as it is."""
    if found := _WHOLE.fullmatch(text):
        return found[1]
    return str(int(float(text))) if _EXPONENT.fullmatch(text) and float(text).is_integer() else text
