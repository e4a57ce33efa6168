"""Segmentation of large images in tiles."""

import json
import shutil

import numpy as np
import pytest
import rasterio
import tifffile
import torch
import torch.nn.functional as F
from command_line import call
from PIL import Image
from run_folders import read
from tiny_items import write_scenes_with_masks
from tiny_vits import from_transformers
from untraced import without_tracing

import foveal
from foveal.data.io.images import decoding, mask_regions
from foveal.data.io.images.regions import DrawnMask
from foveal.data.layouts.masks import Legend, load_mask, tiff_values
from foveal.data.modalities.images import large
from foveal.engine import fit
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.tasks.segment import scales, scenes

pytestmark = pytest.mark.usefixtures("no_charts")

PLACE = {"crs": "EPSG:32640", "transform": rasterio.Affine(2, 0, 3e5, 0, -2, 27e5)}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    torch.manual_seed(0)
    from_transformers("Dinov2").save_pretrained(backbone := tmp_path_factory.mktemp("backbone"))
    return {"backbone": backbone, "epochs": 1, "batch_size": 16, "device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_scenes_with_masks(tmp_path_factory.mktemp("data") / "scenes", [("train", 3)], (130, 170))


@pytest.fixture(scope="module")
def run(data, quick, tmp_path_factory):
    options = quick | {"scale": 0.5, "image_size": (16, 24), "epochs": 8}
    return foveal.train(data, out=tmp_path_factory.mktemp("runs") / "a", **options)


@pytest.fixture
def planned(quick, tmp_path, monkeypatch):
    """Gives the task of a run that stops before it trains."""

    def stop(job):
        raise StopIteration(create(job))

    def plan(data, **options):
        monkeypatch.setattr(fit, "create_task", stop)
        with pytest.raises(StopIteration) as stopped:
            foveal.train(data, out=tmp_path / "planned", **quick | options)
        return stopped.value.value

    create = fit.create_task
    return plan


def scene(data):
    return np.array(Image.open(data / "train" / "images" / "0.png"))


def geotiff(path, pixels, **options):
    height, width, count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **PLACE, **options) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


