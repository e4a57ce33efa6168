"""The kernels beside threads, forks, tensors that are not what their memory says, and offsets past 32 bits."""

import mmap
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from kernel_cases import CASES, Draw, results
from torch.testing import assert_close
from torch.utils.data import DataLoader

import foveal
from foveal.errors import ConfigError
from foveal.nn.frozen import FrozenMLP
from foveal.ops import bidirectional_attention, gpu, native
from foveal.ops.backend import chosen_backend
from foveal.ops.bidirectional import triton as exchange_kernels
from foveal.ops.causal_conv import causal_conv
from foveal.ops.decayed import decayed_attention
from foveal.ops.decayed import triton as decayed_kernels
from foveal.ops.fused_mlp import cpu as map_cpu
from foveal.ops.gated_norm import gated_norm
from foveal.ops.scan import scan
from foveal.ops.scan import triton as scan_kernels
from foveal.ops.tree import cpu as tree_cpu
from foveal.ops.tree.layout import Layout

THOROUGH = bool(os.environ.get("FOVEAL_THOROUGH"))
same = partial(assert_close, rtol=0, atol=0)


def test_every_kernel_gives_the_same_bits_from_several_threads_at_once(threads):
    threads(2)
    cases = [make(Draw(5)) for make in CASES.values()]

    def run(case):
        return results(case.op, case.inputs, case.constant, 0)

    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[2]) as pool:
        alone = [pool.submit(run, case).result() for case in cases]
        same(list(pool.map(run, cases * 4)), alone * 4)


def test_threads_share_packed_weights_and_keep_their_own_backends():
    first, frozen, x = torch.nn.Linear(32, 48).requires_grad_(False), FrozenMLP(), torch.randn(20, 32)

    def run(backend):
        with foveal.use_backend(backend):
            return frozen(x, first), chosen_backend() == backend

    with ThreadPoolExecutor(4) as pool:
        for y, own in pool.map(run, ["cpu", "reference", "auto"] * 8):
            assert own
            assert_close(y, first(x))


