"""Make ListOps (Nangia and Bowman, 2018), with the distribution and file format of Long Range Arena (Tay et al., 2021).

The full set has some 100 million nodes, too many for recursion in Python. So a forest of trees grows at once, as one
array for each depth, in which the arguments of an operator are neighbours.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from foveal.errors import ConfigError, DatasetError

OPERATORS = ("[MIN", "[MAX", "[MED", "[SM")
MAX_DEPTH = 10
ARITIES = range(2, 11)

_TREES = 2048  # In a forest. The data of a seed depend on it.
_PATIENCE = 200  # Forests in a row with no new tree.
_NAMES = np.frombuffer("".join(name.ljust(4) for name in OPERATORS).encode(), np.uint8).reshape(-1, 4)
_NAME_WIDTHS = np.array([len(name) for name in OPERATORS])

_Levels = list[np.ndarray]  # A number for each node, from the roots down.


def write_listops(
    folder: str | os.PathLike[str],
    *,
    train: int = 96_000,
    val: int = 2_000,
    test: int = 2_000,
    min_length: int = 500,
    max_length: int = 2_000,
    seed: int = 0,
    overwrite: bool = False,
    advance: Callable[[], None] | None = None,
) -> Path:
    """Write `basic_train.tsv`, `basic_val.tsv` and `basic_test.tsv`, and return their folder.

    No tree is written twice. Each split has a random stream of its own, so a smaller one is the start of a larger one,
    and the size of another split matters only if both draw the same tree. Only short trees are ever drawn twice.

    Args:
        train: A count of trees, as `val` and `test` are. A split of none has no file.
        min_length: A tree's digits, operators and closing brackets number more than this, and less than `max_length`.
        advance: Called after each tree.
    """
    folder, counts = Path(folder), {"test": test, "val": val, "train": train}
    for name, value in {**counts, "min_length": min_length, "max_length": max_length, "seed": seed}.items():
        if not isinstance(value, int | np.integer) or value < 0:
            raise ConfigError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    if not any(counts.values()):
        raise ConfigError("train, val and test are all 0. Ask for at least one tree.")
    if max_length - min_length < 2:
        raise ConfigError(f"No length is strictly between {min_length:,} and {max_length:,}. Raise max_length.")
    paths = {split: folder / f"basic_{split}.tsv" for split in counts}
    if not overwrite and (taken := next(filter(os.path.lexists, paths.values()), None)):
        raise ConfigError(f"{taken} exists. Choose another folder, or pass --overwrite to replace it.")

    partial = {split: folder / f".{paths[split].name}.part" for split in counts if counts[split]}
    seen: set[bytes] = set()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for split, part in partial.items():
            # Unlike Generator, RandomState gives the same numbers in every version of NumPy.
            random = np.random.RandomState(np.random.PCG64([list(counts).index(split), seed]))
            with open(part, "wb") as file:
                file.write(b"Source\tTarget\n")
                for row in islice(_new_rows(random, min_length, max_length, seen), counts[split]):
                    file.write(row)
                    if advance:
                        advance()
        for split, path in paths.items():
            if split in partial:
                partial[split].replace(path)
            else:
                path.unlink(missing_ok=True)  # An older split might share trees with the new ones.
    except OSError as error:
        raise DatasetError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    finally:
        for part in partial.values():
            with contextlib.suppress(OSError):
                part.unlink()
    return folder


def _new_rows(random: np.random.RandomState, shortest: int, longest: int, seen: set[bytes]) -> Iterator[bytes]:
    idle = 0
    while idle < _PATIENCE:
        idle += 1
        arities = _grow(random)
        lengths = _lengths(arities)
        if not (keep := (shortest < lengths) & (lengths < longest)).any():
            continue
        arities = _select(arities, keep)
        # A draw below 20 is even both modulo 10, for a digit, and modulo 4, for an operator.
        draws = [random.randint(20, size=len(level), dtype=np.uint8) for level in arities]
        for source, answer in zip(_format(arities, draws), _evaluate(arities, draws), strict=True):
            if (digest := hashlib.sha256(source).digest()) not in seen:
                seen.add(digest)
                idle = 0
                yield b"%b\t%d\n" % (source, answer)
    raise ConfigError(
        f"Trees with a length between {shortest:,} and {longest:,} are too rare: after {len(seen):,}, there was no new "
        f"one among {_PATIENCE * _TREES:,}. Widen the range of lengths, or ask for fewer trees."
    )


def _grow(random: np.random.RandomState) -> _Levels:
    """The count of each node's arguments. A digit has none, and above the last level three nodes in four are digits."""
    choices = np.array([*ARITIES, *[0] * (3 * len(ARITIES))], np.uint8)
    arities: _Levels = []
    count = _TREES
    while count and len(arities) < MAX_DEPTH - 1:
        arities.append(choices[random.randint(len(choices), size=count, dtype=np.uint8)])
        count = int(arities[-1].sum())
    return [*arities, np.zeros(count, np.uint8)]


