"""How fast foveal is on this machine, beside plain PyTorch."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.bench.runtimes import installed_runtimes
from foveal.bench.timing import median_seconds
from foveal.config import checked
from foveal.devices import choose_device, choose_precision
from foveal.engine.optimizing import optimize
from foveal.errors import ConfigError
from foveal.models.precision import CANDIDATES, fastest
from foveal.models.registry import create_model, find_model
from foveal.nn.options import checked_size
from foveal.ops.backend import use_backend
from foveal.ops.bidirectional import bidirectional_attention
from foveal.ops.scan import selective_scan
from foveal.registry import ADAPTERS

_CPU = torch.device("cpu")
_MOST_PIXELS = 2**28
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def plain_pytorch(r_latents: Tensor, v_latents: Tensor, r_tokens: Tensor, v_tokens: Tensor) -> tuple[Tensor, Tensor]:
    scores = (r_latents * r_latents.shape[-1] ** -0.5) @ r_tokens.mT
    return scores.softmax(-1) @ v_tokens, scores.softmax(-2).mT @ v_latents


def two_sdpa_calls(r_latents: Tensor, v_latents: Tensor, r_tokens: Tensor, v_tokens: Tensor) -> tuple[Tensor, Tensor]:
    attend = F.scaled_dot_product_attention
    return attend(r_latents, r_tokens, v_tokens), attend(r_tokens, r_latents, v_latents)


def time_op(
    tokens: int,
    *,
    backward: bool,
    dtype: torch.dtype = torch.float32,
    scale: float = 1.0,
    seconds: float = 1.0,
    batch: int = 1,
    device: torch.device = _CPU,
) -> dict[str, float]:
    """Seconds for the op and for its peers, at BiXT-Ti's size: 64 latents, 6 heads of 32."""
    random = torch.Generator(device).manual_seed(0)
    *inputs, g_latents, g_tokens = (
        (torch.randn(batch, 6, rows, 32, generator=random, device=device) * scale).to(dtype)
        for rows in (64, 64, tokens, tokens, 64, tokens)
    )
    inputs = [x.requires_grad_(backward) for x in inputs]

    def run(op: Callable[..., Any]) -> object:
        return torch.autograd.grad(op(*inputs), inputs, (g_latents, g_tokens)) if backward else op(*inputs)

    ops: dict[str, Any] = {
        "foveal": bidirectional_attention,
        "plain PyTorch": plain_pytorch,
        "two SDPA calls": two_sdpa_calls,
    }
    return median_seconds(
        {name: partial(run, op) for name, op in ops.items()}, seconds=seconds, rounds=10, device=device
    )


def time_scan(
    tokens: int, *, backward: bool, seconds: float, batch: int = 1, device: torch.device = _CPU
) -> dict[str, float]:
    """Likewise at De-focus Mamba-Small's size, 768 channels of 16 states, beside the reference."""
    random = torch.Generator(device).manual_seed(0)
    u, delta, B, C = (torch.rand(batch, tokens, width, generator=random, device=device) for width in (768, 768, 16, 16))
    inputs = [
        x.requires_grad_(backward) for x in (u, delta / 10, -torch.arange(1.0, 17, device=device).repeat(768, 1), B, C)
    ]

    def run() -> object:
        y, _ = selective_scan(*inputs)
        return torch.autograd.grad(y, inputs, u) if backward else y

    return median_seconds(
        {"foveal": run, "reference backend": use_backend("reference")(run)}, seconds=seconds, device=device
    )


def bench(
    *,
    model: str = "bixt_ti_l64_p16s4",
    image_size: int = 224,
    batch_size: int | None = None,
    device: str = "cpu",
    runtimes: bool = True,
) -> list[dict[str, Any]]:
    """Time BiXT's op, or for Mamba the scan, and a model's inference.

    On a CPU, in float32, with a batch of 1 by default. On a GPU, in the precision that `train` would choose, with a
    batch of 64 by default, which the op takes too. The model is optimized, and with `runtimes` its peers on a CPU are
    ONNX Runtime and OpenVINO, if they are installed.
    """
    where = choose_device(device)
    if checked(model, str, "model").lower() not in ADAPTERS:
        find_model(model)  # It refuses what reads no images, before anything is timed.
    image_size, usual = checked_size(image_size, "image_size"), 1 if where.type == "cpu" else 64
    batch_size = usual if batch_size is None else checked(batch_size, int, "batch_size")
    if not 1 <= batch_size * image_size**2 <= _MOST_PIXELS:
        raise ConfigError(f"batch_size must be at least 1, and give at most {_MOST_PIXELS:,} pixels; got {batch_size}.")
    try:
        cases = _cases(model, image_size, batch_size, where, runtimes)
    except torch.OutOfMemoryError:
        raise ConfigError(f"A batch of {batch_size} does not fit on {where}. Choose a smaller batch_size.") from None

    rows = []
    for case, times in cases.items():
        ours = times.pop("foveal")
        peer = min(times, key=times.__getitem__)
        rows.append(
            {"case": case, "ms": ours * 1e3, "peer": peer, "peer_ms": times[peer] * 1e3, "ratio": times[peer] / ours}
        )
    return rows


def _cases(
    model: str, image_size: int, batch_size: int, device: torch.device, runtimes: bool
) -> dict[str, dict[str, float]]:
    on_cpu = device.type == "cpu"
    dtype = torch.float32 if on_cpu else _DTYPES[choose_precision("auto", device)]
    network, images = (
        create_model(model).to(device).eval(),
        torch.randn(batch_size, 3, image_size, image_size).to(device),
    )
    timer: Any = time_scan if "mamba" in model.lower() else partial(time_op, dtype=dtype)
    name, lengths = ("scan", [197]) if timer is time_scan else ("op", [3136, 9216])
    cases = {
        f"{name} {'forward + backward' if backward else 'forward'}, {tokens:,} tokens": timer(
            tokens, backward=backward, seconds=0.4, batch=1 if on_cpu else batch_size, device=device
        )
        for backward in (False, True)
        for tokens in lengths
    }
    halved = "bf16" if dtype == torch.bfloat16 else "fp32"
    precisions: Any = ("fp32", *[x for x in CANDIDATES if fastest([x]) == x]) if on_cpu else (halved,)
    ours = {name: optimize(network, name) for name in precisions}
    peers = installed_runtimes(network, images) if on_cpu and runtimes else {}
    mixed = nullcontext() if on_cpu else torch.autocast(device.type, dtype)

    def reference(images: Tensor) -> Tensor:
        with torch.no_grad(), use_backend("reference"), mixed:
            return network(images)

    contenders: Any = {**ours, **peers, "reference backend": reference}
    times = median_seconds({name: partial(run, images) for name, run in contenders.items()}, device=device)
    theirs = {name: seconds for name, seconds in times.items() if name not in ours}
    return cases | {f"{model}, {batch_size} × {image_size}², {x}": {"foveal": times[x], **theirs} for x in ours}
