"""Reads checkpoints in the layout that BiXT's authors publish."""

import argparse
import re
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from foveal.errors import ConfigError, ModelError
from foveal.models.base import Model
from foveal.models.classifier import Classifier
from foveal.models.registry import create_model, find_model

_CROSS, _SELF = r"^(blocks\.\d+)\.cross_attention_latents_token\.", r"^(blocks\.\d+)\.self_attention_latents\."
_POSITIONS = "fourier_pos_encode.pos"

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


def import_checkpoint(
    path: str | PathLike[str], name: str, *, num_heads: int | None = None, stride: int | None = None
) -> Classifier:
    """Load a checkpoint of the authors' code (.pth, .pth.tar or .safetensors), in evaluation mode.

    Sizes come from the tensors. They do not show the number of heads or a patch tokenizer's stride, and wrong values
    would load silently. So give one of the paper's model names, or "bixt" with those keywords.
    """
    entry = find_model(name)
    if entry.trunk != "bixt":
        raise ConfigError(f"No checkpoints are published for {name}. Give bixt, or one of the bixt_ names.")
    theirs = _read(Path(path))
    grid = theirs.pop(_POSITIONS, None)
    try:
        weights = _renamed(theirs)
        shown = _sizes(weights)
    except (KeyError, IndexError, ValueError) as error:
        raise ModelError(
            f"{path} does not have the keys of a BiXT checkpoint; it starts with {', '.join(list(theirs)[:3])}. "
            "Give a file that the authors' code saved. A foveal model folder needs no import."
        ) from error

    keywords = {key: value for key, value in (("num_heads", num_heads), ("stride", stride)) if value is not None}
    options = dict(shown)
    for source, claims in (("the keywords", keywords), (f"the name {name}", {} if entry.family else entry.options)):
        for key, value in claims.items():
            if options.setdefault(key, value) != value:
                raise ConfigError(
                    f"{key} is {value} by {source}, but {options[key]} by {path if key in shown else 'the keywords'}. "
                    "Give the checkpoint's own model name, or bixt with num_heads and stride."
                )
    if missing := [key for key in ("num_heads", "stride") if key not in options]:
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in missing)
        raise ConfigError(
            f"{path} does not show {' or '.join(missing)}. Give one of the paper's model names, or {flags} "
            f"({', '.join(f'{key}=' for key in missing)} in Python)."
        )
    if grid is not None and not entry.family and grid.shape[-1] * options["stride"] != entry.image_size:
        warnings.warn(
            f"{path} was trained on {grid.shape[-1]} tokens a side, but {name} has "
            f"{entry.image_size // options['stride']}. Check the name: a wrong stride gives wrong results.",
            stacklevel=2,
        )

    model = create_model(name, **options)
    if not model.num_classes:  # A backbone may have lost the head's norm along with the head.
        weights = {**model.get_submodule("fc_norm").state_dict(prefix="fc_norm."), **weights}
    load_weights(model, weights, path)
    return model.eval()


def load_weights(model: Model, weights: dict[str, Tensor], source: str | PathLike[str]) -> None:
    expected = model.own_state()
    faults = [f"{key} is missing" for key in expected if key not in weights]
    faults += [f"{key} is not expected" for key in weights if key not in expected]
    faults += [
        f"{key} has shape {tuple(weights[key].shape)}, not {tuple(value.shape)}"
        for key, value in expected.items()
        if key in weights and weights[key].shape != value.shape
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ModelError(f"{source} does not fit its model: {'; '.join(faults[:3])}{more}. Use a whole, unedited copy.")
    model.load_own_state(weights)


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise ModelError(f"{path} is not a file. Give a .pth, .pth.tar or .safetensors checkpoint.")
    saved: Any
    try:
        if path.suffix.lower() == ".safetensors":
            saved = load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # The authors save their arguments too.
                saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Damaged archives and pickles raise many kinds.
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a pickled {named[1]}, which could run code" if named else "it is damaged or not a checkpoint"
        raise ModelError(
            f"Cannot read {path}: {cause}. Unzip or download it again, or save its state_dict alone as safetensors."
        ) from error
    if isinstance(saved, dict):
        saved = saved.get("state_dict", saved)
    if not isinstance(saved, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in saved.items()):
        raise ModelError(f"{path} holds no state dict. Save the weights alone, or under the key 'state_dict'.")
    return {re.sub(r"^(_orig_mod\.|module\.)+", "", key): value for key, value in saved.items()}


def _renamed(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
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


def _sizes(weights: dict[str, Tensor]) -> dict[str, Any]:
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
