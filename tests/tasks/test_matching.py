import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import TINY
from huggingface_hub.errors import LocalEntryNotFoundError
from tiny_captions import HOSTILE, write_encoder

import foveal
from foveal.cli import main
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.pretrained.text import TextEncoder
from foveal.tasks.match.metrics import contrastive_loss, score

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def settings(encoder):
    return {**TINY, "text_encoder": encoder, "match.dim": 8, "quiet": True}


@pytest.fixture(scope="module")
def matcher(squares, settings, tmp_path_factory):
    return foveal.train(
        squares, out=tmp_path_factory.mktemp("runs") / "m", epochs=8, input={"val_fraction": 0.3}, **settings
    )


def test_with_one_caption_each_the_loss_is_clips():
    logits = torch.randn(5, 5)
    assert float(contrastive_loss(logits, torch.eye(5).bool())) == pytest.approx(
        float(F.cross_entropy(logits, torch.arange(5)))
    )
    matches = torch.tensor([[True, True, False]])
    assert float(contrastive_loss(torch.tensor([[50.0, 50, 0]]), matches)) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_recall_is_a_match_among_the_first_k(seed, monkeypatch):
    monkeypatch.setattr(f"{score.__module__}._QUERIES_AT_ONCE", 7)
    torch.manual_seed(seed)
    images, texts = torch.randn(20, 3), torch.randn(45, 3)
    pairs = torch.tensor(sorted({(t % 20, t) for t in range(45)} | {(3, 0), (4, 0)}))
    matches = torch.zeros(20, 45, dtype=torch.bool).index_put(tuple(pairs.T), torch.tensor(True))
    scores, similarity = score(images, texts, pairs), images @ texts.T
    for direction, values, right in (
        ("image_to_text", similarity, matches),
        ("text_to_image", similarity.T, matches.T),
    ):
        for k in (1, 5, 10):
            wanted = right.gather(1, values.topk(k).indices).any(1).float().mean()
            assert scores[f"{direction}_recall_at_{k}"] == pytest.approx(float(wanted))


