import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal.errors import ConfigError
from foveal.nn import BiCrossAttention
from foveal.nn.sublayers import LocalRefinement, Residual, Sizes
from foveal.types import Tokens


@pytest.fixture
def layer(golden):
    layer = BiCrossAttention(12, 3, token_dim=10, attn_dim=24)
    names = {
        "rv_latents": "rv_latents",
        "rv_patches": "rv_tokens",
        "proj_lat": "proj_latents",
        "proj_pat": "proj_tokens",
    }
    layer.load_state_dict({f"{names[k.split('.')[0]]}.{k.split('.')[1]}": v for k, v in golden("attn.weights").items()})
    return layer


def sides(tensors):
    return [tensors["latents"].float(), tensors["tokens"].float()]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_golden_outputs_and_gradients(golden, layer, backend):
    inputs = [x.clone().requires_grad_() for x in sides(golden("attn.input"))]
    with foveal.use_backend(backend):
        outputs = layer(*inputs)
        masked = layer(*inputs, golden("attn.masked")["keep"].bool())
    assert_close(list(outputs), sides(golden("attn.output")), rtol=0, atol=1e-5)
    assert_close(list(masked), sides(golden("attn.masked.output")), rtol=0, atol=1e-5)
    gradients = torch.autograd.grad(outputs, inputs, sides(golden("attn.cotangent")))
    assert_close(list(gradients), sides(golden("attn.grad")), rtol=0, atol=1e-5)


def test_nan_in_padding_reaches_no_gradient(layer):
    tokens, mask = torch.randn(2, 30, 10), torch.rand(2, 30) < 0.5
    tokens[~mask] = torch.nan
    sum(y.sum() for y in layer(torch.randn(2, 5, 12), tokens, mask)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_attention_maps_are_the_weights_that_forward_uses(layer):
    latents, tokens, mask = torch.randn(2, 5, 12), torch.randn(2, 30, 10), torch.rand(2, 30) < 0.5
    maps = layer.attention_maps(latents, tokens, mask)
    assert_close(maps.tokens.sum(3), mask[:, None].expand(2, 3, 30).float())
    values = layer.rv_tokens(tokens)[..., 24:].unflatten(2, (3, 8)).transpose(1, 2)
    rebuilt = layer.proj_latents((maps.latents @ values).transpose(1, 2).flatten(2))
    assert_close(rebuilt, layer(latents, tokens, mask).latents)


@pytest.mark.parametrize("kind", ["attn_drop", "proj_drop"])
def test_dropout_acts_in_training_only(kind):
    layer, inputs = BiCrossAttention(8, 2, **{kind: 0.5}), (torch.randn(1, 4, 8), torch.randn(1, 9, 8))
    assert not any(torch.equal(a, b) for a, b in zip(layer(*inputs), layer(*inputs), strict=True))
    assert_close(layer.eval()(*inputs), layer(*inputs))


def test_wrong_sizes_are_named(layer):
    with pytest.raises(ConfigError, match=r"tokens must have shape \(batch, tokens, 10\)"):
        layer(torch.randn(2, 5, 12), torch.randn(2, 7, 12))
    with pytest.raises(ConfigError, match="num_heads"):
        BiCrossAttention(10, 3)


def test_drop_path_drops_whole_samples_and_rescales_the_rest():
    found = Residual(Sizes(4, 1, init_values=3.0, drop_path=0.25))(torch.zeros(2000, 2, 4), torch.ones(2000, 2, 4))
    assert found.unique().tolist() == [0, 4]
    assert (found == found[:, :1, :1]).all()
    assert found.mean().item() == pytest.approx(3, abs=0.15)


def test_refinement_reaches_two_cells_and_treats_padding_as_the_edge():
    step, x = LocalRefinement(Sizes(4, 1)), torch.randn(1, 6, 7, 4, requires_grad=True)
    step(Tokens(x.flatten(1, 2), grid=(6, 7)))[0, 0, 0].backward()
    assert x.grad[0].abs().sum(2).nonzero().tolist() == [[i, j] for i in range(3) for j in range(3)]

    mask = (torch.arange(7) < 4).expand(1, 6, 7).flatten(1)
    padded = step(Tokens(x.flatten(1, 2), mask, grid=(6, 7)))
    assert_close(padded[mask], step(Tokens(x[:, :, :4].flatten(1, 2), grid=(6, 4)))[0])
    with pytest.raises(ConfigError, match="grid"):
        step(Tokens(x.flatten(1, 2)))


def test_a_mode_sees_the_op_that_an_unwatched_call_skips_the_dispatcher_for(isa):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            seen.append(op.name())
            return op(*arguments, **options or {})

    inputs = [torch.randn(1, 2, rows, 8, requires_grad=True) for rows in (3, 3, 20, 20)]

    def gradients():
        return torch.autograd.grad(sum(x.sin().sum() for x in foveal.ops.bidirectional_attention(*inputs)), inputs)

    with Watching():
        watched = gradients()
    assert {"foveal::bidirectional", "foveal::bidirectional_backward"} <= set(seen)
    assert all(map(torch.equal, gradients(), watched))


def test_a_vectorised_jacobian_passes_through_a_kernel(isa):
    inputs = tuple(torch.randn(1, 1, rows, 4) for rows in (2, 2, 5, 5))
    found, wanted = (
        torch.autograd.functional.jacobian(lambda *x: foveal.ops.bidirectional_attention(*x)[1], inputs, vectorize=flag)
        for flag in (True, False)
    )
    torch.testing.assert_close(found, wanted)
