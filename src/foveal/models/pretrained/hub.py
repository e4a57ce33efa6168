"""A pretrained model's files, from a folder or the Hugging Face hub. What is cached never touches the network."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from foveal.errors import ModelError

DEFAULT_BACKBONE = "facebook/dinov2-small"


def hub_name(name: str) -> str:
    """The repository that a name stands for. timm's own names, such as vit_small_patch16_224, are among them."""
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not os.path.isfile(name):
        return name
    import timm

    if not os.path.exists(name) and timm.is_model(name):
        try:
            found = timm.get_pretrained_cfg(name)
        except RuntimeError:  # An unknown tag.
            found = None
        if found and found.hf_hub_id:
            return found.hf_hub_id
    problem = "is a file" if os.path.isfile(name) else "is not a folder, nor a model's name on the hub"
    raise ModelError(
        f"The backbone {name} {problem}. Give --backbone a name such as facebook/dinov2-small, or a folder with "
        "config.json and model.safetensors."
    )


def fetch(name: str, file: str, *, optional: bool = False, offline: bool = False) -> Path:
    """An `optional` file that is absent raises FileNotFoundError. With `offline`, only the cache is searched."""
    if os.path.isabs(name):
        if (path := Path(name, file)).is_file():
            return path
        if optional:
            raise FileNotFoundError(path)
        raise ModelError(f"The backbone {name} has no {file}. Give a folder that transformers or timm saved.")

    import huggingface_hub as hub
    from huggingface_hub import errors

    cached = hub.try_to_load_from_cache(name, file)
    if isinstance(cached, str):
        return Path(cached)
    if optional and (offline or cached is not None):  # The cache also remembers what the hub does not have.
        raise FileNotFoundError(file)
    try:
        return Path(hub.hf_hub_download(name, file))
    except Exception as error:  # The HTTP client, and so what it raises, differs between releases.
        absent = isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError)
        # A mirror may answer with a bare 404, which the client takes for a failed connection.
        absent = absent or getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
        if absent and optional:
            raise FileNotFoundError(file) from error
        if absent or isinstance(error, errors.RepositoryNotFoundError):
            cause = f"there is no such folder, and the hub has no public model of that name with a {file}"
            raise ModelError(f"Cannot find the backbone {name}: {cause}. Check the name.") from error
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ModelError(
            f"Cannot download the backbone {name} ({cause}). Check the name and the network. Or run `hf download "
            f"{name} --local-dir DIR` elsewhere, copy DIR here and pass --backbone DIR."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict):
            raise ValueError("it is not a JSON object")
        return data
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Download the backbone again.") from error


def transformers_model(name: str, folder: Path) -> Any:
    import transformers  # Slow to import.

    with loading(name), _quiet(transformers.logging):
        model, found = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key and "mask_token" not in key):
        raise ModelError(f"The weights of {name} lack {len(missing)} tensors, such as {missing[0]}. Download it again.")
    return model


def weights(name: str) -> Path:
    """Both libraries read a .bin file with torch's `weights_only`, which runs no code."""
    files = "model.safetensors", "pytorch_model.bin", *(["model.safetensors.index.json"] * os.path.isdir(name))
    for offline in (True, False):
        for file in files:
            with suppress(FileNotFoundError):
                return fetch(name, file, optional=True, offline=offline)
    raise ModelError(f"{name} has no model.safetensors. Give a folder that holds the backbone's weights.")


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # The libraries raise all kinds for a damaged file.
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ModelError(f"Cannot load the backbone {name}: {cause}. Download it again.") from error


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """transformers reports the heads that it leaves out, which we have no use for."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
