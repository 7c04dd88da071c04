"""From documents and chats to the ids that a cache stores."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from niels_gpt.data.cache import token_dtype
from niels_gpt.data.corpus import Stored, chat_bytes, content_hash
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runtime.chat_format import Message
from niels_gpt.runtime.errors import UserError

BATCH_BYTES = 2**21
BATCHES_AHEAD = 3

Scanned = bytes | list[Message] | None  # None is a record that is left out for holding a sentinel


class Encoded(NamedTuple):
    """What became of one record. Without `ids` it was left out. A `note` is counted either way."""

    ids: bytes = b""
    mask: bytes = b""
    text_tokens: int = 0
    answer_bytes: int | None = None  # a document's bytes are known already
    new_hash: int | None = None  # of a chat that lost turns
    note: str | None = None


@dataclass(frozen=True)
class Encoder:
    tokenizer: TextTokenizer
    skip_sentinels: bool
    chat_limit: int | None  # the tokens that a chat may have; None for documents

    def encode(self, source: str, records: Iterable[Stored]) -> Iterator[Encoded]:
        """One result for each record, in order."""
        batches = _batches(self._scanned(source, *record) for record in records)
        # The tokenizers release the GIL, so the next batches keep every core busy while this one is stored.
        with ThreadPoolExecutor(BATCHES_AHEAD) as pool:
            pending = deque(pool.submit(self._batch, batch) for batch in islice(batches, BATCHES_AHEAD))
            while pending:
                pending.extend(pool.submit(self._batch, batch) for batch in islice(batches, 1))
                yield from pending.popleft().result()

    def _batch(self, batch: list[Scanned]) -> list[Encoded]:
        documents = self._documents([content for content in batch if isinstance(content, bytes)])
        skipped = Encoded(note="documents and chats with a sentinel")
        return [
            skipped if content is None else next(documents) if isinstance(content, bytes) else self._chat(content)
            for content in batch
        ]

    def _scanned(self, source: str, content: bytes | list[Message], origin: str) -> Scanned:
        texts = [content] if isinstance(content, bytes) else [turn["content"].encode() for turn in content]
        for turn, text in enumerate(texts):
            if hit := self.tokenizer.find_sentinel(text):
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
            yield Encoded(start + np.asarray(ids, dtype).tobytes() + end, text_tokens=len(ids))

    def _chat(self, chat: list[Message]) -> Encoded:
        """Keep the exchanges that fit whole, so that no reply is cut short and then closed by a false stop."""
        chat_format = self.tokenizer.chat_format
        ids, supervised = chat_format.encode_chat(chat, self.tokenizer.encode)
        ends = [
            at + 1 for at, token in enumerate(ids[: self.chat_limit]) if supervised[at] and token == chat_format.stop_id
        ]
        if not ends:
            return Encoded(note="chats too long for the context")
        kept = chat[: 2 * len(ends) + (chat[0]["role"] == "system")]
        shortened = len(kept) < len(chat)
        return Encoded(
            np.array(ids[: ends[-1]], token_dtype(self.tokenizer.vocab_size)).tobytes(),
            bytes(supervised[: ends[-1]]),
            sum(supervised[: ends[-1]]) - len(ends),
            sum(len(turn["content"].encode()) for turn in kept if turn["role"] == "assistant"),
            content_hash(chat_bytes(kept)) if shortened else None,
            "ends of chats beyond the context" if shortened else None,
        )


def _batches(contents: Iterable[Scanned]) -> Iterator[list[Scanned]]:
    batch, size = [], 0
    for content in contents:
        batch.append(content)
        size += len(content) + 200 if isinstance(content, bytes) else BATCH_BYTES // 256
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
