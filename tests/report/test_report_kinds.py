"""What holds for every page and picture: users' words stay text, and no score or setting can break the drawing."""

import math
import re

import matplotlib
import numpy as np
import pytest
from pages import HISTORY, PETS, ROADS, Page, make_scores, noise, report
from PIL import Image, ImageColor

from foveal.config import Detect
from foveal.report import boxes
from foveal.report.attention import attention_figure, focus_figure, prompt_figure
from foveal.report.boxes import PALETTE, DrawnBox, with_boxes
from foveal.report.classification import Sample, classification_report
from foveal.report.completion import completion_report, std_picture
from foveal.report.detection import Search, detection_report
from foveal.report.matching import Example, matching_report
from foveal.report.plots import date_ticks, tick_text
from foveal.report.regression import regression_report
from foveal.report.scatter import Coordinate, PredictionGrid, TreePath, draw_tree_path, drawable
from foveal.report.segmentation import Comparison, segmentation_report
from foveal.report.series import series_attention
from foveal.report.verdict import Verdict

pytestmark = pytest.mark.filterwarnings("error")

MARKUP = "$x^{$ _hidden \"'><script>alert(1)</script><img src=x onerror=alert(2)> {{7*7}} &amp; =SUM(A1) [bold]"
NAME = f"{MARKUP} خدش 傷 🙂 \0\x1b\u202e\udce9 {'w' * 3000}"
SHOWN = rf"{MARKUP} خدش 傷 🙂 \x00\x1b\u202e\xe9 www"
IMAGE = noise(8, 8)
USERS_STYLE = {"text.usetex": True, "font.size": 40, "axes.facecolor": "black", "svg.fonttype": "none"}


def classify(x, header):
    scores = make_scores([NAME, "b"], [[1, 1], [1, 1]]) | {"accuracy": x, "mean_recall": x}
    scores["classes"][0] |= {"recall": x, "f1": x}
    pictures = [Sample(IMAGE, NAME, NAME, NAME, x), Sample(NAME, NAME, NAME)]
    counts = {"backbone": 1, "trained": 1, "method": 1, "head": 0}
    adaptation = {"backbone": NAME, "method": "gapt", "parameters": counts, "refitted": False, "forgetting": x}
    return classification_report(
        verdict=Verdict([NAME], [NAME]),
        wrong=1,
        **header,
        scores={"val": scores, "test": scores},
        train_counts={NAME: 1},
        mistakes=pictures,
        inputs=pictures,
        augmented=pictures,
        adaptation=adaptation | {"selection": [x], "probe": {"val": scores, "test": scores}},
    )


def segment(x, header):
    classes = [ROADS["classes"][0] | {"label": NAME, "iou": x}, ROADS["classes"][1]]
    confusions = [{"label": NAME, "predicted": "sky", "count": 1}]
    return segmentation_report(
        **header,
        scores={"val": ROADS | {"classes": classes, "confusions": confusions, "miou": x}},
        colours=[1, 2],
        train_counts={},
        worst=[Comparison(NAME, IMAGE, IMAGE, IMAGE, x)],
        typical=[],
        augmented=[IMAGE],
        noun="image",
        unit="pixel",
    )


def match(x, header):
    recalls = {f"{way}_recall_at_{k}": x for way in ("image_to_text", "text_to_image") for k in (1, 5, 10)}
    return matching_report(
        **header,
        scores={"val": recalls | {"count": 1, "texts": 1, "chance": recalls}},
        by_text=[Example(NAME, [(IMAGE, False)], 12_345, IMAGE)],
        by_image=[Example(IMAGE, [(NAME, False)], 12_345, NAME)],
    )


