"""The scan with mamba_ssm's signature, against the recurrence written out."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from foveal.errors import ConfigError
from foveal.ops import selective_scan_fn

BATCH, WIDTH, LENGTH, STATES = 2, 6, 37, 4
SHAPES = {"shared": (BATCH, STATES, LENGTH), "grouped": (BATCH, 3, STATES, LENGTH), "constant": (WIDTH, STATES)}


def recurrence(u, delta, A, B, C, D, z, delta_bias):
    def each(x):
        if x.ndim == 2:
            return x[..., None].expand(BATCH, -1, -1, LENGTH)
        return x[:, None] if x.ndim == 3 else x.repeat_interleave(WIDTH // x.shape[1], 1)

    steps, h, ys = F.softplus(delta + delta_bias[:, None]), 0, []
    for t in range(LENGTH):
        h = (steps[..., t, None] * A).exp() * h + (steps * u)[..., t, None] * each(B)[..., t]
        ys.append((h * each(C)[..., t]).sum(2))
    return (torch.stack(ys, 2) + u * D[:, None]) * F.silu(z), h


def inputs(B="shared", C="shared"):
    u, delta, z = torch.randn(3, BATCH, WIDTH, LENGTH)
    D, bias = torch.randn(2, WIDTH)
    return [u, delta, -torch.rand(WIDTH, STATES), torch.randn(SHAPES[B]), torch.randn(SHAPES[C]), D, z, bias]


@pytest.mark.parametrize("C", SHAPES)
@pytest.mark.parametrize("B", SHAPES)
def test_results_and_gradients(B, C):
    given = [x.requires_grad_() for x in inputs(B, C)]
    found, wanted = selective_scan_fn(*given, True, True), recurrence(*given)
    gradients = (torch.autograd.grad(y.sin().sum() + h.sum(), given) for y, h in (found, wanted))
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_the_defaults_add_nothing_and_keep_the_type():
    u, delta, A, B, C, *_ = inputs()
    zeros, z = torch.zeros(WIDTH), torch.ones_like(u)
    y = selective_scan_fn(u.bfloat16(), F.softplus(delta), A, B, C)
    wanted = recurrence(u.bfloat16().float(), delta, A, B, C, zeros, z, zeros)[0] / F.silu(z)
    assert_close(y, wanted.bfloat16())


@pytest.mark.parametrize("index", range(8))
def test_a_wrong_tensor_is_refused(index):
    for change, words in ((lambda x: x[..., 1:], "must have shape"), (lambda x: x * 1j, "real floating-point")):
        given = inputs()
        with pytest.raises(ConfigError, match=words):
            selective_scan_fn(*given[:index], change(given[index]), *given[index + 1 :])


def test_inside_transformers_mamba(monkeypatch):
    from transformers.models.mamba import modeling_mamba as mamba

    if not hasattr(mamba, "mamba_selective_scan"):
        pytest.skip("this transformers has its scan inside the mixer")
    model, calls = mamba.MambaModel(mamba.MambaConfig(vocab_size=20, hidden_size=16, num_hidden_layers=2)).eval(), []
    wanted = model(ids := torch.randint(20, (2, 40))).last_hidden_state

    def scan(*arguments, use_mambapy=None, use_associative_scan=None, **options):
        calls.append(len(arguments))
        return selective_scan_fn(*arguments, **options)

    monkeypatch.setattr(mamba, "mamba_selective_scan", scan)
    assert_close(model(ids).last_hidden_state, wanted, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2
