"""Splits that are given as lists of names, as in Pascal VOC's ImageSets/Segmentation."""

from pathlib import Path

from foveal.data.boxes.folders import Tree, folded, parts_of, stem_of
from foveal.data.labelled import split_named
from foveal.data.masks.pairing import Match
from foveal.data.text import counted, printable, read_text, some
from foveal.errors import DatasetError

_PLACES = (("ImageSets", "Segmentation"), ("splits",), (), ("annotations",))


def split_by_lists(tree: Tree, home: Path, matches: list[Match], notes: list[str]) -> dict[str, list[Match]] | None:
    """None if there are no lists in `home`, the folder that holds both the images and the masks."""
    if not (files := _find_lists(tree, home)):
        return None
    by_stem: dict[str, list[Match]] = {}
    for match in matches:
        by_stem.setdefault(match.image.stem, []).append(match)
    listed = {split: _read_list(file, by_stem, notes) for split, file in files.items()}
    if not any(listed.values()):
        raise DatasetError(
            f"No line of {some(files.values())} names an image that has a mask. "
            f"Write one name on each line, such as {printable(matches[0].image.path.stem)}, or remove the lists."
        )
    train, val, test = (listed.get(split, set()) for split in ("train", "val", "test"))
    if "trainval" in listed:
        train = train if "train" in listed else listed["trainval"] - val
        val = val if "val" in listed else listed["trainval"] - train
    elif "train" not in listed:
        train = set(matches) - val - test
    if shared := train & (val | test):
        if shared == train:
            val, test, loser = val - shared, test - shared, "the other splits"
        else:
            train, loser = train - shared, "training"
        notes.append(f"Dropped from {loser}: {counted(len(shared), 'image')} listed both for training and elsewhere.")
    kept = train | val | test
    if unlisted := [match.image.name for match in matches if match not in kept]:
        notes.append(f"Left out {counted(len(unlisted), 'image')} that no list of a split names: {some(unlisted, 3)}.")
    splits = {"train": train, "val": val, "test": test}
    return {split: [match for match in matches if match in members] for split, members in splits.items()}


def _find_lists(tree: Tree, home: Path) -> dict[str, Path]:
    for parts in _PLACES:
        files = tree.files(folder, ".txt") if (folder := tree.descend(home, parts)) else []
        named = {"trainval" if file.stem.lower() == "trainval" else split_named(file.stem): file for file in files}
        if lists := {split: file for split, file in named.items() if split and file.is_file()}:
            return lists
    return {}


def _read_list(file: Path, by_stem: dict[str, list[Match]], notes: list[str]) -> set[Match]:
    found, missing = set(), []
    for line in map(str.strip, read_text(file).split("\n")):
        if not line:
            continue
        # A name may hold spaces, or be followed by the path of its mask or by a class.
        names = [parts_of(name.strip("\"'")) or [""] for name in (line, line.replace(",", " ").partition(" ")[0])]
        names.append(parts_of(line.split()[0]) or [""])
        for *folders, name in names:
            if fitting := by_stem.get(folded(stem_of(name))):
                if len(fitting) > 1 and folders:
                    fitting = [
                        match for match in fitting if folded(match.image.folder.path.name) == folded(folders[-1])
                    ]
                found.update(fitting)
                if fitting:
                    break
        else:
            if not line.startswith("#"):
                missing.append(line[:60])
    if missing:
        notes.append(f"Left out {counted(len(missing), 'name')} in {file} with no image and mask: {some(missing, 3)}.")
    return found
