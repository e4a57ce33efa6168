"""ReTreever (Feng, Tung, Hajimirsadeghi, Bengio and Ahmed, 2024), and the baselines that differ in what is read."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.models.baselines import Perceiver, Transformer
from foveal.models.bixt import BiXT
from foveal.models.options import share_out
from foveal.nn.bidirectional import zero_padding
from foveal.nn.fused import project
from foveal.nn.init import linear
from foveal.nn.steps import Sizes
from foveal.nn.tree import TreeCrossAttention
from foveal.nn.tree_levels import Aggregation
from foveal.nn.tree_memory import TreeMemory
from foveal.nn.tree_policy import TreeSample
from foveal.ops.bidirectional import check_mask
from foveal.types import Tokens

Encoder = Literal["transformer", "bixt", "none"]

_FLAT = 1 << 24  # A branching factor under which the tree is one level of leaves.


class Answers(NamedTuple):
    out: Float[Tensor, "b m out_dim"]
    sample: TreeSample | None = None  # While a tree trains. Its `out` and `full` have been through the head.


class Mlp(nn.Module):
    def __init__(self, in_dim: int, hidden: int, out_dim: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(in_dim, hidden), linear(hidden, out_dim)
        nn.init.kaiming_uniform_(self.fc1.weight)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.fc1, second=self.fc2)


class GatedFeedForward(nn.Module):
    """The paper's GEGLU, as a pre-norm residual step. Its products let an answer be a slope times a distance."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.norm, self.fc1, self.fc2 = nn.LayerNorm(dim, eps=1e-6), linear(dim, 2 * hidden), linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        values, gates = project(x, self.fc1, norm=self.norm).chunk(2, -1)
        return project(values * F.gelu(gates), self.fc2, residual=x)


class QueryModel(Model):
    """Embeds and encodes a context, and lets embedded queries read it through one pre-norm block and a head."""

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
        sizes, hidden = Sizes(embed_dim, num_heads, mlp_ratio), max(1, round(embed_dim * mlp_ratio))
        self.context_dim, self.query_dim = context_dim, query_dim
        self.embed_context, self.embed_queries = (Mlp(dim, hidden, embed_dim) for dim in (context_dim, query_dim))
        self.encoder, self.attn = encoder, attn
        # With no encoder there is no scale to undo, and a norm would only bend the values that were given.
        self.norm_context = nn.Identity() if encoder is None else sizes.norm()
        self.norm_queries, self.ffn, self.head = (
            sizes.norm(),
            GatedFeedForward(embed_dim, hidden),
            Mlp(embed_dim, hidden, out_dim),
        )

    def build(
        self,
        context: Float[Tensor, "b n context_dim"],
        mask: Bool[Tensor, "b n"] | None = None,
        coords: Float[Tensor, "b n axes"] | None = None,
    ) -> TreeMemory:
        """Encode a context, once."""
        return self.attn.build(*self._leaves(context, mask, coords))

    def ask(
        self,
        queries: Float[Tensor, "b m query_dim"],
        memory: TreeMemory,
        coords: Float[Tensor, "b m axes"] | None = None,
    ) -> Float[Tensor, "b m out_dim"]:
        """Answer from a built context. `coords` are read only with a distance bias."""
        x, normed = self._embedded(queries)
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
    ) -> Answers:
        """`build`, then `ask`. A tree that is training draws its paths, with `full` and `gumbel` as in `sample`."""
        memory = self.build(context, mask, coords)
        if not (self.training and isinstance(self, ReTreever)):
            return Answers(self.ask(queries, memory, query_coords))
        x, normed = self._embedded(queries)
        where = query_coords if self.attn.distance_bias else None
        drawn = self.attn.sample(normed, memory, coords=where, full=full, gumbel=gumbel)
        out = self._finish(x, drawn.out)
        return Answers(out, drawn._replace(out=out, full=None if drawn.full is None else self._finish(x, drawn.full)))

    def _leaves(
        self, context: Tensor, mask: Tensor | None, coords: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        _check_width("context", context, self.context_dim)
        check_mask(mask, context.shape[0], context.shape[1], context.device)
        tokens = self._encoded(Tokens(self.embed_context(zero_padding(context, mask)), mask, coords))
        return self.norm_context(tokens.features), tokens.mask, tokens.coords

    def _encoded(self, tokens: Tokens) -> Tokens:
        return tokens if self.encoder is None else self.encoder(tokens).tokens

    def _embedded(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        _check_width("queries", queries, self.query_dim)
        x = self.embed_queries(queries)
        return x, self.norm_queries(x)

    def _read(self, queries: Tensor, memory: TreeMemory, coords: Tensor | None) -> Tensor:
        return self.attn.full(queries, memory, coords=coords)

    def _finish(self, x: Tensor, update: Tensor) -> Tensor:
        return self.head(self.ffn(x + update))


class ReTreever(QueryModel):
    """Queries walk a tree of the encoded tokens. With `all_leaves` it trains alike, but answers from every leaf."""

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
    shared, own = share_out(name, options, QueryModel, QUERY_MODELS[name])
    for key, value in (shared | own).items():
        if type(value) in (int, float) and value <= 0:
            raise ConfigError(f"{key} must be above 0; got {value}.")
    return QUERY_MODELS[name]({"name": name, "options": shared | own}, shared, **own)


def _widths(shared: Mapping[str, Any]) -> dict[str, Any]:
    return {key: shared[key] for key in ("embed_dim", "num_heads", "mlp_ratio")}


def _token_encoder(kind: Encoder, depth: int, num_latents: int, shared: Mapping[str, Any]) -> nn.Module | None:
    if kind != "bixt":
        return Transformer(depth=depth, **_widths(shared)) if kind == "transformer" else None
    if depth < 2:
        raise ConfigError("In BiXT tokens hear of each other only from the second layer on. Give depth 2 or more.")
    trunk = BiXT(depth=depth, num_latents=num_latents, latent_std=1.0, dense=True, **_widths(shared))
    last: Any = trunk.blocks[-1]
    # Nothing reads the last latents, and a parameter that gets no gradient would stall distributed training.
    for part in (last.cross_ffn, last.self_attn, last.self_ffn, last.cross.attn.proj_latents):
        part.requires_grad_(False)
    return trunk


def _flat(shared: Mapping[str, Any], *, distance_bias: bool) -> TreeCrossAttention:
    return TreeCrossAttention(
        shared["embed_dim"], shared["num_heads"], _FLAT, aggregation="mean", distance_bias=distance_bias
    )


def _check_width(name: str, x: Tensor, width: int) -> None:
    if x.ndim != 3 or x.shape[2] != width:
        raise ConfigError(f"{name} must have shape (batch, count, {width}); got {tuple(x.shape)}.")
