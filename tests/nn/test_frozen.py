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
from foveal.ops import packed

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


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
    step, x, packs, call = Step(32), torch.randn(9, 32, requires_grad=True), [], packed.native.call
    monkeypatch.setattr(frozen.native, "MATCHES_BLAS", True)
    monkeypatch.setattr(
        packed.native, "call", lambda name, *rest: packs.extend([name] * (name == "pack")) or call(name, *rest)
    )
    with foveal.use_backend("reference"):
        step(x)
    assert not packs
    for _ in range(3):
        step(x).sum().backward()
    assert len(packs) == 2


def test_second_derivatives_and_batched_gradients():
    step, x = Step(20), torch.randn(5, 20, requires_grad=True)

    def curvature(y):
        return torch.autograd.grad(torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square().sum(), x)

    assert_close(curvature(step(x)), curvature(step.plain(x)), rtol=1e-3, atol=1e-3)
    grads = torch.randn(3, 5, 20)
    assert_close(*(torch.autograd.grad(f(x), x, grads, is_grads_batched=True) for f in (step, step.plain)), **CLOSE)


@pytest.mark.parametrize("size", [1.0, 1e-12])
def test_gradients_of_any_size_keep_their_digits_in_int16(size):
    step, x, grad = Step(96), torch.randn(20, 96, requires_grad=True), torch.randn(20, 96) * size
    with frozen.frozen_products_in("int16"):
        y = step(x)
    (found,), (wanted,) = (torch.autograd.grad(own, x, grad) for own in (y, step.plain(x)))
    assert 1e-6 < ((found - wanted) / size).norm() / (wanted / size).norm() < 1e-3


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
