import pytest
import torch
from torch.testing import assert_close

import foveal
from foveal.config import Optim
from foveal.engine.muon import Muon, orthogonalise
from foveal.engine.optimizers import create_optimizer, learning_rate


def test_warm_up_then_cosine():
    settings = Optim(warmup=0.2, warmup_lr=0.1, min_lr=0.2)
    assert [learning_rate(x, 1.0, settings) for x in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx([0.1, 0.55, 1, 0.6, 0.2])
    assert learning_rate(0, 1.0, Optim(warmup=0)) == 1


@pytest.mark.parametrize("shape", [(3, 16, 40), (3, 40, 16)])
def test_orthogonalising_brings_singular_values_near_one(shape):
    values = torch.linalg.svdvals(orthogonalise(torch.randn(shape) * 50))
    assert 0.6 < values.min() <= values.max() < 1.25


@pytest.mark.parametrize("orthogonal", [True, False])
def test_muon_steps_as_torchs_optimisers_do(orthogonal):
    ours, theirs = (torch.ones(2, 12, 20).unbind() for _ in range(2))
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": ours, "orthogonal": orthogonal, **options}]),
        torch.optim.Muon(theirs, adjust_lr_fn="match_rms_adamw", **options)
        if orthogonal
        else torch.optim.AdamW(theirs, betas=(0.9, 0.95), **options),
    ]
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn(12, 20)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours, theirs, rtol=0, atol=5e-4 if orthogonal else 1e-6)  # torch's orthogonalises in bfloat16.


@pytest.mark.parametrize("name", ["muon", "adamw", "lamb"])
def test_every_parameter_of_two_dimensions_decays(name):
    model = foveal.create_model("bixt")
    groups = create_optimizer(model, Optim(name=name)).param_groups
    decay = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    assert decay == {id(p): 0.05 if p.ndim > 1 else 0 for p in model.parameters()}
