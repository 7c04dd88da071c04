"""Starting a classifier's head from a linear probe: a ridge regression on the pretrained features.

A head that starts at zero gives the layers no useful gradient until it has learned. Many labels take epochs.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from niels_gpt.common.clock import clock
from niels_gpt.data.examples import Example, even_picks
from niels_gpt.training.callbacks.base import StepCallback
from niels_gpt.training.chat import collate_chats
from niels_gpt.training.lora import split_weight

SURVEYED_ROWS, ROWS_PER_LABEL, LEAST_ROWS, ROWS_AT_A_TIME = 50_000, 8, 256, 128
MOST_SHARE_OF_TIME = 0.2
RIDGE = 0.5  # times the mean of the diagonal
# The standard deviation of the first logits. With few labels the head learns quickly, and a low one does better.
LOGIT_STD_PER_LABEL, LEAST_LOGIT_STD, MOST_LOGIT_STD = 1 / 150, 0.3, 1.0


class FitLabelHead(StepCallback):
    """Before the first step, fits the head's rows for the labels that are new, on a few training rows of each label.

    It leaves out the first channel, which only marks the end of the prompt.
    """

    def on_train_start(self, *_: Any) -> None:
        head, trained = split_weight(self.module.model.lm_head)
        assert trained
        ids, weights = trained.ids.cpu(), (head[trained.ids] + trained.rows)[:, 1:].detach().float().cpu()
        is_label, is_blank = ids != self.module.stop_id, ~weights.any(1)
        if self.trainer.global_step or not (is_label & is_blank).any():
            return
        fitted: Any = self._fit(ids, weights[is_label & ~is_blank]) if self.trainer.is_global_zero else None
        trained.rows.data[:, 1:] += (self.trainer.strategy.broadcast(fitted) * is_blank[:, None]).to(trained.rows)

    def _fit(self, ids: Tensor, known: Tensor) -> Tensor:
        """Return a row of the head for each of `ids`, whose logits vary as much as those of the `known` rows."""
        features, labels = self._features(self._rows(max(ROWS_PER_LABEL, LEAST_ROWS // len(ids))))
        std = min(max(LOGIT_STD_PER_LABEL * len(ids), LEAST_LOGIT_STD), MOST_LOGIT_STD)
        if len(known):
            std = float((features @ known[:ROWS_AT_A_TIME].T).std(0, correction=0).mean())
        return std * _ridge_regression(features, torch.searchsorted(ids, labels), len(ids))

    @torch.no_grad()
    def _features(self, rows: list[Example]) -> tuple[Tensor, Tensor]:
        """Return the hidden states that predict the labels, and the labels' ids, for as many rows as time allows."""
        module, features, labels = self.module, list[Tensor](), list[Tensor]()
        deadline = clock.now() + MOST_SHARE_OF_TIME * (module.options.time or math.inf)
        while rows and (not labels or clock.now() < deadline):
            some, rows = rows[:ROWS_AT_A_TIME], rows[ROWS_AT_A_TIME:]
            for batch in collate_chats(some, 1, module.seq_len, len(some), module.datamodule.pads):
                targets = module.targets(batch)
                with module.evaluating(), module.precision.autocast():
                    hidden = batch.to(module.device).hidden_states(module.model)[: len(targets)].float().cpu()
                features.append(hidden[targets != module.stop_id, 1:])
                labels.append(targets[targets != module.stop_id])
        return torch.cat(features), torch.cat(labels)

    def _rows(self, per_label: int) -> list[Example]:
        """Return an example of each label, then a second of each, and so on, so that stopping early is fair."""
        by_label = defaultdict(list)
        for source in self.module.datamodule.data.train.values():
            for row in map(source.draw, even_picks(len(source), SURVEYED_ROWS)):
                by_label[row.ids[-2]].append(row)
        return [rows[rank] for rank in range(per_label) for rows in by_label.values() if rank < len(rows)]


def _ridge_regression(features: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return the weights (count, C) of a ridge regression for each label, scaled so that its logit has variance 1."""
    centred, gram = features - features.mean(0), features.T @ features
    sums = torch.zeros(count, features.size(1)).index_add_(0, labels, centred)
    weights = torch.linalg.solve(gram + RIDGE * gram.diagonal().mean() * torch.eye(len(gram)), sums.T).T
    variances = (weights @ (centred.T @ centred) * weights).sum(-1, keepdim=True) / len(features)
    return weights / variances.clamp(min=1e-6).sqrt()
