import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import assert_near, randomised
from safetensors.torch import save_file
from torchvision.models.detection import FasterRCNN

import foveal
from foveal.cli import main
from foveal.errors import ConfigError, ModelError
from foveal.models.defocus.classifier import loss_terms
from foveal.models.defocus.dropping import DropSchedule
from foveal.models.defocus.focus import over_focus
from foveal.models.defocus.trunk import tiled_order
from foveal.types import Tokens

FAMILIES = ["defocus_mamba", "defocus_vit", "defocus_retnet"]
each_family = pytest.mark.parametrize("name", FAMILIES)
UNSCALED = {"rope_scale": 1.0, "delta_scale": 1.0}
GOLDEN = {
    "cls": {"group_size": 16, **UNSCALED},
    "cls_tiled": {"group_size": 8, "rope_scale": 4.0, "delta_scale": 2.0, "tile": (3, 3)},
    "cls_plain": {"group_size": 8, "delta_scale": 1.0},
    "backbone": {"group_size": 8, "rope_scale": 20.0, "delta_scale": 4.57, "tile": (2, 2)},
}
TINY = {"model": "defocus_mamba", "arch": {"embed_dim": 16, "depth": 2, "stride": 4}, "batch_size": 8, "quiet": True}
TINY |= {"adapt.fallback": False}


def tiny(name="defocus_mamba", **options):
    options = {"embed_dim": 16, "depth": 2, "patch_size": 4, "num_classes": 5, **options}
    return randomised(foveal.create_model(name, **options)).eval()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", GOLDEN)
def test_imported_models_give_the_golden_vectors(defocus_golden, tmp_path, name, backend):
    case = defocus_golden(name)
    save_file(defocus_golden(f"{name}.weights"), tmp_path / "model.safetensors")
    model = foveal.import_checkpoint(tmp_path / "model.safetensors", "defocus_mamba", **GOLDEN[name])
    x = case["input"].clone().requires_grad_()
    with foveal.use_backend(backend):
        y = model(x, auxiliary=True) if "train_loss" in case else model(x)
    y.backward(case["cotangent"])
    assert_near(y, case["output"])
    assert_near(x.grad, case["input_grad"])
    if "train_loss" in case:
        assert_near(sum(loss_terms(y, case["soft_target"], F.cross_entropy))[None], case["train_loss"])
        assert_near(model(x), case["output"][:, -1])
        assert_near(foveal.load(foveal.save(model, tmp_path / "saved")).model(x), case["output"][:, -1])


@pytest.fixture
def published(defocus_golden, tmp_path, monkeypatch):
    """Laid out as the authors save theirs, with a configuration that pickles as yacs's does."""

    class CfgNode(dict):
        def __init__(self, **values):
            super().__init__(values)
            self.__dict__.update(__immutable__=True, __deprecated_keys__=set(), __renamed_keys__={})

    CfgNode.__module__, CfgNode.__qualname__ = "yacs.config", "CfgNode"
    weights = defocus_golden("cls.weights")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "yacs", types.ModuleType("yacs"))
        patch.setitem(sys.modules, "yacs.config", types.SimpleNamespace(CfgNode=CfgNode))
        config = CfgNode(MODEL=CfgNode(NAME="base", DEPTHS=[2, 2]), BETAS=(0.9, 0.999))
        saved = {
            "max_accuracy": np.float64(82),
            "model": weights,
            "model_ema": {key: x * 2 for key, x in weights.items()},
            "config": config,
        }
        torch.save(saved | {"optimizer": {"state": {0: {"step": torch.tensor(1)}}}, "epoch": 299}, tmp_path / "a.pth")
    return tmp_path / "a.pth"


