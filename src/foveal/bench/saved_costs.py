"""What one input costs the model in a folder."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from foveal.bench.costs import macs_of
from foveal.bench.timing import median_seconds
from foveal.models.adapters import needs_backbone
from foveal.models.pretrained.adapted import empty_adapted
from foveal.runs.completing import saved as completers
from foveal.runs.finding.saved import read_detector
from foveal.runs.finding.search import one_search
from foveal.runs.images.saved import classifier_in, preprocessing_in
from foveal.runs.items import saved as items
from foveal.runs.matching.saved import matcher_on
from foveal.runs.segmenting.saved import segmenter_on
from foveal.runs.tables import saved as tables
from foveal.storage.restoring import SavedFolder
from foveal.tasks.complete import complete
from foveal.tasks.regress import Estimator

_SECONDS, _LONGEST = 0.3, 2**16

_Use = tuple[torch.nn.Module, Callable[[], object]]  # A model, and one use of it.


class Costs(NamedTuple):
    model: torch.nn.Module
    macs: int
    seconds: float


def costs_of(path: Path, length: int) -> Costs:
    """`length` is that of a typical cloud, series or text."""
    saved = SavedFolder(path)
    own: dict[str, Callable[[Path], _Use]] = {"regress": _query, "detect": _search, "complete": _completion}
    own |= dict.fromkeys(("clouds", "series", "text"), partial(_item, length=length))
    model, use = own[saved.holds](path) if saved.holds in own else _image(saved)
    with torch.no_grad():
        seconds = median_seconds({"use": use}, seconds=_SECONDS)["use"]
    # With gradients, since torch's counter fails on a view of a parameter that was made without them.
    return Costs(model, macs_of(use), seconds)


def _image(saved: SavedFolder) -> _Use:
    spec, frame = saved.spec(), preprocessing_in(saved)
    tower: Any
    if needs_backbone(spec):
        with saved.opening():  # Costs do not depend on the weights, so the backbone need not be at hand.
            tower = empty_adapted(spec)
            if tower.stride > min(frame.height, frame.width) or {tower.in_chans, tower.trunk.vit.shape.in_chans} != {
                frame.channels
            }:
                raise ValueError("its backbone does not match its preprocessing")
        saved.fill(tower, "tower." * (saved.holds != "classify"))
    else:
        tower = classifier_in(saved).model
    images = torch.rand(1, frame.channels, frame.height, frame.width, generator=torch.Generator())
    if saved.holds == "match":
        return matcher_on(tower, saved), partial(tower, images)
    model = segmenter_on(tower, saved)[0] if saved.holds == "segment" else tower
    return model, partial(model, images)


def _item(path: Path, length: int) -> _Use:
    """As much of one as the model reads at once."""
    found = items.read(path)
    model, options = found.model, found.coding.model_options
    length = max(1, min(length, found.coding.span or length, options.get("length", length)))
    if length > _LONGEST:  # Counting keeps every activation.
        warnings.warn(f"The costs of {path} are for {_LONGEST:,} elements, not its typical {length:,}.", stacklevel=2)
        length = _LONGEST
    if model.kind == "text":
        return model, partial(model, torch.zeros(1, *[2] * model.pair, length, dtype=torch.long))
    return model, partial(model, torch.rand(1, length, options["in_chans"], generator=torch.Generator()))


def _search(path: Path) -> _Use:
    """Of one square image, once the example is encoded."""
    model = read_detector(path)[0]
    return model, one_search(model, model.image_size)


def _completion(path: Path) -> _Use:
    """Of a whole image, from the most pixels that training gave."""
    model, canvas, *_ = completers.read(path)
    image = torch.zeros(canvas.channels, canvas.height, canvas.width, dtype=torch.uint8)
    return model, partial(complete, model, canvas, image, torch.arange(canvas.pixels) * canvas.area // canvas.pixels)


def _query(path: Path) -> _Use:
    """Once the context is built."""
    found = tables.read(path)
    return found.model, partial(Estimator(found.model, found.columns, found.context), found.context.take(np.arange(1)))
