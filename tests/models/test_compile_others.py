"""Models of items, queries and boxes compile as one graph, and never make a device wait for the processor."""

import pytest
import torch
from conftest import assert_near, fake_gpu
from other_models import MODELS, case, floats, some
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from foveal.models.items.neighbours import farthest
from foveal.models.regressor import _orthogonal


@pytest.fixture(autouse=True)
def _afresh():
    yield
    torch.compiler.reset()


def step(model, inputs):
    """The outputs and, where there are any, the gradients. The logits of boxes that do not exist are left out."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = floats(model(*inputs)).clamp(min=-30)
    if outputs.requires_grad:
        outputs.square().mean().backward()
    return torch.cat([outputs, *(x.grad.flatten() for x in model.parameters() if x.grad is not None)])


@pytest.mark.parametrize("name", some("hierarchy", "tree_head", "causal_pairs", "owl", "iadetr"))
def test_training_compiles_once_and_agrees(name):
    (model, inputs), graphs = case(name), []
    fast = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for progress in (0.2, 0.6):
        getattr(model, "set_progress", float)(progress)
        assert_near(step(fast, inputs), step(model, inputs))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", some("retreever", "flat_field", "local"))
@torch.no_grad()
def test_inference_compiles_and_agrees(name):
    model, inputs = case(name)
    assert_near(step(torch.compile(model.eval(), fullgraph=True, backend="eager"), inputs), step(model, inputs))


def test_the_backward_pass_of_a_tree_with_distances_compiles():
    model, inputs = case("field")
    assert_near(step(torch.compile(model, fullgraph=True, backend="aot_eager"), inputs), step(model, inputs))


def test_the_compiler_does_not_unroll_farthest_point_sampling():
    points, graphs = torch.randn(2, 200, 3), []
    fast = torch.compile(farthest, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert torch.equal(fast(points, None, 100), farthest(points, None, 100))
    assert len(graphs[0].graph.nodes) < 30


class NoProcessorTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert not any(torch.is_tensor(x) and x.is_cpu and x.ndim for x in tree_leaves((args, kwargs, result))), func
        return result


class NoLists(TorchFunctionMode):
    """Each of these is a copy to the device, which waits for it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if func is torch.Tensor.__getitem__:
            assert not any(isinstance(x, list) for x in (args[1] if isinstance(args[1], tuple) else args[1:]))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_stays_on_its_device(name):
    """A tensor on meta has no values, so reading one back is an error."""
    model, inputs = case(name)
    model, inputs = model.to("meta"), tree_map_only(torch.Tensor, lambda x: x.to("meta"), inputs)
    with NoProcessorTensors():
        with NoLists():
            outputs = floats(model(*inputs))
        if name != "untrained":
            outputs.sum().backward()
            assert any(x.grad is not None for x in model.parameters())
    assert outputs.is_meta


@pytest.mark.parametrize(
    "name",
    some("hierarchy", "tree_head", "text", "causal_pairs", "retreever", "field", "indirect", "owl", "iadetr"),
)
@fake_gpu
@torch.no_grad()
def test_inference_stays_on_a_fake_gpu(name):
    model, inputs = case(name)
    with FakeTensorMode():

        def faked(x):
            return torch.empty(x.shape, dtype=x.dtype, device="cuda")

        state = {key: faked(x) for key, x in [*model.named_parameters(), *model.named_buffers()]}
        inputs = tree_map_only(torch.Tensor, faked, inputs)
        with NoLists(), NoProcessorTensors():
            assert floats(torch.func.functional_call(model.eval(), state, inputs)).is_cuda


@pytest.mark.parametrize("axes", [1, 2, 5])
def test_a_random_turn_is_the_q_of_its_draw(axes):
    draws = torch.randn(50, axes, axes)
    assert_near(_orthogonal(draws), torch.linalg.qr(draws).Q)
