import io
import json
import struct
import zlib
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image, ImageDraw

from foveal.config import from_dict
from foveal.data.layouts.masks import (
    IGNORED,
    Legend,
    check_masks,
    encode_mask,
    load_mask,
    make_legend,
    read_masked_images,
)
from foveal.errors import ConfigError, DatasetError

SIZE = 24, 36
BLACK, RED, GREEN, VOID = (0, 0, 0), (128, 0, 0), (0, 128, 0), (224, 224, 192)
VOC_COLOURS = [BLACK, RED, GREEN, *[(9, 9, index) for index in range(3, 255)], VOID]


def bands(*values, dtype=np.uint8):
    """Upright bands of equal width, each of one value or colour."""
    return np.repeat(np.array([values] * SIZE[0], dtype), SIZE[1] // len(values), axis=1)


def paletted(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette([channel for colour in colours for channel in colour])
    return image


def disc():
    large = Image.new("L", (SIZE[1] * 4, SIZE[0] * 4))
    ImageDraw.Draw(large).ellipse((20, 10, 110, 80), fill=255)
    return large.resize(SIZE[::-1], Image.Resampling.LANCZOS)


def write(root, *masks, suffix=".png", folders=("images", "masks"), name="{}"):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number, mask in enumerate(masks):
        (root / folders[0] / f"{number}.png").touch()
        path = root / folders[1] / (name.format(number) + suffix)
        if isinstance(mask, bytes):
            path.write_bytes(mask)
        elif suffix == ".npy":
            np.save(path, mask)
        else:
            (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(path)
    return root


def surveyed(root, **options):
    data = read_masked_images(root)
    sizes = {pair.input: SIZE for pairs in data.splits.values() for pair in pairs}
    return check_masks(data, image_sizes=sizes, **options)


def read(root, ignore=None):
    """The legend, the training masks and the notes. On the way, all that was read must survive being saved."""
    data, facts = surveyed(root)
    legend, notes = make_legend(data, facts, ignore=ignore)
    assert from_dict(Legend, json.loads(json.dumps(asdict(legend)))) == legend
    assert len(set(legend.colours)) == len(legend.classes)
    masks = []
    for pair in data.splits["train"]:
        masks.append(mask := load_mask(pair.target, legend))
        assert mask.dtype == np.int16
        counts = facts[pair.target].counts
        assert [counts.get(value, 0) for value in legend.values] == [
            (mask == i).sum() for i in range(len(legend.values))
        ]
        (root / "again").write_bytes(encode_mask(mask, legend))
        np.testing.assert_array_equal(load_mask(root / "again", legend), mask)
    return legend, masks, "\n".join(data.notes + notes)


def assert_bands(mask, *indices):
    np.testing.assert_array_equal(mask, bands(*indices, dtype=np.int16))


@pytest.mark.parametrize(
    ("mask", "suffix"),
    [
        *((bands(0, 7, 2, 255), suffix) for suffix in (".png", ".bmp", ".tif", ".pgm", ".npy")),
        *((Image.fromarray(bands(0, 7, 2, 255)).convert(mode), ".png") for mode in ("RGB", "RGBA", "LA", "P")),
        (bands(0, 7, 2, 255, dtype=np.uint16), ".png"),
        (bands(0, 7, 2, 255, dtype=np.int32), ".tif"),
        (bands(0, 7, 2, 255, dtype=np.float32)[..., None], ".npy"),
        (np.asfortranarray(bands(0, 7, 2, -100, dtype=">i8"))[None], ".npy"),
    ],
)
def test_indices_are_the_same_in_every_form(tmp_path, mask, suffix):
    legend, (loaded,), notes = read(write(tmp_path, mask, suffix=suffix))
    assert (legend.classes, legend.values, legend.coloured) == (("0", "2", "7"), (0, 2, 7), False)
    assert_bands(loaded, 0, 2, 1, IGNORED)
    assert "25.0% of the pixels" in notes


def test_values_above_255_are_kept(tmp_path):
    legend, (loaded,), _ = read(write(tmp_path, bands(7100, 100, 500, dtype=np.uint16)))
    assert legend.values == (100, 500, 7100)
    assert_bands(loaded, 2, 0, 1)


@pytest.mark.parametrize(
    "mask",
    [
        bands(0, 255),
        Image.fromarray(bands(0, 255)).convert("1"),
        bands((255, 255, 255, 0), (255, 255, 255, 255)),
        bands((0, 0, 0, 0), (0, 0, 0, 255)),
    ],
)
def test_white_is_the_foreground_of_a_binary_mask(tmp_path, mask):
    (tmp_path / "classes.txt").write_text("crack")
    legend, (loaded, _), _ = read(write(tmp_path, mask, bands(0)))
    assert legend == Legend(("background", "crack"), (0, 255), (0, 0xFFFFFF), (), False)
    assert_bands(loaded, 0, 1)


@pytest.mark.parametrize(("suffix", "mode"), [(".png", "L"), (".jpg", "L"), (".jpg", "RGB")])
def test_soft_black_and_white_is_rounded(tmp_path, suffix, mode):
    legend, (loaded,), notes = read(write(tmp_path, disc().convert(mode), suffix=suffix))
    assert legend.values == (0, 255)
    assert (loaded != (np.asarray(disc()) >= 128)).sum() <= (0 if suffix == ".png" else 6)
    assert "Rounded" in notes


@pytest.mark.parametrize("mask", [bands(0, 128, 255), bands(0, 1, 2), bands(BLACK, RED, GREEN)])
def test_other_jpegs_are_refused(tmp_path, mask):
    with pytest.raises(DatasetError, match=r"0\.jpg: it is a JPEG.*as PNG"):
        surveyed(write(tmp_path, mask, suffix=".jpg"))


def test_blended_colours_are_refused(tmp_path):
    blended = Image.composite(Image.new("RGB", SIZE[::-1], RED), Image.new("RGB", SIZE[::-1], GREEN), disc())
    with pytest.raises(DatasetError, match="only along edges"):
        surveyed(write(tmp_path, blended))


def test_a_thin_class_is_not_taken_for_a_soft_edge(tmp_path):
    mask = bands(0, 255)
    mask[5], mask[9] = 128, 1
    assert read(write(tmp_path, mask), ["none"])[0].values == (0, 1, 128, 255)


def test_two_ways_of_writing_the_foreground_are_refused(tmp_path):
    write(tmp_path, bands(0, 1), bands(0, 255))
    with pytest.raises(DatasetError, match=r"--segment\.ignore 255"):
        read(tmp_path)
    assert_bands(read(tmp_path, ["255"])[1][1], 0, IGNORED)


def test_a_palette_gives_indices_and_colours(tmp_path):
    legend, (loaded,), _ = read(write(tmp_path, paletted(bands(2, 0, 1, 255), VOC_COLOURS)))
    assert legend == Legend(("0", "1", "2"), (0, 1, 2), (0, 0x800000, 0x008000), (255,), False)
    saved = Image.open(io.BytesIO(encode_mask(loaded, legend)))
    np.testing.assert_array_equal(saved, bands(2, 0, 1, 255))
    np.testing.assert_array_equal(saved.convert("RGB"), bands(GREEN, BLACK, RED, VOID))


def test_a_palette_of_one_colour_still_gives_indices(tmp_path):
    assert_bands(read(write(tmp_path, paletted(bands(2, 0, 1), [BLACK] * 256)))[1][0], 2, 0, 1)


@pytest.mark.parametrize(
    "odd", [bands(GREEN, BLACK, RED, VOID), paletted(bands(0, 1, 3, 2), [GREEN, BLACK, VOID, RED])]
)
def test_a_mask_that_was_saved_again_keeps_its_classes(tmp_path, odd):
    (tmp_path / "classes.txt").write_text("soil\nweed\ncrop")
    plain = paletted(bands(2, 0, 1, 255), VOC_COLOURS)
    before = read(write(tmp_path, plain, plain))[0]
    legend, masks, notes = read(write(tmp_path, odd, plain, plain))
    assert (legend.classes, legend.colours) == (("soil", "weed", "crop"), before.colours)
    for mask in (*masks, load_mask(tmp_path / "masks/0.png", before)):
        assert_bands(mask, 2, 0, 1, IGNORED)
    assert "matched by colour" in notes


def test_palettes_made_for_each_file_are_matched_by_colour(tmp_path):
    masks = read(write(tmp_path, paletted(bands(0, 1), [BLACK, RED]), paletted(bands(0, 1), [BLACK, GREEN])))[1]
    assert_bands(masks[0], 0, 2)
    assert_bands(masks[1], 0, 1)


def test_grey_files_may_lie_among_palettes_and_colours(tmp_path):
    masks = read(write(tmp_path, paletted(bands(0, 1), [BLACK, (255, 255, 255)]), bands(255, 0)))[1]
    assert_bands(masks[1], 1, 0)
    assert_bands(read(write(tmp_path, paletted(bands(0, 1, 2), VOC_COLOURS), bands(2, 1)))[1][1], 2, 1)
    assert_bands(read(write(tmp_path, bands(RED, BLACK), bands(0)))[1][1], 0)


def test_forms_that_cannot_be_reconciled_are_refused(tmp_path):
    plain = paletted(bands(0, 1, 2), VOC_COLOURS)
    with pytest.raises(DatasetError, match=r"1\.png holds 38, 75.*converted to grey"):
        surveyed(write(tmp_path, plain, plain.convert("L")))
    with pytest.raises(DatasetError, match=r"1\.png holds the indices or greys 1, 2"):
        surveyed(write(tmp_path, plain.convert("RGB"), bands(0, 1, 2)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "sky\ncafé wall \n\nroad\nVoid\n\n"),
        ("Labels.TXT", "__ignore__\nsky\ncafé wall\nroad\nunlabeled"),
        ("class_names.txt", "sky, café wall, road, _ignore_"),
        ("classes.txt", "# Classes\n0: sky\n1: café wall\n3: void\n2: road"),
        ("classes.txt", "sky\t0\ncafé wall\t1\nroad\t2\nvoid\t3"),
        ("_classes.csv", "Pixel Value, Class\n0, sky\n1, café wall\n2, road\n3, void"),
        ("class_dict.csv", "name;r;g;b\nsky;1;2;3\ncafé wall;4;5;6\nroad;7;8;9\nvoid;0;0;0"),
        ("id2label.json", '{"0": "sky", "1": "café wall", "2": "road", "3": "unlabelled"}'),
    ],
)
def test_lists_name_the_indices(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    legend, (loaded,), notes = read(write(tmp_path, bands(2, 3, 0, 1)))
    assert legend.classes == ("sky", "café wall", "road")
    assert_bands(loaded, 2, IGNORED, 0, 1)
    assert "Ignoring 3" in notes


@pytest.mark.parametrize("mask", [bands(GREEN, BLACK, RED), paletted(bands(0, 1, 2), [GREEN, BLACK, RED])])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class_dict.csv", "name,r,g,b\nweed,128,0,0\nVoid,0,0,0\nsugar beet,0,128,0"),
        ("class_dict.csv", "name,r,g,b\nweed,128,0,0\nVoid,0,0,0\nsugar beet,0,128,0\nTotal,128,128,0"),
        ("class_dict.csv", "Class,Color\nweed,#800000\nVoid,#000000\nsugar beet,#008000"),
        ("labelmap.txt", "Field 3\n\nweed:128,0,0::\nvoid:0,0,0::\nsugar beet:0,128,0::"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nweed:128,0,0::\nvoid:0,0,0::\nsugar beet:0,128,0::"),
        ("label_colors.txt", "128 0 0\tweed\n0 0 0\t\tVoid\n0 128 0\tsugar beet"),
    ],
)
def test_lists_name_the_colours(tmp_path, mask, name, text):
    (tmp_path / name).write_text(text)
    legend, (loaded,), _ = read(write(tmp_path, mask))
    assert (legend.classes, legend.colours) == (("weed", "sugar beet"), (0x800000, 0x008000))
    assert_bands(loaded, 1, IGNORED, 0)


@pytest.mark.parametrize(
    ("text", "values", "ignore", "expected"),
    [
        ("a\nb", (1, 2), None, {1: "a", 2: "b"}),
        ("a\nb", (0, 1, 2), ["0"], {1: "a", 2: "b"}),
        ("a\nb", (0, 1, 2), ["2"], {0: "a", 1: "b"}),
        ("a\nb\nc", (0, 128, 255), None, {0: "a", 128: "b", 255: "c"}),
        ("a\nb\nc", (0, 2), None, {0: "a", 1: "b", 2: "c"}),
        ("a\nb\nc", (0, 1, 2, 255), ["B"], {0: "a", 2: "c", 255: "255"}),
        ("a\nb\nvoid", (0, 1, 2), ["none"], {0: "a", 1: "b", 2: "void"}),
        ("1 a\n2 b", (0, 1, 2), None, {0: "background", 1: "a", 2: "b"}),
        ("grade 1\ngrade 2", (0, 1), None, {0: "grade 1", 1: "grade 2"}),
        ("a\na", (0, 1), None, {0: "a (0)", 1: "a (1)"}),
    ],
)
def test_names_find_their_values(tmp_path, text, values, ignore, expected):
    (tmp_path / "classes.txt").write_text(text)
    legend = read(write(tmp_path, bands(*values)), ignore)[0]
    assert dict(zip(legend.values, legend.classes, strict=True)) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("classes.txt", "a\nb", r"both 0 and 2.*--segment\.ignore"),
        ("classes.txt", "0 a\n1 b", r"hold 2, which .* does not list: see .*0\.png"),
        ("classes.txt", "0 a\n1 b\nc", "is not written like the others"),
        ("classes.txt", "0 a\n1 b\n1 c", "2 classes have the value 1"),
        ("classes.txt", "\n", "lists no class"),
        ("classes.csv", "name,remarks\n", "lists 0 classes"),
        ("classes.txt", "a\n" * 3000, "limit of 2,000"),
        ("class_dict.csv", "name,r,g,b\na,0,0,300", "from 0 to 255"),
        ("id2label.json", '{"0": "a",\n', "line 2"),
        ("id2label.json", '{"0": {"name": "a"}}', "should read like"),
    ],
    ids=range(10),
)
def test_faulty_lists_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DatasetError, match=message):
        read(write(tmp_path, bands(0, 1, 2)))


