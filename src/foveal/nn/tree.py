"""Tree Cross Attention (Feng, Tung, Hajimirsadeghi, Bengio and Ahmed, 2024)."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.fingerprints import differ, fingerprint, unchecked
from foveal.nn.fused import project
from foveal.nn.heads import check_heads, wide_dtype
from foveal.nn.init import linear
from foveal.nn.inputs import check_sequence, is_readable, require_tensor
from foveal.nn.options import checks_options
from foveal.nn.padding import zero_padding
from foveal.nn.positions import difference, lossless
from foveal.nn.stock import is_stock, stock_parameters
from foveal.nn.tree_file import Builder
from foveal.nn.tree_levels import Aggregation, Aggregator, filled_table, grow, joined_table, keys_values
from foveal.nn.tree_memory import Nodes, Patch, TreeMemory
from foveal.nn.tree_policy import TreeSample, gumbel_factors, path_statistics
from foveal.nn.versions import memo_of
from foveal.ops.backend import is_transformed
from foveal.ops.tree import cpu, reference, runs_on_kernel, tree_attention
from foveal.ops.tree.dense import attend_to_leaves, weights_over_leaves
from foveal.ops.tree.geometry import kd_order, node_boxes
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import QueryGeometry, Tree, TreeOutput

_MAX_FUSED_WIDTH = 128  # Beyond this the projections cost more than the descent, and BLAS is faster.
_MAX_FLOAT32_DISTANCE = 2**22  # From here float32 has steps of half the distance between neighbours.


class TreeCrossAttention(nn.Module):
    """Each query walks one path down a tree of the context, and attends to the O(log N) nodes beside that path.

    There is no norm and no residual. It has to be trained as it is: it does not approximate a trained full attention.

    Args:
        dim: Width of the queries and the context.
        num_heads: Must divide `dim`. All heads share one path.
        branching: Children of a node. More make a shorter walk that reads more nodes.
        aggregation: "learned" passes siblings through a Transformer layer before their mean; "mean" does not.
        detach: Keep the gradient of a summary from the nodes below it. Default: if aggregation is learned.
        distance_bias: Let scores fall with the distance from a query's `coords` to a node's. This is our addition.
    """

    @checks_options
    def __init__(
        self,
        dim: int,
        num_heads: int,
        branching: int = 2,
        *,
        aggregation: Aggregation = "learned",
        detach: bool | None = None,
        distance_bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_heads(dim, num_heads)
        if branching < 2:
            raise ConfigError(f"branching must be at least 2; got {branching}.")
        self.dim, self.num_heads, self.branching, self.distance_bias = dim, num_heads, branching, distance_bias
        self.q = nn.Linear(dim, dim, bias=False)
        self.kv, self.proj = linear(dim, 2 * dim), linear(dim, dim)
        nn.init.xavier_uniform_(self.q.weight)
        detach = aggregation == "learned" if detach is None else detach
        self.aggregator = Aggregator(dim, num_heads, branching, aggregation, detach=detach)
        if distance_bias:
            # The heads start as inverse-distance weightings, from a wide one to a narrow one.
            powers = torch.linspace(1.0, 2.0, num_heads) / 2
            self.slopes = nn.Parameter(torch.stack([-powers, -powers, torch.ones(num_heads)]))
            self.support = nn.Linear(num_heads, dim, bias=False)
            nn.init.normal_(self.support.weight, std=0.02)
        self.to(device=device, dtype=dtype)

    def build(
        self,
        context: Float[Tensor, "b n dim"],
        mask: Bool[Tensor, "b n"] | None = None,
        coords: Float[Tensor, "b n axes"] | None = None,
    ) -> TreeMemory:
        """Summarise and project a context, once. The leaves keep its order, or take a k-d order from `coords`."""
        self._check_context("context", context, mask)
        length, order, boxes, origin = context.shape[1], None, None, None
        plain = not torch.is_grad_enabled() and not torch.compiler.is_compiling() and not is_transformed()
        spare = length // 8 + 16 if plain and coords is None else 0  # For the first tokens that are appended.
        layout = Layout.fitting(length, length + spare, self.branching)
        if coords is not None or self.distance_bias:
            coords = _checked_coords(coords, context, mask)
            order = kd_order(_sortable(coords, mask), mask, self.branching)
            context, mask = reference.pick(context, order), None if mask is None else mask.gather(1, order)
            if self.distance_bias:
                coords = reference.pick(coords, order)
                origin = coords[:, :1].detach().sum(1, keepdim=True)  # float32 could not hold Unix times themselves.
                boxes = node_boxes(_downcast(zero_padding(difference(coords, origin), mask), context), mask, layout)
        levels, waiting = grow(self.aggregator, Nodes(zero_padding(context, mask), mask))
        tree = (filled_table if plain else joined_table)(layout, levels, self.kv)
        return TreeMemory(
            tree._replace(boxes=boxes),
            self.branching,
            order=order,
            origin=origin,
            waiting=waiting if order is None else (),
            builder=Builder(fingerprint(self, self.num_heads)),
        )

    def forward(
        self,
        queries: Float[Tensor, "b m dim"],
        memory: TreeMemory | Float[Tensor, "b n dim"],
        *,
        coords: Float[Tensor, "b m axes"] | None = None,
    ) -> Float[Tensor, "b m dim"]:
        """Take the likeliest path. A tensor for `memory` is built first, so `tree(x, x)` is self-attention."""
        memo = memo_of(self) if isinstance(memory, TreeMemory) else {}
        flat, tree, geometry = self._prepare(queries, memory, coords, memo)
        if geometry is None and (fused_weights := self._fusable_weights(flat, tree)):
            if not (
                self.training or torch.is_grad_enabled() or torch.compiler.is_compiling()
            ):  # Copies, since a kernel's use counts as a change.
                fused_weights = memo.get("fused") or memo.setdefault("fused", tuple(x.clone() for x in fused_weights))
            out = cpu.fused_layer(flat, tree, self.num_heads, *fused_weights)
        else:
            result = tree_attention(self.q(flat), tree, self.num_heads, geometry)
            out = self._finish(result.out, result.log_sum)
        return out if flat is queries else out.view(queries.shape)

    def full(
        self,
        queries: Float[Tensor, "b m dim"],
        memory: TreeMemory | Float[Tensor, "b n dim"],
        *,
        coords: Float[Tensor, "b m axes"] | None = None,
    ) -> Float[Tensor, "b m dim"]:
        """Attend to every leaf, with the same weights, at a cost linear in the context."""
        flat, tree, geometry = self._prepare(queries, memory, coords)
        return self._finish(*attend_to_leaves(self.q(flat), tree, self.num_heads, geometry)).view(queries.shape)

    def sample(
        self,
        queries: Float[Tensor, "b m dim"],
        memory: TreeMemory | Float[Tensor, "b n dim"],
        *,
        coords: Float[Tensor, "b m axes"] | None = None,
        full: bool = True,
        gumbel: float | None = None,
    ) -> TreeSample:
        """Draw a path for each query from the policy, for training.

        `full=False` leaves out the attention to every leaf, the one part whose cost is linear in the context.
        `gumbel` is a temperature. With it the gradient of `out` reaches the choices, in place of `policy_loss`.
        """
        if gumbel is not None and (isinstance(gumbel, bool) or not (isinstance(gumbel, int | float) and gumbel > 0)):
            raise ConfigError(f"gumbel must be a temperature above 0, or None; got {gumbel!r}.")
        flat, tree, geometry = self._prepare(queries, memory, coords)
        projected, noise = self.q(flat), gumbel_factors(flat, tree.layout)
        if gumbel is None:
            result = tree_attention(projected, tree, self.num_heads, geometry, noise)
        else:
            result = reference.tree_attention(projected, tree, self.num_heads, geometry, noise, gumbel)
        every = self._finish(*attend_to_leaves(projected, tree, self.num_heads, geometry)) if full else None
        parts = self._finish(result.out, result.log_sum), every, *path_statistics(result), result.path.mT
        return TreeSample(*(None if x is None else x.reshape(*queries.shape[:2], *x.shape[2:]) for x in parts))  # type: ignore[arg-type]

    @torch.no_grad()
    def append(
        self, memory: TreeMemory, tokens: Float[Tensor, "b n dim"], mask: Bool[Tensor, "b n"] | None = None
    ) -> TreeMemory:
        """The memory of a sequence with `tokens` after it, in amortised O(n + log N). It carries no gradient.

        The old memory stays usable, from any thread.
        """
        self._check_context("tokens", tokens, mask)
        tree = self._checked_tree(memory, tokens)
        if memory._order is not None:
            raise ConfigError("A memory in k-d order has no end to append to. Build it again with all the tokens.")
        if len(tokens) != len(tree.table):
            raise ConfigError(f"tokens must have the memory's batch of {len(tree.table)}; got {len(tokens)}.")
        self._check_builder(memory)
        if not tokens.shape[1]:
            return memory
        if mask is None and tree.valid is not None:
            mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        levels, waiting = grow(self.aggregator, Nodes(zero_padding(tokens, mask), mask), len(memory), memory._waiting)
        patches = [Patch(start, keys_values(nodes, self.kv), nodes.valid) for start, nodes in levels]
        return memory._grown(len(memory) + tokens.shape[1], patches, waiting)

    def attention_maps(
        self,
        queries: Float[Tensor, "b m dim"],
        memory: TreeMemory | Float[Tensor, "b n dim"],
        *,
        coords: Float[Tensor, "b m axes"] | None = None,
    ) -> Float[Tensor, "b h m n"]:
        """Each query's weights over the tokens, in their own order. A node's weight is divided among its leaves."""
        if isinstance(memory, Tensor):
            memory, coords = self._built(memory, queries, coords)
        weights = weights_over_leaves(self._walk(queries, memory, coords), memory._current())
        if memory._order is not None:
            weights = weights.take_along_dim(memory._order.argsort(1)[:, None, None], 3)
        return weights.transpose(1, 2).reshape(*queries.shape[:2], self.num_heads, len(memory)).transpose(1, 2)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_heads={self.num_heads}, branching={self.branching}"

    def _walk(self, queries: Tensor, memory: TreeMemory, coords: Tensor | None) -> TreeOutput:
        flat, tree, geometry = self._prepare(queries, memory, coords)
        return tree_attention(self.q(flat), tree, self.num_heads, geometry)

    def _finish(self, attended: Tensor, log_sum: Tensor | None) -> Tensor:
        """With distances, the softmax's denominator says how much lies near a query, which its weights do not."""
        out = project(attended, self.proj)
        return out + self.support(log_sum.mT.to(attended.dtype)) if self.distance_bias and log_sum is not None else out

    def _fusable_weights(self, queries: Tensor, tree: Tree) -> tuple[Tensor, ...]:
        """The weights for the kernel that runs the whole layer, or nothing if it may not."""
        first: Any = self._modules["q"]
        last = self._modules["proj"]
        if not is_stock(first, nn.Linear) or first.bias is not None or not (out := stock_parameters(last, nn.Linear)):
            return ()
        fused_weights: Any = first.weight, *out
        if type(fused_weights[0]) not in (nn.Parameter, Tensor) or any(x.dtype != torch.float32 for x in fused_weights):
            return ()
        if torch.is_grad_enabled() and any(x.requires_grad for x in (queries, tree.table, *fused_weights)):
            return ()
        fits = self.dim <= _MAX_FUSED_WIDTH and not torch.is_autocast_enabled("cpu") and runs_on_kernel(queries, tree)
        return fused_weights if fits else ()

    def _prepare(
        self, queries: Tensor, memory: Any, coords: Tensor | None, memo: dict[str, Any] | None = None
    ) -> tuple[Tensor, Tree, QueryGeometry | None]:
        """One context may serve a whole batch of queries, which then become one sample."""
        check_sequence("queries", queries, self.dim, self._modules["q"])
        if isinstance(memory, Tensor):
            memory, coords = self._built(memory, queries, coords)
        tree, geometry = self._checked_tree(memory, queries), None
        batch = tree.table.shape[0]
        if batch != queries.shape[0] and batch != 1:
            raise ConfigError(f"queries must have the memory's batch of {batch}; got {len(queries)}.")
        if self.distance_bias:
            points = _checked_coords(coords, queries, None)
            if tree.boxes is None or memory._origin is None or memory._origin.shape[2] != points.shape[2]:
                raise ConfigError(f"coords have {points.shape[2]} axes. Build the memory with this layer and as many.")
            points = points if batch == queries.shape[0] else points.flatten(0, 1)[None]
            geometry = QueryGeometry(
                difference(points, memory._origin).to(tree.boxes.dtype), self.slopes.to(wide_dtype(tree.table))
            )
        elif coords is not None:
            raise ConfigError("The queries' coords are read only with distance_bias=True. Give build the context's.")
        self._check_builder(memory, memo)
        return queries if batch == queries.shape[0] else queries.flatten(0, 1)[None], tree, geometry

    def _built(self, context: Tensor, queries: Tensor, coords: Tensor | None) -> tuple[TreeMemory, Tensor | None]:
        """In self-attention the queries' `coords` are the context's too. Returns those that are still to be read."""
        with unchecked():
            memory = self.build(context, coords=coords if context is queries else None)
        return memory, coords if self.distance_bias or memory._order is None else None

    def _checked_tree(self, memory: Any, like: Tensor) -> Tree:
        if not isinstance(memory, TreeMemory):
            raise ConfigError(f"memory must be what `build` or `TreeMemory.load` returns, not {type(memory).__name__}.")
        tree = memory._current()
        memory._in_a_graph |= torch.is_grad_enabled()
        if tree.table.shape[2] != 2 * self.dim or memory._branching != self.branching:
            raise ConfigError(f"{memory} was not built by a layer of {self.extra_repr()}. Build it with this one.")
        if tree.table.device != like.device:
            raise ConfigError(f"The memory is on {tree.table.device}. Move it with memory.to('{like.device}').")
        return tree

    def _check_builder(self, memory: TreeMemory, memo: dict[str, Any] | None = None) -> None:
        if not torch.compiler.is_compiling() and (built := memory._builder.layer):
            memo, key = {} if memo is None else memo, f"with {self.num_heads} heads"
            check_builder(built, memo.get(key) or memo.setdefault(key, fingerprint(self, self.num_heads)), "layer")

    def _check_context(self, name: str, x: Tensor, mask: Tensor | None) -> None:
        if isinstance(mask, Tensor) and mask.ndim > 2:
            raise ConfigError(
                "A summary mixes its tokens, so a mask cannot differ by query. Give one of shape (batch, tokens). "
                "For causal attention, query a memory and `append` to it in turn."
            )
        check_sequence(name, x, self.dim, self.kv, mask)


