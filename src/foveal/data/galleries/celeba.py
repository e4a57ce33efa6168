"""CelebA: a folder of aligned faces, and a list that puts each in a split."""

import re
from collections.abc import Sequence
from pathlib import Path

from foveal.data.files import is_image_name
from foveal.data.labelled import SPLITS, LabelledImages, Sample, in_split_order
from foveal.data.text import counted, printable, read_text, some
from foveal.errors import DatasetError

_PLACES = "", "Eval", "celeba"  # As Kaggle, the authors and torchvision have it.
_PARTS = {"0": "train", "1": "val", "2": "test"}
_ALIGNED = "img_align_celeba"


def partition_list(root: Path) -> Path | None:
    paths = (root / place / f"list_eval_partition.{end}" for place in _PLACES for end in ("txt", "csv"))
    return next(filter(Path.is_file, paths), None)


def read_celeba(root: Path, listed: Path, images: Sequence[Path]) -> LabelledImages:
    """Images are matched by their stems, since the list says .jpg for the PNG release too."""
    aligned = [path for path in images if path.parent.name.startswith(_ALIGNED)] or images
    by_stem = {path.stem: path for path in reversed(aligned)}
    parts = _partition(listed)
    splits: dict[str, list[Sample]] = {split: [] for split in SPLITS}
    for stem, split in parts.items():
        if stem in by_stem:
            splits[split].append(Sample(by_stem[stem], ""))
    if not any(splits.values()):
        raise DatasetError(
            f"{printable(root)} has none of the images that {printable(listed)} names. Unpack {_ALIGNED}.zip there."
        )
    notes = []
    if absent := [stem for stem in parts if stem not in by_stem]:
        notes.append(f"Could not find {counted(len(absent), 'image')} of {printable(listed)}: {some(absent, 3)}.")
    if unlisted := sorted(path for stem, path in by_stem.items() if stem not in parts):
        notes.append(f"Left out {counted(len(unlisted), 'image')} with no partition: {some(unlisted, 3)}.")
    return LabelledImages(root, "CelebA", in_split_order(splits), notes)


def _partition(path: Path) -> dict[str, str]:
    parts: dict[str, str] = {}
    column = None  # Under a header such as Kaggle's, there may be others.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = [cell.strip("\"'") for cell in re.split(r" *[,;|\t] *| +", line.strip(" "))]
        name, place = next(filter(is_image_name, cells), ""), f"{printable(path)}, line {number}"
        if not any(cells) or cells[0].startswith("#"):
            continue
        if not (parts or name):
            column = next((index for index, cell in enumerate(cells) if cell.lower() == "partition"), column)
            continue
        own = [cell for cell in cells if cell and cell != name] if column is None else cells[column : column + 1]
        if not name or len(own) != 1 or not (split := _PARTS.get(own[0].removesuffix(".0"))):
            raise DatasetError(f"{place} is not an image's name and 0, 1 or 2, as in `000001.jpg 0`. Correct it.")
        if parts.setdefault(Path(name.replace("\\", "/")).stem, split) != split:
            raise DatasetError(f"{place} puts {printable(name)} in a second split. Remove it.")
    if not parts:
        raise DatasetError(f"{printable(path)} names no image. Fetch it again.")
    return parts
