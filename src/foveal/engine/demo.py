"""A first model in about a minute, with no download."""

import os
from itertools import count
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from foveal.engine.run import Run
from foveal.engine.train import train
from foveal.errors import ConfigError, FovealError
from foveal.storage import files, folder


def demo(
    data: str | PathLike[str] | None = None, *, out: str | PathLike[str] | None = None, quiet: bool = False
) -> Run:
    """Train briefly on `data`, or on scikit-learn's digits. `out` is runs/demo, or the next number that is free."""
    if out is None:
        names = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
        out = next(name for name in names if not name.exists())
    elif any(os.path.exists(Path(out, name).expanduser()) for name in (folder.CONFIG, folder.RESUME)):
        raise ConfigError(f"{out} already holds a model. Choose another --out.")
    if data is None:
        if os.path.lexists(digits := Path(out).expanduser() / "digits"):
            raise ConfigError(f"{digits} exists, and the demo would write its images there. Choose another --out.")
        return train(write_digits(digits), out=out, model="bixt", epochs=12, quiet=quiet)
    try:
        return train(data, out=out, model="bixt", minutes=1, quiet=quiet)
    except FovealError as error:
        if "--" not in str(error):
            raise
        raise type(error)(
            f"{error}\nFor such flags, run the demo as: foveal train {data} --model bixt --minutes 1"
        ) from error


def write_digits(root: Path) -> Path:
    """The UCI digits of Ethem Alpaydin and Cenk Kaynak, 8×8. Every fifth image is for testing."""
    from sklearn.datasets import load_digits  # Slow to import, and needed nowhere else.

    pixels, labels = load_digits(return_X_y=True)
    for index, (row, label) in enumerate(zip(pixels, labels, strict=True)):
        path = root / ("train" if index % 5 else "test") / str(label) / f"{index:04}.png"
        with files.writing(path):
            Image.fromarray(np.rint(row.reshape(8, 8) * 255 / 16).astype(np.uint8)).save(path)
    return root