def detect(x, header):
    rows = [{"label": NAME, "seen": True, "boxes": 1, "ap50": x, "wrong_example_ap50": x}]
    scores = {f"{kind}{part}_ap50": x for kind in ("seen", "unseen") for part in ("", "_wrong_example")}
    result = IMAGE, np.zeros((0, 4)), np.full((1, 4), x, float), np.array([x], float), np.array([False])
    return detection_report(
        **header,
        scores={"val": scores | {"count": 1, "classes": rows, "untrained": scores | {"classes": rows}}},
        settings=Detect(),
        searches=[Search.of(NAME, True, IMAGE, (1, 1, 5, 5), [result])],
    )


def complete(x, header):
    names = ["log_likelihood", "baseline_log_likelihood", "unseen_log_likelihood", "rmse", "coverage_90"]
    return completion_report(
        **header,
        scores={"val": dict.fromkeys(names, x) | {"count": 1, "unseen_count": 1}},
        galleries={"Images": {"Its deviation": [std_picture(np.full((4, 4), x, float))]}},
    )


def regress(x, header, axes=None):
    """Of a constant target, with one answer that is `x` and one that is right."""
    axes = axes or [Coordinate(0, MARKUP, False, 1), Coordinate(1, NAME, False, 1)]
    places = np.repeat([[0.0], [1.0]], len(axes), 1)
    view = PredictionGrid(
        target=NAME,
        axes=axes,
        ticks=[np.arange(3.0)] * len(axes),
        grid=np.full((4, *[3] * len(axes)), x, float),
        context=np.c_[places, [5, 5]],
        held_out=np.c_[places, np.array([[5, x, x, x], [5, 5, 1 if len(axes) > 1 else x, 0]], float)],
        lines=np.array([2, 3]),
        hidden=[(Coordinate(2, NAME, True, 1), -3e10)],
        featured=False,
    )
    scores = dict.fromkeys(("rmse", "mae", "r2", "crps", "coverage_90"), x) | {"count": 2}
    scores["by_distance"] = [scores | {"nearest": 0, "farthest": 1}]
    scores["distances_in"] = "days"
    return regression_report(**header, scores={"val": scores}, neighbours={"val": x}, kriging={"val": x}, view=view)


def forecast(x, header):
    return regress(x, header, [Coordinate(0, NAME, True, 1)])


def page_of(kind, x):
    history = [dict.fromkeys(("train_loss", "val_loss", "lr"), x) | {"step": 1, "epoch": 1}]
    header = {"title": NAME, "facts": {"Data": NAME}, "notes": [NAME], "caution": MARKUP}
    return kind(x, header | {"history": history, "best_step": 1})


@pytest.mark.parametrize(
    ("kind", "score"),
    [
        *((kind, x) for kind in (classify, segment, match, detect, complete) for x in (math.nan, math.inf, None)),
        (regress, math.nan),
        (forecast, math.inf),
    ],
)
def test_words_stay_text_and_a_score_that_is_no_number_is_a_dash(kind, score):
    with matplotlib.rc_context(USERS_STYLE):
        html = page_of(kind, score)
    page = Page(html.encode().decode())
    assert not {"script", "a", "link", "iframe", "object", "form"} & set(dict(page.tags))
    assert not [name for _, attrs in page.tags for name in attrs if name.startswith("on")]
    assert all(attrs["src"].startswith("data:image/") and attrs["alt"] for tag, attrs in page.tags if tag == "img")
    policies = [attrs["content"] for _, attrs in page.tags if attrs.get("http-equiv") == "Content-Security-Policy"]
    assert policies[0].startswith("default-src 'none'; img-src data:;")
    assert page.rows["facts"][0][1].startswith(SHOWN)
    assert page.text.count("خدش") == page.text.count(SHOWN) >= 4
    assert "w" * 2000 not in html
    styles = " ".join(attrs.get("style", "") for _, attrs in page.tags)
    assert not {"nan", "inf", "None"} & set(re.findall(r"[A-Za-z]+", f"{page.text} {styles}"))


