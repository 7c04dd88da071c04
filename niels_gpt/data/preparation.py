"""Getting a stage's data ready: making the tokenizer and the caches that are missing."""

import math
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from niels_gpt.common.console import log
from niels_gpt.common.storage import locked
from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.cache import META_FILE, Cache
from niels_gpt.data.cache_building import ensure_cache
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.encoding import Encoder
from niels_gpt.data.reading import Reader, active_sources, limited
from niels_gpt.data.sources import BYTES_PER_TOKEN, is_streamed
from niels_gpt.data.split import SPLIT_VERSION, occurs_in
from niels_gpt.data.stage_data import CacheRecord, Extension, SourceRecord, StageData, parsed_record
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.data.tokenizer_store import store_tokenizer, tokenizer_for_corpora
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.tools import HERMES

STREAM_MARGIN = 1.1  # for what goes to validation or is dropped
SPEED_MARGIN = 1.35  # for training that is faster than estimated
MIN_STREAMED_TOKENS_PER_PIECE = 50  # however short the run, the tokenizer needs text


def recorded_sources(settings: Settings, stage: StageName, record: dict[str, Any]) -> dict[str, SourceSettings]:
    """The sources that a stage began with, each with the limit that it was first read to."""
    listed = settings.stage(stage).sources | settings.stage(stage).val_sources
    return {name: limited(listed[name], entry["max_tokens"]) for name, entry in record.items()}


