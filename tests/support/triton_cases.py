"""Comparisons of the Triton kernels with the reference in float64, for the interpreter and for a GPU alike."""

from functools import partial

import torch

import foveal
from foveal.ops import bidirectional_attention
from foveal.ops.bidirectional import attention
from foveal.ops.decayed import decayed_attention
from foveal.ops.scan import scan
from foveal.ops.self_test import largest_error, results

TOLERANCES = {torch.float32: 3e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# Latents and widths whose products are of both kinds on Hopper, where loads that run ahead meet a race.
EXPOSED = [(128, 64), (128, 32), (128, 16), (64, 64), (64, 128), (256, 32)]


def relaid(x, layout):
    """The same values: as they are, inside wider rows, or transposed in memory."""
    if x is None or x.ndim < 2:
        return x
    return [x, torch.cat([x, x], -1)[..., : x.shape[-1]], x.mT.contiguous().mT][layout]


def assert_matches(op, inputs, device, *, layout=0, tolerance=None):
    """In every output and every gradient. Returns them."""

    def run(*tensors):
        outputs = op(*(relaid(x, layout) for x in tensors))
        return outputs if isinstance(outputs, tuple) else [outputs]

    with foveal.use_backend("triton"):
        found = results(run, inputs, torch.device(device))
    with foveal.use_backend("reference"):
        exact = [x.double() if x is not None and x.is_floating_point() else x for x in inputs]
        wanted = results(run, exact, torch.device(device))
    tolerance = tolerance or max(TOLERANCES[x.dtype] for x in found)
    errors = [largest_error([x], [y]) for x, y in zip(found, wanted, strict=True)]
    assert [x.shape for x in found] == [y.shape for y in wanted]
    assert all(error <= tolerance for error in errors), errors
    return found


def scan_inputs(sizes, dtype=torch.float32, *, state=True, scale=None):
    torch.manual_seed(0)
    batch, length, channels, states = sizes
    u, (B, C) = torch.randn(batch, length, channels), torch.randn(2, batch, length, states)
    delta = torch.rand_like(u) * 0.3 if scale is None else torch.randn_like(u) * 3 - 3
    first = torch.randn(batch, channels, states) if state else None
    return [u.to(dtype), delta.to(dtype), -4 * torch.rand(channels, states) ** 3, B, C, first]


def check_scan(device, sizes, dtype=torch.float32, *, state=True, scale=None, layout=0, output=None):
    """With `output`, only that one has a gradient."""

    def op(*inputs):
        outputs = scan(*inputs, scale)
        return outputs if output is None else (outputs[output], inputs[4] * 0)

    return assert_matches(op, scan_inputs(sizes, dtype, state=state, scale=scale), device, layout=layout)


def check_small_steps(device):
    """The softplus keeps its relative accuracy, which log(1 + exp(x)) would lose."""
    one, delta = torch.ones(1, 1, 40, device=device), torch.linspace(-30, 30, 40, device=device).view(1, 1, 40)
    with foveal.use_backend("triton"):
        y, _ = scan(one, delta, -one[0].T, one[..., :1], one[..., :1], None, 1.0)
    torch.testing.assert_close(y.double(), delta.double().exp().log1p(), rtol=1e-5, atol=0)


def exchange_inputs(sizes, dtype=torch.float32, *, masked=False):
    """With a mask, padding is NaN, the first sample starts with a long run of it, and the last has nothing else."""
    torch.manual_seed(0)
    batch, heads, latents, tokens, width = sizes
    pair, mask = torch.randn(2, batch, heads, tokens, width).to(dtype), None
    if masked:
        mask = torch.rand(batch, tokens) < 0.7
        mask[0, : tokens // 2] = mask[-1] = False
        pair = pair.where(mask[:, None, :, None], torch.nan)
    return [*torch.randn(2, batch, heads, latents, width).to(dtype), *pair, mask]


def check_exchange(device, sizes, dtype=torch.float32, *, masked=False, both=True, layout=0):
    inputs = exchange_inputs(sizes, dtype, masked=masked)
    op, inputs = (bidirectional_attention, inputs) if both else (attention, inputs[1:])
    found = assert_matches(op, inputs, device, layout=layout)
    if masked:
        padding = ~inputs[-1].to(device)
        assert not found[0][-1].any()
        assert not any(x.transpose(1, 2)[padding].any() for x in (*found[-2:], *found[1 : 1 + both]))
    return found


def check_far_scores(device):
    """Scores of up to 300, which no one shift could serve for both softmaxes."""
    inputs = exchange_inputs((1, 1, 20, 130, 16))
    inputs[0][..., 0] = torch.linspace(0.5, 30, 20)
    inputs[2][:, :, :5, 0], inputs[2][:, :, 100:105, 0] = -40.0, 40.0
    assert_matches(bidirectional_attention, inputs, device, tolerance=1e-3)


def decayed_inputs(sizes, dtype=torch.float32, *, timed=True, padded=False):
    """The clock is shared by the samples, and stands still for a token now and then."""
    torch.manual_seed(0)
    batch, heads, queries, keys, width = sizes
    q, k, v = (torch.randn(batch, heads, rows, width).to(dtype) for rows in (queries, keys, keys))
    clock = (torch.randint(0, 6, (1, heads, keys)) / 64).cumsum(2) if timed else None
    return [q * 2, k, v, clock, torch.linspace(keys * 0.8, 1, batch).ceil().long() if padded else None]


def decayed(q, k, v, clock, lengths, causal=True):
    return decayed_attention(q, k, v, clock, lengths=lengths, causal=causal)


def check_decayed(device, sizes, dtype=torch.float32, *, timed=True, padded=False, causal=True, layout=0):
    inputs = decayed_inputs(sizes, dtype, timed=timed, padded=padded)
    return assert_matches(partial(decayed, causal=causal), inputs, device, layout=layout)


def small_call(name, device):
    """A public op, and small inputs for it."""
    op, inputs = {
        "scan": (partial(scan, scale=0.5), scan_inputs((1, 3, 5, 4), scale=0.5)),
        "bidirectional": (bidirectional_attention, exchange_inputs((2, 1, 3, 9, 16), masked=True)),
        "decayed": (lambda *x: (decayed(*x),), decayed_inputs((1, 1, 5, 7, 16), padded=True)),
    }[name]
    return op, [x.to(device) for x in inputs]


def check_registration(device, name):
    """The schema, the fake kernels and the autograd formula; then second derivatives, which go by the reference."""
    op, inputs = small_call(name, device)
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    if name == "decayed":
        leaves[3] = leaves[3].detach().expand(leaves[1].shape[:3]).requires_grad_()
    options = {"scan": (0.5, True), "bidirectional": (), "decayed": (True,)}[name]
    if name == "bidirectional":  # opcheck compares the inputs before and after, and NaN is not equal to itself.
        leaves[2:4] = (x.detach().nan_to_num().requires_grad_() for x in leaves[2:4])
    torch.library.opcheck(getattr(torch.ops.foveal, f"triton_{name}").default, (*leaves, *options))

    def curvature(backend):
        with foveal.use_backend(backend):
            (slope,) = torch.autograd.grad(op(*leaves)[0].square().sum(), leaves[0], create_graph=True)
            return torch.autograd.grad(slope.square().sum(), leaves[2])

    assert largest_error(curvature("triton"), curvature("reference")) < 1e-4
