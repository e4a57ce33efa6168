"""Text from outside: the contents of files, and names that may hold any bytes."""

import codecs
import contextlib
import math
import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from foveal.errors import DatasetError

MAX_TEXT_BYTES = 256 * 2**20
MAX_LINES = 20_000_000

# With Unicode's line separators, and the marks that turn the direction of all that follows. Not tab and line feed.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_PIECE = re.compile(r"(?s).{1,200}[^\x00-\x7f]{0,300}")  # Nothing joins on to what stands before ASCII.
_SHELL_PIPES = ("/dev", "/dev/fd", "/proc/self/fd")  # Of /dev/stdin and <(command), which have a writer.
_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it goes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_bytes(path: Path, *, limit: int, what: str = "a text file") -> bytes:
    """All of a file. One that is too large is refused unread, and so is a device or named pipe, which may never end."""
    name = printable(path)
    if "\0" in name:
        raise DatasetError(f"{quoted(name)} is not a path, since it holds a null character. Correct it.")
    try:
        status = os.stat(path)
        piped = stat.S_ISFIFO(status.st_mode) and path.parent.as_posix() in _SHELL_PIPES
        if not (piped or stat.S_ISREG(status.st_mode)):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
            raise DatasetError(f"{name} is {kind}, and not a file. Give {what}.")
        if status.st_size <= limit:
            with open(path, "rb") as file:
                if len(raw := file.read(limit + 1 if piped else -1)) <= limit:
                    return raw
    except OSError as error:
        raise DatasetError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    size = f"{limit // 2**20:,} MiB" if limit >= 2**20 else f"{limit:,} bytes"
    raise DatasetError(f"{name} is over the limit of {size} for {what}. Give a smaller one.")


def read_start(path: Path, size: int) -> bytes:
    """The first bytes, by which to tell a format. None of what is not a readable file: reading it says why."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(size)
    return b""


def read_text(path: Path, *, limit: int | None = None) -> str:
    """Decode a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with "\\n" for every kind of line end."""
    return decode(read_bytes(path, limit=MAX_TEXT_BYTES if limit is None else limit), printable(path))


def read_lines(path: Path, *, limit: int | None = None) -> Iterator[tuple[int, str]]:
    """The number and trimmed text of each line that is not blank."""
    return numbered_lines(printable(path), read_text(path, limit=limit))


def numbered_lines(name: str, text: str) -> Iterator[tuple[int, str]]:
    check_lines(name, text)
    # Not splitlines, which also cuts at form feeds and at separators that JSON leaves unescaped.
    return ((number, line) for number, line in enumerate(map(str.strip, text.split("\n")), 1) if line)


def check_lines(name: str, text: str) -> None:
    if len(text) > MAX_LINES and text.count("\n") > MAX_LINES:
        raise DatasetError(f"{name} is over the limit of {MAX_LINES:,} lines. Give a part of it.")


def check_line_length(name: str, text: str, limit: int) -> None:
    """For a reader that makes an object of each number on a line."""
    start = 0
    while len(text) - start > limit:
        if (end := text.rfind("\n", start, start + limit + 1)) < 0:
            line = text.count("\n", 0, start) + 1
            raise DatasetError(f"{name}, line {line} is over the limit of {limit:,} characters for a line. Divide it.")
        start = end + 1


def decode(raw: bytes, name: str) -> str:
    for encoding in likely_encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return _tidy(text)
    raise DatasetError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. If it should be, save it as UTF-8 text.")


def decode_start(raw: bytes) -> str:
    """The start of a file, which may stop inside a character, or be no text at all."""
    *strict, last = likely_encodings(raw)
    for encoding in strict:
        with contextlib.suppress(UnicodeDecodeError):
            return _tidy(codecs.getincrementaldecoder(encoding)().decode(raw))
    return _tidy(raw.decode(last, "replace"))


def _tidy(text: str) -> str:
    text = text.replace("\ufeff", "")  # Files joined end to end carry byte-order marks in the middle too.
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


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
    return _CONTROL.sub(_spelt_out, printable(text))


def _spelt_out(found: re.Match[str]) -> str:
    return f"\\x{code:02x}" if (code := ord(found[0])) < 256 else f"\\u{code:04x}"


def normalise(name: str) -> str:
    """One spelling for a name: macOS stores "é" as two characters, Linux and Windows usually as one."""
    return name if name.isascii() else composed(printable(name))


def composed(text: str, form: Literal["NFC", "NFKC"] = "NFC") -> str:
    """In a normal form of Unicode. A long text goes in pieces, since a run of accents takes quadratic time."""
    if len(text) <= 500:
        return unicodedata.normalize(form, text)
    return "".join(unicodedata.normalize(form, piece) for piece in _PIECE.findall(text))


def quoted(text: str) -> str:
    """A piece of a file, for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, for a message: "a, b and 7 more"."""
    names = list(names)
    shown = ", ".join(text if len(text) <= 300 else f"{text[:297]}..." for text in map(printable, names[:limit]))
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
