"""Initialising the embedding and the head from counts (`pretrain.start_from_counts`).

The blocks begin as the identity, so the embedding and the head alone make the first prediction. Most of their channels
are set to the best factors of a smoothed bigram model. Others hold each token's topics, which the blocks can learn to
average over the context.
"""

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
from niels_gpt.training.speedups.shared_updates import SharedUpdates, feature_matrix, topics_for
from niels_gpt.training.speedups.token_features import TokenFeatures, count_features

TOPIC_SHARE = 0.25  # of the channels
TOPIC_EMBEDDING, TOPIC_HEAD = 0.45, 0.065  # the root mean square of those channels, over the text
BIAS_SHARE = 0.1  # of an embedding's squared length, for the channel that is the same in all
NOISE = 0.1  # tells apart the tokens that were never counted
NEW_HEAD_LIMIT = 0.01  # ten times the spread of a new head's weights


class BigramInit(Callback):
    """Initialises a new model from its training text, and hands the tokens' features to `shared_updates`."""

    def __init__(self, shared_updates: SharedUpdates | None = None) -> None:
        self.shared_updates = shared_updates

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        model, settings = pl_module.model, pl_module.settings
        is_new = model.lm_head.weight.abs().max() < NEW_HEAD_LIMIT
        if not (stage == "fit" and is_new and isinstance(model.tok_emb, nn.Embedding)):
            return
        shared, features = self.shared_updates, None
        if trainer.is_global_zero:  # counting takes much memory, and DDP copies the weights to the other ranks
            ids = pl_module.datamodule.data.sample_ids(settings.pretrain.counted_tokens)
            tokens = bigram_init(model, ids, settings.seed, shared.rank if shared else 0)
            features = feature_matrix(tokens, shared.rank) if shared else None
        if shared:
            shared.features = trainer.strategy.broadcast(features)


def bigram_recipe(recipe: Recipe, width: int) -> Recipe:
    """The embedding and the head begin near where they belong, so they get lower learning rates."""
    return replace(recipe, embedding_lr=0.04, head_lr=0.0015 * width_scale(width), norm_lr=0.015, momentum=0.9)


@torch.no_grad()
def bigram_init(model: GPT, ids: np.ndarray, seed: int, shared_rank: int = 0) -> TokenFeatures:
    """`ids` is training text. The model must be new, and its embedding untied.

    The features that are returned are wide enough for shared updates of `shared_rank`.
    """
    vocabulary, width = model.lm_head.weight.shape
    changed, generator = is_changed(model), torch.Generator().manual_seed(seed)
    free = width if changed else free_channels(model.config)
    most_topics = int(free * TOPIC_SHARE)
    columns = max(free - 1, shared_rank), max(most_topics, topics_for(shared_rank))
    features = count_features(ids, vocabulary, *columns, generator)
    topics, shares = features.topics[:, :most_topics], features.counts / features.counts.sum()
    rank = free - 1 - topics.size(1)
    as_context, as_target = features.as_context[:, :rank], features.as_target[:, :rank]

    # The last norm brings embeddings to a mean square of 1, so the head takes the rest of the scale.
    scale = (_squared_length(as_context, shares) / (width * (1 - BIAS_SHARE))).sqrt().clamp(min=1e-3)
    topics = topics * (topics.size(1) / _squared_length(topics, shares).clamp(min=1e-6)).sqrt()
    bias, channels = (width * BIAS_SHARE) ** 0.5, slice(1, 1 + as_context.size(1) + topics.size(1))
    embedding, head = model.tok_emb.weight.mul_(NOISE), model.lm_head.weight
    embedding[:, 0], embedding[:, free:] = bias, 0
    embedding[:, channels] += torch.cat((as_context / scale, topics * TOPIC_EMBEDDING), dim=1)
    embedding.copy_(F.rms_norm(embedding, (width,)))
    head[:, 0] = (features.base - features.base.mean()) / bias
    head[:, channels] = torch.cat((as_target * scale, topics * TOPIC_HEAD), dim=1)
    if changed:
        log("The model has changed layers, so it starts without the wired induction head.")
    elif free < width:
        wire_induction_head(model, features.counts, generator)
    else:
        look_back(model, float(embedding[:, 0] @ shares))
    return features


def _squared_length(rows: Tensor, shares: Tensor) -> Tensor:
    """The rows' mean squared length, weighted by each token's share of the text."""
    return rows.square().sum(1) @ shares
