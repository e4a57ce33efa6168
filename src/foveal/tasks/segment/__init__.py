"""A label for each pixel, point or time point."""

from foveal.data.modalities import Modality
from foveal.tasks.base import Task
from foveal.tasks.segment.base import BaseSegmentation


class Segmentation(BaseSegmentation):
    @classmethod
    def on(cls, modality: type[Modality]) -> type[Task]:
        if modality.name == "images":
            from foveal.tasks.segment.images import ImageSegmentation

            return ImageSegmentation
        from foveal.tasks.segment.elements import ElementSegmentation

        return ElementSegmentation
