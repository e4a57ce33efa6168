import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from conftest import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from scipy import ndimage
from tiny_scenes import SMALL
from torchvision import ops

import foveal
from foveal.cli import main
from foveal.cli.arguments import parse
from foveal.cli.finding import example_from
from foveal.data.layouts.boxes import read_boxes
from foveal.errors import ConfigError, DatasetError
from foveal.models.detector.backbones import DetectorBackbone
from foveal.models.detector.build import untrained
from foveal.tasks.detect.overlaps import is_group, nms
from foveal.tasks.detect.preprocessing import Framing, views


class Blobs(DetectorBackbone):
    """Stands in for OWL-ViT: a cell's box is that of a red or blue blob, and its embedding the blob's colour."""

    def __init__(self):
        spec = {"kind": "owl", "name": "blobs", "fingerprint": ""}
        super().__init__(torch.nn.Identity(), spec, 16, 9, {"mean": [0.0] * 3, "std": [1.0] * 3})
        self.calls = 0

    def patch_features(self, images):
        height, width = images.shape[2:]
        cells = torch.tensor([0, 1, 0, 0.5, 0.5, 0.01, 0.01, -0.5, 20]).repeat(len(images), height * width // 256, 1)
        for image, own in zip(images, cells, strict=True):
            self.calls += 1
            blobs = [(c, x) for c in (0, 2) for x in ndimage.find_objects(ndimage.label(image[c] - image[1] > 0.5)[0])]
            for cell, (colour, (y, x)) in zip(own, blobs, strict=False):
                centre = (x.start + x.stop) / 2 / width, (y.start + y.stop) / 2 / height
                cell[:7] = torch.tensor(
                    [*torch.eye(3)[colour], *centre, (x.stop - x.start) / width, (y.stop - y.start) / height]
                )
        return cells.unflatten(1, (height // 16, width // 16))


def painted(size, red=(), blue=()):
    image = Image.new("RGB", size)
    for colour, boxes in (("red", red), ("blue", blue)):
        for box in boxes:
            image.paste(colour, box)
    return image


def rows(boxes):
    return torch.tensor(sorted(boxes, key=lambda box: (round(box[0] / 10), box[1])), dtype=torch.float32)


RED = foveal.Example(painted((90, 70), [(20, 10, 60, 50)]), (20, 10, 60, 50), label="red")
BLUE = foveal.Example(painted((30, 40), blue=[(0, 0, 30, 40)]), label="=blue")


@pytest.fixture
def model():
    return untrained(Blobs())


@pytest.mark.parametrize("size", [(300, 200), (201, 803), (2500, 180)])
@pytest.mark.parametrize("orientation", [1, 3, 6, 5])
def test_boxes_are_in_pixels_of_the_upright_image(model, tmp_path, size, orientation):
    box, exif = (40, 70, 150, 160), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    turn = {3: Image.ROTATE_180, 6: Image.ROTATE_90, 5: Image.TRANSPOSE}.get(orientation)
    upright = painted(size, [box], [(160, 10, 190, 60)])
    (upright.transpose(turn) if turn else upright).save(tmp_path / "a.png", exif=exif)
    (found,) = foveal.find(foveal.Example(tmp_path / "a.png", box), tmp_path, model)
    assert (found.width, found.height, found.draw().size) == (*size, size)
    torch.testing.assert_close(found.boxes, rows([box]), atol=2, rtol=0)


def test_examples_are_encoded_once_and_an_absent_thing_gives_nothing(model):
    images = [
        painted((99, 80), [(5, 5, 35, 35)], [(50, 40, 90, 70)]),
        np.array(painted((64, 64), [(8, 8, 40, 40)])),
        painted((1, 1)),
    ]
    results = foveal.find([RED, BLUE, RED], images, model)
    assert model.backbone.calls == 7  # A crop is shown in two ways.
    assert [(x.input, x.counts) for x in results] == [
        (0, {"red": 1, "=blue": 1}),
        (1, {"red": 1, "=blue": 0}),
        (2, {"red": 0, "=blue": 0}),
    ]
    assert (results[2].boxes.shape, results[2].scores.shape, len(results[2])) == ((0, 4), (0,), 0)
    for same in (model, foveal.optimize(model)):
        assert_near(foveal.find(RED, images[1], same)[0].scores, results[1].scores)


def test_more_examples_lose_nothing(model):
    image = painted((160, 96), [(8, 8, 40, 40)], [(64, 48, 96, 80)])
    unlike = [foveal.Example(x.image, x.box) for x in (RED, BLUE)]
    one, again, both = (foveal.find(x, image, model, 0.99)[0] for x in (unlike[:1], unlike[:1] * 3, unlike))
    assert (len(one), len(again), len(both)) == (1, 1, 2)  # Their mean alone would find neither.
    assert_near(again.scores, one.scores)


def test_a_negative_example_removes_what_is_more_like_it(model):
    image = painted((160, 96), [(8, 8, 40, 40)], [(64, 48, 96, 80)])
    wanted = [foveal.Example(RED.image, RED.box, label=label) for label in "ab"]

    def found(examples, **options):
        unwanted = [foveal.Example(BLUE.image, negative=True, **options)] * bool(options)
        (result,) = foveal.find(examples + unwanted, image, model, 1e-7)
        return [x for x, box in zip(result.labels, result.boxes, strict=True) if box[0] > 60 and box[2] - box[0] > 20]

    assert (found(wanted[:1]), found(wanted[:1], label="object")) == (["a"], [])
    assert (found(wanted, label="a"), found(wanted, label="B")) == (["b"], ["a"])
    with pytest.warns(UserWarning, match="No example has the label jam"):
        assert found(wanted, label="jam") == []
    plain, corrected = (foveal.find([RED, *x], image, model)[0] for x in ([], [replace(BLUE, negative=True)]))
    assert (corrected.counts, corrected.scores.tolist()) == ({"red": 1}, plain.scores.tolist())


def test_a_second_search_of_files_runs_no_backbone_and_sees_a_changed_file(pair, tmp_path, monkeypatch):
    for name, box in (("a", (8, 8, 40, 40)), ("b", (20, 4, 60, 30))):
        painted((64, 48), [box]).save(tmp_path / f"{name}.png")
    example, passes, real = foveal.Example(tmp_path / "a.png", (8, 8, 40, 40)), [], DetectorBackbone.patch_features
    monkeypatch.setattr(DetectorBackbone, "patch_features", lambda *x: passes.append(1) or real(*x))

    def search(images=tmp_path):
        passes.clear()
        return [x.scores.tolist() for x in foveal.find(example, images, threshold=0, backbone=pair)], len(passes)

    first, _ = search()
    assert search() == (first, 0)
    assert search(Image.open(tmp_path / "b.png")) == search(Image.open(tmp_path / "b.png")) == (first[1:], 1)
    painted((64, 48), blue=[(20, 4, 60, 30)]).save(tmp_path / "b.png")
    changed, count = search()
    assert (changed[0], count) == (first[0], 1)
    assert changed[1] != first[1]


class Places(Blobs):
    """With a second backbone whose tokens say only where they are, as SigLIP's do where everything looks alike."""

    def __init__(self):
        super().__init__()
        self.channels, self.spec["second"] = 9 + 64, {"name": "places", "channels": 64}

    def patch_features(self, images):
        own = super().patch_features(images)
        places = torch.randn(*own.shape[1:3], 64, generator=torch.Generator().manual_seed(0))
        return torch.cat([places.expand(len(own), -1, -1, -1), own], 3)


@pytest.mark.parametrize("across", [4, 9])
def test_a_crowd_of_copies_is_counted_in_full(across):
    things = [(x, y, x + 20, y + 20) for x in range(10, 34 * across, 34) for y in range(10, 200, 40)]
    image = painted((320, 240), things, [(5, 210, 25, 230)])
    assert len(foveal.find(foveal.Example(image, things[0]), image, untrained(Places()))[0]) == len(things)


def test_a_box_round_three_better_ones_is_a_group():
    small, whole = [[x, 0, x + 10, 10] for x in (0, 20, 40)], [0, 0, 60, 20]
    assert is_group(np.float32([*small, whole])).tolist() == [False] * 3 + [True]
    assert not is_group(np.float32([*small[:2], whole, small[2]])).any()
    assert is_group(np.zeros((0, 4))).shape == (0,)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 700), st.sampled_from([0.0, 0.3, 0.8, 1.0]))
def test_suppression_is_torchvisions(count, overlap):
    random = np.random.default_rng(count)
    boxes, scores = random.uniform(0, 60, (count, 2, 2)).cumsum(1).reshape(-1, 4), random.random(count)
    assert nms(boxes, scores, overlap).tolist() == ops.nms(*map(torch.tensor, (boxes, scores)), overlap).tolist()


def test_a_large_image_gives_every_thing_once_at_every_size(model):
    things = [(x, y, x + 24, y + 30) for x in range(20, 1900, 70) for y in range(20, 700, 70)]
    things += [(100, 800, 380, 1100), (700, 760, 1900, 1450)]
    (found,) = foveal.find(RED, painted((2000, 1500), things), model)
    assert len(found) == len(things) > 250
    torch.testing.assert_close(rows(found.boxes.tolist()), rows(things), atol=3, rtol=0)


def test_a_huge_tiff_is_searched_by_region_without_its_blank_views(model, tmp_path, monkeypatch):
    things = [(40, 50, 80, 90), (1900, 1300, 1960, 1350)]
    tifffile.imwrite(
        path := tmp_path / "a.tif", np.array(painted((2400, 1800), things)), tile=(256, 256), compression=8
    )
    example = foveal.Example(path, things[1])
    (whole,), calls = foveal.find(example, path, model), model.backbone.calls
    for name, value in (("preprocessing._WHOLE_PIXELS", 10**6), ("find.DRAWN_SIDE", 600)):
        monkeypatch.setattr(f"foveal.tasks.detect.{name}", value)
    monkeypatch.setattr("foveal.data.io.images.decoding.identify", None)  # So that it cannot be decoded whole.
    (found,) = foveal.find(example, path, model)
    assert model.backbone.calls - calls < calls / 2
    torch.testing.assert_close(rows(found.boxes.tolist()), rows(whole.boxes.tolist()), atol=2, rtol=0)
    drawn = np.asarray(found.draw())
    assert (len(found), drawn.shape) == (2, (450, 600, 3))
    assert drawn[330, 474].all()  # The second box's white outline.

    with tifffile.TiffFile(path) as file:
        offset = file.pages.first.dataoffsets[-1]
    (damaged := tmp_path / "b.tif").write_bytes(path.read_bytes()[:offset] + bytes(4096))
    assert [len(x) for x in foveal.find(RED, [damaged, path], model, skip_unreadable=True)] == [2]


def test_a_decoder_goes_on_past_its_number_of_queries():
    model = foveal.create_model("iadetr", backbone=Blobs(), **SMALL)
    things = [(x, y, x + 20, y + 20) for x in range(10, 300, 40) for y in range(10, 200, 40)]
    assert len(foveal.find(RED, painted((320, 240), things), model)[0]) == len(things) > SMALL["num_queries"]
    assert model.training


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 9000), st.integers(1, 9000), st.tuples(*[st.floats(0, 1)] * 4))
def test_some_view_keeps_any_box(width, height, shares):
    low = np.array(shares[:2]) * (width, height)
    box = np.concatenate([low, low + np.array(shares[2:]) ** 3 * ((width, height) - low)])
    holding = [
        x for x in views(width, height, 640) if (x.window[:2] <= box[:2]).all() and (box[2:] <= x.window[2:]).all()
    ]
    assert any(view.keeps(box[None])[0] for view in holding)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 3000), st.integers(1, 3000), st.booleans())
