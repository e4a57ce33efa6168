"""How the readers of images and their labels scale. Each figure comes from a fresh process. Linux and macOS only.

    python benchmarks/scale_pictures.py time [N]        each layout with N and 10 N images (2,000)
    python benchmarks/scale_pictures.py memory [N ...]  each stage up to a short training and `eval` (10,000 100,000)
    python benchmarks/scale_pictures.py large           large inputs that must be read, such as COCO's 450 MB
    python benchmarks/scale_pictures.py refusals        inputs past the limits

Times are processor seconds on one thread.
"""

import gc
import io
import json
import multiprocessing
import resource
import struct
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import refusals
import torch
from common import prepared, table
from PIL import Image

from foveal import load, train
from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.io.images.decoding import open_image
from foveal.data.job import Job
from foveal.data.layouts.boxes import has_boxes, read_boxes
from foveal.data.layouts.captions import has_captions, read_captions
from foveal.data.layouts.labels import read_labelled_images
from foveal.data.layouts.masks import has_masks, read_masked_images
from foveal.data.layouts.shards.archive import read_shard
from foveal.data.layouts.unlabelled import list_images
from foveal.data.layouts.unlabelled.idx import idx_sets, read_idx
from foveal.data.modalities.images import Images

Files = Iterator[tuple[str, bytes | str]]

ARCH = {"embed_dim": 16, "depth": 1, "num_heads": 2, "num_latents": 4, "stride": 8}
BOX = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>{}</xmax><ymax>9</ymax></bndbox>"
VOC = f"<annotation><object><name>a</name>{BOX}</object></annotation>"


def picture(index: int) -> bytes:
    """Blocks of colour, in a format that is quick to write."""
    blocks = np.random.default_rng(index).integers(0, 256, (4, 4, 3), np.uint8)
    return b"P6 16 16 255\n" + blocks.repeat(4, 0).repeat(4, 1).tobytes()


def images(count: int, folder: str = "images") -> Files:
    return ((f"{folder}/{index}.ppm", picture(index)) for index in range(count))


def class_folders(count: int, classes: int = 100) -> Files:
    return ((f"{index % classes}/{index}.ppm", picture(index)) for index in range(count))


def listed(name: str, head: str, line: str, count: int) -> Files:
    yield name, head + "".join(line.format(index, index % 100) + "\n" for index in range(count))
    yield from images(count)


