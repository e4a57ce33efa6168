"""What an image with no mask means: that it is all background, as a good part among defects is, or not yet labelled."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.images.decoding import UnreadableImage, read_header
from foveal.data.io.images.masks import StoredMask
from foveal.data.io.images.regions import DrawnMask
from foveal.data.layouts.common import add_note
from foveal.data.layouts.masks.sampling import sample, small_image, small_mask, spread
from foveal.data.split_names import FLAWLESS
from foveal.errors import DatasetError
from foveal.text import counted, format_names

Unmasked = Literal["background", "skip"] | None  # None leaves it to the data.


def with_blank_masks(data: Dataset, unmasked: Unmasked) -> Dataset:
    """Each record with no `target` gets a mask of background, or is left out."""
    source, data = data.source, replace(data, source=Path(os.path.abspath(data.source)))  # As the images' paths are.
    bare = [record.input for record in data.records if record.target is None]
    masked = [record for record in data.records if record.target is not None]
    blank: set[Path] = set()
    if bare and unmasked != "skip":
        pairs = [(image, mask._replace(values=small_mask(mask.values))) for image, mask in sample(masked)]
        background, is_plain = _background([mask for _, mask in pairs])
        if unmasked or (blank := _named_flawless(data, bare, masked)):
            blank = blank or set(bare)
        # Where every pixel is a thing, as in a street scene, no image can be all background.
        elif is_plain and _lack_objects(data, bare, pairs, background):
            blank = set(bare)
        like = next((mask for _, mask in pairs if background in mask.values), StoredMask(np.zeros(0), "index"))

    def completed(record: Record) -> Record | None:
        if record.target is not None or record.input not in blank:
            return record if record.target is not None else None
        width = height = 1  # An unreadable image is reported when all are inspected.
        with suppress(UnreadableImage):
            width, height, _ = read_header(record.input)
        form = "index" if like.form == "jpeg" else like.form
        return record._replace(
            target=DrawnMask(record.input, width, height, background=background, form=form, palette=like.palette)
        )

    notes: list[str] = []
    for action, is_blank in (("Took for background", True), ("Left out", False)):
        names = [data.relative(Record(path)) for path in bare if (path in blank) == is_blank]
        add_note(notes, action, names, "image", "with no mask")
    return replace(data.mapped(completed).noting(*notes), source=source)


def _background(masks: Sequence[StoredMask]) -> tuple[int, bool]:
    """The likeliest value of the background, and whether the masks are of objects on one."""
    totals: Counter[int] = Counter()
    for mask in masks:
        totals.update(dict(zip(*(x.tolist() for x in np.unique(mask.values, return_counts=True)), strict=True)))
    value, count = max(totals.items(), key=lambda item: item[1], default=(0, 0))
    if count > 0.8 * totals.total():
        return value, True
    return 0, totals[0] > (0 if len(totals) == 2 else totals.total() / 2)


def _named_flawless(data: Dataset, bare: list[Path], masked: list[Record]) -> set[Path]:
    """Those with a word such as "good" in their path, which no image with a mask has."""

    def words(path: Path) -> set[str]:
        return set(FLAWLESS.findall(data.relative(Record(path)).lower()))

    taken = set().union(*(words(record.input) for record in masked))
    return {path for path in bare if words(path) - taken}


def _lack_objects(data: Dataset, bare: list[Path], pairs: list[tuple[np.ndarray, StoredMask]], background: int) -> bool:
    """Whether the images with no mask lack the colours that mark the others' objects. It asks if that is unclear."""
    colours, objects = [_colour_bins(image) for image, _ in pairs], [mask.values != background for _, mask in pairs]
    inside = np.array([np.bincount(x[own], minlength=512) for x, own in zip(colours, objects, strict=True)])
    counts = np.array([np.bincount(x.ravel(), minlength=512) for x in colours])
    # Each image is measured by the colours that the other images show to be typical of objects.
    others = 2 * (inside.sum(0) - inside) > counts.sum(0) - counts
    known, unknown = (counts * others).sum(1)[inside.any(1)], []
    for path in spread(bare, 64):
        with suppress(UnreadableImage):
            unknown.append((2 * inside.sum(0) > counts.sum(0))[_colour_bins(small_image(path))].sum())
    if len(known) >= 3 and unknown and (least := np.quantile(known, 0.1)) > 0:
        if np.mean(np.array(unknown) < least / 4) >= 0.95:
            return True
        if np.mean(np.array(unknown) >= least / 2) >= 0.8 and np.median(unknown) > np.median(known) / 2:
            return False
    names = format_names((data.relative(Record(path)) for path in bare), 3)
    raise DatasetError(
        f"{data.source} has {counted(len(bare), 'image')} with no mask: {names}. "
        "If there is nothing to mark in them, as in good parts, pass --segment.unmasked background. "
        "If they are not yet labelled, pass --segment.unmasked skip."
    )


def _colour_bins(image: np.ndarray) -> np.ndarray:
    return (image >> 5) @ np.array([64, 8, 1])
