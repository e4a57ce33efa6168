"""The help of `foveal train`: the common flags, and the rest by section on request."""

import argparse

from foveal.config import unknown_name
from foveal.config.training import SECTIONS, SETTINGS, TrainConfig
from foveal.errors import ConfigError

_ABOUT = {name: (kind.__doc__ or "").partition("\n")[0] for name, kind in {"general": TrainConfig, **SECTIONS}.items()}
_ABOUT["arch"] = "The model's own options, which differ from model to model."
TOPICS = *_ABOUT, "all"
_DEFAULTS = (
    "The defaults shown are for training an image classifier from scratch. A backbone or another task changes some of "
    "them, and a run's config.json has those that it used."
)


def train_help(command: argparse.ArgumentParser, topic: str | None) -> str:
    """`topic` is a section's name, "all", or None for the first screen."""
    if topic is not None and topic not in TOPICS:
        raise ConfigError(unknown_name("section of the help", topic, TOPICS))
    formatter = argparse.HelpFormatter(command.prog)
    formatter.add_usage(command.usage, [], [])
    if topic is None:
        formatter.add_text(command.description)
        _add_section(formatter, "common flags", None, [action for action in command._actions if _is_common(action)])
        formatter.add_text(
            f"`{command.prog} --help SECTION` lists more flags, and `--help all` every one. "
            f"The sections are {', '.join(_ABOUT)}."
        )
    else:
        for name in _ABOUT if topic == "all" else [topic]:
            _add_section(formatter, name, _ABOUT[name], [x for x in command._actions if _section_of(x) == name])
        formatter.add_text(None if topic == "arch" else _DEFAULTS)
    return formatter.format_help()


def _add_section(formatter: argparse.HelpFormatter, name: str, text: str | None, flags: list[argparse.Action]) -> None:
    formatter.start_section(name)
    formatter.add_text(text)
    formatter.add_arguments(flags)
    formatter.end_section()


def _section_of(action: argparse.Action) -> str:
    section, dot, _ = action.dest.partition(".")
    return section if dot else "general"


def _is_common(action: argparse.Action) -> bool:
    if action.dest in SETTINGS:
        return bool(SETTINGS[action.dest].metadata.get("common"))
    return action.dest in ("data", "out", "config", "resume", "overwrite")
