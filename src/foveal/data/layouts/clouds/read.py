"""A data set of clouds, with the labels of shapes, of points, or of both."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.items import MAX_PARTS, Item, Items
from foveal.data.labelled import SPLITS
from foveal.data.layouts.clouds.finding import Found, find_files
from foveal.data.layouts.clouds.layouts import Entry, arrange, named_file, pair_sidecars
from foveal.data.layouts.clouds.load import check_mesh_points, cloud_values, read_shape
from foveal.data.layouts.clouds.parts import MAX_GUESSED_PARTS, part_ids, part_names, with_sidecar
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

MAX_TOTAL_POINTS = 250_000_000


class _Cloud(NamedTuple):
    entry: Entry
    values: np.ndarray
    ids: np.ndarray | None  # The file's own numbers for its parts.
    guessed: bool


def read_clouds(
    path: str | os.PathLike[str],
    *,
    mesh_points: int = 2048,
    skip_unreadable: bool = False,
    advance: Callable[[int, int], None] | None = None,
) -> Items:
    """Read a folder of clouds and meshes, or one file. Every item has normals or none has, and likewise labels.

    Args:
        advance: Called after each file, with the number done and the total.
    """
    check_mesh_points(mesh_points)
    source = Path(os.path.expanduser(path))
    notes: list[str] = []
    if os.path.isfile(source):
        root, layout, entries = source.parent, "one file", [Entry(source, None, None)]
        beside = [source.with_suffix(".seg"), source.with_suffix(".labels"), root / "parts.txt"]
        found = Found([source], list(filter(os.path.isfile, beside[:2])), list(filter(os.path.isfile, beside[2:])))
    else:
        root, found = source, find_files(source)
        layout, entries = arrange(root, found, notes)
        if ignored := [
            path.relative_to(root) for path in found.others if path.parent != root and path.suffix != ".json"
        ]:
            notes.append(f"Ignored {counted(len(ignored), 'file')} with no cloud in it: {format_names(ignored, 3)}.")
    clouds = _load_all(root, entries, found.sidecars, mesh_points, skip_unreadable, advance, notes)
    skipped = len(entries) - len(clouds)
    clouds = _agree_on_normals(_judge_guesses(clouds, notes), notes)
    parts, clouds = _index_parts(clouds, found, source, notes)
    splits: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for entry, values, labels, _ in clouds:
        splits[entry.split or "train"].append(Item(printable(entry.path), values, entry.label, labels))
    if clouds[0].entry.label is None and entries[0].label is not None:
        layout = layout.replace("class/", "").replace("/class", "").replace("class folders", "a folder of clouds")
    kept = {split: items for split, items in splits.items() if items}
    return Items(source, "clouds", layout, kept, notes, parts=parts, skipped=skipped)


def _load_all(
    root: Path,
    entries: list[Entry],
    sidecars: list[Path],
    mesh_points: int,
    skip_unreadable: bool,
    advance: Callable[[int, int], None] | None,
    notes: list[str],
) -> list[_Cloud]:
    paired = pair_sidecars(root, [entry.path for entry in entries], sidecars)
    if sidecars and not paired:
        notes.append(f"Ignored files of labels that match no cloud by folder and name: {format_names(sidecars, 3)}.")
    clouds, unreadable, points = [], {}, 0
    for done, entry in enumerate(entries, 1):
        try:
            clouds.append(_load(entry, paired.get(entry.path), mesh_points))
            points += len(clouds[-1].values)
        except DatasetError as error:
            unreadable[entry.path] = str(error)
        if points > MAX_TOTAL_POINTS:
            raise DatasetError(
                f"{printable(root)} has over the limit of {MAX_TOTAL_POINTS:,} points in all. Thin the clouds out."
            )
        if advance:
            advance(done, len(entries))
    if unreadable and len(entries) == 1:
        raise DatasetError(*unreadable.values())
    if unreadable and not (skip_unreadable and clouds):
        causes = "".join(f"\n  {cause}" for cause in unreadable.values())
        share = f"{len(unreadable):,} of {counted(len(entries), 'file')}"
        cure = (
            ", or pass --skip-unreadable to go on without them" if clouds else ": --skip-unreadable would leave nothing"
        )
        raise DatasetError(f"{share} cannot be read:{causes}\nRepair or replace them{cure}.")
    if unreadable:
        notes.append(f"Skipped {counted(len(unreadable), 'unreadable file')}: {format_names(unreadable, 3)}.")
        if lost := {entry.label for entry in entries} - {cloud.entry.label for cloud in clouds}:
            notes.append(f"That left nothing of the classes {format_names(sorted(map(str, lost)))}.")
    return clouds


def _load(entry: Entry, sidecars: list[Path] | None, mesh_points: int) -> _Cloud:
    name, shape = printable(entry.path), read_shape(entry.path)
    if sidecars:
        shape = with_sidecar(shape, entry.path, sidecars)
    values = cloud_values(shape, mesh_points, name)
    ids = None if shape.labels is None else part_ids(shape.labels, values, name)
    return _Cloud(entry, values, ids, shape.guessed)


def _judge_guesses(clouds: list[_Cloud], notes: list[str]) -> list[_Cloud]:
    """A column with no name holds labels if it takes few values and every cloud for training has labels."""
    guesses = [np.unique(cloud.ids) for cloud in clouds if cloud.guessed and cloud.ids is not None]
    if not guesses:
        return clouds
    count = int((np.unique(np.concatenate(guesses)) >= 0).sum())
    lacking = [c.entry.path for c in clouds if c.ids is None and c.entry.split in (None, "train")]
    if not lacking and 2 <= count <= MAX_GUESSED_PARTS:
        notes.append(f"Took a column of whole numbers, with {count} values, as the labels of the points.")
        return clouds
    reason = f"is missing from {format_names(lacking, 3)}" if lacking else f"has {counted(count, 'value')}"
    notes.append(f"Ignored a column of whole numbers, which {reason}. If it holds the points' labels, name it label.")
    return [cloud._replace(ids=None) if cloud.guessed else cloud for cloud in clouds]


def _agree_on_normals(clouds: list[_Cloud], notes: list[str]) -> list[_Cloud]:
    bare = [cloud.entry.path for cloud in clouds if cloud.values.shape[1] == 3]
    if len(bare) in (0, len(clouds)):
        return clouds
    notes.append(f"Dropped all normals, since there are none in {counted(len(bare), 'file')}: {format_names(bare, 3)}.")
    return [cloud._replace(values=cloud.values[:, :3].copy()) for cloud in clouds]


def _index_parts(clouds: list[_Cloud], found: Found, source: Path, notes: list[str]) -> tuple[list[str], list[_Cloud]]:
    """The names of the parts that occur, and the clouds with indices into them in place of their own numbers."""
    listed = named_file(found, "parts.txt")
    # ShapeNetPart's first release, with its points_label/ or train_label/, numbers each category's parts from 1.
    per_class = not listed and any(name.endswith("_label") for path in found.sidecars for name in path.parts[-3:-1])
    scopes = [cloud.entry.label or "" if per_class else "" for cloud in clouds]
    seen: set[tuple[str, int]] = set()
    for scope, cloud in zip(scopes, clouds, strict=True):
        if cloud.ids is not None:
            seen.update((scope, number) for number in np.unique(cloud.ids[cloud.ids >= 0])[: MAX_PARTS + 1].tolist())
        if len(seen) > MAX_PARTS:
            raise DatasetError(
                f"{printable(source)} is over the limit of {MAX_PARTS:,} different labels of points. "
                "Label kinds of part rather than single objects, or remove the field."
            )
    if not seen:
        return [], [cloud._replace(ids=None) for cloud in clouds]
    words = part_names(listed, sorted(number for _, number in seen), notes) if listed else {}
    names = {(scope, n): words.get(n, f"{scope}/{n}" if scope else str(n)) for scope, n in sorted(seen)}
    index = {name: at for at, name in enumerate(dict.fromkeys(names.values()))}
    # One folder around clouds whose points have labels is a wrapper, not a class.
    classed = len({cloud.entry.label for cloud in clouds}) > 1
    indexed, bare = [], []
    for scope, cloud in zip(scopes, clouds, strict=True):
        own, places = np.unique(np.full(len(cloud.values), -1) if cloud.ids is None else cloud.ids, return_inverse=True)
        labels = np.array([index[names[scope, n]] if n >= 0 else -1 for n in own.tolist()], dtype=np.int64)[places]
        if own[-1] < 0:
            bare.append(cloud.entry.path)
        if classed or own[-1] >= 0:
            indexed.append(
                cloud._replace(ids=labels, entry=cloud.entry if classed else cloud.entry._replace(label=None))
            )
    if bare:
        done = "Only the class is known of" if classed else "Left out"
        notes.append(f"{done} {counted(len(bare), 'file')} with no labelled point: {format_names(bare, 3)}.")
    return list(index), indexed
