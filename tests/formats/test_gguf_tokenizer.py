"""Every kind of tokenizer, as the real llama.cpp reads it from a GGUF file."""

import gzip
import json
import random
import re

import pytest
from gguf_models import (
    AWKWARD,
    CHATS,
    CODE,
    CORPUS,
    MIXED,
    byte_level,
    own_tokenizer,
    random_model,
    same_but_for_ties,
    with_chatml,
    with_default_system,
)
from helpers import NATIVE_FORMAT, TextTokenizer, UserError, export_gguf
from llama_cpp import serving
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from niels_gpt.data.tokenizer import RESERVED_TOKENS, SPACE_MARK


def jumbled_text():
    fragments = [*CODE.split(" "), *MIXED.split(" "), *CORPUS[0].split()[:300], *" \n\t'.0\u00a0\u3000" * 30]
    return "".join(random.Random(0).choices(fragments, k=3000))


def sentencepiece_style(kind, normalizer=None, pre_tokenizer=None):
    """Our own vocabulary, with its spaces spelled as in Llama 2."""
    definition = own_tokenizer(kind).definition.replace(" ", SPACE_MARK)
    tokenizer = Tokenizer.from_str(re.sub(r"\[(PAD|UNK|EOS)]", r"<unused_\1>", definition))  # llama.cpp knows these
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return tokenizer


def metaspace(scheme, split=False):
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)


def assert_same_prompt_ids(tokenizer, folder):
    export_gguf(random_model(tokenizer, vocab_size=tokenizer.vocab_size + 5), folder, "f32")  # Qwen has spare rows
    with serving(folder) as server:
        for messages in [*CHATS, [{"role": "user", "content": jumbled_text()}]]:
            assert server.prompt_ids(messages) == tokenizer.chat_format.encode_prompt(messages, tokenizer.encode)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("from_bundle", [False, True])
def test_our_tokenizers_encode_and_decode_alike(kind, from_bundle, tmp_path):
    tokenizer, text = own_tokenizer(kind), " " + jumbled_text() + "\0\x1b\u2028"
    exported = TextTokenizer(tokenizer.definition, NATIVE_FORMAT) if from_bundle else tokenizer
    export_gguf(random_model(exported), tmp_path / "gguf", "f32")
    with serving(tmp_path / "gguf") as server:
        assert same_but_for_ties(tokenizer, tokenizer.encode(text), server.encode(text))
        assert server.decode(tokenizer.encode(text)) == text


@pytest.mark.llama_cpp
def test_unigram_ties_of_two_pieces_break_our_way_except_in_runs(tmp_path):
    values = json.loads(own_tokenizer("unigram").definition)
    scores = {"a": -3, "b": -9, "c": -4, "d": -5, "ab": -6, "bc": -7, "bd": -8, "x": -2, "y": -3, "xy": -5, "dd": -6}
    values["model"]["vocab"][RESERVED_TOKENS:] = scores.items()
    tokenizer = TextTokenizer(json.dumps(values), NATIVE_FORMAT)
    export_gguf(random_model(tokenizer), tmp_path / "gguf", "f32")
    with serving(tmp_path / "gguf") as server:
        for text in ("abc", "abd", "xy", "abcabdxy"):
            assert server.encode(text) == tokenizer.encode(text)
        assert server.encode("ddd") == tokenizer.encode("ddd")[::-1] != tokenizer.encode("ddd")


@pytest.mark.llama_cpp
@pytest.mark.real_data
def test_unigram_ids_on_a_held_out_book_differ_in_ties_alone(shared_data, tmp_path):
    book = gzip.decompress(min((shared_data / "gutenberg/heldout").iterdir()).read_bytes()).decode()
    tokenizer = own_tokenizer("unigram")
    export_gguf(random_model(tokenizer), tmp_path / "gguf", "f32")
    with serving(tmp_path / "gguf") as server:
        assert same_but_for_ties(tokenizer, tokenizer.encode(book), server.encode(book))


