"""The graph of a model of clouds, series or texts."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.data.modalities.clouds import CloudCoding
from foveal.data.modalities.items.item_set import _MOST_VIEWS
from foveal.data.modalities.series import SeriesCoding
from foveal.data.modalities.texts import TextCoding
from foveal.exporters.graph import Graph
from foveal.exporters.queries import CHECKED_QUERIES, TREE_SHARE, tree_length
from foveal.models.items.heads import TreeHead
from foveal.models.items.model import ItemModel

_NAMES = {"clouds": "points", "series": "values", "text": "ids"}
_NOTES = {
    "points": "A row for each point, as `steps` makes them.",
    "values": "A row for each time point, as `steps` makes them.",
    "ids": "A number for each byte or symbol, as `steps` makes them.",
    "mask": "True for a real element. Padding comes last, and may hold anything.",
    "times": "In units of `preprocessing.step`, from 0 at the first time point given.",
    "logits": "A score for each of `classes`, on the last axis. Their softmax gives the probabilities.",
}


class _Logits(nn.Module):
    def __init__(self, model: ItemModel) -> None:
        super().__init__()
        self.model = model
        # torch.export would refuse an input so short as to make one token, so padding makes a second.
        self.spare = model.stride if model.stride > 1 and model.describe()["options"]["position"] != "learned" else 0

    def forward(self, values: Tensor, mask: Tensor, times: Tensor | None = None) -> Tensor:
        if self.spare:
            values = F.pad(values, (0, 0) * (values.ndim - mask.ndim) + (0, self.spare))
            mask, times = F.pad(mask, (0, self.spare)), None if times is None else F.pad(times, (0, self.spare))
        logits = self.model(values, mask, times)
        return logits.where(mask[..., None], 0) if self.model.task == "segment" else logits


def graphs(predictor: Any) -> dict[str, Graph]:
    return {"": _graph(predictor.model, predictor._task.modality.preprocessing, predictor.classes, None)}


def graphs_of_model(model: ItemModel, *, length: int | None = None) -> dict[str, Graph]:
    """`length` is that of a tree head's input."""
    coding, classes = model.origin[:2] if model.origin else (None, list(map(str, range(model.num_classes))))
    return {"": _graph(model, coding, classes, length)}


