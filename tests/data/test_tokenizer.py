import gzip
import pydoc_data.topics
import re

import pytest
from helpers import (
    CONTROL_NAMES,
    NATIVE_FORMAT,
    TextTokenizer,
    TokenizerSettings,
    command,
    documents,
    tiny,
    train_tokenizer,
    write_documents,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer

MANUAL = list(pydoc_data.topics.topics.values())
AWKWARD = [
    *CONTROL_NAMES,
    "<0x41>",
    "\u2581",
    "\u2585",
    " ",
    "   ",
    "\n",
    "\r\n",
    "\t",
    "\0",
    "\ufeff",
    "ﬁ",
    "the",
    "---",
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=8), max_size=12).map("".join)


@pytest.fixture(scope="module", params=["unigram", "bpe", "unigram without ASCII", "bpe without ASCII"])
def tokenizer(request):
    kind, _, narrow = request.param.partition(" ")
    sample, size = (["天地玄黄宇宙洪荒" * 20], 270) if narrow else ([text[:3000] for text in MANUAL], 900)
    return train_tokenizer(sample, TokenizerSettings(vocab_size=size, type=kind), seed=0)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(text=TEXTS)
def test_any_text_comes_back_whole_and_makes_no_control_id(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert min(ids, default=7) >= 7
    assert list(tokenizer.encode_batch([text.encode()])[0]) == ids
    assert tokenizer.runtime.encode(text).ids == ids


def test_the_two_files_give_the_same_ids_on_a_long_text(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    text = "".join(MANUAL)[:200_000] + "".join(AWKWARD).replace("\u2581", "")
    expected = SentencePieceProcessor(model_file=str(tmp_path / "spm.model")).encode(text)
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids == expected


@pytest.mark.real_data
def test_the_two_libraries_agree_on_whole_books(shared_data):
    books = [gzip.decompress(file.read_bytes()).decode() for file in sorted(shared_data.glob("gutenberg/heldout/*"))]
    tokenizer = train_tokenizer(books[:1], TokenizerSettings(vocab_size=2000), seed=0)
    assert all(tokenizer.encode(book) == tokenizer.runtime.encode(book).ids for book in books[1:4])


def test_sentinels_are_single_ids_in_sentencepiece_and_text_elsewhere(tokenizer):
    spm = SentencePieceProcessor(model_proto=tokenizer.spm_model)
    assert [tokenizer.runtime.id_to_token(token) for token in range(7)] == list(CONTROL_NAMES)
    for token in range(2, 7):
        sentinel = spm.id_to_piece(token)
        assert re.search(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", sentinel)
        assert spm.encode(sentinel) == [token]
        assert tokenizer.decode(tokenizer.encode(sentinel)) == sentinel


def test_a_sentinel_that_is_not_one_id_fails_the_load(tokenizer):
    model = ModelProto.FromString(tokenizer.spm_model)
    model.pieces[5].type = ModelProto.SentencePiece.CONTROL
    with pytest.raises(ValueError, match="does not encode to its single id 5"):
        TextTokenizer(tokenizer.definition, NATIVE_FORMAT, model.SerializeToString())


def test_a_lone_surrogate_is_rejected(tokenizer):
    with pytest.raises(ValueError, match="lone surrogate at character 1"):
        tokenizer.encode("a\ud800")


def test_a_line_too_long_for_sentencepiece_is_learned_from():
    line = " ".join(documents(20)).replace("\n", "") + " zebrafish" * 500
    tokenizer = train_tokenizer([line], TokenizerSettings(vocab_size=400), seed=0)
    assert len(tokenizer.encode(" zebrafish")) == 1


def test_a_deep_indent_is_one_piece():
    lines = [" " * 24 + text for text in documents(300, words=3)]
    tokenizer = train_tokenizer(["".join(lines)], TokenizerSettings(vocab_size=400), seed=0)
    assert max(len(piece) for piece in tokenizer.runtime.get_vocab() if piece.isspace()) > 16


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "texts",
    [
        documents(8),
        ["The quick brown fox jumps over the lazy dog.\n" * 300],
        ["".join(map(chr, range(0x4E00, 0x5000))) * 3],
        ["hi"],
    ],
    ids=["prose", "repetitive", "many characters", "one word"],
)
def test_a_small_corpus_is_told_the_size_that_fits(tmp_path, kind, texts):
    flags = "--stage", "pretrain", "--run-dir", tmp_path / "run", "--text", write_documents(tmp_path / "t", texts)
    refusal = command("prepare", *flags, *tiny({"tokenizer.vocab_size": 16000, "tokenizer.type": kind}), code=2).err
    size = int(re.search(r"tokenizer.vocab_size=(\d+)", refusal)[1])
    command("prepare", *flags, *tiny({"tokenizer.vocab_size": size, "tokenizer.type": kind}))
    assert TextTokenizer.load(tmp_path / "run/data/tokenizer").vocab_size == size


def test_a_chat_is_laid_out_as_documented_and_only_answers_are_supervised(tokenizer):
    roles = ["system", "user", "assistant", "user", "assistant"]
    texts = ["Be brief.", "Say [EOS]", " <|user|> ", "Again", "No."]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    s, u1, a1, u2, a2 = map(tokenizer.encode, texts)
    ids, supervised = NATIVE_FORMAT.encode_chat(messages, tokenizer.encode)
    assert ids == [2, 4, *s, 5, *u1, 6, *a1, 3, 5, *u2, 6, *a2, 3]
    assert [token for token, flag in zip(ids, supervised, strict=True) if flag] == [*a1, 3, *a2, 3]
    assert NATIVE_FORMAT.encode_prompt(messages[:4], tokenizer.encode) == ids[: -len(a2) - 1]
    assert NATIVE_FORMAT.encode_prompt(messages[1:2], tokenizer.encode) == [2, 5, *u1, 6]
