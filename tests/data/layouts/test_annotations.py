"""Boxes, outlines, masks and labels as annotation tools and public data sets store them."""

import base64
import io
import json
import math

import numpy as np
import pytest
from box_files import DOG, NAMES, build, coco, only_boxes, photo, xml
from PIL import Image

import foveal
from foveal.config import TrainConfig, from_dict
from foveal.console import Console
from foveal.data.io.images.decoding import read_header
from foveal.data.job import Job
from foveal.data.layouts.boxes import has_boxes, read_boxes
from foveal.data.layouts.labels import read_labelled_images
from foveal.data.layouts.masks import IGNORED, LAYOUT, check_masks, load_mask, make_legend
from foveal.errors import DatasetError

OUTLINE = [[10, 5], [50, 5], [50, 25], [10, 25]]


def labelme(*shapes, size=(100, 50)):
    shapes = [{"label": "dog", "shape_type": kind, "points": points, **dict(more)} for kind, points, *more in shapes]
    return json.dumps({"shapes": shapes, "imagePath": "..\\old.jpg", "imageWidth": size[0], "imageHeight": size[1]})


def cvat(shapes):
    image = f'<image id="0" name="a.jpg" width="100" height="50"><tag label="day"/>{shapes}</image>'
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>{image}</annotations>'


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def dataset(root, files):
    return build(root, {"a.jpg": None, "classes.txt": NAMES, **files})


def masks_of(root, instances=None, **segment):
    """The legend, and each image's classes by its name."""
    data = LAYOUT.read(Job(root, from_dict(TrainConfig, {"segment": segment}), Console(quiet=True)))
    sizes = {record.input: read_header(record.input)[1::-1] for record in data.records}
    data, stats = check_masks(data, image_sizes=sizes)
    legend = make_legend(data, stats, ignore=None, instances=instances)[0]
    return legend, {record.input.stem: load_mask(record.target, legend) for record in data.records}


ROTATED = "<robndbox><cx>30</cx><cy>15</cy><w>20</w><h>40</h><angle>1.5707963</angle></robndbox>"
ATTRIBUTE = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco(bbox=[20, -5, 20, 40], attributes={"rotation": 90.0})},
        {"a.json": coco(bbox=None, segmentation={"size": [50, 100], "counts": [505, *[20, 30] * 39, 20, 2525]})},
        {"a.xml": f"<annotation><object><name>dog</name>{ROTATED}</object></annotation>"},
        {"a.xml": xml([("dog", (20, -5, 40, 35))], extra=ATTRIBUTE)},
        {"all.xml": cvat('<box label="dog" xtl="20" ytl="-5" xbr="40" ybr="35" rotation="90"/>')},
        {"a.json": labelme(("rectangle", [[50, 25], [10, 5]]), ("point", [[1, 1]]))},
        {"a.txt": f"1 0.3 0.3 0.2 0.8 {math.pi / 2}"},
        {"a.txt": "1 0.3 0.3 0.4 0.4 0.2 0.2 2 0 0 0"},
        {"a.txt": "1 0.3 0.3 0.4 0.4 0.2 0.2 0.4 0.45"},
        {"a.txt": "1 0.3 0.3 0.4 0.4 0.2 0.2 0.91 0.4 0.45 0.85 0.3 0.2 0.7"},
        {"b.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,100,dog,20,10,100,50"},
        {"b.csv": "Boxes\nLabel;Image;X;Y;Width;Height\ndog;a.jpg;10,0;5;40;20\n"},
        {"b.csv": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ndog,10,5,40,20,a.jpg"},
        {"b.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,dog,0.1,0.5,0.1,0.5"},
        {"b.tsv": "image\tclass\tx_center\ty_center\tw\th\na.jpg\tdog\t0.3\t0.3\t0.4\t0.4"},
        {"b.csv": "a.jpg,10,5,50,25,dog"},
    ],
)
def test_spellings_of_one_box(tmp_path, files):
    assert has_boxes(dataset(tmp_path, files))
    assert only_boxes(tmp_path) == [DOG]


