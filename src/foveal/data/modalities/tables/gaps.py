"""Validation rows that lie as far from the training rows as the places that will be asked about."""

import numpy as np
from scipy.spatial import KDTree

_DRAWN, _DIRECTIONS = 20_000, 64
_LEAST_DRAWN = 20  # Fewer than these in any gap are chance.
_SHARES = 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4  # The farthest shares of the distances, matched in turn.
_RADIUS, _YIELD, _ROUNDS = 1.6, 0.25, 6  # A hole's radius over the distance it is for; the most of it that is so far.
_LARGEST_HOLE = 1 / 3  # Of the validation rows.


def search_tree(places: np.ndarray) -> KDTree:
    """Twice as quick to build as the default."""
    return KDTree(places, balanced_tree=False, compact_nodes=False)


def sample_of(rows: np.ndarray, count: int = _DRAWN) -> np.ndarray:
    return rows if len(rows) <= count else rows[np.random.default_rng(0).choice(len(rows), count, replace=False)]


def within_extent(coords: np.ndarray) -> np.ndarray:
    """Points drawn evenly from the convex hull, or nearly: it is bounded in so many random directions."""
    random, low, size = np.random.default_rng(0), coords.min(0), np.ptp(coords, axis=0)
    shares, points = (coords - low) / np.where(size, size, 1), random.random((_DRAWN, len(low))) * (size > 0)
    for direction in random.normal(size=(_DIRECTIONS, len(low))):
        own, theirs = points @ direction, shares @ direction
        points = points[(own >= theirs.min()) & (own <= theirs.max())]
    return low + points * size


def distances_in_gaps(tree: KDTree, points: np.ndarray) -> np.ndarray:
    """Of those that are in a gap. A point between a grid's cells is not: nobody maps finer than that and can check."""
    distances, spacings = tree.query(points)[0], tree.query(sample_of(tree.data), [2])[0]
    distances = distances[distances > 0.75 * np.percentile(spacings, 5)]
    return distances[: len(distances) * (len(distances) >= _LEAST_DRAWN)]


def hold_out(tree: KDTree, wanted: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """So many of the places in `order`: holes around the first, until enough are far enough, and then single ones."""
    places, held, allowed = tree.data, np.zeros(tree.n, bool), np.zeros(tree.n, bool)
    allowed[order] = True
    singly, centres = tree.query(places[order[:_DRAWN]], [2])[0], (at for at in order[::-1] if not held[at])
    found, room = np.empty(0), count
    for share in _SHARES if len(wanted) else ():
        edge = np.quantile(wanted, 1 - share) * 0.99  # On a grid, many distances are equal but for rounding.
        for _ in range(_ROUNDS):
            missing = share * count - (found >= edge).sum() - room * (singly >= edge).mean()
            if missing < 1 + 0.1 * share * count or not room:
                break
            until = max(0, room - missing / _YIELD)
            while room > until:
                hole = np.array(tree.query_ball_point(centre := places[next(centres)], _RADIUS * edge))
                hole = hole[allowed[hole] & ~held[hole]]
                nearest = np.square(places[hole] - centre).sum(1).argsort(kind="stable")
                hole = hole[nearest[: min(room, max(1, int(_LARGEST_HOLE * count)))]]
                held[hole], room = True, room - len(hole)
            found = search_tree(places[~held]).query(places[held])[0]
    held[order[~held[order]][:room]] = True
    return np.flatnonzero(held)
