"""A class for each pixel, from the tokens of any image model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.errors import ConfigError
from foveal.models.backbone_model import BackboneModel
from foveal.models.build import build, can_be_dense
from foveal.models.classifier import Classifier
from foveal.models.image_tokens import check_images, padded, rounded_up
from foveal.models.options import checked_classes, split_options
from foveal.nn.decoders import LinearDecoder, PyramidDecoder


class Segmenter(BackboneModel):
    """Made by `foveal.create_model` with the task segment.

    Args:
        head: One linear layer on the last tokens, or a feature pyramid.
        head_width: The pyramid's channels. Default: 48 to 256, by the classes.
        detail: Let the pyramid see the pixels too.
        residual: Let the pyramid correct a linear head's logits, so that it can start as a linear probe.
    """

    task = "segment"

    def __init__(
        self,
        tower: Classifier,
        num_classes: int,
        /,
        *,
        head: Literal["linear", "fpn"] = "fpn",
        head_width: int | None = None,
        detail: bool = True,
        residual: bool = False,
    ) -> None:
        tower.require_grid("segmentation")
        width = min(256, max(48, 16 * -(-num_classes // 8))) if head_width is None else head_width
        super().__init__(tower, {"num_classes": num_classes, "head": head, "head_width": width, "detail": detail})
        self._spec |= {"residual": True} if residual else {}
        self.num_classes, self.stride = num_classes, tower.stride
        self.legend: dict[str, Any] | None = None  # Of the folder that it came from, for `foveal.save`.
        self.tiling: dict[str, Any] | None = None  # Likewise, if it reads images in tiles.
        self.head: Any = LinearDecoder(tower.num_features, num_classes)
        if head == "fpn":
            sizes = {"stride": tower.stride, "width": width, "detail_chans": tower.in_chans * detail}
            self.head = PyramidDecoder(tower.num_features, num_classes, residual=residual, **sizes)
        self.head.to(next(tower.parameters()))

    def forward(
        self,
        images: Float[Tensor, "b c h w"],
        *,
        places: Float[Tensor, "b p 2"] | None = None,
        layers: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """Logits (b, classes, h, w); or (b, p, classes) at `places`, whose x and y run from -1 to 1 over the image.

        `layers` are what `encode` gave for these images, to save a frozen backbone the work.
        """
        coarse = self.coarse(images, layers)
        if places is not None:
            return self.sampled(coarse, places, images.shape[2:])
        whole = [rounded_up(side, self.stride) for side in images.shape[2:]]
        return F.interpolate(coarse, whole, mode="bilinear").narrow(2, 0, images.shape[2]).narrow(3, 0, images.shape[3])

    def encode(self, images: Float[Tensor, "b c h w"]) -> list[Float[Tensor, "b n d"]]:
        """The tokens of evenly spaced layers, the last one last."""
        depth = self.tower.depth
        earlier = [max(0, depth * tap // self.head.taps - 1) for tap in range(1, self.head.taps)]
        encoding = self.tower.encode(padded(images, self.stride, self.stride), earlier if depth else ())
        last = encoding.tokens.features
        return [*(encoding.layers or [last] * len(earlier)), last]

    def coarse(self, images: Tensor, layers: Sequence[Tensor] | None = None) -> Float[Tensor, "b classes rows columns"]:
        """Logits at the head's own stride. They cover the image, padded to whole tokens."""
        check_images(images, self.tower.in_chans)
        images = padded(images, self.stride, self.stride)
        grid = images.shape[2] // self.stride, images.shape[3] // self.stride
        return self.head(self.encode(images) if layers is None else layers, grid, images)

    def sampled(
        self, coarse: Tensor, places: Float[Tensor, "b p 2"], size: Sequence[int]
    ) -> Float[Tensor, "b p classes"]:
        fractions = [side / rounded_up(side, self.stride) for side in size]
        x, y = ((places[..., axis] + 1) * fractions[1 - axis] - 1 for axis in range(2))
        grid = torch.stack([x, y], 2)[:, None].float()
        return F.grid_sample(coarse.float(), grid, padding_mode="border", align_corners=False)[:, :, 0].mT


def made_dense(tower: Classifier) -> Classifier:
    """A BiXT classifier loses its one-sided last layer, as in the paper."""
    spec = tower.describe()
    if not can_be_dense(spec.get("trunk", "")) or spec["options"]["dense"]:
        return tower
    if (depth := spec["options"]["depth"]) < 2:
        raise ConfigError("A classifier of one layer has never updated its tokens. Leave out --init.")
    dense = build({**spec, "options": {**spec["options"], "depth": depth - 1, "dense": True}})
    dense.load_state_dict(tower.state_dict(), strict=False)
    dense.pretrained_cfg = tower.pretrained_cfg
    return dense


def build_segmenter(tower: Classifier, spec: Mapping[str, Any]) -> Segmenter:
    options = {key: value for key, value in spec.items() if key != "num_classes"}
    count = checked_classes(spec["num_classes"], {"embed_dim": tower.embed_dim})
    return Segmenter(tower, count, **split_options("the segmenter", options, Segmenter)[0])
