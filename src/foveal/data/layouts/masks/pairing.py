"""Find the files under a folder, and give each image its mask."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from foveal.data.layouts.masks.names import is_other_mask, meaning_of, preference, without_image_mark, without_mask_mark
from foveal.data.layouts.tree import Tree, folded

MAX_DEPTH = 6
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")

_SAMPLED_FOLDERS = 3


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
    mark: str

    @property
    def split(self) -> str | None:
        return self.image.folder.split or self.mask.folder.split


@dataclass
class Pairing:
    beside: bool
    matches: list[Match] = field(default_factory=list)
    lone_images: list[File] = field(default_factory=list)
    lone_masks: list[File] = field(default_factory=list)
    spare_masks: list[File] = field(default_factory=list)
    """Further masks of the same images, in another folder or form."""
    torn: list[tuple[File, list[File]]] = field(default_factory=list)
    """Masks that fit several images."""


def walk(tree: Tree, root: Path, *, sample: bool = False) -> list[Folder]:
    """With `sample`, only the first few of the folders whose names say nothing, such as those of classes."""
    return list(_walk(tree, Folder(root), MAX_DEPTH, {tree.visits.real(root)}, sample, wrapping=True))


def _walk(tree: Tree, folder: Folder, depth: int, above: set[str], sample: bool, wrapping: bool) -> Iterator[Folder]:
    yield folder
    children = tree.children(folder.path) if depth else []
    # A folder around the whole of the data may be called anything, even "segmentation".
    wrapping = wrapping and len(children) == 1 and not tree[folder.path].images
    unnamed = 0
    for child in children:
        role, split, rest, kind = meaning_of(folded(child.name))
        unnamed += bool(rest) and not (role or split)
        if role == "other" or (sample and unnamed > _SAMPLED_FOLDERS and rest and not (role or split)):
            continue
        if wrapping or (folder.role == "mask" and role == "image"):  # As in masks/img/, which Keras asks for.
            role = None
        if (real := tree.visits.real(child)) not in above:
            rests = (*folder.rest, rest) if rest else folder.rest
            below = Folder(child, role or folder.role, split or folder.split, rests, folder.kind + kind)
            yield from _walk(tree, below, depth - 1, above | {real}, sample, wrapping)


def pair_up(tree: Tree, folders: list[Folder]) -> Pairing:
    """By folder if that pairs anything, or else by marks in the names of files."""
    files = []
    for folder in folders:
        contents = tree[folder.path]
        files += [File(folder, name, stem) for stem, names in contents.images.items() for name in names]
        files += [File(folder, name, folded(name[:-4])) for name in contents.others if name.lower().endswith(".npy")]
    files = [file for file in files if not is_other_mask(file.stem)]
    pictures = [file for file in files if file.suffix != ".npy"]

    masks = [file for file in files if file.folder.role == "mask"]
    apart = _pair([file for file in pictures if file.folder.role != "mask"], masks, beside=False)
    if apart.matches or apart.torn:
        return apart
    marked = {file: None for file in files if without_mask_mark(file.stem)[1]}
    beside = _pair([file for file in pictures if file not in marked], list(marked), beside=True)
    return beside if beside.matches or beside.torn else apart


def _pair(images: list[File], masks: list[File], *, beside: bool) -> Pairing:
    if not masks:
        return Pairing(beside, lone_images=images)

    def place(file: File) -> object:
        return file.folder.path if beside else file.folder.rest

    exact, loose = defaultdict(list), defaultdict(list)
    for image in images:
        exact[place(image), image.stem].append(image)
        loose[place(image), without_image_mark(image.stem)].append(image)

    pairing, kinds = Pairing(beside), defaultdict(list)
    for mask in masks:
        (stem, mark), at = without_mask_mark(mask.stem), place(mask)
        if fitting := _in_split(exact.get((at, mask.stem), []), mask):
            mark = ""
        else:
            fitting = _in_split(exact.get((at, stem), []), mask)
            fitting = fitting or _in_split(loose.get((at, without_image_mark(stem)), []), mask)
        if len(fitting) == 1:
            kinds[mask.folder.kind, mark, mask.suffix].append(Match(fitting[0], mask, mark))
        elif fitting:
            pairing.torn.append((mask, fitting))
        else:
            pairing.lone_masks.append(mask)

    def rank(key: tuple[tuple[str, ...], str, str]) -> tuple[object, ...]:
        kind, mark, suffix = key
        return -len(kinds[key]), suffix in JPEG_SUFFIXES, preference(kind), "trainids" not in mark, key

    # Two kinds of mask may number the classes differently, so one that overlaps another is left out whole.
    taken: set[File] = set()
    for key in sorted(kinds, key=rank):
        if any(match.image in taken for match in kinds[key]):
            pairing.spare_masks += [match.mask for match in kinds[key]]
        else:
            pairing.matches += kinds[key]
            taken.update(match.image for match in kinds[key])
    pairing.matches.sort(key=lambda match: (match.image.folder.path.parts, match.image.stem, match.image.name))
    pairing.lone_images = [image for image in images if image not in taken]
    return pairing


def _in_split(images: list[File], mask: File) -> list[File]:
    """Splits often use the same names, so a mask never takes its image from another one."""
    same = [image for image in images if image.folder.split == mask.folder.split]
    return same or [image for image in images if not (image.folder.split and mask.folder.split)]
