"""Masks from the polygons and run lengths of annotation files."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.images.decoding import MAX_PIXELS
from foveal.data.io.images.regions import DrawnMask, Region, Runs
from foveal.data.layouts.boxes import Annotated, read_annotations
from foveal.data.layouts.boxes.annotations import Changes, RawBox, box_polygon, canvas_of
from foveal.data.layouts.masks.missing import Unmasked, with_blank_masks
from foveal.data.layouts.masks.records import ClassList, ListedClass, MaskMeta
from foveal.errors import DatasetError
from foveal.text import format_names, printable

_BACKGROUND, _IGNORE = ("background", "_background_", "__background__"), "__ignore__"  # LabelMe's names.


def read_outlines(path: Path, *, skip_unreadable: bool = False, unmasked: Unmasked = None) -> Dataset:
    """Records whose `target` is a `DrawnMask`. What lies in no outline is the class background."""
    data = read_annotations(path, skip_unreadable=skip_unreadable, outlines=True)
    boxes = [box for record in data.records for box in record.target.annotation.boxes]
    if not (outlined := {box.label for box in boxes if box.regions}):
        raise DatasetError(
            f"{path} has no masks, and its {data.layout} have no polygons to make them from. For boxes, use "
            "--task detect."
        )
    boxed = {box.label for box in boxes if not box.regions}
    if filled := sorted(boxed - outlined):
        data.notes.append(f"Filled the boxes of {format_names(filled)}, since those classes have no outlines.")
    if doubtful := sorted(boxed & outlined):
        data.notes.append(f"Some boxes of {format_names(doubtful)} have no outline, so their pixels are ignored.")
    labels = sorted((outlined | boxed) - {_IGNORE})
    names = ["background", *(label for label in labels if label.lower() not in _BACKGROUND)]
    values = dict.fromkeys(labels, 0) | {name: value for value, name in enumerate(names)}

    def drawn(record: Record) -> Record:
        return record._replace(
            target=_mask(record.target, values, outlined) if record.target.annotation.annotated else None
        )

    entries = tuple(ListedClass(name, value) for value, name in enumerate(names))
    return with_blank_masks(replace(data.mapped(drawn), meta=MaskMeta(ClassList(printable(path), entries))), unmasked)


def _mask(annotated: Annotated, values: Mapping[str, int], outlined: Collection[str]) -> DrawnMask:
    annotation, header, _ = annotated
    if not annotation.boxes:
        return DrawnMask(annotation.image, header.width, header.height, values=values)
    width, height, turn = canvas_of(annotation, header, Changes(list))
    if (width := round(width)) * (height := round(height)) > MAX_PIXELS:
        raise annotation.place.error(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels. Correct the size.")

    def is_unlabelled(box: RawBox) -> bool:
        return not box.regions and box.label in outlined

    def depth(box: RawBox) -> tuple[object, ...]:
        """Where the tool gives no order, a small object lies on a large one."""
        return (
            not is_unlabelled(box),
            box.layer,
            -abs(math.prod(np.subtract(box.corners[2:], box.corners[:2]))),
            box.label,
        )

    regions: list[tuple[str | None, Region]] = []
    for box in sorted(annotation.boxes, key=depth):
        own = [x * (width, height) if annotation.normalised and not isinstance(x, Runs) else x for x in box.regions]
        for runs in (
            x for x in own if isinstance(x, Runs) and x.order == "F" and (x.width, x.height) != (width, height)
        ):
            raise box.place.error(
                f"its mask is {runs.width}×{runs.height}, but its image is {width}×{height}. "
                '"size" is the height, then the width.'
            )
        label = None if is_unlabelled(box) or box.label == _IGNORE else box.label
        regions += [(label, region) for region in own or [box_polygon(box, annotation, width, height)]]
    return DrawnMask(annotation.image, width, height, regions, values, orientation=header.orientation if turn else 1)
