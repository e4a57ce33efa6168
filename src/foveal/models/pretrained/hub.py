"""A pretrained model's files, from a folder or the Hugging Face hub. What is cached never touches the network."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from foveal.errors import ModelError
from foveal.models.weights import first_bytes, read_weights

DEFAULT_BACKBONE = "facebook/dinov2-small"
_HUB_NAME = r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w.-]*(/\w[\w.-]*)*))?"
_SHARDS = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors", _SHARDS, "pytorch_model.bin"
_MOST_JSON_BYTES = 2**24  # The names of ImageNet-21k's classes take 3 MB.

Opened = TypeVar("Opened")


class Role(NamedTuple):
    """How messages speak of a model."""

    noun: str
    flag: str
    example: str


BACKBONE = Role("backbone", "--backbone", DEFAULT_BACKBONE)


class Repository(NamedTuple):
    location: str  # A hub name or an absolute path.
    role: Role = BACKBONE
    revision: str | None = None
    alias: str | None = None  # A timm name that builds a model of its own from these weights, such as a QuickGELU one.

    @classmethod
    def locate(cls, source: str | os.PathLike[str], role: Role = BACKBONE) -> "Repository":
        """A folder, a name on the hub with any @revision, or one of timm's own names, such as vit_small_patch16_224."""
        name = os.path.expanduser(source)
        if os.path.isdir(name):
            return cls(os.path.abspath(name), role)
        if not os.path.isfile(name):
            bare = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
            if match := re.fullmatch(_HUB_NAME, bare):
                return cls(match["name"], role, match["revision"])
            if cfg := _of_timm(bare):
                return cls(cfg["hf_hub_id"].rstrip("/"), role, alias=timm_alias(cfg))
        problem = "is a file" if os.path.isfile(name) else "is not a folder, nor a model's name on the hub"
        raise ModelError(
            f"The {role.noun} {name} {problem}. Give {role.flag} a name such as {role.example}, or a folder with "
            "config.json and model.safetensors."
        )

    @property
    def name(self) -> str:
        return self.alias or self.location

    @property
    def is_folder(self) -> bool:
        return os.path.isabs(self.location)

    def __str__(self) -> str:
        return f"{self.role.noun} {self.name}"

    def pinned(self) -> "Repository":
        """At the commit that it now means, so that all the files come from one snapshot."""
        files = ("config.json", *self._weight_files()) if self.alias else ("config.json",)
        path = None if self.is_folder else next(filter(None, map(self.find, files)), None)
        return self._replace(revision=path.parent.name) if path and is_commit(path.parent.name) else self

    def versions(self, revision: str | None) -> list["Repository"]:
        """Where to look for the weights of a saved model: in the cache, at its `revision`, and then at the latest."""
        if self.is_folder or self.revision:
            return [self]
        from huggingface_hub import constants

        snapshots = Path(constants.HF_HUB_CACHE, f"models--{self.location.replace('/', '--')}", "snapshots")
        whole = [x for x in snapshots.glob("*") if any((x / file).exists() for file in self._weight_files())]
        cached = [x.name for x in sorted(whole, key=lambda x: (x.name != revision, -x.stat().st_mtime))]
        commits = [commit for commit in dict.fromkeys([*cached, revision]) if is_commit(commit)]
        return [*(self._replace(revision=commit) for commit in commits), self]

    def as_saved_in(self, saved: Mapping[str, Any]) -> "Repository":
        """For a folder that states no revision, not even a null one, a timm name meant the model of its repository."""
        return self if "revision" in saved else self._replace(alias=None)

    def find(self, file: str, *, offline: bool = False) -> Path | None:
        """None if there is no such file. With `offline`, only the cache is searched."""
        if self.is_folder:
            return path if (path := Path(self.location, file)).is_file() else None

        import huggingface_hub as hub
        from huggingface_hub import errors

        at: Any = {"revision": self.revision} if self.revision else {}
        try:
            cached = hub.try_to_load_from_cache(self.location, file, **at)
            if isinstance(cached, str):
                return Path(cached)
            # The cache also remembers what the hub does not have.
            return None if offline or cached is not None else Path(hub.hf_hub_download(self.location, file, **at))
        except errors.GatedRepoError as error:
            raise ModelError(
                f"The {self} is gated. Ask for access at https://huggingface.co/{self.location}, and once you have "
                "it, run `hf auth login` or set HF_TOKEN to a token of that account."
            ) from error
        except Exception as error:  # The HTTP client, and so what it raises, differs between releases.
            absent = isinstance(error, errors.EntryNotFoundError | errors.RepositoryNotFoundError)
            absent = absent and not isinstance(error, errors.LocalEntryNotFoundError)
            # A mirror may answer with a bare 404, which the client takes for a failed connection.
            if offline or absent or getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None
            version = f" --revision {self.revision}" if self.revision else ""
            raise ModelError(
                f"Cannot download the {self} ({_gist(error).partition('. ')[0]}). Check the name and the network. Or "
                f"run `hf download {self.location}{version} --local-dir DIR` elsewhere, copy DIR here and pass "
                f"{self.role.flag} DIR."
            ) from error

    def settings(self, file: str, kind: type = dict, *, offline: bool = False) -> Any:
        """Of a JSON file that may be absent. As for the libraries, under HF_HUB_OFFLINE it is absent unless cached."""
        if not self.is_folder:
            from huggingface_hub import constants

            offline = offline or constants.HF_HUB_OFFLINE
        return kind() if (path := self.find(file, offline=offline)) is None else _read_json(path, kind)

    def config(self) -> dict[str, Any]:
        if self.alias:  # The repository may be another library's.
            stated = self.settings("config.json")
            return stated if "architecture" in stated else {"architecture": None}
        if path := self.find("config.json"):
            return _read_json(path, dict)
        if self.is_folder:
            raise ModelError(f"The {self} has no config.json. Give a folder that transformers or timm saved.")
        cause = "there is no such folder, and the hub has no public model of that name with a config.json"
        raise ModelError(f"Cannot find the {self}: {cause}. Check the name, or for a private one run `hf auth login`.")

    def weights(self, folder: str = "") -> dict[str, Tensor]:
        """The model's own, or those of a part that lies in `folder`."""
        for offline in (True, False):
            for file in self._weight_files():
                if path := self.find(posixpath.join(folder, file), offline=offline):
                    return self._shards(path) if file == _SHARDS else read_weights(path)
        raise ModelError(
            f"{self.name} has no {posixpath.join(folder, _WEIGHTS[0])}. Give a folder with the {self.role.noun}'s "
            "weights."
        )

    def _weight_files(self) -> tuple[str, ...]:
        own = (_of_timm(self.alias) or {}).get("hf_hub_filename") if self.alias else None
        return (own.replace("pytorch_model.bin", "model.safetensors"), own) if own else _WEIGHTS

    def _shards(self, index: Path) -> dict[str, Tensor]:
        with self.loading():  # By their last names, so that the index cannot lead out of the folder.
            names = sorted({Path(file).name for file in _read_json(index, dict)["weight_map"].values()})
        return {key: x for name in names for key, x in read_weights(self.find(name) or index.with_name(name)).items()}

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


