import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import randomised
from torch import nn
from torch.testing import assert_close

import foveal
from foveal.nn import frozen, versions
from foveal.nn.frozen import FrozenMLP
from foveal.ops.frozen_mlp import cpu, reference

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def case(rows, widths, residual):
    """x, the plain weights, and the residual."""
    weights = [None] * 4
    for index, (into, out) in enumerate(zip(widths, widths[1:], strict=False)):  # noqa: RUF007
        weights[2 * index : 2 * index + 2] = torch.randn(out, into) / into**0.5, torch.randn(out)
    x = (torch.randn(rows, widths[0]) * 2 + 1).requires_grad_()
    return x, weights, torch.randn(rows, widths[-1], requires_grad=True) if residual else None


def arguments(x, weights, residual, eps):
    first, first_bias, second, second_bias = weights
    packed = [
        None if w is None else cpu.pack(w) for w in (first, second, first.T, None if second is None else second.T)
    ]
    return x, packed[0], first_bias, packed[1], second_bias, residual, eps, *packed[2:]


@pytest.mark.parametrize("rows", [1, 7, 97, 200])
@pytest.mark.parametrize("widths", [(16, 16), (400, 816), (48, 80, 32), (400, 784, 416)])
@pytest.mark.parametrize(("eps", "residual"), [(None, True), (1e-6, False), (1e-12, True)])
def test_the_kernel_matches_the_reference(isa, rows, widths, eps, residual):
    x, weights, residual = case(rows, widths, residual)
    ours, expected = (
        cpu.forward(*arguments(x, weights, residual, eps))[0],
        reference.frozen_mlp(x, *weights, residual, eps),
    )
    assert_close(ours, expected, **CLOSE)
    inputs, grad = [x] if residual is None else [x, residual], torch.randn_like(ours)
    assert_close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(expected, inputs, grad), **CLOSE)


def test_threads_and_the_width_of_panels_change_nothing(isa, threads, monkeypatch):
    x, weights, residual = case(301, (48, 80, 48), True)
    results = []
    for count, packed_for in ((1, "avx2"), (3, "avx512")):
        threads(count)
        with monkeypatch.context() as patch:
            patch.setattr(cpu.native, "instruction_set", lambda name=packed_for: name)
            given = arguments(x, weights, residual, 1e-6)
        y = cpu.forward(*given)[0]
        results.append((y, *torch.autograd.grad(y.square().sum(), x)))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("widths", [(16, 32), (16, 48, 16)])
