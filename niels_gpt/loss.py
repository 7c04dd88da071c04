"""Cross-entropy straight from the hidden states, a few rows at a time, so that the logits never exist whole."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.packing import IGNORED

CPU_CHUNK_ROWS, GPU_CHUNK_ROWS = 512, 4096


def summed_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The loss of hidden states (..., C) under the head (V, C), summed over the targets that are not ignored."""
    return _SummedLoss.apply(hidden.flatten(0, -2), head, targets.flatten())


@torch.no_grad()
def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The loss (N) of hidden states (N, C); 0 where the target is ignored."""
    return torch.cat([losses for _, _, losses in log_probability_chunks(hidden, head, targets)])


def log_probability_chunks(hidden: Tensor, head: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Rows, their log-probabilities in FP32, and their losses."""
    size = CPU_CHUNK_ROWS if hidden.device.type == "cpu" else GPU_CHUNK_ROWS
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        log_probabilities = (hidden[rows] @ head.T).log_softmax(-1, dtype=torch.float32)
        yield (
            rows,
            log_probabilities,
            F.nll_loss(log_probabilities, targets[rows], reduction="none", ignore_index=IGNORED),
        )


def _over_vocabulary(error: Tensor, head: Tensor) -> Tensor:
    """`error @ head`. On M1 and M2, a product over 32,767 or more elements is reported to sum stray memory."""
    size = 16_384 if head.device.type == "mps" else len(head)
    return reduce(torch.add, map(torch.matmul, error.split(size, dim=1), head.split(size)))


class _SummedLoss(torch.autograd.Function):
    """Each chunk's gradients are taken while its logits are at hand, so the backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
        hidden_gradient = torch.empty_like(hidden)
        head_gradient = torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        hidden, head = hidden.to(dtype), head.to(dtype)
        scored = (targets != IGNORED)[:, None]
        total = torch.zeros((), device=hidden.device)
        for rows, log_probabilities, losses in log_probability_chunks(hidden, head, targets):
            total += losses.sum()
            # The gradient of the logits is the probabilities, less one at the target.
            error = log_probabilities.exp_().scatter_add_(1, targets[rows, None].clamp(min=0), -scored[rows].float())
            error = error.to(dtype)
            hidden_gradient[rows] = _over_vocabulary(error, head) * scored[rows]
            if head_gradient is None:
                continue
            if dtype == head_gradient.dtype:
                head_gradient.addmm_(error.T, hidden[rows] * scored[rows])
            else:
                head_gradient += error.T @ (hidden[rows] * scored[rows])
        ctx.save_for_backward(hidden_gradient, head_gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden_gradient, head_gradient = ctx.saved_tensors
        return hidden_gradient * scale, None if head_gradient is None else head_gradient * scale, None
