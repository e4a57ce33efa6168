"""Texts that were copied with small changes stay on one side of the validation split."""

import csv

import numpy as np
import pytest

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.job import Job
from foveal.data.layouts.texts import read_texts
from foveal.data.modalities.texts import Texts

WORDS = [f"word{number}" for number in range(2000)]


def split(texts, folder, unit="bytes", **options):
    with open(path := folder / "a.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((text, "ab"[at % 2]) for at, text in enumerate(texts))])
    job = Job(path, TrainConfig(), Console(quiet=True), **options)
    return Texts.split(Texts.inspect(read_texts(path, unit=unit), job), job)


def originals(records, count):
    return {(int(record.name.rpartition(":")[2]) - 2) % count for record in records}


@pytest.mark.parametrize(
    ("unit", "words", "space"),
    [("bytes", WORDS, " "), ("symbols", WORDS, " "), ("bytes", [chr(0x4E00 + n) for n in range(2000)], "")],
    ids=["bytes", "symbols", "chinese"],
)
def test_changed_copies_stay_together(tmp_path, unit, words, space):
    texts = np.random.default_rng(0).choice(words, (60, 50)).tolist()
    copies = [space.join(x) for x in texts] + ["  ".join(x).upper() for x in texts]
    copies += [space.join([*x[:10], words[0], *x[11:30], *x[31:], words[1]]) for x in texts]
    data = split(copies, tmp_path, unit)
    assert len(originals(data.splits["val"], 60)) == len(data.splits["val"]) / 3 > 4


@pytest.mark.parametrize(("symbols", "length"), [(2000, 8), (2000, 500), (15, 1000), (4, 200)])
def test_unrelated_texts_are_split_as_if_only_exact_copies_counted(tmp_path, symbols, length):
    texts = list(map(" ".join, np.random.default_rng(0).choice(WORDS[:symbols], (100, length))))
    held = [originals(split(texts, tmp_path, legacy=legacy).splits["val"], 100) for legacy in (False, True)]
    assert held[0] == held[1]


def test_texts_from_one_template_can_be_validated(tmp_path):
    data = split([" ".join([*WORDS[:30], str(number)]) for number in range(100)], tmp_path)
    assert 8 <= len(data.splits["val"]) <= 20
