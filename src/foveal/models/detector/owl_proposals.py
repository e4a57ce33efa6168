"""Proposals from OWL-ViT: its own boxes and logits, and a trainable network that corrects them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.decoder import BoxOutput, DecoderInputs, centres
from foveal.models.detector.proposals import ABSENT_LOGIT, ExampleEmbedding, Page, on_page
from foveal.nn.batchwise import Dropout
from foveal.ops.exported import is_exporting

_IOU_FRACTION, _CENTRING = 0.8, 0.3
_RANK, _SHRINKAGE, _IOU_SHARPNESS, _TOKENS = 192, 4.0, 5.0, 4
_DESCRIPTORS, _SIMILARITIES = 7, 6
_SCORE_GAIN = 8.0  # The score's few weights start at zero and have far to go, so they learn faster.


def cxcywh_to_xyxy(boxes: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 4"]:
    """From centres and sizes to corners, clamped to the image."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1).clamp(0, 1)


def xyxy_to_cxcywh(boxes: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 4"]:
    """From corners to centres and sizes."""
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def pairwise_iou(a: Float[Tensor, "b m 4"], b: Float[Tensor, "b n 4"]) -> Float[Tensor, "b m n"]:
    """Intersection over union of boxes given as corners."""
    rows, columns = a.permute(2, 0, 1).contiguous()[..., None], b.permute(2, 0, 1).contiguous()[:, :, None]
    wide, high = ((rows[i + 2].minimum(columns[i + 2]) - rows[i].maximum(columns[i])).relu() for i in (0, 1))
    shared, (first, second) = wide * high, ((x[2] - x[0]) * (x[3] - x[1]) for x in (rows, columns))
    return shared / (first + second - shared).clamp(min=1e-12)


def dots(patches: Float[Tensor, "#b n e"], vectors: Float[Tensor, "b k e"]) -> Float[Tensor, "b k n"]:
    """Dot products of patches and vectors. One target may serve every example."""
    return vectors @ (patches[0] if not is_exporting() and len(patches) == 1 else patches).mT


class OwlFeatures(NamedTuple):
    embeddings: Float[Tensor, "b n e"]
    boxes: Float[Tensor, "b n 4"]  # Corners.
    shift: Float[Tensor, "b n"]
    scale: Float[Tensor, "b n"]
    real: Bool[Tensor, "b n"]

    @classmethod
    def of(cls, image: PaddedImages) -> "OwlFeatures":
        x = image.data.flatten(1, 2)
        return cls(x[..., :-6], cxcywh_to_xyxy(x[..., -6:-2]), x[..., -2], x[..., -1], image.mask().flatten(1))

    def mean(self, x: Float[Tensor, "b n any"]) -> Float[Tensor, "b 1 any"]:
        return (self.real / self.real.sum(1, keepdim=True)).to(x.dtype)[:, None] @ x

    def best_embedding(self, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b e"]:
        """The embedding that represents each box.

        Of the patches whose predicted boxes fit it best, this is the one least like the image's mean, since the others
        tend to represent background.
        """
        nearness = (-20 * (self.boxes - boxes[:, None]).abs().mean(2)).exp()  # It decides only if no box overlaps.
        fit = (pairwise_iou(boxes[:, None], self.boxes)[:, 0] + 1e-6 * nearness).where(self.real, -1)
        typicality = dots(self.embeddings, self.mean(self.embeddings))[:, 0]
        chosen = typicality.where(fit >= _IOU_FRACTION * fit.amax(1, keepdim=True), torch.inf).argmin(1)
        return self.embeddings[torch.arange(boxes.shape[0], device=boxes.device), chosen]

    def query(self, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b e"]:
        return F.normalize(self.best_embedding(boxes) - _CENTRING * self.mean(self.embeddings)[:, 0])

    def logits(self, queries: Float[Tensor, "b e"]) -> Float[Tensor, "b n"]:
        cosines = dots(F.normalize(self.embeddings, dim=2), F.normalize(queries)[:, None])[:, 0]
        return ((cosines + self.shift) * self.scale).where(self.real, ABSENT_LOGIT)


class UntrainedProposals(nn.Module):
    """OWL-ViT's own box and logit for every patch. It has no weights, and is the whole of an untrained search."""

    def embed_examples(self, example: PaddedImages, boxes: Float[Tensor, "b 4"]) -> ExampleEmbedding:
        query = OwlFeatures.of(example).query(boxes)
        return ExampleEmbedding(PaddedImages(query[:, None, None], torch.ones_like(example.grid_sizes)), query)

    def forward(self, target: PaddedImages, example: ExampleEmbedding) -> BoxOutput:
        patches = OwlFeatures.of(target)
        logits = patches.logits(example.vector)
        return BoxOutput(logits[..., None], xyxy_to_cxcywh(patches.boxes).expand(logits.shape[0], -1, -1))


class Metric(nn.Module):
    """Describes an object in three ways: by its best patch, by the region around its box, and by the whole image.

    The best patch says what kind of object it is, and the patches around it say more of how it looks. The projection
    `map` suppresses variation within a class. It is fitted once: trained by gradient, it forgot unseen classes.
    """

    means: Tensor
    map: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(3, width))
        self.register_buffer("map", torch.eye(width)[:, :_RANK].contiguous())

    @staticmethod
    def regions(patches: OwlFeatures, boxes: Float[Tensor, "b m 4"]) -> Float[Tensor, "b m n"]:
        """Each box's weights over the patches."""
        return (_IOU_SHARPNESS * pairwise_iou(boxes, patches.boxes)).where(patches.real[:, None], -torch.inf).softmax(2)

    def raw(self, patches: OwlFeatures, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b 3 e"]:
        units = F.normalize(patches.embeddings, dim=2)
        best_embedding = F.normalize(patches.best_embedding(boxes))[:, None]
        return torch.cat([best_embedding, self.regions(patches, boxes[:, None]) @ units, patches.mean(units)], 1)

    def describe(self, patches: OwlFeatures, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b 3 rank"]:
        return F.normalize((self.raw(patches, boxes) - self.means) @ self.map, dim=2)

    def describe_all(self, patches: OwlFeatures) -> tuple[Tensor, Tensor, Tensor]:
        """`describe` for every patch and its own box. The projection is linear, so it may come before the averaging."""
        x, means = F.normalize(patches.embeddings, dim=2) @ self.map, self.means @ self.map
        own, region, whole = x, self.regions(patches, patches.boxes) @ x, patches.mean(x)
        return (
            F.normalize(own - means[0], dim=2),
            F.normalize(region - means[1], dim=2),
            F.normalize(whole - means[2], dim=2),
        )

    @torch.no_grad()
    def fit(self, things: Iterable[tuple[PaddedImages, Tensor]], classes: Int[Tensor, " n"]) -> None:
        """Fit the projection from batches of images with one box in each, and the class of every box."""
        found = torch.cat([self.raw(OwlFeatures.of(images), boxes).cpu() for images, boxes in things]).double()
        self.means.copy_(found.mean(0))
        regions = found[:, 1] - found[:, 1].mean(0)
        axes = torch.linalg.eigh(regions.T @ regions).eigenvectors[:, -self.map.shape[1] :]
        members = F.one_hot(classes).double()
        within = (regions - members @ (members.T @ regions / members.sum(0).clamp(min=1)[:, None])) @ axes
        variances, directions = torch.linalg.eigh(within.T @ within / len(within))
        floor = _SHRINKAGE * variances.sum() / len(axes) + 1e-12
        self.map.copy_(axes @ directions * (floor / (variances.clamp(min=0) + floor)).sqrt())


class OwlProposalNetwork(nn.Module):
    """OWL-ViT's proposals, a metric fitted to the user's classes, and learned corrections that start at zero.

    Without `similarity`, only OWL-ViT's logit and the decoder's attention compare the target with the example.
    """

    def __init__(self, width: int, dim: int, *, similarity: bool) -> None:
        super().__init__()
        self.metric, self.similarity = Metric(width), similarity
        rank = self.metric.map.shape[1]
        self.content, self.dropout = nn.Linear(rank, dim), Dropout(0.2)
        self.facts, self.likeness = nn.Linear(_DESCRIPTORS, dim), nn.Linear(1 + _SIMILARITIES * similarity, dim)
        self.head_object = nn.Sequential(nn.ReLU(), nn.Linear(dim, 1))
        # A constant, and how much the prior, each similarity and being an object count towards a match.
        self.head_weights = nn.Parameter(torch.zeros(3 + _SIMILARITIES * similarity))

    def embed_examples(self, example: PaddedImages, boxes: Float[Tensor, "b 4"]) -> ExampleEmbedding:
        """The tokens are the patches under an even grid of points in the box."""
        patches, steps = (
            OwlFeatures.of(example),
            centres(_TOKENS, _TOKENS, torch.full_like(example.grid_sizes, _TOKENS)),
        )
        points = (
            boxes[:, None, None, :2].lerp(boxes[:, None, None, 2:], steps) * example.grid_sizes.flip(1)[:, None, None]
        )
        column, row = points.long().minimum(example.grid_sizes.flip(1)[:, None, None] - 1).unbind(3)
        under = example.data[torch.arange(boxes.shape[0], device=boxes.device)[:, None, None], row, column, :-6]
        tokens = F.normalize((F.normalize(under, dim=3) - self.metric.means[0]) @ self.metric.map, dim=3)
        shape = _log_aspect(xyxy_to_cxcywh(boxes)[:, None], example)
        vector = torch.cat([patches.query(boxes), self.metric.describe(patches, boxes).flatten(1), shape], 1)
        return ExampleEmbedding(PaddedImages(tokens, torch.full_like(example.grid_sizes, _TOKENS)), vector)

    def forward(self, target: PaddedImages, example: ExampleEmbedding, groups: list[int], page: Page) -> DecoderInputs:
        patches, width = OwlFeatures.of(target), len(self.metric.map)
        prior, described, boxes = (
            patches.logits(example.vector[:, :width]),
            self.metric.describe_all(patches),
            xyxy_to_cxcywh(patches.boxes),
        )
        compared = [(prior.where(patches.real, 0) + 4) / 2]
        if self.similarity:
            wanted = F.normalize(example.vector[:, width:-1].unflatten(1, (3, -1)), dim=2)
            compared += [
                4 * dots(x, wanted[:, index, None])[:, 0].expand_as(prior) for index, x in enumerate(described)
            ]
            near = dots(described[0], F.normalize(example.tokens.data.flatten(1, 2), dim=2))
            compared += [
                4 * near.amax(1),
                4 * near.mean(1),
                2 * (_log_aspect(boxes, target) - example.vector[:, -1:]).abs(),
            ]
        similarities = torch.stack(compared, 2)
        own = self.facts(_patch_descriptors(target, patches, boxes)) + self._content(described[0])
        matching = prior + _SCORE_GAIN * (2 * self.head_weights[0] + (similarities * self.head_weights[1:-1]).sum(2))
        logits = torch.stack([matching, self.head_object(own)[..., 0].float().expand_as(prior) - 2], 2)
        logits, values = logits.where(patches.real[..., None], ABSENT_LOGIT), own + self.likeness(similarities)
        proposals = self.with_objectness(BoxOutput(logits, boxes.expand(prior.shape[0], -1, -1)))

        # A grid may have fewer patches than there are queries. The rest are empty, and the same in any batch.
        offered = torch.cat([values, proposals.boxes.logit(1e-4)], 2) * patches.real[..., None]
        indices = on_page(proposals.logits[..., 0], page, groups)
        chosen = F.pad(offered, (0, 0, 0, 1))[indices]
        return DecoderInputs(
            keys=example.tokens._replace(data=self._content(example.tokens.data)),
            values=PaddedImages(
                values.unflatten(1, target.data.shape[1:3]), target.grid_sizes.expand(prior.shape[0], -1)
            ),
            queries=chosen[..., :-4],
            boxes=chosen[..., -4:].detach(),
            prior=F.pad(logits, (0, 0, 0, 1), value=ABSENT_LOGIT)[indices],
            proposals=proposals,
        )

    def with_objectness(self, stage: BoxOutput) -> BoxOutput:
        """A match must also be an object. The second logit says if it is, and learns from every class."""
        unlikely = F.logsigmoid(stage.logits[..., 1:].detach()).where(stage.logits[..., 1:] > ABSENT_LOGIT / 2, 0)
        return BoxOutput(stage.logits + F.pad(2 * _SCORE_GAIN * self.head_weights[-1] * unlikely, (0, 1)), *stage[1:])

    def _content(self, described: Tensor) -> Tensor:
        return self.content(self.dropout(described) * 4)


def _log_aspect(boxes: Float[Tensor, "b n 4"], image: PaddedImages) -> Float[Tensor, "b n"]:
    """The logarithm of height over width, from centres and sizes."""
    sides = ((boxes[..., 2:] + 0.01) * image.grid_sizes.flip(1)[:, None]).log()
    return sides[..., 1] - sides[..., 0]


def _patch_descriptors(target: PaddedImages, patches: OwlFeatures, boxes: Tensor) -> Float[Tensor, "b n 7"]:
    """A patch's example-independent features: where its box lies, and cues of objectness. Each is of order 1."""
    offsets = 4 * (
        boxes[..., :2] - centres(target.data.shape[1], target.data.shape[2], target.grid_sizes).flatten(1, 2)
    )
    typicality = dots(patches.embeddings, F.normalize(patches.mean(patches.embeddings), dim=2))[:, 0]
    signs = torch.stack([20 * patches.shift + 11, patches.scale / 1.5 - 8, typicality - 1], 2)
    return torch.cat([offsets, (boxes[..., 2:] + 0.01).log() + 1.5, signs], 2) * patches.real[..., None]
