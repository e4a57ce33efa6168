"""From a segmenter's coarse logits to a class for each pixel of the original image."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from foveal.data.modalities.images.masks import MaskSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.models.segmenter import Segmenter
from foveal.parallel import world
from foveal.tasks.segment.metrics import ConfusionMatrix

_BAND_LOGITS = 2**22  # At a time. All those of a 4K image in 150 classes would take 5 GB.
_BATCH_PIXELS = 2**19


@torch.no_grad()
def coarse_logits(model: Segmenter, inputs: Tensor, layers: Tensor | None = None) -> Tensor:
    like = next(model.parameters())
    return model.coarse(inputs.to(like), None if layers is None else layers.to(like).unbind(1))


def bands(
    model: Segmenter, coarse: Float[Tensor, "classes h w"], preprocessing: Preprocessing, size: Sequence[int]
) -> Iterator[tuple[slice, Float[Tensor, "pixels classes"]]]:
    """The logits at each pixel of an original of this size, some rows at a time."""
    top, left, height, width = preprocessing.placement(*size)

    def centres(count: int, start: int, extent: int, side: int) -> Tensor:
        return 2 * (start + (torch.arange(count, device=coarse.device) + 0.5) * extent / count) / side - 1

    ys, xs = centres(size[0], top, height, preprocessing.height), centres(size[1], left, width, preprocessing.width)
    step, coarse = max(1, _BAND_LOGITS // (size[1] * len(coarse))), coarse.contiguous()
    for rows in (slice(start, start + step) for start in range(0, size[0], step)):
        points = torch.stack(torch.meshgrid(xs, ys[rows], indexing="xy"), 2).flatten(0, 1)
        yield rows, model.sampled(coarse[None], points[None], (preprocessing.height, preprocessing.width))[0]


def mask_of(model: Segmenter, coarse: Tensor, preprocessing: Preprocessing, size: Sequence[int]) -> np.ndarray:
    mask = np.empty(size, np.int16)
    for rows, logits in bands(model, coarse, preprocessing, size):
        mask[rows] = logits.max(1).indices.view(-1, size[1]).cpu()
    return mask


def each_coarse(model: Segmenter, images: MaskSet, indices: Tensor) -> Iterator[tuple[int, Tensor]]:
    preprocessing = images.preprocessing
    for batch in (
        indices.split(max(1, _BATCH_PIXELS // (preprocessing.height * preprocessing.width))) if len(indices) else ()
    ):
        layers = None if images.layers is None else images.layers[batch]
        yield from zip(
            batch.tolist(), coarse_logits(model, preprocessing.normalise(images.pixels(batch)), layers), strict=True
        )


def confusion_matrix(model: Segmenter, images: MaskSet, advance: Callable[[], None]) -> ConfusionMatrix:
    """Against each mask at its own size."""
    found = ConfusionMatrix(images.legend.classes)
    for index, coarse in each_coarse(model, images, torch.arange(len(images))[world.current().part(len(images))]):
        targets = torch.from_numpy(images.mask(index)).to(coarse.device)
        predicted = torch.empty_like(targets)
        for rows, logits in bands(model, coarse, images.preprocessing, targets.shape):
            predicted[rows] = logits.max(1).indices.view(-1, targets.shape[1])
            found.add_loss(logits, targets[rows].flatten())
        found.add(index, predicted.cpu(), targets.cpu())
        advance()
    return found
