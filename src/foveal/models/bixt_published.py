"""The layout of the BiXT authors' checkpoints."""

import re
from typing import Any

from torch import Tensor

_CROSS, _SELF = r"^(blocks\.\d+)\.cross_attention_latents_token\.", r"^(blocks\.\d+)\.self_attention_latents\."
POSITIONS = "fourier_pos_encode.pos"

# Their names and ours. The first match wins.
_RENAMES = [
    (r"^latents$", "trunk.latents"),
    (r"^fourier_pos_encode\.token_projection\.", "tokenizer.position."),
    (r"^patch_embed\.proj\.(?=weight|bias)", "tokenizer.embed.proj."),
    *(
        (side + re.escape(theirs) + r"\.", rf"trunk.\1.{ours}.")
        for side, theirs, ours in [
            (_CROSS, "norm1_lat", "cross.norm_latents"),
            (_CROSS, "norm1_pat", "cross.norm_tokens"),
            (_CROSS, "attn.rv_latents", "cross.attn.rv_latents"),
            (_CROSS, "attn.rv_patches", "cross.attn.rv_tokens"),
            (_CROSS, "attn.proj_lat", "cross.attn.proj_latents"),
            (_CROSS, "attn.proj_pat", "cross.attn.proj_tokens"),
            (_CROSS, "attn.r_latents", "cross.q"),
            (_CROSS, "ls1_lat", "cross.residual"),
            (_CROSS, "ls1_pat", "cross.residual_tokens"),
            (_CROSS, "norm2_lat", "cross_ffn.norm"),
            (_CROSS, "mlp_lat", "cross_ffn"),
            (_CROSS, "ls2_lat", "cross_ffn.residual"),
            (_CROSS, "norm2_pat", "cross.token_ffn.norm"),
            (_CROSS, "mlp_pat", "cross.token_ffn"),
            (_CROSS, "ls2_pat", "cross.token_ffn.residual"),
            (_SELF, "norm1", "self_attn.norm"),
            (_SELF, "attn", "self_attn"),
            (_SELF, "ls1", "self_attn.residual"),
            (_SELF, "norm2", "self_ffn.norm"),
            (_SELF, "mlp", "self_ffn"),
            (_SELF, "ls2", "self_ffn.residual"),
        ]
    ),
]


def renamed(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    def rename(key: str) -> str:
        if stage := re.fullmatch(r"patch_embed\.proj\.(\d+)\.([01])\.(\w+)", key):
            return f"tokenizer.embed.{int(stage[1]) // 2 * 3 + int(stage[2])}.{stage[3]}"
        return next((re.sub(old, new, key) for old, new in _RENAMES if re.match(old, key)), key)

    weights = {rename(key): value for key, value in theirs.items()}
    weights["tokenizer.position.weight"] = weights["tokenizer.position.weight"].flatten(1)  # Theirs is a 1×1 conv.
    for block in [key.removesuffix("q.weight") for key in weights if key.endswith(".cross.q.weight")]:
        for part in ("weight", "bias"):  # A one-sided layer is ordinary cross-attention.
            weights[f"{block}kv.{part}"] = weights.pop(f"{block}attn.rv_tokens.{part}")
            weights[f"{block}proj.{part}"] = weights.pop(f"{block}attn.proj_latents.{part}")
    return weights


def sizes(weights: dict[str, Tensor]) -> dict[str, Any]:
    _, num_latents, dim = weights["trunk.latents"].shape
    depth = len({key.split(".")[2] for key in weights if key.startswith("trunk.blocks.")})
    sizes = {
        "embed_dim": dim,
        "num_latents": num_latents,
        "depth": depth,
        "mlp_ratio": len(weights["trunk.blocks.0.self_ffn.fc1.weight"]) / dim,
        "init_values": 1e-5 if "trunk.blocks.0.self_ffn.residual.gamma" in weights else None,
        "dense": f"trunk.blocks.{depth - 1}.cross.q.weight" not in weights,
        "refine": False,
        "num_classes": len(weights["head.weight"]) if "head.weight" in weights else 0,
    }
    if (patches := weights.get("tokenizer.embed.proj.weight")) is not None:
        return {**sizes, "tokenizer": "patch", "in_chans": patches.shape[1], "patch_size": patches.shape[2]}
    stages = sum(key.endswith("running_mean") for key in weights)
    return {**sizes, "tokenizer": "conv", "in_chans": weights["tokenizer.embed.0.weight"].shape[1], "stride": 2**stages}
