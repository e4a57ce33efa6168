import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from foveal.nn.fused import project
from foveal.ops.fused_mlp import cpu, reference


def arguments(rows, width, middle, out, norm, second, residual):
    def draw(*shape, wanted=True):
        return (torch.randn(shape) / (shape[-1] ** 0.5 if len(shape) == 2 else 1)).requires_grad_() if wanted else None

    return [
        draw(1, rows, width),
        *(draw(width, wanted=norm) for _ in range(2)),
        draw(middle, width),
        draw(middle),
        draw(out, middle, wanted=second),
        draw(out, wanted=second),
        draw(1, rows, out if second else middle, wanted=residual),
    ]


def with_gradients(op, tensors):
    y = op(*tensors, 1e-6)
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x for x in tensors if x is not None], cotangent)]


def assert_matches_reference(tensors):
    expected = with_gradients(reference.fused_mlp, [x if x is None else x.double() for x in tensors])
    for found, wanted in zip(with_gradients(cpu.forward, tensors), expected, strict=True):
        assert_close(found.double(), wanted, rtol=0, atol=1e-5 * max(1.0, float(wanted.detach().abs().max())))


@settings(max_examples=35, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.tuples(st.integers(1, 300), st.integers(4, 70), st.integers(1, 250), st.integers(1, 70)),
    parts=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    count=st.integers(1, 4),
)
def test_any_size_and_any_parts(isa, threads, sizes, parts, count):
    torch.manual_seed(sum(sizes))
    threads(count)
    assert_matches_reference(arguments(*sizes, *parts))


def test_the_papers_size_with_strided_tensors(isa):
    tensors = arguments(1100, 192, 768, 192, True, True, True)
    assert_matches_reference([x.mT.contiguous().mT if x.ndim > 1 else x for x in tensors])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("parts", [(True, True, True), (False, False, True), (False, True, False)])
@pytest.mark.parametrize("sizes", [(17, 130, 515, 70), (65, 260, 1001, 33), (330, 700, 1100, 90)])
def test_heavy_weights_are_shared_out_by_channels(isa, threads, sizes, parts, count):
    threads(count)
    assert_matches_reference(arguments(*sizes, *parts))


def test_gelu_is_the_exact_form(isa):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([0, -1e20, 1e20, torch.nan])])[:, None].requires_grad_()
    one, zero = torch.ones(1, 1), torch.zeros(1)
    found, wanted = cpu.forward(x, None, None, one, zero, one, zero, None, 0.0), F.gelu(x.double())
    assert_close(found.double(), wanted, rtol=2e-7, atol=4e-7, equal_nan=True)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, wanted)), rtol=0, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("parts", [(True, True, True), (False, False, False)])
def test_opcheck(parts):
    tensors = arguments(20, 8, 12, 8, *parts)
    assert set(torch.library.opcheck(cpu.forward.registered, (*tensors, 1e-6)).values()) == {"SUCCESS"}
    tensors = [x if x is None else x.detach() for x in tensors]
    grad = cpu.forward(*tensors, 1e-6)
    assert set(torch.library.opcheck(cpu.backward.registered, (*tensors[:7], grad, 1e-6)).values()) == {"SUCCESS"}


def test_second_derivatives():
    tensors = arguments(20, 8, 12, 8, True, True, False)
    tensors[7] = tensors[0]

    def penalty_gradient(op):
        (slope,) = torch.autograd.grad(op(*tensors, 1e-6).square().sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), tensors[3])

    assert_close(penalty_gradient(cpu.forward), penalty_gradient(reference.fused_mlp), rtol=1e-4, atol=1e-3)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_that_were_changed_are_called():
    x, hooked, patched = torch.randn(40, 8), nn.Linear(8, 8), nn.Linear(8, 8)
    hooked.register_forward_hook(lambda module, given, result: result + 1)
    patched.forward = torch.sin
    for layer in (
        hooked,
        patched,
        Doubled(8, 8),
        nn.Linear(8, 8, bias=False),
        nn.Sequential(nn.Linear(8, 8), nn.Tanh()),
    ):
        assert_close(project(x, layer, residual=x), x + layer(x))
