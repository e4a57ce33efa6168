"""Find things in images, from examples of them."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor
from torchvision.ops import nms

from foveal.config import checked
from foveal.console import Console
from foveal.data.io.images.decoding import ImageSource, decode, open_image
from foveal.data.modalities.images.bands import Decoding
from foveal.data.modalities.images.large import LargeImage, blank_colour
from foveal.data.modalities.images.sources import Inputs, Named, expand
from foveal.data.modalities.unreadable import Unreadable
from foveal.devices import choose_device
from foveal.errors import ConfigError, DatasetError
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.build import untrained
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import ExampleEmbedding
from foveal.models.precision import checked_precision, packing_for
from foveal.nn.packing import Packing
from foveal.tasks.detect.preprocessing import (
    DEFAULT_TILE,
    DRAWN_SIDE,
    Framing,
    View,
    check_tile,
    decoding_of,
    is_huge,
    opened,
    size_if_by_region,
    views,
)
from foveal.tasks.detect.search import Boxes, concatenated, merged, probabilities, search_view
from foveal.tasks.opening import open_task
from foveal.text import printable

_GIVE_A_DETECTOR = "Leave out --model, or train one on boxes."
_SAME_OBJECT = 0.8  # The IoU above which boxes of two labels are one object.
_VIEWS_AT_ONCE, _SLACK = 8, 0.05  # A box may stick out of its image by this fraction of its size.


@dataclass(frozen=True)
class Example:
    """A picture of the thing to find. Without a `box` (x1, y1, x2, y2), the whole picture is the thing.

    A folder stands for the crops in it. Examples with the same `label` are of one kind of thing.
    """

    image: ImageSource
    box: Sequence[float] | None = None
    _: KW_ONLY
    label: str = "object"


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

    Args:
        examples: One or more. Each is encoded once.
        images: To search.
        model: A detector's folder, or what `load` or `create_model` gave. Default: OWL-ViT's tower, with no training.
        threshold: The least score, from 0 to 1. Default: the model's own.
        tile: The smallest tile, in pixels, in which a large image is searched; 0 for none. Default: 640.
        backbone: Another OWL-ViT, or where the folder's backbone now is.
        device: Where to load the model. Default: the best.
        precision: As for `foveal.optimize`. Default: a loaded model's own, or else float32.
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
    checked_examples, sources, console = _checked(examples), expand(images), Console(quiet)
    asked = checked_precision(precision or "auto")
    detector, own_tile, packing = _detector(model, backbone, device)
    packing = packing if packing and not precision else packing_for(detector, asked)
    tile, threshold = own_tile if tile is None else tile, detector.threshold if threshold is None else threshold
    with detector.searching():
        packing.refresh()
        with packing.running():
            labels, embeddings = _embeddings(detector, checked_examples)
    results = search_images(detector, labels, embeddings, sources, threshold, tile, skip_unreadable, console)
    yield from iter(packing.running()(partial(next, results, None)), None)


def checked_threshold(threshold: Any) -> float | None:
    if (value := checked(threshold, float | None, "threshold")) is not None and not 0 <= value <= 1:
        raise ConfigError(f"threshold must be from 0 to 1; got {value}.")
    return None if value is None else float(value)


def search_images(
    detector: IADETR,
    labels: list[str],
    embeddings: ExampleEmbedding,
    sources: Iterable[Named],
    threshold: float,
    tile: int,
    skip_unreadable: bool,
    console: Console,
) -> Iterator[Found]:
    """`labels` has that of each embedding."""
    min_logit = float(torch.tensor(float(threshold), dtype=torch.float64).logit())
    framing, unreadable = Framing.of(detector), Unreadable(skip_unreadable, Console())
    decoding, parts = decoding_of(detector), list[list[Boxes]]()
    nothing = [Boxes(np.empty((0, 4), np.float32), np.empty(0, np.float32))] * len(labels)
    stream = _pieces(sources, decoding, framing, tile, unreadable)
    progress = console.counting("Searching", len(sources)) if isinstance(sources, list) else nullcontext(lambda _: None)
    with progress as advance:
        while batch := list(islice(stream, _VIEWS_AT_ONCE)):
            shown = [piece.pixels for piece in batch if piece.pixels is not None]
            with detector.searching():
                patches = detector.backbone(shown, [detector.min_side()] * len(shown)) if shown else ()
                encoded = (PaddedImages.of([x]) for x in patches)
                found = [
                    nothing if x.pixels is None else search_view(detector, next(encoded), x.view, embeddings, min_logit)
                    for x in batch
                ]
            for piece, boxes in zip(batch, found, strict=True):
                del parts[piece.number :]  # Those of the image before, which may have failed halfway.
                parts.append(boxes)
                advance(1 / piece.views)
                if len(parts) == piece.views:
                    yield replace(_result(piece.origin, piece.size, parts, labels, detector), _decoding=decoding)
    if unreadable.failures and len(unreadable.failures) == unreadable.count:
        raise DatasetError("No image can be searched:\n  " + "\n  ".join(unreadable.failures))
    unreadable.report()


class _Piece(NamedTuple):
    origin: tuple[Any, Any]  # The image's name and its file.
    size: tuple[int, int]
    view: View
    pixels: Tensor | None  # None if there is nothing to see.
    number: int  # Among the image's views.
    views: int


def _pieces(
    sources: Iterable[Named], decoding: Decoding, framing: Framing, tile: int, unreadable: Unreadable
) -> Iterator[_Piece]:
    """An image that is read by region may prove to be damaged after some of its views."""
    for name, source in sources:
        origin, failure = (name, source if isinstance(source, str | os.PathLike) else None), None
        try:
            with opened(source, decoding) as image:
                for number, view in enumerate(own := views(*image.size, tile)):
                    pixels = framing.target(image, view.window)
                    is_blank = isinstance(image, LargeImage) and blank_colour(pixels.permute(2, 0, 1)) is not None
                    yield _Piece(origin, image.size, view, None if is_blank else pixels, number, len(own))
        except DatasetError as error:
            failure = error
        unreadable.passed(failure)


def _checked(examples: Example | Iterable[Example]) -> list[tuple[str, ImageSource, list[float] | None]]:
    given = list(examples) if isinstance(examples, Iterable) and not isinstance(examples, str) else [examples]
    if not given or not all(isinstance(x, Example) and isinstance(x.label, str) for x in given):
        raise ConfigError("examples must be one or more foveal.Example(image, box), each with text as its label.")
    found = []
    for number, example in enumerate(given, 1):
        if example.box is not None and isinstance(example.image, str | os.PathLike) and os.path.isdir(example.image):
            raise ConfigError(f"The example {printable(example.image)} is a folder of crops. Leave out its box.")
        for name, source in expand([example.image]):
            size = size_if_by_region(source) or ((image := decode(source, any_array=True)).width, image.height)
            name = name if isinstance(name, str) else f"example {number}"
            found.append(
                (example.label, source, None if example.box is None else _checked_box(example.box, size, name))
            )
    return found


def _checked_box(box: Any, size: tuple[int, int], name: str) -> list[float] | None:
    try:
        x1, y1, x2, y2 = given = [float(value) for value in box]
    except (TypeError, ValueError):
        raise ConfigError(f"The box of {name} must be four numbers, X1,Y1,X2,Y2; got {box!r}.") from None
    wrong = f"The box {x1:g},{y1:g},{x2:g},{y2:g} of {name}"
    if not all(map(math.isfinite, given)) or x2 <= x1 or y2 <= y1:
        raise ConfigError(f"{wrong} has no area. Give its corners, left, top, right and bottom, and not its size.")
    inside = [min(max(value, 0), size[index % 2]) for index, value in enumerate(given)]
    if any(abs(a - b) > max(2, _SLACK * size[i % 2]) for i, (a, b) in enumerate(zip(given, inside, strict=True))):
        raise ConfigError(
            f"{wrong} lies outside the image, which is {size[0]} wide and {size[1]} high when upright. Give pixels of "
            "the image as a viewer shows it."
        )
    if min(inside[2] - inside[0], inside[3] - inside[1]) < 2:
        raise ConfigError(f"{wrong} is under 2 pixels across. Give pixels, and not fractions of the image.")
    # A box round the whole picture makes it a crop.
    return None if (inside[2] - inside[0]) * (inside[3] - inside[1]) == size[0] * size[1] else inside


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
    elif (task := getattr(model, "_task", None)) is None:
        raise ConfigError(f"find needs a detector, and this is of type {type(model).__name__}. {_GIVE_A_DETECTOR}")
    if not isinstance(task.model, IADETR):
        raise ConfigError(f"find needs a detector, and this is a model for {task.name!r}. {_GIVE_A_DETECTOR}")
    return task.model, task.config.detect.tile, task.packing if task.packing.model is task.model else None


def _embeddings(
    model: IADETR, shown: list[tuple[str, ImageSource, list[float] | None]]
) -> tuple[list[str], ExampleEmbedding]:
    """On OWL-ViT, a label's examples become their mean. Otherwise each is searched for."""
    by_label, framing, device = defaultdict(list), Framing.of(model), model.backbone.mean.device
    for label, source, box in shown:
        with opened(source, decoding_of(model)) as image:
            inputs = [(PaddedImages.of([x], framing.stride), torch.tensor([y])) for x, y in framing.example(image, box)]
        variants = [model.embed_examples(pixels.to(device), corners.to(device)) for pixels, corners in inputs]
        by_label[label].append(concatenated(variants).mean())
    pairs = [
        (label, x) for label, own in by_label.items() for x in ([concatenated(own).mean()] if model.on_owl else own)
    ]
    return [label for label, _ in pairs], concatenated([embedding for _, embedding in pairs])


def _result(
    origin: tuple[Any, Any], size: tuple[int, int], parts: list[list[Boxes]], labels: list[str], model: IADETR
) -> Found:
    """`origin` is the image's name and its file. `parts` has, for each view, the boxes of each embedding."""
    labelled = [pair for view in parts for pair in zip(labels, view, strict=True)]
    by_label = {label: merged((x for own, x in labelled if own == label), model.nms) for label in dict.fromkeys(labels)}
    boxes, logits = (np.concatenate(side) for side in zip(*by_label.values(), strict=True))
    names = [label for label, own in by_label.items() for _ in own.logits]
    # A box that suits several labels goes to its best.
    order = nms(torch.from_numpy(boxes), torch.from_numpy(logits), _SAME_OBJECT if len(by_label) > 1 else 1.0).numpy()
    kept = [names[index] for index in order]
    counts = {label: kept.count(label) for label in by_label}
    scores = torch.from_numpy(probabilities(logits[order]))
    return Found(
        origin[0],
        *size,
        torch.from_numpy(boxes[order]),
        scores,
        kept,
        counts,
        origin[1],
        category_ids=model.category_ids,
    )
