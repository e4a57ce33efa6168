import numpy as np
import pytest
from pages import AWKWARD, PETS, ROADS, Page, noise, report
from PIL import Image, ImageColor

from foveal.report.classification import Sample
from foveal.report.clouds import cloud_attention, cloud_picture
from foveal.report.colours import WASH, as_rgb, distinct_colours
from foveal.report.fonts import shortened, text_width
from foveal.report.heatmap import LEFT, STRIP, Axis, heat, relative_attention
from foveal.report.layout import HEADER, MARGIN
from foveal.report.masks import overlay, with_legend
from foveal.report.segmentation import Comparison, segmentation_report
from foveal.report.series import series_attention, series_picture
from foveal.report.texts import _cells, _most_attended, text_attention
from foveal.text import counted

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RED, BLUE = 0xFF0000, 0x0000FF
HOTTEST = heat(np.ones(1))[0]


def where(picture, colour):
    """The rows and columns of the pixels that have exactly this colour."""
    return np.nonzero((np.asarray(picture) == colour).all(-1))


def reddish(picture):
    pixels = np.asarray(picture).astype(int)
    return np.nonzero(pixels[..., 0] > pixels[..., 2] + 40)


def spike(count, at):
    return (np.arange(count) == at)[None].astype(np.float32)


def test_colours_differ_and_keep_their_order():
    many = distinct_colours(1000)
    assert len(set(many)) == 1000
    assert all(type(colour) is int and 0 <= colour < 2**24 for colour in many)
    assert all(distinct_colours(count) == many[:count] for count in (0, 1, 7, 150))
    rgb = as_rgb(many[:20]).astype(float)
    assert np.linalg.norm(rgb[:, None] - rgb, axis=2)[np.triu_indices(20, 1)].min() > 40


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_overlay_tints_classes_and_leaves_the_rest(mode):
    image = Image.new(mode, (3, 1), "#646464")
    tinted = overlay(image, np.array([[0], [-1], [1]], np.int16).T, [RED, BLUE])
    assert np.asarray(tinted).tolist() == [[[193, 40, 40], [100, 100, 100], [40, 40, 193]]]
    assert (np.asarray(image) == 100).all()


@pytest.mark.parametrize("indices", [[[0, 2]], [[0, -2]], [[0], [1]]])
def test_overlay_refuses_labels_that_do_not_fit(indices):
    with pytest.raises(ValueError, match="label"):
        overlay(noise(2, 1), np.array(indices), [RED, BLUE])


@pytest.mark.parametrize("width", [1, 640])
def test_legend_shows_every_colour_below_the_picture(width):
    colours = distinct_colours(150)
    names = [AWKWARD, "x" * 10_000, "\0\n\udce9", "", *map(str, range(146))]
    picture = noise(width, 5)
    sheet = with_legend(picture, names, colours)
    left = (sheet.width - width) // 2
    assert sheet.crop((left, 0, left + width, 5)).tobytes() == picture.tobytes()
    areas = {colour: area for area, colour in sheet.crop((0, 5, *sheet.size)).getcolors(2**16)}
    assert all(areas[tuple(colour)] >= 13 * 13 for colour in as_rgb(colours).tolist())


def test_long_names_are_cut_to_fit():
    assert shortened("short", 12, 100) == "short"
    cut = shortened("long" * 1000, 12, 100)
    assert cut.endswith("…")
    assert 85 < text_width(cut, 12) <= 100


@pytest.mark.parametrize("up", "xyz")
def test_the_upright_axis_points_up(up):
    points = np.zeros((2, 3))
    points[0, "xyz".index(up)] = 1
    rows, _ = reddish(cloud_picture(points, np.array([0, 1]), [RED, BLUE], up=up))
    assert rows.max() < 30


def test_a_cloud_looks_the_same_at_any_scale_and_without_its_gaps():
    points = np.random.default_rng(0).normal(size=(100, 3))
    moved = np.vstack([points * 2.0**-10 + 4096, [[np.nan, 0, 0], [0, np.inf, 0]]])
    assert np.abs(np.asarray(cloud_picture(points), int) - np.asarray(cloud_picture(moved))).max() <= 1


def test_near_points_hide_far_ones():
    towards = np.array([np.sin(np.radians(35)), np.tan(np.radians(25)), np.cos(np.radians(35))])
    points = np.array([towards, -towards, [0, 3, 0], [0, -3, 0]])
    assert reddish(cloud_picture(points, np.array([0, 1, 1, 1]), [RED, BLUE]))[0].size
    assert not reddish(cloud_picture(points, np.array([1, 0, 1, 1]), [RED, BLUE]))[0].size


