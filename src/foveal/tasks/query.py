"""A query model that `foveal.save` wrote. Only its owner knows what its inputs mean, so it has `model` alone."""

from typing import Any, NoReturn, Self

import torch

from foveal.config import TrainConfig
from foveal.data.modalities import Modality
from foveal.errors import ModelError
from foveal.models.retreever import create_query_model
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Task, refuse_image_options


class Query(Task):
    name = annotations = "query"
    exporter = "exporters.queries:graphs"
    modalities = ("tensors",)
    subject = "tensors"

    @classmethod
    def from_model(cls, model: Any, modality: type[Modality], classes: Any, image_size: Any) -> Self:
        refuse_image_options(classes, image_size)
        return cls(model, modality(None, TrainConfig()))

    def outline(self) -> Any:
        with torch.device("meta"):
            return create_query_model(**self.model.describe())

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Self:
        spec = saved.spec()
        with saved.building():
            model = create_query_model(**spec)
        saved.fill(model)
        return cls(model, modality(None, TrainConfig()))

    def describe(self, model: Any) -> dict[str, Any]:
        return {"model": model.describe()}

    def predict(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(f"{self.origin} holds a model of tensors, with no columns. Call foveal.load(...).model.")

    evaluate = explain = predict
