import itertools
import math
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from conftest import assert_near, randomised
from tiny_scenes import SMALL, tiny_owl
from tiny_vits import from_transformers, two_towers
from torchvision.ops import box_convert, generalized_box_iou, sigmoid_focal_loss

import foveal
from foveal.errors import ConfigError, ModelError
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.build import outline_detector, untrained
from foveal.models.detector.decoder import BoxBias
from foveal.models.detector.opening import open_detector_backbone
from foveal.tasks.detect.losses import (
    GroundTruth,
    contrastive_loss,
    detection_losses,
    generalised_iou,
    graded_losses,
    match,
    set_losses,
)
from foveal.tasks.detect.metrics import average_precision, match_boxes, match_image, score_of_best_f1


def pictures(stride, *grids):
    return PaddedImages.of(
        [torch.randint(256, (r * stride, c * stride, 3), dtype=torch.uint8) for r, c in grids], stride
    )


def episodes(stride):
    boxes = torch.tensor([[0.1, 0.2, 0.7, 0.9], [0.0, 0.0, 1.0, 1.0]])
    return pictures(stride, (4, 3), (1, 4)), pictures(stride, (2, 1), (2, 2)), boxes


def alone(images, index):
    return PaddedImages.of(
        [images.data[index, : images.grid_sizes[index, 0] * 8, : images.grid_sizes[index, 1] * 8]], 8
    )


def small(owl, backbone, **options):
    return foveal.create_model(
        "iadetr", backbone=owl if backbone == "owl" else backbone, **SMALL | {"image_size": 32} | options
    )


@torch.no_grad()
def test_the_untrained_search_is_owl_vits(tmp_path):
    theirs, model = tiny_owl(tmp_path), untrained(tmp_path).eval()
    images = pictures(8, (8, 8), (8, 8))
    features = theirs.image_embedder(torch.stack([model.backbone.normalised(x) for x in images.data]))[0]
    flat, whole = features.flatten(1, 2), torch.tensor([[0.0, 0.0, 1.0, 1.0]])
    boxes = box_convert(theirs.box_predictor(flat, features), "cxcywh", "xyxy").clamp(0, 1)
    clue = model.embed_examples(alone(images, 1), whole)
    found = model.search(model.encode_images(alone(images, 0)), clue).layers[-1]
    assert_near(box_convert(found.boxes, "cxcywh", "xyxy"), boxes[:1])
    assert_near(found.logits, theirs.class_predictor(flat[:1], clue.vector[None])[0])

    embeddings, areas = theirs.class_predictor(flat)[1][1], (boxes[1, :, 2:] - boxes[1, :, :2]).prod(1)
    near = embeddings[areas >= 0.8 * areas.max()]
    assert_near(
        clue.vector[0], F.normalize(near[(near @ embeddings.mean(0)).argmin()] - 0.3 * embeddings.mean(0), dim=0)
    )


def test_a_smaller_image_keeps_the_boxes_of_its_cells_in_pixels(owl):
    eye = open_detector_backbone(owl)
    torch.nn.init.zeros_(eye.net.box3.weight)
    whole, part = (eye([torch.zeros(*size, 3, dtype=torch.uint8)], [0])[0][..., -6:-2] for size in ((64, 64), (24, 40)))
    assert_near(part * torch.tensor([40, 24, 40, 24]), whole[:3, :5] * 64)


@torch.no_grad()
def test_the_second_backbone_is_siglips_tower(pair):
    theirs = transformers.SiglipVisionModel.from_pretrained(pair.split("+", 1)[1]).eval()
    image = torch.randint(256, (16, 16, 3), dtype=torch.uint8)
    tokens = theirs(image.permute(2, 0, 1)[None] / 127.5 - 1).last_hidden_state[0]
    doubled = image.repeat_interleave(2, 0).repeat_interleave(2, 1)  # OWL-ViT's patches are twice as wide.
    found = open_detector_backbone(pair)([doubled], [0])[0][..., :32].flatten(0, 1)
    assert_near(found, tokens / (tokens.abs() + 0.01).sqrt(), 1e-3)


