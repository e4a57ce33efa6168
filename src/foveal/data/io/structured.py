"""JSON, YAML and XML, parsed within limits. No object is built, no entity expanded and nothing fetched."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.parsers import expat

import yaml

from foveal.data.io.encodings import CONVENTIONS
from foveal.data.io.text import Place, numbered_lines, read_text, sample_bytes
from foveal.errors import DatasetError
from foveal.text import quoted

MAX_JSON_VALUES = 20_000_000
MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 20

_NEXT_ENTRY = re.compile(r"\s*[\[,]\s*")

JsonPairs = list[tuple[str, Any]]
MAX_XML_BYTES = 8 * 2**20
MAX_XML_DEPTH = 32
MAX_XML_TAGS = 1_000_000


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

    def plain(node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {str(plain(key)): plain(value) for key, value in node.value}
        return node.value if isinstance(node, yaml.ScalarNode) else list(map(plain, node.value))

    # YAML allows neither tabs nor no-break spaces, and editors put in both.
    text = read_text(path, limit=MAX_YAML_BYTES).expandtabs(2).replace("\xa0", " ")
    try:
        return (root := _YamlLoader(text).get_single_node()) and plain(root)
    except (ValueError, OverflowError):
        raise Place(path).error("an escape is out of range. Put names and paths in 'single quotes'.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or "a character is not allowed"
        cure = getattr(error, "note", None) or "Correct the YAML, and put names and paths in 'single quotes'."
        raise Place(path, line + 1).error(f"{problem}. {cure}") from error


class _YamlLoader(yaml.SafeLoader):
    """Refuses what would be larger in memory than it is written, and what YAML would settle silently."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()

        def refusal(problem: str, cure: str, at: Any = event) -> yaml.YAMLError:
            return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark, note=cure)

        if self.depth > MAX_YAML_DEPTH:
            raise refusal("it is nested too deeply", f"Keep within {MAX_YAML_DEPTH} levels.")
        if getattr(event, "tag", None):
            raise refusal(f"tags, such as {quoted(event.tag)}, are not read", "Write the plain value.")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            raise refusal("aliases may stand only for single values", "Write this one out.")
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise refusal(f"{key.value[:60]} is given twice", "Keep one.", key)
                seen.add(key.value)
        return node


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


def read_xml(file: Path) -> Element:
    parser = expat.ParserCreate()
    parser.buffer_text = True
    stack = [Element("", Place(file, 1))]

    def start(tag: str, attributes: object) -> None:
        element = Element(tag.rpartition(":")[2].lower(), Place(file, parser.CurrentLineNumber))
        if len(stack) > MAX_XML_DEPTH:
            raise element.place.error(f"elements are nested over the limit of {MAX_XML_DEPTH} deep. Export it again.")
        stack[-1].children.append(element)
        stack.append(element)

    def doctype(name: str, system: str | None, public: str | None, has_definitions: int) -> None:
        if system or has_definitions:
            raise Place(file, parser.CurrentLineNumber).error(
                "a <!DOCTYPE> that can define entities is not allowed. Remove it, and write the values out."
            )

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: stack.pop()
    parser.CharacterDataHandler = lambda text: stack[-1].pieces.append(text)
    parser.StartDoctypeDeclHandler = doctype
    # The declaration has served by now, and is an error after a blank line.
    text = re.sub(r"\A\s*<\?xml\s[^>]*>", lambda found: "\n" * found[0].count("\n"), _xml_text(file))
    if text.count("<") + text.count("/>") > MAX_XML_TAGS:  # <a/> stands for two.
        raise Place(file).error(f"the file is over the limit of {MAX_XML_TAGS:,} tags. Cut its image into tiles.")
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise Place(file, error.lineno).error(
            f"the XML is damaged at column {error.offset + 1}: {expat.ErrorString(error.code)}. "
            "Close every tag and write & as &amp;, or export the file again."
        ) from error
    return stack[0].children[0]


def _xml_text(file: Path) -> str:
    """A declared encoding such as GBK is believed only if the file is not UTF-8, since editors leave it stale."""
    declared = re.match(
        rb"""\s*<\?xml[^>]*encoding\s*=\s*["']((?!utf|iso-8859-1\b|punycode|idna)[\w-]+)""",
        sample_bytes(file, 200),
        re.I,
    )
    if (
        declared
        and not CONVENTIONS.get().encoding
        and file.stat().st_size <= MAX_XML_BYTES
        and b"\0" not in (raw := file.read_bytes())
    ):
        for encoding in ("utf-8", declared[1].decode()):
            with suppress(ValueError, LookupError):
                return raw.decode(encoding).encode().decode()  # The round trip refuses halves of surrogate pairs.
    return read_text(file, limit=MAX_XML_BYTES)