def coco(count: int, each: int = 3, **fields: Any) -> Files:
    """Boxes, unless `fields` say otherwise."""
    data = {
        "images": [{"id": index, "file_name": f"{index}.ppm"} for index in range(count)],
        "annotations": [
            {"image_id": n // each, "category_id": n % 80, "bbox": [1.5, 1.5, 2.5 + n % each, 9.5], **fields}
            for n in range(count * each)
        ],
    }
    yield "train.json", json.dumps(data)
    yield from images(count)


def voc(count: int) -> Files:
    yield from listed("ImageSets/Main/train.txt", "", "{}", count)
    yield from ((f"Annotations/{index}.xml", VOC.format(2 + index % 9)) for index in range(count))


def yolo(count: int) -> Files:
    yield from images(count)
    yield from ((f"labels/{index}.txt", f"{index % 80} 0.5 0.5 0.2 0.3\n") for index in range(count))


def masks(count: int) -> Files:
    yield from listed("train.txt", "", "{}", count)
    yield from ((f"masks/{index}.pgm", b"P5 16 16 255\n" + bytes(128) + b"\1" * 128) for index in range(count))


def idx(count: int) -> Files:
    yield (
        "train-images-idx3-ubyte",
        struct.pack(">4I", 0x803, count, 28, 28) + np.random.default_rng(0).bytes(784 * count),
    )


def shard(count: int) -> Files:
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for index in range(count):
            for suffix, content in (("ppm", picture(index)), ("cls", b"1")):
                header = tarfile.TarInfo(f"{index}.{suffix}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
    yield "a.tar", file.getvalue()


def recognised(read: Callable[[Path], object], root: Path) -> object:
    """`train` asks these first."""
    return has_boxes(root), has_captions(root), has_masks(root), read(root)


def checked_and_split(root: Path) -> object:
    return prepared(root, model="bixt")


def read_numbers(root: Path) -> object:
    return read_idx(root, idx_sets(root))


def stream(root: Path) -> object:
    return sum(1 for _ in read_shard(str(root / "a.tar")))


LAYOUTS = {
    "Class folders, decoded and split": (class_folders, checked_and_split),
    "A class for every 5 images": (lambda count: class_folders(count, count // 5), read_labelled_images),
    "List": (partial(listed, "labels.csv", "path,label\n", "{}.ppm,{}"), read_labelled_images),
    "List of Windows paths": (partial(listed, "labels.csv", "", r"D:\x\images\{}.PPM,{}"), read_labelled_images),
    "Caption list": (partial(listed, "train.csv", "image,caption\n", '{}.ppm,"A dog, {}"'), read_captions),
    "COCO captions": (partial(coco, caption="A dog", bbox=None), read_captions),
    "COCO boxes, decoded and split": (coco, partial(prepared, backbone="bixt")),
    "Pascal VOC": (voc, read_boxes),
    "YOLO": (yolo, read_boxes),
    "Masks, paired": (masks, read_masked_images),
    "Masks, decoded and split": (masks, partial(prepared, model="bixt")),
    "CelebA": (partial(listed, "list_eval_partition.txt", "", "{}.jpg 0"), list_images),
    "IDX": (idx, read_numbers),
    "Shard": (shard, stream),
}


def write(root: Path, files: Files) -> Path:
    made = set()
    for name, content in files:
        if (folder := (path := root / name).parent) not in made:
            folder.mkdir(parents=True, exist_ok=True)
            made.add(folder)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def usage() -> tuple[float, int]:
    """Processor seconds, and the peak in MB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.process_time(), round(peak / 1e6)


def measured(call: Callable[[], object]) -> tuple[float, int]:
    gc.freeze()  # Or the first full collection, over all of torch, would count against whichever size brings it on.
    began = time.process_time()
    call()
    now, peak = usage()
    return now - began, peak


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()


def on_files(files: Files, read: Callable[[Path], object]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        return in_fresh_process(measured, partial(read, write(Path(folder), files)))


def times(count: int = 2000) -> None:
    def rows() -> Iterator[tuple[str, ...]]:
        for name, (files, read) in LAYOUTS.items():
            few, many = (on_files(files(n), partial(recognised, read))[0] for n in (count, 10 * count))
            yield name, f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}"

    table(("Layout", f"{count:,} images, s", f"{10 * count:,} images, s", "Ratio"), rows())


def stages(root: Path) -> dict[str, tuple[float, int]]:
    marks = {"Imports": usage()}
    data = read_labelled_images(root)
    marks["Reading"] = usage()
    found = Images.inspect(data, job := Job(root, TrainConfig(), Console(quiet=True)))
    marks["Decoding each"] = usage()
    Images.duplicates(found.records)
    marks["Duplicates"] = usage()
    Images.split(found, job)
    marks["Splitting, with duplicates"] = usage()
    return marks


def run(root: Path) -> dict[str, tuple[float, int]]:
    """At this size 100,000 images would take 1.2 GB, and the cache has room for a twelfth of them."""
    options = {"image_size": 64, "input": {"cache_gb": 0.1, "workers": 0}, "arch": ARCH, "device": "cpu"}
    marks, out = {"Imports": usage()}, root.with_name("run")
    train(root, model="bixt", out=out, minutes=0.1, quiet=True, **options)
    marks["`train`"] = usage()
    load(out).evaluate(root)
    marks["Then `eval`"] = usage()
    return marks


def memory(*counts: int) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        for count in counts or (10_000, 100_000):
            with tempfile.TemporaryDirectory() as folder:
                root = write(Path(folder, "data"), class_folders(count))
                for part in (stages, run):
                    for (_, (before, _)), (name, (now, peak)) in pairwise(in_fresh_process(part, root).items()):
                        yield f"{count:,}", name, f"{now - before:.1f}", peak

    table(("Images", "Stage", "Seconds", "Peak MB so far"), rows())


def photo(kind: str) -> Files:
    Image.radial_gradient("L").resize((12_000, 8_500), 0).convert("RGB").save(
        file := io.BytesIO(), kind, compress_level=1
    )
    yield "a", file.getvalue()


def decoded(root: Path) -> object:
    return open_image(root / "a")


def coco_train() -> Files:
    """As many boxes and bytes as COCO's training set, on fewer images."""
    points = json.dumps([[round(100 + n / 7, 2) for n in range(60)]], separators=(",", ":"))
    for name, content in coco(12_000, each=72, segmentation="?", bbox=[1.5, 1.5, 5.5, 9.5]):
        yield name, content.replace('"?"', points) if isinstance(content, str) else content


def large() -> None:
    cases = {
        "JPEG of 102 megapixels, decoded whole": (photo("JPEG"), decoded),
        "PNG of 102 megapixels": (photo("PNG"), decoded),
        "COCO file of 450 MB, with 864,000 boxes": (coco_train(), partial(recognised, read_boxes)),
        "21,841 class folders, decoded and split": (class_folders(2 * 21_841, 21_841), checked_and_split),
    }
    rows = ((name, *on_files(*case)) for name, case in cases.items())
    table(("Input", "Seconds", "Peak MB"), ((name, f"{seconds:.1f}", peak) for name, seconds, peak in rows))


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["common", *(name for name in sys.modules if name.startswith("foveal"))])
    parts = {"time": times, "memory": memory, "large": large, "refusals": lambda: refusals.main(["pictures"])}
    if sys.argv[1:2] and sys.argv[1] in parts:
        parts[sys.argv[1]](*map(int, sys.argv[2:]))
    else:
        sys.exit(__doc__)
