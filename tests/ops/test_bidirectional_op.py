from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import foveal
from foveal.errors import BackendError, ConfigError
from foveal.ops import bidirectional_attention, native
from foveal.ops.bidirectional import attention, cpu, reference


def inputs(batch=2, heads=3, latents=5, tokens=70, width=8, dtype=torch.float32):
    return [torch.randn(batch, heads, rows, width).to(dtype) for rows in (latents, latents, tokens, tokens)]


def with_gradients(op, tensors, mask):
    tensors = [x.detach().requires_grad_() for x in tensors]
    outputs = op(*tensors, mask)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    random = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=random).bfloat16().to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, tensors, cotangents)]


def assert_matches_reference(tensors, mask=None, tolerance=2e-5, ops=None):
    op, specification = ops or (bidirectional_attention, reference.bidirectional_attention)
    expected = with_gradients(specification, [x.double() for x in tensors], mask)
    for found, wanted in zip(with_gradients(op, tensors, mask), expected, strict=True):
        assert found.dtype == tensors[0].dtype
        largest = float(wanted.detach().abs().max()) if wanted.numel() else 0
        assert_close(found.double(), wanted, rtol=0, atol=tolerance * max(1.0, largest))


def test_the_reference_is_two_attention_calls():
    r_latents, v_latents, r_tokens, v_tokens = tensors = inputs()
    latents, tokens = reference.bidirectional_attention(*tensors)
    assert_close(latents, F.scaled_dot_product_attention(r_latents, r_tokens, v_tokens))
    assert_close(tokens, F.scaled_dot_product_attention(r_tokens, r_latents, v_latents))


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    shape=st.tuples(*(st.integers(1, most) for most in (3, 3, 100, 500, 70))),
    density=st.sampled_from([None, 0.0, 0.02, 0.5, 1.0]),
    count=st.integers(1, 5),
)
def test_any_size_mask_and_number_of_threads(isa, threads, shape, density, count):
    torch.manual_seed(sum(shape))
    threads(count)
    assert_matches_reference(inputs(*shape), None if density is None else torch.rand(shape[0], shape[3]) < density)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 64, 3000, 32), (1, 6, 64, 257, 32), (2, 2, 17, 49, 19), (1, 2, 33, 95, 64)])
def test_both_types_with_tokens_split_over_threads(isa, threads, shape, dtype):
    threads(4)
    mask = torch.rand(shape[0], shape[3]) < 0.9
    mask[:, shape[3] // 3 : 2 * shape[3] // 3] = False  # Leaves some threads with nothing but padding.
    for chosen in (None, mask):
        assert_matches_reference(inputs(*shape, dtype), chosen, 2e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "relaid",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: x.repeat_interleave(2, 3)[..., 1::2],
        lambda x: F.pad(x, (1, 2, 3, 0))[:, :, 3:, 1:-2],
        lambda x: x[:1].expand_as(x),
    ],
)
def test_any_strides(isa, relaid, dtype):
    mask = (torch.rand(70, 2) < 0.8).T
    for chosen in (None, mask):
        assert_matches_reference(
            [relaid(x) for x in inputs(width=32, dtype=dtype)], chosen, 1e-2 if dtype == torch.bfloat16 else 2e-5
        )


