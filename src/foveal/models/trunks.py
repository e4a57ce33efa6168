"""The trunks that take `Tokens` and are built in one call, by name."""

from collections.abc import Callable

from torch import nn

from foveal.errors import ConfigError
from foveal.models.baselines import Perceiver, Transformer
from foveal.models.bixt import BiXT, SequentialCrossAttention
from foveal.models.causal_bixt import CausalBiXT

TRUNKS: dict[str, Callable[..., nn.Module]] = {
    "bixt": BiXT,
    "bixt_causal": CausalBiXT,
    "sequential": SequentialCrossAttention,
    "perceiver": Perceiver,
    "transformer": Transformer,
}


def trunk_named(name: str) -> Callable[..., nn.Module]:
    if name not in TRUNKS:
        raise ConfigError(f"The trunk {name!r} is not one of foveal's. Call foveal.register_trunk first.")
    return TRUNKS[name]
