"""Copy a plain ViT from transformers or timm into ours.

Layers are found by their order, since transformers renames them between releases. So a copy is a guess, until it has
given the features of the original.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from foveal.models.pretrained.vit import Activation, Architecture, Pooler, ViT

_TRANSFORMERS_TYPES = (
    *("dinov2", "dinov2_with_registers", "vit", "vit_mae", "vit_msn", "deit"),
    *("clip_vision_model", "siglip_vision_model"),
)
# For the start of each name in our attention pooling, SigLIP's.
_SIGLIP_POOLER = {"qkv.": "attention.in_proj_", "proj.": "attention.out_proj.", "norm.": "layernorm."}
_SIGLIP_POOLER |= {"fc1.": "mlp.fc1.", "fc2.": "mlp.fc2."}
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "GELU"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "GELUTanh"), "gelu_tanh"),
    **dict.fromkeys(("quick_gelu", "QuickGELU"), "quick_gelu"),
    "SiLU": "swiglu",
}


def _require(condition: object, lack: str) -> None:
    if not condition:
        raise ValueError(lack)


def convert(model: Any, saved: Architecture | None = None) -> ViT | None:
    """A frozen float32 copy on the model's device, or None if it is no plain ViT. `saved` says how to pool."""
    try:
        shape, weights, blocks = (_from_transformers if hasattr(model, "config") else _from_timm)(model)
        if saved:
            shape = replace(shape, pooler=saved.pooler, late_norm=saved.late_norm)
        if shape.pooler == "dense":
            weights |= {"pooler.weight": model.pooler.dense.weight, "pooler.bias": model.pooler.dense.bias}
        if shape.pooler == "attention":
            weights |= attention_pooler(dict(getattr(model, "vision_model", model).named_parameters()))
        weights |= {f"blocks.{i}.{key}": w for i, block in enumerate(blocks) for key, w in _block(block).items()}
        with torch.device("meta"):
            vit = ViT(shape)
        vit.load_state_dict({key: w.detach().to(torch.float32, copy=True) for key, w in weights.items()}, assign=True)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # Its layers are not where we look.
        return None
    return vit.requires_grad_(False).eval()


