"""A completion model's folder."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from foveal.config import checked, from_dict
from foveal.data.canvas import Canvas
from foveal.errors import ModelError
from foveal.models.checkpoints import load_weights
from foveal.models.retreever import QueryModel, create_query_model
from foveal.runs import files, folder


class SavedCompleter(NamedTuple):
    model: QueryModel
    canvas: Canvas
    unseen: tuple[str, ...]
    config: dict[str, Any]


def read(path: Path) -> SavedCompleter:
    """The model comes on the CPU, in evaluation mode."""
    config = folder.read_config(path)
    if config["task"] != "complete":
        raise ModelError(f"{path} does not complete images. Give a folder that was trained with --task complete.")
    folder.require_weights(path)
    with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
        model, canvas = create_query_model(**config["model"]), from_dict(Canvas, config["canvas"], "canvas.")
        if not canvas.model_options.items() <= model.describe()["options"].items():
            raise ValueError("its canvas does not match its model")
        unseen = checked(config["unseen"], tuple[str, ...], "unseen")
    load_weights(model, files.read_tensors(path / folder.WEIGHTS), path / folder.WEIGHTS)
    return SavedCompleter(model.eval(), canvas, unseen, config)
