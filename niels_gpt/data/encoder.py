"""Tokenizes documents and chats into the ids and loss masks that a cache stores."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from niels_gpt.data.corpus import Corpus, Stored, chat_bytes, content_hash
from niels_gpt.data.labels import label_key, spellings
from niels_gpt.data.records import MASKED
from niels_gpt.data.tokenizer import TextTokenizer, token_dtype
from niels_gpt.runtime.chat_format import Message
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.tools import as_json

BATCH_BYTES = 2**21
BATCHES_AHEAD = 3

Scanned = bytes | list[Message] | None  # None is a record that is left out for holding a sentinel


class Document(NamedTuple):
    """One entry of a cache: the tokens of a text, of a chat, or of as much of a long chat as the context holds."""

    ids: bytes
    text_tokens: int
    mask: bytes = b""
    answer_bytes: int | None = None  # None for text, whose size the corpus knows
    new_hash: int | None = None  # for a part of a long chat
    row: bytes = b""  # for a prompt of GRPO, a line of JSON


class Encoded(NamedTuple):
    """The tokens of one record, and what was left out of it."""

    documents: list[Document]
    dropped: tuple[str, ...] = ()  # a reason for each thing that was left out


@dataclass(frozen=True)
class Encoder:
    """Holds all the settings that decide which ids a record gets."""

    tokenizer: TextTokenizer
    skip_sentinels: bool
    chat_limit: int | None  # the tokens that a chat may have; None for documents
    continues_chats: bool = True  # False cuts long chats short, for a stage that an earlier release began
    last_turn_only: bool = False

    def encode(self, source: str, records: Iterable[Stored]) -> Iterator[Encoded]:
        """Yield one result for each record, in order."""
        batches = _batches(self._scanned(source, *record) for record in records)
        if self.chat_limit and self.tokenizer.spm_model:  # Threads would only fight for the GIL here.
            for batch in batches:
                yield from self._batch(batch)
            return
        # The tokenizers release the GIL, so the next batches keep every core busy while this one is stored.
        with ThreadPoolExecutor(BATCHES_AHEAD) as pool:
            pending = deque(pool.submit(self._batch, batch) for batch in islice(batches, BATCHES_AHEAD))
            while pending:
                pending.extend(pool.submit(self._batch, batch) for batch in islice(batches, 1))
                yield from pending.popleft().result()

    def _batch(self, batch: list[Scanned]) -> list[Encoded]:
        documents = self._documents([content for content in batch if isinstance(content, bytes)])
        skipped = Encoded([], ("documents and chats with a sentinel",))
        return [
            skipped if content is None else next(documents) if isinstance(content, bytes) else self._chat(content)
            for content in batch
        ]

    def _scanned(self, source: str, content: bytes | list[Message], origin: str) -> Scanned:
        """Return the record unless it spells a control token, which SentencePiece would give that token's id."""
        find = self.tokenizer.find_sentinel
        texts = [content] if isinstance(content, bytes) else [as_json(turn).encode() for turn in content]
        for turn, text in enumerate(texts):
            if hit := find(text):
                if self.skip_sentinels:
                    return None
                if isinstance(content, list):
                    hit, origin = find(content[turn]["content"].encode()) or hit, f"{origin}, message {turn}"
                raise UserError(
                    f"Source {source}: {origin} holds the tokenizer's sentinel {hit[0]} at offset {hit.start()}. "
                    "Remove it, or leave such documents out with --set data.on_sentinel=skip"
                )
        return content

    def _to_bytes(self, ids: int | Sequence[int]) -> bytes:
        return np.asarray(ids, token_dtype(self.tokenizer.vocab_size)).tobytes()

    def _documents(self, texts: list[bytes]) -> Iterator[Encoded]:
        chat_format = self.tokenizer.chat_format
        start, end = self._to_bytes(chat_format.document_start), self._to_bytes(chat_format.document_end)
        for ids in self.tokenizer.encode_batch(texts):
            yield Encoded([Document(start + self._to_bytes(ids) + end, len(ids))])

    def has_long_chats(self, corpus: Corpus) -> bool:
        """Tell whether a chat of several exchanges is longer than the context."""
        longest_first = corpus.contents(corpus.entries[np.argsort(corpus.entries["bytes"])[::-1]])
        chats = (chat for chat, _ in longest_first if isinstance(chat, list) and len(chat) > 3)
        return not self.last_turn_only and any(
            {"rejected", "row"}.isdisjoint(chat[-1]) and self._exchanges(chat)[2][-1] > (self.chat_limit or 0)
            for chat in chats
        )

    def _exchanges(self, chat: list[Message]) -> tuple[list[int], list[bool], list[int]]:
        """Return a chat's ids, which of them are supervised, and where each answer ends."""
        chat_format = self.tokenizer.chat_format
        ids, supervised = chat_format.encode_chat(chat, self.tokenizer.encode)
        ends = [at + 1 for at, token in enumerate(ids) if supervised[at] and token == chat_format.stop_id]
        return ids, supervised, ends

    def _prompt(self, chat: list[Message], row: str) -> Encoded:
        """Encode a prompt as a chat with an empty answer, in whose place the model will put its own."""
        chat_format = self.tokenizer.chat_format
        ids = chat_format.encode_prompt(chat, self.tokenizer.encode)
        if len(ids) >= (self.chat_limit or 0):
            return Encoded([], ("prompts too long for the context",))
        stored, size = self._to_bytes([*ids, chat_format.stop_id]), len(self.tokenizer.decode(ids).encode())
        return Encoded([Document(stored, len(ids), bytes(len(ids)) + b"\1", size, row=f"{row}\n".encode())])

    def _chat(self, chat: list[Message]) -> Encoded:
        if "row" in chat[-1]:
            return self._prompt(chat[:-1], chat[-1]["row"])
        chat_format, rejected = self.tokenizer.chat_format, chat[-1].get("rejected")
        left_out = 0 if chat_format.has_thoughts else sum("reasoning_content" in turn for turn in chat)
        turns = [self._with_label(turn) for turn in chat_format.as_text(chat)]
        if rejected or self.last_turn_only:
            parts, dropped = self._last_turn(
                turns[:-1], [turns[-1], *chat_format.as_text([rejected])] if rejected else turns[-1:]
            )
        else:
            parts, dropped = self._all_turns(turns)
        return Encoded(parts, dropped + ("reasoning traces",) * left_out)

    @cached_property
    def _labels_by_key(self) -> dict[str, str]:
        return spellings(list(self.tokenizer.chat_format.labels or ()))

    def _with_label(self, turn: Message) -> Message:
        """For a classifier, replace an answer in any spelling with the label that has a token."""
        labels = self.tokenizer.chat_format.labels
        if not labels or turn["role"] != "assistant" or turn["content"] in labels:
            return turn
        return turn | {"content": self._labels_by_key.get(label_key(turn["content"]), turn["content"])}

    def _last_turn(self, prompt: list[Message], answers: list[Message]) -> Encoded:
        """Encode the prompt with each answer, end to end. The oldest exchanges go if a chat is too long."""
        system, turns, tokenizer = prompt[: 1 - len(prompt) % 2], prompt[1 - len(prompt) % 2 :], self.tokenizer
        if MASKED.keys() <= answers[0].keys():
            return Encoded([], ("chats whose last answer is masked",))
        for first in (at for at in range(0, len(turns), 2) if "is_result" not in turns[at]):
            ids, mask, lengths = list[int](), list[bool](), list[tuple[int, int]]()
            for answer in answers:
                own, supervised = tokenizer.chat_format.encode_last_turn(
                    [*system, *turns[first:], answer], tokenizer.encode
                )
                end = len(own) - supervised[::-1].index(True)
                ids, mask, lengths = ids + own[:end], mask + supervised[:end], [*lengths, (end, sum(supervised))]
            if max(lengths)[0] <= (self.chat_limit or 0):
                document = Document(
                    self._to_bytes(ids), lengths[0][1] - 1, bytes(mask), len(answers[0]["content"].encode())
                )
                return Encoded([document], ("starts of chats beyond the context",) * bool(first))
        return Encoded([], (f"{'pairs' if answers[1:] else 'chats'} too long for the context",))

    def _all_turns(self, chat: list[Message]) -> Encoded:
        """Encode a chat in parts of whole exchanges, so that no answer is cut short and given a false stop token."""
        system, turns, limit = chat[: len(chat) % 2], chat[len(chat) % 2 :], self.chat_limit or 0
        ids, supervised, ends = self._exchanges(chat)
        bounds, parts, dropped, done = [0, *ends], [], [], 0
        while done < len(bounds) - 1:
            if done:
                reach = max(done + 1, bisect_right(bounds, bounds[done] + limit) - 1)
                ids, supervised, ends = self._exchanges(system + turns[2 * done : 2 * reach])
            count = 0 if "is_result" in turns[2 * done] else bisect_right(ends, limit)  # a result needs its call
            part = system + turns[2 * done : 2 * (done + count)]
            if not count:
                dropped.append("exchanges too long for the context")
            elif document := self._chat_document(part, ids, supervised, ends[:count]):
                parts.append(
                    document if len(part) == len(chat) else document._replace(new_hash=content_hash(chat_bytes(part)))
                )
            done += count or 1
            if not self.continues_chats and len(part) < len(chat):
                dropped = ["ends of chats beyond the context"]
                break
        return Encoded(parts, tuple(dropped) if parts else ("chats too long for the context",))

    def _chat_document(
        self, chat: list[Message], ids: list[int], supervised: list[bool], ends: list[int]
    ) -> Document | None:
        """Return a chat with its masked answers taken out of the loss, or None if all of them are masked."""
        mask, trained = bytearray(supervised[: ends[-1]]), []
        for answer, start, end in zip(chat[len(chat) % 2 + 1 :: 2], [0, *ends], ends, strict=False):
            if MASKED.keys() <= answer.keys():
                mask[start:end] = bytes(end - start)
            else:
                trained.append(len(answer["content"].encode()))
        stored = self._to_bytes(ids[: ends[-1]])
        return Document(stored, sum(mask) - len(trained), bytes(mask), sum(trained)) if trained else None


def _batches(contents: Iterable[Scanned]) -> Iterator[list[Scanned]]:
    batch, size = [], 0
    for content in contents:
        batch.append(content)
        size += len(content) + 200 if isinstance(content, bytes) else BATCH_BYTES // 256
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
