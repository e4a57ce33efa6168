"""Reads the checkpoints that the methods' authors publish."""

import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, get_type_hints

import torch
from torch import Tensor

from foveal.config import checked
from foveal.errors import ConfigError, ModelError
from foveal.models import bixt_published
from foveal.models.catalogue import MODELS, Entry
from foveal.models.classifier import Classifier
from foveal.models.defocus import published
from foveal.models.defocus.dense import dense_backbone
from foveal.models.registry import create_model, find_model
from foveal.models.weights import check_fit, load_weights, read_weights
from foveal.nn.options import check_sizes

_KEYWORDS = {"bixt": ("num_heads", "stride"), "defocus_mamba": ("group_size", "rope_scale", "delta_scale", "tile")}


def import_checkpoint(
    path: str | PathLike[str],
    name: str,
    *,
    num_heads: int | None = None,
    stride: int | None = None,
    group_size: int | None = None,
    rope_scale: float | None = None,
    delta_scale: float | None = None,
    tile: tuple[int, int] | None = None,
    ema: bool = False,
) -> Any:
    """Load a checkpoint of the authors' code (.pth, .pth.tar or .safetensors), in evaluation mode.

    Sizes come from the tensors. Some settings cannot be inferred from them, and wrong values would load silently. So
    give one of the paper's model names; or "bixt" with `num_heads` and `stride`; or "defocus_mamba" with `group_size`,
    `rope_scale`, `delta_scale` and, unless it reads row by row, `tile`. `ema` takes the averaged weights of a file that
    has both. A De-focus detector's file gives its backbone, as `dense_backbone` would with no pyramid.
    """
    entry = find_model(name)
    if entry.trunk not in _KEYWORDS:
        raise ConfigError(f"No checkpoints are published for {name}. Give one of the bixt or defocus_mamba names.")
    given: dict[str, Any] = {"num_heads": num_heads, "stride": stride, "group_size": group_size}
    given |= {"rope_scale": rope_scale, "delta_scale": delta_scale, "tile": tile}
    hints = get_type_hints(import_checkpoint)
    keywords = {key: checked(value, hints[key], key) for key, value in given.items() if value is not None}
    check_sizes(keywords)
    for key in keywords.keys() - _KEYWORDS[entry.trunk]:
        raise ConfigError(f"{key} is not a setting of {name}. Leave it out.")
    theirs = read_weights(Path(checked(path, str, "path")).expanduser(), checked(ema, bool, "ema"))
    for key in (key for key, x in theirs.items() if not x.isfinite().all()):
        raise ModelError(f"{path} has NaN or infinite weights in {key}. Give a checkpoint from before they diverged.")
    return (_bixt if entry.trunk == "bixt" else _defocus)(theirs, path, name, entry, keywords).eval()


def _bixt(theirs: dict[str, Tensor], path: Any, name: str, entry: Entry, keywords: dict[str, Any]) -> Classifier:
    grid = theirs.pop(bixt_published.POSITIONS, None)
    weights, inferred = _convert(bixt_published, theirs, path, "BiXT")
    options = _merge_options(inferred, keywords, path, name, entry, required=_KEYWORDS["bixt"])
    if grid is not None and grid.ndim and not entry.family and grid.shape[-1] * options["stride"] != entry.image_size:
        warnings.warn(
            f"{path} was trained on {grid.shape[-1]} tokens a side, but {name} has "
            f"{entry.image_size // options['stride']}. Check the name: a wrong stride gives wrong results.",
            stacklevel=3,
        )
    if not options["num_classes"]:  # A backbone may have lost the head's norm along with the head.
        weights = torch.nn.LayerNorm(options["embed_dim"]).state_dict(prefix="fc_norm.") | weights
    return _build_and_load(name, options, weights, path)


def _defocus(
    theirs: dict[str, Tensor], path: Any, name: str, entry: Entry, keywords: dict[str, Any]
) -> torch.nn.Module:
    weights, inferred = _convert(published, theirs, path, "De-focus Mamba")
    required = ["group_size", "delta_scale", *(["rope_scale"] if inferred["rope"] != "none" else [])]
    if detector := published.is_detector(theirs):
        required.append("tile")
        entry = entry._replace(options={**entry.options, **published.DETECTION.get(name.lower(), {})})
    elif name.lower() == "defocus_mamba_large" and inferred["num_classes"] == MODELS[f"{name.lower()}_21k"].num_classes:
        raise ConfigError(f"{path} has ImageNet-21k's classes, and that stage has other scales. Give {name}_21k.")
    options = _merge_options(inferred, keywords, path, name, entry, required=required)
    if inferred["pos_embed"]:
        grid = (options["img_size"] // options["patch_size"],) * 2
        weights["trunk.pos_embed"] = published.positions_on_grid(weights["trunk.pos_embed"], grid, options.get("tile"))
    model = _build_and_load(name, options, weights, path)
    if detector and len(weights) < len(theirs):
        warnings.warn(f"Only the backbone of {path} is read, and not its neck or its detector.", stacklevel=3)
    return dense_backbone(model, out_channels=None) if detector else model


def _build_and_load(name: str, options: dict[str, Any], weights: dict[str, Tensor], path: Any) -> Any:
    """A few tensors give the sizes, so nothing is allocated until the file is known to hold all the others."""
    with torch.device("meta"):
        check_fit(create_model(name, **options), weights, path)
    load_weights(model := create_model(name, **options), weights, path)
    return model


def _convert(layout: Any, theirs: dict[str, Tensor], path: Any, kind: str) -> tuple[dict[str, Tensor], Any]:
    """The weights under our names, and the options inferred from their shapes."""
    try:
        weights = layout.renamed(theirs)
        check_sizes(inferred := layout.sizes(weights), may_be_zero=["num_classes"])
        return weights, inferred
    except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:  # A key is missing, or has another rank.
        raise ModelError(
            f"{path} does not have the keys of a {kind} checkpoint; it starts with {', '.join(list(theirs)[:3])}. "
            "Give a file that the authors' code saved. A foveal model folder needs no import."
        ) from error


def _merge_options(
    inferred: Mapping[str, Any], keywords: Mapping[str, Any], path: Any, name: str, entry: Entry, *, required: Any
) -> dict[str, Any]:
    options = dict(inferred)
    for source, claims in (("the keywords", keywords), (f"the name {name}", {} if entry.family else entry.options)):
        for key, value in claims.items():
            if options.setdefault(key, value) != value:
                raise ConfigError(
                    f"{key} is {value} by {source}, but {options[key]} by "
                    f"{path if key in inferred else 'the keywords'}. "
                    f"Give the checkpoint's own model name, or {entry.trunk} with {' and '.join(required)}."
                )
    if missing := [key for key in required if key not in options]:
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in missing)
        raise ConfigError(
            f"{path} does not show {' or '.join(missing)}. Give one of the paper's model names, or {flags} "
            f"({', '.join(f'{key}=' for key in missing)} in Python)."
        )
    return options
