"""A detector's backbone: OWL-ViT, a pretrained ViT, a timm model or a foveal one. Each gives patch features."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, UInt8
from torch import Tensor, nn

from foveal.models.classifier import Classifier
from foveal.models.detector.owl import OwlTower
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.pretrained.fingerprints import unordered_digest

_BATCH_PATCHES = 1600  # On a CPU, enough rows for a matmul to reach full speed.


class PaddedImages(NamedTuple):
    """A batch of images of different sizes, padded at the bottom and right: pixels, or a backbone's patch features."""

    data: UInt8[Tensor, "b height width 3"] | Float[Tensor, "b rows columns channels"]
    grid_sizes: Int[Tensor, "b 2"]  # The rows and columns of patches that each image fills.

    @classmethod
    def of(cls, images: Sequence[Tensor], stride: int = 1) -> "PaddedImages":
        sizes = torch.tensor([image.shape[:2] for image in images])
        rows, columns = sizes.amax(0).tolist()
        data = torch.stack([F.pad(x, (0, 0, 0, columns - x.shape[1], 0, rows - x.shape[0])) for x in images])
        return cls(data, (sizes // stride).to(data.device))

    def to(self, device: torch.device) -> "PaddedImages":
        return PaddedImages(self.data.to(device), self.grid_sizes.to(device))

    def mask(self, rows: int | None = None, columns: int | None = None) -> Tensor:
        """(b, rows, columns): true for a real patch, and false for padding."""
        sizes = self.data.shape[1:3] if rows is None or columns is None else (rows, columns)
        down, across = (
            torch.arange(n, device=self.grid_sizes.device) < self.grid_sizes[:, i, None] for i, n in enumerate(sizes)
        )
        return down[:, :, None] & across[:, None]


class DetectorBackbone(nn.Module):
    """Maps images, (height, width, 3), to their patch features, (rows, columns, channels). It starts frozen."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, spec: dict[str, Any], stride: int, channels: int, cfg: Mapping[str, Any]):
        super().__init__()
        self.net, self.spec, self.stride, self.channels = net.requires_grad_(False).eval(), spec, stride, channels
        for key in ("mean", "std"):
            self.register_buffer(key, 255.0 * torch.tensor(cfg[key])[:, None, None], persistent=False)

    def train(self, mode: bool = True) -> "DetectorBackbone":
        """Stays in eval mode: a detector's batches are too small for BatchNorm, and cached features must stay valid."""
        return super().train(False)

    def normalised(self, pixels: Tensor) -> Tensor:
        """Normalise one image or a batch, and move the channels first."""
        x = pixels.movedim(-1, -3).to(self.mean.dtype)
        if len(self.mean) == 1:
            red, green, blue = x.split(1, -3)
            x = 0.299 * red + 0.587 * green + 0.114 * blue
        return (x - self.mean) / self.std

    def patch_features(
        self, images: Float[Tensor, "b c h w"], real: Tensor | None = None
    ) -> Float[Tensor, "b rows columns d"]:
        """`real` (b, rows, columns) says which patches OWL-ViT reads. Other backbones read the padding too."""
        net: Any = self.net
        if isinstance(net, OwlTower):
            output, grid = net(images, real), net.vit.grid_of(images)
            parts = [output.embeddings, output.boxes, output.shift[..., None], output.scale[..., None]]
            second = [net.second(images * self.std + self.mean, grid, real)] if net.second else []
            return torch.cat(second + parts, 2).unflatten(1, grid)
        if isinstance(net, Classifier):
            tokens = net.encode(images).tokens
            return tokens.features.unflatten(1, tokens.grid)
        maps = net(images)
        if isinstance(maps, Tensor):
            return maps.permute(0, 2, 3, 1)
        return maps[-1] if str(getattr(net, "output_fmt", "")).endswith("NHWC") else maps[-1].permute(0, 2, 3, 1)

    def forward(self, images: Sequence[UInt8[Tensor, "height width 3"]], min_sides: Sequence[int]) -> list[Tensor]:
        """Patch features. Each image is zero-padded to at least its `min_sides`, so the batch cannot affect them."""
        by_size: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (image, min_side) in enumerate(zip(images, min_sides, strict=True)):
            by_size[tuple(max(side, self.round_to_stride(min_side)) for side in image.shape[:2])].append(index)
        found = {}
        for (height, width), members in by_size.items():
            count = max(1, _BATCH_PATCHES * self.stride**2 // (height * width)) if self.mean.is_cpu else len(members)
            for part in (members[start : start + count] for start in range(0, len(members), count)):
                own = [self.normalised(images[index].to(self.mean.device)) for index in part]
                features = self.patch_features(
                    torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in own])
                )
                for index, x, grid in zip(part, own, features, strict=True):
                    found[index] = grid[: x.shape[1] // self.stride, : x.shape[2] // self.stride]
        return [found[index] for index in range(len(images))]

    def forward_padded(self, images: PaddedImages, min_side: int) -> PaddedImages:
        """Like `forward`, but in one pass over a padded batch, whose sizes are never read back from the device.

        Unless this is OWL-ViT, the batch must fit in a square of `min_side`.
        """
        rows, columns = (side // self.stride for side in images.data.shape[1:3])
        real, x = images.mask(rows, columns), self.normalised(images.data)
        if self.is_owl:
            return images._replace(data=self.patch_features(x, real).where(real[..., None], 0))
        inside = images._replace(grid_sizes=images.grid_sizes * self.stride).mask()
        side = self.round_to_stride(min_side)
        x = F.pad(x.where(inside[:, None], 0), (0, side - x.shape[3], 0, side - x.shape[2]))
        return images._replace(data=self.patch_features(x)[:, :rows, :columns].where(real[..., None], 0))

    def round_to_stride(self, side: int) -> int:
        return round(side / self.stride) * self.stride

    def digest(self) -> str:
        """A hash of every weight, and of the settings that affect the features."""
        vit = getattr(getattr(self.net, "trunk", self.net), "vit", None)
        architecture = getattr(self.net, "pretrained_cfg", {}).get("architecture")
        use = [self.stride, self.mean.tolist(), self.std.tolist(), architecture]
        if isinstance(self.net, AdaptedModel):
            use, weights = [*use, self.net.trunk.vit.fingerprint()], self.net.own_state()
        else:
            use, weights = [*use, vit and [vit.shape.num_heads, vit.shape.activation]], self.net.state_dict()
        return unordered_digest(weights.values(), json.dumps(use))

    def fingerprint(self) -> str:
        """A quick hash of a sample of every tensor. Folders that were saved without a `digest` have only this."""
        digest = hashlib.sha256(
            json.dumps(
                [self.stride, self.mean.tolist(), self.std.tolist(), self.spec.get("model")], sort_keys=True
            ).encode()
        )
        for _, weight in sorted(self.net.state_dict().items()):
            sample = weight.flatten()[:: max(1, weight.numel() // 1009)]
            digest.update(sample.to("cpu", torch.float32).numpy().tobytes())
        return digest.hexdigest()[:16]

    def has_changed(self) -> bool:
        """Whether the weights have changed since the backbone was opened."""
        spec = self.spec
        return self.fingerprint() != spec["fingerprint"] or ("digest" in spec and self.digest() != spec["digest"])

    def settings_key(self) -> str:
        """What decides the features, beside the layers and their weights."""
        return json.dumps([self.fingerprint(), self.spec.get("backbone")], sort_keys=True)

    @property
    def is_owl(self) -> bool:
        return self.spec["kind"] == "owl"

    @property
    def name(self) -> str:
        """As --backbone would give it."""
        return "+".join(part["name"] for part in (self.spec, self.spec.get("second")) if part)

    @property
    def second_channels(self) -> int:
        """How many of the channels, from the first on, are those of OWL-ViT's second backbone."""
        return self.spec.get("second", {}).get("channels", 0)

    @property
    def max_grid_size(self) -> int | None:
        """The maximum number of patches along a side, if there is one."""
        return self.net.vit.shape.grid[0] if isinstance(self.net, OwlTower) else None
