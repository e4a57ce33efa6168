"""What describes a YOLO dataset: its data.yaml, or a plain list of class names."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from foveal.data.io.syntax.yamls import read_yaml_nodes
from foveal.data.io.text import read_text
from foveal.data.labelled import split_in, split_named
from foveal.data.layouts.boxes.folders import MAX_CANDIDATES, BoxTree, sample_of
from foveal.data.layouts.boxes.yolo_rows import Classes
from foveal.data.layouts.places import Place
from foveal.data.layouts.tree import MAX_PARTS, folded, parts_of
from foveal.data.layouts.values import shown, to_label
from foveal.errors import DatasetError
from foveal.text import format_names, printable

MAX_CONFIG_BYTES = 2**20
MAX_SOURCES = 1_000
YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILES = ("obj.names", "classes.txt", "classes.names", "_darknet.labels")

_LONGEST = 4096  # Aliases can repeat one value many times.
_EXAMPLE = "names: [cat, dog]"


class Config(NamedTuple):
    classes: Classes
    base: str
    splits: dict[tuple[str, str], Place]  # The split, and a folder or list of its images as it was written.


def is_config(file: Path, *, with_splits: bool = False) -> bool:
    sample = sample_of(file, 2**16)
    keys = [rb"names|nc", *([rb"train|val|valid|test"] if with_splits else [])]
    return all(re.search(rb"""(?<![\w-])(?:%b)["']?[ \t]*:""" % key, sample) for key in keys)


def config_in(tree: BoxTree, folder: Path) -> Path | None:
    files = tree.files(folder, *YAML_SUFFIXES)
    usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
    found = list(filter(is_config, usual)) or [f for f in files[:MAX_CANDIDATES] if is_config(f, with_splits=True)]
    if len(found) > 1 and not usual:
        raise DatasetError(
            f"{printable(folder)} has {format_names(f.name for f in found)}. Give the path of the one to use."
        )
    return found[0] if found else None


def classes_in(tree: BoxTree, folder: Path) -> Classes | None:
    if (config := config_in(tree, folder)) and (classes := read_config(config).classes).names:
        return classes
    files = {file.name.lower(): file for file in tree.files(folder, *NAME_FILES, ".names")}
    usual = [files[name] for name in NAME_FILES if name in files]
    found = usual or [file for name, file in files.items() if name.endswith(".names")]
    return _read_names(found[0]) if found else None


def _read_names(file: Path) -> Classes:
    names: dict[int, str] = {}
    for number, line in enumerate(read_text(file, limit=MAX_CONFIG_BYTES).rstrip().split("\n"), 1):
        if line.strip():
            names[len(names)] = to_label(line, Place(file, number))
        elif names:
            raise Place(file, number).error(
                "a blank line leaves the numbers of the later classes in doubt. Remove it, or name its class."
            )
    return Classes(names, file)


def read_config(file: Path) -> Config:
    """Only the syntax is parsed: no object is built, no alias is expanded, and a class named no or 007 stays so."""
    root = read_yaml_nodes(file, limit=MAX_CONFIG_BYTES)
    if not isinstance(root, yaml.MappingNode):
        raise Place(file, 1).error(
            f"this is not a YOLO dataset. It should have lines like train: images and {_EXAMPLE}"
        )
    fields: dict[str, yaml.Node] = {}
    for key, value in root.value:
        if fields.setdefault(name := _text(file, key).lower(), value) is not value:
            raise _place(file, key).error(f"{shown(name)} is there twice. Keep one.")
    splits = {
        (split, path): _place(file, item)
        for name, node in fields.items()
        if (split := split_named(name))
        for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])
        if (path := _path(file, item))
    }
    if len(splits) > MAX_SOURCES:
        raise Place(file, 1).error(f"the splits are over the limit of {MAX_SOURCES:,} paths. Name folders, not images.")
    names = _names(file, fields["names"]) if "names" in fields else {}
    if (
        names
        and "nc" in fields
        and (count := _path(file, fields["nc"])) not in ("", str(len(names)), f"{len(names)}.0")
    ):
        raise _place(file, fields["nc"]).error(f"nc is {shown(count)}, but names has {len(names)}. Correct one.")
    base = _path(file, fields["path"]) if "path" in fields else ""
    return Config(Classes(names, file, "kpt_shape" in fields), base, splits)


def _place(file: Path, node: yaml.Node) -> Place:
    return Place(file, node.start_mark.line + 1)


def _text(file: Path, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _place(file, node).error("a list or mapping stands where one value should. Write a name or a path.")
    if len(node.value) > _LONGEST:
        raise _place(file, node).error(f"the value is over the limit of {_LONGEST:,} characters. Shorten it.")
    return str(node.value).strip()


def _path(file: Path, node: yaml.Node) -> str:
    return "" if (text := _text(file, node)).lower() in ("null", "none", "~") else text


def _names(file: Path, node: yaml.Node) -> dict[int, str]:
    items: dict[int, yaml.Node] = {}
    if isinstance(node, yaml.SequenceNode):
        items = dict(enumerate(node.value))
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not re.fullmatch(r"\d{1,9}", number := _text(file, key)):
                raise _place(file, key).error(f"{shown(number)} is not a class's number. Write lines like 0: cat")
            if items.setdefault(int(number), value) is not value:
                raise _place(file, key).error(f"class {number} is named twice. Give each name its own number.")
    elif _path(file, node):
        raise _place(file, node).error(f"names is not a list. Write it like {_EXAMPLE}")
    return {number: to_label(_text(file, item), _place(file, item)) for number, item in items.items()}


def locate(tree: BoxTree, file: Path, base: str, written: str) -> Path | None:
    """The folder or list that a data.yaml means.

    Paths are often those of another machine, and Roboflow's start with a needless "../". So leading folders are
    dropped until something is found, but never the one that names the split.
    """
    for root in (base, ""):
        literal = os.path.normpath(file.parent.joinpath(*(text.replace("\\", "/") for text in (root, written))))
        if os.path.exists(literal):
            return Path(literal)
    parts = [*parts_of(base), *parts_of(written)][-MAX_PARTS:]
    last = max((i for i, part in enumerate(parts) if split_in(part)), default=len(parts) - 1)
    for start in range(last + 1):
        if folder := tree.descend(file.parent, parts[start:-1]):
            lists = (path for path in tree.files(folder, ".txt") if folded(path.name) == folded(parts[-1]))
            if found := tree.descend(folder, parts[-1:]) or next(lists, None):
                return found
    return None
