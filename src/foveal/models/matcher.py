"""Images and texts in one space, as in CLIP (Radford et al., 2021), with the text encoder's features given."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.backbone_model import BackboneModel
from foveal.models.classifier import Classifier
from foveal.nn.options import checks_options


class Projections(nn.Module):
    text_mean: Tensor

    def __init__(self, image_width: int, text_width: int, dim: int) -> None:
        super().__init__()
        self.image, self.text = nn.Linear(image_width, dim, bias=False), nn.Linear(text_width, dim, bias=False)
        # Orthogonal, so that texts start with the geometry that their encoder gave them.
        nn.init.orthogonal_(self.text.weight, gain=4)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.register_buffer("text_mean", torch.zeros(text_width))  # What all the training captions have in common.


class Matcher(BackboneModel):
    """`tower` is any image model, which loses its head."""

    task = "match"

    @checks_options
    def __init__(self, tower: Classifier, *, text_width: int, dim: int) -> None:
        super().__init__(tower, {"text_width": text_width, "dim": dim})
        self.head = Projections(tower.embed_dim, text_width, dim)

    def forward(self, images: Tensor, texts: Float[Tensor, "t width"], *, factors: bool = False) -> Any:
        """The scaled cosine of every pair, (b, t). With `factors`, the two embeddings whose product that is."""
        left, right = self.embed_images(images) * self.head.log_scale.exp().clamp(max=100), self.embed_texts(texts)
        return (left, right) if factors else left @ right.T

    def embed_images(self, images: Tensor) -> Float[Tensor, "b dim"]:
        """Also takes a frozen backbone's pooled features, (b, width), in place of pixels."""
        tower: Any = self.tower
        return F.normalize(self.head.image(tower.fc_norm(images) if images.ndim == 2 else tower(images)).float())

    def embed_texts(self, texts: Float[Tensor, "t width"]) -> Float[Tensor, "t dim"]:
        return F.normalize(self.head.text(texts - self.head.text_mean).float())
