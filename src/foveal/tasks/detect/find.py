"""Find things in images, from examples of them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from foveal.config import checked
from foveal.console import Console
from foveal.data import cache
from foveal.data.io.images.decoding import ImageSource, open_image
from foveal.data.modalities.images.bands import Decoding
from foveal.data.modalities.images.large import LargeImage, blank_colour
from foveal.data.modalities.images.sources import Inputs, Named, expand
from foveal.data.modalities.unreadable import Unreadable
from foveal.devices import choose_device
from foveal.errors import ConfigError, DatasetError
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.build import untrained
from foveal.models.detector.catalogue import DEFAULT_OWL, DEFAULT_PAIR
from foveal.models.detector.iadetr import IADETR
from foveal.models.precision import checked_precision, packing_for
from foveal.nn.packing import Packing
from foveal.tasks.detect.examples import Encoder, Example, checked_examples, sought_by
from foveal.tasks.detect.features import FeatureCache, rounded
from foveal.tasks.detect.preprocessing import (
    DEFAULT_TILE,
    DRAWN_SIDE,
    Framing,
    check_tile,
    decoding_of,
    is_huge,
    opened,
    views,
)
from foveal.tasks.detect.search import probabilities
from foveal.tasks.detect.sought import Sought
from foveal.tasks.opening import open_task

_GIVE_A_DETECTOR = "Leave out --model, or train one on boxes."


@dataclass(frozen=True, eq=False)
class Found:
    """What was found in one image, by falling score. Its length is the count."""

    input: Any  # The path, or the place in `images`.
    width: int
    height: int
    boxes: Float[Tensor, "n 4"]  # x1, y1, x2, y2 in pixels of the upright image.
    scores: Float[Tensor, " n"]
    labels: list[str]
    counts: dict[str, int]  # For every label that was asked for.
    category_ids: Mapping[str, int | str] = field(default_factory=dict, kw_only=True)  # From the model's training data.
    _file: Any = field(default=None, repr=False)  # `input` is only for show: it spells out bytes that are no text.
    _decoding: Decoding | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def draw(self, image: ImageSource | None = None) -> Image.Image:
        """The image with its boxes. Give it again if it was not a file. A huge one is drawn 4,096 pixels long."""
        from foveal.report.boxes import PALETTE, DrawnBox, with_boxes  # Slow to import.

        if image is None and self._file is None:
            raise ConfigError("This image was not a file, so it was not kept. Give it again: found.draw(image).")
        picture, scale = _picture(self._file if image is None else image, self._decoding)
        colours = {label: PALETTE[index % len(PALETTE)] for index, label in enumerate(self.counts)}
        boxes = [
            DrawnBox(box, colours[label], f"{label} {score:.2f}" if len(colours) > 1 else f"{score:.2f}")
            for box, score, label in zip((self.boxes * scale).tolist(), self.scores.tolist(), self.labels, strict=True)
        ]
        return with_boxes(picture, boxes[::-1], DRAWN_SIDE if is_huge(picture.size) else None)


def _picture(source: ImageSource, decoding: Decoding | None) -> tuple[Image.Image, float]:
    """With its size as a fraction of the original's."""
    with opened(source, decoding) if decoding else nullcontext(open_image(source)) as image:
        picture = image.picture(side=DRAWN_SIDE) if isinstance(image, LargeImage) else image
        return picture, max(picture.size) / max(image.size)


