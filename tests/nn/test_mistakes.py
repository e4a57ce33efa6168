"""A model builder's ordinary mistakes. Each works, or gets our error."""

import copy
import inspect
import math
import pickle

import image_models
import other_models
import pytest
import torch
from conftest import assert_near
from other_models import floats
from torch.overrides import TorchFunctionMode

import foveal
from foveal import nn
from foveal.bench.bench import bench
from foveal.errors import ConfigError
from foveal.models import registry
from foveal.types import Encoding, Tokens

LAYERS = {
    "bixt": (nn.BiCrossAttention, {"dim": 8, "num_heads": 2}),
    "tree": (nn.TreeCrossAttention, {"dim": 8, "num_heads": 2}),
    "mamba": (nn.DefocusMamba, {"dim": 8}),
    "attention": (nn.DefocusAttention, {"dim": 8, "num_heads": 2}),
    "retention": (nn.DefocusRetention, {"dim": 8, "num_heads": 2}),
    "indirect": (nn.IndirectAttention, {"dim": 8, "num_heads": 2}),
    "decoder": (nn.IndirectDecoder, {"dim": 8, "num_heads": 2, "num_queries": 2, "depth": 2}),
}
SIGNED = {"init_values", "gate_init"}


class NothingLarge(TorchFunctionMode):
    """A refusal must come before the memory is asked for."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn):
            assert math.prod(args if isinstance(args[0], int) else args[0]) < 10**7
        return func(*args, **kwargs or {})


def layer(name, **options):
    return LAYERS[name][0](**LAYERS[name][1] | options)


def wrong_values(name, value):
    if isinstance(value, bool) or name == "detach":
        return [1, "no"]
    return [True, "many", float("nan"), [[1]], *([] if name in SIGNED else [-1, 10**9])]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_names_its_mistaken_option(name):
    for option, parameter in inspect.signature(LAYERS[name][0]).parameters.items():
        for value in ["gpu"] if option == "device" else wrong_values(option, parameter.default):
            with pytest.raises(ConfigError, match=option), NothingLarge():
                layer(name, **{option: value})
    with pytest.raises(ConfigError, match="Did you mean dim"):
        layer(name, dims=8)


@pytest.mark.parametrize(
    ("name", "fixed"),
    [
        *((name, {}) for name in ("bixt", "perceiver", "defocus_mamba", "defocus_vit", "retreever", "bixt_causal")),
        ("bixt", {"kind": "clouds"}),
        ("bixt", {"kind": "text"}),
        ("defocus_retnet", {"kind": "series", "task": "segment"}),
        ("bixt", {"task": "segment"}),
        *((name, {"backbone": image_models.backbone()}) for name in ("lspt", "gapt")),
        ("iadetr", {"backbone": other_models.owl_eye()}),
    ],
)
def test_a_model_names_its_mistaken_option(name, fixed):
    described = foveal.create_model(name, **fixed).describe()
    options = described.get("options", described) | ({} if name in ("iadetr", "retreever") else {"num_classes": 1})
    for option, default in options.items():
        for value in wrong_values(option, default):
            with pytest.raises(ConfigError, match=option), NothingLarge():
                foveal.create_model(name, **fixed, **{option: value})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bixt", {"embed_dim": 8192, "depth": 100}, "billion weights.*depth 100, embed_dim 8192"),
        ("bixt", {"embed_dim": 8192, "num_classes": 10**6}, "billion weights"),
        ("bixt", {"tokenizer": "patch", "stride": 60_000}, "billion weights"),
        ("bixt_lra", {"embed_dim": 1024, "length": 10**7}, "billion weights"),
        ("defocus_vit", {"pos_embed": True, "img_size": 8192, "patch_size": 1}, "billion weights"),
        ("perceiver", {"depth": 500, "self_depth": 500}, "250,500 layers"),
        ("defocus_vit", {"stride": 4, "patch_size": 8}, "Give only one"),
        ("retreever", {"num_classes": 3, "out_dim": 4}, "Give only one"),
        ("retreever", {"task": "segment"}, "no image trunk"),
        ("bixt", {"pretrained": "no"}, "pretrained must be"),
        (None, {}, "name must be text"),
    ],
)
def test_options_that_do_not_go_together(name, options, message):
    with pytest.raises(ConfigError, match=message), NothingLarge():
        foveal.create_model(name, **options)


def calls():
    """Each public way in, with arguments that are right."""
    x, y, mask = torch.randn(2, 6, 8), torch.randn(2, 3, 8), other_models.mask_of(6)
    tree, near, images = layer("tree"), layer("tree", distance_bias=True), torch.randn(2, 3, 16, 16)
    memory, coords = tree.build(x), torch.rand(2, 6, 2)
    yield layer("bixt"), (y, x, mask)
    yield near.build, (x, mask, coords)
    yield lambda x, coords: near.attention_maps(x, x, coords=coords), (x, coords)
    yield tree, (y, memory)
    yield tree.sample, (y, memory)
    yield tree.append, (memory, x, mask)
    sample = tree.sample(x, memory)
    yield lambda *given: nn.policy_loss(*given[:2], mask=given[2]), (sample, torch.rand(2, 6), mask)
    for name in ("mamba", "attention", "retention"):
        yield layer(name), (x, mask, torch.arange(6))
        yield layer(name).attention_maps, (x, mask)
        yield (mixer := layer(name)).step, (x, mixer.step(x)[1])
    yield layer("indirect"), (y, x, x, mask, mask, torch.randn(3, 6), torch.randn(3, 6))
    yield layer("decoder"), (x, x, mask, mask, torch.arange(2))
    for name in ("bixt", "mamba", "lspt", "pyramid", "dense"):
        yield image_models.MODELS[name]().eval(), (images,)
    for model in (image_models.MODELS[name]().eval() for name in ("bixt", "mamba", "lspt")):
        yield model.forward_head, (model.forward_features(images),)
        yield model.attention_maps, (images,)
    model = image_models.MODELS["retnet"]().eval()
    yield model.step, (images, model.feed(images))
    for name in ("hierarchy", "series", "arena", "causal_pairs", "retreever", "perceiver_io"):
        model, inputs = other_models.MODELS[name]()
        yield model.eval(), inputs


def spoilt(x):
    if not torch.is_tensor(x):
        return {"tuple": (1, 2), "text": "x"}
    kinds = {"double": x.double(), "int": x.int(), "bool": x.bool(), "meta": x.to("meta")}
    shapes = {"unbatched": x[0], "deeper": x[None], "batch": torch.cat([x, x[:1]]), "narrow": x[..., :-1]}
    return (
        kinds | shapes | {"list": x.tolist(), "array": x.detach().numpy(), "empty": x[:, :0] if x.ndim > 1 else x[:0]}
    )


@torch.no_grad()
def test_a_mistaken_tensor_works_or_gets_our_error():
    faults = []
    for number, (call, given) in enumerate(calls()):
        call(*given)
        for index, right in enumerate(given):
            for fault, wrong in spoilt(right).items():
                try:
                    call(*given[:index], wrong, *given[index + 1 :])
                except ConfigError:
                    pass
                except Exception as error:
                    if "Cannot copy out of meta" not in str(error):  # From a real device, that copy works.
                        faults.append(f"call {number}, argument {index}, {fault}: {error!r:.100}")
    assert not faults, "\n".join(faults)


MODELS = {
    **{
        name: lambda name=name: (image_models.model_named(name), image_models.inputs_for(name))
        for name in image_models.MODELS
    },
    **{f"{name} ": lambda name=name: other_models.case(name) for name in other_models.MODELS},
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_used_model_can_be_copied_and_pickled_and_takes_an_empty_batch(name):
    model, inputs = MODELS[name]()
    torch.manual_seed(0)
    wanted = floats(model.eval()(*inputs))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.manual_seed(0)
        assert_near(floats(other(*inputs)), wanted, 1e-6)
    if torch.is_tensor(inputs[0]):  # The others' forward is not public.
        assert not floats(model(*(x if x is None else x[:0] for x in inputs))).numel()


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("mamba", {"state_size": 4}),
        ("mamba", {"conv_kernel": 2}),
        ("attention", {"num_heads": 1}),
        ("attention", {"decay": "none"}),
        ("retention", {"num_heads": 1}),
    ],
)
def test_a_state_from_another_layer(name, other):
    x = torch.randn(2, 6, 8)
    with pytest.raises(ConfigError, match="a layer of other sizes"):
        layer(name).step(x, layer(name, **other).step(x)[1])


def test_what_would_give_a_wrong_result_is_refused():
    x, (text, (ids, mask)) = torch.randn(2, 6, 8), other_models.MODELS["arena"]()
    queries, (context, asked, _) = other_models.query_model("retreever", context_dim=16)
    trunk = image_models.MODELS["bixt"]().trunk
    for call, message in [
        (lambda: layer("attention")(x, positions=torch.arange(6).flip(0)), "positions must rise"),
        (lambda: text(ids, ~mask), "padding must come last"),
        (lambda: text(ids - 300), "from 0 to 255"),
        (lambda: image_models.adapted("linear")(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)), "floating-point"),
        (lambda: queries.ask(asked, context.repeat(1, 1, 8)), "model.build"),
        (lambda: layer("indirect")(x, x, x, offsets=torch.ones(6, 6, dtype=torch.bool)), "A mask goes in key_mask"),
        (lambda: layer("indirect")(x, x, x, value_mask=mask), "value_mask must be"),
        (lambda: image_models.MODELS["mamba"]().set_progress(float("nan")), "must be a number"),
        (lambda: trunk(x), "takes foveal.types.Tokens"),
        (lambda: trunk(Tokens(x.repeat(1, 1, 2), grid=(2, 2))), "there are 6 tokens"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()


class Plain(torch.nn.Module):
    def __init__(self, embed_dim, wrapped, **ignored):
        super().__init__()
        self.wrapped = wrapped

    def forward(self, tokens):
        return Encoding(tokens.features, tokens) if self.wrapped else tokens.features


def test_a_mistaken_trunk():
    for trunk in (Plain(8, True), "bixt", torch.nn.Linear):
        with pytest.raises(ConfigError, match="with the parameter embed_dim"):
            foveal.register_trunk("plain", trunk)
    foveal.register_trunk("plain", Plain)
    try:
        with pytest.raises(ConfigError, match="wrapped has no default"):
            foveal.create_model("plain")
        with pytest.raises(ConfigError, match=r"must return foveal\.types\.Encoding"):
            foveal.create_model("plain", wrapped=False)(torch.randn(2, 3, 16, 16))
        with pytest.raises(ConfigError, match="needs a list `blocks`"):
            foveal.create_model("plain", wrapped=True).forward_intermediates(torch.randn(2, 3, 16, 16))
    finally:
        del registry.MODELS["plain"], registry.TRUNKS["plain"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"image_size": 10**12}, "8,192"), ({"batch_size": 10**9}, "batch_size"), ({"model": "retreever"}, "no image")],
)
def test_a_mistaken_bench(options, message):
    with pytest.raises(ConfigError, match=message):
        bench(**options)
