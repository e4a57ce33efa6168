import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import foveal
from foveal.config import Policy
from foveal.errors import ConfigError, ModelError
from foveal.tasks.retrieval import retrieval_losses

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SMALL = {"context_dim": 3, "query_dim": 2, "out_dim": 4, "embed_dim": 16, "num_heads": 2, "depth": 2}
KINDS = [
    ("retreever", {}),
    ("retreever", {"encoder": "bixt", "num_latents": 4, "branching": 3}),
    ("retreever", {"encoder": "none", "aggregation": "mean", "distance_bias": True}),
    ("retreever", {"all_leaves": True}),
    ("cross_attention", {}),
    ("perceiver_io", {"num_latents": 4}),
]


def problem(length=13):
    where = {"coords": torch.randn(2, length, 2), "query_coords": torch.randn(2, 5, 2)}
    return torch.randn(2, length, 3), torch.randn(2, 5, 2), where


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_an_answer_depends_on_no_order_padding_or_other_query(name, options):
    model, (context, queries, where) = foveal.create_model(name, **SMALL, **options).eval(), problem()
    expected, order = model(context, queries, **where).out, torch.randperm(16)
    padded, coords = (F.pad(x, (0, 0, 0, 3), value=torch.nan)[:, order] for x in (context, where["coords"]))
    memory = model.build(padded, (order < 13).expand(2, -1), coords)
    assert_close(model.ask(queries[:, 3:], memory, where["query_coords"][:, 3:]), expected[:, 3:], **CLOSE)


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize("settings", [Policy(full_weight=1), Policy(gumbel=1.0)])
def test_every_trained_parameter_gets_a_gradient(name, options, settings):
    model, (context, queries, where) = foveal.create_model(name, **SMALL, **options), problem()
    answers = model(context, queries, **where, full=settings.full_weight > 0, gumbel=settings.gumbel)
    terms = retrieval_losses(answers, lambda out: out.square().mean(2), settings)
    assert list(terms) == (["task", "full", "policy"] if name == "retreever" and not settings.gumbel else ["task"])
    sum(terms.values()).backward()
    assert [key for key, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


def test_reading_all_leaves_is_full_cross_attention():
    tree = foveal.create_model("retreever", **SMALL, all_leaves=True, aggregation="mean").eval()
    full, (context, queries, _) = foveal.create_model("cross_attention", **SMALL), problem()
    full.load_state_dict(tree.state_dict())
    assert_close(tree(context, queries).out, full(context, queries).out, **CLOSE)
    assert_close(tree.train()(context, queries).sample.full, full(context, queries).out, **CLOSE)


def test_the_baselines_of_the_reward():
    model, (context, queries, _) = foveal.create_model("retreever", **SMALL), problem()
    answers, loss = model(context, queries), lambda out: out.square().mean(2)
    sample, reward = answers.sample, -loss(answers.out)
    for baseline, expected in {
        "none": foveal.nn.policy_loss(sample, reward, baseline=0),
        "mean": foveal.nn.policy_loss(sample, reward),
        "full": foveal.nn.policy_loss(sample, reward + loss(sample.full)),
    }.items():
        assert_close(
            retrieval_losses(answers, loss, Policy(baseline=baseline, policy_weight=2))["policy"], 2 * expected
        )


def test_the_policy_does_not_stall_on_a_small_copy_task():
    sizes = {"context_dim": 20, "query_dim": 16, "out_dim": 4, "embed_dim": 32, "num_heads": 2, "encoder": "none"}
    model, places = foveal.create_model("retreever", **sizes), torch.eye(16).expand(16, -1, -1) * 3
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)

    def attempt():
        digits = torch.randint(4, (16, 16))
        return model(torch.cat([F.one_hot(digits, 4) * 3, places], 2), places), digits.flip(1)

    for _ in range(120):
        answers, wanted = attempt()
        loss, right = (
            (lambda out, y=wanted: F.cross_entropy(out.mT, y, reduction="none")),
            (lambda out, y=wanted: out.argmax(2) == y),
        )
        optimizer.zero_grad()
        sum(retrieval_losses(answers, loss, Policy(1, 1, baseline="mean"), right).values()).backward()
        optimizer.step()
    model.eval()
    answers, wanted = attempt()
    assert (answers.out.argmax(2) == wanted).float().mean() > 0.9


def test_it_is_saved_and_loaded(tmp_path):
    model, (context, queries, _) = foveal.create_model("retreever", **SMALL, branching=3).eval(), problem()
    loaded = foveal.load(foveal.save(model, tmp_path), device="cpu")
    assert torch.equal(loaded.model(context, queries).out, model(context, queries).out)
    with pytest.raises(ModelError, match="no columns"):
        loaded.predict("queries.csv")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("retreever", {"branchng": 3}, "Did you mean branching"),
        ("retreever", {"depth": 0}, "above 0"),
        ("retreever", {"encoder": "bixt", "depth": 1}, "depth 2 or more"),
        ("perceiver_io", {"branching": 2}, "no option of perceiver_io"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ConfigError, match=message):
        foveal.create_model(name, **options)
