"""Splits each source into training and validation data, by its content and the seed alone."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from niels_gpt.config.settings import Settings, SFTSettings, StageSettings
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.cache import Cache
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.records import Dropped, Record, cut_into_blocks
from niels_gpt.data.sources import kind_of

# A split comes before the tokenizer, which must not learn from what is held out. So bytes stand in for tokens.
MIN_HELD_OUT_BYTES, MIN_HELD_OUT_CHATS = 5000, 32  # This is enough to measure on.
MAX_RAISED_FRACTION = 0.1  # No more is held out to reach that.
MAX_HELD_OUT_BYTES = 8_000_000  # of each source; more would not make the metrics any better
MIN_BLOCK_CHARS = 200
REPLACED = "answers that a later source changes"


@dataclass
class Split:
    """The positions in a source's index that train, and those that validate."""

    train: np.ndarray
    val: np.ndarray
    dropped: Dropped

    def drop(self, positions: np.ndarray, reason: str) -> None:
        """Take these positions out of both sides, and count them under `reason`."""
        before = len(self.train) + len(self.val)
        self.train, self.val = np.setdiff1d(self.train, positions), np.setdiff1d(self.val, positions)
        self.dropped = self.dropped + Dropped({reason: before - len(self.train) - len(self.val)})


def occurs_in(index: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Tell for each document whether it is also in one of the other indexes, whole or as blocks."""
    hashes = np.concatenate([np.empty(0, "u8"), *(other[key] for other in others for key in ("hash", "whole"))])
    return np.isin(index["hash"], hashes) | np.isin(index["whole"], hashes)


class Splitter:
    """Holds out the validation data of a stage's sources, by the current version of the split."""

    def __init__(self, settings: Settings, stage: StageName) -> None:
        self.options, self.seed, self.chats = settings.stage(stage), settings.seed, STAGES[stage].content != "text"

    def split(self, indexes: dict[str, np.ndarray]) -> dict[str, Split]:
        """Split indexes of corpora or caches. A document is kept once, wherever it occurs."""
        given = [name for name in indexes if name in self.options.val_sources]
        fraction, splits = self._fraction(*indexes.values()), dict[str, Split]()
        # Validation data goes first, and then the small sources, which would miss a shared document most.
        for name in sorted(indexes, key=lambda name: (name not in given, *_size_and_content(indexes[name]))):
            index = indexes[name]
            first = np.sort(np.unique(index["hash"], return_index=True)[1])
            kept = first[~occurs_in(index[first], *(indexes[other] for other in splits))]
            leaks = 0 if name in given else int(occurs_in(index[first], *(indexes[other] for other in given)).sum())
            dropped = Dropped(
                +Counter({"copies of validation data": leaks, "duplicates": len(index) - len(kept) - leaks})
            )
            held = np.full(len(kept), name in given)
            if not given and len(kept) > 1:
                by_heart = kind_of(name, self.options.sources[name]) == "primer"  # it has no dialogues to spare
                held = self._hold_out(index[kept], self.options.val_fraction if by_heart else fraction)
            splits[name] = Split(kept[~held], kept[held], dropped)
        if self.chats and not given:
            self._keep_groups_together(indexes, splits)
        return splits

    def _keep_groups_together(self, indexes: dict[str, np.ndarray], splits: dict[str, Split]) -> None:
        """Move a held-out chat to training if another source trains on its group, unless none would be left."""
        trained = {name: indexes[name]["group"][split.train] for name, split in splits.items()}
        leaks = {}
        for name, split in splits.items():
            elsewhere = np.concatenate([np.empty(0, "u8"), *(trained[other] for other in splits if other != name)])
            leaks[name] = np.isin(indexes[name]["group"][split.val], elsewhere)
        if not all(leak.all() for leak in leaks.values()):
            for name, split in splits.items():
                split.train, split.val = np.union1d(split.train, split.val[leaks[name]]), split.val[~leaks[name]]

    def cut_long_documents(self, corpus: Corpus) -> np.ndarray:
        """Return the corpus's entries, with blocks cut off the end of each document too long to hold out whole."""
        if self.chats or self.options.val_sources or not (long := self._too_long(corpus.entries)).any():
            return corpus.entries
        parts, fraction = [corpus.entries[~long]], self._fraction(corpus.entries)
        for whole, (text, origin) in zip(corpus.entries["hash"][long], corpus.texts(corpus.entries[long]), strict=True):
            blocks = []
            for length in self._block_lengths(len(text), fraction):
                cut = len(text) - len(text[-2 * length :]) + len(next(cut_into_blocks([text[-2 * length :]], length)))
                blocks.append(Record(text[cut:], f"{origin}, from character {cut}"))
                text = text[:cut]
            parts.append(corpus.append(block for block in (Record(text, origin), *blocks) if block.content).copy())
            parts[-1]["whole"] = whole
        return corpus.unique(np.concatenate(parts))

    def _fraction(self, *indexes: np.ndarray) -> float:
        """Return `val_fraction`, raised where that would be too little to measure on."""
        size, count = sum(int(index["bytes"].sum()) for index in indexes), sum(map(len, indexes))
        enough = max(MIN_HELD_OUT_BYTES / max(1, size), self.chats * MIN_HELD_OUT_CHATS / max(1, count))
        return max(self.options.val_fraction, min(enough, MAX_RAISED_FRACTION))

    def _too_long(self, index: np.ndarray) -> np.ndarray:
        return index["bytes"] > max(index["bytes"].sum() * self._fraction(index), 2 * MIN_BLOCK_CHARS)

    def _block_lengths(self, length: int, fraction: float) -> list[int]:
        """Return the lengths to cut off. Several let the split hold out less, if other sources give enough."""
        count = math.ceil(length * fraction / max(length * self.options.val_fraction, MIN_BLOCK_CHARS))
        return [max(1, int(length * fraction / count))] * count

    def _hold_out(self, index: np.ndarray, fraction: float) -> np.ndarray:
        """Mark whole groups as held out until they make up `fraction`: at least one, but never all."""
        amounts = np.ones(len(index)) if self.chats else index["bytes"]
        wanted = amounts.sum() * min(fraction, MAX_HELD_OUT_BYTES / max(1, index["bytes"].sum()))
        # Chats are parted if nearly all of them open alike.
        for key in ("group", "whole") if self.chats else ("group",):
            groups, first, member_of = np.unique(index[key], return_index=True, return_inverse=True)
            sizes, order = np.bincount(member_of, amounts), self._shuffled(groups)
            order = order[sizes[order] <= 2 * max(amounts.sum() * self._fraction(index), sizes.min())]  # no giant
            if len(groups) > 1 and sizes[order].sum() >= wanted:
                break
        # The documents that are whole give their own part, and the ends of the long ones give the rest.
        document = np.unique(index["hash" if self.chats else "whole"], return_inverse=True)[1]
        part = (amounts / np.bincount(document, amounts)[document])[first]
        whole, ends = order[part[order] == 1], order[part[order] < 0.5]
        due = np.searchsorted(np.cumsum(sizes[whole]), wanted * sizes[whole].sum() / sizes.sum())
        order = np.concatenate([whole[:due], ends, whole[due:]])
        return np.isin(member_of, order[: min(np.searchsorted(np.cumsum(sizes[order]), wanted) + 1, len(groups) - 1)])

    def _shuffled(self, hashes: np.ndarray) -> np.ndarray:
        """Return a seeded order of the hashes, in which adding documents moves few others across the split."""
        key, multiplier = np.random.SeedSequence(self.seed).generate_state(2, np.uint64)
        return np.argsort((hashes ^ key) * (multiplier | np.uint64(1)))


class SplitterV2(Splitter):
    """Version 2, for stages that began with it. Each source holds out its groups regardless of the others."""

    def _keep_groups_together(self, indexes: dict[str, np.ndarray], splits: dict[str, Split]) -> None:
        pass


class SplitterV1(SplitterV2):
    """Version 1, for stages that began with it. It may hold out next to nothing."""

    def _too_long(self, index: np.ndarray) -> np.ndarray:
        sizes = index["bytes"]
        long = sizes > sizes.sum() / 5
        return long & (sizes[~long].sum() < sizes.sum() * self.options.val_fraction)

    def _block_lengths(self, length: int, fraction: float) -> list[int]:
        return [max(1, min(max(int(length * self.options.val_fraction), MIN_BLOCK_CHARS), length // 4))]

    def _hold_out(self, index: np.ndarray, fraction: float) -> np.ndarray:
        groups, member_of = np.unique(index["group" if np.ptp(index["group"]) else "hash"], return_inverse=True)
        sizes, order = np.bincount(member_of, index["bytes"]), self._shuffled(groups)
        wanted = min(sizes.sum() * self.options.val_fraction, MAX_HELD_OUT_BYTES)
        order = order[sizes[order] <= 2 * max(wanted, sizes.min())]
        return np.isin(member_of, order[: min(np.searchsorted(np.cumsum(sizes[order]), wanted) + 1, len(groups) - 1)])


SPLIT_VERSION = 3
SPLITTERS = {SPLIT_VERSION: Splitter, 2: SplitterV2, 1: SplitterV1}


def _size_and_content(index: np.ndarray) -> tuple[int, int]:
    return len(index), int(index["hash"].sum())


def drop_replaced_answers(options: StageSettings, caches: dict[str, Cache], splits: dict[str, Split]) -> None:
    """Where several of the user's files hold a prompt, drop the answers that the last of them does not give.

    That applies to chats added to a finished stage, and to a classifier. Otherwise a prompt may have several answers.
    """
    if not (isinstance(options, SFTSettings) and (options.added or options.label_layers)):
        return
    names = [name for name in options.sources if name in caches]
    groups, counts = np.unique(
        np.concatenate([np.unique(caches[name].index["group"]) for name in names]), return_counts=True
    )
    exchanges = {name: list(_last_exchanges(caches[name], groups[counts > 1])) for name in names}
    latest: dict[bytes, set[bytes]] = {}
    for name in (name for name in names if options.label_layers or name in options.added):
        own: dict[bytes, set[bytes]] = {}
        for _, prompt, answer in exchanges[name]:
            own.setdefault(prompt, set()).add(answer)
        latest |= own
    for name in names:
        replaced = [row for row, prompt, answer in exchanges[name] if answer not in latest.get(prompt, [answer])]
        splits[name].drop(np.array(replaced, int), REPLACED)


def _last_exchanges(cache: Cache, groups: np.ndarray) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the position of each chat in these groups, its ids before the last answer, and the ids after."""
    for row in np.flatnonzero(np.isin(cache.index["group"], groups)).tolist():
        ids, is_answer = cache.ids(row), cache.mask(row)
        start = np.flatnonzero(is_answer[1:] & ~is_answer[:-1])[-1] + 1
        yield row, ids[:start].tobytes(), ids[start:].tobytes()