def attention_pooler(siglip: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our weights, from those of SigLIP's image tower."""
    names = ((ours + kind, theirs + kind) for ours, theirs in _SIGLIP_POOLER.items() for kind in ("weight", "bias"))
    return {f"pooler.{ours}": siglip[f"head.{theirs}"] for ours, theirs in (("latent", "probe"), *names)}


def _from_transformers(model: Any) -> tuple[Architecture, dict[str, Tensor], Any]:
    config = model.config
    _require(config.model_type in _TRANSFORMERS_TYPES, f"its type is {config.model_type}")
    model = getattr(model, "vision_model", model)
    embeddings, blocks = model.embeddings, next(m for m in model.modules() if isinstance(m, nn.ModuleList))
    pooler: Pooler = "cls" if getattr(model, "pooler", None) is None else "dense"
    if config.model_type.endswith("vision_model"):
        grid, positions = (config.image_size // config.patch_size,) * 2, embeddings.position_embedding.weight
        is_clip = config.model_type.startswith("clip")
        prefix = embeddings.class_embedding[None] if is_clip else positions[:0]
        shape, weights = _stem(embeddings.patch_embedding, prefix, positions, grid, model.post_layernorm, blocks)
        shape = replace(shape, pre_norm=is_clip, late_norm=is_clip, class_token=is_clip)
        weights |= _norm("norm_pre", model.pre_layrnorm) if is_clip else {}
        pooler = "cls" if is_clip else "attention" if model.use_head else "norm_then_mean"
    else:
        kinds = "cls_token", "distillation_token", "register_tokens"
        prefix = torch.cat([getattr(embeddings, kind)[0] for kind in kinds if hasattr(embeddings, kind)])
        patches, positions = embeddings.patch_embeddings, embeddings.position_embeddings[0]
        grid = tuple(side // patch for side, patch in zip(patches.image_size, patches.patch_size, strict=True))
        shape, weights = _stem(patches.projection, prefix, positions, grid, model.layernorm, blocks)
    shape = replace(
        shape,
        num_heads=config.num_attention_heads,
        antialias=config.model_type == "dinov2_with_registers",
        activation=_ACTIVATIONS["SiLU" if getattr(config, "use_swiglu_ffn", False) else config.hidden_act],
        pooler=pooler,
    )
    return shape, weights, blocks


def _from_timm(model: Any) -> tuple[Architecture, dict[str, Tensor], Any]:
    kind = type(model).__name__
    plain = type(model).__module__.startswith("timm.") and kind in ("VisionTransformer", "VisionTransformerDistilled")
    _require(plain, f"it is a {kind}")
    patches = model.patch_embed
    _require(type(patches).__name__ == "PatchEmbed" and isinstance(patches.norm, nn.Identity), "its stem is not plain")
    _require(model.pos_embed is not None, "it has no learned positions")
    _require(model.attn_pool is None, "it pools by attention")
    _require(all(type(block).__name__ == "Block" for block in model.blocks), "its blocks are not plain pre-norm ones")
    tokens = [getattr(model, kind, None) for kind in ("cls_token", "dist_token", "reg_token")]
    prefix = torch.cat([model.pos_embed[0, :0], *(token[0] for token in tokens if token is not None)])
    late_norm = isinstance(model.norm, nn.Identity)
    norm = model.fc_norm if late_norm else model.norm
    shape, weights = _stem(patches.proj, prefix, model.pos_embed[0], patches.grid_size, norm, model.blocks)
    pooler: Pooler = "distilled" if kind.endswith("Distilled") else "cls"
    if model.global_pool == "avg":
        pooler = "mean_then_norm" if late_norm else "norm_then_mean"
    pre_norm = not isinstance(model.norm_pre, nn.Identity)
    shape = replace(
        shape,
        num_heads=model.blocks[0].attn.num_heads,
        antialias=True,
        class_token=model.cls_token is not None,
        pre_norm=pre_norm,
        activation=_ACTIVATIONS[type(model.blocks[0].mlp.act).__name__],
        pooler=pooler,
        late_norm=late_norm,
    )
    return shape, weights | (_norm("norm_pre", model.norm_pre) if pre_norm else {}), model.blocks


def _stem(
    conv: nn.Conv2d, prefix: Tensor, positions: Tensor, grid: Any, norm: Any, blocks: Any
) -> tuple[Architecture, dict[str, Tensor]]:
    """All that lies outside the blocks. Of the prefix, only the first tokens may have positions."""
    dim, channels, side, _ = conv.weight.shape
    _require(conv.kernel_size == conv.stride == (side, side), "its patches overlap or are not square")
    placed, first = len(positions) - grid[0] * grid[1], _block(blocks[0])
    weights = {
        "patch_embed.weight": conv.weight.flatten(1),
        "patch_embed.bias": _bias(conv),
        "prefix": prefix,
        "prefix_positions": torch.cat([positions[:placed], torch.zeros_like(prefix[placed:])]),
        "positions": positions[placed:].unflatten(0, grid),
        **_norm("norm", norm),
    }
    shape = Architecture(
        embed_dim=dim,
        depth=len(blocks),
        hidden_dim=first["fc2.weight"].shape[1],
        patch_size=side,
        in_chans=channels,
        grid=tuple(grid),
        num_prefix=len(prefix),
        layer_scale="scale1" in first,
        eps=norm.eps,
    )
    return shape, weights


def _bias(layer: Any) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _norm(name: str, norm: Any) -> dict[str, Tensor]:
    _require(isinstance(norm, nn.LayerNorm) and norm.weight is not None, f"it normalises by {type(norm).__name__}")
    return {f"{name}.weight": norm.weight, f"{name}.bias": _bias(norm)}


def _block(block: nn.Module) -> dict[str, Tensor]:
    norms = [module for module in block.modules() if isinstance(module, nn.LayerNorm)]
    named = [(name, module) for name, module in block.named_modules() if isinstance(module, nn.Linear)]
    linears = [module for _, module in sorted(named, key=lambda x: not x[0].endswith("q_proj"))]  # CLIP's is third.
    scales = [weight for name, weight in block.named_parameters() if name.endswith(("gamma", "lambda1"))]
    _require(len(norms) == 2 and len(linears) >= 4 and len(scales) in (0, 2), "its blocks have other norms or layers")
    dim = norms[0].normalized_shape[0]
    inputs = 1 if linears[0].out_features == 3 * dim else 3  # timm fuses the queries, keys and values.
    _require(len(linears) - inputs in (3, 4), "its blocks have other layers")
    weights = {**_norm("norm1", norms[0]), **_norm("norm2", norms[1])}
    for kind, read in (("weight", lambda layer: layer.weight), ("bias", _bias)):
        parts = [read(layer) for layer in linears]
        _require(len({part.shape[1:] for part in parts[:-1]}) == 1, "its layers differ in width")
        query, key_value = (parts[0], torch.cat(parts[1:3])) if inputs == 3 else (parts[0][:dim], parts[0][dim:])
        hidden = parts[-2] if len(parts) - inputs == 3 else torch.cat(parts[-3:-1])
        layers = query, key_value, parts[inputs], hidden, parts[-1]
        weights |= {f"{n}.{kind}": w for n, w in zip(("query", "key_value", "proj", "fc1", "fc2"), layers, strict=True)}
    return weights | dict(zip(("scale1", "scale2"), scales, strict=False))