def test_a_small_rotated_box_is_not_a_pose_and_may_overhang(tmp_path):
    rows = "1 0.5 0.4 0.6 0.5 0.5 0.6 0.4 0.5\n1 0.1 -0.3 0.2 0.1 0.1 0.5 0 0.1"
    assert only_boxes(dataset(tmp_path, {"a.txt": rows})) == [("dog", (0, 0, 20, 25)), ("dog", (40, 20, 60, 30))]


def test_a_list_of_boxes_has_splits_ids_and_background_images(tmp_path):
    rows = 'image_id,bbox,name,class_id,split\na,"[60, 5, 20, 20]",dog,7,train\nb,,,,train\nc,"[1, 2, 3, 4]",cat,9,val'
    data = read_boxes(build(tmp_path, {"b.csv": rows, **{f"images/{x}.jpg": None for x in "abcd"}}) / "b.csv")
    boxes = {split: [[box[:2] for box in x.target.boxes] for x in own] for split, own in data.splits.items()}
    assert boxes == {"train": [[("dog", (60, 5, 80, 25))], []], "val": [[("cat", (1, 2, 4, 6))]]}
    assert (data.meta, "d.jpg" in data.notes[0]) == ({"dog": 7, "cat": 9}, True)


def test_a_list_of_boxes_beside_class_folders_is_an_extra(tmp_path):
    build(tmp_path, {"ok/a.jpg": None, "crack/b.jpg": None, "cracks.csv": "image,x1,y1,x2,y2\ncrack/b.jpg,1,2,3,4"})
    assert (has_boxes(tmp_path), has_boxes(tmp_path / "cracks.csv")) == (False, True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.csv": 'image,bbox\na.jpg,"[10, 5, 40, 20]"'}, "which corner, centre or size"),
        ({"b.csv": "image,x,y,w,h\na.jpg,0.3,0.3,0.4,0.4"}, "which corner, centre or size"),
        ({"b.csv": "image,cx,cy,w,h,angle\na.jpg,30,15,4,4,1"}, "rotated"),
        ({"b.csv": "image,x1,y1,x2,y2\na.jpg,1,2,,4"}, "at a.jpg: .*empty"),
        ({"b.csv": "image,x1,y1,x2,y2\na.jpg,10,5,1.500,25"}, "separate thousands"),
        ({"a.txt": "1 0.3 0.3 0.4 0.4 45"}, "angle in radians"),
        ({"a.json": labelme(("polygon", [[1, 2], [3]]))}, "pairs of x and y"),
        ({"a.json": labelme(("mask", OUTLINE[::2], ("mask", "AAAA")))}, "not a PNG"),
        ({"all.xml": cvat('<mask label="dog" rle="1, 2" left="0" top="0" width="2" height="2"/>')}, "do not add up"),
        ({"all.xml": cvat("").replace("<image ", "<track/><image ")}, "CVAT for images"),
        ({"all.xml": cvat("<box")}, "cannot be read"),
    ],
)
def test_doubtful_annotations_are_refused(tmp_path, files, message):
    with pytest.raises(DatasetError, match=message):
        read_boxes(dataset(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "by_default"),
    [
        ({"a.json": labelme(("polygon", OUTLINE))}, True),
        ({"a.json": labelme(("mask", [[10, 5], [49, 24]], ("mask", png(np.ones((20, 40), np.uint8)))))}, True),
        ({"all.xml": cvat('<polygon label="dog" points="10,5;50,5;50,25;10,25"/>')}, True),
        ({"all.xml": cvat('<mask label="dog" rle="40, 800" left="10" top="4" width="40" height="21"/>')}, True),
        ({"a.json": coco(segmentation=[[10, 5, 50, 5, 50, 25], [10, 5, 50, 25, 10, 25]])}, False),
        ({"a.json": coco(segmentation={"size": [50, 100], "counts": "i?d0n0" + "0" * 77 + "o]2"})}, False),
        ({"a.txt": "1 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5"}, False),
    ],
)
def test_outlines_make_masks(tmp_path, files, by_default):
    assert (LAYOUT.detect(dataset(tmp_path, files)), has_boxes(tmp_path)) == (by_default, not by_default)
    legend, masks = masks_of(tmp_path)
    assert legend.classes == ("background", "dog")
    np.testing.assert_array_equal(masks["a"], np.pad(np.ones((20, 40)), ((5, 25), (10, 50))))


