"""One label for each input."""

from foveal.data.modalities import Modality
from foveal.tasks.base import Task
from foveal.tasks.classify.base import BaseClassification


class Classification(BaseClassification):
    @classmethod
    def on(cls, modality: type[Modality]) -> type[Task]:
        if modality.name != "images" or cls is not Classification:
            return cls
        from foveal.data.modalities.tiles import Tiles
        from foveal.tasks.classify.images import ImageClassification
        from foveal.tasks.classify.tiled import TiledClassification

        return TiledClassification if issubclass(modality, Tiles) else ImageClassification