def test_colours_can_be_ignored(tmp_path):
    write(tmp_path, bands(BLACK, RED, GREEN))
    assert read(tmp_path, ["#000000"])[0].classes == ("#008000", "#800000")
    with pytest.raises(ConfigError, match="'sky'"):
        read(tmp_path, ["sky"])
    with pytest.raises(DatasetError, match="only the class #008000"):
        read(tmp_path, ["#000000", "#800000"])


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_voc_has_its_names(tmp_path, mode):
    mask = paletted(bands(2, 0, 1, 255), VOC_COLOURS).convert(mode)
    legend, (loaded,), _ = read(write(tmp_path, mask, folders=("JPEGImages", "SegmentationClass")))
    assert (len(legend.classes), legend.classes[15], legend.colours[15]) == (21, "person", 0xC08080)
    assert_bands(loaded, 2, 0, 1, IGNORED)


def test_ade20k_ignores_zero(tmp_path):
    (tmp_path / "objectInfo150.txt").write_text(
        "Idx\tRatio\tTrain\tVal\tName\n1\t.2\t9\t1\twall\n2\t.1\t6\t1\thut, shed"
    )
    legend, (loaded,), _ = read(write(tmp_path, bands(0, 1, 2), folders=("images/training", "annotations/training")))
    assert legend.classes == ("wall", "hut")
    assert_bands(loaded, IGNORED, 0, 1)


