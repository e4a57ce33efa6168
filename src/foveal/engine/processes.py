"""Joining the other processes that torchrun or accelerate launch has started."""

import atexit
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from foveal.devices import choose_device, launcher_number
from foveal.errors import ConfigError, FovealError
from foveal.parallel.world import SINGLE_PROCESS, World, use_world

_PATIENCE = timedelta(days=1)  # The others wait while the leader scores the test split.
_LOST = "Connection closed by peer", "Connection reset by peer", "Broken pipe"


def launcher_asks(name: str) -> bool:
    """For a switch of `accelerate launch`."""
    return os.environ.get(f"ACCELERATE_{name}", "").lower() in ("1", "true")


def may_restart() -> bool:
    return launcher_number("TORCHELASTIC_MAX_RESTARTS", 0) > 0


def own_device(name: str) -> torch.device:
    """Each of a machine's processes takes the GPU of its number."""
    device = choose_device("cpu" if name == "auto" and launcher_asks("USE_CPU") else name)
    if device.type == "cpu" or launcher_number("WORLD_SIZE", 1) == 1:
        return device
    if device.index is not None:
        raise ConfigError(f"Each process takes its own GPU, so --device {name} cannot be. Use --device {device.type}.")
    if (index := launcher_number("LOCAL_RANK", 0)) >= (count := torch.accelerator.device_count()):
        raise ConfigError(f"This machine has more processes than its {count} GPUs. Start at most {count} on it.")
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


@contextmanager
def processes() -> Iterator[World]:
    """Inside, `parallel.world.current()` is the world that this yields."""
    world, store = _joined() if launcher_number("WORLD_SIZE", 1) > 1 else (SINGLE_PROCESS, None)
    try:
        with use_world(world):
            yield world
    except FovealError as error:
        if store is not None:
            error.said_by_leader = _leader_says_it(str(error), world, store)  # type: ignore[attr-defined]
        raise
    except RuntimeError as error:
        if world.size > 1 and any(words in str(error) for words in _LOST):
            raise FovealError("Another process of this run has ended. Mend its cause, and add --resume.") from error
        raise


def _leader_says_it(message: str, world: World, store: dist.Store) -> bool:
    """Most mistakes stop every process alike. The others give the leader a moment to meet the same one."""
    key, deadline = f"error/{hashlib.sha256(message.encode(errors='replace')).hexdigest()}", time.monotonic() + 3
    with suppress(RuntimeError):  # The store may have gone with the leader.
        if world.is_main:
            store.set(key, "")
        while not world.is_main and time.monotonic() < deadline:
            if store.check([key]):
                return True
            time.sleep(0.05)
    return False


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _joined() -> tuple[World, dist.Store | None]:
    """Once, since a group that is made again may find the last one's addresses."""
    store = None
    if not dist.is_initialized():
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise ConfigError(f"WORLD_SIZE is set, but {missing[0]} is not. Unset it, or start foveal with torchrun.")
        store, rank, size = next(dist.rendezvous("env://"))
        # torchrun keeps its store over a restart, with the addresses of the processes that died.
        store = dist.PrefixStore(f"foveal/{launcher_number('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        both = torch.cuda.is_available() and dist.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if both else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(hours=1))
        atexit.register(_leave)
    return World(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=_PATIENCE)), store