def test_a_file_with_a_pickled_config_opens_without_yacs(published, defocus_golden, tmp_path, capsys):
    case = defocus_golden("cls")
    averaged = foveal.import_checkpoint(published, "defocus_mamba", ema=True, **GOLDEN["cls"])
    assert_near(averaged.trunk.cls_token, 2 * case["weights.cls_token"])
    assert "yacs.config" not in sys.modules
    command = ["import", str(published), "defocus_mamba", "--out", str(tmp_path / "m"), "--group-size", "16"]
    assert main(command) == 2
    assert "--delta-scale and --rope-scale" in capsys.readouterr().err
    assert main([*command, "--rope-scale", "1", "--delta-scale", "1"]) == 0
    assert_near(foveal.load(tmp_path / "m").model(case["input"]), case["output"][:, -1])


def test_import_never_guesses(published, defocus_golden, tmp_path):
    with pytest.raises(ConfigError, match="patch_size is 16 by the name"):
        foveal.import_checkpoint(published, "defocus_mamba_base")
    with pytest.raises(ConfigError, match="num_heads is not a setting"):
        foveal.import_checkpoint(published, "defocus_mamba", num_heads=2)
    with pytest.raises(ConfigError, match="No checkpoints are published"):
        foveal.import_checkpoint(published, "defocus_vit")
    weights = {f"backbone.{key}": x for key, x in defocus_golden("backbone.weights").items()}
    torch.save({"state_dict": weights | {"neck.weight": torch.zeros(1)}, "meta": {}}, tmp_path / "det.pth")
    with pytest.raises(ConfigError, match="does not show tile"):
        foveal.import_checkpoint(tmp_path / "det.pth", "defocus_mamba", **GOLDEN["cls"])
    with pytest.raises(ModelError, match="no averaged weights"):
        foveal.import_checkpoint(tmp_path / "det.pth", "defocus_mamba", ema=True)
    with pytest.warns(UserWarning, match="Only the backbone"):
        backbone = foveal.import_checkpoint(tmp_path / "det.pth", "defocus_mamba", **GOLDEN["backbone"])
    assert_near(backbone(defocus_golden("backbone")["input"]), defocus_golden("backbone")["output"])


@pytest.mark.parametrize(
    ("name", "count", "within"),
    [
        ("defocus_mamba_small", 25_092_944, 0),
        ("defocus_mamba_base", 92_650_832, 0),
        ("defocus_mamba_large", 330_117_840, 0),
        ("defocus_mamba_large_21k", 458_206_626, 0),
        ("defocus_vit_base", 87_400_000, 50_000),
    ],
)
def test_published_parameter_counts(name, count, within):
    with torch.device("meta"):
        assert abs(sum(p.numel() for p in foveal.create_model(name).parameters()) - count) <= within


@each_family
@pytest.mark.parametrize("options", [{}, {"tile": (2, 2), "pos_embed": True}, {"class_token": False}], ids=str)
@torch.no_grad()
def test_rows_as_they_arrive_give_the_images_prediction(name, options):
    model, images, state, seen = tiny(name, **options), torch.randn(2, 3, 22, 18), None, 0
    model.set_input_size((22, 18))
    for rows in images.split([1, 0, 2, 6, 7, 6], 2):
        logits, state = model.step(rows, state)
        seen += rows.shape[2]
        if seen == 22 or "pos_embed" not in options:
            assert_near(logits, model(images[:, :, :seen]))


@each_family
@torch.no_grad()
def test_patches_one_by_one_give_the_images_prediction(name):
    model, images, state, other = tiny(name), torch.randn(2, 3, 8, 12), None, None
    patches = F.unfold(images, 4, stride=4).mT.unflatten(2, (3, 4, 4))
    for index in range(6):
        state, other = model.feed(patches[:, index : index + 1], state), model.feed(patches[:, index], other)
    for stream in (state, other, model.feed(patches)):
        assert_near(model.predict(stream), model(images))


