import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from box_files import box_classes, build, coco
from interruptions import first_batches, prepare
from PIL import Image
from safetensors.torch import load_file
from tiny_scenes import COLOURS, SMALL
from torchvision.ops import box_iou, nms

import foveal
from foveal.cli import main
from foveal.data.layouts.boxes import Box, Scene, read_boxes
from foveal.errors import ConfigError, DatasetError
from foveal.exporters.export import graphs_of
from foveal.models import precision
from foveal.models.detector.backbones import DetectorBackbone, PaddedImages
from foveal.nn import packing
from foveal.ops import native
from foveal.tasks.detect.counting import best_rules
from foveal.tasks.detect.episodes import draw_queries
from foveal.tasks.detect.metrics import average_precision, match_image, true_boxes
from foveal.tasks.detect.mosaics import Mosaics, needed
from foveal.tasks.detect.preprocessing import Framing
from foveal.tasks.detect.search import Boxes

pytestmark = pytest.mark.usefixtures("no_charts")

QUICK = {"arch": SMALL, "image_size": 48, "batch_size": 8, "device": "cpu", "quiet": True, "detect.draws": 2}


@pytest.fixture(scope="module")
def train(scenes, pair):
    def run(out, data=scenes, **options):
        options = {"adapt.fallback": False} | options
        return foveal.train(data, out=out, **{"backbone": pair, "unseen": "Blue", "epochs": 2, **QUICK, **options})

    return run


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "a")


def same_weights(*runs):
    torch.testing.assert_close(*(load_file(run.folder / "model.safetensors") for run in runs), rtol=0, atol=0)


