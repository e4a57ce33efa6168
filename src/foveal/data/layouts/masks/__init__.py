"""Images with a class for every pixel, from index, palette and colour masks, or from outlines."""

import os
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

from foveal.data.dataset import SPLITS, Dataset, Record
from foveal.data.io.files import naming_os_errors
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.boxes import has_annotations, has_outlines
from foveal.data.layouts.common import add_note, detector, existing_path
from foveal.data.layouts.image_lists import LIST_SUFFIXES, list_role
from foveal.data.layouts.masks.class_lists import find_class_list
from foveal.data.layouts.masks.coding import class_indices, encode_mask, load_mask, tiff_values
from foveal.data.layouts.masks.inspection import check_masks
from foveal.data.layouts.masks.legend import make_legend
from foveal.data.layouts.masks.missing import Unmasked, with_blank_masks
from foveal.data.layouts.masks.outlines import read_outlines
from foveal.data.layouts.masks.pairing import JPEG_SUFFIXES, File, Match, Pairing, is_in_classes, pair_up
from foveal.data.layouts.masks.records import (
    CITYSCAPES_IDS,
    CITYSCAPES_TRAIN_IDS,
    IGNORED,
    VOC_LAYOUT,
    Legend,
    MaskMeta,
    MaskStats,
)
from foveal.data.layouts.search import split_by_lists
from foveal.data.layouts.splits import find_split_lists, without_overlap
from foveal.data.layouts.tree import Tree, stem_of
from foveal.data.split_names import FLAWLESS
from foveal.errors import DatasetError
from foveal.text import counted, format_names

__all__ = [
    "IGNORED",
    "Legend",
    "MaskStats",
    "check_masks",
    "class_indices",
    "encode_mask",
    "has_masks",
    "load_mask",
    "make_legend",
    "read_masked_images",
    "tiff_values",
]

_LISTS = (("ImageSets", "Segmentation"), ("splits",), (), ("annotations",))
_EXPECTED = (
    "Give the folder that holds both images/ and masks/, with the same names in each, "
    "or one with masks beside their images, such as 1.jpg and 1_mask.png, or polygons from LabelMe, CVAT, COCO or YOLO."
)


@detector
def has_masks(path: Path) -> bool:
    """Whether a folder holds images with files of masks."""
    pairing = pair_up(tree := Tree(), root := Path(os.path.abspath(path)), sample=True)
    # Folders called labels or annotations may also hold photos of labels, or with boxes drawn on them.
    likely = len(pairing.ambiguous) + sum(
        mask.suffix not in JPEG_SUFFIXES or bool(re.search("mask|seg|gt|truth", " ".join((*mask.folder.kind, affix))))
        for _, mask, affix in pairing.matches
    )
    # Among photos, a few names may end like those of masks by chance.
    rivals = [image for image in pairing.unpaired_images if image.folder.split != "test"] if pairing.beside else []
    if likely and (pairing.twins or likely < len(rivals)):  # Then it is so only if nothing else labels the images.
        images = [*rivals, *(match.image for match in pairing.matches)]
        lists = any(map(list_role, tree.files(root, *LIST_SUFFIXES)))
        return likely > 2 and not (lists or is_in_classes(images) or has_annotations(root))
    return likely > 0 and likely >= len(pairing.unpaired_masks)


def read_masked_images(path: str | os.PathLike[str], *, unmasked: Unmasked = "skip") -> Dataset:
    """Pair the images under a folder with their masks as `target`, and read its lists of splits and classes."""
    if not (given := existing_path(path, _EXPECTED)).is_dir():
        raise DatasetError(f"{given} is not a folder. {_EXPECTED}")
    root, tree = Path(os.path.abspath(given)), Tree()
    notes: list[str] = []
    with naming_os_errors():
        pairing = pair_up(tree, root)
        _check(given, pairing)
        in_parts = set(pairing.in_parts)
        pairing.matches = [match for match in pairing.matches if match.image not in in_parts]
        splits = _split(tree, pairing.matches, notes)
        used = [match for split in ("train", "val") for match in splits.get(split, [])] or splits["test"]
        class_list = find_class_list(tree, root, [match.mask.folder.path for match in used], notes)
        first = used[0]
        if first.affix.startswith(("_gtfine", "_gtcoarse")):
            layout = "Cityscapes masks"
            class_list = class_list or (CITYSCAPES_TRAIN_IDS if "trainids" in first.affix else CITYSCAPES_IDS)
        elif first.mask.folder.path.name.lower().startswith("segmentationclass"):
            layout, unmasked = VOC_LAYOUT, unmasked or "skip"  # Most of its images have only boxes.
        else:
            layout = "masks beside their images" if pairing.beside else "folders of images and masks"
        bare = {} if unmasked == "skip" else _without_masks(tree, pairing, splits)
        _report_leftovers(root, pairing, splits, {image for own in bare.values() for image in own}, notes)
    records = {split: [Record(x.image.path, target=x.mask.path) for x in found] for split, found in splits.items()}
    records = {split: own + [Record(x.path) for x in bare.get(split, ())] for split, own in records.items()}
    return with_blank_masks(Dataset(given, layout, records, notes, meta=MaskMeta(class_list)), unmasked)


