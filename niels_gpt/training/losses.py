"""Cross-entropy straight from the hidden states, a few rows at a time, so that the logits never exist whole.

In a small model the whole head costs more than all the blocks, so a step can score only its own tokens and a few
drawn negatives, each of which stands for the rows like it that were left out. Validation always uses every row.
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.packing import IGNORE_INDEX
from niels_gpt.evaluation.log_probs import row_chunks
from niels_gpt.training.frozen import RowCorrection

FLATTENING = 0.75  # the power of a token's count in its probability, so that rare tokens get their turn
COUNT_STEP = 64  # ever-changing shapes exhaust memory on MPS


def summed_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    offsets: Tensor | None = None,
    compiled: bool = False,
    correction: RowCorrection | None = None,
) -> Tensor:
    """The loss of hidden states (..., C) under the head (V, C), summed over the targets that are not ignored.

    `offsets` (V) are added to the logits, and a `correction` to the head, which then needs no gradient of its own.
    This is for training: a token's loss counts as at most 87.
    """
    hidden = hidden.flatten(0, -2)
    extra, columns = (hidden @ correction.rows.T, correction.ids) if correction else (None, None)
    return _SummedLoss.apply(hidden, head, extra, columns, targets.flatten(), offsets, compiled)


def _errors(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the logits, which is the probabilities less one at the target, and the targets' probabilities."""
    # A CPU spends longer on converting the logits than on their softmax, and BF16 has the range of FP32.
    dtype = logits.dtype if logits.is_cpu and logits.dtype == torch.bfloat16 else torch.float32
    probabilities = logits.softmax(-1, dtype=dtype)
    # In BF16 on a CPU, `scatter_` would copy the whole tensor to FP32 and back.
    places = torch.arange(len(targets), device=targets.device)[:, None], targets
    chosen = probabilities[places].float()
    return probabilities.to(logits.dtype).index_put_(places, (chosen - 1).to(logits.dtype)), chosen


@cache
def _compiled_errors() -> Any:
    """It keeps no logits in FP32."""
    return torch.compile(_errors)


def _over_vocabulary(error: Tensor, head: Tensor) -> Tensor:
    """`error @ head`. On M1 and M2, a product over 32,767 or more elements is reported to sum stray memory."""
    size = 16_384 if head.device.type == "mps" else len(head)
    return reduce(torch.add, map(torch.matmul, error.split(size, dim=1), head.split(size)))


class _SummedLoss(torch.autograd.Function):
    """Each chunk's gradients are taken while its logits are at hand, so the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, extra: Any, columns: Any, targets: Tensor, offsets: Any, compiled: bool
    ) -> Tensor:
        """`extra` (N, K), if given, is added to K `columns` of the logits."""
        device, errors = hidden.device.type, _compiled_errors() if compiled else _errors
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
        hidden_gradient = torch.empty_like(hidden)
        head_gradient = torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        extra_gradient = None if extra is None else torch.empty_like(extra)
        scored, targets = (targets != IGNORE_INDEX)[:, None], targets[:, None].clamp(min=0)
        hidden, head = hidden.to(dtype) * scored, head.to(dtype)
        probabilities = torch.empty_like(targets, dtype=torch.float32)
        for rows in row_chunks(hidden, head):
            error = F.linear(hidden[rows], head, offsets)
            if extra is not None:
                error[:, columns] += extra[rows]
            error, probabilities[rows] = errors(error, targets[rows])
            if extra_gradient is not None:
                extra_gradient[rows] = error[:, columns] * scored[rows]
            hidden_gradient[rows] = _over_vocabulary(error, head)
            if head_gradient is not None:
                if dtype == head_gradient.dtype:
                    head_gradient.addmm_(error.T, hidden[rows])
                else:
                    head_gradient += error.T @ hidden[rows]
            del error  # before the next chunk's logits, which can then take its place
        ctx.save_for_backward(hidden_gradient.mul_(scored), head_gradient, extra_gradient)
        return -(probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log() * scored).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), *[None] * 4


class Negatives(NamedTuple):
    ids: Tensor  # (S)
    log_probs: Tensor  # (S), of being drawn


class NegativeSampler:
    """Takes the step's own tokens, and draws `size` or a few more others, the frequent ones more often.

    A drawn row makes up for its absences only while its probability is small. A name that the text has used is rare
    and yet likely, so if it were left to chance, the model would learn to repeat it.
    """

    def __init__(self, counts: np.ndarray, size: int) -> None:
        self.size, self._by_count = size, np.argsort(-counts, kind="stable")
        self._weights = (counts[self._by_count] + 0.5) ** FLATTENING

    def draw(self, targets: Tensor, seed: Sequence[int]) -> Negatives:
        """`targets` are the whole step's, so that every rank draws the same negatives."""
        uses = torch.bincount(targets.flatten().clamp(min=0), minlength=len(self._by_count))
        used = uses.numpy()[self._by_count] > 0
        own, others, weights = self._by_count[used], self._by_count[~used], self._weights[~used]
        count = min(self.size + -(self.size + len(own)) % COUNT_STEP, len(others))
        # If the k most frequent are certain, the rest share the other draws. The right k gives the largest scale.
        scale = ((count - np.arange(len(others))) / weights[::-1].cumsum()[::-1]).max(initial=0)
        probs = np.minimum(weights * scale, 1)
        # Lay the probabilities end to end, and take the tokens under a comb with teeth 1 apart.
        teeth = np.arange(count) + np.random.default_rng(seed).uniform(1e-9, 1 - 1e-9)
        drawn = np.searchsorted(probs.cumsum()[:-1], teeth, side="right")
        log_probs = np.concatenate((np.zeros(len(own)), np.log(probs[drawn])))
        return Negatives(torch.from_numpy(np.concatenate((own, others[drawn]))), torch.from_numpy(log_probs).float())


def sampled_loss(hidden: Tensor, head: Tensor, targets: Tensor, negatives: Negatives) -> Tensor:
    """An estimate of the summed loss of hidden states (N, C), exact when all rows of the head are negatives."""
    ids = negatives.ids
    places = targets.new_zeros(len(head)).index_put_((ids,), torch.arange(len(ids), device=head.device))
    targets = places[targets.clamp(min=0)].where(targets != IGNORE_INDEX, IGNORE_INDEX)
    return summed_loss(hidden, F.embedding(ids, head), targets, -negatives.log_probs)
