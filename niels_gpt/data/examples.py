"""The sequences that a source offers for training and for validation."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from niels_gpt.config.stages import Content
from niels_gpt.data.cache import Cache


class Example(NamedTuple):
    """All ids but the last are inputs, and all but the first are targets."""

    ids: np.ndarray
    supervised: np.ndarray | None = None  # one flag for each id; None is all


class Examples(ABC):
    """Some of a cache's documents, to be drawn from without end, in a new order in each epoch."""

    def __init__(self, cache: Cache, documents: np.ndarray, seq_len: int, seed: int) -> None:
        self.cache, self.documents, self.seq_len = cache, documents, seq_len
        self.index = cache.index[documents]
        self.tokens = int(self.index["tokens"].sum())
        self._seed = [seed, int(cache.fingerprint[:16], 16)]
        self._starts = np.cumsum(self.index["tokens"], dtype=np.int64) - self.index["tokens"]
        self._epoch = lru_cache(maxsize=2)(self._shuffle)
        self.first_repeat = len(self)

    @property
    def parts(self) -> list["Examples"]:
        return [self]

    def draw(self, number: int) -> Example:
        epoch, place = divmod(number, len(self))
        order, shift = self._epoch(epoch)
        return self._example(int(order[place]), shift)

    def first_ids(self, limit: int) -> list[np.ndarray]:
        """Documents, up to `limit` tokens in all. Their order, by hash, is as good as random."""
        room = limit - self._starts
        return [self.cache.ids(document)[:left] for document, left in zip(self.documents, room[room > 0], strict=False)]

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, int]:
        random = np.random.default_rng([*self._seed, epoch])
        return random.permutation(len(self)), int(random.integers(self.seq_len))

    @abstractmethod
    def __len__(self) -> int:
        """The draws in one epoch."""

    @abstractmethod
    def _example(self, number: int, shift: int) -> Example: ...

    @abstractmethod
    def for_scoring(self, max_tokens: int | None) -> list[Example]:
        """Every scored token once, or an even sample of about `max_tokens`."""


class TextExamples(Examples):
    """Windows on the documents joined in a ring. Each epoch shifts them, so that no two epochs cut alike."""

    def __len__(self) -> int:
        return -(-self.tokens // self.seq_len)

    def _example(self, number: int, shift: int) -> Example:
        position = (number * self.seq_len + shift) % self.tokens
        at = int(np.searchsorted(self._starts, position, side="right")) - 1
        offset, missing, parts = position - int(self._starts[at]), self.seq_len + 1, []
        while missing:
            parts.append(self.cache.ids(self.documents[at])[offset : offset + missing])
            at, offset, missing = (at + 1) % len(self.documents), 0, missing - len(parts[-1])
        return Example(np.concatenate(parts))

    def for_scoring(self, max_tokens: int | None) -> list[Example]:
        """Windows that do not overlap or leave their document. Its opening id is context; its closing id is cut."""
        lengths = self.index["text_tokens"].astype(np.int64)
        ends = np.cumsum(-(-lengths // self.seq_len))
        examples = []
        for window in _even_sample(int(ends[-1]), int(lengths.sum()), max_tokens):
            at = int(np.searchsorted(ends, window, side="right"))
            start = (window - (int(ends[at - 1]) if at else 0)) * self.seq_len
            ids = self.cache.ids(self.documents[at])[:-1]
            examples.append(Example(np.array(ids[start : start + self.seq_len + 1])))
        return examples


class ChatExamples(Examples):
    def __len__(self) -> int:
        return len(self.documents)

    def _example(self, number: int, shift: int) -> Example:
        document = self.documents[number]
        return Example(np.array(self.cache.ids(document)), np.array(self.cache.mask(document)))

    def for_scoring(self, max_tokens: int | None) -> list[Example]:
        return [self._example(number, 0) for number in _even_sample(len(self), self.tokens, max_tokens)]


EXAMPLES: dict[Content, type[Examples]] = {"text": TextExamples, "chat": ChatExamples, "preferences": ChatExamples}


def halves(pair: Example) -> tuple[Example, Example]:
    """A preference pair is stored as its chosen chat and then its rejected one, each with one supervised answer."""
    ids, supervised = pair
    assert supervised is not None
    end = np.flatnonzero(np.diff(supervised))[1] + 1
    return Example(ids[:end], supervised[:end]), Example(ids[end:], supervised[end:])


class ExtendedExamples:
    """A source that was read in several parts. Each begins at its own draw, and only after the last do they repeat."""

    def __init__(self, parts: list[tuple[int, Examples]]) -> None:
        self._parts, self.parts, self.first_ids = parts, [part for _, part in parts], parts[0][1].first_ids
        self.index = np.concatenate([part.index for _, part in parts])
        self.tokens = sum(part.tokens for _, part in parts)
        self.first_repeat = parts[-1][0] + len(parts[-1][1])

    def __len__(self) -> int:
        return sum(len(part) for _, part in self._parts)

    def draw(self, number: int) -> Example:
        for first, part in self._parts:
            if first <= number < first + len(part):
                return part.draw(number - first)
        epoch, place = divmod(abs(number - self.first_repeat), len(self))
        for _, part in self._parts:
            if place < len(part):
                break
            place -= len(part)
        return part.draw((epoch + 1) * len(part) + place)


def _even_sample(count: int, tokens: int, max_tokens: int | None) -> list[int]:
    return even_picks(count, None if max_tokens is None else max(1, count * max_tokens // tokens))


def even_picks(count: int, limit: int | None) -> list[int]:
    """Up to `limit` of the numbers below `count`, evenly spread."""
    wanted = min(count, limit or count)
    return [(2 * pick + 1) * count // (2 * wanted) for pick in range(wanted)]