@pytest.mark.parametrize(("kind", "values"), [("labelIds", (7, 26, 33, 9)), ("labelTrainIds", (0, 13, 18, 255))])
def test_cityscapes_has_its_19_classes_and_no_test_split(tmp_path, kind, values):
    for split, mask in (("train", bands(*values)), ("test", bands(values[-1]))):
        write(tmp_path, mask, folders=(f"leftImg8bit/{split}/ulm", f"gtFine/{split}/ulm"), name="{}_gtFine_" + kind)
    legend, (loaded,), notes = read(tmp_path)
    assert (len(legend.classes), legend.classes[13], legend.colours[13]) == (19, "car", 142)
    assert_bands(loaded, 0, 13, 18, IGNORED)
    assert "Left out the test split" in notes


@pytest.mark.parametrize(("train", "test"), [((0, 1), (0, 9)), ((0, 1), (0, 255)), ((0, 255), (0, 1))])
def test_test_masks_add_no_class(tmp_path, train, test):
    write(tmp_path, bands(*train), folders=("train", "trainannot"))
    legend = read(write(tmp_path, bands(*test), folders=("test", "testannot")))[0]
    assert legend.values == train
    with pytest.raises(DatasetError, match=rf"0\.png holds {test[1]},.*--segment\.ignore"):
        load_mask(tmp_path / "testannot/0.png", legend)


