"""From bytes to text, and what the user said about reading it."""

import codecs
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from foveal.charsets import WESTERN, detect_encoding, stated_encoding
from foveal.config.training import codec_name
from foveal.errors import ConfigError, DatasetError

_CURE = "Name its encoding, as in --encoding cp1251 or --encoding shift_jis, or save it as UTF-8 text."


class Conventions(NamedTuple):
    """They hold for every file of a run, whichever reader opens it."""

    encoding: str | None = None  # Of every file with no byte-order mark.
    expected: str | None = None  # A saved model's encoding, or a declared one. It stands in only for the guess.
    missing: Sequence[str] = ()  # More cells that mean a missing value.

    def expecting(self, encoding: str | None) -> "Conventions":
        """Unchanged by a name that is unknown, or that of Unicode, which needs no guess."""
        with contextlib.suppress(ConfigError):
            if (name := codec_name(encoding)) and not name.startswith(("utf", "ascii")) and "escape" not in name:
                return self._replace(expected=name)
        return self


CONVENTIONS = ContextVar("conventions", default=Conventions())  # noqa: B039  (It is immutable.)


@contextlib.contextmanager
def following(conventions: Conventions) -> Iterator[None]:
    token = CONVENTIONS.set(conventions)
    try:
        yield
    finally:
        CONVENTIONS.reset(token)


def decode(raw: bytes, name: str) -> str:
    """With "\\n" for every kind of line end."""
    given, expected, _ = CONVENTIONS.get()
    encoding = stated_encoding(raw, given)
    try:
        try:
            text = raw.decode(encoding or "utf-8")
        except UnicodeError:
            text = raw.decode(encoding := encoding or detect_encoding(raw, expected))
            if encoding not in (WESTERN, expected):  # With no file's name, so that a folder of texts warns once.
                warnings.warn(f"Text that is not UTF-8 is read as {encoding}. --encoding overrules this.", stacklevel=1)
    except UnicodeError as error:
        raise DatasetError(f"{name} is not text in {encoding} throughout: {error}. {_CURE}") from None
    if "\0" in text:
        raise DatasetError(f"{name} is not text, since it holds a null character. If it should be, save it as UTF-8.")
    return _tidy(text)


def decode_start(raw: bytes) -> str:
    """The start of a file, which may stop inside a character, or be no text at all."""
    return _tidy(codecs.getincrementaldecoder(likely_encoding(raw))("replace").decode(raw))


def likely_encoding(start: bytes) -> str:
    given, expected, _ = CONVENTIONS.get()
    if stated := stated_encoding(start, given):
        return stated
    with contextlib.suppress(UnicodeError):
        codecs.getincrementaldecoder("utf-8")().decode(start)
        return "utf-8"
    return detect_encoding(start.rpartition(b"\n")[0] or start, expected)


def _tidy(text: str) -> str:
    text = text.replace("\ufeff", "")  # Files joined end to end carry byte-order marks in the middle too.
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
