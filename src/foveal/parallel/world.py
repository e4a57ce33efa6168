"""The processes of a run, and their communication on the CPU. Only JSON and safetensors are sent."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from foveal import errors


@dataclass(frozen=True)
class World:
    """Every process must make the same calls in the same order. Only the main process, rank 0, writes and prints."""

    rank: int = 0
    size: int = 1
    group: Any = None  # A gloo group, so that nothing here waits for a GPU.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def part(self, count: int) -> slice:
        """This rank's slice of `count` items. The slices are in order, cover each item once, and may be empty."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def all_sum(self, x: Tensor) -> Tensor:
        return self._reduced(x, "SUM")

    def all_max(self, x: Tensor) -> Tensor:
        return self._reduced(x, "MAX")

    def all_cat(self, parts: Sequence[Tensor]) -> Tensor:
        """Every process's parts, one after another along the first axis."""
        if self.size == 1:
            return torch.cat(list(parts))
        own = safetensors.torch.save({"x": torch.cat(list(parts)).cpu()} if parts else {})
        return torch.cat([x for data in self._exchanged(own) for x in safetensors.torch.load(data).values()])

    def all_gather(self, data: Any) -> list[Any]:
        """Each process's JSON data."""
        return [data] if self.size == 1 else [json.loads(x) for x in self._exchanged(json.dumps(data).encode())]

    def broadcast(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The main process's tensors. Those of the other ranks are ignored."""
        if self.size == 1:
            return dict(tensors)
        own = {key: x.to("cpu", copy=True).contiguous() for key, x in tensors.items() if self.is_main}
        data = _as_tensor(safetensors.torch.save(own))
        length = int(self.all_max(torch.tensor(len(data))))
        data = data if self.is_main else torch.empty(length, dtype=torch.uint8)
        dist.broadcast(data, 0, self.group)
        return safetensors.torch.load(data.numpy().tobytes())

    def on_main_process(self, work: Callable[[], Any]) -> Any:
        """Run `work` on the main process while the others wait.

        All get its result, which is JSON data, or its error.
        """
        if self.size == 1:
            return work()
        try:
            with use_world(SINGLE_PROCESS):
                result = work() if self.is_main else None
        except errors.FovealError as error:
            kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            self.all_gather({"error": kind, "message": str(error)})
            raise
        reply = self.all_gather({"result": result})[0]
        if "error" in reply:
            raise getattr(errors, reply["error"], errors.FovealError)(reply["message"])
        return reply["result"]

    def _reduced(self, x: Tensor, how: str) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x := x.to("cpu", copy=True), getattr(dist.ReduceOp, how), self.group)
        return x

    def _exchanged(self, data: bytes) -> list[bytes]:
        lengths = self.all_sum(len(data) * (torch.arange(self.size) == self.rank)).tolist()
        found = [torch.empty(max(lengths), dtype=torch.uint8) for _ in lengths]
        dist.all_gather(found, _as_tensor(data.ljust(max(lengths))), self.group)
        return [x[:length].numpy().tobytes() for x, length in zip(found, lengths, strict=True)]


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


SINGLE_PROCESS = _current = World()


def current() -> World:
    """`SINGLE_PROCESS`, except inside a call of `train` that a launcher started in several processes."""
    return _current


@contextmanager
def use_world(world: World) -> Iterator[None]:
    global _current
    previous, _current = _current, world
    try:
        yield
    finally:
        _current = previous
