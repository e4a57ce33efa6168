"""Data sets of point clouds and meshes, with labels of shapes, of points, or of both."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.console import Console
from foveal.data import cache
from foveal.data.dataset import SPLITS, Dataset, Record, in_split_order
from foveal.data.io.clouds import cloud_values, read_shape
from foveal.data.io.clouds.columns import from_array, read_array
from foveal.data.io.clouds.ply import write_labelled_ply
from foveal.data.io.clouds.shape import Shape, content_lines, is_whole, reading
from foveal.data.io.encodings import CONVENTIONS
from foveal.data.io.images.decoding import unreadable_error
from foveal.data.io.text import read_lines, read_text
from foveal.data.items import MAX_PARTS, Item, ItemMeta
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.clouds.files import (
    CloudFiles,
    arrange_clouds,
    find_cloud_files,
    find_clouds,
    has_clouds,
    named_file,
    pair_sidecars,
)
from foveal.data.layouts.common import add_note
from foveal.data.layouts.folders import Placed
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, normalise, printable

__all__ = ["find_clouds", "has_clouds", "load_cloud", "read_clouds", "write_labelled_ply"]

MAX_TOTAL_POINTS = 250_000_000
MAX_GUESSED_PARTS = 64  # Intensities and colours take more values than this.
_CACHED_BYTES = 2**14  # A smaller file is parsed about as soon as an entry of the cache is read.


class _Cloud(NamedTuple):
    entry: Placed
    values: np.ndarray
    ids: np.ndarray | None  # The file's own numbers for its parts.
    guessed: bool


def load_cloud(
    source: str | os.PathLike[str] | np.ndarray, *, mesh_points: int = 2048, name: str | None = None
) -> Item:
    """A cloud's points in their order, or `mesh_points` from a mesh's surface. Nothing is centred or scaled.

    The values are (n, 3), or (n, 6) with normals. A point that is not finite is a row of NaN, and a normal that is not
    known is zero. A mesh whose file labels its vertices gives those vertices.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        return Item(name or printable(path), cloud_values(read_shape(path), mesh_points, printable(path)), path=path)
    if not isinstance(source, np.ndarray):
        raise ConfigError(f"A cloud must be a path or a NumPy array, not {type(source).__name__}.")
    name = name or "the array"
    return Item(name, cloud_values(from_array(np.asarray(source), name), mesh_points, name))


def read_clouds(
    path: str | os.PathLike[str],
    *,
    mesh_points: int = 2048,
    skip_unreadable: bool = False,
    console: Console | None = None,
) -> Dataset:
    """Read a folder of clouds and meshes, or one file. Every item has normals or none has, and likewise labels."""
    source = Path(os.path.expanduser(path))
    notes: list[str] = []
    if os.path.isfile(source):
        root, layout, entries = source.parent, "one file", [Placed(source)]
        beside = [source.with_suffix(".seg"), source.with_suffix(".labels"), root / "parts.txt"]
        found = CloudFiles([source], list(filter(os.path.isfile, beside[:2])), list(filter(os.path.isfile, beside[2:])))
    else:
        root, found = source, find_cloud_files(source)
        layout, entries = arrange_clouds(root, found, notes)
        ignored = [path.relative_to(root) for path in found.others if path.parent != root and path.suffix != ".json"]
        add_note(notes, "Ignored", ignored, "file", "with no cloud in it")
    with (console or Console(quiet=True)).counting("Reading clouds", len(entries)) as advance:
        clouds = _load_all(root, entries, found.sidecars, mesh_points, skip_unreadable, advance, notes)
    skipped = len(entries) - len(clouds)
    clouds = _agree_on_normals(_check_guessed_labels(clouds, notes), notes)
    codes, clouds = _index_parts(clouds, found, source, notes)
    splits: dict[str, list[Record]] = {split: [] for split in SPLITS}
    for entry, values, labels, _ in clouds:
        splits[entry.split or "train"].append(Record(Item(printable(entry.path), values), entry.label or "", labels))
    if clouds[0].entry.label is None:
        layout = layout.replace("class/", "").replace("/class", "").replace("class folders", "a folder of clouds")
    named = tuple(f"{code} {name}" for name, code in codes.items() if name != str(code))
    meta = ItemMeta(parts=list(codes), columns={"codes": named} if named else {})
    return Dataset(source, layout, in_split_order(splits), notes, skipped, meta)


