"""Reading texts from tables, JSON Lines, folders and Long Range Arena's files."""

import csv
import json

import numpy as np
import pytest
from openpyxl import Workbook

from foveal.data.layouts.texts import decoded, has_texts, read_texts, tables, text_items, write_listops
from foveal.errors import ConfigError, DatasetError

AWKWARD = ['She said "no", twice;\tthen\n\nleft', "NA", "null", "# A heading", "42", '"Quoted"', "Café\u2028crème"]
ROWS = [(text, "ab"[index % 2]) for index, text in enumerate(AWKWARD)]


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def spelt(data, values):
    return (" " if data.meta.channels else "").join(decoded(values, data.meta.channels))


def found(data, split="train"):
    return [(spelt(data, item.input.values), item.label) for item in data.splits[split]]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tables_keep_every_text(tmp_path, delimiter, encoding):
    with open(path := tmp_path / "a.CSV", "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("Review", "Sentiment"), *ROWS])
    data = read_texts(path)
    assert found(data) == ROWS
    assert [item.name for item in data.splits["train"][:2]] == ["a.CSV:2", "a.CSV:5"]
    assert data.meta.columns == {"target": "Sentiment", "columns": ["Review"], "unit": "bytes"}
    assert (data.meta.channels, data.splits["train"][0].input.values.dtype) == ([], np.uint8)
    assert "--text.columns" in data.notes[0]
    assert read_texts(path, **data.meta.columns).notes == []
    assert has_texts(path)


def test_workbooks_and_json_lines_keep_every_text(tmp_path):
    book = Workbook()
    sheet = book.create_sheet()
    for row in [("Reviews of 2024",), ("text", "label"), *ROWS]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    lines = (json.dumps({"text": text, "label": label, "tags": [1]}, ensure_ascii=False) for text, label in ROWS)
    write(tmp_path / "a.jsonl", "\n".join(lines))
    for name in ("a.xlsx", "a.jsonl"):
        assert found(read_texts(tmp_path / name)) == ROWS
        assert has_texts(tmp_path / name)


@pytest.mark.parametrize(
    ("sizes", "length"),
    [([5, 90], 4096), ([10, 5000], 8192), ([9] * 200 + [16_000], 16_384), ([20_000, 70_000], 2**17)],
)
@pytest.mark.parametrize(("unit", "word"), [("bytes", "a"), ("symbols", "a ")])
def test_the_length_is_fitted_to_hold_every_text(tmp_path, sizes, length, unit, word):
    path = write(tmp_path / "a.csv", "text,label\n" + "".join(f"{word * size},x\n" for size in sizes))
    data = read_texts(path, unit=unit)
    assert (data.meta.length, [len(record.input.values) for record in data.records]) == (length, sizes)


def test_one_outlier_does_not_set_the_length(tmp_path):
    data = read_texts(write(tmp_path / "a.csv", "text,label\n" + "short,x\n" * 200 + "a" * 100_000 + ",y\n"))
    assert data.meta.length == len(data.records[-1].input.values) == 16_384
    assert "Cut 1 of 201 texts" in data.notes[-1]


def test_a_huge_cell_is_read_and_cut(tmp_path):
    path = write(tmp_path / "a.csv", 'text,label\n"' + "word,\n" * 400_000 + '",a\nshort,b\n')
    data = read_texts(path, length=8)
    assert found(data) == [("word,\nwo", "a"), ("short", "b")]
    assert "Cut 1 of 2 texts to the first 8 bytes. The longest has 2,399,999." in data.notes[-1]
    assert has_texts(path)


@pytest.mark.parametrize("texts", [['"Open', "between", 'closed"'], ['"Whole"', 'a 5" nail', '"Never closed']])
def test_stray_quotes_in_a_tsv_are_text(tmp_path, texts):
    path = write(tmp_path / "a.tsv", "label\tsentence\n" + "".join(f"1\t{text}\n" for text in texts))
    assert found(read_texts(path)) == [(text, "1") for text in texts]


def test_gaps_are_left_out_of_training_but_not_of_prediction(tmp_path):
    path = write(tmp_path / "a.csv", "text,label,split\none,1.0,test\n,0,train\nthree,NA,train\n\nfour,-,dev\n")
    data = read_texts(path)
    assert (list(data.splits), found(data, "val"), found(data, "test")) == (
        ["val", "test"],
        [("four", "-")],
        [("one", "1")],
    )
    assert "an empty text: a.csv:3" in data.notes[1]
    assert "a.csv:4" in data.notes[2]
    assert found(read_texts(path, labelled=False)) == [("one", "1"), ("", "0"), ("three", ""), ("four", "-")]
    bare = write(tmp_path / "b.csv", "text\nyes, and\n\nno\n\n")
    assert found(read_texts(bare, labelled=False, **data.meta.columns)) == [
        ("yes, and", ""),
        ("", ""),
        ("no", ""),
    ]


def test_a_folder_of_splits_shares_its_symbols(tmp_path):
    write(tmp_path / "set/train.csv", "premise,hypothesis,label\nb  a,c,x\n")
    write(tmp_path / "set/dev.jsonl", '{"hypothesis": "a", "premise": "d e f", "label": true}')
    write(tmp_path / "set/test.csv", "premise,hypothesis\nz,z\n")
    write(tmp_path / "set/._train.csv", "\0")
    data = read_texts(tmp_path, unit="symbols", length=2)
    assert data.meta.channels == ["a", "b", "c", "d", "e"]
    items = [(item.input.values.tolist(), item.input.second.tolist(), item.label) for [item] in data.splits.values()]
    assert items == [([1, 0], [2], "x"), ([3, 4], [0], "true")]
    assert any("test.csv, which has no column 'label'" in note for note in data.notes)
    assert has_texts(tmp_path)


def test_class_folders_as_imdb_has_them(tmp_path):
    for name in ("train/pos/1.txt", "train/neg/2.TXT", "train/unsup/3.txt", "train/urls.txt", "test/pos/4.txt"):
        write(tmp_path / name, f"Cafe\u0301\r\nnumber {name[-5]}\r\n")
    write(tmp_path / "train/neg/bad.txt", "\0\0\0")
    data = read_texts(tmp_path)
    assert found(data) == [("Café\nnumber 2", "neg"), ("Café\nnumber 1", "pos")]
    assert (data.splits["test"][0].name, data.skipped, data.layout) == ("test/pos/4.txt", 1, "split/class folders")
    assert "2 .txt files in no class" in data.notes[0]
    assert has_texts(tmp_path)
    assert found(read_texts(tmp_path / "train")) == found(data)
    for path in (tmp_path / "test/pos", tmp_path / "test/pos/4.txt"):
        assert found(read_texts(path, columns=["text"], labelled=False)) == [("Café\nnumber 4", "")]


def test_a_txt_file_is_a_table_only_if_it_names_its_columns(tmp_path):
    table = write(tmp_path / "a.txt", "id\ttext\n1\tone\n")
    assert found(read_texts(table, columns=["text"], labelled=False)) == [("one", "")]
    for prose in ("Text\nand more", "Review, part one\nIt was, in short, good.", "A title\nof a\nbook, text, or film"):
        for options in ({}, {"columns": ["text"], "target": "label"}):
            assert found(read_texts(write(table, prose), labelled=False, **options)) == [(prose, "")]


def test_listops_is_read_as_symbols_without_round_brackets(tmp_path):
    write_listops(tmp_path, train=20, val=2, test=2, min_length=10, max_length=80)
    rows = [line.split("\t") for line in (tmp_path / "basic_train.tsv").read_text().splitlines()[1:]]
    expected = [(" ".join(word for word in source.split() if word not in "()"), answer) for source, answer in rows]
    data = read_texts(tmp_path)
    assert (found(data), list(data.splits), data.notes) == (expected, ["train", "val", "test"], [])
    assert data.meta.channels == [*"0123456789", "[MAX", "[MED", "[MIN", "[SM", "]"]
    assert data.meta.columns == {"target": "Target", "columns": ["Source"], "unit": "symbols"}
    assert found(read_texts(tmp_path, unit="bytes")) == expected
    resaved = write(tmp_path / "a.csv", "\r\n".join(map(",".join, [("Source", "Target"), *rows])), "utf-16")
    assert found(read_texts(resaved)) == expected
    assert all(map(has_texts, (tmp_path, tmp_path / "basic_val.tsv", resaved)))
    assert found(text_items([rows[0][0]], unit="symbols", length=99)) == [(expected[0][0], "")]


def test_listops_with_other_symbols_is_not_misread():
    data = text_items(["( ( ( [MAX 12 ) 9 ) ] )", "( ( ( [FIRST 2 ) 9 ) ] )"], unit=None, length=9)
    assert found(data) == [("[MAX 12 9 ]", ""), ("[FIRST 2 9 ]", "")]


def test_retrieval_pairs_are_decoded(tmp_path, monkeypatch):
    first, second = 'Café\'s \\n\t"x"\n日本', "it's"
    for split in ("train", "eval", "test"):
        path = write(tmp_path / f"new_aan_pairs.{split}.tsv", f"1.0\tA\tB\t{first.encode()}\t{second.encode()}\n")
    data = read_texts(tmp_path)
    assert (found(data, "val"), spelt(data, data.splits["val"][0].input.second)) == ([(first, "1")], second)
    assert found(read_texts(path, **data.meta.columns)) == [(first, "1")]
    assert has_texts(tmp_path)
    for limit in ("MAX_LRA_LINE", "MAX_LRA_BYTES"):
        monkeypatch.setattr(tables, limit, 10)
        with pytest.raises(DatasetError, match="over the limit"):
            read_texts(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "words,label\na,b", "'words', 'label'. Name one with --text.columns"),
        ("a.csv", "body,abstract,label\na,b,c", r"could be 'body' or 'abstract'"),
        ("a.csv", "text,stars\na,b", "'text', 'stars'. Name one with --target"),
        ("a.csv", "text,text,label\na,b,c", "more than one column named"),
        ("a.csv", "text,label\na,b\nyes, and,c", "line 3 has 3 cells"),
        ("a.csv", 'label,text\n1,"open\n0,next', "line 2: a quote is left open"),
        ("a.csv", "text,label,split\na,b,fold1", "line 2, column 'split': 'fold1'"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', "line 2"),
        ("a.jsonl", '{"text": "a", "label": [[1]]}', "'label' holds a list"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.tsv", "1.0\tA\tB\tb'one'\tb'cut sho", "line 1 .* whole bytes literals"),
        ("a.tsv", "1.0\tA\tB\tb'one'\tb'\\x4'", "whole bytes literals"),
        ("a.tsv", "1.0\tA\tB\tb'one", "whole bytes literals"),
        ("a.tsv", "Source\tTarget\n[MAX 2 9 ]\t9\nTotal\t9", "line 3: 'Total' is not a whole ListOps"),
        ("a.xlsx", "PK\x03\x04", "damaged"),
        ("a.parquet", "PAR1", "is not Parquet"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_cause(tmp_path, name, text, message):
    has_texts(path := write(tmp_path / name, text))
    with pytest.raises(DatasetError, match=message):
        read_texts(path)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"unit": "words"}, "--text.unit"),
        ({"length": 0}, "--text.length"),
        ({"columns": ["a", "b", "c"]}, "--text.columns"),
        ({"columns": ["a"], "target": "a"}, "--target"),
    ],
)
def test_bad_arguments_name_the_flag(tmp_path, options, flag):
    with pytest.raises(ConfigError, match=flag):
        read_texts(tmp_path, **options)


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": "path,label\ncats/1.jpg,cat"},
        {"train.csv": "file,text,label\n1.jpg,A cat on a mat,cat"},
        {"train.jsonl": '{"image": "1", "text": "A cat", "label": 0}'},
        {"train.csv": "x,sequence,label\n0.5,1e-3,a"},
        {"train.tsv": "Source\tTarget\n1\t2"},
        {"Beef_TRAIN.tsv": "1\t0.5\t0.25\n2\t0.1\t0.3"},
        {"chair/1.txt": "0.1,0.2,1e-3", "table/1.txt": "0.3,0.1,0.2"},
        {"cat/1.txt": "A cat", "cat/1.jpg": "", "dog/1.txt": "A dog"},
    ],
)
def test_other_data_is_not_taken_for_texts(tmp_path, files):
    paths = [write(tmp_path / name, text) for name, text in files.items()]
    assert not any(map(has_texts, [tmp_path, *paths, tmp_path / "absent.csv", "\0"]))


