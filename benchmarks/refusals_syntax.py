"""Cases for refusals.py: text, JSON and YAML past their limits."""

from functools import partial
from pathlib import Path

from foveal.data.io.structured import parse_json, read_yaml
from foveal.data.io.text import read_lines, read_text


def written(path: Path, head: bytes, unit: bytes = b"", times: int = 0, tail: bytes = b"") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.writelines((head, unit * times, tail))
    return path


def sparse(path: Path, head: bytes, size: int) -> Path:
    """A file of any size that takes no room on the disk."""
    with open(written(path, head), "ab") as file:
        file.truncate(size)
    return path


def _json(path: Path) -> object:
    return parse_json(path.name, read_text(path), "[]")


def case_text_of_10_GB(folder: Path) -> partial:
    return partial(read_text, sparse(folder / "a.txt", b"a", 10**10))


def case_text_of_250_million_lines(folder: Path) -> partial:
    return partial(read_lines, written(folder / "a.txt", b"a", b"\n", 250_000_000))


def case_JSON_of_80_million_lists(folder: Path) -> partial:
    return partial(_json, written(folder / "a.json", b"[", b"[],", 80_000_000, b"[]]"))


def case_JSON_a_million_deep(folder: Path) -> partial:
    return partial(_json, written(folder / "a.json", b"", b"[", 10**6))


def case_YAML_a_million_deep(folder: Path) -> partial:
    return partial(read_yaml, written(folder / "a.yaml", b"", b"[", 10**6))
