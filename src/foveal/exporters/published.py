"""A model folder for publishing: what prediction needs, and nothing of the data, the run or the machine."""

import os
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from foveal.engine.predictor import load
from foveal.engine.saving import save
from foveal.errors import ConfigError, ModelError
from foveal.storage import bundles, files, folder, publishing
from foveal.storage.lock import locked
from foveal.storage.record import read_record
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Task

# The settings with which data is read, by `predict`, `eval` and `--init`. None of them is a path.
_READING = (
    "model",
    "task",
    "target",
    "coords",
    "features",
    "missing",
    "encoding",
    "input",
    "table",
    "detect",
    "cloud",
    "series",
    "text",
)


def publish(model: Task | nn.Module, out: Path, *, overwrite: bool) -> Path:
    """`model` is a task from a model folder, or a module that `foveal.save` takes."""
    if isinstance(model, nn.Module):
        with tempfile.TemporaryDirectory() as scratch:
            return _publish(save(model, scratch), model, {}, out, overwrite)
    if "image_size" in model.options:
        raise ConfigError("A published folder keeps the trained size. Leave out --image-size, and give it to predict.")
    if folder.identity(model.origin) != model.identity:
        raise ModelError(f"The model in {model.origin} has been replaced since it was opened. Export it again.")
    return _publish(model.origin, model.model, model.places(), out, overwrite)


def _publish(source: Path, module: Any, moved: dict[str, Any], out: Path, overwrite: bool) -> Path:
    """`moved` says where the backbone and the text encoder now are."""
    if out.resolve() == source.resolve():
        raise ConfigError(f"{out} is the model's own folder. Choose another --out.")
    config = SavedFolder(source).config
    config = {key: value for key, value in config.items() if key not in ("checksum", "splits")}
    if "training" in config:
        config["training"] = {key: value for key, value in config["training"].items() if key in _READING}
    copies = _rename_local_models(config, moved)
    config["model"] = bundles.without_paths(config["model"])
    config[folder.PUBLISHED] = {"record": _class_names(source), "files": list(copies)}
    context = files.read_tensors(folder.current(source, folder.CONTEXT)) if folder.has_context(config) else None

    with locked(out):
        publishing.recover(out)
        earlier = _require_room(out, overwrite)
        for name, path in copies.items():
            bundles.copy(path, out / name)
        publishing.stage(out, config, context=context, outdated=[folder.CONTEXT])
        publishing.write_weights(out, getattr(module, "_orig_mod", module).own_state())
        bundles.remove(out, earlier - copies.keys())
    if copies:
        load(out, device="cpu")  # It checks their fingerprints.
    return out


def _rename_local_models(config: dict[str, Any], moved: dict[str, Any]) -> dict[str, Path]:
    """Returns the files to copy, by their names in the published folder."""
    copies: dict[str, Path] = {}
    for role, part, needed in bundles.pretrained(config):
        if needed and isinstance(place := moved.get(role), str | os.PathLike):
            place = os.path.expanduser(place)
            part["name"] = os.path.abspath(place) if os.path.isdir(place) else place
        if not os.path.isabs(part.get("name") or ""):
            continue
        path, part["name"] = Path(part["name"]), None
        if needed and path.is_dir():
            name = bundles.name_for(role, part)
            part["name"] = f"./{name}"
            copies |= {f"{name}/{file}": path / file for file in bundles.contents(path)}
    return copies


def _class_names(source: Path) -> dict[str, Any]:
    """Of the run's record, what `eval` needs in order to read labels: no digest, and no file's name."""
    record = read_record(source)
    kept = {"untrained": record["untrained"]}
    if "shards" in record:
        kept["shards"] = {"train": [], "first": 0, "fraction": 0.0, "seed": 0, "names": record["shards"]["names"]}
    return kept


def _require_room(out: Path, overwrite: bool) -> set[str]:
    """Only an earlier published folder is replaced. Returns the files that were copied into it."""
    publishing.require_room(out, overwrite=True)
    config = files.read_json(out / folder.CONFIG) if (out / folder.CONFIG).exists() else {}
    others = (out / name for name in (folder.RESUME, *publishing.RUN_FILES) if name != folder.CONTEXT)
    if any(map(Path.exists, others)) or ((out / folder.WEIGHTS).exists() and folder.PUBLISHED not in config):
        raise ModelError(f"{out} holds a model that is not an export, and would be lost. Choose another --out.")
    publishing.require_room(out, overwrite=overwrite)
    return set(bundles.listed(config))