def test_outlines_overlap_turn_and_leave_doubtful_boxes_out(tmp_path):
    shapes = [
        ("rectangle", [[0, 0], [60, 30]]),
        ("polygon", OUTLINE),
        ("circle", [[20, 15], [25, 15]], ("label", "eye")),
    ]
    photo(build(tmp_path, {"a.json": labelme(*shapes)}) / "a.jpg", orientation=6)
    mask = np.rot90(masks_of(tmp_path)[1]["a"])
    assert [mask[y, x] for x, y in ((90, 40), (2, 2), (45, 20), (20, 15))] == [0, IGNORED, 1, 2]
    assert (mask == 2).sum() == pytest.approx(25 * math.pi, abs=3)


def test_outlines_in_class_folders_take_the_good_parts_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build(tmp_path, {"good/b.jpg": None, "bad/a.jpg": None, "bad/a.json": labelme(("polygon", OUTLINE))})
    assert not LAYOUT.detect(tmp_path)
    assert {name: mask.any() for name, mask in masks_of(".")[1].items()} == {"a": True, "b": False}


def test_boxes_alone_make_no_masks(tmp_path):
    with pytest.raises(DatasetError, match="no polygons"):
        masks_of(dataset(tmp_path, {"a.json": coco()}))


def scene(root, image, mask, index, values, *, colours=(255,) * 9):
    """Squares on noise, and their mask if it is named."""
    rng = np.random.default_rng(index)
    pixels, stored = rng.integers(0, 80, (48, 48, 3), np.uint8), np.zeros((48, 48), np.uint8)
    for place, value, colour in zip(rng.permutation(9), values, colours, strict=False):
        square = tuple(slice(start + 2, start + 12) for start in 16 * np.array(divmod(place, 3)))
        stored[square] = value
        pixels[square] = pixels[square] if colour is None else colour
    for name, array in ((image, pixels), (mask, stored)):
        if name:
            (path := root / name.format(index)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path)


@pytest.mark.parametrize("mask", ["{}.png", "{}_mask.png", "{}_mask_1.png", "masks/{}.png", "gt_{}.jpg"])
def test_masks_in_class_folders_are_not_photos(tmp_path, mask):
    for index in range(6):
        folder = ("good/", "spot/")[index % 2]
        scene(tmp_path, folder + "{}.jpg", folder + mask, index, [255] * (index % 2))
    assert [record.input.name for record in read_labelled_images(tmp_path).records] == [f"{x}.jpg" for x in "024135"]


def test_photos_that_share_a_stem_stay_and_a_mask_that_does_is_paired(tmp_path):
    for index in range(4):
        for name in ("classes/a/{}.jpg", "classes/a/{}.png", "classes/b/{}.png"):
            scene(tmp_path, name, None, index, [1])
        scene(tmp_path, "flat/{}.jpg", "flat/{}.png", index, [1])
    assert len(read_labelled_images(tmp_path / "classes").records) == 12
    assert LAYOUT.detect(tmp_path / "flat")
    assert len(masks_of(tmp_path / "flat")[1]) == 4


@pytest.mark.parametrize(
    ("name", "things", "colour", "unmasked", "count"),
    [
        ("{}", 0, 255, None, 8),
        ("{}", 1, 255, None, 4),
        ("good/{}", 0, None, None, 8),
        ("{}", 0, None, None, None),
        ("not_good/{}", 0, None, None, None),
        ("{}", 0, None, "background", 8),
        ("{}", 0, 255, "skip", 4),
    ],
)
def test_what_an_image_with_no_mask_is(tmp_path, name, things, colour, unmasked, count):
    folder = "spot/" * ("/" in name)
    for index in range(4):
        scene(tmp_path, f"images/{folder}{{}}.png", f"masks/{folder}{{}}.png", index, [255], colours=[colour])
        scene(tmp_path, f"images/{name}.png", None, 4 + index, [255] * things)
    if count is None:
        with pytest.raises(DatasetError, match=r"4 images with no mask.*--segment\.unmasked"):
            masks_of(tmp_path)
    else:
        masks = masks_of(tmp_path, unmasked=unmasked)[1]
        assert (len(masks), sum(mask.any() for mask in masks.values())) == (count, 4)


