"""The two graphs of a query model or of Tree Cross Attention: one builds a memory, and the other answers from it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.exporters.graph import Graph
from foveal.models.neighbours import PixelNeighbours
from foveal.models.retreever import PerceiverIO, QueryModel, ReTreever
from foveal.nn.options import checked_size
from foveal.nn.padding import zero_padding
from foveal.nn.tree import TreeCrossAttention
from foveal.nn.tree_levels import keys_values
from foveal.nn.tree_memory import Nodes, TreeMemory
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import Tree

TREE_AGREEMENT = 0.999  # Where two children score alike, rounding can send a query down the other.
CHECKED_QUERIES = 2048
_DEFAULT_LENGTH = 1024

_NOTES = {
    "context": "The tokens to answer from.",
    "mask": "True for a real token. Padding may hold anything.",
    "coords": "Where the tokens lie.",
    "queries": "Any number, for each context.",
    "query_coords": "Where the queries lie.",
    "out": "The answer to each query.",
}


def tree_length(length: int | None) -> int:
    """The number of leaves. It decides a tree's height, so a graph has one."""
    if length is not None and (length := checked_size(length, "length")) < 2:
        raise ConfigError(f"length must be at least 2; got {length}.")
    return length or _DEFAULT_LENGTH


class _Step(nn.Module):
    """A model that descends a tree has `length` leaves. One that reads every leaf needs no tree, and has no length."""

    def __init__(self, model: QueryModel | TreeCrossAttention, length: int | None) -> None:
        super().__init__()
        self.model: Any = model
        self.length = length
        self.parts = ["table", *["valid"] * (not isinstance(model, PerceiverIO))]
        self.parts += ["boxes", "origin"] * self.attn.distance_bias

    @property
    def attn(self) -> TreeCrossAttention:
        return self.model if isinstance(self.model, TreeCrossAttention) else self.model.attn


class _Build(_Step):
    def forward(self, context: Tensor, mask: Tensor, coords: Tensor | None = None) -> tuple[Tensor, ...]:
        if self.length is None:
            return self._leaves(context, mask, coords)
        memory = self.model.build(context, mask, coords)
        _, table, valid, boxes = memory._tree
        return tuple(x for x in (zero_padding(table, valid), valid, boxes, memory._origin) if x is not None)

    def _leaves(self, context: Tensor, mask: Tensor, coords: Tensor | None) -> tuple[Tensor, ...]:
        tokens, valid, _ = self.model._leaves(context, mask, coords)
        table = keys_values(Nodes(tokens, valid), self.attn.kv)
        if valid is None:
            return (table,)
        if coords is None:
            return table, valid.clone()
        origin = zero_padding(coords, valid).sum(1, keepdim=True) / valid.sum(1).clamp(min=1)[:, None, None]
        places = zero_padding(coords - origin, valid)
        return table, valid.clone(), F.pad(torch.cat([places, places], 2), (0, 1)), origin


class _Query(_Step):
    def forward(self, queries: Tensor, *given: Tensor) -> Tensor:
        parts, branching = dict(zip([*self.parts, "coords"], given, strict=False)), self.attn.branching
        count = parts["table"].shape[1]
        layout = Layout.fitting(self.length, self.length, branching) if self.length else Layout(count, count, count)
        tree = Tree(layout, parts["table"], parts.get("valid"), parts.get("boxes"))
        ask = self.model if isinstance(self.model, TreeCrossAttention) else self.model.ask
        return ask(queries, TreeMemory(tree, branching, origin=parts.get("origin")), coords=parts.get("coords"))


class _Neighbours(nn.Module):
    """Either step of completion's baseline, whose files take the same inputs as those of the model that it beat."""

    parts = "table", "valid", "places"

    def __init__(self, model: PixelNeighbours) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        if len(inputs) == 3:
            values, places = self.model.build(*inputs)
            return values, inputs[1].clone(), places
        _, values, valid, places, coords = inputs
        return self.model.ask(values, places, coords, valid)


def graphs(task: Any, length: int | None) -> dict[str, Graph]:
    return graphs_of_model(task.model, length)


def graphs_of_model(model: Any, length: int | None = None) -> dict[str, Graph]:
    """`length` is the most tokens that a tree's context may have."""
    uses_tree = isinstance(model, TreeCrossAttention) or (isinstance(model, ReTreever) and not model.all_leaves)
    length = tree_length(length) if uses_tree else None
    plain = isinstance(model, PixelNeighbours)
    build: Any = _Neighbours(model) if plain else _Build(model, length)
    query = build if plain else _Query(model, length)
    widths = (model.dim,) * 2 if isinstance(model, TreeCrossAttention) else (model.context_dim, model.query_dim)
    near = plain or build.attn.distance_bias

    @torch.no_grad()
    def samples(batch: int, count: int, asked: int, axes: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        mask = torch.ones(batch, count, dtype=torch.bool)
        mask[1, 1 + count // 3 :] = False
        context = {"context": torch.randn(batch, count, widths[0]), "mask": mask}
        context |= {"coords": 9 * torch.rand(batch, count, axes)} if uses_tree or near else {}
        memory = dict(zip(build.parts, build(*context.values()), strict=True))
        places = {"query_coords": 9 * torch.rand(batch, asked, axes)} if near else {}
        return context, {"queries": torch.randn(batch, asked, widths[1]), **memory, **places}

    traced = samples(2, length or 37, 11, 3)
    checks = samples(3, length or 70, CHECKED_QUERIES if uses_tree else 50, 2)
    tokens = {} if uses_tree else {1: "tokens"}
    rows = {} if isinstance(model, PerceiverIO) else tokens
    axes = {"context": tokens, "mask": tokens, "coords": {**tokens, 2: "axes"}}
    axes |= {"table": rows, "valid": rows, "boxes": {**rows, 2: "box"}, "origin": {2: "axes"}, "places": axes["coords"]}
    axes |= {"queries": {1: "queries"}, "query_coords": {1: "queries", 2: "axes"}}

    notes, facts = dict(_NOTES), {"task": "query", **({"fixed_length": length} if uses_tree else {})}
    if uses_tree:
        notes["mask"] += f" The tree's height is fixed, so pad every context at its end to {length}."
        notes["coords"] += " They put the leaves in order. If the model was trained with none, give zeros."

    def graph(index: int, module: nn.Module, outputs: list[str], memory_note: str, agreement: float) -> Graph:
        return Graph(
            module=module,
            inputs=traced[index],
            checks=checks[index],
            axes={name: {0: "batch", **axes[name]} for name in traced[index]},
            outputs=tuple(outputs),
            facts=facts,
            notes=notes | dict.fromkeys(build.parts, memory_note),
            agreement=agreement,
        )

    return {
        "build": graph(0, build, build.parts, "A part of the memory, for the query graph.", 1.0),
        "query": graph(1, query, ["out"], "As the build graph gave it.", TREE_AGREEMENT if uses_tree else 1.0),
    }
