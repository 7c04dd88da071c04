"""A real open model, from the hub to a bundle, against Transformers."""

import pytest
import torch
from conftest import missing
from helpers import export_bundle, generate, load_bundle, open_model
from huggingface_hub import hf_hub_download
from tiny_transformers import CHATS, load_model, logit_gap, our_prompt, their_greedy_ids, their_prompt
from transformers import AutoTokenizer, PreTrainedTokenizerFast

pytestmark = pytest.mark.download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_ANSWERS = [
    [{"role": "user", "content": "Write a long story about a lighthouse keeper."}],
    [
        {"role": "system", "content": "You are a patient teacher."},
        {"role": "user", "content": "What does this do?\n\ndef f(x):\n    return  x[::-1]  # 你好 🙂"},
        {"role": "assistant", "content": "It reverses a sequence."},
        {"role": "user", "content": "Explain slices in detail, with examples."},
    ],
]


@pytest.fixture(scope="module")
def saved():
    try:
        hf_hub_download(MODEL, "config.json")
    except Exception:
        missing(f"{MODEL} from the Hugging Face hub")
    return open_model(MODEL)


def test_the_bundle_answers_as_transformers_does(saved, tmp_path):
    export_bundle(saved, tmp_path / "bundle")
    model, tokenizer = load_bundle(tmp_path / "bundle")
    their_model, their_tokenizer = load_model(MODEL), AutoTokenizer.from_pretrained(MODEL)
    for chat in LONG_ANSWERS:
        result = generate(model, tokenizer, chat, cap=32, profile="fp32_math")
        prompt, answer = result["prompt_token_ids"], result["generated_token_ids"]
        assert prompt == their_prompt(their_tokenizer, chat)
        assert answer == their_greedy_ids(their_model, prompt, 32)
        assert logit_gap(model, their_model, prompt + answer) < 1e-3
    assert all(our_prompt(saved, chat) == their_prompt(their_tokenizer, chat) for chat in CHATS)
    assert saved.base == {"name": MODEL, "licence": "apache-2.0", "pad_token": "<|im_end|>"}


def test_digits_are_split_off_as_the_models_own_tokenizer_does(saved):
    """Transformers 5 leaves that step out when it rebuilds the pipeline as GPT-2's. Its generic class keeps it."""
    chat = [{"role": "user", "content": "Steps:\n\n1. Add  12 and ½."}]
    assert our_prompt(saved, chat) == their_prompt(PreTrainedTokenizerFast.from_pretrained(MODEL), chat)


@torch.no_grad()
def test_the_model_finds_numbered_lists_likelier_with_digits_split_off(saved):
    def surprise(ids):
        ids = torch.tensor(ids)
        return torch.nn.functional.cross_entropy(saved.model(ids[None, :-1])[0], ids[1:], reduction="sum")

    text = "To make tea:\n\n1. Boil water.\n\n2. Add the leaves.\n\n3. Wait.\n\n4. Pour."
    assert surprise(saved.tokenizer.encode(text)) < surprise(AutoTokenizer.from_pretrained(MODEL).encode(text))


def test_a_fetched_model_opens_offline(saved, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_model(MODEL).tokenizer == saved.tokenizer
