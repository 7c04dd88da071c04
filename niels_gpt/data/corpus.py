"""Holds a source's records in a temporary file, without duplicates and sorted by hash.

That order makes everything that follows independent of the names and formats of the files.
"""

import hashlib
import io
import json
import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from niels_gpt.data.records import MASKED, Dropped, Record
from niels_gpt.runtime.chat_format import NATIVE_FORMAT, Message

# `whole` is the hash of the document that a block was cut from; a `group` stays on one side of the split.
ENTRY = np.dtype([(name, "u8") for name in ("hash", "whole", "group", "bytes", "origin_bytes", "offset")])
WRITE_BYTES = 2**20

# A chat or a document, and its origin. A document stays UTF-8, which is what SentencePiece reads.
Stored = tuple[bytes | list[Message], str]


def content_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def plain_prompt(text: str) -> str:
    """Return what near duplicates share: the text without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", text.casefold()) or text


def _opening(chat: list[Message]) -> str:
    return next(turn["content"] for turn in chat if turn["role"] == "user")


def chat_bytes(chat: list[Message]) -> bytes:
    """Return the form in which a chat is stored and hashed. Changing it would change every fingerprint."""
    turns = []
    for turn in chat:
        more = {key: turn[key] for key in sorted(turn.keys() - {"role", "content", *MASKED})}
        turns.append([turn["role"], turn["content"], *MASKED.keys() & turn.keys(), *filter(None, [more])])
    return json.dumps(turns, ensure_ascii=False).encode()


def _turn(role: str, content: str, *rest: Any) -> Message:
    turn = {"role": role, "content": content}
    for entry in rest:
        turn |= entry if isinstance(entry, dict) else MASKED
    return turn


class Corpus:
    """A source that has been read. `entries` has an `ENTRY` for each record, which locates it in the file."""

    def __init__(self, records: Iterable[Record], dropped: Dropped, scratch: Path) -> None:
        self.dropped = dropped
        self._file = tempfile.TemporaryFile(buffering=0, dir=scratch)  # noqa: SIM115 - `close` does it
        self.holds_chats = self.has_tools = False
        entries = self.append(records)
        self.read_bytes = int(entries["bytes"].sum())
        self.entries = self.unique(entries)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.entries["hash"].astype("<u8").tobytes()).hexdigest()

    def trained_bytes(self) -> int:
        """Return the size of the documents, or of the chats' answers that are not masked."""
        if not self.holds_chats:
            return int(self.entries["bytes"].sum())
        turns = (turn for chat, _ in self.contents(self.entries) for turn in NATIVE_FORMAT.as_text(chat))  # type: ignore[arg-type]
        trained = (turn for turn in turns if turn["role"] == "assistant" and {*MASKED, "row"}.isdisjoint(turn))
        return sum(len(turn["content"].encode()) for turn in trained)

    def exact_groups(self) -> np.ndarray:
        """Return the chats' groups as splits before version 3 made them: by the exact first user turn."""
        chats = (chat for chat, _ in self.contents(self.entries) if isinstance(chat, list))
        return np.array([content_hash(_opening(chat).encode()) for chat in chats], "u8")

    def close(self) -> None:
        self._file.close()

    def contents(self, entries: np.ndarray) -> Iterator[Stored]:
        for data, origin in self._read(entries):
            if self.holds_chats:
                yield [_turn(*stored) for stored in json.loads(data)], origin
            else:
                yield data, origin

    def texts(self, entries: np.ndarray) -> Iterator[tuple[str, str]]:
        """Yield the text and the origin of each document."""
        return ((data.decode(), origin) for data, origin in self._read(entries))

    def _read(self, entries: np.ndarray) -> Iterator[tuple[bytes, str]]:
        for start in range(0, len(entries), 4096):
            for *_, size, origin_size, offset in entries[start : start + 4096].tolist():
                self._file.seek(offset)
                data = self._file.read(size + origin_size)
                yield data[:size], data[size:].decode()

    def append(self, records: Iterable[Record]) -> np.ndarray:
        """Write records to the file, and return their entries."""
        fields = array("Q")
        offset = self._file.seek(0, 2)
        writer = io.BufferedWriter(self._file, WRITE_BYTES)  # reads jump about, and would refill a buffer each time
        for content, origin, _ in records:
            if isinstance(content, str):
                data = content.encode()
                key = group = content_hash(data)
            else:
                self.holds_chats = True
                self.has_tools |= any("tools" in turn or "tool_calls" in turn for turn in content)
                data = chat_bytes(content)
                # Near duplicates, and the threads of a tree, stay on one side of the split.
                key, group = content_hash(data), content_hash(plain_prompt(_opening(content)).encode())
            label = origin.encode(errors="backslashreplace")
            fields.extend((key, key, group, len(data), len(label), offset))
            offset += writer.write(data) + writer.write(label)
        writer.detach()  # flushes, and leaves the file open
        return np.frombuffer(fields, ENTRY)

    def unique(self, entries: np.ndarray) -> np.ndarray:
        _, first = np.unique(entries["hash"], return_index=True)
        if len(first) < len(entries):
            self.dropped["duplicates"] += len(entries) - len(first)
        return entries[first]
