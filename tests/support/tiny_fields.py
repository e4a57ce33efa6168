"""Measurements of a smooth surface, as a table."""

import numpy as np
import pandas as pd

ROLES = {"target": "zinc", "coords": "x,y"}


def field(count, seed=0):
    """A smooth surface with noise of 10, far from the origin."""
    random = np.random.default_rng(seed)
    x, y = random.uniform(0, 6, (2, count))
    zinc = 500 + 200 * np.sin(x) * np.cos(y) + random.normal(0, 10, count)
    return {"x": (180_000 + 100 * x).round(2), "y": (330_000 + 100 * y).round(2), "zinc": zinc.round(1)}


def write(path, columns, **options):
    pd.DataFrame(columns).to_csv(path, index=False, **options)
    return path
