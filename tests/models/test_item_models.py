import pytest
import torch
from conftest import assert_near, randomised
from item_models import CASES, LENGTHS, ragged, small

import foveal
from foveal.bench.costs import macs_of
from foveal.errors import ConfigError
from foveal.models.items.catalogue import ITEM_MODELS
from foveal.models.items.convolutions import MaskedBatchNorm
from foveal.models.items.grouping import AffineGrouping
from foveal.models.items.neighbours import farthest, nearest
from foveal.types import Tokens


@pytest.mark.parametrize(("name", "kind", "task", "options"), CASES)
def test_a_prediction_depends_on_neither_its_batch_nor_its_padding(name, kind, task, options):
    model, (values, mask, times) = randomised(small(name, kind, task, **options)), ragged(kind)
    logits = model(values, mask, times)
    (logits[mask] if task == "segment" else logits).square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    with torch.no_grad():
        together = model.eval()(values, mask, times)
        for row, length in enumerate(LENGTHS):
            alone = model(values[row, None, :length], None, None if times is None else times[row, None, :length])[0]
            assert_near(together[row, :length] if task == "segment" else together[row], alone)
    assert float(together[0].flatten()[:4].sub(together[4].flatten()[:4]).abs().max()) > 1e-3


@pytest.mark.parametrize(("name", "kind", "task", "options"), CASES)
def test_a_model_trains_in_mixed_precision_with_checkpointing(name, kind, task, options):
    model, (values, mask, times) = small(name, kind, task, **options), ragged(kind)
    model.set_grad_checkpointing()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(values, mask, times)
    (logits[mask] if task == "segment" else logits).float().square().sum().backward()
    first = next(model.tokenizer.parameters()).grad
    assert first.isfinite().all()
    assert first.any()


@pytest.mark.parametrize("grouping", ["none", "local", "hierarchical"])
def test_the_order_of_points_does_not_matter(grouping):
    points, order = torch.randn(2, 50, 6), torch.randperm(50)
    whole, each = (
        randomised(small("bixt", "clouds", task, grouping=grouping, in_chans=6)).eval()
        for task in ("classify", "segment")
    )
    assert_near(whole(points[:, order]), whole(points))
    assert_near(each(points[:, order]), each(points)[:, order])


def test_grouping_is_the_formula_with_every_neighbour_written_out():
    step, mask = randomised(AffineGrouping(8)).double(), torch.arange(20) < torch.tensor([[20], [3]])
    points = Tokens(torch.randn(2, 20, 8).double().requires_grad_(), mask, torch.randn(2, 20, 3))
    found = step(points, points, *nearest(points.coords, points.coords, mask, 5, stable=True))
    for row, length in enumerate((20, 3)):
        x, places = points.features[row, :length], points.coords[row, :length]
        f = step.norm(x)
        differences = f[torch.cdist(places, places).topk(min(5, length), largest=False).indices] - f[:, None]
        scaled = step.alpha * differences / (differences.square().mean().sqrt() + 1e-5) + step.beta
        wanted = x + step.proj((step.differences(scaled) + step.centre(f)[:, None]).relu().amax(1))
        assert_near(found[row, :length], wanted)
        gradients = (
            torch.autograd.grad(y.sin().sum(), points.features, retain_graph=True)[0]
            for y in (found[row, :length], wanted)
        )
        assert_near(*gradients)


def test_each_sampled_point_is_the_farthest_from_those_before():
    points = torch.randn(1, 40, 3)
    chosen, distances = farthest(points, None, 20)[0], torch.cdist(points[0], points[0])
    assert chosen[0] == points[0].norm(dim=1).argmax()
    assert all(chosen[i] == distances[chosen[:i]].amin(0).argmax() for i in range(1, 20))


def test_ties_between_neighbours_fall_alike_with_any_padding():
    grid = torch.cartesian_prod(*[torch.arange(4.0)] * 3)[None]
    wanted = torch.cdist(grid, grid).square().round().argsort(dim=2, stable=True)[..., :5]
    padded, mask = torch.cat([grid, grid], 1), torch.arange(128)[None] < 64
    assert nearest(grid, padded, mask, 5, stable=True)[0].equal(wanted)


