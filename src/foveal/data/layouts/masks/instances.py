"""Tell masks that give each object a number or colour of its own from masks of classes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from foveal.data.dataset import Dataset
from foveal.data.layouts.masks.records import VOC_VOID
from foveal.data.layouts.masks.sampling import sample, small_mask
from foveal.errors import DatasetError

_MOST = 0.9
_CURE = (
    "If the objects are all of one class, pass --segment.instances true. If the values are classes, name them in a "
    "classes.txt, or pass --segment.instances false."
)


def numbers_instances(data: Dataset, masks: Mapping[Path, Mapping[int, int]]) -> bool:
    """`masks` has the pixels of each value in each mask. It asks where the values could be either."""
    void = {0, VOC_VOID if data.meta.coloured else 255}
    held = [own for counts in masks.values() if (own := {value for value in counts if value > 0} - void)]
    uses = Counter(value for own in held for value in own)
    listed = len(data.meta.class_list.entries) if data.meta.class_list else 0
    if listed > 2 or len(uses) < 3 or sum(0 in counts for counts in masks.values()) < _MOST * len(masks):
        return False
    # A class that occurs in one image alone could not be learned and scored.
    if len(held) >= 4 and len(uses) >= 8 and sum(count == 1 for count in uses.values()) >= _MOST * len(uses):
        return True
    thousands = {value // 1000 for value in uses if value >= 1000}
    if (
        not data.meta.coloured
        and len(thousands) > 1
        and all(value % 1000 < 300 for value in uses)
        and len(uses) > 2 * len(thousands)
    ):
        raise DatasetError(
            f"The masks in {data.source} seem to hold 1000 × class + instance, such as {max(uses)}. Save the class "
            f"alone. {_CURE}"
        )
    if len(held) < 4 or sum(map(len, held)) < 1.5 * len(held):
        return False
    whole, alike = _look(data)
    # Objects are counted from 1 in each image, so no value is there without all those before it.
    order = [value for value, _ in uses.most_common()] if data.meta.coloured else sorted(uses)
    counted = sum(own == set(order[: len(own)]) for own in held) >= 0.95 * len(held)
    sizes = set(map(len, held))
    if whole and counted and (listed or (len(sizes) > 1 and alike) or (len(sizes) > 3 and max(sizes) > 4)):
        return True
    if whole and (alike or (counted and len(sizes) > 2)):
        raise DatasetError(
            f"Each of the {len(uses):,} values in the masks of {data.source} marks one object at a time, so they may "
            f"number instances and not classes. {_CURE}"
        )
    return False


def _look(data: Dataset) -> tuple[bool, bool]:
    """In a sample: whether a value is nearly always one object, and whether the objects of all values look alike."""
    from scipy import ndimage

    whole, grounds, looks = [], [], defaultdict(list)
    for image, mask in sample([x for split in ("train", "val") for x in data.splits.get(split, [])]):
        values = np.unique(small := small_mask(mask.values))
        grounds += [image[small == 0].mean(0)] if 0 in small else []
        on_ground = ndimage.binary_dilation(small == 0)
        for value in values[(values > 0) & (values != 255)][:16]:
            own = small == value
            parts = np.bincount(ndimage.label(own, np.ones((3, 3)))[0].ravel())[1:]
            # Classes often nest, as a cup does in an optic disc. Objects lie side by side on the background.
            whole.append(parts.max() >= _MOST * parts.sum() and (len(values) > 5 or (own & on_ground).any()))
            looks[value].append([*image[own].mean(0), np.log2(own.mean())])
    if not (whole and grounds):
        return False, False
    means = np.array([np.mean(own, 0) for own in looks.values()])
    contrast = np.abs(means[:, :3].mean(0) - np.mean(grounds, 0)).max()
    alike = contrast > max(10, 8 * means[:, :3].std(0).max()) and means[:, 3].std() < 0.75
    return bool(np.mean(whole) >= 0.8), bool(alike)
