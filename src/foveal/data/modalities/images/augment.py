"""Random changes to a batch of training images, each image with its own draw from torch's generator.

Pixels are floats on a scale of 0 to 255. Draws come from `rows.rand`, so that a process which holds only some rows of
the batch changes them as one with all of it would.
"""

import random
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from PIL import Image
from torch import Tensor

from foveal.config import Augment
from foveal.data.io.images.decoding import ImageSource
from foveal.data.modalities.images.image_set import decode_all
from foveal.data.modalities.images.preprocess import Preprocessing, to_image, to_pixels
from foveal.parallel import rows
from foveal.types import Batch

_LUMA = 0.2989, 0.587, 0.114
_MEAN, _STD = 114, 58  # ImageNet's mean and standard deviation.


def augment(pixels: Float[Tensor, "b c h w"], settings: Augment, *, clip: bool = True) -> Float[Tensor, "b c h w"]:
    """Without `clip`, values may lie outside the scale, as those of deep images do."""
    if settings.flip:
        pixels = torch.where(rows.rand(len(pixels), 1, 1, 1) < 0.5, pixels.flip(3), pixels)
    if settings.shrink:
        pixels = _shrink(pixels, settings.shrink)
    if settings.rand_augment:
        pixels = _rand_augment(pixels, settings.rand_augment)
    pixels = recoloured(pixels, settings, clip=clip)
    return _erased(pixels, settings.erase) if settings.erase else pixels


def recoloured(pixels: Float[Tensor, "b c h w"], settings: Augment, *, clip: bool = True) -> Float[Tensor, "b c h w"]:
    """The changes that leave everything in its place."""
    if settings.three_augment:
        pixels = torch.stack(
            [_one_of_three(x, *draws) for x, draws in zip(pixels, rows.rand(len(pixels), 2).tolist(), strict=True)]
        )
    if not settings.jitter:
        return pixels
    pixels = _jitter(pixels, settings.jitter)
    return pixels.clamp_(0, 255) if clip else pixels


def windows(images: Sequence[Tensor] | Tensor, size: Sequence[int]) -> Tensor:
    """A part of this size from a random place in each."""
    parts = []
    for image, (down, across) in zip(images, rows.rand(len(images), 2).tolist(), strict=True):
        top, left = int(down * (image.shape[1] - size[0] + 1)), int(across * (image.shape[2] - size[1] + 1))
        parts.append(image[:, top : top + size[0], left : left + size[1]])
    return torch.stack(parts)


def resized_crops(sources: Sequence[ImageSource], preprocessing: Preprocessing) -> Shaped[Tensor, "b c h w"]:
    """Inception's random resized crop: 8% to all of the area, at an aspect of 3/4 to 4/3, in up to ten tries."""

    def cropped(job: tuple[ImageSource, list[list[float]]]) -> Tensor:
        columns, lines = (image := preprocessing.open(job[0])).size
        for area, aspect, across, down in job[1]:
            area, aspect = columns * lines * (0.08 + 0.92 * area), (4 / 3) ** (2 * aspect - 1)
            width, height = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
            if 0 < width <= columns and 0 < height <= lines:
                left, top = int(across * (columns - width + 1)), int(down * (lines - height + 1))
                break
        else:
            width, height = min(columns, round(lines * 4 / 3)), min(lines, round(columns * 4 / 3))
            left, top = (columns - width) // 2, (lines - height) // 2
        # torch's vectorised form of Pillow's resize, which wants the channels last.
        part = to_pixels(image.crop((left, top, left + width, top + height)))[None]
        return F.interpolate(part, (preprocessing.height, preprocessing.width), mode="bicubic", antialias=True)[0]

    return torch.stack(
        decode_all(cropped, list(zip(sources, rows.rand(len(sources), 10, 4).tolist(), strict=True)), preprocessing)
    )


def mix(batch: Batch, settings: Augment, num_classes: int) -> Batch:
    """Mixup or CutMix of each row with the one before it. They turn class indices into probabilities."""
    from torchvision.transforms import v2  # Like timm, it takes seconds to load, which predicting need not wait for.

    kinds = [(v2.MixUp, settings.mixup), (v2.CutMix, settings.cutmix)]
    mixers = [kind(alpha=alpha, num_classes=num_classes) for kind, alpha in kinds if alpha]
    if not mixers or (settings.mix_share < 1 and torch.rand(()) >= settings.mix_share):
        return batch
    return Batch(*v2.RandomChoice(mixers)(*batch))


