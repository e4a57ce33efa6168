"""Decode every mask once before training, to name the faulty ones and to count the pixels of the rest."""

import hashlib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from foveal.data.io.images.decoding import UnreadableImage, identify, listed_faults, orientation_of, reading
from foveal.data.layouts.masks.decoding import decode_mask, runs
from foveal.data.layouts.masks.edges import DARK, LIGHT, is_blurred_binary, solid_values
from foveal.data.layouts.masks.forms import Examined, common_form
from foveal.data.layouts.masks.pairing import JPEG_SUFFIXES
from foveal.data.layouts.masks.records import MAX_CLASSES, MaskedImages, MaskFacts, Pair, spelt
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

_BATCH = 64
_SAMPLED = 2**16
_TOO_MANY_VALUES = (
    f"its different values are over the limit of {MAX_CLASSES:,} classes. It may be a photo, number objects instead of "
    "classes, or have been blurred by resizing. Export one value for each class."
)
_FEW_THIN = 4  # So many classes may truly be nothing but lines and specks.


def survey_masks(
    data: MaskedImages,
    *,
    image_sizes: Mapping[Path, tuple[int, int]],
    skip_unreadable: bool = False,
    advance: Callable[[], None] | None = None,
) -> tuple[MaskedImages, dict[Path, MaskFacts]]:
    """The usable pairs, and the facts of each mask by its path. One error names the faulty masks, unless skipped.

    Args:
        image_sizes: The upright height and width of each image. A pair whose image is not here is dropped.
        advance: Called once for each pair in `data`.
    """
    uses = Counter(pair for pairs in data.splits.values() for pair in pairs)
    masks, faults, scaled = {}, {}, []
    # Threads can undo one another's warning filters, so this one outlasts them all.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        for pair, result in _examine_all(list(uses), image_sizes):
            if isinstance(result, str):
                faults[pair.mask] = result
            elif result:
                masks[pair.mask] = result
                if result.facts[:2] != tuple(image_sizes[pair.image]):
                    scaled.append(pair.mask)
            if advance:
                for _ in range(uses[pair]):
                    advance()
    if faults and not (skip_unreadable and masks):
        raise _faults_error(faults, len(masks))
    if not masks:
        raise DatasetError(f"{printable(data.source)} has no readable image with a mask. Repair or replace them.")

    notes = []
    if faults:
        notes.append(f"Skipped {counted(len(faults), 'unusable mask')}: {format_names(faults, 3)}.")
    if scaled:
        notes.append(
            f"Scaled {counted(len(scaled), 'mask')} of another size but the image's proportions: "
            f"{format_names(scaled, 3)}."
        )
    splits = {
        name: [pair for pair in pairs if pair.mask in masks and pair.image in image_sizes]
        for name, pairs in data.splits.items()
    }
    entries = data.class_list.entries if data.class_list else ()
    void = {entry.value for entry in entries if entry.void}
    tested = {value for pair in splits.get("test", []) for value in masks[pair.mask].facts.counts}
    if tested and tested <= void and splits.get("train"):
        notes.append("Left out the test split, since its masks label nothing.")  # As Cityscapes' do not.
        del splits["test"]
    splits = {name: pairs for name, pairs in splits.items() if pairs}
    kept = [pair for pairs in splits.values() for pair in pairs]
    if turned := [pair.image for pair in kept if _is_turned(pair.image)]:
        notes.append(
            f"EXIF turns or mirrors {counted(len(turned), 'image')}, and their masks are taken to fit them as a "
            f"viewer shows them: {format_names(turned, 3)}."
        )

    masks = _sharpened({pair.mask: masks[pair.mask] for pair in kept}, len(entries), notes)
    coloured, palette = common_form(masks, {entry.colour for entry in entries if entry.colour is not None}, notes)
    if coloured:
        masks = {path: _by_colour(mask) for path, mask in masks.items()}
    if not entries:  # With a list of classes, the legend names whatever is not on it.
        _check_edges(masks, coloured)
    notes = [*data.notes, *map(printable, notes)]
    surveyed = replace(data, splits=splits, notes=notes, coloured=coloured, palette=palette)
    return surveyed, {path: mask.facts for path, mask in masks.items()}


