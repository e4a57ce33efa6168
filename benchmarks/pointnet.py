"""PointNet (Qi, Su, Mo and Guibas, 2017) as a trunk, so that it trains in foveal's loop with the same augmentation."""

from itertools import pairwise

import torch
from torch import Tensor, nn

import foveal
from foveal.types import Encoding, Tokens


def _mlp(*widths: int) -> nn.Sequential:
    layers = ((nn.Linear(a, b, bias=False), nn.BatchNorm1d(b), nn.ReLU(inplace=True)) for a, b in pairwise(widths))
    return nn.Sequential(*(part for layer in layers for part in layer))


def _highest(shared: nn.Module, points: Tensor) -> Tensor:
    return shared(points.flatten(0, 1)).unflatten(0, points.shape[:2]).max(1).values


class PointNet(nn.Module):
    """It reads the coordinates of clouds of one size. `transform` adds the paper's network that turns the input."""

    def __init__(self, *, embed_dim: int = 256, width: int = 1024, transform: bool = False) -> None:
        super().__init__()
        self.shared = _mlp(3, 64, 64, 64, 128, width)
        self.dense = nn.Sequential(_mlp(width, 512), nn.Dropout(0.3), _mlp(512, embed_dim), nn.Dropout(0.3))
        self.looking = _mlp(3, 64, 128, width) if transform else None
        if transform:
            self.turning = nn.Sequential(_mlp(width, 512, 256), nn.Linear(256, 9))
            for parameter in self.turning[1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tokens) -> Encoding:
        points = tokens.coords
        assert tokens.mask is None
        if self.looking is not None:
            turn = self.turning(_highest(self.looking, points)).unflatten(1, (3, 3))
            points = points @ (turn + torch.eye(3, device=points.device))
        return Encoding(self.dense(_highest(self.shared, points))[:, None], tokens)


def register() -> dict[str, object]:
    """Returns the options under which the unused tokenizer costs next to nothing."""
    if "pointnet" not in foveal.list_models():
        foveal.register_trunk("pointnet", PointNet, embed_dim=256)
    return {"tokenizer": "linear"}
