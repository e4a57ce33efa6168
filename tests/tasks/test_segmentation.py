import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from box_files import build
from conftest import assert_near, randomised
from interruptions import first_batches
from PIL import Image
from sklearn.metrics import jaccard_score
from tiny_items import SMALL, write_masks
from tiny_vits import from_transformers

import foveal
from foveal.cli import main
from foveal.errors import ConfigError, DatasetError
from foveal.tasks.segment.metrics import ConfusionMatrix, losses

pytestmark = pytest.mark.usefixtures("no_charts")

QUICK = {**SMALL, "model": "bixt", "epochs": 8}


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    return write_masks(tmp_path_factory.mktemp("data") / "boxes")


@pytest.fixture(scope="module")
def segmenter(masks, tmp_path_factory):
    return foveal.train(masks, out=tmp_path_factory.mktemp("runs") / "a", **QUICK)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    torch.manual_seed(0)
    from_transformers("Dinov2").save_pretrained(folder := tmp_path_factory.mktemp("backbone"))
    return folder


def test_the_scores_are_those_of_the_predicted_masks_at_full_size(masks, segmenter, capsys):
    assert main(["eval", str(segmenter.folder), str(masks), "--json"]) == 0
    scores, results = json.loads(capsys.readouterr().out), foveal.load(segmenter).predict(masks / "test" / "images")
    truths = [np.asarray(Image.open(result["input"].replace("images", "masks"))) for result in results]
    assert [result["mask"].shape for result in results] == [truth.shape for truth in truths]
    true, found = (np.concatenate([x[1:].ravel() for x in arrays]) for arrays in (truths, [r["mask"] for r in results]))
    assert scores["miou"] == pytest.approx(jaccard_score(true, found, average="macro"), abs=1e-3)
    assert scores["miou"] == segmenter.scores["test"]["miou"] > 0.8
    assert (scores["elements"], scores["count"]) == (len(true), 8)
    assert "<b>red" not in segmenter.report.read_text(encoding="utf-8")
    assert foveal.compare(segmenter)[0]["miou"] == scores["miou"]


def test_predict_writes_masks_and_overlays_under_the_inputs_names(masks, segmenter, tmp_path, capsys):
    inputs = [str(masks / split / "images" / "1.png") for split in ("test", "val")]
    assert main(["predict", str(segmenter.folder), *inputs, "--out", str(tmp_path / "found.csv")]) == 0
    assert sorted(path.name for path in (tmp_path / "found").iterdir()) == [
        "1-2-overlay.jpg",
        "1-2.png",
        "1-overlay.jpg",
        "1.png",
    ]
    assert (
        np.asarray(Image.open(tmp_path / "found" / "1.png")) == foveal.load(segmenter).predict(inputs)[0]["mask"]
    ).all()
    assert (tmp_path / "found.csv").read_text("utf-8-sig").startswith("input,mask,floor,<b>red,'=green")
    assert main(["predict", str(segmenter.folder), *inputs, "--out", str(Path(inputs[0]).parent), "--overwrite"]) == 2
    assert main(["explain", str(segmenter.folder), inputs[0], "--out", str(tmp_path / "maps")]) == 0
    assert len(list((tmp_path / "maps").iterdir())) == 2


def test_a_large_sideways_photo_gets_an_upright_mask_of_its_own_size(masks, segmenter, tmp_path):
    """So large that its logits are decoded in several bands."""
    image, truth = (
        Image.open(masks / "test" / kind / "0.png").resize((2000, 1600), Image.Resampling.NEAREST)
        for kind in ("images", "masks")
    )
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.jpg", exif=exif)
    (result,) = foveal.load(segmenter).predict(tmp_path / "photo.jpg")
    assert (result["mask"] == np.asarray(truth)).mean() > 0.85


@pytest.mark.parametrize(
    "options",
    [
        {"model": "bixt", "segment.head": "linear", "augment.window": 0.7, "augment.flip": True, "input.cache_gb": 0},
        {"model": "transformer", "input.fit": "stretch", "segment.detail": False, "precision": "bf16"},
        {"model": "defocus_mamba", "optim.checkpointing": True, "optim.accumulate": 2},
        {},
        {"model": "lspt"},
        {"model": "lora"},
        {"model": "finetune", "segment.head": "linear"},
    ],
)
def test_other_trunks_and_heads_train_load_and_explain(options, masks, backbone, tmp_path):
    own = (
        SMALL
        if options.get("model", "linear") not in ("linear", "lspt", "lora", "finetune") or "config" in options
        else {"backbone": backbone}
    )
    run = foveal.train(masks, out=tmp_path, **{"device": "cpu", "quiet": True, "epochs": 1} | own | options)
    predictor = foveal.load(run, device="cpu")
    for split in ("val", "test"):
        assert predictor.evaluate(masks, split=split)["loss"] == pytest.approx(run.scores[split]["loss"], rel=1e-4)
    assert predictor.explain(masks / "test" / "images" / "0.png", layer=-1)
    assert options or not any(".vit." in key for key in predictor.model.own_state())


def test_a_classifier_loses_its_last_layer_and_a_segmenter_keeps_its_head(masks, segmenter, tmp_path):
    classifier = foveal.create_model("bixt", num_classes=2, embed_dim=16, depth=3)
    still = {"epochs": 1, "lr": 1e-9, "quiet": True, "image_size": 32, "adapt.fallback": False}
    run = foveal.train(masks, out=tmp_path / "a", init=foveal.save(classifier, tmp_path / "classifier"), **still)
    torch.testing.assert_close(
        foveal.load(run, device="cpu").model.tower.trunk.blocks.state_dict(), classifier.trunk.blocks[:2].state_dict()
    )
    again = foveal.train(masks, out=tmp_path / "b", init=segmenter, **still)
    torch.testing.assert_close(*(foveal.load(x).model.head.fc.weight for x in (again, segmenter)))