def test_mistakes_in_a_stream_are_named():
    model = tiny(pos_embed=True, img_size=8)
    for rows in (1, 4, 8):
        with pytest.raises(ConfigError, match="were 8 wide"):
            model.feed(torch.zeros(1, 3, rows, 12), model.feed(torch.zeros(1, 3, 8 if rows > 1 else 1, 8)))
    with pytest.raises(ConfigError, match="set for rows 8 wide, not 4"):
        model.feed(torch.zeros(1, 3, 8, 4))
    with pytest.raises(ConfigError, match="another model"):
        model.predict(tiny(depth=1).feed(torch.zeros(1, 3, 4, 8)))
    with pytest.raises(ConfigError, match="a class below 5"):
        model.focus_maps(torch.zeros(1, 3, 8, 8), [5], layers=0)
    with pytest.raises(ConfigError, match="ends after 4 tokens"):
        model.feed(torch.zeros(1, 3, 12, 8))
    with pytest.raises(ConfigError, match=r"\(batch, patches, 3, 4, 4\)"):
        model.feed(torch.zeros(1, 2, 3, 5, 5))
    with pytest.raises(ConfigError, match="got a tuple"):
        model.feed(torch.zeros(1, 3, 4, 8), model.step(torch.zeros(1, 3, 4, 8)))
    with pytest.raises(ConfigError, match="no stream"):
        tiny("defocus_vit", causal=False).feed(torch.zeros(1, 3, 4, 8))


@each_family
def test_a_patch_depends_on_earlier_patches_only(name):
    model, images = tiny(name, tile=(2, 2)), torch.randn(1, 3, 16, 16, requires_grad=True)
    (slope,) = torch.autograd.grad(model.forward_features(images)[0, 5, 0], images)
    reached = F.max_pool2d(slope.abs().sum(1), 4)[0] > 0
    assert reached.int().tolist() == [[1, 1, 1, 1], [1, 1, 0, 0], [0] * 4, [0] * 4]


def test_tiled_order_with_ragged_edges():
    assert tiled_order((3, 3), (2, 2), "cpu").tolist() == [0, 1, 3, 4, 2, 5, 6, 7, 8]


@each_family
def test_the_trunk_keeps_the_contract_with_masks_and_layers(name):
    trunk, x, mask = tiny(name).trunk, torch.randn(2, 9, 16), torch.rand(2, 9) < 0.7
    found = trunk(Tokens(x.where(mask[..., None], torch.nan), mask), layers=[0, -1])
    for index, real in enumerate(mask):
        alone = trunk(Tokens(x[None, index, real]), layers=[0])
        assert_near(found.pooled[index], alone.pooled[0])
        assert_near(found.tokens.features[index, real], alone.tokens.features[0])
        assert_near(found.layers[0][index, real], alone.layers[0][0])
    assert not found.layers[1][~mask].any()


def test_the_rate_follows_its_schedule_and_grows_with_depth():
    dropping, x = DropSchedule("path", 0.7, 0.1), torch.zeros(20_000, 1, 1)
    dropping.progress = 0.5
    factors = dropping.factors(x, 0.5, 1, None, None)
    assert float((factors == 0).float().mean()) == pytest.approx(0.2, abs=0.01)
    assert float(factors.max()) == pytest.approx(1 / 0.8)
    assert dropping.factors(x, 0.0, 1, None, None) is None


@pytest.mark.parametrize("drop", ["spatial", "block"])
def test_every_token_is_dropped_at_the_rate(drop):
    gone = DropSchedule(drop, 0.4).factors(torch.zeros(4000, 37, 1), 1.0, 1, (6, 6), None)[0, :, :36, 0] == 0
    assert (gone.float().mean(0) - 0.4).abs().max() < 0.04
    together = float((gone[:, 14] & gone[:, 15]).float().mean())
    assert together > 0.28 if drop == "block" else together < 0.19


def test_dropped_tokens_keep_their_positions():
    trunk = tiny(drop="tokens", drop_path_rate=0.5, tile=(1, 2)).trunk
    tokens = Tokens(torch.randn(3, 8, 16), grid=(2, 4))
    sequence, places = trunk.start(tokens, dropping=True)
    assert sequence.x.shape == (3, 5, 16)
    assert sequence.positions.tolist() == [[*row, 8] for row in places.tolist()]
    assert (sequence.positions.diff() > 0).all()
    assert_near(sequence.x[1, :4], tokens.features[1, places[1]])
    assert trunk.train()(tokens).tokens.mask.sum(1).tolist() == [4] * 3


