"""A text, shaded by the attention that it gets."""

import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from foveal.report.colours import INK, MUTED
from foveal.report.fonts import MONO, draw_text, font, text_width
from foveal.report.heatmap import MIN_FULL_SCALE, Axis, heat_strip, legend, levels, peak_text, relative_attention
from foveal.report.layout import WIDTH, stacked

MAX_ELEMENTS = 4096
_MAX_LINES = 80  # A text with more line ends than this runs on, with a mark for each.
_LONGEST_PIECE = 40
_SIZE, _PITCH, _HEADING = 14, 21, 26
_SHADE = "#f58220"


class _Glyph(NamedTuple):
    text: str
    level: float


def text_attention(
    parts: Sequence[tuple[Sequence[str], np.ndarray]], *, caption: str, rows: str = "latent"
) -> Image.Image:
    """Show each text, shaded by the mean of its weights (latents, n), above a heat map of each latent.

    A text is n pieces, one for each byte or symbol. A character of several bytes is one piece, with "" for its other
    bytes. Of a longer text, the 4,096 elements in a row with the most attention are written; the heat map has all.
    """
    blocks = []
    for index, (pieces, weights) in enumerate(parts):
        relative = relative_attention(weights, len(pieces))
        name = f"text {index + 1}" if len(parts) > 1 else "text"
        if not len(pieces):
            blocks.append(_page([], f"{name}, which is empty", ""))
            continue
        mean = relative.mean(0)
        start = _most_attended(mean)
        stop = min(len(pieces), start + MAX_ELEMENTS)
        if stop - start < len(pieces):
            name += f", elements {start:,} to {stop - 1:,} of {len(pieces):,}"
        alone = "the gradient" if rows == "gradient" else "attention"
        name += ", shaded by " + (f"the mean of {len(relative)} latents" if len(relative) > 1 else alone)
        axis = Axis.of(len(pieces))
        blocks += [
            _page(_cells(pieces[start:stop], levels(mean)[start:stop]), name, f"peak {peak_text(mean)}"),
            heat_strip(relative, axis.positions, rows, axis.ticks()),
        ]
    return stacked([*blocks, legend(1, "beside a row"), _shade_legend()], caption)


def _most_attended(mean: np.ndarray) -> int:
    """Where the stretch to be written starts. Of stretches that tie, the first."""
    if len(mean) <= MAX_ELEMENTS:
        return 0
    running = np.concatenate([[0], mean.cumsum(dtype=np.float64)])
    sums = running[MAX_ELEMENTS:] - running[:-MAX_ELEMENTS]
    return int(np.argmax(sums >= sums.max() * (1 - 1e-6)))


def _cells(pieces: Sequence[str], level: np.ndarray) -> list[_Glyph]:
    """What is written as one: a piece with its other bytes and its accents, at the highest of their levels."""
    # A decoder gives a character with its last byte, a table with its first. The first such character tells which.
    wide = next((index for index, piece in enumerate(pieces) if not piece.isascii()), 0)
    blanks_lead = wide > 0 and not pieces[wide - 1]
    glyphs: list[_Glyph] = []
    waiting = 0.0
    for piece, own in zip(pieces, level.tolist(), strict=True):
        own, waiting = max(own, waiting), 0.0
        accent = bool(piece) and unicodedata.category(piece[0]).startswith("M")
        if not piece and (blanks_lead or not glyphs):
            waiting = own
        elif not piece or (accent and glyphs and len(glyphs[-1].text) < 8):
            glyphs[-1] = _Glyph(glyphs[-1].text + piece, max(glyphs[-1].level, own))
        else:
            glyphs.append(_Glyph(piece if len(piece) <= _LONGEST_PIECE else piece[:_LONGEST_PIECE] + "…", own))
    return glyphs


def _wrapped(glyphs: list[_Glyph], widths: dict[str, float]) -> list[list[_Glyph]]:
    keep_ends = sum(glyph.text.endswith("\n") for glyph in glyphs) <= _MAX_LINES
    lines: list[list[_Glyph]] = [[]]
    used = 0.0
    for glyph in glyphs:
        line = lines[-1]
        if line and keep_ends and line[-1].text.endswith("\n"):
            lines.append([])
            used = 0
        elif line and used + widths[glyph.text] > WIDTH:
            # The last word moves down whole, if it is short.
            spaces = (i + 1 for i in range(len(line) - 1, max(0, len(line) - 20), -1) if line[i].text[-1].isspace())
            cut = next(spaces, len(line))
            lines[-1:] = line[:cut], line[cut:]
            used = sum(widths[moved.text] for moved in lines[-1])
        lines[-1].append(glyph)
        used += widths[glyph.text]
    return lines


def _page(glyphs: list[_Glyph], name: str, peak: str) -> Image.Image:
    widths = {text: max(2, text_width(text, _SIZE, MONO)) for text in {glyph.text for glyph in glyphs}}
    stamps = {text: _stamp(text, width) for text, width in widths.items()}  # Each letter is set once, for speed.
    lines = _wrapped(glyphs, widths)
    block = Image.new("RGB", (WIDTH, _HEADING + len(lines) * _PITCH + 14), "white")
    draw = ImageDraw.Draw(block)
    draw.text((0, 2), name, MUTED, font(14))
    draw.text((WIDTH, 2), peak, MUTED, font(14), anchor="ra")
    for row, line in enumerate(lines):
        top = _HEADING + row * _PITCH
        edges = np.cumsum([0, *(widths[glyph.text] for glyph in line)]).round().astype(int).tolist()
        for glyph, left, right in zip(line, edges, edges[1:], strict=False):
            draw.rectangle((left, top, right - 1, top + _PITCH - 3), _shade(glyph.level))
        for glyph, left in zip(line, edges, strict=False):
            draw.bitmap((left, top), stamps[glyph.text], INK if glyph.text.isprintable() else MUTED)
    return block


def _stamp(text: str, width: float) -> Image.Image:
    stamp = Image.new("L", (math.ceil(width) + 2, _PITCH))
    draw_text(ImageDraw.Draw(stamp), (0, 1), text, "white", _SIZE, MONO)
    return stamp


def _shade(level: float) -> tuple[int, ...]:
    # Not the heat map's colours, on whose dark end no one could read.
    return tuple(round(255 + (full - 255) * level) for full in ImageColor.getrgb(_SHADE))


def _shade_legend() -> Image.Image:
    block = Image.new("RGB", (WIDTH, 18), "white")
    draw = ImageDraw.Draw(block)
    for x in range(200):
        draw.line((x, 2, x, 15), _shade(x / 199))
    text = f"The shade of the text runs likewise, from zero to its peak or {MIN_FULL_SCALE:g}×."
    draw.text((224, 0), text, MUTED, font(13))
    return block
