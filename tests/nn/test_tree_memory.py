import copy
import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import randomised
from fuzzing import fuzz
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


def test_backward_passes_through_queries_of_a_memory_and_of_the_one_it_grew_from():
    tree, context, queries = layer(), torch.randn(1, 12, 16), torch.randn(1, 3, 16)
    old = tree.build(context[:, :9])
    pairs = (tree.append(old, context[:, 9:]), old), (tree.build(context), tree.build(context[:, :9]))
    with torch.enable_grad():
        losses = [sum(tree(queries, memory).square().sum() for memory in pair) for pair in pairs]
        assert_close(*(torch.autograd.grad(loss, tree.q.weight) for loss in losses), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_and_its_original_grow_apart(copied):
    tree, context, queries = layer(), torch.randn(1, 12, 16), torch.randn(1, 3, 16)
    old = tree.build(context[:, :9])
    grown, twin = tree.append(old, context[:, 9:]), copied(old)
    others = tree.append(old, queries), tree.append(twin, -queries)
    contexts = (
        context[:, :9],
        context[:, :9],
        context,
        *(torch.cat([context[:, :9], x], 1) for x in (queries, -queries)),
    )
    for memory, tokens in zip((old, twin, grown, *others), contexts, strict=True):
        assert_close(tree(queries, memory), tree(queries, tokens), **CLOSE)


def test_a_table_that_another_thread_is_reading_never_changes():
    tree, tokens = layer(), torch.randn(1, 2, 16)
    old = tree.build(torch.randn(1, 9, 16))
    memory = tree.append(old, tokens)
    with ThreadPoolExecutor(1) as pool:
        table = pool.submit(memory._current).result().table
        before = table.clone()
        tree(tokens, old), tree.append(old, -tokens), tree.append(memory, tokens)
    assert torch.equal(table, before)


def test_threads_query_and_append_to_the_same_memories():
    tree, queries, context = layer(aggregation="mean"), torch.randn(1, 64, 16), torch.randn(1, 40, 16)
    known = [(tree.build(context), context)]

    @torch.no_grad()
    def work(seed):
        draw = random.Random(seed)
        for _ in range(25):
            (memory, context), tokens = draw.choice(known[-4:]), torch.full((1, 1, 16), draw.gauss(0, 3))
            known.append((tree.append(memory, tokens), torch.cat([context, tokens], 1)))
            memory, context = draw.choice(known[-8:])
            assert_close(tree.full(queries, memory), tree.full(queries, context), **CLOSE)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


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
        line.split()[0].split("-")
        for line in Path("/proc/self/maps").read_text(encoding="utf-8").splitlines()
        if str(path) in line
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
        lambda tensors, facts: facts.update(length="9" * 5000),
        lambda tensors, facts: facts.pop("length"),
        lambda tensors, facts: facts.pop("format"),
        lambda tensors, facts: tensors.update(order=tensors["order"] // 2),
        lambda tensors, facts: tensors.update(valid=(tensors["valid"].byte() * 2).view(torch.bool)),
        lambda tensors, facts: tensors.update(table=tensors["table"].to(torch.float8_e5m2)),
        lambda tensors, facts: tensors.update(table=tensors["table"][..., :0].clone()),
        lambda tensors, facts: tensors.update(boxes=tensors["table"][..., :1].clone()),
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


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("near", [False, True])
def test_a_damaged_header_gives_our_error_or_a_memory_that_works(tmp_path, near, mmap):
    tree, path, queries = layer(3, distance_bias=near), tmp_path / "memory", torch.randn(2, 5, 16)
    coords, where = (torch.randn(2, 20, 2), {"coords": torch.randn(2, 5, 2)}) if near else (None, {})
    tree.build(torch.randn(2, 20, 16), torch.rand(2, 20) < 0.9, coords).save(path)
    size = int.from_bytes(path.read_bytes()[:8], "little")
    header, numbers = path.read_bytes()[8 : 8 + size], path.read_bytes()[8 + size :]

    def read():
        memory = TreeMemory.load(path, mmap=mmap)
        tree(queries, memory, **where), tree.attention_maps(queries, memory, **where)
        if not near:
            tree(queries, tree.append(memory, queries))

    def pack(header):
        return len(header).to_bytes(8, "little") + header + numbers

    assert fuzz(path, read, 40, content=header, pack=pack)["refused"]
    path.write_bytes(pack(header + b" "))  # Every tensor now lies at an odd address.
    read()


@pytest.mark.parametrize("shape", [[0, 2**62, 2**62], [0, 2**63, 2], [2**62, 2, 0], [0, 2**38, 2]])
def test_sizes_that_take_no_room_in_the_file_take_none_in_memory(tmp_path, shape):
    facts = {"format": "foveal tree memory 1", "length": str(2**38), "branching": str(2**38)}
    table = {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}
    header = json.dumps({"__metadata__": facts, "table": table}).encode()
    (tmp_path / "memory").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ModelError, match="Cannot read"):
        TreeMemory.load(tmp_path / "memory")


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