@pytest.mark.parametrize("where", [slice(0, 600), slice(0, 10), slice(300, 310), slice(590, 600)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("count", [1, 3])
def test_each_softmax_survives_scores_far_from_the_others(isa, threads, where, sign, count):
    threads(count)
    tensors = inputs(1, 1, 20, 600, 16)
    tensors[0][..., 0] = torch.linspace(0.5, 30, 20)
    tensors[2][..., 0] *= 0.1
    tensors[2][:, :, where, 0] = sign * 40.0  # Scores of up to 300, which no shared shift could serve.
    assert_matches_reference(tensors, tolerance=3e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("length", [0, 1, 47, 49])
def test_padding_is_as_good_as_deleted(backend, length):
    tensors, mask = inputs(1), torch.arange(70)[None] < length
    for x in tensors[2:]:
        x[:, :, length:] = torch.nan
    with foveal.use_backend(backend):
        latents, tokens, *gradients = with_gradients(bidirectional_attention, tensors, mask)
    trimmed = reference.bidirectional_attention(*tensors[:2], *(x[:, :, :length] for x in tensors[2:]))
    assert_close(latents, trimmed.latents)
    assert_close(tokens, F.pad(trimmed.tokens, (0, 0, 0, 70 - length)))
    assert all(x.isfinite().all() for x in gradients)
    assert not any(x[:, :, length:].any() for x in gradients[2:])


@pytest.mark.parametrize("which", range(4))
def test_nan_in_a_real_row_goes_where_the_reference_sends_it(isa, which):
    tensors = inputs(width=16)
    tensors[which][0, 1, 2, 3] = torch.nan
    for found, wanted in zip(
        bidirectional_attention(*tensors), reference.bidirectional_attention(*tensors), strict=True
    ):
        assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize("empty", ["batch", "heads", "latents", "tokens"])
def test_empty_inputs_give_zeros_of_the_right_shape(empty):
    tensors = inputs(**{empty: 0})
    results = with_gradients(bidirectional_attention, tensors, None)
    assert [x.shape for x in results] == [x.shape for x in (tensors[0], tensors[2], *tensors)]
    assert not any(x.any() for x in results)


@pytest.mark.parametrize("queries", [5, 300])
def test_one_sided_attention(isa, queries):
    mask = torch.stack([torch.rand(70) < 0.5, torch.zeros(70, dtype=torch.bool)])
    for chosen in (None, mask):
        assert_matches_reference(inputs(latents=queries)[1:], chosen, ops=(attention, reference.attention))


def test_results_repeat_exactly_even_from_several_threads(threads):
    threads(3)
    tensors = inputs(1, 2, 16, 2000, 16)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: with_gradients(bidirectional_attention, tensors, None), range(8)))
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


def test_results_can_be_changed_in_place():
    def in_place(op):
        return lambda *arguments: [y.mul_(2) for y in op(*arguments)]

    assert_matches_reference(
        inputs(), ops=(in_place(bidirectional_attention), in_place(reference.bidirectional_attention))
    )


def test_the_matrix_is_not_kept_for_backward():
    sizes = []
    tensors = [x.requires_grad_() for x in inputs(1, 1, 64, 1000, 8)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        bidirectional_attention(*tensors)
    assert max(sizes) == 1000 * 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("masked", "two_sided"), [(False, True), (True, True), (True, False)])
def test_opcheck(dtype, masked, two_sided):
    r_latents, v_latents, *tokens = (x.requires_grad_() for x in inputs(dtype=dtype))
    arguments = r_latents, v_latents if two_sided else None, *tokens, torch.rand(2, 70) < 0.7 if masked else None
    assert set(torch.library.opcheck(cpu.forward.registered, arguments).values()) == {"SUCCESS"}
    arguments = [x if x is None else x.detach() for x in arguments]
    latents, tokens, log_sum = cpu.forward(*arguments)
    assert set(
        torch.library.opcheck(cpu.backward.registered, (*arguments, latents, log_sum, latents, tokens)).values()
    ) == {"SUCCESS"}


def test_autocast_runs_the_kernel_in_bfloat16():
    tensors = [x.requires_grad_() for x in inputs()]
    with torch.autocast("cpu"), foveal.use_backend("cpu"):
        found = bidirectional_attention(tensors[0].bfloat16(), *tensors[1:])
    assert_close(found, bidirectional_attention(*(x.bfloat16() for x in tensors)), rtol=0, atol=0)
    found.tokens.sum().backward()
    assert tensors[2].grad.dtype == torch.float32


def test_compiles_whole_with_the_chosen_backend():
    compiled = torch.compile(bidirectional_attention, fullgraph=True)
    for tokens in (70, 33):
        assert_matches_reference(
            inputs(tokens=tokens), torch.rand(2, tokens) < 0.7, ops=(compiled, reference.bidirectional_attention)
        )

    graphs = []
    traced = torch.compile(
        bidirectional_attention, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    for backend in ("auto", "reference"):
        with foveal.use_backend(backend):
            traced(*inputs())
    assert ["foveal.bidirectional" in code for code in graphs] == [True, False]


def test_second_derivatives_and_function_transforms():
    def penalty_gradient(op, x, tokens):
        (slope,) = torch.autograd.grad(sum(y.square().sum() for y in op(x, x, tokens, tokens)), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    x, _, tokens, _ = inputs(tokens=9)
    x.requires_grad_()
    expected = penalty_gradient(reference.bidirectional_attention, x, tokens)
    assert_close(penalty_gradient(bidirectional_attention, x, tokens), expected, rtol=1e-4, atol=1e-4)

    def total(x):
        return bidirectional_attention(x, x, tokens, tokens).tokens.square().sum()

    assert_close(torch.func.grad(total)(x), torch.autograd.grad(total(x), x)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:They are not built")
def test_auto_falls_back_and_a_named_backend_says_why_not(monkeypatch):
    doubles = inputs(dtype=torch.float64)
    assert_close(bidirectional_attention(*doubles), reference.bidirectional_attention(*doubles))
    with foveal.use_backend("cpu"), pytest.raises(BackendError, match=r"not torch\.float64"):
        bidirectional_attention(*doubles)
    with pytest.raises(ConfigError, match="auto"), foveal.use_backend("fast"):
        pass

    monkeypatch.setenv("FOVEAL_ISA", "sse9")
    with pytest.raises(BackendError, match=r"FOVEAL_ISA.*baseline"):
        bidirectional_attention(*inputs())
    monkeypatch.setattr(native, "LOAD_ERROR", "They are not built.")
    assert_matches_reference(inputs())
    with pytest.raises(BackendError, match="not built"), foveal.use_backend("cpu"):
        pass


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[0], "must have shape"),
        (1, lambda x: x[:, :, :2], "must have shape"),
        (3, lambda x: x[..., :4], "must have shape"),
        (2, lambda x: x.double(), "one floating-point type"),
        (4, lambda x: x.float(), "mask must be boolean"),
        (4, lambda x: x[:, :5], r"shape \(2, 70\)"),
    ],
)
def test_bad_arguments_are_named(index, change, message):
    arguments = [*inputs(), torch.ones(2, 70, dtype=torch.bool)]
    arguments[index] = change(arguments[index])
    with pytest.raises(ConfigError, match=message):
        bidirectional_attention(*arguments)
    if index != 0:  # The kernel checks again, for callers of the registered op.
        with pytest.raises(ValueError, match="kernels need"):
            cpu.forward(*arguments)
