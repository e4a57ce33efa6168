"""Paths as shells hand them over, and users' text, which stays text in every output."""

import csv
import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from command_line import call, workplace
from rich.cells import cell_len

import foveal
from foveal.cli import output
from foveal.cli.destinations import Mirror
from foveal.cli.finding import example_from
from foveal.console import Console
from foveal.storage import hub

HOSTILE = "=SUM(A1)<script>[bold][/]{0}\x1b[2J\u202ea\tb\nc猫"
SHOWN = r"=SUM(A1)<script>[bold][/]{0}\x1b[2J\u202ea\tb\nc猫"
STEERING = re.compile("[\x00-\x08\x0b-\x1f\u202e]")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return workplace(tmp_path_factory.mktemp("names"))


@pytest.fixture
def cli(root, capsys, monkeypatch):
    monkeypatch.chdir(root)
    return partial(call, capsys)


def cells(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [cell for row in csv.reader(file) for cell in row]


def inputs(printed):
    return [Path(line.split("\t")[0]).as_posix() for line in printed.out.splitlines()]


def copies(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("a.png", name)


def test_patterns_are_expanded_and_names_that_exist_are_not(cli):
    copies("new [1]/b.png", "new [1]/a[1].png", "new [1]/a1.png", "new [1]/deep/c.png")
    predict = partial(cli, "predict", "runs/bixt")
    assert inputs(predict("new [1]/*.png")) == ["new [1]/a1.png", "new [1]/a[1].png", "new [1]/b.png"]
    assert inputs(predict("new [1]/a[1].png")) == ["new [1]/a[1].png"]
    assert len(inputs(predict("new [1]/**"))) == 4
    assert inputs(predict("[ab].pn?")) == ["a.png"]
    assert cli("find", "new*/a*", "--example", "a.png", "--model", "runs/detect_bixt", "--json").out.count("\n") == 2


def test_stray_quotes_slashes_and_the_home_folder(cli, root, monkeypatch):
    copies("my é/a.png", "~$lock.png")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(root / "my é"))
    for given in ('my é"', "'my é'", "my é/"):
        assert inputs(cli("predict", 'runs/bixt/"', given)) == ["my é/a.png"]
    cli("predict", "runs/bixt", "~/*.png", "~$lock.png", "--out=~/all.jsonl")
    assert len((root / "my é" / "all.jsonl").read_bytes().splitlines()) == 2
    assert example_from(r"C:\photos\a.jpg:1,2,3,4") == foveal.Example(r"C:\photos\a.jpg", [1, 2, 3, 4])


def test_a_query_may_have_spaces_for_its_commas(cli):
    words = ["x=1100", "y=3200", "soil=sand", "depth=0.5"]
    assert cli("predict", "runs/regress", *words).out == cli("predict", "runs/regress", ",".join(words)).out
    assert cli("predict", "runs/regress", ",".join(words), ",".join(words)).out.count("\n") == 2


def test_init_takes_a_name_on_the_hub(cli, root, monkeypatch):
    monkeypatch.setattr(hub, "_downloaded", lambda name, _: root / "runs" / name.partition("/")[2])
    assert "from owner/bixt" in cli("train", "photos", "--init", "owner/bixt", "--epochs", 1, "--out", "more").err


@pytest.mark.parametrize(
    ("model", "source", "columns"),
    [
        ("bixt", "a.png", 5),
        ("clouds", "clouds", 5),
        ("series", "waves", 5),
        ("text", "texts.csv", 5),
        ("activity", "activity.csv", 4),
        ("segment", "a.png", 3),
        ("parts", "parts/test", 3),
    ],
)
def test_class_names_stay_text(cli, monkeypatch, model, source, columns):
    predictor = foveal.load(f"runs/{model}", device="cpu")
    predictor.classes[:] = [f"{HOSTILE}{index}" for index in range(len(predictor.classes))]
    monkeypatch.setattr(f"{foveal.load.__module__}.load", lambda *_: predictor)
    predict = partial(cli, "predict", f"runs/{model}", source, "--overwrite", *["--top-k", 2] * (columns == 5))
    place = ["--out", f"of-{model}"] * (columns == 3)
    lines = predict(*place).out.splitlines()
    assert {(line.count("\t") + 1, SHOWN in line, STEERING.search(line)) for line in lines} == {(columns, True, None)}
    assert json.dumps(HOSTILE)[:-1] in predict("--json", *place).out
    predict("--out", f"of-{model}.csv")
    assert {cell[:-1] for cell in cells(f"of-{model}.csv") if "SUM" in cell} == {f"'{HOSTILE}"}


def test_captions_labels_and_columns_stay_text(cli):
    match = partial(cli, "predict", "runs/match", "a.png", "--text-encoder", "bert", "--query", HOSTILE)
    assert re.fullmatch(r"a\.png\t=SUM[^\t\n\x1b\u202e]+\t-?0\.\d+\n", match().out)
    label = HOSTILE.replace("=", "@")
    examples = "--example", f"{label}=a.png", "--example", "a.png"
    found = cli("find", "a.png", *examples, "--model", "runs/detect_bixt", "--out", "found.csv")
    assert SHOWN[1:] in found.out.splitlines()[0]
    assert f"'{label}" in cells("found.csv")
    with open("odd.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["x", "y", "soil", "depth", "=1+1"], [1100, 3200, "sand", -0.5, "@cmd"]])
    cli("predict", "runs/regress", "odd.csv", "--out", "answered.csv")
    assert cells("answered.csv")[4:14] == [
        "'=1+1",
        "mean",
        "std",
        "lower",
        "upper",
        "1100",
        "3200",
        "sand",
        "-0.5",
        "'@cmd",
    ]


def test_training_and_scoring_show_names_as_text(cli):
    labels = HOSTILE, "[/red]"
    lines = (json.dumps({"text": f"word {index}", "label": labels[index % 2]}) for index in range(12))
    Path("odd.jsonl").write_text("\n".join(lines), encoding="utf-8")
    trained = cli("train", "odd.jsonl", "--epochs", 1, "--arch.embed-dim", 8, "--out", "odd")
    scored, explained = cli("eval", "odd", "odd.jsonl"), cli("explain", "odd", "--text", HOSTILE, "--layer", 0)
    assert not STEERING.search("".join([*trained, *scored, *explained]))
    assert "[/red]" in trained.err
    assert len({cell_len(line) for line in scored.out.splitlines()[:3]}) == 1
    assert Path(explained.out.strip()).is_file()


def test_progress_bars_show_names_as_text(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    with Console().counting("[/]{0}\x1b[2J", 1) as advance:
        advance()
    with Console().training() as show:
        show(1, "[bold]\u202e")
    shown = capsys.readouterr().err
    assert (r"[/]{0}\x1b[2J" in shown, r"[bold]\u202e" in shown) == (True, True)


@on_linux
def test_file_names_stay_text_and_inside_the_folder(cli):
    copies("odd names/=a\tb\nc.png", os.fsdecode(b"odd names/caf\xe9.png"), f"odd names/{'猫' * 83}.png")
    for model in ("segment", "complete"):
        printed = cli("predict", f"runs/{model}", "odd names", "--out", f"odd-{model}")
        assert [line.count("\t") for line in printed.out.splitlines()] == [2, 2, 2]
        assert len(os.listdir(f"odd-{model}")) == 6


def test_inputs_with_one_stem_keep_their_own_results(cli):
    copies("one/x/a.png", "one/x/a.jpg", "one/x/a-overlay.png", "two/x/A.png", "beside/a.png")
    given = "one", "two/x/A.png", "one/../beside/a.png"
    rows = map(json.loads, cli("predict", "runs/segment", *given, "--out", "all/masks", "--json").out.splitlines())
    written = {Path(row[key]) for row in rows for key in ("mask", "overlay")}
    assert len({str(path).lower() for path in written}) == 10
    assert written == {path for path in Path("all/masks").rglob("*") if path.is_file()}

    shutil.copy("photos/test/blue/0.png", "two/x/a.jpg")
    sources = "one/x/a.jpg", "two/x/a.jpg", "one/x/a.jpg"
    names = [Path(cli("explain", "runs/bixt", x, "--layer", 0).out.strip()).name for x in sources]
    assert names == ["x-a-layer0.png", "x-a-2-layer0.png", "x-a-layer0.png"]


def test_a_result_never_replaces_an_input(cli):
    copies("own/in/in/a.png", "own/in/a.png")
    with pytest.raises(foveal.FovealError, match="mixed up"):
        Mirror(Path("own"), ["own/in"], overwrite=True).take("own/in/in/a.png", ".png")


def test_json_has_no_nan():
    assert output.json_line({"a": [float("nan"), -float("inf"), 0.5]}) == '{"a": [null, null, 0.5]}\n'


def test_compare_fits_a_terminal(cli, monkeypatch):
    costs = {"parameters": 12_345, "trained_parameters": 12_345, "macs": 10**7, "latency_ms": 2.0}
    scores = {"accuracy": 0.9, "accuracy_std": 0.01, "mean_recall": 0.8, "mean_recall_std": 0.02}
    same = {"data": {"name": "photos", "fingerprint": ""}, "split": "test", "seeds": [0, 1], **costs, **scores}
    same["baseline_saved"] = [False]
    rows = [{"model": x, "settings": {"epochs": 5}, "runs": [f"runs/{x}"], **same} for x in ("bixt", "defocus_mamba")]
    asked = []
    monkeypatch.setattr("foveal.bench.compare.compare", lambda runs: asked.append(runs) or rows)
    piped = cli("compare", "runs/bix?", "runs/defocus").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    shown = cli("compare", "runs/bixt", "runs/defocus").out
    assert [Path(run).name for run in asked[0]] == ["bixt", "defocus"]
    assert max(map(len, shown.splitlines())) <= 80 < max(map(len, piped.splitlines()))
    assert set(piped.split()) - set(re.split(r"[\s:;]+", shown)) == {"trained"}
