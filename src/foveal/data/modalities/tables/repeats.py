"""Rows that repeat others: readings at one place, and copies that were rounded on their way through a file."""

import numpy as np
from scipy.spatial import KDTree

from foveal.data.seen import rounding_errors
from foveal.data.splits import components

_NEIGHBOURS, _JUMP, _MIN_CLUSTERED = 24, 20, 0.5
_CANDIDATES = 8
_CHUNK = 2**16


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `return_index` and `return_inverse` of `np.unique(rows, axis=0)`, in a quarter of its time."""
    order = np.lexsort(rows.T[::-1])
    is_new, numbers = np.zeros(len(rows), bool), np.empty(len(rows), int)
    for column in rows.T:
        is_new[1:] |= (ordered := column[order])[1:] != ordered[:-1]
    numbers[order], is_new[:1] = is_new.cumsum(), True
    return order[is_new], numbers


def same_places(places: np.ndarray) -> np.ndarray:
    """A number for each row, equal at one place. If most lie in tight clusters, as GPS fixes do, each is a place."""
    firsts, place = distinct_rows(places.round(9))
    if (count := len(firsts)) <= _NEIGHBOURS:
        return place
    tree = KDTree(distinct := places[firsts].round(9))

    def clustered(rows: np.ndarray) -> np.ndarray:
        """Each with its neighbours up to the last great jump in their distances."""
        distances, near = tree.query(distinct[rows], range(2, _NEIGHBOURS + 1))
        jumps = distances[:, 1:] > _JUMP * distances[:, :-1]
        own, ranks = np.nonzero(np.logical_or.accumulate(jumps[:, ::-1], axis=1)[:, ::-1])
        return np.column_stack([rows[own], near[own, ranks]])

    sample = np.arange(0, count, max(1, count // 500))
    if len(np.unique(clustered(sample)[:, 0])) < _MIN_CLUSTERED * len(sample):
        return place
    pairs = np.concatenate([clustered(rows) for rows in np.array_split(np.arange(count), -(-count // _CHUNK))])
    return components(pairs, count)[place]


def find_rounded(rows: np.ndarray, among: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Where each row is among the others, or -1. A cell may differ by its column's `slack`, or by either's rounding."""
    among = among[firsts := distinct_rows(among)[0]]
    tight = KDTree(among / slack).query(rows / slack, p=np.inf, distance_upper_bound=1)[1]
    if (missing := tight == len(among)).any():
        own, theirs = (np.column_stack([1.001 * rounding_errors(column) for column in x.T]) for x in (rows, among))
        own, rest = np.maximum(own, slack)[missing], rows[missing]
        unit = np.maximum(own.max(0), theirs.max(0))
        tree = KDTree(among / unit)

        def search(wanted: np.ndarray) -> np.ndarray:
            found = np.full(len(wanted), len(among))
            for near in tree.query(wanted / unit, _CANDIDATES, p=np.inf, distance_upper_bound=1)[1].T[::-1]:
                at = near.clip(max=len(among) - 1)
                fits = (near < len(among)) & (np.abs(among[at] - wanted) <= np.maximum(own, theirs[at])).all(1)
                found[fits] = near[fits]
            return found

        # Coarse rows of a dense table match by chance. Then they match about as often a little way off.
        found, step = search(rest), 4 * np.maximum(own[:, :1], np.median(theirs[:, 0])) * np.eye(len(unit))[0]
        if (found < len(among)).sum() > 2 + 2 * (search(rest + step) < len(among)).sum():
            tight[missing] = found
    return np.append(firsts, -1)[tight]
