"""One word of the command line as a value or a path, with what a Windows shell leaves undone."""

import glob
import os
import re
from argparse import ArgumentTypeError
from typing import Any

from foveal.config.checking import typed

_QUOTES = "\"'“”‘’"


def name(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("it is empty, as when a shell variable is not set")
    return text


def value(text: str) -> Any:
    return typed(name(text))


def whole(text: str) -> int:
    if type(number := value(text)) is not int:
        raise ArgumentTypeError(f"give a whole number, not {text[:40]!r}")
    return number


def real(text: str) -> float:
    if type(number := value(text)) not in (int, float):
        raise ArgumentTypeError(f"give a number such as 0.25, not {text[:40]!r}")
    return float(number)


def is_switch(text: str) -> bool:
    return isinstance(typed(text), bool)


def switch(text: str) -> bool:
    if not is_switch(text):
        raise ArgumentTypeError(f"give true or false, not {text[:40]!r}")
    return bool(value(text))


def path(text: str) -> str:
    """A name that exists is taken as it is. Another loses its stray quotes, and its ~ becomes the home folder.

    Windows turns "my photos\\" into `my photos"`, and cmd keeps single quotes.
    """
    if not os.path.lexists(name(text)) and not text.startswith("pipe:"):
        text = text[1:-1] if text[0] in _QUOTES and text[-1] in _QUOTES else text.removesuffix('"')
        text = os.path.expanduser(name(text))
    # pathlib takes any ~name for a user's home, and fails if there is no such user.
    return os.path.abspath(text) if text.startswith("~") else text


def paths(text: str) -> list[str]:
    """The files that a pattern matches, since no Windows shell expands one. Brackets are first taken as they stand."""
    text = path(text)
    if os.path.lexists(text) or not re.search(r"[*?[]", text):
        return [text]
    for pattern in (text.replace("[", "[[]"), text):
        if found := glob.glob(pattern, recursive=True):
            if "**" in pattern:  # A folder stands for its files, which are here already.
                found = [match for match in found if not os.path.isdir(match)] or found
            return [path(match) for match in sorted(found)]
    return [text]
