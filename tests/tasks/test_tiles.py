"""Classification of large images in tiles, from image labels alone."""

import json

import numpy as np
import pytest
import tifffile
import torch
from command_line import call
from PIL import Image
from run_folders import read
from tiny_sheets import sheet, write_sheets
from tiny_vits import from_transformers

import foveal
from foveal.data.modalities.images import defaults, large
from foveal.data.modalities.tiles import bags
from foveal.errors import ConfigError, DatasetError

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiles")
    torch.manual_seed(0)
    from_transformers("Dinov2").save_pretrained(root / "backbone")
    write_sheets(root / "sheets")
    return root


@pytest.fixture(scope="module")
def train(root):
    def run(out, data=root / "sheets", **options):
        given = {"backbone": root / "backbone", "device": "cpu", "quiet": True, "model": "topk", "scale": 1}
        return foveal.train(data, out=out, **given | {"image_size": 16} | options)

    return run


@pytest.fixture(scope="module")
def run(train, root):
    return train(root / "run")


@pytest.fixture(scope="module")
def predictor(run):
    return foveal.load(run, device="cpu")


def holds(box, spot):
    return box[0] <= (spot[0] + spot[2]) / 2 <= box[2] and box[1] <= (spot[1] + spot[3]) / 2 <= box[3]


@pytest.mark.parametrize("size", [(64, 96), (150, 41), (12, 200), (9, 10)])
def test_the_first_region_is_on_the_spot_in_an_image_of_any_shape(predictor, size):
    pixels, spot = sheet(5001, True, size)
    spotted, plain = predictor.predict([pixels, sheet(5002, False, size)[0]])
    assert (spotted["label"], spotted["regions"][0]["label"]) == ("spot", "spot")
    assert holds(box := spotted["regions"][0]["box"], spot)
    assert box[2] - box[0] <= 24
    assert (scores := [x["score"] for x in spotted["regions"]]) == sorted(scores, reverse=True)
    assert plain["regions"][0]["score"] < scores[0]
    assert spotted["tiles"] == spotted["tiles_read"] == -(-round(size[0] / 4) // 4) * -(-round(size[1] / 4) // 4)


def test_the_run_learns_and_its_report_shows_where(run):
    assert run.scores["test"]["accuracy"] == 1
    assert read(run, "scores.json")["aggregator"] == "topk"
    assert "Where the model looks" in run.report.read_text()


def test_blank_and_nodata_tiles_are_not_read_but_one_speck_is(predictor, tmp_path):
    pixels = np.full((64, 96, 3), 240, np.uint8)
    assert predictor.predict(pixels)[0]["tiles_read"] == 1
    pixels[3, 3] = pixels[40, 70] = 200
    assert predictor.predict(pixels)[0]["tiles_read"] == 2
    pixels = sheet(1, False)[0]
    pixels[:, 32:] = 0
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, "0")])
    assert [predictor.predict(tmp_path / "a.tif")[0][key] for key in ("tiles", "tiles_read")] == [24, 8]


@pytest.mark.parametrize("layout", [{"tile": (32, 32)}, {"rowsperstrip": 5}])
def test_a_tiff_that_is_read_by_region_gives_what_its_pixels_do(predictor, layout, tmp_path, monkeypatch):
    pixels, _ = sheet(7, True, (100, 300))
    tifffile.imwrite(tmp_path / "a.tif", pixels, compression="zlib", **layout)
    monkeypatch.setattr(large, "_WHOLE_PIXELS", 100)
    for budget in (1, 0.3):
        found, wanted = predictor.predict([tmp_path / "a.tif", pixels], budget=budget)
        assert found["score"] == pytest.approx(wanted["score"], abs=0.02)  # Regions are shrunk by another filter.
        assert (found["regions"][0]["box"], found["tiles_read"]) == (wanted["regions"][0]["box"], wanted["tiles_read"])


def test_of_an_image_with_too_many_patches_the_decisive_ones_are_kept(predictor, monkeypatch):
    pixels, _ = sheet(9, True, (160, 160))
    (whole,) = predictor.predict(pixels)
    monkeypatch.setattr(bags, "MAX_PATCHES", 800)
    sizes = []
    with predictor.model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1])):
        (bounded,) = predictor.predict(pixels)
    assert sizes == [800]
    assert bounded["score"] == pytest.approx(whole["score"], abs=1e-4)
    assert bounded["regions"][0]["box"] == whole["regions"][0]["box"]


def test_a_budget_reads_that_fraction_and_finds_the_spot_more_often_than_chance(predictor, run, root, capsys):
    sheets = [sheet(seed, True) for seed in range(3000, 3012)]
    results = predictor.predict([pixels for pixels, _ in sheets], budget=0.25)
    assert {(x["tiles"], x["tiles_read"]) for x in results} == {(24, 6)}
    assert sum(holds(x["regions"][0]["box"], spot) for x, (_, spot) in zip(results, sheets, strict=True)) >= 9
    assert json.loads(call(capsys, "eval", run.folder, root / "sheets", "--budget", 0.25, "--json").out)["count"] == 6
    for wrong in (0, 1.5, "half"):
        with pytest.raises(ConfigError, match="budget"):
            predictor.predict(sheets[0][0], budget=wrong)


