"""Write the image folders on which the classifier's recipe is chosen, and others on which it is checked.

    python benchmarks/photo_sets.py DATA OUT

DATA holds classification/{grocery81,neu_steel}, detection/{groceries25,bccd,coco_mini} and segmentation/dubai.

OUT/choose/ is made of training images alone, so its "test" folders are validation data:
  groceries  Each class is cut in two along its features' main direction, which mostly parts one shop from another.
  steel      5 images a class.
  fashion    20 images a class of Fashion-MNIST, at 56 pixels.
  land       30 patches a class of four satellite scenes, held against those of two others.
OUT/check/ chose nothing:
  packages   The Freiburg Groceries' 25 classes, 20 images of each.
  cells      Crops of three kinds of blood cell, at their natural, uneven shares.
  objects    COCO's photos, with every common class that each shows.
"""

import csv
import gzip
import json
import random
import re
import shutil
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from defusedxml.ElementTree import parse
from fashion_folder import CLASSES, DEBIAN, read_images
from PIL import Image
from recipe import features

PATCH = 96


def put(out: Path, split: str, label: str, name: str, image: Image.Image | Path) -> None:
    (folder := out / split / label).mkdir(parents=True, exist_ok=True)
    shutil.copy(image, folder / name) if isinstance(image, Path) else image.save(folder / name, quality=95)


def groceries(source: Path, out: Path) -> None:
    paths = sorted(source.glob("train/*/*"))
    parts = (part for name in ("dinov2-s", "siglip2-b") for part in features(name, 168, paths, (5,)).values())
    x = torch.cat([F.normalize((part - part.mean(0)) / part.std(0)) for part in parts], 1)
    for label in sorted({path.parent.name for path in paths}):
        own = [index for index, path in enumerate(paths) if path.parent.name == label]
        along = torch.linalg.svd(x[own] - x[own].mean(0), full_matrices=False)[0][:, 0]
        for rank, at in enumerate((-along * along.pow(3).sum()).argsort().tolist()):
            put(out, "test" if rank < 5 else "train", label, paths[own[at]].name, paths[own[at]])


def steel(source: Path, out: Path) -> None:
    for folder in sorted(source.glob("train/*")):
        for rank, path in enumerate(random.sample(sorted(folder.iterdir()), 35)):
            put(out, "train" if rank < 5 else "test", folder.name, path.name, path)


def fashion(out: Path) -> None:
    labels = np.frombuffer(gzip.decompress((DEBIAN / "train-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    images = read_images("train")
    for number, label in enumerate(CLASSES):
        for rank, index in enumerate(np.flatnonzero(labels == number)[:50]):
            image = Image.fromarray(images[index]).resize((56, 56), Image.Resampling.BICUBIC)
            put(out, "train" if rank < 20 else "test", label, f"{index}.png", image)


def land(source: Path, out: Path) -> None:
    names, found = (source / "classes.txt").read_text().split(), defaultdict(list)
    for number, path in enumerate(sorted(source.glob("train/images/*"))):
        image, mask = Image.open(path), np.asarray(Image.open(next(source.glob(f"train/masks/{path.stem}.*"))))
        for y, x in np.ndindex(mask.shape[0] // PATCH, mask.shape[1] // PATCH):
            counts = np.bincount(mask[y * PATCH : (y + 1) * PATCH, x * PATCH : (x + 1) * PATCH].ravel())
            if counts.argmax() < len(names) and counts.max() > 0.5 * PATCH**2:
                patch = image.crop([PATCH * side for side in (x, y, x + 1, y + 1)])
                found["test" if number % 3 == 1 else "train", names[counts.argmax()]].append(patch)
    for (split, label), patches in found.items():
        for number, patch in enumerate(random.sample(patches, min(len(patches), 30 if split == "train" else 50))):
            put(out, split, label, f"{number}.jpg", patch)


def packages(source: Path, out: Path) -> None:
    for split in ("train", "test"):
        names, taken = (source / f"ImageSets/Main/{split}.txt").read_text().split(), Counter()
        for name in random.sample(names, len(names)):
            taken[label := re.sub(r"\d", "", name).lower()] += 1
            if taken[label] <= 20:
                put(out, split, label, f"{name}.jpg", source / f"JPEGImages/{name}.jpg")


def cells(source: Path, out: Path) -> None:
    for listed, split in (("train", "train"), ("val", "test"), ("test", "test")):
        for name in (source / f"ImageSets/Main/{listed}.txt").read_text().split():
            image = Image.open(source / f"JPEGImages/{name}.jpg")
            for number, cell in enumerate(parse(source / f"Annotations/{name}.xml").iter("object")):
                box = [int(cell.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")]
                if box[2] > box[0]:
                    put(out, split, cell.findtext("name"), f"{name}_{number}.jpg", image.crop(box))


def objects(source: Path, out: Path) -> None:
    rows = []
    for folder, split in (("train2017", "train"), ("val2017", "test")):
        coco = json.loads((source / f"annotations/instances_{folder}.json").read_text())
        names, shown = {x["id"]: x["name"] for x in coco["categories"]}, defaultdict(set)
        for box in coco["annotations"]:
            shown[box["image_id"]].add(names[box["category_id"]])
        rows += [((source / folder / x["file_name"]).resolve(), shown[x["id"]], split) for x in coco["images"]]
    common = {name for name, _ in Counter(x for _, own, split in rows if split == "train" for x in own).most_common(8)}
    out.mkdir(parents=True, exist_ok=True)
    with open(out / "labels.csv", "w", newline="", encoding="utf-8") as stream:
        listed = ((path, ";".join(sorted(own & common)), split) for path, own, split in rows)
        csv.writer(stream).writerows([("path", "labels", "split"), *listed])


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    random.seed(0)
    steel(data / "classification/neu_steel", out / "choose/steel")
    fashion(out / "choose/fashion")
    land(data / "segmentation/dubai", out / "choose/land")
    packages(data / "detection/groceries25", out / "check/packages")
    cells(data / "detection/bccd", out / "check/cells")
    objects(data / "detection/coco_mini", out / "check/objects")
    groceries(data / "classification/grocery81", out / "choose/groceries")
