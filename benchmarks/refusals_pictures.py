"""Cases for refusals.py: images, their lists, captions, masks, boxes and shards past their limits."""

import gzip
import io
import json
import struct
import tarfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from refusals_syntax import sparse, written

from foveal.data.io.images.decoding import open_image
from foveal.data.io.images.masks import decode_mask
from foveal.data.layouts.boxes import read_boxes
from foveal.data.layouts.captions import read_captions
from foveal.data.layouts.labels import read_labelled_images
from foveal.data.layouts.masks import check_masks, read_masked_images
from foveal.data.layouts.masks.class_lists import read_class_list
from foveal.data.layouts.shards.finding import find_shards
from foveal.data.layouts.shards.labels import detect_labels
from foveal.data.layouts.shards.preview import preview_shards
from foveal.data.layouts.unlabelled.idx import idx_sets, read_idx


def _encoded(kind: str) -> bytes:
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def _boxes(folder: Path, name: str, *parts: object) -> partial:
    written(folder / "a.jpg", _encoded("JPEG"))
    written(folder / name, *parts)
    return partial(read_boxes, folder)


def _shard(path: Path) -> object:
    return detect_labels(preview_shards([str(path)]).samples, None, path.name)


def _masks(folder: Path, side: int) -> object:
    return check_masks(read_masked_images(folder), image_sizes={folder / "images/a.jpg": (side, side)})


def case_JPEG_of_4_gigapixels(folder: Path) -> partial:
    content = _encoded("JPEG").replace(b"\x08\x00\x10\x00\x10", b"\x08" + b"\xff" * 4)
    return partial(open_image, written(folder / "a.jpg", content))


def case_PNG_of_176_megapixels(folder: Path) -> partial:
    content = _encoded("PNG")
    header = b"IHDR" + struct.pack(">II", 16_000, 11_000) + content[24:29]
    content = content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:]
    return partial(open_image, written(folder / "a.png", content))


def case_mask_of_10_billion_values(folder: Path) -> partial:
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**5, 10**5)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return partial(decode_mask, sparse(folder / "a.npy", file.getvalue(), 10**10 + 128))


def case_photo_of_36_megapixels_as_a_mask(folder: Path) -> partial:
    written(folder / "images/a.jpg", b"")
    noise = np.random.default_rng(0).integers(0, 256, (6000, 6000, 3), np.uint8)
    Image.fromarray(noise).save(written(folder / "masks/a.bmp", b""))
    return partial(_masks, folder, 6000)


def case_folders_300_deep(folder: Path) -> partial:
    folder.joinpath(*"a" * 300).mkdir(parents=True)
    return partial(read_labelled_images, folder)


def _maze(folder: Path) -> Path:
    rooms = [folder / "labels" / str(index) for index in range(30)]
    for room in rooms:
        room.mkdir(parents=True)
        for other in rooms:
            (room / other.name).symlink_to(other)
    return folder


def case_maze_of_links_as_classes(folder: Path) -> partial:
    return partial(read_labelled_images, _maze(folder))


def case_maze_of_links_as_boxes(folder: Path) -> partial:
    return partial(read_boxes, _maze(folder))


def case_maze_of_links_as_masks(folder: Path) -> partial:
    return partial(read_masked_images, _maze(folder))


def case_image_list_of_19_million_lines(folder: Path) -> partial:
    return partial(read_labelled_images, written(folder / "a.csv", b"", b"a.jpg,cat\n", 19_000_000))


def case_image_list_of_200_million_columns(folder: Path) -> partial:
    return partial(read_labelled_images, written(folder / "a.csv", b"a.jpg,cat\nb.jpg", b",", 200_000_000))


def case_image_list_of_16000_possible_labels(folder: Path) -> partial:
    return partial(read_labelled_images, written(folder / "a.csv", b"a.jpg" + b",x" * 16_000, b"\nb.jpg,y", 50_000))


def case_label_of_100_MB(folder: Path) -> partial:
    return partial(read_labelled_images, written(folder / "a.csv", b"a.jpg,cat\nb.jpg,", b"ab ", 33_000_000))


def case_caption_of_100_MB(folder: Path) -> partial:
    return partial(read_captions, written(folder / "a.csv", b"image,caption\na.jpg,", b"ab ", 33_000_000))


def case_captions_of_19_million_lines(folder: Path) -> partial:
    return partial(read_captions, written(folder / "a.csv", b"image,caption\n", b"a.jpg,A dog\n", 19_000_000))


def case_COCO_of_5_GB(folder: Path) -> partial:
    return partial(read_boxes, sparse(folder / "a.json", b"{", 5 * 10**9))


def case_COCO_of_80_million_lists(folder: Path) -> partial:
    return partial(read_boxes, written(folder / "a.json", b'{"images": [', b"[],", 80_000_000, b"[]]}"))


def case_COCO_a_million_deep(folder: Path) -> partial:
    return partial(read_boxes, written(folder / "a.json", b'{"images": ', b"[", 10**6))


def case_COCO_image_of_110000_boxes(folder: Path) -> partial:
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [1.0, 1.0, 5.0, 5.0]}] * 110_000
    data = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": boxes}
    return _boxes(folder, "a.json", json.dumps(data).encode())


def case_YOLO_image_of_500000_boxes(folder: Path) -> partial:
    return _boxes(folder, "a.txt", b"", b"0 .5 .5 .1 .1\n", 500_000)


def case_YOLO_of_10000_aliased_paths(folder: Path) -> partial:
    return _boxes(folder, "data.yaml", b"names: [a]\nx: &a " + b"x" * 500_000 + b"\ntrain: [", b"*a,", 10_000, b"]")


def case_XML_a_million_deep(folder: Path) -> partial:
    return _boxes(folder, "a.xml", b"<annotation>", b"<a>", 900_000)


def case_XML_of_a_billion_entities(folder: Path) -> partial:
    entities = "".join(f'<!ENTITY a{n + 1} "{f"&a{n};" * 10}">' for n in range(9))
    return _boxes(folder, "a.xml", f'<!DOCTYPE a [<!ENTITY a0 "x">{entities}]><annotation>&a9;</annotation>'.encode())


def case_500000_mask_classes(folder: Path) -> partial:
    return partial(read_class_list, written(folder / "classes.txt", b"", b"a\n", 500_000))


def case_200000_mask_classes_in_JSON(folder: Path) -> partial:
    return partial(read_class_list, written(folder / "classes.json", b"[", b'"a",\n', 200_000, b'"a"]'))


def case_mask_classes_that_make_patterns_backtrack(folder: Path) -> partial:
    line = b"1" + b"," * 360 + b"a" + b" 1" * 180 + b":" * 360 + b"a\n"
    return partial(read_class_list, written(folder / "classes.txt", b"", line, 950))


def case_IDX_of_2_billion_images(folder: Path) -> partial:
    written(folder / "train-images-idx3-ubyte", struct.pack(">4I", 0x803, 2 * 10**9, 1, 1))
    return partial(read_idx, folder, dict(idx_sets(folder)))


def case_shard_of_10_GB_of_zeros(folder: Path) -> partial:
    return partial(_shard, written(folder / "a.tar.gz", b"", gzip.compress(bytes(10**7)), 1000))


def case_shard_with_an_image_of_10_GB(folder: Path) -> partial:
    header = tarfile.TarInfo("1.jpg")
    header.size = 10**10
    return partial(_shard, sparse(folder / "a.tar", header.tobuf(tarfile.GNU_FORMAT), 10**10 + 2048))


def case_pattern_of_a_billion_shards(folder: Path) -> partial:
    return partial(find_shards, str(folder / "{0..999999999}.tar"))
