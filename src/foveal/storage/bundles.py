"""A backbone or text encoder that was a local folder, copied into a published model so that it needs no path."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from foveal.models.adapters import holds_backbone
from foveal.storage import files, folder

_ROLES = "backbone", "second", "text_encoder"  # A detector's backbone may have a second within it.
_NAME = re.compile(rf"\./({'|'.join(_ROLES)})-[0-9a-f]{{8}}")
_SETTINGS = (
    *("config.json", "preprocessor_config.json", "processor_config.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)
_MODULES = "modules.json"  # sentence-transformers' list of steps, each of which may have a folder.
_VOCABULARIES = "tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "added_tokens.json"
_LICENCES = "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"
_SHARDS = "model.safetensors.index.json"
_STEP = re.compile(r"\w[\w.-]*")
_FILE = re.compile(rf"({'|'.join(_ROLES)})-[0-9a-f]{{8}}(/\w[\w.-]*){{1,2}}")


def pretrained(config: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Each description of a pretrained model, with its role and whether its files are read at loading."""
    for role in _ROLES:
        if isinstance(part := config.get(role), dict):
            # Fine-tuning saves every weight, and so does a detector on a model of foveal's.
            yield role, part, not holds_backbone(config) and part.get("kind") != "foveal"
            yield from pretrained(part)
    if isinstance(config.get("model"), dict):
        yield from pretrained(config["model"])


def locate(config: Mapping[str, Any], path: Path) -> None:
    """Give the copies their absolute paths, as any other local backbone has."""
    for _, part, _ in pretrained(config):
        if _NAME.fullmatch(str(part.get("name"))):
            part["name"] = os.path.abspath(path / part["name"])


def listed(config: Mapping[str, Any]) -> list[str]:
    """The copied files, relative to the model folder. No name leads out of it."""
    with suppress(LookupError, TypeError):
        return [name for name in config[folder.PUBLISHED]["files"] if _FILE.fullmatch(name)]
    return []


def name_for(role: str, part: Mapping[str, Any]) -> str:
    """Another backbone gets another name, so that the earlier model stays whole until it is replaced."""
    return f"{role}-{folder.checksum(part, 'name')}"


def contents(source: Path) -> list[str]:
    """What the loaders read, and the licence. Such a folder may also hold logs, arguments and data."""
    steps = {"1_Pooling"}
    if (source / _MODULES).is_file():
        with files.reading(source / _MODULES):
            steps |= {step["path"] for step in json.loads((source / _MODULES).read_bytes())}
    inner = (f"{step}/{name}" for step in sorted(filter(_STEP.fullmatch, steps)) for name in _own_files(source / step))
    return [*_own_files(source), *inner]


def _own_files(source: Path) -> list[str]:
    weights = ["model.safetensors"]
    if not (source / weights[0]).is_file():
        weights = ["pytorch_model.bin"]
        if (source / _SHARDS).is_file():
            with files.reading(source / _SHARDS):
                shards = files.read_json(source / _SHARDS)["weight_map"].values()
                weights = [_SHARDS, *sorted({Path(name).name for name in shards})]
    names = *_SETTINGS, _MODULES, *_VOCABULARIES, *_LICENCES, *weights
    return [name for name in names if (source / name).is_file()]


def copy(source: Path, target: Path) -> None:
    with files.reading(source):
        content = source.read_bytes()
        if source.name in _SETTINGS:
            content = json.dumps(without_paths(json.loads(content)), indent=1).encode()
    files.write_bytes(target, content)


def without_paths(settings: Any) -> Any:
    """Remove the local paths that the libraries record in their settings."""

    def is_path(key: str, value: Any) -> bool:
        named = key.endswith(("path", "file", "dir")) and isinstance(value, str)
        return named and (key.endswith("name_or_path") or os.path.isabs(value))

    if not isinstance(settings, dict):
        return settings
    return {key: without_paths(value) for key, value in settings.items() if not is_path(key, value)}


def remove(out: Path, names: set[str]) -> None:
    for path in (out / name for name in sorted(names)):
        with suppress(OSError):
            if path.parent.resolve().is_relative_to(out.resolve()):
                path.unlink()
                os.removedirs(path.parent)  # As far up as they are empty.
