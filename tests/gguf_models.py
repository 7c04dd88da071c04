"""Small models, tokenizers and texts that the GGUF tests share."""

import inspect
import json
from dataclasses import replace
from functools import cache

import torch
from conftest import ROOT
from helpers import GPT, ModelConfig, TextTokenizer, TokenizerSettings, train_tokenizer
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.chat_format import ROLES, ChatFormat

CODE = "def area(r):\n    if r:\n\t\treturn  3.14159 * r**2       # it's 12345\r\n\n\n"
MIXED = "Café, 你好世界 🙂👩‍👩‍👧 ...... [PAD] [UNK] [BOS] [EOS] <|user|> <0x41> {{ x }}"
AWKWARD = 'It\'s """Ann\'s""" {{ .Prompt }} {% if %} {# é🙂 #} -}}\nFROM x \\n \\\r\n\t[EOS] <|user|> <think> $1 %s`'
MARKERS = ["<|begin|>", "<|im_start|>", "<|im_end|>"]
CHATS = [
    [{"role": "user", "content": CODE}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": MIXED},
        {"role": "assistant", "content": "I DON'T know ."},
        {"role": "user", "content": "Tell me       a story.  "},
    ],
]
CORPUS = [(ROOT / "niels_gpt/data/sources/primer.txt").read_text(encoding="utf-8"), CODE * 50]


@cache
def own_tokenizer(kind):
    return train_tokenizer(CORPUS, TokenizerSettings(type=kind, vocab_size=1000), seed=0)


def with_default_system(tokenizer, text):
    return TextTokenizer(tokenizer.definition, replace(tokenizer.chat_format, default_system=text), tokenizer.spm_model)


def with_chatml(tokenizer, **changes):
    tokenizer.add_special_tokens(MARKERS)
    begin, start, end = map(tokenizer.token_to_id, MARKERS)
    before, after = {role: [start, f"{role}\n"] for role in ROLES}, {role: [end, "\n"] for role in ROLES}
    chat = ChatFormat([begin], before, after, end, begin, end, [begin, start, end], default_system="It's me.")
    return TextTokenizer(tokenizer.to_str(), replace(chat, **changes))


@cache
def byte_level_definition():
    """Its merges cross words and digits, so that a wrong pre-tokenizer gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*CORPUS[0].splitlines(), *[CODE] * 100], trainer)
    values = json.loads(tokenizer.to_str())
    values["model"]["vocab"]["Ġbrief"] = 1000  # no merge leads here, so only `ignore_merges` finds it
    return json.dumps(values)


def byte_level(family):
    """The pipelines of published models. The patterns come from Transformers."""
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    def split(pattern):
        return [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]

    llama3 = split(words := inspect.signature(TikTokenConverter).parameters["pattern"].default)
    steps = {
        "gpt2": [pre_tokenizers.ByteLevel(False)],
        "smollm2": [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)],
        "qwen3": split(PRETOKENIZE_REGEX),
        "llama3": llama3,
        "granite": [pre_tokenizers.Split(Regex(words), "removed", invert=True), llama3[1]],
    }
    tokenizer = Tokenizer.from_str(byte_level_definition())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps[family])
    tokenizer.model.ignore_merges = family == "llama3"
    if family == "qwen3":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens([AddedToken("{{", special=False)])
    return tokenizer


def random_model(tokenizer, **shape):
    """Its weights are large enough for every part of the computation to show in the output."""
    sizes = {"n_layers": 2, "d_model": 64, "n_heads": 4, "n_kv_heads": 2, "d_ff": 96, "head_dim": 16}
    defaults = {**sizes, "vocab_size": tokenizer.vocab_size, "max_seq_len": 512, "tie_embeddings": False}
    model = GPT(ModelConfig(**defaults | shape)).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in model.state_dict().values():
        weight.normal_(mean=float(weight.ndim == 1), std=0.15, generator=generator)
    return SavedModel(model, tokenizer, {"name": "random", "licence": None})  # counts as an imported chat model


def same_but_for_ties(tokenizer, ours, theirs):
    """The same ids or, for a unigram tokenizer, another cut of the same text with exactly the same score."""
    model = json.loads(tokenizer.definition)["model"]
    if model["type"] != "Unigram":
        return ours == theirs
    first, second = ((tokenizer.decode(ids), sum(model["vocab"][token][1] for token in ids)) for ids in (ours, theirs))
    reserved = [[token for token in ids if model["vocab"][token][1] == 0] for ids in (ours, theirs)]
    return first == second and reserved[0] == reserved[1]
