"""The layout of the De-focus authors' checkpoints."""

import math
import re
from typing import Any

from torch import Tensor

from foveal.models.defocus.trunk import tiled_order

# The authors' settings for detection, which differ from the classifier's of the same name.
DETECTION: dict[str, dict[str, Any]] = {
    "defocus_mamba_base": {"delta_scale": 4.57, "rope_scale": 20.0, "tile": (14, 14)},
    "defocus_mamba_large": {"delta_scale": 2.67, "rope_scale": 7.13, "tile": (24, 24)},
}


def is_detector(theirs: dict[str, Tensor]) -> bool:
    return any(key.endswith("patch_embed.projection.weight") for key in theirs)


def renamed(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under our names. Of a detector, only the backbone's are kept."""
    if any(key.startswith("backbone.") for key in theirs):
        theirs = {key.removeprefix("backbone."): x for key, x in theirs.items() if key.startswith("backbone.")}

    def rename(key: str) -> str:
        if key.startswith("patch_embed."):
            return re.sub(r"^patch_embed\.proj(ection)?\.", "tokenizer.proj.", key)
        return key if key.startswith("head") else f"trunk.{key}"

    return {rename(key): value for key, value in theirs.items()}


def sizes(weights: dict[str, Tensor]) -> dict[str, Any]:
    dim, channels, patch, _ = weights["tokenizer.proj.weight"].shape
    inner, states = weights["trunk.blocks.0.mixer.A_log"].shape
    inferred: dict[str, Any] = {
        "embed_dim": dim,
        "in_chans": channels,
        "patch_size": patch,
        "depth": len({key.split(".")[2] for key in weights if key.startswith("trunk.blocks.")}),
        "inner_dim": inner,
        "state_size": states,
        "dt_rank": weights["trunk.blocks.0.mixer.dt_proj.weight"].shape[1],
        "conv_kernel": weights["trunk.blocks.0.mixer.conv1d.weight"].shape[2],
        "rope": "learned" if "trunk.blocks.0.mixer.freq" in weights else "none",
        "class_token": "trunk.cls_token" in weights,
        "pos_embed": "trunk.pos_embed" in weights,
        "num_classes": 0,
    }
    if inferred["pos_embed"]:
        inferred["img_size"] = math.isqrt(weights["trunk.pos_embed"].shape[1]) * patch  # Their images are square.
    if (last := weights.get("head.weight", weights.get("head.2.weight"))) is not None:
        inferred |= {"num_classes": len(last), "head": "linear" if "head.weight" in weights else "mlp"}
        inferred["aux_loss"] = "tokens" if any(key.startswith("head2.") for key in weights) else "none"
    return inferred


def positions_on_grid(table: Tensor, grid: tuple[int, int], tile: tuple[int, int] | None) -> Tensor:
    """They store the position embedding in the order of reading, and we by grid position, so that it can be resized."""
    if table.shape[1] != math.prod(grid):
        return table  # Loading reports the mismatch.
    return (table if tile is None else table[:, tiled_order(grid, tile, table.device).argsort()]).unflatten(1, grid)