class Attended(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = [torch.randn(1, 2, rows, 8) for rows in (4, 4, 1000, 1000)]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        torch.set_num_threads(1 + index)  # A worker starts with one. With more, torch's own large ops would hang.
        return bidirectional_attention(*self.inputs).latents


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_workers_run_the_kernels_after_their_parent_has_used_threads(threads, start):
    if start not in multiprocessing.get_all_start_methods() or (start == "spawn" and not THOROUGH):
        pytest.skip("there is no fork here, or FOVEAL_THOROUGH is not set")
    threads(3)
    data = Attended()
    wanted = [data[index] for index in range(4)]
    same(list(DataLoader(data, None, num_workers=1, multiprocessing_context=start, timeout=120)), wanted)


def test_a_gradient_of_zeros_that_has_no_memory():
    inputs = torch.randn(4, 1, 2, 5, 8, requires_grad=True)
    bidirectional_attention(*inputs).tokens.sgn().sum().backward()
    assert not inputs.grad.any()


def test_a_view_that_only_remembers_its_sign():
    *inputs, values = torch.randn(4, 1, 2, 5, 8)
    negated = torch.complex(values, values).conj().imag
    same(bidirectional_attention(*inputs, negated), bidirectional_attention(*inputs, -values))


def test_a_refusal_names_the_kernel_and_its_tensors():
    x = torch.randn(1, 5, 8)
    with pytest.raises(ConfigError, match=r"causal_conv cannot run.*shapes that agree.*\(7,\) torch.float32 on cpu"):
        torch.ops.foveal.causal_conv(x, torch.randn(8, 4), torch.randn(7))
    with pytest.raises(ConfigError, match="on meta"):
        causal_conv(x, torch.randn(8, 4), torch.randn(8, device="meta"))


def test_the_triton_ops_check_their_tensors_before_any_launch(monkeypatch):
    pytest.importorskip("triton")
    launches, new = [], torch.zeros
    monkeypatch.setattr(gpu, "launch", lambda *arguments, **_: launches.append(arguments))
    heads, tokens, sums = new(2, 3, 5, 8), new(2, 9, 6), new(2, 3, 5)
    exchange, decayed = [*[heads] * 4, new(2, 5, dtype=torch.bool)], [*[heads] * 3, sums, torch.ones(2).long()]
    scanned = [tokens, tokens, new(6, 4), new(2, 9, 4), new(2, 9, 4)]
    for op, arguments in [
        (exchange_kernels.forward, exchange),
        (exchange_kernels.backward, [*exchange, heads, sums, heads, heads]),
        (decayed_kernels.forward, [*decayed, True]),
        (decayed_kernels.backward, [*decayed, heads, sums, heads, True]),
        (scan_kernels.forward, [*scanned, new(2, 6, 4), None, True]),
        (scan_kernels.backward, [*scanned, new(2, 2, 6, 4), tokens, new(2, 6, 4), None, True]),
    ]:
        op.registered(*arguments)
        assert launches
        launches.clear()
        for index, x in enumerate(arguments):
            for wrong in [x[..., :-1], x[:1], x.to(torch.int8)] if torch.is_tensor(x) else []:
                with pytest.raises(ConfigError, match="kernels need"):
                    op.registered(*arguments[:index], wrong, *arguments[index + 1 :])
        assert not launches


def untouched(count):
    """Zeros that take no memory until they are written to."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    try:
        pages = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
    except OSError:
        pytest.skip("there is no room for the addresses")
    return torch.frombuffer(pages, dtype=torch.float32)


def test_scratch_that_no_address_space_holds_is_a_memory_error():
    token, latents = torch.ones(1, 1, 1, 1), 2**39
    written = untouched(latents).view(1, 1, -1, 1), untouched(latents).view(1, 1, -1), None
    with pytest.raises(MemoryError):
        native.call("bidirectional", [token.expand(1, 1, latents, 1), None, token, token, None, *written])


def far_apart(x, axis):
    """The last index of that axis lies over 2^32 elements from the first."""
    step, strides = 2**32 // (x.shape[axis] - 1) + 1, list(x.stride())
    strides[axis] = step
    return untouched(step * x.shape[axis]).as_strided(x.shape, strides).copy_(x)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_heads_that_lie_far_apart(isa, axis):
    inputs = list(torch.randn(4, 2, 2, 5, 16))
    for op in (bidirectional_attention, lambda q, k, v, _: decayed_attention(q, k, v, None)):
        same(results(op, [far_apart(x, axis) for x in inputs], (), 0), results(op, inputs, (), 0))


def test_rows_that_lie_far_apart(isa):
    x, A, weight = torch.rand(1, 9, 8), -torch.rand(8, 8), torch.randn(8, 3)
    for op in (
        lambda x: scan(x, x, A, x, x, None),
        lambda x: causal_conv(x, weight, A[0]),
        lambda x: gated_norm(x, x, group=4, u=x, skip=A[0]),
    ):
        same(results(op, [far_apart(x, 1)], (), 0), results(op, [x], (), 0))


def test_a_table_of_over_two_to_the_32_numbers(isa):
    layout, queries = Layout.fitting(2**26, 2**26, 2), torch.ones(1, 1, 32)
    table = untouched(layout.offsets()[-1] * 64).view(1, -1, 64)
    right_edge = layout.rows(torch.ones(1, 25, 1, dtype=torch.long))[0, :, 1, 0]
    table[0, right_edge] = torch.cat([torch.full([32], 10.0), torch.full([32], 7.0)])
    out, _, path, _ = tree_cpu.forward(queries, table, *[None] * 5, (*layout, 1))
    assert path.all()
    assert_close(out, 7 * queries)


@pytest.mark.skipif(not THOROUGH, reason="reads 8 GB of zeros")
def test_maps_of_over_two_to_the_31_numbers():
    x, first = untouched(2**31 + 2**16).view(-1, 1024), torch.nn.Linear(1024, 16).requires_grad_(False)
    x[-3:] = torch.randn(3, 1024)
    assert native.MATCHES_BLAS
    for y in (FrozenMLP()(x, first), map_cpu.forward(x, None, None, first.weight, first.bias, None, None, None, 0.0)):
        assert_close(y[-5:], first(x[-5:]))
