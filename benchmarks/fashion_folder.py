"""Write Fashion-MNIST's IDX files out as an image folder.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, 2017).

    python benchmarks/fashion_folder.py OUT [IDX_FOLDER]
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt-get install dataset-fashion-mnist
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot"]


def read_images(prefix: str, source: Path = DEBIAN) -> np.ndarray:
    content = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 28, 28)


def write_folder(out: Path, source: Path = DEBIAN) -> None:
    for split, prefix in (("train", "train"), ("test", "t10k")):
        labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
        for name in CLASSES:
            (out / split / name).mkdir(parents=True)
        for index, pixels in enumerate(read_images(prefix, source)):
            Image.fromarray(pixels).save(out / split / CLASSES[labels[index]] / f"{index:05}.png")


if __name__ == "__main__":
    write_folder(*map(Path, sys.argv[1:]))
