"""Randomly turned, zoomed and recoloured copies of a set's images, on which a linear probe is fitted too."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.config import Augment
from foveal.data.modalities.images.augment import augment
from foveal.data.modalities.images.image_set import ImageSet

_ZOOM, _DEGREES = 1.4, 20


class Views(ImageSet):
    """All the images `count` times over. Each view depends on the seed and its place alone."""

    def __init__(self, images: ImageSet, count: int, settings: Augment, seed: int) -> None:
        super().__init__([*images.records] * count, images.labels, images.preprocessing)
        self.images, self.settings, self.seed = images, settings, seed

    def pixels(self, indices: Tensor) -> Float[Tensor, "b c h w"]:
        originals, views = self.images.pixels(indices % len(self.images)), []
        with torch.random.fork_rng(devices=[]):
            for index, pixels in zip(indices.tolist(), originals.split(1), strict=True):
                torch.default_generator.manual_seed(self.seed + 1009 * (index + 1))
                views.append(augment(_moved(pixels.float()), self.settings, clip=not pixels.is_floating_point()))
        return torch.cat(views)


def _moved(pixels: Float[Tensor, "1 c h w"]) -> Float[Tensor, "1 c h w"]:
    zoom, turn, across, down = (2 * torch.rand(4) - 1).tolist()
    scale, angle, aspect = _ZOOM**zoom, math.radians(_DEGREES * turn), pixels.shape[3] / pixels.shape[2]
    cos, sin, room = scale * math.cos(angle), scale * math.sin(angle), abs(1 - scale)
    matrix = torch.tensor([[[cos, -sin / aspect, room * across], [sin * aspect, cos, room * down]]])
    background = pixels.mean((2, 3), keepdim=True)
    grid = F.affine_grid(matrix, list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels - background, grid, align_corners=False) + background
