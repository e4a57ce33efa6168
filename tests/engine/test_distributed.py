"""Two gloo processes on loopback give what one gives, at the same global batch. test_contract.py has each task."""

import json
import os
import socket
import tempfile
from functools import cache

import pytest
import torch
from conftest import TINY
from launches import COMPARABLE, SCRIPT, TORCHRUN, assert_same_run, launch, train_together
from run_folders import history
from tiny_fields import ROLES, field, write
from tiny_items import write_activity, write_masks
from tiny_scenes import SMALL
from tiny_shards import write_shards
from tiny_vits import from_transformers

import foveal
from foveal.errors import ConfigError
from foveal.parallel import rows
from foveal.parallel.world import World

pytestmark = pytest.mark.usefixtures("no_charts")

ITEMS = {"arch.embed_dim": 16, "arch.depth": 2}
CONV = {"arch": TINY["arch"] | {"tokenizer": "conv", "drop_path_rate": 0.3}}
MIXED = {"crop": True, "flip": True, "three_augment": True, "mixup": 0.8, "cutmix": 1.0}
REPEATED = {"crop": True, "rand_augment": 9, "erase": 0.5, "repeat": 3, "mixup": 0.8, "mix_share": 0.5}
ADAPTED = {"backbone": "@backbone", "image_size": 16}
WRECKED = {"model": "finetune", **ADAPTED, "lr": 1e15, "adapt.fallback": False}  # It keeps going back to its start.
MATCH = {"text_encoder": "@encoder", "match.dim": 8}
DETECT = {"arch": SMALL, "image_size": 48, "epochs": 1, "detect": {"episodes": 1, "draws": 1}}
PRETRAIN = {"backbone": "bixt", "detect": {"pretrain": True, "draws": 1, "backbone_share": 0.5}}

CASES = {
    "bixt": ("stripes", {**CONV, "stop_at": 5}),
    "mixup in parts": ("stripes", {**CONV, "augment": MIXED, "optim.accumulate": 2}),
    "repeats in parts": ("stripes", {**CONV, "augment": REPEATED, "optim.accumulate": 2}),
    "mamba": ("stripes", {"model": "defocus_mamba", **ITEMS, "arch.drop_path_rate": 0.3}),
    "lora": ("stripes", {"model": "lora", **ADAPTED, "arch.dropout": 0.2, "adapt.refit": True}),
    "prompts": ("stripes", {"model": "gapt", **ADAPTED, "arch.prompt_dropout": 0.2, "adapt.refit": True}),
    "masks": ("masks", {"model": "bixt", **ITEMS, "augment.flip": True}),
    "masks on a backbone": ("masks", {"model": "vpt_deep", "backbone": "@backbone", "epochs": 1}),
    "captions": ("squares", {**CONV, **MATCH}),
    "captions on features": ("squares", {"model": "linear", **ADAPTED, **MATCH}),
    "boxes pretraining": ("scenes", DETECT | PRETRAIN),
    "a row for one process": ("table", {**ROLES, "batch_size": 1, "epochs": 1, "table.trees": 1}),
    "activity": ("activity", {**ITEMS, "series.span": 32}),
}
SHARDED = {
    "backing off": ("stripes", WRECKED),
    "finetune": ("stripes", {"model": "finetune", **ADAPTED, "optim.checkpointing": True, "optim.accumulate": 2}),
    **{name: CASES[name] for name in ("bixt", "mamba", "lora", "masks", "captions", "boxes pretraining", "activity")},
    **{name: ("stripes", {**CONV, "optim.name": name, "lr": 2e-3, "stop_at": 5}) for name in ("muon", "adamw", "lamb")},
}
if not os.environ.get("FOVEAL_THOROUGH"):  # These take paths that the others take too.
    SHARDED = {name: SHARDED[name] for name in ("bixt", "finetune", "masks", "muon", "backing off")}
    CASES = {
        name: case
        for name, case in CASES.items()
        if name not in ("captions on features", "captions", "masks", "activity")
    }
CASES |= {f"sharded {name}": (data, options | {"shard": True}) for name, (data, options) in SHARDED.items()}


