"""California's house values from their coordinates alone, with a random 20% of the rows held out.

The peers choose their settings by 5-fold cross-validation on the other rows, and are then fitted on all of those.

foveal's settings were chosen on validation rows. The held-out rows were scored twice: once before the head was made to
start at zero, with an RMSE of 51,301.
"""

import argparse
import csv
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import start, table
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

import foveal

COORDS, TARGET = ["longitude", "latitude"], "median_house_value"
ANGLES = np.arange(4) * np.pi / 4
# Boosting cuts along its inputs, into at most 255 bins each, so it gets the diagonals too.
DIRECTIONS = FunctionTransformer(lambda places: places @ [np.cos(ANGLES), np.sin(ANGLES)])
BOOSTING = HistGradientBoostingRegressor(max_iter=1000, early_stopping=True, n_iter_no_change=20, random_state=0)
WEIGHTS = ["uniform", "distance", lambda distances: 1 / (distances + 0.005)]
PEERS = {
    "k-nearest neighbours": (KNeighborsRegressor(), {"n_neighbors": [4, 6, 8, 10, 12, 16, 24], "weights": WEIGHTS}),
    "gradient boosting": (
        Pipeline([("turn", DIRECTIONS), ("boost", BOOSTING)]),
        {"boost__max_leaf_nodes": [31, 127], "boost__min_samples_leaf": [5, 20]},
    ),
}


def split(file: Path) -> tuple[np.ndarray, np.ndarray]:
    with open(file, newline="", encoding="utf-8") as stream:
        rows = np.array([[float(row[name]) for name in (*COORDS, TARGET)] for row in csv.DictReader(stream)])
    test, train = np.split(np.random.default_rng(0).permutation(rows), [len(rows) // 5])
    return train, test


def columns(rows: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip([*COORDS, TARGET], rows.T, strict=True))


def results(given: Any) -> Iterator[list[str]]:
    train, test = split(given.data)

    def line(name: str, means: np.ndarray, began: float, coverage: str = "-") -> list[str]:
        errors = means - test[:, 2]
        minutes = (time.perf_counter() - began) / 60
        return [
            name,
            f"{np.square(errors).mean() ** 0.5:,.0f}",
            f"{np.abs(errors).mean():,.0f}",
            coverage,
            f"{minutes:.1f}",
        ]

    for name, (peer, grid) in PEERS.items():
        began = time.perf_counter()
        search = GridSearchCV(peer, grid, scoring="neg_mean_squared_error", cv=KFold(5))
        yield line(name, search.fit(train[:, :2], train[:, 2]).predict(test[:, :2]), began)
    for name in given.models:
        began, length = time.perf_counter(), {"minutes": given.minutes} if given.minutes else {}
        run = foveal.train(
            columns(train),
            target=TARGET,
            coords=COORDS,
            model=name,
            adapt={"fallback": False},  # The neighbours have a row of their own.
            out=given.out / name,
            overwrite=True,
            device="cpu",
            **length,
        )
        answers = foveal.load(run, device="cpu").predict(columns(test))
        means, deviations = (np.array([answer[key] for answer in answers]) for key in ("mean", "std"))
        yield line(name, means, began, f"{100 * (np.abs(means - test[:, 2]) <= 1.645 * deviations).mean():.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="california_housing.csv")
    parser.add_argument("--models", nargs="+", default=["retreever"], help="Also cross_attention and perceiver_io.")
    parser.add_argument("--minutes", type=float, help="For each. Default: the epochs that `foveal train` chooses.")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/housing"))
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    table(["Model", "RMSE", "Mean absolute error", "Within the 90% interval, %", "Minutes"], results(given))
