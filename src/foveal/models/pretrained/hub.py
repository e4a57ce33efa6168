"""A backbone's files, from a folder or from the Hugging Face hub. What is in the cache never touches the network."""

import os
import re
from pathlib import Path

from foveal.errors import ModelError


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
