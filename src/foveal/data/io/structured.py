"""JSON, YAML and XML, parsed within limits. No object is built, no entity expanded and nothing fetched."""

import contextlib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import yaml
from defusedxml import ElementTree

from foveal.data.io.encodings import CONVENTIONS, following
from foveal.data.io.text import numbered_lines, read_start, read_text
from foveal.errors import DatasetError
from foveal.text import quoted

MAX_JSON_VALUES = 20_000_000
MAX_YAML_BYTES = 2**20
MAX_XML_DEPTH = 32

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']((?!iso-8859-1\b|punycode|idna)[\w-]+)""", re.IGNORECASE)
_NEXT_ENTRY = re.compile(r"\s*[\[,]\s*")

JsonPairs = list[tuple[str, Any]]


def unique_keys(pairs: JsonPairs) -> dict[str, Any]:
    entry = dict(pairs)
    if len(entry) < len(pairs) and (repeated := [key for key, value in pairs if entry[key] != value]):
        raise ValueError(f"one object has {quoted(repeated[0])} twice")
    return entry


def _refusal(name: object, error: Exception, cure: str) -> DatasetError:
    problem = "it is nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
    return DatasetError(f"{name}: {problem[:500]}. {cure}")


def parse_json(
    name: str,
    text: str,
    example: str,
    *,
    objects: Callable[[JsonPairs], Any] = unique_keys,
    numbers: bool = False,
    max_values: int | None = None,
) -> Any:
    """NaN, which pandas writes for a gap, is None.

    Args:
        name: What messages call the text.
        example: A little JSON of the kind that is expected, for messages.
        objects: Makes each object from its pairs. By default a key may not have two values; `tuple` keeps all.
        numbers: Whether to convert numbers. If not, they stay as they were written, so that 7 and "7" are one id.
        max_values: In place of MAX_JSON_VALUES, where `objects` drops most of them.
    """
    _check_size(name, text, max_values or MAX_JSON_VALUES)
    try:
        return _decoder(objects, numbers).decode(text)
    except (ValueError, RecursionError) as error:
        raise _refusal(name, error, f"Correct the JSON, which should read like {example}") from error


def parse_json_lines(name: str, text: str, example: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number and object of each line that is not blank. Numbers stay as they were written."""
    _check_size(name, text, MAX_JSON_VALUES)
    decoder = _decoder(unique_keys, numbers=False)
    for line, written in numbered_lines(name, text):
        try:
            if not isinstance(record := decoder.decode(written), dict):
                raise ValueError("this is not an object")
        except (ValueError, RecursionError) as error:
            raise _refusal(f"{name}, line {line}", error, f"Write one object on each line, like {example}") from error
        yield line, record


def first_entries(text: str, count: int) -> list[Any]:
    """Those of a JSON list, as far as they are complete and valid. The text may stop anywhere."""
    decoder, at = _decoder(dict, numbers=False), text.find("[")
    entries: list[Any] = []
    with contextlib.suppress(ValueError, RecursionError):
        while len(entries) < count and (start := _NEXT_ENTRY.match(text, at)):
            entry, at = decoder.raw_decode(text, start.end())
            entries.append(entry)
    return entries


def _decoder(objects: Callable[[JsonPairs], Any], numbers: bool) -> json.JSONDecoder:
    number = None if numbers else str
    return json.JSONDecoder(
        object_pairs_hook=objects, parse_int=number, parse_float=number, parse_constant=lambda _: None, strict=False
    )


def _check_size(name: str, text: str, limit: int) -> None:
    """Three characters can make an object of 70 bytes. Punctuation inside strings counts too, to keep this quick."""
    if len(text) > limit and sum(map(text.count, ",[{")) > limit:
        raise DatasetError(f"{name} is over the limit of {limit:,} values for JSON. Give a part of it.")


class _TextLoader(yaml.BaseLoader):
    """It heeds no tag, and an alias is a reference that is never expanded."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if len(mapping := super().construct_mapping(node, deep)) < len(node.value):
            keys = Counter(key.value for key, _ in node.value)
            raise ValueError(f"{quoted(keys.most_common(1)[0][0])} is given twice")
        return mapping


def read_yaml(path: Path) -> Any:
    """Dicts, lists and strings only, so that a class named no or 007 stays so. None for an empty file."""
    # YAML allows neither tabs nor no-break spaces, and editors put in both.
    text = read_text(path, limit=MAX_YAML_BYTES).expandtabs(2).replace("\xa0", " ")
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise _refusal(path, error, "Correct the YAML, and put names and paths in 'single quotes'.") from error


def read_xml(file: Path, *, limit: int) -> Element:
    """With its tags in lower case, and without namespaces."""
    # A declared encoding such as GBK is believed only if the file is not UTF-8, since editors leave it stale.
    declared = _DECLARED.match(read_start(file, 200))
    with following(CONVENTIONS.get().expecting(declared[1].decode() if declared else None)):
        text = read_text(file, limit=limit).lstrip()
    try:
        level = [root := ElementTree.fromstring(text)]
    except (ElementTree.ParseError, ValueError) as error:
        cure = "Close every tag, write & as &amp; and define no entities, or export the file again."
        raise _refusal(f"{file}: the XML cannot be read", error, cure) from error
    for _ in range(MAX_XML_DEPTH):
        for element in level:
            element.tag = sys.intern(element.tag.rpartition("}")[2].lower())
        if not (level := [child for element in level for child in element]):
            return root
    raise DatasetError(f"{file} is nested over the limit of {MAX_XML_DEPTH} elements deep. Export it again.")
