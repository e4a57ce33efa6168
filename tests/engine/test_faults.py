"""Kills, full disks, rivals, divergence and a lack of memory leave a whole model. See also benchmarks/kills.py."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import nullcontext
from itertools import count

import pytest
import torch
from interruptions import at_step, left_by_kills, spoil, stopped
from run_folders import outcome
from safetensors.torch import load_file, save_file
from tiny_jobs import JOBS, job

import foveal
from foveal.engine import memory
from foveal.errors import ConfigError, FovealError, ModelError
from foveal.storage import files, folder
from foveal.storage.lock import locked

THOROUGH = bool(os.environ.get("FOVEAL_THOROUGH"))
pytestmark = [pytest.mark.usefixtures("no_charts"), pytest.mark.filterwarnings("ignore:.*has not finished")]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return job("classify", tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def unbroken(options, tmp_path_factory):
    return outcome(foveal.train(out=tmp_path_factory.mktemp("unbroken"), **options).folder)


@pytest.fixture(scope="module")
def earlier(options, tmp_path_factory):
    return foveal.train(out=tmp_path_factory.mktemp("earlier"), **options | {"arch.depth": 1, "epochs": 1}).folder


@pytest.fixture
def out(earlier, tmp_path):
    """Holds a finished model of another shape."""
    return shutil.copytree(earlier, tmp_path / "out")


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_a_kill_at_any_rename_leaves_the_old_model_or_the_new_and_resumes(options, unbroken, out):
    first, *copies = left_by_kills(out, lambda: foveal.train(out=out, overwrite=True, **options))
    assert outcome(out) == unbroken
    depths = [foveal.load(copy).model.describe()["options"]["depth"] for copy in (first, *copies)]
    assert depths == sorted(depths)
    assert set(depths) == {1, 2}
    for copy in copies[:: 1 if THOROUGH else 2]:
        foveal.train(out=copy, resume=True, **options)
        assert outcome(copy) == unbroken


@pytest.mark.parametrize("name", [name for name in JOBS if THOROUGH or name in ("regress", "detect", "probe")])
def test_a_description_and_weights_that_arrive_apart_still_open_and_resume(name, tmp_path):
    """A table's model has a context too, and a detector is described again once it has a threshold."""
    options, out = job(name, tmp_path) | {"epochs": 1}, tmp_path / "out"
    copies = left_by_kills(out, lambda: foveal.train(out=out, **options))
    torn = [copy for copy in copies if folder.is_half_replaced(copy)]
    assert torn
    for copy in torn if THOROUGH else [torn[0 if name == "regress" else -1]]:
        assert foveal.load(copy).task == foveal.load(out).task
        foveal.train(out=copy, resume=True, **options)
        assert outcome(copy) == outcome(out)


def test_a_kill_while_saving_over_a_run_leaves_one_model_or_the_other(out):
    model = foveal.create_model("bixt", num_classes=5, embed_dim=16, depth=1, num_heads=2)
    copies = left_by_kills(out, lambda: foveal.save(model, out, overwrite=True))
    assert {len(foveal.load(copy).classes) for copy in copies} == {2, 5}
    assert sorted(contents(out)) == ["config.json", "model.safetensors"]
    with pytest.raises(ModelError, match="already holds a model"):
        foveal.save(model, copies[-1])
    assert contents(copies[-1]) == contents(out)


@pytest.mark.parametrize(("code", "cure"), [(errno.ENOSPC, "Make room"), (errno.EROFS, "that you may write in")])
def test_a_disk_that_refuses_any_write_costs_no_model(options, unbroken, earlier, tmp_path, monkeypatch, code, cure):
    for allowed in count(0, 1 if THOROUGH else 4 if code == errno.ENOSPC else 99):
        out, writes = shutil.copytree(earlier, tmp_path / str(allowed)), count()

        def refusing(path, mode, writes=writes, allowed=allowed):
            if mode == "xb" and next(writes) >= allowed:
                raise OSError(code, os.strerror(code))
            return open(path, mode)

        with monkeypatch.context() as patch:
            patch.setattr(files, "open", refusing, raising=False)
            try:
                foveal.train(out=out, overwrite=True, **options)
                break
            except ModelError as error:
                said = str(error)
        assert cure in said
        assert str(out) in said
        assert foveal.load(out).classes == ["across", "down"]
        if contents(out) != contents(earlier):
            foveal.train(out=out, resume=True, **options)
            assert outcome(out) == unbroken
    assert allowed


def test_a_folder_that_cannot_be_written_is_named_before_the_data_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match=r"Cannot write in .*below"):
        foveal.train(tmp_path / "no data", out=tmp_path / "file" / "below")


