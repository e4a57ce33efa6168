"""The paper's proposal network: a neck on any backbone's features, and proposals from anchors at four scales."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.decoder import PRIOR_LOGIT, BoxOutput, DecoderInputs, centres, mlp
from foveal.nn.pyramid import ChannelNorm
from foveal.ops.sorting import stable_order

ABSENT_LOGIT = -1e4  # The logit of a box that does not exist.

Page = int | Int[Tensor, " b"]  # Which page of proposals the decoder reads, from 0 for the best.


def on_page(logits: Float[Tensor, "b n"], page: Page, groups: list[int]) -> tuple[Tensor, Int[Tensor, "b k"]]:
    """An index of the proposals on a page, the best first. Beyond the last one it gives n, for an empty proposal."""
    order = stable_order(F.pad(logits.detach(), (0, 1), value=ABSENT_LOGIT), descending=True)
    first = page * groups[0] if isinstance(page, int) else page[:, None] * groups[0]
    ranks = (first + torch.arange(sum(groups), device=logits.device)).clamp(max=logits.shape[1])
    rows = torch.arange(logits.shape[0], device=logits.device)[:, None]
    return rows, order[rows, ranks]


class ExampleEmbedding(NamedTuple):
    """An encoded example: its tokens, and one vector that summarises it."""

    tokens: PaddedImages
    vector: Float[Tensor, "b channels"]

    def repeated(self, indices: Tensor) -> "ExampleEmbedding":
        return ExampleEmbedding(PaddedImages(*(part[indices] for part in self.tokens)), self.vector[indices])

    def mean(self) -> "ExampleEmbedding":
        """The mean of examples whose tokens have the same shape."""
        return ExampleEmbedding(
            PaddedImages(self.tokens.data.mean(0, True), self.tokens.grid_sizes[:1]), self.vector.mean(0, True)
        )


class Neck(nn.Module):
    """Projects to the decoder's width, and upsamples stride 32 to 16. Its GroupNorm ignores the batch's padding."""

    def __init__(self, channels: int, dim: int, doubles: bool) -> None:
        super().__init__()
        self.doubling = nn.ConvTranspose2d(channels, channels, 2, 2) if doubles else None
        self.map, self.groups = nn.Linear(channels, dim), math.gcd(32, dim // 4)
        self.gain, self.shift = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))

    def forward(self, image: PaddedImages) -> PaddedImages:
        if self.doubling is not None:
            image = PaddedImages(
                self.doubling(image.data.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), 2 * image.grid_sizes
            )
        x, real = self.map(image.data).float().unflatten(3, (self.groups, -1)), image.mask()[..., None, None]
        count = real.sum((1, 2), keepdim=True) * x.shape[4]
        x = (x - (x * real).sum((1, 2, 4), keepdim=True) / count) * real
        x = x * (x.square().sum((1, 2, 4), keepdim=True) / count + 1e-5).rsqrt()
        return PaddedImages((x.flatten(3) * self.gain + self.shift) * real[..., 0], image.grid_sizes)


class AnchorProposalNetwork(nn.Module):
    """With `similarity`, which is our addition, each patch and proposal also gets its similarity to the example."""

    def __init__(self, channels: int, dim: int, count: int, *, doubles: bool, similarity: bool, anchors: bool) -> None:
        super().__init__()
        self.neck, self.likeness = Neck(channels, dim, doubles), nn.Linear(2, dim) if similarity else None
        halving = [nn.Conv2d(dim, dim, 2, 2) for _ in range(3)]
        quartering = nn.Sequential(halving[1], ChannelNorm(dim), nn.GELU(), halving[2])
        self.levels = nn.ModuleList([nn.ConvTranspose2d(dim, dim, 2, 2), nn.Identity(), halving[0], quartering])
        self.state = nn.Sequential(nn.Linear(dim, dim), nn.LayerNorm(dim))
        self.head_score, self.head_box = nn.Linear(dim, 1), mlp(dim, dim, dim, 4, zero=True)
        nn.init.constant_(self.head_score.bias, PRIOR_LOGIT)
        # Both ways of starting keep their weights, so that a run with proposals can follow one without.
        for part in (self.levels, self.state, self.head_score, self.head_box):
            part.requires_grad_(anchors)
        self.anchors, self.queries = anchors, nn.Parameter(torch.randn(count, dim))
        self.first_boxes = nn.Parameter(torch.rand(count, 4).clamp(0.05, 0.95).logit(), requires_grad=not anchors)

    def embed_examples(self, example: PaddedImages, boxes: Tensor) -> ExampleEmbedding:
        """The example is a crop, so its box is the whole."""
        real = example.mask()[..., None]
        return ExampleEmbedding(example, (example.data * real).sum((1, 2)) / real.sum((1, 2)))

    def forward(self, target: PaddedImages, example: ExampleEmbedding, groups: list[int], page: Page) -> DecoderInputs:
        values = self.neck(target)
        if self.likeness is not None:
            likeness = self.likeness(4 * _similarities(target, example))
            if self.neck.doubling is not None:
                likeness = likeness.repeat_interleave(2, 1).repeat_interleave(2, 2)
            values = values._replace(data=values.data + likeness * values.mask()[..., None])
        queries = self.queries[: sum(groups)].expand(values.data.shape[0], -1, -1)
        if not self.anchors:
            boxes = self.first_boxes[: sum(groups)].expand(queries.shape[0], -1, -1)
            return DecoderInputs(self.neck(example.tokens), values, queries, boxes, None, None)

        states, logits, boxes = self._propose(values, sum(groups))
        indices = on_page(logits, page, groups)
        if self.likeness is not None:
            queries = queries + F.pad(states, (0, 0, 0, 1))[indices]
        proposals, chosen = BoxOutput(logits[..., None], boxes.sigmoid()), F.pad(boxes.detach(), (0, 0, 0, 1))[indices]
        return DecoderInputs(self.neck(example.tokens), values, queries, chosen, None, proposals)

    def _propose(self, values: PaddedImages, least: int) -> tuple[Tensor, Tensor, Tensor]:
        """The state, objectness and box logits of every anchor, with empty ones up to `least`."""
        x = values.data.permute(0, 3, 1, 2)
        x = F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))
        maps, anchors = [level(x) for level in self.levels], []
        for level, found in enumerate(maps):
            middle = centres(found.shape[2], found.shape[3], values.grid_sizes * 2.0 ** (1 - level)).flatten(1, 2)
            anchors.append(F.pad(middle, (0, 2), value=0.05 * 2**level))
        states, anchor = torch.cat([found.flatten(2).mT for found in maps], 1), torch.cat(anchors, 1)
        states, anchor = (F.pad(part, (0, 0, 0, max(0, least - part.shape[1]))) for part in (states, anchor))
        valid = ((anchor > 0.01) & (anchor < 0.99)).all(2, keepdim=True)
        states = self.state(states) * valid
        boxes = (anchor.logit(1e-4) + self.head_box(states).float()) * valid
        return states, self.head_score(states).float().where(valid, ABSENT_LOGIT)[..., 0], boxes


def _similarities(target: PaddedImages, example: ExampleEmbedding) -> Float[Tensor, "b rows columns 2"]:
    """Each patch's cosine similarity to the example's mean token, and to the nearest of its tokens."""
    patches, tokens = (F.normalize(side.data.flatten(1, 2), dim=2) for side in (target, example.tokens))
    nearest = (patches @ tokens.mT).where(example.tokens.mask().flatten(1)[:, None], -1).amax(2, keepdim=True)
    return torch.cat([patches @ F.normalize(example.vector)[..., None], nearest], 2).unflatten(
        1, target.data.shape[1:3]
    )
