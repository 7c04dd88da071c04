"""Writes and reads token caches."""

import hashlib
import json
import re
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
META_FILE = "meta.json"
_HASH = re.compile("[0-9a-f]{64}")

# One row for each document or chat. `text_tokens` and `bytes` count what is scored, without control ids.
INDEX = np.dtype(
    [(name, "<u8") for name in ("hash", "whole", "group")]
    + [(name, "<u4") for name in ("tokens", "text_tokens", "bytes")]
)

PROGRESS_FILE = "progress.json"


def shard_file(folder: Path, shard: int, suffix: str) -> Path:
    """`.bin` holds the ids, `.idx` the index and, for chats, `.mask` one byte for each id: 1 if supervised."""
    return folder / f"{shard:05}{suffix}"


def file_problem(path: Path, expected: dict[str, object]) -> str | None:
    if not path.is_file():
        return "is missing"
    if path.stat().st_size != expected["bytes"]:
        return f"is truncated or altered: it has {path.stat().st_size} bytes instead of {expected['bytes']!r:.40}"
    return "was altered: its hash differs" if sha256_file(path) != expected["sha256"] else None


class Cache:
    def __init__(self, folder: Path, tokenizer: TextTokenizer) -> None:
        self.folder = folder
        self._dtype = token_dtype(tokenizer.vocab_size)
        self._mapped = lru_cache(maxsize=64)(self._map)  # each map keeps a file open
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
        self.fingerprint: str = meta["fingerprint"]
        self.dropped: dict[str, int] = meta["dropped"]
        if not _HASH.fullmatch(self.fingerprint) or not all(type(count) is int for count in self.dropped.values()):
            raise ValueError("not what a build writes")
        self.sha256 = sha256_file(self.folder / META_FILE)
        indexes = [np.empty(0, INDEX)]
        for number, shard in enumerate(meta["shards"]):
            files = {".bin": shard, ".idx": shard["index"]} | ({".mask": shard["mask"]} if meta["chats"] else {})
            for suffix, expected in files.items():
                if problem := file_problem(shard_file(self.folder, number, suffix), expected):
                    raise UserError(f"The shard {shard_file(self.folder, number, suffix)} {problem}")
            indexes.append(np.fromfile(shard_file(self.folder, number, ".idx"), INDEX))
            tokens = int(indexes[-1]["tokens"].sum())
            sizes = {".bin": tokens * self._dtype.itemsize, ".idx": indexes[-1].nbytes, ".mask": tokens}
            has_mask = shard_file(self.folder, number, ".mask").exists()
            if has_mask != meta["chats"] or any(files[suffix]["bytes"] != sizes[suffix] for suffix in files):
                raise ValueError("the files of a shard do not belong together")
        self.index = np.concatenate(indexes)
        if len(self.index) != meta["documents"]:
            raise ValueError("shards are missing from the list")
        self._first_documents = np.cumsum([len(index) for index in indexes])
        self._starts = np.concatenate([[0], np.cumsum(self.index["tokens"], dtype=np.int64)])

    def ids(self, document: int) -> np.ndarray:
        return self._slice(document, ".bin")

    def mask(self, document: int) -> np.ndarray:
        return self._slice(document, ".mask")

    def close(self) -> None:
        """Unmap the shards, since Windows cannot delete a file that is mapped. Reading maps them again."""
        self._mapped.cache_clear()

    def _slice(self, document: int, suffix: str) -> np.ndarray:
        shard = int(np.searchsorted(self._first_documents, document, side="right")) - 1
        start, stop = self._starts[document : document + 2] - self._starts[self._first_documents[shard]]
        return self._mapped(shard, suffix)[start:stop]

    def _map(self, shard: int, suffix: str) -> np.ndarray:
        return np.memmap(shard_file(self.folder, shard, suffix), self._dtype if suffix == ".bin" else bool, mode="r")


@dataclass
class _Shard:
    ids: bytearray = field(default_factory=bytearray)
    mask: bytearray = field(default_factory=bytearray)
    index: list[tuple[int, ...]] = field(default_factory=list)

    def write(self, folder: Path, number: int) -> dict[str, Any]:
        def described(suffix: str, data: bytes | bytearray) -> dict[str, Any]:
            path = shard_file(folder, number, suffix)
            write_bytes(path, data)
            return {"file": path.name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}

        entry = described(".bin", self.ids) | {"index": described(".idx", np.array(self.index, INDEX).tobytes())}
        return entry | ({"mask": described(".mask", self.mask)} if self.mask else {})


