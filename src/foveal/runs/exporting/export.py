"""A model of any family as files for ONNX Runtime or torch.export."""

import copy
import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from foveal.config import checked
from foveal.errors import ConfigError, ModelError
from foveal.models.classifier import Classifier
from foveal.models.defocus.dense import DenseBackbone
from foveal.models.field import Field
from foveal.models.finder.detector import IADETR
from foveal.models.items.model import ItemModel
from foveal.models.pretrained.backbones import Source
from foveal.models.retreever import QueryModel
from foveal.models.towered import Towered
from foveal.nn import TreeCrossAttention
from foveal.runs.exporting.checking import convert
from foveal.runs.exporting.formats import FORMATS, require_onnx
from foveal.runs.exporting.graph import Graph
from foveal.runs.loading import load
from foveal.runs.storage import files

_FAMILIES: dict[str, tuple[type, ...]] = {
    "items": (ItemModel,),
    "images": (Classifier, Towered, DenseBackbone),
    "tables": (Field, QueryModel, TreeCrossAttention),
    "detector": (IADETR,),
}


class Exported(NamedTuple):
    path: Path
    description: Path  # The JSON file beside it.
    error: float  # The largest difference from the model that the check found, relative to the largest output.


def export(
    model: Any,
    *,
    format: Literal["onnx", "pt2"] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    length: int | None = None,
    backbone: Source | None = None,
    image_size: int | tuple[int, int] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
) -> list[Exported]:
    """Write a model with standard operators only, once the file has been run and found to agree with the model.

    Most models make one file. A model with several steps makes one for each, as `model.image.onnx`.

    Args:
        model: A model folder, a hub name, a run, what `foveal.load` returned, or a module that foveal made.
        format: By default the ending of `out`, or onnx.
        out: A file, or a folder that exists. Default: the model's folder if it has one, or else the current folder.
        length: The most tokens that a tree's context may have, which fixes its height.
        backbone, image_size, text_encoder: As for `foveal.load`.
    """
    target = None if out is None else Path(checked(out, str, "out")).expanduser()
    chosen = _format(format, target)
    if chosen == "onnx":
        require_onnx()
    loading: dict[str, Any] = {"backbone": backbone, "image_size": image_size, "text_encoder": text_encoder}
    if isinstance(model, str | os.PathLike):
        model = load(model, device="cpu", **loading)
    elif given := [key for key, value in loading.items() if value is not None]:
        raise ConfigError(f"{given[0]} applies to a model folder, and this model is open already. Leave it out.")
    target = _home(model) if target is None else target
    target = target / f"model.{chosen}" if target.is_dir() else target
    return write(graphs_of(model, length), target, overwrite=checked(overwrite, bool, "overwrite"))


def graphs_of(model: Any, length: int | None = None) -> dict[str, Graph]:
    """Of a predictor or a module, which is left as it was."""
    module = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
    family = next((name for name, kinds in _FAMILIES.items() if isinstance(module, kinds)), None)
    bare = isinstance(model, nn.Module) or isinstance(module, QueryModel)
    if family is None or module is None or not (bare or hasattr(model, "predict")):
        raise ConfigError(
            f"foveal.export takes a model folder or a model that foveal made, not a {type(model).__name__}."
        )
    source = module if bare else model
    if any(x.device.type != "cpu" or x.dtype != torch.float32 for x in module.parameters()):
        source = _on_cpu(source)
    maker = import_module(f"{__package__}.{family}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # For the inputs of the check.
        options = {"length": length} if family in ("items", "tables") else {}
        graphs = maker.graphs_of_model(source, **options) if bare else maker.graphs(source)
    if length is not None and all(graph.facts.get("fixed_length") != length for graph in graphs.values()):
        raise ConfigError("length is for a tree whose data did not fix one, and this model has none. Leave it out.")
    return graphs


def write(graphs: Mapping[str, Graph], out: Path, *, overwrite: bool = False) -> list[Exported]:
    """In the format that `out` ends in. No file is touched until all have passed their checks."""
    paths = {key: out.with_name(f"{out.stem}.{key}{out.suffix}") if key else out for key in graphs}
    beside = {key: path.with_name(f"{path.name}.json") for key, path in paths.items()}
    for path in (*paths.values(), *beside.values()):
        if path.is_dir() or (os.path.lexists(path) and not overwrite):
            cure = "" if path.is_dir() else ", or pass --overwrite (overwrite=True in Python)"
            raise ModelError(f"{path} exists already. Choose another --out{cure}.")
    converted = {key: convert(graph, out.suffix[1:].lower())[:3] for key, graph in graphs.items()}
    for key, (content, description, _) in converted.items():
        files.write_bytes(paths[key], content)
        files.write_json(beside[key], description)
    return [Exported(paths[key], beside[key], error) for key, (*_, error) in converted.items()]


def _format(format: str | None, out: Path | None) -> str:
    if format not in (None, *FORMATS):
        raise ConfigError(f"format must be onnx or pt2; got {format!r}.")
    if out is None or out.is_dir():
        return format or "onnx"
    allowed = [format] if format else list(FORMATS)
    if (ending := out.suffix[1:].lower()) not in allowed:
        raise ConfigError(f"--out must end in .{' or .'.join(allowed)}, or be a folder that exists; got {out}.")
    return ending


def _home(model: Any) -> Path:
    """The hub's cache belongs to the hub's library, and is never written to."""
    path = getattr(model, "_path", None)
    if not isinstance(path, Path):
        return Path()
    parents = path.resolve().parent
    return Path() if parents.name == "snapshots" and parents.parent.name.startswith("models--") else path


def _on_cpu(source: Any) -> Any:
    """A copy of a module or a predictor, in float32."""
    source = copy.deepcopy(source)
    if isinstance(source, nn.Module):
        return source.to("cpu", torch.float32)
    for name, part in vars(source).items():
        if isinstance(part, nn.Module):
            part.to("cpu", torch.float32)
        elif isinstance(part, torch.Tensor):
            setattr(source, name, part.cpu())
    return source
