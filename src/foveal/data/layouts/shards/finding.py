"""Which shards a path, a pattern or a web address stands for, and which split each belongs to."""

import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, product, takewhile
from pathlib import Path

from foveal.data.dataset import SPLITS
from foveal.data.io.files import holds_images, is_hidden, walk
from foveal.data.layouts.shards.archive import read_shard
from foveal.data.layouts.shards.streams import is_url, redacted
from foveal.data.split_names import split_named, splits_in
from foveal.errors import DatasetError
from foveal.text import format_names

MAX_SHARDS = 1_000_000
_SUFFIXES = ".tar", ".tar.gz", ".tgz"
_BESIDE = "", ".json", ".parquet", ".txt", ".md", ".idx", ".index", ".yaml", ".yml", ".log", ".py", ".sh", ".sha256"
_MAX_FOLDERS = 64


def is_shards(data: object) -> bool:
    """A folder counts only if it holds no other data, and its first tar file begins with a labelled image."""
    try:
        if not isinstance(data, str | os.PathLike):
            return False
        text = os.path.expanduser(data)
        if not os.path.isdir(text):
            patterned = not os.path.exists(text) and re.search(r"^pipe:|[{*]", text) and re.search(r"\.t(ar|gz)", text)
            return bool(patterned) or _is_tar(redacted(text))
        if not all(map(_may_lie_beside, Path(text).iterdir())) or holds_images(Path(text)):
            return False
        if not (first := next(filter(os.path.isfile, _under(text, _MAX_FOLDERS)), None)):
            return False
        with closing(read_shard(first)) as samples:
            return any(record.image and record.fields for record in islice(samples, 3))
    except (OSError, ValueError, TypeError):  # DatasetError is a ValueError.
        return False


def _is_tar(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _may_lie_beside(path: Path) -> bool:
    return _is_tar(path.name) or path.suffix.lower() in _BESIDE or is_hidden(path.name) or path.is_dir()


def _under(root: str, most_folders: int | None = None) -> Iterator[str]:
    """Links are followed, as to another disk, but to each folder only once."""
    met = set()
    for folder, entries in islice(walk(Path(root)), most_folders):
        if (real := os.path.realpath(folder)) not in met:
            met.add(real)
            yield from (str(folder / name) for name in entries.files if _is_tar(name))


def find_shards(source: str | os.PathLike[str]) -> list[str]:
    """Each once, in the order given. `::` joins several sources, as in WebDataset."""
    text = os.fspath(source)
    literal = os.path.exists(os.path.expanduser(text))
    parts = [text] if literal else [x for part in re.split(r"::(?![^\[/]*\])", text) for x in _expanded(part)]
    return list(dict.fromkeys(address for part in parts for address in _matching(part)))


def _expanded(pattern: str) -> list[str]:
    """Of {000..127} and {train,val}."""
    choices: list[list[str]] = []
    for index, piece in enumerate(re.split(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}", pattern)):
        if index % 2 and (ends := re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", piece)):
            low, high = sorted(map(int, ends.groups()))
            width = max(map(len, ends.groups())) if any(re.match(r"0\d", end) for end in ends.groups()) else 0
            choices.append([str(number).zfill(width) for number in range(low, high + 1)[: MAX_SHARDS + 1]])
        else:
            choices.append(piece.split(",") if index % 2 else [piece])
        if math.prod(map(len, choices)) > MAX_SHARDS:
            raise DatasetError(f"{redacted(pattern)} stands for over {MAX_SHARDS:,} shards. Check its braces.")
    return ["".join(parts) for parts in product(*choices)]


def _matching(part: str) -> list[str]:
    if is_url(part):
        if "*" in redacted(part):
            raise DatasetError(f"A server cannot be searched for {redacted(part)}. Use braces, as in {{000..127}}.tar.")
        return [part]
    if not os.path.exists(path := os.path.expanduser(part)) and (scheme := re.match(r"pipe:|\w{2,}://", part)):
        raise DatasetError(
            f"foveal runs no command to fetch shards, and cannot read {scheme[0]} addresses. "
            "Give files, such as those of a mounted bucket, or http(s) addresses."
        )
    if os.path.isfile(path):
        return [path]
    matches = list(_under(path)) if os.path.isdir(path) else sorted(glob.glob(path))
    found = list(filter(_is_tar, matches))
    if broken := [match for match in found if not os.path.isfile(match)]:
        raise DatasetError(f"{redacted(broken[0])} is a broken link, or no plain file. Restore it, or remove it.")
    if not found:
        problem = "matches no shard" if os.path.isdir(path) or "*" in path else "does not exist"
        raise DatasetError(f"{redacted(path)} {problem}. Give .tar files, and check any numbers in braces.")
    return found


def _split_in(name: str) -> str | None:
    """The last word that names one, as in imagenet1k-validation-03.tar."""
    return next(reversed(splits_in(name)), None)


def split_shards(
    source: str | os.PathLike[str], *, val: str | None = None, test: str | None = None
) -> dict[str, list[str]]:
    """By the names below the folder that they all share. Shards with no such name are for training."""
    given = {split: find_shards(pattern) for split, pattern in (("val", val), ("test", test)) if pattern}
    taken = {_identity(address) for shards in given.values() for address in shards}
    found = find_shards(source)
    levels = zip(*{Path(redacted(address)).parent.parts for address in found}, strict=False)
    common = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    named: dict[str | None, list[str]] = defaultdict(list)
    for address in found:
        if _identity(address) not in taken:
            named[next(filter(None, map(_split_in, Path(redacted(address)).parts[common:])), None)].append(address)
    if None in named and "train" in named:
        raise DatasetError(
            f"{redacted(os.fspath(source))} has shards that are named for training, and others of no split: "
            f"{format_names(map(redacted, named[None]), 3)}. Name those train, val or test, or give a pattern "
            "without them."
        )
    splits = {split or "train": shards for split, shards in named.items()} | given
    return {split: splits[split] for split in SPLITS if split in splits}


def _identity(address: str) -> str:
    return address if is_url(address) else os.path.abspath(address)


def shards_name(source: str | os.PathLike[str]) -> str:
    """The last part of the path that says more than a split and a number: "birds" for birds/train-{00..31}.tar."""
    text = redacted(os.fspath(source).partition("::")[0])
    path = text.partition("://")[2].partition("/")[2] if is_url(text) else os.path.abspath(os.path.expanduser(text))
    for part in reversed(Path(path).parts):
        words = re.findall(r"[^\W_]+", re.sub(r"(?i)\{.*\}|\[.*\]|\.(tar|tgz).*", "", part))
        if telling := [word for word in words if not (split_named(word) or word.isdigit() or word == "shard")]:
            return "-".join(telling)
    return "shards"