def _examine_all(
    pairs: list[Pair], sizes: Mapping[Path, tuple[int, int]]
) -> Iterator[tuple[Pair, Examined | str | None]]:
    def examine(pair: Pair) -> Examined | str | None:
        return _examine(pair.mask, *sizes[pair.image]) if pair.image in sizes else None

    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        for start in range(0, len(pairs), _BATCH):
            batch = pairs[start : start + _BATCH]
            yield from zip(batch, pool.map(examine, batch), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the rest of the batch.


def _examine(path: Path, image_height: int, image_width: int) -> Examined | str:
    """The mask's facts, or why it cannot be used."""
    try:
        values, form, palette = decode_mask(path)
    except UnreadableImage as error:
        return error.cause
    height, width = values.shape
    # The smaller of the two may have had each side rounded by up to a pixel.
    skew = abs(height * image_width - width * image_height)
    is_sideways = height != width and (height, width) == (image_width, image_height)
    if is_sideways or skew >= max(height, width, image_height, image_width):
        cure = "Turn it to fit the image as a viewer shows it." if is_sideways else "Export it at the image's size."
        return f"it is {width}×{height}, but its image is {image_width}×{image_height}. {cure}"
    # Among many pixels a sample shows a photo, whose runs would take gigabytes.
    if values.size > 16 * _SAMPLED and len(np.unique(values.flat[:: values.size // _SAMPLED])) > MAX_CLASSES + 1:
        return _TOO_MANY_VALUES
    run_values, lengths = runs(values)
    used, places = np.unique(run_values, return_inverse=True)
    if len(used) > MAX_CLASSES + 1:
        return _TOO_MANY_VALUES
    counts = dict(zip(used.tolist(), np.bincount(places, lengths).astype(np.int64).tolist(), strict=True))
    digest = hashlib.sha256(f"{height} {width} {[palette[value] for value in counts if palette]}".encode())
    digest.update(run_values.astype("<i4").tobytes() + lengths.astype("<i8").tobytes())
    facts = MaskFacts(height, width, digest.hexdigest()[:16], counts)
    blurred = form == "index" and any(DARK <= value < 255 for value in counts) and is_blurred_binary(values)
    return Examined(facts, form, palette, solid_values(values), blurred)


def _is_turned(image: Path) -> bool:
    if not image.name.lower().endswith(JPEG_SUFFIXES):  # Other formats would have to be decoded, and rarely say so.
        return False
    try:
        with reading(image), open(image, "rb") as file:
            return orientation_of(identify(file, "")) in range(2, 9)
    except UnreadableImage:
        return False


def _faults_error(faults: dict[Path, str], usable: int) -> DatasetError:
    cure = ", or pass --skip-unreadable to go on without them" if usable else ""
    return DatasetError(
        f"{len(faults):,} of {counted(len(faults) + usable, 'mask')} cannot be used:{listed_faults(faults)}\n"
        f"Repair or replace them{cure}."
    )


def _sharpened(masks: dict[Path, Examined], listed: int, notes: list[str]) -> dict[Path, Examined]:
    """Count black and white masks with soft edges as they will be read."""
    values = {value for mask in masks.values() for value in mask.facts.counts}
    changed = [path for path, mask in masks.items() if mask.form == "jpeg"]
    # One or two greys may be thin classes. A soft edge has more.
    if (
        listed <= 2
        and max(values) >= LIGHT
        and sum(DARK <= value < 255 for value in values) > 2
        and all(mask.blurred_binary or mask.facts.counts.keys() <= {0, 255} for mask in masks.values())
    ):
        for path, mask in masks.items():
            if mask.blurred_binary:
                counts: Counter[int] = Counter()
                for value, count in mask.facts.counts.items():
                    counts[255 * (value >= 128)] += count
                masks[path] = mask._replace(facts=mask.facts._replace(counts=dict(counts)))
                changed.append(path)
    if changed:
        notes.append(
            f"Rounded greys to 0 and 255 in {counted(len(changed), 'JPEG or anti-aliased mask')}: "
            f"{format_names(changed, 3)}."
        )
    return masks


def _by_colour(mask: Examined) -> Examined:
    counts = {mask.colour(value): count for value, count in mask.facts.counts.items()}
    return Examined(mask.facts._replace(counts=counts), "colour", (), set(map(mask.colour, mask.solid)), False)


def _check_edges(masks: dict[Path, Examined], coloured: bool) -> None:
    totals: Counter[int] = Counter()
    for mask in masks.values():
        totals.update(mask.facts.counts)
    solid = set().union(*(mask.solid for mask in masks.values()))
    thin = totals.keys() - solid
    if len(thin) > max(_FEW_THIN, len(solid)) and 2 * sum(totals[value] for value in thin) < totals.total():
        path = max(masks, key=lambda path: len(thin.intersection(masks[path].facts.counts)))
        raise DatasetError(
            f"The masks, {printable(path)} for one, have {len(thin):,} values that occur only along edges, such as "
            f"{format_names((spelt(value, coloured) for value in sorted(thin)), 3)}. Anti-aliasing, JPEG or "
            "smooth resizing "
            "has blended the classes. Export the masks again as PNG, and resize them only by nearest neighbour. "
            "If these are classes, name them all in a classes.txt or class_dict.csv."
        )
