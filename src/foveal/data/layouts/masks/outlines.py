"""Masks from the polygons and run lengths of annotation files."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.images.decoding import MAX_PIXELS
from foveal.data.io.images.regions import DrawnMask, Region, Runs
from foveal.data.layouts.boxes import Annotated, read_annotations
from foveal.data.layouts.boxes.annotations import Shape, box_polygon
from foveal.data.layouts.masks.missing import Unmasked, with_blank_masks
from foveal.data.layouts.masks.records import ClassList, ListedClass, MaskMeta
from foveal.errors import DatasetError
from foveal.text import format_names, printable

_BACKGROUND, _IGNORE = ("background", "_background_", "__background__"), "__ignore__"  # LabelMe's names.


def read_outlines(path: Path, *, skip_unreadable: bool = False, unmasked: Unmasked = None) -> Dataset:
    """Records whose `target` is a `DrawnMask`. What lies in no outline is the class background."""
    data = read_annotations(path, skip_unreadable=skip_unreadable, outlines=True)
    boxes = [box for record in data.records for box in record.target.annotation.shapes]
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
        return record._replace(target=_mask(record.target, values, outlined) if record.target.annotation.file else None)

    entries = tuple(ListedClass(name, value) for value, name in enumerate(names))
    return with_blank_masks(replace(data.mapped(drawn), meta=MaskMeta(ClassList(printable(path), entries))), unmasked)


def _mask(annotated: Annotated, values: Mapping[str, int], outlined: Collection[str]) -> DrawnMask:
    annotation, canvas, _ = annotated
    if (width := round(canvas.width)) * (height := round(canvas.height)) > MAX_PIXELS and annotation.shapes:
        raise DatasetError(
            f"{annotation.file}: {width}×{height} is over the limit of {MAX_PIXELS:,} pixels. Shrink it."
        )
    scale = (width, height) if annotation.normalised else (1, 1)

    def is_labelled(shape: Shape) -> bool:
        return bool(shape.regions) or shape.label not in outlined

    def depth(shape: Shape) -> tuple[object, ...]:
        """Where the tool gives no order, a small object lies on a large one."""
        x1, y1, x2, y2 = shape.corners
        return is_labelled(shape), shape.layer, -abs((x2 - x1) * (y2 - y1)), shape.label

    regions: list[tuple[str | None, Region]] = []
    for shape in sorted(annotation.shapes, key=depth):
        for region in shape.regions:
            if isinstance(region, Runs) and region.order == "F" and (region.width, region.height) != (width, height):
                raise DatasetError(
                    f"{annotation.file}: a mask is {region.width}×{region.height}, but {annotation.image.name} is "
                    f'{width}×{height}. "size" is the height, then the width.'
                )
        own = [x * np.array(scale) if annotation.normalised and not isinstance(x, Runs) else x for x in shape.regions]
        label = shape.label if is_labelled(shape) and shape.label != _IGNORE else None
        regions += [(label, region) for region in own or [box_polygon(shape, scale)]]
    return DrawnMask(annotation.image, width, height, regions, values, orientation=canvas.orientation)