def _each_seeded(pixels: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """timm draws from the global generators of Python, NumPy and torch. Each image seeds them for itself."""
    seeds, changed = (rows.rand(len(pixels)) * 2**24).long().tolist(), []
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            for image, seed in zip(pixels, seeds, strict=True):
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
                changed.append(change(image))
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
    return torch.stack(changed)


def _rand_augment(pixels: Tensor, magnitude: int) -> Tensor:
    """In DeiT's form: two of fifteen changes, each at even odds, with noise on the magnitude."""
    from timm.data.auto_augment import rand_augment_transform

    options = {"img_mean": (_MEAN,) * pixels.shape[1], "interpolation": Image.Resampling.BICUBIC}
    transform = rand_augment_transform(f"rand-m{magnitude}-mstd0.5-inc1", options)
    return _each_seeded(pixels, lambda image: to_pixels(transform(to_image(image)))).to(pixels.dtype)


def _erased(pixels: Tensor, fraction: float) -> Tensor:
    """The noise has a standard deviation of 1 once it is normalised, so it may leave the scale."""
    from timm.data.random_erasing import RandomErasing

    return _each_seeded((pixels - _MEAN) / _STD, RandomErasing(fraction, mode="pixel", device="cpu")) * _STD + _MEAN


def _shrink(pixels: Tensor, most: float) -> Tensor:
    """Varies size and place as a random crop does, but nothing ever leaves the image."""
    draws = rows.rand(len(pixels), 5)
    chosen = (draws[:, 0] < 0.5).nonzero()[:, 0]
    if not len(chosen):
        return pixels
    images = pixels[chosen]
    scale = 1 - most * draws[chosen, 1:3]
    shift = (1 - scale) * (2 * draws[chosen, 3:] - 1)
    edges = torch.cat([images[:, :, [0, -1]].flatten(2), images[..., [0, -1]].flatten(2)], 2)
    background = edges.median(2).values[..., None, None]  # Stretched or mirrored edges could pass for a defect.
    moved = stretched(images.sub_(background), 1 / scale, -shift / scale, images.shape[2:])
    return pixels.index_copy(0, chosen, moved.add_(background))


def stretched(
    images: Float[Tensor, "b c h w"], scale: Float[Tensor, "b 2"], shift: Float[Tensor, "b 2"], size: Sequence[int]
) -> Float[Tensor, "b c rows columns"]:
    """Reads each image at scale · (x, y) + shift, from -1 to 1, as `grid_sample` would, with zeros outside."""
    x, y = (
        torch.addcmul(shift[:, axis, None], scale[:, axis, None], (2 * torch.arange(count) + 1) / count - 1)
        for axis, count in enumerate(reversed(size))
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), 3)  # `affine_grid` is much slower.
    return F.grid_sample(images, grid, align_corners=False)


def _grey(pixels: Tensor) -> Tensor:
    from torchvision.transforms import v2

    return v2.functional.rgb_to_grayscale(pixels) if pixels.shape[-3] == 3 else pixels


def _jitter(pixels: Tensor, most: float) -> Tensor:
    brightness, contrast, saturation = 1 + most * (2 * rows.rand(3, len(pixels), 1, 1, axis=1) - 1)
    # Each is linear: towards the pixel's grey, the image's mean grey, and black. So one matrix does all three.
    if pixels.shape[1] not in (1, 3):  # Bands have no saturation.
        return brightness[..., None] * pixels.mean((2, 3), keepdim=True).lerp(pixels, contrast[..., None])
    luma = torch.tensor(_LUMA if pixels.shape[1] == 3 else [1.0])
    colours = brightness * contrast * luma.lerp(torch.eye(len(luma)), saturation)
    level = brightness * (1 - contrast) * (pixels.mean((2, 3)) @ luma)[:, None, None]
    planes = pixels.flatten(2)
    changed = torch.baddbmm(level, colours, planes) if len(luma) == 3 else torch.addcmul(level, colours, planes)
    return changed.view(pixels.shape)


def _one_of_three(image: Tensor, which: float, blur: float) -> Tensor:
    """3-Augment, from DeiT III."""
    choice = int(3 * which)
    if choice == 0:
        return _grey(image).expand_as(image)
    if choice == 1:
        return torch.where(image >= 128, 255 - image, image)
    reach = min(6, min(image.shape[1:]) - 1)
    for size in ([2 * reach + 1, 1], [1, 2 * reach + 1]):  # An axis at a time takes a sixth of the work.
        from torchvision.transforms import v2

        image = v2.functional.gaussian_blur(image, size, [0.1 + 1.9 * blur] * 2)
    return image
