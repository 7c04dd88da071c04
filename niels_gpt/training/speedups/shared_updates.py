"""Letting similar tokens learn from each other's gradients in the head (`pretrain.shared_updates`).

A short run meets most tokens only a few times, but counting has shown which tokens occur in similar contexts. So the
head trains as if it were `weight + features @ projection`, with one projection for all tokens. Every few steps, the
projection's update is added to the weight itself, so the model stays a plain Llama throughout. Training the embedding
in this way too does not lower the loss.

Shapes: V vocabulary size, F features, C model width.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from niels_gpt.common.console import log
from niels_gpt.training.muon import orthogonalise
from niels_gpt.training.optim import Recipe
from niels_gpt.training.speedups.token_features import TokenFeatures

UPDATE_EVERY = 16  # steps. An update writes every row, which can cost half as much as a small model's step
LR_FACTOR = 17.0  # times the head's own learning rate
MOMENTUM = 0.5  # from one update to the next
STORED_DTYPE = torch.bfloat16  # of the features in a checkpoint


def topics_for(rank: int) -> int:
    """How many topics a token's features hold, beside `rank` columns as a context and as many as a target."""
    return rank // 2


def stored_bytes(vocabulary: int, rank: int) -> int:
    """What the features add to a checkpoint."""
    return vocabulary * (2 * rank + topics_for(rank)) * STORED_DTYPE.itemsize


def feature_matrix(tokens: TokenFeatures, rank: int) -> Tensor:
    """The features (V, F), with each of their three parts normalised."""
    parts = tokens.as_context[:, :rank], tokens.as_target[:, :rank], tokens.topics[:, : topics_for(rank)]
    features = torch.cat([F.normalize(part, dim=1) * part.size(1) ** 0.5 for part in parts], dim=1)
    features[tokens.counts < 1] = 0  # a token that never occurred has only the SVD's rounding errors
    return features.to(STORED_DTYPE).float()  # rounded now, so that a resume is exact


class SharedUpdates(Callback):
    """Updates the projection with Muon. It does nothing until `BigramInit` or a checkpoint has given it features."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.features: Tensor | None = None  # (V, F)
        self.gradient = torch.zeros(())  # of the projection (F, C), summed over the steps

    def on_train_start(self, *_: Any) -> None:
        if self.features is None:
            log("pretrain.shared_updates is off, because this stage did not initialise its model from counts.")

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        head = pl_module.model.lm_head.weight
        if self.features is None or head.grad is None:
            return
        self.features = self.features.to(head.device)
        with torch.autocast(head.device.type, enabled=False):
            # One overflow must not spoil the sum, which outlives its step.
            self.gradient = self.gradient.to(head.device) + _projected(head.grad, self.features).nan_to_num_(0, 0, 0)
            if (trainer.global_step + 1) % UPDATE_EVERY == 0:
                update = orthogonalise(self.gradient[None])[0] * (LR_FACTOR * _lr_of(head, optimizer))
                head -= self.features @ update
                self.gradient *= MOMENTUM

    def state_dict(self) -> dict[str, Any]:
        return {} if self.features is None else {"features": self.features.to(STORED_DTYPE), "gradient": self.gradient}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.features, self.gradient = state_dict["features"].float(), state_dict["gradient"]


def shared_recipe(recipe: Recipe) -> Recipe:
    """With shared updates, the embedding and the head do best at half their learning rates."""
    return replace(recipe, embedding_lr=recipe.embedding_lr / 2, head_lr=recipe.head_lr / 2)


def _projected(gradient: Tensor, features: Tensor) -> Tensor:
    """The gradient of the projection (F, C), from that of the head (V, C)."""
    if gradient.is_cpu:  # a sampled softmax leaves most rows zero, but the host would wait for a GPU to say which
        rows = torch.linalg.vector_norm(gradient, dim=1).nonzero()[:, 0]
        gradient, features = gradient.index_select(0, rows), features.index_select(0, rows)
    return features.T @ gradient.float()


def _lr_of(weight: Tensor, optimizer: torch.optim.Optimizer) -> float:
    groups = (group for group in optimizer.param_groups if any(weight is each for each in group["params"]))
    return next((group["lr"] for group in groups), 0.0)