@pytest.mark.parametrize(
    ("values", "colours", "instances", "classes"),
    [
        (lambda index: range(3 * index + 1, 3 * index + 4), (255,) * 3, None, 2),
        (lambda index: range(1, 2 + index % 3), (255,) * 3, None, 2),
        (lambda index: range(1, 2 + index), (None,) * 9, None, 2),
        (lambda index: (1, 2, 3), (255,) * 3, None, None),
        (lambda index: (1, 2, 3), (255,) * 3, True, 2),
        (lambda index: (1, 2, 3), (255,) * 3, False, 4),
        (lambda index: (1, 2, 3), (120, 180, 255), None, 4),
        (lambda index: (1, 1, 2, 2, 3, 3), (255,) * 6, None, 4),
    ],
)
def test_instance_numbers_are_not_classes(tmp_path, values, colours, instances, classes):
    for index in range(6):
        scene(tmp_path, "images/{}.png", "masks/{}.png", index, values(index), colours=colours)
    if classes is None:
        with pytest.raises(DatasetError, match=r"--segment\.instances"):
            masks_of(tmp_path)
    else:
        legend, masks = masks_of(tmp_path, instances)
        assert len(legend.classes) == classes == masks["5"].max() + 1


def test_a_segmenter_reads_other_data_as_it_read_its_own(tmp_path, no_charts):
    for index in range(8):
        scene(tmp_path, "a/images/{}.png", "a/masks/{}.png" * (index > 1), index, range(3 * index + 1, 3 * index + 4))
    segment = {"unmasked": "background"}
    run = foveal.train(
        tmp_path / "a", out=tmp_path / "run", model="bixt", image_size=16, epochs=1, segment=segment, quiet=True
    )
    predictor = foveal.load(run)
    assert predictor.classes == ["background", "object"]
    counts = [predictor.evaluate(tmp_path / "a", split="all", quiet=True, unmasked=x)["count"] for x in (None, "skip")]
    assert counts == [8, 6]
    build(tmp_path / "b", {"a.jpg": None, "a.json": labelme(("polygon", OUTLINE, ("label", "object")))})
    assert predictor.evaluate(tmp_path / "b", quiet=True)["count"] == 1
    with pytest.raises(DatasetError, match="not trained on: dog"):
        predictor.evaluate(build(tmp_path / "b", {"a.json": labelme(("polygon", OUTLINE))}), quiet=True)


@pytest.mark.parametrize(
    "files",
    [
        {"labels.csv": "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1"},
        {"labels.csv": "image,age,male,cat,dog,fox\na,3,1,1.0,0.0,0.0\nb,4,1,0.0,1.0,0.0"},
        {"labels.csv": ",label_cat,label_dog,path\n0,True,False,a.jpg\n1,False,True,b.jpg"},
        {"labels.csv": "path,label,x,y\na.jpg,cat,1,0\nb.jpg,dog,0,1"},
        {
            "train/_classes.csv": "filename,cat,dog\n../a.jpg,1,0",
            "valid/_classes.csv": "filename,cat,dog\n../b.jpg,0,1",
        },
    ],
)
def test_one_hot_columns_name_the_classes(tmp_path, files):
    data = read_labelled_images(build(tmp_path, {"a.jpg": None, "b.jpg": None, **files}))
    assert [(record.input.name, record.label) for record in data.records] == [("a.jpg", "cat"), ("b.jpg", "dog")]
    assert len(data.splits) == len(files)


@pytest.mark.parametrize(("row", "message"), [("1,1,0", "marked as cat, dog"), ("0,0,0", "has no label")])
def test_one_hot_rows_have_one_class(tmp_path, row, message):
    build(
        tmp_path,
        {"a.jpg": None, "b.jpg": None, "labels.csv": f"file,cat,dog,fox\na.jpg,0,0,1\nb.jpg,{row}\nb.jpg,1,0,0"},
    )
    with pytest.raises(DatasetError, match=message):
        read_labelled_images(tmp_path)
