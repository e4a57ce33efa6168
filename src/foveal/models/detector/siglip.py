"""A detector's second backbone: SigLIP's image tower (Zhai et al., 2023), with a token for each patch of OWL-ViT's.

One pass serves every box and every example. A pass for each box's crop tells mixed products apart better, and other
things no better, in several times as long: see benchmarks/find_crops.py.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.errors import ModelError
from foveal.models.detector.catalogue import DEFAULT_SECOND
from foveal.models.pretrained.hub import Repository
from foveal.models.pretrained.stored import from_stored
from foveal.models.pretrained.vit import Architecture, ViT

_ACTIVATIONS: dict[str, Any] = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}
_POSITIONS = "embeddings.position_embedding.weight"


class SiglipTower(nn.Module):
    def __init__(self, vit: ViT) -> None:
        super().__init__()
        self.vit = vit

    def forward(
        self, pixels: Float[Tensor, "b 3 h w"], grid: tuple[int, int], real: Bool[Tensor, "b rows columns"] | None
    ) -> Float[Tensor, "b n d"]:
        """`pixels` are from 0 to 255. In a padded batch, `real` marks the patches that each image fills."""
        vit, side = self.vit, self.vit.shape.patch_size
        images = F.interpolate(pixels, (grid[0] * side, grid[1] * side), mode="bilinear") / 127.5 - 1
        sizes: Any = grid if real is None else (real[:, :, :1].sum(1, True), real[:, :1].sum(2, True))
        down, across = (_stretched(*x, vit.positions) for x in zip(grid, sizes, vit.shape.grid, strict=True))
        rows = (down @ vit.positions.flatten(1)).unflatten(2, vit.positions.shape[1:])
        x = vit.embed(images, positions=across[:, None] @ rows)
        bias = None if real is None else torch.where(real.flatten(1), 0.0, -torch.inf)[:, None, None]
        for block in vit.blocks:
            x = block(x, x, bias=bias)
        # A few large channels would decide every cosine. The root tames them, and needs no statistics of the data.
        x = vit.norm(x)
        return x / (x.abs() + 0.01).sqrt()


def _stretched(count: int, size: int | Tensor, stored: int, like: Tensor) -> Float[Tensor, "b count stored"]:
    """The weights that interpolate `stored` positions linearly to `size`, which may differ within a batch."""
    at = (torch.arange(count, device=like.device)[None, :, None] + 0.5) * stored / size - 0.5
    return (1 - (at.clamp(0, stored - 1) - torch.arange(stored, device=like.device)).abs()).relu().to(like.dtype)


def is_siglip(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ("siglip", "siglip_vision_model")


def open_siglip(files: Repository) -> SiglipTower:
    """Frozen, in float32. The file is read by its key names, which spares the import of transformers."""
    if not is_siglip(config := files.config()):
        raise ModelError(f"The second backbone must be a SigLIP, such as {DEFAULT_SECOND}, and {files.name} is none.")
    stored = {key.removeprefix("vision_model."): x for key, x in files.weights().items()}
    with files.loading():
        vision = config.get("vision_config") or config
        dim, _, side, _ = stored["embeddings.patch_embedding.weight"].shape
        shape = Architecture(
            embed_dim=dim,
            depth=sum(key.startswith("encoder.") and key.endswith("fc1.weight") for key in stored),
            num_heads=vision.get("num_attention_heads", 12),
            hidden_dim=len(stored["encoder.layers.0.mlp.fc1.weight"]),
            patch_size=side,
            grid=(round(len(stored[_POSITIONS]) ** 0.5),) * 2,
            class_token=False,
            num_prefix=0,
            layer_scale=False,
            activation=_ACTIVATIONS[vision.get("hidden_act", "gelu_pytorch_tanh")],
            eps=vision.get("layer_norm_eps", 1e-6),
            pooler="norm_then_mean",
        )
        if (
            shape.depth != vision.get("num_hidden_layers", 12)
            or (vit := from_stored(stored, shape, copy=False)) is None
        ):
            raise ValueError("its weights are not those that its config.json describes")
    return SiglipTower(vit).eval()
