"""A pretrained model's files, from a folder or the Hugging Face hub. What is cached never touches the network."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from foveal.errors import ModelError
from foveal.models.weights import first_bytes, read_weights

DEFAULT_BACKBONE = "facebook/dinov2-small"
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"
_SHARDS = "model.safetensors.index.json"
_MOST_JSON_BYTES = 2**24  # The names of ImageNet-21k's classes take 3 MB.


class Role(NamedTuple):
    """How messages speak of a model."""

    noun: str
    flag: str
    example: str


BACKBONE = Role("backbone", "--backbone", DEFAULT_BACKBONE)


class Repository(NamedTuple):
    name: str  # A hub name or an absolute path.
    role: Role = BACKBONE

    @classmethod
    def locate(cls, source: str | os.PathLike[str], role: Role = BACKBONE) -> "Repository":
        """A folder, a name on the hub, or one of timm's own names, such as vit_small_patch16_224."""
        name = os.path.expanduser(source)
        if os.path.isdir(name):
            return cls(os.path.abspath(name), role)
        bare = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
        if not os.path.isfile(name) and (found := bare if re.fullmatch(_HUB_NAME, bare) else _of_timm(bare)):
            return cls(found, role)
        problem = "is a file" if os.path.isfile(name) else "is not a folder, nor a model's name on the hub"
        raise ModelError(
            f"The {role.noun} {name} {problem}. Give {role.flag} a name such as {role.example}, or a folder with "
            "config.json and model.safetensors."
        )

    def __str__(self) -> str:
        return f"{self.role.noun} {self.name}"

    def find(self, file: str, *, offline: bool = False) -> Path | None:
        """None if there is no such file. With `offline`, only the cache is searched."""
        if os.path.isabs(self.name):
            return path if (path := Path(self.name, file)).is_file() else None

        import huggingface_hub as hub
        from huggingface_hub import errors

        try:
            cached = hub.try_to_load_from_cache(self.name, file)
            if isinstance(cached, str):
                return Path(cached)
            # The cache also remembers what the hub does not have.
            return None if offline or cached is not None else Path(hub.hf_hub_download(self.name, file))
        except Exception as error:  # The HTTP client, and so what it raises, differs between releases.
            absent = isinstance(error, errors.EntryNotFoundError | errors.RepositoryNotFoundError)
            absent = absent and not isinstance(error, errors.LocalEntryNotFoundError)
            # A mirror may answer with a bare 404, which the client takes for a failed connection.
            if offline or absent or getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None
            raise ModelError(
                f"Cannot download the {self} ({_gist(error).partition('. ')[0]}). Check the name and the network. Or "
                f"run `hf download {self.name} --local-dir DIR` elsewhere, copy DIR here and pass {self.role.flag} DIR."
            ) from error

    def settings(self, file: str, *, offline: bool = False) -> dict[str, Any]:
        """Of a JSON file that may be absent."""
        return {} if (path := self.find(file, offline=offline)) is None else _read_json(path)

    def config(self) -> dict[str, Any]:
        if path := self.find("config.json"):
            return _read_json(path)
        if os.path.isabs(self.name):
            raise ModelError(f"The {self} has no config.json. Give a folder that transformers or timm saved.")
        cause = "there is no such folder, and the hub has no public model of that name with a config.json"
        raise ModelError(f"Cannot find the {self}: {cause}. Check the name.")

    def weights(self) -> dict[str, Tensor]:
        for offline in (True, False):
            if path := self.find("model.safetensors", offline=offline):
                return read_weights(path)
            if os.path.isabs(self.name) and (index := self.settings(_SHARDS)):
                with self.loading():  # By their last names, so that the index cannot lead out of the folder.
                    shards = {Path(self.name, Path(file).name) for file in index["weight_map"].values()}
                return {key: x for shard in sorted(shards) for key, x in read_weights(shard).items()}
            if path := self.find("pytorch_model.bin", offline=offline):
                return read_weights(path)
        raise ModelError(f"{self.name} has no model.safetensors. Give a folder with the {self.role.noun}'s weights.")

    @contextmanager
    def loading(self, file: str = "") -> Iterator[None]:
        """Round another library's use of what the files say."""
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # They raise all kinds for a damaged file.
            where = f" ({file})" if file else ""
            raise ModelError(f"Cannot load the {self}{where}: {_gist(error)}. Download it again.") from error


def require_present(saved_name: str) -> None:
    """Of the backbone that a model folder names."""
    if os.path.isabs(saved_name) and not os.path.isdir(saved_name):
        raise ModelError(f"Its backbone was in {saved_name}, which is gone. Give --backbone the new folder.")


def _of_timm(name: str) -> str | None:
    if not re.fullmatch(r"\w[\w.-]*", name):  # A path, for which timm need not be imported.
        return None
    import timm

    try:
        found = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # An unknown tag.
        return None
    return found.hf_hub_id if found else None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        first_bytes(path)
        if path.stat().st_size > _MOST_JSON_BYTES:
            raise ValueError(f"it has over {_MOST_JSON_BYTES:,} bytes")
        if not isinstance(data := json.loads(path.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
        return data
    except ModelError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Download it again.") from error


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
