"""The graph of a model of clouds, series or texts."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.exporters.graph import Graph, logits_note
from foveal.exporters.queries import CHECKED_QUERIES, TREE_AGREEMENT, tree_length
from foveal.models.items.heads import TreeHead
from foveal.models.items.model import ItemModel
from foveal.tasks.base import Task, class_names

_NAMES = {"clouds": "points", "series": "values", "text": "ids"}
_NOTES = {
    "points": "A row for each point, as `steps` makes them.",
    "values": "A row for each time point, as `steps` makes them.",
    "ids": "A number for each byte or symbol, as `steps` makes them.",
    "mask": "True for a real element. Padding comes last, and may hold anything.",
    "times": "In units of `preprocessing.step`, from 0 at the first time point given.",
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


def graphs(task: Task, length: int | None) -> dict[str, Graph]:
    """The training data has fixed a tree's length."""
    graph = _graph(task.model, task.modality, task.classes, None)
    notes = graph.notes | {"logits": logits_note("the last axis", task.softmax)}
    return {"": replace(graph, facts=graph.facts | {"task": task.name}, notes=notes)}


def graphs_of_model(model: ItemModel, length: int | None = None) -> dict[str, Graph]:
    """`length` is that of a tree head's input."""
    modality, classes = model.origin or (None, class_names(None, model.num_classes))
    return {"": _graph(model, modality, classes, length)}


def _graph(model: ItemModel, modality: Any, classes: Sequence[str], length: int | None) -> Graph:
    coding = modality and modality.preprocessing
    options, tree = model.describe()["options"], isinstance(model.head, TreeHead)
    # Even times are the model's default, and most models of whole series never read any.
    timed = model.kind == "series" and (tree or options["position"]) and getattr(coding, "uneven", True)
    facts: dict[str, Any] = {
        "task": model.task,
        "kind": modality.name if modality else model.kind,
        "classes": list(classes),
    }
    if coding is None:
        facts["steps"] = ["Give what the model takes in Python. It was never trained by foveal, so no more is known."]
    else:
        facts |= {"preprocessing": asdict(coding), "steps": modality.prediction_steps()}

    notes, elements = _NOTES | {"logits": logits_note("the last axis", True)}, {1 + model.pair: "length"}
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
        agreement=TREE_AGREEMENT if tree else 1.0,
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
