"""How a run's processes hold the model: each a whole copy, or each a shard of the weights that train."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from foveal.engine.optimizers import decayed
from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.parallel import shards
from foveal.parallel.world import World

LARGE = 500_000_000  # Trained parameters. With their gradients and two moments they take 8 GB in each process.


class _Tied(torch.autograd.Function):
    """Brings parameters into a loss's graph, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class Replica:
    """`model` is saved and scored. `learner` has the optimiser's parameters, and steps call `stepping`."""

    def __init__(self, model: Model, accelerator: Accelerator, device: torch.device, world: World) -> None:
        self.model, self.accelerator, self.device, self.world = model.to(device), accelerator, device, world
        self.learner, self.stepping = self._wrapped()
        self.trained = [p for p in self.learner.parameters() if p.requires_grad]
        self._used: set[int] = set()
        self._averaged = isinstance(self.stepping, DistributedDataParallel)
        self._hooks = [
            p.register_hook(partial(self._note, index)) for index, p in enumerate(self.trained) if self._averaged
        ]

    def _note(self, index: int, grad: Tensor | None) -> None:
        if grad is not None:
            self._used.add(index)

    def _wrapped(self) -> tuple[Model, Any]:
        stepping = self._with_autocast(self.model)
        if self.world.size > 1:
            # Buffers stay alike by themselves. torch has renamed the switch.
            renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
            options: Any = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            stepping = DistributedDataParallel(stepping, **options)
        return self.model, stepping

    def _with_autocast(self, model: nn.Module) -> nn.Module:
        return self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def compile(self, *, accumulates: bool) -> None:
        """A CUDA graph would overwrite the gradients of the batch's part before."""
        self.stepping = torch.compile(self.stepping, mode=None if accumulates else "reduce-overhead")

    def accumulating(self) -> AbstractContextManager:
        """Around every part of a batch but the last."""
        return self.stepping.no_sync() if self.world.size > 1 else nullcontext()

    def backward(self, loss: Tensor) -> None:
        """DDP waits for every parameter, but a dense BiXT's last latents feed nothing, and a backbone may freeze.

        Its own search for those would wait for the device at each step.
        """
        loss = loss * self.world.size  # The gradients are averaged.
        self.accelerator.backward(_Tied.apply(loss, *self.trained) if self._averaged else loss)

    def finish_gradients(self, limit: float) -> None:
        """Clips them to this norm, unless it is 0."""
        if self._averaged:  # What no process used must have none, as in one process, or it would decay.
            used = self.world.all_sum(torch.tensor([index in self._used for index in range(len(self.trained))]).int())
            for index in (used == 0).nonzero()[:, 0].tolist():
                self.trained[index].grad = None
            self._used.clear()
        if limit:
            self.accelerator.clip_grad_norm_(self.trained, limit)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_own_state(weights)

    def catch_up(self) -> None:
        """Give `model` the weights as they now are. Every process must ask."""

    def scoring(self) -> AbstractContextManager:
        return nullcontext()

    @contextmanager
    def training(self) -> Iterator[None]:
        """accelerate patches autocast into the model itself. What follows training must see it as it will be loaded."""
        self.stepping.train()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # No block's result is changed in place.
                warnings.filterwarnings("ignore", "Grad strides do not match")  # Filters' gradients are channels-last.
                yield
        finally:
            for hook in self._hooks:
                hook.remove()
            self.accelerator.unwrap_model(self.model.to(self.device), keep_fp32_wrapper=False)


class ShardedReplica(Replica):
    """`fully_shard` cuts up a copy's matrices, and so their gradients and moments. It gathers a block at a time.

    Vectors, scalars and frozen weights stay whole. Between validations the trained part of `model` waits on the CPU.
    """

    def _wrapped(self) -> tuple[Model, Any]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if self.accelerator.scaler:
            raise ConfigError("A sharded model cannot train in fp16. Use --precision bf16 or fp32, or --shard false.")
        model, matrices = self.model, decayed(self.model)
        with torch.no_grad():
            for x in model.own_state().values():
                dist.broadcast(x, 0)
        self._cut = {name: p for name, p in model.named_parameters() if name in matrices and p.requires_grad}
        common = [x for x in (*model.parameters(), *model.buffers()) if not x.requires_grad]
        common += [p for name, p in model.named_parameters() if p.requires_grad and name not in self._cut]
        self._move("cpu")
        learner = copy.deepcopy(model, {id(x): x for x in common})
        self._with_autocast(model)
        mesh = init_device_mesh(self.device.type, (self.world.size,))
        options: Any = {"mesh": mesh, "ignored_params": {x for x in common if isinstance(x, nn.Parameter)}}
        for name, block in learner.named_modules():
            # A detector's backbone runs once for each size of image, which differs between the processes.
            is_block = name.rpartition(".")[0].endswith("blocks") and not name.startswith("backbone.")
            if is_block and any(key.startswith(f"{name}.") for key in self._cut):
                fully_shard(block, **options)
        fully_shard(learner, reshard_after_forward=True, **options)
        assert all(shards.is_sharded(learner.get_parameter(name)) for name in self._cut)
        return learner, self._with_autocast(learner)

    def _move(self, device: torch.device | str) -> None:
        for p in self._cut.values():
            p.data = p.data.to(device)

    def accumulating(self) -> AbstractContextManager:
        return nullcontext()  # Keeping whole gradients from part to part would undo the saving.

    def finish_gradients(self, limit: float) -> None:
        cut, whole = (
            [p for p in self.trained if p.grad is not None and shards.is_sharded(p) == kind] for kind in (True, False)
        )
        if grads := [p.grad for p in whole if p.grad is not None]:
            dist.all_reduce(flat := torch.cat([grad.flatten() for grad in grads]) / self.world.size)
            for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(mean.view_as(grad))
        if limit:
            parts: list[Any] = [part for part in (cut, whole) if part]
            norms: list[Tensor] = [
                shards.full_tensor(nn.utils.get_total_norm([p.grad for p in part])) for part in parts
            ]
            for part in parts:
                nn.utils.clip_grads_with_norm_(part, limit, torch.stack(norms).norm())

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        super().load(weights)
        for name, p in self._cut.items():
            part = self.learner.get_parameter(name)
            part.copy_(shards.shard_like(p.detach(), part))

    @torch.no_grad()
    def catch_up(self) -> None:
        for name, p in self._cut.items():
            p.copy_(shards.full_tensor(self.learner.get_parameter(name)))

    @contextmanager
    def scoring(self) -> Iterator[None]:
        self.catch_up()
        self._move(self.device)
        try:
            yield
        finally:
            self._move("cpu")
