"""A backbone by its hub name or folder: the weights, and the preprocessing that they were trained with."""

import os
from typing import Any, NamedTuple

import torch
from torch import nn

from foveal.config import checked
from foveal.errors import ConfigError, ModelError
from foveal.models.classifier import IMAGENET_MEAN, IMAGENET_STD, sides
from foveal.models.pretrained.convert import SUPPORTED, TRANSFORMERS_TYPES, convert
from foveal.models.pretrained.hub import Repository
from foveal.models.pretrained.libraries import timm_model, transformers_model
from foveal.models.pretrained.vit import ViT

_PREPROCESSOR = "preprocessor_config.json"


class Backbone(NamedTuple):
    vit: ViT
    name: str | None  # A hub name or an absolute path; None for a model that was never saved.
    pretrained_cfg: dict[str, Any]  # With timm's keys, and "fit".
    is_mae: bool

    @property
    def stride(self) -> int:
        return self.vit.shape.patch_size

    @property
    def takes_prompts(self) -> bool:
        return True


Source = str | os.PathLike[str] | nn.Module | Backbone


def load_backbone(source: Source) -> Backbone:
    if isinstance(source, Backbone):
        return source
    with torch.random.fork_rng(devices=[]):  # Building a model draws numbers, only to overwrite them.
        if isinstance(source, nn.Module):
            return _describe(source, _name_of(source))
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(f"A backbone is a hub name, a folder or a model; got a {type(source).__name__}.")
        files = Repository.locate(source)
        return _describe(_open(files), files.name)


def _open(files: Repository) -> nn.Module:
    config = files.config()
    if "architecture" in config:
        if not str(config["architecture"]).startswith(("vit_", "deit", "flexivit_", "test_vit")):
            raise ModelError(f"Cannot add prompts to {files.name}: it is a {config['architecture']}. {SUPPORTED}")
        return timm_model(files, config)
    if "format_version" in config:
        raise ModelError(f"{files.name} is a foveal model, not a backbone. Give it to --init.")
    if (found := config.get("model_type")) not in TRANSFORMERS_TYPES:
        raise ModelError(f"Cannot add prompts to {files.name}: its type is {found or 'not stated'}. {SUPPORTED}")
    files.find(_PREPROCESSOR)  # Into the cache, where it is read.
    return transformers_model(files, config)


def _name_of(model: Any) -> str | None:
    cfg = getattr(model, "pretrained_cfg", {})
    name = getattr(model, "name_or_path", None) or cfg.get("hf_hub_id") or cfg.get("file")
    return os.path.abspath(name) if name and os.path.isdir(name) else name or None


def _describe(model: Any, name: str | None) -> Backbone:
    vit = convert(model, name or f"this {type(model).__name__}")
    kind = getattr(getattr(model, "config", None), "model_type", None)
    files, channels = Repository(name or "given"), vit.shape.in_chans
    stated = files.settings(_PREPROCESSOR, offline=True) if name and kind else {}
    with files.loading(_PREPROCESSOR if kind else "pretrained_cfg"):
        cfg = _from_transformers(model.config, stated) if kind else _from_timm(model)
        for key in ("mean", "std"):
            values = checked(cfg[key] if isinstance(cfg[key], list | tuple) else [cfg[key]], tuple[float, ...], key)
            cfg[key] = values if len(values) == channels else (sum(values) / len(values),) * channels
        if min(cfg["std"]) <= 0 or not cfg["crop_pct"] > 0:
            raise ValueError("its deviation and its crop must be above 0")
        cfg |= {"input_size": (channels, *sides(cfg["input_size"])), "classifier": "head"}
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


def _from_transformers(config: Any, stated: dict[str, Any]) -> dict[str, Any]:
    """The backbone's preprocessor_config.json, over that of its kind's published checkpoints."""
    cropped = config.model_type not in ("vit", "vit_mae")
    mean, std = ((0.5,) * 3,) * 2 if config.model_type == "vit" else (IMAGENET_MEAN, IMAGENET_STD)
    given = {"image_mean": mean, "image_std": std, "do_center_crop": cropped, "resample": 3 if cropped else 2}
    given |= {"size": 256 if cropped else config.image_size, "crop_size": 224}
    given |= stated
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
    return sides(size)
