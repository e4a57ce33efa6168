"""Every image model compiles as one graph, under the backend auto, and stays compiled while it trains."""

import pytest
import torch
from conftest import assert_near
from image_models import MODELS, flat, inputs_for, model_named
from other_models import THOROUGH


@pytest.fixture
def compiled():
    """Compiles a model, and lists the graphs that this takes."""
    graphs = []

    def compile(model):
        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        return torch.compile(model, fullgraph=True, backend=backend), graphs

    yield compile
    torch.compiler.reset()


def step(model, inputs):
    torch.manual_seed(1)
    model.zero_grad()
    (outputs := flat(model(*inputs))).square().mean().backward()
    return torch.cat([outputs.flatten(), *(x.grad.flatten() for x in model.parameters() if x.grad is not None)])


# Their parts are compiled in other cases of this file.
REPEATS = "transformer", "kmeans", "vpt_shallow", "linear", "finetune", "linear_head", "mamba_pyramid", "vit_dense"


@pytest.mark.parametrize("name", [x for x in MODELS if x != "retnet" and (THOROUGH or x not in REPEATS)])
def test_training_compiles_once_and_agrees(name, compiled):
    model, inputs = model_named(name).train(), inputs_for(name)
    fast, graphs = compiled(model)
    for progress in (0.2, 0.5, 0.9):
        getattr(model, "set_progress", float)(progress)
        assert_near(step(fast, inputs), step(model, inputs))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["bixt", "mamba", "vit", "retnet", "kmeans", "gapt", "linear_head"])
@torch.no_grad()
def test_inference_compiles_and_agrees(name, compiled):
    model, inputs = model_named(name).eval(), inputs_for(name)
    if name in ("mamba", "vit"):  # The second block is there for drop path.
        model.trunk.blocks = model.trunk.blocks[:1]
    assert_near(flat(compiled(model)[0](*inputs)), flat(model(*inputs)))


def test_dropped_tokens_follow_their_schedule_in_a_few_stages(compiled):
    model, inputs = model_named("retnet").train(), inputs_for("retnet")
    fast, graphs = compiled(model)
    for progress in (0.7, 0.75, 0.8, 0.9, 0.95, 1.0):
        model.set_progress(progress)
        found = step(fast, inputs)
    assert_near(found, step(model, inputs))
    assert len(graphs) == 2


def test_a_frozen_backbone_compiles_with_checkpointing():
    model, inputs = model_named("vpt_shallow"), inputs_for("vpt_shallow")
    model.set_grad_checkpointing()
    assert_near(step(torch.compile(model, fullgraph=True, backend="aot_eager"), inputs), step(model, inputs))
