"""Draws users' text on a picture, in any script, with font fallback."""

import itertools
import unicodedata
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import ImageDraw, ImageFont

# matplotlib ships these fonts, so a picture looks the same everywhere.
_SHIPPED = Path(matplotlib.get_data_path(), "fonts", "ttf")
SANS, MONO = str(_SHIPPED / "DejaVuSans.ttf"), str(_SHIPPED / "DejaVuSansMono.ttf")
_ESCAPES = {"\n": "↵", "\t": "→", "\r": "\\r"}
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}  # These could write 0.19 as 91.0.


@lru_cache(maxsize=64)
def font(size: int, face: str = SANS) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(face, size)


def text_width(text: str, size: int, face: str = SANS) -> float:
    return sum(font(size, file).getlength(run) for run, file in _runs(text, face))


def draw_text(
    draw: ImageDraw.ImageDraw, at: tuple[float, float], text: str, fill: str, size: int, face: str = SANS
) -> None:
    """One line, from its top left corner. Control characters, and letters that no font has, are escaped."""
    left, baseline = at[0], at[1] + font(size, face).getmetrics()[0]
    for run, file in _runs(text, face):
        draw.text((left, baseline), run, fill, font(size, file), anchor="ls")
        left += font(size, file).getlength(run)


def shortened(text: str, size: int, width: float) -> str:
    """As much of the text as fits, with "…" for the rest."""
    shown = kept = text[: int(width) + 1]  # Cut first, since measuring a huge text is slow.
    while kept and text_width(shown, size) > width:
        kept = kept[: min(len(kept) - 1, int(len(kept) * 1.2 * width / text_width(shown, size)))]
        shown = kept + "…"
    return shown


def in_own_font(text: str) -> bool:
    """Whether the text can be drawn as it is by matplotlib, which tries no other font."""
    return all(ord(letter) in _charset(SANS) and not _is_control(letter) for letter in text)


def _is_control(letter: str) -> bool:
    return unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") or unicodedata.bidirectional(letter) in _REORDERING


def _runs(text: str, face: str) -> list[tuple[str, str]]:
    """Stretches of the text, each with the font that has its letters."""
    letters = (_letter(letter, face) for letter in text)
    return [("".join(shown for shown, _ in run), file) for file, run in itertools.groupby(letters, lambda x: x[1])]


@lru_cache(maxsize=2**14)
def _letter(letter: str, face: str) -> tuple[str, str]:
    code = ord(letter)
    if not _is_control(letter):
        for file in itertools.chain((face, SANS), _installed() if code > 127 else ()):
            if code in _charset(file):
                return letter, file
    return _ESCAPES.get(letter) or (f"\\x{code:02x}" if code < 256 else f"‹{code:04X}›"), face


@cache
def _installed() -> list[str]:
    """The system's fonts, upright ones first. Those for "last resort" claim every letter and draw a box."""
    entries = sorted(font_manager.fontManager.ttflist, key=lambda x: (x.style != "normal", x.weight != 400, x.fname))
    files = (entry.fname for entry in entries if "lastresort" not in entry.name.lower().replace(" ", ""))
    return list(dict.fromkeys(file for file in files if Path(file).parent != _SHIPPED))


@cache
def _charset(file: str) -> frozenset[int]:
    try:
        ImageFont.truetype(file, 13)  # A font of bitmaps, as for emoji, has only a few sizes.
        return frozenset(FT2Font(file).get_charmap())
    except (OSError, RuntimeError):  # matplotlib's list may name a font that has since been removed.
        return frozenset()
