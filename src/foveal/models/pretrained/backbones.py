"""A backbone by its hub name or folder: the weights, and the preprocessing that they were trained with."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from foveal.errors import ConfigError, ModelError
from foveal.models.classifier import IMAGENET_MEAN, IMAGENET_STD
from foveal.models.pretrained.convert import SUPPORTED, TRANSFORMERS_TYPES, convert
from foveal.models.pretrained.hub import fetch, hub_name, loading, read_json, transformers_model, weights
from foveal.models.pretrained.vit import ViT

_PREPROCESSOR = "preprocessor_config.json"


class Backbone(NamedTuple):
    vit: ViT
    name: str | None  # A hub name or an absolute path; None for a model that was never saved.
    pretrained_cfg: dict[str, Any]  # With timm's keys, and "fit".
    is_mae: bool


Source = str | os.PathLike[str] | nn.Module | Backbone


def load_backbone(source: Source) -> Backbone:
    if isinstance(source, Backbone):
        return source
    with torch.random.fork_rng(devices=[]):  # Building a model draws numbers, only to overwrite them.
        if isinstance(source, nn.Module):
            return _describe(source, _name_of(source))
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(f"A backbone is a hub name, a folder or a model; got a {type(source).__name__}.")
        path = Path(source).expanduser()
        name = str(path.absolute()) if path.is_dir() else hub_name(os.fspath(source))
        return _describe(_open(name), name)


def _open(name: str) -> nn.Module:
    path = fetch(name, "config.json")
    config = read_json(path)
    if "architecture" in config:
        import timm

        if not str(config["architecture"]).startswith(("vit_", "deit", "flexivit_", "test_vit")):
            raise ModelError(f"Cannot add prompts to {name}: it is a {config['architecture']}. {SUPPORTED}")
        with loading(name):
            return timm.create_model(f"local-dir:{weights(name).parent}", pretrained=True)
    if "format_version" in config:
        raise ModelError(f"{name} is a foveal model, not a backbone. Give it to --init.")
    if (found := config.get("model_type")) not in TRANSFORMERS_TYPES:
        raise ModelError(f"Cannot add prompts to {name}: its type is {found or 'not stated'}. {SUPPORTED}")

    folder = weights(name).parent
    with suppress(FileNotFoundError):
        fetch(name, _PREPROCESSOR, optional=True)
    return transformers_model(name, folder)


def _name_of(model: Any) -> str | None:
    cfg = getattr(model, "pretrained_cfg", {})
    name = getattr(model, "name_or_path", None) or cfg.get("hf_hub_id") or cfg.get("file")
    return os.path.abspath(name) if name and os.path.isdir(name) else name or None


def _describe(model: Any, name: str | None) -> Backbone:
    vit = convert(model, name or f"this {type(model).__name__}")
    kind = getattr(getattr(model, "config", None), "model_type", None)
    cfg = _from_timm(model) if kind is None else _from_transformers(model.config, name)
    channels = vit.shape.in_chans
    for key in ("mean", "std"):
        values = tuple(cfg[key]) if isinstance(cfg[key], list | tuple) else (cfg[key],)
        cfg[key] = values if len(values) == channels else (sum(values) / len(values),) * channels
    cfg |= {"input_size": (channels, *cfg["input_size"]), "classifier": "head"}
    return Backbone(vit, name, cfg, kind == "vit_mae" or (name or "").endswith(".mae"))


def _from_timm(model: Any) -> dict[str, Any]:
    cfg = getattr(model, "pretrained_cfg", {})
    return {
        "input_size": model.patch_embed.img_size,
        "mean": cfg.get("mean", IMAGENET_MEAN),
        "std": cfg.get("std", IMAGENET_STD),
        "interpolation": "bilinear" if cfg.get("interpolation") == "bilinear" else "bicubic",
        "crop_pct": min(1.0, cfg.get("crop_pct", 0.875)),
        "fit": "stretch" if cfg.get("crop_mode") == "squash" else "crop",
    }


def _from_transformers(config: Any, name: str | None) -> dict[str, Any]:
    """The backbone's preprocessor_config.json, over that of its kind's published checkpoints."""
    cropped = config.model_type not in ("vit", "vit_mae")
    mean, std = ((0.5,) * 3,) * 2 if config.model_type == "vit" else (IMAGENET_MEAN, IMAGENET_STD)
    given = {"image_mean": mean, "image_std": std, "do_center_crop": cropped, "resample": 3 if cropped else 2}
    given |= {"size": 256 if cropped else config.image_size, "crop_size": 224}
    with suppress(FileNotFoundError):
        given |= read_json(fetch(name, _PREPROCESSOR, optional=True, offline=True)) if name else {}
    with loading(f"{name}/{_PREPROCESSOR}"):
        size = _sides(given["size"])
        kept = _sides(given["crop_size"]) if given["do_center_crop"] else size
    normalised = given.get("do_normalize", True)
    return {
        "input_size": kept,
        "mean": given["image_mean"] if normalised else 0.0,
        "std": given["image_std"] if normalised else 1.0,
        "interpolation": "bilinear" if given["resample"] == 2 else "bicubic",
        "crop_pct": min(1.0, min(kept) / min(size)),
        "fit": "crop" if given["do_center_crop"] else "stretch",
    }


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    height, width = (size, size) if isinstance(size, int) else size
    return int(height), int(width)