@each_family
def test_skipping_dropped_samples_changes_nothing(name):
    trunk, factors = tiny(name).trunk, torch.tensor([[0, 2.0, 2], [2, 0, 0]])[..., None, None]
    sequence, _ = trunk.start(Tokens(torch.randn(3, 6, 16), torch.rand(3, 6) < 0.8))
    assert_near(trunk.blocks[0](sequence, factors), trunk.blocks[0](sequence, factors.expand(-1, -1, 7, -1)))


@each_family
@pytest.mark.parametrize("drop", ["path", "spatial", "block", "tokens"])
def test_checkpointing_gives_the_same_gradients_whatever_is_dropped(name, drop):
    model, images, found = tiny(name, drop=drop, drop_path_rate=0.5).train(), torch.randn(4, 3, 16, 16), []
    for again in (False, True):
        torch.manual_seed(1)
        model.set_grad_checkpointing(again)
        grads = torch.autograd.grad(model(images, auxiliary=True).square().mean(), list(model.parameters()))
        found.append(torch.cat([grad.flatten() for grad in grads]))
    assert_near(*found)


def test_the_pooled_auxiliary_loss_reads_the_mean_token():
    each, pooled, images = tiny(), tiny(aux_loss="pooled"), torch.randn(2, 3, 8, 8)
    pooled.load_state_dict(each.state_dict())
    assert_near(pooled(images, auxiliary=True)[:, 0], each(images, auxiliary=True)[:, :-1].mean(1))
    with pytest.raises(ConfigError, match="no auxiliary head"):
        tiny(aux_loss="none")(images, auxiliary=True)


@each_family
def test_timms_contract(name):
    model, images = tiny(name), torch.randn(2, 3, 12, 10)
    assert_near(model.forward_head(model.forward_features(images)), model(images))
    assert model.attention_maps(images)[1].sum((2, 3)).allclose(torch.ones(2, 1))
    model.reset_classifier(0)
    assert (model(images).shape, model.has_auxiliary) == ((2, 16), False)


@each_family
def test_focus_maps_are_the_blocks_jacobian(name):
    model, images = tiny(name), torch.randn(2, 3, 8, 12)
    with torch.inference_mode():
        focus = model.focus_maps(images, layers=[0])[0]
    sequence, _ = model.trunk.start(model.tokenizer(images[1:]))
    sizes = torch.autograd.functional.jacobian(
        lambda x: model.trunk.blocks[0](sequence._replace(x=x))[0].norm(dim=1), sequence.x
    )[:, 0].norm(dim=2)
    rows = sizes[1:6, :6].tril()
    assert_near(focus.attention[1, 1:], rows / rows.amax(1, keepdim=True))
    assert_near(focus.receptive_field[1].flatten(), sizes[6, :6] / sizes[6, :6].max())
    assert focus.gradient.amax((1, 2)).tolist() == [1, 1]
    assert all(((score > 0) & (score < 1)).all() for score in focus.over_focus.values())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model.focus_maps(images, queries=2)[1].queries.tolist() == [0, 5]


def test_over_focus_runs_from_even_to_single():
    weights = torch.tensor([[1.0, 1, 1, 1], [0, 3, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0]])
    assert over_focus(weights, torch.tensor([4, 4, 4, 2])).tolist() == pytest.approx([0, 1, 0.5, 0], abs=1e-6)


@each_family
def test_a_dense_backbone_is_a_copy_at_the_new_scale(name):
    model = tiny(name, img_size=16)
    before = model.trunk.blocks[0].mixer.rope_scale
    backbone = foveal.dense_backbone(model, image_size=32, out_channels=8)
    shapes = [tuple(x.shape[1:]) for x in backbone(torch.randn(1, 3, 20, 40)).values()]
    assert shapes == [(8, 20, 40), (8, 10, 20), (8, 5, 10), (8, 3, 5), (8, 2, 3)]
    assert (backbone.trunk.tile, model.trunk.tile) == ((4, 4), None)
    assert (backbone.trunk.blocks[0].mixer.rope_scale, model.trunk.blocks[0].mixer.rope_scale) == (4 * before, before)


