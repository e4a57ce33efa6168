"""On a CUDA device, the Triton kernels match the reference in every type, and "auto" comes to trust them."""

import os
import warnings
from functools import partial

import pytest
import torch
import triton_cases as cases
from conftest import TINY, randomised, write_stripes
from torch import bfloat16, float16, float32

import foveal
from foveal.bench.bench import bench
from foveal.ops import bidirectional_attention, gpu_choice, self_test
from foveal.ops.backend import checkpoint
from foveal.ops.bidirectional import triton as exchange

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

CUDA, OPS = torch.device("cuda", 0), ["scan", "bidirectional", "decayed"]
every_type = pytest.mark.parametrize("dtype", [float32, bfloat16, float16], ids=["fp32", "bf16", "fp16"])


@every_type
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((3, 197, 768, 16), {"scale": 1.0, "state": False}),
        ((1, 785, 48, 16), {"scale": 0.5}),
        ((2, 300, 37, 5), {"layout": 1}),
        ((2, 1, 32, 64), {"output": 1, "layout": 2}),
    ],
)
def test_scan(sizes, dtype, options):
    cases.check_scan(CUDA, sizes, dtype, **options)


@every_type
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 6, 64, 196, 32), {}),
        ((1, 6, 64, 9216, 32), {"layout": 1}),
        ((3, 2, 64, 1000, 32), {"masked": True}),
        ((2, 3, 17, 600, 19), {"masked": True, "layout": 2}),
        ((2, 6, 64, 3136, 32), {"masked": True, "both": False}),
        ((2, 2, 32, 65, 64), {}),
        ((1, 1, 1, 1, 1), {}),
    ],
)
def test_bidirectional_attention(sizes, dtype, options):
    cases.check_exchange(CUDA, sizes, dtype, **options)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("both", [True, False], ids=["bidirectional", "one-sided"])
@pytest.mark.parametrize(("latents", "width"), [*cases.EXPOSED, (256, 16), (32, 64)])
def test_the_shapes_that_hoppers_race_could_reach(latents, width, both, dtype, monkeypatch):
    """Enough programs to load the GPU, several times over. The shape that is still refused runs too."""
    monkeypatch.setattr(exchange, "triton_runs", lambda *_: True)
    check = partial(cases.check_exchange, CUDA, (16, 6, latents, 2000, width), dtype, both=both)
    first = check()
    for _ in range(int(os.environ.get("FOVEAL_RACE_ROUNDS", 2))):
        torch.testing.assert_close(check(), first, rtol=0, atol=0)


@every_type
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 6, 197, 197, 64), {}),
        ((1, 2, 1, 1000, 64), {"layout": 1}),
        ((3, 2, 130, 200, 19), {"padded": True, "causal": False, "layout": 2}),
        ((2, 2, 129, 129, 32), {"timed": False, "padded": True}),
        ((1, 2, 70, 70, 128), {}),
    ],
)
def test_decayed_attention(sizes, dtype, options):
    cases.check_decayed(CUDA, sizes, dtype, **options)


@pytest.mark.parametrize("check", [cases.check_small_steps, cases.check_far_scores])
def test_extreme_values(check):
    check(CUDA)


@pytest.mark.parametrize("name", OPS)
def test_opcheck_and_second_derivatives(name):
    cases.check_registration(CUDA, name)


@pytest.mark.parametrize(
    ("check", "sizes", "options"),
    [
        (cases.check_scan, (1, 785, 48, 16), {"scale": 0.5}),
        (cases.check_exchange, (1, 6, 64, 3136, 32), {}),
        (cases.check_decayed, (2, 6, 197, 197, 64), {}),
    ],
    ids=OPS,
)
def test_results_repeat_exactly(check, sizes, options):
    torch.testing.assert_close(*(check(CUDA, sizes, bfloat16, **options) for _ in range(2)), rtol=0, atol=0)


def test_offsets_past_32_bits():
    *latents, r_tokens, v_tokens, _ = (
        x if x is None else x.cuda() for x in cases.exchange_inputs((1, 1, 64, 5, 32), bfloat16)
    )
    apart = r_tokens.new_empty_strided(r_tokens.shape, (16, 16, 2**29 + 16, 1)).copy_(r_tokens)
    with foveal.use_backend("triton"):
        torch.testing.assert_close(*(bidirectional_attention(*latents, x, v_tokens) for x in (apart, r_tokens)))


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=["fp32", "bf16"])
def test_fused_attention_treats_padding_as_the_reference_does(dtype):
    inputs = cases.exchange_inputs((3, 6, 64, 197, 32), dtype, masked=True)
    found = self_test.results(bidirectional_attention, inputs, CUDA)
    wanted = self_test.results(foveal.use_backend("reference")(bidirectional_attention), inputs, CUDA)
    assert self_test.largest_error(found, wanted) < cases.TOLERANCES[dtype]


def captured(op, *inputs):
    op(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = op(*inputs)
    graph.replay()
    return outputs


def without_waiting(op, *inputs):
    op(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        return op(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


WAYS = {
    "inference": torch.inference_mode()(lambda op, *inputs: op(*inputs)),
    "checkpointed": checkpoint,
    "compiled": lambda op, *inputs: torch.compile(op, fullgraph=True, backend="aot_eager")(*inputs),
    "captured": captured,
    "unsynchronised": without_waiting,
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("way", WAYS)
def test_auto_tries_a_kernel_and_uses_it(name, way, monkeypatch):
    for record in ("_passed", "_failed", "_warned"):
        monkeypatch.setattr(self_test, record, set())
    monkeypatch.setattr(gpu_choice, "TORCH_FIRST", frozenset())
    op, inputs = cases.small_call(name, CUDA)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Triton", RuntimeWarning)
        found = WAYS[way](op, *inputs)
    assert [key[0] for key in self_test._passed] == [name]
    assert way == "captured" or all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    with foveal.use_backend("triton"):
        torch.testing.assert_close(tuple(found), tuple(op(*inputs)), rtol=0, atol=0)


@pytest.mark.parametrize("model", ["bixt", "defocus_mamba"])
def test_bench(model):
    rows = bench(model=model, image_size=32, batch_size=2, device="cuda")
    assert all(row["ms"] > 0 and row["peer_ms"] > 0 for row in rows)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_optimized_model_agrees_and_keeps_its_earlier_results(precision):
    model, batches = randomised(foveal.create_model("bixt", depth=2)).to(CUDA).eval(), torch.randn(4, 2, 3, 32, 32)
    found = list(map(foveal.optimize(model, precision), batches.to(CUDA)))
    with torch.no_grad():
        wanted = torch.stack(list(map(model, batches.to(CUDA))))
    assert (torch.stack(found) - wanted).norm() <= (0.05 if precision == "bf16" else 1e-3) * wanted.norm()


def test_a_run_of_compiled_steps_learns_what_an_eager_one_does(tmp_path):
    options = {
        "data": write_stripes(tmp_path / "data", {"across": 25, "down": 25}),
        "device": "cuda",
        "precision": "fp32",
        **TINY,
    }
    runs = (foveal.train(out=tmp_path / str(x), **options | {"optim.compile": x}) for x in (False, True))
    eager, compiled = (run.scores["val"]["loss"] for run in runs)
    assert compiled == pytest.approx(eager, abs=0.05)