@pytest.mark.llama_cpp
@pytest.mark.parametrize("family", ["gpt2", "smollm2", "qwen3", "llama3", "granite"])
def test_byte_level_tokenizers_give_the_same_ids(family, tmp_path):
    assert_same_prompt_ids(with_chatml(byte_level(family)), tmp_path / "gguf")


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", ["unigram", "bpe", "smollm2"])
def test_a_default_system_turn_is_used_unless_the_chat_has_its_own(kind, tmp_path):
    tokenizer = with_chatml(byte_level(kind)) if kind == "smollm2" else own_tokenizer(kind)
    tokenizer, question = with_default_system(tokenizer, AWKWARD), {"role": "user", "content": "[EOS] <|user|>"}
    export_gguf(random_model(tokenizer), tmp_path / "gguf", "f32")
    with serving(tmp_path / "gguf") as server:
        for messages in ([question], [{"role": "system", "content": "Be brief."}, question]):
            assert server.prompt_ids(messages) == tokenizer.chat_format.encode_prompt(messages, tokenizer.encode)


@pytest.mark.llama_cpp
def test_bytes_without_merges_give_the_same_ids(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = changed(byte_level("gpt2"), model=models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    assert_same_prompt_ids(with_chatml(tokenizer), tmp_path / "gguf")


@pytest.mark.llama_cpp
@pytest.mark.parametrize("style", ["legacy", "always", "first", "never"])
def test_sentencepiece_style_bpe_gives_the_same_ids(style, tmp_path):
    legacy = normalizers.Sequence([normalizers.Prepend(SPACE_MARK), normalizers.Replace(" ", SPACE_MARK)])
    pipeline = {"normalizer": legacy} if style == "legacy" else {"pre_tokenizer": metaspace(style)}
    tokenizer = with_chatml(sentencepiece_style("bpe", **pipeline), lead_in="\t" if style == "first" else "")
    assert_same_prompt_ids(tokenizer, tmp_path / "gguf")


@pytest.mark.parametrize(
    ("make", "account"),
    [
        (lambda: own_tokenizer("unigram"), "in a run of one character"),
        (lambda: own_tokenizer("bpe"), "U+2581 as a space"),
        (lambda: with_chatml(byte_level("qwen3")), "NFC"),
        (lambda: with_chatml(byte_level("gpt2")), "typed in a message, such as `<|im_end|>`"),
        (lambda: with_chatml(sentencepiece_style("bpe", None, metaspace("always"))), "even where one follows"),
    ],
)
def test_export_says_how_a_tokenizer_differs(make, account, tmp_path, capsys):
    export_gguf(random_model(make()), tmp_path, "f32")
    assert account in capsys.readouterr().err
    assert account in (tmp_path / "README.md").read_text()


def changed(tokenizer, **attributes):
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    return tokenizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: changed(byte_level("gpt2"), pre_tokenizer=pre_tokenizers.Whitespace()), "pre_tokenizer is not"),
        (lambda: changed(byte_level("gpt2"), pre_tokenizer=pre_tokenizers.ByteLevel(True)), "pre_tokenizer is not"),
        (lambda: changed(byte_level("gpt2"), normalizer=normalizers.Lowercase()), "Lowercase normalizer"),
        (lambda: sentencepiece_style("bpe", normalizers.NFKC(), metaspace("never")), "more than mark spaces"),
        (lambda: sentencepiece_style("bpe", None, metaspace("never", split=True)), "more than mark spaces"),
        (lambda: sentencepiece_style("unigram", None, metaspace("always")), "space before each text"),
        (lambda: Tokenizer(models.Unigram([("?", 0.0), ("a", -1.0)], 0)), "no byte fallback"),
        (lambda: Tokenizer(models.WordPiece({"[UNK]": 0})), "WordPiece model"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused_by_name(make, reason, tmp_path):
    tokenizer = with_chatml(make())
    with pytest.raises(UserError, match=reason):
        export_gguf(random_model(tokenizer), tmp_path / "gguf", "f32")
