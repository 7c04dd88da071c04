"""From documents and chats to the ids that a cache stores."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from niels_gpt.data.corpus import Stored, chat_bytes, content_hash
from niels_gpt.data.labels import label_key, spellings
from niels_gpt.data.records import MASKED
from niels_gpt.data.tokenizer import TextTokenizer, token_dtype
from niels_gpt.runtime.chat_format import Message
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.tools import as_json

BATCH_BYTES = 2**21
BATCHES_AHEAD = 3

Scanned = bytes | list[Message] | None  # None is a record that is left out for holding a sentinel


class Row(NamedTuple):
    """A document, a chat, or as much of a long chat as the context holds."""

    ids: bytes
    text_tokens: int
    mask: bytes = b""
    answer_bytes: int | None = None  # a document's bytes are known already
    new_hash: int | None = None  # of a part of a chat


class Encoded(NamedTuple):
    """What became of one record."""

    rows: list[Row]
    notes: tuple[str, ...] = ()  # reasons to count


@dataclass(frozen=True)
class Encoder:
    tokenizer: TextTokenizer
    skip_sentinels: bool
    chat_limit: int | None  # the tokens that a chat may have; None for documents
    continues_chats: bool = True  # in further rows; a stage that began with chats cut short keeps them so
    last_turn_only: bool = False

    def encode(self, source: str, records: Iterable[Stored]) -> Iterator[Encoded]:
        """One result for each record, in order."""
        batches = _batches(self._scanned(source, *record) for record in records)
        if self.chat_limit and self.tokenizer.spm_model:  # that is mostly Python's work: threads fight for the GIL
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
        texts = [content] if isinstance(content, bytes) else [as_json(turn).encode() for turn in content]
        for turn, text in enumerate(texts):
            if hit := self.tokenizer.find_sentinel(text):
                hit = (
                    hit
                    if isinstance(content, bytes)
                    else self.tokenizer.find_sentinel(content[turn]["content"].encode()) or hit
                )
                if self.skip_sentinels:
                    return None
                where = origin if isinstance(content, bytes) else f"{origin}, message {turn}"
                raise UserError(
                    f"Source {source}: {where} holds the tokenizer's sentinel {hit[0]} at offset {hit.start()}. "
                    "Remove it, or leave such documents out with --set data.on_sentinel=skip"
                )
        return content

    def _documents(self, texts: list[bytes]) -> Iterator[Encoded]:
        chat_format, dtype = self.tokenizer.chat_format, token_dtype(self.tokenizer.vocab_size)
        start, end = (
            np.array(token, dtype).tobytes() for token in (chat_format.document_start, chat_format.document_end)
        )
        for ids in self.tokenizer.encode_batch(texts):
            yield Encoded([Row(start + np.asarray(ids, dtype).tobytes() + end, len(ids))])

    def needs_more_rows(self, chat: list[Message]) -> bool:
        return (
            len(chat) > 3
            and not (self.last_turn_only or "rejected" in chat[-1])
            and self._exchanges(chat)[2][-1] > (self.chat_limit or 0)
        )

    def _exchanges(self, chat: list[Message]) -> tuple[list[int], list[bool], list[int]]:
        """The ids, which of them are answers, and where each answer ends."""
        chat_format = self.tokenizer.chat_format
        ids, supervised = chat_format.encode_chat(chat, self.tokenizer.encode)
        ends = [at + 1 for at, token in enumerate(ids) if supervised[at] and token == chat_format.stop_id]
        return ids, supervised, ends

    def _chat(self, chat: list[Message]) -> Encoded:
        chat_format, rejected = self.tokenizer.chat_format, chat[-1].get("rejected")
        left_out = 0 if chat_format.has_thoughts else sum("reasoning_content" in turn for turn in chat)
        turns = [self._with_label(turn) for turn in chat_format.as_text(chat)]
        if rejected or self.last_turn_only:
            rows, notes = self._last_turn(
                turns[:-1], [turns[-1], *chat_format.as_text([rejected])] if rejected else turns[-1:]
            )
        else:
            rows, notes = self._all_turns(turns)
        return Encoded(rows, notes + ("reasoning traces",) * left_out)

    @cached_property
    def _labels_by_key(self) -> dict[str, str]:
        return spellings(list(self.tokenizer.chat_format.labels or ()))

    def _with_label(self, turn: Message) -> Message:
        """For a specialist, an answer in any spelling becomes the label that it has a token for."""
        labels = self.tokenizer.chat_format.labels
        if not labels or turn["role"] != "assistant" or turn["content"] in labels:
            return turn
        return turn | {"content": self._labels_by_key.get(label_key(turn["content"]), turn["content"])}

    def _last_turn(self, prompt: list[Message], answers: list[Message]) -> Encoded:
        """One row, with the chat of each answer in turn. The oldest exchanges make way where they do not fit."""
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
                packed = np.array(ids, token_dtype(tokenizer.vocab_size)).tobytes()
                row = Row(packed, lengths[0][1] - 1, bytes(mask), len(answers[0]["content"].encode()))
                return Encoded([row], ("starts of chats beyond the context",) * bool(first))
        return Encoded([], (f"{'pairs' if answers[1:] else 'chats'} too long for the context",))

    def _all_turns(self, chat: list[Message]) -> Encoded:
        """Rows of whole exchanges, so that no reply is cut short and then closed by a false stop."""
        system, turns, limit = chat[: len(chat) % 2], chat[len(chat) % 2 :], self.chat_limit or 0
        ids, supervised, ends = self._exchanges(chat)
        bounds, rows, notes, done = [0, *ends], [], [], 0
        while done < len(bounds) - 1:
            if done:
                reach = max(done + 1, bisect_right(bounds, bounds[done] + limit) - 1)
                ids, supervised, ends = self._exchanges(system + turns[2 * done : 2 * reach])
            count = 0 if "is_result" in turns[2 * done] else bisect_right(ends, limit)  # a result needs its call
            part = system + turns[2 * done : 2 * (done + count)]
            if not count:
                notes.append("exchanges too long for the context")
            elif row := self._row(part, ids, supervised, ends[:count]):
                rows.append(row if len(part) == len(chat) else row._replace(new_hash=content_hash(chat_bytes(part))))
            done += count or 1
            if not self.continues_chats and len(part) < len(chat):
                notes = ["ends of chats beyond the context"]
                break
        return Encoded(rows, tuple(notes) if rows else ("chats too long for the context",))

    def _row(self, chat: list[Message], ids: list[int], supervised: list[bool], ends: list[int]) -> Row | None:
        """None if all its answers are masked."""
        mask, trained = bytearray(supervised[: ends[-1]]), []
        for answer, start, end in zip(chat[len(chat) % 2 + 1 :: 2], [0, *ends], ends, strict=False):
            if MASKED.keys() <= answer.keys():
                mask[start:end] = bytes(end - start)
            else:
                trained.append(len(answer["content"].encode()))
        packed = np.array(ids[: ends[-1]], token_dtype(self.tokenizer.vocab_size)).tobytes()
        return Row(packed, sum(mask) - len(trained), bytes(mask), sum(trained)) if trained else None


def _batches(contents: Iterable[Scanned]) -> Iterator[list[Scanned]]:
    batch, size = [], 0
    for content in contents:
        batch.append(content)
        size += len(content) + 200 if isinstance(content, bytes) else BATCH_BYTES // 256
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
