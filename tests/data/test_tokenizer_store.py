"""Which tokenizer, and which default system turn, a model ends up with."""

import json
import shutil

import pytest
import torch
from helpers import (
    chat,
    chats,
    command,
    documents,
    generate,
    load_bundle,
    open_model,
    read_json,
    tiny,
    write_chats,
    write_documents,
)
from tiny_transformers import save_model

LONG = {"sft.seq_len": 256}
SYSTEM = {"role": "system", "content": "You run the help desk."}


@pytest.fixture
def diary(tmp_path):
    return write_documents(tmp_path / "diary", [text + " Zebulon" * 40 for text in documents(20, seed=3)])


def pretrain(name, run, *args, changes=None):
    return command(name, "--stage", "pretrain", "--run-dir", run, "--steps", 1, *args, *tiny(changes)).err


def pieces(run):
    return torch.load(run / "pretrain/last.ckpt", weights_only=True)["tokenizer"]["tokenizer_json"]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("of_format_1", [False, True])
def test_an_unused_tokenizer_follows_the_sources(tmp_path, diary, text_folder, shared, of_format_1):
    run, data = tmp_path / "run", tmp_path / ("data" if shared else "run/data")
    pretrain("prepare", run, "--text", diary, *(["--data-dir", data] if shared else []))
    assert "Zebulon" in (data / "tokenizer/tokenizer.json").read_text("utf-8")
    if of_format_1:
        (data / "tokenizer/origin.json").unlink()
    assert "Training a tokenizer" in pretrain("prepare", run, "--text", text_folder)
    assert "Training a tokenizer" not in pretrain("fit", run, "--text", text_folder)
    assert "Zebulon" not in pieces(run)
    assert ("Zebulon" in (data / "tokenizer/tokenizer.json").read_text("utf-8")) == (shared and of_format_1)


def test_an_unused_tokenizer_follows_its_settings(tmp_path, text_folder):
    pretrain("prepare", tmp_path, "--text", text_folder)
    pretrain("fit", tmp_path, changes={"tokenizer.vocab_size": 380, "tokenizer.type": "bpe"})
    assert len(json.loads(pieces(tmp_path))["model"]["vocab"]) == 380


def test_a_used_tokenizer_stays_and_is_shared_only_with_its_private_text(tmp_path, diary, text_folder):
    data, first, second = ("--data-dir", tmp_path / "data"), tmp_path / "first", tmp_path / "second"
    pretrain("fit", first, *data, "--text", diary)
    pretrain("fit", second, *data, "--text", diary, text_folder)
    assert pieces(second) == pieces(first)
    pretrain("fit", second, "--restart", "--text", text_folder)
    assert "Zebulon" not in pieces(second)
    assert (tmp_path / "data/tokenizer/tokenizer.json").read_text("utf-8") == pieces(first)
    for run in (first, second):
        log = command("fit", "--stage", "pretrain", "--run-dir", run, "--steps", 2).err
        assert "resuming from step 1" in log
        assert "okeniz" not in log.replace(str(tmp_path), "")


def tune(run, conversations, *args, steps=2):
    file = write_chats(run.with_suffix(".jsonl"), conversations)
    command("fit", "--stage", "sft", "--run-dir", run, "--chat", file, "--steps", steps, *args, *tiny(LONG))
    return open_model(str(run)).tokenizer.chat_format.default_system


@pytest.mark.parametrize("imported", [False, True])
def test_a_system_turn_that_all_chats_share_becomes_the_default(tmp_path, chat_run, imported):
    run, conversations = tmp_path / "run", [[SYSTEM, *turns] for turns in chats(20)]
    start = save_model(tmp_path / "llama", max_position_embeddings=256) if imported else chat_run
    assert tune(run, conversations, "--init", start) == SYSTEM["content"]
    shutil.rmtree(run / "data")
    assert tune(run, conversations, steps=3) == SYSTEM["content"]
    assert read_json(run / "sft/summary.json")["steps"] == 3

    command("export", "--model", run / "sft/last.ckpt", "--out", tmp_path / "bundle")
    model, tokenizer = load_bundle(tmp_path / "bundle")
    plain, spelled_out = (generate(model, tokenizer, turns, 1) for turns in (chat("Hello"), [SYSTEM, *chat("Hello")]))
    assert plain["prompt_token_ids"] == spelled_out["prompt_token_ids"]
    without = write_chats(tmp_path / "without.jsonl", chats(20))
    found = json.loads(command("evaluate", "--model", run, "--chat", without, "--json").out)
    assert (found["chat"]["answers"], found["chat_trained_on"]["answers"]) == (2, 18)


def test_later_chats_keep_or_replace_the_default_and_other_runs_do_not_get_it(tmp_path, chat_run):
    first, data = tmp_path / "first", ("--data-dir", tmp_path / "data")
    other = {"role": "system", "content": "Be brief."}
    tune(first, [[SYSTEM, *turns] for turns in chats(9)], "--init", chat_run, *data)
    init = "--init", first / "sft/last.ckpt", *data
    assert tune(tmp_path / "kept", chats(9), *init) == SYSTEM["content"]
    assert tune(tmp_path / "replaced", [[other, *turns] for turns in chats(9)], *init) == other["content"]
    assert tune(tmp_path / "mixed", [[other, *chats(1)[0]], *chats(9, seed=1)], "--init", chat_run, *data) is None