def test_texts_in_memory():
    data = text_items([("e\u0301\r\n日", ""), ("\ud83d", "b")], unit="bytes", length=5)
    first, second = data.splits["train"]
    assert (first.name, decoded(first.input.values, []), len(first.input.second)) == (
        "0",
        ["é", "", "\n", "\ufffd", "\ufffd"],
        0,
    )
    assert decoded(second.input.values, []) == ["\ufffd", "", ""]
    for count, dtype in ((256, np.uint8), (257, np.uint16)):
        data = text_items([text := " ".join(map(str, range(count)))], unit="symbols", length=999)
        assert (found(data), data.splits["train"][0].input.values.dtype) == ([(text, "")], dtype)
    with pytest.raises(DatasetError, match="Text 1"):
        text_items(["a", ("b", "c")], unit="bytes", length=5)


def test_one_hot_columns_name_the_classes(tmp_path):
    path = write(tmp_path / "a.csv", "checked,text,label_news,label_sport\n1,Vote,1,0\n1,Goal,0,1\n0,Race,0,1\n")
    data = read_texts(path)
    assert has_texts(path)
    assert found(data) == [("Vote", "news"), ("Goal", "sport"), ("Race", "sport")]
    assert found(read_texts(path, **data.meta.columns)) == found(data)
    several = read_texts(write(path, "text,news,sport\nVote,1,0\nGoal,1,1\nRain,0,0\n"))
    assert found(several) == [("Vote", "news"), ("Goal", "news;sport"), ("Rain", "(none)")]


@pytest.mark.parametrize(("negative", "splits"), [("0", ["train"]), ("-1", ["train", "test"])])
def test_a_test_split_with_hidden_labels_is_left_out(tmp_path, negative, splits):
    write(tmp_path / "train.csv", f"text,label\nGood,1\nBad,{negative}\n")
    write(tmp_path / "test.csv", "text,label\nFine,-1\n")
    assert list(read_texts(tmp_path).splits) == splits


def test_a_whole_number_is_one_class_however_it_is_written(tmp_path):
    data = read_texts(write(tmp_path / "a.csv", "text,label\na,1\nb,1E+00\nc,１\nd,1E3\n"))
    assert [label for _, label in found(data)] == ["1", "1", "1", "1E3"]
