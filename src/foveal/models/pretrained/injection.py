"""Prompts inside another library's blocks, while that library's forward pass runs everything else.

A block's `forward` is wrapped once. It then takes the prompts in after the prefix, and hands on only the other tokens.
What must happen inside attention is done to its call of torch, which is the same in every library and release.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SOFTMAX = F.softmax, torch.softmax, Tensor.softmax


class _Current(threading.local):
    step: "Step | None" = None


_current = _Current()


class BlockCall:
    """A block with the arguments that its library gave it."""

    def __init__(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.forward, self.args, self.kwargs = forward, args, kwargs
        self.rest: tuple[Any, ...] | None = None  # Of a block that returns a tuple.

    def __call__(self, x: Float[Tensor, "b n d"], attention: "Attention | None" = None) -> Float[Tensor, "b n d"]:
        kwargs = self.kwargs
        if attention is None:
            output = self.forward(x, *self.args, **kwargs)
        else:
            if attention.count and isinstance(rope := kwargs.get("rope"), Tensor):
                # timm's sines and cosines for the patches. Like the prefix, prompts are not rotated.
                parts = (F.pad(part, (0, 0, attention.count, 0), value=i) for i, part in enumerate(rope.chunk(2, -1)))
                kwargs = kwargs | {"rope": torch.cat(list(parts), -1)}
            with attention:
                output = self.forward(x, *self.args, **kwargs)
        if isinstance(output, tuple):
            output, self.rest = output[0], output[1:]
        return output


Step = Callable[[int, BlockCall, Tensor], Tensor]  # From a block's index, the block and its input, to its output.


def wrap(blocks: Sequence[nn.Module]) -> None:
    for index, block in enumerate(blocks):
        block.forward = partial(_forward, block, index, block.__dict__.get("forward"))


def unwrap(blocks: Sequence[nn.Module]) -> None:
    for block in blocks:
        if (patched := block.__dict__.pop("forward").args[2]) is not None:
            block.forward = patched


@contextmanager
def stepping(step: Step | None) -> Iterator[None]:
    """In this thread, wrapped blocks run through `step`."""
    before, _current.step = _current.step, step
    try:
        yield
    finally:
        _current.step = before


def _forward(block: nn.Module, index: int, patched: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    forward, step = patched or partial(type(block).forward, block), _current.step
    if step is None:
        return forward(x, *args, **kwargs)
    output = step(index, call := BlockCall(forward, args, kwargs), x)
    return output if call.rest is None else (output, *call.rest)


class Attention(TorchFunctionMode):
    """Changes a block's self-attention over `length` tokens, of which `count` from `start` on are prompts.

    `temperature` divides the scores, and `bias` adds to those of the prompts. With `keep`, `weights` can be asked for.
    """

    def __init__(
        self,
        length: int,
        start: int,
        count: int,
        temperature: Tensor | None = None,
        bias: Float[Tensor, "1 count"] | None = None,
        *,
        keep: bool = False,
    ) -> None:
        super().__init__()
        self.length, self.start, self.count, self.temperature, self.keep = length, start, count, temperature, keep
        self.bias = None if bias is None else F.pad(bias, (start, length - start - count))
        self.kept: list[Callable[[], Tensor]] = []

    def weights(self) -> Float[Tensor, "b length length"]:
        """Averaged over heads."""
        (compute,) = self.kept
        return compute().mean(1)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._fused(*args, **kwargs or {})
        if func in _SOFTMAX and args[0].ndim == 4 and tuple(args[0].shape[2:]) == (self.length, self.length):
            scores = args[0] if self.temperature is None else args[0] / self.temperature
            weights = func(scores if self.bias is None else scores + self.bias.to(scores), *args[1:], **kwargs or {})
            self.kept += [lambda: weights] * self.keep
            return weights
        return func(*args, **kwargs or {})

    def _fused(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        query, mask = query if self.temperature is None else query / self.temperature, attn_mask
        if mask is not None:
            mask = mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf).to(query)
            for axis in (-2, -1):  # Relative positions, of which prompts have none.
                if self.count and mask.shape[axis] == self.length - self.count:
                    before, after = mask.movedim(axis, -1).split([self.start, mask.shape[axis] - self.start], -1)
                    mask = torch.cat([F.pad(before, (0, self.count)), after], -1).movedim(-1, axis)
        if self.bias is not None:
            mask = self.bias.to(query) if mask is None else mask + self.bias.to(mask)
        if self.keep:
            scale = kwargs.get("scale") or query.shape[-1] ** -0.5
            self.kept.append(lambda: (query @ key.mT * scale + (0 if mask is None else mask)).softmax(-1))
        return F.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
