"""A backbone from a hub name, a folder or a model: opened for the first time, or again for a saved model."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import nn

from foveal.config import from_dict
from foveal.errors import ConfigError, ModelError
from foveal.models.pretrained import inspection, libraries, preprocessing, sources
from foveal.models.pretrained.convert import convert
from foveal.models.pretrained.hub import Repository, first_fitting, require_present
from foveal.models.pretrained.stored import from_stored
from foveal.models.pretrained.vit import Architecture, ViT
from foveal.models.pretrained.wrapped import Geometry, Timm, Transformers, Wrapped, blank


class Backbone(NamedTuple):
    vit: ViT | Wrapped  # Ours if it gives the same features, and otherwise the library's own model.
    name: str | None  # A hub name, a timm name or an absolute path; None for a model that was never saved.
    pretrained_cfg: dict[str, Any]  # With timm's keys, and "fit".
    is_mae: bool
    revision: str | None = None  # The hub's commit.
    fingerprint: str | None = None  # If it was taken on opening.

    @property
    def stride(self) -> int:
        return self.vit.shape.patch_size

    @property
    def takes_prompts(self) -> bool:
        return self.vit.shape.depth > 0

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The size to use, for a backbone that cannot read every size. It resizes the images that it cannot read."""
        return None if isinstance(self.vit, ViT) or self.vit.shape.reads_small else self.vit.shape.image_size

    def describe(self) -> dict[str, Any]:
        """What `reopen_backbone` and `blank_backbone` need."""
        vit = self.vit
        fingerprint = None if next(vit.parameters()).is_meta else self.fingerprint or vit.fingerprint()
        how: dict[str, Any] = {"architecture": asdict(vit.shape)}
        if isinstance(vit, Wrapped):
            how = {
                "library": {
                    "config": vit.config,
                    "geometry": asdict(vit.shape),
                    "sample": inspection.sample_features(vit),
                }
            }
        known = {"name": self.name, "revision": self.revision, "fingerprint": fingerprint}
        return known | how | {"pretrained_cfg": self.pretrained_cfg}


Source = str | os.PathLike[str] | nn.Module | Backbone


def load_backbone(source: Source | Repository) -> Backbone:
    if isinstance(source, Backbone):
        return source
    with torch.random.fork_rng(devices=[]):  # Building a model draws numbers, only to overwrite them.
        if isinstance(source, nn.Module):
            return _of_model(source)
        files = (source if isinstance(source, Repository) else _located(source)).pinned()
        model = _opened(files, strict=True)
        stated = preprocessing.stated_by(files) if isinstance(model, Transformers) else {}
        with files.loading():
            return _backbone(_fast(model) or _own(model).adopt(inspection.geometry_of(model)), model, files, stated)


def _of_model(source: nn.Module) -> Backbone:
    files, net = sources.origin_of(source), sources.copied(source)
    altered, device = sources.is_altered(net), next(net.parameters()).device
    # On a GPU, TF32 would hide a mismatch. But a user's hook may hold tensors there.
    model = _wrapped(net if altered else net.cpu())
    stated = preprocessing.stated_by(files, offline=True) if files and isinstance(model, Transformers) else {}
    try:
        vit = (None if altered else _fast(model)) or model.adopt(inspection.geometry_of(model))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"This {type(source).__name__} cannot be a backbone. On a test image, {error}") from error
    return _backbone(vit.to(device), model, files, stated)


def _backbone(vit: ViT | Wrapped, model: Wrapped, files: Repository | None, stated: dict[str, Any]) -> Backbone:
    kind, (name, revision) = model.config.get("model_type"), (files.name, files.revision) if files else (None, None)
    with (files or Repository("given")).loading(preprocessing.PREPROCESSOR if kind else "pretrained_cfg"):
        if kind:
            cfg = preprocessing.of_transformers(model.net.config, model.image_size, stated)
        else:
            cfg = preprocessing.of_timm(model.net, model.image_size)
        cfg = preprocessing.completed(cfg, model.in_chans)
    is_mae = kind == "vit_mae" or (name or "").endswith(".mae")
    return Backbone(vit, name, cfg, is_mae, revision)


def _fast(model: Wrapped) -> ViT | None:
    vit = convert(model.net)
    return vit if vit and inspection.matches(vit, model) else None


def _located(source: object) -> Repository:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A backbone is a hub name, a folder or a model; got a {type(source).__name__}.")
    return Repository.locate(source)


def _opened(files: Repository, *, strict: bool) -> Wrapped:
    config = files.config()
    if "format_version" in config:
        raise ModelError(f"{files.name} is a foveal model, not a backbone. Give it to --init.")
    if "architecture" in config:
        net, config = libraries.timm_model(files, config, strict=strict), libraries.timm_config(files, config)
        with files.loading():
            return Timm(net, config)
    if (tower := vision_config(config)) is None:
        kind = config.get("model_type") or "not stated"
        raise ModelError(f"{files.name} cannot be a backbone: its type is {kind}. {sources.SUPPORTED}")
    net = libraries.transformers_model(files, tower, strict=strict)
    with files.loading():
        return Transformers(net)


