"""Damaged files of images and their labels give data or one of our errors. FOVEAL_THOROUGH=1 is the long form."""

import gzip
import io
import json
import tarfile

import numpy as np
import pytest
from box_files import DOG_ROW, NAMES, box_classes, build, coco, xml
from fuzzing import fuzz
from PIL import ExifTags, Image

from foveal.data.io.images.decoding import read_header
from foveal.data.io.images.masks import decode_mask
from foveal.data.layouts.boxes import has_boxes, read_boxes
from foveal.data.layouts.captions import has_captions, read_captions, read_texts
from foveal.data.layouts.labels import read_labelled_images
from foveal.data.layouts.masks import check_masks, load_mask, make_legend, read_masked_images
from foveal.data.layouts.shards.finding import find_shards, is_shards
from foveal.data.layouts.shards.labels import detect_labels
from foveal.data.layouts.shards.preview import preview_shards
from foveal.data.layouts.shards.sidecars import class_names_beside, indexed_count
from foveal.data.layouts.unlabelled import list_images
from foveal.data.layouts.unlabelled.idx import idx_sets, read_idx
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.tasks.complete.transparency import open_masked

ROUNDS = 12


def encoded(kind, mode="L", **options):
    image, file = Image.fromarray(np.repeat(np.uint8([0, 1, 2]), 48).reshape(12, 12)).convert(mode), io.BytesIO()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    if kind == "NPY":
        np.save(file, np.asarray(image))
    else:
        image.save(file, kind, **({"exif": exif.tobytes()} if mode == "RGB" else {}), **options)
    return file.getvalue()


def tarred(**members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for key in ("1", "é" * 60):  # The second needs a header of its own.
            for suffix, content in {"png": b"image", **members}.items():
                header = tarfile.TarInfo(f"{key}.{suffix}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
    return file.getvalue().rstrip(b"\0").ljust(7168, b"\0")


def idx(*shape):
    return bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes() + bytes(range(np.prod(shape)))


def require_text(texts):
    """It can be written to a model folder."""
    for text in texts:
        assert text.encode()


def labelled(root):
    require_text(read_labelled_images(root).classes)


def captioned(root):
    has_captions(root)
    require_text(read_captions(root).classes)


def boxed(root):
    has_boxes(root)
    data = read_boxes(root)
    require_text(box_classes(data) + data.notes)
    for scene in (record.target for record in data.records):
        for x1, y1, x2, y2 in (box.corners for box in scene.boxes):
            assert 0 <= x1 < x2 <= scene.width
            assert 0 <= y1 < y2 <= scene.height


def masked(root):
    data = read_masked_images(root)
    sizes = {pair.input: (12, 12) for pairs in data.splits.values() for pair in pairs}
    data, facts = check_masks(data, image_sizes=sizes)
    legend = make_legend(data, facts, ignore=None)[0]
    require_text(legend.classes)
    assert load_mask(next(iter(facts)), legend).max() < len(legend.classes)


def streamed(root):
    is_shards(root)
    shards = find_shards(root)
    assert (indexed_count(shards) or 1) > 0
    require_text(class_names_beside(shards[0]))
    seen = preview_shards(shards).samples
    labels = detect_labels(seen, None, "shards")[0]
    require_text(text for record in seen for text in labels.of(record))


def pictured(root):
    read_header(root / "a")
    assert open_masked(root / "a", Preprocessing(8, 8, "pad", (0.5,) * 3, (0.5,) * 3)).image.mode in ("L", "RGB")


def mask_alone(root):
    assert decode_mask(next(root.iterdir())).values.ndim == 2


def numbered(root):
    read_idx(root, idx_sets(root))


IMAGES = {"images/a.jpg": None, "images/b c.jpg": None}
YOLO = IMAGES | {"labels/a.txt": DOG_ROW, "labels/b c.txt": DOG_ROW}
VOC = {"JPEGImages/a.jpg": None, "JPEGImages/b.jpg": None, "Annotations/a.xml": xml(), "Annotations/b.xml": xml()}
MASKS = IMAGES | {"masks/a.png": encoded("PNG"), "masks/b c.png": encoded("PNG")}
SHARD = {"a.tar": tarred(cls=b"1")}
CAPTIONS = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "A dog."}] * 2}
POLYGON = coco(image={"width": 100, "height": 50}, bbox=None, segmentation=[[1, 2, 30, 4, 5, 40]], iscrowd=0)
YAML = "path: .\ntrain: [images]\nval: absent\nnc: 2\nnames:\n  0: cat\n  1: 'dog'\n"
TIMM_INDEX = '{"splits": {"train": {"filenames": ["a.tar"], "shard_lengths": [2]}}}'
FORMATS = [("JPEG", "RGB"), ("PNG", "RGB"), ("PNG", "LA"), ("TIFF", "RGB"), ("TIFF", "F"), ("WEBP", "RGB")]