def check_builder(built: str | None, now: str | None, reader: str) -> None:
    if differ(built, now):
        raise ConfigError(
            f"This memory was built by other weights: another {reader}'s, or this one's before they changed. Build it "
            f"again with this {reader}, or load the weights that built it."
        )


def _sortable(coords: Tensor, mask: Tensor | None) -> Tensor:
    """Integers as distances from the first real token, since float64 would round nanoseconds."""
    if coords.is_floating_point() or not coords.shape[1]:
        return coords
    return difference(coords, coords[:, :1] if mask is None else reference.pick(coords, mask.int().argmax(1)[:, None]))


def _downcast(coords: Tensor, context: Tensor) -> Tensor:
    """Cast to the kernel's dtype, unless the coordinates may lie too far apart for float32."""
    if coords.dtype == torch.float64 and not (is_readable(coords) and not (coords.abs() > _MAX_FLOAT32_DISTANCE).any()):
        return coords
    return coords.to(wide_dtype(context))


def _checked_coords(coords: Tensor | None, tokens: Tensor, mask: Tensor | None) -> Tensor:
    if coords is None:
        raise ConfigError("With distance_bias=True, give coords to build and with the queries.")
    require_tensor("coords", coords, tokens.device)
    if coords.ndim != 3 or coords.shape[:2] != tokens.shape[:2] or not coords.shape[2]:
        shape = f"({tokens.shape[0]}, {tokens.shape[1]}, axes)"
        raise ConfigError(f"coords must have shape {shape}; got {tuple(coords.shape)}.")
    return zero_padding(lossless(coords), mask)
