"""Copy a ViT from transformers or timm into ours, or say why it is not a plain ViT.

Layers are found by their order, since transformers renames them between releases. A trial of each block against the
original makes sure that nothing was mistaken or missed.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from foveal.errors import ModelError
from foveal.models.base import evaluating
from foveal.models.pretrained.vit import Activation, Architecture, ViT

TRANSFORMERS_TYPES = ("dinov2", "dinov2_with_registers", "vit", "vit_mae", "deit")
SUPPORTED = (
    f"Use a plain ViT: a transformers model of type {', '.join(TRANSFORMERS_TYPES)}, or a timm VisionTransformer."
)
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "GELU"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "GELUTanh"), "gelu_tanh"),
    **dict.fromkeys(("quick_gelu", "QuickGELU"), "quick_gelu"),
    "SiLU": "swiglu",
}


class _Unsupported(Exception):
    pass


def _require(condition: object, lack: str) -> None:
    if not condition:
        raise _Unsupported(lack)


def convert(model: nn.Module, name: str) -> ViT:
    """A frozen float32 copy, on the model's device. The model itself is left as it was."""
    try:
        if hasattr(getattr(model, "config", None), "model_type"):
            shape, weights, blocks = _from_transformers(model)
        else:
            shape, weights, blocks = _from_timm(model)
        weights |= {f"blocks.{i}.{key}": w for i, block in enumerate(blocks) for key, w in _block(block).items()}
        with torch.device("meta"):
            vit = ViT(shape)
        shapes = {key: weight.shape for key, weight in vit.state_dict().items()}
        _require(shapes == {key: w.shape for key, w in weights.items()}, "its layers differ in kind or in width")
        vit.load_state_dict({key: w.detach().to(torch.float32, copy=True) for key, w in weights.items()}, assign=True)
        _try_blocks(vit, blocks)
    except _Unsupported as lack:
        raise ModelError(f"Cannot add prompts to {name}: {lack}. {SUPPORTED}") from None
    return vit.requires_grad_(False).eval()


def _from_transformers(model: Any) -> tuple[Architecture, dict[str, Tensor], Any]:
    config = model.config
    _require(config.model_type in TRANSFORMERS_TYPES, f"its type is {config.model_type}")
    model = model.base_model  # Without the head of a classifier, or MAE's decoder.
    _require(hasattr(model, "embeddings") and hasattr(model, "layernorm"), f"it is a {type(model).__name__}")
    embeddings, blocks = model.embeddings, next(m for m in model.modules() if isinstance(m, nn.ModuleList))
    kinds = "cls_token", "distillation_token", "register_tokens"
    prefix = torch.cat([getattr(embeddings, kind)[0] for kind in kinds if hasattr(embeddings, kind)])
    patches = embeddings.patch_embeddings
    grid = tuple(side // patch for side, patch in zip(patches.image_size, patches.patch_size, strict=True))
    shape, weights = _stem(patches.projection, prefix, embeddings.position_embeddings[0], grid, model.layernorm, blocks)
    shape = replace(
        shape,
        num_heads=config.num_attention_heads,
        antialias=config.model_type == "dinov2_with_registers",
        activation=_activation("SiLU" if getattr(config, "use_swiglu_ffn", False) else config.hidden_act),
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
    norm = model.fc_norm if isinstance(model.norm, nn.Identity) else model.norm
    shape, weights = _stem(patches.proj, prefix, model.pos_embed[0], patches.grid_size, norm, model.blocks)
    pre_norm = not isinstance(model.norm_pre, nn.Identity)
    shape = replace(
        shape,
        num_heads=model.blocks[0].attn.num_heads,
        antialias=True,
        class_token=model.cls_token is not None,
        pre_norm=pre_norm,
        activation=_activation(type(model.blocks[0].mlp.act).__name__),
    )
    return shape, weights | (_norm("norm_pre", model.norm_pre) if pre_norm else {}), model.blocks


def _activation(name: str) -> Activation:
    _require(name in _ACTIVATIONS, f"its activation is {name}")
    return _ACTIVATIONS[name]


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
    linears = [module for module in block.modules() if isinstance(module, nn.Linear)]
    scales = [weight for name, weight in block.named_parameters() if name.endswith(("gamma", "lambda1"))]
    _require(len(norms) == 2 and len(linears) >= 4 and len(scales) in (0, 2), "its blocks have other norms or layers")
    dim = norms[0].normalized_shape[0]
    inputs = 1 if linears[0].out_features == 3 * dim else 3  # timm fuses the queries, keys and values.
    _require(len(linears) - inputs in (3, 4), "its blocks have other layers")
    weights = {**_norm("norm1", norms[0]), **_norm("norm2", norms[1])}
    for kind, read in (("weight", lambda layer: layer.weight), ("bias", _bias)):
        parts = [read(layer) for layer in linears]
        _require(len({part.shape[1:] for part in parts[:-1]}) == 1, "its layers differ in width")
        fused = torch.cat(parts[:inputs])
        maps = fused[:dim], fused[dim:], parts[inputs], torch.cat(parts[inputs + 1 : -1]), parts[-1]
        weights |= {f"{n}.{kind}": w for n, w in zip(("query", "key_value", "proj", "fc1", "fc2"), maps, strict=True)}
    return weights | dict(zip(("scale1", "scale2"), scales, strict=False))


@torch.no_grad()
def _try_blocks(vit: ViT, originals: Any) -> None:
    like = next(originals.parameters())
    x = torch.randn(1, 4, vit.shape.embed_dim, generator=torch.Generator().manual_seed(0)).to(like)
    tolerance = 0.02 if like.element_size() >= 4 else 0.2  # TF32 and half precision round this much.
    with evaluating(originals):
        for ours, original in zip(vit.blocks, originals, strict=True):
            theirs, full = original(x), x.float()
            theirs = (theirs[0] if isinstance(theirs, tuple) else theirs).float()
            allowed = tolerance * (theirs - full).norm() + 4 * torch.finfo(like.dtype).eps * theirs.norm()
            _require((ours(full, full) - theirs).norm() <= allowed, "its blocks compute something else")
