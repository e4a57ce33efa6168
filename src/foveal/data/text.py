"""Text from outside: the contents of files, and names that may hold any bytes."""

import codecs
import math
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from foveal.errors import DatasetError

MAX_TEXT_BYTES = 256 * 2**20

_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it goes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_text(path: Path, *, limit: int | None = None) -> str:
    """Decode a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with "\\n" for every kind of line end."""
    limit = MAX_TEXT_BYTES if limit is None else limit
    try:
        with open(path, "rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise DatasetError(f"Cannot read {printable(path)}: {error.strerror}. Check the path.") from error
    if len(raw) > limit:
        raise DatasetError(
            f"{printable(path)} is over the limit of {limit // 2**20} MiB for a text file. Give a smaller one."
        )
    for encoding in likely_encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # Files joined end to end carry byte-order marks in the middle too.
            return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    raise DatasetError(f"{printable(path)} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 text.")


def likely_encodings(raw: bytes) -> list[str]:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if raw.startswith(mark):
            return [encoding]
    # UTF-16 with no mark shows in the zero half of each ASCII character.
    even, odd = raw[0:2000:2].count(0), raw[1:2000:2].count(0)
    if max(even, odd) > len(raw[:2000]) / 8:
        return ["utf-16-be" if even > odd else "utf-16-le"]
    return ["utf-8", "cp1252"]


def printable(name: object) -> str:
    """A name or path that is safe to print and to write as JSON. An undecodable byte appears as `\\xe9`."""
    try:
        return str(name).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:  # Windows allows halves of surrogate pairs in names.
        return str(name).encode("utf-8", "backslashreplace").decode()


def for_terminal(text: object) -> str:
    """With control characters spelt out, but for tabs and line ends, so that a name cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", printable(text))


def normalise(name: str) -> str:
    """One spelling for a name: macOS stores "é" as two characters, Linux and Windows usually as one."""
    return name if name.isascii() else unicodedata.normalize("NFC", printable(name))


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, for a message: "a, b and 7 more"."""
    names = list(names)
    shown = ", ".join(printable(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 image", "1,200 images", "2 classes", "3 series"."""
    unchanged = count == 1 or noun.endswith("series")
    return f"{count:,} {noun}" + ("" if unchanged else "es" if noun.endswith(("s", "x")) else "s")


def figure(value: float, within: float | None = None) -> str:
    """Four digits, or all before the point; and more if they are needed to show two of an uncertainty."""
    if within and abs(value) > 100 * within and within < 10:
        return f"{value:,.{min(15, 1 - math.floor(math.log10(within)))}f}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
