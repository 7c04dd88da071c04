"""Cuts a cache into the sequences that training and validation draw."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from niels_gpt.config.stages import Content
from niels_gpt.data.cache import Cache


class Example(NamedTuple):
    """One sequence. All its ids but the last are inputs, and all but the first are targets."""

    ids: np.ndarray
    supervised: np.ndarray | None = None  # one flag for each id; None is all

    @classmethod
    def of_answer(cls, prompt: list[int], answer: list[int]) -> "Example":
        return cls(np.array(prompt + answer), np.arange(len(prompt + answer)) >= len(prompt))


class Prompt(Example):
    """A chat whose answer is nothing but the stop token, for the model to write another."""

    row: dict[str, Any]  # what the reward functions get

    @property
    def question(self) -> list[int]:
        return self.ids[:-1].tolist()


class Examples(ABC):
    """The sequences in some of a cache's documents. They are drawn without end, in a new order each epoch."""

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
        """Return the first documents, up to `limit` tokens in all. Their order, by hash, is as good as random."""
        room = limit - self._starts
        return [self.cache.ids(document)[:left] for document, left in zip(self.documents, room[room > 0], strict=False)]

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, int]:
        random = np.random.default_rng([*self._seed, epoch])
        return random.permutation(len(self)), int(random.integers(self.seq_len))

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of sequences in one epoch."""

    @abstractmethod
    def _example(self, number: int, shift: int) -> Example: ...

    @abstractmethod
    def for_scoring(self, max_tokens: int | None) -> list[Example]:
        """Return sequences that hold every scored token once, or an even sample of about `max_tokens`."""


class TextExamples(Examples):
    """Sequences cut from the documents joined in a ring. Each epoch shifts the cuts by a random offset."""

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
        """Return sequences that neither overlap nor leave their document. Its closing token is not scored."""
        lengths = self.index["text_tokens"].astype(np.int64)
        ends = np.cumsum(-(-lengths // self.seq_len))
        examples = []
        for number in _even_sample(int(ends[-1]), int(lengths.sum()), max_tokens):
            at = int(np.searchsorted(ends, number, side="right"))
            start = (number - (int(ends[at - 1]) if at else 0)) * self.seq_len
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


class PromptExamples(ChatExamples):
    def _example(self, number: int, shift: int) -> Prompt:
        prompt = Prompt(*super()._example(number, shift))
        prompt.row = self.cache.row(self.documents[number])
        return prompt


EXAMPLES: dict[Content, type[Examples]] = {
    "text": TextExamples,
    "chat": ChatExamples,
    "preferences": ChatExamples,
    "prompts": PromptExamples,
}


def halves(pair: Example) -> tuple[Example, Example]:
    """Return the chosen and the rejected chat of a preference pair, which are stored end to end."""
    ids, supervised = pair
    assert supervised is not None
    end = np.flatnonzero(np.diff(supervised))[1] + 1
    return Example(ids[:end], supervised[:end]), Example(ids[end:], supervised[end:])


class ExtendedExamples:
    """The sequences of a stream that was read in parts. They repeat only after the last part has been drawn."""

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
    """Return up to `limit` of the numbers below `count`, evenly spread."""
    wanted = min(count, limit or count)
    return [(2 * pick + 1) * count // (2 * wanted) for pick in range(wanted)]
