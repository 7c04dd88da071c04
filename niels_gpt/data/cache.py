"""Reading a token cache: verified when opened, memory-mapped after that."""

import re
from functools import lru_cache
from pathlib import Path

import numpy as np

from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runtime.checksums import sha256_file
from niels_gpt.runtime.errors import UserError, check_format_version, read_json_object

FORMAT_VERSION = 1
META_FILE = "meta.json"
_HASH = re.compile("[0-9a-f]{64}")

# One row for each document or chat. `text_tokens` and `bytes` count what is scored, without control ids.
INDEX = np.dtype(
    [(name, "<u8") for name in ("hash", "whole", "group")]
    + [(name, "<u4") for name in ("tokens", "text_tokens", "bytes")]
)


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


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
