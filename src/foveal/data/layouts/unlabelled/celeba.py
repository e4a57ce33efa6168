"""CelebA: a folder of aligned faces, and a list that puts each in a split."""

from collections.abc import Sequence
from pathlib import Path

from foveal.data.dataset import SPLITS, Dataset, Record, in_split_order
from foveal.data.layouts.common import as_whole
from foveal.data.layouts.image_lists import read_image_list
from foveal.data.layouts.tree import parts_of, stem_of
from foveal.data.split_names import split_named
from foveal.errors import DatasetError
from foveal.text import counted, format_names

_PLACES = "", "Eval", "celeba"  # As Kaggle, the authors and torchvision have it.
_PARTS = {"0": "train", "1": "val", "2": "test"}
_ALIGNED = "img_align_celeba"


def partition_list(root: Path) -> Path | None:
    paths = (root / place / f"list_eval_partition.{end}" for place in _PLACES for end in ("txt", "csv"))
    return next(filter(Path.is_file, paths), None)


def read_celeba(root: Path, listed: Path, images: Sequence[Path]) -> Dataset:
    """Images are matched by their stems, since the list says .jpg for the PNG release too."""
    aligned = [path for path in images if path.parent.name.startswith(_ALIGNED)] or images
    by_stem = {path.stem: path for path in reversed(aligned)}
    parts = _partition(listed)
    splits: dict[str, list[Record]] = {split: [] for split in SPLITS}
    for stem, split in parts.items():
        if stem in by_stem:
            splits[split].append(Record(by_stem[stem], ""))
    if not any(splits.values()):
        raise DatasetError(f"{root} has none of the images that {listed} names. Unpack {_ALIGNED}.zip there.")
    notes = []
    if absent := [stem for stem in parts if stem not in by_stem]:
        notes.append(f"Could not find {counted(len(absent), 'image')} of {listed}: {format_names(absent, 3)}.")
    if unlisted := sorted(path for stem, path in by_stem.items() if stem not in parts):
        notes.append(f"Left out {counted(len(unlisted), 'image')} with no partition: {format_names(unlisted, 3)}.")
    return Dataset(root, "CelebA", in_split_order(splits), notes)


def _partition(path: Path) -> dict[str, str]:
    if not (table := read_image_list(path)):
        raise DatasetError(f"{path} names no image. Fetch it again.")
    parts: dict[str, str] = {}
    column = table.column("partition", "partitionid")  # Under a header such as Kaggle's, there may be others.
    for name, row in zip(table.names(), table.rows, strict=True):
        own = [cell for index, cell in enumerate(row) if cell and index != table.image and column in (None, index)]
        if len(own) != 1 or not (split := _PARTS.get(as_whole(own[0])) or split_named(own[0])):
            raise table.error(row, "is not an image's name and 0, 1 or 2, as in `000001.jpg 0`. Correct it.")
        if parts.setdefault(stem_of(parts_of(name)[-1]), split) != split:
            raise table.error(row, "puts the image in a second split. Remove it.")
    return parts
