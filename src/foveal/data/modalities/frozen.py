"""A frozen model's features, through the cache."""

import time
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveal.data import cache
from foveal.models.precision import Outputs, agreeing_precisions, packing_for
from foveal.nn.fingerprints import fingerprint
from foveal.nn.packing import Packing, running_packing


def model_key(model: nn.Module) -> str:
    """Equal only for the same layers and weights, where they are also rounded in the same way."""
    like = next(chain(model.parameters(), model.buffers()))
    device, backends = like.device.type, torch.backends
    hardware = torch.cuda.get_device_name(like.device) if like.is_cuda else backends.cpu.get_cpu_capability()
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    matmul = [getattr(x, "fp32_precision", None) for x in (backends, backends.cuda.matmul, backends.cudnn)]
    rounding = like.dtype, device, hardware, autocast, matmul, like.is_cpu and torch.get_num_threads()
    return cache.key(fingerprint(model), str(model), rounding, (x := running_packing()) and x.precision)


def frozen_packing(model: nn.Module, features: Callable[[], Tensor]) -> Packing:
    """A saved model keeps its own. In training it is int16 if that agrees, which is about as exact as a cache."""
    return running_packing() or packing_for(
        model, "auto", agreeing_precisions(model, lambda _: Outputs(features().flatten(0, -2)), ["int16"])
    )


class FrozenEncoder:
    """Calls `encode`, which runs `model`, for the batches that are not cached.

    An entry is a whole batch, since an input's features may be rounded otherwise among other inputs.
    """

    def __init__(self, model: nn.Module, encode: Callable[[Any], Tensor], example: Any, *settings: Any) -> None:
        """The features of `example`, a batch of one, go into the key: they show hooks, options and kernels."""
        self._encode, self._cache, running = encode, cache.current(), running_packing()
        self._packing = frozen_packing(model, lambda: encode(example))
        if self._cache.is_on or not running:
            self._key = cache.key(model_key(model), self._packing.precision, _to_array(self._timed(example)), *settings)

    def __call__(self, batch: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        """On the CPU."""
        if not self._cache.is_on:
            return self._timed(batch).to(dtype)
        name = cache.key(self._key, _to_array(batch) if isinstance(batch, Tensor) else batch, dtype)
        if found := self._cache.read("features", name):
            return torch.from_numpy(found[0]).view(dtype)
        features = self._timed(batch).to(dtype).contiguous()
        self._cache.write("features", name, [_to_array(features)])
        return features

    @torch.no_grad()
    def _timed(self, batch: Any) -> Tensor:
        with self._packing.running():
            began, features = time.monotonic(), self._encode(batch).cpu()
        self.seconds_each = (time.monotonic() - began) / len(batch)
        return features


def random_image(shape: torch.Size) -> Tensor:
    """An `example` for images of this shape, (n, channels, height, width)."""
    return torch.randn(1, *shape[1:], generator=torch.Generator().manual_seed(0))


def _to_array(x: Tensor) -> np.ndarray:
    """As bytes, since NumPy has no bfloat16."""
    return x.detach().contiguous().view(torch.uint8).numpy()