def _load_all(
    root: Path,
    entries: list[Placed],
    sidecars: list[Path],
    mesh_points: int,
    skip_unreadable: bool,
    advance: Callable[[], None],
    notes: list[str],
) -> list[_Cloud]:
    paired = pair_sidecars(root, [entry.path for entry in entries], sidecars)
    if sidecars and not paired:
        notes.append(f"Ignored files of labels that match no cloud by folder and name: {format_names(sidecars, 3)}.")
    clouds, unreadable, points = [], {}, 0
    for entry in entries:
        try:
            clouds.append(_load(entry, paired.get(entry.path), mesh_points))
            points += len(clouds[-1].values)
        except DatasetError as error:
            unreadable[entry.path] = str(error)
        if points > MAX_TOTAL_POINTS:
            raise DatasetError(f"{root} has over the limit of {MAX_TOTAL_POINTS:,} points in all. Thin the clouds out.")
        advance()
    if unreadable and len(entries) == 1:
        raise DatasetError(*unreadable.values())
    if unreadable and not (skip_unreadable and clouds):
        causes = {path: cause.removeprefix(printable(path)).lstrip(" ,:") for path, cause in unreadable.items()}
        raise unreadable_error(causes, len(clouds), root, "file")
    add_note(notes, "Skipped", unreadable, "unreadable file")
    if lost := {entry.label for entry in entries} - {cloud.entry.label for cloud in clouds}:
        notes.append(f"That left nothing of the classes {format_names(sorted(map(str, lost)))}.")
    return clouds


def _load(entry: Placed, sidecars: list[Path] | None, mesh_points: int) -> _Cloud:
    def decode() -> cache.Arrays:
        name, shape = printable(entry.path), read_shape(entry.path)
        if sidecars:
            shape = _with_sidecar(shape, entry.path, sidecars)
        values = cloud_values(shape, mesh_points, name)
        ids = [] if shape.labels is None else [_part_ids(shape.labels, values, name)]
        return [values, np.array(shape.guessed), *ids]

    slow = os.path.isfile(entry.path) and os.path.getsize(entry.path) >= _CACHED_BYTES and entry.path.suffix != ".npy"
    files, settings = [entry.path, *(sidecars or ())], [mesh_points, *CONVENTIONS.get()]
    values, guessed, *ids = cache.current().of_files("clouds", files, settings, decode) if slow else decode()
    return _Cloud(entry, values, ids[0] if ids else None, bool(guessed))


def _check_guessed_labels(clouds: list[_Cloud], notes: list[str]) -> list[_Cloud]:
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
    add_note(notes, "Dropped all normals, since there are none in", bare, "file")
    return [cloud._replace(values=cloud.values[:, :3].copy()) for cloud in clouds]


def _index_parts(
    clouds: list[_Cloud], found: CloudFiles, source: Path, notes: list[str]
) -> tuple[dict[str, int], list[_Cloud]]:
    """The files' number for each part that occurs, and the clouds with indices into those in place of their numbers."""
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
                f"{source} is over the limit of {MAX_PARTS:,} different labels of points. "
                "Label kinds of part rather than single objects, or remove the field."
            )
    # One folder around clouds whose points have labels is a wrapper, not a class.
    classed = len({cloud.entry.label for cloud in clouds}) > 1
    if len(seen) <= classed:  # A LAS file has a class for each point, even if they are all "unclassified".
        return {}, [cloud._replace(ids=None) for cloud in clouds]
    words = _part_names(listed, sorted(number for _, number in seen), notes) if listed else {}
    names = {(scope, n): words.get(n, f"{scope}/{n}" if scope else str(n)) for scope, n in sorted(seen)}
    index = {name: at for at, name in enumerate(dict.fromkeys(names.values()))}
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
    add_note(notes, "Only the class is known of" if classed else "Left out", bare, "file", "with no labelled point")
    return {name: min(n for (_, n), own in names.items() if own == name) for name in index}, indexed


