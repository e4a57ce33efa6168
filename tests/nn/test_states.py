"""A memory or a stream's state belongs to the weights that made it."""

import copy
import pickle

import pytest
import torch
from conftest import assert_near, randomised
from torch.utils._pytree import tree_map_only

import foveal
from foveal.nn import DefocusAttention, DefocusMamba, DefocusRetention, TreeCrossAttention, TreeMemory

X, IMAGES = (torch.randn(*shape, generator=torch.Generator().manual_seed(0)) for shape in ((2, 9, 8), (2, 3, 6, 8)))


def layer_stream(layer, state):
    return layer.step(X, state)


def model_stream(model, state):
    return model.step(IMAGES, state)


def tree_memory(tree, memory):
    memory = tree.build(X) if memory is None else memory
    return tree(X, memory), memory


def model_memory(model, memory):
    memory = model.build(X[..., :2]) if memory is None else memory
    return model.ask(X[..., :1], memory), memory


def defocus(name):
    return foveal.create_model(name, num_classes=3, embed_dim=8, depth=1, patch_size=4, drop_path_rate=0.0)


STREAMS = {
    "attention": (lambda: DefocusAttention(8, 2, rope="fixed"), layer_stream),
    "retention": (lambda: DefocusRetention(8, 2), layer_stream),
    "mamba": (lambda: DefocusMamba(8), layer_stream),
    "model": (lambda: defocus("defocus_retnet"), model_stream),
}
CASES = STREAMS | {
    "tree": (lambda: TreeCrossAttention(8, 2), tree_memory),
    "retreever": (lambda: foveal.create_model("retreever", embed_dim=8, depth=1), model_memory),
    "perceiver_io": (lambda: foveal.create_model("perceiver_io", embed_dim=8, depth=1), model_memory),
}
CURE = "Build it again|new stream"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("training", [False, True])
def test_other_weights_are_refused_and_equal_ones_accepted(name, training):
    make, use = CASES[name]
    one, other = (randomised(make()).train(training) for _ in range(2))
    with torch.no_grad():
        state = use(one, None)[1]
    wanted = use(one, state)[0]
    for given in (state, copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        with pytest.raises(foveal.FovealError, match=CURE):
            use(other, given)
    other.load_state_dict(one.state_dict())
    for equal in (other, copy.deepcopy(one), copy.deepcopy(one).double().float()):
        assert_near(use(equal, state)[0], wanted)


@pytest.mark.parametrize("name", CASES)
@torch.inference_mode()
def test_a_change_to_one_number_of_any_weight_is_refused_until_it_is_undone(name):
    make, use = CASES[name]
    module = make().eval()
    state = use(module, None)[1]
    for weight in module.state_dict().values():
        numbers = weight.numpy().reshape(-1)
        before, numbers[-1] = numbers[-1], numbers[-1] + 1e-3
        with pytest.raises(foveal.FovealError, match=CURE):
            use(module, state)
        numbers[-1] = before
    use(module, state)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_outlasts_optimiser_steps_only_in_training(name):
    make, use = STREAMS[name]
    module, state = randomised(make()), None
    optimiser = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(3):
        y, state = use(module, state)
        y.square().mean().backward()
        optimiser.step()
        state = tree_map_only(torch.Tensor, torch.Tensor.detach, state)
    with pytest.raises(foveal.FovealError, match="have changed"), torch.no_grad():
        use(module, state)
    with pytest.raises(foveal.FovealError, match="another model or layer"):
        use(copy.deepcopy(module), state)


@torch.no_grad()
def test_every_reader_refuses_a_memory_wherever_it_has_been(tmp_path):
    one, other = TreeCrossAttention(8, 2), TreeCrossAttention(8, 2)
    one.append(one.build(X), X).to("cpu").save(tmp_path / "memory")
    memory = one.append(TreeMemory.load(tmp_path / "memory", mmap=True), X)
    for read in (other, other.full, other.sample, other.attention_maps, lambda x, memory: other.append(memory, x)):
        with pytest.raises(foveal.FovealError, match=CURE):
            read(X, memory)
    other_heads = TreeCrossAttention(8, 4)
    other_heads.load_state_dict(one.state_dict())
    with pytest.raises(foveal.FovealError, match=CURE):
        other_heads(X, memory)
    assert_near(one(X, memory), one(X, X.repeat(1, 3, 1)))


@torch.no_grad()
def test_a_saved_memory_follows_its_saved_model(tmp_path):
    model = CASES["retreever"][0]().eval()
    wanted, memory = model_memory(model, None)
    memory.save(tmp_path / "memory")
    model, memory = foveal.load(foveal.save(model, tmp_path / "model")).model, TreeMemory.load(tmp_path / "memory")
    assert_near(model_memory(model, memory)[0], wanted)
    randomised(model.encoder)
    with pytest.raises(foveal.FovealError, match=CURE):
        model_memory(model, memory)


@torch.no_grad()
def test_a_stream_is_refused_by_predict_and_at_another_scale():
    one, other = (defocus("defocus_mamba").eval() for _ in range(2))
    state = one.feed(IMAGES[:, :, :2])  # No layer has read anything yet.
    one.set_input_size(64)
    for model in (one, other):
        with pytest.raises(foveal.FovealError, match=CURE):
            model.predict(state)


@pytest.mark.parametrize("name", ["retention", "model", "retreever"])
@torch.no_grad()
def test_states_pass_in_and_out_of_compiled_code(name):
    make, use = CASES[name]
    module = make().eval()
    state = use(module, None)[1]
    wanted, after = use(module, state)
    found, compiled_after = torch.compile(use, fullgraph=True, backend="eager")(module, state)
    torch.compiler.reset()
    assert_near(found, wanted)
    assert_near(use(module, compiled_after)[0], use(module, after)[0])


@pytest.mark.parametrize("name", ["attention", "retention", "mamba"])
@torch.no_grad()
def test_a_stream_goes_on_in_a_wider_type(name):
    layer = STREAMS[name][0]().eval()
    _, state = layer.step(X, None)
    wanted, _ = layer.step(X, state)
    assert_near(layer.double().step(X.double(), state)[0], wanted)
