"""The untrained search: how like an example each of OWL-ViT's boxes is, in OWL-ViT and in a second backbone."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.boxes import coverage, cxcywh_to_xyxy, pairwise_iou, xyxy_to_cxcywh
from foveal.models.detector.decoder import BoxOutput
from foveal.models.detector.proposals import ABSENT_LOGIT, ExampleEmbedding
from foveal.ops.exported import is_exporting

_IOU_FRACTION, _CENTRING = 0.8, 0.3
_COPY_PATCHES = 10  # Along each side of an example's enlarged copy.

# A box's likeness is OWL-ViT's logit plus so many times its region's cosine in the second backbone. Its logit is that,
# less a bar, times a gain. The bar follows the image's level, the box's size, and the examples' spread and evidence.
# benchmarks/find_calibration.py fits the bar and the gain. A model folder keeps those that it was trained with.
_REGION, _SOFTNESS, _USUAL_COPY = 16.0, 2.0, 0.7
_SPREAD, _SMALLNESS, _GAIN = 5.61, 0.23, 1.00
# The weights of the level and of `Likeness.evidence`.
_BOXED, _CROPPED = (0.518, 0.125, 0.503, 0.375, -3.56), (0.279, -0.615, 0.444, -1.152, 3.559)
_TWIN, _TWIN_WIDTH, _TWIN_GAIN, _CROWD = 0.84, 0.015, 12.0, 12  # A near copy's cosine, and how many make a crowd.


def dots(patches: Float[Tensor, "#b n e"], vectors: Float[Tensor, "b k e"]) -> Float[Tensor, "b k n"]:
    """Dot products of patches and vectors. One target may serve every example."""
    return vectors @ (patches[0] if not is_exporting() and len(patches) == 1 else patches).mT


class OwlFeatures(NamedTuple):
    embeddings: Float[Tensor, "b n e"]
    boxes: Float[Tensor, "b n 4"]  # Corners.
    shift: Float[Tensor, "b n"]
    scale: Float[Tensor, "b n"]
    real: Bool[Tensor, "b n"]
    second: PaddedImages  # The second backbone's tokens. With none, they have no channels.

    @classmethod
    def of(cls, image: PaddedImages, second: int) -> "OwlFeatures":
        """`second` is the number of the second backbone's channels."""
        x, real = image.data.flatten(1, 2), image.mask().flatten(1)
        tokens = image._replace(data=image.data[..., :second])
        return cls(x[..., second:-6], cxcywh_to_xyxy(x[..., -6:-2]), x[..., -2], x[..., -1], real, tokens)

    def shares(self, boxes: Float[Tensor, "b m 4"] | None = None) -> Float[Tensor, "b m n"]:
        """Each patch's share of each box. By default those are the patches' own boxes."""
        rows, columns = self.second.data.shape[1:3]
        return coverage(self.boxes if boxes is None else boxes, self.second.grid_sizes, rows, columns)

    def regions(self, boxes: Float[Tensor, "b m 4"]) -> Float[Tensor, "b m d"]:
        """Each box in the second backbone, as a unit vector."""
        return F.normalize(self.shares(boxes) @ self.second.data.flatten(1, 2), dim=2)

    def mean(self, x: Float[Tensor, "b n any"]) -> Float[Tensor, "b 1 any"]:
        return (self.real / self.real.sum(1, keepdim=True)).to(x.dtype)[:, None] @ x

    def fit(self, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b n"]:
        """How well each patch's box fits the given one."""
        nearness = (-20 * (self.boxes - boxes[:, None]).abs().mean(2)).exp()  # It decides only if no box overlaps.
        return (pairwise_iou(boxes[:, None], self.boxes)[:, 0] + 1e-6 * nearness).where(self.real, -1)

    def best_embedding(self, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b e"]:
        """The embedding that represents each box.

        Of the patches whose predicted boxes fit it best, this is the one least like the image's mean, since the others
        tend to represent background.
        """
        fit, typicality = self.fit(boxes), dots(self.embeddings, self.mean(self.embeddings))[:, 0]
        chosen = typicality.where(fit >= _IOU_FRACTION * fit.amax(1, keepdim=True), torch.inf).argmin(1)
        return self.embeddings[torch.arange(boxes.shape[0], device=boxes.device), chosen]

    def query(self, boxes: Float[Tensor, "b 4"]) -> Float[Tensor, "b e"]:
        return F.normalize(self.best_embedding(boxes) - _CENTRING * self.mean(self.embeddings)[:, 0])

    def logits(self, queries: Float[Tensor, "b e"]) -> Float[Tensor, "b n"]:
        cosines = dots(F.normalize(self.embeddings, dim=2), F.normalize(queries)[:, None])[:, 0]
        return ((cosines + self.shift) * self.scale).where(self.real, ABSENT_LOGIT)


class Likeness(nn.Module):
    """A box and a logit for every patch. Nothing in it trains, and it is the whole of an untrained search.

    An example's vector is OWL-ViT's query. With a second backbone, its region there follows, and then
    the two terms of its bar: the weight of an image's level, and a constant.
    """

    factors: Tensor
    bars: Tensor

    def __init__(self, width: int, second: int) -> None:
        super().__init__()
        self.width, self.second, self.length = width, second, width + second + 2 * bool(second)
        self.register_buffer("factors", torch.tensor([_REGION, _SPREAD, _SMALLNESS, _GAIN]) if second else None)
        self.register_buffer("bars", torch.tensor([_BOXED, _CROPPED]) if second else None)

    def embed_examples(self, example: PaddedImages, boxes: Float[Tensor, "b 4"]) -> ExampleEmbedding:
        vector = self.vector(OwlFeatures.of(example, self.second), boxes)
        return ExampleEmbedding(PaddedImages(vector[:, None, None], torch.ones_like(example.grid_sizes)), vector)

    def vector(
        self, patches: OwlFeatures, boxes: Float[Tensor, "b 4"], copy: OwlFeatures | None = None, *, crop: bool = False
    ) -> Float[Tensor, "b length"]:
        """The thing fills `copy`. If the user gave only a `crop`, then `patches` show that on a blank margin."""
        if not self.second:
            return patches.query(boxes)
        vector, evidence = self.evidence(patches, boxes, copy, crop=crop)
        weights = self.bars[int(crop)]
        return torch.cat([vector, weights[:1].expand(vector.shape[0], 1), evidence @ weights[1:, None]], 1)

    def evidence(
        self, patches: OwlFeatures, boxes: Float[Tensor, "b 4"], copy: OwlFeatures | None, *, crop: bool
    ) -> tuple[Tensor, Float[Tensor, "b 4"]]:
        """The vector without its bar, and what decides the bar.

        That is the mean likeness of the example's own image, the likeness of the thing itself there, how like the
        thing its copy is, and a constant.
        """
        query, region = patches.query(boxes), patches.regions(boxes[:, None])[:, 0]
        steady = torch.full_like(region[:, 0], _USUAL_COPY)
        if copy is not None:
            whole = boxes.new_tensor([0, 0, 1, 1]).expand_as(boxes)
            alone = copy.regions(whole[:, None])[:, 0]
            steady = (alone * region).sum(1)
            query, region = ((query + copy.query(whole)) / 2, alone) if crop else (query, region)
        vector = torch.cat([query, region], 1)
        own, fit = self.raw(patches, vector).where(patches.real, 0), patches.fit(boxes)
        itself = own.where(fit >= (_IOU_FRACTION * fit.amax(1, keepdim=True)).clamp(max=0.5), ABSENT_LOGIT).amax(1)
        background = patches.mean(own[..., None])[:, 0, 0]
        return vector, torch.stack([background, itself, steady, torch.ones_like(steady)], 1)

    def region(self, vector: Float[Tensor, "b any"]) -> Float[Tensor, "b 1 d"]:
        return vector[:, None, self.width : self.width + self.second]

    def spread(self, vector: Float[Tensor, "b any"]) -> Float[Tensor, "b 1"]:
        """0 for one example. The mean of several that differ is somewhat like everything, and this says how much."""
        return 1 - self.region(vector).norm(dim=2)

    def raw(self, patches: OwlFeatures, vector: Float[Tensor, "b any"]) -> Float[Tensor, "b n"]:
        if not self.second:
            return patches.logits(vector[:, : self.width]).float()
        cosines = dots(patches.regions(patches.boxes), F.normalize(self.region(vector), dim=2))[:, 0]
        return (patches.logits(vector[:, : self.width]) + self.factors[0] * cosines).float()

    def logits(self, patches: OwlFeatures, vector: Float[Tensor, "b any"]) -> Float[Tensor, "b n"]:
        if not self.second:
            return self.raw(patches, vector)
        raw, (_, by_spread, by_size, gain) = self.raw(patches, vector), self.factors.unbind()
        by_level, constant = vector[:, self.length - 2 : self.length, None].unbind(1)
        bar = by_level * level(raw, patches.real) + by_spread * self.spread(vector) + constant
        return (gain * (raw - bar - by_size * smallness(patches.boxes))).where(patches.real, ABSENT_LOGIT)

    def forward(self, target: PaddedImages, example: ExampleEmbedding) -> BoxOutput:
        patches = OwlFeatures.of(target, self.second)
        logits = self.logits(patches, example.vector)
        if self.second:
            logits = logits.maximum(twins(patches, example.vector[:, : self.width]))
        return BoxOutput(logits[..., None], xyxy_to_cxcywh(patches.boxes).expand(logits.shape[0], -1, -1))


def level(raw: Float[Tensor, "b n"], real: Bool[Tensor, "#b n"]) -> Float[Tensor, "b 1"]:
    """A soft maximum of an image's likenesses. It is high where everything is somewhat like the example."""
    return _SOFTNESS * ((raw / _SOFTNESS).logsumexp(1, keepdim=True) - real.sum(1, keepdim=True).to(raw.dtype).log())


def twins(patches: OwlFeatures, queries: Float[Tensor, "b e"]) -> Float[Tensor, "b n"]:
    """Logits by OWL-ViT alone, which are high only for a crowd of near copies of the example.

    There SigLIP's tokens differ mostly by their place, and the level is so high that few would clear the bar.
    """
    cosines = dots(F.normalize(patches.embeddings, dim=2), queries[:, None])[:, 0].float().where(patches.real, -1)
    crowd = ((cosines - _TWIN) / _TWIN_WIDTH).sigmoid().sum(1, keepdim=True) / _CROWD
    logits = _TWIN_GAIN * (cosines - _TWIN + 2 * _TWIN_WIDTH) + 4 * crowd.clamp(1e-6, 1.0).log()
    return logits.where(patches.real, ABSENT_LOGIT)


def smallness(boxes: Float[Tensor, "b n 4"]) -> Float[Tensor, "b n"]:
    """An image has room for many small false alarms, and for few large ones."""
    return -((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]) + 1e-3).log()


def enlarged(examples: PaddedImages, boxes: Float[Tensor, "b 4"], stride: int, largest: int | None) -> PaddedImages:
    """Copies of the pixels in each box, stretched to a square of at most `largest` patches a side."""
    patches = min(_COPY_PATCHES, largest or _COPY_PATCHES)
    side, (height, width) = patches * stride, examples.data.shape[1:3]
    steps = (torch.arange(side, device=boxes.device) + 0.5) / side
    places = []
    for axis, length in enumerate((width, height)):
        size = examples.grid_sizes[:, 1 - axis, None] * stride
        pixels = (boxes[:, axis, None] + (boxes[:, axis + 2, None] - boxes[:, axis, None]) * steps) * size
        places.append(2 * pixels.clamp(min=0.5).minimum(size - 0.5) / length - 1)
    grid = torch.stack(torch.broadcast_tensors(places[0][:, None], places[1][:, :, None]), 3)
    copies = F.grid_sample(examples.data.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return PaddedImages(copies.round().permute(0, 2, 3, 1).byte(), torch.full_like(examples.grid_sizes, patches))
