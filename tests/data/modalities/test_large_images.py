"""Windows of large TIFFs hold what the whole image holds there."""

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from foveal.data.io.images import decoding
from foveal.data.modalities.images import large
from foveal.data.modalities.images.bands import Decoding
from foveal.data.modalities.images.preprocess import to_pixels
from foveal.errors import DatasetError

HEIGHT, WIDTH = 400, 528
RGB = np.array(
    Image.fromarray(np.random.default_rng(0).integers(1, 256, (25, 33, 3), np.uint8)).resize((WIDTH, HEIGHT))
)
RGB = RGB.clip(min=1)
TILED = {"tile": (64, 64), "compression": "zlib"}


def halved(array, times=1):
    return np.asarray(Image.fromarray(array).reduce(2**times))


def slide(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB, description="Aperio Image Library\n528x400|AppMag = 20", metadata=None, **TILED)
        file.write(halved(RGB, 3), description="Aperio Image Library\nthumbnail", metadata=None)
        file.write(halved(RGB, 2), description="Aperio Image Library\nlevel", metadata=None, **TILED)
        file.write(RGB[:90, :90], description="Aperio Image Library\nlabel 90x90", metadata=None, subfiletype=1)
        file.write(RGB[:90, :400], description="Aperio Image Library\nmacro 400x90", metadata=None, subfiletype=9)


def ome(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        options = {"photometric": "minisblack", **TILED}
        file.write(RGB.transpose(2, 0, 1), subifds=1, metadata={"axes": "CYX"}, **options)
        file.write(halved(RGB).transpose(2, 0, 1), subfiletype=1, **options)


def geotiff(path, pixels=RGB, mask=None, **options):
    options |= {"count": pixels.shape[2], "crs": "EPSG:32640", "transform": rasterio.Affine(2, 0, 3e5, 0, -2, 27e5)}
    with rasterio.open(path, "w", "COG", WIDTH, HEIGHT, dtype=pixels.dtype, blocksize=128, **options) as file:
        file.write(pixels.transpose(2, 0, 1))
        if mask is not None:
            file.write_mask(mask)


WRITERS = {
    "tiles": lambda path: tifffile.imwrite(path, RGB, **TILED),
    "strips": lambda path: tifffile.imwrite(path, RGB, rowsperstrip=7, compression="lzw"),
    "raw": lambda path: tifffile.imwrite(path, RGB, bigtiff=True, byteorder=">"),
    "planes": lambda path: tifffile.imwrite(path, RGB.transpose(2, 0, 1), photometric="rgb", planarconfig=2, **TILED),
    "channels": lambda path: tifffile.imwrite(path, RGB.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}),
    "slide": slide,
    "ome": ome,
    "cog": geotiff,
}


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    monkeypatch.setattr(large, "_WHOLE_PIXELS", 1000)
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)


def read(source, box, size, chosen=None, channels=3):
    with large.LargeImage(source, chosen or Decoding(), channels) as image:
        assert image.size == (WIDTH, HEIGHT)
        window = image.read(box, size)
    return to_pixels(window.image).permute(1, 2, 0).numpy().astype(float), window.missing


def test_a_window_is_the_same_when_it_is_read_in_parts(tmp_path, monkeypatch):
    geotiff(path := tmp_path / "a.tif", mask=np.arange(HEIGHT)[:, None].repeat(WIDTH, 1) > 50)
    whole = read(path, (8, 0, 520, 400), (384, 300))
    monkeypatch.setattr(large, "_READ_VALUES", 100_000)
    pixels, missing = read(path, (8, 0, 520, 400), (384, 300))
    assert np.abs(pixels - whole[0]).max() <= 1
    assert np.array_equal(missing, whole[1])


@pytest.mark.parametrize("kind", WRITERS)
def test_a_window_is_that_of_the_whole_image(kind, tmp_path):
    WRITERS[kind](path := tmp_path / "a.tif")
    assert np.array_equal(read(path, (70, 50, 528, 333), (458, 283))[0], RGB[50:333, 70:])
    for box, size in (
        ((0, 0, WIDTH, HEIGHT), (132, 100)),
        ((100.5, 60, 428, 400), (160, 170)),
        ((0, 0, 528, 400), (44, 33)),
    ):
        assert np.abs(read(path, box, size)[0] - read(RGB, box, size)[0]).mean() < 4
    small = decoding.decode(path, at_least=(8, 8))
    assert (small.height, small.width) == (HEIGHT, WIDTH)
    assert np.abs(np.asarray(small.image, float) - RGB).max() == 0


def test_neighbouring_windows_join_without_a_seam(tmp_path):
    WRITERS["tiles"](path := tmp_path / "a.tif")
    left, right = (read(path, (x, 0, x + 264, HEIGHT), (88, 133))[0] for x in (0, 264))
    assert np.abs(np.hstack([left, right]) - read(RGB, (0, 0, WIDTH, HEIGHT), (176, 133))[0]).max() <= 1


@pytest.mark.parametrize("form", ["nodata", "mask", "alpha"])
def test_nodata_is_known_also_in_a_window_that_holds_nothing_else(form, tmp_path):
    valid, path = np.broadcast_to(np.arange(WIDTH) >= 200, (HEIGHT, WIDTH)), tmp_path / "a.tif"
    if form == "alpha":
        tifffile.imwrite(path, np.dstack([RGB, valid * np.uint8(255)]), extrasamples=["unassalpha"], **TILED)
    else:
        geotiff(
            path,
            *((RGB * valid[..., None],) if form == "nodata" else (RGB, valid)),
            nodata=0 if form == "nodata" else None,
        )
    pixels, missing = read(path, (0, 0, 100, 100), (50, 50))
    assert missing.all()
    assert np.ptp(pixels) == 0
    assert np.array_equal(read(path, (150, 0, 250, 9), (100, 9))[1], ~valid[:9, 150:250])


def test_deep_bands_are_on_the_models_scale_in_every_window(tmp_path):
    values = np.dstack([RGB, RGB[..., :2]]).astype(np.uint16) * 10
    geotiff(path := tmp_path / "a.tif", values)
    chosen = Decoding(bands=(5, 1), low=(0, 0), high=(2550, 2550))
    assert np.allclose(read(path, (9, 9, 20, 30), (11, 21), chosen, 2)[0], RGB[9:30, 9:20, [1, 0]], atol=1e-3)


def test_damage_and_absurd_sizes_name_the_file(tmp_path):
    WRITERS["tiles"](path := tmp_path / "a.tif")
    with tifffile.TiffFile(path) as file:
        offset = file.pages.first.dataoffsets[-1]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 50)
    with pytest.raises(DatasetError, match=r"a\.tif: it is damaged"):
        read(path, (0, 0, WIDTH, HEIGHT), (50, 50))
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in ("ImageWidth", "ImageLength"):
            file.pages.first.tags[name].overwrite(2**31, dtype=4)
    with pytest.raises(DatasetError, match=r"a\.tif: .* over the limit"):
        read(path, (0, 0, WIDTH, HEIGHT), (50, 50))
