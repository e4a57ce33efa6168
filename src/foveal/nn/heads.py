"""What every attention layer does with its heads."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.errors import ConfigError
from foveal.ops.bidirectional import attention, reference
from foveal.ops.exported import is_exporting


def check_heads(width: int, num_heads: int) -> None:
    if num_heads < 1 or width < 1 or width % num_heads:
        raise ConfigError(f"num_heads must be positive and divide the width, {width}; got {num_heads}.")


def wide_dtype(x: Tensor) -> torch.dtype:
    """The dtype of scores, sums and positions: at least float32."""
    return torch.promote_types(x.dtype, torch.float32)


def split_heads(x: Float[Tensor, "b n fused"], parts: int, num_heads: int) -> tuple[Float[Tensor, "b h n d"], ...]:
    """Views of a fused projection, whose channels run (part, head, width)."""
    return tuple(part.transpose(1, 2) for part in x.unflatten(-1, (parts, num_heads, -1)).unbind(2))


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Float[Tensor, "b h m d"]:
    """Ordinary attention. The op chooses its method by the number of queries, which an exported file must not."""
    if not is_exporting():
        return attention(queries, keys, values, mask)
    if mask is None:
        return F.scaled_dot_product_attention(queries, keys, values)
    return reference.attention(queries, keys, values, mask)


def join_heads(x: Float[Tensor, "b h n d"]) -> Float[Tensor, "b n c"]:
    x = x.transpose(1, 2)
    if is_exporting():  # Conversion changes the strides of fused attention's result, which a traced view relies on.
        x = x.clone(memory_format=torch.contiguous_format)
    return x.flatten(2)
