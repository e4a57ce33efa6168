"""Unix times and map coordinates keep their precision."""

import copy
from fractions import Fraction

import numpy as np
import pytest
import torch
from conftest import assert_near, randomised
from interruptions import calls_of
from other_models import FILTERS, item

import foveal
from foveal.nn import DefocusAttention, DefocusMamba, DefocusRetention, TreeCrossAttention, TreeMemory
from foveal.nn.positions import phases

pytestmark = pytest.mark.usefixtures("no_charts")

SECONDS, NANOSECONDS = 1_700_000_000, 1_700_000_000_123_456_789
ORIGINS = [(SECONDS, torch.float64), (SECONDS, torch.int64), (SECONDS, torch.int32), (NANOSECONDS, torch.int64)]
ORIGINS += [(-NANOSECONDS, torch.int64)]
RELATIVE = [DefocusAttention, DefocusRetention]


def steps(length=20):
    return torch.randint(1, 4, (length,)).cumsum(0)


@pytest.mark.parametrize("start", [0, SECONDS, NANOSECONDS, -NANOSECONDS, 2**42 - 2])
def test_phases_are_those_of_exact_arithmetic(start):
    rate, positions = torch.tensor(0.7, dtype=torch.float64), torch.arange(4) + start
    turns = [float(Fraction(float(rate / (2 * np.pi))) * position % 1) for position in positions.tolist()]
    wanted = 2 * np.pi * torch.tensor(turns, dtype=torch.float64)
    assert_near((phases(positions, rate, torch.float64) - wanted).div(2).sin(), torch.zeros(4), 1e-8)


@pytest.mark.parametrize(("origin", "dtype"), ORIGINS)
@pytest.mark.parametrize("kind", RELATIVE)
def test_attention_and_retention_and_their_gradients_ignore_the_origin(kind, origin, dtype):
    layer, x, positions = randomised(kind(8, 2)), torch.randn(2, 20, 8), steps()
    mask = torch.rand(2, 20) > torch.tensor([[0.0], [0.4]])
    mask[1, 0] = False

    def results(positions):
        y = layer(x, mask, positions)
        return y, layer.attention_maps(x, mask, positions), *torch.autograd.grad(y.square().sum(), layer.freq)

    for found, wanted in zip(results((positions + origin).to(dtype)), results(positions), strict=True):
        assert_near(found, wanted)


