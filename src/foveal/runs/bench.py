"""How fast foveal is on this machine, beside plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.errors import ConfigError
from foveal.models.registry import create_model
from foveal.ops.backend import use_backend
from foveal.ops.bidirectional import bidirectional_attention
from foveal.ops.scan import selective_scan
from foveal.runs.timing import median_seconds


def plain_pytorch(r_latents: Tensor, v_latents: Tensor, r_tokens: Tensor, v_tokens: Tensor) -> tuple[Tensor, Tensor]:
    scores = (r_latents * r_latents.shape[-1] ** -0.5) @ r_tokens.mT
    return scores.softmax(-1) @ v_tokens, scores.softmax(-2).mT @ v_latents


def two_sdpa_calls(r_latents: Tensor, v_latents: Tensor, r_tokens: Tensor, v_tokens: Tensor) -> tuple[Tensor, Tensor]:
    attend = F.scaled_dot_product_attention
    return attend(r_latents, r_tokens, v_tokens), attend(r_tokens, r_latents, v_latents)


def time_op(
    tokens: int, *, backward: bool, dtype: torch.dtype = torch.float32, scale: float = 1.0, seconds: float = 1.0
) -> dict[str, float]:
    """Seconds for the op and for its peers, at BiXT-Ti's size: batch 1, 64 latents, 6 heads of 32."""
    random = torch.Generator().manual_seed(0)
    *inputs, g_latents, g_tokens = (
        (torch.randn(1, 6, rows, 32, generator=random) * scale).to(dtype)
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
    return median_seconds({name: partial(run, op) for name, op in ops.items()}, seconds=seconds, rounds=10)


def time_scan(tokens: int, *, backward: bool, seconds: float) -> dict[str, float]:
    """Likewise at De-focus Mamba-Small's size, 768 channels of 16 states, beside the reference."""
    random = torch.Generator().manual_seed(0)
    u, delta, B, C = (torch.rand(1, tokens, width, generator=random) for width in (768, 768, 16, 16))
    inputs = [x.requires_grad_(backward) for x in (u, delta / 10, -torch.arange(1.0, 17).repeat(768, 1), B, C)]

    def run() -> object:
        y, _ = selective_scan(*inputs)
        return torch.autograd.grad(y, inputs, u) if backward else y

    return median_seconds({"foveal": run, "reference backend": use_backend("reference")(run)}, seconds=seconds)


def bench(*, model: str = "bixt_ti_l64_p16s4", image_size: int = 224, batch_size: int = 1) -> list[dict[str, Any]]:
    """Time BiXT's op, or for Mamba the scan, and a model's inference, on the CPU and in float32."""
    if min(image_size, batch_size) < 1:
        raise ConfigError(f"image_size and batch_size must be at least 1; got {image_size} and {batch_size}.")
    network, images = create_model(model).eval(), torch.randn(batch_size, 3, image_size, image_size)
    timer: Any
    timer, name, lengths = (time_scan, "scan", [197]) if "mamba" in model.lower() else (time_op, "op", [3136, 9216])
    cases = {
        f"{name} {'forward + backward' if backward else 'forward'}, {tokens:,} tokens": timer(
            tokens, backward=backward, seconds=0.4
        )
        for backward in (False, True)
        for tokens in lengths
    }
    with torch.inference_mode():
        contenders = {
            "foveal": lambda: network(images),
            "reference backend": use_backend("reference")(lambda: network(images)),
        }
        cases[f"{model}, {batch_size} × {image_size}²"] = median_seconds(contenders)

    rows = []
    for case, times in cases.items():
        ours = times.pop("foveal")
        peer = min(times, key=times.__getitem__)
        rows.append(
            {"case": case, "ms": ours * 1e3, "peer": peer, "peer_ms": times[peer] * 1e3, "ratio": times[peer] / ours}
        )
    return rows
