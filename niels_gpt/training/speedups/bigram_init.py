"""Initialising the embedding and the head from bigram counts (`pretrain.start_from_counts`).

Counting reads in a second more text than a short run ever sees. The blocks begin as the identity, so the embedding
and the head alone make the first prediction. They are set to the best factors of a smoothed bigram model.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from niels_gpt.common.console import log
from niels_gpt.runtime.model import GPT
from niels_gpt.training.optim import Recipe, width_scale
from niels_gpt.training.own_layers import is_changed
from niels_gpt.training.speedups.induction_head import free_channels, look_back, wire_induction_head

COUNTED_TOKENS = 2**25  # about half a GB of memory while they are sorted
DISCOUNT = 0.75  # Kneser-Ney's
EMPHASIS = 0.4  # the power of a token's count in how closely it is fitted
BIAS_SHARE = 0.1  # of an embedding's squared length, for the channel that is the same in all
NOISE = 0.1  # tells apart the tokens that were never counted
NEW_HEAD_LIMIT = 0.01  # ten times the spread of a new head's weights
SPARE_COLUMNS, ROUNDS = 16, 2  # of the randomised SVD


class BigramInit(Callback):
    """Initialises a new model from its training text."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        is_new = pl_module.model.lm_head.weight.abs().max() < NEW_HEAD_LIMIT
        if stage == "fit" and is_new and isinstance(pl_module.model.tok_emb, nn.Embedding):
            bigram_init(pl_module.model, pl_module.datamodule.data.sample_ids(COUNTED_TOKENS), pl_module.settings.seed)


def bigram_recipe(recipe: Recipe, width: int) -> Recipe:
    """The embedding and the head begin near where they belong, so they get lower learning rates."""
    return replace(recipe, embedding_lr=0.04, head_lr=0.0015 * width_scale(width), norm_lr=0.015, momentum=0.9)


@torch.no_grad()
def bigram_init(model: GPT, ids: np.ndarray, seed: int) -> None:
    """`ids` is training text. The model must be new, and its embedding untied."""
    vocabulary, width = model.lm_head.weight.shape
    counts = torch.from_numpy(np.bincount(ids, minlength=vocabulary)).float() + 0.5
    emphasis = (counts / counts.mean()) ** EMPHASIS
    base, pairs, lifts = _bigram_model(ids, vocabulary)
    changed, generator = is_changed(model), torch.Generator().manual_seed(seed)
    free = width if changed else free_channels(model.config)
    guess = torch.randn(vocabulary, free + SPARE_COLUMNS, generator=generator)
    left, values, right = _leading_factors(pairs, lifts * emphasis[pairs].prod(0), guess, free - 1)
    before, after = (side * values.sqrt() / emphasis[:, None] for side in (left, right))

    # The last norm brings embeddings to a mean square of 1, so the head takes the rest of the scale.
    scale = (before.square().sum(1) @ counts / counts.sum() / (width * (1 - BIAS_SHARE))).sqrt().clamp(min=1e-3)
    bias, channels = (width * BIAS_SHARE) ** 0.5, slice(1, 1 + len(values))
    embedding, head = model.tok_emb.weight.mul_(NOISE), model.lm_head.weight
    embedding[:, 0], embedding[:, channels] = bias, embedding[:, channels] + before / scale
    embedding[:, free:] = 0
    embedding.copy_(F.rms_norm(embedding, (width,)))
    head[:, 0], head[:, channels] = (base - base.mean()) / bias, after * scale
    if changed:
        log("The model has changed layers, so it starts without the wired induction head.")
    elif free < width:
        wire_induction_head(model, counts, generator)
    else:
        look_back(model, float(embedding[:, 0] @ counts / counts.sum()))


def _bigram_model(ids: np.ndarray, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    """Kneser-Ney's logits: a base for each token (V), and for the pairs (2, P) that were seen, a lift above it (P)."""
    kind = np.min_scalar_type(vocabulary**2)  # narrow keys sort faster
    keys, seen = np.unique(ids[:-1].astype(kind) * vocabulary + ids[1:], return_counts=True)
    first, second = pairs = torch.from_numpy(np.stack(np.divmod(keys.astype(np.int64), vocabulary)))
    followers, predecessors = (torch.bincount(side, minlength=vocabulary) + 0.5 for side in (first, second))
    base = predecessors / predecessors.sum()
    lifts = ((torch.from_numpy(seen) - DISCOUNT) / (DISCOUNT * followers[first] * base[second])).log1p()
    return base.log(), pairs, lifts


def _leading_factors(pairs: Tensor, entries: Tensor, basis: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The SVD of a sparse matrix (V, V), from a random `basis` (V, R). `torch.svd_lowrank` takes four times as long."""

    def product(rows: Tensor, columns: Tensor) -> Callable[[Tensor], Tensor]:
        rows, order = rows.sort(stable=True)
        starts, columns, weights = torch.searchsorted(rows, torch.arange(len(basis))), columns[order], entries[order]
        return lambda dense: F.embedding_bag(
            columns, dense.contiguous(), starts, mode="sum", per_sample_weights=weights
        )

    times, transposed_times = product(pairs[0], pairs[1]), product(pairs[1], pairs[0])
    for _ in range(ROUNDS):
        basis = torch.linalg.qr(transposed_times(times(basis))).Q
    left, values, right = torch.linalg.svd(times(basis), full_matrices=False)
    return left[:, :rank], values[:rank], basis @ right[:rank].T
