"""A frozen backbone that reads tiles, under aggregators that read all their patches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.backbone_model import BackboneModel
from foveal.models.classifier import Classifier
from foveal.models.options import checked_classes, split_options
from foveal.models.tiles.aggregators import AGGREGATORS, TopKProbe
from foveal.models.tiles.selector import TileSelector
from foveal.types import Tokens

PROBE = "topk"
# For --model: the aggregators that are trained beside the probe. bixt alone also names a model of whole images.
TILE_MODELS = {"tiles": tuple(AGGREGATORS), PROBE: (), **{name: (name,) for name in AGGREGATORS}}

# Each patch is averaged with a view this many times smaller, since a sign that one scale misses may show at the next.
CONTEXT = 2

_MAX_TOP = 4096
_HALF_RANGE = 6e4


class _Head(nn.Module):
    chosen: Tensor
    calibration: tuple[float, ...] = ()  # A factor for the logits, and then an offset for each.

    def __init__(self, width: int, num_classes: int, names: Sequence[str], top: int | None) -> None:
        super().__init__()
        self.probe, self.selector = TopKProbe(width, num_classes, top), TileSelector(width)
        self.aggregators = nn.ModuleDict({name: AGGREGATORS[name](width, num_classes) for name in names})
        self.register_buffer("chosen", torch.tensor(0))  # It changes from epoch to epoch, with the weights.

    def forward(self, features: Tensor, coords: Tensor, mask: Tensor | None, names: Sequence[str]) -> Tensor:
        probe, features = self.probe, features.to(self.probe.weight.dtype)
        mask = torch.ones_like(features[..., 0], dtype=torch.bool) if mask is None else mask
        logits, tokens = probe(features), Tokens(F.layer_norm(features, features.shape[2:]), mask, coords)
        found = (probe.pool(logits, mask) if x == PROBE else self.aggregators[x](tokens, logits, probe) for x in names)
        logits = torch.stack(list(found), 1)
        return logits * self.calibration[0] + logits.new_tensor(self.calibration[1:]) if self.calibration else logits


class TileClassifier(BackboneModel):
    """`encode` reads tiles, and `forward` their patches.

    Args:
        scale: The fraction of its own resolution at which an image is read.
        blank: A tile whose levels, from 0 to 255, span no more than this is not read.
        aggregators: Those beside the probe.
        top: How many patches the probe pools; None for all.
        calibration: A factor for the logits, and then an offset for each class.
    """

    task, kind = "classify", "tiles"

    def __init__(
        self,
        tower: Classifier,
        num_classes: int,
        /,
        *,
        scale: float = 1.0,
        blank: float = 0.0,
        aggregators: tuple[str, ...] = (),
        top: int | None = None,
        calibration: tuple[float, ...] = (),
    ) -> None:
        tower.require_grid("reading in tiles")
        if not (2**-8 <= scale <= 4 and set(aggregators) <= AGGREGATORS.keys() and (top is None or 0 < top < _MAX_TOP)):
            raise ConfigError(
                f"No model reads tiles at scale {scale}, with the aggregators {aggregators} and top {top}."
            )
        if len(calibration) not in (0, 1 + num_classes):
            raise ConfigError(f"calibration needs a factor and {num_classes} offsets; got {len(calibration)} numbers.")
        super().__init__(tower, {"num_classes": num_classes, "aggregators": list(aggregators)})
        self.num_classes, self.stride, self.scale, self.blank = num_classes, tower.stride, scale, blank
        self.names = PROBE, *aggregators
        self.head = _Head(tower.num_features, num_classes, aggregators, top).to(next(tower.parameters()))
        self.head.calibration = calibration

    @property
    def aggregator(self) -> str:
        """The name of the one that answers."""
        return self.names[int(self.head.chosen)]

    @aggregator.setter
    def aggregator(self, name: str) -> None:
        self.head.chosen.fill_(self.names.index(name))

    def describe(self) -> dict[str, Any]:
        fitted = {"top": self.head.probe.top, "calibration": self.head.calibration}
        return self._spec | {"scale": self.scale, "blank": self.blank} | fitted

    def train(self, mode: bool = True) -> "TileClassifier":
        super().train(mode)
        self.tower.eval()
        return self

    def encode(self, tiles: Float[Tensor, "b c h w"]) -> Float[Tensor, "b patches d"]:
        """Row by row, within the range of float16, in which they are kept."""
        return self.tower.encode(tiles).tokens.features.clamp(-_HALF_RANGE, _HALF_RANGE)

    def forward(
        self,
        features: Float[Tensor, "b n d"],
        coords: Float[Tensor, "b n 2"],
        mask: Bool[Tensor, "b n"] | None = None,
        names: Sequence[str] | None = None,
    ) -> Tensor:
        """Logits (b, classes); or (b, names, classes), by each of these aggregators.

        `coords` are each patch's y and x, as fractions of the image.
        """
        logits = self.head(features, coords, mask, names or [self.aggregator])
        return logits if names else logits[:, 0]


def build_tile_classifier(tower: Classifier, spec: Mapping[str, Any]) -> TileClassifier:
    options = {key: value for key, value in spec.items() if key != "num_classes"}
    count = checked_classes(spec["num_classes"], {"embed_dim": tower.embed_dim})
    return TileClassifier(tower, count, **split_options("the model of tiles", options, TileClassifier)[0])
