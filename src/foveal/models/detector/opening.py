"""A detector's backbone from its name or folder: opened for the first time, or again for a saved model."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from foveal.errors import ConfigError, ModelError
from foveal.models.build import build, create_classifier
from foveal.models.catalogue import MODELS
from foveal.models.classifier import Classifier
from foveal.models.defocus.classifier import DefocusClassifier
from foveal.models.defocus.dense import dense_backbone
from foveal.models.detector.backbones import DetectorBackbone
from foveal.models.detector.catalogue import DEFAULT_OWL, DEFAULT_PAIR
from foveal.models.detector.owl import OWL_MEAN, OWL_STD, OwlTower, open_owl
from foveal.models.detector.siglip import is_siglip, open_siglip
from foveal.models.pretrained import preprocessing
from foveal.models.pretrained.adapted import add_prompts
from foveal.models.pretrained.backbones import load_backbone, read_as, vision_config
from foveal.models.pretrained.hub import BACKBONE, Repository, first_fitting, require_present
from foveal.models.pretrained.libraries import timm_model
from foveal.models.pretrained.sources import SUPPORTED

_ROLE = BACKBONE._replace(example=DEFAULT_OWL)


def open_detector_backbone(
    source: str | os.PathLike[str] | nn.Module, read_model: Callable[[str], Classifier] | None = None
) -> DetectorBackbone:
    """Open a hub name, a folder, OWL+SIGLIP, a foveal classifier, or the name of one, which then starts untrained."""
    if isinstance(source, Classifier):
        return _of_classifier(source, {"kind": "foveal", "name": source.describe()["name"], "model": source.describe()})
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"A detector's backbone is a name, a folder or foveal's own model; got {type(source).__name__}."
        )
    name = os.path.expanduser(source)
    entry = next((entry for known, entry in MODELS.items() if known.lower() == name.lower()), None)
    if entry and not os.path.isdir(name):
        return open_detector_backbone(create_classifier(name, entry, 0, {}))
    first, *second = _located(name)
    files = first.pinned()
    if second:
        backbone = _pretrained(files, None)
        try:
            return _with_second(backbone, second[0].pinned())
        except ModelError as error:
            if name != DEFAULT_PAIR:
                raise
            warnings.warn(
                f"{str(error).partition('. ')[0]}. OWL-ViT works alone, which tells things apart less well. To use "
                f"copies of both, give --backbone OWL_DIR+SIGLIP_DIR.",
                stacklevel=2,
            )
            return backbone
    if "format_version" in files.config():
        if read_model is None:
            raise ConfigError(
                f"{files.name} is a foveal model folder. Give foveal.load({files.name!r}).model as the backbone."
            )
        return open_detector_backbone(read_model(files.name))
    return _pretrained(files, None)


def reopen_detector_backbone(spec: Mapping[str, Any], source: Any = None) -> DetectorBackbone:
    """Rebuild from `DetectorBackbone.spec`. `source` says where a pretrained backbone now is."""
    if spec["kind"] == "foveal":
        return open_detector_backbone(build(spec["model"], source))
    if not isinstance(source, str | os.PathLike | None):
        raise ConfigError(f"This detector's backbone is given by its name or folder; got {type(source).__name__}.")
    parts = [spec, spec["second"]] if "second" in spec else [spec]
    given: list[Repository | None] = [] if source is None else [*_located(source)]
    if len(given) > len(parts):
        raise ConfigError(f"This detector has one backbone, {spec['name']}. Give --backbone that alone.")
    if len(parts) > len(given) == 1 and given[0] and is_siglip(given[0].config()):
        given.insert(0, None)
    places = []
    for part, files in zip_longest(parts, given):
        if files is None:
            require_present(part["name"])
        places.append((files or Repository.locate(part["name"], _ROLE)).versions(part.get("revision")))

    def attempt(files: Repository, second: Repository | None = None) -> DetectorBackbone:
        backbone, key = _pretrained(files.as_saved_in(spec), spec), "digest" if "digest" in spec else "fingerprint"
        backbone = _with_second(backbone, second) if second else backbone
        if (found := backbone.digest() if key == "digest" else backbone.fingerprint()) != spec[key]:
            raise ModelError(
                f"This detector was trained on {'+'.join(part['name'] for part in parts)} with the fingerprint "
                f"{spec[key]}, but {backbone.name} has other weights ({found}). Give the one that it was trained on, "
                "as --backbone."
            )
        return backbone

    if len(places) == 1:
        return first_fitting(places[0], attempt)
    return first_fitting(places[1], lambda second: first_fitting(places[0], partial(attempt, second=second)))


def _located(source: str | os.PathLike[str]) -> list[Repository]:
    """One, or the two of OWL+SIGLIP. A folder's own name may have a +."""
    name = os.path.expanduser(source)
    splits = [] if os.path.exists(name) else [at for at, letter in enumerate(name) if letter == "+"]
    for at in splits:
        if 0 < at < len(name) - 1:
            with suppress(ModelError) if len(splits) > 1 else nullcontext():
                return [Repository.locate(part, _ROLE) for part in (name[:at], name[at + 1 :])]
    if splits:
        raise ModelError(f"The backbone {name} is no folder, nor two backbones as OWL+SIGLIP. Check both names.")
    return [Repository.locate(name, _ROLE)]