def test_a_mask_is_turned_upright(tmp_path):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(bands(0, 1, 2))).save(file, "PNG", exif=exif)
    assert_bands(read(write(tmp_path, file.getvalue()))[1][0], 0, 1, 2)


def deep_colour_png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + zlib.compress(b"\0" + b"\0\1" * 3), b"IEND"]))


def test_one_error_names_every_faulty_mask(tmp_path):
    good, photo = bands(0, 1), np.random.default_rng(0).integers(0, 256, (48, 72, 3), np.uint8)
    faulty = [b"", good.T, good[:, :30], photo, deep_colour_png(), b"P5 1 1 20 \x01"]
    write(tmp_path, good, good[::2, ::2], *faulty)
    causes = (
        "2.png: .*empty.*3.png: .*Turn it.*4.png: it is 30×24.*5.png: .*photo.*6.png: .*16 bits.*7.png: .*stated 20"
    )
    with pytest.raises(DatasetError, match=f"(?s)6 of 8 masks.*{causes}.*--skip-unreadable"):
        surveyed(tmp_path)
    steps = []
    data, facts = surveyed(tmp_path, skip_unreadable=True, advance=lambda: steps.append(1))
    assert [(fact.height, fact.counts) for fact in facts.values()] == [(24, {0: 432, 1: 432}), (12, {0: 108, 1: 108})]
    assert (len(data.splits["train"]), len(steps)) == (2, 8)
    assert [note.split()[:2] for note in data.notes] == [["Skipped", "6"], ["Scaled", "1"]]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[{}]]), "array of numbers"),
        (np.full(SIZE, 0.5), "fractions"),
        (np.full(SIZE, np.inf), "beyond the limit"),
        (np.zeros((*SIZE, 5)), "argmax"),
        (np.zeros((0, 3)), "shape"),
    ],
)
def test_arrays_that_are_not_masks_are_refused(tmp_path, array, message):
    with pytest.raises(DatasetError, match=message):
        surveyed(write(tmp_path, array, suffix=".npy"))


def test_pairs_with_no_readable_image_are_dropped(tmp_path):
    data = read_masked_images(write(tmp_path, bands(0, 1), b"", bands(0, 1), bands(1, 0)))
    kept = [data.splits["train"][number] for number in (0, 2, 3)]
    data, facts = check_masks(data, image_sizes={pair.input: SIZE for pair in kept})
    assert data.splits == {"train": kept}
    first, same, other = (facts[pair.target].digest for pair in kept)
    assert first == same != other