def test_a_run_that_never_began_leaves_no_folder(tmp_path):
    with pytest.raises(FovealError, match="no data"):
        foveal.train(tmp_path / "no data", out=tmp_path / "runs" / "a")
    assert not list(tmp_path.iterdir())


def test_a_second_writer_is_refused_until_the_first_is_gone(options, out):
    before = contents(out)
    with locked(out), pytest.raises(ModelError, match="Another run is writing"):
        foveal.train(out=out, overwrite=True, **options)
    take = f"import filelock; lock = filelock.FileLock({str(out / '.lock')!r}); lock.acquire()"
    rival = [sys.executable, "-c", f"{take}; print(flush=True); input()"]
    with subprocess.Popen(rival, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        for flag in ("overwrite", "resume"):
            with pytest.raises(ModelError, match="Another run is writing"):
                foveal.train(out=out, **options, **{flag: True})
        with pytest.raises(ModelError, match="Another run is writing"):
            foveal.save(foveal.load(out).model, out, overwrite=True)
        process.kill()
    with locked(out):
        pass
    assert contents(out) == before


@pytest.mark.parametrize("name", [name for name in JOBS if not name.endswith(("probe", "lora", "pairs", "_tiles"))])
def test_a_run_that_diverges_is_stopped_with_the_cure(name, tmp_path):
    def train(out):
        with at_step(2, spoil) if name == "prompts" else nullcontext():  # The backbone's norms tame any rate.
            return foveal.train(out=tmp_path / out, **settings)

    settings = job(name, tmp_path) | {"lr": 1e15, "optim.name": "sgd", "epochs": 3}
    if name in ("prompts", "detect"):  # They adapt a pretrained model, and so have weights to go back to.
        with pytest.warns(UserWarning, match="went back to its best weights"):
            assert foveal.load(train("backed"))
        settings["adapt.back_off"] = False
    with pytest.raises(ConfigError, match=r"diverged.*--lr"):
        train("out")


FAULTS = {
    "not finite": spoil,
    "ran out of memory.*--batch-size": lambda _: torch.empty(2**60, dtype=torch.uint8),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_leaves_the_last_good_model(options, unbroken, out, message):
    before = contents(out)
    with at_step(2, FAULTS[message]), pytest.raises(FovealError, match=message):
        foveal.train(out=out, overwrite=True, **options)
    assert contents(out) == before
    with at_step(unbroken["metrics.jsonl"][0]["step"] + 1, FAULTS[message]), pytest.raises(FovealError, match=message):
        foveal.train(out=out, overwrite=True, **options)
    assert all(x.isfinite().all() for x in foveal.load(out).model.state_dict().values())
    foveal.train(out=out, resume=True, **options)
    assert outcome(out) == unbroken


def test_an_overwrite_that_fails_leaves_a_stopped_run_to_be_resumed(options, unbroken, tmp_path):
    out = tmp_path / "out"
    stopped(unbroken["metrics.jsonl"][0]["step"] + 1, out=out, **options)
    before = contents(out)

    def diverge():
        with pytest.raises(ConfigError, match="diverged"):
            foveal.train(out=out, overwrite=True, lr=1e15, **options)

    between_two_states = left_by_kills(out, diverge)[1]
    assert contents(out) == before
    assert not (between_two_states / "resume.safetensors").exists()
    for path in (out, between_two_states):
        foveal.train(out=path, resume=True, **options)
        assert outcome(path) == unbroken


def test_a_finished_run_says_what_it_was_on_and_must_have_its_model(out, capsys):
    foveal.train("other data", out=out, resume=True)
    assert "no data is read, and its scores are those on stripes" in capsys.readouterr().err
    (out / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="missing"):
        foveal.train("other data", out=out, resume=True)


def test_eval_notices_a_wrong_or_missing_record_of_the_training_data(options, out):
    (out / "splits.json").write_text('{"train": [], "val": []}', encoding="utf-8")
    with pytest.raises(ModelError, match="another run"):
        foveal.load(out).evaluate(options["data"], quiet=True)
    (out / "splits.json").unlink()
    with pytest.warns(UserWarning, match="splits.json is missing"):
        foveal.load(out).evaluate(options["data"], quiet=True)


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="size"), memory.explained("Cure."):
        torch.ones(2) + torch.ones(3)
    with pytest.raises(FovealError, match=r"The GPU ran out of memory\. Cure\."), memory.explained("Cure."):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def test_a_container_that_is_nearly_full_gives_a_warning(tmp_path, monkeypatch):
    system = {
        "proc/meminfo": "MemTotal: 1000 kB\nMemAvailable: 400 kB\nSwapFree: 100 kB\n",
        "sys/fs/cgroup/memory.max": "100\n",
        "sys/fs/cgroup/memory.current": "99\n",
        "sys/fs/cgroup/memory.stat": "anon 95\nactive_file 1\ninactive_file 3\n",
    }
    for name, text in system.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="ascii")
    monkeypatch.setattr(memory, "_SYSTEM", tmp_path)
    assert memory._shares_left() == pytest.approx([0.5, 0.05])
    warned = threading.Event()
    with memory.watched(lambda _: warned.set(), "Cure."):
        assert warned.wait(60)


