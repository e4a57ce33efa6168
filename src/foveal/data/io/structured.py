"""JSON, YAML and XML, parsed within limits. No object is built, no entity expanded and nothing fetched."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser, ParseError

from foveal.data.io.encodings import CONVENTIONS, following
from foveal.data.io.text import Place, numbered_lines, read_start, read_text
from foveal.errors import DatasetError
from foveal.text import quoted

MAX_JSON_VALUES = 20_000_000
MAX_YAML_BYTES = 2**20
MAX_XML_BYTES = 8 * 2**20
MAX_XML_DEPTH = 32
MAX_XML_TAGS = 1_000_000

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']((?!iso-8859-1\b|punycode|idna)[\w-]+)""", re.IGNORECASE)
_NEXT_ENTRY = re.compile(r"\s*[\[,]\s*")

JsonPairs = list[tuple[str, Any]]


class _Repeated(Exception):
    """A key that one object has twice."""


def unique_keys(pairs: JsonPairs) -> dict[str, Any]:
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
    return _parse(_decoder(objects, numbers), name, text, f"Correct the JSON, which should read like {example}")


def parse_json_lines(name: str, text: str, example: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number and object of each line that is not blank. Numbers stay as they were written."""
    _check_size(name, text, MAX_JSON_VALUES)
    decoder, cure = _decoder(unique_keys, numbers=False), f"Write one object on each line, like {example}"
    for line, written in numbered_lines(name, text):
        if not isinstance(record := _parse(decoder, name, written, cure, line), dict):
            raise DatasetError(f"{name}, line {line}: This is not an object. {cure}")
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


def _parse(decoder: json.JSONDecoder, name: str, text: str, cure: str, line: int | None = None) -> Any:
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


def read_yaml(path: Path) -> Any:
    """Dicts, lists and strings only, so that a class named no or 007 stays so. None for an empty file."""
    # YAML allows neither tabs nor no-break spaces, and editors put in both.
    text, nodes = read_text(path, limit=MAX_YAML_BYTES).expandtabs(2).replace("\xa0", " "), itertools.count()

    def plain(node: yaml.Node) -> Any:
        if next(nodes) > MAX_YAML_BYTES:
            raise Place(path).error(f"its aliases are over the limit of {MAX_YAML_BYTES:,} values. Write them out.")
        if node.tag.rpartition(":")[2] not in ("str", "seq", "map"):
            raise Place(path).error(f"tags, such as {quoted(node.tag)}, are not read. Write the plain value.")
        if isinstance(node, yaml.MappingNode):
            return unique_keys([(str(plain(key)), plain(value)) for key, value in node.value])
        return node.value if isinstance(node, yaml.ScalarNode) else list(map(plain, node.value))

    try:
        return (root := yaml.compose(text, yaml.BaseLoader)) and plain(root)
    except _Repeated as error:
        raise Place(path).error(f"{error.args[0][:60]} is given twice. Keep one.") from None
    except RecursionError:
        raise Place(path).error("it is nested too deeply, or an alias holds itself. Write it out plainly.") from None
    except DatasetError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", str(error).split("\n")[0])
        place = Place(path, mark.line + 1 if mark else 0)
        raise place.error(f"{problem}. Correct the YAML, and put names and paths in 'single quotes'.") from error


@dataclass(slots=True)
class Element:
    tag: str  # In lower case, with no namespace.
    place: Place
    children: list["Element"] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip()

    def child(self, tag: str) -> "Element | None":
        found = [child for child in self.children if child.tag == tag]
        for other in found[1:]:
            if other.children or other.text != found[0].text:
                raise other.place.error(f"<{self.tag[:60]}> has a second <{tag}>. Keep one.")
        return found[0] if found else None

    def text_of(self, tag: str) -> str:
        return child.text if (child := self.child(tag)) else ""


class _Builder:
    """What the parser feeds. Unlike ElementTree's own elements, these know their lines."""

    def __init__(self, file: Path) -> None:
        self.file, self.stack = file, [Element("", Place(file))]
        self.parser = DefusedXMLParser(target=self)

    def start(self, tag: str, attributes: object) -> None:
        element = Element(tag.rpartition("}")[2].lower(), Place(self.file, self.parser.parser.CurrentLineNumber))
        if len(self.stack) > MAX_XML_DEPTH:
            raise element.place.error(f"elements are nested over the limit of {MAX_XML_DEPTH} deep. Export it again.")
        self.stack[-1].children.append(element)
        self.stack.append(element)

    def end(self, tag: str) -> None:
        self.stack.pop()

    def data(self, text: str) -> None:
        self.stack[-1].pieces.append(text)

    def close(self) -> Element:
        return self.stack[0].children[0]


def read_xml(file: Path) -> Element:
    # A declared encoding such as GBK is believed only if the file is not UTF-8, since editors leave it stale.
    declared = _DECLARED.match(read_start(file, 200))
    with following(CONVENTIONS.get().expecting(declared[1].decode() if declared else None)):
        text = read_text(file, limit=MAX_XML_BYTES)
    if text.count("<") + text.count("/>") > MAX_XML_TAGS:  # <a/> stands for two.
        raise Place(file).error(f"the file is over the limit of {MAX_XML_TAGS:,} tags. Cut its image into tiles.")
    parser = _Builder(file).parser
    try:
        # The declaration has served by now, and is an error after a blank line.
        parser.feed(re.sub(r"\A\s*<\?xml\s[^>]*>", lambda found: "\n" * found[0].count("\n"), text))
        return parser.close()
    except DefusedXmlException:
        raise Place(file, parser.parser.CurrentLineNumber).error(
            "a <!DOCTYPE> that defines entities is not allowed. Remove it, and write the values out."
        ) from None
    except ParseError as error:
        raise Place(file, error.position[0]).error(
            f"the XML is damaged: {error}. Close every tag and write & as &amp;, or export the file again."
        ) from error
