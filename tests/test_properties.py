"""What must hold for any chat, cache and request. The tokenizer's round trip is in test_tokenizer.py."""

import json
import re
import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import NATIVE_FORMAT, Dropped, Encoder, TokenizerSettings, UserError, chat, documents, train_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tokenizer import TEXTS

from niels_gpt.data import cache as cache_module
from niels_gpt.data.cache import ensure_cache
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.records import Record
from niels_gpt.runtime.chat_format import validate_messages

FILLED = TEXTS.filter(str.strip)
CHATS = st.builds(
    lambda system, exchanges: [{"role": "system", "content": text} for text in system] + chat(*sum(exchanges, ())),
    st.lists(FILLED, max_size=1),
    st.lists(st.tuples(FILLED, FILLED), min_size=1, max_size=3),
)
WITH_HEADERS = replace(  # as in ChatML, text shares a stretch with what the turn says
    NATIVE_FORMAT,
    start=[],
    before={role: [4, f"{role}\t"] for role in NATIVE_FORMAT.before},
    after={role: [3, "\n"] for role in NATIVE_FORMAT.after},
)


def seeded(examples):
    return settings(derandomize=True, max_examples=examples, deadline=None, database=None)


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(documents(10), TokenizerSettings(vocab_size=400), seed=0)


def laid_out(messages, tokenizer):
    """The documented format, as pairs of an id and whether it is supervised."""
    pairs = [(2, False)]
    for message in messages:
        is_answer = message["role"] == "assistant"
        pairs.append(({"system": 4, "user": 5, "assistant": 6}[message["role"]], False))
        pairs += [(token, is_answer) for token in tokenizer.runtime.encode(message["content"]).ids + [3] * is_answer]
    return pairs


@seeded(60)
@given(messages=CHATS)
def test_any_chat_is_laid_out_as_documented(tokenizer, messages):
    ids, supervised = NATIVE_FORMAT.encode_chat(messages, tokenizer.encode)
    assert list(zip(ids, supervised, strict=True)) == laid_out(messages, tokenizer)


@seeded(60)
@given(messages=CHATS, chat_format=st.sampled_from([NATIVE_FORMAT, WITH_HEADERS]))
def test_what_is_supervised_is_what_follows_each_prompt(tokenizer, messages, chat_format):
    ids, supervised = chat_format.encode_chat(messages, tokenizer.encode)
    expected = [False] * len(ids)
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = chat_format.encode_prompt(messages[:at], tokenizer.encode)
            stop = ids.index(3, len(prompt))
            assert (ids[: len(prompt)], tokenizer.decode(ids[len(prompt) : stop])) == (prompt, message["content"])
            expected[len(prompt) : stop + 1] = [True] * (stop + 1 - len(prompt))
    assert supervised == expected


def cached(contents, encoder, shard_tokens, writes):
    """The cache's ids, masks and index, from a build that is first cut off after some `writes`."""
    write = cache_module.write_bytes
    allowed = iter(range(writes))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        with closing(Corpus((Record(content, "") for content in contents), Dropped(), Path(folder))) as corpus:
            patch.setattr(cache_module, "write_bytes", lambda *args: (next(allowed), write(*args)))
            with suppress(StopIteration):
                ensure_cache(Path(folder), "a", corpus, encoder, shard_tokens)
            patch.undo()
            cache = ensure_cache(Path(folder), "a", corpus, encoder, shard_tokens)
        ids = [cache.ids(at).tolist() for at in range(len(cache.index))]
        masks = [cache.mask(at).tolist() for at in range(len(ids))] if encoder.chat_limit else None
        return ids, masks, cache.index


@seeded(30)
@given(texts=st.lists(FILLED, min_size=1, max_size=6), shard_tokens=st.integers(1, 200), writes=st.integers(0, 12))
def test_a_cache_gives_back_each_document_once(tokenizer, texts, shard_tokens, writes):
    ids, _, index = cached(texts + texts[:1], Encoder(tokenizer, False, None), shard_tokens, writes)
    assert sorted(ids) == sorted([2, *tokenizer.runtime.encode(text).ids, 3] for text in set(texts))
    assert index["bytes"].tolist() == [len(tokenizer.decode(document[1:-1]).encode()) for document in ids]
    assert index["text_tokens"].tolist() == [len(document) - 2 for document in ids]


@seeded(30)
@given(st.lists(CHATS, max_size=4, unique_by=json.dumps), st.integers(2, 150), st.integers(1, 200), st.integers(0, 9))
def test_a_cache_gives_back_the_whole_exchanges_that_fit(tokenizer, chats, limit, shard_tokens, writes):
    ids, masks, _ = cached(chats, Encoder(tokenizer, False, limit), shard_tokens, writes)
    expected = []
    for messages in chats:
        system, turns = messages[: len(messages) % 2], messages[len(messages) % 2 :]
        while turns:
            ends = [
                end for end in range(2, len(turns) + 1, 2) if len(laid_out(system + turns[:end], tokenizer)) <= limit
            ]
            expected += [laid_out(system + turns[:end], tokenizer) for end in ends[-1:]]
            turns = turns[max(ends, default=2) :]
    assert sorted(list(zip(*pair, strict=True)) for pair in zip(ids, masks, strict=True)) == sorted(expected)


ANY = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["user", "role", "content", " ", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "name"]), inner),
    max_leaves=4,
)
TURN = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": st.just("a")})


@st.composite
def requests(draw):
    """Mostly a good one with one thing changed."""
    messages = draw(st.lists(TURN, max_size=1)) + chat(*["a"] * draw(st.integers(0, 5)))
    if messages and draw(st.booleans()):
        at, key = draw(st.integers(0, len(messages) - 1)), draw(st.sampled_from(["role", "content", "name"]))
        messages[at] = draw(TURN | ANY | ANY.map(lambda value: messages[at] | {key: value}))
    return draw(ANY) if draw(st.integers(0, 9)) == 9 else messages


def letter(message):
    whole = isinstance(message, dict) and sorted(message) == ["content", "role"] and type(message["content"]) is str
    if not whole or not re.fullmatch(r"\s*[^\s\ud800][^\ud800]*", message["content"]):
        return "?"
    return next((role[0] for role in ("system", "user", "assistant") if message["role"] == role), "?")


@seeded(300)
@given(messages=requests())
def test_a_request_is_accepted_exactly_if_it_follows_the_grammar(messages):
    if isinstance(messages, list) and re.fullmatch("s?u(au)*", "".join(map(letter, messages))):
        validate_messages(messages)
    else:
        with pytest.raises(UserError):
            validate_messages(messages)
