import struct
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from foveal.data.io.images.decoding import decode_file, find_images, open_image
from foveal.errors import DatasetError

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def saved(path, image, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def pixels(source):
    return np.asarray(open_image(source))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP", "PPM"])
def test_contents_decide_the_format(tmp_path, kind):
    assert np.array_equal(pixels(saved(tmp_path / "a.jpg", RGB, format=kind, lossless=True)), RGB)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.mpo", "a.tiff"])
def test_further_frames_are_refused_except_a_photos_previews(tmp_path, name):
    first, second = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    path = saved(tmp_path / name, first, save_all=True, append_images=[second])
    assert np.allclose(decode_file(path, legacy=True).image, (255, 0, 0), atol=2)
    if name == "a.mpo":
        assert np.allclose(pixels(path), (255, 0, 0), atol=2)
    else:
        with pytest.raises(DatasetError, match=r"2 (pages|frames)"):
            open_image(path)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, name, orientation):
    turned = RGB.transpose(1, 0, 2)
    upright = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1], turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]]
    path = saved(tmp_path / name, RGB, exif=exif(orientation), lossless=True)
    with open(path, "rb") as file:
        for source in (path, open_image(path), Image.open(file)):
            assert np.array_equal(pixels(source), upright[orientation - 1])


@pytest.mark.filterwarnings("error")
def test_corrupt_exif_is_ignored_quietly(tmp_path):
    path = saved(tmp_path / "a.jpg", RGB, exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12")
    assert pixels(path).shape == RGB.shape


def test_a_jpeg_is_decoded_small_but_at_twice_the_upright_size(tmp_path):
    path = saved(tmp_path / "a.jpg", Image.new("RGB", (1600, 400)), exif=exif(6))
    decoded = decode_file(path, at_least=(200, 50))
    assert (decoded.image.size, decoded.height, decoded.width) == ((100, 400), 1600, 400)
    assert open_image(path).size == (400, 1600)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
@pytest.mark.parametrize("factor", [1, 4, 16, 256, 257])
def test_deep_grey_gives_the_8_bit_picture(tmp_path, name, factor):
    assert np.array_equal(pixels(saved(tmp_path / name, GREY.astype(np.uint16) * factor)), GREY)


@settings(derandomize=True, database=None, max_examples=50)
@given(st.lists(st.integers(0, 255), min_size=1, max_size=6), st.sampled_from([256, 257]))
def test_widening_to_16_bits_changes_nothing_however_dark(values, factor):
    assert pixels(np.array([values], np.uint16) * factor).tolist() == [values]


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0, 0.2, 1], np.float32, [0, 51, 255]),
        ([0, 100, 200], np.float32, [0, 100, 200]),
        ([np.nan, 20.5, 21.5, 25.5], np.float32, [0, 0, 51, 255]),
        ([-1000, -600, 1000], np.int32, [0, 51, 255]),
        ([0, 1600, 4095], np.int32, [0, 100, 255]),
    ],
)
def test_float_and_32_bit_tiffs(tmp_path, values, dtype, expected):
    assert pixels(saved(tmp_path / "a.tif", np.array([values], dtype))).tolist() == [expected]


def test_cmyk_palette_and_1_bit(tmp_path):
    assert np.array_equal(pixels(saved(tmp_path / "a.tif", Image.fromarray(RGB).convert("CMYK"))), RGB)
    assert np.array_equal(pixels(saved(tmp_path / "b.png", GREY > 99)), (GREY > 99) * 255)
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([0, 0, 0, 200, 0, 0])
    assert pixels(saved(tmp_path / "c.png", palette, transparency=0)).tolist() == [[[255, 255, 255], [200, 0, 0]]]


@pytest.mark.parametrize(
    ("grey_and_alpha", "expected"),
    [
        ([(0, 255), (0, 0), (0, 128)], [0, 255, 127]),
        ([(255, 255), (255, 0)], [255, 0]),
        ([(10, 0), (90, 0)], [10, 90]),
    ],
)
def test_transparency_never_hides_the_picture(tmp_path, grey_and_alpha, expected):
    assert pixels(saved(tmp_path / "a.png", np.array([grey_and_alpha], np.uint8))).tolist() == [expected]


def test_arrays():
    assert np.array_equal(pixels(RGB / 255), RGB)
    assert np.array_equal(pixels(RGB.astype(np.uint16) * 257), RGB)
    assert np.array_equal(pixels(RGB[..., :1]), GREY)
    for array, cause in [(RGB.transpose(2, 0, 1), "channels"), (RGB * 1.0, "0 to 1"), (RGB.astype(int), "int64")]:
        with pytest.raises(DatasetError, match=cause):
            open_image(array)


def png_header(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.jpg", None, "no such file"),
        ("a.jpg", b"", "empty"),
        ("a.jpg", b"<html>Not found</html>", "not a JPEG"),
        ("a.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a JPEG"),
        ("a.jpg", b"\0\0\0\x18ftypheic\0\0\0\0", r"HEIC.*foveal\[heic\]"),
        ("a.nef", b"II*\0\x08\0\0\0", "raw file"),
        ("a.png", png_header(13_300), "over the limit"),
        ("a.png", png_header(100_000), "over the limit"),
    ],
)
def test_failures_name_the_file_and_the_cause(tmp_path, monkeypatch, name, contents, cause):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(DatasetError, match=f"{name}: .*{cause}"):
        open_image(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.bmp", "a.tif", "a.gif"])
def test_a_truncated_file_is_unreadable(tmp_path, name):
    path = saved(tmp_path / name, RGB, quality=100) if name == "a.jpg" else saved(tmp_path / name, RGB)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DatasetError, match=name):
        open_image(path)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_find_images_skips_clutter_and_loops(tmp_path):
    root = tmp_path / "photos"
    for name in ["b.JPG", "a.heic", "c/d.png", "._b.JPG", ".git/e.png", "__MACOSX/f.png", "Thumbs.db", "../out.png"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "c/loop").symlink_to(root)
    (root / "c/up").symlink_to(tmp_path)
    (root / "c/self").symlink_to(root / "c/self")
    assert find_images(root) == [root / "a.heic", root / "b.JPG", root / "c/d.png"]
    assert find_images(root / "b.JPG") == [root / "b.JPG"]
