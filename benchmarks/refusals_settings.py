"""Cases for refusals.py: config files past their limits, or as slow as one within them can be."""

from functools import partial
from pathlib import Path

from refusals_syntax import sparse, written

from foveal.config.files import read_settings


def case_config_of_10_GB(folder: Path) -> partial:
    return partial(read_settings, sparse(folder / "run.yaml", b"epochs: 1\n", 10**10))


def case_config_nested_90000_deep(folder: Path) -> partial:
    return partial(read_settings, written(folder / "run.yaml", b"arch: ", b"[", 90_000))


def case_config_with_6000_options_and_then_a_mistake(folder: Path) -> partial:
    options = "".join(f"arch.a{number}: 1\n" for number in range(6000))
    return partial(read_settings, written(folder / "run.yaml", f"{options}epochs: 0".encode()))
