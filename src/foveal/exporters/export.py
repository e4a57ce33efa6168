"""A model of any task as files for ONNX Runtime or torch.export, or as a folder to publish."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from foveal.config import checked
from foveal.engine.predictor import Predictor, load, task_of
from foveal.errors import ConfigError, ModelError
from foveal.exporters.checking import convert
from foveal.exporters.formats import FORMATS, require_onnx
from foveal.exporters.graph import Graph
from foveal.exporters.published import publish
from foveal.models.defocus.dense import DenseBackbone
from foveal.models.items.model import ItemModel
from foveal.models.kriging import Kriging
from foveal.models.matcher import Matcher
from foveal.models.neighbours import PixelNeighbours, TableNeighbours
from foveal.models.pretrained.backbones import Source
from foveal.models.regressor import SpatialRegressor
from foveal.nn import TreeCrossAttention
from foveal.registry import resolve
from foveal.storage import exports, folder
from foveal.tasks.base import Task
from foveal.tasks.opening import task_around

# Modules that export by themselves, though they lack something that their task has, or have no task.
_MODULES: dict[type, str] = {
    ItemModel: "exporters.items:graphs_of_model",
    Matcher: "exporters.images:graphs_of_matcher",
    DenseBackbone: "exporters.images:graphs_of_backbone",
    Kriging: "exporters.tables:graphs_of_model",
    SpatialRegressor: "exporters.tables:graphs_of_model",
    TableNeighbours: "exporters.tables:graphs_of_model",
    PixelNeighbours: "exporters.queries:graphs_of_model",
    TreeCrossAttention: "exporters.queries:graphs_of_model",
}


class Exported(NamedTuple):
    path: Path
    description: Path  # The JSON file beside it.
    error: float  # The largest difference from the model that the check found, relative to the largest output.


class RowsError(ConfigError):
    """An export would hold a table's rows, and nobody has agreed to that."""

    reason = "A table's model answers from its training rows, so whoever gets the export can recover them."


def export(
    model: Any,
    *,
    format: Literal["onnx", "pt2", "folder"] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    include_rows: bool = False,
    length: int | None = None,
    backbone: Source | None = None,
    image_size: int | tuple[int, int] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
) -> list[Exported]:
    """Write a model with standard operators only, once the file has been run and found to agree with the model.

    Most models make one file. A model with several steps makes one for each, as `model.image.onnx`.

    Args:
        model: A model folder, a hub name, a run, what `foveal.load` returned, or a module that foveal made.
        format: By default the ending of `out`, or onnx. With folder, `out` becomes a model folder that has only what
            prediction needs, for publishing.
        out: A file, or a folder that exists. Default: the model's folder if it has one, or else the current folder.
        overwrite: Replace an earlier export. No other file is ever replaced.
        include_rows: Agree that the export of a table's model takes its training rows out of its folder.
        length: The most tokens that a tree's context may have, which fixes its height.
        backbone, image_size, text_encoder: As for `foveal.load`.
    """
    target = None if out is None else Path(checked(out, str, "out")).expanduser()
    overwrite, include_rows = checked(overwrite, bool, "overwrite"), checked(include_rows, bool, "include_rows")
    chosen = _format(format, target)
    if chosen == "onnx":
        require_onnx()
    loading: dict[str, Any] = {"backbone": backbone, "image_size": image_size, "text_encoder": text_encoder}
    if isinstance(model, str | os.PathLike):
        model = load(model, device="cpu", **loading)
    elif given := [key for key, value in loading.items() if value is not None]:
        raise ConfigError(f"{given[0]} applies to a model folder, and this model is open already. Leave it out.")
    task = task_of(model) if isinstance(model, Predictor) else None
    target = _home(task) if target is None else target
    if chosen != "folder" and target.is_dir():
        target = target / f"model.{chosen}"
    at_home = chosen != "folder" and task is not None and target.parent.resolve() == task.origin.resolve()
    if task and task.has_context and not (at_home or include_rows):
        raise RowsError(f"{RowsError.reason} If they may be shared, pass --include-rows (include_rows=True in Python).")
    if chosen != "folder":
        identity = task.identity if task else None
        return write(graphs_of(model, length), target, overwrite=overwrite, identity=identity, at_home=at_home)
    if length is not None:
        raise ConfigError("length is for ONNX and pt2. Leave it out.")
    if not (task or isinstance(model, nn.Module)):
        raise _unknown(model)
    return [Exported(publish(task or model, target, overwrite=overwrite), target / folder.CONFIG, 0.0)]


