"""Every Triton kernel compiles for Ampere, Ada and Hopper, fits their shared memory, and avoids Hopper's race.

No GPU is needed. FOVEAL_THOROUGH=1 compiles every shape that the kernels take.
"""

import os
import re
import sys
from functools import partial
from importlib import import_module
from itertools import product

import pytest
import torch
from triton_cases import EXPOSED

from foveal.ops import gpu
from foveal.ops.bidirectional import triton as exchange
from foveal.ops.decayed import triton as decayed
from foveal.ops.scan import triton as scan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")

THOROUGH = bool(os.environ.get("FOVEAL_THOROUGH"))
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227}  # What each compute capability gives a program.
half = partial(torch.empty, dtype=torch.bfloat16)


def launch_scan(states=16):
    u, delta, A, B = torch.empty(1, 400, 32), half(1, 400, 32), torch.empty(32, states), torch.empty(1, 400, states)
    y, _, borders = scan.forward(u, delta, A, B, B, None, 1.0, True)
    scan.backward(u, delta, A, B, B, borders, y, None, 1.0, False)


def launch_bidirectional(new=half, latents=64, width=32, both=True):
    few, many = new(1, 2, latents, width), new(1, 2, 600, width)
    inputs = few, few if both else None, many, many, torch.empty(1, 600, dtype=torch.bool)
    to_latents, to_tokens, log_sum = exchange.forward(*inputs)
    exchange.backward(*inputs, to_latents, log_sum, to_latents, to_tokens)


def launch_decayed(new=half, width=64):
    x = new(1, 2, 197, width)
    inputs = x, x, x, torch.empty(1, 2, 197), torch.empty(1, dtype=torch.long)
    out, log_sum = decayed.forward(*inputs, True)
    decayed.backward(*inputs, out, log_sum, out, True)


def assert_no_race(binary):
    """Where loads run ahead of a wgmma, each tile has a buffer for every stage, so none is refilled while read."""
    code = binary.asm["ttgir"]
    if "async_copy_global_to_local" in code and "warp_group_dot" in code:
        assert "tt.dot " not in code
        tiles = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xb?f16", code)
        assert set(map(int, tiles)) <= {binary.metadata.num_stages}
        if not tiles:  # float32 is split into halves first, in other buffers.
            assert set(re.findall(r"pendings = (\d+)", code)) == {"0"}


@pytest.fixture
def compiled_for(monkeypatch, tmp_path):
    """Calls a function with every launch replaced by the compilation that it would cause on a given GPU."""
    from triton import compile
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def run(capability, function, only=None):
        target, kernels = GPUTarget("cuda", capability, 32), {}

        def launch(kernel, grid, device, *arguments, **options):
            if only and kernel.__name__ != only:
                return
            backend = make_backend(target)
            bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
            parsed, *source = kernel._pack_args(backend, options, *bound)
            binary = compile(ASTSource(kernel, *source), target=target, options=vars(parsed))
            assert binary.asm["cubin"]
            assert binary.metadata.shared <= SHARED_KB[capability] * 1024, kernel.__name__
            assert_no_race(binary)
            kernels[kernel.__name__] = binary

        monkeypatch.setattr(gpu, "launch", launch)
        function()
        return kernels

    return run


@pytest.mark.parametrize("capability", SHARED_KB if THOROUGH else [86, 90])
@pytest.mark.parametrize("op", ["scan", "bidirectional", "decayed"])
def test_every_kernel_compiles_at_the_models_sizes(compiled_for, op, capability):
    module = vars(import_module(f"foveal.ops.{op}.triton_kernels"))
    kernels = {name for name, value in module.items() if getattr(value, "do_not_specialize", None)}
    assert compiled_for(capability, globals()[f"launch_{op}"]).keys() == kernels


def test_the_float32_products_compile(compiled_for):
    assert "backward" in compiled_for(90, partial(launch_bidirectional, torch.empty, 16, 16))


@pytest.mark.parametrize(("latents", "width"), EXPOSED)
def test_no_load_runs_ahead_of_a_wgmma_in_an_exposed_shape(compiled_for, latents, width):
    launch = partial(launch_bidirectional, half, latents, width)
    for binary in compiled_for(90, launch, None if THOROUGH else "backward").values():
        assert "cp.async" not in binary.asm["ptx"] or "wgmma" not in binary.asm["ptx"]


def test_the_race_shows_without_the_cure(compiled_for, monkeypatch):
    """If a later Triton fails this, it has mended the race, and the cure can go."""
    if not THOROUGH:
        pytest.skip("it tests Triton")
    monkeypatch.setattr(exchange, "_stages", lambda *_: 3)
    with pytest.raises(AssertionError, match=r"tt\.dot"):
        compiled_for(90, partial(launch_bidirectional, half, 128, 64), "backward")


def test_the_widest_heads_fit_the_smallest_shared_memory(compiled_for):
    assert compiled_for(89, partial(launch_bidirectional, half, 64, 128), "backward")


def every_shape():
    sizes = 16, 32, 64, 128, 256
    yield pytest.param(partial(launch_scan, 64), "ieee", id="scan")
    for new, precision in ((half, "ieee"), (torch.empty, "ieee"), (torch.empty, "tf32")):
        name, most = ("bf16", 8192) if new is half else (precision, 2048)
        for width in sizes[:-1]:
            yield pytest.param(partial(launch_decayed, new, width), precision, id=f"decayed-{name}-{width}")
        for latents, width, both in product(sizes, sizes[:-1], (True, False)):
            if latents * max(width, 32) <= most:
                launch = partial(launch_bidirectional, new, latents, width, both)
                yield pytest.param(launch, precision, id=f"{'both' if both else 'one'}-{name}-{latents}x{width}")


@pytest.mark.parametrize("capability", SHARED_KB)
@pytest.mark.parametrize(("launch", "precision"), list(every_shape()) if THOROUGH else [])
def test_every_shape_fits_and_has_no_race(compiled_for, monkeypatch, launch, precision, capability):
    if precision == "tf32":  # As when the user allows it.
        monkeypatch.setattr(gpu, "precision", lambda _: precision)
    assert compiled_for(capability, launch)
