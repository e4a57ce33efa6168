"""Where a model runs, and in what precision."""

import os

import torch

from foveal.errors import ConfigError


def choose_device(name: str) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name == "auto":
        return best
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"There is no device named {name!r}. Use auto, cpu, cuda, cuda:1 or mps.") from None
    if device.type != "cpu" and (device.type != best.type or (device.index or 0) >= torch.accelerator.device_count()):
        raise ConfigError(f"torch finds no device {name} on this machine. Use --device {best.type}.")
    return device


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
