"""A sampled softmax. The head is a large part of a step's work, so training scores only some of its rows.

Those are the targets themselves and a few random negatives, each of which stands for the rows like it that were
left out. A large batch holds most of the vocabulary, so its text is cut into groups, and each gets rows of its own.
Validation always uses every row.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.examples import Example
from niels_gpt.data.packing import IGNORE_INDEX

COUNTED_TOKENS = 2**23
FLATTENING = 0.75  # the power of a token's count in its probability, so that rare tokens get their turn
COUNT_STEP = 64  # ever-changing shapes exhaust memory on MPS
LEAST_GROUP_TOKENS, GROUP_TOKENS_PER_NEGATIVE = 1024, 4
DISTINCT_SHARE = 1 / 3  # of a group's tokens, in English


def group_tokens(size: int) -> int:
    """The tokens in a group that gets `size` negatives. As a power of two, it divides the usual micro-batches."""
    return max(LEAST_GROUP_TOKENS, 1 << (size * GROUP_TOKENS_PER_NEGATIVE - 1).bit_length())


def expected_rows(size: int, step_tokens: float = math.inf) -> float:
    """About how many rows of the head a token of pretraining is scored against."""
    return size + min(group_tokens(size), step_tokens) * DISTINCT_SHARE


@dataclass
class Negatives:
    """The sampled rows for a micro-batch, one group after another."""

    ids: Tensor  # each group's own tokens among them
    log_probs: Tensor  # of being drawn
    row_counts: list[int]  # of each group
    target_counts: list[int]

    def groups(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Yield each group's hidden states, head rows, targets as indices into those, and corrections of its logits."""
        rows = F.embedding(self.ids, head)  # for all groups at once, since its gradient is as large as the head
        by_target = zip(hidden.split(self.target_counts), targets.split(self.target_counts), strict=True)
        by_row = zip(*(part.split(self.row_counts) for part in (rows, self.ids, self.log_probs)), strict=True)
        for (own_hidden, own_targets), (own_rows, ids, log_probs) in zip(by_target, by_row, strict=True):
            places = ids.new_zeros(len(head)).index_put_((ids,), torch.arange(len(ids), device=head.device))
            indices = places[own_targets.clamp(min=0)].where(own_targets != IGNORE_INDEX, IGNORE_INDEX)
            yield own_hidden, own_rows, indices, -log_probs


class NegativeSampler:
    """Takes a group's own tokens, and draws `size` or a few more others, the frequent ones more often.

    A drawn row makes up for its absences only while its probability is small. A name that the text has used is rare
    and yet likely, so if it were left to chance, the model would learn to repeat it.
    """

    def __init__(self, ids: np.ndarray, vocab_size: int, size: int) -> None:
        """`ids` is a sample of the training text."""
        counts = np.bincount(ids, minlength=vocab_size)
        self.size, self._by_count = size, np.argsort(-counts, kind="stable")
        self._weights = (counts[self._by_count] + 0.5) ** FLATTENING

    def draw(
        self, examples: list[Example], targets: list[Tensor], seed: Sequence[int], first_example: int = 0
    ) -> list[Negatives]:
        """The negatives for each of a rank's micro-batches, which have these `targets` and begin at `first_example`.

        `examples` are the whole step's, so that the groups do not depend on how it is split.
        """
        tokens = np.concatenate([ids[1:] for ids, _ in examples], dtype=np.int64)
        start = sum(len(ids) - 1 for ids, _ in examples[:first_example])
        spans = list(pairwise(np.cumsum([start, *map(len, targets)])))
        length = group_tokens(self.size)
        cuts = np.arange(length, len(tokens) - length + 1, length)  # a remainder joins the last group
        if not all(np.array_equal(tokens[begin:end], each) for (begin, end), each in zip(spans, targets, strict=True)):
            cuts = cuts[:0]  # packed or masked chats are not in the text's order, so they make one group
        groups = np.split(tokens, cuts)
        rows_of = cache(lambda group: self._rows(groups[group], [*seed, group]))
        found = []
        for begin, end in spans:
            edges = [begin, *cuts[(begin < cuts) & (cuts < end)], end]
            ids, log_probs = zip(*map(rows_of, cuts.searchsorted(edges[:-1], side="right")), strict=True)
            found.append(Negatives(torch.cat(ids), torch.cat(log_probs), list(map(len, ids)), np.diff(edges).tolist()))
        return found

    def _rows(self, tokens: np.ndarray, seed: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The ids of a group's rows, and their log-probabilities of being drawn."""
        used = np.bincount(tokens, minlength=len(self._by_count))[self._by_count] > 0
        own, others, weights = self._by_count[used], self._by_count[~used], self._weights[~used]
        count = min(self.size + -(self.size + len(own)) % COUNT_STEP, len(others))
        # If the k most frequent are certain, the rest share the other draws. The right k gives the largest scale.
        scale = (np.arange(count, 0, -1) / weights[::-1].cumsum()[::-1][:count]).max(initial=0)
        probs = np.minimum(weights * scale, 1)
        # Systematic sampling without replacement.
        points = np.arange(count) + np.random.default_rng(seed).uniform(1e-9, 1 - 1e-9)
        drawn = np.searchsorted(probs.cumsum()[:-1], points, side="right")
        log_probs = np.concatenate((np.zeros(len(own)), np.log(probs[drawn])))
        return torch.from_numpy(np.concatenate((own, others[drawn]))), torch.from_numpy(log_probs).float()
