"""From bytes to text, and what the user said about reading it."""

import codecs
import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from foveal.config.training import codec_name
from foveal.errors import ConfigError, DatasetError

_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it goes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_WESTERN = "cp1252"
_LATIN = (_WESTERN, "cp1250", "cp1254", "cp1257", "iso8859-2", "mac-roman", "cp850")
_OTHER_SCRIPTS = (
    *("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
# Accents and signs come singly among ASCII letters. Whole words of other bytes, or Shift JIS's pairs, are no Latin.
_NOT_LATIN = re.compile(
    rb"[\x80-\xff]{4}|(?<![A-Za-z\x80-\xff])[\x81-\x9f\xa1-\xff]{2,3}(?![A-Za-z])|([\x81-\x8f].){2}"
)
_SAMPLE_BYTES = 2**20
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
    stated = stated_encoding(raw)
    try:
        text = raw.decode(stated or "utf-8")
    except UnicodeError as error:
        if stated or b"\0" in raw or _is_mostly_utf8(raw):
            raise DatasetError(f"{name} is not text in {stated or 'UTF-8'} throughout: {error}. {_CURE}") from None
        text = _decode_legacy(raw, name)
    if "\0" in text:
        raise DatasetError(f"{name} is not text, since it holds a null character. If it should be, save it as UTF-8.")
    return _tidy(text)


def decode_start(raw: bytes) -> str:
    """The start of a file, which may stop inside a character, or be no text at all."""
    return _tidy(codecs.getincrementaldecoder(likely_encodings(raw)[0])("replace").decode(raw))


def likely_encodings(start: bytes) -> list[str]:
    """Those that fit the start of a file, with the likeliest first."""
    if stated := stated_encoding(start):
        return [stated]
    with contextlib.suppress(UnicodeError):
        codecs.getincrementaldecoder("utf-8")().decode(start)
        return ["utf-8"]
    if expected := CONVENTIONS.get().expected:
        return [expected]
    return ([] if b"\0" in start else _guesses(start.rpartition(b"\n")[0] or start)[0]) or [_WESTERN]


def stated_encoding(raw: bytes) -> str | None:
    """By a byte-order mark or by --encoding. UTF-16 with no mark shows in the zero half of each ASCII character."""
    marked = next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    even, odd = raw[0:2000:2].count(0), raw[1:2000:2].count(0)
    wide = ("utf-16-be" if even > odd else "utf-16-le") if max(even, odd) > len(raw[:2000]) / 8 else None
    given = CONVENTIONS.get().encoding
    return marked or (wide if given in (None, "utf-16") else None) or given


def _decode_legacy(raw: bytes, name: str) -> str:
    if expected := CONVENTIONS.get().expected:
        with contextlib.suppress(UnicodeError):
            return raw.decode(expected)
    encodings, clear = _guesses(raw)
    if not clear:
        raise DatasetError(f"{name} is not UTF-8, and too short to show if it is {' or '.join(encodings[:2])}. {_CURE}")
    for encoding in encodings:
        with contextlib.suppress(UnicodeError):
            text = raw.decode(encoding)
            if encoding != _WESTERN:  # With no file's name, so that a folder of texts warns once.
                warnings.warn(f"Text that is not UTF-8 is read as {encoding}. --encoding overrules this.", stacklevel=1)
            return text
    raise DatasetError(f"{name} is not text in UTF-8, or in any encoding that can be recognised. {_CURE}")


def _guesses(raw: bytes) -> tuple[list[str], bool]:
    """chardet's ranking, and whether its first stands out."""
    import chardet

    sample = _sample(raw)
    is_latin = not _NOT_LATIN.search(sample)
    candidates = _LATIN if is_latin else _LATIN + _OTHER_SCRIPTS
    readings: dict[str, tuple[str, float]] = {}  # Encodings that give the same text are no rivals.
    for found in chardet.detect_all(sample, ignore_threshold=True, compat_names=False, include_encodings=candidates):
        with contextlib.suppress(UnicodeError):
            encoding = found["encoding"] or _WESTERN
            readings.setdefault(sample.decode(encoding), (encoding, found["confidence"]))
    encodings = [encoding for encoding, _ in readings.values()]
    best, second, *_ = [confidence for _, confidence in readings.values()] + [0, 0]
    # Windows-1252 is by far the commonest. A few signs or accents, as in µg/m³, are no evidence against it.
    western = readings.get(sample.decode(_WESTERN, "replace"), (None, 0))[1]
    if best < 2 * western or (is_latin and best < 0.012):
        return [_WESTERN, *encodings], True
    return encodings, is_latin or best >= 1.5 * second


def _sample(raw: bytes) -> bytes:
    """The distinct cells that are not ASCII. Paths, numbers and repeated labels would drown them."""
    first = found.start() if (found := re.search(rb"[\x80-\xff]", raw)) else 0
    cells = re.split(rb"[\r\n\t,;]", raw[max(0, first - 100) : first + _SAMPLE_BYTES])
    whole = cells[:-1] if len(raw) > first + _SAMPLE_BYTES and len(cells) > 1 else cells
    return b"".join(cell + b"\n" for cell in dict.fromkeys(whole) if not cell.isascii())


def _is_mostly_utf8(raw: bytes) -> bool:
    """As a file is that was damaged, or joined to one in another encoding."""
    sample = _sample(raw)
    plain = len(sample.decode("ascii", "ignore"))
    return len(sample.decode(errors="ignore").encode()) - plain > 0.75 * (len(sample) - plain)


def _tidy(text: str) -> str:
    text = text.replace("\ufeff", "")  # Files joined end to end carry byte-order marks in the middle too.
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
