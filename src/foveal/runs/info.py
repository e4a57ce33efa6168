"""What is installed, and what it will run on."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from foveal.ops import native
from foveal.runs.devices import choose_device, choose_precision


def info() -> dict[str, Any]:
    """Versions, the state of the CPU kernels, and the device and precision that `train` would choose."""
    device = choose_device("auto")
    warning = None
    if native.kernels is None:
        warning = f"{native.PROBLEM} Everything still works on the reference, but slower and in more memory."
    elif not native.kernels.has_threads():
        warning = "The CPU kernels were built without OpenMP, so they use one core. Install it, then foveal again."
    return {
        "foveal": version("foveal"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "kernels": native.instruction_set() if native.kernels else None,
        "instruction_sets": list(native.INSTRUCTION_SETS),
        "device": str(device),
        "precision": choose_precision("auto", device),
        "warning": warning,
    }
