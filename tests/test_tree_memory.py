import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import randomised
from torch.testing import assert_close

from foveal.errors import ModelError
from foveal.nn import TreeCrossAttention, TreeMemory

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def layer(branching=2, dim=16, **options):
    return randomised(TreeCrossAttention(dim, 2, branching, **options))


@pytest.mark.parametrize("first_masked", [0, 11, 999])
@pytest.mark.parametrize("branching", [2, 3, 8, 100])
def test_appending_equals_building_anew(branching, first_masked):
    tree, context, queries = layer(branching), torch.randn(2, 150, 16), torch.randn(2, 20, 16)
    real, draw = (torch.rand(2, 150) < 0.6) | (torch.arange(150) < first_masked), random.Random(branching)
    memory, end = tree.build(context[:, :0]), 0
    while end < 150:
        start, end = end, min(150, end + (1 if end < 18 else draw.choice([0, 1, 2, 9, 40])))
        mask = real[:, start:end]
        memory = tree.append(memory, context[:, start:end], None if mask.all() else mask)
        assert len(memory) == end
        assert_close(tree(queries, memory), tree(queries, tree.build(context[:, :end], real[:, :end])), **CLOSE)


def test_every_memory_on_the_way_stays_as_it_was():
    tree, queries, draw = layer(), torch.randn(1, 9, 16), random.Random(0)
    contexts = [torch.randn(1, 13, 16)]
    memories = [tree.build(contexts[0])]
    for _ in range(40):
        index, tokens = draw.randrange(len(memories)), torch.randn(1, draw.randint(1, 5), 16)
        memories.append(tree.append(memories[index], tokens))
        contexts.append(torch.cat([contexts[index], tokens], 1))
        index = draw.randrange(len(memories))
        assert_close(tree(queries, memories[index]), tree(queries, contexts[index]), **CLOSE)


def test_an_append_computes_and_copies_only_the_right_edge():
    tree, rows = layer(), []
    memory = tree.build(torch.randn(1, 4095, 16))
    tree.kv.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    grown = tree.append(memory, torch.randn(1, 1, 16))
    assert rows == [2] * 12
    assert grown._tree.table is memory._tree.table


def test_backward_passes_through_queries_that_were_asked_between_appends():
    tree, context, queries, grads = layer(), torch.randn(1, 12, 16), torch.randn(1, 3, 16), []
    appended, anew = tree.build(context[:, :8]), [tree.build(context[:, :end]) for end in (9, 10, 11, 12)]
    with torch.enable_grad():
        outs = []
        for token in context[:, 8:].split(1, 1):
            appended = tree.append(appended, token)
            outs.append(tree(queries, appended))
        for each in (outs, [tree(queries, memory) for memory in anew]):
            grads.append(torch.autograd.grad(torch.stack(each).square().sum(), tree.q.weight))
    assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_a_memory_from_any_mode_can_be_appended_to_in_any_other():
    tree, context, queries = layer(), torch.randn(1, 10, 16), torch.randn(1, 3, 16)
    for first in (torch.inference_mode, torch.enable_grad):
        for second in (torch.inference_mode, torch.enable_grad):
            with first():
                memory = tree.build(context[:, :8])
            with second():
                assert_close(tree(queries, tree.append(memory, context[:, 8:])), tree(queries, context), **CLOSE)
                assert_close(tree(queries, memory), tree(queries, context[:, :8]), **CLOSE)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("length", [0, 1, 27, 31])
@pytest.mark.parametrize("kind", ["sequence", "masked", "k-d", "distances"])
def test_a_saved_memory_gives_the_same_answers(tmp_path, kind, length, mmap):
    tree, queries = layer(3, distance_bias=kind == "distances"), torch.randn(2, 5, 16)
    mask = None if kind == "sequence" else torch.rand(2, length) < 0.8
    coords = torch.randn(2, length, 2) if kind in ("k-d", "distances") else None
    where = {"coords": torch.randn(2, 5, 2)} if kind == "distances" else {}
    memory = tree.build(torch.randn(2, length, 16), mask, coords)
    memory.save(tmp_path / "memory")
    saved = (tmp_path / "memory").read_bytes()
    for other in (TreeMemory.load(tmp_path / "memory", mmap=mmap), memory.to("cpu")):
        assert_close(tree(queries, other, **where), tree(queries, memory, **where))
        assert_close(tree.attention_maps(queries, other, **where), tree.attention_maps(queries, memory, **where))
        if coords is None:
            assert_close(*(tree(queries, tree.append(x, queries[:, :1])) for x in (other, memory)))
    assert (tmp_path / "memory").read_bytes() == saved


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("mmap", [False, True])
def test_only_a_mapped_table_lies_in_its_file(tmp_path, mmap):
    tree, path, queries = layer(aggregation="mean"), tmp_path / "memory", torch.randn(1, 4, 16)
    built = tree.build(torch.randn(1, 20_000, 16))
    built.save(path)
    memory = TreeMemory.load(path, mmap=mmap)
    spans = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line
    ]
    assert any(int(low, 16) <= memory._tree.table.data_ptr() < int(high, 16) for low, high in spans) == mmap
    memory.save(path)
    assert_close(tree(queries, memory), tree(queries, built))


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors, facts: facts.update(length="900"),
        lambda tensors, facts: facts.update(length="5"),
        lambda tensors, facts: facts.update(length="-1"),
        lambda tensors, facts: facts.update(branching="1"),
        lambda tensors, facts: facts.update(branching="two"),
        lambda tensors, facts: facts.pop("format"),
        lambda tensors, facts: tensors.pop("table"),
        lambda tensors, facts: tensors.pop("order"),
        lambda tensors, facts: tensors.update(order=tensors["order"] + 1),
        lambda tensors, facts: tensors.update(valid=tensors["valid"].float()),
        lambda tensors, facts: tensors.update(table=tensors["table"][:, 1:].clone()),
    ],
)
def test_an_edited_file_is_refused(tmp_path, damage):
    path = tmp_path / "memory"
    layer().build(torch.randn(1, 20, 16), torch.rand(1, 20) < 0.9, torch.randn(1, 20, 2)).save(path)
    with safetensors.safe_open(path, "pt") as file:
        facts = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    damage(tensors, facts)
    safetensors.torch.save_file(tensors, path, facts)
    with pytest.raises(ModelError, match=f"Cannot read .*{path.name}"):
        TreeMemory.load(path)


def test_a_missing_cut_or_unwritable_file_is_named(tmp_path):
    memory, path = layer().build(torch.randn(1, 20, 16)), tmp_path / "memory"
    with pytest.raises(ModelError, match="Cannot read"):
        TreeMemory.load(path)
    memory.save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match="Cannot read"):
        TreeMemory.load(path, mmap=True)
    with pytest.raises(ModelError, match="Cannot write"):
        memory.save(path / "below")