def test_the_command_lists_the_first_region_and_goes_on_past_a_bad_file(run, root, capsys, tmp_path):
    path, bad = root / "sheets/test/spot/1001.png", tmp_path / "bad.tif"
    box = json.loads(call(capsys, "predict", run.folder, path, "--json").out)["regions"][0]["box"]
    assert call(capsys, "predict", run.folder, path).out.split()[-4:] == list(map(str, box))
    bad.write_bytes(b"II*\0" + bytes(20))
    call(capsys, "predict", run.folder, bad, path, "--skip-unreadable", "--out", tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text("utf-8-sig").split()[0] == "input,label,score,x1,y1,x2,y2,familiar"
    with pytest.raises(DatasetError, match=r"bad\.tif"):
        foveal.load(run).predict(bad)


def test_a_model_that_is_saved_from_python_is_the_same(predictor, tmp_path):
    pixels, _ = sheet(1, True)
    assert foveal.load(foveal.save(predictor.model, tmp_path)).predict(pixels) == predictor.predict(pixels)


def test_bags_that_do_not_fit_in_memory_give_the_same_model(run, train, tmp_path):
    again = train(tmp_path, **{"input.cache_gb": 0})
    assert (again.folder / "model.safetensors").read_bytes() == (run.folder / "model.safetensors").read_bytes()


def test_with_no_flags_a_small_sign_is_read_in_tiles_and_a_photo_whole(train, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "_CPU_PATCHES", 4)
    unset = {"model": None, "scale": None, "image_size": None, "epochs": 1}
    data = write_sheets(tmp_path / "sheets", 12, 2, (96, 128))
    run = train(tmp_path / "tiled", data, **unset)
    assert read(run, "config.json")["tiles"]["aggregators"] == ["abmil", "bixt"]
    assert run.scores["test"]["accuracy"] == read(run, "scores.json")["aggregators"]["test"]["bixt"]["auc"] == 1

    for path in data.glob("*/spot/*"):  # Now the whole image shows its class.
        Image.fromarray(np.asarray(Image.open(path)) // np.uint8([1, 3, 3])).save(path)
    run, plain = (
        train(tmp_path / "whole", data, **unset),
        train(tmp_path / "plain", data, **unset | {"model": "vpt_deep"}),
    )
    assert (run.folder / "model.safetensors").read_bytes() == (plain.folder / "model.safetensors").read_bytes()


def test_a_label_that_the_whole_surface_shows_is_learnt_from_one_image_each(train, tmp_path):
    for split, seed in (("train", 0), ("val", 1)):
        for name, tint in (("grey", 1), ("red", [1, 3, 3]), ("blue", [3, 3, 1])):
            (folder := tmp_path / "data" / split / name).mkdir(parents=True)
            Image.fromarray(sheet(seed, False)[0] // np.uint8(tint)).save(folder / "a.png")
    assert train(tmp_path / "run", tmp_path / "data").scores["val"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [({"model": "lora"}, "reads whole images"), ({"augment.flip": True}, "augment.flip"), ({"scale": 9}, "scale")],
)
def test_what_cannot_go_with_tiles_is_refused(train, tmp_path, options, words):
    with pytest.raises(ConfigError, match=words):
        train(tmp_path, **options)


def test_each_patch_is_averaged_with_the_one_over_it_in_a_view_of_half_the_size(predictor):
    pixels, model, given = sheet(3, True, (64, 96))[0], predictor.model, []
    with model.register_forward_pre_hook(lambda _, inputs: given.append(inputs)):
        predictor.predict(pixels)

    @torch.no_grad()
    def features(image):
        mean, std = (255 * torch.tensor(model.tower.pretrained_cfg[key]) for key in ("mean", "std"))
        tiles = ((torch.tensor(np.asarray(image)) - mean) / std).unfold(0, 16, 16).unfold(1, 16, 16)
        found = model.encode(tiles.flatten(0, 1)).view(*tiles.shape[:2], 4, 4, -1)
        return found.transpose(1, 2).flatten(0, 1).flatten(1, 2)

    wider = features(Image.fromarray(pixels).resize((48, 32), Image.Resampling.BICUBIC))
    wanted = (features(pixels) + wider.repeat_interleave(2, 0).repeat_interleave(2, 1)) / 2
    found, places = given[0][0][0], (given[0][1][0] * torch.tensor([16, 24])).long()
    torch.testing.assert_close(found, wanted[*places.T], rtol=0, atol=0.02)
