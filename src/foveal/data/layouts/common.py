"""What all layouts share: paths, notes, and the numbers, flags and names in annotation files."""

import os
import re
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Any

from foveal.config import Shards
from foveal.data.io.text import Place
from foveal.data.job import Job
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, normalise, quoted

MAX_LABEL_CHARACTERS = 1000
MAX_CAPTION_CHARACTERS = 10_000
_LARGEST = 1e12

_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}(?:[\xa0\u202f ]\d{3})+(?:[.,]\d+)?")
_WHOLE = re.compile(r"(-?[0-9]+)[.,]00?")
_EXPONENT = re.compile(r"-?[0-9](?:\.[0-9]{1,18})?[eE]\+0[0-9]")


_FLAGS = {
    **dict.fromkeys(("", "0", "0.0", "false", "no", "none", "nan", "unspecified"), False),
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
}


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


def _shown(value: object) -> str:
    return "a list or an object" if isinstance(value, list | dict) else quoted(str(value))


def to_number(value: object, what: str, place: Place, *, small: bool = False) -> float:
    """With `small`, the number is known to be under a thousand, so a comma can only be a decimal one."""
    if (type(value) is float or type(value) is int) and abs(value) < _LARGEST:
        return float(value)
    if isinstance(value, str):
        text = value.strip().replace("−", "-")
        text = "".join(text.split()) if _SPACED.fullmatch(text) else text
        if not small and _GROUPED.fullmatch(text):
            raise place.error(
                f"{what} is {quoted(text)}, which could be {text.replace(',', '')} or {text.replace(',', '.')}. "
                "Write the one that is meant."
            )
        if _NUMBER.fullmatch(text) and abs(number := float(text.replace(",", "."))) < _LARGEST:
            return number
    found = "empty or not finite" if value in (None, "") else _shown(value)
    raise place.error(f"{what} is {found}. Write a number, such as {0.25 if small else 120}.")


def as_whole(text: str) -> str:
    """3 for the 3.0, 3,00 or 3.00E+00 that pandas and spreadsheets write. Any other text stays as it is."""
    if found := _WHOLE.fullmatch(text):
        return found[1]
    return str(int(float(text))) if _EXPONENT.fullmatch(text) and float(text).is_integer() else text


def to_label(text: str, place: Place) -> str:
    if len(text := text.rstrip("\0").strip()) > MAX_LABEL_CHARACTERS:
        raise place.error(f"the class's name is over the limit of {MAX_LABEL_CHARACTERS:,} characters. Shorten it.")
    if not (label := clean(text)):
        raise place.error("the class has no name. Give it one.")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", label):
        raise place.error(f"the class's name {quoted(label)} has a control character. Remove it.")
    return label


def to_size(width: object, height: object, place: Place) -> tuple[float, float] | None:
    """Tools write 0, -1 or nothing when they do not know."""
    if width in (None, "") or height in (None, ""):
        return None
    size = to_number(width, "the width", place), to_number(height, "the height", place)
    return size if min(size) >= 1 else None


def to_flag(value: object, what: str, place: Place) -> bool:
    if value in (None, 0, 1):
        return bool(value)
    if isinstance(value, list | dict) or (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise place.error(f"{what} is {_shown(value)}. Write 0 or 1.")
    return flag
