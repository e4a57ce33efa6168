"""The scenes on which `find`'s settings are chosen: training splits, and pictures composed from them."""

import random
from collections import defaultdict
from pathlib import Path

from PIL import Image, ImageEnhance, ImageFilter

from foveal.data.layouts.boxes import Scene, read_boxes
from foveal.tasks.detect.episodes import clear_instances

UNSEEN = "cereal", "coffee", "jam", "milk", "pasta", "water"  # Groceries that nothing is trained or tuned on.
_EVERYDAY = "cup", "orange", "clock", "bird", "car", "teddy bear"


def scenes_in(data: Path, *splits: str) -> list[Scene]:
    found = read_boxes(data).splits
    return [record.target for split in splits for record in found[split]]


def mosaic(scenes: list[Scene], across: int, file: Path) -> Scene:
    side, boxes = scenes[0].width, []
    picture = Image.new("RGB", (across * side,) * 2)
    for index, scene in enumerate(scenes):
        corner = index % across * side, index // across * side
        picture.paste(Image.open(scene.path), corner)
        boxes += [x._replace(corners=tuple(v + corner[i % 2] for i, v in enumerate(x.corners))) for x in scene.boxes]
    file.parent.mkdir(parents=True, exist_ok=True)
    picture.save(file)
    return Scene(file, *picture.size, tuple(boxes))


def crowds(groceries: list[Scene], photos: list[Scene], out: Path, seed: int = 0, count: int = 40) -> list[Scene]:
    """Up to 48 copies of one to three things, turned and scaled, on a blurred photo."""
    draw, products, others = random.Random(seed), clear_instances(groceries), clear_instances(photos)
    things = [draw.choice(products[label]) for label in draw.sample(sorted(products), 6)]
    things += [draw.choice(others[label]) for label in _EVERYDAY if label in others]
    crops, scenes = [Image.open(x.scene.path).convert("RGB").crop(x.pixels) for x in things], []
    out.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture = Image.open(draw.choice(photos).path).convert("RGB").resize((640, 480))
        picture, cell, boxes = picture.filter(ImageFilter.GaussianBlur(30)), draw.choice([80, 106, 160]), []
        kinds, fill = draw.sample(range(len(crops)), draw.choice([1, 2, 3])), draw.uniform(0.4, 1)
        for x, y in ((x, y) for y in range(0, 481 - cell, cell) for x in range(0, 641 - cell, cell)):
            if draw.random() < fill:
                copy = ImageEnhance.Brightness(crops[kind := draw.choice(kinds)]).enhance(draw.uniform(0.75, 1.2))
                copy = copy.convert("RGBA").rotate(draw.uniform(-12, 12), Image.BICUBIC, expand=True)
                zoom = cell * draw.uniform(0.75, 0.98) / max(copy.size)
                copy = copy.resize((round(copy.width * zoom), round(copy.height * zoom)), Image.BICUBIC)
                left, top = x + draw.randint(0, cell - copy.width), y + draw.randint(0, cell - copy.height)
                picture.paste(copy, (left, top), copy)
                boxes.append(things[kind].box._replace(corners=(left, top, left + copy.width, top + copy.height)))
        picture.save(file := out / f"crowd-{seed}-{number}.png")
        scenes.append(Scene(file, *picture.size, tuple(boxes)))
    return scenes


def development(data: Path, out: Path) -> dict[str, list[Scene]]:
    """`data` holds coco_mini, groceries25 and bccd."""
    by_class, photos = defaultdict(list), scenes_in(data / "coco_mini", "train")
    for scene in scenes_in(data / "groceries25", "train"):
        if scene.boxes and not any(box.label in UNSEEN for box in scene.boxes):
            by_class[scene.boxes[0].label].append(scene)
    groceries = [scene for own in by_class.values() for scene in random.Random(0).sample(own, 12)]
    mixed = random.Random(1).sample(groceries, len(groceries))
    return {
        "COCO": photos,
        "groceries": groceries,
        "mixed shelves": [mosaic(mixed[at : at + 4], 2, out / f"{at}.png") for at in range(0, len(mixed) - 3, 4)],
        "crowds": crowds(groceries, photos, out),
        # Every smear is full of red cells, but in a few none is labelled.
        "cells": [x for x in scenes_in(data / "bccd", "train", "val") if any(box.label == "RBC" for box in x.boxes)],
    }
