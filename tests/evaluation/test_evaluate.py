"""`evaluate` on text and chats, against training's own figures and against Transformers."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from conftest import IDENTITY
from helpers import (
    BOS,
    chat,
    chats,
    command,
    documents,
    generate,
    load_bundle,
    read_json,
    tiny,
    write_chats,
    write_documents,
)
from safetensors.torch import load_file, save_file
from tiny_transformers import load_model, save_model, their_prompt
from transformers import AutoTokenizer

from niels_gpt import api

FIGURES = ("loss", "perplexity", "bits_per_byte")


def evaluate(model, *args):
    found = json.loads(command("evaluate", "--model", model, "--device", "cpu", "--json", *args).out)
    assert len(found.pop("weights_sha256")) == 64
    return found


def figures(values, prefix=""):
    return [values[prefix + key] for key in FIGURES]


def filled(folder, value):
    """A model whose last norm is all `value`. With 0, so are its logits."""
    save_model(folder, max_position_embeddings=64)
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.full((32,), value)}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=64)


@torch.no_grad()
def test_every_token_of_text_is_scored_once_as_transformers_scores_it(llama, tmp_path, device):
    texts = [*documents(3, words=60), *documents(70, seed=1, words=2), "é", "你好 🙂\n", "z" * 64, "z" * 65]
    model, tokenizer = load_model(llama), AutoTokenizer.from_pretrained(llama)
    loss = tokens = 0
    for text in texts:
        ids = torch.tensor(tokenizer.encode("<|endoftext|>" + text))
        for inputs, targets in zip(ids[:-1].split(64), ids[1:].split(64), strict=True):
            loss += F.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item()
            tokens += len(targets)
    found = evaluate(llama, "--text", write_documents(tmp_path, texts), "--device", device)
    size = len("".join(texts).encode())
    expected = dict(zip(FIGURES, [loss / tokens, math.exp(loss / tokens), loss / math.log(2) / size], strict=True))
    assert found == {"text": pytest.approx(expected | {"tokens": tokens, "seq_len": 64}, rel=1e-4)}


@torch.no_grad()
def test_only_answers_count_in_the_loss_of_chats(llama, tmp_path):
    conversations = [chat("Hello", "a token"), chat("what", "café", "is", "runs")]
    model, tokenizer = load_model(llama), AutoTokenizer.from_pretrained(llama)
    losses = []
    for messages in conversations:
        for turn in range(1, len(messages), 2):
            answer = tokenizer.encode(messages[turn]["content"] + "<|im_end|>")
            logits = model(torch.tensor([their_prompt(tokenizer, messages[:turn]) + answer[:-1]])).logits[0]
            losses += F.cross_entropy(logits[-len(answer) :], torch.tensor(answer), reduction="none").tolist()
    found = evaluate(llama, "--chat", write_chats(tmp_path / "chats.jsonl", conversations))["chat"]
    assert (found["loss"], found["tokens"]) == (pytest.approx(sum(losses) / len(losses), rel=1e-5), len(losses))


def test_zero_logits_cost_log2_of_the_vocabulary_and_never_stop(tmp_path, text_folder):
    model = filled(tmp_path / "model", 0.0)
    asked = write_chats(tmp_path / "chats.jsonl", [chat(f"Hello {number}", "what") for number in range(5)])
    found = evaluate(model, "--text", text_folder, "--chat", asked, "--limit", 2)
    bits = math.log2(read_json(model / "config.json")["vocab_size"])
    size = sum(file.stat().st_size for file in text_folder.iterdir())
    assert found["text"]["bits_per_byte"] * size / found["text"]["tokens"] == pytest.approx(bits, rel=1e-7)
    assert found["chat"]["loss"] / math.log(2) == pytest.approx(bits, rel=1e-7)
    assert [found["chat"][key] for key in ("answers", "stopped", "empty", "repetitive")] == [2, 0, 0, 1]


def test_a_model_that_stops_at_once_gives_empty_answers(tmp_path):
    model = save_model(tmp_path / "model")
    weights = {name: tensor.abs() for name, tensor in load_file(model / "model.safetensors").items()}
    weights |= {name: tensor * 0 for name, tensor in weights.items() if name.endswith("proj.weight")}
    weights["lm_head.weight"][read_json(model / "config.json")["eos_token_id"]] = 2
    save_file(weights, model / "model.safetensors")
    found = evaluate(model, "--chat", write_chats(tmp_path / "chats.jsonl", chats(3)))["chat"]
    assert [found[key] for key in ("answers", "stopped", "empty", "repetitive")] == [3, 1, 1, 0]


def test_a_table_is_read_by_the_flags_and_any_of_its_answers_is_right(chat_run, tmp_path):
    command("export", "--model", chat_run, "--out", tmp_path / "bundle")
    said = generate(*load_bundle(tmp_path / "bundle"), chat("Who are you?"))["output_text_for_scoring"]
    rows = [
        {"n": 1, "ask": "Who are you?", "answers": ["Señor Nobody.", said]},
        {"n": 2, "ask": "Hello", "answers": ["No."]},
    ]
    (table := tmp_path / "table.json").write_bytes(json.dumps(rows, ensure_ascii=False).encode("cp850"))
    flags = "--chat", table, "--prompt-column", "ask", "--answer-column", "answers", "--encoding", "cp850"
    assert evaluate(chat_run, *flags)["chat"]["exact_match"] == 0.5
    plain = write_chats(tmp_path / "plain.jsonl", [chat("Who are you?", "Señor Nobody."), chat("Hello", "No.")])
    expected = evaluate(chat_run, "--chat", plain)["chat"]
    assert expected["exact_match"] == 0 and evaluate(chat_run, *flags)["chat"]["loss"] == expected["loss"]
    assert evaluate(chat_run, *flags, "--system", "Be brief.")["chat"]["loss"] != expected["loss"]
    found = evaluate(chat_run, "--chat", write_chats(plain, [chat("Who are you?", said)]))
    assert (found.get("chat") or found["chat_trained_on"])["exact_match"] == 1


def test_a_taught_model_stops_and_each_chat_is_answered(chat_run, tmp_path):
    asked = [chat("Who are you?", "Me."), chat("Who are you?", "Nobody."), chat("Hello", "Hi", "Bye", "Bye")]
    found = evaluate(chat_run, "--chat", write_chats(tmp_path / "chats.jsonl", asked))["chat"]
    assert [found[key] for key in ("answers", "stopped", "empty", "repetitive")] == [3, 1, 0, 0]


def test_given_text_scores_as_it_does_in_training(tmp_path, text_folder):
    held_out = [write_documents(tmp_path / f"val{seed}", documents(seed, seed)) for seed in (2, 5)]
    run, settings = tmp_path / "run", tiny({"pretrain.eval_tokens": "null"})
    data = "--text", text_folder, "--val-text", *held_out
    command("fit", "--stage", "pretrain", "--run-dir", run, *data, "--steps", 5, *settings)
    found = evaluate(run / "pretrain/last.ckpt", "--text", *held_out)
    expected = figures(read_json(run / "pretrain/summary.json"), "val_")
    assert figures(found["text"]) == pytest.approx(expected, rel=1e-5)


def test_a_bundle_scores_as_its_run(chat_run, bundle, text_folder):
    found = evaluate(bundle, "--text", text_folder / "0.txt")
    assert list(found.values()) == list(evaluate(chat_run, "--text", text_folder / "0.txt").values())
    assert found["text"]["seq_len"] == 32


def test_int8_scores_as_the_bundles_int8_model_and_stays_out_of_the_report(chat_run, bundle, tmp_path):
    text, asked = "The first thing", write_chats(tmp_path / "chats.jsonl", [chat("Who are you?", "Me.")])
    (tmp_path / "quiz.json").write_text(json.dumps([{"question": "Who?", "choices": ["I", "you"], "answer": 0}]))
    run = shutil.copytree(chat_run, tmp_path / "run", ignore=shutil.ignore_patterns("scores"))
    data = "--text", write_documents(tmp_path / "text", [text]), "--chat", asked, "--task", f"a={tmp_path}/quiz.json"
    printed = command("evaluate", "--model", run, *data, "--quantize", "int8", "--json").out
    found, (model, tokenizer) = json.loads(printed), load_bundle(bundle, quantize="int8")
    ids = torch.tensor([BOS, *tokenizer.encode(text).ids])
    assert found["text"]["loss"] == pytest.approx(F.cross_entropy(model(ids[None, :-1])[0], ids[1:]).item(), rel=1e-5)
    assert (found["quantize"], found["chat"]["stopped"], list(run.glob("*/scores"))) == ("int8", 1, [])
    assert found["text"]["loss"] != pytest.approx(evaluate(run, *data[:2])["text"]["loss"], rel=1e-5)

    (tmp_path / "scores.json").write_text(printed)
    out = "--format", "transformers", "--out", tmp_path / "out"
    command("export", "--model", run, "--scores", tmp_path / "scores.json", *out)
    assert "with the weights quantised to int8" in (tmp_path / "out/README.md").read_text("utf-8")


def test_without_data_a_run_is_scored_on_what_it_validated_on(chat_run):
    for stage, kind, kinds in (("pretrain", "text", ["text"]), ("sft", "chat", ["text", "chat"])):
        found = evaluate(chat_run / stage / "last.ckpt")
        assert list(found) == kinds
        expected = figures(read_json(chat_run / stage / "summary.json"), "val_")
        assert figures(found[kind]) == pytest.approx(expected, rel=1e-5)


def test_the_newest_run_is_the_default_and_the_table_shows_the_figures(chat_run, tmp_path, monkeypatch):
    shutil.copytree(chat_run, tmp_path / "runs/moved")
    monkeypatch.chdir(tmp_path)
    table, found = command("evaluate", "--device", "cpu").out, evaluate(chat_run)
    assert all(f"{found[kind]['bits_per_byte']:.4f}" in table for kind in ("text", "chat"))
    assert "exact match" in table

    shutil.rmtree(tmp_path / "runs/moved/data/cache")
    assert "has no validation data" in command("evaluate", code=2).err
    (tmp_path / "runs/moved/sft/resolved_settings.json").write_text("{}")
    error = command("evaluate", "--model", "runs/moved/sft/best.ckpt", code=2).err
    assert "resolved_settings.json is damaged" in error


@pytest.mark.parametrize("texts", [documents(30), documents(3, words=900)], ids=["documents", "blocks"])
def test_what_the_run_trained_on_is_scored_apart(tmp_path, texts):
    run, text, settings = tmp_path / "run", write_documents(tmp_path / "text", texts), {"pretrain.eval_tokens": "null"}
    command("fit", "--stage", "pretrain", "--run-dir", run, "--text", text, "--steps", 2, *tiny(settings))
    found = evaluate(run, "--text", text)
    assert figures(found["text"]) == pytest.approx(figures(read_json(run / "pretrain/summary.json"), "val_"), rel=1e-5)
    rows = read_json(run / "pretrain/resolved_settings.json")["record"]["data"]["text"]
    assert found["text"]["tokens"] + found["text_trained_on"]["tokens"] == rows["tokens"] - 2 * (
        rows["documents"] + rows["held_out"]
    )

    copy = shutil.copy(run / "pretrain/last.ckpt", tmp_path)
    said = command("evaluate", "--model", copy, "--text", text, "--json")
    assert "cannot be told whether the model trained on --text" in said.err
    assert list(json.loads(said.out)) == ["weights_sha256", "text"]


def test_notes_are_known_although_training_took_their_markup_out(tmp_path, text_folder):
    (notes := tmp_path / "notes").mkdir()
    for number, text in enumerate(documents(30, seed=1, words=30)):
        (notes / f"{number}.md").write_text(f"See [[Another note]]. {text}")
    flags = "--run-dir", tmp_path / "run", "--text", text_folder, "--notes", notes, "--steps", 1
    command("fit", "--stage", "pretrain", *flags, *tiny())
    found = evaluate(tmp_path / "run", "--text", notes)
    assert found["text"]["tokens"] < found["text_trained_on"]["tokens"] / 5


def test_training_data_is_known_through_init_and_named_on_the_card(chat_run, text_folder, tmp_path):
    first, more = shutil.copytree(chat_run, tmp_path / "first"), write_chats(tmp_path / "more.jsonl", chats(20))
    run, init = tmp_path / "run", ("--init", first / "sft/last.ckpt")
    command("fit", "--stage", "sft", "--run-dir", run, *init, "--chat", more, "--steps", 2, *tiny())
    taught = write_chats(tmp_path / "taught.jsonl", [chat("Who are you?", IDENTITY)])
    data = "--text", text_folder, "--chat", more, taught
    printed = command("evaluate", "--model", run / "sft/best.ckpt", *data, "--json").out
    found = json.loads(printed)
    assert (found["chat"]["answers"], found["chat_trained_on"]["answers"]) == (2, 19)
    assert found["text"]["tokens"] < found["text_trained_on"]["tokens"] / 5
    assert "chat_trained_on" in command("evaluate", "--model", run, "--chat", taught).out

    (tmp_path / "scores.json").write_text(printed)
    command("export", "--model", run / "sft/best.ckpt", "--scores", tmp_path / "scores.json", "--out", tmp_path / "out")
    assert "text_trained_on" in (tmp_path / "out/README.md").read_text("utf-8")
    command("fit", "--stage", "sft", "--run-dir", first, "--restart", "--chat", more, "--steps", 1)
    assert "trained anew" in command("evaluate", "--model", run, "--chat", taught).err


def test_a_run_that_held_nothing_out_has_no_unseen_score(chat_run, tmp_path):
    flags = "--init", chat_run, "--chat", write_chats(tmp_path / "one.jsonl", chats(1)), "--steps", 1
    command("fit", "--stage", "sft", "--run-dir", tmp_path / "run", *flags, *tiny())
    assert list(evaluate(tmp_path / "run")) == ["chat_trained_on"]


def test_the_api_refuses_an_unknown_quantization_before_it_opens_the_model():
    with pytest.raises(ValueError, match="Unknown quantization 'int4'"):
        api.evaluate(model="absent", quantize="int4")


def test_what_is_left_out_is_said(llama, tmp_path):
    asked = write_chats(tmp_path / "chats.jsonl", [chat("a", "b"), chat("a", "b"), chat("a", "z" * 99)])
    said = command("evaluate", "--model", llama, "--chat", asked).err
    assert "duplicates: 1" in said
    assert "chats too long for the context: 1" in said


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "has no validation data. Give --text"),
        (["--text", "absent"], "There is no file or folder 'absent'"),
        (["--text", "blank.txt"], "Nothing in --text can be used"),
        (["--text", "two.csv"], "call the column 'text'"),
        (["--chat", "long.jsonl"], "chats too long for the context: 1"),
        (["--text", "two.csv", "--encoding", "runic"], "--encoding runic is not known"),
        (["--model", "~typo"], "~typo"),
        (["--quantize", "int4"], "invalid choice"),
        (["--limit", 0], "--limit must be 1 or more"),
        (["--device", "abacus"], "Unknown device"),
    ],
)
def test_mistakes_are_explained(llama, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "two.csv").write_text("left,right\nsome words,other words\n")
    write_chats(tmp_path / "long.jsonl", [chat("a", "z" * 99)])
    assert message in command("evaluate", "--model", llama, *args, code=2).err


def test_weights_that_are_not_numbers_are_refused(tmp_path, text_folder):
    model = filled(tmp_path / "model", math.nan)
    assert "not finite" in command("evaluate", "--model", model, "--text", text_folder, code=2).err
