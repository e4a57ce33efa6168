"""Importing this module registers foveal's image models with timm, as the module "foveal" of `timm.list_models`."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import timm.models
import torch
from timm.models._features import FeatureGetterNet  # What timm wraps its own ViTs in.
from torch import nn

from foveal.errors import ConfigError
from foveal.models.bixt import Block
from foveal.models.catalogue import MODELS
from foveal.models.classifier import paper_evaluation
from foveal.models.defocus.build import FAMILIES
from foveal.models.intermediates import Indices
from foveal.models.registry import create_model, dense_options

__all__: list[str] = []


def _create(
    name: str,
    registered: str,
    /,
    pretrained: bool = False,
    *,
    pretrained_cfg: str | dict[str, Any] | None = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    cache_dir: object = None,  # timm always passes it, but there is nothing to download.
    img_size: int | tuple[int, int] | None = None,
    global_pool: str | None = None,
    drop_rate: float = 0.0,
    features_only: bool = False,
    out_indices: Indices = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> nn.Module:
    if pretrained or isinstance(pretrained_cfg, str):
        raise ConfigError(
            f"No pretrained weights come with {registered}. Use pretrained=False and no tag, with checkpoint_path= for "
            "weights of your own, or open the authors' with foveal.import_checkpoint."
        )
    if drop_rate:
        raise ConfigError(f"{registered} has no dropout before its head. Leave out drop_rate, or use drop_path_rate.")
    if out_indices is not None and not features_only:
        raise ConfigError("out_indices chooses feature maps. Set features_only=True, or leave it out.")
    trunk = MODELS[name].trunk
    if features_only:
        if trunk == "perceiver":
            raise ConfigError(f"{registered} never updates its tokens, so it has no feature maps. Use a BiXT.")
        options = dense_options(name) | options
    if img_size is not None and trunk in FAMILIES:  # Built for that size, where set_input_size would transfer to it.
        options["img_size"] = img_size
    model = create_model(name, **options)
    if img_size is not None:
        model.set_input_size(img_size)
    if global_pool is not None:
        model.reset_classifier(model.num_classes, global_pool)
    first = next(key for key, part in model.named_modules() if isinstance(part, nn.Conv2d))
    own = {"architecture": registered, "num_classes": model.num_classes, "first_conv": first, "crop_mode": "center"}
    model.pretrained_cfg |= own | (pretrained_cfg_overlay or {})
    result = _features(model, out_indices) if features_only else model
    result.pretrained_cfg = result.default_cfg = model.pretrained_cfg
    return result.to(device=device, dtype=dtype)


def _features(model: Any, out_indices: Indices) -> Any:
    """Parameters that no feature map depends on are frozen, since DistributedDataParallel would wait for their
    gradients.
    """
    indices = min(3, len(model.trunk.blocks)) if out_indices is None else out_indices
    net = FeatureGetterNet(model, indices)  # type: ignore[arg-type]
    getattr(model, "fc_norm", nn.Identity()).requires_grad_(False)
    if isinstance(last := model.trunk.blocks[-1], Block):
        last.freeze_latents()
    return net


def _entry_point(name: str, registered: str, home: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, **options: Any) -> nn.Module:
        return _create(name, registered, pretrained, **options)

    create.__name__, create.__module__ = registered, home
    return create


def _register() -> None:
    # timm files a model under the last name of its function's module, and reads `default_cfgs` from that module.
    home = ModuleType(f"{__name__}.foveal")
    if sys.modules.setdefault(home.__name__, home) is not home:  # This module was reloaded.
        return
    cfgs = vars(home)["default_cfgs"] = {}
    for name, entry in MODELS.items():
        registered = f"foveal_{name}" if timm.models.is_model(name) else name  # Never replace a model of timm's.
        cfg = {key: value for key, value in paper_evaluation(3, entry.image_size).items() if key != "fit"}
        cfgs[registered] = cfg | {"num_classes": entry.num_classes}
        timm.models.register_model(_entry_point(name, registered, home.__name__))


_register()
