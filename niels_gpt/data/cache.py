"""Turns a source into shards of token ids on disk, and reads them back.

The way from text to a batch, with the file that takes each step:

    sources/read.py   reads files or a download as records, each a document or a chat
    corpus.py         removes duplicates and sorts the records by hash, so that file names and formats do not matter
    encoder.py        tokenizes each record
    cache.py          writes the ids as shards (`ensure_cache`), and memory-maps them for training (`Cache`)
    stage_data.py     holds out validation data, mixes the sources, and draws each step's sequences from the caches

A cache is a folder. Its shards are numbered from 00000, and no document spans two of them.

    00000.bin    the token ids of its documents, one after another
    00000.idx    an `INDEX` entry for each document, whose lengths tell where each one starts
    00000.mask   only for chats: a byte for each token, which is 1 if the loss counts that token
    00000.rows   only for prompts: a line of JSON for each, with what its reward functions get
    meta.json    the size and hash of each file. It is written last, so a half-built cache is never used
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from niels_gpt.common.console import log, progress
from niels_gpt.common.storage import write_bytes, write_json
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.drop_report import write_drop_report
from niels_gpt.data.encoder import Encoder
from niels_gpt.data.records import Dropped
from niels_gpt.data.tokenizer import TextTokenizer, token_dtype
from niels_gpt.runtime.bundle import sha256_file
from niels_gpt.runtime.errors import UserError, check_format_version, read_json_object

FORMAT_VERSION = 1
META_FILE, PROGRESS_FILE = "meta.json", "progress.json"

INDEX = np.dtype(
    [
        ("hash", "<u8"),  # of the document's text
        ("whole", "<u8"),  # the hash of the longer document that it was cut from, or else its own
        ("group", "<u8"),  # documents of one group all train or all validate
        ("tokens", "<u4"),  # its length in the shard
        ("text_tokens", "<u4"),  # the tokens that are scored: no control tokens, and of a chat only the answers
        ("bytes", "<u4"),  # the UTF-8 length of those tokens, for bits per byte
    ]
)


class Cache:
    """The token ids of one source, by document. Opening it checks each file's hash; reading it uses memory maps."""

    def __init__(self, folder: Path, tokenizer: TextTokenizer) -> None:
        self.folder, self.tokenizer = folder, tokenizer
        self._dtype = token_dtype(tokenizer.vocab_size)
        self._mapped = lru_cache(maxsize=64)(self._map)  # Each map keeps a file open.
        self._rows = lru_cache(maxsize=8)(lambda shard: _shard_file(folder, shard, ".rows").read_bytes().splitlines())
        if not (folder / META_FILE).exists():
            raise UserError(f"The cache {folder} is missing. Put it back, or start anew with --restart.")
        try:
            self._open(tokenizer)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            problem = str(error) if isinstance(error, UserError) else f"{folder / META_FILE} is damaged"
            raise UserError(f"{problem.rstrip('.')}. To build the cache again, delete {folder}") from None

    def _open(self, tokenizer: TextTokenizer) -> None:
        meta = read_json_object(self.folder / META_FILE)
        check_format_version(meta.get("format_version"), FORMAT_VERSION, self.folder / META_FILE)
        if meta["tokenizer_sha256"] != tokenizer.sha256:
            raise UserError(f"The cache {self.folder} was made by another tokenizer")
        _verify_shards(self.folder, meta["shards"])
        self.fingerprint: str = meta["fingerprint"]  # It identifies the text.
        self.sha256 = sha256_file(self.folder / META_FILE)  # It identifies the cache, since meta.json hashes the rest.
        self.dropped: dict[str, int] = meta["dropped"]
        indexes = [np.fromfile(_shard_file(self.folder, shard, ".idx"), INDEX) for shard in range(len(meta["shards"]))]
        self.index = np.concatenate([np.empty(0, INDEX), *indexes])
        if len(self.index) != meta["documents"]:
            raise ValueError("shards are missing from the list")
        self._first_documents = np.cumsum([0, *map(len, indexes)])  # of each shard
        self._offsets = np.concatenate([[0], np.cumsum(self.index["tokens"], dtype=np.int64)])  # of each document

    def ids(self, document: int) -> np.ndarray:
        """Return the token ids of the document at this position in `index`."""
        return self._slice(document, ".bin")

    def mask(self, document: int) -> np.ndarray:
        """Return which of a chat's tokens are supervised."""
        return self._slice(document, ".mask")

    def row(self, document: int) -> dict[str, Any]:
        """Return the columns that came with a prompt."""
        shard = self._shard_of(document)
        return json.loads(self._rows(shard)[document - self._first_documents[shard]])

    def close(self) -> None:
        """Unmap the shards, since Windows cannot delete a file that is mapped. Reading maps them again."""
        self._mapped.cache_clear()

    def _shard_of(self, document: int) -> int:
        return int(np.searchsorted(self._first_documents, document, side="right")) - 1

    def _slice(self, document: int, suffix: str) -> np.ndarray:
        shard = self._shard_of(document)
        shard_offset = self._offsets[self._first_documents[shard]]
        start, stop = self._offsets[document : document + 2] - shard_offset
        return self._mapped(shard, suffix)[start:stop]

    def _map(self, shard: int, suffix: str) -> np.ndarray:
        return np.memmap(_shard_file(self.folder, shard, suffix), self._dtype if suffix == ".bin" else bool, mode="r")