# The reader, the file to damage, its good content, and the files around it.
CASES = {
    "list": (
        labelled,
        "labels.csv",
        'sep=,\n# x\n,path,label,split\n0,a.jpg,"c, d",train\n1,b c.jpg,1.0,val\n',
        IMAGES,
    ),
    "list of ids": (labelled, "train.csv", "id;breed;is_valid\na;cat;False\nb c;dog;1\n", IMAGES),
    "list with spaces": (labelled, "train.txt", "path label n\na.jpg tabby cat 1\nC:\\b c.jpg dog 2\n", IMAGES),
    "list in JSON": (labelled, "train.json", '{"a.jpg": 0, "b c.jpg": "dog"}', IMAGES),
    "captions": (captioned, "a.csv", "image,split,caption\na.jpg,val,A, b\nb c.jpg,train,\"['x', 'y']\"\n", IMAGES),
    "caption tokens": (captioned, "tokens.txt", 'a.jpg#0\tA dog.\na.jpg#1\t"A cat"\n', IMAGES),
    "captions in COCO": (captioned, "captions.json", json.dumps(CAPTIONS, indent=1), IMAGES),
    "candidate texts": (lambda root: require_text(read_texts(root / "a.txt")), "a.txt", "a dog\na cat\n", {}),
    "COCO": (boxed, "instances_train.json", coco(image={"width": 100, "height": 50}), IMAGES),
    "COCO polygons": (boxed, "instances_train.json", POLYGON, IMAGES),
    "VOC": (boxed, "Annotations/a.xml", '<?xml version="1.0" encoding="GBK"?>' + xml(filename="a.jpg"), VOC),
    "VOC list": (boxed, "ImageSets/Main/val.txt", "a 1\nJPEGImages/a.jpg\n", VOC),
    "YOLO": (boxed, "labels/a.txt", DOG_ROW + "0 0.1 0.1 0.5 0.2 0.3 0.9 0.8\n", YOLO),
    "YOLO names": (boxed, "classes.txt", NAMES, YOLO),
    "YOLO YAML": (boxed, "data.yaml", YAML, YOLO),
    "YOLO list": (boxed, "train.txt", "./images/a.jpg\n", YOLO | {"valid.txt": "images/b c.jpg"}),
    "mask classes": (masked, "classes.txt", "0 sky\n1: road\n2 void\n", MASKS),
    "mask names": (masked, "classes.csv", ",name\n0,sky\n1,road\n2,car\n", MASKS),
    "mask colours": (masked, "class_dict.csv", "name,r,g,b\nsky,0,0,0\nroad,1,1,1\ncar,2,2,2\n", MASKS),
    "mask labelmap": (masked, "labelmap.txt", "# x\nsky:0,0,0::\nroad:9,0,0::\ncar:0,9,0::\n", MASKS),
    "mask JSON": (masked, "id2label.json", '{"0": "sky", "1": "road", "2": "car"}', MASKS),
    "mask list": (masked, "val.txt", "images/a.jpg masks/a.png\n", MASKS),
    "mask": (masked, "masks/a.png", encoded("PNG", "P"), MASKS),
    **{f"mask {kind}": (mask_alone, f"a.{kind}", encoded(kind), {}) for kind in ("NPY", "PPM", "GIF", "BMP")},
    **{f"image {kind} {mode}": (pictured, "a", encoded(kind, mode), {}) for kind, mode in FORMATS},
    "CelebA": (list_images, "list_eval_partition.csv", "image_id,partition\na.jpg,0\nb c.jpg,2\n", IMAGES),
    "IDX": (numbered, "train-images-idx3-ubyte", idx(2, 2, 3), {}),
    "IDX labels": (
        numbered,
        "train-labels-idx1-ubyte",
        gzip.compress(idx(2), mtime=0),
        {"train-images-idx3-ubyte": idx(2, 2, 3)},
    ),
    "shard": (streamed, "a.tar", SHARD["a.tar"], {}),
    "shard in gzip": (streamed, "a.tar.gz", gzip.compress(SHARD["a.tar"], mtime=0), {}),
    "shard index": (streamed, "_info.json", TIMM_INDEX, SHARD),
    "shard classes": (streamed, "classes.txt", NAMES, SHARD),
}


@pytest.mark.parametrize("case", CASES)
def test_damaged_files(tmp_path, case, record_property):
    read, name, content, others = CASES[case]
    build(tmp_path, others | {name: content})
    record_property("outcomes", dict(fuzz(tmp_path / name, lambda: read(tmp_path), ROUNDS)))


@pytest.mark.parametrize(("suffix", "content"), [("json", b'{"label": 3, "caption": ["a", "b"]}'), ("txt", b"A dog\n")])
def test_damaged_labels_in_a_shard(tmp_path, suffix, content, record_property):
    def pack(mutant):
        return tarred(**{suffix: mutant}) + bytes(1536)

    build(tmp_path, {"a.tar": pack(content)})
    record_property(
        "outcomes", dict(fuzz(tmp_path / "a.tar", lambda: streamed(tmp_path), ROUNDS, pack=pack, content=content))
    )


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_SPARSE])
@pytest.mark.parametrize("size", [-1, 2**39, 2**63, 2**80])
def test_a_sound_header_with_any_size_is_a_fault(tmp_path, name, kind, size):
    """Random damage never gets past a header's checksum."""
    header = tarfile.TarInfo("2.bin")
    header.type, header.size = kind, size
    content = SHARD["a.tar"][:2048] + header.tobuf(tarfile.GNU_FORMAT) + bytes(1024)
    build(tmp_path, {name: gzip.compress(content) if name.endswith("gz") else content})
    assert preview_shards([str(tmp_path / name)]).samples[-1].fault
