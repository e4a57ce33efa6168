"""A text encoder does what its files for sentence-transformers say, or is refused."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from saved_folders import DATA, ROOT
from torch.testing import assert_close

import foveal
from foveal.errors import ModelError
from foveal.models.pretrained.text import TextEncoder

TEXTS = ["red", "a blue blue red"]
MODES = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.amax(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda x: (w := torch.arange(1.0, len(x) + 1)) @ x / w.sum()),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "backbones" / "bert", tmp_path / "bert")


def put(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def modules(folder, *later, pooling=None):
    parts = [("Transformer", ""), ("Pooling", "pool"), *((kind, f"{i}_{kind}") for i, kind in enumerate(later, 2))]
    put(folder / "modules.json", [{"type": f"sentence_transformers.models.{x}", "path": path} for x, path in parts])
    put(folder / "pool" / "config.json", pooling or {"pooling_mode": "mean"})


def dense(folder, sizes, **config):
    layer = torch.nn.Linear(*sizes).requires_grad_(False)
    put(folder / "config.json", {"in_features": sizes[0], "out_features": sizes[1], **config})
    save_file(layer.state_dict(prefix="linear."), folder / "model.safetensors")
    return layer


@torch.no_grad()
def tokens(folder, texts=TEXTS, **options):
    model, tokenizer = (x.from_pretrained(folder) for x in (transformers.AutoModel, transformers.AutoTokenizer))
    return [model(**tokenizer(text, return_tensors="pt", **options)).last_hidden_state[0] for text in texts]


def encoded(folder, saved=None):
    return TextEncoder(folder, torch.device("cpu"), saved)(TEXTS)


@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), list(MODES)], ids="+".join)
def test_every_pooling_in_both_spellings(folder, modes):
    wanted = F.normalize(torch.stack([torch.cat([MODES[mode][1](x) for mode in modes]) for x in tokens(folder)]))
    older = {f"pooling_mode_{key}": mode in modes for mode, (key, _) in MODES.items()}
    put(folder / "1_Pooling" / "config.json", older)
    assert_close(encoded(folder), wanted)
    modules(folder, pooling={"pooling_mode": modes if len(modes) > 1 else modes[0]})
    assert_close(encoded(folder), wanted)


def test_dense_layers_a_prompt_and_a_length_are_used_and_saved(folder, tmp_path):
    plain = TextEncoder(folder, torch.device("cpu"))
    modules(folder, "Dense", "Normalize", "Dense")
    first = dense(folder / "2_Dense", (16, 6))
    second = dense(folder / "4_Dense", (6, 5), activation_function="torch.nn.modules.linear.Identity")
    put(folder / "sentence_bert_config.json", {"max_seq_length": 5})
    put(folder / "config_sentence_transformers.json", {"prompts": {"query": "blue "}, "default_prompt_name": "query"})
    read = tokens(folder, [f"blue {text}" for text in TEXTS], truncation=True, max_length=5)
    wanted = F.normalize(second(F.normalize(first(torch.stack([x.mean(0) for x in read])).tanh())))
    assert_close(encoded(folder), wanted)

    # A folder that states only the pooling was trained without the rest.
    assert_close(encoded(folder, {"name": "", "fingerprint": plain.fingerprint, "pooling": "mean"}), plain(TEXTS))
    settings = {"model": "linear", "backbone": str(ROOT / "backbones" / "vit"), "epochs": 1, "quiet": True}
    run = foveal.train(DATA / "captions.csv", out=tmp_path / "run", text_encoder=str(folder), **settings)
    assert_close(encoded(folder, json.loads((run.folder / "config.json").read_bytes())["text_encoder"]), wanted)
    dense(folder / "2_Dense", (16, 6))
    with pytest.raises(ModelError, match="has other weights"):
        foveal.load(run)


def with_another_layer(folder):
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    more = {key.replace("layer.0", "layer.7"): x.clone() for key, x in weights.items()}
    save_file(weights | more, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: modules(folder, "LSTM"), "has the modules Transformer, Pooling, LSTM"),
        (lambda folder: modules(folder, "Dense"), "lacks its 2_Dense/config.json"),
        (lambda folder: modules(folder, pooling={"pooling_mode": "median"}), "its pooling must be of cls"),
        (lambda folder: (modules(folder, "Dense"), dense(folder / "2_Dense", (16, 16), use_residual=True)), "kind"),
        (lambda folder: put(folder / "modules.json", [{"type": "x", "path": "../x"}]), "no folder of the model's own"),
        (with_another_layer, "no place for, such as encoder.layer.7"),
    ],
)
def test_what_would_be_misread_is_refused(folder, change, message):
    change(folder)
    with pytest.raises(ModelError, match=message):
        encoded(folder)
