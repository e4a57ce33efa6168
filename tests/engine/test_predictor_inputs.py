"""What every predictor does with the ordinary forms of input, and with the ordinary mistakes."""

import functools
import gc
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from saved_folders import CASES, DATA, ROOT, TEXTS

import foveal
from foveal.errors import ConfigError, ModelError

USABLE = "bixt", "segment", "match", "regress", "complete", "clouds", "series", "text"
PHOTO = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)


@functools.cache
def opened(name):
    return foveal.load(ROOT / "models" / name, **CASES[name].options)


def predict(name, inputs, **options):
    return opened(name).predict(inputs, **({"texts": TEXTS} if name == "match" else {}), **options)


@pytest.mark.parametrize("name", [*USABLE, "detect", "query"])
def test_only_documented_names_are_public(name):
    own = {"segment": {"overlay"}, "match": {"search"}}.get(name, set())
    public = {key for key in dir(opened(name)) if not key.startswith("_")}
    assert public == {"model", "task", "kind", "classes", "precision", "predict", "evaluate", "explain", *own}


@pytest.mark.parametrize("name", USABLE)
def test_one_path_stands_for_a_list_and_no_input_gives_no_result(name):
    path = CASES[name].sources[0]
    assert repr([x["input"] for x in predict(name, path)]) == repr([x["input"] for x in predict(name, (path,))])
    assert predict(name, []) == []


@pytest.mark.parametrize("name", USABLE)
def test_wrong_inputs_and_options_give_our_error(name):
    predictor, path = opened(name), CASES[name].sources[0]
    wrong = (
        None,
        3,
        b"bytes",
        [None],
        {"a": [1]},
        pd.DataFrame({"a": [1]}),
        torch.zeros(3, 8, 8),
        np.zeros((2, 9, 9, 9, 9)),
    )
    calls = [
        functools.partial(predict, name, inputs)
        for inputs in (*wrong, np.zeros((9, 2) if name == "clouds" else (7, 9, 5)), np.array(1.0))
    ]
    calls += [functools.partial(predictor.explain, inputs) for inputs in (*wrong, [])]
    calls += [functools.partial(predictor.evaluate, data) for data in (None, [path], PHOTO, "absent")]
    calls += [functools.partial(predictor.evaluate, DATA / CASES[name].data, split=split) for split in (1, "tset")]
    for value in (0, "x", 1.5, [1]):
        option = {"complete": "share", "regress": "day_first"}.get(name, "top_k")
        calls += [functools.partial(predict, name, path, **{option: value})] * (name != "segment")
        calls += [functools.partial(predictor.explain, path, **{"row" if name == "regress" else "layer": value or 99})]
    for call in calls:
        with pytest.raises(foveal.FovealError):
            call()


def test_arrays_of_paths_and_of_texts_are_lists():
    paths = list(map(str, CASES["bixt"].sources))
    assert predict("bixt", np.array(paths)) == predict("bixt", pd.Series(paths)) == predict("bixt", paths)
    assert predict("text", np.array(["pear", "22"])) == predict("text", ["pear", "22"])


def test_a_table_may_be_one_row_or_a_list_of_rows():
    table = pd.read_csv(DATA / "sites.csv")
    results, rows = predict("regress", table), table.to_dict("records")
    assert predict("regress", rows) == results
    assert predict("regress", rows[0])[0] == pytest.approx(results[0], rel=1e-5)
    with pytest.raises(foveal.FovealError, match="soil"):
        predict("regress", table.drop(columns="soil"))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("bixt", (12, 12, 3)), ("match", (12, 12, 3)), ("segment", (12, 12, 3)), ("clouds", (24, 3)), ("series", (20, 2))],
)
def test_an_iterator_is_not_kept_and_may_fill_one_array_again(name, shape):
    arrays, alive = np.random.default_rng(0).random((6, *shape)), []

    def fresh():
        for array in arrays:
            gc.collect(0)
            assert sum(reference() is not None for reference in alive) <= 2
            alive.append(weakref.ref(copy := array.copy()))
            yield copy

    def refilled():
        buffer = np.empty(shape)
        for array in arrays:
            buffer[:] = array
            yield buffer

    wanted = repr(predict(name, list(arrays)))
    assert repr(predict(name, fresh())) == repr(predict(name, refilled())) == wanted


def test_long_inputs_keep_their_places_across_chunks():
    texts = ["pear", "22", "apple", "", "1 333"]
    found, wanted = predict("text", iter(texts * 420)), predict("text", texts) * 420
    assert found == [pytest.approx(result | {"input": place}, abs=1e-5) for place, result in enumerate(wanted)]


def test_search_keeps_the_best_of_many_batches():
    images = list(np.random.default_rng(0).integers(0, 256, (600, 3, 3, 3), np.uint8))
    everything = opened("match").search(TEXTS, images)
    assert len(everything) == 3 * 600
    assert opened("match").search(TEXTS, images, top_k=2) == [x for x in everything if x["rank"] <= 2]


def test_a_detector_gives_the_command_to_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "models")
    predictor = foveal.load("detect_bixt")
    with pytest.raises(ModelError, match=r"foveal find a\.jpg .b c\.jpg. --example EXAMPLE --model detect_bixt\n"):
        predictor.predict(["a.jpg", "b c.jpg"])
    with pytest.raises(ModelError, match="foveal find IMAGES --example EXAMPLE --model detect_bixt --draw"):
        predictor.explain(PHOTO)
    (found,) = foveal.find(foveal.Example(PHOTO), iter([Image.fromarray(PHOTO)]), predictor, threshold=0.99)
    assert (found.input, found.width) == (0, 12)
    with pytest.raises(ConfigError, match="not a NoneType"):
        foveal.load(None)


def test_predicting_imports_no_other_task_and_no_plotting():
    code = (
        "import sys, foveal; foveal.load(sys.argv[1]).predict(sys.argv[2]);"
        "slow = 'matplotlib torchvision timm accelerate transformers scipy pandas foveal.tasks.regress'.split();"
        "sys.exit(' '.join(name for name in slow if name in sys.modules) or None)"
    )
    subprocess.run([sys.executable, "-c", code, ROOT / "models" / "bixt", DATA / "torn.png"], check=True)
