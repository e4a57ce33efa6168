"""Reads the checkpoints that the methods' authors publish, and loads weights with a check of their fit."""

import argparse
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from foveal.config import checked
from foveal.errors import ConfigError, ModelError
from foveal.models import bixt_published
from foveal.models.base import Model
from foveal.models.catalogue import MODELS, Entry
from foveal.models.classifier import Classifier
from foveal.models.defocus import published
from foveal.models.defocus.dense import dense_backbone
from foveal.models.registry import create_model, find_model

_KEYWORDS = {"bixt": ("num_heads", "stride"), "defocus_mamba": ("group_size", "rope_scale", "delta_scale", "tile")}


class _Unread:
    """Stands in for a NumPy number, such as the best accuracy so far."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


# BiXT's authors save their arguments, and De-focus's a yacs configuration, which is read as the dictionary that it is.
_INERT: list[Any] = [
    argparse.Namespace,
    (OrderedDict, "yacs.config.CfgNode"),
    *((_Unread, f"numpy.{name}") for name in ("dtype", "core.multiarray.scalar", "_core.multiarray.scalar")),
]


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

    Sizes come from the tensors. Some settings do not show in them, and wrong values would load silently. So give one
    of the paper's model names; or "bixt" with `num_heads` and `stride`; or "defocus_mamba" with `group_size`,
    `rope_scale`, `delta_scale` and, unless it reads row by row, `tile`. `ema` takes the averaged weights of a file that
    has both. A De-focus detector's file gives its backbone, as `dense_backbone` would with no pyramid.
    """
    entry = find_model(name)
    if entry.trunk not in _KEYWORDS:
        raise ConfigError(f"No checkpoints are published for {name}. Give one of the bixt or defocus_mamba names.")
    given: dict[str, Any] = {"num_heads": num_heads, "stride": stride, "group_size": group_size}
    given |= {
        "rope_scale": rope_scale,
        "delta_scale": delta_scale,
        "tile": checked(tile, tuple[int, int] | None, "tile"),
    }
    keywords = {key: value for key, value in given.items() if value is not None}
    for key in keywords.keys() - _KEYWORDS[entry.trunk]:
        raise ConfigError(f"{key} is not a setting of {name}. Leave it out.")
    theirs = read_weights(Path(path), ema)
    return (_bixt if entry.trunk == "bixt" else _defocus)(theirs, path, name, entry, keywords).eval()


def _bixt(theirs: dict[str, Tensor], path: Any, name: str, entry: Entry, keywords: dict[str, Any]) -> Classifier:
    grid = theirs.pop(bixt_published.POSITIONS, None)
    weights, shown = _translated(bixt_published, theirs, path, "BiXT")
    options = _agreed(shown, keywords, path, name, entry, required=_KEYWORDS["bixt"])
    if grid is not None and not entry.family and grid.shape[-1] * options["stride"] != entry.image_size:
        warnings.warn(
            f"{path} was trained on {grid.shape[-1]} tokens a side, but {name} has "
            f"{entry.image_size // options['stride']}. Check the name: a wrong stride gives wrong results.",
            stacklevel=3,
        )
    model = create_model(name, **options)
    if not model.num_classes:  # A backbone may have lost the head's norm along with the head.
        weights = {**model.get_submodule("fc_norm").state_dict(prefix="fc_norm."), **weights}
    load_weights(model, weights, path)
    return model


def _defocus(
    theirs: dict[str, Tensor], path: Any, name: str, entry: Entry, keywords: dict[str, Any]
) -> torch.nn.Module:
    weights, shown = _translated(published, theirs, path, "De-focus Mamba")
    required = ["group_size", "delta_scale", *(["rope_scale"] if shown["rope"] != "none" else [])]
    if detector := published.is_detector(theirs):
        required.append("tile")
        entry = entry._replace(options={**entry.options, **published.DETECTION.get(name.lower(), {})})
    elif name.lower() == "defocus_mamba_large" and shown["num_classes"] == MODELS[f"{name.lower()}_21k"].num_classes:
        raise ConfigError(f"{path} has ImageNet-21k's classes, and that stage has other scales. Give {name}_21k.")
    options = _agreed(shown, keywords, path, name, entry, required=required)
    model = create_model(name, **options)
    if shown["pos_embed"]:
        table, grid = weights["trunk.pos_embed"], model.trunk.pos_embed.shape[1:3]
        weights["trunk.pos_embed"] = published.positions_on_grid(table, grid, model.trunk.order(grid))
    load_weights(model, weights, path)
    if detector and len(weights) < len(theirs):
        warnings.warn(f"Only the backbone of {path} is read, and not its neck or its detector.", stacklevel=3)
    return dense_backbone(model, out_channels=None) if detector else model


def _translated(layout: Any, theirs: dict[str, Tensor], path: Any, kind: str) -> tuple[dict[str, Tensor], Any]:
    """The weights under our names, and the options that their shapes show."""
    try:
        weights = layout.renamed(theirs)
        return weights, layout.sizes(weights)
    except (KeyError, IndexError, ValueError) as error:
        raise ModelError(
            f"{path} does not have the keys of a {kind} checkpoint; it starts with {', '.join(list(theirs)[:3])}. "
            "Give a file that the authors' code saved. A foveal model folder needs no import."
        ) from error


def _agreed(
    shown: Mapping[str, Any], keywords: Mapping[str, Any], path: Any, name: str, entry: Entry, *, required: Any
) -> dict[str, Any]:
    options = dict(shown)
    for source, claims in (("the keywords", keywords), (f"the name {name}", {} if entry.family else entry.options)):
        for key, value in claims.items():
            if options.setdefault(key, value) != value:
                raise ConfigError(
                    f"{key} is {value} by {source}, but {options[key]} by {path if key in shown else 'the keywords'}. "
                    f"Give the checkpoint's own model name, or {entry.trunk} with {' and '.join(required)}."
                )
    if missing := [key for key in required if key not in options]:
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in missing)
        raise ConfigError(
            f"{path} does not show {' or '.join(missing)}. Give one of the paper's model names, or {flags} "
            f"({', '.join(f'{key}=' for key in missing)} in Python)."
        )
    return options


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


def read_weights(path: Path, ema: bool = False) -> dict[str, Tensor]:
    if not path.is_file():
        raise ModelError(f"{path} is not a file. Give a .pth, .pth.tar or .safetensors checkpoint.")
    saved: Any
    try:
        if path.suffix.lower() == ".safetensors":
            saved = load_file(path)
        else:
            with torch.serialization.safe_globals(_INERT):
                saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Damaged archives and pickles raise many kinds.
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a pickled {named[1]}, which could run code" if named else "it is damaged or not a checkpoint"
        cure = "Where it was made, save" if named else "Unzip or download it again, or save"
        raise ModelError(f"Cannot read {path}: {cause}. {cure} its state_dict alone as safetensors.") from error
    keys = ("model_ema", "state_dict_ema") if ema else ("state_dict", "model")
    inner = [saved[key] for key in keys if isinstance(saved, dict) and isinstance(saved.get(key), dict)]
    if ema and not inner:
        raise ModelError(f"{path} holds no averaged weights. Leave out --ema (ema= in Python).")
    saved = inner[0] if inner else saved
    if not isinstance(saved, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in saved.items()):
        raise ModelError(f"{path} holds no state dict. Save the weights alone, or under the key 'state_dict'.")
    return {re.sub(r"^(_orig_mod\.|module\.)+", "", key): value for key, value in saved.items()}
