import json
import pickle
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from conftest import write_stripes
from tiny_shards import captioned, classed, serving, square, write_shard, write_shards

from foveal.data.layouts.shards import archive, is_shards, preview, streams
from foveal.data.layouts.shards.archive import read_shard
from foveal.data.layouts.shards.finding import find_shards, shards_name, split_shards
from foveal.data.layouts.shards.labels import Labels, Unusable, detect_labels
from foveal.data.layouts.shards.order import Reader, Windows, pieces
from foveal.data.layouts.shards.preview import HoldOut, preview_shards
from foveal.data.layouts.shards.sidecars import indexed_count, read_class_names
from foveal.errors import DatasetError


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(streams, "WAITS", (0, 0, 0))


def keys(records):
    return [int(record.key[-5:]) for record in records]


def reader(shards, number=0, readers=1, place=(0, 0, []), held=HoldOut()):  # noqa: B008
    return Reader(shards, held, reader=number, readers=readers, seed=0, place=place)


@pytest.mark.parametrize("form", ["USTAR_FORMAT", "GNU_FORMAT", "PAX_FORMAT"])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_samples_come_as_written_from_any_of_their_places(tmp_path, form, name):
    folder = "é.x/" + "long/" * 25
    shard = write_shard(tmp_path / name, range(5), lambda n: {"__key__": f"{folder}{n:05}", **classed(n)}, format=form)
    found = list(read_shard(shard))
    assert [(x.key, x.image.read(), x.fields) for x in found] == [
        (f"{folder}{n:05}", square(n), {"cls": b"%d" % (n % 4)}) for n in range(5)
    ]
    assert list(read_shard(shard, found[2].end)) == found[3:]


def test_joined_archives_are_one_and_other_members_are_never_opened(tmp_path):
    def fields(n):
        return {"pyd": pickle.dumps(n), "depth.png": b"no image", "jpg": square(n + 1), **classed(n)}

    parts = write_shards(tmp_path, "part", [2, 3], fields)
    (tmp_path / "all.tar").write_bytes(b"".join(Path(part).read_bytes() for part in parts))
    found = [(x.image.name, list(x.fields)) for x in read_shard(str(tmp_path / "all.tar"))]
    assert found == [(f"{n:05}.jpg", ["cls"]) for n in range(5)]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_a_cut_anywhere_is_a_fault_and_never_a_short_shard(tmp_path, name):
    shard = Path(write_shard(tmp_path / name, range(3)))
    whole = shard.read_bytes()
    for length in range(0, len(whole.rstrip(b"\0")), 128):
        shard.write_bytes(whole[:length])
        *good, last = read_shard(str(shard))
        assert last.fault, length
        assert [x.image.read() for x in good] == [square(n) for n in range(len(good))]
    assert "cut short" in last.fault
    assert name.endswith("gz") or "00002.png" in last.fault


def test_damage_and_oversized_members_are_named(tmp_path, monkeypatch):
    shard = Path(write_shard(tmp_path / "a.tar", range(3)))
    second = next(read_shard(str(shard))).end
    monkeypatch.setattr(archive, "MAX_IMAGE_BYTES", 10)
    assert all(".png is over the limit" in x.fault and not x.image for x in read_shard(str(shard)))
    shard.write_bytes(shard.read_bytes()[:second] + b"x" * 9000)
    assert "damaged, at or after 00000.png" in list(read_shard(str(shard)))[-1].fault
    shard.write_bytes(b"<html>" * 200)
    assert "not a tar file" in next(read_shard(str(shard))).fault


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_download_goes_on_after_errors_and_broken_connections(tmp_path, ranges, name):
    write_shard(tmp_path / name, range(30))
    with serving(tmp_path) as server:
        server.ranges, server.faults = ranges, [503, "cut", 429]
        assert [x.image.read() for x in read_shard(f"{server.url}/{name}")] == list(map(square, range(30)))
    assert len(server.asked) == 4
    assert name.endswith("gz") or (server.asked[-1][1] > 4000) == ranges


def test_a_lasting_http_error_names_the_shard_but_no_secret(tmp_path):
    write_shard(tmp_path / "a.tar", range(2))
    with serving(tmp_path) as server:
        with pytest.raises(DatasetError, match=r"/b\.tar: the server answers 404") as error:
            list(read_shard(f"{server.url}/b.tar?token=secret"))
        assert "secret" not in str(error.value)
        assert len(server.asked) == 1
        server.faults = [500] * 9
        with pytest.raises(DatasetError, match=r"a\.tar in 4 tries: the server answers 500"):
            list(read_shard(f"{server.url}/a.tar"))


