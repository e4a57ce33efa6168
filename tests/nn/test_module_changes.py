"""Whatever users do to modules takes effect in every layer and model. No fast path may go round it."""

import copy
import re
from collections import defaultdict
from contextlib import ExitStack
from functools import cache

import image_models
import other_models
import pytest
import torch
from conftest import assert_near, randomised
from other_models import floats, mask_of
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, parametrize, prune

import foveal
from foveal.ops.bidirectional import chunks


def tokens(length=20):
    return torch.randn(2, length, 16)  # Enough rows for the kernels.


LAYERS = {
    "BiCrossAttention": lambda: ((16, 2), (tokens(9), tokens(), mask_of(20))),
    "DefocusAttention": lambda: ((16, 2), (tokens(), mask_of(20))),
    "DefocusMamba": lambda: ((16,), (tokens(), mask_of(20))),
    "DefocusRetention": lambda: ((16, 2), (tokens(), mask_of(20))),
    "IndirectAttention": lambda: ((16, 2), (tokens(9), tokens(), tokens())),
    "TreeCrossAttention": lambda: ((16, 2, 4), (tokens(9), tokens())),
}
IMAGES = ["bixt", "sequential", "perceiver", "transformer", "mamba", "vit", "retnet", "lspt", "gapt", "pyramid"]
IMAGES += ["matcher", "dense"]
OTHERS = ["hierarchy", "tree_head", "arena", "causal", "retreever", "perceiver_io", "indirect", "owl", "iadetr"]
CASES = [*LAYERS, *IMAGES, *OTHERS, "token_causal"]
# What a forward pass has no use for, or uses only through its parts.
UNCALLED = {
    "hierarchy": "trunk.inner",
    "pyramid": "tower|tower.fc_norm|tower.head",
    "iadetr": "backbone.net|backbone.net.fc_norm|backbone.net.head",
    "owl": "proposal_network.prior",
    "perceiver_io": "attn.aggregator",
    "token_causal": ".*attn_drop",
}


@cache
def _built(name):
    torch.manual_seed(0)
    if name in LAYERS:
        sizes, inputs = LAYERS[name]()
        return randomised(getattr(foveal.nn, name)(*sizes)), inputs
    if name == "token_causal":
        model, inputs = other_models.item("bixt_causal", "text", causal="token", group_size=2, stride=2, depth=2)
        return randomised(model), inputs
    return (
        (image_models.model_named(name), image_models.inputs_for(name)) if name in IMAGES else other_models.case(name)
    )


def case(name):
    """The model, and a function that gives all the numbers that it answers with."""
    model, inputs = _built(name)
    return copy.deepcopy(model).eval(), lambda model: floats(model(*inputs)).clamp(min=-30)


def by_class(model):
    """Those that can be called. One class is changed at a time, so that the fast paths around it stay open."""
    found = defaultdict(list)
    for name, module in model.named_modules():
        if name and type(module).forward is not nn.Module.forward and not name.startswith(("head2", "head_contrast")):
            found[type(module)].append(module)
    return found


def hooked(module, seen, undo):
    undo.enter_context(module.register_forward_hook(lambda module, *_: seen.add(module)))


def pre_hooked(module, seen, undo):
    undo.enter_context(module.register_forward_pre_hook(lambda module, _: seen.add(module)))


def patched(module, seen, undo):
    forward = module.forward
    module.forward = lambda *args, **kwargs: seen.add(module) or forward(*args, **kwargs)
    undo.callback(delattr, module, "forward")


def subclassed(module, seen, undo):
    class Own(type(module)):
        def forward(self, *args, **kwargs):
            seen.add(self)
            return super().forward(*args, **kwargs)

    undo.callback(setattr, module, "__class__", type(module))
    module.__class__ = Own


def test_every_public_layer_is_a_case():
    layers = {name for name in foveal.nn.__all__ if hasattr(getattr(foveal.nn, name), "forward")}
    assert layers == {*LAYERS, "IndirectDecoder"}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_every_changed_module_is_called_and_the_answer_stays(name):
    model, answer = case(name)
    before = answer(model)
    uncalled = {module for key, module in model.named_modules() if re.fullmatch(UNCALLED.get(name, ""), key)}
    for kind, modules in by_class(model).items():
        for change in (hooked, pre_hooked, patched, subclassed) if kind is nn.Linear else (hooked, subclassed):
            seen = set()
            with ExitStack() as undo:
                for module in modules:
                    change(module, seen, undo)
                assert_near(answer(model), before)
            assert seen >= set(modules) - uncalled, (kind, change)


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("name", CASES)
def test_backward_hooks_and_global_hooks_run(name):
    model, answer = case(name)
    plain = [module for module in model.modules() if isinstance(module, nn.Linear | nn.LayerNorm | nn.Conv1d)]

    def seen_by(*registers):
        seen = set()
        with ExitStack() as undo:
            for register in registers:
                undo.enter_context(register(lambda module, *_: seen.add(module)))
            answer(model).sum().backward()
        return seen & set(plain)

    model.zero_grad()
    own = seen_by(*(module.register_full_backward_hook for module in plain))
    assert own >= {module for module in plain if module.weight.grad is not None}
    assert seen_by(every_module.register_module_forward_hook) >= own
    assert seen_by(every_module.register_module_full_backward_pre_hook) >= own


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def by_data(layer):
    layer.weight.data.mul_(0.5)


