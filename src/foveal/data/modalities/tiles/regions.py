"""Where in an image the top-k probe finds the evidence for a class."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.data.modalities.tiles.bags import Bag
from foveal.models.tiles.aggregators import TopKProbe

_REGIONS, _REACH = 5, 6  # A region reaches this many patches from its peak.
_OUTLINE = 0.3  # Its box holds the patches that lie within this fraction of the way from the peak to the median.
_LEAST_SCORE = 0.05  # Of any region but the first.
_HEAT_SIDE = 512


class Region(NamedTuple):
    box: list[int]  # x1, y1, x2, y2, in pixels of the upright original.
    score: float  # The probability that the probe would give the class, if this were all the evidence for it.


class Evidence(NamedTuple):
    label: int
    regions: list[Region]  # The most decisive first.
    heat: np.ndarray  # Such a probability for each patch, or the greatest for each few. NaN where none was read.
    peak: list[int]  # The x and y of the strongest patch's centre.


@torch.no_grad()
def find_evidence(probe: TopKProbe, bag: Bag, image_logits: Tensor, *, alone: bool = False) -> Evidence:
    """For the likeliest class that has a look of its own: in a sound part, for the defect that comes nearest.

    With several labels a class stands `alone`, and has no rivals.
    """
    logits = probe(bag.features.to(probe.weight)).float().cpu()
    label = int(image_logits.where(probe.is_visible.cpu(), -torch.inf).argmax())
    rivals = logits if probe.top is None else probe.pool(logits[None], torch.ones(1, len(logits), dtype=torch.bool))
    margins = logits[:, label] - (0 if alone else rivals.index_fill(1, torch.tensor(label), -torch.inf).logsumexp(1))

    regions, left, usual = list[Region](), torch.ones(len(margins), dtype=torch.bool), margins.median()
    while left.any() and len(regions) < _REGIONS:
        peak = margins.where(left, -torch.inf).argmax()
        near = left & ((bag.places - bag.places[peak]).abs().amax(1) <= _REACH)
        inside = bag.places[near & (margins >= margins[peak] - _OUTLINE * (margins[peak] - usual).clamp(min=0))]
        box = bag.grid.box(*inside.amin(0).tolist(), *(inside.amax(0) + 1).tolist())
        best = margins[near].topk(min(int(near.sum()), probe.top or len(margins))).values
        regions.append(Region(list(map(round, box)), round(float(best.mean().sigmoid()), 6)))
        left &= ~near

    sides = bag.grid.sides
    shape = (sides * min(1.0, _HEAT_SIDE / int(sides.max()))).round().long().clamp(min=1)
    row, column = (bag.places * shape // sides).T
    heat = torch.full((int(shape.prod()),), torch.nan)
    heat.scatter_reduce_(0, row * shape[1] + column, margins.sigmoid(), "amax", include_self=False)
    first, *others = sorted(regions, key=lambda x: -x.score)
    left_edge, top, right, bottom = bag.grid.box(
        *(place := bag.places[margins.argmax()]).tolist(), *(place + 1).tolist()
    )
    regions = [first, *(x for x in others if x.score >= _LEAST_SCORE)]
    centre = [round((left_edge + right) / 2), round((top + bottom) / 2)]
    return Evidence(label, regions, heat.view(*shape.tolist()).numpy(), centre)
