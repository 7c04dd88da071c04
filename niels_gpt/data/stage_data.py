"""Holds a stage's data, ready to draw from: its caches, their splits and their shares of the mix."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from niels_gpt.config.settings import Settings
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.cache import Cache
from niels_gpt.data.drop_report import read_drop_report
from niels_gpt.data.examples import EXAMPLES, Example, Examples, ExtendedExamples
from niels_gpt.data.mix import Mixer, allot, resolve_weights
from niels_gpt.data.near_copies import drop_near_copies_of_validation
from niels_gpt.data.records import Credit, Dropped, describe
from niels_gpt.data.sources import credit_of, is_private
from niels_gpt.data.split import SPLIT_VERSION, SPLITTERS, Split, drop_replaced_answers, occurs_in
from niels_gpt.runtime.errors import UserError

MIN_VAL_TOKENS = 1000  # a source with fewer held out counts for less, whatever its weight


class CacheRecord(BaseModel):
    """Identifies the cache of a source, or of one part of a stream."""

    folder: str = Field(pattern=r"^[\w-]{1,100}$")
    meta_sha256: str
    fingerprint: str
    max_tokens: int | None  # The limit at which reading stopped; None if it reached the end.


class Extension(CacheRecord):
    """A later part of a stream. All of it is training data."""

    step: int
    first_draw: NonNegativeInt


class SourceRecord(CacheRecord):
    """The first part of a source, and all that a resume needs to draw its data in the same order."""

    dropped: dict[str, int]  # while reading; a cache counts what was dropped while encoding
    weight: float | None = Field(None, gt=0, le=1)  # It stays as it began, so that validation losses compare.
    share: float | None = Field(None, gt=0, le=1)
    split_version: int = Field(1, ge=1, le=SPLIT_VERSION)
    held_out: list[NonNegativeInt] | None = None  # These positions replace the split's, after further chats.
    budget: float | None = 0  # the tokens that the stage was last read for; None is all
    drawn: NonNegativeInt = 0  # The draws from this source when a plan was last raised.
    extensions: list[Extension] = []
    planned_tokens: PositiveInt | None = None  # The limit that a stream's parts are to reach.

    def planned_growth(self, part: CacheRecord) -> float:
        """Return how many times as large the source will be as it was after reading `part`."""
        return max(1, (self.planned_tokens or 0) / (part.max_tokens or math.inf))

    @property
    def parts(self) -> list[CacheRecord]:
        return [self, *self.extensions]


def parsed_record(record: dict[str, Any]) -> dict[str, SourceRecord]:
    try:
        return TypeAdapter(dict[str, SourceRecord]).validate_python(record)
    except ValidationError:
        cure = "Put the run's own files back, or use --restart."
        raise UserError(f"The stage's record of its data is damaged. {cure}") from None


def split_sources(
    settings: Settings, stage: StageName, sources: dict[str, SourceRecord], indexes: dict[str, np.ndarray]
) -> dict[str, Split]:
    """Split the indexes of a stage's sources as their records say."""
    splits = SPLITTERS[min(source.split_version for source in sources.values())](settings, stage).split(indexes)
    for name, split in splits.items():
        if (held_out := sources[name].held_out) is not None:
            kept = np.union1d(split.train, split.val)
            split.train, split.val = kept[~np.isin(kept, held_out)], kept[np.isin(kept, held_out)]
    return splits


