"""Builds and opens the caches of a stage's sources."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from niels_gpt.config.stages import STAGES
from niels_gpt.data.cache import Cache
from niels_gpt.data.cache_building import ensure_cache
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.encoding import Encoder
from niels_gpt.data.reading import Reader, limited
from niels_gpt.data.sources import BYTES_PER_TOKEN
from niels_gpt.data.split import occurs_in
from niels_gpt.data.stage_data import CacheRecord, StageData, parsed_record
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runtime.errors import UserError


@dataclass
class StageCaches(Reader):
    """Turns the sources of one stage into caches in the data folder."""

    seq_len: int
    expected_tokens: float | None  # This is what a budget in time is estimated to allow.
    _caches: dict[str, Cache] = field(default_factory=dict, init=False)  # Opening a cache hashes all of it.

    def build_cache(
        self, name: str, corpus: Corpus, tokenizer: TextTokenizer, limit: int | None, began_with: str = ""
    ) -> dict[str, Any]:
        """Build the cache of a corpus that was read up to `limit`, unless it exists, and return its `CacheRecord`."""
        options, chat_limit = self.settings.data, None if STAGES[self.stage].content == "text" else self.seq_len
        last_only = getattr(self.settings.stage(self.stage), "last_turn_only", False)
        encoder = Encoder(tokenizer, options.on_sentinel == "skip", chat_limit, last_turn_only=last_only)
        cache = ensure_cache(self.folder / "cache", name, corpus, encoder, options.shard_tokens, began_with)
        self._caches[folder := cache.folder.name] = cache
        limit = limit if limit and corpus.read_bytes >= limit * BYTES_PER_TOKEN else None
        return {"folder": folder, "meta_sha256": cache.sha256, "fingerprint": cache.fingerprint, "max_tokens": limit}

    def build_part(
        self,
        name: str,
        limit: int | None,
        earlier: list[CacheRecord],
        tokenizer: TextTokenizer,
        deleted: CacheRecord | None = None,
    ) -> dict[str, Any]:
        """Cache any text between its `earlier` parts and `limit`, or rebuild a `deleted` part."""
        fingerprint, folder = (deleted.fingerprint, deleted.folder) if deleted else ("", "")
        source = limited(self.settings, self.stage, name, limit)
        indexes = [self._open(part, tokenizer).index for part in earlier]
        with closing(self.read(name, source, fingerprint, cut=not earlier)) as corpus:
            corpus.entries = corpus.entries[~occurs_in(corpus.entries, *indexes)]
            return self.build_cache(name, corpus, tokenizer, limit, folder) if len(corpus.entries) else {}

    def opened(self, tokenizer: TextTokenizer, record: dict[str, Any]) -> StageData:
        """Open the caches that a `StageData.record` names. No source is read, and nothing is written."""
        entries = parsed_record(record)
        for entry in entries.values():
            for part in entry.parts:
                self._open(part, tokenizer)
        return StageData(self.stage, self.settings, self.seq_len, entries, self._caches, self.expected_tokens)

    def _open(self, record: CacheRecord, tokenizer: TextTokenizer) -> Cache:
        folder = self.folder / "cache" / record.folder
        cache = self._caches[record.folder] = self._caches.get(record.folder) or Cache(folder, tokenizer)
        if cache.sha256 != record.meta_sha256:
            raise UserError(f"{folder} is not the cache that this stage began with. Delete it to build it anew.")
        return cache
