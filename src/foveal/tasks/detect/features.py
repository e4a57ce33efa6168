"""What a detector sees of annotated images and of their boxes: pixels, or a frozen backbone's cached features."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.console import Console
from foveal.data import cache as disk
from foveal.data.io.images.decoding import decoder_settings
from foveal.data.layouts.boxes import Scene
from foveal.data.modalities.frozen import frozen_packing, model_key
from foveal.models.detector.backbones import DetectorBackbone, PaddedImages
from foveal.models.detector.iadetr import IADETR
from foveal.parallel import world
from foveal.tasks.detect.episodes import Instance
from foveal.tasks.detect.mosaics import Mosaics
from foveal.tasks.detect.preprocessing import WHOLE, Corners, Framing, View, opener, views, whole_pixels

_AT_ONCE = 8

_Key = tuple[Path, Sequence[float], int | None]  # An image and a window, or a box and its variant.


def rounded(features: Tensor, dtype: torch.dtype) -> Tensor:
    return features.clamp(-6e4, 6e4).to(dtype) if dtype == torch.float16 else features.to(dtype)


class FeatureCache:
    """A frozen backbone's features, named by the pixels that made them, in memory and on disk."""

    def __init__(self, backbone: DetectorBackbone, memory_gb: float = 2.0, dtype: torch.dtype = torch.float16) -> None:
        self.backbone, self.disk, self.room, self.dtype = backbone, disk.current(), memory_gb * 2**30, dtype
        side, generator = backbone.stride * min(8, backbone.max_grid_size or 8), torch.Generator().manual_seed(0)
        noise = torch.randint(256, (side, side, 3), generator=generator, dtype=torch.uint8)
        self._packing = frozen_packing(backbone, lambda: backbone([noise], [0])[0])
        with self._packing.running():
            self.key = disk.key(backbone.settings_key(), model_key(backbone), dtype)
        self._held: dict[str, Tensor] = {}
        self._latest: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, images: Sequence[Tensor], sides: Sequence[int]) -> list[str]:
        """Encode those that are new. The names that come back are for `get`, which has them until the next `add`."""
        names = [disk.key(self.key, x.numpy(), side) for x, side in zip(images, sides, strict=True)]
        self._latest = {name: features for name in names if (features := self.get(name)) is not None}
        for name, image, side in zip(names, images, sides, strict=True):
            if name not in self._latest:
                with self._packing.running():  # Alone, or its rounding would depend on what is cached.
                    (features,) = self.backbone([image], [side])
                self._latest[name] = self._hold(name, rounded(features, self.dtype).cpu().contiguous())
                self.disk.write("features", name, [self._latest[name].numpy()])
        return names

    def get(self, name: str) -> Tensor | None:
        features = self._held.get(name, self._latest.get(name))
        if features is None and (found := self.disk.read("features", name)):
            return self._hold(name, torch.from_numpy(found[0]))
        return features

    @property
    def full(self) -> bool:
        """Whether features like the latest could be kept neither on disk nor in memory."""
        return not self.disk.writable and any(features.nbytes > self.room for features in self._latest.values())

    def _hold(self, name: str, features: Tensor) -> Tensor:
        if features.nbytes <= self.room:
            self._held[name], self.room = features, self.room - features.nbytes
        return features


class ExampleFeatures:
    """With `crops`, an example is shown as if the user had only a crop of it.

    Without a `cache`, the first `memory_gb` of pixels are kept.
    """

    def __init__(
        self,
        model: IADETR,
        tile: int,
        cache: FeatureCache | None,
        *,
        crops: bool = False,
        memory_gb: float = 0.0,
        mosaics: Mosaics | None = None,
    ) -> None:
        self.model, self.framing, self.tile, self.cache, self.crops = model, Framing.of(model), tile, cache, crops
        self._names: dict[_Key, tuple[str, Corners]] = {}
        self._first_digests: dict[Path, str | None] = {}
        self.variants = range(2 if (crops and model.on_owl) or self.framing.copies else 1)
        self._kept: dict[_Key, tuple[Tensor, Corners]] = {}
        self._room = memory_gb * 1e9
        self.mosaics = mosaics or Mosaics()
        self.open = partial(self.mosaics.opened, opener(model))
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
                self._open.cache_clear()
                self._first_digests.clear()
                first = world.current().part(len(starts)).start
                for start in starts[first:] + starts[:first]:
                    if self.cache.full:  # The rest would only be thrown away.
                        break
                    advance(self._recall(new[start : start + _AT_ONCE]))

    def target(self, scene: Scene, view: View) -> Tensor:
        return self._get((scene.path, view.window, None))[0]

    def encoded(self, scene: Scene) -> Iterator[tuple[View, PaddedImages]]:
        """The patch features of each view, on the model's device."""
        for view in self.views(scene):
            shown = self.stacked([self.target(scene, view)]).to(self.model.backbone.mean.device)
            yield view, self.model.encode_images(shown)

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

    def _recall(self, keys: Sequence[_Key]) -> int:
        """As `_add`, but the cache also has the names and boxes, so that a later run need not decode the images."""
        assert self.cache
        files = list(dict.fromkeys(key[0] for key in keys))
        # `_open` may still hold an image as it was when an earlier batch met it.
        self._first_digests |= {path: disk.file_digest(path) for path in files if path not in self._first_digests}
        parts = [(files.index(path), self._first_digests[path], *rest) for path, *rest in keys]
        sides = self.model.min_side(False), self.model.min_side(True)
        decoding = self.model.decoding, decoder_settings()
        settings = self.cache.key, self.framing, self.crops, sides, parts, decoding

        def add() -> disk.Arrays:
            names = np.array([list(bytes.fromhex(name)) for name in self._add(keys)], np.uint8)
            return [names, np.array([self._names[key][1] for key in keys], np.float64)]

        names, boxes = self.cache.disk.of_files("statistics", files, settings, add)
        for key, name, box in zip(keys, names, boxes.tolist(), strict=True):
            self._names[key] = name.tobytes().hex(), tuple(box)
        return len(keys)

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
