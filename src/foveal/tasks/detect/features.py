"""What a detector sees of annotated images and of their boxes: pixels, or a frozen backbone's cached features."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from foveal.console import Console
from foveal.data.layouts.boxes import Scene
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.iadetr import IADETR
from foveal.parallel import world
from foveal.tasks.detect.cache import FeatureCache
from foveal.tasks.detect.episodes import Instance
from foveal.tasks.detect.preprocessing import WHOLE, Corners, Framing, View, opener, views, whole_pixels

_AT_ONCE = 8

_Key = tuple[Path, Sequence[float], int | None]  # An image and a window, or a box and its variant.


class ExampleFeatures:
    """With `crops`, an example is shown as if the user had only a crop of it.

    Without a `cache`, the first `memory_gb` of pixels are kept.
    """

    def __init__(
        self, model: IADETR, tile: int, cache: FeatureCache | None, *, crops: bool = False, memory_gb: float = 0.0
    ) -> None:
        self.model, self.framing, self.tile, self.cache, self.crops = model, Framing.of(model), tile, cache, crops
        self._names: dict[_Key, tuple[str, Corners]] = {}
        self.variants = range(2 if crops and model.on_owl else 1)
        self._kept: dict[_Key, tuple[Tensor, Corners]] = {}
        self._room = memory_gb * 1e9
        self.open = opener(model)
        self._open = lru_cache(2)(self.open)

    def __getstate__(self) -> dict[str, Any]:
        """For a spawned worker, which makes pixels only, and so needs no model."""
        return {key: value for key, value in vars(self).items() if key not in ("model", "_open")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=lru_cache(2)(state["open"]))

    def views(self, scene: Scene) -> list[View]:
        return views(scene.width, scene.height, self.tile)

    def prepare(self, title: str, scenes: Iterable[Scene], examples: Iterable[Instance], console: Console) -> None:
        """Fill the cache in batches, which is quicker than on demand, and shows its progress."""
        keys: set[_Key] = {(scene.path, view.window, None) for scene in scenes for view in self.views(scene)}
        keys |= {
            (example.scene.path, example.box.corners, variant) for example in examples for variant in self.variants
        }
        if self.cache and (new := sorted(keys - self._names.keys(), key=lambda key: key[:2])):
            with console.counting(title, len(new)) as advance:
                # Each process begins at another place, and finds the others' work in the cache.
                starts = list(range(0, len(new), _AT_ONCE))
                first = world.current().part(len(starts)).start
                for start in starts[first:] + starts[:first]:
                    if self.cache.full:  # The rest would only be thrown away.
                        break
                    advance(len(self._add(new[start : start + _AT_ONCE])))

    def target(self, scene: Scene, view: View) -> Tensor:
        return self._get((scene.path, view.window, None))[0]

    def examples(self, instances: Iterable[Instance], variant: int = 0) -> tuple[PaddedImages, Tensor]:
        images, boxes = zip(*(self._get((x.scene.path, x.box.corners, variant)) for x in instances), strict=True)
        return self.stacked(images), torch.tensor(boxes)

    def stacked(self, images: Sequence[Tensor]) -> PaddedImages:
        return PaddedImages.of(images, 1 if self.cache else self.framing.stride)

    def _pixels(self, key: _Key) -> tuple[Tensor, Corners]:
        image: Image.Image = self._open(key[0])
        if key[2] is None:
            return self.framing.target(image, key[1]), WHOLE
        given = (image.crop(whole_pixels(key[1], image.size)), None) if self.crops else (image, key[1])
        return self.framing.example(*given)[key[2]]

    def _add(self, keys: Sequence[_Key]) -> list[str]:
        assert self.cache
        images, boxes = zip(*map(self._pixels, keys), strict=True)
        names = self.cache.add(images, [self.model.min_side(variant is not None) for *_, variant in keys])
        self._names |= zip(keys, zip(names, boxes, strict=True), strict=True)
        return names

    def _get(self, key: _Key) -> tuple[Tensor, Corners]:
        if self.cache is None:
            found = self._kept.get(key) or self._pixels(key)
            if key not in self._kept and found[0].nbytes <= self._room:
                self._kept[key], self._room = found, self._room - found[0].nbytes
            return found
        if key not in self._names or (patches := self.cache.get(self._names[key][0])) is None:
            patches = self.cache.get(*self._add([key]))
        assert patches is not None
        return patches, self._names[key][1]
