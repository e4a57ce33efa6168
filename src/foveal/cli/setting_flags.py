"""The flags of `train`, made from the settings' dataclasses and their docstrings."""

import argparse
import inspect
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

from foveal.cli import values
from foveal.config import TrainConfig

_PATHS = {"init": "MODEL", "backbone": "NAME", "text_encoder": "NAME"}
_PATHS |= {"shards.val": "SHARDS", "shards.test": "SHARDS", "shards.classes": "FILE"}
_COLUMNS = "target", "series.id", "series.time", "series.group"
_LISTS = {"coords": "COL", "features": "COL", "text.columns": "COL", "unseen": "CLASS", "segment.ignore": "VALUE"}


class Joined(argparse.Action):
    """A list with commas grows when its flag is given again."""

    def __call__(self, parser: Any, namespace: Any, given: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest, None), given])))


def add_settings(parser: argparse.ArgumentParser, kind: Any = TrainConfig, section: str = "") -> None:
    summary = (inspect.getdoc(kind) or "").partition("\n")[0]
    group = parser.add_argument_group(section or "settings", summary)
    for name, hint, text in _settings(kind):
        key = f"{section}.{name}" if section else name
        if is_dataclass(hint):
            add_settings(parser, hint, name)
        else:
            group.add_argument(f"--{key.replace('_', '-')}", dest=key, help=text, **_options(key, hint))


def _settings(kind: Any) -> Iterator[tuple[str, Any, str]]:
    """Each setting's name, its type, and its line of the docstring."""
    described = dict(re.findall(r"^    (\w+): (.+)$", inspect.getdoc(kind) or "", re.MULTILINE))
    hints = get_type_hints(kind)
    for field in fields(kind):
        if get_origin(hints[field.name]) is not dict:
            shown = isinstance(field.default, int | float | str) and field.default is not False
            default = f" Default: {str(field.default).lower()}." if shown else ""
            yield field.name, hints[field.name], described.get(field.name, "").replace("%", "%%") + default


def _options(key: str, hint: Any) -> dict[str, Any]:
    kinds = [hint, *get_args(hint)]
    if bool in kinds:
        return {"type": values.switch, "nargs": "?", "const": True, "metavar": "true|false"}
    if choices := [str(value) for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]:
        return {"type": values.value, "metavar": "|".join(choices)}
    if key in _PATHS:
        return {"type": values.path, "metavar": _PATHS[key]}
    if tuple[str, ...] in kinds:  # An empty list clears a config file's.
        return {"action": Joined, "metavar": f"{_LISTS.get(key, 'NAME')},..."}
    if str in kinds:
        return {"type": values.name, "metavar": "COL" if key in _COLUMNS else "NAME"}
    return {"type": values.value, "metavar": "X" if float in kinds else "N"}