def edit_config(path, change):
    config = json.loads((path / "config.json").read_bytes())
    change(config)
    (path / "config.json").write_text(json.dumps(config), encoding="utf-8")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


DAMAGE = {
    r"config.json was edited": lambda out: edit_config(out, lambda c: c["classes"].reverse()),
    r"format 2.*Upgrade": lambda out: edit_config(out, lambda c: c.update(format_version=2)),
    r"config.json: it is cut short": lambda out: os.truncate(out / "config.json", 99),
    r"safetensors: it is cut short": lambda out: os.truncate(out / "model.safetensors", 9000),
    r"safetensors: it is damaged": lambda out: flip_a_bit(out / "model.safetensors"),
    r"safetensors: it is missing": lambda out: (out / "model.safetensors").unlink(),
    r"git lfs pull": lambda out: (out / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1"),
    r"another program": lambda out: save_file(files.read_tensors(out / "model.safetensors"), out / "model.safetensors"),
    r"another model": lambda out: files.write_tensors(out / "model.safetensors", {}, "0"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_folder_is_refused_with_the_cause(out, cause):
    DAMAGE[cause](out)
    with pytest.raises(ModelError, match=cause):
        foveal.load(out)


def test_an_editor_may_save_the_config_again_and_an_edit_can_be_meant(out):
    config = json.loads((out / "config.json").read_bytes())
    (out / "config.json").write_text(json.dumps(config, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert foveal.load(out).classes == ["across", "down"]
    edit_config(out, lambda c: c.pop("checksum") and c.update(classes=["flat", "upright"]))
    assert foveal.load(out).classes == ["flat", "upright"]


def test_a_damaged_state_is_refused_and_the_model_still_opens(options, out):
    files.write_tensors(out / "resume.safetensors", {"json": torch.zeros(16, dtype=torch.uint8)})
    flip_a_bit(out / "resume.safetensors")
    with pytest.raises(ModelError, match=r"resume\.safetensors: it is damaged"):
        foveal.train(out=out, resume=True, **options)
    assert foveal.load(out).classes == ["across", "down"]


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_links_in_a_folder_lead_no_write_outside_it(options, unbroken, out, tmp_path):
    (target := tmp_path / "outside").write_bytes(b"{}")
    for name in ("config.json", "model.safetensors", "metrics.jsonl", "report.html", "resume.safetensors"):
        (out / name).unlink(missing_ok=True)
        for link in (name, f".{name}.partial", f".{name}.next", f"..{name}.next.partial"):
            (out / link).symlink_to(target)
    (out / ".lock").symlink_to(tmp_path / "new")
    foveal.train(out=out, overwrite=True, **options)
    assert outcome(out) == unbroken
    assert (target.read_bytes(), (tmp_path / "new").exists()) == (b"{}", False)


@pytest.mark.skipif(sys.platform == "win32", reason="no limit on a file's size")
def test_a_disk_that_fills_inside_safetensors_keeps_the_old_file(tmp_path):
    import resource

    files.write_tensors(tmp_path / "x", {"a": torch.ones(2)})
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(ModelError, match="Make room"):
            files.write_tensors(tmp_path / "x", {"a": torch.ones(2**23)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker_does_not_hold_the_lock(tmp_path):
    def descriptors():
        return [x for x in os.scandir("/proc/self/fd") if os.path.realpath(x).endswith(".lock")]

    with locked(tmp_path):
        assert descriptors()
        if not (worker := os.fork()):
            os._exit(len(descriptors()))
        assert os.waitpid(worker, 0)[1] == 0
        with pytest.raises(ModelError, match="Another run is writing"), locked(tmp_path):
            pass
    assert not contents(tmp_path)


def test_the_safetensors_library_reads_what_we_write(tmp_path):
    base = torch.arange(24).view(4, 6)
    tensors = {str(dtype): base.to(dtype).T[1:4] for dtype in (torch.float64, torch.bfloat16, torch.bool, torch.int8)}
    tensors |= {
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 3),
        "é": base,
        "shared": base[1],
        "one": base[1:2, 2],
    }
    files.write_tensors(tmp_path / "x", tensors)
    files.write_json(tmp_path / "y", {})
    assert (tmp_path / "x").stat().st_mode == (tmp_path / "y").stat().st_mode
    for found in (load_file(tmp_path / "x"), files.read_tensors(tmp_path / "x")):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)
