from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_near
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import foveal
from foveal.errors import BackendError, ConfigError
from foveal.ops import native, selective_scan
from foveal.ops.causal_conv import causal_conv
from foveal.ops.causal_conv import cpu as conv_cpu
from foveal.ops.decayed import cpu as decayed_cpu
from foveal.ops.decayed import decayed_attention
from foveal.ops.gated_norm import cpu as norm_cpu
from foveal.ops.gated_norm import gated_norm
from foveal.ops.retention import Decays, retention
from foveal.ops.scan import cpu as scan_cpu
from foveal.ops.scan import scan

quick = settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def with_gradients(op, tensors, dtype=torch.float32):
    tensors = [x if x is None else x.detach().to(dtype).requires_grad_() for x in tensors]
    outputs = op(*tensors)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    cotangents = [torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x for x in tensors if x is not None], cotangents)]


def assert_matches(op, tensors, wanted_op=None, tolerance=2e-5):
    with foveal.use_backend("reference"):
        expected = with_gradients(wanted_op or op, tensors, torch.float64)
    for found, wanted in zip(with_gradients(op, tensors), expected, strict=True):
        assert_near(found, wanted, tolerance)


def laid_out(x, how):
    """The same values: as they are, as half of wider rows, or transposed in memory."""
    return [x, torch.cat([x, x], -1)[..., : x.shape[-1]], x.mT.contiguous().mT][how]


def scan_inputs(batch, length, channels, states, has_state=True):
    u, (B, C) = torch.randn(batch, length, channels), torch.randn(2, batch, length, states)
    state = torch.randn(batch, channels, states) if has_state else None
    return [u, torch.rand_like(u) * 0.3, -4 * torch.rand(channels, states), B, C, state]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_scan_gives_the_golden_vectors(defocus_golden, backend):
    case = defocus_golden("mixer.scan")
    with foveal.use_backend(backend):
        y, state = selective_scan(*(case[name] for name in ("u", "delta", "A", "B", "C")))
    assert_near(y, case["y"], 1e-5)
    assert_near(state, case["last_state"], 1e-5)


@quick
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 100), st.integers(1, 150), st.integers(1, 20), st.booleans()),
    scale=st.sampled_from([None, 0.5]),
    layout=st.integers(0, 2),
    count=st.integers(1, 3),
)
def test_scan_kernel_at_any_size(isa, threads, sizes, scale, layout, count):
    threads(count)
    tensors = scan_inputs(*sizes)
    tensors[1] = tensors[1] if scale is None else torch.randn_like(tensors[1]) * 4 - 2
    assert_matches(partial(scan, scale=scale), [x if x is None else laid_out(x, layout) for x in tensors])


def test_scan_with_huge_steps_and_tiny_ones(isa):
    tensors = scan_inputs(1, 40, 33, 4)
    tensors[1][:, ::7] = 500
    assert_matches(scan, tensors)
    for exponent in (1e-4, 0.043, 0.044, 0.34, 0.35, 5.0):  # Either side of where the kernel changes its polynomial.
        step, nothing = torch.full((1, 1, 1), exponent), torch.zeros(1, 1, 1)
        _, state = scan(nothing, step, -torch.ones(1, 1), nothing, nothing, nothing + 1)
        torch.testing.assert_close(state.double(), (-step.double()).exp(), rtol=5e-7, atol=0)
    one = torch.ones(1, 1, 40)
    small = torch.linspace(-30, 30, 40).view_as(one)
    y, _ = scan(one, small, -torch.ones(40, 1), one[..., :1], one[..., :1], None, 1.0)
    torch.testing.assert_close(y.double(), F.softplus(small.double(), threshold=50), rtol=3e-6, atol=0)


@pytest.mark.parametrize("which", range(6))
def test_nan_reaches_the_scans_result(isa, which):
    tensors = scan_inputs(1, 5, 9, 2)
    tensors[which].view(-1)[0] = torch.nan
    assert selective_scan(*tensors).y.isnan().any()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("cut", [0, 1, 33, 70])
