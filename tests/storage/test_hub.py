"""Loading a model by its name, from a stand-in for the hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from saved_folders import CASES, ROOT, answers

import foveal
from foveal.errors import ModelError

COMMIT = "a" * 40


@pytest.fixture
def hub(run, tmp_path, monkeypatch):
    repositories = {"owner/stripes": {path.name: path.read_bytes() for path in run.folder.iterdir()}}
    repositories["owner/bare"] = {k: repositories["owner/stripes"][k] for k in ("config.json", "model.safetensors")}
    repositories["owner/other"] = {"config.json": b'{"model_type": "vit"}', "model.safetensors": b"large"}
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, _, rest = self.path[1:].partition("?")[0].partition("/resolve/")
            revision, _, file = rest.partition("/")
            asked.append(file)
            content = repositories.get(name, {}).get(file) if revision in ("main", "v1", COMMIT) else None
            self.send_response(200 if content else 404)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound" if name in repositories else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            return content or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        changes = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (changes | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(
            file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False
        )  # Older releases' copy.
        assert file_download.hf_hub_url("owner/stripes", "config.json").startswith(address)  # Never the real hub.
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield SimpleNamespace(asked=asked, repositories=repositories)
        server.shutdown()


@pytest.mark.parametrize("name", ["owner/stripes", "hf-hub:owner/stripes@v1", "owner/bare"])
def test_a_name_gives_the_model_also_offline_afterwards(name, hub, run, stripes, monkeypatch):
    wanted = foveal.load(run).predict(stripes / "test")
    assert foveal.load(name).predict(stripes / "test") == wanted
    assert not {"report.html", "metrics.jsonl"} & set(hub.asked)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert foveal.load(name).predict(stripes / "test") == wanted


def test_eval_knows_what_a_hub_model_was_trained_on(hub, stripes):
    assert foveal.load("owner/stripes").evaluate(stripes, split="train", quiet=True)["seen_in_training"] > 0


def test_a_published_model_brings_the_backbone_that_was_copied_into_it(hub, tmp_path):
    source, case = ROOT / "models/prompts", CASES["prompts"]
    public = foveal.export(source, format="folder", out=tmp_path / "public", backbone=case.options["backbone"])[0].path
    files = filter(Path.is_file, public.rglob("*"))
    hub.repositories["owner/public"] = {path.relative_to(public).as_posix(): path.read_bytes() for path in files}
    assert answers("prompts", foveal.load("owner/public")) == answers("prompts", foveal.load(public))


def test_a_wrong_name_says_why(hub, tmp_path):
    with pytest.raises(ModelError, match="owner/absent does not exist here, and the hub"):
        foveal.load("owner/absent")
    with pytest.raises(ModelError, match="not a foveal model"):
        foveal.load("owner/other")
    assert "model.safetensors" not in hub.asked

    hub.asked.clear()
    (tmp_path / "models").mkdir()
    for path in ("models/typo", "runs/typo", "./owner/stripes"):
        with pytest.raises(ModelError, match=r"does not exist\. Give a folder"):
            foveal.load(path)
    assert not hub.asked
