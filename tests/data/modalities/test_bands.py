"""Deep pixels, bands, nodata and colour profiles reach the model as they were saved."""

import io
import json
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms
from tiny_vits import from_transformers

import foveal
from foveal.data.dataset import Record
from foveal.data.io.images.decoding import decode_file, open_image, read_header
from foveal.data.io.images.inspection import examine_all
from foveal.data.modalities.images.bands import Decoding, fit_decoding
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import ConfigError, DatasetError

pytestmark = pytest.mark.usefixtures("no_charts")

DEEP = np.random.default_rng(0).integers(0, 4096, (16, 20, 6), dtype=np.uint16)
BYTES = (DEEP >> 4).astype(np.uint8)
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}
TINY = {"model": "bixt", "arch": {"depth": 1, "embed_dim": 16, "num_heads": 2}, "epochs": 1, "quiet": True}


def tiff(path, values, nodata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = [(42113, "s", 0, str(nodata))] * (nodata is not None)
    tifffile.imwrite(path, values, **{"extratags": tags} | options)
    return path


def fitted(paths, channels=1, bands=None):
    decoding = fit_decoding([Record(path, stats=stats) for path, stats in examine_all(paths)], channels, bands)
    return Preprocessing(16, 20, "pad", (0.0,) * channels, (1.0,) * channels, decoding=decoding)


@pytest.mark.parametrize(
    ("values", "axes", "options"),
    [
        (DEEP[..., :3], (0, 1, 2), {"photometric": "rgb", "compression": "lzw"}),
        (DEEP[..., :3], (2, 0, 1), {"photometric": "rgb", "planarconfig": "separate", "byteorder": ">"}),
        (BYTES[..., :4], (0, 1, 2), {"photometric": "rgb"}),  # Marked as alpha, as GDAL does too.
        (BYTES[..., :4], (0, 1, 2), {"photometric": "rgb", "extrasamples": [0]}),
        (DEEP[..., :2] / 7, (0, 1, 2), BANDS | {"compression": "zstd", "tile": (16, 16)}),
        (DEEP, (0, 1, 2), BANDS | {"bigtiff": True}),
        (DEEP, (0, 1, 2), {}),
        (BYTES[..., :3], (2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (DEEP, (2, 0, 1), {"ome": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_a_tiff_gives_every_value_of_every_band(tmp_path, values, axes, options):
    path = tiff(tmp_path / "a.tif", values.transpose(axes), **options)
    assert np.array_equal(decode_file(path).raster().values, values)
    assert read_header(path) == (20, 16, 1)


def test_16_bit_colour_keeps_every_bit(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(DEEP[..., :3].copy()))
    (tmp_path / "a.ppm").write_bytes(b"P6 20 16 65535\n" + DEEP[..., :3].astype(">u2").tobytes())
    for name in ("a.png", "a.ppm"):
        assert np.array_equal(decode_file(tmp_path / name).raster().values, DEEP[..., :3])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_a_photo_is(tmp_path, orientation):
    tags, photo = [(274, "H", 1, orientation)], BYTES[..., :3]
    paths = [tiff(tmp_path / f"{x.dtype}.tif", x, extratags=tags) for x in (photo, photo * np.uint16(257))]
    assert np.array_equal(*map(open_image, paths))


def test_real_transparency_and_previews_are_no_bands(tmp_path):
    values = np.dstack([BYTES[..., :3], np.where(BYTES[..., 3] > 99, 255, 0).astype(np.uint8)])
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(values)
        file.write(values[::2, ::2], subfiletype=1)
    assert np.array_equal(decode_file(tmp_path / "a.tif").image, open_image(values))


@pytest.mark.parametrize("options", [{}, {"imagej": True, "metadata": {"axes": "ZYX"}}, {"metadata": {"axes": "TYX"}}])
def test_a_stack_is_refused(tmp_path, options):
    with pytest.raises(DatasetError, match="6 pages"):
        open_image(tiff(tmp_path / "a.tif", DEEP.transpose(2, 0, 1), **options))


def test_one_scale_keeps_brightness_and_fine_steps_and_ignores_a_hot_pixel(tmp_path):
    dim, hot = DEEP[..., 0], DEEP[..., 0].copy()
    hot[0, 0] = 65535
    paths = [tiff(tmp_path / f"{i}.tif", x) for i, x in enumerate((dim, dim + 1, dim + 2000, hot))]
    assert (np.asarray(open_image(paths[3])) != open_image(paths[0])).sum() == 1  # With no scale to go by, too.
    dim, stepped, bright, hot = map((frame := fitted(paths)).load, paths)
    assert frame.decoding.high[0] < 6100
    assert (dim < stepped).all()
    assert (bright - dim).min() > 70
    assert (hot != dim).sum() == 1
    assert 255 < hot.max() < 600


@pytest.mark.parametrize(
    ("dtype", "fill", "tag"), [("i2", -500, -500), ("u2", 65535, 65535), ("f4", np.nan, None), ("f4", -9999, None)]
)
def test_nodata_has_no_part_in_the_scale(tmp_path, dtype, fill, tag):
    values = DEEP[..., 0].astype(dtype)
    values[:8] = fill
    frame = fitted([path := tiff(tmp_path / "a.tif", values, tag)])
    assert 0 <= frame.decoding.low[0] < frame.decoding.high[0] < 4096
    assert (frame.load(path)[0, :8] == 128).all()


def test_an_8_bit_copy_is_read_on_the_same_scale_or_refused(tmp_path):
    frame = fitted([path := tiff(tmp_path / "a.tif", DEEP[..., 0])])
    assert (frame.load(path) - frame.load(BYTES[..., 0])).abs().max() < 1.1
    with pytest.raises(DatasetError, match="original file"):
        fitted([tiff(tmp_path / "b.tif", DEEP[..., 0] / 100 + 20)]).load(BYTES[..., 0])


def test_bands_are_chosen_in_order(tmp_path):
    path = tiff(tmp_path / "a.tif", BYTES, **BANDS)
    assert np.array_equal(fitted([path], 2, (6, 1)).load(path).permute(1, 2, 0), BYTES[..., [5, 0]])
    for channels, bands, cause in ((1, (7,), "6 bands.*band 7"), (3, None, "6 bands.*reads 3")):
        with pytest.raises(DatasetError, match=f"a.tif: .*{cause}"):
            fitted([path], channels, bands).load(path)
    with pytest.raises(ConfigError, match="count from 1"):
        foveal.train(tmp_path, out=tmp_path / "run", bands="0,1")


def test_profiles_are_applied_except_by_earlier_models(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    wide = bytearray(srgb)
    struct.pack_into(">3i", wide, struct.unpack_from(">I", wide, wide.index(b"rXYZ", 128) + 4)[0] + 8, 45000, 16000, 0)
    photo = Image.fromarray(BYTES[..., :3] // 2 + 60)
    expected = np.asarray(ImageCms.profileToProfile(photo, io.BytesIO(wide), ImageCms.createProfile("sRGB")))
    for name, profile in {"wide": bytes(wide), "srgb": srgb, "damaged": b"profile"}.items():
        photo.save(tmp_path / f"{name}.png", icc_profile=profile)
        assert np.array_equal(open_image(tmp_path / f"{name}.png"), expected if name == "wide" else photo)
    deep = tiff(tmp_path / "a.tif", np.asarray(photo) * np.uint16(257), iccprofile=bytes(wide))
    assert np.abs(decode_file(deep).raster().values / 257 - expected).mean() < 0.5
    assert len({stats.digest for _, stats in examine_all(list(tmp_path.glob("*.png")))}) == 1

    earlier = Preprocessing.restored({"height": 16, "width": 20, "fit": "pad", "mean": [0] * 3, "std": [1] * 3})
    assert earlier.decoding == Decoding(legacy=True)
    for path in (tmp_path / "wide.png", deep):
        assert np.array_equal(earlier.load(path).permute(1, 2, 0), photo)


def test_heic_opens_with_its_extra(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 32), "red")).save(tmp_path / "a.heic")
    assert np.allclose(open_image(tmp_path / "a.heic"), (255, 0, 0), atol=4)
    assert read_header(tmp_path / "a.heic") == (64, 32, 1)


def scene(seed, level):
    """Only the last of its five bands has the `level`."""
    return (np.random.default_rng(seed).normal(1000, 5, (16, 16, 5)) + np.eye(5)[4] * level).astype(np.float32)


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    root = tmp_path_factory.mktemp("bands")
    for seed in range(24):
        split = ("train", "train", "val")[seed % 3]
        tiff(root / split / "ab"[seed % 2] / f"{seed}.tif", scene(seed, seed % 2 * 100), **BANDS)
    return root


def test_a_backbone_and_its_probe_learn_from_an_extra_band(classes, tmp_path):
    from_transformers("Dinov2").save_pretrained(tmp_path / "vit")
    run = foveal.train(classes, out=tmp_path / "run", backbone=tmp_path / "vit", image_size=16, epochs=1, quiet=True)
    assert run.scores["val"]["accuracy"] == run.probe["val"]["accuracy"] == 1
    predictor, inputs = foveal.load(run.folder), [scene(50, 0), classes / "val/b/5.tif"]
    assert [row["label"] for row in predictor.predict(inputs)] == ["a", "b"]
    assert predictor.explain(inputs[1])
    model, x = predictor.model, torch.randn(2, 5, 16, 16)
    torch.testing.assert_close(model.forward_head(model.forward_features(x)), model(x))

    again = foveal.save(model, tmp_path / "copy")
    assert list(foveal.load(again).predict(inputs)) == list(predictor.predict(inputs))
    tuned = foveal.train(classes, out=tmp_path / "tuned", init=run.folder, epochs=1, quiet=True)
    before, after = (json.loads((x.folder / "config.json").read_text())["preprocessing"] for x in (run, tuned))
    assert before == after


@pytest.mark.parametrize("augment", [{"jitter": 0.2, "crop": True}, {"offset_crop": True, "three_augment": True}])
def test_bands_pass_through_augmentation(classes, tmp_path, augment):
    run = foveal.train(classes, out=tmp_path, bands="5,1", augment=augment, **TINY)
    assert foveal.load(tmp_path).evaluate(classes)["loss"] == run.scores["val"]["loss"]


def test_masks_are_learnt_from_bands(tmp_path):
    (tmp_path / "data/masks").mkdir(parents=True)
    for seed in range(6):
        mask = np.tile(np.arange(16) > 4 + seed, (16, 1))
        path = tiff(tmp_path / f"data/images/{seed}.tif", scene(seed, 100 * mask[..., None]), **BANDS)
        Image.fromarray(mask.astype(np.uint8)).save(tmp_path / f"data/masks/{seed}.png")
    from_transformers("Dinov2").save_pretrained(tmp_path / "vit")
    foveal.train(tmp_path / "data", out=tmp_path / "run", backbone=tmp_path / "vit", epochs=1, quiet=True)
    (result,) = (predictor := foveal.load(tmp_path / "run")).predict(path)
    assert (result["mask"] == mask).mean() > 0.8
    assert predictor.overlay(path, result["mask"]).mode == "RGB"


def test_completion_fills_nodata(classes, tmp_path):
    foveal.train(classes, out=tmp_path / "run", task="complete", epochs=1, quiet=True)
    values = scene(0, 0)
    values[:4] = np.nan
    (result,) = foveal.load(tmp_path / "run").predict(tiff(tmp_path / "a.tif", values, **BANDS))
    assert np.array_equal(result["given"], ~np.isnan(values[..., 0]))
