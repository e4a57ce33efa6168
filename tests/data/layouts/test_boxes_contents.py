import json

import pytest
from box_files import DOG, DOG_ROW, NAMES, box_classes, build, coco, only_boxes, photo, xml
from PIL import ExifTags, Image, ImageFile

from foveal.data.io.images.decoding import open_image
from foveal.data.layouts.boxes import read_boxes, voc
from foveal.errors import DatasetError


def dataset(root, files):
    return build(root, {"a.jpg": None, "classes.txt": NAMES, **files})


def dog(*corners):
    return xml([("dog", corners)])


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco(bbox=["10", "5,0", " 4e1 ", 20.001], image_id="0", category_id=90.0)},
        {"a.json": coco(bbox=[], segmentation=[[10, 5, 20, 9, 12, 7], [50, 25, 30, 20, 31, 21]])},
        {"a.json": coco(image={"width": None, "height": 0}, area=float("nan"), iscrowd=None)},
        {"a.json": coco().replace("dog", "dog\\u0000")},
        {"a.xml": xml(size=None)},
        {"a.xml": xml(size=(0, 0))},
        {"a.xml": dog("10,0", " 5.0\n", "+50", "25.")},
        {"a.xml": xml(extra="<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part>")},
        {"a.xml": xml().replace("<annotation>", '<!DOCTYPE annotation><annotation xmlns="x" verified="yes">')},
        {"a.txt": "1 0,3 0,3 0,4 0,4"},
        {"a.txt": "1,0.3,0.3,0.4,0.4"},
        {"a.txt": "# Dogs\n\n 1.000e+00\t0.3  .3 4e-1 0.4 0.87 \n"},
        {"a.txt": "1 0.1 0.1 0.5 0.2 0.3 0.5"},
        {"a.txt": "1 0.1 0.3 0.3 0.1 0.5 0.3 0.3 0.5 0.9"},
        {"a.txt": "1 0.3 0.3 0.4 0.4 0.9 0.9 2", "data.yaml": "kpt_shape: [1, 3]\nnames: [cat, dog]"},
    ],
)
def test_spellings_of_one_box(tmp_path, files):
    assert only_boxes(dataset(tmp_path, files)) == [DOG]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco().replace("dog", " café ").replace(", ", ",\n")},
        {"a.xml": '\n<?xml version="1.0" encoding="utf-8"?>\n' + xml().replace("dog", " café ")},
        {"a.txt": DOG_ROW, "classes.txt": "cat\n café \n\n"},
        {"a.txt": DOG_ROW, "data.yaml": "train:\xa0.\nnames:\n\t- cat\n\t- café\n"},
    ],
)
def test_files_as_windows_saves_them(tmp_path, files, encoding):
    dataset(tmp_path, {name: text.replace("\n", "\r\n").encode(encoding) for name, text in files.items()})
    assert only_boxes(tmp_path) == [("café", DOG[1])]


def test_xml_in_a_declared_encoding(tmp_path):
    text = '<?xml version="1.0" encoding="GBK"?>' + xml().replace("dog", "小狗")
    assert only_boxes(dataset(tmp_path, {"a.xml": text.encode("gbk")})) == [("小狗", DOG[1])]


def test_yaml_names_stay_text(tmp_path):
    files = {"a.txt": "".join(f"{n} 0.5 0.5 0.2 0.2\n" for n in range(4)), "data.yaml": "names: [no, 007, 1.10, null]"}
    assert box_classes(read_boxes(dataset(tmp_path, files))) == ["007", "1.10", "no", "null"]


def test_crowds_and_difficult_objects_are_flagged(tmp_path):
    files = {
        "a.json": coco(iscrowd=1, segmentation={"size": [50, 100], "counts": "0PP1"}),
        "xml/a.xml": xml(extra="<difficult>1</difficult>"),
    }
    dataset(tmp_path, files)
    flags = [read_boxes(tmp_path / source).splits["train"][0].target.boxes[0][2:] for source in ("a.json", "xml")]
    assert flags == [(True, False), (False, True)]


def test_coco_needs_only_images(tmp_path):
    assert only_boxes(dataset(tmp_path, {"a.json": '{"images": [{"id": "x", "file_name": "a.jpg"}]}'}) / "a.json") == []


@pytest.mark.parametrize(
    ("text", "boxes", "note"),
    [
        (dog(-3, 5, 104, 51), [("dog", (0, 5, 100, 50))], "Clipped 1 box"),
        (dog(50, 25, 10, 5), [DOG], "corners of 1 box in order"),
        (dog(10, 5, 10, 25), [], "Left out 1 box with no area: a.jpg."),
        (xml([DOG, DOG]), [DOG], "repeated another: a.jpg."),
        (xml([("dog", (20, 10, 100, 50))], size=(200, 100)), [DOG], "Scaled the boxes of 1 image"),
    ],
)
def test_mended_boxes_are_noted(tmp_path, text, boxes, note):
    assert only_boxes(dataset(tmp_path, {"a.xml": text})) == boxes
    assert note in read_boxes(tmp_path).notes[0]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_a_sideways_photo_turn_with_its_pixels(tmp_path, orientation, suffix):
    image, exif = Image.new("L", (100, 50)), Image.Exif()
    image.paste(255, (10, 5, 40, 20))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path := tmp_path / f"a{suffix}", exif=exif)
    upright = open_image(path).convert("L").point(lambda value: 255 * (value > 127))
    for corners, size, notes in (((10, 5, 40, 20), (100, 50), 1), (upright.getbbox(), (50, 100), 0)):
        data = read_boxes(build(tmp_path, {"a.xml": xml([("dog", corners)], size)}))
        (scene,) = (record.target for record in data.splits["train"])
        assert (scene.width, scene.height, scene.boxes[0].corners) == (*upright.size, upright.getbbox())
        assert len(data.notes) == notes