@pytest.mark.parametrize("size", [(130, 170), (300, 530), (20, 600), (8, 10)])
def test_a_mask_is_the_blend_that_the_export_describes(run, data, size):
    predictor, pixels = foveal.load(run), np.tile(scene(data), (3, 4, 1))[: size[0], : size[1]]
    frame, small = (
        read(run, "config.json")["preprocessing"],
        Image.fromarray(pixels).resize((size[1] // 2, size[0] // 2)),
    )
    image = torch.tensor(np.array(small)).permute(2, 0, 1).float()
    image = F.pad(image, (0, max(0, 24 - small.width), 0, max(0, 16 - small.height)), value=128)
    image = (image / 255 - torch.tensor(frame["mean"])[:, None, None]) / torch.tensor(frame["std"])[:, None, None]

    def tiles(length, tile):
        count = 1 + int(np.ceil((length - tile) / (tile * 7 / 8)))
        centres = torch.arange(tile) + 0.5
        ramp = (centres.minimum(tile - centres) / (tile / 8)).clamp(max=1)
        return [(slice(x, x + tile), ramp) for x in np.linspace(0, length - tile, count).round().astype(int)]

    places = [(y, x, a[:, None] * b) for y, a in tiles(image.shape[1], 16) for x, b in tiles(image.shape[2], 24)]
    logits, total = torch.zeros(3, *image.shape[1:]), torch.zeros(image.shape[1:])
    with torch.no_grad():
        outputs = predictor.model(torch.stack([image[:, y, x] for y, x, _ in places]))
    for own, (y, x, weights) in zip(outputs, places, strict=True):
        logits[:, y, x] += own * weights
        total[y, x] += weights
    logits = (logits / total)[None, :, : small.height, : small.width]
    (result,) = predictor.predict(pixels)
    assert (result["mask"] == F.interpolate(logits, size, mode="bilinear")[0].argmax(0).numpy()).mean() > 0.97
    assert sum(result["shares"].values()) == pytest.approx(1, abs=1e-4)


def test_scores_are_those_of_the_predicted_masks_and_eval_knows_the_blocks(run, data, capsys):
    predictor = foveal.load(run)
    masks = [x["mask"][1:] for x in predictor.predict(data / "train" / "images")]
    truths = [np.asarray(Image.open(path))[1:] for path in sorted(data.glob("train/masks/*"))]
    right = sum((mask == truth).sum() for mask, truth in zip(masks, truths, strict=True))
    whole = predictor.evaluate(data, split="all", quiet=True)
    assert (whole["count"], whole["seen_in_training"]) == (3, 3)
    assert whole["accuracy"] == pytest.approx(right / sum(x.size for x in truths))
    assert whole["accuracy"] > 0.75
    printed = call(capsys, "eval", run.folder, data, "--json")
    assert json.loads(printed.out) == {"split": "val", "skipped": 0, "seen_in_training": 0, **run.scores["val"]}
    assert "blocks that it did not train on" in printed.err


def test_no_training_window_touches_a_validation_block_and_folds_share_none(planned, data, run):
    options, held = {"scale": 0.5, "image_size": (16, 24)}, []
    for fold in (1, 2):
        task = planned(data, folds=2, input={"fold": fold}, **options)
        held.append({x.input for x in task.splits["val"].records})
        for path, (left, top, right, bottom) in held[-1]:
            boxes = np.array([x.input.box for x in task.splits["train"].records if x.input.path == path]).reshape(-1, 4)
            assert not ((boxes[:, :2] < (right, bottom)) & (boxes[:, 2:] > (left, top))).all(1).any()
    assert not held[0] & held[1]
    assert (
        sum((box[2] - box[0]) * (box[3] - box[1]) for _, box in held[0] | held[1]) == 130 * 170 + 137 * 165 + 144 * 160
    )

    again = planned(data, init=run.folder, backbone=None, seed=5)
    assert again.tiling.scale == 0.5
    assert {x.digest for x in again.splits["val"].records} == set(read(run, "splits.json")["val"])


def test_many_scenes_are_held_out_whole_and_the_windows_are_bounded(planned, tmp_path):
    many = write_scenes_with_masks(tmp_path / "many", [("train", 20)], (40, 50))
    task = planned(many, scale=1, image_size=16, segment={"windows": 30})
    val, train = task.splits["val"].records, task.splits["train"].records
    assert (len(val), len(train)) == (4, 30)
    assert not {x.input for x in val} & {x.input.path for x in train}
    assert len(planned(many, scale=1, image_size=16, epochs=None, minutes=1e-4).splits["train"]) == 16
    with pytest.raises(ConfigError, match="Add --scale"):
        planned(many, segment={"windows": 30})


def test_tiles_are_chosen_only_where_shrinking_loses_the_labels(planned, data, tmp_path, monkeypatch):
    assert planned(data).config.scale is None
    monkeypatch.setattr(scales, "_LARGE_SIDE", 64)
    monkeypatch.setattr(scales, "_HEAD_CELLS", 8)
    monkeypatch.setattr("foveal.data.modalities.images.defaults._DENSE_SIDE", 24)
    task = planned(data)
    assert task.config.scale >= 0.5
    assert "on the shrunk images" in task.data.notes[-1]
    assert planned(data, image_size=24).config.scale is None
    assert planned(data, epochs=None, minutes=1e-5).config.scale is None

    photos = shutil.copytree(data, tmp_path / "photos")
    for path in photos.glob("train/masks/*"):
        width, height = Image.open(path).size
        Image.fromarray(np.array([[0, 1]], np.uint8)).resize((width, height), Image.NEAREST).save(path)
    monkeypatch.setattr(scales, "choose_scale", None)
    assert planned(photos).config.scale is None


@pytest.mark.parametrize("tiled", [True, False])
def test_a_geotiff_gives_a_geotiff_with_its_place_and_its_nodata(run, data, tiled, tmp_path, capsys, monkeypatch):
    pixels = np.tile(scene(data), (3, 2, 1)).clip(min=1)
    pixels[:131, :277] = 0
    path, out = (
        geotiff(tmp_path / "city.tif", pixels, nodata=0, tiled=tiled, compress="lzw"),
        tmp_path / "out" / "masks",
    )
    (wanted,) = foveal.load(run).predict(path)
    monkeypatch.setattr(large, "_WHOLE_PIXELS", 1000)
    monkeypatch.setattr(scenes, "_OVERLAY_SIDE", 300)
    monkeypatch.setattr(scenes, "_MAPPED_PIXELS", 1000)
    (mapped,) = foveal.load(run).predict(path)
    assert isinstance(mapped["mask"], np.memmap)
    assert (mapped["mask"] == wanted["mask"]).mean() > 0.995
    assert foveal.load(run).overlay(path, mapped["mask"]).height < 390
    for flags in ((), ("--overwrite",)):
        assert json.loads(call(capsys, "predict", run.folder, path, "--out", out, "--json", *flags).out)["shares"]
    with rasterio.open(out / "city.tif") as file:
        assert (file.crs, file.transform, file.nodata) == (PLACE["crs"], PLACE["transform"], 255)
        assert (file.block_shapes, file.compression.name) == ([(256, 256)], "deflate")
        assert np.array_equal(file.read_masks(1) == 0, ~pixels.any(2))
        assert np.array_equal(file.read(1), mapped["mask"].astype(np.uint8))
    assert Image.open(out / "city-overlay.jpg").height < 390


def test_blank_and_nodata_tiles_skip_the_backbone_and_damage_is_named(run, tmp_path):
    predictor, batches = foveal.load(run), []
    predictor.model.head.register_forward_hook(lambda _, __, logits: batches.append(len(logits)))
    pixels = np.full((300, 300, 3), 200, np.uint8)
    predictor.predict(pixels)
    (empty,) = predictor.predict(
        path := geotiff(tmp_path / "a.tif", pixels, nodata=200, tiled=True, compress="deflate")
    )
    assert (batches, empty["shares"], empty["mask"].max()) == ([1], {}, -1)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DatasetError, match=r"a\.tif"):
        predictor.predict(path)


def test_huge_deep_images_and_their_masks_are_never_decoded_whole(data, quick, tmp_path, monkeypatch):
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    pixels, mask = np.tile(scene(data), (2, 1, 1)), np.tile(Image.open(data / "train" / "masks" / "0.png"), (2, 1))
    bands = np.dstack([pixels, pixels[..., :2]]).astype(np.uint16) * 37 + 1
    bands[:40] = 0
    geotiff(tmp_path / "data" / "images" / "a.tif", bands, tiled=True, nodata=0)
    tifffile.imwrite(tmp_path / "data" / "masks" / "a.tif", mask, tile=(64, 64), compression="zlib")
    for module, name in ((large, "_WHOLE_PIXELS"), (decoding, "MAX_PIXELS"), (mask_regions, "_WHOLE_PIXELS")):
        monkeypatch.setattr(module, name, 1000)
    monkeypatch.setattr(mask_regions, "_BAND_PIXELS", 1000)
    monkeypatch.setattr(mask_regions, "decode_mask", None)
    monkeypatch.setattr("foveal.data.io.images.tiff.read_tiff", None)
    trained = foveal.train(tmp_path / "data", out=tmp_path / "run", scale=0.5, image_size=24, **quick)
    scores = foveal.load(trained).evaluate(tmp_path / "data", split="all", quiet=True)
    assert [x["count"] for x in scores["classes"]] == np.bincount(mask[40:].ravel())[:3].tolist()


def test_outlines_are_drawn_by_region(monkeypatch, tmp_path):
    polygon = np.array([[3.2, 4.1], [80.3, 20.7], [40.6, 70.2]])
    drawn = DrawnMask(tmp_path / "a.tif", 90, 75, [("a", polygon)], {"a": 1})
    monkeypatch.setattr(mask_regions, "_WHOLE_PIXELS", 1000)
    with mask_regions.mask_regions(drawn) as regions:
        for part in ((slice(10, 60, 1), slice(30, 90, 1)), (slice(1, 75, 4), slice(7, 88, 3))):
            assert np.array_equal(regions.read(*part).values, drawn.draw()[part])


@pytest.mark.parametrize(
    "legend",
    [
        Legend(("a", "b"), (0, 255), (0, 0xFFFFFF), (), False),
        Legend(("a", "b"), (0xFF0000, 0x00FF00), (0xFF0000, 0x00FF00), (0,), True),
    ],
)
def test_a_written_tiff_is_a_mask_of_the_same_classes(legend, tmp_path):
    classes, (values, colours) = np.arange(600).reshape(20, 30) % 2, tiff_values(legend)
    tifffile.imwrite(image := tmp_path / "image.tif", np.zeros((20, 30), np.uint8))
    mask_regions.write_tiff_mask(tmp_path / "mask.tif", iter([classes]), values, colours, image)
    assert np.array_equal(load_mask(tmp_path / "mask.tif", legend), classes)
    assert len(set(values)) == len(set(colours)) == 3


def test_the_tiling_is_saved_exported_and_checked(run, tmp_path):
    tiling = {"scale": 0.5, "overlap": 0.125}
    copy = foveal.save(foveal.load(run).model, tmp_path / "copy")
    config = read(copy, "config.json")
    assert config["tiling"] == tiling
    with without_tracing():
        (file,) = foveal.export(copy, format="pt2", out=tmp_path)
    described = file.description.read_text()
    assert json.loads(described)["tiling"] == tiling
    assert "weighted mean" in described
    assert "tiling.scale" in described
    del config["checksum"]
    (copy / "config.json").write_text(json.dumps(config | {"tiling": {"scale": 0}}))
    with pytest.raises(ModelError, match=r"tiling\.scale"):
        foveal.load(copy)
