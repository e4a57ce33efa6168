"""The numbers, flags and names in annotation files, and the one place where their faults become errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from foveal.data.layouts.common import MAX_LABEL_CHARACTERS, clean
from foveal.errors import DatasetError
from foveal.text import quoted

FAULTS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError

_LARGEST = 1e12
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}(?:\s\d{3})+(?:[.,]\d+)?")
_FLAGS = {
    **dict.fromkeys(("", "0", "0.0", "false", "no", "none", "nan", "unspecified"), False),
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
}


@contextmanager
def checking(place: object, example: str) -> Iterator[None]:
    """Inside, a reader may take what was parsed to be as its format says, and raise ValueError where it is not."""
    try:
        yield
    except DatasetError:
        raise
    except FAULTS as error:
        raise refusal(place, error, example) from error


def refusal(place: object, error: Exception, example: str) -> DatasetError:
    problem = str(error) if type(error) is ValueError else f"a value is of the wrong kind ({error})"
    problem = f"{error} is missing" if isinstance(error, KeyError) else problem
    return DatasetError(f"{place}: {problem[:500]}. It should read like {example}")


def to_text(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise ValueError("a value is empty, or a list or object stands where one text or number should")
    return str(value).strip()


def to_number(value: Any, *, small: bool = False) -> float:
    """With `small`, the number is known to be under a thousand, so a comma can only be a decimal one."""
    try:
        number = float(value)
    except (ValueError, TypeError):
        text = str(value or "").strip().replace("−", "-")
        if not small and _GROUPED.fullmatch(text):
            raise ValueError(f"{quoted(text)} could be {text.replace(',', '')} or {text.replace(',', '.')}") from None
        try:
            number = float(("".join(text.split()) if _SPACED.fullmatch(text) else text).replace(",", "."))
        except ValueError:
            raise ValueError(f"{quoted(text)} is not a number" if text else "a number is empty or missing") from None
    if not abs(number) < _LARGEST:
        raise ValueError(f"{number:g} is not a usable number")
    return number


@lru_cache(4096)
def to_label(text: str) -> str:
    if len(text := text.rstrip("\0").strip()) > MAX_LABEL_CHARACTERS:
        raise ValueError(f"a class's name is over the limit of {MAX_LABEL_CHARACTERS:,} characters")
    if not (label := clean(text)):
        raise ValueError("a class has no name")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", label):
        raise ValueError(f"the class's name {quoted(label)} has a control character")
    return label


def to_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Tools write 0, -1 or nothing when they do not know."""
    size = to_number(width or 0), to_number(height or 0)
    return size if min(size) >= 1 else None


def to_flag(value: Any) -> bool:
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError(f"{quoted(str(value))} is neither 0 nor 1")
    return flag