def find(
    examples: Example | Iterable[Example],
    images: Inputs,
    model: Any = None,
    threshold: float | None = None,
    *,
    tile: int | None = None,
    backbone: str | os.PathLike[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    skip_unreadable: bool = False,
    quiet: bool = True,
) -> list[Found]:
    """Find the examples' things in files, folders, Pillow images or NumPy arrays. There is a result for each image.

    The features of files are cached, so that a second search of them is quick.

    Args:
        examples: One or more, of which some may be negative. Each is encoded once.
        images: To search.
        model: A detector's folder, or what `load`, `create_model` or `optimize` gave. Default: the untrained search.
        threshold: The least score, from 0 to 1. Default: the model's own.
        tile: The smallest tile, in pixels, in which a large image is searched; 0 for none. Default: 640.
        backbone: An OWL-ViT alone, or OWL+SIGLIP; or where the folder's backbone now is.
        device: Where to load the model. Default: the best.
        precision: As for `foveal.optimize`. Default: a loaded model's own, or int16 on the default backbones.
        skip_unreadable: Leave out images that cannot be read, which are otherwise an error at the end.
        quiet: Show no progress.
    """
    options: Any = {"tile": tile, "backbone": backbone, "device": device, "skip_unreadable": skip_unreadable}
    return list(finds(examples, images, model, threshold, precision=precision, quiet=quiet, **options))


def finds(
    examples: Example | Iterable[Example],
    images: Inputs,
    model: Any = None,
    threshold: float | None = None,
    *,
    tile: int | None = None,
    backbone: Any = None,
    device: str | None = None,
    precision: str | None = None,
    skip_unreadable: bool = False,
    quiet: bool = False,
) -> Iterator[Found]:
    """Results as they come. Every argument is checked before a model is loaded."""
    threshold, tile = checked_threshold(threshold), checked(tile, int | None, "tile")
    check_tile(DEFAULT_TILE if tile is None else tile)
    shown, sources = checked_examples(examples), expand(images)
    asked = checked_precision(precision or "auto")
    detector, own_tile, packing = _detector(model, backbone, device)
    if precision or not packing:
        # Checking would take as long as ten images. benchmarks/find_speed.py does it for the defaults.
        agreeing = ["int16"] if detector.backbone.name in (DEFAULT_PAIR, DEFAULT_OWL) else []
        packing = packing_for(detector, asked, agreeing)
    tile, threshold = own_tile if tile is None else tile, detector.threshold if threshold is None else threshold
    with detector.searching(), cache.opened():
        packing.refresh()
        with packing.running():
            encode = encoder(detector, exact=packing.precision == "fp32")
            sought = sought_by(shown, detector, encode, threshold)
    results = search_images(detector, sought, encode, sources, tile, skip_unreadable, Console(quiet))
    yield from iter(packing.running()(partial(next, results, None)), None)


def checked_threshold(threshold: Any) -> float | None:
    if (value := checked(threshold, float | None, "threshold")) is not None and not 0 <= value <= 1:
        raise ConfigError(f"threshold must be from 0 to 1; got {value}.")
    return None if value is None else float(value)


def encoder(model: IADETR, *, exact: bool) -> Encoder:
    """Where the cache is open, the features of files are kept in it. Unless `exact`, all are rounded as those are."""
    dtype, device = torch.float32 if exact else torch.float16, model.backbone.mean.device
    kept = FeatureCache(model.backbone, 0, dtype) if cache.current().is_on else None

    def encode(source: ImageSource, pixels: Tensor, is_example: bool) -> PaddedImages:
        side = model.min_side(is_example)
        if kept and isinstance(source, str | os.PathLike):
            features: Any = kept.get(*kept.add([pixels], [side]))
        else:
            features = rounded(model.backbone([pixels], [side])[0], dtype)
        return model.encode_images(PaddedImages(features[None], torch.tensor([features.shape[:2]])).to(device))

    return encode


def search_images(
    model: IADETR,
    sought: Sought,
    encode: Encoder,
    sources: Iterable[Named],
    tile: int,
    skip_unreadable: bool,
    console: Console,
) -> Iterator[Found]:
    framing, unreadable, decoding = Framing.of(model), Unreadable(skip_unreadable, Console()), decoding_of(model)

    def search(name: Any, source: ImageSource, advance: Callable[[float], object]) -> Found:
        with opened(source, decoding) as image, model.searching():
            size, parts = image.size, []
            for view in (own := views(*size, tile)):
                pixels = framing.target(image, view.window)
                is_blank = isinstance(image, LargeImage) and blank_colour(pixels.permute(2, 0, 1)) is not None
                parts.append(sought.in_view(model, None if is_blank else encode(source, pixels, False), view))
                advance(1 / len(own))
        (boxes, logits), labels = sought.answer(parts)
        corners, scores = torch.from_numpy(boxes), torch.from_numpy(probabilities(logits))
        counts = dict.fromkeys(sought.rules, 0) | Counter(labels)
        file = source if isinstance(source, str | os.PathLike) else None
        return Found(name, *size, corners, scores, labels, counts, file, decoding, category_ids=model.category_ids)

    progress = console.counting("Searching", len(sources)) if isinstance(sources, list) else nullcontext(lambda _: None)
    with progress as advance:
        yield from (found for *_, found in unreadable.each(sources, partial(search, advance=advance)))
    if unreadable.failures and len(unreadable.failures) == unreadable.count:
        raise DatasetError("No image can be searched:\n  " + "\n  ".join(unreadable.failures))
    unreadable.report()


def _detector(model: Any, backbone: Any, device: str | None) -> tuple[IADETR, int, Packing | None]:
    if model is None:
        return untrained(backbone).to(choose_device(device or "auto")), DEFAULT_TILE, None
    task: Any
    if isinstance(model, str | os.PathLike):
        task = open_task(model, device or "auto", backbone=backbone)
    elif backbone is not None or device is not None:
        raise ConfigError("This model is loaded already. Leave out backbone and device, or give its folder.")
    elif isinstance(model, IADETR):
        return model, DEFAULT_TILE, None
    elif isinstance(packing := getattr(model, "_packing", None), Packing) and isinstance(packing.model, IADETR):
        return packing.model, DEFAULT_TILE, packing  # From `optimize`.
    elif (task := getattr(model, "_task", None)) is None:
        raise ConfigError(f"find needs a detector, and this is of type {type(model).__name__}. {_GIVE_A_DETECTOR}")
    if not isinstance(task.model, IADETR):
        raise ConfigError(f"find needs a detector, and this is a model for {task.name!r}. {_GIVE_A_DETECTOR}")
    return task.model, task.config.detect.tile, task.packing if task.packing.model is task.model else None