def test_a_stock_detector_learns_on_it():
    backbone = foveal.dense_backbone(tiny(patch_size=16), tile=(2, 2), out_channels=8)
    detector = FasterRCNN(backbone, 2, min_size=64, max_size=64, rpn_post_nms_top_n_train=16).train()
    image, losses = torch.zeros(3, 64, 64), []
    image[:, 8:40, 16:48] = 1
    target = {"boxes": torch.tensor([[16.0, 8, 48, 40]]), "labels": torch.tensor([1])}
    optimizer = torch.optim.Adam(detector.parameters(), 3e-4)
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(sum(detector([image], [target]).values()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert all(parameter.grad.any() for parameter in backbone.trunk.blocks[0].parameters())
    assert detector.eval()([image])[0]["boxes"].shape[1] == 4


@pytest.fixture(scope="module")
def trained(stripes, tmp_path_factory):
    return foveal.train(stripes, out=tmp_path_factory.mktemp("runs") / "mamba", epochs=6, **TINY)


def test_it_learns_with_its_auxiliary_loss(trained):
    assert trained.scores["test"]["accuracy"] >= 0.9
    rows = [json.loads(line) for line in (trained.folder / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["train_auxiliary"] < rows[0]["train_auxiliary"]


def test_training_moves_the_schedule_on(stripes, tmp_path, monkeypatch):
    rates, factors = [], DropSchedule.factors
    monkeypatch.setattr(DropSchedule, "factors", lambda self, *rest: rates.append(self.rate) or factors(self, *rest))
    arch = TINY["arch"] | {"drop_path_start": 0.1, "drop_path_rate": 0.7, "pos_embed": True, "aux_loss": "pooled"}
    run = foveal.train(stripes, out=tmp_path, epochs=1, augment={"mixup": 1.0}, **TINY | {"arch": arch})
    assert rates[::2] == pytest.approx([0.1, 0.22, 0.34, 0.46, 0.58])
    assert foveal.load(run).model.trunk.pos_embed.shape == (1, 4, 4, 16)


def test_a_run_of_one_step_takes_it_at_the_full_rate(stripes, tmp_path):
    run = foveal.train(stripes, out=tmp_path, epochs=1, lr=0.003, **TINY | {"batch_size": 64})
    assert json.loads((run.folder / "metrics.jsonl").read_text())["lr"] == 0.003


def test_another_resolution_applies_the_transfer_rule(trained, stripes, tmp_path, capsys):
    def scales(model):
        return {(block.mixer.delta_scale, block.mixer.rope_scale) for block in model.trunk.blocks}

    larger = foveal.load(trained, image_size=24)
    assert scales(larger.model) == {(1.5, 2.25)}
    assert main(["eval", str(trained.folder), str(stripes), "--image-size", "24", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == larger.evaluate(stripes)["loss"]
    assert larger.evaluate(stripes)["loss"] != trained.scores["test"]["loss"]
    assert scales(foveal.load(foveal.save(larger.model, tmp_path / "saved"), image_size=32).model) == {(2.0, 4.0)}
    tuned = foveal.train(stripes, out=tmp_path / "tuned", init=trained, image_size=32, epochs=1, quiet=True)
    assert scales(foveal.load(tuned).model) == {(2.0, 4.0)}


def test_explain_draws_each_layer_with_its_scores(trained, stripes, tmp_path, capsys):
    image = next((stripes / "test").glob("*/*.png"))
    assert main(["explain", str(trained.folder), str(image), "--attention", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr()
    assert [Path(line).exists() for line in printed.out.splitlines()] == [True, True]
    assert printed.err.count("over-focus: attention 0.") == 2
    assert foveal.compare(trained)[0]["macs"] > 0