def test_scan_goes_on_from_its_state(backend, cut):
    u, delta, A, B, C, _ = scan_inputs(2, 70, 10, 4)
    with foveal.use_backend(backend):
        whole = selective_scan(u, delta, A, B, C)
        first = selective_scan(u[:, :cut], delta[:, :cut], A, B[:, :cut], C[:, :cut])
        second = selective_scan(u[:, cut:], delta[:, cut:], A, B[:, cut:], C[:, cut:], first.state)
    assert_near(torch.cat([first.y, second.y], 1), whole.y, 1e-6)
    assert_near(second.state, whole.state, 1e-6)


def saved_numbers(call):
    sizes = {}

    def pack(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes() // 4
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        call()
    return sum(sizes.values())


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_backward_keeps_no_state_for_each_token_and_no_square_matrix(backend):
    tensors = [x.requires_grad_() for x in scan_inputs(1, 512, 64, 16)]
    q, k, v = torch.randn(3, 1, 1, 1024, 8, requires_grad=True)
    clock = torch.arange(1024.0)[None, None] / 30
    with foveal.use_backend(backend):
        assert saved_numbers(lambda: selective_scan(*tensors)) < 512 * 64 * 16 / 4
        assert saved_numbers(lambda: decayed_attention(q, k, v, clock)) < 1024**2 / 16


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_scan_keeps_its_state_in_float32(backend):
    tensors = [x.bfloat16() for x in scan_inputs(1, 80, 8, 4)]
    wanted = selective_scan(*(x.float() for x in tensors))
    with foveal.use_backend(backend), torch.autocast("cpu"):
        y, state = selective_scan(*tensors)
    assert (y.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert_near(state, wanted.state, 1e-5)


def test_scan_names_what_is_wrong():
    u, delta, A, B, C, state = scan_inputs(2, 5, 6, 4)
    with pytest.raises(ConfigError, match=r"A \(E, N\).*A \(4, 6\)"):
        selective_scan(u, delta, A.T, B, C)
    with pytest.raises(ConfigError, match=r"state \(1, 6, 4\)"):
        selective_scan(u, delta, A, B, C, state[:1])
    with pytest.raises(ConfigError, match=r"u torch\.int64"):
        selective_scan(u.long(), delta, A, B, C)
    with foveal.use_backend("cpu"), pytest.raises(BackendError, match="float64"):
        selective_scan(u.double(), delta, A, B, C)
    with pytest.raises(ValueError, match="shapes that agree"):
        native.call("scan", [u[0], delta[0], A, B[0], C[0, :4], None, None, u[1], state[:1]], 1, None)


@quick
@given(
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 70), st.integers(1, 50)),
    taps=st.integers(1, 6),
    layout=st.integers(0, 2),
    count=st.integers(1, 3),
)
def test_convolution_at_any_size(isa, threads, sizes, taps, layout, count):
    def stock(x, weight, bias):
        return F.silu(F.conv1d(x.mT, weight[:, None], bias, padding=taps - 1, groups=len(bias))[..., : sizes[1]].mT)

    threads(count)
    tensors = [laid_out(torch.randn(sizes) * 3, layout), torch.randn(sizes[2], taps), torch.randn(sizes[2])]
    assert_matches(causal_conv, tensors, stock)
    assert_matches(causal_conv, tensors)


@quick
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 4), st.integers(2, 40)),
    skipped=st.booleans(),
    layout=st.integers(0, 2),
)
def test_gated_norm_at_any_size(isa, threads, sizes, skipped, layout):
    threads(1 + layout)
    batch, length, groups, group = sizes
    y, z, u = (laid_out(x, layout) for x in torch.randn(3, batch, length, groups * group) * 3)
    tensors = [y, z, *([u, torch.randn(groups * group)] if skipped else [None, None])]
    assert_matches(lambda y, z, u, skip: gated_norm(y, z, u=u, skip=skip, group=group), tensors)


def by_the_formula(q, k, v, clock, lengths=None, causal=True):
    t, s = torch.arange(k.shape[2])[-q.shape[2] :, None], torch.arange(k.shape[2])
    logits = q @ k.mT / q.shape[3] ** 0.5
    logits = logits if clock is None else logits * (-(clock[..., t] - clock[..., None, :]).abs()).exp()
    seen = ((s <= t) | (not causal)) & (s < (k.shape[2] if lengths is None else lengths[:, None, None, None]))
    return logits.masked_fill(~seen, -torch.inf).softmax(-1) @ v


