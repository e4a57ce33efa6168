"""Damage good files at random, and check that a reader gives data or one of our own errors.

FOVEAL_THOROUGH=1 makes a hundred times as many rounds.
"""

import json
import os
import random
import re
import signal
import warnings
from collections import Counter
from contextlib import contextmanager, suppress

from foveal.errors import FovealError

SCALE = 100 if os.environ.get("FOVEAL_THOROUGH") else 1
HANG_SECONDS = 10  # Of processor time, so that a busy machine does not matter.

NUMBERS = ["0", "-1", "1", "2", "0.5", "-0", "1,5", "255", "65536", "2147483648", "9" * 19, "9" * 30, "9" * 5000]
NUMBERS += ["1e38", "-1e39", "1e308", "1e999", "1e-320", "nan", "inf", "-inf", "0x10", "1_0", "²", "٣", "1e", "."]
WORDS = [
    "",
    " ",
    "\t",
    "\n",
    "\r",
    "\0",
    "\ufeff",
    "\x1b[2J",
    "\u2028",
    "\xa0",
    "é",
    "İ",
    "😀",
    "x" * 300,
    "null",
    "true",
]
WORDS += [*"\"',;:|#@?*&!%\\/[]{}()<>=-", '""', "..", "../x", "C:\\x", "\\ud800", "&#0;", "0001-01-01", "9999-12-31"]
RUNS = ["[", '{"a":', "<a>", "(", " ", "\n", ",", '"', "0", "1 ", "a.", "- ", "\\\n"]
VALUES = [None, True, 0, -1, 0.5, 2**31, 10**30, 1e308, float("nan"), "", " ", "a", "\0", "\ud800", "../x", [], {}]
VALUES += [[[]], [None], [1, "a"], {"a": {}}]


def flip_bytes(data, rng):
    at, size = rng.randrange(len(data) + 1), rng.choice((1, 1, 2, 4, 8))
    new = rng.choice((rng.randbytes(size), b"\xff" * size, b"\0" * size, b"\x7f" * size, b""))
    return data[:at] + new + data[at + size :]


def truncate(data, rng):
    return data[: rng.randrange(len(data) + 1)]


def move_lines(data, rng):
    lines = data.split(b"\n")
    at, other = rng.randrange(len(lines)), rng.choice(lines)
    lines[at : at + 1] = rng.choice(([], [other], [other, lines[at]], [lines[at] + other], [b"", lines[at]]))
    return b"\n".join(lines)


def swap_token(data, rng):
    tokens = list(re.finditer(rb"-?\d[\d.]*|\w+|\S", data[:20_000]))
    if not tokens:
        return data
    token = rng.choice(tokens)
    own = rng.choice(tokens)[0]
    new = rng.choice(NUMBERS if token[0][-1:].isdigit() and rng.random() < 0.8 else WORDS).encode()
    return data[: token.start()] + rng.choice((new, new, new, own, new + token[0])) + data[token.end() :]


def insert_run(data, rng):
    """Long enough to show deep recursion, and a pattern that backtracks without end."""
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.choice(RUNS).encode() * rng.choice((3, 40, 3000)) + data[at:]


def change_json(data, rng):
    """One value of a JSON file, or of one line of JSON Lines, is replaced, wrapped or removed."""
    for parts in ([data], data.split(b"\n")):
        at = rng.randrange(len(parts))
        with suppress(ValueError, RecursionError):
            parts[at] = json.dumps(_changed(json.loads(parts[at]), rng)).encode()
            return b"\n".join(parts)
    return swap_token(data, rng)


def _changed(value, rng):
    if not (value and isinstance(value, list | dict)) or rng.random() < 0.15:
        return rng.choice([*VALUES, [value], str(value)])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = _changed(value[key], rng)
    return value


MUTATIONS = [flip_bytes, truncate, move_lines, move_lines, swap_token, swap_token, swap_token, insert_run]


def mutants(data, rounds, seed=0):
    """Copies of `data`, each with one to three changes."""
    rng = random.Random(seed)
    choices = MUTATIONS + [change_json] * 8 * (data.lstrip()[:1] in (b"{", b"["))
    for _ in range(rounds * SCALE):
        mutant = data
        for _ in range(rng.choice((1, 1, 2, 3))):
            mutant = rng.choice(choices)(mutant, rng)
        yield mutant


def fuzz(path, read, rounds=30, seed=0, *, pack=bytes, content=None):
    """Write mutants over the good file at `path`, call `read()` on each, and count how many were read and refused.

    `read` may assert what must hold of the data. For a file in a container, `content` is the part to damage, and
    `pack` makes the whole file from it.
    """
    good, outcomes = path.read_bytes(), Counter()
    read()
    for mutant in mutants(good if content is None else content, rounds, seed):
        path.write_bytes(pack(mutant))
        try:
            with _no_hang(), warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)  # NumPy's overflows would reach the terminal.
                read()
            outcomes["read"] += 1
        except FovealError as error:
            assert len(str(error).encode()) < 2000, f"{str(error)[:300]}... is too long a message"  # noqa: PT017
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"The damaged file is left at {path}. It starts {mutant[:1000]!r}")
            raise
    path.write_bytes(good)
    return outcomes


@contextmanager
def _no_hang():
    if not hasattr(signal, "setitimer"):  # Windows.
        yield
        return

    def stop(*_):
        raise AssertionError(f"The reader was still at work after {HANG_SECONDS} s.")

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
