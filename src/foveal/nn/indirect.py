"""Indirect Attention (Bahaduri et al., 2025): keys and values from different sequences."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.fused import project
from foveal.nn.heads import check_heads, join_heads, split_heads, wide_dtype
from foveal.nn.inputs import check_padding, check_sequence, require_tensor
from foveal.nn.options import checks_options
from foveal.nn.padding import explicit_mask
from foveal.ops.exported import is_exporting, sym_max

BiasKind = Literal["mlp", "identity", "none"]


class OffsetBias(nn.Module):
    """The paper's f, from an offset to a score for each head. With no hidden layers it is the identity."""

    def __init__(self, num_heads: int, width: int, depth: int, **factory: Any) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for index in range(depth):
            layers += [nn.Linear(width if index else 1, width, **factory), nn.ReLU()]
        # A last bias would be the same for every slot, and softmax would ignore it.
        self.mlp = nn.Sequential(*layers, *([nn.Linear(width, num_heads, bias=False, **factory)] if depth else []))

    def forward(self, offsets: Tensor | None, rows: int, slots: int, like: Tensor) -> Float[Tensor, "#b #h m n"]:
        if offsets is None:  # j - i takes only m + n - 1 values, and each row is a window on them.
            scores = self.mlp(torch.arange(1 - rows, slots, device=like.device).to(like.dtype)[:, None])
            if not is_exporting():
                return scores.T.unfold(1, slots, 1).flip(1)[None]
            # In export, `unfold` would fix the window's width.
            indices = torch.arange(slots, device=like.device) - torch.arange(rows, device=like.device)[:, None]
            return F.embedding(indices + (rows - 1), scores).permute(2, 0, 1)[None]
        if offsets.ndim == 2 and not (offsets.requires_grad or torch.compiler.is_compiling()) and offsets.is_cpu:
            distinct, indices = offsets.unique(return_inverse=True)  # Elsewhere, this would wait for the device.
            return self.mlp(distinct[:, None].to(like.dtype)).T[:, indices][None]
        return self.mlp(offsets.reshape(-1, rows, slots, 1).to(like.dtype)).permute(0, 3, 1, 2)