class StageData:
    """Gives the sequences of any step. `train` and `val` hold each source's examples, and `mixer` interleaves them."""

    def __init__(
        self,
        stage: StageName,
        settings: Settings,
        seq_len: int,
        sources: dict[str, SourceRecord],
        caches: dict[str, Cache],
        expected_tokens: float | None,
    ) -> None:
        """`caches` is by folder name. `expected_tokens` is what a budget in time is estimated to allow."""
        self.stage, self.seq_len, self.sources, self.caches = stage, seq_len, sources, caches
        self.settings = options = settings.stage(stage)
        self.listed, self._seed = options.sources | options.val_sources, settings.seed
        version = min(source.split_version for source in sources.values())
        indexes = {name: caches[source.folder].index for name, source in sources.items()}
        splits = split_sources(settings, stage, sources, indexes)
        if version >= 3:
            by_source = {name: caches[source.folder] for name, source in sources.items()}
            drop_replaced_answers(options, by_source, splits)
            if options.val_sources and STAGES[stage].content != "text":
                drop_near_copies_of_validation(by_source, splits)

        train: dict[str, Examples] = {}
        self.val: dict[str, Examples] = {}
        self.dropped: dict[str, Dropped] = {}
        for name, source in sorted(sources.items(), key=lambda item: item[1].fingerprint):  # never by name
            self.dropped[name] = Dropped(source.dropped) + Dropped(caches[source.folder].dropped) + splits[name].dropped
            if not len(indexes[name]):
                cure = f" Raise model.max_seq_len or {stage}.seq_len." if caches[source.folder].dropped else ""
                raise UserError(f"Nothing in source {name} can be used ({describe(self.dropped[name])}).{cure}")
            for side, documents in ((train, splits[name].train), (self.val, splits[name].val)):
                if len(documents):
                    side[name] = self._examples(source, documents)
        if not train:
            raise UserError("All of the training data is also validation data. Give different files for the two.")
        self.held_out = bool(self.val)
        self.val = self.val or train
        weights = self._weights(
            {name: len(part) * sources[name].planned_growth(sources[name]) for name, part in train.items()}
        )
        self.weights = {name: sources[name].weight or weight for name, weight in weights.items()}
        self.val_weights = self._val_weights(MIN_VAL_TOKENS if version > 1 else 0)
        self.train = self._extended(train, list(indexes.values()))

        growth = {name: source.planned_growth(source.parts[-1]) for name, source in sources.items()}
        self.sizes = sizes = {name: len(part) * growth[name] for name, part in self.train.items()}
        # The one that will run out first comes first.
        self.unread = sorted((name for name in self.train if growth[name] > 1), key=lambda name: -growth[name])
        self.limits = {name: max(1, int(size * options.max_repeats)) for name, size in sizes.items()}
        epochs = min(filter(None, (options.epochs, options.max_epochs)), default=None)
        self.max_steps = self._steps_within(options.steps, epochs and epochs * sum(sizes.values()))
        tokens_per_draw = sum(self.weights[name] * part.tokens / len(part) for name, part in train.items())
        self.expected_draws = expected_tokens and expected_tokens / (tokens_per_draw + options.generated_tokens)
        self.planned_draws = (self._steps_within(self.max_steps, self.expected_draws) or 1) * options.batch_size
        # Lowering a small source's share from the start spreads it over the run, instead of spending it early.
        amounts = allot(min(self.planned_draws, sum(self.limits.values())), self.weights, self.limits)
        self.shares = {name: sources[name].share or share for name, share in resolve_weights(amounts, sizes).items()}
        drawn = [sources[name].drawn for name in self.train]
        self.mixer = Mixer(list(self.shares.values()), list(self.limits.values()), drawn)

    def _examples(self, record: CacheRecord, documents: np.ndarray) -> Examples:
        return EXAMPLES[STAGES[self.stage].content](self.caches[record.folder], documents, self.seq_len, self._seed)

    def _weights(self, sizes: Mapping[str, float]) -> dict[str, float]:
        return resolve_weights({name: self.listed[name].weight for name in sizes}, sizes)

    def _val_weights(self, min_tokens: int) -> dict[str, float]:
        """Return how much each source counts in the overall validation metrics."""
        sizes = {name: int(part.index["text_tokens"].sum()) for name, part in self.val.items()}
        mixed = self.val.keys() <= self.weights.keys()
        weights = resolve_weights({name: self.weights[name] for name in sizes}, {}) if mixed else self._weights(sizes)
        enough = min(min_tokens, sum(sizes.values()))
        return allot(1, weights, {name: size / enough for name, size in sizes.items()}) if enough else weights

    def _extended(self, train: dict[str, Examples], known: list[np.ndarray]) -> dict[str, Examples | ExtendedExamples]:
        """Add the later parts of streams, without copies of earlier data or of a held-out chat's opening."""
        parts = {name: [(0, part)] for name, part in train.items()}
        later = [(name, extension) for name in train for extension in self.sources[name].extensions]
        for name, extension in sorted(later, key=lambda item: item[1].step):
            index = self.caches[extension.folder].index
            held_out = np.isin(index["group"], np.concatenate([part.index["group"] for part in self.val.values()]))
            if len(documents := np.flatnonzero(~occurs_in(index, *known) & ~held_out)):
                parts[name].append((extension.first_draw, self._examples(extension, documents)))
            known.append(index)
        return {name: ExtendedExamples(parts[name]) if parts[name][1:] else train[name] for name in train}

    def _steps_within(self, steps: int | None, draws: float | None) -> int | None:
        return min(filter(None, (steps, math.ceil((draws or 0) / self.settings.batch_size))), default=None)

    def draws_before(self, step: int) -> dict[str, int]:
        """Return how many sequences each source gives to the steps before this one."""
        return dict(zip(self.train, self.mixer.counts(step * self.settings.batch_size), strict=True))

    def examples_of_step(self, step: int) -> list[Example]:
        """Return the sequences of a step, counted from 0. They are a pure function of the seed and the step."""
        return self.examples_between(step * self.settings.batch_size, (step + 1) * self.settings.batch_size)

    def examples_between(self, start: int, stop: int) -> list[Example]:
        parts = zip(self.train.values(), self.mixer.draws(start, stop), strict=True)
        return [part.draw(number) for part, numbers in parts for number in numbers]

    def sample_ids(self, limit: int) -> np.ndarray:
        """Return up to `limit` tokens of training text, from each source by its share."""
        parts = (part.first_ids(math.ceil(limit * self.shares[name])) for name, part in self.train.items())
        return np.concatenate([ids for documents in parts for ids in documents])

    def usage(self, draws: int) -> dict[str, dict[str, float]]:
        """Return each source's share of the first `draws` sequences, and how many epochs of it they make."""
        counts = zip(self.sizes.items(), self.mixer.counts(draws), strict=True)
        return {name: {"share": count / draws, "repeats": count / size} for (name, size), count in counts}

    @cached_property
    def table(self) -> dict[str, dict[str, Any]]:
        """Each source's statistics, for the terminal and the report."""
        planned, table = self.usage(self.planned_draws), {}
        for name, source in self.sources.items():
            train, val = self.train.get(name), self.val.get(name) if self.held_out else None
            index = self.caches[source.folder].index
            table[name] = {
                "documents": len(train.index) if train else 0,
                "held_out": len(val.index) if val else 0,
                "tokens": sum(part.tokens for part in (train, val) if part),
                "bytes_per_token": float(index["bytes"].sum() / max(1, index["text_tokens"].sum())),
                "planned": planned.get(name),
                "dropped": dict(self.dropped[name]),
                "warning": read_drop_report(self.caches[source.folder].folder).warning,
            }
        return table

    def credits(self) -> list[Credit]:
        used = [(name, self.listed[name]) for name in self.train]
        return [{"credit": credit_of(*source), "private": is_private(*source)} for source in used]

    def record(self) -> dict[str, Any]:
        """Return each source's `SourceRecord`, in plain values."""
        mix = {name: {"weight": self.weights[name], "share": self.shares[name]} for name in self.train}
        return {name: source.model_dump() | mix.get(name, {}) for name, source in self.sources.items()}
