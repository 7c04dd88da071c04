"""Cross-entropy straight from the hidden states, a few rows at a time, so that the logits never exist whole."""

from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from niels_gpt.data.packing import IGNORE_INDEX
from niels_gpt.evaluation.log_probs import row_chunks
from niels_gpt.runtime.model import GPT
from niels_gpt.training.batch import MicroBatch
from niels_gpt.training.lora import TrainedRows, split_weight

VOCABULARY_SLICE = 16_384


def next_token_loss(model: GPT, batch: MicroBatch, compiled: bool = False) -> Tensor:
    """The micro-batch's summed cross-entropy or, if it brings negatives, a sampled softmax's estimate of it."""
    hidden = batch.hidden_states(model)
    if not model.has_plain_logits:
        return -token_log_probs(model, hidden, batch.targets).sum()
    if batch.negatives:
        groups = batch.negatives.groups(hidden, model.lm_head.weight, batch.targets)
        return torch.stack([summed_loss(*group) for group in groups]).sum()
    head, trained_rows = split_weight(model.lm_head)
    return summed_loss(hidden, head, batch.targets, compiled=compiled, trained_rows=trained_rows)


def logits(model: GPT, hidden: Tensor, head: Tensor) -> Tensor:
    """The logits (N, V) in FP32. The caller reads the `head`, since one with trained rows is made anew each time."""
    parts = [F.linear(hidden.type_as(head), part) for part in head.split(_slice_size(head))]
    return model.finish_logits(torch.cat(parts, dim=-1) if parts[1:] else parts[0]).float()


def token_log_probs(model: GPT, hidden: Tensor, targets: Tensor, temperature: float = 1) -> Tensor:
    """The targets' log-probabilities (N). Large logits are computed a part at a time, and again for the gradients."""
    head = model.lm_head.weight

    def log_probs(rows: slice) -> Tensor:
        scores = logits(model, hidden[rows], head)
        return -F.cross_entropy(scores if temperature == 1 else scores / temperature, targets[rows], reduction="none")

    chunks = row_chunks(hidden, head) or [slice(0)]
    if len(chunks) > 1 and hidden.requires_grad:
        return torch.cat([checkpoint(log_probs, rows, use_reentrant=False) for rows in chunks])
    return torch.cat([log_probs(rows) for rows in chunks])


def _slice_size(head: Tensor) -> int:
    """How many of the head's rows go into one product. The backward pass sums over them.

    On M1 and M2, a product that sums over 32,767 or more elements is reported to add stray memory.
    """
    return len(head) if head.is_cpu or head.is_cuda else VOCABULARY_SLICE


def summed_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    offsets: Tensor | None = None,
    compiled: bool = False,
    trained_rows: TrainedRows | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """The loss of hidden states (..., C) under the head (V, C), summed over the targets that are not ignored.

    `offsets` (V) are added to the logits, and `trained_rows` to the head, which then needs no gradient of its own.
    `weights` (N) multiply the targets' losses. This is for training: a token's loss counts as at most 87.
    """
    hidden = hidden.flatten(0, -2)
    extra, columns = (hidden @ trained_rows.rows.T, trained_rows.ids) if trained_rows else (None, None)
    return _SummedLoss.apply(hidden, head, extra, columns, targets.flatten(), offsets, weights, compiled)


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
    """Compiled, `_errors` keeps no copy of the logits in FP32."""
    return torch.compile(_errors)


class _SummedLoss(torch.autograd.Function):
    """Each chunk's gradients are taken while its logits are at hand, so the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        extra: Any,
        columns: Any,
        targets: Tensor,
        offsets: Any,
        weights: Any,
        compiled: bool,
    ) -> Tensor:
        """`extra` (N, K), if given, is added to K `columns` of the logits."""
        device, errors = hidden.device.type, _compiled_errors() if compiled else _errors
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
        hidden_gradient = torch.empty_like(hidden)
        head_gradient = torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        extra_gradient = None if extra is None else torch.empty_like(extra)
        scored, targets = (targets != IGNORE_INDEX)[:, None], targets[:, None].clamp(min=0)
        hidden, head = hidden.to(dtype) * scored, head.to(dtype)
        factors, weighted = scored, hidden
        if weights is not None:
            factors, weighted = scored * weights[:, None], (hidden * weights[:, None]).to(dtype)
        probabilities, size = torch.empty_like(targets, dtype=torch.float32), _slice_size(head)
        for rows in row_chunks(hidden, head):
            error = F.linear(hidden[rows], head, offsets)
            if extra is not None:
                error[:, columns] += extra[rows]
            error, probabilities[rows] = errors(error, targets[rows])
            if extra_gradient is not None:
                extra_gradient[rows] = error[:, columns] * factors[rows]
            hidden_gradient[rows] = reduce(torch.add, map(torch.matmul, error.split(size, dim=1), head.split(size)))
            if head_gradient is not None:
                if dtype == head_gradient.dtype:
                    head_gradient.addmm_(error.T, weighted[rows])
                else:
                    head_gradient += error.T @ weighted[rows]
            del error  # before the next chunk's logits, which can then take its place
        ctx.save_for_backward(hidden_gradient.mul_(factors), head_gradient, extra_gradient)
        return -(probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log() * factors).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), *[None] * 5
