"""How a model folder knows its data again: by digests, and by a bounded index that also finds copies.

A run is a mapping with the digests of "train" and "val", and perhaps an "index". A folder's record is its own run,
with those of the models that it started from under "earlier".
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from foveal.data.dataset import Record
from foveal.errors import ModelError

VERSION = 2  # Of the rules for digests and splits. The record or the stopped run that names none has the first.
MAX_SKETCHES = 50_000
_MAX_EARLIER_DIGESTS, _MAX_EARLIER_INDEX = 2_000_000, 32 * 2**20
_MARGIN = 2  # A copy is this many times nearer to its original than to any unrelated input.
_DISTANCES_AT_ONCE = 2**22
_ARRAYS = {"sketches": (2, "f"), "groups": (1, "i"), "blocks": (1, "u"), "width": (1, "i"), "rows": (2, "f")}
_ARRAYS |= {"train_texts": (1, "u"), "val_texts": (1, "u")}

Run = Mapping[str, Any]
Index = dict[str, np.ndarray]
Sides = dict[str, str]  # For the digest of an input that a run has seen, "train" or "val".
Recognise = Callable[[Sequence[Record], Run], Sides]


class Sketches(NamedTuple):
    """A few numbers for each input, which resizing, re-encoding or rounding hardly changes."""

    digests: list[str]
    vectors: np.ndarray
    tolerances: np.ndarray  # The greatest Euclidean distance from each to an original.


def pack(index: Index) -> str:
    return base64.b64encode(save({name: np.ascontiguousarray(x) for name, x in index.items()})).decode()


def unpack(run: Run) -> Index:
    try:
        index = load(base64.b64decode(run["index"])) if run.get("index") else {}
        if any(_ARRAYS.get(name) != (x.ndim, x.dtype.kind) or not np.isfinite(x).all() for name, x in index.items()):
            raise ValueError("it holds arrays of the wrong kinds")
        if len(index.get("sketches", ())) != len(index.get("groups", ())):
            raise ValueError("its arrays differ in length")
    except (ValueError, KeyError, SafetensorError) as error:
        raise ModelError(f"The index in the model's splits.json is damaged: {error}. Restore the file.") from error
    return index


def runs_of(record: Run) -> list[Run]:
    """The latest first."""
    return [{key: record[key] for key in ("train", "val", "index") if key in record}, *record.get("earlier", ())]


def bounded(runs: Sequence[Run]) -> list[Run]:
    """Each different run once. Where a chain of them grows too long, the earliest lose their index, then digests."""
    kept: list[Run] = []
    digests, characters = _MAX_EARLIER_DIGESTS, _MAX_EARLIER_INDEX
    for run in (run for place, run in enumerate(runs) if run not in runs[:place]):
        train = run["train"][:digests]
        val = run["val"][: digests - len(train)]
        index = run.get("index", "") if len(run.get("index", "")) <= characters else ""
        digests, characters = digests - len(train) - len(val), characters - len(index)
        if train or index:
            kept.append({"train": train, "val": val, "index": index})
    return kept


def merged(found: Sequence[Sides]) -> Sides:
    """What any run was trained on counts as trained on."""
    return {digest: side for side in ("val", "train") for own in found for digest in own if own[digest] == side}


def sketch_index(sketches: Sketches, group: Mapping[str, str], trained: set[str]) -> Index:
    """A group's number is doubled, and is odd for an input that was trained on."""
    numbers = np.unique([group.get(digest, digest) for digest in sketches.digests], return_inverse=True)[1]
    groups = 2 * numbers + [digest in trained for digest in sketches.digests]
    return {"sketches": sketches.vectors, "groups": groups.astype(np.int32)}


def find_originals(queries: Sketches, index: Index) -> Sides:
    """Nearness alone would make each new frame of a fixed camera a copy, so one original must also stand out."""
    known, groups = index["sketches"], index["groups"]
    if not len(known) or known.shape[1] != queries.vectors.shape[1]:
        return {}
    known = known.astype(np.result_type(known, np.float32))
    centre = np.median(known, axis=0)
    known, vectors = known - centre, queries.vectors.astype(known.dtype) - centre
    norms, step, found = np.square(known).sum(1) / 2, max(1, _DISTANCES_AT_ONCE // len(known)), {}
    for start in range(0, len(vectors), step):
        part = vectors[start : start + step]
        ranks = norms - part @ known.T  # In the order of the distances.
        nearest = ranks.argmin(1)
        distances = np.linalg.norm(part - known[nearest], axis=1)
        for row in np.flatnonzero(distances <= queries.tolerances[start : start + step]):
            number, trained = divmod(groups[nearest[row]], 2)
            rival = np.where(groups // 2 == number, np.inf, ranks[row]).argmin()
            if groups[rival] // 2 == number or _MARGIN * distances[row] < np.linalg.norm(part[row] - known[rival]):
                found[queries.digests[start + row]] = "train" if trained else "val"
    return found


def rounding_errors(values: np.ndarray) -> np.ndarray:
    """The most that each may have lost in being written with as few decimals, or digits, as all of these have."""
    size = np.abs(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0))
    exponents = np.floor(np.log10(np.where(size > 1e-100, size, 1)))
    precision = max(2 * float(np.finfo(values.dtype).eps), 1e-14)
    step, errors = max(1, size.size // 500), np.zeros(size.shape)
    for scales, places in ((np.ones(size.shape), range(-3, 10)), (10.0**exponents, range(9))):
        sample = size.ravel()[::step] / scales.ravel()[::step]
        for place in places:
            scaled = sample * 10.0**place
            if (np.abs(scaled - scaled.round()) <= precision * scaled).all():
                errors = np.maximum(errors, (size > 0 if places.start == 0 else 1) * scales * 10.0**-place / 2)
                break
    return errors
