"""Lays out the figures of `foveal explain`: a caption above blocks, some of which are grids of tiles."""

import math

from PIL import Image, ImageDraw

from foveal.report.colours import INK, MUTED
from foveal.report.fonts import draw_text, font, shortened, text_width

WIDTH, MARGIN, GAP, LABEL, HEADER = 1240, 24, 16, 22, 40

Tile = tuple[Image.Image, str, str]  # A picture, and the labels above its left and right corners.


def stacked(blocks: list[Image.Image], caption: str) -> Image.Image:
    caption = shortened(caption, 20, 3 * WIDTH)
    width = max(math.ceil(text_width(caption, 20)), *(block.width for block in blocks))
    height = HEADER + sum(block.height for block in blocks)
    canvas = Image.new("RGB", (width + 2 * MARGIN, height + 2 * MARGIN), "white")
    draw_text(ImageDraw.Draw(canvas), (MARGIN, MARGIN), caption, INK, 20)
    top = MARGIN + HEADER
    for block in blocks:
        canvas.paste(block, (MARGIN, top))
        top += block.height
    return canvas


def grid(tiles: list[Tile], *, columns: int, min_width: int) -> Image.Image:
    width, height = tiles[0][0].width, max(picture.height for picture, _, _ in tiles)
    width = max(width, min_width)  # Room for the labels, however narrow the picture.
    columns = min(columns, len(tiles))
    pitch = LABEL + height + GAP
    block = Image.new("RGB", (columns * (width + GAP) - GAP, math.ceil(len(tiles) / columns) * pitch), "white")
    draw, letters = ImageDraw.Draw(block), font(14)
    for index, (picture, name, peak) in enumerate(tiles):
        left, top = index % columns * (width + GAP), index // columns * pitch
        draw.text((left, top + 2), name, INK, letters)
        draw.text((left + width, top + 2), peak, MUTED, letters, anchor="ra")
        block.paste(picture, (left + (width - picture.width) // 2, top + LABEL))
    return block