def _operators(level: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where a level's operators are, how many arguments they have, and where these start in the next level."""
    places = np.flatnonzero(level > 0)
    counts = level[places].astype(np.intp)
    return places, counts, np.cumsum(counts) - counts


def _lengths(arities: _Levels) -> np.ndarray:
    below = np.zeros(0, np.int32)
    for level in reversed(arities):
        places, _, starts = _operators(level)
        lengths = np.ones(len(level), np.int32)
        lengths[places] = 2 + np.add.reduceat(below, starts)
        below = lengths
    return below


def _select(arities: _Levels, keep: np.ndarray) -> _Levels:
    kept = []
    for level in arities:
        kept.append(level[keep])
        keep = np.repeat(keep, level)
    return kept


def _evaluate(arities: _Levels, draws: _Levels) -> np.ndarray:
    below = np.zeros(0, np.int32)
    for level, draw in zip(reversed(arities), reversed(draws), strict=True):
        places, counts, starts = _operators(level)
        # With the operator's number in the tens, one sort orders the arguments of each.
        ordered = np.sort(10 * np.repeat(np.arange(len(places), dtype=np.int32), counts) + below) % 10
        median = (ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) // 2
        results = ordered[starts], ordered[starts + counts - 1], median, np.add.reduceat(below, starts) % 10
        below = (draw % 10).astype(np.int32)
        below[places] = np.choose(draw[places] % 4, results)
    return below


def _format(arities: _Levels, draws: _Levels) -> list[bytes]:
    """The text of each tree. Round brackets pair up its parts from the left: `( ( ( [MAX 2 ) 9 ) ] )`."""
    operators = [_operators(level) for level in arities]
    kinds = [draw[places] % 4 for draw, (places, _, _) in zip(draws, operators, strict=True)]
    widths = [np.zeros(0, np.intp)]  # Of each node, with the " ) " that follows it.
    for level, (places, counts, starts), kind in zip(arities[::-1], operators[::-1], kinds[::-1], strict=True):
        width = np.full(len(level), len("0 ) "))
        width[places] = 2 * (counts + 1) + _NAME_WIDTHS[kind] + np.add.reduceat(widths[0], starts) + len(" ] ) ) ")
        widths.insert(0, width)

    text = np.full(widths[0].sum(), ord(" "), np.uint8)
    roots = lefts = np.cumsum(widths[0]) - widths[0]
    for depth, ((places, counts, starts), kind) in enumerate(zip(operators, kinds, strict=True)):
        ends = lefts + widths[depth]
        text[lefts] = draws[depth] % 10 + ord("0")
        text[ends - 2] = text[ends[places] - 4] = ord(")")
        text[ends[places] - 6] = ord("]")
        # An operator opens one bracket for each argument, over the digit just written, and one for its "]".
        text[np.repeat(lefts[places] - 2 * starts, counts) + 2 * np.arange(counts.sum())] = ord("(")
        names = lefts[places] + 2 * (counts + 1)
        text[names - 2] = ord("(")
        text[names[:, None] + np.arange(4)] = _NAMES[kind]
        before = np.cumsum(widths[depth + 1]) - widths[depth + 1]
        lefts = before + np.repeat(names + _NAME_WIDTHS[kind] + 1 - before[starts], counts)
    return [text[left : left + width - len(" ) ")].tobytes() for left, width in zip(roots, widths[0], strict=True)]