def test_any_shape_becomes_whole_cells_that_the_backbone_has_places_for(width, height, context):
    framing, image = Framing(32, 640, 192, context, 24), Image.new("L", (width, height))
    shown = [*framing.example(image), *framing.example(image, (0, 0, width / 9, height / 9))]
    for pixels in (framing.target(image), *(x.pixels for x in shown)):
        assert all(side % 32 == 0 and 32 <= side <= 768 for side in pixels.shape[:2])
    assert all(0 <= x.box[0] < x.box[2] <= 1 and 0 <= x.box[1] < x.box[3] <= 1 for x in shown)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"examples": []}, "one or more"),
        ({"examples": "a.jpg"}, "foveal.Example"),
        ({"examples": foveal.Example(RED.image, (1, 2, 3))}, "four numbers"),
        ({"examples": foveal.Example(RED.image, (50, 50, 20, 20))}, "not its size"),
        ({"examples": foveal.Example(RED.image, (0, 0, 200, 20))}, "90 wide and 70 high"),
        ({"examples": foveal.Example(RED.image, (0.1, 0.1, 0.9, 0.9))}, "not fractions"),
        ({"examples": replace(RED, negative=True)}, "Every example is negative"),
        ({"examples": [RED, replace(RED, negative=True)]}, "as wanted and as not wanted"),
        ({"examples": replace(RED, negative="no")}, "negative"),
        ({"threshold": 30}, "from 0 to 1"),
        ({"tile": 8}, "at least 128"),
        ({"model": torch.nn.Identity()}, "needs a detector"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(ConfigError, match=message):
        foveal.find(**{"examples": RED, "images": RED.image, "model": model, **options})


def test_the_example_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a=b.jpg").touch()
    assert example_from("a=b.jpg") == foveal.Example("a=b.jpg")
    assert example_from("a=b.jpg:1, 2,3.5,4") == foveal.Example("a=b.jpg", [1, 2, 3.5, 4])
    assert example_from(r"milk=C:\photos\1.jpg") == foveal.Example(r"C:\photos\1.jpg", label="milk")
    assert example_from(r"C:\1.jpg:1,2,3,4") == foveal.Example(r"C:\1.jpg", [1, 2, 3, 4])
    with pytest.raises(ConfigError, match="four numbers"):
        example_from("a.jpg:1,2,3")


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(f"{foveal.find.__module__}.untrained", lambda _: untrained(Blobs()))
    for folder in ("photos/a", "photos/b"):
        Path(folder).mkdir(parents=True)
    painted((128, 96), [(8, 8, 40, 40), (64, 48, 96, 80)]).save("photos/a/1.png")
    painted((128, 96)).save("photos/b/1.png")
    RED.image.save("red.png")
    return lambda *more: main(["find", "photos", "--example", "@red=red.png:20,10,60,50", *more])


def test_every_output_has_the_same_boxes_and_counts(command, capsys):
    assert command("--json", "--draw", "drawn", "--out", "found.csv") == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (sorted(first["boxes"]), first["count"], second["counts"]) == (
        [[8, 8, 40, 40], [64, 48, 96, 80]],
        2,
        {"@red": 0},
    )
    table = list(csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines()))
    assert [(x["label"], x["count"], x["x2"]) for x in sorted(table, key=lambda x: x["x2"] or "end")] == [
        ("'@red", "2", "40.0"),
        ("'@red", "2", "96.0"),
        ("'@red", "0", ""),
    ]
    assert sorted(path.name for path in Path("drawn").iterdir()) == ["1-found.jpg", "b-1-found.jpg"]

    assert (command("--out", "found.json"), command("--out", "found.coco.json")) == (0, 0)
    assert json.loads(Path("found.json").read_text(encoding="utf-8")) == [first, second]
    assert [[list(box.corners) for box in x.target.boxes] for x in read_boxes("found.coco.json").splits["train"]] == [
        sorted(first["boxes"]),
        [],
    ]
    assert (command("--out", "found.json"), command("--draw", "photos/x"), command("--out", "a.xml")) == (2, 2, 2)


