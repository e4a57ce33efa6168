"""The Triton kernels against the reference, in Triton's interpreter."""

import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest
import torch
import triton_cases as cases
from torch import bfloat16, float16, float32

import foveal
from foveal.ops import gpu, self_test
from foveal.ops.bidirectional import triton as exchange_kernels
from foveal.ops.scan import triton as scan_kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


def start():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that are masked afterwards.
    # The interpreter is slow, so short inputs must do for several segments and parts.
    scan_kernels._MIN_SEGMENT, exchange_kernels._MIN_TILES = 8, 1


def a_cpu_op_imports_triton():
    foveal.ops.bidirectional_attention(*torch.ones(4, 1, 1, 1, 1))
    return "triton" in sys.modules


@pytest.fixture(scope="module")
def interpret():
    """Triton reads the variable when it is imported, and so the kernels run in a process of their own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as pool:
        with pytest.MonkeyPatch.context() as environment:
            environment.setenv("TRITON_INTERPRET", "1")
            assert not pool.submit(a_cpu_op_imports_triton).result()
        yield lambda *arguments, **options: pool.submit(call, *arguments, **options).result()


def call(check, *arguments, **options):
    check("cpu", *arguments, **options)


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((2, 9, 17, 16), float32, {"scale": 0.5}),
        ((2, 19, 3, 5), float32, {"layout": 1}),
        ((1, 27, 16, 4), float32, {"scale": 2.0, "state": False, "output": 0, "layout": 2}),
        ((1, 1, 1, 1), float32, {"output": 1}),
        ((1, 7, 5, 20), bfloat16, {"scale": 1.0}),
        ((1, 8, 5, 4), float16, {"state": False}),
    ],
)
def test_scan(interpret, sizes, dtype, options):
    interpret(cases.check_scan, sizes, dtype, **options)


def test_the_scan_keeps_the_digits_of_small_steps(interpret):
    interpret(cases.check_small_steps)


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((1, 2, 64, 63, 32), float32, {}),
        ((2, 2, 17, 129, 19), float32, {"masked": True, "layout": 1}),
        ((2, 1, 5, 130, 8), float32, {"masked": True, "both": False, "layout": 2}),
        ((1, 1, 1, 1, 1), float32, {}),
        ((1, 1, 70, 33, 24), float16, {}),
        ((1, 1, 40, 33, 40), float16, {}),
        ((1, 1, 40, 33, 70), float16, {}),
        ((2, 1, 16, 65, 16), bfloat16, {"masked": True}),
        ((1, 1, 16, 64, 16), float16, {"both": False}),
    ],
)
def test_bidirectional_attention(interpret, sizes, dtype, options):
    interpret(cases.check_exchange, sizes, dtype, **options)


def test_each_softmax_survives_scores_far_from_the_others(interpret):
    interpret(cases.check_far_scores)


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((1, 2, 65, 65, 16), float32, {}),
        ((2, 1, 33, 100, 19), float32, {"padded": True, "layout": 1}),
        ((2, 1, 63, 70, 8), float32, {"padded": True, "causal": False, "layout": 2}),
        ((2, 2, 1, 33, 1), float32, {"timed": False}),
        ((1, 1, 35, 35, 70), float32, {"causal": False}),
        ((1, 1, 65, 66, 16), bfloat16, {}),
        ((1, 1, 20, 20, 16), float16, {"timed": False, "causal": False}),
    ],
)
def test_decayed_attention(interpret, sizes, dtype, options):
    interpret(cases.check_decayed, sizes, dtype, **options)


@pytest.mark.parametrize("name", ["scan", "bidirectional", "decayed"])
def test_opcheck_and_second_derivatives(interpret, name):
    interpret(cases.check_registration, name)


def trials_pass(device):
    variants = {
        "scan": (float32, bfloat16, 4, True, 32),
        "bidirectional": (float32, 16, 16, True),
        "one-sided": (float16, 16, 16, False),
    }
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert all(self_test.passed(form, torch.device(device), variant) for form, variant in variants.items())


def test_the_kernels_pass_their_trials_whatever_the_callers_modes(interpret):
    interpret(trials_pass)


def auto_tries_once(device):
    op, inputs = cases.small_call("decayed", device)
    compiled, before = torch.compile(op, fullgraph=True, backend="aot_eager"), torch.get_rng_state()
    with patch.object(gpu, "is_gpu", lambda _: True), patch.object(gpu, "launch", wraps=gpu.launch) as launch:
        found = self_test.results(compiled, inputs, torch.device(device))
        assert launch.call_count == 6 + 3  # The trial, while the call was being traced, and then the call.
        op(*inputs)
        assert launch.call_count == 6 + 3 + 1
    assert torch.equal(before, torch.get_rng_state())
    with foveal.use_backend("reference"):
        assert self_test.largest_error(found, self_test.results(op, inputs, torch.device(device))) < 1e-5


def test_auto_tries_a_kernel_once_even_while_compiling_and_then_uses_it(interpret):
    interpret(auto_tries_once)