def ensure_cache(
    caches: Path, name: str, corpus: Corpus, encoder: Encoder, shard_tokens: int, began_with: str = ""
) -> Cache:
    """The cache of this content, built unless it exists. Its name holds a hash of all that decides its bytes.

    `began_with` is the name of the cache that a resumed stage had.
    """
    tokenizer = encoder.tokenizer
    made_from = [FORMAT_VERSION, corpus.fingerprint, tokenizer.sha256, tokenizer.sentinels]
    made_from += [tokenizer.chat_format.to_dict(), encoder.skip_sentinels, encoder.chat_limit, shard_tokens]
    made_from += ["last turn only"] * encoder.last_turn_only
    # A stage that began under an earlier release keeps the cache that it had then.
    begun, groups = began_with.rpartition("-")[2], corpus.entries["group"]
    if begun == _digest(made_from)[:12]:
        encoder = replace(encoder, continues_chats=False)
    elif encoder.chat_limit and _has_long_chats(corpus, encoder):
        made_from.append("long chats go on")
    if corpus.holds_chats and begun == _digest(made_from)[:12]:
        groups = corpus.exact_groups()
    elif corpus.holds_chats:
        made_from.append("near duplicates are grouped")
    folder = caches / f"{name}-{_digest(made_from)[:12]}"
    if not (folder / META_FILE).exists():
        _build(folder, name, corpus, groups, encoder, shard_tokens)
    (folder / PROGRESS_FILE).unlink(missing_ok=True)
    cache = Cache(folder, tokenizer)
    if cache.fingerprint != corpus.fingerprint:
        raise UserError(f"The cache {folder} was made from other content. Delete it to build it again.")
    write_drop_report(folder, corpus, cache.index, cache.dropped)
    # The preview saw only a source's first file.
    if len(lines := corpus.dropped.understood_lines()) > 1 or any(line.startswith("encoding") for line in lines):
        log("\n  ".join([f"Source {name} was read with:", *lines]))
    return cache


def _has_long_chats(corpus: Corpus, encoder: Encoder) -> bool:
    longest_first = corpus.contents(corpus.entries[np.argsort(corpus.entries["bytes"])[::-1]])
    return any(isinstance(chat, list) and encoder.needs_more_rows(chat) for chat, _ in longest_first)


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _build(folder: Path, name: str, corpus: Corpus, groups: np.ndarray, encoder: Encoder, shard_tokens: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    done, shards, dropped = _earlier_progress(folder)
    log(f"Tokenizing {name}" + (f", resuming after shard {len(shards)}" if shards else ""))
    dtype, total, shard = token_dtype(encoder.tokenizer.vocab_size), len(corpus.entries), _Shard()
    hashes, wholes, sizes = (corpus.entries[key] for key in ("hash", "whole", "bytes"))
    with progress(f"tokenizing {name}") as update:
        for at, encoded in enumerate(encoder.encode(name, corpus.contents(corpus.entries[done:])), done):
            if encoded.notes:
                dropped.update(encoded.notes)
            for row in encoded.rows:
                shard.ids += row.ids
                shard.mask += row.mask
                counts = len(row.ids) // dtype.itemsize, row.text_tokens, row.answer_bytes or sizes[at]
                shard.index.append((row.new_hash or hashes[at], wholes[at], groups[at], *counts))
            if len(shard.ids) >= shard_tokens * dtype.itemsize:
                shards.append(shard.write(folder, len(shards)))
                state = {"done": at + 1, "shards": shards, "dropped": dropped}
                write_json(folder / PROGRESS_FILE, state | {"sha256": _digest(state)})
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


def _earlier_progress(folder: Path) -> tuple[int, list[dict[str, Any]], Dropped]:
    """Where an interrupted build got to. If what it left cannot be trusted, the build starts over."""
    try:
        state = read_json_object(folder / PROGRESS_FILE)
        if state.pop("sha256") != _digest(state):
            raise ValueError("altered")
        files = [file for shard in state["shards"] for file in (shard, shard["index"], shard.get("mask")) if file]
        if not any(file_problem(folder / Path(file["file"]).name, file) for file in files):
            return int(state["done"]), state["shards"], Dropped(state["dropped"])
    except (ValueError, KeyError, TypeError):
        pass
    return 0, [], Dropped()