@dataclass
class Preparation(Reader):
    """Reads the sources, and keeps the tokenizer and the caches that it makes of them in the data folder."""

    seq_len: int
    expected_tokens: float | None  # what a budget in time is estimated to allow
    _caches: dict[str, Cache] = field(default_factory=dict, init=False)  # by folder; opening one hashes all of it

    def fresh(self, tokenizer: TextTokenizer | None) -> tuple[StageData, TextTokenizer]:
        """The data as the sources are now, and the tokenizer to save. `tokenizer` is the starting model's, if any."""
        sources, options = active_sources(self.settings, self.stage), self.settings.stage(self.stage)
        if any(name not in sources and source.weight != 0 for name, source in options.sources.items()):
            log("No notes were given (--notes PATH), so the other sources take their share.")
        with locked(self.folder, "data", wait=True), ExitStack() as keep:
            corpora, planned = self.read_all(sources, self._token_budget, keep)
            if tokenizer is None:
                tokenizer = tokenizer_for_corpora(self.folder, self.settings, self.stage, corpora)
            else:
                store_tokenizer(self.folder, self.settings, tokenizer)
            if not tokenizer.chat_format.tools and any(corpus.has_tools for corpus in corpora.values()):
                log("The chat format gains tool turns, in the Hermes convention.")
                tokenizer = tokenizer.with_format(tools=HERMES)
            if system := self._shared_system_turn(corpora):
                tools = tokenizer.chat_format.tools
                tokenizer = tokenizer.with_format(
                    default_system=system, tools=tools and tools | {"keeps_default_system": True}
                )
            record = {
                name: self.cached(name, corpus, tokenizer, sources[name].max_tokens)
                | {"dropped": corpus.dropped, "split_version": SPLIT_VERSION, "budget": self._token_budget}
                | {"planned_tokens": planned.get(name)}
                for name, corpus in corpora.items()
            }
        return self.opened(tokenizer, {name: record[name] for name in sources}), tokenizer

    def resumed(self, tokenizer: TextTokenizer, record: dict[str, Any], step: int) -> StageData:
        """The data of a stage that has taken `step` steps. Deleted caches are rebuilt, and a larger budget reads on."""
        sources, entries = recorded_sources(self.settings, self.stage, record), parsed_record(record)
        with locked(self.folder, "data", wait=True):
            store_tokenizer(self.folder, self.settings, tokenizer)
            unchanged = [name for name in sources if self._restored(name, sources[name], entries[name], tokenizer)]
            return self._read_on(self.opened(tokenizer, record), unchanged, tokenizer, step)

    def opened(self, tokenizer: TextTokenizer, record: dict[str, Any]) -> StageData:
        """The data of a `StageData.record`, as each rank opens it. No source is read, and nothing is written."""
        entries = parsed_record(record)
        for entry in entries.values():
            for part in (entry, *entry.extensions):
                self._cache(part, tokenizer)
        return StageData(self.stage, self.settings, self.seq_len, entries, self._caches, self.expected_tokens)

    @property
    def _token_budget(self) -> float | None:
        options = self.settings.stage(self.stage)
        by_steps = options.steps and options.steps * options.batch_size * self.seq_len
        budget = min(filter(None, (by_steps, self.expected_tokens)), default=None)
        least = self.settings.tokenizer.vocab_size * MIN_STREAMED_TOKENS_PER_PIECE
        return budget and max(budget * STREAM_MARGIN, least)

    def _shared_system_turn(self, corpora: dict[str, Corpus]) -> str | None:
        """The system turn that every training chat opens with."""
        training = [corpus for name, corpus in corpora.items() if name in self.settings.stage(self.stage).sources]
        chats = (chat for corpus in training for chat, _ in corpus.contents(corpus.entries))
        turns = (isinstance(chat, list) and chat[0]["role"] == "system" and chat[0]["content"] for chat in chats)
        first = next(turns)
        return first if first and all(turn == first for turn in turns) else None

    def cached(
        self, name: str, corpus: Corpus, tokenizer: TextTokenizer, max_tokens: int | None, began_with: str = ""
    ) -> dict[str, Any]:
        """Builds the corpus's cache if it is missing. Returns the fields of its `CacheRecord`."""
        options, chat_limit = self.settings.data, None if STAGES[self.stage].content == "text" else self.seq_len
        last_only = getattr(self.settings.stage(self.stage), "last_turn_only", False)
        encoder = Encoder(tokenizer, options.on_sentinel == "skip", chat_limit, last_turn_only=last_only)
        cache = ensure_cache(self.folder / "cache", name, corpus, encoder, options.shard_tokens, began_with)
        self._caches[folder := cache.folder.name] = cache
        return {
            "folder": folder,
            "meta_sha256": cache.sha256,
            "fingerprint": cache.fingerprint,
            "max_tokens": max_tokens,
        }

    def _cache(self, record: CacheRecord, tokenizer: TextTokenizer) -> Cache:
        folder = self.folder / "cache" / record.folder
        cache = self._caches[record.folder] = self._caches.get(record.folder) or Cache(folder, tokenizer)
        if cache.sha256 != record.meta_sha256:
            raise UserError(f"{folder} is not the cache that this stage began with. Delete it to build it anew.")
        return cache

    def _restored(self, name: str, source: SourceSettings, entry: SourceRecord, tokenizer: TextTokenizer) -> bool:
        """Builds the source's deleted caches again. False if it has changed, so that this cannot be done."""
        if not self.is_unchanged(name, source, entry.fingerprint):
            return False
        parts = [entry, *entry.extensions]
        for number, part in enumerate(parts):
            if not (self.folder / "cache" / part.folder / META_FILE).exists():
                read = self.beyond(name, limited(source, part.max_tokens), parts[:number], tokenizer, part.fingerprint)
                with closing(read) as corpus:
                    self.cached(name, corpus, tokenizer, part.max_tokens, part.folder)
        return True

    def beyond(
        self, name: str, source: SourceSettings, earlier: list[CacheRecord], tokenizer: TextTokenizer, known: str = ""
    ) -> Corpus:
        """What a source holds beyond its `earlier` caches. `known` is the fingerprint, if it was read before."""
        indexes = [self._cache(part, tokenizer).index for part in earlier]
        corpus = self.read(name, source, known, cut=not earlier)
        corpus.entries = corpus.entries[~occurs_in(corpus.entries, *indexes)]
        return corpus

    def _read_on(self, data: StageData, names: list[str], tokenizer: TextTokenizer, step: int) -> StageData:
        """If the budget has grown, read further in those of the sources that it would otherwise repeat."""
        options, entries, budget = data.settings, data.sources, self._token_budget
        if all((budget or math.inf) <= (math.inf if one.budget is None else one.budget) for one in entries.values()):
            return data
        streams = [
            name
            for name in names
            if name in data.train and is_streamed(name, options.sources[name]) and not options.sources[name].max_tokens
        ]
        by_time = data.expected_draws and math.ceil(data.expected_draws * SPEED_MARGIN)
        draws = min(filter(None, (options.steps and options.steps * options.batch_size, by_time)), default=0)
        due = data.mixer_within(data.limits | dict.fromkeys(streams, sys.maxsize)).counts(draws)
        drawn, extended = data.mixer.counts(step * options.batch_size), False
        for (name, part), needed, done in zip(data.train.items(), due, drawn, strict=True):
            entry, first_draw = entries[name], max(done, part.first_repeat)
            parts = [entry, *entry.extensions]
            if name in streams and name in data.unread and budget and entry.budget:  # it is read while it trains
                entry.planned_tokens = math.ceil((entry.planned_tokens or 0) * budget / entry.budget)
            elif name in streams and (limit := parts[-1].max_tokens) and (needed > first_draw or not budget):
                # Reading stops only after a whole document, so it may have gone far beyond its limit.
                limit = max(limit, int(part.index["bytes"].sum()) // BYTES_PER_TOKEN)
                more = math.ceil(limit * (needed - first_draw) / len(part) * STREAM_MARGIN)
                source = limited(options.sources[name], limit + max(more, limit // 10) if budget else None)
                with closing(self.beyond(name, source, parts, tokenizer)) as corpus:
                    if len(corpus.entries):
                        cached = self.cached(name, corpus, tokenizer, source.max_tokens)
                        log(f"Read on in source {name}, for the larger budget.")
                        entry.extensions.append(Extension(**cached, step=step, first_draw=first_draw))
                        extended = True
        for name, done in zip(data.train, drawn, strict=True):
            entries[name].drawn = done if extended else entries[name].drawn
        return self.opened(tokenizer, {name: entry | {"budget": budget} for name, entry in data.record().items()})