def test_either_backbone_of_a_pair_may_move_and_neither_may_change(pair, owl, tmp_path):
    first, second = (shutil.copytree(x, tmp_path / name) for x, name in zip(pair.split("+", 1), "ab", strict=True))
    folder = foveal.save(small(f"{first}+{second}", "owl"), tmp_path / "model")
    moved = second.rename(tmp_path / "c")
    with pytest.raises(ModelError, match="which is gone"):
        foveal.load(folder)
    for given in (moved, pair):
        assert foveal.load(folder, backbone=given).model.backbone.second_channels == 32
    foveal.export(foveal.load(folder, backbone=pair), out=tmp_path / "published", format="folder")
    assert "second" in foveal.load(tmp_path / "published").model.backbone.name
    two_towers("Siglip").save_pretrained(moved)
    with pytest.raises(ModelError, match="other weights"):
        foveal.load(folder, backbone=moved)
    for given, error, message in (
        (f"{owl}+{owl}", ModelError, "must be a SigLIP"),
        (f"{moved}+{moved}", ConfigError, "Only OWL"),
    ):
        with pytest.raises(error, match=message):
            untrained(given)


def test_the_default_goes_on_without_a_second_backbone_that_cannot_be_had(owl, tmp_path, monkeypatch):
    given = f"{owl}+{tmp_path}"
    with pytest.raises(ModelError, match=r"no config\.json"):
        untrained(given)
    monkeypatch.setattr("foveal.models.detector.opening.DEFAULT_PAIR", given)
    with pytest.warns(UserWarning, match="OWL-ViT works alone"):
        assert untrained(given).backbone.name == str(owl)


@pytest.mark.parametrize(("fusion", "both"), [("indirect", True), ("double", False), ("misaligned", True)])
def test_a_new_decoder_on_owl_vit_changes_nothing(owl, pair, fusion, both):
    inputs, owl = episodes(8), pair if both else owl
    found, plain = (
        small(owl, "owl", fusion=fusion, num_queries=4).eval()(*inputs).layers[-1],
        untrained(owl)(*inputs).layers[-1],
    )
    logits, best = plain.logits[..., 0].topk(4)
    assert_near(found.logits[..., 0], logits)
    assert_near(found.boxes, plain.boxes.gather(1, best[..., None].expand(-1, -1, 4)), 2e-4)


@pytest.mark.parametrize(
    ("backbone", "fusion"), list(itertools.product(["owl", "bixt"], ["indirect", "double", "misaligned"]))
)
def test_an_answer_depends_on_the_example_and_never_on_the_batch(pair, backbone, fusion):
    model = small(pair, backbone, fusion=fusion, similarity=fusion == "double")
    model, (targets, examples, boxes) = randomised(model).eval(), episodes(8)
    together = model(targets, examples, boxes).layers[-1]
    for index in (0, 1):
        own = model(alone(targets, index), alone(examples, index), boxes[[index]]).layers[-1]
        assert_near(own.logits[0].clamp(min=-99), together.logits[index].clamp(min=-99))
        assert_near(own.boxes[0], together.boxes[index])
    other = model(alone(targets, 1), alone(examples, 0), boxes[[0]]).layers[-1]
    assert (other.logits - own.logits).abs().max() > 1e-5


def test_the_extra_queries_are_unseen_by_the_others_and_gone_at_inference(owl):
    model, inputs = randomised(small(owl, "bixt", extra_queries=9)), episodes(8)
    training, found = model.train()(*inputs).layers[-1], model.eval()(*inputs).layers[-1]
    assert (training.boxes.shape[1], found.boxes.shape[1]) == (15, 6)
    assert_near(training.boxes[:, :6], found.boxes)


def test_a_box_loss_reaches_one_layer_back(owl):
    model = randomised(small(owl, "bixt", depth=3))
    model(*episodes(8)).layers[2].boxes.sum().backward()
    assert [layer.head_box[-1].weight.grad is not None for layer in model.decoder.layers] == [False, True, True]


def test_the_box_bias_is_a_sum_over_the_two_axes():
    bias, box = BoxBias(2, 8, unit=16.0), torch.tensor([[[0.5, 0.25, 0.2, 0.5]]])
    found = bias(box, torch.tensor([[4, 5]]), (4, 5))[0, :, 0].unflatten(1, (4, 5))
    for row, column in itertools.product(range(4), range(5)):  # The image is 80 × 64, and the box from 32, 0 to 48, 32.
        u, v = 16 * column + 8.0, 16 * row + 8.0
        assert_near(
            found[:, row, column], bias.across(torch.tensor([32 - u, 48 - u])) + bias.down(torch.tensor([-v, 32 - v]))
        )