@pytest.mark.parametrize(
    "make", [lambda: DefocusAttention(8, 2), lambda: DefocusRetention(8, 2), lambda: DefocusMamba(8)]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@torch.no_grad()
def test_a_years_pause_does_not_blur_the_seconds_after_it(make, dtype):
    layer, x = randomised(make()), torch.randn(1, 20, 8)
    positions = (SECONDS + steps() + (torch.arange(20) > 4) * 31_536_000).to(dtype)
    found = layer(x, positions=positions)
    assert_near(found, copy.deepcopy(layer).double()(x.double(), positions=positions.double()))
    assert not torch.allclose(found, layer(x, positions=positions + (torch.arange(20) > 12)), atol=1e-4)


@torch.no_grad()
def test_a_stream_keeps_counting_past_what_float32_can():
    layer, x = randomised(DefocusRetention(8, 2)), torch.randn(1, 6, 8)
    late = layer.step(x[:, :0])[1]._replace(position=2**31)
    assert_near(layer.step(x, late)[0], layer(x))


@pytest.mark.parametrize(("origin", "dtype"), ORIGINS[:4])
@pytest.mark.parametrize("options", [{"task": "classify", "position": True}, {"task": "segment", "position": False}])
@torch.no_grad()
def test_a_series_model_reads_every_unit_of_time(origin, dtype, options):
    model, (values, mask) = item("bixt", "series", **FILTERS | options)
    model, times = randomised(model).eval(), (steps(14) + origin).to(dtype).expand(2, -1)
    found = model(values, mask, times)
    assert not torch.allclose(found, model(values, mask, times + 1), atol=1e-4)
    assert_near(found, model.double()(values.double(), mask, times.long()))


@pytest.mark.parametrize(("origin", "dtype"), [*ORIGINS, (5_400_000, torch.float64)])
@pytest.mark.parametrize("axes", [1, 2])
@torch.no_grad()
def test_a_tree_ignores_the_origin_of_its_coordinates(origin, dtype, axes, tmp_path):
    tree, x = randomised(TreeCrossAttention(8, 2, distance_bias=True)), torch.randn(2, 30, 8)
    coords, mask = torch.rand(2, 30, axes).argsort(1), torch.rand(2, 30) > 0.2
    mask[:, 0] = False
    far = (coords + origin).to(dtype)
    tree.build(x, mask, far).save(tmp_path / "memory")
    found = tree(x, TreeMemory.load(tmp_path / "memory"), coords=far)
    assert_near(found, tree(x, tree.build(x, mask, coords.float()), coords=coords))


def test_a_tree_tells_neighbours_apart_in_clusters_that_lie_far_apart(tmp_path):
    tree, x = randomised(TreeCrossAttention(8, 2, distance_bias=True)), torch.randn(1, 32, 8)
    times = (SECONDS + steps(32) + (torch.arange(32) > 15) * 315_360_000)[None, :, None]
    tree.build(x, coords=times).save(tmp_path / "memory")
    memory, wide = TreeMemory.load(tmp_path / "memory"), copy.deepcopy(tree).double()
    wide_memory = wide.build(x.double(), coords=times)
    assert_near(tree(x, memory, coords=times), wide(x.double(), wide_memory, coords=times))
    assert_near(tree.full(x, memory, coords=times), wide.full(x.double(), wide_memory, coords=times))


@torch.no_grad()
def test_grouping_finds_the_same_neighbours_far_from_the_origin():
    model, (points, mask) = item("bixt", "clouds", grouping="local", neighbours=3)
    tokens = randomised(model).eval().tokens(points, mask, None)
    far = tokens._replace(coords=tokens.coords.double() + 5_400_000)
    assert_near(model.trunk(far).summary, model.trunk(tokens).summary)


@pytest.mark.parametrize("suffix", [".csv", ".ts"])
def test_a_track_in_nanoseconds_and_utm_reaches_the_model_unrounded(tmp_path, suffix):
    offsets = np.array([0, 100, 200, 350, 450, 10**12, 10**12 + 100, 10**12 + 200])
    north = np.arange(8) * 0.01

    def track(name):
        pairs = [(NANOSECONDS + int(t), f"{5_400_000 + x:.2f}") for t, x in zip(offsets, north, strict=True)][name:]
        if suffix == ".ts":
            return ",".join(f"({time},{value})" for time, value in pairs) + f":{'xy'[name % 2]}\n"
        return "".join(f"{name},{time},{value},{'xy'[name % 2]}\n" for time, value in pairs)

    header = "@timeStamps true\n@classLabel true x y\n@data\n" if suffix == ".ts" else "id,time,north,label\n"
    for name, count in (("tracks", 4), ("new", 1)):
        (tmp_path / f"{name}{suffix}").write_text(header + "".join(map(track, range(count))), encoding="utf-8")
    options = {"epochs": 1, "arch": {"embed_dim": 16, "depth": 1}, "device": "cpu", "quiet": True}
    predictor = foveal.load(foveal.train(tmp_path / f"tracks{suffix}", out=tmp_path / "run", **options), device="cpu")
    with calls_of(predictor.model) as calls:
        predictor.predict(tmp_path / f"new{suffix}")
    ((values, _, times),) = calls
    np.testing.assert_allclose(times[0], offsets / 100, rtol=0, atol=1e-3)
    steps = values[0, :, 0].diff()  # A centimetre each, which is about half a standard deviation.
    np.testing.assert_allclose(steps, steps[0], atol=1e-4)
    assert 0.4 < steps[0] < 0.8
    assert abs(values[0, :, 0].mean()) < 1


def test_a_tables_model_tells_seconds_apart_in_bursts_that_lie_years_apart(tmp_path):
    times = (SECONDS + np.arange(4)[:, None] * 10**8 + np.arange(15)).ravel()
    rows = "".join(f"{time},{np.sin(time):.4f}\n" for time in times)
    (tmp_path / "bursts.csv").write_text(f"t,level\n{rows}", encoding="utf-8")
    settings = {
        "target": "level",
        "coords": ["t"],
        "epochs": 1,
        "batch_size": 2,
        "arch": {"embed_dim": 16},
        "device": "cpu",
    }
    predictor = foveal.load(
        foveal.train(tmp_path / "bursts.csv", out=tmp_path / "model", quiet=True, **settings).folder
    )
    randomised(predictor.model)
    asked = times[-6:] + 0.25
    means = [row["mean"] for row in predictor.predict({"t": asked})]
    assert len(set(means)) == len(asked)
    foveal.export(predictor, out=tmp_path / "model.pt2", include_rows=True)
    exported = torch.export.load(tmp_path / "model.pt2").module()(torch.from_numpy(asked)[:, None])[0]
    np.testing.assert_allclose(exported.detach(), means, atol=1e-4)
