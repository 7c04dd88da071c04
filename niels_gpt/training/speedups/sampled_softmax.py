"""A sampled softmax. In a small model the head costs more than all the blocks, so a step scores only some of its rows.

Those are the step's own tokens and a few random negatives, each of which stands for the rows like it that were left
out. Validation always uses every row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.examples import Example
from niels_gpt.data.packing import IGNORE_INDEX
from niels_gpt.data.stage_data import StageData

COUNTED_TOKENS = 2**23
FLATTENING = 0.75  # the power of a token's count in its probability, so that rare tokens get their turn
COUNT_STEP = 64  # ever-changing shapes exhaust memory on MPS


@dataclass
class Negatives:
    ids: Tensor  # (S), the step's own tokens among them
    log_probs: Tensor  # (S), of being drawn

    def restrict(self, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """These rows of the head, the targets as indices into them, and the correction to add to their logits."""
        places = targets.new_zeros(len(head)).index_put_((self.ids,), torch.arange(len(self.ids), device=head.device))
        targets = places[targets.clamp(min=0)].where(targets != IGNORE_INDEX, IGNORE_INDEX)
        return F.embedding(self.ids, head), targets, -self.log_probs


class NegativeSampler:
    """Takes the step's own tokens, and draws `size` or a few more others, the frequent ones more often.

    A drawn row makes up for its absences only while its probability is small. A name that the text has used is rare
    and yet likely, so if it were left to chance, the model would learn to repeat it.
    """

    def __init__(self, counts: np.ndarray, size: int) -> None:
        self.size, self._by_count = size, np.argsort(-counts, kind="stable")
        self._weights = (counts[self._by_count] + 0.5) ** FLATTENING

    @classmethod
    def for_data(cls, data: StageData, vocab_size: int, size: int) -> Self:
        return cls(np.bincount(data.sample_ids(COUNTED_TOKENS), minlength=vocab_size), size)

    def draw(self, examples: list[Example], seed: Sequence[int]) -> Negatives:
        """`examples` are the whole step's, so that every rank draws the same negatives."""
        targets = np.concatenate([ids[1:] for ids, _ in examples], dtype=np.int64)
        uses = np.bincount(targets, minlength=len(self._by_count))
        used = uses[self._by_count] > 0
        own, others, weights = self._by_count[used], self._by_count[~used], self._weights[~used]
        count = min(self.size + -(self.size + len(own)) % COUNT_STEP, len(others))
        # If the k most frequent are certain, the rest share the other draws. The right k gives the largest scale.
        scale = ((count - np.arange(len(others))) / weights[::-1].cumsum()[::-1]).max(initial=0)
        probs = np.minimum(weights * scale, 1)
        # Systematic sampling without replacement.
        points = np.arange(count) + np.random.default_rng(seed).uniform(1e-9, 1 - 1e-9)
        drawn = np.searchsorted(probs.cumsum()[:-1], points, side="right")
        log_probs = np.concatenate((np.zeros(len(own)), np.log(probs[drawn])))
        return Negatives(torch.from_numpy(np.concatenate((own, others[drawn]))), torch.from_numpy(log_probs).float())