class IndirectAttention(nn.Module):
    """Slot j pairs key j of one sequence with value j of another. There is no norm and no residual.

    The shorter sequence is padded on the right. A slot is hidden only where both sequences have padding.

    Args:
        dim: Width of the queries and of the result.
        num_heads: Must divide `dim`.
        key_dim: Width of the keys; `dim` by default.
        value_dim: Width of the values; `dim` by default.
        offset_bias: A learned function of the offset, as in the paper; the offset itself; or nothing.
        bias_dim: Hidden width of that function.
        bias_depth: Its hidden layers.
        learned_padding: Pad with a learned vector for keys and another for values, or else with zeros.
    """

    @checks_options
    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        key_dim: int | None = None,
        value_dim: int | None = None,
        offset_bias: BiasKind = "mlp",
        bias_dim: int = 32,
        bias_depth: int = 1,
        learned_padding: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_heads(dim, num_heads)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.num_heads, self._widths = num_heads, (dim, key_dim or dim, value_dim or dim)
        self.query, self.key, self.value = (nn.Linear(width, dim, **factory) for width in self._widths)
        self.proj = nn.Linear(dim, dim, **factory)
        self.key_padding, self.value_padding = (
            nn.Parameter(torch.zeros(width, **factory)) if learned_padding else None for width in self._widths[1:]
        )
        depth = bias_depth if offset_bias == "mlp" else 0
        self.offset_bias = None if offset_bias == "none" else OffsetBias(num_heads, bias_dim, depth, **factory)

    def forward(
        self,
        queries: Float[Tensor, "b m dim"],
        keys: Float[Tensor, "b nk key_dim"],
        values: Float[Tensor, "b nv value_dim"],
        key_mask: Bool[Tensor, "b nk"] | None = None,
        value_mask: Bool[Tensor, "b nv"] | None = None,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Float[Tensor, "b m dim"]:
        """With n slots, the longer sequence's length: `offsets` is (m, n) or (b, m, n), and j - i by default.

        `bias` adds to the scaled scores, (b, heads, m, n) or a shape that broadcasts to it. Masks are true for a real
        token. A sample with no real token attends to nothing.
        """
        q, k, v, added, visible = self._prepare(queries, keys, values, key_mask, value_mask, offsets, bias)
        if added is not None and added.requires_grad and q.is_cpu:  # torch's fused CPU kernel gives no such gradient.
            update = _weights(q, k, added).to(v.dtype) @ v
        else:
            update = F.scaled_dot_product_attention(q, k, v, None if added is None else added.to(q.dtype))
        return project(join_heads(update if visible is None else update * visible), self.proj)

    def attention_maps(
        self,
        queries: Float[Tensor, "b m dim"],
        keys: Float[Tensor, "b nk key_dim"],
        values: Float[Tensor, "b nv value_dim"],
        key_mask: Bool[Tensor, "b nk"] | None = None,
        value_mask: Bool[Tensor, "b nv"] | None = None,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Float[Tensor, "b h m n"]:
        """Each query's weights over the slots."""
        q, k, _, added, visible = self._prepare(queries, keys, values, key_mask, value_mask, offsets, bias)
        return _weights(q, k, added) * (1 if visible is None else visible)

    def _prepare(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        key_mask: Tensor | None,
        value_mask: Tensor | None,
        offsets: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        """The queries, keys and values by head, the total attention bias, and whether each sample has any slot."""
        self._check(queries, keys, values, offsets, bias)
        keys, values, mask = pair_up(keys, values, key_mask, value_mask, self.key_padding, self.value_padding)
        added, visible, rows, slots = bias, None, queries.shape[1], keys.shape[1]
        if self.offset_bias is not None and rows and slots:
            prior = self.offset_bias(offsets, rows, slots, next(self.parameters(), queries))
            added = prior if added is None else added + prior
        if mask is not None:
            visible = mask.any(1)[:, None, None, None]
            # A sample with no slot is shown all of them, which keeps NaN away, and its result is zeroed.
            added = torch.where(
                mask[:, None, None] | ~visible, queries.new_zeros(()) if added is None else added, -torch.inf
            )
        inputs = (queries, self.query), (keys, self.key), (values, self.value)
        q, k, v = (split_heads(project(x, layer), 1, self.num_heads)[0] for x, layer in inputs)
        return q, k, v, None if added is None else added.expand(*q.shape[:3], slots), visible

    def _check(
        self, queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor | None, bias: Tensor | None
    ) -> None:
        inputs = ("queries", queries, self.query), ("keys", keys, self.key), ("values", values, self.value)
        for (name, x, layer), width in zip(inputs, self._widths, strict=True):
            check_sequence(name, x, width, layer)
            if x.shape[0] != queries.shape[0]:
                raise ConfigError(f"{name} must have the queries' batch of {len(queries)}; got {len(x)}.")
        for name, added in (("offsets", offsets), ("bias", bias)):
            if added is not None:
                require_tensor(name, added, queries.device)
                if added.dtype == torch.bool:
                    raise ConfigError(
                        f"{name} must be floating-point, not bool. A mask goes in key_mask and value_mask."
                    )
        full = queries.shape[0], self.num_heads, queries.shape[1], sym_max(keys.shape[1], values.shape[1])
        if offsets is not None and self.offset_bias is None:
            raise ConfigError('This layer has offset_bias="none", so it reads no offsets. Leave them out.')
        if offsets is not None and offsets.shape != (full[2:] if offsets.ndim == 2 else (full[0], *full[2:])):
            raise ConfigError(
                f"offsets must have shape {full[2:]} or {(full[0], *full[2:])}; got {tuple(offsets.shape)}."
            )
        if bias is not None and not (
            bias.is_floating_point()
            and bias.ndim in (2, 4)
            and all(size in (wanted, 1) for size, wanted in zip(bias.shape, full[-bias.ndim :], strict=True))
        ):
            raise ConfigError(
                f"bias must be floating-point, with shape {full} or {full[2:]}, in which any size may be 1; "
                f"got {bias.dtype} with shape {tuple(bias.shape)}."
            )


def _weights(q: Tensor, k: Tensor, added: Tensor | None) -> Tensor:
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    return (scores if added is None else scores + added).softmax(3, wide_dtype(scores))


def pair_up(
    keys: Tensor,
    values: Tensor,
    key_mask: Tensor | None,
    value_mask: Tensor | None,
    key_padding: Tensor | None,
    value_padding: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Pad both sequences to one length with the padding vectors, and return the mask of slots that either one fills."""
    slots: Any = sym_max(keys.shape[1], values.shape[1])
    padded, real = [], []
    sides = ("key_mask", keys, key_mask, key_padding), ("value_mask", values, value_mask, value_padding)
    for name, x, mask, padding in sides:
        check_padding(x, mask, name)
        mask = F.pad(explicit_mask(mask, x), (0, slots - x.shape[1]))
        filling = x.new_zeros(()) if padding is None else padding.to(x.dtype)
        padded.append(F.pad(x, (0, 0, 0, slots - x.shape[1])).where(mask[..., None], filling))
        real.append(mask)
    full = (key_mask is None and keys.shape[1] == slots) or (value_mask is None and values.shape[1] == slots)
    return padded[0], padded[1], None if full else real[0] | real[1]
