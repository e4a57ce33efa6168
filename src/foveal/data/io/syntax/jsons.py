"""JSON and JSON Lines."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from foveal.data.io.text import numbered_lines
from foveal.errors import DatasetError
from foveal.text import quoted

MAX_VALUES = 20_000_000

_NEXT_ENTRY = re.compile(r"\s*[\[,]\s*")

Pairs = list[tuple[str, Any]]


class _Repeated(Exception):
    """A key that one object has twice."""


def unique(pairs: Pairs) -> dict[str, Any]:
    entry = dict(pairs)
    if len(entry) < len(pairs):
        for key, value in pairs:
            if entry[key] != value:
                raise _Repeated(key)
    return entry


def parse_json(
    name: str,
    text: str,
    example: str,
    *,
    objects: Callable[[Pairs], Any] = unique,
    numbers: bool = False,
    max_values: int | None = None,
) -> Any:
    """NaN, which pandas writes for a gap, is None.

    Args:
        name: What messages call the text.
        example: A little JSON of the kind that is expected, for messages.
        objects: Makes each object from its pairs. By default a key may not have two values; `tuple` keeps all.
        numbers: Whether to convert numbers. If not, they stay as they were written, so that 7 and "7" are one id.
        max_values: In place of MAX_VALUES, where `objects` drops most of them.
    """
    _check_size(name, text, max_values or MAX_VALUES)
    return _decoded(_decoder(objects, numbers), name, text, f"Correct the JSON, which should read like {example}")


def parse_json_lines(name: str, text: str, example: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number and object of each line that is not blank. Numbers stay as they were written."""
    _check_size(name, text, MAX_VALUES)
    decoder, cure = _decoder(unique, numbers=False), f"Write one object on each line, like {example}"
    for line, written in numbered_lines(name, text):
        if not isinstance(record := _decoded(decoder, name, written, cure, line), dict):
            raise DatasetError(f"{name}, line {line}: This is not an object. {cure}")
        yield line, record


def first_entries(text: str, count: int) -> list[Any]:
    """Those of a JSON list, as far as they are whole and sound. The text may stop anywhere."""
    decoder, at = _decoder(dict, numbers=False), text.find("[")
    entries: list[Any] = []
    with contextlib.suppress(ValueError, RecursionError):
        while len(entries) < count and (start := _NEXT_ENTRY.match(text, at)):
            entry, at = decoder.raw_decode(text, start.end())
            entries.append(entry)
    return entries


def _decoder(objects: Callable[[Pairs], Any], numbers: bool) -> json.JSONDecoder:
    number = None if numbers else str
    return json.JSONDecoder(
        object_pairs_hook=objects, parse_int=number, parse_float=number, parse_constant=lambda _: None, strict=False
    )


def _check_size(name: str, text: str, limit: int) -> None:
    """Three characters can make an object of 70 bytes. Marks inside strings count too, to keep this quick."""
    if len(text) > limit and sum(map(text.count, ",[{")) > limit:
        raise DatasetError(f"{name} is over the limit of {limit:,} values for JSON. Give a part of it.")


def _decoded(decoder: json.JSONDecoder, name: str, text: str, cure: str, line: int | None = None) -> Any:
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        line, problem = line or error.lineno, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except _Repeated as error:
        problem, cure = f"one object has {quoted(error.args[0])} twice", "Keep one of them."
    except RecursionError:
        problem = "it is nested too deeply"
    except DatasetError:
        raise
    except ValueError:
        problem = "a number has thousands of digits"
    raise DatasetError(f"{name}, line {line}: {problem}. {cure}" if line else f"{name}: {problem}. {cure}")
