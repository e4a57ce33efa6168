"""Recognise a folder of images and masks, and sort the pairs into splits. No pixel is decoded."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from foveal.data.io.files import naming_os_errors
from foveal.data.labelled import SPLITS
from foveal.data.layouts.masks.class_files import find_class_list
from foveal.data.layouts.masks.known import CITYSCAPES_IDS, CITYSCAPES_TRAIN_IDS
from foveal.data.layouts.masks.names import plainly_masks
from foveal.data.layouts.masks.pairing import JPEG_SUFFIXES, Match, Pairing, pair_up, walk
from foveal.data.layouts.masks.records import MaskedImages, Pair
from foveal.data.layouts.masks.split_lists import split_by_lists
from foveal.data.layouts.tree import Tree
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

VOC_LAYOUT = "Pascal VOC masks"

_EXPECTED = (
    "Give the folder that holds both images/ and masks/, with the same names in each, "
    "or one with masks beside their images, such as 1.jpg and 1_mask.png."
)


def has_masks(path: str | os.PathLike[str]) -> bool:
    """Whether a folder holds images with masks. It goes by names alone, and never raises."""
    try:
        tree = Tree()
        pairing = pair_up(tree, walk(tree, Path(os.path.abspath(os.path.expanduser(path))), sample=True))
    except (OSError, ValueError, TypeError, RuntimeError):
        return False
    likely = len(pairing.torn) + sum(
        match.mask.suffix not in JPEG_SUFFIXES or plainly_masks(" ".join((*match.mask.folder.kind, match.mark)))
        for match in pairing.matches
    )
    # Among photos, a few names may end like those of masks by chance.
    rivals = [image for image in pairing.lone_images if image.folder.split != "test"] if pairing.beside else []
    return likely > 0 and likely >= max(len(pairing.lone_masks), len(rivals))


def read_masked_images(path: str | os.PathLike[str]) -> MaskedImages:
    """Pair the images under a folder with their masks, and read its lists of splits and classes."""
    given = Path(os.path.expanduser(path))
    if not os.path.isdir(given):
        raise DatasetError(
            f"{printable(given)} {'is not a folder' if os.path.exists(given) else 'does not exist'}. {_EXPECTED}"
        )
    root, tree = Path(os.path.abspath(given)), Tree()
    notes: list[str] = []
    with naming_os_errors():
        pairing = pair_up(tree, walk(tree, root))
        _check(given, pairing)
        splits = _split(tree, pairing.matches, notes)
        _report_leftovers(root, pairing, splits, notes)
        learnt = [match for split in ("train", "val") for match in splits.get(split, [])] or splits["test"]
        class_list = find_class_list(tree, root, [match.mask.folder.path for match in learnt], notes)
    first = learnt[0]
    if first.mark.startswith(("_gtfine", "_gtcoarse")):
        layout = "Cityscapes masks"
        class_list = class_list or (CITYSCAPES_TRAIN_IDS if "trainids" in first.mark else CITYSCAPES_IDS)
    elif first.mask.folder.path.name.lower().startswith("segmentationclass"):
        layout = VOC_LAYOUT
    else:
        layout = "masks beside their images" if pairing.beside else "folders of images and masks"
    pairs = {split: [Pair(match.image.path, match.mask.path) for match in found] for split, found in splits.items()}
    return MaskedImages(given, layout, pairs, [printable(note) for note in notes], class_list)


def _check(given: Path, pairing: Pairing) -> None:
    if pairing.torn:
        mask, images = pairing.torn[0]
        raise DatasetError(
            f"{printable(mask.path)} could be the mask of any of {format_names(image.path for image in images)}. "
            "Remove or rename all but one of them."
        )
    if pairing.matches:
        uses = Counter(match.image for match in pairing.matches)
        if repeated := [match for match in pairing.matches if uses[match.image] > 1]:
            masks = (match.mask.path for match in repeated if match.image == repeated[0].image)
            raise DatasetError(
                f"{printable(repeated[0].image.path)} has several masks: {format_names(masks)}. Keep one."
            )
    elif pairing.lone_images and pairing.lone_masks:
        raise DatasetError(
            f"No mask in {printable(given)} is named like an image: there are images such as "
            f"{printable(pairing.lone_images[0].path)} and masks such as {printable(pairing.lone_masks[0].path)}. "
            + _EXPECTED
        )
    else:
        raise DatasetError(f"{printable(given)} has no {'masks' if pairing.lone_images else 'images'}. {_EXPECTED}")


def _split(tree: Tree, matches: list[Match], notes: list[str]) -> dict[str, list[Match]]:
    splits: dict[str, list[Match]] = {split: [m for m in matches if m.split == split] for split in SPLITS}
    has_train = bool(splits["train"])
    homes: dict[tuple[Path, Path], Path] = {}
    by_home = defaultdict(list)
    for match in matches:
        if not match.split:
            if (folders := (match.image.folder.path, match.mask.folder.path)) not in homes:
                homes[folders] = Path(os.path.commonpath(folders))
            by_home[homes[folders]].append(match)
    outside = []
    for home, found in by_home.items():
        if listed := split_by_lists(tree, home, found, notes):
            for split, members in listed.items():
                splits[split] += members
        elif has_train:
            outside += [match.image.path for match in found]
        else:
            splits["train"] += found
    if outside:
        notes.append(
            f"Left out {counted(len(outside), 'image')} outside the splits' folders: {format_names(outside, 3)}."
        )
    return {split: found for split, found in splits.items() if found}


def _report_leftovers(root: Path, pairing: Pairing, splits: dict[str, list[Match]], notes: list[str]) -> None:
    lone = pairing.lone_images
    for split in SPLITS:
        if split not in splits and (images := [image for image in lone if image.folder.split == split]):
            if split == "train":
                raise DatasetError(
                    f"No training image has a mask, {printable(images[0].path)} for one. "
                    "Add their masks, laid out like those of the other splits."
                )
            notes.append(f"Left out the {split} split, since its {counted(len(images), 'image')} came with no masks.")
            lone = [image for image in lone if image.folder.split != split]
    for files, noun, reason in (
        (lone, "image", "with no mask"),
        (pairing.lone_masks, "mask", "with no image"),
        (pairing.spare_masks, "mask", "of a second kind, for images that have one already"),
    ):
        if files:
            names = format_names((file.path.relative_to(root) for file in files), 3)
            notes.append(f"Left out {counted(len(files), noun)} {reason}: {names}.")
