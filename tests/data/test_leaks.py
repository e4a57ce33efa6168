"""A held-out score comes from data that the model has not seen, nor a near copy of it."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import TINY
from interruptions import stopped
from PIL import Image
from run_folders import digest_of, read

import foveal
from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data import seen
from foveal.data.dataset import Dataset, Record
from foveal.data.groups import with_groups
from foveal.data.items import Item, ItemMeta
from foveal.data.job import Job
from foveal.data.modalities.images import Images
from foveal.data.modalities.series import Series
from foveal.data.modalities.tables.repeats import find_rounded, same_places
from foveal.data.modalities.texts import Texts
from foveal.errors import ConfigError

pytestmark = pytest.mark.usefixtures("no_charts")
QUICK = {"epochs": 1, "quiet": True, "device": "cpu"}
IMAGES = TINY | QUICK | {"model": "bixt", "batch_size": 64, "image_size": 8}
TABLE = QUICK | {"target": "zinc", "coords": "x,y", "batch_size": 1, "table.trees": 1, "arch.embed_dim": 16}
TABLE |= {"arch.depth": 1, "model": "cross_attention"}


def scene(seed, side=32):
    coarse = np.random.default_rng(seed).integers(30, 226, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def saved(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def photos(folder, seeds, suffix="png", side=32):
    for seed in seeds:
        saved(folder / "ab"[seed % 2] / f"{seed}.{suffix}", scene(seed).resize((side, side)))
    return folder


def split(modality, records, tmp_path, **options):
    job = Job(tmp_path, TrainConfig(), Console(quiet=True), **options)
    data = Dataset(tmp_path, "test", {"train": records}, meta=ItemMeta())
    return modality.split(modality.inspect(data, job), job)


def run_of(modality, data):
    return data.seen() | {"index": seen.pack(modality.index(data))}


def series(values, label="a", name="x"):
    return Record(Item(name, np.asarray(values).reshape(len(values), -1)), label)


def sites(count, seed=0):
    x, y, zinc = np.random.default_rng(seed).uniform(0, 100, (3, count))
    return pd.DataFrame({"x": x, "y": y, "zinc": zinc})


@pytest.mark.parametrize("speed", [0, 1])
def test_a_clip_stays_on_one_side(tmp_path, speed):
    rng, records = np.random.default_rng(0), []
    for clip, frame in np.ndindex(8, 15):
        pixels = np.asarray(scene(clip, 48))[:32, speed * frame :][:, :32] + rng.normal(0, 2, (32, 32, 3))
        path = saved(tmp_path / f"{clip}/{frame}.bmp", Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
        records.append(Record(path, "ab"[clip % 2]))
    for legacy in (False, True):
        train, val = (
            {x.input.parent for x in own} for own in split(Images, records, tmp_path, legacy=legacy).splits.values()
        )
        assert val
        assert bool(train & val) == legacy


def test_a_fixed_camera_for_each_class_is_validated_and_its_new_frames_are_new(tmp_path):
    rng, records = np.random.default_rng(0), []
    for index in range(90):
        pixels = (np.asarray(scene(index % 2)) + rng.normal(0, 2, (32, 32, 3))).clip(0, 255).astype(np.uint8)
        records.append(Record(saved(tmp_path / f"{index}.bmp", Image.fromarray(pixels)), "ab"[index % 2]))
    data = split(Images, records[:60], tmp_path)
    assert data.counts("val") == {"a": 5, "b": 5}
    assert not Images.recognise(split(Images, records[60:], tmp_path).records, run_of(Images, data))


def test_overlapping_windows_stay_on_one_side(tmp_path):
    signals = np.random.default_rng(0).normal(size=(8, 200)).astype(np.float32)
    records = [series(signals[i, at : at + 32], "ab"[i % 2], str(i)) for i in range(8) for at in range(0, 168, 16)]
    train, val = ({x.name for x in own} for own in split(Series, records, tmp_path).splits.values())
    assert (len(val), train & val) == (2, set())


def test_the_only_recording_is_held_out_in_stretches(tmp_path):
    signal = np.random.default_rng(0).permutation(2000).astype(np.float32)
    records = [series(signal[at : at + 32], "ab"[at // 500 % 2]) for at in range(0, 1968, 8)]
    data = split(Series, records, tmp_path)
    train, val = (np.concatenate([x.input.values for x in own]) for own in data.splits.values())
    assert not np.isin(val, train).any()
    assert len(data.splits["train"]) > 0.75 * len(records)
    assert list(data.counts("val")) == ["a", "b"]


def test_flat_and_coarse_series_are_not_linked_by_chance(tmp_path):
    rng = np.random.default_rng(0)
    for values in (rng.integers(0, 2, (200, 64)), np.pad(rng.normal(size=(200, 8)), ((0, 0), (28, 28)))):
        records = [series(own) for own in values.astype(np.float32)]
        data = split(Series, records[:100], tmp_path)
        assert len(set(Series.duplicates(data.records).group.values())) == 100
        assert not Series.recognise(split(Series, records[100:], tmp_path).records, run_of(Series, data))


def test_series_are_known_after_rounding_but_tracks_centimetres_apart_differ(tmp_path):
    values = np.random.default_rng(0).normal(size=(40, 50, 2))
    run = run_of(Series, data := split(Series, list(map(series, values.astype(np.float32))), tmp_path))
    rounded = split(Series, list(map(series, values.round(1).astype(np.float32))), tmp_path).records
    assert sorted(Series.recognise(rounded, run).values()) == ["train"] * len(data.splits["train"]) + ["val"] * 5

    tracks = list(map(series, 5e6 + np.arange(50)[:, None] + values / 100))
    data = split(Series, tracks[:20], tmp_path)
    assert len({record.digest for record in data.records}) == 20
    assert not Series.recognise(split(Series, tracks[20:], tmp_path).records, run_of(Series, data))
    earlier = Series.inspect(data, Job(tmp_path, TrainConfig(), Console(), legacy=True))
    assert len(Series.recognise(data.records, earlier.seen())) == 20


def test_eval_of_a_series_that_has_grown_scores_only_the_new_points(tmp_path):
    x, label = np.random.default_rng(0).normal(size=160), np.arange(160) // 5 % 2
    table = pd.DataFrame({"series": 1, "time": range(160), "x": x, "label": np.where(label, "walk", "rest")})
    table[:100].to_csv(tmp_path / "then.csv", index=False)
    run = foveal.train(tmp_path / "then.csv", out=tmp_path / "run", **TINY | QUICK)
    predictor = foveal.load(run.folder)
    assert predictor.evaluate(tmp_path / "then.csv", quiet=True)["elements"] == 10
    for start in (0, 13):
        table[start:].to_csv(tmp_path / "now.csv", index=False)
        assert predictor.evaluate(tmp_path / "now.csv", quiet=True)["elements"] == 70
    assert predictor.evaluate(tmp_path / "now.csv", split="all", quiet=True)["seen_in_training"] == 1


def test_a_model_remembers_its_images_and_those_of_every_init(tmp_path):
    first = foveal.train(photos(tmp_path / "old", range(20)), out=tmp_path / "first", **IMAGES)
    foveal.train(photos(tmp_path / "new", range(20, 40)), out=tmp_path / "second", init=first.folder, **QUICK)
    both = photos(photos(tmp_path / "both", range(20), "jpg", 48), range(40, 44))
    stopped(1, both, out=tmp_path / "third", init=tmp_path / "second", seed=1, **QUICK | {"epochs": 2})
    shutil.rmtree(tmp_path / "second")
    third = foveal.train(both, out=tmp_path / "third", resume=True, quiet=True)
    predictor, copies = foveal.load(third.folder), photos(tmp_path / "copies", range(20, 40), "jpg", 24)
    found = predictor.evaluate(copies, quiet=True)
    assert (found["count"], found["seen_in_training"]) == (4, 0)
    assert predictor.evaluate(copies, split="all", quiet=True)["seen_in_training"] == 16
    assert predictor.evaluate(both, quiet=True)["seen_in_training"] == 0
    trained = {path.stem for path in tmp_path.glob("old/*/*") if digest_of(path) in read(first, "splits.json")["train"]}
    held = {path.stem for path in both.glob("*/*") if digest_of(path) in read(third, "splits.json")["val"]}
    assert held
    assert not held & trained
    foveal.export(third.folder, format="folder", out=tmp_path / "public")
    assert json.loads((tmp_path / "public/config.json").read_bytes())["published"]["record"] == {"untrained": []}


def test_a_long_chain_of_runs_is_bounded():
    runs = [{"train": [str(index)] * 900_000, "val": [], "index": "x" * 20_000_000} for index in range(5)]
    kept = seen.bounded([runs[0], *runs])
    assert [(len(run["train"]), bool(run["index"])) for run in kept] == [(900_000, 1), (900_000, 0), (200_000, 0)]


@pytest.mark.parametrize("rule", ["folder", r"p(\d)_", "Patient"])
def test_groups_are_given_by_folder_pattern_or_column(tmp_path, rule):
    names = [f"a/{index // 2}/p{index // 2}_{index}.png" for index in range(6)]
    pd.DataFrame({"file": names, "patient": list("xxyyzz")}).to_csv(tmp_path / "people.csv", index=False)
    data = Dataset(tmp_path, "test", {"train": [Record(tmp_path / name) for name in names]})
    assert pd.factorize(np.array([x.group for x in with_groups(data, rule).records]))[0].tolist() == [0, 0, 1, 1, 2, 2]
    for wrong, cause in (("person", "has a column"), ("(", "regular expression"), ("^q", "gives no input")):
        with pytest.raises(ConfigError, match=cause):
            with_groups(data, wrong)


def test_rounded_rows_are_found_but_not_by_chance():
    rows, slack = sites(200).to_numpy(), np.full(3, 1e-3)
    for rounded in (rows.round(1), rows.round(), np.vectorize(lambda x: float(f"{x:.2g}"))(rows)):
        assert (find_rounded(rounded, rows, slack) == np.arange(200)).all()
    assert (find_rounded(sites(200, 1).to_numpy().round(), rows, slack) < 0).all()
    assert (find_rounded(sites(200, 1).to_numpy().round(-1), sites(5000).to_numpy(), slack) < 0).all()


def test_places_are_found_through_jitter():
    places = sites(40).to_numpy()[:, :2]
    assert len(set(same_places(places))) == 40
    assert len(set(same_places(places.repeat(5, 0) + np.random.default_rng(0).normal(0, 1e-3, (200, 2))))) == 40


def test_a_table_holds_out_whole_places_and_remembers_its_init(tmp_path):
    table = pd.concat([sites(20)] * 3, ignore_index=True)
    table["zinc"] += np.random.default_rng(1).normal(size=60)
    first = foveal.train(table, out=tmp_path / "first", **TABLE | {"adapt.fallback": False})
    held = foveal.load(first.folder).evaluate(table.round(1), quiet=True)
    assert (held["split"], held["count"]) == ("val", 12)
    new = sites(40, 1).assign(region=np.arange(40) // 10)
    second = foveal.train(new, out=tmp_path / "second", init=first.folder, group="region", batch_size=1, **QUICK)
    assert second.scores["val"]["count"] == 10
    predictor = foveal.load(second.folder)
    assert predictor.evaluate(table, quiet=True)["count"] == 12
    assert predictor.evaluate(table, split="all", quiet=True)["seen_in_training"] == 48


def test_longitudes_meet_at_the_date_line_and_at_the_poles(tmp_path):
    lon, lat = np.random.default_rng(0).uniform(0, 1, (2, 60))
    lon, lat = lon + np.repeat([179, 0, 90], 20), lat + np.repeat([0, 0, 89], 20)
    table = pd.DataFrame({"Lat": lat, "lon_deg": lon, "zinc": np.repeat([30, 10, -20], 20)})
    run = foveal.train(table, out=tmp_path / "run", **TABLE | {"coords": "Lat,lon_deg"})
    asked = {"Lat": [0.5, 0.5, 89.8], "lon_deg": [-179.9, 359.9, -90]}
    assert [row["mean"] for row in foveal.load(run.folder).predict(asked)] == pytest.approx([30, 10, -20], abs=1)


def test_folds_hold_out_each_input_once_and_resume(tmp_path):
    data, out = photos(tmp_path / "data", range(12)), tmp_path / "run"
    stopped(3, data, out=out, folds=3, **IMAGES | {"epochs": 2})
    run = foveal.train(data, out=out, resume=True, quiet=True)
    assert [fold["count"] for fold in run.folds] == [4, 4, 4]
    held = [json.loads((out / name / "splits.json").read_bytes())["val"] for name in ("", "folds/2", "folds/3")]
    assert sorted(np.concatenate(held)) == sorted(map(digest_of, data.glob("*/*")))
    with pytest.raises(foveal.FovealError, match="Lower --folds"):
        foveal.train(data, out=tmp_path / "many", folds=13, **IMAGES)


def test_images_are_known_after_turning_grey(tmp_path):
    data = split(Images, [Record(saved(tmp_path / f"{x}.png", scene(x)), "a") for x in range(10)], tmp_path)
    grey = [Record(saved(tmp_path / f"grey/{x}.png", scene(x).convert("L")), "a") for x in range(20)]
    records = split(Images, grey, tmp_path).records
    found = Images.recognise(records, run_of(Images, data))
    assert {int(x.input.stem) for x in records if x.digest in found} == set(range(10))


def test_texts_are_known_in_another_case_and_punctuation(tmp_path):
    def texts(template):
        items = [Item(str(x), np.frombuffer(template.format(x).encode(), np.uint8)) for x in range(10)]
        return split(Texts, [Record(item, "a") for item in items], tmp_path)

    run = run_of(Texts, texts("It’s “fine”, {}!"))
    found = Texts.recognise(texts("IT 'S  fine {}").records, run)
    assert (len(found), list(found.values()).count("train")) == (10, len(run["train"]))
    assert not Texts.recognise(texts("It’s not “fine”, {}!").records, run)
