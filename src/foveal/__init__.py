"""Attention that stays cheap on large inputs. Names load on first use, so importing foveal does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from foveal.errors import FovealError

if TYPE_CHECKING:
    from foveal import nn, ops
    from foveal.bench.compare import compare
    from foveal.bench.info import info
    from foveal.engine.optimizing import optimize
    from foveal.engine.predictor import load
    from foveal.engine.saving import save
    from foveal.engine.train import train
    from foveal.exporters.export import export
    from foveal.models.checkpoints import import_checkpoint
    from foveal.models.defocus.dense import dense_backbone
    from foveal.models.pretrained.adapted import add_prompts
    from foveal.models.registry import create_model, list_models, register_trunk
    from foveal.ops.backend import use_backend
    from foveal.tasks.detect.examples import Example
    from foveal.tasks.detect.find import find

__all__ = [
    "Example",
    "FovealError",
    "add_prompts",
    "compare",
    "create_model",
    "dense_backbone",
    "export",
    "find",
    "import_checkpoint",
    "info",
    "list_models",
    "load",
    "nn",
    "ops",
    "optimize",
    "register_trunk",
    "save",
    "train",
    "use_backend",
]

_HOMES = {
    "Example": "tasks.detect.examples",
    "add_prompts": "models.pretrained.adapted",
    "compare": "bench.compare",
    "create_model": "models.registry",
    "dense_backbone": "models.defocus.dense",
    "export": "exporters.export",
    "find": "tasks.detect.find",
    "import_checkpoint": "models.checkpoints",
    "info": "bench.info",
    "list_models": "models.registry",
    "load": "engine.predictor",
    "optimize": "engine.optimizing",
    "register_trunk": "models.registry",
    "save": "engine.saving",
    "train": "engine.train",
    "use_backend": "ops.backend",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "ops", "types"):
        return import_module(f"foveal.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("foveal")
    if name in _HOMES:
        return getattr(import_module(f"foveal.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'foveal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
