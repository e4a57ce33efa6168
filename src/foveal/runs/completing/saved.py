"""A completion model's folder."""

from pathlib import Path
from typing import Any, NamedTuple

from foveal.config import from_dict
from foveal.data.modalities.images.canvas import Canvas
from foveal.errors import ModelError
from foveal.models.classifier import sides
from foveal.models.retreever import QueryModel, create_query_model
from foveal.storage.restoring import SavedFolder


class SavedCompleter(NamedTuple):
    model: QueryModel
    canvas: Canvas
    unseen: tuple[str, ...]
    config: dict[str, Any]


def read(path: Path) -> SavedCompleter:
    """The model comes on the CPU, in evaluation mode."""
    saved = SavedFolder(path)
    if saved.holds != "complete":
        raise ModelError(f"{path} does not complete images. Give a folder that was trained with --task complete.")
    spec = saved.spec()
    with saved.building():
        model = create_query_model(**spec)
    with saved.reading():
        canvas = from_dict(Canvas, saved.config["canvas"], "canvas.")
        sides((canvas.height, canvas.width))
        if not 0 <= canvas.least_std <= 0.5 or not canvas.model_options.items() <= model.describe()["options"].items():
            raise ValueError("its canvas does not match its model")
    saved.fill(model)
    return SavedCompleter(model, canvas, tuple(saved.names("unseen")), saved.config)
