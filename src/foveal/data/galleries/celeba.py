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
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = re.findall(r"""[^\s,;|"']+""", line)
        if not cells or line.lstrip().startswith("#") or not (parts or any(map(is_image_name, cells))):
            continue  # Kaggle's has a header.
        split = _PARTS.get(cells[-1].removesuffix(".0"))
        if len(cells) != 2 or not split or not is_image_name(cells[0]):
            raise DatasetError(
                f"{printable(path)}, line {number} is not an image's name and then 0, 1 or 2, as in `000001.jpg 0`. "
                "Correct it."
            )
        if parts.setdefault(Path(cells[0].replace("\\", "/")).stem, split) != split:
            raise DatasetError(
                f"{printable(path)}, line {number} puts {printable(cells[0])} in a second split. Remove it."
            )
    return parts
