"""A saved query model with nothing around it."""

from pathlib import Path
from typing import Any, NoReturn

import torch

from foveal.engine.predictor import Predictor
from foveal.errors import ModelError
from foveal.models.retreever import create_query_model
from foveal.storage.restoring import SavedFolder


class BareModel(Predictor):
    """A query model that `foveal.save` wrote. Only its owner knows what its inputs mean, so it has `model` alone."""

    task, kind = "query", "tensors"

    def __init__(self, path: Path, device: torch.device) -> None:
        saved = SavedFolder(path)
        spec = saved.spec()
        with saved.building():
            model = create_query_model(**spec)
        saved.fill(model)
        super().__init__(path, model.to(device))

    def predict(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(f"{self._path} holds a model of tensors, with no columns. Call foveal.load(...).model.")

    evaluate = explain = predict
