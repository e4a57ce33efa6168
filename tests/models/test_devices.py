"""No image model reads a value back from its device, or makes a tensor anywhere else, in either pass."""

import pytest
import torch
from conftest import fake_gpu
from image_models import MODELS, flat, inputs_for, model_named
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import foveal
from foveal.parallel import rows


class Staying(TorchDispatchMode):
    """Tensors without values already refuse .item() and nonzero. This adds what they let pass."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        assert torch.Tag.data_dependent_output not in op.tags, f"{op} waits for the device"
        for x in tree_leaves((args, kwargs, result)):
            assert not (isinstance(x, torch.Tensor) and x.is_cpu and x.numel()), f"{op} has a tensor on the CPU"
        return result


class NoLists(TorchFunctionMode):
    """A tensor of Python's numbers, or an index that is a list of them, is copied from the host at every call."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), "a copy from the host"
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(part, list) for part in parts), "a copy from the host"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "stray", [lambda x: x * torch.rand(()), lambda x: x[[0, 1]], lambda x: x.new_tensor([1.0]), lambda x: bool(x[0])]
)
def test_the_watchers_notice(stray):
    with pytest.raises((AssertionError, RuntimeError)), NoLists(), Staying():
        stray(torch.ones(2, device="meta"))


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_stays_on_its_device(name):
    model, inputs = model_named(name).to("meta").train(), inputs_for(name, "meta")
    with NoLists(), Staying():
        getattr(model, "set_progress", float)(0.5)
        flat(model(*inputs)).sum().backward()
    assert any(x.grad is not None for x in model.parameters())


@pytest.mark.parametrize("name", ["vpt_deep", "mamba", "vit", "retnet"])
def test_a_share_of_a_batch_draws_on_its_device(name):
    model, inputs = model_named(name).to("meta").train(), inputs_for(name, "meta")
    with rows.use_rank_rows(rows.RankRows(range(4, 8), 8)), NoLists(), Staying():
        assert model(*inputs).is_meta


@fake_gpu
@pytest.mark.parametrize("name", MODELS)
def test_inference_runs_on_fake_cuda_tensors(name):
    model = model_named(name).eval().requires_grad_(False)
    with FakeTensorMode(), foveal.use_backend("reference"), torch.no_grad():
        weights = dict(model.named_parameters()) | dict(model.named_buffers())
        fakes = {key: torch.empty(x.shape, dtype=x.dtype, device="cuda") for key, x in weights.items()}
        assert flat(torch.func.functional_call(model, fakes, inputs_for(name, "cuda"))).is_cuda
