"""Decode every mask once: to name the faulty ones, count pixels, and tell whether classes go by index or by colour."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.bulk import in_threads
from foveal.data.io.images.decoding import UnreadableImage, read_header, unreadable_error
from foveal.data.io.images.mask_regions import mask_bands
from foveal.data.io.images.masks import DARK, LIGHT, StoredMask, is_blurred_binary, run_lengths, solid_values
from foveal.data.layouts.common import add_note
from foveal.data.layouts.masks.pairing import JPEG_SUFFIXES
from foveal.data.layouts.masks.records import (
    GREY,
    GREYS,
    MAX_MASK_CLASSES,
    WHITE,
    MaskMeta,
    MaskStats,
    format_value,
    sum_counts,
)
from foveal.errors import DatasetError
from foveal.text import format_names

_SAMPLED = 2**16
_TOO_MANY_VALUES = (
    f"its different values are over the limit of {MAX_MASK_CLASSES:,} classes. It may be a photo, number "
    "objects instead of "
    "classes, or have been blurred by resizing. Export one value for each class."
)
_FEW_THIN = 4  # So many classes may truly be nothing but lines and specks.


class _Mask(NamedTuple):
    """One mask, in its own form."""

    stats: MaskStats
    form: str
    palette: tuple[int, ...]
    solid: set[int]
    blurred_binary: bool

    def colour(self, value: int) -> int:
        return value if self.form == "colour" else self.palette[value] if self.palette else value * GREY

    @property
    def colours(self) -> set[int]:
        return set(map(self.colour, self.stats.counts))


def check_masks(
    data: Dataset,
    *,
    image_sizes: Mapping[Path, tuple[int, int]],
    skip_unreadable: bool = False,
    advance: Callable[[], None] | None = None,
) -> tuple[Dataset, dict[Path, MaskStats]]:
    """The usable records, and the statistics of each mask by its path. One error names all faulty masks.

    Args:
        image_sizes: The upright height and width of each image. A record whose image is not here is dropped.
        advance: Called once for each record in `data`.
    """

    def inspect(record: Record) -> _Mask | str | None:
        return _inspect(record.target, *image_sizes[record.input]) if record.input in image_sizes else None

    masks: dict[Path, _Mask] = {}
    faults, scaled = {}, []
    records = data.records
    # Threads can undo one another's warning filters, so this one outlasts them all.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        for record, result in zip(records, in_threads(inspect, records), strict=True):
            if isinstance(result, str):
                faults[record.target] = result
            elif result:
                masks[record.target] = result
                if result.stats[:2] != tuple(image_sizes[record.input]):
                    scaled.append(record.target)
            if advance:
                advance()
    if faults and not (skip_unreadable and masks):
        raise unreadable_error(faults, len(masks), data.layout, "mask", "used")
    if not masks:
        raise DatasetError(f"{data.source} has no readable image with a mask. Repair or replace them.")

    notes: list[str] = []
    add_note(notes, "Skipped", faults, "unusable mask")
    add_note(notes, "Scaled", scaled, "mask", "of another size but the image's proportions")
    splits = data.mapped(lambda x: x if x.target in masks and x.input in image_sizes else None).splits
    entries = data.meta.class_list.entries if data.meta.class_list else ()
    void = {entry.value for entry in entries if entry.void}
    tested = {value for record in splits.get("test", []) for value in masks[record.target].stats.counts}
    if tested and tested <= void and splits.get("train"):
        notes.append("Left out the test split, since its masks label nothing.")  # As Cityscapes' do not.
        del splits["test"]
    kept = [record for own in splits.values() for record in own]
    turned = [record.input for record in kept if _is_turned(record.input)]
    add_note(notes, "EXIF turns or mirrors", turned, "image", "whose masks are taken to fit as a viewer shows them")

    masks = _sharpened({record.target: masks[record.target] for record in kept}, len(entries), notes)
    coloured, palette = _common_form(masks, {entry.colour for entry in entries if entry.colour is not None}, notes)
    if coloured:
        masks = {path: _by_colour(mask) for path, mask in masks.items()}
    if not entries:  # With a list of classes, the legend names whatever is not on it.
        _check_edges(masks, coloured)
    data = replace(data.noting(*notes), splits=splits, meta=MaskMeta(data.meta.class_list, coloured, palette))
    return data, {path: mask.stats for path, mask in masks.items()}


def _inspect(path: Path, image_height: int, image_width: int) -> _Mask | str:
    """The mask's statistics, or why it cannot be used."""
    try:
        bands = [_measure(band) for band in mask_bands(path)]
    except UnreadableImage as error:
        return error.cause
    height, width = sum(band.stats.height for band in bands), bands[0].stats.width
    # The smaller of the two may have had each side rounded by up to a pixel.
    skew = abs(height * image_width - width * image_height)
    is_sideways = height != width and (height, width) == (image_width, image_height)
    if is_sideways or skew >= max(height, width, image_height, image_width):
        cure = "Turn it to fit the image as a viewer shows it." if is_sideways else "Export it at the image's size."
        return f"it is {width}×{height}, but its image is {image_width}×{image_height}. {cure}"
    if not all(band.stats.counts for band in bands):
        return _TOO_MANY_VALUES
    mask = bands[0] if len(bands) == 1 else _joined(bands)
    return _TOO_MANY_VALUES if len(mask.stats.counts) > MAX_MASK_CLASSES + 1 else mask