def saved_timm(folder, name, **options):
    model = timm.create_model(name, **options)
    timm.models._hub.save_for_hf(model, folder, model_args=options, safe_serialization=True)
    return folder


@pytest.mark.parametrize("kind", ["bixt", "perceiver", "defocus_mamba", "defocus_vit", "dinov2", "resnet", "swin"])
def test_any_trunk_is_a_backbone_and_every_weight_trains(tmp_path, kind):
    backbone = kind
    if kind == "dinov2":
        from_transformers("Dinov2").save_pretrained(backbone := tmp_path / "vit")
    elif kind == "resnet":
        backbone = saved_timm(tmp_path / "timm", "test_resnet")
    elif kind == "swin":
        backbone = saved_timm(tmp_path / "timm", "swinv2_small_window16_256", embed_dim=12, depths=(1, 1, 2, 1))
    stride = open_detector_backbone(backbone).stride
    model = randomised(small(None, backbone, image_size=4 * stride, example_size=2 * stride, extra_queries=4))
    model.prepare_training(1.0, contrast=True)
    inputs, boxes = episodes(stride), torch.rand(2, 2, 4) / 2 + 0.2
    truth = GroundTruth(boxes, torch.tensor([[0, 1], [0, 1]]), torch.tensor([[-1, 3], [-1, 3]]))
    sum(detection_losses(model(*inputs, contrast=True), truth, contrast=True).values()).backward()
    own = {name: p for name, p in model.named_parameters() if p.requires_grad and not name.startswith("backbone.")}
    assert [name for name, p in own.items() if p.grad is None or not p.grad.isfinite().all()] == []
    assert any(p.grad is not None and p.grad.any() for p in model.backbone.parameters())

    loaded = foveal.load(foveal.save(model, tmp_path / "model")).model
    assert_near(loaded(*inputs).layers[-1].boxes, model.eval()(*inputs).layers[-1].boxes)


def test_the_papers_sizes():
    model = outline_detector("iadetr_swin_s")
    layer = model.decoder.layers[0]
    assert (len(model.decoder.layers), model.groups, layer.reading.attention.num_heads) == (6, [300, 1500], 8)
    assert (layer.reading.mlp[1][0].weight.shape, layer.bias.across[0].weight.shape) == ((2048, 256), (512, 2))
    assert (layer.bias.unit, model.proposal_network.neck.groups, model.proposal_network.likeness) == (16, 32, None)


def test_a_changed_backbone_is_refused(owl, tmp_path):
    folder, other = foveal.save(small(owl, "owl"), tmp_path / "model"), tiny_owl(tmp_path / "other")
    torch.nn.init.normal_(other.box_head.dense1.weight)
    other.save_pretrained(tmp_path / "other")
    assert (folder / "model.safetensors").stat().st_size < 100_000
    with pytest.raises(ModelError, match="other weights"):
        foveal.load(folder, backbone=tmp_path / "other")
    with pytest.raises(ConfigError, match="Only OWL-ViT"):
        untrained("bixt")


def test_matching_and_losses_are_the_papers():
    logits, boxes, true = torch.randn(1, 5, 2), torch.rand(1, 5, 4) / 2 + 0.1, torch.rand(1, 4, 4) / 2 + 0.1
    truth = GroundTruth(true, torch.tensor([[0, -1, 1, 0]]), torch.zeros(1, 4))
    overlap = generalized_box_iou(*(box_convert(x[0], "cxcywh", "xyxy") for x in (boxes, true)))
    assert_near(generalised_iou(boxes[0, :, None], true[0]), overlap)

    def cost(query, place):
        p = float(logits[0, query, truth.kinds[0, place]].sigmoid())
        score = -0.25 * (1 - p) ** 2 * math.log(p) + 0.75 * p**2 * math.log(1 - p)
        return 2 * score + 5 * (boxes[0, query] - true[0, place]).abs().sum() - 2 * overlap[query, place]

    places = [0, 2, 3]
    best = list(min(itertools.permutations(range(5), 3), key=lambda queries: sum(map(cost, queries, places))))
    pairs = match(logits, boxes, truth)
    assert dict(pairs[[2, 1]].T.tolist()) == dict(zip(places, best, strict=True))
    wanted, losses = torch.zeros(1, 5, 2), set_losses(logits, boxes, truth, pairs)
    wanted[0, best, [0, 1, 0]] = 1
    assert_near(losses["score"], 2 * sigmoid_focal_loss(logits, wanted, reduction="sum") / 3)
    assert_near(losses["l1"], 5 * (boxes[0, best] - true[0, places]).abs().sum() / 3)
    assert_near(losses["giou"], 2 * (1 - overlap[best, places]).mean())


