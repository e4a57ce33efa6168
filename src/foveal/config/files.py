"""Settings from a YAML or JSON file, or a recipe. A file is inert data, whose values mean what they do after a flag."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from foveal.charsets import detect_encoding, stated_encoding
from foveal.config.checking import from_dict, unknown_name
from foveal.config.parser import parse_settings
from foveal.config.training import SECTIONS, TrainConfig, overlay
from foveal.errors import ConfigError
from foveal.text import printable

RECIPES = Path(__file__).parents[1] / "recipes"
MAX_BYTES = 100_000
MAX_DEPTH = 20

_SECTIONS = *SECTIONS, "arch"
_NOT_SETTINGS = "data", "out", "resume", "overwrite", "quiet", "config"
_SHELL_PIPES = "/dev", "/dev/fd", "/proc/self/fd"  # Of /dev/stdin and <(command), which have a writer.


def read_settings(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings that a file or a recipe gives, checked, by section."""
    path = _locate(source)
    try:
        settings = overlay({}, parse_settings(_entries(_compose(_read(path)))))
        from_dict(TrainConfig, settings)
    except ConfigError as error:
        raise ConfigError(printable(f"{path}: {error}")) from error
    return settings


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(source))
    recipes = {recipe.stem: recipe for recipe in sorted(RECIPES.glob("*.yaml"))}
    if not os.path.isfile(path) and (name := str(path).removesuffix(".yaml")) in recipes:
        return recipes[name]
    if os.path.isfile(path) or (path.parent.as_posix() in _SHELL_PIPES and path.is_fifo()):
        return path
    if os.path.exists(path):  # A named pipe or a device may never end.
        kind = "a folder" if path.is_dir() else "a pipe or device"
        raise ConfigError(f"{printable(path)} is {kind}, and not a file. Give a YAML or JSON file, or a recipe.")
    problem = unknown_name("recipe", str(path), recipes)
    raise ConfigError(f"{printable(path)} is not a file. Give a YAML or JSON file, or a recipe. {problem}")


def _read(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{error.strerror}. Check the path and its permissions.") from error
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"it is over the limit of {MAX_BYTES:,} bytes for a config file. Give a smaller one.")
    with suppress(UnicodeError):
        text = raw.decode(stated_encoding(raw) or detect_encoding(raw))
        if "\0" not in text:  # YAML allows neither tabs nor no-break spaces, and editors put in both.
            return text.replace("\ufeff", "").expandtabs(2).replace("\xa0", " ")
    raise ConfigError("it is not text in any one encoding. If it should be, save it as UTF-8 text.")


def _compose(text: str) -> yaml.Node | None:
    """The syntax tree alone, in which every value is still text. It is no larger in memory than it is written."""
    depth, collections = 0, set()
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
                collections.add(event.anchor)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ConfigError(f"it is nested too deeply. Keep within {MAX_DEPTH} levels.")
            if tag := getattr(event, "tag", None):
                raise ConfigError(f"tags, such as {tag[:60]!r}, are not read. Write the plain value.")
            if isinstance(event, yaml.AliasEvent) and event.anchor in collections:
                raise ConfigError(f"aliases may stand only for single values. Write out *{event.anchor!s:.60}.")
        return yaml.compose(text, yaml.SafeLoader)
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two come from an escape out of range.
        line = f"line {mark.line + 1}: " if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", None) or "a character is not allowed"
        raise ConfigError(f"{line}{problem}. Correct the YAML, and put names and paths in 'single quotes'.") from error


def _entries(root: yaml.Node | None) -> dict[str, Any]:
    """Each setting's text under its dotted name."""
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError("it must hold names and values, such as `epochs: 10`.")
    if any(name.value == "format_version" for name, _ in root.value):
        raise ConfigError("it describes a model. To start from that, give its folder to --init.")
    found, seen = {}, set()
    for key, node in _dotted(root):
        if key in seen:  # YAML would settle it silently.
            raise ConfigError(f"{key} is given twice. Keep one.")
        if key in _NOT_SETTINGS:
            raise ConfigError(f"{key} is not a setting. Give it on the command line.")
        seen.add(key)
        # A section may be empty, as when its lines are commented out.
        if key not in _SECTIONS or not node.tag.endswith((":map", ":null")):
            found[key] = _text(key, node)
    return found


def _dotted(mapping: yaml.MappingNode, section: str = "") -> Iterator[tuple[str, yaml.Node]]:
    for name, node in mapping.value:
        key = section + str(name.value)[:100].removeprefix("--").replace("-", "_")
        yield key, node
        if key in _SECTIONS and isinstance(node, yaml.MappingNode):
            yield from _dotted(node, f"{key}.")


def _text(key: str, node: yaml.Node) -> Any:
    if key == "recall" and isinstance(node, yaml.MappingNode):
        return [f"{name.value}={value.value}" for name, value in node.value]
    if isinstance(node, yaml.MappingNode):
        problem = unknown_name("section", key, _SECTIONS, listed=False)
        raise ConfigError(f"{problem} Check the name and the indentation.")
    if isinstance(node, yaml.SequenceNode):
        return [_text(key, item) for item in node.value]
    return None if node.tag.endswith(":null") else node.value