def _without_masks(tree: Tree, pairing: Pairing, splits: dict[str, list[Match]]) -> dict[str, list[File]]:
    """By split, the images that have no mask but lie where those with masks do, and are on any list of the splits."""

    def level(image: File) -> object:
        """A folder of good parts may lie anywhere in its split."""
        folder = image.folder
        return folder.split if FLAWLESS.search(" ".join(folder.rest)) else (folder.role, folder.split, len(folder.rest))

    folders = {key: x.mask.folder for x in pairing.matches for key in (level(x.image), x.image.folder.split)}
    lone = [Match(x, x._replace(folder=folders[level(x)]), "") for x in pairing.unpaired_images if level(x) in folders]
    found, bare = _split(tree, pairing.matches + lone, []) if lone else {}, set(lone)
    return {split: [match.image for match in found.get(split, ()) if match in bare] for split in splits}


def _check(given: Path, pairing: Pairing) -> None:
    if pairing.ambiguous:
        mask, images = pairing.ambiguous[0]
        raise DatasetError(
            f"{mask.path} could be the mask of any of {format_names(image.path for image in images)}. "
            "Remove or rename all but one of them."
        )
    if pairing.matches and len(pairing.in_parts) == len(pairing.matches):
        raise DatasetError(f"{pairing.in_parts[0].path} has a mask for each object, as all do. Merge them into one.")
    if pairing.matches:
        uses = Counter(match.image for match in pairing.matches)
        if repeated := [match for match in pairing.matches if uses[match.image] > 1]:
            masks = (match.mask.path for match in repeated if match.image == repeated[0].image)
            raise DatasetError(f"{repeated[0].image.path} has several masks: {format_names(masks)}. Keep one.")
    elif pairing.unpaired_images and pairing.unpaired_masks:
        raise DatasetError(
            f"No mask in {given} is named like an image: there are images such as "
            f"{pairing.unpaired_images[0].path} and masks such as {pairing.unpaired_masks[0].path}. " + _EXPECTED
        )
    else:
        raise DatasetError(f"{given} has no {'masks' if pairing.unpaired_images else 'images'}. {_EXPECTED}")


def _split(tree: Tree, matches: list[Match], notes: list[str]) -> dict[str, list[Match]]:
    splits: dict[str, list[Match]] = {split: [x for x in matches if x.split == split] for split in SPLITS}
    has_train, common, by_home = bool(splits["train"]), cache(os.path.commonpath), defaultdict(list)
    for match in matches:
        if not match.split:
            by_home[common((match.image.folder.path, match.mask.folder.path))].append(match)
    for home, found in by_home.items():
        if lists := find_split_lists(tree, Path(home), _LISTS):
            level = len(Path(home).parts)
            paths = {x: (*x.image.folder.path.parts[level:], stem_of(x.image.name)) for x in found}
            listed = split_by_lists(lists, paths, "image and mask", notes)
            for split, members in without_overlap(listed, lambda match: match.image.path, notes).items():
                splits[split] += filter(set(members).__contains__, found)
        elif has_train:
            add_note(notes, "Left out", [x.image.path for x in found], "image", "outside the splits' folders")
        else:
            splits["train"] += found
    return {split: found for split, found in splits.items() if found}


def _report_leftovers(
    root: Path, pairing: Pairing, splits: dict[str, list[Match]], bare: set[File], notes: list[str]
) -> None:
    lone = [image for image in pairing.unpaired_images if image not in bare]
    for split in SPLITS:
        if split not in splits and (images := [image for image in lone if image.folder.split == split]):
            if split == "train":
                raise DatasetError(
                    f"No training image has a mask, {images[0].path} for one. "
                    "Add their masks, laid out like those of the other splits."
                )
            notes.append(f"Left out the {split} split, since its {counted(len(images), 'image')} came with no masks.")
            lone = [image for image in lone if image.folder.split != split]
    for files, noun, reason in (
        (lone, "image", "with no mask"),
        (pairing.in_parts, "image", "with a mask for each object (merge them into one)"),
        (pairing.unpaired_masks, "mask", "with no image"),
        (pairing.spare_masks, "mask", "of a second kind, for images that have one already"),
    ):
        add_note(notes, "Left out", [file.path.relative_to(root) for file in files], noun, reason)


def _read(job: Job) -> Dataset:
    unmasked = job.config.segment.unmasked
    if not has_masks(job.path) and has_annotations(job.path) and not _pairs_up(job.path):
        return read_outlines(job.path, skip_unreadable=job.config.skip_unreadable, unmasked=unmasked)
    return read_masked_images(job.path, unmasked=unmasked)


@detector
def _pairs_up(path: Path) -> bool:
    """Whether most images have a file that is named as their mask. Pictures with boxes drawn on them are JPEGs."""
    pairing = pair_up(Tree(), Path(os.path.abspath(path)))
    return sum(match.mask.suffix not in JPEG_SUFFIXES for match in pairing.matches) > len(pairing.unpaired_images)


LAYOUT = Layout("masks", lambda path: has_masks(path) or has_outlines(path), _read, task="segment", tentative=True)
