"""Random changes to a batch of training images, each image with its own draw from torch's generator.

Pixels are floats on a scale of 0 to 255.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torchvision.transforms import v2

from foveal.config import Augment
from foveal.types import Batch


def augment(pixels: Float[Tensor, "b c h w"], settings: Augment) -> Float[Tensor, "b c h w"]:
    if settings.flip:
        pixels = torch.where(torch.rand(len(pixels), 1, 1, 1) < 0.5, pixels.flip(3), pixels)
    if settings.shrink:
        pixels = _shrink(pixels, settings.shrink)
    return recoloured(pixels, settings)


def recoloured(pixels: Float[Tensor, "b c h w"], settings: Augment) -> Float[Tensor, "b c h w"]:
    """The changes that leave everything in its place."""
    if settings.three_augment:
        pixels = torch.stack([_one_of_three(image) for image in pixels])
    return _jitter(pixels, settings.jitter) if settings.jitter else pixels


def mix(batch: Batch, settings: Augment, num_classes: int) -> Batch:
    """Mixup or CutMix, which turn class indices into probabilities."""
    kinds = [(v2.MixUp, settings.mixup), (v2.CutMix, settings.cutmix)]
    mixers = [kind(alpha=alpha, num_classes=num_classes) for kind, alpha in kinds if alpha]
    return Batch(*v2.RandomChoice(mixers)(*batch)) if mixers else batch


def _shrink(pixels: Tensor, most: float) -> Tensor:
    """Varies size and place as a random crop does, but nothing ever leaves the frame."""
    chosen = (torch.rand(len(pixels)) < 0.5).nonzero()[:, 0]
    if not len(chosen):
        return pixels
    images = pixels[chosen]
    scale = 1 - most * torch.rand(len(images), 2)
    shift = (1 - scale) * (2 * torch.rand(len(images), 2) - 1)
    inverse = torch.cat([torch.diag_embed(1 / scale), (-shift / scale)[..., None]], 2)
    edges = torch.cat([images[:, :, [0, -1]].flatten(2), images[..., [0, -1]].flatten(2)], 2)
    background = edges.median(2).values[..., None, None]  # Stretched or mirrored edges could pass for a defect.
    grid = F.affine_grid(inverse, list(images.shape), align_corners=False)
    return pixels.index_copy(0, chosen, F.grid_sample(images - background, grid, align_corners=False) + background)


def _grey(pixels: Tensor) -> Tensor:
    return v2.functional.rgb_to_grayscale(pixels) if pixels.shape[-3] == 3 else pixels


def _jitter(pixels: Tensor, most: float) -> Tensor:
    brightness, contrast, saturation = 1 + most * (2 * torch.rand(3, len(pixels), 1, 1, 1) - 1)
    grey = _grey(pixels)
    if pixels.shape[1] == 3:
        pixels = grey.lerp(pixels, saturation)
    return grey.mean((2, 3), keepdim=True).lerp(pixels, contrast).mul_(brightness).clamp_(0, 255)


def _one_of_three(image: Tensor) -> Tensor:
    """3-Augment, from DeiT III."""
    choice = int(torch.randint(3, ()))
    if choice == 0:
        return _grey(image).expand_as(image)
    if choice == 1:
        return torch.where(image >= 128, 255 - image, image)
    reach = min(6, min(image.shape[1:]) - 1)
    return v2.GaussianBlur(2 * reach + 1, sigma=(0.1, 2.0))(image)
