"""A model folder on the Hugging Face hub."""

import os
import re
from pathlib import Path

from foveal.errors import ModelError
from foveal.runs import folder

_NAME = re.compile(r"(?P<prefix>hf[-_]hub:)?(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_WANTED = folder.WEIGHTS, folder.CONTEXT, folder.SPLITS, folder.SCORES


def model_folder(source: str | os.PathLike[str]) -> Path:
    """Text of the form owner/name is the hub's, unless a folder `owner` is here: then it is a mistyped path.

    hf-hub: before it always means the hub, and @ after it names a branch, tag or commit.
    """
    match = _NAME.fullmatch(source) if isinstance(source, str) else None
    if not match or (not match["prefix"] and os.path.lexists(match["name"].partition("/")[0])):
        return Path(source).expanduser()
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # Its settings first, so that the weights of a model which is not ours are never fetched.
        path = Path(hf_hub_download(match["name"], folder.CONFIG, revision=match["revision"])).parent
        if "format_version" not in folder.files.read_json(path / folder.CONFIG):
            raise ModelError(f"{source} on the hub is not a foveal model. A pretrained ViT goes in `train --backbone`.")
        return Path(snapshot_download(match["name"], revision=path.name, allow_patterns=list(_WANTED)))
    except ModelError:
        raise
    except Exception as error:  # The HTTP client, and so what it raises, differs between releases.
        absent = errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError
        cause = "the hub has no such model" if isinstance(error, absent) else "the hub did not give it"
        detail = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ModelError(
            f"{source} does not exist here, and {cause} ({detail}). Check the name and the network, and for a "
            "private model run `hf auth login`."
        ) from error
