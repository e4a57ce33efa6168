"""Plain data as typed values and dataclasses, or an error that names what is wrong."""

import contextlib
import difflib
import math
import numbers
import os
import re
import reprlib
import types
from collections.abc import Iterable, Mapping
from dataclasses import field, is_dataclass
from typing import Any, Literal, TypedDict, TypeVar, Union, Unpack, get_args, get_origin, get_type_hints

from foveal.errors import ConfigError

Settings = TypeVar("Settings")

_LARGEST = 1e15  # Past any setting's use. Sums and products of such numbers still fit in float32.
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "null": None}


def typed(text: str) -> Any:
    """A flag's or a config file's word as a number, true, false or null if it is one. 96x128 is [96, 128]."""
    if re.fullmatch(r"[+-]?\d{1,18}", text):
        return int(text)
    if re.fullmatch(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", text):
        return float(text)
    # Not 0,001 or 1,000, which are numbers in another notation.
    if pair := re.fullmatch(r"[\[(]?([1-9]\d{0,8}) *[xX×*,] *([1-9]\d{0,8})[\])]?", text):
        return [int(pair[1]), int(pair[2])]
    return _WORDS.get(text.lower(), text)


class Metadata(TypedDict, total=False):
    """What a setting may declare beside its type and default."""

    scope: frozenset[tuple[str, str]]  # The jobs on which it has an effect. Default: its section's, or all.
    runtime: bool  # It changes how a run is carried out, not what is learnt, so it may differ when the run resumes.
    metavar: str  # Its flag's placeholder, which also says how the command line reads it. Default: by its type.
    common: bool  # It is on the first screen of `foveal train --help`.


def setting(default: Any, **metadata: Unpack[Metadata]) -> Any:
    return field(default=default, metadata=metadata)


def within(
    low: float, high: float = math.inf, *, default: Any, open_ends: bool = False, **metadata: Unpack[Metadata]
) -> Any:
    """A field whose range `from_dict` checks."""
    return field(default=default, metadata={"range": (low, high, open_ends), **metadata})


def from_dict(kind: type[Settings], values: Any, prefix: str = "") -> Settings:
    """Build settings from plain data, checking every name, type and range."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{prefix.rstrip('.')} must be a section of names and values; got {reprlib.repr(values)}.")
    hints, fields = get_type_hints(kind), kind.__dataclass_fields__  # type: ignore[attr-defined]
    known = {}
    for key, value in values.items():
        if key not in hints:
            raise ConfigError(unknown_name("setting", f"{prefix}{key}", _names(kind, prefix, str(key))))
        known[key] = value = checked(value, hints[key], prefix + key)
        if value is not None and "range" in fields[key].metadata:
            _check_range(prefix + key, value, *fields[key].metadata["range"])
    return kind(**known)


def _names(kind: type, prefix: str, wanted: str) -> list[str]:
    """Those of `kind`, and any in its sections that is the `wanted` one without its section."""
    hints = get_type_hints(kind)
    inner = [f"{name}.{wanted}" for name, hint in hints.items() if wanted in getattr(hint, "__dataclass_fields__", ())]
    return [prefix + name for name in (*hints, *inner)]


def _check_range(name: str, value: Any, low: float, high: float, open_ends: bool) -> None:
    for number in value if isinstance(value, tuple) else [value]:
        if not (low < number < high if open_ends else low <= number <= high):
            above, below = ("above", "below") if open_ends else ("at least", "at most")
            limit = f" and {below} {high}" if high < math.inf else ""
            raise ConfigError(f"{name} must be {above} {low}{limit}; got {reprlib.repr(value)}.")
        if number > _LARGEST:
            raise ConfigError(f"{name} must be at most {_LARGEST:g}; got {reprlib.repr(value)}.")


def checked(value: Any, hint: Any, name: str) -> Any:
    """`value` as the annotated type, or an error that names it. Types that settings never use pass unchecked."""
    if isinstance(hint, type) and is_dataclass(hint):
        return value if isinstance(value, hint) else from_dict(hint, value, f"{name}.")
    choices = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)
    for choice in choices:
        with contextlib.suppress(ValueError, OverflowError):
            return _convert(value, choice)
    wanted = " or ".join(_describe(choice) for choice in choices if choice is not types.NoneType)
    raise ConfigError(f"{name} must be {wanted}; got {reprlib.repr(value)}.")


def _convert(value: Any, hint: Any) -> Any:
    origin, is_flag = get_origin(hint), isinstance(value, bool)
    if hint is float and isinstance(value, numbers.Real | str) and not is_flag and math.isfinite(float(value)):
        return float(value)  # Text too, because YAML 1.1 reads 1e-3 as text.
    if hint is int and isinstance(value, numbers.Real | str) and not is_flag and float(value).is_integer():
        return int(float(value))
    if hint is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if origin is tuple and isinstance(value, list | tuple):
        parts = [get_args(hint)[0]] * len(value) if ... in get_args(hint) else get_args(hint)
        return tuple(_convert(item, part) for item, part in zip(value, parts, strict=True))
    if origin is types.UnionType:  # Of a list's items.
        with contextlib.suppress(ValueError):
            return _convert(value, get_args(hint)[0])
        return _convert(value, get_args(hint)[1])
    if origin is Literal:
        fits = value in get_args(hint) and not is_flag
    elif hint in (bool, types.NoneType) or origin is dict:
        fits = isinstance(value, origin or hint)
    else:
        fits = hint not in (int, float, str) and origin is not tuple
    if not fits:
        raise ValueError
    return value


def _describe(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return "one of " + ", ".join(map(str, get_args(hint)))
    if get_args(hint) == (str, ...):
        return "a list of names"
    if ... in get_args(hint):
        return "a list of values"
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", tuple: "a pair of numbers"}
    return words.get(get_origin(hint) or hint, "a section of names and values")


def unknown_name(kind: str, name: str, known: Iterable[str], *, listed: bool = True) -> str:
    """With the nearest `known` names if some are near, and otherwise all of them if `listed`."""
    names, word = {other.lower().lstrip("-"): other for other in known}, str(name).lower().lstrip("-")
    sectioned = [other for other in names if other.endswith(f".{word}")]  # --flip is --augment.flip.
    longer = [other for other in names if other.startswith((f"{word}_", f"{word}-"))]
    if near := (sectioned or difflib.get_close_matches(word[:100], names, 3) or longer)[:3]:
        return f"There is no {kind} named {name!r}. Did you mean {' or '.join(names[other] for other in near)}?"
    return f"There is no {kind} named {name!r}." + (f" Choose from: {', '.join(names.values())}." if listed else "")