def test_a_segmenter_from_python_is_saved_and_loaded(masks, segmenter, tmp_path):
    model, images = (
        randomised(foveal.create_model("bixt", task="segment", num_classes=3)).eval(),
        torch.randn(1, 3, 21, 35),
    )
    assert foveal.load(foveal.save(model, tmp_path / "a"), device="cpu").model(images).equal(model(images))
    copy = foveal.load(foveal.save(foveal.load(segmenter).model, tmp_path / "b"))
    assert copy.evaluate(masks)["miou"] == segmenter.scores["test"]["miou"]


@pytest.mark.parametrize("stride", [2, 4, 8, 16])
@pytest.mark.parametrize("head", ["linear", "fpn"])
@pytest.mark.parametrize("size", [(1, 1), (3, 50), (37, 45)])
def test_sampled_logits_are_those_of_the_whole_image_at_any_size(stride, head, size):
    model = foveal.create_model("bixt", task="segment", num_classes=3, embed_dim=16, stride=stride, head=head)
    images, model = torch.randn(2, 3, *size), randomised(model).eval()
    centres = torch.nn.functional.affine_grid(torch.eye(2, 3).expand(2, 2, 3), images.shape, align_corners=False)
    assert_near(model(images, places=centres.flatten(1, 2)), model(images).flatten(2).mT)
    assert_near(model(images[1:]), model(images)[1:])


@pytest.mark.parametrize("fit", ["pad", "stretch"])
def test_labels_move_with_their_pixels(fit, masks):
    options = {"batch_size": 24, "image_size": (96, 128), "input": {"fit": fit, "normalise": "imagenet"}}
    (batch,) = first_batches(1, masks, augment={"flip": True, "jitter": 0, "window": 0.8}, **QUICK | options)
    sampled = torch.nn.functional.grid_sample(batch.inputs, batch.places[:, None], align_corners=False)[:, :, 0]
    red, green = sampled[:, 0] * 0.229 + 0.485, sampled[:, 1] * 0.224 + 0.456
    seen = (red - green > 0.3) + 2 * (green - red > 0.3)
    assert (seen == batch.targets)[batch.targets >= 0].float().mean() > 0.98
    assert (batch.targets < 0).float().mean() > (0.02 if fit == "pad" else 0)


def test_ignored_elements_add_nothing_to_the_loss():
    logits, targets = torch.randn(1, 9, 3, requires_grad=True), torch.tensor([[0, 1, 1, 0, 1, 0, -1, -1, -1]])
    torch.testing.assert_close(losses(logits, targets, 1.0), losses(logits[:, :6], targets[:, :6], 1.0))
    assert [float(x.detach()) for x in losses(logits, torch.full((1, 9), -1), 1.0).values()] == [0, 0]


def test_shapenetparts_means():
    matrix = ConfusionMatrix(["wing", "tail", "handle"])
    for category, found, true in [("plane", [0, 0, 0], [0, 0, 1]), ("plane", [0, 0], [0, 0]), ("mug", [2, 0], [2, 2])]:
        matrix.add(0, torch.tensor(found), torch.tensor(true), category)
    scores = matrix.scores()
    assert scores["instance_miou"] == pytest.approx((1 / 3 + 1 + 1 / 2) / 3)
    assert scores["category_miou"] == pytest.approx((2 / 3 + 1 / 2) / 2)


def test_a_strange_value_in_a_test_mask_is_named_before_training(masks, tmp_path):
    changed = shutil.copytree(masks, tmp_path / "data")
    Image.fromarray(np.full((32, 40), 7, np.uint8)).save(changed / "test" / "masks" / "0.png")
    with pytest.raises(DatasetError, match=r"0\.png holds 7"):
        foveal.train(changed, out=tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()


def test_a_data_sets_masks_are_not_segmented_and_its_class_list_must_agree(masks, segmenter, tmp_path):
    changed, predictor = shutil.copytree(masks, tmp_path / "data"), foveal.load(segmenter)
    assert len(predictor.predict(changed / "test")) == 8
    (changed / "classes.txt").write_text("floor\n=green\n<b>red\n")
    with pytest.raises(DatasetError, match=r"classes\.txt gives other values"):
        predictor.evaluate(changed)


def test_with_no_splits_eval_scores_what_was_held_out(masks, tmp_path):
    data = shutil.copytree(masks / "train", tmp_path / "data")
    run = foveal.train(data, out=tmp_path / "run", **QUICK | {"epochs": 1, "segment.ignore": "0,255"})
    predictor = foveal.load(run)
    scores = predictor.evaluate(data)
    assert (scores["split"], scores["miou"], predictor.classes) == ("val", run.scores["val"]["miou"], ["1", "2"])


def test_boxes_beside_masks_name_the_flag_that_decides(tmp_path):
    box = "<object><name>a</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></object>"
    build(tmp_path, {"Annotations/a.xml": f"<annotation><filename>a.jpg</filename>{box}</annotation>"})
    for name in ("JPEGImages/a.jpg", "SegmentationClass/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (8, 8)).save(tmp_path / name)
    with pytest.raises(ConfigError, match=r"both boxes and masks. Choose with --task detect or --task segment"):
        foveal.train(tmp_path, out=tmp_path / "run")
