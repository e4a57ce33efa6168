"""Large images, which a frozen backbone reads in tiles at their own resolution or near it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import median
from typing import Any, Self

import numpy as np
from PIL import Image

from foveal.config import TrainConfig
from foveal.data.dataset import Dataset, Record
from foveal.data.job import TrainingJob
from foveal.data.modalities.images import Images, defaults, start
from foveal.data.modalities.images.bands import check_images
from foveal.data.modalities.images.preprocess import Preprocessing, to_image
from foveal.data.modalities.tiles.bags import TileReader, TileSet
from foveal.data.modalities.tiles.grid import Grid, blank_level, contrast, tile_size
from foveal.models.adapters import PROBE
from foveal.models.build import outline
from foveal.models.pretrained.adapted import add_prompts
from foveal.models.pretrained.backbones import Backbone
from foveal.models.tiles.classifier import TILE_MODELS, TileClassifier, build_tile_classifier
from foveal.storage.restoring import SavedFolder
from foveal.text import counted

_SAMPLED_IMAGES, _SAMPLED_TILES = 8, 16


class Tiles(Images):
    """To layouts, settings and users these are images like any others, so it keeps their `name`."""

    load_options, exporter = ("backbone",), "exporters.tiles:graphs"
    subject = "images in tiles"

    @classmethod
    def begin(
        cls, job: TrainingJob, data: Dataset, backbone: Backbone, before: Preprocessing | None
    ) -> tuple[Self, TileClassifier]:
        """With the bands and their scale fitted, and a model that `at_scale` has yet to complete."""
        config, records = job.config, data.splits["train"]
        plain = replace(config, model=PROBE, task="classify", image_size=None)
        plain = defaults.complete(plain, records, init=before, backbone=backbone, device=job.device)
        frame = defaults.preprocessing_for(plain, records, before, backbone)
        check_images(data.records, frame.decoding, frame.channels)
        tower = add_prompts(backbone, PROBE, num_classes=0, in_chans=frame.channels)
        name = (config.model or "tiles").lower()
        config = replace(
            config, model=name, bands=plain.bands, input=plain.input, backbone=tower.describe()["backbone"]["name"]
        )
        config = replace(config, image_size=config.image_size or backbone.fixed_size)
        model = TileClassifier(tower, len(data.class_counts("train")), aggregators=TILE_MODELS[name])
        return cls(frame, config), model.to(job.device).eval()

    def at_scale(self, scale: float, model: TileClassifier, records: Sequence[Record]) -> Self:
        """With tiles that suit the typical image. The model is set to read them."""
        size: Any = self.config.image_size or tile_size(*typical_size(records)[::-1], scale, model.stride)
        model.tower.set_input_size(size)
        _, height, width = model.tower.pretrained_cfg["input_size"]
        frame, model.scale = replace(self.preprocessing, height=height, width=width, fit="pad"), scale
        model.tower.pretrained_cfg.update(frame.for_timm())
        reader, contrasts = TileReader(model, frame), []
        for record in records[:: -(-len(records) // _SAMPLED_IMAGES)]:
            with reader.open(record.input) as image:
                grid = reader.grid(image.size)
                chosen = np.random.default_rng(0).permutation(grid.tiles).reshape(grid.shape) < _SAMPLED_TILES
                contrasts += [contrast(tile) for *_, tile in grid.read(image, 0, chosen)]
        model.blank = blank_level(contrasts)
        return type(self)(frame, replace(self.config, scale=scale, image_size=(height, width)))

    @classmethod
    def restore(
        cls, saved: SavedFolder, backbone: Any = None, image_size: Any = None, **options: Any
    ) -> tuple[Self, Any]:
        tower, frame = start.restore(saved, backbone, blank=options.get("blank", False))
        with saved.building():
            model = build_tile_classifier(tower, saved.config["tiles"] | {"num_classes": len(saved.names("classes"))})
            if frame.height % model.stride or frame.width % model.stride:
                raise ValueError("its tiles are not whole patches")
        saved.fill(model)
        with saved.reading():
            if not 0 <= model.head.chosen < len(model.names):
                raise ValueError("it lacks the aggregator that its weights choose")
        tower.pretrained_cfg["label_names"] = saved.names("classes")
        return cls(frame, TrainConfig()), model

    @classmethod
    def from_model(cls, model: Any, image_size: Any) -> tuple[Self, Sequence[str] | None]:
        return super().from_model(model.tower, image_size)

    def outline(self, model: Any) -> Any:
        return build_tile_classifier(outline(model.tower), model.describe())

    def describe(self) -> dict[str, Any]:
        return {"kind": "tiles", "preprocessing": asdict(self.preprocessing)}

    def typical_grid(self, model: TileClassifier, records: Sequence[Record]) -> Grid:
        return Grid(typical_size(records), model.scale, self.preprocessing, model.stride)

    def facts(self, model: TileClassifier, train: TileSet) -> dict[str, str]:
        frame, grid = self.preprocessing, self.typical_grid(model, train.records)
        return {
            "Input": f"at scale {model.scale:g}, in tiles {frame.height} high × {frame.width} wide, "
            f"{frame.decoding.in_words(frame.channels)}; typically {counted(grid.tiles, 'tile')} and "
            f"{counted(grid.patches, 'token')} in an image"
        }

    def draw(self, inputs: Any, index: int, *, enlarged: bool = False) -> Image.Image:
        """One tile from the middle of the image, as the backbone reads it."""
        return to_image(inputs.middle_tile(index))

    def draw_augmented(self, batches: Any, indices: Sequence[int]) -> list[Image.Image]:
        return []

    def explain(self, task: Any, image: Any) -> Any:  # type: ignore[override]
        return task.explain(image)


def typical_size(records: Sequence[Record]) -> tuple[int, int]:
    return round(median(x.stats.width for x in records)), round(median(x.stats.height for x in records))