def _graph(model: ItemModel, coding: Any | None, classes: Sequence[str], length: int | None) -> Graph:
    options, tree = model.describe()["options"], isinstance(model.head, TreeHead)
    # Even times are the model's default, and most models of whole series never read any.
    timed = model.kind == "series" and (tree or options["position"]) and getattr(coding, "uneven", True)
    facts: dict[str, Any] = {"task": model.task, "kind": model.kind, "classes": list(classes)}
    if coding is None:
        facts["steps"] = ["Give what the model takes in Python. It was never trained by foveal, so no more is known."]
    else:
        facts |= {"preprocessing": asdict(coding), "steps": _steps(coding, model.task == "segment")}

    notes, elements = dict(_NOTES), {1 + model.pair: "length"}
    if tree:
        length = tree_length(coding.span if coding and length is None else length)
        sizes, elements = ((2, length), (3 + CHECKED_QUERIES // length, length)), {}
        facts["fixed_length"] = length
        notes["mask"] += f" The tree's height is fixed, so pad every series to {length}."
    else:
        group = model.stride * getattr(model.trunk, "group_size", 1)
        longest = 5 * group + 94
        if options.get("position") == "learned":
            facts["max_length"] = options["length"]
            longest = min(longest, options["length"])
        sizes = (2, max(2, longest * 2 // 3)), (3, longest)
    if model.pair:
        notes["ids"] += " Axis 1 holds the two texts of a pair."

    inputs, checks = (_inputs(model, *size, timed=timed) for size in sizes)
    return Graph(
        module=_Logits(model),
        inputs=inputs,
        checks=checks,
        axes={name: {0: "batch", **elements} for name in inputs},
        outputs=("logits",),
        facts=facts,
        notes=notes,
        share=TREE_SHARE if tree else 1.0,
    )


def _inputs(model: ItemModel, batch: int, length: int, *, timed: bool) -> dict[str, Tensor]:
    """The second sample is short, and the others have no padding."""
    options, shape = model.describe()["options"], (batch, *[2] * model.pair, length)
    mask = torch.ones(shape, dtype=torch.bool)
    mask[1, ..., 1 + length // 3 :] = False
    if model.kind == "text":
        values = torch.randint(options["vocab_size"], shape)
    else:
        values = torch.randn(*shape, options["in_chans"])
        values = values.tanh() if model.kind == "clouds" else values
    times = {"times": F.pad(torch.rand(batch, length - 1).add(0.5).cumsum(1), (1, 0))} if timed else {}
    return {_NAMES[model.kind]: values, "mask": mask, **times}


def _steps(coding: Any, each: bool) -> list[str]:
    """What `foveal predict` does before the model and after it. Names in backticks are keys of `preprocessing`."""
    if isinstance(coding, TextCoding):
        return _text_steps(coding)
    return _cloud_steps(coding, each) if isinstance(coding, CloudCoding) else _series_steps(coding)


def _cloud_steps(coding: CloudCoding, each: bool) -> list[str]:
    steps = [
        f"Take x, y and z{', then the normal,' * coding.normals} of each point whose coordinates are finite.",
        "Subtract their mean from the coordinates, and divide those by the greatest distance from that mean.",
    ]
    if coding.span is None:
        return steps
    merging = (
        "A point in two parts gets the mean of its logits."
        if each
        else f"Take the mean of the logits of the first {_MOST_VIEWS} parts."
    )
    return [
        *steps,
        "Shuffle a cloud of more than `span` points, and cut it into parts of `span`, of which the last ends at the "
        f"last point. {merging}",
        "Any shuffle will do. foveal's sorts the points by a 64-bit unsigned h. It starts at 0; for the float64 bits b "
        "of the original x, y and z in turn, h = (h ^ b ^ (b >> 32)) * 0x9E3779B97F4A7C15 and then h ^= h >> 29; at "
        "last h *= 0xBF58476D1CE4E5B9.",
    ]


def _series_steps(coding: SeriesCoding) -> list[str]:
    moments = "its own mean, and divide by its own deviation" if coding.each else "`mean`, and divide by `std`"
    filling = {
        "linear": "by linear interpolation in time, and at the ends with the nearest value",
        "previous": "with the previous value, and at the start with 0",
        "zero": "with 0",
    }
    steps = [
        f"Take a column for each of `channels`, in that order. From each subtract {moments}.",
        *["Times are (t - the first t) / `step`, with dates in seconds."] * coding.uneven,
        f"Fill empty cells {filling[coding.fill]}.",
        *["Add a column for each channel, with 1 where its cell was empty and 0 elsewhere."] * coding.gaps,
        *["Add a last column, log((1 + d) / 2), where d is the time since the row before, or at first 1."]
        * coding.uneven,
    ]
    if coding.span is not None:
        steps.append(
            "Cut a series of more than `span` rows into parts of `span` that start every ceil(`span` / 2) rows, and "
            "one more that ends at the last row. A row's logits are the mean over its parts, in which row i, from 0, "
            "has the weight min(i + 1, `span` - i)."
        )
    return steps


def _text_steps(coding: TextCoding) -> list[str]:
    steps = [
        "Drop U+FEFF, normalise to NFC, turn CR LF and CR into LF, and strip white space from both ends.",
        "If it is a ListOps expression that starts with a round bracket, drop those brackets and leave single spaces.",
    ]
    if coding.unit == "bytes":
        return [*steps, "The ids are the first `length` bytes in UTF-8."]
    return [
        *steps,
        "Split at white space, and keep the first `length` symbols. A symbol's id is its place in `symbols`, counted "
        "from 1, or 0 if it is not there.",
    ]
