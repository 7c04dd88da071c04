"""Reads the sources of a stage, and builds and opens their caches."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from niels_gpt.common.console import log, progress
from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.cache import Cache, ensure_cache
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.encoder import Encoder
from niels_gpt.data.records import Dropped, Record
from niels_gpt.data.sources import BYTES_PER_TOKEN, check_source, is_streamed
from niels_gpt.data.sources.read import read_stage_source
from niels_gpt.data.split import SPLITTERS, occurs_in
from niels_gpt.data.stage_data import CacheRecord, StageData, parsed_record
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runtime.errors import UserError


@dataclass
class Reader:
    """Reads the sources of one stage, by way of temporary files in the data folder."""

    stage: StageName
    settings: Settings
    folder: Path

    def read(self, name: str, source: SourceSettings, fingerprint: str = "", cut: bool = True) -> Corpus:
        """Read a source. With a `fingerprint`, long documents are cut by the version of the split that gave it."""
        records = read_stage_source(self.settings, self.stage, name, source, dropped := Dropped())
        try:
            corpus = Corpus(_with_progress(name, records), dropped, self.folder)
        except OSError as error:
            error.filename = error.filename or str(self.folder)  # the file that a source is read into has no name
            raise
        uncut = corpus.entries
        for splitter in SPLITTERS.values() if cut else ():
            corpus.entries = uncut
            corpus.entries = splitter(self.settings, self.stage).cut_long_documents(corpus)
            if fingerprint in ("", corpus.fingerprint):
                break
        return corpus

    def is_unchanged(self, name: str, source: SourceSettings, fingerprint: str) -> bool:
        """Tell whether a source still has that fingerprint, and log it if not. A download is pinned to a commit."""
        if not source.path and is_streamed(name, source):
            return True
        try:
            check_source(name, source, STAGES[self.stage].content)
            with closing(self.read(name, source, fingerprint)) as corpus:
                if corpus.fingerprint == fingerprint:
                    return True
            detail = ""
        except UserError as error:
            detail = f" ({error})"
        adding = " A finished SFT stage adds chats that come under a new file name." if self.stage == "sft" else ""
        keeps = "The stage keeps the data that it began with; --restart starts anew."
        log(f"Source {name} has changed{detail}. {keeps}{adding}")
        return False


def limited(settings: Settings, stage: StageName, name: str, max_tokens: int | None) -> SourceSettings:
    """Return the settings of a stage's source, with another limit."""
    options = settings.stage(stage)
    return (options.sources | options.val_sources)[name].model_copy(update={"max_tokens": max_tokens})


def _with_progress(name: str, records: Iterator[Record]) -> Iterator[Record]:
    with progress(f"reading {name}") as update:
        for count, record in enumerate(records):
            if count < 1000 or count % 1000 == 0:
                update(None, f"{count:,} so far")
            yield record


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
