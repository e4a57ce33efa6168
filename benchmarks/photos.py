"""Small sets of photos in memory, and a plain training loop, for the experiments that follow a paper's own recipe."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.ops import box_iou

from foveal.config import Optim
from foveal.engine.optimizers import learning_rate

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Photos(NamedTuple):
    pixels: Tensor  # (n, 3, side, side), normalised.
    targets: Tensor

    @classmethod
    def read(cls, labelled: Sequence[tuple[Path, int]], side: int) -> "Photos":
        """The central square of each."""
        squares = [ImageOps.fit(Image.open(path).convert("RGB"), (side, side)) for path, _ in labelled]
        pixels = torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2) / 255
        return cls((pixels - MEAN) / STD, torch.tensor([target for _, target in labelled]))

    def __getitem__(self, chosen: Any) -> "Photos":
        return Photos(*(x[chosen] for x in self))


def cropped(pixels: Tensor, side: int, least_area: float, *, mirror: bool = True) -> Tensor:
    """A random resized crop, by default mirrored half the time."""
    count = len(pixels)
    area, ratio = torch.empty(count).uniform_(least_area, 1), (4 / 3) ** torch.empty(count).uniform_(-1, 1)
    sizes = torch.stack([area * ratio, area / ratio], 1).sqrt().clamp(max=1)
    shifts = (1 - sizes) * torch.empty(count, 2).uniform_(-1, 1)
    sizes[:, 0] *= 2 * torch.randint(2, (count,)) - 1 if mirror else 1
    grid = F.affine_grid(torch.cat([sizes.diag_embed(), shifts[..., None]], 2), [count, 3, side, side], False)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def fit(
    model: Any,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Tensor, float], Tensor],
    *,
    count: int,
    epochs: float,
    batch: int,
    rate: float,
) -> None:
    """`loss` takes a batch's indices and the fraction that is done. A group's "share" multiplies the rate."""
    orders = torch.cat([torch.randperm(count) for _ in range(math.ceil(epochs))])
    batches = orders[: int(epochs * count) // batch * batch].view(-1, batch)
    model.train()
    for step, indices in enumerate(batches):
        done = (step + 0.5) / len(batches)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(done, rate * group["share"], Optim(warmup=0.1))
        loss(indices, done).backward()
        torch.nn.utils.clip_grad_norm_([p for x in optimizer.param_groups for p in x["params"]], 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


@torch.no_grad()
def accuracy(model: Any, photos: Photos, side: int) -> float:
    parts = (F.interpolate(part, side, mode="bilinear", antialias=True) for part in photos.pixels.split(32))
    return 100 * (torch.cat([model(part).argmax(1) for part in parts]) == photos.targets).float().mean().item()


def ap50(found: list[dict[str, Tensor]], truths: list[Tensor]) -> float:
    """Over all points, as in VOC since 2010."""
    ranked = []
    for own, truth in zip(found, truths, strict=True):
        free = torch.ones(len(truth) + 1, dtype=torch.bool)
        for score, overlaps in zip(own["scores"], F.pad(box_iou(own["boxes"], truth), (0, 1)), strict=True):
            best, at = overlaps.max(0)
            ranked.append((-float(score), hit := bool(best >= 0.5 and free[at])))
            free[at] &= not hit
    hits = torch.tensor([hit for _, hit in sorted(ranked)] or [False])
    precision = (hits.cumsum(0) / torch.arange(1, len(hits) + 1)).flip(0).cummax(0).values.flip(0)
    return 100 * float(precision[hits].sum()) / sum(map(len, truths))
