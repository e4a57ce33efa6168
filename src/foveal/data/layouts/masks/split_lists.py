"""Sort images and their masks into the splits that lists of names give."""

from pathlib import Path

from foveal.data.layouts.masks.pairing import Match
from foveal.data.layouts.split_lists import Names, find_lists, with_trainval_parted
from foveal.data.layouts.tree import Tree, stem_of
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

_PLACES = (("ImageSets", "Segmentation"), ("splits",), (), ("annotations",))


def split_by_lists(tree: Tree, home: Path, matches: list[Match], notes: list[str]) -> dict[str, list[Match]] | None:
    """None if there are no lists in `home`, the folder that holds both the images and the masks."""
    if not (files := find_lists(tree, home, _PLACES)):
        return None
    level = len(home.parts)
    index = Names({m: (*m.image.folder.path.parts[level:], stem_of(m.image.name)) for m in matches})
    listed = {}
    for split, file in files.items():
        listed[split], absent = index.listed(file)
        if absent:
            notes.append(
                f"Left out {counted(len(absent), 'name')} in {file} with no image and mask: {format_names(absent, 3)}."
            )
    if not any(listed.values()):
        raise DatasetError(
            f"No line of {format_names(files.values())} names an image that has a mask. "
            f"Write one name on each line, such as {printable(matches[0].image.path.stem)}, or remove the lists."
        )
    listed = with_trainval_parted(listed)
    train, val, test = (set(listed.get(split, ())) for split in ("train", "val", "test"))
    if "train" not in listed:
        train = set(matches) - val - test
    if shared := train & (val | test):
        if shared == train:
            val, test, loser = val - shared, test - shared, "the other splits"
        else:
            train, loser = train - shared, "training"
        notes.append(f"Dropped from {loser}: {counted(len(shared), 'image')} listed both for training and elsewhere.")
    kept = train | val | test
    if unlisted := [match.image.name for match in matches if match not in kept]:
        notes.append(
            f"Left out {counted(len(unlisted), 'image')} that no list of a split names: {format_names(unlisted, 3)}."
        )
    splits = {"train": train, "val": val, "test": test}
    return {split: [match for match in matches if match in members] for split, members in splits.items()}