def graphs_of(model: Any, length: int | None = None) -> dict[str, Graph]:
    """Of a predictor or a module, which is left as it was."""
    source: Any
    if isinstance(model, Predictor):
        source, exporter = copy.copy(task_of(model)), None
        source.model = _on_cpu(source.model)
    else:
        module = _on_cpu(model) if isinstance(model, nn.Module) else None
        exporter = next((name for kind, name in _MODULES.items() if isinstance(module, kind)), None)
        if (source := module if exporter else task_around(module)) is None:
            raise _unknown(model)
    # From the class, so that a plain function is not bound.
    make = resolve(exporter or type(source).exporter or type(source.modality).exporter)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # For the inputs of the check.
        graphs: dict[str, Graph] = make(source, length)
    facts = source.export_facts() if isinstance(source, Task) else {}
    graphs = {key: replace(graph, facts=graph.facts | facts) for key, graph in graphs.items()}
    if length is not None and all(graph.facts.get("fixed_length") != length for graph in graphs.values()):
        raise ConfigError("length is for a tree whose data did not fix one, and this model has none. Leave it out.")
    return graphs


def _unknown(model: object) -> ConfigError:
    return ConfigError(f"foveal.export takes a model folder or a model that foveal made, not a {type(model).__name__}.")


def write(
    graphs: Mapping[str, Graph],
    out: Path,
    *,
    overwrite: bool = False,
    identity: str | None = None,
    at_home: bool = False,
) -> list[Exported]:
    """In the format that `out` ends in. No file is touched until all have passed their checks.

    `identity` is that of the saved model, and `at_home` says that `out` lies in its folder.
    """
    paths = {key: out.with_name(f"{out.stem}.{key}{out.suffix}") if key else out for key in graphs}
    for path in paths.values():
        exports.require_room(path, overwrite=overwrite)
    converted = {key: convert(graph, out.suffix[1:].lower())[:3] for key, graph in graphs.items()}

    def outdated() -> bool:
        return at_home and folder.identity(out.parent) != identity

    if not outdated():
        for key, (content, description, _) in converted.items():
            exports.write(paths[key], content, description, identity)
    if outdated():  # A run may save at any moment, and does not wait for an export.
        exports.remove(out.parent, identity)
        raise ModelError(
            f"The model in {out.parent} has been replaced since it was opened. Export it again, and while it is "
            "still training, give --out a place outside its folder."
        )
    return [Exported(paths[key], exports.beside(paths[key]), error) for key, (*_, error) in converted.items()]


def _format(format: str | None, out: Path | None) -> str:
    if format not in (None, *FORMATS, "folder"):
        raise ConfigError(f"format must be onnx or pt2, or folder; got {format!r}.")
    if format == "folder":
        if out is None:
            raise ConfigError("--format folder writes a new model folder. Give its name as --out.")
        return format
    if out is None or out.is_dir():
        return format or "onnx"
    allowed = [format] if format else list(FORMATS)
    if (ending := out.suffix[1:].lower()) not in allowed:
        raise ConfigError(f"--out must end in .{' or .'.join(allowed)}, or be a folder that exists; got {out}.")
    return ending


def _home(task: Task | None) -> Path:
    """The hub's cache belongs to the hub's library, and is never written to."""
    if task is None:
        return Path()
    parents = task.origin.resolve().parent
    return Path() if parents.name == "snapshots" and parents.parent.name.startswith("models--") else task.origin


def _on_cpu(module: nn.Module) -> nn.Module:
    """In float32, and a copy if it was not so already."""
    module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
    if all(x.device.type == "cpu" and x.dtype == torch.float32 for x in module.parameters()):
        return module
    return copy.deepcopy(module).to("cpu", torch.float32)
