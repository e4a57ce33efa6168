"""A label for each point of a lidar scan."""

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import foveal
from foveal.cli import main
from foveal.data.modalities.scans import HEIGHTS, LEVELS, heights, hilbert_order

pytestmark = pytest.mark.usefixtures("no_charts")

ORIGIN, GROUND, ROOF = np.array([512_000, 5_403_000, 300]), 2, 40


def write_scan(path, seed, count=1500, *, labelled=True):
    """A slope with flat roofs on it. Only the newer formats of points have room for the roofs' class."""
    random = np.random.default_rng(seed)
    points = random.uniform(0, count**0.5, (count, 3))
    is_roof = ((points[:, :2] + random.uniform(0, 12, 2)) % 12 < 7).all(1)
    points[:, 2] = points[:, :2] @ random.uniform(-0.2, 0.2, 2) + 5 * is_roof
    scan = laspy.create(point_format=6 if labelled else 1, file_version="1.4" if labelled else "1.2")
    scan.header.offsets = ORIGIN
    scan.xyz, scan.intensity = points + ORIGIN, np.arange(count)
    codes = np.where(is_roof, ROOF, GROUND)
    scan.classification = codes * labelled
    path.parent.mkdir(exist_ok=True)
    scan.write(path)
    return codes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("scans")
    for seed in range(4):
        write_scan(root / "data" / f"{seed}.laz", seed)
    (root / "data" / "parts.txt").write_text(f"{GROUND} ground\n{ROOF} roof\n")
    settings = {"epochs": 1, "cloud.points": 128, "arch": {"embed_dim": 16, "depth": 1}}
    return foveal.train(root / "data", out=root / "run", device="cpu", quiet=True, **settings)


def test_a_laz_file_comes_back_whole_with_its_classes(run, tmp_path):
    wanted = write_scan(tmp_path / "site.laz", 9, 4000, labelled=False)
    assert main(["predict", str(run.folder), str(tmp_path / "site.laz"), "--out", str(tmp_path / "out")]) == 0
    before, after = (laspy.read(folder / "site.laz") for folder in (tmp_path, tmp_path / "out"))
    assert after.header.are_points_compressed
    assert_array_equal(after.xyz, before.xyz)
    assert_array_equal(after.intensity, before.intensity)
    assert np.mean(after.classification == wanted) > 0.95
    assert main(["predict", str(run.folder), str(tmp_path / "site.laz"), "--out", str(tmp_path), "--overwrite"]) == 2
    assert not np.any(laspy.read(tmp_path / "site.laz").classification)


def test_labels_do_not_depend_on_the_order_and_another_unit_gets_a_note(run, tmp_path, capsys):
    write_scan(tmp_path / "site.las", 9)
    predictor, points = foveal.load(run, device="cpu"), laspy.read(tmp_path / "site.las").xyz
    order = np.random.default_rng(0).permutation(len(points))
    first, shuffled, few = (x["mask"] for x in predictor.predict([points, points[order], points[:1]]))
    assert_array_equal(first[order], shuffled)
    assert len(few) == 1
    capsys.readouterr()
    predictor.predict(points * 100)
    assert "Check the unit" in capsys.readouterr().err


def test_heights_are_as_an_export_describes_them():
    points = np.random.default_rng(0).uniform(0, [150, 70, 9], (700, 3))
    heights(points, found := np.empty((len(points), LEVELS * HEIGHTS)))
    for level, own in enumerate(np.split(found, LEVELS, 1)):
        cells = points[:, :2] // 2 ** (level + 1)
        for at in range(0, len(points), 50):
            near, same = (np.abs(cells - cells[at]) <= 1).all(1), (cells == cells[at]).all(1)
            members = (points[(cells == cell).all(1)] for cell in np.unique(cells[near], axis=0))
            lowest = np.array([x[x[:, 2].argmin()] for x in members]) - points[at] * [1, 1, 0]
            terms = np.vstack([np.column_stack([np.ones(len(lowest)), lowest[:, :2]]), np.eye(3)[1:]])
            plane = np.linalg.lstsq(terms, [*lowest[:, 2], 0, 0], rcond=None)[0][0]
            surfaces = points[same, 2].min(), points[near, 2].min(), plane, points[near, 2].max()
            assert_allclose(np.sinh(3 * own[at]) / 4, points[at, 2] - surfaces, atol=1e-8)


def test_each_point_of_a_grid_is_followed_by_a_neighbour():
    grid = np.random.default_rng(0).permutation(np.indices((32, 32)).reshape(2, -1).T).astype(float)
    assert (np.abs(np.diff(grid[hilbert_order(grid)], axis=0)).sum(1) == 1).all()