def first_fitting(versions: Iterable[Repository], attempt: Callable[[Repository], Opened]) -> Opened:
    """What `attempt` gives for the first version that it does not refuse, or else its first refusal."""
    refusals, tried = [], set()
    for version in versions:
        try:
            if (files := version.pinned()) not in tried:
                tried.add(files)
                return attempt(files)
        except ModelError as error:
            refusals.append(error.with_traceback(None))  # Its frames hold a whole model.
    raise refusals[0]


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def timm_alias(cfg: Mapping[str, Any]) -> str | None:
    """The name in timm's registry of a model that has no repository of its own."""
    name = f"{cfg.get('architecture')}.{cfg.get('tag')}"
    registered = cfg.get("hf_hub_id") and (_of_timm(name) or {}).get("hf_hub_id") == cfg["hf_hub_id"]
    return name if registered and cfg["hf_hub_id"] != f"timm/{name}" else None


def _of_timm(name: str) -> dict[str, Any] | None:
    if not re.fullmatch(r"\w[\w.-]*", name):  # A path, for which timm need not be imported.
        return None
    import timm

    try:
        found = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # An unknown tag.
        return None
    return found.to_dict() if found and found.hf_hub_id else None


def _read_json(path: Path, kind: type) -> Any:
    try:
        first_bytes(path)
        if path.stat().st_size > _MOST_JSON_BYTES:
            raise ValueError(f"it has over {_MOST_JSON_BYTES:,} bytes")
        if not isinstance(data := json.loads(path.read_bytes()), kind):
            raise ValueError(f"it is not a JSON {'object' if kind is dict else 'list'}")
        return data
    except ModelError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Download it again.") from error


def _gist(error: Exception) -> str:
    first, *rest = str(error).strip().split("\n")
    more = f" {rest[0].strip()[:200]}" if rest and first.endswith(":") else ""
    return (first + more).rstrip(". ") or type(error).__name__
