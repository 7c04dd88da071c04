"""Choosing the next token from its logits. The filters are those of Transformers, in the same order."""

import math
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .errors import UserError

BLOCK = 256  # tokens
_RULES: dict[str, tuple[type | Any, Callable[[Any], bool], str]] = {
    "temperature": (int | float, lambda value: 0 <= value <= sys.float_info.max, "a number, 0 or more"),
    "top_k": (int, lambda value: value >= 1, "an integer, 1 or more"),
    "top_p": (int | float, lambda value: 0 < value <= 1, "a number above 0 and at most 1"),
    "min_p": (int | float, lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "repetition_penalty": (int | float, lambda value: 0 < value <= sys.float_info.max, "a number above 0"),
    "seed": (int, lambda value: value >= 0, "an integer, 0 or more"),
}


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if isinstance(value, np.generic):  # as from np.arange; the result must stay JSON
                object.__setattr__(self, name, value := value.item())
            kind, is_allowed, wanted = _RULES[name]
            if isinstance(value, bool) or not isinstance(value, kind) or not is_allowed(value):
                raise UserError(f"{name} must be {wanted}; got {value!r:.40}")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def is_random(self) -> bool:
        return self.temperature != 0 and not self.given().keys().isdisjoint(("temperature", "top_k", "top_p", "min_p"))

    def seeded(self) -> "Sampling":
        """Return these settings with a fresh seed if they sample without one, so that the answer can be reproduced."""
        return replace(self, seed=secrets.randbits(32)) if self.is_random and self.seed is None else self

    def for_repeat(self, number: int) -> "Sampling":
        """Return the settings for a prompt that has come `number` times before in its batch."""
        if not (number and self.is_random):
            return self
        # With seed + number, the batches of two neighbouring seeds would share all samples but one.
        return replace(self, seed=int(np.random.SeedSequence([self.seed or 0, number]).generate_state(1)[0]))

    def scores(self, logits: np.ndarray, seen: list[int]) -> np.ndarray:
        """Apply the penalty on the ids `seen` so far, the temperature and the filters. Filtered tokens get -inf."""
        if self.repetition_penalty is None and not self.is_random:
            return logits
        scores = logits.astype(np.float64)
        if penalty := self.repetition_penalty:
            repeated = scores[seen]
            scores[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        if not self.is_random:
            return scores
        scores = (scores - scores.max()) / (self.temperature or 1)  # the likeliest token has 0
        if self.top_k is not None and self.top_k < len(scores):
            scores[scores < np.partition(scores, -self.top_k)[-self.top_k]] = -np.inf
        if self.top_p is not None:
            rising = np.sort(scores[scores != -np.inf])
            mass = np.exp(rising).cumsum()
            scores[scores < rising[np.searchsorted(mass[:-1], (1 - self.top_p) * mass[-1], side="right")]] = -np.inf
        if self.min_p:
            scores[scores < math.log(self.min_p)] = -np.inf
        return scores

    def choose(self, logits: np.ndarray, seen: list[int], generator: np.random.Generator) -> int:
        scores = self.scores(logits, seen)
        if not self.is_random:
            return int(scores.argmax())
        # The Gumbel trick, among blocks of tokens and then within one. One draw against the cumulative sum would let
        # the rounding that differs between a batch and a single row shift it to a neighbouring token far more often.
        weights = np.exp(scores, dtype=np.float32)
        start = BLOCK * _draw(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), generator)
        return start + _draw(weights[start : start + BLOCK], generator)


def _draw(weights: np.ndarray, generator: np.random.Generator) -> int:
    return int((weights / generator.standard_exponential(len(weights))).argmax())
