"""From the words of a command line to a command and its arguments, to its help, or to the likely mistake."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import foveal
from foveal.cli import values
from foveal.cli.flags import COMMANDS, build, overview
from foveal.cli.output import write_stdout
from foveal.config import unknown_name
from foveal.config.training import SECTIONS, SETTINGS, TrainConfig
from foveal.errors import ConfigError
from foveal.text import format_names

_HELP = "-h", "--help"
_FLAG = re.compile(r"(--?|[–—])([A-Za-z][\w.-]*)(=.*)?", re.DOTALL)
_OTHER_WORDS = {"test": "eval", "score": "eval", "validate": "eval", "fit": "train", "infer": "predict"}
_OTHER_WORDS |= {"detect": "find", "search": "find", "list": "models", "resume": "train --resume"}
_ABOUT = {name: (kind.__doc__ or "").partition("\n")[0] for name, kind in {"general": TrainConfig, **SECTIONS}.items()}
_ABOUT["arch"] = (
    "The model's own options, such as --arch.rank for lora, --arch.num_prompts for prompts and --arch.depth "
    "for a model "
    "from scratch. docs/methods lists each model's."
)
_TOPICS = *_ABOUT, "all"
_DEFAULTS = "The model and the task change some of these defaults, and a run's config.json has those that it used."


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the arguments that were given. Asking for help prints it and exits."""
    name, *words = argv or ["help"]
    if name in ("--version", "-V", "version"):
        _exit_with(f"foveal {foveal.__version__}\n")
    if name in ("help", "-help", "/?", "-?", *_HELP):
        if not words or words[0] not in COMMANDS:
            _exit_with(overview())
        name, words = words[0], ["--help", *words[1:]]
    if name not in COMMANDS:
        raise ConfigError(_no_command(name, words))
    command = build(name)
    for word, following in pairwise([*words, ""]):
        flag, _, topic = word.partition("=")
        if flag in _HELP:
            _exit_with(_help(name, command, topic or following))
    namespace, extra = command.parse_known_intermixed_args(_tidied(words, name, command))
    if extra:
        _refuse_extra(extra, command)
    return name, _with_typed_settings(vars(namespace)) if name == "train" else vars(namespace)


def _exit_with(text: str) -> NoReturn:
    write_stdout(text)
    raise SystemExit(0)


def _help(name: str, command: argparse.ArgumentParser, following: str) -> str:
    if name != "train":
        return command.format_help()
    # After --help may also come the rest of a command line.
    is_topic = following in _TOPICS or (following.isalpha() and not os.path.lexists(following))
    return _train_help(command, following.lower() if is_topic else None)


def _train_help(command: argparse.ArgumentParser, topic: str | None) -> str:
    """`topic` is a section's name, "all", or None for the first screen, which has the common flags."""
    if topic is not None and topic not in _TOPICS:
        raise ConfigError(unknown_name("section of the help", topic, _TOPICS))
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


def _with_typed_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    from foveal.config.parser import parse_settings
    from foveal.config.resolve import requested

    settings = parse_settings({key: text for key, text in arguments.items() if key in SETTINGS or "." in key})
    requested(None, settings)  # A wrong setting need not wait for torch to load.
    return arguments | settings


def _no_command(name: str, words: Sequence[str]) -> str:
    if later := next((word for word in words if word in COMMANDS), None):
        return f"The command comes first, as in `foveal {later} ...`; got {name}."
    if name in _OTHER_WORDS:
        return f"There is no command named {name!r}. Did you mean {_OTHER_WORDS[name]}?"
    if os.path.exists(name) and name.lower() not in COMMANDS:
        return f"Give a command first, as in `foveal train {name}`. See `foveal --help`."
    return unknown_name("command", name, COMMANDS)


def _tidied(words: Sequence[str], name: str, command: argparse.ArgumentParser) -> list[str]:
    """Every flag is known, and is joined to its value where argparse would otherwise mistake that."""
    tidy, actions = list(words), command._option_string_actions
    for index, word in enumerate(words):
        if word == "--":
            break
        if '" -' in word and os.path.isdir(folder := word.partition('"')[0]):
            raise ConfigError(f'A backslash before a quote joined {folder} to the rest of the line. Type "{folder}".')
        found = _FLAG.fullmatch(word)
        if not found or not tidy[index] or (not word.startswith("-") and os.path.lexists(word)):
            continue
        flag = found[1] + found[2].replace("_", "-")  # Config files spell --image-size as image_size.
        if name == "train" and re.fullmatch(r"--arch\.[\w-]+", flag) and flag not in actions:
            # A model's options are its own, so their flags are made as they appear.
            command.add_argument(flag, type=values.name, dest=flag[2:].replace("-", "_"))
        if flag not in actions:
            everything = "--help all" if name == "train" else "--help"
            raise ConfigError(f"{_no_flag(flag, name, command)} See `{command.prog} {everything}`.")
        tidy[index], following = flag + (found[3] or ""), "".join(words[index + 1 : index + 2])
        if not found[3] and actions[flag].nargs == "?" and not values.is_switch(following):
            tidy[index] += "=true"  # Or the switch would swallow the path after it.
        elif not found[3] and actions[flag].nargs is None and re.match(r"-(?!-)", following):
            tidy[index : index + 2] = f"{flag}={following}", ""  # Such as -1e-3, which argparse takes for a flag.
    return [new for new, old in zip(tidy, words, strict=True) if new or not old]


def _no_flag(flag: str, name: str, command: argparse.ArgumentParser) -> str:
    own, bare = command._option_string_actions, flag.lstrip("-–—")
    if f"--{bare}" in own:
        return f"A flag starts with two hyphens: --{bare}."
    for action in command._get_positional_actions():
        if bare.upper().removesuffix("S") == action.metavar:
            return f"{action.metavar} takes no flag before it. Leave out {flag}."
    owners = [other for other in COMMANDS if flag in build(other)._option_string_actions]
    hint = " The model's own options start with --arch." * (name == "train")
    if owners and not any(other.endswith(f".{bare}") for other in own):
        return f"{flag} does not apply to {name}. It is a flag of {format_names(owners)}.{hint}"
    problem = unknown_name("flag", flag, own, listed=False)
    return problem if problem.endswith("?") else problem + hint


def _refuse_extra(extra: Sequence[str], command: argparse.ArgumentParser) -> NoReturn:
    first, flags = extra[0], command._option_string_actions
    key, equals, value = first.partition("=")
    if equals and (flag := f"--{key.replace('_', '-')}") in flags:
        cure = f"A setting is a flag: {flag} {shlex.quote(value)}"
    elif values.is_switch(first):
        cure = "This switch takes no value"
    elif len(extra) > 1 and all(map(os.path.lexists, extra)):
        cure = "It takes one folder or file, not several"
    else:
        cure = "Put quotes around a path that has spaces, and commas without spaces in a list"
        cure += ". The place for the results goes after --out" * ("--out" in flags)
    command.error(f"Too many arguments: {format_names(extra, 3)}. {cure}")
