"""YAML that holds plain values: it builds no object, and is no larger in memory than it is written."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from foveal.data.io.text import read_text
from foveal.errors import DatasetError
from foveal.text import printable, quoted

MAX_BYTES = 2**20
MAX_DEPTH = 20


def read_yaml(path: Path, *, limit: int = MAX_BYTES) -> Any:
    """The values, typed by YAML's rules. None for an empty file."""
    with _loader(path, limit) as loader:
        return loader.get_single_data()


def read_yaml_nodes(path: Path, *, limit: int = MAX_BYTES) -> yaml.Node | None:
    """Only the syntax: each node knows its line, and a class named no or 007 stays so."""
    with _loader(path, limit) as loader:
        return loader.get_single_node()


@contextlib.contextmanager
def _loader(path: Path, limit: int) -> Iterator[yaml.SafeLoader]:
    # YAML allows neither tabs nor no-break spaces, and editors put in both.
    text = read_text(path, limit=limit).expandtabs(2).replace("\xa0", " ")
    try:
        yield _Loader(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or "a character is not allowed"
        cure = "" if isinstance(error, _Refused) else " Correct the YAML, and put names and paths in 'single quotes'."
        raise DatasetError(printable(f"{path}, line {line + 1}: {problem}.{cure}")) from error


class _Refused(yaml.MarkedYAMLError):
    """Valid YAML that is not taken. The problem names its own cure."""


class _Loader(yaml.SafeLoader):
    depth = 0

    def fetch_more_tokens(self) -> None:
        if self.flow_level > MAX_DEPTH:  # The scanner looks far ahead, and slows with each open bracket.
            raise _too_deep(self.get_mark())
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            raise yaml.MarkedYAMLError(problem="an escape is out of range", problem_mark=self.get_mark()) from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if self.depth > MAX_DEPTH:
            raise _too_deep(event.start_mark)
        if getattr(event, "tag", None):
            raise _Refused(
                problem=f"tags, such as {quoted(event.tag)}, are not read. Write the plain value",
                problem_mark=event.start_mark,
            )
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            raise _Refused(
                problem="aliases may stand only for single values. Write this one out",
                problem_mark=event.start_mark,  # type: ignore[arg-type]
            )
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:  # YAML would settle it silently.
                    raise _Refused(problem=f"{key.value[:60]} is given twice. Keep one", problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # A number in base 60, such as 1:2:3, takes quadratic time.
        if len(node.value) <= 100 or not node.tag.endswith((":int", ":float")):
            with contextlib.suppress(ValueError):
                return super().construct_object(node, deep)
        raise yaml.MarkedYAMLError(
            problem=f"{quoted(node.value)} is no valid number or date", problem_mark=node.start_mark
        )


def _too_deep(mark: Any) -> _Refused:
    return _Refused(problem=f"it is nested too deeply. Keep within {MAX_DEPTH} levels", problem_mark=mark)
