"""What is installed, and what it will run on."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from foveal.devices import choose_device, choose_precision
from foveal.ops import gpu, gpu_choice, native


def info() -> dict[str, Any]:
    """Versions, the CPU kernels, what a GPU would run, and the device and precision that `train` would choose."""
    device = choose_device("auto")
    warning = f"{native.LOAD_ERROR} {native.FALLBACK}" if native.LOAD_ERROR else None
    on_gpu = device if device.type == "cuda" else None
    if on_gpu and (problem := gpu.device_error(on_gpu)):
        warning = f"{warning or ''} {problem} The GPU runs plain PyTorch, which is slower.".strip()
    return {
        "foveal": version("foveal"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "kernels": native.instruction_set() if native.kernels else None,
        "instruction_sets": list(native.INSTRUCTION_SETS),
        "triton": gpu.version(),
        "gpu": torch.cuda.get_device_name(on_gpu) if on_gpu else None,
        "on_a_gpu": [f"{op}: {way}" for op, way in gpu_choice.plan(on_gpu).items()],
        "device": str(device),
        "precision": choose_precision("auto", device),
        "warning": warning,
    }
