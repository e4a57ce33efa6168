"""A model folder on the Hugging Face hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from foveal.errors import ModelError
from foveal.storage import bundles, files, folder

_NAME = re.compile(r"(?P<prefix>hf[-_]hub:)?(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")


def model_folder(source: str | os.PathLike[str]) -> Path:
    """Text of the form owner/name is the hub's, unless `owner` is a folder here, or runs: that is a mistyped path.

    hf-hub: before it always means the hub, and @ after it names a branch, tag or commit.
    """
    match = _NAME.fullmatch(source) if isinstance(source, str) else None
    owner = str(source).partition("/")[0]
    if not match or (not match["prefix"] and (owner == "runs" or os.path.lexists(owner))):
        return Path(source).expanduser()
    try:
        return _downloaded(match["name"], match["revision"])
    except ModelError:
        raise
    except Exception as error:  # The HTTP client, and so what it raises, differs between releases.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ModelError(
            f"{source} does not exist here, and the hub did not give a model of that name ({cause}). Check the name "
            "and the network, and for a private model run `hf auth login`."
        ) from error


def _downloaded(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    # Its settings come first, so that the weights of a model which is not ours are never fetched.
    path = Path(hf_hub_download(name, folder.CONFIG, revision=revision)).parent
    if "format_version" not in (config := files.read_json(path / folder.CONFIG)):
        raise ModelError(f"{name} on the hub is not a foveal model. A pretrained ViT goes in `train --backbone`.")
    commit = path.name  # So that all the files are of one version.
    for file in (folder.WEIGHTS, *[folder.CONTEXT] * folder.has_context(config)):
        hf_hub_download(name, file, revision=commit)
    for file in bundles.listed(config):
        hf_hub_download(name, file, revision=commit)
    with suppress(errors.EntryNotFoundError):  # With it, `eval` knows what the model was trained on.
        hf_hub_download(name, folder.SPLITS, revision=commit)
    return path
