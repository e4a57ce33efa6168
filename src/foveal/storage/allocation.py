"""A limit on what building a model may allocate, so that sizes in a file cannot use up the memory."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SHAPED = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full}
_SPARE = 2**26  # Elements, for what a model holds but does not save.
_LEAST = 2**15  # The minimum charged for any tensor, so that an endless stack of small layers fails soon.


class AllocationLimit(TorchFunctionMode):
    """Raises ValueError before this thread allocates far more elements than `weights` holds."""

    def __init__(self, weights: Collection[Tensor]) -> None:
        super().__init__()
        self._left = _SPARE + 4 * sum(max(_LEAST, x.numel()) for x in weights)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SHAPED or func is torch.arange:
            sizes = args[0] if args and isinstance(args[0], tuple | list) else args
            whole = [size for size in sizes if isinstance(size, int)]
            if func in _SHAPED and min(whole, default=0) < 0:
                raise ValueError("its model has a size below 0")
            self._left -= max(_LEAST, math.prod(whole) if func in _SHAPED else 0, *whole)
            if self._left < 0:
                raise ValueError("its model is far larger than the weights beside it")
        return func(*args, **kwargs or {})
