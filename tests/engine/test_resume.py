import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from conftest import TINY, write_stripes
from interruptions import stopped
from run_folders import outcome

import foveal
from foveal.errors import ConfigError, DatasetError, ModelError

pytestmark = pytest.mark.usefixtures("no_charts")

OPTIONS = {**TINY, "arch": {**TINY["arch"], "drop_path_rate": 0.2}, "epochs": 3, "quiet": True}


@pytest.mark.parametrize(
    "settings",
    [
        *({"optim.name": name} for name in ("muon", "adamw", "lamb")),
        {"model": "defocus_mamba", "arch": {"embed_dim": 8, "depth": 2, "stride": 8}},  # It drops more as it goes.
    ],
    ids=str,
)
def test_stops_at_any_step_give_the_unbroken_runs_weights(stripes, tmp_path, settings):
    options = {**OPTIONS, **settings, "augment": {"mixup": 0.5}}
    foveal.train(stripes, out=tmp_path / "whole", **options)
    handler = signal.getsignal(signal.SIGTERM)
    # Within an epoch, at the end of one, and in the very last step.
    for steps, number in ((2, signal.SIGINT), (3, signal.SIGTERM), (8, signal.SIGINT), (2, signal.SIGTERM)):
        stop = stopped(steps, stripes, out=tmp_path / "broken", by=number, resume=True, **options)
        assert stop.exit_status == 128 + number
    foveal.train(stripes, out=tmp_path / "broken", resume=True, quiet=True)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_real_signals_to_the_command(stripes, tmp_path):
    options = {**OPTIONS, "epochs": 30, "save_every": 0}
    (tmp_path / "run.json").write_text(json.dumps({key: options[key] for key in options if key != "quiet"}))
    out, metrics = tmp_path / "broken", tmp_path / "broken" / "metrics.jsonl"
    command = [sys.executable, "-m", "foveal", "train", stripes, "--config", tmp_path / "run.json", "--out", out]
    for epochs, number, status in ((2, signal.SIGKILL, -9), (8, signal.SIGTERM, 143), (14, signal.SIGINT, 130)):
        flags = ["--resume", "--input.workers", "0" if number == signal.SIGKILL else "1"]
        with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
            while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= epochs):
                time.sleep(0.01)
            os.killpg(process.pid, number)
            said = process.communicate(timeout=120)[1]
        assert process.returncode == status, said
        assert "Traceback" not in said
        with pytest.warns(UserWarning, match="has not finished"):
            assert foveal.load(out).classes == ["across", "down"]
    foveal.train(stripes, out=out, resume=True, quiet=True, input={"workers": 0})
    foveal.train(stripes, out=tmp_path / "whole", **{**options, "save_every": 60})
    for name in ("model.safetensors", "metrics.jsonl"):
        assert outcome(out)[name] == outcome(tmp_path / "whole")[name]


def test_resuming_needs_the_same_data_and_settings_but_not_the_same_place(stripes, tmp_path):
    data, out = shutil.copytree(stripes, tmp_path / "moved"), tmp_path / "run"
    stopped(1, stripes, out=out, **OPTIONS)
    with pytest.raises(ModelError, match="no model yet"):
        foveal.load(out)
    with pytest.raises(ModelError, match=r"--resume.*--overwrite"):
        foveal.train(stripes, out=out)
    for change, message in (({"epochs": 9}, "with epochs 3"), ({"minutes": 1}, "without minutes")):
        with pytest.raises(ConfigError, match=message):
            foveal.train(stripes, out=out, resume=True, **change)
    write_stripes(tmp_path / "more" / "train", {"across": 25, "down": 26})
    with pytest.raises(DatasetError, match="not those"):
        foveal.train(tmp_path / "more", out=out, resume=True)

    finished = foveal.train(data, out=out, resume=True, image_size=16)
    before = outcome(out)
    assert foveal.train(data, out=out, resume=True) == finished
    assert outcome(out) == before
