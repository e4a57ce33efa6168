"""Fit the boxes of any format to their image: turn, scale and clip them, or say why they cannot be right."""

from collections import defaultdict

from foveal.data.layouts.boxes.headers import Header
from foveal.data.layouts.boxes.records import Box, Corners, Mark, Scene, Sheet
from foveal.text import format_names

MARGIN = 0.1  # How far a box may reach outside, as a share of the image's side.
MIN_MARGIN_PIXELS = 2

# For each EXIF orientation: whether x, then y, runs backwards once the axes of a sideways image are exchanged.
_REVERSED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}

_NOTES = {
    "turned": "Turned the boxes of {images} upright, as they were drawn without the EXIF rotation: {where}.",
    "assumed": "Took the boxes of {images} with an EXIF rotation to be drawn on the upright picture: {where}.",
    "scaled": "Scaled the boxes of {images} resized since labelling: {where}.",
    "swapped": "Put the corners of {boxes} in order: {where}.",
    "clipped": "Clipped {boxes} that reached over a pixel outside the image: {where}.",
    "flat": "Left out {boxes} with no area: {where}.",
    "repeated": "Left out {boxes} that repeated another: {where}.",
}


class Checker:
    """Makes scenes of sheets, and remembers what it changed."""

    def __init__(self) -> None:
        self._changed: dict[str, list[object]] = defaultdict(list)

    def notes(self) -> list[str]:
        notes = []
        for change, note in _NOTES.items():
            if count := len(places := self._changed[change]):
                images, boxes = ("image", "box") if count == 1 else ("images", "boxes")
                notes.append(
                    note.format(images=f"{count:,} {images}", boxes=f"{count:,} {boxes}", where=format_names(places, 3))
                )
        return notes

    def scene(self, sheet: Sheet, header: Header) -> Scene:
        boxes: set[Box] = set()
        if sheet.marks:
            width, height, turn = self._canvas(sheet, header)
            _check_units(sheet, width, height)
            for mark in sheet.marks:
                shares = self._shares(mark, sheet, width, height)
                corners = self._pixels(mark, _upright(shares, header.orientation) if turn else shares, header)
                box = Box(mark.label, corners, mark.crowd, mark.difficult)
                if corners[0] >= corners[2] or corners[1] >= corners[3]:
                    self._changed["flat"].append(mark.place)
                elif box in boxes:
                    self._changed["repeated"].append(mark.place)
                else:
                    boxes.add(box)
        return Scene(sheet.image, header.width, header.height, tuple(sorted(boxes)))

    def _canvas(self, sheet: Sheet, header: Header) -> tuple[float, float, bool]:
        """The width and height of the picture that the boxes were drawn on, and whether it lay on its side."""
        width, height = sheet.size or (header.width, header.height)
        upright = _same_shape(width, height, header.width, header.height)
        stored = header.sideways and _same_shape(height, width, header.width, header.height)
        if not (upright or stored):
            raise sheet.place.error(
                f"{sheet.image.name} is said to be {width:g}×{height:g}, but is {header.width}×{header.height}. "
                "If it was cropped, turned or stretched since labelling, put the original back. "
                "If the boxes fit it as it is, correct the size."
            )
        turn = not upright or (stored and width != height and (height, width) == header[:2])
        if turn:
            self._changed["turned"].append(sheet.image.name)
        elif header.orientation != 1 and (stored or not header.sideways or not sheet.size):
            self._changed["assumed"].append(sheet.image.name)
        if ((height, width) if turn else (width, height)) != header[:2]:
            self._changed["scaled"].append(sheet.image.name)
        return width, height, turn

    def _shares(self, mark: Mark, sheet: Sheet, width: float, height: float) -> Corners:
        x1, y1, x2, y2 = mark.corners
        if x1 > x2 or y1 > y2:
            self._changed["swapped"].append(mark.place)
            x1, y1, x2, y2 = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        if not sheet.in_shares:
            x1, y1, x2, y2 = x1 / width, y1 / height, x2 / width, y2 / height
        for outside, side in ((max(-x1, x2 - 1), width), (max(-y1, y2 - 1), height)):
            if outside > max(MARGIN, MIN_MARGIN_PIXELS / side) + 1e-9:
                hint = ' "bbox" is left, top, width and height.' if mark.place.section else ""
                hint = " A row is class, centre x, centre y, width and height." if sheet.in_shares else hint
                raise mark.place.error(
                    f"the box from ({x1 * width:g}, {y1 * height:g}) to ({x2 * width:g}, {y2 * height:g}) reaches far "
                    f"outside {sheet.image.name}, which is {width:g}×{height:g}. Correct or remove the box.{hint}"
                )
        return x1, y1, x2, y2

    def _pixels(self, mark: Mark, shares: Corners, header: Header) -> Corners:
        width, height = float(header.width), float(header.height)
        x1, y1, x2, y2 = shares[0] * width, shares[1] * height, shares[2] * width, shares[3] * height
        if max(-x1, -y1, x2 - width, y2 - height) > 1.005:
            self._changed["clipped"].append(mark.place)
        return _clip(x1, width), _clip(y1, height), _clip(x2, width), _clip(y2, height)


def _clip(value: float, side: float) -> float:
    # Rounding twice lets a tie such as 10.125 fall the same way, whichever arithmetic led to it.
    return round(round(min(max(0.0, value), side), 8), 2)


def _same_shape(width: float, height: float, other_width: int, other_height: int) -> bool:
    """Whether one size is the other at some scale, with each side of the smaller one off by a pixel at most."""
    return abs(width * other_height - height * other_width) <= max(width, height, other_width, other_height)


def _upright(shares: Corners, orientation: int) -> Corners:
    y1, x1, y2, x2 = shares
    reverse_x, reverse_y = _REVERSED[orientation]
    if reverse_x:
        x1, x2 = 1 - x2, 1 - x1
    if reverse_y:
        y1, y2 = 1 - y2, 1 - y1
    return x1, y1, x2, y2


def _check_units(sheet: Sheet, width: float, height: float) -> None:
    """Shares that are read as pixels all fall in the first pixel or two."""
    if sheet.in_shares or max(width, height) < 16 or any(max(mark.corners) > 1.5 for mark in sheet.marks):
        return
    for mark in sheet.marks:
        x1, y1, x2, y2 = mark.corners
        if x1 != x2 and y1 != y2 and any(value % 1 for value in mark.corners):
            raise mark.place.error(
                f"the boxes of {sheet.image.name} seem to be in shares of the image, from 0 to 1, and this format has "
                f"pixels. Multiply x by the width ({width:g}) and y by the height ({height:g})."
            )