def test_no_image_is_decoded(tmp_path, monkeypatch):
    for name in ("a.jpg", "b.png", "c.tif", "d.bmp", "e.gif"):
        photo(tmp_path / name)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("decoded"))
    assert len(read_boxes(build(tmp_path, {"a.txt": DOG_ROW})).splits["train"]) == 5


BOMB = '<?xml version="1.0"?>\n<!DOCTYPE annotation [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><annotation>&b;</annotation>'
ALIASES = "train: .\na: &a [x, x]\nb: &b [*a, *a]\nnames: [*b, *b]"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", coco(image_id=4), "no image has the id"),
        ("a.json", coco(category_id=4), "no category has the id"),
        ("a.json", coco().replace("dog", "\\u001b[32mdog"), "control character"),
        ("a.json", coco(bbox=[1, 2, 3]), "four numbers"),
        ("a.json", coco(bbox=[1, 2, 3, float("nan")]), "is empty"),
        ("a.json", coco(bbox=[1, 2, 3, 10**400]), "too large"),
        ("a.json", coco(bbox=None, segmentation={"counts": "0"}), 'no "bbox"'),
        ("a.json", coco(bbox=[0.1, 0.1, 0.4, 0.4]), "fractions of the image"),
        ("a.json", coco(bbox=[60, 5, 90, 25]), "far outside.*left, top, width and height"),
        ("a.json", coco(image={"width": 50, "height": 100}), "50×100, but is 100×50"),
        ("a.json", coco().replace('"bbox"', '"bbox": [1, 1, 2, 2], "bbox"'), "has 'bbox' twice"),
        ("a.json", coco().replace("]}]", "]},\n]"), "line 2"),
        pytest.param("a.json", '{"images": [], "bbox": ' + "[" * 200_000, "nested too deeply", id="deep json"),
        ("a.xml", dog(10, 5, "1,234", 25), "1234 or 1.234"),
        ("a.xml", dog(10, 5, "nan", 25), "not a usable number"),
        ("a.xml", dog(10, 5, 500, 25), "far outside"),
        ("a.xml", xml(size=(100, 80)), "100×80"),
        ("a.xml", xml().replace("dog", ""), "class has no name"),
        ("a.xml", xml().replace("dog", "R&D"), "&amp;"),
        ("a.xml", xml().replace("ymax", "top"), "'ymax' is missing"),
        ("a.xml", BOMB, "no entities"),
        ("a.xml", "<annotation>" + "<a>" * 99 + "</a>" * 99 + "</annotation>", "limit of 32"),
        ("a.txt", DOG_ROW + "1 30 15 40 20", "pixels"),
        ("a.txt", "1 0.3 0.3 0.4", "4 of the 5"),
        ("a.txt", "dog 0.3 0.3 0.4 0.4", "'dog' is not a number"),
        ("a.txt", "2 0.3 0.3 0.4 0.4", "class 2 has no name in .*classes.txt"),
        ("a.txt", "1 0.9 0.3 0.9 0.4", "far outside"),
        ("classes.txt", "cat\n\ndog", "no blank line"),
        ("data.yaml", "train: .\nnc: 3\nnames: [cat, dog]", "nc is '3', but names has 2"),
        ("data.yaml", "names: [cat, dog]\ntrain: absent", "'absent' does not exist"),
        ("data.yaml", "train: .\nnames: [cat, dog]]", "YAML"),
        ("data.yaml", ALIASES, "a list or object stands where one text"),
        pytest.param("data.yaml", "train: .\nnames: " + "[" * 50_000, "nested too deeply", id="deep yaml"),
    ],
)
def test_errors_name_the_file_and_cause(tmp_path, name, text, message):
    labels = {} if name.startswith("a.") else {"a.txt": DOG_ROW}
    with pytest.raises(DatasetError, match=f"{name}.*{message}"):
        read_boxes(dataset(tmp_path, {**labels, name: text}))


def test_an_error_names_the_coco_entry(tmp_path):
    data = {"info": {"annotations": ["]", {}]}, **json.loads(coco())}
    data["annotations"] += [{"image_id": 0}]
    text = json.dumps(data, indent=1)
    with pytest.raises(DatasetError, match=r'a\.json, entry 2 of "annotations": .category_id. is missing'):
        read_boxes(dataset(tmp_path, {"a.json": text}))


def test_a_huge_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(voc, "MAX_XML_BYTES", 2**20)
    with pytest.raises(DatasetError, match="limit of 1 MiB"):
        read_boxes(dataset(tmp_path, {"a.xml": xml() + " " * 2**20}))
