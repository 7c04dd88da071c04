"""Mixes sources by weight, as a pure function of the position in training."""

import math
from collections.abc import Mapping
from functools import lru_cache


def resolve_weights(weights: Mapping[str, float | None], sizes: Mapping[str, float]) -> dict[str, float]:
    """Return shares that sum to 1. Sources without a weight divide a weight of 1 by their sizes."""
    unweighted = sum(sizes[name] for name, weight in weights.items() if weight is None) or 1
    given = {name: sizes[name] / unweighted if weight is None else weight for name, weight in weights.items()}
    total = math.fsum(given.values()) or 1
    return {name: weight / total for name, weight in given.items()}


def allot(total: float, weights: Mapping[str, float], limits: Mapping[str, float]) -> dict[str, float]:
    """Divide `total` by weight. What a source cannot take goes to the others; what none can take is left over."""
    amounts: dict[str, float] = {}
    waiting = sorted(weights, key=lambda name: limits[name] / weights[name])
    for position, name in enumerate(waiting):
        share = weights[name] / math.fsum(weights[other] for other in waiting[position:])
        amounts[name] = min(limits[name], total * share)
        total -= amounts[name]
    return {name: amounts[name] for name in weights}


class Mixer:
    """Interleaves sources evenly by their shares, each up to its limit. Once all are spent, they go on by size."""

    def __init__(self, shares: list[float], limits: list[int], drawn: list[int]) -> None:
        """`drawn` is how many sequences each source had given when the shares were last changed."""
        self._shares, self._limits, self._drawn = shares, limits, drawn
        self.counts = lru_cache(maxsize=4)(self._counts)

    def _counts(self, position: int) -> list[int]:
        """Return how many of the first `position` draws fall to each source."""
        room = [max(0, limit - drawn) for limit, drawn in zip(self._limits, self._drawn, strict=True)]
        position = max(0, position - sum(self._drawn))
        beyond = max(0, position - sum(room))
        within = room if beyond else _apportion(position, self._shares, room)
        extra = _apportion(beyond, [limit / sum(self._limits) for limit in self._limits], [beyond] * len(room))
        return list(map(sum, zip(self._drawn, within, extra, strict=True)))

    def draws(self, start: int, stop: int) -> list[range]:
        """Return, for each source, which of its draws fall between two positions."""
        return [range(a, b) for a, b in zip(self.counts(start), self.counts(stop), strict=True)]


def _apportion(total: int, shares: list[float], limits: list[int]) -> list[int]:
    """A source's k-th draw is due at time (k + 1/2) / share. Count the `total` that are due first."""
    if not total:
        return [0] * len(shares)

    def due_by(time: float) -> list[int]:
        return [min(limit, int(time * share + 0.5)) for share, limit in zip(shares, limits, strict=True)]

    early, late = 0.0, total / min(shares) + 1
    while early < (middle := (early + late) / 2) < late:
        early, late = (middle, late) if sum(due_by(middle)) < total else (early, middle)
    counts = due_by(early)
    for source, count in enumerate(due_by(late)):  # draws that are due at the same moment go in order
        counts[source] += min(count - counts[source], total - sum(counts))
    return counts
