"""The ListOps generator, against a parser and a generator that work one node at a time."""

import random
import statistics
from collections import Counter

import pytest
from scipy.stats import chisquare, ks_2samp

from foveal.data.layouts.texts import write_listops
from foveal.errors import ConfigError, DatasetError

RULES = {"[MIN": min, "[MAX": max, "[MED": lambda xs: int(statistics.median(xs)), "[SM": lambda xs: sum(xs) % 10}


def rows(folder, split="train"):
    header, *lines = (folder / f"basic_{split}.tsv").read_text().splitlines()
    assert header == "Source\tTarget"
    return [tuple(line.split("\t")) for line in lines]


def symbols(source):
    return [symbol for symbol in source.split() if symbol not in "()"]


def parse(source):
    stack = [[]]
    for symbol in symbols(source):
        if symbol in RULES:
            stack.append([symbol])
        else:
            node = stack.pop() if symbol == "]" else int(symbol)
            stack[-1].append(node)
    [[tree]] = stack
    return tree


def evaluate(tree):
    return tree if isinstance(tree, int) else RULES[tree[0]]([evaluate(node) for node in tree[1:]])


def spell(tree):
    if isinstance(tree, int):
        return str(tree)
    text = tree[0]
    for part in [*map(spell, tree[1:]), "]"]:
        text = f"( {text} {part} )"
    return text


def depth(tree):
    return 1 if isinstance(tree, int) else 1 + max(map(depth, tree[1:]))


def drawn_length(rng, level=1):
    if level == 10 or rng.random() >= 0.25:
        return 1
    return 2 + sum(drawn_length(rng, level + 1) for _ in range(rng.randint(2, 10)))


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    return rows(write_listops(tmp_path_factory.mktemp("listops"), train=300, val=0, test=0))


def test_answers_and_brackets_are_right(long_rows):
    assert spell(["[MAX", 2, 9]) == "( ( ( [MAX 2 ) 9 ) ] )"
    assert len(long_rows) == 300
    for source, answer in long_rows:
        tree = parse(source)
        assert (spell(tree), str(evaluate(tree))) == (source, answer)
        assert 500 < len(symbols(source)) < 2000
        assert depth(tree) <= 10


def test_the_distribution_is_that_of_the_definition(long_rows):
    rng = random.Random(0)
    lengths = [length for _ in range(6000) if 500 < (length := drawn_length(rng)) < 2000]
    assert ks_2samp(lengths, [len(symbols(source)) for source, _ in long_rows]).pvalue > 0.01
    counts = Counter(symbol for source, _ in long_rows for symbol in symbols(source))
    assert chisquare([counts[name] for name in RULES]).pvalue > 0.001
    assert chisquare([counts[digit] for digit in "0123456789"]).pvalue > 0.001


def test_short_trees_are_never_repeated_and_the_bounds_are_strict(tmp_path):
    write_listops(tmp_path, train=60, val=60, test=60, min_length=3, max_length=5)
    found = [row for split in ("train", "val", "test") for row in rows(tmp_path, split)]
    assert len(set(found)) == 180
    assert all(len(symbols(source)) == 4 and evaluate(parse(source)) == int(answer) for source, answer in found)


def test_a_split_depends_on_the_seed_alone(tmp_path):
    calls = []
    small = write_listops(tmp_path / "a", train=3, val=2, test=1, advance=lambda: calls.append(1))
    large = write_listops(tmp_path / "b", train=5, val=4, test=0)
    other = write_listops(tmp_path / "c", train=3, val=0, test=0, seed=1)
    assert (rows(small), rows(small, "val")) == (rows(large)[:3], rows(large, "val")[:2])
    assert not set(rows(small)) & set(rows(other))
    assert len(calls) == 6


def test_files_are_replaced_only_on_request_and_only_when_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("foveal.data.layouts.texts.listops._PATIENCE", 10)
    before = rows(write_listops(tmp_path, train=2, val=1, test=1))
    with pytest.raises(ConfigError, match="--overwrite"):
        write_listops(tmp_path, train=2)
    with pytest.raises(ConfigError, match="too rare: after 10,"):
        write_listops(tmp_path, train=11, val=0, test=0, min_length=0, max_length=2, overwrite=True)
    assert rows(tmp_path) == before
    write_listops(tmp_path, train=1, val=0, test=0, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["basic_train.tsv"]


@pytest.mark.parametrize(
    "options", [{"train": -1}, {"seed": -1}, {"val": 0.5}, {"max_length": 501}, {"train": 0, "val": 0, "test": 0}]
)
def test_impossible_requests_are_refused(tmp_path, options):
    with pytest.raises(ConfigError):
        write_listops(tmp_path, **options)


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DatasetError, match="Cannot write"):
        write_listops(tmp_path / "file")