@quick
@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 150), st.integers(1, 40)),
    earlier=st.sampled_from([0, 0, 5, 70]),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    layout=st.integers(0, 2),
)
def test_decayed_attention_at_any_size(isa, threads, sizes, earlier, switches, layout):
    threads(1 + sizes[2] % 3)
    (batch, heads, length, width), (decays, causal, padded) = sizes, switches
    k, v = (laid_out(x, layout) for x in torch.randn(2, batch, heads, length + earlier, width))
    clock = (0.01 + torch.rand(k.shape[:3]) * 0.1).cumsum(2) if decays else None
    options = {"lengths": torch.randint(1, k.shape[2] + 1, (batch,)) if padded else None, "causal": causal}
    tensors, ours = [laid_out(torch.randn(sizes) * 2, layout), k, v, clock], partial(decayed_attention, **options)
    assert_matches(ours, tensors, partial(by_the_formula, **options))
    with foveal.use_backend("reference"):
        assert_matches(ours, tensors, partial(by_the_formula, **options))


@pytest.mark.parametrize(
    ("dtype", "backend", "length"),
    [(torch.float16, "cpu", 16_384), (torch.bfloat16, "cpu", 2048), (torch.float16, "reference", 2048)],
)
def test_decayed_attention_stays_finite_when_long_and_in_half_precision(dtype, backend, length):
    q, k, v = (x.to(dtype).requires_grad_() for x in torch.randn(3, 1, 1, length, 4) * 8)
    rate = torch.tensor(0.5, requires_grad=True)
    with foveal.use_backend(backend):
        y = decayed_attention(q, k, v, rate * torch.arange(length)[None, None])
    assert y.dtype == dtype
    assert all(x.isfinite().all() for x in (y, *torch.autograd.grad(y.float().mean(), [q, k, v, rate])))
    wanted = by_the_formula(q[:, :, -3:].double(), k.double(), v.double(), 0.5 * torch.arange(length)[None, None])
    assert_near(y[:, :, -3:], wanted, 1e-2)


@quick
@given(length=st.integers(1, 200), rate=st.sampled_from([None, 0.05, 50.0]), has_state=st.booleans())
def test_chunked_retention_is_the_recurrence(length, rate, has_state):
    def recurrent(q, k, v, ticks, state):
        state, outputs = 0 if state is None else state, []
        for t in range(length):
            kept = 1 if ticks is None else (-ticks[:, :, t, None, None]).exp()
            state = kept * state + k[:, :, t, :, None] * v[:, :, t, None] / 2
            outputs.append((q[:, :, t, None] @ state)[:, :, 0])
        return torch.stack(outputs, 2), state

    ticks = None if rate is None else torch.rand(1, 3, length) * rate
    tensors = [*torch.randn(3, 2, 3, length, 4), ticks, torch.randn(2, 3, 4, 4) if has_state else None]
    assert_matches(lambda q, k, v, steps, state: retention(q, k, v, Decays.of(steps), state), tensors, recurrent, 2e-4)


def op_cases():
    x, heads = torch.randn(3, 2, 35, 6), torch.randn(3, 2, 2, 9, 4)
    return {
        "scan": (scan_cpu.forward, [*scan_inputs(2, 35, 6, 4), 0.5, True], lambda *x: scan(*x[:7])[0]),
        "conv": (conv_cpu.forward, [x[0], torch.randn(6, 3), torch.randn(6)], causal_conv),
        "norm": (
            norm_cpu.forward,
            [*x, torch.randn(6), 3],
            lambda y, z, u, skip, group: gated_norm(y, z, u=u, skip=skip, group=group),
        ),
        "decayed": (
            decayed_cpu.forward,
            [*heads, torch.rand(2, 2, 9).cumsum(2), None, True],
            lambda *x: decayed_attention(*x[:4]),
        ),
    }


@pytest.mark.parametrize("name", ["scan", "conv", "norm", "decayed"])
def test_opcheck_and_second_derivatives(name):
    op, arguments, public = op_cases()[name]
    arguments = [x.clone().requires_grad_() if isinstance(x, torch.Tensor) else x for x in arguments]
    torch.library.opcheck(op.registered, arguments)

    def curvature():
        (slope,) = torch.autograd.grad(public(*arguments).square().sum(), arguments[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), arguments[1])[0]

    with foveal.use_backend("reference"):
        wanted = curvature()
    assert_near(curvature(), wanted)
