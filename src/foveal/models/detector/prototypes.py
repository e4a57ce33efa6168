"""What lets a detector find its trained classes with no example."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.config import checked
from foveal.models.detector.backbones import DetectorBackbone, PaddedImages
from foveal.models.detector.boxes import coverage, cxcywh_to_xyxy, xyxy_to_cxcywh
from foveal.models.detector.proposals import ABSENT_LOGIT, ExampleEmbedding

SHAPES = 6  # The last so many of the `box_features`.
_EDGE, _SMALLEST = 0.01, 0.005  # Fractions of the image.
_MOST_RESIZED = 0.7  # As a logarithm.


class Rule(NamedTuple):
    """Which boxes of a label are kept."""

    threshold: float  # The least score.
    overlap: float  # The IoU above which the lesser of two is dropped.


class Prototypes(nn.Module):
    """For each class: an embedding to search with, probes that correct its boxes' logits and sizes, and a rule."""

    tokens: Tensor
    grid_sizes: Tensor
    vector: Tensor
    probes: Tensor | None  # A class's weights for the logit, for a constant, and for the `box_features`.
    sizes: Tensor  # With those: for a constant and for the shape, by which it scales a box's width and height.

    def __init__(self, labels: Sequence[str], threshold: float, tokens: Sequence[int], vector: int) -> None:
        """`tokens` and `vector` are the shapes of one class's. `threshold` is for a class with no rule."""
        super().__init__()
        self.labels, self.threshold, self.rules = list(labels), threshold, dict[str, Rule]()
        self.register_buffer("tokens", torch.zeros(len(labels), *tokens))
        self.register_buffer("grid_sizes", torch.ones(len(labels), 2, dtype=torch.long))
        self.register_buffer("vector", torch.zeros(len(labels), vector))
        for name in ("probes", "sizes"):
            self.register_buffer(name, None)

    @classmethod
    def of(cls, labels: Sequence[str], threshold: float, embeddings: ExampleEmbedding) -> "Prototypes":
        (tokens, grid_sizes), vector = embeddings
        own = cls(labels, threshold, tokens.shape[1:], vector.shape[1]).to(vector.device)
        own.load_state_dict({"tokens": tokens, "grid_sizes": grid_sizes, "vector": vector})
        return own

    @classmethod
    def described(cls, spec: Any, backbone: DetectorBackbone) -> "Prototypes":
        """Blank ones, from `describe`."""
        kinds: dict[str, Any] = {
            "labels": tuple[str, ...],
            "threshold": float,
            "tokens": tuple[int, ...],
            "vector": int,
        }
        spec = checked(spec, dict[str, Any], "prototypes")
        own = cls(**{key: checked(spec[key], kind, f"prototypes.{key}") for key, kind in kinds.items()})
        for label, rule in checked(spec.get("rules", {}), dict[str, Any], "prototypes.rules").items():
            rule = checked(rule, dict[str, Any], "prototypes.rules")
            own.rules[label] = Rule(*(checked(rule[key], float, f"prototypes.rules.{key}") for key in Rule._fields))
        if checked(spec.get("probes", False), bool, "prototypes.probes"):
            own.probes = torch.zeros(len(own.labels), 2 + sum(_widths(backbone)) + SHAPES)
            own.sizes = torch.zeros(len(own.labels), 1 + SHAPES, 2)
        fractions = [own.threshold, *(x for rule in own.rules.values() for x in rule)]
        if not (all(0 <= x <= 1 for x in fractions) and own.labels and len(spec["tokens"]) == 3):
            raise ValueError("its prototypes have no labels, no grid of tokens, or a threshold that is not from 0 to 1")
        return own

    def describe(self) -> dict[str, Any]:
        shapes = {"tokens": list(self.tokens.shape[1:]), "vector": self.vector.shape[1]}
        fitted = {"probes": self.probes is not None, "rules": {key: x._asdict() for key, x in self.rules.items()}}
        return {"labels": self.labels, "threshold": self.threshold, **shapes, **fitted}

    @property
    def embeddings(self) -> ExampleEmbedding:
        return ExampleEmbedding(PaddedImages(self.tokens, self.grid_sizes), self.vector)

    def rule_of_each(self, overlap: float) -> Mapping[str, Rule]:
        """`overlap` is the model's own."""
        return {label: self.rules.get(label, Rule(self.threshold, overlap)) for label in self.labels}


def probed(
    probes: Float[Tensor, "*batch weights"], logits: Float[Tensor, "*batch m"], features: Float[Tensor, "*#batch m f"]
) -> Float[Tensor, "*batch m"]:
    corrected = logits * (1 + probes[..., :1]) + probes[..., 1:2] + (features @ probes[..., 2:, None])[..., 0]
    return corrected.where(logits > ABSENT_LOGIT / 2, ABSENT_LOGIT)


def resized(
    sizes: Float[Tensor, "*batch weights 2"], boxes: Float[Tensor, "*batch m 4"], features: Float[Tensor, "*#batch m f"]
) -> Float[Tensor, "*batch m 4"]:
    """Corners as fractions of the image. OWL-ViT draws small things too large, and labellers have their habits."""
    factors = (sizes[..., :1, :] + features[..., -SHAPES:] @ sizes[..., 1:, :]).clamp(-_MOST_RESIZED, _MOST_RESIZED)
    centres, sides = xyxy_to_cxcywh(boxes).chunk(2, -1)
    return cxcywh_to_xyxy(torch.cat([centres, sides * factors.exp()], -1))


def box_features(
    backbone: DetectorBackbone, target: PaddedImages, boxes: Float[Tensor, "b m 4"]
) -> Float[Tensor, "b m f"]:
    """Each backbone's mean within a box as a unit vector, then the box's size and shape, and whether it is cut off."""
    widths = _widths(backbone)
    shares = coverage(boxes, target.grid_sizes, *target.data.shape[1:3])
    parts = (shares @ target.data.flatten(1, 2)[..., : sum(widths)].float()).split(widths, 2)
    sides = (boxes[..., 2:] - boxes[..., :2] + _SMALLEST).log()
    is_cut = (torch.cat([boxes[..., :2], 1 - boxes[..., 2:]], 2) < _EDGE).float().amax(2, keepdim=True)
    shape = [sides, sides.square() / 4, (sides[..., :1] - sides[..., 1:]).abs(), is_cut]
    return torch.cat([*(F.normalize(x, dim=2) for x in parts), *shape], 2)


def _widths(backbone: DetectorBackbone) -> list[int]:
    """OWL-ViT's last six channels are no features."""
    own = backbone.channels - backbone.second_channels - 6 * backbone.is_owl
    return [width for width in (backbone.second_channels, own) if width]
