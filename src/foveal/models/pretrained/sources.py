"""The encoder inside a model that a user hands over, and a copy of it that keeps what they did to it."""

import copy
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from foveal.errors import ModelError
from foveal.models.base import Model
from foveal.models.pretrained.hub import Repository, is_commit, timm_alias
from foveal.models.pretrained.libraries import transformers_class
from foveal.models.pretrained.preprocessing import TRANSFORMERS_TYPES

SUPPORTED = f"Use a timm model, or a transformers model of type {', '.join(TRANSFORMERS_TYPES)}.".replace(
    "_vision_model", ""
)
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def encoder_of(model: Any) -> Any:
    """Without what torch.compile, peft, a head, a decoder or a second tower has put around it."""
    model = getattr(model, "_orig_mod", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if kind := getattr(getattr(model, "config", None), "model_type", None):
        for inner in model.modules():
            if hasattr(inner, "timm_model"):
                return inner.timm_model
            if getattr(getattr(inner, "config", None), "model_type", None) in TRANSFORMERS_TYPES:
                if isinstance(inner, transformers_class(inner.config)) or hasattr(inner, "post_layernorm"):
                    return inner
                if type(inner).__name__ in ("Dinov2Backbone", "Dinov2WithRegistersBackbone"):
                    with torch.device("meta"):  # The same layers under another forward pass.
                        plain = transformers_class(inner.config)(inner.config)
                    plain._modules.update(inner._modules)
                    return plain
        raise ModelError(f"This {type(model).__name__} cannot be a backbone: its type is {kind}. {SUPPORTED}")
    if isinstance(model, Model) or not hasattr(model, "forward_head"):
        raise ModelError(f"A {type(model).__name__} cannot be a backbone. {SUPPORTED}")
    return model


def origin_of(model: Any) -> Repository | None:
    """Where the model says that it came from."""
    cfg = getattr(model, "pretrained_cfg", {})
    name = getattr(model, "name_or_path", None) or cfg.get("hf_hub_id") or cfg.get("file")
    if not name:
        return None
    if os.path.isdir(name):
        return Repository(os.path.abspath(name))
    commit = getattr(getattr(model, "config", None), "_commit_hash", None)
    return Repository(name, revision=commit if is_commit(commit) else None, alias=timm_alias(cfg))


def is_altered(model: nn.Module) -> bool:
    """Whether a user's code runs inside it. Pruning and transformers' own hooks leave the layers as they seem."""
    hooks = (hook for module in model.modules() for hook in _hooks(module) if not isinstance(hook, BasePruningMethod))
    foreign = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    return foreign or any("forward" in module.__dict__ for module in model.modules())


def copied(model: nn.Module) -> Any:
    """Its encoder in float32."""
    shared = shared_hooks(encoder := encoder_of(model))
    for module in encoder.modules():
        # A pruned weight is a result, which torch will not copy.
        shared |= {id(x): x.detach().clone() for x in vars(module).values() if isinstance(x, Tensor) and x.grad_fn}
    with torch.inference_mode(False):
        net = copy.deepcopy(encoder, shared).float()
        for module in net.modules():  # It is as old as the last forward pass.
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, BasePruningMethod):
                    hook(module.requires_grad_(False), ())
    for outer in _around(model, encoder):  # They get the same images, and their own outputs are no features.
        for key, hook in reversed(outer._forward_pre_hooks.items()):
            net.register_forward_pre_hook(hook, prepend=True, with_kwargs=key in outer._forward_pre_hooks_with_kwargs)
    return net


def shared_hooks(model: nn.Module) -> dict[int, Any]:
    """A memo for `copy.deepcopy`, with which the copy calls the same hooks. A module's own methods follow the copy."""
    hooks = (hook for module in model.modules() for hook in _hooks(module))
    return {id(hook): hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), nn.Module)}


def _around(model: nn.Module, encoder: nn.Module) -> list[nn.Module]:
    """From the inside out."""
    return [x for x in model.modules() if x is not encoder and any(part is encoder for part in x.modules())][::-1]


def _hooks(module: nn.Module) -> list[Any]:
    return [hook for kind in _HOOKS for hook in getattr(module, kind).values()]