def _joined(bands: list[_Mask]) -> _Mask:
    if any(band.form == "colour" for band in bands):  # A band of it that is all grey was taken for indices.
        bands = list(map(_by_colour, bands))
    counts = dict(sorted(sum_counts(band.stats.counts for band in bands).items()))
    digest = hashlib.sha256("".join(band.stats.digest for band in bands).encode()).hexdigest()[:16]
    stats = MaskStats(sum(band.stats.height for band in bands), bands[0].stats.width, digest, counts)
    return bands[0]._replace(stats=stats, solid=set().union(*(band.solid for band in bands)), blurred_binary=False)


def _measure(stored: StoredMask) -> _Mask:
    """With no counts if it has too many values."""
    (values, form, palette), (height, width) = stored, stored.values.shape
    uncounted = _Mask(MaskStats(height, width, "", {}), form, palette, set(), False)
    # Among many pixels a sample shows a photo, whose runs would take gigabytes.
    if values.size > 16 * _SAMPLED and len(np.unique(values.flat[:: values.size // _SAMPLED])) > MAX_MASK_CLASSES + 1:
        return uncounted
    run_values, lengths = run_lengths(values)
    used, places = np.unique(run_values, return_inverse=True)
    if len(used) > MAX_MASK_CLASSES + 1:
        return uncounted
    counts = dict(zip(used.tolist(), np.bincount(places, lengths).astype(np.int64).tolist(), strict=True))
    digest = hashlib.sha256(f"{height} {width} {[palette[value] for value in counts if palette]}".encode())
    digest.update(run_values.astype("<i4").tobytes() + lengths.astype("<i8").tobytes())
    stats = MaskStats(height, width, digest.hexdigest()[:16], counts)
    blurred = form == "index" and any(DARK <= value < 255 for value in counts) and is_blurred_binary(values)
    return _Mask(stats, form, palette, solid_values(values), blurred)


def _is_turned(image: Path) -> bool:
    if not image.name.lower().endswith(JPEG_SUFFIXES):  # Other formats would have to be decoded, and rarely say so.
        return False
    try:
        return read_header(image).orientation != 1
    except UnreadableImage:
        return False


def _sharpened(masks: dict[Path, _Mask], listed: int, notes: list[str]) -> dict[Path, _Mask]:
    """Count black and white masks with soft edges as they will be read."""
    values = {value for mask in masks.values() for value in mask.stats.counts}
    changed = [path for path, mask in masks.items() if mask.form == "jpeg"]
    # One or two greys may be thin classes. A soft edge has more.
    if (
        listed <= 2
        and max(values) >= LIGHT
        and sum(DARK <= value < 255 for value in values) > 2
        and all(mask.blurred_binary or mask.stats.counts.keys() <= {0, 255} for mask in masks.values())
    ):
        for path, mask in masks.items():
            if mask.blurred_binary:
                counts: Counter[int] = Counter()
                for value, count in mask.stats.counts.items():
                    counts[255 * (value >= 128)] += count
                masks[path] = mask._replace(stats=mask.stats._replace(counts=dict(counts)))
                changed.append(path)
    add_note(notes, "Rounded greys to 0 and 255 in", changed, "JPEG or anti-aliased mask")
    return masks


def _by_colour(mask: _Mask) -> _Mask:
    counts = {mask.colour(value): count for value, count in mask.stats.counts.items()}
    return _Mask(mask.stats._replace(counts=counts), "colour", (), set(map(mask.colour, mask.solid)), False)


def _check_edges(masks: dict[Path, _Mask], coloured: bool) -> None:
    totals = sum_counts(mask.stats.counts for mask in masks.values())
    solid = set().union(*(mask.solid for mask in masks.values()))
    thin = totals.keys() - solid
    if len(thin) > max(_FEW_THIN, len(solid)) and 2 * sum(totals[value] for value in thin) < totals.total():
        path = max(masks, key=lambda path: len(thin.intersection(masks[path].stats.counts)))
        raise DatasetError(
            f"The masks, {path} for one, have {len(thin):,} values that occur only along edges, such as "
            f"{format_names((format_value(value, coloured) for value in sorted(thin)), 3)}. Anti-aliasing, JPEG or "
            "smooth resizing has blended the classes. "
            "Export the masks again as PNG, and resize them only by nearest neighbour. "
            "If these are classes, name them all in a classes.txt or class_dict.csv."
        )


def _common_form(
    masks: dict[Path, _Mask], listed_colours: Collection[int], notes: list[str]
) -> tuple[bool, dict[int, int]]:
    """Whether classes are known by their colours, and the palette that the masks share."""
    paletted = {path: mask for path, mask in masks.items() if mask.form == "palette"}
    rgb = {path: mask for path, mask in masks.items() if mask.form == "colour"}
    grey = {path: mask for path, mask in masks.items() if path not in paletted and path not in rgb}
    if not paletted and not rgb:
        return False, {}

    palette, outliers = _shared_palette(paletted)
    colours = set().union(*(mask.colours for mask in (*paletted.values(), *rgb.values())))
    levels = {value for mask in grey.values() for value in mask.stats.counts}
    # Greys that all occur in the palette, at other indices, are its colours in a file that was saved again.
    greyed = all(level * GREY in colours for level in levels) and any(palette.get(v) != v * GREY for v in levels)
    if not (rgb or outliers or greyed):
        _check_not_greyed(grey, paletted, palette)
        return False, palette

    for path, mask in paletted.items():
        if len(mask.colours) < len(mask.stats.counts):
            raise DatasetError(
                f"{path} gives two indices one colour, and the other masks do not all share its palette. "
                "Save all the masks with one palette, or as plain indices."
            )
    if all(colour % GREY == 0 for colour in colours):  # Plain indices, which an optimiser has put in palettes.
        palette = GREYS
    else:
        _check_greys_are_colours(grey, {*colours, *listed_colours, 0, WHITE}, next(iter(rgb or paletted)))
    if paletted:
        action = "The masks were matched by colour, not by index, because of"
        add_note(notes, action, [*outliers, *rgb] or grey, "mask", "saved with another palette or with none")
    return True, palette


def _shared_palette(masks: dict[Path, _Mask]) -> tuple[dict[int, int], list[Path]]:
    """The palette that most masks agree with, if there is one, and the masks that do not."""
    uses = Counter(mask.palette for mask in masks.values())
    used: dict[int, int] = {}
    owners: dict[int, tuple[int, tuple[int, ...]]] = {}
    outliers = []
    for path, mask in sorted(masks.items(), key=lambda item: (-uses[item[1].palette], -len(item[1].palette))):
        entries = {value: mask.palette[value] for value in mask.stats.counts}
        recoloured = any(used.get(value, colour) != colour for value, colour in entries.items())
        # One palette may give two indices the same colour, but between palettes that shows a new order.
        known = ((value, *owners[colour]) for value, colour in entries.items() if colour in owners)
        if recoloured or any(value != owner and mask.palette != source for value, owner, source in known):
            outliers.append(path)
        else:
            used |= entries
            owners |= {colour: (value, mask.palette) for value, colour in entries.items()}
    if not masks or 2 * len(outliers) >= len(masks) or len(owners) < len(used):
        return {}, outliers
    for value, colour in enumerate(uses.most_common(1)[0][0]):  # For classes that have no pixels here.
        if value not in used and colour not in owners:
            used[value], owners[colour] = colour, (value, ())
    return used, outliers


def _check_not_greyed(grey: dict[Path, _Mask], paletted: dict[Path, _Mask], palette: dict[int, int]) -> None:
    """Converting a palette image to grey stores the brightness of each colour in place of its index."""
    used = {value for mask in paletted.values() for value in mask.stats.counts} - {255}
    lights = {_brightness(palette[value]) + slip for value in used & palette.keys() for slip in (-1, 0, 1)}
    for path, mask in grey.items():
        new = mask.stats.counts.keys() - used - {255}
        if new and new <= lights and min(new) > max(used, default=0) + 1:
            raise DatasetError(
                f"{path} holds {format_names(sorted(new))}: the brightness of the other masks' "
                "colours, not their indices. It was converted to grey. Export it again with its palette."
            )


def _brightness(colour: int) -> int:
    red, green, blue = colour.to_bytes(3)
    return round(0.299 * red + 0.587 * green + 0.114 * blue)


def _check_greys_are_colours(grey: dict[Path, _Mask], colours: set[int], example: Path) -> None:
    for path, mask in grey.items():
        if unknown := [value for value in mask.stats.counts if value * GREY not in colours]:
            raise DatasetError(
                f"{path} holds the indices or greys {format_names(unknown)}, but masks such as {example} hold "
                "colours. Save all the masks in one form or, if those greys are colours of classes, list every "
                "class in a class_dict.csv with the columns name, r, g and b."
            )