def test_a_cloud_of_one_repeated_point_gives_finite_gradients():
    model = small("bixt", "clouds", "segment")
    model(torch.zeros(2, 9, 3)).square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_padding_stays_out_of_the_batch_statistics():
    x, mask, ours, stock = (
        torch.randn(3, 50, 4) * 3 + 1,
        torch.rand(3, 50) < 0.6,
        MaskedBatchNorm(4),
        torch.nn.BatchNorm1d(4),
    )
    assert_near(ours(x.where(mask[..., None], 99), mask)[mask], stock(x[mask]))
    assert_near(ours.running_mean, stock.running_mean)
    assert_near(ours.running_var, stock.running_var, 0.01)


def test_the_causal_model_labels_a_time_point_from_the_past_alone():
    model = randomised(small("bixt_causal", "series", "segment", causal="token", group_size=4)).eval()
    reach = torch.autograd.functional.jacobian(lambda x: model(x)[0].sum(1), torch.randn(1, 14, 3)).abs().sum((1, 3))
    assert not reach.triu(1).any()
    assert (reach > 0).equal(torch.ones(14, 14, dtype=torch.bool).tril())


def test_a_pair_shares_one_encoder_and_each_text_has_its_own_padding():
    model, ids = randomised(small("bixt_lra", "text", pair=True)).eval(), torch.randint(256, (2, 2, 30))
    mask = torch.arange(30) < torch.tensor([[30, 4], [9, 9]])[..., None]
    a, b = (
        model.head.norm(model.trunk(model.tokenizer(x[None], None, None)).pooled) for x in (ids[0, 0], ids[0, 1, :4])
    )
    assert_near(model(ids, mask)[:1], model.head.fc(model.head.hidden(torch.cat([a, b, a * b, a - b], 1))))


def test_the_arenas_sizes_cost_what_the_paper_counts():
    ids, models = (
        torch.zeros(1, 2048, dtype=torch.long),
        [foveal.create_model(f"{name}_lra", num_classes=10) for name in ("bixt", "transformer")],
    )
    ours, peer = (macs_of(lambda model=model: model(ids)) / 1e6 for model in models)
    assert ours + 3 * 5 * 2048 * 64 / 1e6 == pytest.approx(103, abs=1.5)  # The paper adds 5 for each normed number.
    assert peer == pytest.approx(134 + 1074, abs=1)


@pytest.mark.parametrize("name", ITEM_MODELS)
def test_a_named_model_is_saved_and_loaded(name, tmp_path):
    model = randomised(foveal.create_model(name, num_classes=3, depth=2)).eval()
    inputs = {"text": torch.randint(256, (1, 20)), "series": torch.randn(1, 20, 1), "clouds": torch.randn(1, 20, 3)}
    loaded = foveal.load(foveal.save(model, tmp_path, classes=["a", "b", "c"]), device="cpu")
    assert loaded.model(inputs[model.kind]).equal(model(inputs[model.kind]))
    given = "some text" if model.kind == "text" else inputs[model.kind][0].numpy()
    assert loaded.predict(given)[0]["label"] in "abc"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("defocus_mamba", {"kind": "clouds"}, "points have no order"),
        ("perceiver", {"kind": "series", "task": "segment"}, "never updates its tokens"),
        ("perceiver", {"task": "segment"}, "never updates its tokens"),
        ("lspt", {"kind": "series"}, "a model of images"),
        ("bixt_lra", {"kind": "clouds"}, "reads text, not clouds"),
        ("bixt_lra", {"kind": "images"}, "reads text, not images"),
        ("bixt", {"kind": "text", "task": "segment"}, "one label as a whole"),
        ("bixt", {"kind": "clouds", "task": "segment", "head": "tree"}, "must be linear"),
        ("bixt", {"kind": "series", "task": "segment", "stride": 2}, "a token for each"),
        ("bixt", {"kind": "series", "grouping": "local"}, "no option of bixt named 'grouping'"),
        ("bixt", {"kind": "series", "pair": True}, "pair is for texts"),
        ("bixt", {"kind": "series", "filters": 0}, "filters must be above 0"),
        ("bixt", {"kind": "sound"}, "kind must be one of"),
    ],
)
def test_what_makes_no_sense_is_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        foveal.create_model(name, **options)
