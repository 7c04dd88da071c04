"""Our own trained models in the real Transformers, and back."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import (
    BOS,
    CONTROL_NAMES,
    EOS,
    PAD,
    TextTokenizer,
    UserError,
    export_transformers,
    generate,
    greedy_ids,
    open_model,
    read_json,
)
from huggingface_hub import ModelCard
from tiny_transformers import (
    CHATML_TOKENS,
    CHATS,
    TEXTS,
    byte_level,
    edit_json,
    load_model,
    logit_gap,
    our_prompt,
    save_model,
    their_greedy_ids,
    their_prompt,
)
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, GenerationConfig, pipeline

from niels_gpt import api


@pytest.fixture(scope="module")
def exports(trained_variants, tmp_path_factory):
    """Each variant, and the folder that it was exported to."""
    found = [(open_model(str(path)), tmp_path_factory.mktemp("export")) for path in trained_variants.values()]
    for saved, folder in found:
        export_transformers(saved, folder)
    return found


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_prompt_ids_and_greedy_tokens_are_the_same(exports):
    for saved, folder in exports:
        model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
        assert all(our_prompt(saved, chat) == their_prompt(tokenizer, chat) for chat in CHATS)
        for chat in (CHATS[0], CHATS[-2]):
            prompt = our_prompt(saved, chat)
            answer = greedy_ids(saved.model, prompt, 72, stop_id=-1, profile="fp32_math")
            assert answer == their_greedy_ids(model, prompt, 72)
            assert logit_gap(saved.model, model, prompt + answer) < 1e-3


def test_sentinels_are_control_ids_and_the_plain_names_are_text(exports):
    for saved, folder in exports:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert len(tokenizer) == saved.model.config.vocab_size
        assert tokenizer.encode("".join(saved.tokenizer.sentinels.values()), add_special_tokens=False) == [
            2,
            3,
            4,
            5,
            6,
        ]
        for text in [*TEXTS, *CONTROL_NAMES]:
            ids = tokenizer.encode(text)
            assert ids == [BOS, *saved.tokenizer.encode(text)] and min(ids[1:]) >= len(CONTROL_NAMES)
            assert tokenizer.decode([*ids, EOS], skip_special_tokens=True) == text


def test_a_pipeline_gives_the_bundles_answer_and_stops_by_itself(chat_run, tmp_path):
    saved, chat = open_model(str(chat_run)), [{"role": "user", "content": "Who are you?"}]
    api.export(run_dir=chat_run, format="transformers", out=tmp_path)
    ours = generate(saved.model, saved.tokenizer.runtime, chat, cap=100, profile="fp32_math")
    theirs = pipeline("text-generation", str(tmp_path), device="cpu")(chat, max_new_tokens=100)
    assert ours["stop_reason"] == "eos"
    assert theirs[0]["generated_text"][-1]["content"] == ours["output_text_for_scoring"]


def test_importing_an_export_gives_back_the_model(exports):
    for saved, folder in exports:
        back = open_model(str(folder))
        assert back.model.config == saved.model.config
        torch.testing.assert_close(back.model.state_dict(), saved.model.state_dict(), rtol=0, atol=0)
        assert back.tokenizer == saved.tokenizer
        assert back.tokenizer.decode([EOS]) == "[EOS]" and back.untrained_ids == []


def test_the_usual_collator_takes_a_loss_on_stopping(chat_run, tmp_path):
    api.export(run_dir=chat_run, format="transformers", out=tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    rows = [tokenizer.apply_chat_template(chat[:-1]) for chat in CHATS[-2:]]
    batch = DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)
    assert batch["labels"][:, -1].tolist() == [EOS, EOS] and PAD in batch["input_ids"]


@pytest.mark.parametrize(("own", "exported"), [("<|mine|>", "<|mine|>"), ("<|im_end|>", "<|endoftext|>")])
def test_an_imported_pad_token_stays_unless_it_is_the_stop_token(tmp_path, own, exported):
    tokens = {"eos_token": "<|im_end|>", "pad_token": own}
    base = save_model(tmp_path / "in", tokenizer=byte_level([*CHATML_TOKENS, "<|mine|>"]), tokens=tokens)
    api.export(model=base, format="transformers", out=tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.pad_token == exported
    assert GenerationConfig.from_pretrained(tmp_path / "out").pad_token_id == tokenizer.pad_token_id
    assert int(read_json(tmp_path / "out/config.json")["transformers_version"].split(".")[0]) >= 5


def test_a_tokenizer_without_its_sentencepiece_model_exports_too(exports, tmp_path):
    saved, _ = exports[0]
    as_in_a_bundle = TextTokenizer(saved.tokenizer.definition, saved.tokenizer.chat_format)
    export_transformers(replace(saved, tokenizer=as_in_a_bundle), tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert all(our_prompt(saved, chat) == their_prompt(tokenizer, chat) for chat in CHATS)
    assert open_model(str(tmp_path / "out")).tokenizer == saved.tokenizer


def test_a_sentinel_that_is_not_read_as_its_id_stops_an_import(exports, tmp_path):
    saved, _ = exports[0]
    export_transformers(saved, tmp_path)
    added = json.loads((tmp_path / "tokenizer.json").read_bytes())["added_tokens"]
    edit_json(tmp_path / "tokenizer.json", added_tokens=added[:-1])
    with pytest.raises(UserError, match=r"<\|assistant_.* does not encode to its single id 6"):
        open_model(str(tmp_path))


def test_an_export_has_the_same_bytes_and_replaces_only_its_own_kind(exports, tmp_path):
    saved, folder = exports[0]
    export_transformers(exports[1][0], tmp_path / "again")
    export_transformers(saved, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)
    with pytest.raises(UserError, match="left alone"):
        export_transformers(saved, tmp_path)


def test_the_hub_reads_the_model_card(trained_variants, tmp_path):
    saved = open_model(str(next(iter(trained_variants.values()))))
    saved.base = {"name": "someone/model", "licence": "mit\n---\nx: y"}
    export_transformers(saved, tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-generation", "someone/model")
    assert card.data.license == saved.base["licence"] and "## Model card" in card.text
