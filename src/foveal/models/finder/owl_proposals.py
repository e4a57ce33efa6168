"""OWL-ViT's own answer to an example: a box and a logit for every cell. Nothing here has weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.models.finder.backbones import Pictures
from foveal.models.finder.decoder import Stage
from foveal.models.finder.proposals import NEVER, Clue
from foveal.ops.exported import is_exporting

_NEAR, _CENTRING = 0.8, 0.3


def corners(boxes: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 4"]:
    """From centres and sizes, and inside the image."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1).clamp(0, 1)


def centred(boxes: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 4"]:
    """From corners to centres and sizes."""
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def overlaps(a: Float[Tensor, "b m 4"], b: Float[Tensor, "b n 4"]) -> Float[Tensor, "b m n"]:
    """Intersection over union of corners."""
    rows, columns = a.permute(2, 0, 1).contiguous()[..., None], b.permute(2, 0, 1).contiguous()[:, :, None]
    wide, high = ((rows[i + 2].minimum(columns[i + 2]) - rows[i].maximum(columns[i])).relu() for i in (0, 1))
    shared, (first, second) = wide * high, ((x[2] - x[0]) * (x[3] - x[1]) for x in (rows, columns))
    return shared / (first + second - shared).clamp(min=1e-12)


def dots(cells: Float[Tensor, "#b n e"], vectors: Float[Tensor, "b k e"]) -> Float[Tensor, "b k n"]:
    """One target may serve every example."""
    return vectors @ (cells[0] if not is_exporting() and len(cells) == 1 else cells).mT


class Cells(NamedTuple):
    embeddings: Float[Tensor, "b n e"]
    boxes: Float[Tensor, "b n 4"]  # Corners.
    shift: Float[Tensor, "b n"]
    scale: Float[Tensor, "b n"]
    real: Bool[Tensor, "b n"]

    @classmethod
    def of(cls, image: Pictures) -> "Cells":
        x = image.data.flatten(1, 2)
        return cls(x[..., :-6], corners(x[..., -6:-2]), x[..., -2], x[..., -1], image.filled().flatten(1))

    def mean(self, x: Float[Tensor, "b n any"]) -> Float[Tensor, "b 1 any"]:
        return (self.real / self.real.sum(1, keepdim=True)).to(x.dtype)[:, None] @ x

    def speaker(self, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b e"]:
        """Of the cells whose boxes fit best, the one least like the image's mean. The others speak for background."""
        nearness = (-20 * (self.boxes - boxes[:, None]).abs().mean(2)).exp()  # It decides only if no box overlaps.
        fit = (overlaps(boxes[:, None], self.boxes)[:, 0] + 1e-6 * nearness).where(self.real, -1)
        plain = dots(self.embeddings, self.mean(self.embeddings))[:, 0]
        chosen = plain.where(fit >= _NEAR * fit.amax(1, keepdim=True), torch.inf).argmin(1)
        return self.embeddings[torch.arange(boxes.shape[0], device=boxes.device), chosen]

    def query(self, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b e"]:
        return F.normalize(self.speaker(boxes) - _CENTRING * self.mean(self.embeddings)[:, 0])

    def logits(self, queries: Float[Tensor, "b e"]) -> Float[Tensor, "b n"]:
        cosines = dots(F.normalize(self.embeddings, dim=2), F.normalize(queries)[:, None])[:, 0]
        return ((cosines + self.shift) * self.scale).where(self.real, NEVER)


class OwlProposals(nn.Module):
    """The whole of an untrained search."""

    def clue(self, example: Pictures, boxes: Float[Tensor, "b 4"]) -> Clue:
        query = Cells.of(example).query(boxes)
        return Clue(Pictures(query[:, None, None], torch.ones_like(example.cells)), query)

    def forward(self, target: Pictures, clue: Clue) -> Stage:
        cells = Cells.of(target)
        logits = cells.logits(clue.vector)
        return Stage(logits[..., None], centred(cells.boxes).expand(logits.shape[0], -1, -1))
