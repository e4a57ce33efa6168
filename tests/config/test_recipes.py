"""Runs the launch lines of docs/methods/recipes.md in one process, with only the sizes and lengths changed."""

import json
import math
import re
from functools import cache
from pathlib import Path

import pytest
import stand_ins
import torch
from safetensors.torch import load_file
from tiny_captions import write_encoder
from tiny_vits import from_transformers

import foveal
from foveal.cli.arguments import parse
from foveal.config.files import RECIPES
from foveal.config.resolve import flatten, requested

pytestmark = pytest.mark.usefixtures("no_charts")

PAGE = (Path(__file__).parents[2] / "docs" / "methods" / "recipes.md").read_text(encoding="utf-8")
LINES = {
    Path(arguments["out"]).name: arguments
    for _, arguments in (
        parse(line.split()) for line in re.findall(r"^torchrun --nproc-per-node 8 -m foveal (.+)$", PAGE, re.MULTILINE)
    )
}
NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))
STAND_INS = {
    "imagenet/": stand_ins.imagenet,
    "imagenet21k/": stand_ins.imagenet21k,
    "ADEChallengeData2016/": stand_ins.ade20k,
    "ModelNet40/": stand_ins.modelnet40,
    "shapenetcore_partanno_segmentation_benchmark_v0_normal/": stand_ins.shapenetpart,
    "lra_release/listops-1000/": stand_ins.listops,
    "lra_release/tsv_data/": stand_ins.retrieval,
    "ConfLongDemo_JSI.txt": stand_ins.activity,
    "VOCdevkit/": stand_ins.voc,
    "coco/": stand_ins.coco,
    "CUB_200_2011/": stand_ins.cub,
    "vtab-1k/dtd/": stand_ins.vtab,
    "celeba/": stand_ins.celeba,
    "emnist/": stand_ins.emnist,
}
NARROW = {"arch.embed_dim": 16, "arch.depth": 2}
HEADS = {**NARROW, "arch.num_heads": 2}
MAMBA = {**NARROW, "arch.group_size": 16, "arch.dt_rank": 4}
DETECTOR = {**HEADS, "arch.num_queries": 6, "arch.extra_queries": 6, "arch.bias_dim": 8, "arch.example_size": 16}
# By the start of a recipe's name. The first match wins.
SIZES = {
    "bixt_imagenet_384": {"image_size": 48},
    "bixt_imagenet": {**HEADS, "image_size": 32},
    "defocus_imagenet_384": {"image_size": 64},
    "defocus_imagenet": {**MAMBA, "image_size": 32},
    "defocus_clip": {**MAMBA, "image_size": 64},
    "ade20k": {"image_size": 32, "segment.width": 8},
    "modelnet40": {**HEADS, "cloud.points": 64, "cloud.mesh_points": 64},
    "shapenetpart": {**HEADS, "cloud.points": 64},
    "lra_": {},
    "human_activity": HEADS,
    "iadetr_": {**DETECTOR, "image_size": 48, "detect.draws": 1},
    "fgvc": {"image_size": 16},
    "vtab1k": {"image_size": 16},
    "retreever_": {**HEADS, "complete.pixels": 20},
}