def ensure_cache(
    caches: Path, name: str, corpus: Corpus, encoder: Encoder, shard_tokens: int, began_with: str = ""
) -> Cache:
    """Return the cache of a corpus, in a folder under `caches`. It is built unless it exists.

    `began_with` is the name of the cache that a resumed stage had.
    """
    key, encoder, groups = _cache_key(corpus, encoder, shard_tokens, began_with.rpartition("-")[2])
    folder = caches / f"{name}-{key}"
    if not (folder / META_FILE).exists():
        _build(folder, name, corpus, groups, encoder, shard_tokens)
    (folder / PROGRESS_FILE).unlink(missing_ok=True)
    cache = Cache(folder, encoder.tokenizer)
    if cache.fingerprint != corpus.fingerprint:
        raise UserError(f"The cache {folder} was made from other content. Delete it to build it again.")
    write_drop_report(folder, corpus, cache.index, cache.dropped)
    # The user has been told how the first file was read. Say more if the files differed, or needed a code page.
    if len(lines := corpus.dropped.understood_lines()) > 1 or any(line.startswith("encoding") for line in lines):
        log("\n  ".join([f"Source {name} was read with:", *lines]))
    return cache


def _build(folder: Path, name: str, corpus: Corpus, groups: np.ndarray, encoder: Encoder, shard_tokens: int) -> None:
    """Tokenize the corpus in order, and write a shard whenever `shard_tokens` tokens have come together."""
    folder.mkdir(parents=True, exist_ok=True)
    done, shards, dropped = _earlier_progress(folder)
    log(f"Tokenizing {name}" + (f", resuming after shard {len(shards)}" if shards else ""))
    dtype, total, shard = token_dtype(encoder.tokenizer.vocab_size), len(corpus.entries), _Shard()
    hashes, wholes, sizes = (corpus.entries[key] for key in ("hash", "whole", "bytes"))
    with progress(f"tokenizing {name}") as update:
        for at, encoded in enumerate(encoder.encode(name, corpus.contents(corpus.entries[done:])), done):
            if encoded.dropped:
                dropped.update(encoded.dropped)
            for document in encoded.documents:  # There is one, unless a chat is longer than the context.
                shard.ids += document.ids
                shard.mask += document.mask
                shard.rows += document.row
                own_hash = document.new_hash or hashes[at]  # A part of a long chat has a hash of its own.
                scored_bytes = document.answer_bytes or sizes[at]  # Of a chat, only the answers are scored.
                tokens = len(document.ids) // dtype.itemsize
                shard.index.append((own_hash, wholes[at], groups[at], tokens, document.text_tokens, scored_bytes))
            if len(shard.ids) >= shard_tokens * dtype.itemsize:
                shards.append(shard.write(folder, len(shards)))
                write_json(folder / PROGRESS_FILE, {"done": at + 1, "shards": shards, "dropped": dropped})
                shard = _Shard()
            if at % (total // 200 + 1) == 0:
                update(at / total, f"{at:,} of {total:,}")
    if shard.index:
        shards.append(shard.write(folder, len(shards)))
    meta = {
        "format_version": FORMAT_VERSION,
        "tokenizer_sha256": encoder.tokenizer.sha256,
        "fingerprint": corpus.fingerprint,
        "dtype": dtype.name,
        "chats": encoder.chat_limit is not None,
        "documents": sum(shard["index"]["bytes"] for shard in shards) // INDEX.itemsize,
        "tokens": sum(shard["bytes"] for shard in shards) // dtype.itemsize,
        "dropped": dropped,
        "shards": shards,
    }
    write_json(folder / META_FILE, meta)


@dataclass
class _Shard:
    """The shard that is being filled, in memory."""

    ids: bytearray = field(default_factory=bytearray)
    mask: bytearray = field(default_factory=bytearray)
    rows: bytearray = field(default_factory=bytearray)
    index: list[tuple[int, ...]] = field(default_factory=list)

    def write(self, folder: Path, number: int) -> dict[str, Any]:
        """Write the shard's files, and return its entry for `meta.json`."""

        def write_file(suffix: str, data: bytes | bytearray) -> dict[str, Any]:
            path = _shard_file(folder, number, suffix)
            write_bytes(path, data)
            return {"file": path.name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}

        entry = write_file(".bin", self.ids) | {"index": write_file(".idx", np.array(self.index, INDEX).tobytes())}
        optional = {"mask": self.mask, "rows": self.rows}
        return entry | {name: write_file(f".{name}", data) for name, data in optional.items() if data}


def _shard_file(folder: Path, shard: int, suffix: str) -> Path:
    return folder / f"{shard:05}{suffix}"


def _verify_shards(folder: Path, shards: list[dict[str, Any]]) -> None:
    """Refuse a file that is missing, or differs from its shard's entry in `meta.json`."""
    for number, shard in enumerate(shards):
        files = {".bin": shard, ".idx": shard["index"]}
        files |= {f".{name}": shard[name] for name in ("mask", "rows") if name in shard}
        for suffix, expected in files.items():
            if not (path := _shard_file(folder, number, suffix)).is_file():
                raise UserError(f"The shard {path} is missing")
            if (size := path.stat().st_size) != expected["bytes"]:
                raise UserError(f"The shard {path} is truncated or altered: it has {size} of {expected['bytes']} bytes")
            if sha256_file(path) != expected["sha256"]:
                raise UserError(f"The shard {path} was altered: its hash differs")


def _earlier_progress(folder: Path) -> tuple[int, list[dict[str, Any]], Dropped]:
    """Return how many records an interrupted build has done, its shards, and what it dropped."""
    try:
        state = read_json_object(folder / PROGRESS_FILE)
        _verify_shards(folder, state["shards"])
        return int(state["done"]), state["shards"], Dropped(state["dropped"])
    except (ValueError, KeyError, TypeError):  # There was no such build, or what it left is damaged.
        return 0, [], Dropped()


def _cache_key(corpus: Corpus, encoder: Encoder, shard_tokens: int, old_key: str) -> tuple[str, Encoder, np.ndarray]:
    """Return a hash of all that decides a cache's bytes, and the encoder and the split groups to build it with."""
    tokenizer = encoder.tokenizer
    inputs = [FORMAT_VERSION, corpus.fingerprint, tokenizer.sha256, tokenizer.sentinels]
    inputs += [tokenizer.chat_format.to_dict(), encoder.skip_sentinels, encoder.chat_limit, shard_tokens]
    if encoder.last_turn_only:
        inputs.append("last turn only")
    if not corpus.holds_chats:
        return _digest(inputs), encoder, corpus.entries["group"]

    # Each release has changed how chats are cached. A stage that an earlier one began must get its own cache again.
    if old_key == _digest(inputs):  # The first release cut long chats short.
        return old_key, replace(encoder, continues_chats=False), corpus.exact_groups()
    if encoder.has_long_chats(corpus):
        inputs.append("long chats go on")
    if old_key == _digest(inputs):  # The second kept only exact copies on one side of the split.
        return old_key, encoder, corpus.exact_groups()
    return _digest([*inputs, "near duplicates are grouped"]), encoder, corpus.entries["group"]


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]
