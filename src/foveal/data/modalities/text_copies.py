"""Find texts that differ only in letter case, white space or a few words, by MinHash (Broder's bottom-k form)."""

import math
import re
from collections.abc import Sequence
from hashlib import blake2b
from zlib import crc32

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.items import Item
from foveal.data.splits import Duplicates, components, too_large
from foveal.text import composed

_SIZE, _KEYS = 32, 6  # Hashes in a signature; and of those, how many serve to find candidates.
_SIMILARITIES = 0.6, 0.8, 1.0  # A group that grows too large at one is tried again at the next.
_MIN_LARGE = 12  # A larger group, with over a hundredth of the data, is a template and not copies.
_SPARE_BITS, _MAX_WIDTH, _SAMPLE, _CHUNK = 7, 16, 500, 2**14
_EMPTY = np.iinfo(np.uint32).max
_PUNCTUATION = bytes.maketrans(b".,;:!?'\"`", b" " * 9)  # Of prose. Brackets and signs may be the meaning.
_TYPOGRAPHIC = re.compile("[‘’‚“”„«»、。]")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # In these scripts a character counts as a word.


def with_signatures(data: Dataset) -> Dataset:
    """Each record with the smallest hashes of its shingles, which are runs of words, as its `stats`."""
    symbols = data.meta.channels
    table = np.array([crc32(symbol.casefold().encode(errors="replace")) for symbol in symbols], np.uint32)

    def words(item: Item) -> np.ndarray:
        texts = [text for text in (item.values, item.second) if text is not None]
        return np.concatenate([table[text] if symbols else _hashed_words(text) for text in texts])

    sample = sorted(data.splits.get("train", ()), key=lambda record: record.digest)[:_SAMPLE]
    width = _shingle_width([words(record.input)[:_CHUNK] for record in sample])
    weights = np.random.RandomState(0).randint(2**31, size=width).astype(np.uint32) * 2 + 1

    def signature(item: Item) -> bytes:
        own = words(item)
        return np.unique(np.convolve(own, weights))[:_SIZE].tobytes() if len(own) else b""

    return data.mapped(lambda record: record._replace(stats=signature(record.input)))


def _hashed_words(utf8: np.ndarray) -> np.ndarray:
    text = utf8.tobytes().decode(errors="ignore").casefold()
    if not text.isascii():
        text = " ".join(_UNSPACED.sub(r" \g<0> ", text).split())
    return np.fromiter(map(crc32, text.encode().split()), np.uint32)


def wording(records: Sequence[Record]) -> np.ndarray:
    """For texts in bytes, hashes that letter case, white space and punctuation do not change."""

    def words(utf8: np.ndarray) -> bytes:
        text = utf8.tobytes().decode(errors="ignore")
        if not text.isascii():
            text = _TYPOGRAPHIC.sub(" ", composed(text, "NFKC"))
        return b" ".join(text.casefold().encode().translate(_PUNCTUATION).split()) or utf8.tobytes()

    texts = ((words(text) for text in (x.input.values, x.input.second) if text is not None) for x in records)
    return np.frombuffer(b"".join(blake2b(b"\xff".join(own), digest_size=8).digest() for own in texts), "<u8")


def _shingle_width(texts: list[np.ndarray]) -> int:
    """So many words that unrelated texts seldom share a shingle: two in prose, and more with few symbols."""
    counts = np.unique(np.concatenate([np.empty(0, np.uint32), *texts]), return_counts=True)[1]
    if len(counts) < 2:
        return _MAX_WIDTH
    bits = -math.log2(np.square(counts / counts.sum()).sum())
    wanted = math.log2(counts.sum() / len(texts)) + _SPARE_BITS
    return min(_MAX_WIDTH, max(2, round(wanted / bits)))


def find_copies(records: Sequence[Record]) -> Duplicates:
    """Group the records that have a signature, in near-linear time. Their order has no effect."""
    ordered = sorted((x for x in records if x.stats), key=lambda x: (x.stats, x.digest, x.label))
    if len(distinct := list({record.digest: record for record in ordered}.values())) < 2:
        return Duplicates({})
    filled = b"".join(record.stats.ljust(4 * _SIZE, b"\xff") for record in distinct)
    signatures = np.frombuffer(filled, np.uint32).reshape(-1, _SIZE)
    pairs = _candidates(signatures)
    similarity = np.concatenate([_jaccard(signatures[x]) for x in np.array_split(pairs, 1 + len(pairs) // _CHUNK)])
    labels, unsettled = [record.label for record in distinct], np.ones(len(distinct), bool)
    group: dict[str, str] = {}
    for least in _SIMILARITIES:
        component = components(pairs[(similarity >= least) & unsettled[pairs[:, 0]]], len(distinct))
        sizes, first = np.bincount(component)[component], np.unique(component, return_index=True)[1][component]
        fits = ~too_large(component, labels) & ((sizes <= max(_MIN_LARGE, len(distinct) / 100)) | (least == 1))
        group |= {distinct[at].digest: distinct[first[at]].digest for at in np.flatnonzero(fits & (sizes > 1))}
        unsettled &= ~fits
    return Duplicates(group)


def _candidates(signatures: np.ndarray) -> np.ndarray:
    """Each text with the next that shares one of its smallest hashes. The signatures are sorted."""
    keys = signatures[:, :_KEYS].ravel()
    order = keys.argsort(kind="stable")
    shared = np.flatnonzero((keys[order[1:]] == keys[order[:-1]]) & (keys[order[1:]] != _EMPTY))
    return np.column_stack([order[shared], order[shared + 1]]) // _KEYS


def _jaccard(pairs: np.ndarray) -> np.ndarray:
    """For `(n, 2, size)` signatures, the fraction of each pair's smallest hashes that are in both."""
    merged = np.sort(pairs.reshape(-1, 2 * _SIZE))
    repeated = np.diff(merged, prepend=_EMPTY) == 0
    counted = ((~repeated).cumsum(1) <= _SIZE) & (merged != _EMPTY)
    return (repeated & counted).sum(1) / (~repeated & counted).sum(1)
