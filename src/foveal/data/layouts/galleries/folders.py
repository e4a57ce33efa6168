"""Every image under a folder, at any depth."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from foveal.data.io.files import list_folder
from foveal.data.labelled import LabelledImages, Sample, in_split_order
from foveal.data.layouts.galleries.celeba import partition_list, read_celeba
from foveal.data.layouts.galleries.gallery import Gallery, Picture, by_content
from foveal.data.layouts.split_names import split_named
from foveal.data.modalities.images.duplicates import find_copies
from foveal.data.modalities.images.survey import Survey
from foveal.data.splits import notes_on_leaks
from foveal.errors import DatasetError
from foveal.text import normalise, printable

_EXPECTED = "Give a folder of images, or of IDX files such as train-images-idx3-ubyte.gz."


def list_images(root: Path) -> LabelledImages:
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
        splits[next(filter(None, map(split_named, folders)), "train")].append(Sample(path, label))
    return LabelledImages(root, "a folder of images", in_split_order(splits), [])


def gallery_of(found: Survey) -> Gallery:
    data, facts = found.data, found.facts
    # The test split must decide nothing: not the size, and not which training images are copies.
    first = [facts[sample.path] for sample in next(iter(data.splits.values()))]
    groups = find_copies(first).group

    def picture(sample: Sample) -> Picture:
        digest = facts[sample.path].digest
        return Picture(sample.path, sample.label, digest, groups.get(digest, digest))

    splits = {split: by_content(map(picture, samples)) for split, samples in data.splits.items()}
    size = round(median(fact.height for fact in first)), round(median(fact.width for fact in first))
    notes, grey = data.notes + notes_on_leaks(found), all(fact.grey for fact in first)
    return Gallery(data.source, data.layout, splits, notes, size, grey, len(found.unreadable))
