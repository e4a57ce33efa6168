"""Which folders of a data set may hold annotations, and where their images lie."""

from collections.abc import Iterator
from pathlib import Path

from foveal.data.layouts.tree import Tree, parts_of
from foveal.data.split_names import IMAGE_WORDS, LABEL_WORDS, is_conventional, split_in, words_in

MAX_DEPTH = 5
MAX_CANDIDATES = 32  # Of files to inspect in a folder, and of subfolders whose names say nothing.


def split_below(root: Path, folder: Path) -> str | None:
    """The split that the folders on the way down from `root` stand for."""
    return next(filter(None, map(split_in, reversed(folder.relative_to(root).parts))), None)


def is_for_images(folder: Path) -> bool:
    return not IMAGE_WORDS.isdisjoint(words_in(folder.name)) and is_conventional(folder.name)


def is_for_labels(folder: Path) -> bool:
    return not LABEL_WORDS.isdisjoint(words_in(folder.name)) and is_conventional(folder.name)


class BoxTree(Tree):
    def __init__(self, *, outlines: bool = False) -> None:
        super().__init__()
        self.outlines = outlines  # Whether polygons are wanted even where there is a box.

    def walk(self, folder: Path, depth: int = MAX_DEPTH, in_labels: bool = False) -> Iterator[Path]:
        """The folders that may hold annotations. Class folders, and datasets that lie side by side, are passed by."""
        yield folder
        if depth == 0:
            return
        in_labels = in_labels or is_for_labels(folder)
        children = self.children(folder)
        few = len(children) <= MAX_CANDIDATES
        with_images = sum(bool(self[child].images) for child in children) if few else len(children)
        for child in children:
            if in_labels or is_conventional(child.name) or len(children) == 1:
                yield from self.walk(child, depth - 1, in_labels)
            elif few and not self[child].folders and (with_images == 1 or not self[child].images):
                yield child

    def image_folders(self, folder: Path, split: str | None) -> list[Path]:
        """Where the images of the annotations in `folder` may be, the likeliest first."""
        bases = [folder]
        few = self.children(folder)[:MAX_CANDIDATES]
        if is_for_labels(folder) or not any(self[near].images or is_for_images(near) for near in (folder, *few)):
            bases.append(folder.parent)
            if is_for_labels(folder.parent):
                bases.append(folder.parent.parent)
        split = split or split_in(folder.name)
        beside = [child for base in bases for child in self.children(base)]
        shared = [child for child in beside if is_for_images(child) and not split_in(child.name)]
        inside = [child for parent in shared for child in self.children(parent) if is_conventional(child.name)]
        named = [child for child in beside + inside if split_in(child.name)]
        # Splits often use the same file names, so a missing image must not be replaced from another split.
        own = [child for child in named if split_in(child.name) == split]
        own = self._with_images(own) or (self._with_images(named) if split else [])
        folders = [*([folder] if self[folder].images else []), *own, *shared, *bases]
        folders += [child for child in inside if not split_in(child.name)]
        if not any(self[place].images for place in folders):
            for base in bases:
                others = self.children(base)
                if len(others) <= MAX_CANDIDATES and len(filled := self._with_images(others)) == 1:
                    return [*filled, *folders]
        return list(dict.fromkeys(folders))

    def _with_images(self, folders: list[Path]) -> list[Path]:
        below = [child for folder in folders for child in self.children(folder) if is_for_images(child)]
        return [folder for folder in folders + below if self[folder].images]

    def expected(self, folders: list[Path], name: str) -> Path:
        """The path to report for an image that was not found."""
        folder = next((folder for folder in folders if self[folder].images), folders[0])
        parts = parts_of(name)
        return folder.joinpath(*(parts[1:] if parts[:1] == [folder.name] else parts))
