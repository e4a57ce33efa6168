"""XML as a small tree that remembers its lines. Entities are never expanded, and nothing is fetched."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from foveal.data.io.text import read_text
from foveal.data.layouts.boxes.folders import sample_of
from foveal.data.layouts.places import Place

MAX_XML_BYTES = 8 * 2**20
MAX_XML_DEPTH = 32
MAX_XML_TAGS = 1_000_000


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
    text = re.sub(r"\A\s*<\?xml\s[^>]*>", lambda found: "\n" * found[0].count("\n"), _decode(file))
    if text.count("<") + text.count("/>") > MAX_XML_TAGS:  # <a/> stands for two.
        raise Place(file, 1).error(f"the file is over the limit of {MAX_XML_TAGS:,} tags. Cut its image into tiles.")
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise Place(file, error.lineno).error(
            f"the XML is damaged at column {error.offset + 1}: {expat.ErrorString(error.code)}. "
            "Close every tag and write & as &amp;, or export the file again."
        ) from error
    return stack[0].children[0]


def _decode(file: Path) -> str:
    """A declared encoding such as GBK is believed only if the file is not UTF-8, since editors leave it stale."""
    declared = re.match(
        rb"""\s*<\?xml[^>]*encoding\s*=\s*["']((?!utf|iso-8859-1\b|punycode|idna)[\w-]+)""", sample_of(file, 200), re.I
    )
    if declared and file.stat().st_size <= MAX_XML_BYTES and b"\0" not in (raw := file.read_bytes()):
        for encoding in ("utf-8", declared[1].decode()):
            with suppress(ValueError, LookupError):
                return raw.decode(encoding).encode().decode()  # The round trip refuses halves of surrogate pairs.
    return read_text(file, limit=MAX_XML_BYTES)
