"""Checkpoints and pretrained models are input. Nothing in them runs, and what is no model gets a clear message."""

import json
import zipfile

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_vits import TIMM_SIZES, from_timm, from_transformers, own_output
from torch.testing import assert_close

import foveal
from foveal.errors import ModelError
from foveal.models.detector.opening import open_detector_backbone
from foveal.models.pretrained.text import TextEncoder

KEYWORDS = {"num_heads": 2, "stride": 4}
NO_FILES = {
    b"": "is empty",
    b"\n<!DOCTYPE html><html>Sign in</html>": "is a web page",
    b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n": "git lfs pull",
}


class Canary:
    """Makes a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.fixture
def canary(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")  # transformers asks before it runs a folder's code.
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


def edit(path, **changes):
    before = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(before | changes), "utf-8")


def open_text(folder):
    return TextEncoder(folder, torch.device("cpu"))


@pytest.fixture
def vit(tmp_path):
    from_transformers("ViT", num_hidden_layers=1).save_pretrained(tmp_path / "vit")
    return tmp_path / "vit"


@pytest.fixture
def timm_vit(tmp_path):
    timm.models._hub.save_for_hf(from_timm(), tmp_path / "timm", model_args=TIMM_SIZES, safe_serialization=True)
    return tmp_path / "timm"


@pytest.fixture
def bert(tmp_path):
    sizes = {"hidden_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=6, **sizes)).save_pretrained(tmp_path / "bert")
    (tmp_path / "bert" / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nred", "utf-8")
    return tmp_path / "bert"


@pytest.mark.parametrize("name", ["a.pth", "a.pth.tar", "a.safetensors"])
def test_a_checkpoint_that_is_none(name, golden, tmp_path):
    path = tmp_path / name
    (save_file if name == "a.safetensors" else torch.save)(golden("cls.weights"), path)
    whole = path.read_bytes()
    for content, message in (NO_FILES | {whole[:end]: "damaged" for end in (5, 100, -1)}).items():
        path.write_bytes(content)
        with pytest.raises(ModelError, match=f"{name}.*{message}"):
            foveal.import_checkpoint(path, "bixt", **KEYWORDS)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_runs_nothing(zipped, canary, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"state_dict": Canary(canary)}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ModelError, match="could run code"):
        foveal.import_checkpoint(tmp_path / "a.pth", "bixt", **KEYWORDS)


def test_a_checkpoint_that_would_unpack_to_far_more(tmp_path):
    torch.save({"latents": torch.zeros(10**6)}, tmp_path / "a.pth")
    with zipfile.ZipFile(tmp_path / "a.pth") as old, zipfile.ZipFile(tmp_path / "b.pth", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    torch.save({"latents": torch.zeros(1).expand(1, 10**5, 10**5)}, tmp_path / "a.pth")
    for name in ("a.pth", "b.pth"):
        with pytest.raises(ModelError, match="would unpack to"):
            foveal.import_checkpoint(tmp_path / name, "bixt", **KEYWORDS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x * torch.nan, "NaN or infinite weights in latents"),
        (lambda x: x.long(), "not floating-point"),
        (lambda x: x.to_sparse(), "no state dict"),
        (lambda x: x[0, 0, 0], "keys of a BiXT checkpoint"),
        (lambda x: x[..., :0], "keys of a BiXT checkpoint"),
        (lambda x: torch.ones(1, 1, 8192), "does not fit"),
    ],
)
def test_a_checkpoint_with_a_strange_tensor(change, message, golden, tmp_path):
    weights = golden("cls.weights")
    torch.save(weights | {"latents": change(weights["latents"])}, tmp_path / "a.pth")
    with pytest.raises(ModelError, match=message):
        foveal.import_checkpoint(tmp_path / "a.pth", "bixt", **KEYWORDS)


@pytest.mark.parametrize(
    ("folder", "read"), [("vit", foveal.add_prompts), ("timm_vit", open_detector_backbone), ("bert", open_text)]
)
def test_a_folder_whose_files_are_none(folder, read, canary, request):
    folder = request.getfixturevalue(folder)
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    for path in filter(lambda path: path.exists(), (folder / x for x in ("config.json", "vocab.txt"))):
        whole = path.read_bytes()
        for content, message in NO_FILES.items():
            path.write_bytes(content)
            with pytest.raises(ModelError, match=f"{path.name} .*{message}"):
                read(folder)
        path.write_bytes(whole)
    (folder / "model.safetensors").rename(folder / "unused")
    torch.save(weights | {"more": Canary(canary)}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="could run code"):
        read(folder)
    torch.save(weights, folder / "pytorch_model.bin")
    read(folder)


def test_a_text_encoder_runs_no_code_of_its_own(bert, canary):
    wanted = open_text(bert)(["red"])
    (bert / "own.py").write_text(f"open({str(canary)!r}, 'w').close()", "utf-8")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoTokenizer": ["own.Words", None]}
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "someone/kernel")
    edit(bert / "config.json", auto_map=classes, transformers_weights="other.safetensors", **kernels)
    edit(bert / "tokenizer_config.json", auto_map=classes, chat_template="{{ raise_exception('rendered') }}")
    edit(bert / "adapter_config.json", base_model_name_or_path="someone/else")
    assert_close(open_text(bert)(["red"]), wanted)

    for name in ("AutoModel", "RagTokenizer", "Words"):
        edit(bert / "tokenizer_config.json", tokenizer_class=name)
        with pytest.raises(ModelError, match=f"text encoder .* has the tokenizer {name}"):
            open_text(bert)
    for kind, message in (("own", "runs no code"), ("timm_backbone", "wraps other"), ("clip", "wraps other")):
        edit(bert / "config.json", model_type=kind)
        with pytest.raises(ModelError, match=message):
            open_text(bert)


def test_a_timm_folder_cannot_name_other_weights(timm_vit, canary):
    wanted = foveal.add_prompts(timm_vit).describe()["backbone"]["fingerprint"]
    torch.save(Canary(canary), other := timm_vit.parent / "other.pth")
    elsewhere = {"url": other.as_uri(), "file": str(other), "custom_load": True, "source": ""}
    arguments = TIMM_SIZES | {"checkpoint_path": str(other), "pretrained_cfg_overlay": elsewhere}
    edit(timm_vit / "config.json", pretrained_cfg=elsewhere, model_args=arguments)
    assert foveal.add_prompts(timm_vit).describe()["backbone"]["fingerprint"] == wanted


def test_a_timm_model_of_feature_maps_keeps_its_weights_and_no_copy(tmp_path):
    net, images = timm.create_model("test_resnet").eval(), torch.randn(1, 3, 32, 32)
    timm.models._hub.save_for_hf(net, tmp_path, safe_serialization=True)
    eye = open_detector_backbone(tmp_path)
    assert_close(eye.patch_features(images).permute(0, 3, 1, 2), net.forward_features(images))
    assert "state_dict" not in eye.net.pretrained_cfg


def test_shards_are_read_from_their_own_folder_only(tmp_path):
    backbone, images = from_transformers("ViT", num_hidden_layers=1), torch.randn(1, 3, 16, 16)
    backbone.save_pretrained(folder := tmp_path / "vit", max_shard_size="30KB")
    found = foveal.add_prompts(folder, "linear").forward_features(images)
    assert_close(found, own_output(backbone, images), rtol=1e-4, atol=1e-4)
    save_file({"x": torch.ones(1)}, tmp_path / "outside.safetensors")
    edit(folder / "model.safetensors.index.json", weight_map={"x": "../outside.safetensors"})
    with pytest.raises(ModelError, match=r"vit.outside\.safetensors is not a file"):
        foveal.add_prompts(folder)


@pytest.mark.parametrize(
    ("folder", "file", "changes", "message"),
    [
        ("vit", "config.json", {"num_hidden_layers": 2000}, "depth must be"),
        ("vit", "preprocessor_config.json", {"image_std": 0}, "must be above 0"),
        ("vit", "preprocessor_config.json", {"image_mean": "grey"}, "mean must be"),
        ("vit", "preprocessor_config.json", {"size": 10**9}, "image_size must be"),
        ("timm_vit", "config.json", {"model_args": TIMM_SIZES | {"depth": 2000}}, "depth must be"),
    ],
)
def test_absurd_settings(folder, file, changes, message, request):
    edit((folder := request.getfixturevalue(folder)) / file, **changes)
    with pytest.raises(ModelError, match=message):
        foveal.add_prompts(folder)