def test_the_contrastive_loss_is_the_papers():
    vectors, classes = torch.randn(6, 4, requires_grad=True), [7, 7, -1, 2, 7, -1]
    w, by_class = F.normalize(vectors), []
    for label in (7, 2):
        own, others = [w[i] for i in range(6) if classes[i] == label], w[[c != label for c in classes]].detach()
        shares = [(2 * a @ b).exp() / ((2 * a @ b).exp() + (2 * others @ a).exp().sum()) for a in own for b in own]
        by_class.append(-torch.stack(shares).log().mean())
    found, wanted = contrastive_loss(vectors, torch.tensor(classes)), 2 * torch.stack(by_class).mean()
    assert_near(found, wanted)
    assert_near(*(torch.autograd.grad(loss, vectors)[0] for loss in (found, wanted)))


def test_graded_losses_teach_objects_from_every_class_and_matches_from_one():
    boxes = torch.tensor([[[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2], [0.2, 0.8, 0.1, 0.1]]])
    logits = torch.zeros(1, 3, 2, requires_grad=True)
    losses = graded_losses(logits, boxes, GroundTruth(boxes[:, :2], torch.tensor([[0, 1]]), torch.tensor([[0, 1]])))
    assert (torch.autograd.grad(losses["score"], logits)[0][0] < 0).tolist() == [
        [True, True],
        [False, True],
        [False, False],
    ]
    assert losses["l1"] == 0


@pytest.mark.parametrize("graded", [False, True])
def test_a_batch_with_nothing_to_find_has_a_finite_loss(owl, graded):
    nothing = GroundTruth(torch.zeros(2, 0, 4), torch.zeros(2, 0).long(), torch.zeros(2, 0).long())
    losses = detection_losses(small(owl, "owl")(*episodes(8)), nothing, contrast=True, graded=graded)
    assert losses["score"] > 0
    assert [float(losses[name].detach()) for name in ("l1", "giou", "contrast")] == [0, 0, 0]


def test_average_precision_is_pooled_over_images():
    thing, elsewhere, none = np.array([[0.0, 0, 10, 10]]), np.array([[50.0, 50, 60, 60]]), np.zeros((0, 4))
    matches = [
        match_image(np.concatenate([thing, thing + 1]), np.array([0.9, 0.5]), thing, none),  # With a duplicate.
        match_image(thing, np.array([0.8]), none, none),  # The class is absent.
        match_image(np.concatenate([elsewhere, thing]), np.array([0.95, 0.7]), thing, np.array([[40.0, 40, 99, 99]])),
        match_image(none, np.zeros(0), thing, none),
    ]
    assert average_precision(matches) == pytest.approx((1 + 2 / 3) / 3)
    assert score_of_best_f1(matches) == pytest.approx(0.7)
    assert (average_precision([]), score_of_best_f1([])) == (0, None)


def test_a_detection_takes_the_best_true_box_that_is_still_free():
    true = np.array([[0.0, 0, 10, 10], [2, 0, 12, 10]])
    assert match_boxes(true[[0, 0, 0]], true, true[:0])[0].tolist() == [True, True, False]


def test_saved_weights_keep_the_names_of_the_first_format():
    model, other = (foveal.create_model("iadetr", backbone="bixt", embed_dim=16, depth=1) for _ in range(2))
    saved = model.own_state()
    assert {key.partition(".")[0] for key in saved} == {"eye", "opening", "decoder", "head_contrast"}
    other.load_state_dict(saved)
    torch.testing.assert_close(other.state_dict(), model.state_dict())
    torch.nn.Sequential(other).load_state_dict({f"0.{key}": x for key, x in saved.items()})
    other.load_state_dict(model.state_dict())