@pytest.fixture(scope="module")
def together(request, tmp_path_factory, stripes, squares, encoder, scenes):
    """One launch for all the cases that were selected, since starting costs more than any of them."""
    root = tmp_path_factory.mktemp("together")
    from_transformers("Dinov2").save_pretrained(root / "backbone")
    paths = {"stripes": stripes, "squares": squares, "encoder": encoder, "scenes": scenes}
    paths |= {"backbone": root / "backbone", "masks": write_masks(root / "masks")}
    paths |= {"table": write(root / "table.csv", field(80))}
    paths |= {"activity": write_activity(root / "activity.csv")}
    selected = {item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")}
    jobs = {}
    for name, (data, options) in CASES.items():
        job = {"data": f"@{data}", "epochs": 2, **COMPARABLE, **options}
        job = {key: str(paths[x[1:]]) if str(x).startswith("@") else x for key, x in job.items()}
        jobs |= {name: job | {"device": "cpu", "quiet": True}} if name in selected else {}
    (root / "process0" / "taken").mkdir(parents=True)
    (root / "process0" / "taken" / "report.html").touch()
    more = {"taken": {"data": str(stripes)}, "timed": {"data": str(stripes), "minutes": 0.02, **TINY}}
    more["absent"] = ["train", root / "absent", "--out", root / "never"]
    write_shards(root / "numbers", "train", [16, 16, 16], lambda n: {"cls": n})
    write_shards(root / "numbers", "val", [2], lambda _: {"cls": 0}, first=100)
    for repeat in (1, 2):
        streamed = {"epochs": repeat, "batch_size": 8 * repeat, "augment.repeat": repeat, "input.workers": 2}
        more[f"streamed {repeat}"] = {"data": root / "numbers", "quiet": True, **TINY, **streamed}
    return root, jobs, train_together(root, jobs | more)


@cache
def train_alone(job, root):
    return foveal.train(out=tempfile.mkdtemp(dir=root), **json.loads(job))


@pytest.mark.filterwarnings("ignore:The training loss rose")
@pytest.mark.parametrize("case", CASES)
def test_several_processes_match_one(case, together):
    root, jobs, results = together
    job, (own, *others) = dict(jobs[case]), (result[case] for result in results)
    assert own.get("stopped", False) == bool(job.pop("stop_at", None))
    alone = train_alone(json.dumps(job | {"shard": None}, sort_keys=True), root)
    exact = {"same_weights": job["optim.name"] == "sgd", "refitted": "adapt.refit" in job}
    assert_same_run(root / "process0" / case, alone.folder, **exact)
    assert all(other["scores"] == own["scores"] for other in others)
    for split, scores in alone.scores.items():
        assert own["scores"][split]["count"] == scores["count"]
    assert (root / "process0" / case / "report.html").exists()
    if job.get("shard"):
        assert own["sharded"] > 0.6 * own["trained"]
        assert own["held"] < 0.6 * own["sharded"]
        assert sum(result["held"] for result in (own, *others)) == own["sharded"]
    else:
        assert own["sharded"] == 0


def test_one_process_writes_and_all_hear_of_its_refusal(together):
    root, _, results = together
    assert not (root / "process1").exists()
    assert all("report.html would be lost" in result["taken"]["error"] for result in results)


@pytest.mark.parametrize("repeat", [1, 2])
def test_processes_and_their_workers_stream_their_own_rows_of_different_samples(together, repeat):
    found = [result[f"streamed {repeat}"] for result in together[2]]
    assert sum(own["rows"] for own in found) == 8 * repeat
    assert sorted(label for own in found for label in own["labels"]) == sorted([*range(48)] * repeat)


def test_under_a_time_budget_all_end_at_the_same_step(together):
    root, _, results = together
    assert results[0]["timed"]["scores"] == results[1]["timed"]["scores"]
    assert history(root / "process0" / "timed")[-1]["step"] > 1


FLAGS = "--epochs=2", "--batch-size=7", "--lr=0.03", "--optim.name=sgd", "--arch.embed_dim=16", "--arch.depth=2"


@pytest.fixture(scope="module")
def alone(stripes, tmp_path_factory):
    options = {"epochs": 2, **COMPARABLE, "device": "cpu", **ITEMS}
    return foveal.train(stripes, out=tmp_path_factory.mktemp("alone"), quiet=True, **options).folder


def test_a_killed_worker_resumes_to_the_unbroken_result(stripes, alone, tmp_path):
    words = "train", stripes, "--out", tmp_path, "--resume", "--save-every=0", "--device=cpu", *FLAGS
    done = launch(*TORCHRUN, "--max-restarts=1", SCRIPT, *words)
    assert "Resuming" in done.stderr
    assert done.stdout.count("Test accuracy") == 1
    assert_same_run(tmp_path, alone)


def test_a_mistake_that_stops_every_process_is_said_once(together):
    results = [result["absent"] for result in together[2]]
    assert all(own["status"] for own in results)
    assert "".join(own["said"] for own in results).count("absent does not exist") == 1


def test_accelerates_launcher_really_shards_and_feeds_tensorboard(stripes, alone, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = "-m", "accelerate.commands.launch", "--use_fsdp", "--num_processes=2", f"--main_process_port={port}"
    words = "-m", "foveal", "train", stripes, "--out", tmp_path, "--device=cpu", "--trackers=tensorboard", *FLAGS
    assert "sharded over 2 processes" in launch(*launcher, *words).stderr
    assert_same_run(tmp_path, alone)
    logged = EventAccumulator(str(tmp_path / "logs" / "foveal")).Reload().Scalars("val/loss")
    wanted = history(tmp_path)
    assert [x.step for x in logged] == [row["step"] for row in wanted]
    assert [x.value for x in logged] == pytest.approx([row["val_loss"] for row in wanted])


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        ({"WORLD_SIZE": "2"}, {}, "start foveal with torchrun"),
        ({"WORLD_SIZE": "two"}, {}, "not a whole number"),
        ({"TORCHELASTIC_MAX_RESTARTS": "3"}, {"overwrite": True}, "wipe the run at each restart"),
        ({}, {"trackers": "tensorbord"}, "Did you mean tensorboard"),
        ({}, {"trackers": "tensorboard,clearml"}, "pip install clearml"),
    ],
)
def test_a_launch_that_cannot_work_says_why(environment, options, message, stripes, tmp_path, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        foveal.train(stripes, out=tmp_path, **options)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_every_row_and_every_sample_is_dealt_once(size):
    for total in range(1, 20):
        assert [x for rank in range(size) for x in range(total)[World(rank, size).part(total)]] == list(range(total))
        for parts in (1, 2, 5):
            deals = [rows.MicroBatches(rank, size, parts) for rank in range(size)]
            real = [[not hand.idle for hand in deal.split(total) for _ in hand.rows] for deal in deals]
            dealt = torch.cat([deal.rows(total)[own] for deal, own in zip(deals, real, strict=True)])
            assert sorted(dealt.tolist()) == list(range(total))
