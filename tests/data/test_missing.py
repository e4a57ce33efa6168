import json

import numpy as np
import pandas as pd
import pytest

import foveal
from foveal.cli import main
from foveal.data.missing import find_codes
from foveal.errors import ConfigError

RNG = np.random.default_rng(0)
TEMPERATURES = RNG.normal(10, 12, 300).round(1)
PRICES = RNG.lognormal(4, 1, 300).clip(max=900).round()


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        *((TEMPERATURES, [code]) for code in (-9999, -999.9, -99.9, -99, 999.9, 9999, -32768, 65535, -999.25)),
        *((TEMPERATURES, [code]) for code in (9.96921e36, 1e20, -3.4028235e38, -1.7976931348623157e308)),
        (TEMPERATURES, [-9999, -999, 9999]),
        (RNG.uniform(100, 5000, 300), [-999]),
        (RNG.uniform(-400, 4000, 300), [-9999]),
        (RNG.uniform(0, 360, 300), [999]),
        (RNG.uniform(0, 12, 300), [-200]),
        (np.arange(300) % 2, [-9999]),
        (np.zeros(30), [-9999]),
    ],
)
@pytest.mark.parametrize("count", [3, 1000])
def test_a_code_far_from_the_measurements_is_recognised(values, codes, count):
    assert find_codes(np.r_[values, np.repeat(codes, count), np.nan]) == tuple(codes)


@pytest.mark.parametrize(
    "values",
    [
        np.r_[RNG.uniform(-11000, 0, 300), -9999, -9999, -999],
        np.r_[RNG.uniform(-950, 0, 300), -999, -999],
        np.r_[PRICES, 99, 999, 999, 999],
        np.r_[RNG.uniform(1010, 1020, 300), 999, 999, 999],
        np.r_[RNG.uniform(-97, -95, 300), -99, -99],
        np.r_[RNG.uniform(10, 40, 300), 99, 99, 99],
        np.r_[TEMPERATURES, 4321.5],
        np.clip(RNG.normal(0, 20000, 300), -32768, 32767),
        np.repeat([9.99, 49, 99, 999], 10),
        np.arange(-999, 3000, 333.0),
        10 ** RNG.uniform(15, 35, 300),
        np.full(30, 9999.0),
        np.zeros(0),
    ],
)
def test_a_measurement_that_equals_a_code_is_kept(values):
    assert find_codes(values) == ()


def field():
    x = np.arange(60.0)
    return pd.DataFrame({"x": x, "rain": x % 11, "temp": 15 + np.sin(x / 6)})


def train(table, out, **options):
    fit = {"target": "temp", "coords": "x", "features": "rain", "epochs": 1, "quiet": True}
    return foveal.load(foveal.train(table, out=out, **fit, **options).folder)


def test_queries_and_context_are_read_as_the_training_table_was(tmp_path):
    table = field()
    empty = table.assign(temp=table.temp.mask(table.x % 9 == 0), rain=table.rain.mask(table.x % 7 == 0))
    empty.fillna(-9999).to_parquet(tmp_path / "a.parquet")
    model, query = train(tmp_path / "a.parquet", tmp_path / "model"), {"x": 3.5, "rain": None}
    assert abs(model.predict(query)[0]["mean"] - 15.5) < 1
    for code in (-9999, 9.97e36):  # The second is new to the model.
        assert model.predict(query | {"rain": code}) == model.predict(query)
        assert model.predict(query, context=empty.fillna(code)) == model.predict(query, context=empty)
    assert model.predict({"x": 9999, "rain": 1})[0]["mean"] is not None


def test_missing_and_encoding_overrule_and_are_saved(tmp_path):
    table = field().astype(object).rename(columns={"rain": "č"})
    table.loc[5:7, "temp"], table.loc[9, "č"] = [0, -1, "n.d."], -9999
    table.to_csv(path := tmp_path / "a.csv", index=False, encoding="cp1250")
    flags = "--target temp --coords x --features č --epochs 1 --missing -1,0,n.d. --encoding windows-1250"
    out = tmp_path / "model"
    assert not main(["train", str(path), *flags.split(), "--out", str(out)])
    columns = json.loads((out / "config.json").read_text(encoding="utf-8"))["columns"]
    assert [x["missing"] for x in (columns["target"], *columns["coords"], *columns["features"])] == [
        [-1, 0],
        [],
        [-1, 0],
    ]
    assert foveal.load(out).evaluate(path, quiet=True)["skipped"] == 3
    table.to_csv(path, index=False, encoding="mac_latin2")
    for command in ("eval", "predict"):
        assert not main([command, str(out), str(path), "--encoding", "mac_latin2"])
    with pytest.raises(ConfigError, match="no encoding named 'zlib'"):
        foveal.load(out, encoding="zlib")


@pytest.mark.parametrize(("missing", "codes"), [(None, [-999.9]), ("none", []), ([-1], [-1])])
def test_codes_in_series_are_gaps(tmp_path, missing, codes):
    rows = np.arange(160)
    values = np.where(rows % 13 == 5, -999.9, np.sin(rows).round(2))
    pd.DataFrame({"id": rows // 8, "time": rows % 8, "a": values, "label": rows // 80}).to_csv(
        tmp_path / "a.csv", index=False
    )
    run = foveal.train(tmp_path / "a.csv", out=tmp_path / "model", epochs=1, missing=missing, quiet=True)
    saved = json.loads((run.folder / "config.json").read_text())["preprocessing"]
    assert saved["missing"] == [pytest.approx(codes)]
    if missing is None:
        scores = [
            x["score"] for x in foveal.load(run.folder).predict([np.r_[0, 1, x, 0] for x in (np.nan, -999.9, 1e20)])
        ]
        assert scores == pytest.approx([scores[0]] * 3)
        assert saved["std"][0] < 1