def _with_sidecar(shape: Shape, cloud: Path, sidecars: list[Path]) -> Shape:
    file, name = sidecars[0], printable(sidecars[0])
    if len(sidecars) > 1:
        raise DatasetError(f"{cloud} has several files of labels: {format_names(sidecars)}. Keep one.")
    with reading(file):
        if file.suffix.lower() == ".npy" and file.is_file():
            labels = read_array(file)
        else:
            lines = content_lines(read_text(file))
            lines = lines[1:] if lines and lines[0].strip('"').lower() in ("label", "class", "part") else lines
            labels = np.loadtxt(lines, ndmin=1) if lines else np.zeros(0)
        if labels.dtype.kind not in "fiub" or labels.size != max(labels.shape, default=0):
            raise ValueError(f"it holds {labels.dtype} of shape {labels.shape}, and not an integer for each point")
    if labels.size != len(shape.points):
        what = "points" if shape.triangles is None else "vertices"
        raise DatasetError(
            f"{name} has {counted(labels.size, 'label')}, but {cloud} has {len(shape.points):,} {what}. "
            f"Give one label for each of the {what}, in their order."
        )
    return shape._replace(labels=labels.ravel(), guessed=False)


@np.errstate(all="ignore")
def _part_ids(labels: np.ndarray, values: np.ndarray, name: str) -> np.ndarray:
    """As integers, with -1 where the label is negative or missing, or the point is."""
    labels = labels.astype(np.float64)
    labels[np.isnan(labels) | np.isnan(values[:, 0]) | (labels == 2**32 - 1)] = -1  # The last is -1, stored unsigned.
    if not is_whole(labels):
        at = int(((labels != np.round(labels)) | (np.abs(labels) >= 2**53)).argmax())
        raise DatasetError(f"{name}: point {at + 1:,} has the label {labels[at]:g}. Labels must be whole numbers.")
    return np.maximum(labels, -1).astype(np.int64)


def _part_names(path: Path, ids: list[int], notes: list[str]) -> dict[int, str]:
    """From a name on each line, in order, or from lines of a number and a name."""
    name = printable(path)
    lines = [normalise(line) for _, line in read_lines(path, limit=2**20) if not line.startswith("#")]
    numbered = [found for line in lines if (found := re.fullmatch(r"(-?[0-9]{1,15})[\s:,;=]+(.+)", line))]
    if len(numbered) == len(lines):
        names = {int(found[1]): found[2] for found in numbered}
        if len(names) < len(lines):
            raise DatasetError(f"{name} gives a number twice. Give each part one line.")
    else:
        first = int(ids[0] > 0 and ids[-1] == len(lines))
        names = dict(enumerate(lines, first))
        if ids[0] > 0:
            notes.append(f"Took the first line of {name} as part {first}. If it is not, start each with its number.")
    if unnamed := [number for number in ids if number not in names]:
        raise DatasetError(
            f"{name} has no name for the labels {format_names(unnamed)}. Write a line for each, such as 3 wing."
        )
    return names


def _read(job: Job) -> Dataset:
    points, skip = job.config.cloud.mesh_points, job.config.skip_unreadable
    return read_clouds(job.path, mesh_points=points, skip_unreadable=skip, console=job.console)


LAYOUT = Layout("point clouds", has_clouds, _read, "clouds", task=None, tentative=True)
