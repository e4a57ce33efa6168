"""IoU and suppression in NumPy. torchvision has both, but takes longer to import than a cached search takes to run."""

import numpy as np
from jaxtyping import Bool, Float, Int

_BLOCK = 256
_GROUP, _GROUP_AREAS = 3, 4  # A group's box holds so many, and is over so many times as large as each.


def box_iou(a: Float[np.ndarray, "m 4"], b: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "m n"]:
    """Of boxes given as corners."""
    wide, high = (np.minimum(a[:, None, i + 2], b[:, i + 2]) - np.maximum(a[:, None, i], b[:, i]) for i in (0, 1))
    shared, (first, second) = np.maximum(wide, 0) * np.maximum(high, 0), ((x[:, 2:] - x[:, :2]).prod(1) for x in (a, b))
    return shared / np.maximum(first[:, None] + second - shared, 1e-12)


def nms(boxes: Float[np.ndarray, "n 4"], scores: Float[np.ndarray, " n"], overlap: float) -> Int[np.ndarray, " kept"]:
    """By falling score, the boxes whose IoU with each better one that is kept is at most `overlap`."""
    order = np.argsort(-scores, kind="stable")
    if overlap >= 1:
        return order
    kept = order[:0]
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        if len(kept):
            block = block[(box_iou(boxes[block], boxes[kept]) <= overlap).all(1)]
        spares, is_left = np.triu(box_iou(boxes[block], boxes[block]) > overlap, 1) == 0, np.ones(len(block), bool)
        for index in (~spares.all(1)).nonzero()[0]:
            if is_left[index]:
                is_left &= spares[index]
        kept = np.concatenate([kept, block[is_left]])
    return kept


def is_group(boxes: Float[np.ndarray, "n 4"]) -> Bool[np.ndarray, " n"]:
    """Of boxes by falling score: whether each holds three better ones, and so is drawn round a crowd of the things."""
    found, centres = np.zeros(len(boxes), bool), (boxes[:, :2] + boxes[:, 2:]) / 2
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for index in (areas > _GROUP_AREAS * np.minimum.accumulate(areas)).nonzero()[0]:
        is_inside = ((centres[:index] > boxes[index, :2]) & (centres[:index] < boxes[index, 2:])).all(1)
        found[index] = (is_inside & (_GROUP_AREAS * areas[:index] < areas[index])).sum() >= _GROUP
    return found
