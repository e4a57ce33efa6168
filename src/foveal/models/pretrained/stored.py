"""Our ViT straight from a checkpoint's tensors, which spares the seconds that transformers or timm take to import.

It is a guess from their names. So it serves only to open a backbone again, where a fingerprint tells if it is right.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from foveal.models.pretrained.convert import attention_pooler
from foveal.models.pretrained.vit import Architecture, ViT

# For each of our layers, the names that it may have in a checkpoint. Several in a tuple are concatenated.
_BLOCK: dict[str, list[tuple[str, ...]]] = {
    "norm1": [("norm1",), ("layernorm_before",), ("layer_norm1",)],
    "norm2": [("norm2",), ("layernorm_after",), ("layer_norm2",)],
    "qkv": [
        ("attn.qkv",),
        tuple(f"attention.attention.{x}" for x in ("query", "key", "value")),
        tuple(f"self_attn.{x}_proj" for x in "qkv"),
    ],
    "proj": [("attn.proj",), ("attention.output.dense",), ("self_attn.out_proj",)],
    "fc1": [("mlp.fc1",), ("intermediate.dense",)],
    "fc2": [("mlp.fc2",), ("output.dense",)],
}
_PREFIX = "cls_token", "distillation_token", "dist_token", "register_tokens", "reg_token"


def from_stored(stored: Mapping[str, Tensor], shape: Architecture, *, copy: bool = True) -> ViT | None:
    """Frozen, in float32. None if the names are not those of timm's ViT, or transformers' ViT, DINOv2 or SigLIP."""
    try:
        weights = _renamed({_bare(key): x for key, x in stored.items()}, shape)
        with torch.device("meta"):
            vit = ViT(shape)
        vit.load_state_dict({key: x.to(torch.float32, copy=copy) for key, x in weights.items()}, assign=True)
    except (LookupError, RuntimeError, StopIteration, ValueError):
        return None
    return vit.requires_grad_(False).eval()


def _bare(key: str) -> str:
    for start in ("vit.", "deit.", "dinov2.", "dinov2_with_registers.", "vision_model.", "embeddings."):
        key = key.removeprefix(start)
    return key.replace("encoder.layer.", "blocks.").replace("encoder.layers.", "blocks.")


def _renamed(stored: Mapping[str, Tensor], shape: Architecture) -> dict[str, Tensor]:
    def first(*names: str) -> Tensor:
        return next(stored[name] for name in names if name in stored)

    positions = first("position_embeddings", "pos_embed", "position_embedding.weight").flatten(0, -2)
    prefix = torch.cat([positions[:0], *(stored[name][0] for name in _PREFIX if name in stored)])
    placed = len(positions) - shape.grid[0] * shape.grid[1]
    found = {"prefix": prefix, "positions": positions[placed:].unflatten(0, shape.grid)}
    found["prefix_positions"] = torch.cat([positions[:placed], torch.zeros_like(prefix[placed:])])
    for kind in ("weight", "bias"):
        patches = first(f"patch_embeddings.projection.{kind}", f"patch_embed.proj.{kind}", f"patch_embedding.{kind}")
        found[f"patch_embed.{kind}"] = patches.flatten(1) if kind == "weight" else patches
        found[f"norm.{kind}"] = first(f"layernorm.{kind}", f"norm.{kind}", f"fc_norm.{kind}", f"post_layernorm.{kind}")
        found |= {f"pooler.{kind}": stored[f"pooler.dense.{kind}"]} if shape.pooler == "dense" else {}
        for at in (f"blocks.{index}." for index in range(shape.depth)):
            for ours, spellings in _BLOCK.items():
                names = next(names for names in spellings if f"{at}{names[0]}.{kind}" in stored)
                parts = [stored[f"{at}{name}.{kind}"] for name in names]
                found[f"{at}{ours}.{kind}"] = torch.cat(parts) if len(parts) > 1 else parts[0]
            fused = found.pop(f"{at}qkv.{kind}").tensor_split([shape.embed_dim])
            found[f"{at}query.{kind}"], found[f"{at}key_value.{kind}"] = fused
            for n in (1, 2) if shape.layer_scale else ():
                found[f"{at}scale{n}"] = first(f"{at}layer_scale{n}.lambda1", f"{at}ls{n}.gamma")
    return found | (attention_pooler(stored) if shape.pooler == "attention" else {})
