"""Where a model runs, and in what precision."""

import os
import re

import torch

from foveal.errors import ConfigError


def choose_device(name: str) -> torch.device:
    """auto is CUDA or else the CPU. Other accelerators are untested and lack our kernels, so they must be named."""
    present = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name.lower() == "auto":
        return present if present.type == "cuda" else torch.device("cpu")
    found = re.fullmatch(r"([a-z]+)(?::(0|[1-9]\d?))?", name.lower(), re.ASCII)
    if found and found[1] == "cpu":
        return torch.device("cpu")
    if found and found[1] == present.type and int(found[2] or 0) < torch.accelerator.device_count():
        return torch.device(found[0])
    count = 0 if present.type == "cpu" else torch.accelerator.device_count()
    others = [present.type] if count == 1 else [f"{present.type}:{index}" for index in range(count)]
    lacking = not count and found and found[1] in ("cuda", "gpu") and not torch.backends.cuda.is_built()
    build = " This torch was built without CUDA." if lacking else ""
    raise ConfigError(
        f"torch finds no device {name} on this machine.{build} Use --device {' or '.join([*others, 'cpu'])}."
    )


def choose_precision(name: str, device: torch.device) -> str:
    if name == "auto" and (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        name = str(launched)
    if name == "fp16" and device.type == "cpu":
        raise ConfigError("Training in fp16 needs a GPU. On a CPU use --precision fp32 or bf16.")
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "fp32"


def launcher_number(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise ConfigError(f"{name} is {os.environ[name]!r}, not a whole number. Unset it, or use torchrun.") from None


def own_cores() -> int:
    """This process's share of the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // launcher_number("LOCAL_WORLD_SIZE", 1))
