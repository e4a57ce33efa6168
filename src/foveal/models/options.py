"""A model's options are the keyword arguments of its parts."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, get_type_hints

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError

_POSITIVE = (
    *("embed_dim", "depth", "num_heads", "num_latents", "mlp_ratio", "in_chans", "stride", "patch_size"),
    *("num_classes", "vocab_size", "length", "filters", "octaves", "conv_depth", "head_width"),
)


def check_positive(options: Mapping[str, Any]) -> None:
    for key in _POSITIVE:
        if options.get(key) is not None and options[key] <= 0:
            raise ConfigError(f"{key} must be above 0; got {options[key]}.")


def share_out(
    name: str, given: Mapping[str, Any], *factories: Callable[..., Any], hidden: Collection[str] = ()
) -> list[dict[str, Any]]:
    """For each factory, the options that it takes: those given, checked against its annotations, and its defaults."""
    shares = [_options(factory, given, hidden) for factory in factories]
    known = [key for share in shares for key in share]
    for key in given:
        if key not in known:
            raise ConfigError(unknown_name(f"option of {name}", key, dict.fromkeys(known)))
    return shares


def _options(factory: Callable[..., Any], given: Mapping[str, Any], hidden: Collection[str]) -> dict[str, Any]:
    try:
        hints = get_type_hints(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    except (NameError, TypeError):  # A user's trunk may have annotations that cannot be resolved.
        hints = {}
    options = {}
    for key, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY or key in hidden:
            continue
        if key in given:
            options[key] = checked(given[key], hints.get(key, Any), key)
        elif parameter.default is not parameter.empty:
            options[key] = parameter.default
    return options
