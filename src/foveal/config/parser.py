"""The typed settings as a jsonargparse parser, which gives the flags and reads the values of flags and config files.

Only a part of jsonargparse is safe on a stranger's file. Its own action for a section reads any path that is given in
the section's place, and imports the module that a `class_path` names. Its types follow YAML 1.1, in which 010 is 8 and
a column cannot be named 2020 or no. So sections get no action, and each setting gets a plain function as its type.
"""

import argparse
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin

from jsonargparse import ArgumentParser

from foveal.config.checking import typed, unknown_name
from foveal.config.training import SECTIONS, SETTINGS, TrainConfig
from foveal.errors import ConfigError


class _Parser(ArgumentParser):
    def add_argument(self, *names: str, **options: Any) -> Any:
        """jsonargparse calls this for each field, with its default and its entry in the docstring."""
        key, default = names[0].removeprefix("--"), options["default"]
        if key in SECTIONS:
            self.add_class_arguments(SECTIONS[key], key, as_group=False)
            return None
        kinds = [SETTINGS[key].type, *get_args(SETTINGS[key].type)]
        is_shown = isinstance(default, int | float | str) and default is not False
        return super().add_argument(
            f"--{key.replace('_', '-')}",
            dest=key,
            type=_as_text if str in kinds else _as_typed,
            metavar=SETTINGS[key].metadata.get("metavar") or _metavar(kinds),
            help=(options["help"] or "") + f" Default: {str(default).lower()}." * is_shown,
        )


@cache
def _parser() -> _Parser:
    parser = _Parser(add_help=False, exit_on_error=False)
    parser.add_class_arguments(TrainConfig, as_group=False)
    return parser


def setting_flags() -> list[argparse.Action]:
    """One for each of `SETTINGS`, which is its `dest`."""
    return list(_parser()._actions)


def parse_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name, from text or lists of text to each setting's type. Adds no default, and checks only names."""
    declared = {key: text for key, text in given.items() if not key.startswith("arch.")}  # A model checks its own.
    for key, text in declared.items():
        if key in SECTIONS or key == "arch":
            raise ConfigError(f"{key} must be a section of names and values; got {reprlib.repr(text)}.")
        if key not in SETTINGS:
            problem = unknown_name("setting", key, [*SETTINGS, *SECTIONS], listed=False)
            raise ConfigError(f"{problem} See `foveal train --help all`.")
    parsed = _parser().parse_object(declared, defaults=False, env=False)
    return {key: parsed[key] if key in declared else _as_typed(text) for key, text in given.items()}


def _as_text(value: Any) -> Any:
    return value


def _as_typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    return typed(value) if isinstance(value, str) else value


def _metavar(kinds: list[Any]) -> str:
    if choices := [str(value) for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]:
        return "|".join(choices)
    names = {bool: "true|false", tuple[str, ...]: "NAME,...", str: "NAME", float: "X", int: "N"}
    return next(name for kind, name in names.items() if kind in kinds)
