"""Whether a module is unmodified ("stock"), so that a fast path may do its work without calling it."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as hooks

_PLAIN = nn.Parameter, Tensor
_TORCH_FORWARDS = {
    kind: kind.forward for kind in (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Conv1d, nn.Conv2d, nn.GELU, nn.Dropout)
}


def is_hooked(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    patched = "forward" in module.__dict__  # As accelerate's offloading does.
    forward = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(own or patched or forward or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


def is_stock(module: nn.Module | None, kind: Any) -> bool:
    """Whether calling `module` would run `kind`'s own forward and nothing else. Only then may a fast path skip it."""
    if type(module) is not kind or module is None or is_hooked(module):
        return False
    return kind not in _TORCH_FORWARDS or kind.forward is _TORCH_FORWARDS[kind]


def is_all_stock(module: nn.Module) -> bool:
    """`is_stock` for every submodule, each of which must be foveal's or a basic torch layer.

    Only then may a fast path split the batch.
    """
    return all(
        (type(part) in _TORCH_FORWARDS or type(part).__module__.startswith("foveal.")) and is_stock(part, type(part))
        for part in module.modules()
    )


def stock_parameters(
    module: nn.Module | None, kind: type[nn.Module], *, zero_bias: bool = False
) -> tuple[Tensor | None, Tensor | None] | None:
    """The weight and bias of an untouched stock module. Hooks, adapters and quantised layers must be called."""
    if module is None:
        return None, None
    if not is_stock(module, kind):
        return None
    own: dict[str, Any] = module._parameters  # Attribute access on a module is slow.
    weight, bias = own.get("weight"), own.get("bias")
    if type(weight) not in _PLAIN:
        return None
    if bias is None and zero_bias and "bias" in own:
        bias = weight.new_zeros(weight.shape[0])  # type: ignore[union-attr]
    return (weight, bias) if type(bias) in _PLAIN else None
