"""Gets a stage's data ready, by making the tokenizer and the caches that are missing."""

import math
from contextlib import ExitStack, closing
from typing import Any

from niels_gpt.common.console import log
from niels_gpt.common.storage import locked
from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.config.stages import StageName
from niels_gpt.data import streams
from niels_gpt.data.cache import META_FILE
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.further_chats import untrained_held_out
from niels_gpt.data.sources import active_sources
from niels_gpt.data.split import SPLIT_VERSION
from niels_gpt.data.stage_caches import StageCaches, limited
from niels_gpt.data.stage_data import StageData, parsed_record
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.data.tokenizer_store import store_tokenizer, tokenizer_for_corpora
from niels_gpt.runtime.tools import HERMES

BUDGET_MARGIN = 1.1  # Some text goes to validation or is dropped.
MIN_TOKENS_PER_VOCAB_ENTRY = 50  # However short the run, the tokenizer needs text.


def recorded_sources(settings: Settings, stage: StageName, record: dict[str, Any]) -> dict[str, SourceSettings]:
    """Return the sources that a stage began with, each with the limit that it was first read to."""
    return {name: limited(settings, stage, name, entry["max_tokens"]) for name, entry in record.items()}


class Preparation(StageCaches):
    """Prepares the data of a new stage, or of one that resumes."""

    def fresh(self, tokenizer: TextTokenizer | None) -> tuple[StageData, TextTokenizer]:
        """Return the data as the sources are now, and its tokenizer. `tokenizer` is the starting model's, if any."""
        sources, options = active_sources(self.settings, self.stage), self.settings.stage(self.stage)
        if any(name not in sources and source.weight != 0 for name, source in options.sources.items()):
            log("No notes were given (--notes PATH), so the other sources take their share.")
        budget = self._token_budget()
        with locked(self.folder, "data", wait=True), ExitStack() as keep:
            whole = [name for name in sources if not (budget and streams.is_stream(self, name))]
            corpora = {name: keep.enter_context(closing(self.read(name, sources[name]))) for name in whole}
            plans = streams.first_plans(self, sources, corpora, budget) if budget else {}
            for name, plan in plans.items():
                sources[name] = limited(self.settings, self.stage, name, min(plan, streams.FIRST_PART_TOKENS))
                corpora[name] = keep.enter_context(closing(self.read(name, sources[name])))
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
            record: dict[str, Any] = {
                name: self.build_cache(name, corpora[name], tokenizer, source.max_tokens)
                | {"dropped": corpora[name].dropped, "split_version": SPLIT_VERSION}
                | {"budget": budget, "planned_tokens": plans.get(name)}
                for name, source in sources.items()
            }
        for name, entry in record.items():
            if entry["max_tokens"]:
                rest = f" The rest of its {plans[name]:,} follows." if plans.get(name, 0) > entry["max_tokens"] else ""
                log(f"Source {name} was read up to a budget of {entry['max_tokens']:,} tokens.{rest}")
        if getattr(options, "continues", None) and not options.val_sources:
            for name, positions in untrained_held_out(self.opened(tokenizer, record), self.settings).items():
                record[name]["held_out"] = positions
        # The first plans are estimates, and one stream may have ended early and left more to the others.
        return streams.raise_plans(self, tokenizer, self.opened(tokenizer, record), list(plans), step=0), tokenizer

    def resumed(self, tokenizer: TextTokenizer, record: dict[str, Any], step: int) -> StageData:
        """Return the data of a stage that has taken `step` steps, with more of its streams if the budget has grown."""
        sources, entries = recorded_sources(self.settings, self.stage, record), parsed_record(record)
        with locked(self.folder, "data", wait=True):
            store_tokenizer(self.folder, self.settings, tokenizer)
            unchanged = [name for name in sources if self.is_unchanged(name, sources[name], entries[name].fingerprint)]
            for name in unchanged:
                for number, part in enumerate(parts := entries[name].parts):
                    if not (self.folder / "cache" / part.folder / META_FILE).exists():
                        self.build_part(name, part.max_tokens, parts[:number], tokenizer, deleted=part)
        budget = self._token_budget()
        if all(entry.budget is None or (budget or math.inf) <= entry.budget for entry in entries.values()):
            return self.opened(tokenizer, record)
        data = self.opened(tokenizer, {name: entry | {"budget": budget} for name, entry in record.items()})
        return streams.raise_plans(self, tokenizer, data, unchanged, step)

    def _token_budget(self) -> float | None:
        """Return how many tokens to read, or None if the budget is in epochs."""
        options = self.settings.stage(self.stage)
        by_steps = options.steps and options.steps * options.batch_size * self.seq_len
        budget = min(filter(None, (by_steps, self.expected_tokens)), default=None)
        return budget and max(budget * BUDGET_MARGIN, self.settings.tokenizer.vocab_size * MIN_TOKENS_PER_VOCAB_ENTRY)

    def _shared_system_turn(self, corpora: dict[str, Corpus]) -> str | None:
        """Return the system turn that every training chat opens with."""
        training = [corpus for name, corpus in corpora.items() if name in self.settings.stage(self.stage).sources]
        chats = (chat for corpus in training for chat, _ in corpus.contents(corpus.entries))
        turns = (isinstance(chat, list) and chat[0]["role"] == "system" and chat[0]["content"] for chat in chats)
        first = next(turns)
        return first if first and all(turn == first for turn in turns) else None