def _with_second(first: DetectorBackbone, files: Repository) -> DetectorBackbone:
    if not isinstance(first.net, OwlTower):
        raise ConfigError(
            f"Only OWL-ViT takes a second backbone, and {first.name} is none. Give OWL+SIGLIP in that order."
        )
    first.net.second = tower = open_siglip(files)
    first.spec["second"] = {"name": files.name, "revision": files.revision, "channels": tower.vit.shape.embed_dim}
    first.channels += first.second_channels
    return first


def _pretrained(files: Repository, saved: Mapping[str, Any] | None) -> DetectorBackbone:
    """A `saved` detector's backbone is read as it was in training, and its fingerprint then says if it is the same."""
    config = files.config()
    spec: dict[str, Any] = {"kind": "pretrained", "name": files.name, "revision": files.revision}
    with torch.random.fork_rng(devices=[]):
        if config.get("model_type") == "owlvit":
            # If the weights are cached, do not use the network for the rest.
            offline = files.find("model.safetensors", offline=True) is not None
            stated = saved or preprocessing.stated_by(files, offline=offline)
            tower = open_owl(files, config, strict=not saved)
            with files.loading(preprocessing.PREPROCESSOR):
                mean, std = stated.get("image_mean", OWL_MEAN), stated.get("image_std", OWL_STD)
                cfg = preprocessing.completed({"mean": mean, "std": std, "crop_pct": 1, "input_size": (1, 1)}, 3)
            spec |= {"kind": "owl", "image_mean": cfg["mean"], "image_std": cfg["std"]}
            return DetectorBackbone(tower, spec, tower.vit.shape.patch_size, tower.embedding.out_features + 6, cfg)
        plain = str(files.alias or config.get("architecture")).startswith(("vit_", "deit"))
        if "architecture" in config and not plain and "backbone" not in (saved or {}):
            # A model that gives no feature maps at any size is loaded like a classifier's backbone.
            with nullcontext() if saved else suppress(ModelError):
                net = timm_model(files, config, strict=not saved, features_only=True, out_indices=(-1,))
                with files.loading():
                    stride, channels = net.feature_info.reduction()[-1], net.feature_info.channels()[-1]
                    backbone = DetectorBackbone(net, spec, stride, channels, net.pretrained_cfg)
                    if saved or backbone.patch_features(
                        torch.zeros(1, len(backbone.mean), 2 * stride, 3 * stride)
                    ).shape[1:3] == (2, 3):
                        return backbone
        elif "architecture" not in config and vision_config(config) is None:
            raise ModelError(
                f"{files.name} cannot be a detector's backbone: its type is {config.get('model_type', 'not stated')}. "
                f"{SUPPORTED.replace('Use ', 'Use OWL-ViT, ')}"
            )
        pretrained = read_as(saved.get("backbone"), files) if saved else load_backbone(files)
        model = add_prompts(pretrained, "linear", num_classes=0)
        # This says how to load it. Its location is stored once, as the name in `spec`.
        return _of_classifier(model, spec | {"backbone": model.describe()["backbone"] | {"name": None}})


def _of_classifier(model: Classifier, spec: dict[str, Any]) -> DetectorBackbone:
    model.require_grid("a detector")
    net = dense_backbone(model, out_channels=None) if isinstance(model, DefocusClassifier) else model
    return DetectorBackbone(net, spec, model.stride, model.num_features, model.pretrained_cfg)