def test_the_not_flag(command, capsys):
    painted((128, 96), blue=[(8, 8, 40, 40)]).save("photos/b/1.png")
    for more, is_found in (([], True), (["--not", "photos/b/1.png:8,8,40,40"], False)):
        assert command("--json", "--threshold", "1e-7", *more) == 0
        assert ([8, 8, 40, 40] in json.loads(capsys.readouterr().out.splitlines()[1])["boxes"]) == is_found
    assert command("--not", "red.png:1,2") == 2
    assert "--not red.png:1,2 needs four numbers" in capsys.readouterr().err


def test_an_unreadable_image_does_not_cost_the_others(command, model, capsys):
    shutil.copy(__file__, "photos/a/0.jpg")
    assert command("--out", "found.jsonl") == 2
    assert "0.jpg" in capsys.readouterr().err
    assert len(Path("found.jsonl").read_text(encoding="utf-8").splitlines()) == 2
    assert command("--skip-unreadable") == 0
    with pytest.raises(DatasetError, match=r"0\.jpg"):
        foveal.find(foveal.Example("photos/a/0.jpg"), "photos", model)


def test_any_file_name_is_drawn_and_no_picture_is_replaced(command):
    shutil.copy("red.png", os.fsdecode(b"photos/caf\xe9.png"))
    assert (command("--draw", "drawn"), command("--draw", "drawn"), command("--draw", "drawn", "--overwrite")) == (
        0,
        0,
        0,
    )
    assert len(list(Path("drawn").iterdir())) == 6


def test_a_folder_of_crops_is_several_examples_and_no_readable_image_is_an_error(model, tmp_path):
    for index in range(3):
        BLUE.image.save(tmp_path / f"{index}.png")
    assert len(foveal.find(foveal.Example(tmp_path), painted((99, 80), blue=[(50, 40, 90, 70)]), model)[0]) == 1
    with pytest.raises(DatasetError, match="No image can be searched"):
        foveal.find(RED, tmp_path / "absent.png", model, skip_unreadable=True)


def test_a_list_grows_when_its_flag_is_repeated():
    assert parse(["train", "data", "--unseen", "a,b", "--unseen", "c"])[1]["unseen"] == "a,b,c"
