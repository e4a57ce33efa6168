"""A model's options are the keyword arguments of its parts."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, get_type_hints

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.nn.options import check_sizes


def split_options(
    name: str,
    given: Mapping[str, Any],
    *factories: Callable[..., Any],
    hidden: Collection[str] = (),
    may_be_zero: Collection[str] = (),
) -> list[dict[str, Any]]:
    """Split `given` among the factories by their signatures. Values are checked, and defaults filled in."""
    per_part = [_options(factory, given, hidden) for factory in factories]
    known = merged(per_part)
    for key in given:
        if key not in known:
            raise ConfigError(unknown_name(f"option of {name}", key, known))
    check_sizes(merged(per_part), may_be_zero)
    return per_part


def checked_classes(num_classes: Any, options: Mapping[str, Any], *, may_be_zero: bool = False) -> int:
    """The head counts towards a model's size, so this comes before any part is built."""
    count = checked(num_classes, int, "num_classes")
    check_sizes({**options, "num_classes": count}, ["num_classes"] * may_be_zero)
    return count


def merged(per_part: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for options in per_part for key, value in options.items()}


def takes(factory: Callable[..., Any], option: str) -> bool:
    return option in inspect.signature(factory).parameters


def _options(factory: Callable[..., Any], given: Mapping[str, Any], hidden: Collection[str]) -> dict[str, Any]:
    try:
        hints = get_type_hints(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    except (NameError, TypeError):  # A user's trunk may have annotations that cannot be resolved.
        hints = {}
    options = {}
    for key, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) or key in hidden:
            continue
        if key in given:
            options[key] = checked(given[key], hints.get(key, Any), key)
        elif parameter.default is not parameter.empty:
            options[key] = parameter.default
        else:
            raise ConfigError(f"The option {key} has no default. Give it a value.")
    return options
