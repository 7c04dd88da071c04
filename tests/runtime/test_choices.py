"""Answers that are confined to a list of texts."""

import json
import pickle

import pytest
import torch
from conftest import IDENTITY
from helpers import chat, generate, generate_batch, load_bundle, open_model, python

from niels_gpt.runtime.request import encode_choices

CHOICES = ["Hello", "Hello there!", "I am a cat.", IDENTITY, "é 🙂"]


@torch.no_grad()
def test_each_token_is_the_likeliest_with_which_a_choice_goes_on(bundle):
    model, tokenizer = load_bundle(bundle)
    chats = [chat(text) for text in ("Who are you?", "Hello", "zzz", "1 2 3")]
    for found in generate_batch(model, tokenizer, chats, choices=CHOICES):
        left, ids = [[*tokenizer.encode(text).ids, 3] for text in CHOICES], []
        while ids not in left:
            logits = model(torch.tensor([found["prompt_token_ids"] + ids]))[0, -1]
            ids.append(max((choice[len(ids)] for choice in left), key=logits.__getitem__))
            left = [choice for choice in left if choice[: len(ids)] == ids]
        assert (found["generated_token_ids"], found["stop_reason"], found["constrained_decoding"]) == (ids, "eos", True)
    drawn = (generate(model, tokenizer, chats[0], choices=CHOICES, temperature=99, seed=seed) for seed in range(40))
    assert {found["output_text_for_scoring"] for found in drawn} == set(CHOICES)
    for wrong in ("yes", [], ["yes", " "], [1], ["z" * 500]):
        with pytest.raises(ValueError, match="choice"):
            generate(model, tokenizer, chats[0], choices=wrong)


def test_a_tokenizer_that_was_sent_to_another_rank_encodes_choices(chat_run):
    tokenizer = open_model(str(chat_run)).tokenizer
    assert encode_choices(pickle.loads(pickle.dumps(tokenizer)).runtime, ["Hi"]) == ((*tokenizer.encode("Hi"), 3),)


def test_the_command_takes_a_file_of_choices(bundle, tmp_path):
    (tmp_path / "choices.txt").write_bytes("\ufeffé\r\n\r\nI am a cat.\r\n".encode())
    said = python(bundle / "inference.py", "--prompt", "Who are you?", "--choices", tmp_path / "choices.txt").out
    assert json.loads(said)["output_text_for_scoring"] == "I am a cat."