@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_a_collapsed_model_gets_nothing_and_chance_is_exact(value):
    pairs = torch.tensor([(t // 3, t) for t in range(60)])
    scores = score(torch.full((20, 2), value), torch.ones(60, 2), pairs)
    assert scores["mean_recall"] == 0
    assert scores["chance"]["text_to_image_recall_at_10"] == pytest.approx(0.5)
    assert scores["chance"]["image_to_text_recall_at_10"] == pytest.approx(1 - (50 * 49 * 48) / (60 * 59 * 58))


def test_a_texts_features_do_not_depend_on_its_batch(encoder):
    encode = TextEncoder(encoder, torch.device("cpu"))
    together = encode(["a red square " * 300, "blue", "a green square"])
    torch.testing.assert_close(together[1:], torch.cat([encode(["blue"]), encode(["a green square"])]))


def test_a_download_takes_a_mirrors_bare_404_as_an_absent_file(encoder, tmp_path, monkeypatch):
    def download(name, file):
        if (encoder / file).exists():
            return shutil.copy(encoder / file, tmp_path / file)
        cause = OSError("404")
        cause.response = SimpleNamespace(status_code=404)
        raise LocalEntryNotFoundError("Check your connection.") from cause

    def cached(name, file):
        return str(tmp_path / file) if (tmp_path / file).exists() else None

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    fetched, local = (TextEncoder(source, torch.device("cpu")) for source in ("some/encoder", encoder))
    torch.testing.assert_close(fetched(["a red square"]), local(["a red square"]))


def test_it_learns_and_eval_repeats_its_scores(matcher, squares, capsys):
    scores = matcher.scores["test"]
    assert (scores["count"], scores["texts"]) == (12, 8)
    assert min(scores["image_to_text_recall_at_1"], scores["text_to_image_recall_at_1"]) >= 0.75
    assert main(["eval", str(matcher.folder), str(squares), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"split": "test", "skipped": 0, "seen_in_training": 0, **scores}
    predictor = foveal.load(matcher)
    assert predictor.evaluate(squares, split="val")["mean_recall"] == matcher.scores["val"]["mean_recall"]
    assert predictor.evaluate(squares, split="all")["seen_in_training"] == 28
    (row,) = foveal.compare(matcher)
    assert row["text_to_image_recall_at_10"] == scores["text_to_image_recall_at_10"]
    assert row["parameters"] == sum(parameter.numel() for parameter in predictor.model.parameters())


def test_it_ranks_texts_for_an_image_and_images_for_a_text(matcher, squares, tmp_path, capsys):
    predictor, images = foveal.load(matcher), sorted(squares.glob("test-*.png"))
    (result,) = predictor.predict(squares / "test-blue-0.png", texts=["green", "blue", "yellow"])
    assert (result["label"], len(result["top"])) == ("blue", 3)
    found = predictor.search(["blue", "green"], images, top_k=3)
    assert [(row["label"] in row["input"], row["rank"]) for row in found] == [(True, 1), (True, 2), (True, 3)] * 2
    assert result["score"] == pytest.approx(next(row["score"] for row in found if "blue-0" in row["input"]), abs=1e-5)

    (tmp_path / "texts.txt").write_text("green\n\nblue\n")
    command = ["predict", str(matcher.folder), str(squares / "test-blue-0.png")]
    assert main([*command, "--texts", str(tmp_path / "texts.txt"), "--text", "yellow", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == result
    assert main([*command, "missing.png", "--query", "blue"]) == 2
    printed = capsys.readouterr()
    assert ("test-blue-0.png\tblue" in printed.out, "missing.png" in printed.err) == (True, True)
    assert main([*command, "--texts", str(squares / "test.csv"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["top"]) == 8
    assert main([*command, "--query", "blue", "--out", str(tmp_path / "found.csv")]) == 0
    assert (tmp_path / "found.csv").read_text("utf-8-sig").startswith("input,label,score,rank")
    assert main(command) == 2
    assert "--text or --texts" in capsys.readouterr().err
    assert len(predictor.explain(images[0])) == 2


def test_captions_stay_text(matcher, squares, tmp_path, capsys):
    assert "<script>" not in matcher.report.read_text()
    assert "&lt;script&gt;" in matcher.report.read_text()
    command = ["predict", str(matcher.folder), str(squares / "test-red-0.png"), "--text", HOSTILE]
    assert main(command) == main([*command, "--out", str(tmp_path / "out.csv")]) == 0
    assert "\x1b" not in capsys.readouterr().out
    assert ",'=SUM(A1)" in (tmp_path / "out.csv").read_text()


def test_the_text_encoder_may_move_but_not_change(squares, settings, encoder, tmp_path):
    shutil.copytree(encoder, tmp_path / "here")
    run = foveal.train(squares, out=tmp_path / "run", epochs=1, **settings | {"text_encoder": tmp_path / "here"})
    (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(ModelError, match="which is gone"):
        foveal.load(run)
    assert foveal.load(run, text_encoder=tmp_path / "there").evaluate(squares)["count"] == 12
    with pytest.raises(ModelError, match="has other weights"):
        foveal.load(run, text_encoder=write_encoder(tmp_path / "other", 1))
    (tmp_path / "there" / "vocab.txt").unlink()
    with pytest.raises(ModelError, match="has no tokenizer"):
        foveal.load(run, text_encoder=tmp_path / "there")
    with pytest.raises(ModelError, match=r"The text encoder .* has no config\.json"):
        foveal.load(run, text_encoder=squares)


@pytest.mark.parametrize("method", ["linear", "vpt_deep", "lora"])
def test_on_a_pretrained_backbone(squares, encoder, tmp_path, method):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=4, **sizes)).save_pretrained(
        tmp_path / "vit"
    )
    options = {"backbone": tmp_path / "vit", "text_encoder": encoder, "image_size": 16, "batch_size": 8, "epochs": 6}
    run = foveal.train(squares, out=tmp_path / "run", model=method, quiet=True, **options)
    assert run.scores["test"]["image_to_text_recall_at_1"] > run.scores["test"]["chance"]["image_to_text_recall_at_1"]
    predictor = foveal.load(run)
    assert predictor.evaluate(squares)["mean_recall"] == run.scores["test"]["mean_recall"]
    assert not any(".vit." in key and ".lora_" not in key for key in predictor.model.own_state())


def test_a_matcher_can_start_another_run(matcher, squares, stripes, tmp_path):
    again = foveal.train(squares, out=tmp_path / "a", init=matcher, epochs=1, lr=1e-9, quiet=True)
    torch.testing.assert_close(*(foveal.load(run).model.head.text.weight for run in (again, matcher)))
    classifier = foveal.train(stripes, out=tmp_path / "b", init=matcher, epochs=1, quiet=True)
    assert foveal.load(classifier).classes == ["across", "down"]


def test_settings_of_another_task_are_refused(matcher, squares, stripes, run, tmp_path, capsys):
    with pytest.raises(ConfigError, match="mixup is a setting for labelled images, but this run is on images and capt"):
        foveal.train(squares, out=tmp_path, augment={"mixup": 1})
    with pytest.raises(ConfigError, match="text_encoder is a setting for images and captions"):
        foveal.train(stripes, out=tmp_path, text_encoder="x")
    with pytest.raises(DatasetError, match="holds captions"):
        foveal.load(run).evaluate(squares)
    with pytest.raises(DatasetError):
        foveal.load(matcher).evaluate(tmp_path)
    assert main(["predict", str(run.folder), str(squares), "--text", "red"]) == 2
    assert "--text does not apply" in capsys.readouterr().err
