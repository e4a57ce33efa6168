"""TreeCrossAttention beside torch's fused attention: width 64, 4 heads, 256 fresh queries a call. A few minutes.

The tree's time includes its query and output projections, and about 0.05 ms to check that these weights built the
memory. The peer is bare attention on ready queries, keys and values. A build has paid off once the queries have saved
what it costs beyond the peer's own projection of keys and values.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from common import start, table
from torch import Tensor

import foveal
from foveal.bench.timing import median_seconds
from foveal.nn import TreeCrossAttention, TreeMemory

DIM, HEADS, QUERIES = 64, 4, 256
POOL = 512  # Batches of queries. At a million tokens their paths cover far more memory than any cache holds.


def fresh(call: Callable[[Tensor], object], pool: list[Tensor]) -> Callable[[], object]:
    batches = cycle(pool)
    return lambda: call(next(batches))


def bare_attention(tree: TreeCrossAttention, context: Tensor, pool: list[Tensor]) -> Callable[[], object]:
    """The peer is given everything projected and contiguous, and has no output map to apply."""
    keys, values = (x.unflatten(2, (HEADS, -1)).transpose(1, 2).contiguous() for x in tree.kv(context).chunk(2, 2))
    heads = [x.view(1, HEADS, QUERIES, -1) for x in pool]
    return fresh(lambda queries: F.scaled_dot_product_attention(queries, keys, values), heads)


def diversity(tree: TreeCrossAttention, memory: TreeMemory, pool: list[Tensor]) -> str:
    """How many different groups of leaves one call reaches, and all the calls together."""
    paths = [tree._walk(queries, memory, None).path[0].T for queries in pool]
    return " / ".join(f"{len(x.unique(dim=0)):,}" for x in (paths[0], torch.cat(paths)))


def by_length(pool: list[Tensor]) -> Iterator[list[str]]:
    tree, lengths = TreeCrossAttention(DIM, HEADS).eval(), (256, 4096, 65_536, 1_048_576)
    small = tree.build(torch.randn(1, 4096, DIM))
    for length in lengths:
        context = torch.randn(1, length, DIM)
        memory = tree.build(context)
        walk = fresh(partial(tree, memory=memory), pool)
        contenders: dict[str, Any] = {"tree": walk, "peer": bare_attention(tree, context, pool)}
        contenders["reference"] = foveal.use_backend("reference")(walk)
        contenders["small"] = fresh(partial(tree, memory=small), pool)
        ours, peer, reference, at_4096 = median_seconds(contenders, seconds=1.5).values()
        yield [
            f"{length:,}",
            f"{ours * 1e3:.3f}",
            f"{peer * 1e3:.2f}",
            f"{peer / ours:,.1f}×",
            f"{ours / at_4096:.2f}×",
            f"{reference * 1e3:.1f}",
            diversity(tree, memory, pool),
        ]


def building(pool: list[Tensor]) -> Iterator[list[str]]:
    """The peer's own preparation is the projection of its keys and values."""
    trees = [TreeCrossAttention(DIM, HEADS, aggregation=kind).eval() for kind in ("learned", "mean")]
    for length in (256, 4096, 65_536, 1_048_576):
        context = torch.randn(1, length, DIM)
        memory, token = trees[0].build(context), torch.randn(1, 1, DIM)
        contenders = [
            *(partial(tree.build, context) for tree in trees),
            partial(trees[1].build, context, coords=torch.rand(1, length, 2)),
            partial(trees[0].kv, context),
            partial(trees[0].append, memory, token),
            fresh(partial(trees[0], memory=memory), pool),
            bare_attention(trees[0], context, pool),
        ]
        times = median_seconds(dict(enumerate(contenders)), seconds=0.5, rounds=1 if length > 100_000 else 3)
        learned, mean, ordered, projection, append, ours, peer = times.values()
        even = [
            f"{max(0, build - projection) / (peer - ours) * QUERIES:,.0f}" if peer > ours else "never"
            for build in (learned, mean)
        ]
        each = (f"{seconds / length * 1e6:.1f}" for seconds in (learned, mean, ordered))
        yield [f"{length:,}", *each, *even, f"{append * 1e3:.1f}"]


def by_branching(pool: list[Tensor], length: int = 65_536) -> Iterator[list[str]]:
    context, contenders, memories = torch.randn(1, length, DIM), {}, {}
    for branching in (2, 4, 8, 16, 64, 256):
        tree = TreeCrossAttention(DIM, HEADS, branching).eval()
        memories[branching] = memory = tree.build(context)
        contenders[branching, "ask"] = fresh(partial(tree, memory=memory), pool)
        contenders[branching, "build"] = partial(tree.build, context)
    times = median_seconds(contenders, seconds=0.3, rounds=3)
    for branching, memory in memories.items():
        read = memory.tokens_read
        megabytes = sum(memory._tree.layout.sizes()) * 2 * DIM * 4 / 1e6
        ask, build = times[branching, "ask"] * 1e3, times[branching, "build"] * 1e3
        yield [branching, read, f"{100 * read / length:.3f}", f"{ask:.2f}", f"{build:.0f}", f"{megabytes:.0f}"]


def by_encoder() -> Iterator[list[str]]:
    """A whole ReTreever of 2 layers."""
    models = [foveal.create_model("retreever", encoder=kind, depth=2).eval() for kind in ("transformer", "bixt")]
    pool = list(torch.randn(POOL, 1, QUERIES, 1))
    for length in (1024, 4096, 16_384):
        context = torch.randn(1, length, 2)
        contenders = [partial(model.build, context) for model in models]
        contenders.append(fresh(partial(models[1].ask, memory=models[1].build(context)), pool))
        times = median_seconds(dict(enumerate(contenders)), seconds=0.3, rounds=1)
        yield [f"{length:,}", *(f"{seconds * 1e3:,.1f}" for seconds in times.values())]


if __name__ == "__main__":
    start()
    with torch.inference_mode():
        queries = [torch.randn(1, QUERIES, DIM) for _ in range(POOL)]
        table(
            ["N", "Tree, ms", "SDPA, ms", "Speed-up", "Against N = 4,096", "Reference, ms", "Leaf pairs reached"],
            by_length(queries),
        )
        header = [
            "N",
            "Build, µs a token",
            "Mean aggregation",
            "Mean, k-d order",
            "Pays off at, queries",
            "With the mean",
            "Append, ms",
        ]
        table(header, building(queries))
        table(["Branching", "Nodes read", "% tokens", "Query, ms", "Build, ms", "Memory, MB"], by_branching(queries))
        table(["N", "Build with a Transformer, ms", "With BiXT, ms", "Query, ms"], by_encoder())