def sizes_of(name):
    return next(sizes for start, sizes in SIZES.items() if name.startswith(start)) | {"epochs": 1, "batch_size": 6}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Gives the run of the line whose --out has this name, after the run that it starts from."""
    root = tmp_path_factory.mktemp("recipes")
    torch.manual_seed(0)
    from_transformers("ViTMAE").save_pretrained(root / "mae")
    # Small models in place of the pretrained ones, which would be downloaded.
    pretrained = {"fgvc": {"backbone": root / "mae"}, "vtab1k": {"backbone": root / "mae"}}
    pretrained["defocus_clip"] = {"text_encoder": write_encoder(root / "bert", 0)}

    @cache
    def run(name):
        line = dict(LINES[name])
        if not (data := root / line["data"]).exists():
            STAND_INS[line["data"]](data)
        own = {
            "data": data,
            "out": root / line["out"],
            **sizes_of(line["config"]),
            **pretrained.get(line["config"], {}),
        }
        if "init" in line:
            own["init"] = run(Path(line["init"]).name)
        elif line["config"].startswith("iadetr"):
            own["backbone"] = "bixt"
        return foveal.train(**line | own, device="cpu", quiet=True)

    return run


def saved(run, name="config.json"):
    return json.loads((run.folder / name).read_text())


def weights(run):
    return load_file(run.folder / "model.safetensors")


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_has_its_heading_its_row_and_its_launch_line(name):
    heading = " ".join(re.findall(r"^# (.*)", (RECIPES / f"{name}.yaml").read_text(encoding="utf-8"), re.MULTILINE))
    batch = f"{requested(name, {})['batch_size']:,}"
    for words in ("Not reproduced at full scale.", f"Global batch: {batch}. Published", "Departures:"):
        assert words in heading
    (published,) = re.findall(rf"^\| `{name}` \| .+ \| {batch}(?: ‡)? \| (.+) \|$", PAGE, re.MULTILINE)
    assert [figure for figure in re.findall(r"\d+\.\d+", published) if figure not in heading] == []
    assert name in {line["config"] for line in LINES.values()}


@pytest.mark.parametrize("name", LINES)
def test_a_launch_line_trains_with_its_recipes_settings(name, launched):
    run, line = launched(name), dict(LINES[name])
    recipe, used = line.pop("config"), dict(flatten(saved(run)["training"]))
    asked = requested(recipe, {key: value for key, value in line.items() if key not in ("data", "out", "init")})
    for key, value in flatten(asked):
        if key not in (*sizes_of(recipe), "backbone"):
            assert used[key] in (value, [value], [value] * 2), key  # One name becomes a list, and a side a pair.
    history = json.loads((run.folder / "metrics.jsonl").read_text())
    assert history["step"] > 1
    assert math.isfinite(history["train_loss"])
    assert run.report.is_file()


def test_bixt_learns_by_binary_cross_entropy_and_is_fine_tuned(launched):
    assert saved(launched("bixt"), "metrics.jsonl")["train_loss"] == pytest.approx(math.log(2), abs=0.02)
    assert saved(launched("bixt"))["preprocessing"]["mean"] == [0.485, 0.456, 0.406]
    assert saved(launched("bixt-384"))["model"]["options"]["drop_path_rate"] == 0.05


def test_the_large_mamba_is_fine_tuned_with_the_authors_scales(launched):
    before, after = (saved(launched(name))["model"]["options"] for name in ("large-21k", "large"))
    keys = "delta_scale", "rope_scale", "drop_path_start", "drop_path_rate"
    assert [[options[key] for key in keys] for options in (before, after)] == [[1, 1, None, 0.4], [2, 4, 0.1, 0.7]]


def test_the_detectors_backbone_learns_in_the_second_stage(launched):
    first, second = launched("voc-stage1"), launched("voc")
    assert saved(first, "metrics.jsonl")["train_contrast"] > 0
    assert foveal.compare(second)[0]["macs"] > 0
    before, after = weights(first), weights(second)
    assert any(not torch.equal(before[key], after[key]) for key in before if key.startswith("eye."))
    assert torch.equal(before["opening.first_boxes"], after["opening.first_boxes"])


@pytest.mark.parametrize("split", range(4))
def test_every_fourth_of_cocos_classes_is_unseen(split):
    assert requested(f"iadetr_coco{split + 1}", {})["unseen"] == stand_ins.COCO.split(",")[split::4]


def test_the_prompt_protocols_leave_out_what_we_add(launched):
    run = launched("cub")
    assert [run.scores[split]["count"] for split in ("val", "test")] == [4, 6]
    assert weights(run)["trunk.prompts.learned"].shape == (1, 100, 32)
    assert weights(run)["trunk.prompts.scales"].eq(1).all()
    assert not saved(run, "scores.json")["adaptation"]["refitted"]
    assert [len(saved(launched(name), "splits.json")["train"]) for name in ("dtd-0.25", "dtd")] == [12, 16]
    assert launched("dtd").caution is None


def test_completion_has_the_papers_splits_and_inputs(launched):
    faces, letters = launched("celeba"), launched("emnist")
    assert (len(saved(faces, "splits.json")["train"]), faces.scores["test"]["count"]) == (15, 4)
    assert len(saved(letters, "splits.json")["train"]) == 20
    assert (letters.scores["test"]["count"], letters.scores["test"]["unseen_count"]) == (10, 37)
    options = saved(faces)["model"]["options"]
    assert [options[key] for key in ("context_dim", "query_dim", "out_dim", "branching")] == [5, 2, 6, 2]
    assert (options["encoder"], options["aggregation"], options["distance_bias"]) == ("transformer", "learned", False)
