"""Names, counts and numbers as text for messages. A name may hold any bytes."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

# With Unicode's line separators, and the marks that turn the direction of all that follows. Not tab and line feed.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_PIECE = re.compile(r"(?s).{1,200}[^\x00-\x7f]{0,300}")  # Nothing joins on to what stands before ASCII.
_LONGEST_STEM = 180  # Bytes. A name may have 255, and gets a number, an ending and a mark while it is written.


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


def format_names(names: Iterable[object], limit: int = 5) -> str:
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


def plural(noun: str) -> str:
    return counted(2, noun).removeprefix("2 ")


def one_line(text: object) -> str:
    """With tabs and line ends spelt out too, so that a name cannot pass for another cell or row."""
    return for_terminal(text).replace("\t", "\\t").replace("\n", "\\n")


def tabbed(*cells: object) -> str:
    return "\t".join(map(one_line, cells))


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def stem_of(source: str) -> tuple[str, str]:
    """The names of a file's folder and of the file, as they may stand in another file's name."""
    path = Path(os.path.abspath(source))
    return name_part(path.parent.name, _LONGEST_STEM // 3), name_part(path.stem, _LONGEST_STEM * 2 // 3)


def name_part(name: str, size: int = _LONGEST_STEM) -> str:
    """A byte that is no text has been spelt out with a backslash, which Windows would take for a folder's end."""
    return name.encode(errors="backslashreplace").replace(b"\\", b"%")[:size].decode(errors="ignore")
