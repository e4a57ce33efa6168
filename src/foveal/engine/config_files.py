"""Settings from a YAML or JSON file, in which a value means what it means after a flag."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from os import PathLike
from os.path import exists, expanduser
from pathlib import Path
from typing import Any, get_args, get_type_hints

import yaml

from foveal.config import TrainConfig, from_dict, overlay, unknown_name
from foveal.config.checking import typed
from foveal.data.io.syntax.yamls import read_yaml_nodes
from foveal.errors import ConfigError, DatasetError
from foveal.text import printable

RECIPES = Path(__file__).parents[1] / "recipes"
MAX_BYTES = 100_000

_HINTS = get_type_hints(TrainConfig)
_SECTIONS = {name: get_type_hints(hint) for name, hint in _HINTS.items() if is_dataclass(hint)}
_HINTS |= {f"{section}.{name}": hint for section, hints in _SECTIONS.items() for name, hint in hints.items()}
NOT_SETTINGS = "data", "out", "resume", "overwrite", "quiet", "config"


def read_settings(source: str | PathLike[str]) -> dict[str, Any]:
    """From a file, or from the recipe of that name."""
    path = _file(source)
    try:
        root = read_yaml_nodes(path, limit=MAX_BYTES)
    except DatasetError as error:
        raise ConfigError(str(error)) from error
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{printable(path)} must hold names and values, such as `epochs: 10`.")
    if any(name.value == "format_version" for name, _ in root.value):
        raise ConfigError(f"{printable(path)} describes a model. To start from that, give its folder to --init.")
    found: dict[str, Any] = {}
    place = printable(path)
    try:
        for key, node in _entries(root):
            place = f"{printable(path)}, line {node.start_mark.line + 1}"
            if key in found:
                raise ConfigError(f"{key} is given twice. Keep one.")
            if key in NOT_SETTINGS:
                raise ConfigError(f"{key} is not a setting. Give it on the command line.")
            if key not in _HINTS and not key.startswith("arch."):
                raise ConfigError(f"{unknown_name('setting', key, _HINTS, listed=False)} See `foveal train --help`.")
            found[key] = _value(node, as_text=str in get_args(_HINTS.get(key)))
            if key in _HINTS:  # Alone, so that an error has its line.
                from_dict(TrainConfig, overlay({}, {key: found[key]}))
        place = printable(path)
        from_dict(TrainConfig, settings := overlay({}, found))
    except ConfigError as error:
        raise ConfigError(printable(f"{place}: {error}")) from error
    return settings


def _file(source: str | PathLike[str]) -> Path:
    path, recipes = Path(expanduser(source)), {recipe.stem: recipe for recipe in sorted(RECIPES.glob("*.yaml"))}
    if not path.is_file() and (name := str(path).removesuffix(".yaml")) in recipes:
        return recipes[name]
    if not exists(path):
        problem = unknown_name("recipe", str(path), recipes)
        raise ConfigError(f"{printable(path)} is not a file. Give a YAML or JSON file, or a recipe. {problem}")
    return path


def _entries(mapping: yaml.MappingNode, section: str = "") -> Iterator[tuple[str, yaml.Node]]:
    """Each setting under its dotted name. A section may be empty, as when its lines are commented out."""
    for name, node in mapping.value:
        key = section + str(name.value)[:100].removeprefix("--").replace("-", "_")
        if key in (*_SECTIONS, "arch") and isinstance(node, yaml.MappingNode):
            yield from _entries(node, f"{key}.")
        elif key not in (*_SECTIONS, "arch") or not node.tag.endswith(":null"):
            yield key, node


def _value(node: yaml.Node, *, as_text: bool) -> Any:
    """By YAML's own rules 010 would be 8, 1:30 would be 90, and a column could not be named 2020 or no."""
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, as_text=as_text) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        raise ConfigError("this setting takes a value, not a section. Check the indentation.")
    return None if node.tag.endswith(":null") else node.value if as_text else typed(node.value)
