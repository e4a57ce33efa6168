"""`foveal train` with no flags but --target and --coords, beside kriging and other peers.

python benchmarks/kriging.py satellite satellite_temps.csv    Heaton's competition, beside GPBoost; about 6 minutes
python benchmarks/kriging.py photo PHOTO.jpg                  another field: a photo's brightness, with made-up clouds
python benchmarks/kriging.py housing california_housing.csv   a random 20% held out; about 3 minutes
python benchmarks/kriging.py meuse meuse.csv                  log zinc, in 10 folds, beside PyKrige; about 1 minute
python benchmarks/kriging.py scale                            up to 5 million rows and 10 million cells; needs Linux

foveal gets the training rows alone, and so does not know where the test rows lie. Its time is that of training, with
the validation and the report, and of predicting. The peers choose their settings by likelihood or by cross-validation
on the training rows.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from common import start, table
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.stats import norm
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor

import foveal

OUT = Path("runs/benchmarks/kriging")
WEIGHTS = ["uniform", "distance", lambda distances: 1 / (distances + 0.005)]
ANGLES = np.arange(4) * np.pi / 4
VARIOGRAMS: dict[str, dict[str, Any]] = {
    **{name: {"variogram_model": name, "nlags": 15, "weight": True} for name in ("spherical", "exponential")},
    # It was fitted to all the rows, the test rows too.
    "gstat's published variogram": {
        "variogram_model": "spherical",
        "variogram_parameters": {"psill": 0.5906, "range": 897.0, "nugget": 0.0507},
    },
}


class Job(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame
    target: str
    coords: list[str]
    features: tuple[str, ...] = ()


class Answer(NamedTuple):
    mean: np.ndarray
    crps: float = np.nan
    coverage: float = np.nan
    promised: float = np.nan  # The RMSE on validation rows.


def gaussian(job: Job, mean: np.ndarray, variance: np.ndarray) -> Answer:
    z = (job.test[job.target].to_numpy() - mean) / (std := np.sqrt(variance))
    crps = std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    return Answer(mean, crps.mean(), np.mean(np.abs(z) <= norm.ppf(0.95)))


def ours(job: Job, **options: Any) -> Answer:
    roles: Any = {"target": job.target, "coords": job.coords, "features": job.features or None}
    run = foveal.train(job.train, **roles, out=OUT / "run", overwrite=True, device="cpu", quiet=True, **options)
    found = pd.DataFrame((predictor := foveal.load(run, device="cpu")).predict(job.test))
    answer = gaussian(job, found["mean"].to_numpy(), found["std"].to_numpy() ** 2)
    if not np.allclose(found["upper"] - found["mean"], norm.ppf(0.95) * found["std"]):  # It is log-normal.
        answer = answer._replace(crps=predictor.evaluate(job.test, quiet=True, split="all")["crps"])
    covered = job.test[job.target].reset_index(drop=True).between(found["lower"], found["upper"])
    return answer._replace(coverage=covered.mean(), promised=run.scores["val"]["rmse"])


def vecchia(job: Job) -> Answer:
    """An exponential covariance and a linear trend, as the competition's entries had, with GPBoost's defaults."""
    import gpboost

    known, asked = (x[job.coords].to_numpy() - job.train[job.coords].mean().to_numpy() for x in job[:2])
    trends = [np.column_stack([np.ones(len(x)), x]) for x in (known, asked)]
    model = gpboost.GPModel(gp_coords=known, cov_function="exponential", gp_approx="vecchia")
    model.fit(y=job.train[job.target].to_numpy(), X=trends[0])
    found = model.predict(gp_coords_pred=asked, X_pred=trends[1], predict_var=True, predict_response=True)
    return gaussian(job, found["mu"], found["var"])


def ordinary(job: Job, variogram: str) -> Answer:
    from pykrige.ok import OrdinaryKriging

    known = job.train[[*job.coords, job.target]].to_numpy(float).T
    model = OrdinaryKriging(*known, **VARIOGRAMS[variogram])
    return gaussian(job, *map(np.asarray, model.execute("points", *job.test[job.coords].to_numpy(float).T)))


def searched(job: Job, peer: Any, grid: dict[str, Any], inputs: Callable[[pd.DataFrame], Any]) -> Answer:
    search = GridSearchCV(peer, grid, scoring="neg_mean_squared_error", cv=KFold(5, shuffle=True, random_state=0))
    return Answer(search.fit(inputs(job.train), job.train[job.target]).predict(inputs(job.test)))


def neighbours(job: Job) -> Answer:
    grid = {"n_neighbors": [4, 6, 8, 10, 12, 16, 24], "weights": WEIGHTS}
    return searched(job, KNeighborsRegressor(), grid, lambda rows: rows[job.coords].to_numpy())


def boosting(job: Job) -> Answer:
    """It cuts along its inputs, into at most 255 bins each, so it gets the diagonals too."""
    columns = pd.get_dummies(job.train[[*job.coords, *job.features]]).columns

    def inputs(rows: pd.DataFrame) -> np.ndarray:
        own = pd.get_dummies(rows[[*job.coords, *job.features]]).reindex(columns=columns, fill_value=0).to_numpy(float)
        return np.column_stack([own[:, :2] @ [np.cos(ANGLES), np.sin(ANGLES)], own[:, 2:]])

    peer = HistGradientBoostingRegressor(max_iter=1000, early_stopping=True, n_iter_no_change=20, random_state=0)
    return searched(job, peer, {"max_leaf_nodes": [31, 127], "min_samples_leaf": [5, 20]}, inputs)


def compared(jobs: list[Job], methods: dict[str, Callable[[Job], Answer]], only: str) -> Iterator[list[str]]:
    """The errors of several jobs are pooled."""
    for name, method in methods.items():
        if only in name:
            began, answers = time.perf_counter(), list(map(method, jobs))
            seconds, sizes = time.perf_counter() - began, [len(job.test) for job in jobs]
            errors = np.concatenate([x.mean - job.test[job.target] for x, job in zip(answers, jobs, strict=True)])
            figures = [np.square(errors).mean() ** 0.5, *np.average([x[1:] for x in answers], 0, sizes)]
            yield [name, *("" if np.isnan(x) else f"{x:.5g}" for x in figures), f"{seconds:.0f}"]


def in_gaps(rows: pd.DataFrame, is_test: Any, target: str, coords: list[str], given: Any) -> Iterator[list[str]]:
    methods = {f"foveal, seed {seed}": partial(ours, seed=seed) for seed in given.seeds}
    methods |= {"Nearest neighbours": neighbours, "GPBoost": vecchia}
    return compared([Job(rows[~is_test], rows[is_test], target, coords)], methods, given.only)


def satellite(given: Any) -> Iterator[list[str]]:
    rows = pd.read_csv(given.data)
    return in_gaps(rows, rows.pop("split") == "test", "temp", ["lon", "lat"], given)


def photo(given: Any) -> Iterator[list[str]]:
    """At most 200 pixels a side. Smoothed noise at two scales hides three tenths, whatever their values."""
    (image := Image.open(given.data).convert("L")).thumbnail((200, 200))
    noise = np.random.default_rng(0).normal(size=image.size[::-1])
    clouds, (y, x) = (4 * gaussian_filter(noise, 8) + gaussian_filter(noise, 2)).ravel(), np.indices(noise.shape)
    rows = pd.DataFrame({"x": x.ravel(), "y": y.ravel(), "grey": np.ravel(image)})
    return in_gaps(rows, clouds > np.quantile(clouds, 0.7), "grey", ["x", "y"], given)


def housing(given: Any) -> Iterator[list[str]]:
    rows, target, coords = pd.read_csv(given.data), "median_house_value", ["longitude", "latitude"]
    rows = rows.iloc[np.random.default_rng(0).permutation(len(rows))]
    job = Job(rows[len(rows) // 5 :], rows[: len(rows) // 5], target, coords)
    methods = {f"foveal, seed {seed}": partial(ours, seed=seed) for seed in given.seeds} | {"Boosting": boosting}
    yield from compared([job], methods | {"Nearest neighbours": neighbours}, given.only)
    featured = job._replace(features=tuple(rows.columns.drop([target, *coords])))
    yield from compared([featured], {f"{name}, with features": x for name, x in methods.items()}, given.only)


def meuse(given: Any) -> Iterator[list[str]]:
    rows = pd.read_csv(given.data)
    rows["log_zinc"] = np.log(rows["zinc"])
    folds = KFold(10, shuffle=True, random_state=0).split(rows)
    methods = {f"foveal, seed {seed}": partial(ours, seed=seed) for seed in given.seeds}
    methods |= {f"PyKrige, {name}": partial(ordinary, variogram=name) for name in VARIOGRAMS}
    return compared([Job(rows.iloc[a], rows.iloc[b], "log_zinc", ["x", "y"]) for a, b in folds], methods, given.only)


def command(*words: Any) -> list[str]:
    """Its processor time and its peak memory."""
    process = subprocess.Popen([sys.executable, "-m", "foveal", *map(str, words)], stdout=sys.stderr)
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    return [f"{used.ru_utime + used.ru_stime:.0f}", f"{used.ru_maxrss * 1024 / 1e9:.2f}"]


def scale(given: Any) -> Iterator[list[str]]:
    """Waves with noise of 0.1, at scattered places around a large hole."""
    OUT.mkdir(parents=True, exist_ok=True)
    for count in given.rows:
        random = np.random.default_rng(0)
        x, y = random.uniform(0, 1000, (2, count + count // 10))
        x, y = (own[np.hypot(x - 400, y - 600) > 100][:count] for own in (x, y))
        value = np.sin(x / 40) * np.cos(y / 70) + 0.3 * np.sin((x + y) / 3) + random.normal(0, 0.1, count)
        pd.DataFrame({"x": x, "y": y, "value": value}).to_csv(
            file := OUT / "rows.csv", index=False, float_format="%.4f"
        )
        del x, y, value  # A child's peak starts at its parent's size.
        trained = command("train", file, "--target", "value", "--coords", "x,y", "--out", OUT / "large", "--overwrite")
        step = 1000 / (2 * count) ** 0.5
        mapped = command("predict", OUT / "large", "--grid", step, "--out", OUT / "map.tif", "--overwrite")
        yield [f"{count:,}", *trained, f"{2 * count:,}", *mapped]


if __name__ == "__main__":
    suites = {x.__name__: x for x in (satellite, photo, housing, meuse, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--rows", nargs="+", type=int, default=[500_000, 5_000_000], help="For the scale suite.")
    parser.add_argument("--only", default="", help="Only the methods with this in their names.")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    start(arguments.threads)
    columns = ["Method", "RMSE", "CRPS", "Within the 90% interval", "Validation RMSE", "Seconds"]
    costs = ["Rows", "Training, processor seconds", "GB", "Cells", "Map, processor seconds", "GB"]
    table(costs if arguments.suite == "scale" else columns, suites[arguments.suite](arguments))