def test_opcheck_and_second_derivatives(widths):
    x, weights, residual = case(5, widths, True)
    torch.library.opcheck(cpu.forward.registered, arguments(x, weights, residual, 1e-6))

    def curvature(y):
        return torch.autograd.grad(torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square().sum(), x)

    ours = curvature(cpu.forward(*arguments(x, weights, residual, 1e-6))[0])
    assert_close(ours, curvature(reference.frozen_mlp(x, *weights, residual, 1e-6)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("place", [0, 1, 2, 3, 4, 5])
def test_the_kernel_refuses_tensors_that_do_not_fit(place):
    given = list(arguments(*case(5, (32, 48, 32), True), 1e-6))
    given[place] = given[place][..., :8].contiguous()
    with pytest.raises(ValueError, match="kernels need"):
        cpu.forward(*given)


class Step(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(width), nn.Linear(width, 48), nn.Linear(48, width)
        self.scale, self.map = nn.Parameter(torch.ones(width)), FrozenMLP()
        randomised(self).requires_grad_(False)

    def forward(self, x):
        return self.map(x, self.first, norm=self.norm, second=self.second, scale=self.scale, residual=x)

    def plain(self, x):
        return x + self.scale * self.second(F.gelu(self.first(self.norm(x))))


@pytest.mark.parametrize("width", [32, 20])
def test_prepared_weights_follow_every_change(width):
    step, x = Step(width), torch.randn(2, 9, width, requires_grad=True)
    changes = [
        lambda: None,
        lambda: step.norm.weight.mul_(2),
        lambda: step.load_state_dict(Step(width).state_dict()),
        lambda: step.load_state_dict(Step(width).state_dict(), assign=True),
        lambda: step.first.register_forward_hook(lambda *call: call[2] * 2),
    ]
    for change in changes:
        change()
        with torch.inference_mode():  # First, since what it prepares must still serve a backward pass.
            assert_close(step(x.detach()), step.plain(x.detach()), **CLOSE)
        assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (step, step.plain)), **CLOSE)
    assert_close(copy.deepcopy(step).double()(x.double()), step.plain(x).double(), **CLOSE)


def fused_step(weight):
    alias = nn.Parameter(weight.data)
    alias.grad = torch.ones_like(alias)
    torch.optim.AdamW([alias], lr=0.3, fused=True).step()


def in_numpy(weight):
    weight.data = torch.from_numpy(array := weight.numpy().copy())
    return array


def written(view):
    def write():
        view[(0,) * view.ndim] += 3

    return write


# Each is given a weight before the first call, and returns the write to make between calls.
WRITES = {
    "one element": lambda w: lambda: written(w.data)(),
    "two rows swapped": lambda w: lambda: w.data.copy_(w.data[[1, 0, *range(2, len(w))]]),
    "new data": lambda w: lambda: setattr(w, "data", w.data.flip(0)),
    "out": lambda w: lambda: torch.neg(w.data, out=w.data),
    "moving average": lambda w: lambda: torch._foreach_lerp_([w.data], [torch.randn_like(w)], 0.5),
    "fused optimiser": lambda w: lambda: fused_step(w),
    "storage": lambda w: lambda: w.untyped_storage().copy_(torch.randn_like(w).untyped_storage()),
    "kept data": lambda w: written(w.data),
    "new array": lambda w: lambda: written(w.numpy())(),
    "kept array": lambda w: written(w.numpy()),
    "kept dlpack": lambda w: written(torch.from_dlpack(w)),
    "array's memory": lambda w: written(in_numpy(w)),
    "shared memory": lambda w: lambda: written(np.asarray(w.share_memory_()))(),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("width", [32, 20])
@pytest.mark.parametrize("write", WRITES)
def test_no_write_leaves_prepared_weights_stale(write, width, inference):
    with torch.inference_mode(inference):
        step, x = Step(width), torch.randn(20, width)
        twin = copy.copy(step)  # Another cache of the same weights.
        twin.map = FrozenMLP()
        for weight in step.parameters():
            change = WRITES[write](weight)
            for _ in range(2):
                before = step(x)
                change()
                for found in (twin(x), step(x)):
                    assert_close(found, step.plain(x), **CLOSE)
                assert not torch.equal(found, before)


def test_unchanged_matrices_are_not_read_or_moved(monkeypatch):
    step, x, read, digest = Step(32), torch.randn(20, 32), [], versions.digest
    monkeypatch.setattr(versions, "digest", lambda weight: read.append(weight.ndim) or digest(weight))
    address = step.first.weight.data_ptr()
    for _ in range(2):
        step(x), step(x)
        step.first.weight.data.mul_(2)
    assert set(read) == {1}
    assert step.first.weight.data_ptr() == address


def test_weights_are_packed_once(monkeypatch):
    step, x, packs, pack = Step(32), torch.randn(9, 32, requires_grad=True), [], cpu.pack
    monkeypatch.setattr(frozen.native, "MATCHES_BLAS", True)
    monkeypatch.setattr(cpu, "pack", lambda weight: packs.append(weight.shape) or pack(weight))
    with foveal.use_backend("reference"):
        step(x)
    assert not packs
    for _ in range(3):
        step(x).sum().backward()
    assert packs == [(48, 32), (32, 48), (32, 48), (48, 32)]


def test_a_thawed_weight_gets_its_gradient():
    step, x = Step(32), torch.randn(20, 32)
    step(x)
    gain = step.norm.weight.requires_grad_()
    assert_close(*(torch.autograd.grad(f(x).square().sum(), gain) for f in (step, step.plain)), **CLOSE)


@pytest.mark.parametrize("fast", [False, True])
def test_autocast(fast, monkeypatch):
    monkeypatch.setattr(frozen, "has_fast_bfloat16", lambda: fast)
    step, x = Step(32), torch.randn(20, 32)
    with torch.autocast("cpu", torch.bfloat16):
        y = step(x)
    assert_close(y, step.plain(x), rtol=0.03, atol=0.03)
    assert_close(step(x), step.plain(x), **CLOSE)
