"""Tiny stand-ins for the papers' data sets, with their folder and file names. Each writer takes the top folder."""

import gzip
import json
from itertools import count

import numpy as np
from box_files import build, xml
from PIL import Image

from foveal.data.layouts.texts import write_listops

WNIDS = "n01440764", "n01443537"
VOC = "aeroplane", "bicycle", "cat", "cow", "dog", "sheep"
COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)


def _photos(root, names, size=(40, 48)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        blots = Image.fromarray(np.random.default_rng(list(str(name).encode())).integers(0, 256, (4, 4, 3), np.uint8))
        blots.resize(size[::-1], Image.Resampling.BILINEAR).save(root / name)


def imagenet(root):
    _photos(root, (f"train/{wnid}/{wnid}_{n}.JPEG" for wnid in WNIDS for n in range(8)))
    _photos(root, (f"val/{WNIDS[n % 2]}/ILSVRC2012_val_{n + 1:08}.JPEG" for n in range(4)))


def imagenet21k(root):
    _photos(root, (f"{wnid}/{wnid}_{n + 100}.JPEG" for wnid in (*WNIDS, "n00004475") for n in range(5)))


def ade20k(root):
    for folder, short, size in (("training", "train", 8), ("validation", "val", 2)):
        (root / "annotations" / folder).mkdir(parents=True)
        for name in (f"ADE_{short}_{n + 1:08}" for n in range(size)):
            _photos(root, [f"images/{folder}/{name}.jpg"])
            mask = np.tile(np.repeat(np.arange(3, dtype=np.uint8), 16), (40, 1))
            Image.fromarray(mask).save(root / "annotations" / folder / f"{name}.png")
    classes = "Idx\tRatio\tTrain\tVal\tName\n1\t0.1576\t11664\t1172\twall\n2\t0.1072\t6046\t612\tbuilding, edifice\n"
    build(root, {"objectInfo150.txt": classes, "sceneCategories.txt": "ADE_train_00000001 airport_terminal\n"})


def _lines(rows, form="{:.6f}"):
    return "".join(" ".join(map(form.format, row)) + "\n" for row in rows)


def modelnet40(root):
    random, faces = np.random.default_rng(0), "3 0 1 2\n3 0 1 3\n3 0 2 3\n3 1 2 3\n"
    names = (f"{c}/{'train' if n < 7 else 'test'}/{c}_{n:04}.off" for c in ("airplane", "bed") for n in range(1, 9))
    build(root, {name: f"OFF\n4 4 0\n{_lines(random.normal(size=(4, 3)))}{faces}" for name in names})


def shapenetpart(root):
    random, parts = np.random.default_rng(0), {"02691156": (0, 1), "02773838": (4, 5)}
    files = {"synsetoffset2category.txt": "Airplane\t02691156\nBag\t02773838\n"}
    for split, size in (("train", 4), ("val", 1), ("test", 1)):
        shapes = [f"{synset}/{random.bytes(16).hex()}" for synset in parts for _ in range(size)]
        files[f"train_test_split/shuffled_{split}_file_list.json"] = json.dumps([f"shape_data/{x}" for x in shapes])
        for shape in shapes:
            points = random.normal(size=(80, 3))
            normals = points / np.linalg.norm(points, axis=1, keepdims=True)
            files[f"{shape}.txt"] = _lines(np.c_[points, normals, np.where(points[:, 0] > 0, *parts[shape[:8]])])
    build(root, files)


def listops(root):
    write_listops(root, train=24, val=8, test=8, min_length=4, max_length=30)


def retrieval(root):
    for split, size in (("train", 16), ("eval", 4), ("test", 4)):
        texts = [repr(f"We parse {split} naïvely, {n} times.".encode()) for n in range(size + 1)]
        rows = (f"{n % 2}.0\tP05-{1000 + n}\tW07-{2000 + n}\t{texts[n]}\t{texts[n + 1]}\n" for n in range(size))
        build(root, {f"new_aan_pairs.{split}.tsv": "".join(rows)})


def activity(path):
    random, rows = np.random.default_rng(0), []
    tags = "010-000-024-033", "010-000-030-096", "020-000-033-111", "020-000-032-221"
    for recording in ("A01", "B01"):
        for n in range(200):
            ticks, place = 633790226051280329 + 270_000 * n, ",".join(map(str, random.uniform(0, 4, 3)))
            label = ("walking", "sitting down", "lying")[n // 20 % 3]
            rows.append(f"{recording},{tags[n % 4]},{ticks},27.05.2009 14:03:25:127,{place},{label}\n")
    path.write_text("".join(rows))


def voc(root):
    for year, splits in (("2007", {"train": 3, "val": 3, "test": 6}), ("2012", {"train": 3, "val": 3})):
        numbers, folder, lists = count(1), root / f"VOC{year}", {}
        for split, size in splits.items():
            lists[split] = [
                f"{next(numbers):06}" if year == "2007" else f"2008_{next(numbers):06}" for _ in range(size)
            ]
            for n, name in enumerate(lists[split]):
                boxes = [(VOC[n], (2, 3, 22, 25)), (("dog", "bicycle")[n % 2], (25, 10, 45, 36))]
                _photos(folder, [f"JPEGImages/{name}.jpg"])
                build(folder, {f"Annotations/{name}.xml": xml(boxes, (48, 40), f"{name}.jpg")})
        lists["trainval"] = lists["train"] + lists["val"]
        build(folder, {f"ImageSets/Main/{split}.txt": "\n".join(names) for split, names in lists.items()})


def coco(root):
    """Each image has two of the first four categories, and the first has all the others too."""
    categories = [{"id": n, "name": name} for n, name in enumerate(COCO.split(","), 1)]
    for split, ids in (("train2017", range(9, 21)), ("val2017", range(139, 143))):
        images = [{"id": n, "file_name": f"{n:012}.jpg", "height": 40, "width": 48} for n in ids]
        boxes = [
            {
                "id": 2 * n + k,
                "image_id": n,
                "category_id": (n + k) % 4 + 1,
                "bbox": [2 + 23 * k, 5, 20, 24],
                "iscrowd": 0,
            }
            for n in ids
            for k in range(2)
        ]
        if split == "train2017":
            boxes += [boxes[0] | {"id": 100 + n, "category_id": n, "bbox": [n % 40, 30, 8, 8]} for n in range(5, 81)]
        captions = [{"id": n, "image_id": n, "caption": f"a {('red', 'green')[n % 2]} square {n}"} for n in ids]
        _photos(root / split, (image["file_name"] for image in images))
        files = {"instances": {"annotations": boxes, "categories": categories}, "captions": {"annotations": captions}}
        build(root, {f"annotations/{k}_{split}.json": json.dumps({"images": images, **x}) for k, x in files.items()})


def cub(root):
    birds, numbers = ("001.Black_footed_Albatross", "002.Laysan_Albatross"), count(1)
    for split, size in (("train", 6), ("val", 2), ("test", 3)):
        labels = {
            f"{bird}/{bird[4:]}_{next(numbers):04}_796111.jpg": int(bird[:3]) for bird in birds for _ in range(size)
        }
        _photos(root / "images", labels)
        build(root, {f"{split}.json": json.dumps(labels)})


def vtab(root):
    for split, size in (("train800", 12), ("val200", 4), ("train800val200", 16), ("test", 6)):
        names = [f"images/{split}/{n:06}.jpg" for n in range(size)]
        _photos(root, names)
        build(root, {f"{split}.txt": "".join(f"{name} {n % 2}\n" for n, name in enumerate(names))})


def celeba(root):
    parts = {f"{n + 1:06}.jpg": part for n, part in enumerate([0] * 12 + [1] * 3 + [2] * 4)}
    _photos(root / "Img" / "img_align_celeba", parts, size=(218, 178))
    build(root, {"Eval/list_eval_partition.txt": "".join(f"{name} {part}\n" for name, part in parts.items())})


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def emnist(root):
    """Each image has a bright top row, and is stored transposed."""
    random = np.random.default_rng(0)
    for name, classes in (("balanced", 47), ("digits", 10)):
        for split, each in (("train", 2), ("test", 1)):
            images, labels = random.integers(0, 99, (classes * each, 28, 28)), np.arange(classes * each) % classes
            images[:, 0] = 255
            files = {"images-idx3": idx(images.transpose(0, 2, 1)), "labels-idx1": idx(labels)}
            build(root, {f"gzip/emnist-{name}-{split}-{kind}-ubyte.gz": gzip.compress(x) for kind, x in files.items()})
    build(root, {"gzip/emnist-balanced-mapping.txt": "0 48\n1 49\n"})
