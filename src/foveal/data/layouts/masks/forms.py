"""Decide, for a whole set of masks, whether a class is known by its index or by its colour."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from foveal.data.layouts.masks.records import GREY, GREYS, WHITE, MaskFacts
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable


class Examined(NamedTuple):
    """One mask, in its own form."""

    facts: MaskFacts
    form: str
    palette: tuple[int, ...]
    solid: set[int]
    blurred_binary: bool

    def colour(self, value: int) -> int:
        return value if self.form == "colour" else self.palette[value] if self.palette else value * GREY

    @property
    def colours(self) -> set[int]:
        return set(map(self.colour, self.facts.counts))


class Form(NamedTuple):
    coloured: bool
    palette: dict[int, int]


def common_form(masks: dict[Path, Examined], listed_colours: Collection[int], notes: list[str]) -> Form:
    paletted = {path: mask for path, mask in masks.items() if mask.form == "palette"}
    rgb = {path: mask for path, mask in masks.items() if mask.form == "colour"}
    grey = {path: mask for path, mask in masks.items() if path not in paletted and path not in rgb}
    if not paletted and not rgb:
        return Form(False, {})

    palette, strays = _shared_palette(paletted)
    colours = set().union(*(mask.colours for mask in (*paletted.values(), *rgb.values())))
    levels = {value for mask in grey.values() for value in mask.facts.counts}
    # Greys that all occur in the palette, at other indices, are its colours in a file that was saved again.
    greyed = all(level * GREY in colours for level in levels) and any(palette.get(v) != v * GREY for v in levels)
    if not (rgb or strays or greyed):
        _check_not_greyed(grey, paletted, palette)
        return Form(False, palette)

    for path, mask in paletted.items():
        if len(mask.colours) < len(mask.facts.counts):
            raise DatasetError(
                f"{printable(path)} gives two indices one colour, and the other masks do not all share its palette. "
                "Save all the masks with one palette, or as plain indices."
            )
    if all(colour % GREY == 0 for colour in colours):  # Plain indices, which an optimiser has put in palettes.
        palette = GREYS
    else:
        _check_greys_are_colours(grey, {*colours, *listed_colours, 0, WHITE}, next(iter(rgb or paletted)))
    if paletted:
        odd = [*strays, *rgb] or list(grey)
        notes.append(
            f"The masks were matched by colour, not by index, because of {counted(len(odd), 'mask')} saved with "
            f"another palette or with none: {format_names(odd, 3)}."
        )
    return Form(True, palette)


def _shared_palette(masks: dict[Path, Examined]) -> tuple[dict[int, int], list[Path]]:
    """The palette that most masks agree with, if there is one, and the masks that do not."""
    uses = Counter(mask.palette for mask in masks.values())
    used: dict[int, int] = {}
    owners: dict[int, tuple[int, tuple[int, ...]]] = {}
    strays = []
    for path, mask in sorted(masks.items(), key=lambda item: (-uses[item[1].palette], -len(item[1].palette))):
        entries = {value: mask.palette[value] for value in mask.facts.counts}
        recoloured = any(used.get(value, colour) != colour for value, colour in entries.items())
        # One palette may give two indices the same colour, but between palettes that shows a new order.
        known = ((value, *owners[colour]) for value, colour in entries.items() if colour in owners)
        if recoloured or any(value != owner and mask.palette != source for value, owner, source in known):
            strays.append(path)
        else:
            used |= entries
            owners |= {colour: (value, mask.palette) for value, colour in entries.items()}
    if not masks or 2 * len(strays) >= len(masks) or len(owners) < len(used):
        return {}, strays
    for value, colour in enumerate(uses.most_common(1)[0][0]):  # For classes that have no pixels here.
        if value not in used and colour not in owners:
            used[value], owners[colour] = colour, (value, ())
    return used, strays


def _check_not_greyed(grey: dict[Path, Examined], paletted: dict[Path, Examined], palette: dict[int, int]) -> None:
    """Converting a palette image to grey stores the brightness of each colour in place of its index."""
    used = {value for mask in paletted.values() for value in mask.facts.counts} - {255}
    lights = {_brightness(palette[value]) + slip for value in used & palette.keys() for slip in (-1, 0, 1)}
    for path, mask in grey.items():
        new = mask.facts.counts.keys() - used - {255}
        if new and new <= lights and min(new) > max(used, default=0) + 1:
            raise DatasetError(
                f"{printable(path)} holds {format_names(sorted(new))}: the brightness of the other masks' "
                "colours, not their "
                "indices. It was converted to grey. Export it again with its palette."
            )


def _brightness(colour: int) -> int:
    red, green, blue = colour.to_bytes(3)
    return round(0.299 * red + 0.587 * green + 0.114 * blue)


def _check_greys_are_colours(grey: dict[Path, Examined], colours: set[int], example: Path) -> None:
    for path, mask in grey.items():
        if unknown := [value for value in mask.facts.counts if value * GREY not in colours]:
            raise DatasetError(
                f"{printable(path)} holds the indices or greys {format_names(unknown)}, but masks such as "
                f"{printable(example)} "
                "hold colours. Save all the masks in one form or, if those greys are colours of classes, list every "
                "class in a class_dict.csv with the columns name, r, g and b."
            )