def test_the_attended_point_of_a_huge_cloud_shows():
    points = np.random.default_rng(0).normal(size=(300_000, 3))
    points[123_456] = 0  # In the thick of it.
    sheet = cloud_attention(points, spike(len(points), 123_456), caption="")
    assert reddish(sheet.crop((MARGIN + 436, 0, MARGIN + 856, 500)))[0].size


def test_the_band_of_labels_follows_the_times():
    picture = series_picture(np.zeros((3, 1)), np.array([10.0, 0.0, 2.0]), np.array([1, 0, -1]), [RED, BLUE])
    # The axis runs from -2.5 to 12.5, and a label reaches halfway to its neighbours: to 1, and from 6.
    assert where(picture, (255, 0, 0))[1].max() == pytest.approx(320 * 3.5 / 15, abs=1)
    assert where(picture, (0, 0, 255))[1].min() == pytest.approx(320 * 8.5 / 15, abs=1)


def test_a_long_series_keeps_its_gaps_and_spikes():
    values = np.zeros((10**6, 1), np.float32)
    values[250_000:500_000], values[750_001] = np.nan, 1
    inked = (np.asarray(series_picture(values, None)) != ImageColor.getrgb(WASH)).any(-1)
    assert not inked[:, 83:157].any()
    assert inked[:, :78].any(0).all()
    assert np.nonzero(inked[:100])[1].mean() == pytest.approx(240, abs=2)


@pytest.mark.parametrize(("count", "at"), [(10, 7), (200_000, 150_000)])
def test_attention_lies_under_its_time(count, at):
    sheet = series_attention(np.zeros((count, 1)), None, [AWKWARD], spike(count, at), caption=AWKWARD)
    columns = where(sheet, HOTTEST)[1] - MARGIN - LEFT
    assert columns[columns > 200].mean() == pytest.approx(0.75 * STRIP, abs=1.5)  # The legend is at the left.


def test_ticks_are_round_times():
    assert Axis.of(1).ticks() == [(0.5, "0")]
    assert Axis.of(2, np.array([1000, 3000])).ticks()[2] == (0.25, "1,000")


def test_gains_are_multiples_of_an_even_spread():
    weights = np.array([[0.25, 0.25, 0, 0], [np.nan] * 4, [0.25] * 4])
    assert relative_attention(weights, 4).tolist() == [[2, 2, 0, 0], [0] * 4, [1] * 4]
    with pytest.raises(ValueError, match=r"\(rows, 5\)"):
        relative_attention(weights, 5)


@pytest.mark.parametrize("fill", [0.0, np.nan])
@pytest.mark.parametrize("rows", [1, 2])
def test_one_element_can_be_drawn(fill, rows):
    weights, channels = np.full((rows, 1), fill), [str(index) for index in range(100)]
    assert cloud_picture(np.full((1, 3), fill), side=50).size == (50, 50)
    assert series_picture(np.full((1, 100), fill), np.array([fill]), np.array([0]), [RED]).size == (320, 200)
    sheets = [
        cloud_attention(np.full((1, 3), fill), weights, caption=""),
        series_attention(np.full((1, 100), fill), None, channels, weights, caption=""),
        text_attention([([""], weights), ([], weights[:, :0])], caption=""),
    ]
    assert all(sheet.mode == "RGB" and max(sheet.size) < 1400 for sheet in sheets)


@pytest.mark.parametrize("pieces", [["a", "é", "", "b"], ["a", "", "é", "b"], ["a", "e", "\u0301", "b"]])
@pytest.mark.parametrize("level", [[0, 1, 0.5, 0], [0, 0.5, 1, 0]])
def test_a_character_takes_the_highest_level_of_its_bytes(pieces, level):
    assert _cells(pieces, np.array(level)) == [("a", 0), ("".join(pieces[1:3]), 1), ("b", 0)]


def test_the_attended_letter_is_shaded():
    sheet = text_attention([(list("ab\ncdefgh"), spike(9, 5))], caption="")
    rows, columns = reddish(sheet.crop((MARGIN, MARGIN + HEADER + 26, 400, MARGIN + HEADER + 26 + 42)))
    assert (rows.min(), columns.min(), columns.max()) == pytest.approx((21, 17, 24), abs=1)  # Line 2, letter 3.