def test_patterns_and_folders_give_splits(tmp_path):
    train, val = write_shards(tmp_path, "birds-train", [1, 1, 1]), write_shards(tmp_path, "birds-validation", [1])
    for source in (tmp_path, tmp_path / "*.tar", f"{tmp_path}/birds-train-{{00..02}}.tar::{val[0]}"):
        assert is_shards(source)
        assert split_shards(source) == {"train": train, "val": val}
    assert split_shards(tmp_path, test=train[1]) == {"train": train[::2], "val": val, "test": [train[1]]}
    assert find_shards(f"{tmp_path}/birds-{{train,validation}}-00.tar") == [train[0], *val]
    assert find_shards("https://host/{9..10}.tar?a=1") == ["https://host/9.tar?a=1", "https://host/10.tar?a=1"]
    nested = {
        split: [write_shard(tmp_path / "test" / "x" / split / "part" / "0.tar", [0])] for split in ("train", "test")
    }
    assert split_shards(tmp_path / "test" / "x") == nested
    assert split_shards(nested["test"][0]) == {"train": nested["test"]}
    assert shards_name("https://host/birds/train-{00..31}.tar?a=1") == shards_name(train[0]) == "birds"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pipe:cat a.tar", "runs no command"),
        ("s3://bucket/a.tar", "cannot read s3://"),
        ("https://host/*.tar", "Use braces"),
        ("absent-{0..3}.tar", r"absent-0\.tar does not exist"),
        ("absent/*.tar", "matches no shard"),
        ("{0..9999}{0..9999}.tar", "over 1,000,000 shards"),
    ],
)
def test_a_source_that_cannot_be_read_says_why(source, message):
    assert is_shards(source)
    with pytest.raises(DatasetError, match=message):
        find_shards(source)


def test_ordinary_data_beside_a_tar_file_is_not_shards(tmp_path):
    photos = write_stripes(tmp_path / "photos", {"across": 2, "down": 2})
    write_shard(photos / "copy.tar", range(3))
    write_shard(tmp_path / "table" / "copy.tar", range(3))
    (tmp_path / "table" / "points.csv").write_text("x,y\n1,2\n")
    shutil.make_archive(tmp_path / "archives" / "photos", "tar", photos / "across")
    others = photos, tmp_path / "table", tmp_path / "archives", tmp_path / "absent", "a\0b", "", None, [1], b"a.tar"
    assert [data for data in others if is_shards(data)] == []


@pytest.mark.parametrize(
    "files",
    [
        {"_info.json": {"splits": {"train": {"filenames": ["a-00.tar", "a-01.tar"], "shard_lengths": [30, 12]}}}},
        {"index.json": {"shardlist": [{"url": "a-00.tar", "nsamples": 30}, {"url": "a-01.tar", "nsamples": 12}]}},
        {"_info.json": [], "sizes.json": {"a-00.tar": "30", "a-01.tar": 12, "b.tar": 5}},
        {"a-00_stats.json": {"count": 50, "successes": 30}, "a-01_stats.json": {"successes": 12}},
    ],
)
def test_indexes_give_the_count(tmp_path, files):
    shards = write_shards(tmp_path, "a", [1, 1, 1])
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert (indexed_count(shards[:2]), indexed_count(shards)) == (42, None)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_a_preview_is_bounded_and_estimates_the_rest(tmp_path, monkeypatch, suffix):
    shards = write_shards(tmp_path, "a", [150] * 4, suffix=suffix)
    for name, value in {"MAX_SAMPLES": 200, "MAX_SHARDS": 2, "MAX_KEPT": 10}.items():
        monkeypatch.setattr(preview, name, value)
    with serving(tmp_path) as server:
        for found in preview_shards(shards), preview_shards(find_shards(f"{server.url}/a-{{00..03}}{suffix}")):
            assert keys(found.samples) == [*range(100), *range(450, 550)]
            assert sum(bool(x.image.read()) for x in found.samples) == 10
            assert found.estimate == pytest.approx(600, rel=0.15)


