"""A label for each point of a lidar scan, and for each time step of a recording. Needs the `benchmark` extra.

python benchmarks/labelling.py ground ISPRS    about 10 minutes on one thread; ISPRS has {train,test}/*.laz
python benchmarks/labelling.py steps           about 6 minutes; seglearn ships the recordings

Both run `foveal train` with no flags. The ground's error is read from the LAZ files that `foveal predict` writes. The
cloth simulation filter (Zhang and co-authors, 2016) gets its best settings on the training scans,
and their low outliers are removed for it. Gradient boosting
reads the heights that foveal gives each point, and so shows what BiXT adds to them.

Each of seglearn's recordings is of one exercise. So a series here is one person's recordings of one arm, joined in a
random order; people 1 to 7 train and the others test. The peer is seglearn's own recipe: a random forest on statistics
of windows of four seconds, here around each time step.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import laspy
import numpy as np
import pandas as pd
from common import start, table
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial import KDTree
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import jaccard_score

import foveal
from foveal.data.layouts.clouds import load_cloud
from foveal.engine.predictor import task_of

GROUND, WINDOW = 2, 200


def trained(data: Path, given: argparse.Namespace) -> tuple[Path, str]:
    if given.reuse:
        return given.out / given.suite, ""
    began = time.perf_counter()
    run = foveal.train(data, out=given.out / given.suite, overwrite=True, device="cpu", seed=given.seed)
    return run.folder, f"{(time.perf_counter() - began) / 60:.1f}"


def is_ground(path: Path) -> np.ndarray:
    return np.asarray(laspy.read(path).classification) == GROUND


@cache
def above_cloth(path: Path, resolution: float, rigidness: int) -> np.ndarray:
    """Each point's distance from the settled cloth, so that a threshold can be chosen without simulating again."""
    import CSF

    points, method = laspy.read(path).xyz, CSF.CSF()
    method.params.cloth_resolution, method.params.rigidness, method.params.bSloopSmooth = resolution, rigidness, True
    points -= points.min(0)
    _, near = KDTree(points[:, :2]).query(points[:, :2], 24)
    method.setPointCloud(points[points[:, 2] > np.quantile(points[near, 2], 0.2, axis=1) - 3])  # Without low outliers.
    nodes = np.reshape(method.do_cloth_export(), (-1, 3))
    xs, ys = np.unique(nodes[:, 0]), np.unique(nodes[:, 1])
    surface = nodes[np.lexsort((nodes[:, 1], nodes[:, 0])), 2].reshape(len(xs), len(ys))
    return np.abs(points[:, 2] - RegularGridInterpolator((xs, ys), surface, bounds_error=False)(points[:, :2]))


def cloth(path: Path, resolution: float, rigidness: int, threshold: float) -> np.ndarray:
    return above_cloth(path, resolution, rigidness) < threshold


def ground(given: argparse.Namespace) -> Iterator[list[Any]]:
    train, test = (sorted((given.data / split).glob("*.laz")) for split in ("train", "test"))

    def errors(label: Any, scans: list[Path]) -> list[float]:
        each = [100 * np.mean(label(scan) != is_ground(scan)) for scan in scans]
        return [*each, np.mean(each)]

    def row(name: str, label: Any, minutes: str = "") -> list[str]:
        return [name, *(f"{x:.2f}" for x in errors(label, test)), minutes]

    folder, minutes = trained(given.data, given)
    command = [sys.executable, "-m", "foveal", "predict", folder, *test, "--out", given.out / "labelled", "--overwrite"]
    subprocess.run(command, check=True, capture_output=True)
    yield row("foveal", lambda scan: is_ground(given.out / "labelled" / scan.name), minutes)

    coding = task_of(foveal.load(folder)).modality.preprocessing

    def heights(scan: Path) -> np.ndarray:
        (coded,) = coding.code([load_cloud(scan)], ())
        return coded.values[coded.places.argsort(), 3:]

    trees = HistGradientBoostingClassifier(max_iter=200, random_state=0)
    trees.fit(np.concatenate(list(map(heights, train))), np.concatenate(list(map(is_ground, train))))
    yield row("Gradient boosting on its heights", lambda scan: trees.predict(heights(scan)))

    grid = list(product((1.0,), (1, 2, 3), (0.3, 0.5, 1.0, 1.5)))
    best = min(grid, key=lambda own: errors(lambda scan: cloth(scan, *own), train)[-1])
    yield row(f"Cloth simulation, {best}", lambda scan: cloth(scan, *best))

    def luckiest(scan: Path) -> np.ndarray:
        tried = (cloth(scan, *own) for own in [*grid, *product((0.5,), (1,), (0.3, 0.5, 1.0, 1.5))])
        return min(tried, key=lambda found: np.mean(found != is_ground(scan)))

    yield row("The same, tuned on each test scan itself", luckiest)


def recordings() -> pd.DataFrame:
    from seglearn.datasets import load_watch

    data, parts = load_watch(), []
    for at in np.random.default_rng(0).permutation(len(data["X"])):
        person = int(data["subject"][at])
        facts = {"recording": f"{person}-{int(data['side'][at])}", "subject": person}
        facts |= {"label": data["y_labels"][data["y"][at]], "split": "train" if person <= 7 else "test"}
        parts.append(pd.DataFrame(data["X"][at], columns=data["X_labels"]).assign(**facts))
    rows = pd.concat(parts, ignore_index=True)
    return rows.assign(time=rows.groupby("recording").cumcount() / 50).sort_values(["recording", "time"])


def steps(given: argparse.Namespace) -> Iterator[list[Any]]:
    rows = recordings().reset_index(drop=True)
    rows.to_csv(file := given.out / "recordings.csv", index=False)
    folder, minutes = trained(file, given)
    scores = foveal.load(folder).evaluate(file)
    yield ["foveal", f"{100 * scores['accuracy']:.1f}", f"{scores['miou']:.3f}", minutes]

    began, is_train = time.perf_counter(), (rows.split == "train").to_numpy()
    windows = rows.groupby("recording")[list(rows.columns[:6])].rolling(WINDOW, 10, center=True)
    features = windows.agg(["mean", "median", "std", "min", "max", "skew", "kurt"]).to_numpy()
    forest = RandomForestClassifier(random_state=0).fit(features[is_train][::10], rows.label[is_train][::10])
    found, truth = forest.predict(features[~is_train]), rows.label[~is_train]
    scores = f"{100 * np.mean(found == truth):.1f}", f"{jaccard_score(truth, found, average='macro'):.3f}"
    yield ["Random forest", *scores, f"{(time.perf_counter() - began) / 60:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("ground", "steps"))
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/labelling"))
    parser.add_argument("--reuse", action="store_true", help="The model that is in --out.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    start(arguments.threads)
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.suite == "ground":
        names = [x.stem for x in sorted((arguments.data / "test").glob("*.laz"))]
        table(["Total error %", *names, "Mean", "Minutes"], list(ground(arguments)))
    else:
        table(["Method", "Time steps right, %", "mIoU", "Minutes"], list(steps(arguments)))
