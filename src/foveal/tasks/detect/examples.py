"""A user's examples: checked, and turned into what a search looks for."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from foveal.config import checked
from foveal.data.io.images.decoding import ImageSource, decode
from foveal.data.modalities.images.sources import expand
from foveal.errors import ConfigError
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import ExampleEmbedding
from foveal.models.detector.prototypes import Rule
from foveal.tasks.detect.preprocessing import Framing, decoding_of, opened, size_if_by_region
from foveal.tasks.detect.search import concatenated
from foveal.tasks.detect.sought import Sought
from foveal.text import format_names, printable

_SLACK = 0.05  # A box may stick out of its image by this fraction of its size.
# One of n examples has its logits lowered by this times log n. Otherwise each would add its own false alarms.
_HANDICAP = 1.25

# A picture's patch features, from its source, its pixels, and whether it is an example.
Encoder = Callable[[ImageSource, Tensor, bool], PaddedImages]


@dataclass(frozen=True)
class Example:
    """A picture of the thing to find. Without a `box` (x1, y1, x2, y2), the whole picture is the thing.

    A folder stands for the crops in it. Examples with the same `label` are of one kind of thing. A `negative` one
    shows what is not wanted: as its label, or with the default label as any.
    """

    image: ImageSource
    box: Sequence[float] | None = None
    _: KW_ONLY
    label: str = "object"
    negative: bool = False


def checked_examples(examples: Example | Iterable[Example]) -> list[Example]:
    """One for each picture, with any box inside it."""
    given = list(examples) if isinstance(examples, Iterable) and not isinstance(examples, str) else [examples]
    if not given or not all(isinstance(x, Example) and isinstance(x.label, str) for x in given):
        raise ConfigError("examples must be one or more foveal.Example(image, box), each with text as its label.")
    if {checked(x.negative, bool, "An example's negative") for x in given} == {True}:
        raise ConfigError("Every example is negative. Give at least one of the thing to find.")
    found, signs = [], dict[object, bool]()
    for number, example in enumerate(given, 1):
        if example.box is not None and isinstance(example.image, str | os.PathLike) and os.path.isdir(example.image):
            raise ConfigError(f"The example {printable(example.image)} is a folder of crops. Leave out its box.")
        for name, source in expand([example.image]):
            size = size_if_by_region(source) or ((image := decode(source, any_array=True)).width, image.height)
            name = name if isinstance(name, str) else f"example {number}"
            box = None if example.box is None else _checked_box(example.box, size, name)
            found.append(own := replace(example, image=source, box=box))
            shown = (name if isinstance(source, str | os.PathLike) else id(source)), own.label, str(box)
            if signs.setdefault(shown, own.negative) != own.negative:
                raise ConfigError(f"The same box of {name} is given as wanted and as not wanted. Leave out one.")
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


def sought_by(examples: Sequence[Example], model: IADETR, encode: Encoder, threshold: float) -> Sought:
    """On OWL-ViT, a label's examples are searched for as their mean, and also one by one in case they are unlike."""
    wanted, unwanted = defaultdict(list), []
    for example in examples:
        if example.negative:
            unwanted.append((example.label, _embedded(example, model, encode)))
        else:
            wanted[example.label].append(_embedded(example, model, encode))
    rows = [(label, x) for label, own in wanted.items() for x in own]
    handicaps = {row: _HANDICAP * math.log(len(wanted[label])) for row, (label, _) in enumerate(rows) if model.on_owl}
    rows += [(label, concatenated(own).mean()) for label, own in wanted.items() if len(own) > 1 and model.on_owl]
    against = [_meant_by(label, list(wanted)) for label, _ in unwanted]
    embeddings, rules = concatenated([x for _, x in rows + unwanted]), dict.fromkeys(wanted, Rule(threshold, model.nms))
    return Sought(embeddings, [label for label, _ in rows], rules, against, handicaps, model.is_calibrated)


def _meant_by(label: str, wanted: list[str]) -> list[str]:
    """The labels that a negative example speaks against."""
    if label == Example.label:
        return wanted
    if meant := [label] * (label in wanted) or [x for x in wanted if x.casefold() == label.casefold()]:
        return meant
    if len(wanted) > 1:
        warnings.warn(
            f"No example has the label {printable(label)}, so that negative one counts against all of "
            f"{format_names(wanted)}. Check its spelling.",
            stacklevel=2,
        )
    return wanted


def _embedded(example: Example, model: IADETR, encode: Encoder) -> ExampleEmbedding:
    with opened(example.image, decoding_of(model)) as image:
        shown = Framing.of(model).example(image, example.box)
    device = model.backbone.mean.device
    pictures = [(encode(example.image, x.pixels, True), torch.tensor([x.box], device=device)) for x in shown]
    return model.embed_shown(pictures, crop=example.box is None)
