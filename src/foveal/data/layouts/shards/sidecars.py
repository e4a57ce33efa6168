"""What the files beside the shards say: how many samples each holds, and what the classes are called."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from foveal.data.io.structured import parse_json
from foveal.data.io.text import decode, read_text
from foveal.data.layouts.common import as_whole, clean
from foveal.data.layouts.shards.streams import Download, base_name, is_url, redacted
from foveal.data.layouts.tree import parts_of
from foveal.data.split_names import split_named
from foveal.errors import DatasetError

MAX_NAMES = 1_000_000

_INDEXES = "_info.json", "sizes.json", "info.json", "shardindex.json", "index.json"
_ASKED_OF_SERVERS = 2  # Of those, since each miss is a request.
_CLASS_FILES = "classnames.txt", "classes.txt"
_MAX_BYTES = 64 * 2**20
_MALFORMED = ValueError, TypeError, LookupError, AttributeError  # DatasetError is a ValueError.


def indexed_count(shards: Sequence[str]) -> int | None:
    """The samples in all of these shards, if an index has each. One that cannot be understood is passed over."""
    counts_in, total = cache(_counts_in), 0
    for address in shards:
        count = counts_in(_folder_of(address)).get(base_name(address))
        if count is None and not is_url(address):
            with suppress(*_MALFORMED):  # img2dataset's.
                count = _json(address.removesuffix(".tar") + "_stats.json")["successes"]
        if not re.fullmatch(r"[0-9]{1,12}", count := as_whole(str(count))):
            return None
        total += int(count)
    return total or None


def _counts_in(folder: str) -> dict[str, Any]:
    for name in _INDEXES[: _ASKED_OF_SERVERS if is_url(folder) else None]:
        with suppress(*_MALFORMED):
            index = _json(f"{folder}/{name}")
            if "splits" in index:  # timm's.
                lists = ((split["filenames"], split["shard_lengths"]) for split in index["splits"].values())
                pairs = [pair for files, counts in lists for pair in zip(files, counts, strict=True)]
            elif "shardlist" in index:  # That of wids.
                pairs = [(shard["url"], shard["nsamples"]) for shard in index["shardlist"]]
            else:  # open_clip's.
                pairs = list(index.items())
            return {parts_of(redacted(file))[-1]: count for file, count in pairs}
    return {}


def _json(address: str) -> Any:
    return parse_json(redacted(address), _text(address), "{}")


def _text(address: str) -> str:
    if not is_url(address):
        return read_text(Path(address), limit=_MAX_BYTES) if os.path.isfile(address) else ""
    with closing(Download(address)) as download:
        if len(raw := download.read(_MAX_BYTES + 1)) > _MAX_BYTES:
            raise DatasetError(f"{redacted(address)} is over the limit of {_MAX_BYTES >> 20} MiB. Give a smaller one.")
    return decode(raw, redacted(address))


def _folder_of(address: str) -> str:
    return os.path.dirname(address.partition("?")[0] if is_url(address) else os.path.abspath(address))


def class_names_beside(shard: str) -> tuple[str, ...]:
    """From a file in the shard's folder, or above it if that is the folder of a split. Empty if there is none."""
    folder = _folder_of(shard)
    places = [folder, _folder_of(folder)] if split_named(os.path.basename(folder)) else [folder]
    for address in (f"{place}/{name}" for place in places for name in _CLASS_FILES):
        with suppress(DatasetError) if is_url(address) else nullcontext():
            if (text := _text(address)).strip() and not text.lstrip().startswith("<"):  # A server's page for anything.
                break
    else:
        return ()
    return _names(text, address)


def read_class_names(file: str) -> tuple[str, ...]:
    return _names(_text(file) if is_url(file) else read_text(Path(file).expanduser(), limit=_MAX_BYTES), file)


def _names(text: str, address: str) -> tuple[str, ...]:
    """The first line names class 0. Classes that share a name, as two of ImageNet's do, get their numbers added."""
    uses = Counter(names := [clean(line) for line in text.rstrip().split("\n", MAX_NAMES)])
    if "" in uses or len(names) > MAX_NAMES:
        cause = "has an empty line" if "" in uses else f"is over the limit of {MAX_NAMES:,} classes"
        raise DatasetError(f"{redacted(address)} {cause}. Write one class on each line, with class 0 on the first.")
    return tuple(name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names))
