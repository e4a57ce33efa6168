"""What runs on a GPU, and how "auto" falls back. The CPU, `meta` and fake CUDA tensors stand in for the GPU."""

import sys
import warnings
from functools import partial

import pytest
import torch
import triton_cases as cases
from conftest import fake_gpu
from torch._subclasses import FakeTensorMode

import foveal
from foveal.bench.bench import bench
from foveal.errors import BackendError, ConfigError
from foveal.ops import bidirectional_attention, gpu, gpu_choice, self_test
from foveal.ops.bidirectional import attention, reference, two_attentions
from foveal.ops.decayed import without_decay

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
CPU, OPS = torch.device("cpu"), ["scan", "bidirectional", "decayed"]


@pytest.fixture
def launches(monkeypatch):
    """The CPU passes for a GPU that has had no trial, and whose kernels leave their outputs unwritten."""
    names = []
    for record in ("_passed", "_failed", "_warned"):
        monkeypatch.setattr(self_test, record, set())
    monkeypatch.setattr(gpu, "is_gpu", lambda _: True)
    monkeypatch.setattr(gpu, "device_error", lambda _: gpu.import_error())
    monkeypatch.setattr(gpu, "launch", lambda kernel, *_, **__: names.append(kernel.__name__))
    return names


def assert_falls_back(names, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for op, inputs in (cases.small_call(name, CPU) for name in names * 2):
            with foveal.use_backend("reference"):
                wanted = self_test.results(op, inputs, CPU)
            assert self_test.largest_error(self_test.results(op, inputs, CPU), wanted) < 1e-5
    (warning,) = (str(w.message) for w in caught if w.category is RuntimeWarning)
    assert message in warning


@needs_triton
@pytest.mark.parametrize("name", OPS)
def test_a_wrong_kernel_is_left_with_one_warning(launches, monkeypatch, name):
    monkeypatch.setattr(gpu_choice, "TORCH_FIRST", frozenset())
    assert_falls_back([name], "differs from the reference")
    assert len(launches) == {"scan": 4, "bidirectional": 3, "decayed": 6}[name]  # One trial's.


@needs_triton
def test_so_is_one_that_does_not_compile(launches, monkeypatch):
    def fail(*_, **__):
        raise OSError("no C compiler")

    monkeypatch.setattr(gpu, "launch", fail)
    assert_falls_back(["decayed"], "did not compile or run on cpu: OSError: no C compiler")


def test_without_triton_one_warning_serves_every_op(launches, monkeypatch):
    monkeypatch.setattr(gpu, "_triton", lambda: "Triton is not installed.")
    assert_falls_back(OPS, "not installed")
    with pytest.raises(BackendError, match=r"not installed.*auto"), foveal.use_backend("triton"):
        pass
    assert foveal.info()["on_a_gpu"][0] == "scan: reference"


@needs_triton
def test_a_trial_that_fails_during_compilation_leaves_the_kernel_out_of_the_graph(launches):
    with pytest.warns(RuntimeWarning, match="differs from the reference"):
        _, code = traced(*cases.small_call("scan", CPU))
    assert "triton" not in code


def shifted(x):
    """The same values, at an address and with strides that are not multiples of 16."""
    return x if x is None else torch.cat([x[..., :1], x], -1)[..., 1:]


@needs_triton
@pytest.mark.parametrize("move", [lambda x: x, shifted], ids=["dense", "sliced"])
@pytest.mark.parametrize("width", [16, 19, 24, 48])
@pytest.mark.parametrize("name", OPS)
def test_a_call_runs_the_code_that_was_tried(launches, monkeypatch, name, width, move):
    """Triton compiles a variant for each set of types, constants, and multiples of 16 among addresses and numbers."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    def launch(kernel, grid, device, *arguments, **options):
        bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))
        bound, variant, _ = bind(*arguments, **options)
        # One stride of an odd width is never a multiple of 16, and then the others make no difference.
        variant = [
            x for x, value in zip(variant, bound.values(), strict=True) if width % 16 == 0 or type(value) is not tuple
        ]
        launches.append((kernel.__name__, repr(variant), repr(options), bound.get("width")))

    op, inputs = {
        "scan": (foveal.ops.selective_scan, cases.scan_inputs((2, 300, width, width))),
        "bidirectional": (bidirectional_attention, cases.exchange_inputs((2, 3, 9, 700, width), masked=True)),
        "decayed": (lambda *x: [cases.decayed(*x)], cases.decayed_inputs((2, 3, 5, 7, width), padded=True)),
    }[name]
    monkeypatch.setattr(gpu, "launch", launch)
    monkeypatch.setattr(gpu_choice, "TORCH_FIRST", frozenset())
    monkeypatch.setattr(self_test, "largest_error", lambda *_: 0.0)
    op(*inputs)
    tried = set(launches[: -{"scan": 2, "bidirectional": 2, "decayed": 1}[name]])
    launches.clear()
    self_test.results(lambda *x: op(*map(move, x)), inputs, CPU)
    assert set(launches) == tried


def test_no_trial_runs_during_graph_capture(launches, monkeypatch):
    monkeypatch.setattr(self_test, "_capturing", lambda _: True)
    op, inputs = cases.small_call("scan", CPU)
    assert op(*inputs).y.isfinite().all()
    assert not launches
    assert not self_test._failed


def traced(op, inputs):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        op, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    return compiled(*inputs), graphs[0]


@needs_triton
@pytest.mark.parametrize("name", OPS)
def test_each_op_traces_whole_and_has_gradients_on_meta(name):
    op, inputs = cases.small_call(name, "meta")
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    with foveal.use_backend("triton"):
        outputs, code = traced(op, inputs)
    assert f"foveal.triton_{name}" in code
    gradients = torch.autograd.grad(sum(y.sum() for y in outputs), leaves)
    assert [g.shape for g in gradients] == [x.shape for x in leaves]


@needs_triton
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("name", OPS)
@fake_gpu
def test_each_op_takes_fake_cuda_tensors(name, backend):
    op, inputs = cases.small_call(name, CPU)
    shapes = [y.shape for y in op(*inputs)]
    with FakeTensorMode(), foveal.use_backend(backend):
        outputs = op(*(torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in inputs))
    assert [(y.shape, y.device.type) for y in outputs] == [(shape, "cuda") for shape in shapes]


def test_off_the_cpu_auto_takes_fused_attention_and_reference_does_not():
    (_, exchange), (_, (q, k, v, _, lengths)) = (cases.small_call(name, "meta") for name in OPS[1:])
    for backend, counts in (("auto", [2, 1]), ("reference", [0, 0])):
        with foveal.use_backend(backend):
            codes = traced(bidirectional_attention, exchange)[1], traced(cases.decayed, (q, k, v, None, lengths))[1]
        assert [code.count("scaled_dot_product_attention(") for code in codes] == counts


@pytest.mark.parametrize(
    ("batch", "latents", "width", "dtype", "wanted"),
    [
        (1, 64, 32, torch.bfloat16, False),
        (64, 64, 32, torch.bfloat16, True),
        (8, 64, 32, torch.bfloat16, False),
        (8, 64, 32, torch.float32, True),
        (64, 128, 64, torch.bfloat16, False),  # Its gradient was wrong on a GPU.
    ],
)
def test_auto_takes_the_bidirectional_kernel_for_large_inputs(batch, latents, width, dtype, wanted, monkeypatch):
    for name in ("gpu.is_gpu", "gpu.is_present", "self_test.passed"):
        monkeypatch.setattr(f"foveal.ops.{name}", lambda *_: True)
    r_latents, r_tokens = (torch.empty(batch, 6, rows, width, dtype=dtype, device="meta") for rows in (latents, 9216))
    assert foveal.ops.bidirectional.triton.chosen(r_latents, r_latents, r_tokens, None) == wanted


@pytest.mark.parametrize("masked", [False, True])
def test_two_fused_calls_are_bidirectional_attention(masked):
    inputs = cases.exchange_inputs((3, 2, 5, 20, 8), masked=masked)
    found, wanted = (self_test.results(op, inputs, CPU) for op in (two_attentions, reference.bidirectional_attention))
    assert self_test.largest_error(found, wanted) < 1e-5


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "padded"), [(9, False), (4, False), (9, True), (1, True)])
def test_one_fused_call_is_decayed_attention_without_a_clock(queries, padded, causal):
    inputs = cases.decayed_inputs((2, 2, queries, 9, 8), timed=False, padded=padded)
    found = self_test.results(lambda q, k, v, _, lengths: [without_decay(q, k, v, lengths, causal)], inputs, CPU)
    assert self_test.largest_error(found, self_test.results(lambda *x: [cases.decayed(*x, causal)], inputs, CPU)) < 1e-5


@needs_triton
@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        (bidirectional_attention, partial(cases.exchange_inputs, (1, 1, 3, 4, 8)), "TRITON_INTERPRET=1"),
        (bidirectional_attention, partial(cases.exchange_inputs, (1, 1, 3, 4, 8), torch.float64), "not torch.float64"),
        (bidirectional_attention, partial(cases.exchange_inputs, (1, 1, 300, 4, 8)), "up to 256 latents"),
        (foveal.ops.selective_scan, partial(cases.scan_inputs, (1, 2, 3, 65)), "up to 64 states"),
        (cases.decayed, partial(cases.decayed_inputs, (1, 1, 2, 2, 129)), "up to width 128"),
    ],
)
def test_the_triton_backend_says_why_not(op, inputs, message):
    with foveal.use_backend("triton"), pytest.raises(BackendError, match=message):
        op(*inputs())


@needs_triton
def test_ordinary_attention_falls_back_under_any_backend():
    inputs = cases.exchange_inputs((1, 1, 300, 4, 8))[1:]
    with foveal.use_backend("triton"):
        torch.testing.assert_close(attention(*inputs), reference.attention(*inputs))


@needs_triton
def test_info_says_what_a_gpu_would_run():
    facts = foveal.info()
    assert facts["triton"] == sys.modules["triton"].__version__
    assert facts["on_a_gpu"][0] == "scan: Triton"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_bench_names_a_missing_gpu():
    with pytest.raises(ConfigError, match="no device cuda"):
        bench(device="cuda")
