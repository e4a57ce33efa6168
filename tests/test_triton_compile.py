"""Every Triton kernel compiles for Ampere and Hopper, with the arguments that its op passes. No GPU is needed."""

import sys
from functools import partial
from importlib import import_module

import pytest
import torch

from foveal.ops import gpu
from foveal.ops.bidirectional import triton as exchange
from foveal.ops.decayed import triton as decayed
from foveal.ops.scan import triton as scan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")

SHARED_BYTES = 163 * 1024  # What sm_80 gives a program. sm_90 gives more.
half = partial(torch.empty, dtype=torch.bfloat16)


def launch_scan():
    u, delta, A, B = torch.empty(1, 400, 32), half(1, 400, 32), torch.empty(32, 16), torch.empty(1, 400, 16)
    y, _, borders = scan.forward(u, delta, A, B, B, None, 1.0, True)
    scan.backward(u, delta, A, B, B, borders, y, None, 1.0, False)


def launch_bidirectional(new=half, latents=64, width=32):
    few, many = new(1, 2, latents, width), new(1, 2, 600, width)
    inputs = few, few, many, many, torch.empty(1, 600, dtype=torch.bool)
    to_latents, to_tokens, log_sum = exchange.forward(*inputs)
    exchange.backward(*inputs, to_latents, log_sum, to_latents, to_tokens)


def launch_decayed():
    x = half(1, 2, 197, 64)
    inputs = x, x, x, torch.empty(1, 2, 197), torch.empty(1, dtype=torch.long)
    out, log_sum = decayed.forward(*inputs, True)
    decayed.backward(*inputs, out, log_sum, out, True)


@pytest.fixture
def compiled_for(monkeypatch, tmp_path):
    """Calls a function with every launch replaced by the compilation that it would cause on a given GPU."""
    from triton import compile
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def run(capability, function):
        target, kernels = GPUTarget("cuda", capability, 32), set()

        def launch(kernel, grid, device, *arguments, **options):
            backend = make_backend(target)
            bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
            parsed, *source = kernel._pack_args(backend, options, *bound)
            binary = compile(ASTSource(kernel, *source), target=target, options=vars(parsed))
            assert binary.asm["cubin"]
            assert binary.metadata.shared <= SHARED_BYTES, kernel.__name__
            kernels.add(kernel.__name__)

        monkeypatch.setattr(gpu, "launch", launch)
        function()
        return kernels

    return run


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("op", ["scan", "bidirectional", "decayed"])
def test_every_kernel_compiles_at_the_models_sizes(compiled_for, op, capability):
    module = vars(import_module(f"foveal.ops.{op}.triton_kernels"))
    kernels = {name for name, value in module.items() if getattr(value, "do_not_specialize", None)}
    assert compiled_for(capability, globals()[f"launch_{op}"]) == kernels


def test_the_float32_products_compile(compiled_for):
    assert "backward" in compiled_for(90, partial(launch_bidirectional, torch.empty, 16, 16))
