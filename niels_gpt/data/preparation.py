"""Getting a stage's data ready: reading the sources, and making the tokenizer and the caches that are missing."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from niels_gpt.console import progress, say
from niels_gpt.data.cache import META_FILE, Cache
from niels_gpt.data.cache_building import ensure_cache
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.encoding import Encoder
from niels_gpt.data.mix import allot, resolve_weights
from niels_gpt.data.sources import BYTES_PER_TOKEN, Content, check_source, is_private, is_streamed, read_source
from niels_gpt.data.sources.records import Dropped, Record
from niels_gpt.data.stage_data import CachedSource, StageData, describe
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.data.tokenizer_store import keep_tokenizer, tokenizer_for_corpora
from niels_gpt.runtime.errors import UserError
from niels_gpt.settings import Settings, SourceSettings, StageName
from niels_gpt.storage import locked

CONTENT: dict[StageName, Content] = {"pretrain": "text", "sft": "chat"}
STREAM_MARGIN = 1.1  # for what goes to validation or is dropped
MIN_STREAMED_TOKENS_PER_PIECE = 50  # however short the run, the tokenizer needs text


def active_sources(settings: Settings, stage: StageName) -> dict[str, SourceSettings]:
    """The training and validation sources, checked, without those of weight 0 and notes that were not given."""
    options = settings.stage(stage)
    sources = {
        name: source
        for name, source in (options.sources | options.val_sources).items()
        if (source.weight != 0 and (source.path or not is_private(name, source))) or name in options.val_sources
    }
    for name, source in sources.items():
        check_source(name, source, CONTENT[stage])
    if not sources.keys() - options.val_sources.keys():
        raise UserError(f"The {stage} stage has no data. Give it {'--text' if stage == 'pretrain' else '--chat'} PATH.")
    return sources


@dataclass
class Preparation:
    stage: StageName
    settings: Settings
    folder: Path  # holds the tokenizer and the caches
    seq_len: int
    expected_tokens: float | None  # what a budget in time is estimated to allow

    def fresh(self, tokenizer: TextTokenizer | None) -> tuple[StageData, TextTokenizer]:
        """The data as the sources are now. `tokenizer` is the starting model's, if there is one."""
        sources = active_sources(self.settings, self.stage)
        for name, source in self.settings.stage(self.stage).sources.items():
            if name not in sources and source.weight != 0:
                say("No notes were given (--notes PATH), so the other sources take their share.")
        with locked(self.folder, "data", wait=True), ExitStack() as open_corpora:
            corpora = self._read_within_budget(sources, open_corpora)
            if tokenizer is None:
                tokenizer = tokenizer_for_corpora(self.folder, self.settings, corpora)
            else:
                keep_tokenizer(self.folder, tokenizer)
            cached = [self._cached(name, sources[name], corpora[name], tokenizer) for name in sources]
        return StageData(self.stage, self.settings, self.seq_len, cached, self.expected_tokens), tokenizer

    def as_recorded(self, tokenizer: TextTokenizer, record: dict[str, Any]) -> StageData:
        """The data that a stage began with, whatever has become of its sources."""
        options, cached = self.settings.stage(self.stage), []
        with locked(self.folder, "data", wait=True):
            keep_tokenizer(self.folder, tokenizer)
            for name, entry in record.items():
                source = (options.sources | options.val_sources)[name]
                source = source.model_copy(update={"max_tokens": entry["max_tokens"]})
                folder = self.folder / "cache" / entry["folder"]
                self._compare_with_source(name, source, entry["fingerprint"], folder, tokenizer)
                cache = Cache(folder, tokenizer)
                if cache.sha256 != entry["meta_sha256"]:
                    raise UserError(
                        f"{folder} is not the cache that this stage began with. Delete it to build it again."
                    )
                cached.append(CachedSource(name, source, cache, Dropped(entry["dropped"])))
        data = StageData(self.stage, self.settings, self.seq_len, cached, self.expected_tokens)
        data.shares = {name: record[name]["share"] for name in data.train}
        return data

    def _compare_with_source(
        self, name: str, source: SourceSettings, fingerprint: str, folder: Path, tokenizer: TextTokenizer
    ) -> None:
        """Say if the source has changed. If it has not, a cache that was deleted can be built again."""
        finishing = "This stage finishes on the cache that it began with; --restart starts anew."
        try:
            check_source(name, source, CONTENT[self.stage])
            corpus = self._read(name, source)
        except UserError as error:
            say(f"Source {name} has changed and cannot be read now ({error}) {finishing}")
            return
        with closing(corpus):
            if corpus.fingerprint != fingerprint:
                say(f"Source {name} has changed since its cache was built. {finishing}")
            elif not (folder / META_FILE).exists():
                self._cached(name, source, corpus, tokenizer)

    def _cached(self, name: str, source: SourceSettings, corpus: Corpus, tokenizer: TextTokenizer) -> CachedSource:
        options = self.settings.data
        encoder = Encoder(tokenizer, options.on_sentinel == "skip", self.seq_len if self.stage == "sft" else None)
        cache = ensure_cache(self.folder / "cache", name, corpus, encoder, options.shard_tokens)
        return CachedSource(name, source, cache, corpus.dropped)

    def _read_within_budget(self, sources: dict[str, SourceSettings], open_corpora: ExitStack) -> dict[str, Corpus]:
        """Read each source, a streamed one only as far as the budget needs. `sources` gets those limits."""
        options = self.settings.stage(self.stage)
        training = [name for name in sources if name in options.sources]
        budget = self._token_budget()
        streamed = [
            name for name in training if budget and not sources[name].max_tokens and is_streamed(name, sources[name])
        ]
        corpora = {
            name: open_corpora.enter_context(closing(self._read(name, source)))
            for name, source in sources.items()
            if name not in streamed
        }
        # A stream may end early and leave more to the others, so go on until every limit is enough.
        while budget and streamed:
            sizes = {
                name: budget if name in streamed else corpora[name].read_bytes / BYTES_PER_TOKEN for name in training
            }
            weights = resolve_weights({name: sources[name].weight for name in training}, sizes)
            limits = {name: math.inf if name in streamed else sizes[name] * options.max_repeats for name in training}
            wanted = {name: math.ceil(amount) for name, amount in allot(budget, weights, limits).items()}
            short = [name for name in streamed if wanted[name] > (sources[name].max_tokens or 0)]
            if not short:
                break
            for name in short:
                sources[name] = sources[name].model_copy(update={"max_tokens": wanted[name]})
                corpora[name] = open_corpora.enter_context(closing(self._read(name, sources[name])))
                if corpora[name].read_bytes < wanted[name] * BYTES_PER_TOKEN:
                    streamed.remove(name)
        return corpora

    def _token_budget(self) -> float | None:
        if self.stage == "sft":
            return None
        options = self.settings.pretrain
        budgets = filter(
            None, (options.steps and options.steps * options.batch_size * self.seq_len, self.expected_tokens)
        )
        budget = min(budgets, default=None)
        return budget and max(
            budget * STREAM_MARGIN, self.settings.tokenizer.vocab_size * MIN_STREAMED_TOKENS_PER_PIECE
        )

    def _read(self, name: str, source: SourceSettings) -> Corpus:
        dropped = Dropped()
        records = read_source(name, source, CONTENT[self.stage], self.folder / "downloads", dropped)
        to_split = not self.settings.stage(self.stage).val_sources
        corpus = Corpus(_with_progress(name, records), dropped, self.folder, to_split=to_split)
        if not len(corpus.entries):
            corpus.close()
            raise UserError(
                f"Nothing in source {name} can be used: {describe(dropped)}. Check its path and its format."
            )
        return corpus


def _with_progress(name: str, records: Iterator[Record]) -> Iterator[Record]:
    with progress(f"reading {name}") as update:
        for count, record in enumerate(records):
            if count < 1000 or count % 1000 == 0:
                update(None, f"{count:,} so far")
            yield record
