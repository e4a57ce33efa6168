"""Standard layers, initialised as in the papers."""

from typing import Any

from torch import nn


def linear(in_features: int, out_features: int, *, bias_std: float = 0.0, **factory: Any) -> nn.Linear:
    """BiXT's initialisation: Xavier-uniform over the fused matrix as a whole."""
    layer = nn.Linear(in_features, out_features, **factory)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.normal_(layer.bias, std=bias_std)
    return layer


def normal_linear(in_features: int, out_features: int, *, bias: bool = True, **factory: Any) -> nn.Linear:
    """De-focus's initialisation: normal, with a standard deviation of 0.02."""
    layer = nn.Linear(in_features, out_features, bias, **factory)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def lecun_linear(in_features: int, out_features: int) -> nn.Linear:
    lecun_init(layer := nn.Linear(in_features, out_features))
    return layer


def convolution(
    in_chans: int, out_chans: int, size: int, *, stride: int = 1, padding: int = 0, groups: int = 1, bias: bool = True
) -> nn.Conv2d:
    conv = nn.Conv2d(in_chans, out_chans, size, stride, padding, groups=groups, bias=bias)
    lecun_init(conv)
    return conv


def lecun_init(layer: nn.Conv2d | nn.Linear) -> None:
    # Truncating a normal at two standard deviations scales its standard deviation by this factor.
    std = layer.weight[0].numel() ** -0.5 / 0.8796256610342398
    nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
