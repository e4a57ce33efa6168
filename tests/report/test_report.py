import base64
import io
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from pages import HISTORY, PETS, Page, make_scores, noise, report
from PIL import Image

import foveal.report
from foveal.report.attention import attention_figure, overlay
from foveal.report.classification import PANELS, Sample, confusion_rows
from foveal.report.curves import draw_curves, plot
from foveal.report.images import embed, thumbnail
from foveal.report.page import percent


def decode(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


def test_matrix_has_true_classes_as_rows():
    assert Page(report()).rows["confusion"] == [
        ["", "cat", "dog", "eel", "fox"],
        ["cat", "8", "2", "", ""],
        ["dog", "1", "3", "1", ""],
        ["eel", "", "", "", ""],
        ["fox", "", "", "", ""],
    ]


def test_classes_are_listed_weakest_first_with_their_training_counts():
    assert Page(report(train_counts={"cat": 1200, "eel": 1})).rows["classes"][1:] == [
        ["dog", "0", "5", "60.0%", "60.0%", "60.0%", ""],
        ["cat", "1,200", "10", "88.9%", "84.2%", "80.0%", ""],
        ["eel", "1", "0", "0.0%", "0.0%", "–", ""],
        ["fox", "0", "0", "–", "–", "–", ""],
    ]


def test_a_validation_score_is_called_optimistic():
    text = Page(report()).text
    assert "Validation accuracy 73.3% 95% interval 51.2% to 93.4% 11 of 15 right Mean recall 70.0%" in text
    assert "scores are optimistic" in text
    assert "holds 2 of the 4 classes" in text
    assert "no mistakes" not in text  # There are four, though no pictures of them were given.


def test_a_validation_split_that_was_trained_on_is_called_so():
    assert (
        "The validation split was trained on, so these scores are optimistic." in Page(report(trained_on_val=True)).text
    )


def test_the_test_split_leads_when_there_is_one():
    page = Page(report(scores={"val": PETS, "test": make_scores(["cat", "dog"], [[4, 0], [0, 6]])}))
    assert "Test accuracy 100.0%" in page.text
    assert "no mistakes on the test split" in page.text
    assert "optimistic" not in page.text
    assert page.rows["confusion"][1:] == [["cat", "4", ""], ["dog", "", "6"]]


def test_81_classes_are_shown_whole():
    matrix = np.random.default_rng(0).integers(3, size=(81, 81))
    rows = Page(report(scores={"val": make_scores([f"c{i}" for i in range(81)], matrix)})).rows["confusion"]
    assert [[int(cell or 0) for cell in row[1:]] for row in rows[-81:]] == matrix.tolist()


def test_1000_classes_give_an_excerpt_that_accounts_for_every_image():
    matrix = 40 * np.eye(1000, dtype=int) + np.eye(1000, k=1, dtype=int)
    matrix[900, 700] = 9
    scores = make_scores([f"c{i}" for i in range(1000)], matrix)
    rows = confusion_rows(scores)
    assert (rows[-1].label, rows[-1].cells[-2:], rows[-1].elsewhere) == ("c900", [9, 40], 1)
    html = report(scores={"val": scores})
    assert "24 most confused of the 1,000 classes" in html
    assert len(html) < 400_000


def test_a_page_is_bounded_whatever_the_classes_and_the_inputs():
    entry = PETS["classes"][0]
    scores = PETS | {"classes": [entry | {"label": f"{i}" + "x" * 400} for i in range(20_000)], "confusions": []}
    pictures = [Sample(Image.new("L", (2000, 1000)), "a.png", "cat")] * 12
    html = report(scores={"val": scores}, inputs=pictures)
    assert len(html) < 700_000
    assert "scores.json has all 20,000 classes" in html
    assert [decode(tag.partition('"')[0]).size for tag in html.split('<img src="')[1:]] == [(1200, 600)]


def test_many_classes_and_no_confusion():
    scores = make_scores([f"c{i}" for i in range(101)], np.eye(101, dtype=int))
    assert "None of the 101 classes was taken for another" in report(scores={"val": scores})


def test_a_file_name_that_is_not_unicode_can_be_written():
    assert rb"caf\xe9.png" in report(mistakes=[Sample(noise(8, 8), "caf\udce9.png", "cat")]).encode()


def test_importing_loads_neither_torch_nor_pyplot():
    names = [module.name for module in pkgutil.iter_modules(foveal.report.__path__)]
    code = f"import sys; from foveal.report import {', '.join(names)}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "matplotlib.pyplot"} & set(modules)


def test_curves_skip_missing_values_and_mark_the_kept_model():
    training, validation, kept = plot(HISTORY, PANELS[0], best_step=20).axes[0].lines
    assert training.get_xydata().tolist() == [[0.5, 2.0], [1.5, 1.0]]
    assert validation.get_xydata().tolist() == [[1.0, 1.5]]
    assert list(kept.get_xdata()) == [1.0, 1.0]


def test_a_panel_with_no_data_is_left_out():
    charts = draw_curves([{"step": 0, "epoch": 0, "val_accuracy": 1.0}] * 2, PANELS, best_step=0)
    assert [chart.title for chart in charts] == ["Validation scores"]


def test_one_validation_gives_figures_and_no_curves():
    page = Page(report(history=HISTORY[:1]))
    assert page.rows["curves"] == [
        ["Loss", "training 2, validation –"],
        ["Validation scores", "accuracy 50.0%, mean recall –"],
        ["Learning rate", "0.001"],
    ]
    assert "img" not in dict(page.tags)


@pytest.mark.parametrize(
    ("ratio", "text"), [(0, "0.0%"), (1e-5, "<0.1%"), (0.9999, ">99.9%"), (1, "100.0%"), (float("nan"), "–")]
)
def test_rounding_never_claims_perfection(ratio, text):
    assert percent(ratio) == text


def test_small_inputs_keep_their_pixels_and_are_enlarged_by_a_whole_factor():
    embedded = embed(noise(12, 8))
    assert decode(embedded.uri).tobytes() == noise(12, 8).tobytes()
    assert embedded[1:] == (192, 128, True)


def test_inputs_keep_their_resolution_and_thumbnails_their_frame():
    image = noise(640, 320)
    assert decode(thumbnail(image).uri).size == (320, 160)
    assert decode(embed(image).uri).size == (640, 320)


def brightness(gain, size):
    return np.asarray(overlay(Image.new("RGB", size), gain).convert("L"), dtype=int)


def test_a_nearly_uniform_map_looks_flat():
    gain = np.ones((4, 4))
    gain[1, 2] = 1.05
    assert np.ptp(brightness(gain, (8, 8))) <= 3


def test_a_peak_lands_on_its_token():
    gain = np.zeros((2, 3))
    gain[1, 2] = 6
    np.testing.assert_array_equal(brightness(gain, (12, 10)) > 100, np.kron(gain > 0, np.ones((5, 4), bool)))


def test_a_peak_survives_a_grid_finer_than_the_tile():
    gain = np.zeros((100, 100))
    gain[31, 78] = gain.size
    assert np.argwhere(brightness(gain, (10, 10)) > 100).tolist() == [[3, 7]]


@pytest.mark.parametrize(
    ("size", "mode", "count"), [((8, 8), "L", 1), ((3000, 8), "RGB", 5), ((8, 3000), "L", 2), ((64, 48), "RGB", 128)]
)
def test_a_sheet_has_a_handy_size_whatever_the_image(size, mode, count):
    sheet = attention_figure(noise(*size).convert(mode), np.full((count, 2, 3), 1 / 6), caption="layer 1 of 2")
    assert sheet.mode == "RGB"
    assert 600 < sheet.width < 1300
    assert sheet.height < 3000


def test_maps_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"got \(4, 4\)"):
        attention_figure(noise(8, 8), np.ones((4, 4)), caption="")