def vision_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """Of a transformers model that can be a backbone, or of its image tower."""
    kind = config.get("model_type")
    if f"{kind}_vision_model" in preprocessing.TRANSFORMERS_TYPES:
        towers = (config.get(key) for key in ("vision_config", "vision_config_dict"))
        merged = {key: x for tower in towers if isinstance(tower, dict) for key, x in tower.items()}
        quantised = {key: x for key, x in config.items() if key == "quantization_config" and x}
        return merged | quantised | {"model_type": f"{kind}_vision_model"}
    return config if kind in preprocessing.TRANSFORMERS_TYPES else None


def _wrapped(net: Any) -> Wrapped:
    return Transformers(net) if hasattr(net, "config") else Timm(net)


def _own(model: Wrapped) -> Wrapped:
    """transformers keeps the file's own memory, which would change with the file."""
    if isinstance(model, Transformers):
        for weight in (*model.parameters(), *model.buffers()):
            weight.data = weight.data.clone()
    return model


def reopen_backbone(saved: Mapping[str, Any], source: Source | None = None) -> Backbone:
    """The one that `describe` gave `saved`, from where that names or from `source`.

    It is read as it was then, on the same path. The fingerprint settles whether it is the same, so nothing is tried.
    """
    if source is None:
        if saved["name"] is None:
            raise ModelError("This adapter's backbone had no name. Give it: foveal.load(folder, backbone=model).")
        require_present(source := saved["name"])
    if isinstance(source, Backbone):
        return _recognised(saved, source)
    with torch.random.fork_rng(devices=[]):
        if isinstance(source, nn.Module):
            files, model = sources.origin_of(source), _wrapped(sources.copied(source))
            return _recognised(saved, _as_saved(saved, model, files and files.as_saved_in(saved)))
        versions = _located(source).versions(saved.get("revision"))
        return first_fitting(versions, lambda files: read_as(saved, files.as_saved_in(saved)))


def read_as(saved: Mapping[str, Any] | None, files: Repository) -> Backbone:
    """With nothing `saved`, as a detector that does not describe its ViT has it: with no pooler, and no rescaling."""
    if saved and "architecture" in saved:
        files.config()  # So that a folder which is no model is named as such.
        if (vit := from_stored(files.weights(), _architecture(saved))) and vit.fingerprint() == saved["fingerprint"]:
            cfg = preprocessing.completed(saved["pretrained_cfg"], vit.shape.in_chans)
            return Backbone(vit, files.name, cfg, False, files.revision, saved["fingerprint"])
    model = _opened(files, strict=False)
    if saved:
        return _recognised(saved, _as_saved(saved, _own(model) if "library" in saved else model, files))
    if (vit := convert(model.net, Architecture())) is None:
        raise ModelError(f"{files.name} is no plain ViT, as this model's backbone was. Give that one as --backbone.")
    stated = files.settings(preprocessing.PREPROCESSOR) if isinstance(model, Transformers) else {}
    return _backbone(vit, model, files, {key: x for key, x in stated.items() if "rescale" not in key})


def _as_saved(saved: Mapping[str, Any], model: Wrapped, files: Repository | None) -> Backbone:
    vit = model.adopt(_geometry(saved)) if "library" in saved else convert(model.net, _architecture(saved))
    name, revision = (files.name, files.revision) if files else (None, None)
    if vit is None:
        raise _mismatch(saved, name, "is another kind of model")
    return Backbone(vit, name, preprocessing.completed(saved["pretrained_cfg"], model.in_chans), False, revision)


def _recognised(saved: Mapping[str, Any], backbone: Backbone) -> Backbone:
    if backbone.fingerprint and backbone.fingerprint == saved["fingerprint"]:
        return backbone
    if (found := backbone.vit.fingerprint()) != saved["fingerprint"]:
        raise _mismatch(saved, backbone.name, f"has other weights ({found})")
    if isinstance(vit := backbone.vit, Wrapped) and not inspection.gives_features(vit, saved["library"]["sample"]):
        raise _mismatch(saved, backbone.name, "computes other features from those weights")
    return backbone._replace(fingerprint=found)


def _mismatch(saved: Mapping[str, Any], name: str | None, difference: str) -> ModelError:
    return ModelError(
        f"This model was trained on {saved['name'] or 'a backbone'} with the fingerprint {saved['fingerprint']}, but "
        f"{name or 'the model given'} {difference}. Give the one that it was trained on, as --backbone or as "
        "foveal.load(folder, backbone=...)."
    )


def blank_backbone(saved: Mapping[str, Any]) -> Backbone:
    """With weights that are yet to be loaded. Nothing is read or downloaded."""
    if "library" in saved:
        with torch.random.fork_rng(devices=[]):
            vit: ViT | Wrapped = blank(saved["name"], saved["library"]["config"], _geometry(saved))
    else:
        vit = ViT(_architecture(saved))
    return Backbone(vit, saved["name"], saved["pretrained_cfg"], False, saved.get("revision"))


def _architecture(saved: Mapping[str, Any]) -> Architecture:
    return from_dict(Architecture, saved["architecture"], "architecture.")


def _geometry(saved: Mapping[str, Any]) -> Geometry:
    return from_dict(Geometry, saved["library"]["geometry"], "geometry.")