def test_a_long_text_shows_where_attention_is():
    mean = np.zeros(100_000)
    mean[70_000:70_010] = 1
    assert 70_010 - 4096 <= _most_attended(mean) <= 70_000
    assert _most_attended(np.ones(100_000)) == 0
    pieces = ["\n", "\0", "傷", "", "", "\udce9", "\u200b", " "] * 12_500
    assert text_attention([(pieces, mean[None])], caption="").height < 3000


def test_series_is_its_own_plural():
    assert [counted(2, noun) for noun in ("series", "training series", "class")] == [
        "2 series",
        "2 training series",
        "2 classes",
    ]


@pytest.mark.parametrize(("noun", "plural"), [("shape", "shapes"), ("series", "series"), ("text", "texts")])
@pytest.mark.parametrize("splits", [["val"], ["val", "test"]])
def test_classification_speaks_of_the_inputs_it_had(noun, plural, splits):
    pictures = [Sample("words" if noun == "text" else noise(8, 8), "a", "cat")]
    text = Page(report(noun=noun, scores=dict.fromkeys(splits, PETS), mistakes=pictures, inputs=pictures)).text
    assert f"Training {plural}" in text
    assert not any(word in text.lower() for word in ("image", "pixel", "picture", "seriess", "serieses"))


def test_an_excerpt_stays_text():
    page = Page(report(noun="text", mistakes=[Sample(AWKWARD + "\0" + "z" * 10_000, "a", "cat")]))
    assert f"{AWKWARD}\\x00{'z' * (399 - len(AWKWARD))}…" in page.text
    assert not {"script", "img"} & set(dict(page.tags))


def test_classification_leaves_out_empty_sections():
    assert set(Page(report(noun="text")).rows) == {"confusion", "classes"}


def segmentation(**changes):
    empty = {name: [] for name in ("notes", "history", "worst", "typical", "augmented")}
    defaults = {"title": "roads", "facts": {}, "best_step": 1, "scores": {"val": ROADS}, "colours": [RED, 0, BLUE]}
    defaults |= {"train_counts": {"road": 9, "sky": 1}, "noun": "series", "unit": "time point"}
    return Page(segmentation_report(**empty | defaults | changes))


def test_segmentation_ranks_classes_with_their_colours_and_shares():
    page = segmentation()
    assert page.rows["classes"][1:] == [
        [AWKWARD, "0.0%", "25.0%", "55.6%", "100.0%", "55.6%", ""],
        ["road", "90.0%", "75.0%", "100.0%", "73.3%", "73.3%", ""],
        ["sky", "10.0%", "0.0%", "–", "–", "–", ""],
    ]
    swatches = [attrs["style"] for _, attrs in page.tags if attrs.get("class") == "swatch"]
    assert swatches[:3] == ["background:#0000ff", "background:#ff0000", "background:#000000"]
    assert page.rows["confusion"][1:] == [["road", AWKWARD, "400", "26.7%"]]
    assert set(page.rows) == {"classes", "confusion"}
    assert "2,000 labelled time points in 2 series" in page.text
    assert "There is no test split" in page.text
    assert "Instance" not in page.text


def test_segmentation_leads_with_the_test_split():
    test = ROADS | {"miou": 0.5, "instance_miou": 0.0, "category_miou": 0.25}
    text = segmentation(scores={"val": ROADS, "test": test}, trained_on_val=True).text
    for words in ("Test mean IoU 50.0%", "Instance mean IoU 0.0%", "Category mean IoU 25.0%", "was trained on"):
        assert words in text
    assert text.index("Test mean IoU") < text.index("Validation mean IoU 62.5%")


def test_segmentation_shows_examples_and_curves():
    picture = noise(8, 8)
    page = segmentation(
        history=[{"step": step, "epoch": step, "val_miou": 0.5} for step in (1, 2)],
        worst=[Comparison(AWKWARD, picture, picture, picture, 0.125)],
        typical=[Comparison("b", None, picture, picture, 0.9)],
        augmented=[picture],
    )
    assert [attrs["alt"] for tag, attrs in page.tags if tag == "img"] == [
        "Validation scores by epoch",
        *(f"{name}: {AWKWARD}" for name in ("Input", "Truth", "Prediction")),
        *("Truth: b", "Prediction: b", "Training series"),
    ]
    assert "12.5% of time points right" in page.text
    assert "script" not in dict(page.tags)