@pytest.mark.skipif(not native.MATCHES_BLAS, reason="integers are slower here")
def test_a_backbone_runs_in_the_precision_that_agrees(train, run, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(packing, "_NARROWEST", 1)
    rounded = train(tmp_path / "rounded")
    assert foveal.load(rounded, device="cpu").precision != "fp32" == foveal.load(run, device="cpu").precision
    found, wanted = (x.scores["test"]["untrained"]["ap50"] for x in (rounded, run))
    assert found == pytest.approx(wanted, abs=0.02)


def test_a_run_is_scored_reported_and_used(run, scenes, capsys):
    scores, page = run.scores["test"], run.report.read_text()
    assert {row["label"]: row["seen"] for row in scores["classes"]} == {
        "<b>=yellow": True,
        "blue": False,
        "green": True,
        "red": True,
    }
    assert all(0 < x[key] < 1 for x in (scores, scores["untrained"]) for key in ("ap50", "wrong_example_ap50"))
    assert ("&lt;b&gt;=yellow" in page, "<b>" in page) == (True, False)
    assert foveal.load(run).evaluate(scenes, quiet=True) == {
        "split": "test",
        "skipped": 0,
        "seen_in_training": 0,
        **scores,
    }
    image = scenes / "JPEGImages" / "0.png"
    assert len(foveal.find(foveal.Example(image), image, run, 0.0)[0]) > 0
    assert foveal.compare(run)[0]["unseen_ap50"] == scores["unseen_ap50"]
    assert main(["eval", str(run.folder), str(scenes), "--detect.absent", "0"]) == 0
    assert "unseen classes" in capsys.readouterr().out
    assert main(["predict", str(run.folder), str(image), "--threshold", "0", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (set(result["counts"]), "category_ids" in result) == ({"<b>=yellow", "green", "red"}, False)
    assert result["count"] == len(result["boxes"]) > 0


def test_the_counts_and_map50_are_those_of_predict(run, scenes):
    predictor, scores = foveal.load(run), run.scores["test"]
    truth = [record.target for record in read_boxes(scenes).splits["test"]]
    usual, every = (predictor.predict([x.path for x in truth], threshold=x) for x in (None, 0))
    rows, errors = scores["trained_classes"], 0
    for row in rows:
        true = [true_boxes(scene, row["label"]) for scene in truth]
        errors += sum(abs(x["counts"][row["label"]] - len(own)) for x, own in zip(usual, true, strict=True))
        assert all(
            s >= row["threshold"]
            for x in usual
            for s, y in zip(x["scores"], x["labels"], strict=True)
            if y == row["label"]
        )
        matches = []
        for x, own in zip(every, true, strict=True):
            mine = np.array(x["labels"]) == row["label"]
            matches.append(match_image(np.float32(x["boxes"])[mine], np.float32(x["scores"])[mine], own, own[:0]))
        assert row["ap50"] == pytest.approx(average_precision(matches), abs=0.02)
    assert scores["count_error"] == errors / sum(row["boxes"] for row in rows)
    assert scores["map50"] == pytest.approx(np.mean([row["ap50"] for row in rows]))
    drawn, plain = (np.array(predictor.explain(truth[0].path, threshold=x)) for x in (0, 1))
    assert np.array_equal(plain, Image.open(truth[0].path))
    assert not np.array_equal(drawn, plain)
    with pytest.raises(ConfigError, match="Leave out --layer"):
        predictor.explain(truth[0].path, layer=0)


@torch.no_grad()
def test_the_exported_prediction_and_its_description_give_what_predict_does(run, scenes):
    predictor, image = foveal.load(run, device="cpu"), Image.open(scenes / "JPEGImages" / "0.png")
    graph, pages = graphs_of(predictor)["predict"], []
    target = PaddedImages.of([Framing(**graph.facts["framing"]).target(image)])
    while not pages or pages[-1][3] >= 0.005:
        pages.append(graph.module(*target, torch.tensor([len(pages)])))
    boxes, scores = (torch.cat([page[index] for page in pages], 1) for index in (0, 1))
    kept = [x[own[x] >= 0.05] for x, own in zip(map(nms, boxes, scores, graph.facts["overlaps"]), scores, strict=True)]
    boxes, scores = (torch.cat([own[x] for own, x in zip(side, kept, strict=True)]) for side in (boxes, scores))
    (result,) = predictor.predict(image, threshold=0.05)
    assert scores[nms(boxes, scores, 0.8)].tolist() == pytest.approx(result["scores"], abs=0.01)
    assert result["count"]


def test_each_class_gets_the_rule_that_counts_it():
    """Cells touch, and score low. A coin has a second, shifted box, and a false alarm that scores higher than cells."""
    cells, coin = np.float32([[x, 0, x + 20, 20] for x in (0, 8, 16)]), np.float32([[50, 50, 70, 70]])
    truth = [Box(label, tuple(x)) for label, own in (("cell", cells), ("coin", coin)) for x in own.tolist()]
    coins = Boxes(np.concatenate([coin, coin + np.float32([8, 0, 8, 0]), coin + 30]), np.float32([3, 2.9, 0]))
    found = [(Scene(Path("a"), 100, 100, tuple(truth)), [[Boxes(cells, np.float32([-1, -1.1, -1.2])), coins]])] * 40
    _, rules = best_rules(["cell", "coin"], found, 0.3)
    assert rules["cell"].threshold < 0.23 < 0.5 < rules["coin"].threshold < 0.95
    assert rules["coin"].overlap < 0.42 < rules["cell"].overlap


def test_images_of_one_class_each_are_mixed_into_mosaics(scenes, pair, tmp_path):
    pure = shutil.copytree(scenes, tmp_path / "pure")
    for path in pure.glob("Annotations/*"):
        path.write_text(re.sub(r"</object>.*</object>", "</object>", path.read_text(), flags=re.DOTALL))
    for path in pure.glob("JPEGImages/*"):
        (image := Image.open(path)).resize((2 * image.width, 2 * image.height), Image.NEAREST).save(path)
    for path in pure.glob("Annotations/*"):
        path.write_text(re.sub(r"(min|max|width|height)>(\d+)", lambda x: f"{x[1]}>{2 * int(x[2])}", path.read_text()))
    usual, own = ([record.target for record in read_boxes(data).splits["train"]] for data in (scenes, pure))
    assert (needed(usual), needed(own)) == (0, len(own) // 2)
    (batch,) = first_batches(1, pure, **QUICK | {"backbone": pair, "batch_size": 32, "detect.absent_share": 0})
    assert set((batch.kinds >= 0).sum(1).tolist()) == {1, 4}
    mosaics = Mosaics(own, 9)
    for scene in mosaics.scenes():
        picture = mosaics.opened(Image.open, scene.path)
        assert (picture.size, len(scene.boxes)) == ((scene.width, scene.height), 4)
        for label, (x1, y1, x2, y2), *_ in scene.boxes:
            assert picture.getpixel((x1 + 4, y1 + 4)) == picture.getpixel((x2 - 4, y2 - 4)) == COLOURS[label]


def test_the_format_makes_no_difference_and_no_image_is_encoded_twice(train, scenes, tmp_path, monkeypatch):
    run = train(tmp_path / "first")  # It fills this test's cache.
    data = read_boxes(scenes)
    for split, own in data.splits.items():
        for kind in ("images", "labels"):
            (tmp_path / "yolo" / kind / split).mkdir(parents=True)
        for path, width, height, boxes in (record.target for record in own):
            shutil.copy(path, tmp_path / "yolo/images" / split)
            lines = []
            for label, (a, b, c, d), *_ in boxes[::-1]:
                shares = (a + c) / 2 / width, (b + d) / 2 / height, (c - a) / width, (d - b) / height
                lines.append(" ".join([str(box_classes(data).index(label)), *(f"{x:f}" for x in shares)]))
            (tmp_path / "yolo/labels" / split / f"{path.stem}.txt").write_text("\n".join(lines))
    (tmp_path / "yolo/classes.txt").write_text("\n".join(box_classes(data)))
    monkeypatch.setattr(DetectorBackbone, "patch_features", None)
    again = train(tmp_path / "run", tmp_path / "yolo")
    same_weights(run, again)
    assert again.scores == run.scores

    monkeypatch.undo()
    image, ids = scenes / "JPEGImages" / "0.png", {label: index for index, label in enumerate(box_classes(data))}
    (result,) = foveal.load(again).predict(image, threshold=0)
    assert result["category_ids"] == [ids[label] for label in result["labels"]] != []
    for words in (
        ["predict", again.folder, image],
        ["find", image, "--example", f"red={image}", "--model", again.folder],
    ):
        assert main([*map(str, words), "--out", str(out := tmp_path / f"{words[0]}.coco.json")]) == 0
        assert {"id": ids["red"], "name": "red"} in json.loads(out.read_text())["categories"]


def test_unseen_boxes_and_the_test_split_never_steer_training(run, train, scenes, tmp_path):
    shutil.copytree(scenes, changed := tmp_path / "changed")
    for file in (changed / "Annotations").iterdir():
        file.write_text(file.read_text().replace("blue</name>\n<bndbox><xmin>", "blue</name>\n<bndbox><xmin>0."))
    for record in read_boxes(changed).splits["test"]:
        Image.open(record.input).transpose(Image.FLIP_TOP_BOTTOM).save(record.input)
    again = train(tmp_path / "run", changed)
    same_weights(run, again)
    assert again.scores["test"] != run.scores["test"]


def test_a_small_detector_learns_to_follow_its_example(train, scenes, tmp_path):
    options = {"backbone": "bixt", "unseen": None, "epochs": 3, "detect.episodes": 30, "lr": 5e-3}
    scores = train(tmp_path, **options, arch={**SMALL, "embed_dim": 32, "depth": 1, "num_queries": 12}).scores["test"]
    assert scores["ap50"] > 0.3 + scores["wrong_example_ap50"]
    truth = [record.target for record in read_boxes(scenes).splits["test"]]
    results, hits = foveal.load(tmp_path).predict([scene.path for scene in truth]), 0
    for scene, result in zip(truth, results, strict=True):
        for label, box in zip(result["labels"], torch.tensor(result["boxes"]), strict=True):
            hits += any(x.label == label and box_iou(box[None], torch.tensor([x.corners])) > 0.5 for x in scene.boxes)
    assert 2 * hits / sum(len(x.boxes) + y["count"] for x, y in zip(truth, results, strict=True)) > 0.3


def test_episodes_ask_for_absent_classes_and_take_examples_from_other_images(scenes, owl):
    def first(fraction):
        settings = {"backbone": owl, "batch_size": 64, "detect.loss": "matched", "detect.absent_share": fraction}
        return first_batches(1, scenes, **QUICK | settings)[0]

    batch = first(0.5)
    assert 16 < (batch.kinds == 0).any(1).sum() < 48
    assert not any(torch.equal(*pair) for pair in zip(batch.targets, batch.examples, strict=True))
    assert (first(0.0).kinds == 0).any(1).all()


@pytest.mark.parametrize("own_examples", [False, True])
@pytest.mark.parametrize("absent", [0, 1, 9])
def test_scoring_asks_an_image_for_its_classes_and_some_others(scenes, absent, own_examples):
    data = read_boxes(scenes)
    own = [record.target for record in data.splits["train"]]
    options = {"draws": 2, "absent": absent, "own_examples": own_examples}
    asked = draw_queries(own, [box_classes(data)], **options)
    assert asked == draw_queries(own[::-1], [box_classes(data)], **options)[::-1]
    for scene, found in zip(own, asked, strict=True):
        held, first = {box.label for box in scene.boxes}, {x.label for x in found if x.draw == 0}
        assert len(first - held) == min(absent, 4 - len(held))
        assert first >= held or not own_examples
        assert all(x.example.scene != scene and x.example.box.label == x.label != x.wrong.box.label for x in found)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"unseen": "gren"}, ConfigError, "Did you mean green"),
        ({"unseen": "red,green,blue,<b>=yellow"}, DatasetError, "too few boxes outside --unseen"),
        ({"model": "bixt"}, ConfigError, "named by --backbone"),
        ({"augment.flip": True}, ConfigError, "images with boxes"),
        ({"detect.backbone_share": 1}, ConfigError, "stays frozen"),
        ({"image_size": (48, 64)}, ConfigError, "one side"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(train, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        train(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_init_keeps_its_shape_and_knows_what_it_has_seen(run, train, tmp_path):
    with pytest.raises(ConfigError, match="was trained on red"):
        train(tmp_path, init=run, unseen="red")
    with pytest.raises(ConfigError, match="Leave out --arch"):
        train(tmp_path, init=run, arch={"depth": 1})


def test_eval_recovers_the_validation_split_of_data_that_has_none(train, scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("ImageSets"))
    run = train(tmp_path / "run", tmp_path / "data", unseen="blue,red", epochs=1, arch={"depth": 1})
    scores = foveal.load(run).evaluate(tmp_path / "data", quiet=True)
    assert (scores["split"], scores["count"]) == ("val", run.scores["val"]["count"])
    assert foveal.compare(run)[0]["macs"] > 0


@pytest.mark.parametrize("options", [{}, {"backbone": "bixt"}, {"detect.pretrain": True}], ids=str)
def test_mixed_precision_accumulation_and_a_time_budget(train, tmp_path, options):
    run = train(tmp_path, precision="bf16", optim={"accumulate": 2}, epochs=None, minutes=0.01, **options)
    assert all(x.isfinite().all() for x in load_file(run.folder / "model.safetensors").values())


def test_a_large_image_is_trained_on_in_tiles(scenes, tmp_path):
    large = shutil.copytree(scenes, tmp_path / "large")
    for path in large.glob("JPEGImages/*"):
        (image := Image.open(path)).resize((4 * image.width, 4 * image.height), Image.NEAREST).save(path)
    for path in large.glob("Annotations/*"):
        path.write_text(re.sub(r"(min|max|width|height)>(\d+)", lambda x: f"{x[1]}>{4 * int(x[2])}", path.read_text()))
    settings = {"backbone": "bixt", "batch_size": 32, "detect.tile": 128, "detect.absent_share": 0}
    (batch,) = first_batches(1, large, **QUICK | settings)
    stride = batch.targets.shape[1] // batch[1][:, 0].max()
    assert batch.boxes[..., 2].max() > 0.45  # None is so wide in a whole image.
    for pixels, (rows, columns), boxes, kinds in zip(*batch[:2], batch.boxes, batch.kinds, strict=True):
        for x, y, *_ in boxes[kinds >= 0].tolist():
            centre = pixels[int(y * rows * stride), int(x * columns * stride)]
            assert (centre - torch.tensor(list(COLOURS.values()))).abs().amax(1).min() < 10


def test_boxes_beside_captions_need_the_task_named(tmp_path):
    captions = {"images": [{"id": 0, "file_name": "a.jpg"}], "annotations": [{"image_id": 0, "caption": "A dog."}]}
    files = {"annotations/instances_train.json": coco(), "annotations/captions_train.json": json.dumps(captions)}
    build(tmp_path, {**files, "train/a.jpg": None})
    with pytest.raises(ConfigError, match="--task detect or --task match"):
        prepare(tmp_path)
    # A setting of another task is refused with the name of the task that was chosen.
    boxes, captions = (tmp_path / name for name in files)
    for data, options, task in (
        (tmp_path, {"unseen": "dog"}, "boxes"),
        (boxes, {}, "boxes"),
        (captions, {}, "captions"),
    ):
        with pytest.raises(ConfigError, match=f"this run is on images .* {task}"):
            prepare(data, augment={"mixup": 1}, **options)
