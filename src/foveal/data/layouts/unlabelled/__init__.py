"""Images that need no labels: any folder, CelebA with its partition list, or IDX files."""

from collections import defaultdict
from pathlib import Path

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.files import list_folder
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.unlabelled.celeba import partition_list, read_celeba
from foveal.data.layouts.unlabelled.idx import idx_sets, read_idx
from foveal.data.split_names import split_named
from foveal.errors import DatasetError
from foveal.text import normalise

_EXPECTED = "Give a folder of images, or of IDX files such as train-images-idx3-ubyte.gz."


def list_images(root: Path) -> Dataset:
    """A folder named as a split puts its images there. An image's class is the nearest of its other folders."""
    if not root.is_dir():
        raise DatasetError(f"{root} {'is a file' if root.exists() else 'does not exist'}. {_EXPECTED}")
    images = list_folder(root).images
    if listed := partition_list(root):
        return read_celeba(root, listed, images)
    if not images:
        raise DatasetError(f"{root} has no images. {_EXPECTED}")
    splits = defaultdict(list)
    for path in images:
        folders = path.parts[len(root.parts) : -1]
        label = next((normalise(name) for name in reversed(folders) if not split_named(name)), "")
        splits[next(filter(None, map(split_named, folders)), "train")].append(Record(path, label))
    return Dataset(root, "a folder of images", in_split_order(splits))


def _read(job: Job) -> Dataset:
    return read_idx(job.path, sets) if (sets := idx_sets(job.path)) else list_images(job.path)


LAYOUT = Layout("images", None, _read, task="complete", tentative=True)