@pytest.mark.parametrize(
    ("fields", "task", "wanted"),
    [
        (lambda n: {"cls": " 007\r\n"}, "classify", ["7"]),
        (lambda n: {"json": {"Label": 3.0, "width": 16}}, "classify", ["3"]),
        (lambda n: {"txt": "café noir".encode("utf-16")}, "classify", ["café noir"]),
        (lambda n: {"cls": 1, "txt": "a long and winding caption"}, "classify", ["1"]),
        (lambda n: {"txt": f"shoe {n}"}, "match", ["shoe 0"]),
        (lambda n: {"json": {"captions": ["a  b", "c"]}}, "match", ["a b", "c"]),
        (captioned, "match", ["a red square", "red"]),
    ],
)
def test_the_task_and_the_labels_are_recognised(tmp_path, fields, task, wanted):
    seen = list(read_shard(write_shard(tmp_path / "a.tar", range(4), fields)))
    labels, _ = detect_labels(seen, None, "a.tar")
    assert (labels.task, labels.of(seen[0])) == (task, wanted)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "not valid"),
        (b'{"label": NaN}', "missing"),
        (b'{"label": [1, 2]}', "2 labels"),
        (b'{"label": -1}', "from 0 to 1"),
    ],
)
def test_a_bad_label_says_what_is_wrong(tmp_path, content, message):
    (record,) = read_shard(write_shard(tmp_path / "a.tar", [0], lambda n: {"json": content}, encoder=False))
    with pytest.raises(Unusable, match=message):
        Labels("classify", "json", "label", ("a", "b")).of(record)


def test_captions_are_not_taken_for_classes(tmp_path):
    shard = write_shard(tmp_path / "a.tar", range(4), lambda n: {"txt": f"a dog and {n} balls lie on the grass"})
    with pytest.raises(DatasetError, match=r"have captions \(\.txt\), and this needs a label"):
        detect_labels(list(read_shard(shard)), "classify", "a.tar")


def test_class_names_keep_their_numbers(tmp_path):
    (file := tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfcrane\r\n sea  lion\r\ncrane\r\n\r\n")
    assert read_class_names(str(file)) == ("crane (0)", "sea lion", "crane (2)")
    file.write_text("a\n\nb")
    with pytest.raises(DatasetError, match="an empty line"):
        read_class_names(str(file))


@pytest.mark.parametrize(("shards", "readers"), [(1, 3), (2, 6), (3, 2), (8, 4), (7, 6)])
def test_in_a_pass_the_readers_meet_each_sample_once(tmp_path, shards, readers):
    files = write_shards(tmp_path, "a", [12] * shards)
    taken = [reader(files, number, readers).take(2 * 12 * shards // readers) for number in range(readers)]
    for part in slice(12 * shards // readers), slice(12 * shards // readers, None):
        assert sorted(key for own in taken for key in keys(own[part])) == list(range(12 * shards))
    shared = [[x for x in pieces(shards, number, readers) if x.high - x.low < readers] for number in range(readers)]
    assert max(map(len, shared)) <= (2 if shards % readers else 0)


def test_no_reader_runs_out_or_meets_what_is_held_out(tmp_path):
    assert keys(reader([write_shard(tmp_path / "one.tar", [7])], 2, 5).take(3)) == [7, 7, 7]
    shards = write_shards(tmp_path, "a", [30, 1, 29])
    held = HoldOut.of(shards, 0.3, seed=0)
    apart = keys(x for shard in shards for x in read_shard(shard) if held.holds(x))
    assert 10 < len(apart) < 26
    assert Counter(keys(reader(shards, held=held).take(2 * (60 - len(apart))))) == {
        key: 2 for key in range(60) if key not in apart
    }


def test_a_window_is_found_again_without_reading_what_came_before(tmp_path):
    write_shards(tmp_path, "a", [9, 14, 5, 11, 8, 10])
    with serving(tmp_path) as server:
        shards = find_shards(f"{server.url}/a-{{00..05}}.tar")
        options = {"rows": 3, "length": 4, "key": [0]}
        windows, places, batches = Windows(reader(shards, 1, 2), turn=0, **options), [[0, 0, []]], []
        for _ in range(20):
            batch, place = windows.take()
            batches.append(keys(batch))
            places.append(place or places[-1])
        for turn in range(19):
            server.asked.clear()
            again = Windows(reader(shards, 1, 2, places[turn]), turn=turn, **options)
            assert [keys(again.take()[0]) for _ in range(2)] == batches[turn : turn + 2]
            assert not places[turn][2] or server.asked[0][1] == places[turn][2][0][1] > 0


def test_memory_does_not_grow_with_the_samples_read(tmp_path):
    windows = Windows(reader(write_shards(tmp_path, "a", [400])), rows=4, length=5, key=[0], turn=0)
    tracemalloc.start()
    try:
        for _ in range(90):
            windows.take()
        assert tracemalloc.get_traced_memory()[1] < 100 * len(square(0))
    finally:
        tracemalloc.stop()
