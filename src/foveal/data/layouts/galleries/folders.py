"""Every image under a folder, at any depth."""

from collections import defaultdict
from pathlib import Path

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.files import list_folder
from foveal.data.layouts.galleries.celeba import partition_list, read_celeba
from foveal.data.layouts.split_names import split_named
from foveal.errors import DatasetError
from foveal.text import normalise, printable

_EXPECTED = "Give a folder of images, or of IDX files such as train-images-idx3-ubyte.gz."


def list_images(root: Path) -> Dataset:
    """A folder named as a split puts its images there. An image's class is the nearest of its other folders."""
    if not root.is_dir():
        raise DatasetError(f"{printable(root)} {'is a file' if root.exists() else 'does not exist'}. {_EXPECTED}")
    images = list_folder(root).images
    if listed := partition_list(root):
        return read_celeba(root, listed, images)
    if not images:
        raise DatasetError(f"{printable(root)} has no images. {_EXPECTED}")
    splits = defaultdict(list)
    for path in images:
        folders = path.parts[len(root.parts) : -1]
        label = next((normalise(name) for name in reversed(folders) if not split_named(name)), "")
        splits[next(filter(None, map(split_named, folders)), "train")].append(Record(path, label))
    return Dataset(root, "a folder of images", in_split_order(splits), [])