def test_the_users_matplotlib_settings_neither_count_nor_change():
    def drawn():
        sheet = series_attention(np.zeros((9, 1)), None, ["a"], np.ones((1, 9)), caption="")
        return report(history=[row | {"lr": None} for row in HISTORY], scores={"val": PETS}), sheet.tobytes()

    plain = drawn()
    with matplotlib.rc_context(USERS_STYLE | {"axes.autolimit_mode": "round_numbers"}):
        before = dict(dict.items(matplotlib.rcParams))
        assert drawn() == plain
        assert dict(dict.items(matplotlib.rcParams)) == before


def test_a_walk_with_no_finite_answer_is_drawn():
    axes, rows = [Coordinate(0, MARKUP, True, 1), Coordinate(1, NAME, False, 2)], np.ones((1, 3))
    walk = TreePath(MARKUP, axes, rows, np.array([1, 1, np.nan, np.inf]), np.ones(1), np.array([np.nan]), "", axes[1:])
    with matplotlib.rc_context(USERS_STYLE):
        assert max(draw_tree_path(walk).size) < 2000


@pytest.mark.parametrize(("name", "drawn"), [("$x^{$", "$x^{$"), ("a\r\n(m)", "a (m)"), ("傷", "x"), ("\0", "x")])
def test_an_axis_has_its_name_or_a_stand_in(name, drawn):
    assert drawable(name, "x") == drawn
    assert len(drawable(name * 100, "x")) < 60


@pytest.mark.parametrize(
    ("start", "end", "first"),
    [
        ("2024-03-01T10:00:01", "2024-03-01T10:00:09", "2024-03-01\n10:00:02"),
        ("2024-03-01T01", "2024-03-01T23", "2024-03-01\n06:00"),
        ("1900-03-01", "1900-03-04", "1900-03-02"),
        ("2024-01-15", "2024-12-15", "2024-04"),
        ("0001-01-01", "9999-12-31", "2000"),
    ],
)
def test_date_ticks_are_round_and_say_where_they_are(start, end, first):
    ticks = date_ticks(*np.array([start, end], "datetime64[s]").astype(float), 4)
    assert next(iter(ticks.values())) == first
    assert [np.datetime64(text.replace("\n", "T"), "s").astype(int) for text in ticks.values()] == list(ticks)


def test_ticks_keep_the_digits_of_large_and_small_values():
    assert [tick_text(*x) for x in [(1.7e9 + 50, 100), (2e-15, 1e-14), (5e-17, 1)]] == ["1,700,000,050", "2e-15", "0"]


@pytest.mark.parametrize("fill", [np.nan, np.inf])
def test_attention_that_is_no_number_is_drawn_as_none(fill):
    def sheets(maps):
        return [
            attention_figure(IMAGE, maps[:1], caption=NAME),
            prompt_figure(IMAGE, maps[:1], caption=NAME, first="class token", discarded=False),
            focus_figure(IMAGE, {"gradient": maps[0]}, {"gradient": math.nan}, caption=""),
        ]

    assert sheets(np.full((1, 2, 2), fill)) == sheets(np.zeros((1, 2, 2)))


def test_boxes_may_be_reversed_huge_or_undefined():
    image, colour = Image.new("RGB", (40, 40)), PALETTE[0]
    upright = with_boxes(image, [DrawnBox((5, 5, 30, 30), colour)])
    assert upright.getpixel((5, 20)) == ImageColor.getrgb(colour)
    others = [(30, 30, 5, 5), (-1e30, -1e30, 1e30, 1e30), (0, 0, math.nan, math.inf)]
    assert with_boxes(image, [DrawnBox(corners, colour) for corners in others]) == upright


def test_a_long_name_on_a_box_keeps_its_score(monkeypatch):
    written = []
    monkeypatch.setattr(boxes, "draw_text", lambda draw, at, text, *_: written.append(text))
    with_boxes(noise(300, 40), [DrawnBox((5, 20, 30, 30), PALETTE[0], f"{NAME} 0.75")])
    assert written[0].startswith("$x^{$ _hidden")
    assert written[0].endswith("… 0.75")
