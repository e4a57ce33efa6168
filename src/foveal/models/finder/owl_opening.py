"""Our opening for OWL-ViT: its proposals, a metric fitted to the user's classes, and corrections that start at zero."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from foveal.models.finder.backbones import Pictures
from foveal.models.finder.decoder import Opening, Stage, centres
from foveal.models.finder.owl_proposals import Cells, centred, dots, overlaps
from foveal.models.finder.proposals import NEVER, Clue, Page, on_page
from foveal.nn.batchwise import Dropout

_RANK, _SHRINKAGE, _FOCUS, _TOKENS = 192, 4.0, 5.0, 4
_FACTS, _SIMILARITIES = 7, 6
_QUICKER = 8.0  # The few weights of the score have far to go from zero.


class Metric(nn.Module):
    """Compares things in three ways: by a cell, by the region round its box, and by the whole image.

    The cell that speaks for a box says what kind of thing it is, and the cells round it say more of how it looks. The
    map plays down what varies within a class. It is fitted once: trained by gradient, it forgot unseen classes.
    """

    means: Tensor
    map: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(3, width))
        self.register_buffer("map", torch.eye(width)[:, :_RANK].contiguous())

    @staticmethod
    def regions(cells: Cells, boxes: Float[Tensor, "b m 4"]) -> Float[Tensor, "b m n"]:
        """Each box's weights over the cells."""
        return (_FOCUS * overlaps(boxes, cells.boxes)).where(cells.real[:, None], -torch.inf).softmax(2)

    def raw(self, cells: Cells, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b 3 e"]:
        units = F.normalize(cells.embeddings, dim=2)
        speaker = F.normalize(cells.speaker(boxes))[:, None]
        return torch.cat([speaker, self.regions(cells, boxes[:, None]) @ units, cells.mean(units)], 1)

    def describe(self, cells: Cells, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b 3 rank"]:
        return F.normalize((self.raw(cells, boxes) - self.means) @ self.map, dim=2)

    def describe_all(self, cells: Cells) -> tuple[Tensor, Tensor, Tensor]:
        """The same for every cell and its own box. The map is linear, so it may come before the means over cells."""
        x, means = F.normalize(cells.embeddings, dim=2) @ self.map, self.means @ self.map
        own, region, whole = x, self.regions(cells, cells.boxes) @ x, cells.mean(x)
        return (
            F.normalize(own - means[0], dim=2),
            F.normalize(region - means[1], dim=2),
            F.normalize(whole - means[2], dim=2),
        )

    @torch.no_grad()
    def fit(self, things: Iterable[tuple[Pictures, Tensor]], classes: Int[Tensor, " n"]) -> None:
        """From batches of images with a box in each, and the class of every box."""
        found = torch.cat([self.raw(Cells.of(images), boxes).cpu() for images, boxes in things]).double()
        self.means.copy_(found.mean(0))
        regions = found[:, 1] - found[:, 1].mean(0)
        axes = torch.linalg.eigh(regions.T @ regions).eigenvectors[:, -self.map.shape[1] :]
        members = F.one_hot(classes).double()
        within = (regions - members @ (members.T @ regions / members.sum(0).clamp(min=1)[:, None])) @ axes
        spread, turned = torch.linalg.eigh(within.T @ within / len(within))
        floor = _SHRINKAGE * spread.sum() / len(axes) + 1e-12
        self.map.copy_(axes @ turned * (floor / (spread.clamp(min=0) + floor)).sqrt())


class OwlOpening(nn.Module):
    """Without `similarity`, only OWL-ViT's logit and the decoder's attention compare the target with the example."""

    def __init__(self, width: int, dim: int, *, similarity: bool) -> None:
        super().__init__()
        self.metric, self.similarity = Metric(width), similarity
        rank = self.metric.map.shape[1]
        self.content, self.dropout = nn.Linear(rank, dim), Dropout(0.2)
        self.facts, self.likeness = nn.Linear(_FACTS, dim), nn.Linear(1 + _SIMILARITIES * similarity, dim)
        self.head_object = nn.Sequential(nn.ReLU(), nn.Linear(dim, 1))
        # A constant, and how much the prior, each similarity and being an object count towards a match.
        self.head_weights = nn.Parameter(torch.zeros(3 + _SIMILARITIES * similarity))

    def clue(self, example: Pictures, boxes: Float[Tensor, "b 4"]) -> Clue:
        """The tokens are the cells under an even grid of points in the box."""
        cells, steps = Cells.of(example), centres(_TOKENS, _TOKENS, torch.full_like(example.cells, _TOKENS))
        points = boxes[:, None, None, :2].lerp(boxes[:, None, None, 2:], steps) * example.cells.flip(1)[:, None, None]
        column, row = points.long().minimum(example.cells.flip(1)[:, None, None] - 1).unbind(3)
        under = example.data[torch.arange(boxes.shape[0], device=boxes.device)[:, None, None], row, column, :-6]
        tokens = F.normalize((F.normalize(under, dim=3) - self.metric.means[0]) @ self.metric.map, dim=3)
        shape = _slenderness(centred(boxes)[:, None], example)
        vector = torch.cat([cells.query(boxes), self.metric.describe(cells, boxes).flatten(1), shape], 1)
        return Clue(Pictures(tokens, torch.full_like(example.cells, _TOKENS)), vector)

    def forward(self, target: Pictures, clue: Clue, groups: list[int], page: Page) -> Opening:
        cells, width = Cells.of(target), len(self.metric.map)
        prior, described, boxes = (
            cells.logits(clue.vector[:, :width]),
            self.metric.describe_all(cells),
            centred(cells.boxes),
        )
        compared = [(prior.where(cells.real, 0) + 4) / 2]
        if self.similarity:
            wanted = F.normalize(clue.vector[:, width:-1].unflatten(1, (3, -1)), dim=2)
            compared += [4 * dots(x, wanted[:, way, None])[:, 0].expand_as(prior) for way, x in enumerate(described)]
            near = dots(described[0], F.normalize(clue.tokens.data.flatten(1, 2), dim=2))
            compared += [
                4 * near.amax(1),
                4 * near.mean(1),
                2 * (_slenderness(boxes, target) - clue.vector[:, -1:]).abs(),
            ]
        likeness = torch.stack(compared, 2)
        own = self.facts(_own_facts(target, cells, boxes)) + self._content(described[0])
        matching = prior + _QUICKER * (2 * self.head_weights[0] + (likeness * self.head_weights[1:-1]).sum(2))
        logits = torch.stack([matching, self.head_object(own)[..., 0].float().expand_as(prior) - 2], 2)
        logits, values = logits.where(cells.real[..., None], NEVER), own + self.likeness(likeness)
        proposals = self.weighed(Stage(logits, boxes.expand(prior.shape[0], -1, -1)))

        # A grid may have fewer cells than there are queries. The rest are empty, and the same in any batch.
        offered = torch.cat([values, proposals.boxes.logit(1e-4)], 2) * cells.real[..., None]
        places = on_page(proposals.logits[..., 0], page, groups)
        chosen = F.pad(offered, (0, 0, 0, 1))[places]
        return Opening(
            keys=clue.tokens._replace(data=self._content(clue.tokens.data)),
            values=Pictures(values.unflatten(1, target.data.shape[1:3]), target.cells.expand(prior.shape[0], -1)),
            queries=chosen[..., :-4],
            boxes=chosen[..., -4:].detach(),
            prior=F.pad(logits, (0, 0, 0, 1), value=NEVER)[places],
            proposals=proposals,
        )

    def weighed(self, stage: Stage) -> Stage:
        """A match must also be an object. The second logit says if it is, and learns from every class."""
        unlikely = F.logsigmoid(stage.logits[..., 1:].detach()).where(stage.logits[..., 1:] > NEVER / 2, 0)
        return Stage(stage.logits + F.pad(2 * _QUICKER * self.head_weights[-1] * unlikely, (0, 1)), *stage[1:])

    def _content(self, described: Tensor) -> Tensor:
        return self.content(self.dropout(described) * 4)


def _slenderness(boxes: Float[Tensor, "b n 4"], image: Pictures) -> Float[Tensor, "b n"]:
    """The logarithm of height over width, from centres and sizes."""
    sides = ((boxes[..., 2:] + 0.01) * image.cells.flip(1)[:, None]).log()
    return sides[..., 1] - sides[..., 0]


def _own_facts(target: Pictures, cells: Cells, boxes: Tensor) -> Float[Tensor, "b n 7"]:
    """What a cell says whatever the example: where its box lies, and signs of being an object. Each is of order 1."""
    offsets = 4 * (boxes[..., :2] - centres(target.data.shape[1], target.data.shape[2], target.cells).flatten(1, 2))
    plain = dots(cells.embeddings, F.normalize(cells.mean(cells.embeddings), dim=2))[:, 0]
    signs = torch.stack([20 * cells.shift + 11, cells.scale / 1.5 - 8, plain - 1], 2)
    return torch.cat([offsets, (boxes[..., 2:] + 0.01).log() + 1.5, signs], 2) * cells.real[..., None]