def by_parametrization(layer):
    parametrize.register_parametrization(layer, "weight", Halved())


def by_pruning(layer):
    prune.identity(layer, "weight")
    layer.weight_mask.mul_(0.5)


def by_weight_norm(layer):
    parametrizations.weight_norm(layer).parametrizations.weight.original0.mul_(0.5)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_every_way_of_halving_the_weights_gives_the_references_answer(name):
    def weighted(model):
        kinds = nn.Linear | nn.LayerNorm | nn.RMSNorm | nn.Conv1d | nn.Conv2d | nn.Embedding
        return [module for module in model.modules() if isinstance(module, kinds) and module.weight.all()]

    model, answer = case(name)
    for layer in weighted(model):
        layer.weight.mul_(0.5)
    with foveal.use_backend("reference"):
        wanted = answer(model)
    for halve in (by_data, by_parametrization, by_pruning, by_weight_norm):
        model, _ = case(name)
        answer(model)
        for layer in weighted(model):
            halve(layer)
        assert_near(answer(model), wanted)


@pytest.mark.parametrize("name", CASES)
def test_lora_gives_the_merged_weights_answer_and_learns(name):
    peft = pytest.importorskip("peft")
    model, answer = case(name)
    before = answer(model)
    targets = [key for key, module in model.named_modules() if type(module) in (nn.Linear, nn.Embedding)]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    found = answer(adapted)
    found.sum().backward()
    assert any(x.grad.any() for key, x in adapted.named_parameters() if "lora" in key and x.grad is not None)
    with foveal.use_backend("reference"):
        assert_near(found, answer(adapted.merge_and_unload()))
    assert not torch.allclose(found, before)


@pytest.mark.parametrize("name", ["mamba", "vit", "retnet"])
@pytest.mark.parametrize("training", [False, True])
def test_what_a_hook_makes_of_a_defocus_trunks_encoding_reaches_the_heads(name, training):
    model, images = case(name)[0].train(training), torch.randn(2, 3, 16, 12)
    model.trunk.drop_schedule.drop_path_rate = 0.5

    def features():
        torch.manual_seed(1)
        return model.forward_features(images)

    def doubled(trunk, inputs, encoding):
        return encoding._replace(
            summary=2 * encoding.summary, tokens=encoding.tokens._replace(features=2 * encoding.tokens.features)
        )

    before = features()
    model.trunk.register_forward_hook(doubled)
    assert_near(features(), 2 * before)


@pytest.mark.parametrize("name", ["mamba", "vit", "retnet"])
@pytest.mark.parametrize("part", ["", "mixer", "mixer.in_proj", "norm"])
@torch.no_grad()
def test_a_stream_passes_through_hooks_as_a_whole_image_does(name, part):
    model, images, state = case(name)[0], torch.randn(2, 3, 20, 20), None
    model.set_input_size(20)
    before = model(images)
    for block in model.trunk.blocks:
        block.get_submodule(part).register_forward_hook(lambda module, inputs, output: output.roll(1, 2))
    for rows in images.split(8, 2):
        logits, state = model.step(rows, state)
    assert_near(logits, model(images))
    assert not torch.allclose(logits, before)


@pytest.mark.parametrize(
    ("name", "place", "new"),
    [
        ("TreeCrossAttention", "q", lambda: nn.Linear(16, 16)),
        ("TreeCrossAttention", "proj", lambda: nn.Linear(16, 16, bias=False)),
        ("DefocusMamba", "conv1d", lambda: nn.Conv1d(32, 32, 3, padding=4, dilation=2, groups=32)),
        ("DefocusMamba", "conv1d", lambda: nn.Conv1d(32, 32, 4, padding=3)),
        ("IndirectAttention", "proj", lambda: nn.Sequential(nn.Linear(16, 16), nn.Tanh())),
        ("bixt", "trunk.blocks.0.cross.attn.proj_drop", nn.Tanh),
        ("bixt", "trunk.blocks.0.cross.attn.attn_drop", nn.Tanh),
        ("mamba", "trunk.norm", nn.Identity),
        ("lspt", "trunk.vit.blocks.0.norm1", nn.Identity),
    ],
)
@torch.no_grad()
def test_a_replaced_module_is_used_as_it_is(name, place, new):
    model, answer = case(name)
    before = answer(model)
    model.set_submodule(place, new())
    found = answer(model)
    with every_module.register_module_forward_hook(lambda *_: None):  # Closes every fast path.
        assert_near(found, answer(model))
    assert not torch.allclose(found, before)


@torch.no_grad()
def test_a_replaced_module_gets_all_the_tokens_at_once(monkeypatch):
    class Centred(nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True)

    model, answer = case("bixt")
    for block in model.trunk.blocks:
        block.cross.norm_tokens = Centred()
    whole = answer(model)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 64)
    assert_near(answer(model), whole)


@pytest.mark.parametrize("name", ["bixt", "lspt", "TreeCrossAttention"])
@torch.no_grad()
def test_a_forward_that_is_patched_on_torchs_class_runs(name, monkeypatch):
    (model, answer), halved, forward = case(name), case(name)[0], nn.Linear.forward
    for layer in by_class(halved)[nn.Linear]:
        by_data(layer)
    wanted = answer(halved)
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: forward(layer, x / 2))
    assert_near(answer(model), wanted)
