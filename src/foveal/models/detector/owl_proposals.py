"""A trainable network that corrects the untrained search's proposals."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.boxes import pairwise_iou, xyxy_to_cxcywh
from foveal.models.detector.decoder import BoxOutput, DecoderInputs, centres
from foveal.models.detector.likeness import Likeness, OwlFeatures, dots
from foveal.models.detector.proposals import ABSENT_LOGIT, ExampleEmbedding, Page, on_page
from foveal.nn.batchwise import Dropout

_RANK, _SHRINKAGE, _IOU_SHARPNESS, _TOKENS = 192, 4.0, 5.0, 4
_DESCRIPTORS, _SIMILARITIES, _SECOND_SIMILARITIES = 7, 6, 3
_SCORE_GAIN = 8.0  # The score's few weights start at zero and have far to go, so they learn faster.


class Whitening(nn.Module):
    """A projection that suppresses variation within a class. It is fitted once: by gradient, it forgot unseen ones."""

    means: Tensor
    map: Tensor

    def __init__(self, width: int, kinds: int = 1) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(kinds, width))
        self.register_buffer("map", torch.eye(width)[:, :_RANK].contiguous())

    def forward(self, units: Float[Tensor, "*batch e"]) -> Float[Tensor, "*batch rank"]:
        return F.normalize(units @ self.map - self.means[0] @ self.map, dim=-1)

    def fit(self, found: Float[Tensor, "n kinds e"], classes: Int[Tensor, " n"]) -> None:
        """From the `raw` descriptions of boxes, and the class of each."""
        self.means.copy_((found := found.double()).mean(0))
        regions = found[:, len(self.means) // 2] - found[:, len(self.means) // 2].mean(0)
        axes = torch.linalg.eigh(regions.T @ regions).eigenvectors[:, -self.map.shape[1] :]
        members = F.one_hot(classes).double()
        within = (regions - members @ (members.T @ regions / members.sum(0).clamp(min=1)[:, None])) @ axes
        variances, directions = torch.linalg.eigh(within.T @ within / len(within))
        floor = _SHRINKAGE * variances.sum() / len(axes) + 1e-12
        self.map.copy_(axes @ directions * (floor / (variances.clamp(min=0) + floor)).sqrt())


class Metric(Whitening):
    """Describes an object in three ways: by its best patch, by the region around its box, and by the whole image.

    The best patch says what kind of object it is, and the patches around it say more of how it looks.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, 3)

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


class OwlProposalNetwork(nn.Module):
    """OWL-ViT's proposals, a metric fitted to the user's classes, and learned corrections that start at zero.

    Without `similarity`, only OWL-ViT's logit and the decoder's attention compare the target with the example.
    """

    def __init__(self, prior: Likeness, dim: int, *, similarity: bool) -> None:
        super().__init__()
        self.prior, self.metric, self.similarity = prior, Metric(prior.width), similarity
        self.second = Whitening(prior.second) if prior.second else None
        self.rank = self.metric.map.shape[1]
        count = 1 + similarity * (_SIMILARITIES + _SECOND_SIMILARITIES * bool(prior.second))
        self.content, self.dropout = nn.Linear(self.rank + min(prior.second, _RANK), dim), Dropout(0.2)
        self.facts, self.likeness = nn.Linear(_DESCRIPTORS, dim), nn.Linear(count, dim)
        self.head_object = nn.Sequential(nn.ReLU(), nn.Linear(dim, 1))
        # A constant, and how much the prior, each similarity and being an object count towards a match.
        self.head_weights = nn.Parameter(torch.zeros(2 + count))

    @torch.no_grad()
    def fit(self, things: Iterable[tuple[PaddedImages, Tensor]], classes: Int[Tensor, " n"]) -> None:
        """Fit the metrics, from batches of images with one box in each, and the class of every box."""
        batches = ((OwlFeatures.of(images, self.prior.second), boxes) for images, boxes in things)
        found = [(self.metric.raw(x, boxes).cpu(), x.regions(boxes[:, None]).cpu()) for x, boxes in batches]
        for metric, own in zip((self.metric, self.second), zip(*found, strict=True), strict=True):
            if metric:
                metric.fit(torch.cat(own), classes)

    def embed_examples(self, example: PaddedImages, boxes: Float[Tensor, "b 4"]) -> ExampleEmbedding:
        """The tokens are the patches under an even grid of points in the box."""
        patches, grid = OwlFeatures.of(example, self.prior.second), torch.full_like(example.grid_sizes, _TOKENS)
        sizes, steps = example.grid_sizes.flip(1)[:, None, None], centres(_TOKENS, _TOKENS, grid)
        points = boxes[:, None, None, :2].lerp(boxes[:, None, None, 2:], steps) * sizes
        column, row = points.long().minimum(sizes - 1).unbind(3)
        under = example.data[torch.arange(boxes.shape[0], device=boxes.device)[:, None, None], row, column, :-6]
        tokens = self.metric(F.normalize(under[..., self.prior.second :], dim=3))
        if self.second:
            tokens = torch.cat([tokens, self.second(F.normalize(under[..., : self.prior.second], dim=3))], 3)
        shape = _log_aspect(xyxy_to_cxcywh(boxes)[:, None], example)
        vector = torch.cat(
            [self.prior.vector(patches, boxes), self.metric.describe(patches, boxes).flatten(1), shape], 1
        )
        return ExampleEmbedding(PaddedImages(tokens, grid), vector)

    def forward(self, target: PaddedImages, example: ExampleEmbedding, groups: list[int], page: Page) -> DecoderInputs:
        patches, tokens = OwlFeatures.of(target, self.prior.second), example.tokens.data.flatten(1, 2)
        prior, described = self.prior.logits(patches, example.vector), self.metric.describe_all(patches)
        boxes, content = xyxy_to_cxcywh(patches.boxes), described[0]
        compared = [(prior.where(patches.real, 0) + 4) / 2]
        if self.similarity:
            wanted = F.normalize(example.vector[:, self.prior.length : -1].unflatten(1, (3, -1)), dim=2)
            compared += [
                4 * dots(x, wanted[:, index, None])[:, 0].expand_as(prior) for index, x in enumerate(described)
            ]
            near = dots(described[0], F.normalize(tokens[..., : self.rank], dim=2))
            stretch = (_log_aspect(boxes, target) - example.vector[:, -1:]).abs()
            compared += [4 * near.amax(1), 4 * near.mean(1), 2 * stretch]
        if self.second:
            each, shares = self.second(F.normalize(patches.second.data.flatten(1, 2), dim=2)), patches.shares()
            content = torch.cat([content, each], 2)
            if self.similarity:
                wanted = self.second(F.normalize(self.prior.region(example.vector), dim=2))
                near = dots(each, F.normalize(tokens[..., self.rank :], dim=2)).amax(1, keepdim=True)
                compared += [
                    4 * dots(F.normalize(shares @ each, dim=2), wanted)[:, 0],
                    4 * dots(shares, near)[:, 0],
                    4 * dots(F.normalize(patches.mean(each), dim=2), wanted)[:, 0].expand_as(prior),
                ]
        similarities = torch.stack(compared, 2)
        own = self.facts(_patch_descriptors(target, patches, boxes)) + self._content(content)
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
