"""What `foveal predict` writes of a table's model: maps and Parquet."""

import numpy as np
import pandas as pd
import pytest
import rasterio
from run_folders import without_charts
from tiny_fields import field, write

import foveal
from foveal.cli import main

QUICK = {"target": "zinc", "device": "cpu", "quiet": True, "epochs": 1, "arch.nodes": 16}


def trained(folder, table, **options):
    with without_charts():
        return foveal.train(table, out=folder / "run", **QUICK | options).folder


def predict(*words):
    return main(["predict", *map(str, words)])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plain"), field(80), coords="y,x")


def assert_shows(file, model, names, **others):
    """Some of its cells, placed by GDAL, have the model's estimates."""
    with rasterio.open(file) as raster:
        rows, columns = (np.linspace(0, side - 1, 9).astype(int) for side in raster.shape)
        places = dict(zip(names, raster.xy(rows, columns[::-1]), strict=True))
        wanted = foveal.load(model, device="cpu").predict(pd.DataFrame(places).assign(**others))
        found = raster.read()[:, rows, columns[::-1]].T
    np.testing.assert_allclose(found, pd.DataFrame(wanted)[["mean", "std"]], rtol=1e-3)


def test_a_map_of_several_tiles_lies_where_its_estimates_are(plain, tmp_path):
    places = write(tmp_path / "area.csv", {"x": [180_000, 180_600], "y": [330_100, 330_140]})
    assert predict(plain, places, "--grid", 2, "--crs", "EPSG:28992", "--out", tmp_path / "map.tif") == 0
    assert_shows(tmp_path / "map.tif", plain, "xy")
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert (raster.crs.to_epsg(), raster.descriptions) == (28992, ("mean of zinc", "std of zinc"))
        assert (raster.shape, *raster.bounds) == ((21, 301), 179_999, 330_099, 180_601, 330_141)


def test_a_map_replaces_only_an_earlier_one(plain, tmp_path):
    words = plain, "--grid", 50, "--out", tmp_path / "map.tif"
    assert [predict(*words), predict(*words), predict(*words, "--overwrite")] == [0, 2, 0]
    assert_shows(tmp_path / "map.tif", plain, "xy")
    (tmp_path / "map.tif").write_bytes(b"a survey")
    assert (predict(*words, "--overwrite"), (tmp_path / "map.tif").read_bytes()) == (2, b"a survey")


def test_a_map_of_degrees_crosses_the_date_line_on_a_given_day(tmp_path, capsys):
    table = field(90)
    table = {"lat": table["y"] / 100 - 3300, "lon": (table["x"] / 100 - 1803) % 360 - 180, "zinc": table["zinc"]}
    model = trained(tmp_path, table | {"day": [f"2024-03-0{1 + n % 3}" for n in range(90)]}, coords="day,lat,lon")
    assert predict(model, "--grid", 0.5, "--out", tmp_path / "map.tif") == 2
    assert "as day=..." in capsys.readouterr().err
    assert predict(model, "day=2024-03-02", "--grid", 0.5, "--out", tmp_path / "map.tif") == 0
    assert_shows(tmp_path / "map.tif", model, ["lon", "lat"], day="2024-03-02")
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert (raster.crs.to_epsg(), 176 < raster.bounds.left < raster.bounds.right < 184) == (4326, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--grid 5", "Give --out NAME.tif"),
        ("--grid 5 --out map.csv", "must end in .tif or .tiff"),
        ("--grid 0 --out map.tif", "above 0"),
        ("--grid 1e-300 --out map.tif", "over the limit"),
        ("--grid 5000 --out map.tif", "Give a smaller step"),
        ("--grid 5 --crs Mercator --out map.tif", "EPSG code"),
        ("--grid 5 --crs 4326 --out map.tif", "is in degrees"),
        ("--out map.tif", "add --grid"),
        ("x=1,y=2 --crs EPSG:28992", "Add --grid"),
    ],
)
def test_mistakes_write_nothing(plain, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert predict(plain, *words.split()) == 2
    assert (message in capsys.readouterr().err, list(tmp_path.iterdir())) == (True, [])


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_parquet_keeps_the_queries_columns(plain, tmp_path, ending):
    asked = pd.DataFrame({"site": ["007", "=B", None], "x": [180_100.5, None, 180_200], "y": [330_100.0] * 3})
    if ending == "parquet":
        asked = asked.assign(count=np.array([2**60 + 1, 2, 3]), tags=[[1], [], [2, 3]])
    getattr(asked, f"to_{ending}")(tmp_path / f"q.{ending}", index=False)
    assert predict(plain, tmp_path / f"q.{ending}", "--out", tmp_path / "out.parquet") == 0
    found = pd.read_parquet(tmp_path / "out.parquet")
    with pytest.warns(UserWarning, match="empty coordinate"):
        wanted = pd.DataFrame(foveal.load(plain, device="cpu").predict(asked)).drop(columns="input")
    pd.testing.assert_frame_equal(found, pd.concat([asked, wanted], axis=1))
