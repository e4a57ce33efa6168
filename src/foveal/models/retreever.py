"""ReTreever (Feng, Tung, Hajimirsadeghi, Bengio and Ahmed, 2024), and the baselines that differ in what is read."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.models.baselines import Perceiver, Transformer
from foveal.models.bixt import BiXT
from foveal.models.options import split_options
from foveal.nn.fingerprints import fingerprint, unchecked
from foveal.nn.fused import project
from foveal.nn.init import linear
from foveal.nn.inputs import check_sequence
from foveal.nn.options import MAX_BRANCHING
from foveal.nn.padding import zero_padding
from foveal.nn.stock import is_stock
from foveal.nn.sublayers import GatedFeedForward, Sizes
from foveal.nn.tree import TreeCrossAttention, check_builder
from foveal.nn.tree_levels import Aggregation
from foveal.nn.tree_memory import TreeMemory
from foveal.nn.tree_policy import TreeSample
from foveal.types import Tokens

Encoder = Literal["transformer", "bixt", "none"]


class QueryOutput(NamedTuple):
    out: Float[Tensor, "b m out_dim"]
    sample: TreeSample | None = None  # Set while a tree trains. Its `out` and `full` have been through the head.

    @classmethod
    def from_sample(cls, sample: TreeSample, finish: Callable[[Tensor], Tensor]) -> "QueryOutput":
        out = finish(sample.out)
        full = None if sample.full is None else finish(sample.full)
        # torch 2.9 cannot compile a result that _replace made.
        return cls(out, TreeSample(out, full, sample.log_prob, sample.entropy, sample.path))


class Mlp(nn.Module):
    def __init__(self, in_dim: int, hidden: int, out_dim: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(in_dim, hidden), linear(hidden, out_dim)
        nn.init.kaiming_uniform_(self.fc1.weight)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.fc1, second=self.fc2)


class QueryModel(Model):
    """Embeds and encodes a context, and lets embedded queries read it through one pre-norm block and a head."""

    task = "query"

    def __init__(
        self,
        spec: dict[str, Any],
        encoder: nn.Module | None,
        attn: TreeCrossAttention,
        /,
        *,
        context_dim: int = 2,
        query_dim: int = 1,
        out_dim: int = 2,
        embed_dim: int = 64,
        num_heads: int = 4,
        mlp_ratio: float = 2.0,
    ) -> None:
        super().__init__(spec)
        sizes = Sizes(embed_dim, num_heads, mlp_ratio)
        self.context_dim, self.query_dim = context_dim, query_dim
        self.embed_context, self.embed_queries = (Mlp(dim, sizes.hidden, embed_dim) for dim in (context_dim, query_dim))
        self.encoder, self.attn = encoder, attn
        # With no encoder there is no scale to undo, and a norm would only bend the values that were given.
        self.norm_context = nn.Identity() if encoder is None else sizes.norm()
        self.norm_queries, self.ffn = sizes.norm(), GatedFeedForward(embed_dim, sizes.hidden)
        self.head = Mlp(embed_dim, sizes.hidden, out_dim)

    def build(
        self,
        context: Float[Tensor, "b n context_dim"],
        mask: Bool[Tensor, "b n"] | None = None,
        coords: Float[Tensor, "b n axes"] | None = None,
    ) -> TreeMemory:
        """Encode a context, once."""
        memory = self.attn.build(*self._leaves(context, mask, coords))
        if not torch.compiler.is_compiling():
            memory._builder = memory._builder._replace(model=fingerprint(self, self.attn.num_heads))
        return memory

    def ask(
        self,
        queries: Float[Tensor, "b m query_dim"],
        memory: TreeMemory,
        coords: Float[Tensor, "b m axes"] | None = None,
    ) -> Float[Tensor, "b m out_dim"]:
        """Predict from a built context. `coords` are read only with a distance bias."""
        if isinstance(memory, Tensor):  # The layer would build it, without the encoder.
            raise ConfigError("memory must be what model.build(context) returns, not a tensor.")
        built = None if torch.compiler.is_compiling() or not isinstance(memory, TreeMemory) else memory._builder.model
        if built:
            check_builder(built, fingerprint(self, self.attn.num_heads), "model")
        x, normed = self._embedded(queries)
        with unchecked() if built else nullcontext():  # The model's weights include the layer's.
            return self._finish(x, self._read(normed, memory, coords if self.attn.distance_bias else None))

    def forward(
        self,
        context: Float[Tensor, "b n context_dim"],
        queries: Float[Tensor, "b m query_dim"],
        mask: Bool[Tensor, "b n"] | None = None,
        *,
        coords: Float[Tensor, "b n axes"] | None = None,
        query_coords: Float[Tensor, "b m axes"] | None = None,
        full: bool = True,
        gumbel: float | None = None,
    ) -> QueryOutput:
        """`build`, then `ask`. A tree that is training samples its paths, with `full` and `gumbel` as in `sample`."""
        with unchecked():
            memory = self.build(context, mask, coords)
        if not (self.training and isinstance(self, ReTreever)):
            return QueryOutput(self.ask(queries, memory, query_coords))
        x, normed = self._embedded(queries)
        where = query_coords if self.attn.distance_bias else None
        sample = self.attn.sample(normed, memory, coords=where, full=full, gumbel=gumbel)
        return QueryOutput.from_sample(sample, partial(self._finish, x))

    def _leaves(
        self, context: Tensor, mask: Tensor | None, coords: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        check_sequence("context", context, self.context_dim, self.embed_context.fc1, mask)
        tokens = self._encoded(Tokens(self.embed_context(zero_padding(context, mask)), mask, coords))
        return self.norm_context(tokens.features), tokens.mask, tokens.coords

    def _encoded(self, tokens: Tokens) -> Tokens:
        return tokens if self.encoder is None else self.encoder(tokens).tokens

    def _embedded(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        check_sequence("queries", queries, self.query_dim, self.embed_queries.fc1)
        x = self.embed_queries(queries)
        return x, self.norm_queries(x)

    def _read(self, queries: Tensor, memory: TreeMemory, coords: Tensor | None) -> Tensor:
        """A tree of one level is read whole either way, and `full` is the quicker."""
        return (self.attn.full if is_stock(self.attn, TreeCrossAttention) else self.attn)(
            queries, memory, coords=coords
        )

    def _finish(self, x: Tensor, update: Tensor) -> Tensor:
        return self.head(self.ffn(x + update))


class ReTreever(QueryModel):
    """Queries walk a tree of the encoded tokens. With `all_leaves` it trains alike, but predicts from every leaf."""

    def __init__(
        self,
        spec: dict[str, Any],
        shared: Mapping[str, Any],
        /,
        *,
        encoder: Encoder = "transformer",
        depth: int = 6,
        num_latents: int = 16,
        branching: int = 2,
        aggregation: Aggregation = "learned",
        distance_bias: bool = False,
        all_leaves: bool = False,
    ) -> None:
        sizes = shared["embed_dim"], shared["num_heads"]
        attn = TreeCrossAttention(*sizes, branching, aggregation=aggregation, distance_bias=distance_bias)
        super().__init__(spec, _token_encoder(encoder, depth, num_latents, shared), attn, **shared)
        self.all_leaves = all_leaves

    def _read(self, queries: Tensor, memory: TreeMemory, coords: Tensor | None) -> Tensor:
        return (self.attn.full if self.all_leaves else self.attn)(queries, memory, coords=coords)


class FullCrossAttention(QueryModel):
    """Queries read every encoded token."""

    def __init__(
        self,
        spec: dict[str, Any],
        shared: Mapping[str, Any],
        /,
        *,
        encoder: Encoder = "transformer",
        depth: int = 6,
        num_latents: int = 16,
        distance_bias: bool = False,
    ) -> None:
        trunk = _token_encoder(encoder, depth, num_latents, shared)
        super().__init__(spec, trunk, _flat(shared, distance_bias=distance_bias), **shared)


class PerceiverIO(QueryModel):
    """After Jaegle et al. (2022): latents read the tokens in every block, and queries read the last latents."""

    def __init__(
        self, spec: dict[str, Any], shared: Mapping[str, Any], /, *, depth: int = 6, num_latents: int = 16
    ) -> None:
        trunk = Perceiver(depth=depth, num_latents=num_latents, latent_std=1.0, self_depth=1, **_widths(shared))
        super().__init__(spec, trunk, _flat(shared, distance_bias=False), **shared)

    def _encoded(self, tokens: Tokens) -> Tokens:
        assert self.encoder is not None
        return Tokens(self.encoder(tokens).summary)


QUERY_MODELS: dict[str, Any] = {
    "retreever": ReTreever,
    "cross_attention": FullCrossAttention,
    "perceiver_io": PerceiverIO,
}


def create_query_model(name: str, options: Mapping[str, Any]) -> QueryModel:
    if checked(name, str, "name") not in QUERY_MODELS:
        raise ConfigError(unknown_name("query model", name, QUERY_MODELS))
    shared, own = split_options(name, options, QueryModel, QUERY_MODELS[name])
    return QUERY_MODELS[name]({"name": name, "options": shared | own}, shared, **own)


def _widths(shared: Mapping[str, Any]) -> dict[str, Any]:
    return {key: shared[key] for key in ("embed_dim", "num_heads", "mlp_ratio")}


def _token_encoder(kind: Encoder, depth: int, num_latents: int, shared: Mapping[str, Any]) -> nn.Module | None:
    if kind != "bixt":
        return Transformer(depth=depth, **_widths(shared)) if kind == "transformer" else None
    if depth < 2:
        raise ConfigError("In BiXT tokens exchange information only from the second layer on. Give depth 2 or more.")
    trunk = BiXT(depth=depth, num_latents=num_latents, latent_std=1.0, dense=True, **_widths(shared))
    trunk.blocks[-1].freeze_latents()  # type: ignore[operator]
    return trunk


def _flat(shared: Mapping[str, Any], *, distance_bias: bool) -> TreeCrossAttention:
    """A tree that is one level of leaves."""
    return TreeCrossAttention(
        shared["embed_dim"], shared["num_heads"], MAX_BRANCHING, aggregation="mean", distance_bias=distance_bias
    )
