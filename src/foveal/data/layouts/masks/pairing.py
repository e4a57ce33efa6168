"""Give each image under a folder its mask, by the names of folders and files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import permutations
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from foveal.data.io.images.decoding import UnreadableImage
from foveal.data.io.images.mask_regions import mask_overview
from foveal.data.io.images.masks import run_lengths
from foveal.data.layouts.masks.sampling import small_mask, spread
from foveal.data.layouts.tree import Tree, folded
from foveal.data.split_names import SPLIT_NAMES, split_named

# The likeliest to hold classes come first.
_MASK_WORDS = (
    *("mask", "masks", "segmentation", "segmentations", "seg", "segs", "gt", "gts", "groundtruth", "truth"),
    *("label", "labels", "annotation", "annotations", "annot", "annots", "ann", "anns", "trimap", "trimaps"),
)
_IMAGE_WORDS = ("image", "images", "img", "imgs", "photo", "photos", "frames", "input", "inputs", "original", "rgb")
_FILLERS = (
    *("dir", "data", "set", "png", "jpg", "jpeg", "npy", "class", "semantic", "ground", "map", "maps", "pixel"),
    *("fine", "coarse", "aug", "raw", "color", "colour", "binary"),
)
_OTHER_MASKS = re.compile(r"segmentation_?object|segmentation\w*visuali[sz]ation")
_KNOWN = re.compile("|".join(sorted((*_MASK_WORDS, *_IMAGE_WORDS, *SPLIT_NAMES, *_FILLERS), key=len, reverse=True)))

_AFFIX = "mask|masks|segmentation|seg|gt|groundtruth|label|labels|annotation|annot|ann"
_MASK_AFFIX = re.compile(
    rf"_gt(?:fine|coarse)_label(?:train)?ids$|[-_. ](?:{_AFFIX}|labelids|labeltrainids|lab|l|m)$|^(?:{_AFFIX})[-_. ]"
)
_IMAGE_AFFIX = re.compile(r"[-_. ](?:leftimg8bit|image|img|sat|rgb)$|^(?:image|img)[-_. ]")
# Cityscapes keeps instances and a picture beside each mask of classes.
_OTHER_AFFIX = re.compile(r"_gt(?:fine|coarse)_(?:color|instanceids|instancetrainids)$")
_MAX_DEPTH = 6
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")

_FURTHER_MASK = re.compile(r"(?<=[-_. ]mask)[-_ ]?\d+$")  # Of an image with several objects.
_SAMPLED_FOLDERS, _MOST_TWINS = 3, 32

_Kind = tuple[bool, str, str]  # Whether a file is in a folder of masks, its affix, and its suffix.


class _FolderName(NamedTuple):
    role: Literal["image", "mask", "other"] | None
    split: str | None
    rest: str  # What a folder of images and its folder of masks must have in common.
    kind: tuple[str, ...] = ()  # The words that set one folder of masks apart from another for the same images.


@lru_cache(4096)
def _parse_folder_name(folder_name: str) -> _FolderName:
    """For a name in lower case. Words may be run together, as in trainannot and jpegimages."""
    if _OTHER_MASKS.fullmatch(folder_name):
        return _FolderName("other", None, folder_name)
    known, rest = [], []
    for word in re.findall(r"[^\W\d_]+|\d+", folder_name.replace("leftimg8bit", "images")):
        if "".join(pieces := _KNOWN.findall(word)) == word:
            known += pieces
        else:
            rest.append(word)
    splits = {split_named(word) for word in known} - {None}
    if len(splits) > 1:
        return _FolderName(None, None, folder_name)
    is_mask, is_image = (any(word in words for word in known) for words in (_MASK_WORDS, _IMAGE_WORDS))
    role: Literal["image", "mask"] | None = "mask" if is_mask else "image" if is_image else None
    common = " ".join(rest)
    if role and not all(map(str.isdigit, rest)):
        common += "/"  # So leaf_images pairs with leaf_masks, but the class face does not with the class face_mask.
    return _FolderName(role, next(iter(splits), None), common, tuple(word for word in known if not split_named(word)))


def _strip_mask_affix(stem: str) -> tuple[str, str]:
    """The stem without an affix such as _mask or gt_, and the affix."""
    affixes = list(_MASK_AFFIX.finditer(stem))
    return (stem[: affixes[-1].start()] + stem[affixes[-1].end() :], affixes[-1][0]) if affixes else (stem, "")


def _preference(kind: tuple[str, ...]) -> tuple[int, int]:
    """Among folders of masks, the lowest is the likeliest to be the plain one."""
    return len(kind), min((_MASK_WORDS.index(word) for word in kind if word in _MASK_WORDS), default=0)


class Folder(NamedTuple):
    path: Path
    role: str | None = None
    split: str | None = None
    rest: tuple[str, ...] = ()
    kind: tuple[str, ...] = ()


class File(NamedTuple):
    folder: Folder
    name: str
    stem: str  # Folded.

    @property
    def path(self) -> Path:
        return self.folder.path / self.name

    @property
    def suffix(self) -> str:
        return "." + self.name.rpartition(".")[2].lower()


class Match(NamedTuple):
    image: File
    mask: File
    affix: str

    @property
    def split(self) -> str | None:
        return self.image.folder.split or self.mask.folder.split


@dataclass
class Pairing:
    beside: bool
    twins: bool = False  # Whether only their suffixes and contents set the masks apart.
    matches: list[Match] = field(default_factory=list)
    unpaired_images: list[File] = field(default_factory=list)
    unpaired_masks: list[File] = field(default_factory=list)
    spare_masks: list[File] = field(default_factory=list)  # Further masks of the same images.
    in_parts: list[File] = field(default_factory=list)  # Images whose objects are spread over several masks.
    ambiguous: list[tuple[File, list[File]]] = field(default_factory=list)  # Masks that fit several images.


def _walk(tree: Tree, folder: Folder, depth: int, above: set[str], sample: bool, wrapping: bool) -> Iterator[Folder]:
    yield folder
    children = tree.children(folder.path) if depth else []
    # A folder around the whole of the data may be called anything, even "segmentation".
    wrapping = wrapping and len(children) == 1 and not tree[folder.path].images
    unnamed = 0
    for child in children:
        role, split, rest, kind = _parse_folder_name(folded(child.name))
        unnamed += bool(rest) and not (role or split)
        if role == "other" or (sample and unnamed > _SAMPLED_FOLDERS and rest and not (role or split)):
            continue
        if wrapping or (folder.role == "mask" and role == "image"):  # As in masks/img/, which Keras asks for.
            role = None
        if (real := tree.visits.real(child)) not in above:
            rests = (*folder.rest, rest) if rest else folder.rest
            below = Folder(child, role or folder.role, split or folder.split, rests, folder.kind + kind)
            yield from _walk(tree, below, depth - 1, above | {real}, sample, wrapping)


def pair_up(tree: Tree, root: Path, *, sample: bool = False) -> Pairing:
    """By folder if that pairs anything, or else by affixes in the names of files.

    With `sample`, only the first few of the folders whose names say nothing, such as those of classes, are listed.
    """
    files = []
    for folder in _walk(tree, Folder(root), _MAX_DEPTH, {tree.visits.real(root)}, sample, wrapping=True):
        contents = tree[folder.path]
        files += [File(folder, name, stem) for stem, names in contents.images.items() for name in names]
        files += [File(folder, name, folded(name[:-4])) for name in contents.others if name.lower().endswith(".npy")]
    files = [file for file in files if not _OTHER_AFFIX.search(file.stem)]
    pictures = [file for file in files if file.suffix != ".npy"]

    masks = [file for file in files if file.folder.role == "mask"]
    apart = _pair([file for file in pictures if file.folder.role != "mask"], masks, beside=False)
    if apart.matches or apart.ambiguous:
        return apart
    affixed = {file: None for file in files if _strip_mask_affix(file.stem)[1]}
    beside = _pair([file for file in pictures if file not in affixed], list(affixed), beside=True)
    if beside.matches or beside.ambiguous:
        return beside
    # 1.png may be the mask of 1.jpg. At a glance, that in class folders is an extra.
    repeats = len({(file.folder.path, file.stem) for file in pictures}) < len(pictures)
    if not repeats or (sample and is_in_classes(pictures)):
        return apart
    if twins := masks_among((file.path for file in pictures), root):
        photos = [file for file in pictures if file.path not in twins]
        return replace(_pair(photos, [file for file in pictures if file.path in twins], beside=True), twins=True)
    return apart


def is_in_classes(images: Iterable[File]) -> bool:
    return len({image.folder.rest for image in images}) > 1


def _pair(images: list[File], masks: list[File], *, beside: bool) -> Pairing:
    if not masks:
        return Pairing(beside, unpaired_images=images)

    def place(file: File) -> object:
        return file.folder.path if beside else file.folder.rest

    exact, loose = defaultdict(list), defaultdict(list)
    for image in images:
        exact[place(image), image.stem].append(image)
        loose[place(image), _IMAGE_AFFIX.sub("", image.stem)].append(image)

    pairing, kinds = Pairing(beside), defaultdict(list)
    for mask in masks:
        (stem, affix), at = _strip_mask_affix(mask.stem), place(mask)
        if fitting := _in_split(exact.get((at, mask.stem), []), mask):
            affix = ""
        else:
            fitting = _in_split(exact.get((at, stem), []), mask)
            fitting = fitting or _in_split(loose.get((at, _IMAGE_AFFIX.sub("", stem)), []), mask)
        if len(fitting) == 1:
            kinds[mask.folder.kind, affix, mask.suffix].append(Match(fitting[0], mask, affix))
        elif fitting:
            pairing.ambiguous.append((mask, fitting))
        else:
            pairing.unpaired_masks.append(mask)

    def rank(key: tuple[tuple[str, ...], str, str]) -> tuple[object, ...]:
        kind, affix, suffix = key
        return -len(kinds[key]), suffix in JPEG_SUFFIXES, _preference(kind), "trainids" not in affix, key

    # Two kinds of mask may number the classes differently, so one that overlaps another is left out whole.
    taken: set[File] = set()
    for key in sorted(kinds, key=rank):
        if any(match.image in taken for match in kinds[key]):
            pairing.spare_masks += [match.mask for match in kinds[key]]
        else:
            pairing.matches += kinds[key]
            taken.update(match.image for match in kinds[key])
    pairing.matches.sort(key=lambda match: (match.image.folder.path.parts, match.image.stem, match.image.name))
    pairing.unpaired_images = [image for image in images if image not in taken]
    _set_parts_aside(pairing)
    return pairing


def _set_parts_aside(pairing: Pairing) -> None:
    """Beside 1_mask.png, 1_mask_1.png is no photo. It has a further object, which the first shows as background."""
    leftovers = [*pairing.unpaired_images, *pairing.unpaired_masks]
    firsts = {x: (x.folder, _FURTHER_MASK.sub("", x.stem)) for x in leftovers if _FURTHER_MASK.search(x.stem)}
    parted = {(x.mask.folder, x.mask.stem) for x in pairing.matches} & set(firsts.values())
    pairing.in_parts = [x.image for x in pairing.matches if (x.mask.folder, x.mask.stem) in parted]
    pairing.unpaired_images = [x for x in pairing.unpaired_images if firsts.get(x) not in parted]
    pairing.unpaired_masks = [x for x in pairing.unpaired_masks if firsts.get(x) not in parted]


def _in_split(images: list[File], mask: File) -> list[File]:
    """Splits often use the same names, so a mask never takes its image from another one."""
    same = [image for image in images if image.folder.split == mask.folder.split]
    return same or [image for image in images if not (image.folder.split and mask.folder.split)]


def masks_among(images: Iterable[Path], root: Path) -> set[Path]:
    """Those that are masks of the others. A name suggests it, and a sample of pixels decides."""

    @cache
    def place(folder: Path) -> tuple[tuple[str, ...], bool]:
        names = [_parse_folder_name(folded(name)) for name in folder.relative_to(root).parts]
        return tuple(name.rest for name in names if name.rest), any(name.role == "mask" for name in names)

    groups: dict[object, list[tuple[_Kind, Path]]] = defaultdict(list)
    kinds: dict[_Kind, list[Path]] = defaultdict(list)
    for image in images:
        stem, _, suffix = folded(image.name).rpartition(".")
        (stem, affix), (rest, apart) = _strip_mask_affix(_FURTHER_MASK.sub("", stem)), place(image.parent)
        groups[rest, _IMAGE_AFFIX.sub("", stem)].append((kind := (apart, affix, suffix), image))
        kinds[kind].append(image)
    twins: dict[_Kind, dict[Path, Path]] = defaultdict(dict)
    for group in (group for group in groups.values() if len(group) > 1):
        for (kind, image), (other, photo) in permutations(group[:_MOST_TWINS], 2):
            if kind != other and not any(other[:2]) and (kind[0] or image.parent == photo.parent):
                twins[kind][image] = photo
    found: set[Path] = set()
    for (apart, affix, suffix), own in twins.items():
        some, is_named = spread(list(own), 8), apart or len(affix) > 2
        if (is_named or f".{suffix}" not in JPEG_SUFFIXES) and _look_like_masks(some):
            photos = [own[mask] for mask in some]
            if is_named or photos[0].suffix.lower() in JPEG_SUFFIXES or not _look_like_masks(photos):
                found.update(kinds[apart, affix, suffix] if is_named else own)
    return found


def _look_like_masks(paths: Sequence[Path]) -> bool:
    """Whether most are of a few flat regions."""
    flat = 0
    for path in paths:
        with suppress(UnreadableImage):
            values = mask_overview(path).values
            counts = np.sort(np.unique(small_mask(values), return_counts=True)[1])
            flat += int(len(run_lengths(values)[1]) <= 0.3 * values.size and counts[-32:].sum() >= 0.9 * counts.sum())
    return 4 * flat >= 3 * len(paths)
