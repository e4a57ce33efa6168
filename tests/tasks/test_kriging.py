"""The default model of tables: its estimates, where it is validated, and its intervals."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from run_folders import without_charts
from scipy import stats
from scipy.spatial import KDTree
from tiny_fields import ROLES, field, write

import foveal
from foveal.data.modalities.tables.points import Scaling
from foveal.errors import ConfigError
from foveal.tasks.regress.estimates import Estimates, calibration, score

QUICK = {"device": "cpu", "quiet": True, "epochs": 2}
pytestmark = pytest.mark.usefixtures("no_charts")


def trained(table, out, **options):
    run = foveal.train(table, out=out, **ROLES | QUICK | options)
    return run, foveal.load(run, device="cpu")


def estimates(predictor, table, **options):
    return pd.DataFrame(predictor.predict(table, **options))


def rough(x, y, seed=0):
    """A random field with waves of every length, like a landscape."""
    random = np.random.default_rng(seed)
    lengths, angles, phases = np.geomspace(3, 200, 150), *random.uniform(0, 2 * np.pi, (2, 150))
    along = np.outer(x, np.cos(angles)) + np.outer(y, np.sin(angles))
    return np.sin(2 * np.pi * along / lengths + phases) @ lengths**0.4


@pytest.fixture(scope="module")
def clouded(tmp_path_factory):
    """A grid with round holes. It is trained on without the rows in them."""
    table = pd.DataFrame(np.indices((80, 80)).reshape(2, -1).T, columns=["x", "y"], dtype=float)
    table["zinc"] = rough(table.x, table.y)
    hidden = KDTree(np.random.default_rng(1).uniform(5, 75, (14, 2))).query(table[["x", "y"]])[0] < 7
    with without_charts():
        return *trained(table[~hidden], tmp_path_factory.mktemp("runs") / "a"), table[~hidden], table[hidden]


def test_validation_tells_what_happens_in_the_gaps(clouded):
    run, predictor, _, hidden = clouded
    promised, found = run.scores["val"], predictor.evaluate(hidden, quiet=True)
    assert promised["rmse"] == pytest.approx(found["rmse"], rel=0.25)
    assert 0.78 < found["coverage_90"] < 0.96
    assert promised["rmse"] < 0.9 * run.neighbours["val"]
    near, *_, far = found["by_distance"]
    assert (round(near["nearest"], 6), far["farthest"] > 6, far["rmse"] > 1.5 * near["rmse"]) == (1, True, True)
    assert min(near["coverage_90"], far["coverage_90"]) > 0.75
    assert sum(band["count"] for band in found["by_distance"]) == len(hidden)


def test_the_validation_rows_are_scored_again_as_they_were(clouded):
    run, predictor, known, _ = clouded
    assert predictor.evaluate(known, quiet=True) == {
        "split": "val",
        "skipped": 0,
        "seen_in_training": 0,
        **run.scores["val"],
    }


def test_the_reference_and_an_export_give_the_same_on_a_grid(clouded, tmp_path):
    _, predictor, _, hidden = clouded
    wanted = estimates(predictor, hidden[::4])[["mean", "std"]].to_numpy().T
    with foveal.use_backend("reference"):
        np.testing.assert_allclose(estimates(predictor, hidden[::4])[["mean", "std"]].T, wanted, atol=0.01)
    (file,) = foveal.export(predictor, out=tmp_path / "model.onnx", include_rows=True)
    found = onnxruntime.InferenceSession(file.path).run(None, {"coords": hidden[["x", "y"]][::4].to_numpy()})
    np.testing.assert_allclose(found, wanted, atol=0.01)


@pytest.mark.parametrize("given", ["queries", "test rows"])
def test_given_places_decide_the_distances(tmp_path, given):
    table = pd.DataFrame(field(900))
    outside = pd.DataFrame({"x": 180_640 + np.arange(30.0), "y": 330_300, "zinc": 500})
    usual, _ = trained(table, tmp_path / "usual", epochs=1)
    if given == "queries":
        run, _ = trained(table, tmp_path / "far", **{"table.queries": write(tmp_path / "q.csv", outside[["y", "x"]])})
    else:
        run, _ = trained(pd.concat([table, outside.assign(split="test")]), tmp_path / "far", epochs=1)
    assert run.scores["val"]["count"] == usual.scores["val"]["count"] == 180
    assert run.scores["val"]["by_distance"][-1]["farthest"] > 50 > usual.scores["val"]["by_distance"][-1]["farthest"]


def test_it_comes_close_to_the_noise_and_explains_itself(tmp_path):
    _, predictor = trained(field(400), tmp_path)
    scores = predictor.evaluate(field(500, seed=1), quiet=True)
    assert (10 < scores["rmse"] < 13, 0.83 < scores["coverage_90"] < 0.96) == (True, True)
    assert predictor.explain({"x": 180_300, "y": 330_300}).width > 700
    with pytest.warns(UserWarning, match="well outside"):
        far = estimates(predictor, {"x": [183_000, 1e60, -1e60], "y": [330_300, 330_300, 1e60]})
    assert (far["std"] > 0.99 * field(400)["zinc"].std()).all()
    assert (abs(far["mean"] - 500) < 20).all()


def test_noise_is_not_learnt_from_copies(tmp_path):
    table = {
        name: np.tile(x, 2) for name, x in (field(300) | {"zinc": np.random.default_rng(1).normal(size=300)}).items()
    }
    trained(table, tmp_path, epochs=4)
    assert (
        json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["train_loss"] > 1.3
    )  # The entropy is 1.42.


def test_a_direction_and_an_odd_unit_are_learnt(tmp_path):
    def streaks(count, seed):
        x, y = np.random.default_rng(seed).uniform(0, 1, (2, count))
        return {"x": x, "y": y * 5, "zinc": np.sin(60 * x + 3 * y)}

    run, predictor = trained(streaks(500, 0), tmp_path)
    assert predictor.evaluate(streaks(300, 1), quiet=True)["rmse"] < 0.2 * run.neighbours["val"]


def test_features_make_a_trend(tmp_path):
    random, table = np.random.default_rng(0), field(500)
    table |= {"depth": random.normal(size=500), "soil": random.choice(["clay", "sand"], 500)}
    table["zinc"] += 80 * table["depth"] + 150 * (table["soil"] == "clay")
    run, predictor = trained(table, tmp_path, features="depth,soil")
    assert run.scores["val"]["rmse"] < 30 < 100 < run.neighbours["val"]
    with pytest.warns(UserWarning, match="line 2: 'depth' is far outside"):
        stds = estimates(predictor, {"x": [180_300] * 2, "y": [330_300] * 2, "depth": [0, 500], "soil": ["clay"] * 2})
    assert stds["std"][1] > 10 * stds["std"][0]


def test_a_wild_value_spoils_nothing_else(tmp_path):
    table = field(300)
    table["zinc"][[7, 100]] = 3e7, -2e6
    run, predictor = trained(table, tmp_path)
    assert "line 8, 101: &#39;zinc&#39; lies far from all" in run.report.read_text(encoding="utf-8")
    assert predictor.evaluate(field(300, seed=1), quiet=True)["mae"] < 25


def test_shares_stay_from_0_to_100(tmp_path):
    _, predictor = trained(field(200) | {"zinc": (field(200)["zinc"] - 450).clip(0, 100)}, tmp_path)
    found = estimates(predictor, field(300, seed=1))[["mean", "lower", "upper"]].to_numpy()
    assert (found.min(), found.max()) == (0, 100)


def test_a_rise_towards_the_gaps_goes_on_into_them(tmp_path):
    table = pd.DataFrame(np.indices((70, 70)).reshape(2, -1).T, columns=["x", "y"], dtype=float)
    distances = KDTree(np.random.default_rng(1).uniform(5, 65, (25, 2))).query(table[["x", "y"]])[0]
    table["zinc"] = 5 / (1 + np.exp(distances - 4)) + np.random.default_rng(2).normal(0, 0.3, len(table))
    _, predictor = trained(table[distances > 4], tmp_path, epochs=1)
    assert (
        estimates(predictor, table[distances < 2])["mean"].mean() > 1.2 * table.zinc[abs(distances - 4.3) < 0.3].mean()
    )


@pytest.mark.parametrize("zeros", [False, True])
def test_a_skewed_quantity_stays_positive(tmp_path, zeros):
    def rain(seed):
        table = field(400, seed)
        amounts = np.exp((table["zinc"] - 500) / 80 + np.random.default_rng(seed).normal(0, 0.4, 400))
        return table | {"zinc": np.maximum(amounts - 0.08 * zeros, 0)}

    _, predictor = trained(rain(0), tmp_path)
    found = estimates(predictor, rain(1))
    assert (found.lower >= 0 if zeros else found.lower > 0).all()
    assert ((found.lower <= found["mean"]) & (found["mean"] <= found.upper)).all()
    assert (found.upper - found["mean"] > found["mean"] - found.lower).all()
    assert found["mean"].max() <= max(rain(0)["zinc"].max(), found.lower.max())
    scores = predictor.evaluate(rain(1), quiet=True)
    assert scores["coverage_90"] == pd.Series(rain(1)["zinc"]).between(found.lower, found.upper).mean() > 0.83
    assert np.isfinite(predictor.evaluate(rain(1) | {"zinc": -rain(1)["zinc"]}, quiet=True)["log_likelihood"])
    assert estimates(predictor, rain(1), context=rain(0) | {"zinc": -1 - rain(0)["zinc"]})["mean"].median() < -1


@pytest.mark.parametrize("place", ["date line", "pole"])
def test_distances_are_on_the_sphere(tmp_path, place):
    def ring(count, seed):
        a, b = np.random.default_rng(seed).uniform(-1, 1, (2, count))
        lon, lat = (180 * a, 90 - 10 * abs(b) ** 0.5) if place == "pole" else (10 * a % 360 - 180, 10 * b)
        across = np.cos(np.radians(lat)) * np.sin(np.radians(lon))
        return {"lon": lon, "lat": lat, "zinc": np.sin(20 * across)}

    _, predictor = trained(ring(300, 0), tmp_path, coords="lon,lat")
    same = {"lon": [0, 90, -170], "lat": [90] * 3} if place == "pole" else {"lon": [180, -180, 179.999], "lat": [3] * 3}
    assert estimates(predictor, same)["mean"].tolist() == pytest.approx([0] * 3, abs=0.03)
    assert predictor.evaluate(ring(200, 1), quiet=True)["rmse"] < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "kriging", "table.trees": 2}, "kriging has no table.trees"),
        ({"arch.nodes": 1000}, "from 16 to 256"),
        ({"table.queries": "q.csv", "folds": 3}, "chooses the validation rows"),
    ],
)
def test_mistakes(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        trained(field(50), tmp_path, **options)


@pytest.mark.parametrize("shift", [None, 2.0])
def test_scores_follow_their_definitions(shift):
    wanted = stats.norm(1.5, 0.6) if shift is None else stats.lognorm(0.6, -shift, np.exp(1.5))
    values, draws = wanted.rvs((2, 50_000), random_state=0)
    found = Estimates(np.tile([[0.25], [0.3]], 50_000), Scaling(np.zeros(1), 1.0, 2.0, False, shift, -1.9))
    assert found.figures()[:, 0] == pytest.approx([wanted.mean(), wanted.std(), *wanted.interval(0.9)])
    scores = score(found, values)
    assert scores["crps"] == pytest.approx(np.abs(values - draws).mean() / 2, rel=0.02)
    assert scores["log_likelihood"] == pytest.approx(wanted.logpdf(values).mean())
    assert scores["coverage_90"] == pytest.approx(0.9, abs=0.01)


def test_a_calibration_trusts_many_errors_and_doubts_few():
    z = np.random.default_rng(0).normal(0, 3, 20_000)
    assert calibration(z) == pytest.approx(3, rel=0.03)
    assert 1 < calibration(z[:10]) < 1.4
    assert calibration(z, np.ones(len(z)), independent=5) < 1.2
