"""What a model was trained and validated on, as its folder keeps it."""

import warnings
from pathlib import Path
from typing import Any

from foveal.config import checked
from foveal.storage import files, folder

_NAMES = tuple[str, ...]
_OF_SHARDS = {"train": _NAMES, "first": int, "fraction": float, "seed": int, "names": _NAMES}


def read_record(model: Path) -> dict[str, Any]:
    """The digests of what a model was trained and validated on, and the classes that it was not trained on."""
    path = folder.current(model, folder.SPLITS)
    record, config = files.read_json(path) if path.exists() else {}, folder.read_config(model)
    if folder.PUBLISHED in config:  # It keeps the names of classes alone. A table's rows are their own record.
        path = folder.current(model, folder.CONFIG)
        with files.reading(path):
            record = dict(config[folder.PUBLISHED]["record"])
    if "splits" in config and not path.exists():
        warnings.warn(
            f"{path} is missing, so what the model was trained on cannot be told from new data, and scores may "
            "flatter it. Restore the file.",
            stacklevel=2,
        )
    with files.reading(path):
        if path.exists() and "checksum" in config and config.get("splits") not in (None, folder.checksum(record)):
            raise ValueError("it was edited, or belongs to another run")
        for key in ("train", "val", "untrained", "adopted"):
            _require_names(record.setdefault(key, []), key)
        for run in [record, *record.setdefault("earlier", [])]:
            _require_names(run["train"] + run["val"] + [run.get("index", "")], "record of a run")
        if "shards" in record:
            shards = {key: checked(record["shards"][key], hint, f"shards.{key}") for key, hint in _OF_SHARDS.items()}
            if not 0 <= shards["fraction"] < 1:
                raise ValueError("its shards.fraction is not from 0 to 1")
            record["shards"] |= {key: shards[key] for key in ("fraction", "seed")}
    return record | {folder.PUBLISHED: folder.PUBLISHED in config and not folder.has_context(config)}


def _require_names(names: Any, key: str) -> None:
    if not isinstance(names, list) or not all(type(x) is str for x in names):
        raise ValueError(f"its {key} is not a list of names")
